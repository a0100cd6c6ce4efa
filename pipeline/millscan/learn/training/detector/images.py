"""Loading of a detector's training images, and selection of a scale that fits their defects."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.errors import ConfigError
from millscan.core.finds import BACKGROUND_LABEL, UNREVIEWED_LABEL
from millscan.datasets.dataset import Dataset, LoadedSample
from millscan.finders.detector.boxes import STRIDES
from millscan.images.scale import shrink_image
from millscan.learn.training.detector.outlines import convert_box_to_outline

_MOSAIC_SIZE_RANGE_PX = (192, 320)
_TARGET_SMALL_DEFECT_PX = 12  # the short side: a higher resolution adds cost and little accuracy
_MIN_SMALL_DEFECT_PX = 4
_MAX_DEFECT_LENGTH_PX = 384  # the longest defect that fits in the network's receptive field
# A class is oriented if its mean (width - height) / (width + height) exceeds the threshold in
# magnitude. The mean includes this many square boxes as a prior.
_ORIENTATION_THRESHOLD, _ORIENTATION_PRIOR_COUNT = 0.35, 3
_MAX_TOTAL_IMAGE_BYTES = 8 << 30


@dataclass(frozen=True, slots=True, eq=False)
class DetectorTrainingImage:
    """An image with its ground truth.

    Attributes:
        image: (H, W) uint8 pixels.
        boxes: (N, 5) rows of x0, y0, x1, y1 and the class index.
        outlines: For each box, the (K, 2) x, y vertices of a convex polygon.
        has_polygon_labels: Whether every outline is annotated, and none is just a box's corners.
        piece: The piece that the image shows, or the image's relative path if that is unknown.
    """

    image: GrayImage
    boxes: NDArray[np.float64]
    outlines: list[FloatArray]
    has_polygon_labels: bool
    piece: str

    def shrink_by_factor(self, factor: int) -> DetectorTrainingImage:
        """Return a copy with the image, boxes and outlines downscaled by `factor`."""
        boxes, outlines = (
            self.boxes / (*[factor] * 4, 1),
            [outline / np.float32(factor) for outline in self.outlines],
        )
        return replace(self, image=shrink_image(self.image, factor), boxes=boxes, outlines=outlines)


def collect_box_classes(dataset: Dataset) -> tuple[str, ...]:
    """Return the sorted classes of the boxes in `dataset`, except background and unreviewed.

    A background box is only a negative example.
    """
    labels = {box.label for sample in dataset.samples for box in sample.boxes}
    return tuple(sorted(labels - {dataset.background_class, BACKGROUND_LABEL, UNREVIEWED_LABEL}))


def select_shrink_factor(dataset: Dataset, classes: tuple[str, ...], bit_depth: int | None) -> int:
    """Return a shrink, from 1 to 16, that resolves small defects and fits long ones in the network.

    Args:
        dataset: At most 300 evenly spaced images with boxes are read.
        classes: Only boxes of these classes are measured.
        bit_depth: The significant bits per pixel, as for `Dataset.read_samples`.

    Raises:
        ConfigError: Those images have no usable box.
    """
    annotated_samples = [sample for sample in dataset.samples if sample.boxes]
    subset = replace(dataset, samples=annotated_samples[:: math.ceil(len(annotated_samples) / 300)])
    boxes = [
        box
        for loaded in subset.read_samples(bit_depth)
        for box, label in zip(loaded.xyxy, loaded.labels, strict=True)
        if label in classes
    ]
    if not boxes:
        raise dataset.create_no_samples_error()
    sides = np.diff(np.reshape(boxes, (-1, 2, 2)), axis=1)[:, 0]
    short_side, long_side = np.quantile(sides.min(axis=1), 0.1), np.quantile(sides.max(axis=1), 0.9)
    return int(
        np.clip(
            max(
                short_side // _TARGET_SMALL_DEFECT_PX,
                min(
                    math.ceil(long_side / _MAX_DEFECT_LENGTH_PX), short_side // _MIN_SMALL_DEFECT_PX
                ),
            ),
            1,
            16,
        )
    )


def read_training_images(
    dataset: Dataset,
    classes: tuple[str, ...],
    shrink: int,
    bit_depth: int | None,
    on_progress: Callable[[float], None],
) -> list[DetectorTrainingImage]:
    """Read every image of a dataset into memory, with unreviewed boxes erased.

    Args:
        dataset: The labeled images.
        classes: Boxes of other classes are dropped. The order defines the class indices.
        shrink: The downscaling factor.
        bit_depth: The significant bits per pixel, as for `Dataset.read_samples`.
        on_progress: Called with the fraction of samples read.

    Raises:
        ConfigError: The downscaled images exceed 8 GiB, or none has a box.
    """
    images, total_bytes = [], 0
    for sample_count, loaded in enumerate(dataset.read_samples(bit_depth), 1):
        piece = loaded.sample.piece or dataset.format_relative_path(loaded.sample.path)
        images.append(_to_training_image(loaded, classes, piece).shrink_by_factor(shrink))
        if (total_bytes := total_bytes + images[-1].image.nbytes) > _MAX_TOTAL_IMAGE_BYTES:
            raise ConfigError(
                f"{dataset.root} needs over 8 GB of memory at --shrink {shrink}. "
                "Increase --shrink, or use fewer frames."
            )
        on_progress(sample_count / len(dataset.samples))
    if not any(len(image.boxes) for image in images):
        raise dataset.create_no_samples_error()
    return images


def _to_training_image(
    image: LoadedSample, classes: tuple[str, ...], piece: str
) -> DetectorTrainingImage:
    """Keep the boxes of `classes`, and fill unreviewed boxes with the local median level.

    A box without a polygon gets a rectangular outline. `image` is not modified.
    """
    pixels = image.image
    if len(image.unreviewed_xyxy):  # erase these: they are neither positives nor negatives
        pixels = pixels.copy()
        for x0, y0, x1, y1 in image.unreviewed_xyxy.tolist():
            neighborhood = image.image[max(y0 - 8, 0) : y1 + 8, max(x0 - 8, 0) : x1 + 8]
            pixels[y0:y1, x0:x1] = np.median(neighborhood)
        for x0, y0, x1, y1 in image.xyxy.tolist():
            pixels[y0:y1, x0:x1] = image.image[y0:y1, x0:x1]
    box_indices = [i for i, label in enumerate(image.labels) if label in classes]
    boxes = np.c_[
        image.xyxy[box_indices], [classes.index(image.labels[i]) for i in box_indices]
    ].astype(float)
    polygons = [image.outlines[i] for i in box_indices]
    outlines = [
        convert_box_to_outline(*box[:4]) if polygon is None else polygon
        for box, polygon in zip(boxes, polygons, strict=True)
    ]
    return DetectorTrainingImage(
        pixels, boxes, outlines, all(polygon is not None for polygon in polygons), piece
    )


def has_oriented_class(images: list[DetectorTrainingImage]) -> bool:
    """Return whether any class in `images` is mostly elongated along one image axis.

    Augmentation must not rotate the images then.
    """
    boxes = np.vstack([image.boxes for image in images])
    (width, height), class_indices = (boxes[:, 2:4] - boxes[:, :2]).T, boxes[:, 4].astype(int)
    mean_elongations = np.bincount(class_indices, (width - height) / (width + height)) / (
        np.bincount(class_indices) + _ORIENTATION_PRIOR_COUNT
    )
    return bool(np.abs(mean_elongations).max() > _ORIENTATION_THRESHOLD)


def compute_mosaic_size(images: list[DetectorTrainingImage]) -> int:
    """Return a mosaic side in pixels that holds most defects in `images`, with some context.

    It is a multiple of the coarsest stride, from 192 to 320.
    """
    boxes = np.vstack([image.boxes for image in images])
    required_px = 1.1 * np.quantile((boxes[:, 2:4] - boxes[:, :2]).max(axis=1), 0.9)
    return int(np.clip(math.ceil(required_px / STRIDES[-1]) * STRIDES[-1], *_MOSAIC_SIZE_RANGE_PX))
