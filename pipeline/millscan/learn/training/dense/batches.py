"""Segmentation training batches: windows with synthetic defects or labeled examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from millscan.core.arrays import FloatArray, GrayImage
from millscan.finders.segmentation.inference import COARSEST_STRIDE, write_network_input
from millscan.images.cells import CELL_PX
from millscan.simulation.generic_defects import inject_defects

BATCH_SIZE, WINDOW_SIZE_PX = 16, 128
_MAX_DEFECTS_PER_WINDOW = 3
_EXAMPLES_PER_BATCH = 4  # windows that show a labeled example, if there are any
_MAX_LOG_ZOOM, _LOG_GAIN_STD = 0.15, 0.12
_MIN_DEFECT_ALPHA = 0.3  # a cell is positive if any of its pixels exceeds this
# A defect of the reference area has the base weight per cell. Smaller defects weigh more per cell.
_REFERENCE_AREA_CELLS, _BASE_DEFECT_WEIGHT, _MAX_DEFECT_WEIGHT = 30, 3, 12
_UNCERTAIN_WEIGHT = 0.5  # the loss weight of a cell that may or may not be defective


@dataclass(frozen=True, slots=True, eq=False)
class SegmentationExample:
    """A labeled region of a working image: a real defect or a false positive.

    Attributes:
        image: (H, W) uint8 pixels of the region and its surroundings.
        defect_mask: (H, W), 1 on every defect in `image`.
        unreviewed_mask: (H, W), 1 on the detections that nobody has reviewed.
        pixel_coordinates: (N, 2) rows and columns in `image` of pixels of the region.
        is_defect: False for a false positive.
    """

    image: GrayImage
    defect_mask: GrayImage
    unreviewed_mask: GrayImage
    pixel_coordinates: np.ndarray
    is_defect: bool


def generate_segmentation_batches(
    clean_images: Sequence[GrayImage], examples: Sequence[SegmentationExample], rng: Generator
) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield batches of (network inputs, targets) indefinitely.

    Args:
        clean_images: Defect-free working images, into which synthetic defects are injected.
        examples: Labeled regions. If there are any, they fill a quarter of each batch.
        rng: Used for sampling, augmentation and defect synthesis.

    Yields:
        (16, 128, 128) inputs and (16, 16, 16, 8) targets. The last axis holds the binary labels of
        the four cells at an output position, then their loss weights.
    """
    while True:
        inputs = np.zeros((BATCH_SIZE, WINDOW_SIZE_PX, WINDOW_SIZE_PX), np.float32)
        targets = np.empty(
            (BATCH_SIZE, WINDOW_SIZE_PX // 2 // CELL_PX, WINDOW_SIZE_PX // 2 // CELL_PX, 8),
            np.float32,
        )
        for index in range(BATCH_SIZE):
            # Leave some padding, since inference also pads a frame to a multiple of the stride.
            shape = WINDOW_SIZE_PX - rng.integers(COARSEST_STRIDE, size=2)
            window, is_background_certain = (
                _sample_clean_window(
                    clean_images[int(rng.integers(len(clean_images)))], shape, rng
                ),
                True,
            )
            if examples and index < _EXAMPLES_PER_BATCH:
                example = examples[int(rng.integers(len(examples)))]
                example_window, alpha_mask, is_reviewed = _sample_example_window(
                    example, shape, rng
                )
                if example.is_defect and index % 2 and example_window.shape == window.shape:
                    example_window = _paste_defects(example_window, alpha_mask, window, rng)
                else:  # a label rarely covers the whole defect
                    is_background_certain = is_reviewed and not alpha_mask.any()
                window = example_window
            else:
                window, alpha_mask = inject_defects(
                    window, int(rng.integers(_MAX_DEFECTS_PER_WINDOW + 1)), rng
                )
            write_network_input(window, inputs[index, : window.shape[0], : window.shape[1]])
            targets[index] = _build_targets(
                alpha_mask, 1 if is_background_certain else _UNCERTAIN_WEIGHT
            )
        yield inputs, targets


def _sample_example_window(
    example: SegmentationExample, shape: np.ndarray, rng: Generator
) -> tuple[GrayImage, FloatArray, bool]:
    """Return a window on `example`, its defect alpha mask, and whether all of it was reviewed."""
    point = example.pixel_coordinates[rng.integers(len(example.pixel_coordinates))]
    corner = point - (shape * rng.uniform(0.15, 0.85, 2)).astype(int)
    planes = [example.image, example.defect_mask * np.uint8(255), example.unreviewed_mask]
    window, defect_mask, unreviewed_mask = _crop_and_augment(planes, corner, shape, rng)
    return (
        _apply_random_gain(window, rng),
        np.divide(defect_mask, 255, dtype=np.float32),
        not unreviewed_mask.any(),
    )


def _sample_clean_window(image: GrayImage, shape: np.ndarray, rng: Generator) -> GrayImage:
    """Return a random window. Frame borders are oversampled, since they look atypical."""
    corner = rng.integers(-shape // 4, np.maximum(image.shape - shape, 0) + shape // 4 + 1)
    return _apply_random_gain(_crop_and_augment([image], corner, shape, rng)[0], rng)


def _crop_and_augment(
    images: list[GrayImage], corner: np.ndarray, shape: np.ndarray, rng: Generator
) -> list[GrayImage]:
    """Crop one window from all `images`, clamped to their bounds, with the same zoom and flips."""
    zoom = np.exp(rng.uniform(-_MAX_LOG_ZOOM, _MAX_LOG_ZOOM)) if rng.random() < 0.5 else 1
    crop_shape = np.minimum((shape * zoom).astype(int), images[0].shape)
    y, x = corner.clip(0, images[0].shape - crop_shape)
    output_size = np.clip(np.ceil(crop_shape / zoom), 1, shape).astype(int)[::-1].tolist()
    y_step, x_step = rng.choice([-1, 1], 2)
    crops = (
        image[y : y + crop_shape[0], x : x + crop_shape[1]][::y_step, ::x_step] for image in images
    )
    return [np.asarray(cv2.resize(crop, output_size), np.uint8) for crop in crops]


def _apply_random_gain(image: GrayImage, rng: Generator) -> GrayImage:
    """Multiply `image` by one log-normal gain, saturating at 255."""
    return np.asarray(
        cv2.convertScaleAbs(image, alpha=np.exp(rng.normal(0, _LOG_GAIN_STD))), np.uint8
    )


def _paste_defects(
    source: GrayImage, alpha_mask: FloatArray, background: GrayImage, rng: Generator
) -> GrayImage:
    """Blend the defects of `source` into `background`, so that their surroundings are not a cue."""
    soft_mask = cv2.GaussianBlur(cv2.dilate(alpha_mask, np.ones((5, 5), np.uint8)), (0, 0), 1.5)
    border_weights = cv2.GaussianBlur(soft_mask, (0, 0), 8) * (1 - soft_mask) + 1e-6
    gain = np.average(background, weights=border_weights) / (
        np.average(source, weights=border_weights) + 1
    )
    blended = background + soft_mask * rng.uniform(0.7, 1.1) * (source * gain - background)
    return np.asarray(blended.round().clip(0, 255), np.uint8)


def _build_targets(alpha_mask: FloatArray, background_weight: float) -> FloatArray:
    """Return (16, 16, 8) targets: the labels of each position's four cells, then their weights."""
    alpha_mask = np.pad(alpha_mask, [(0, WINDOW_SIZE_PX - length) for length in alpha_mask.shape])
    max_alpha = cv2.dilate(alpha_mask, np.ones((CELL_PX, CELL_PX), np.uint8), anchor=(0, 0))[
        ::CELL_PX, ::CELL_PX
    ]
    labels = (max_alpha > _MIN_DEFECT_ALPHA).astype(np.uint8)
    _, components, stats, _ = cv2.connectedComponentsWithStats(labels)
    weights = _BASE_DEFECT_WEIGHT * np.sqrt(
        _REFERENCE_AREA_CELLS / np.maximum(stats[:, cv2.CC_STAT_AREA], 1)
    )
    weights = weights.clip(_UNCERTAIN_WEIGHT, _MAX_DEFECT_WEIGHT)
    weights[0] = background_weight
    weights = weights[np.asarray(components, np.intp)]
    weights[cv2.dilate(labels, np.ones((5, 5), np.uint8)) > labels] = _UNCERTAIN_WEIGHT
    grid_size = len(labels) // 2
    planes = np.reshape([labels, weights], (2, grid_size, 2, grid_size, 2))
    return planes.transpose(1, 3, 0, 2, 4).reshape(grid_size, grid_size, 8).astype(np.float32)
