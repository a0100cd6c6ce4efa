"""Mosaic and copy-paste augmentation for detector training."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, pairwise, product
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.random import Generator

from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.boxes import compute_intersection_areas
from millscan.finders.detector.preprocessing import write_network_input
from millscan.learn.training.detector.images import DetectorTrainingImage, has_oriented_class
from millscan.learn.training.detector.outlines import clip_outline_to_window, compute_bounding_box

_DEFECT_WINDOW_PROBABILITY = 0.7  # other windows are placed uniformly, and so show good metal
_SEAM_PROBABILITY = 0.35  # of splitting a mosaic, for each axis
_MAX_LOG_ZOOM, _MAX_LOG_STRETCH = 0.3, 0.18
_RARE_CLASS_PIECE_COUNT = 40  # a class on fewer pieces is also pasted into other images
_FEATHER_PX = 6
_ROTATION_PROBABILITY = 0.7  # per window, if no class has a preferred orientation


class _Annotation(NamedTuple):
    """One labeled defect.

    Attributes:
        outline: (N, 2) x, y vertices of a convex polygon.
        class_index: The index into the detector's classes.
    """

    outline: FloatArray
    class_index: int


class MosaicGenerator:
    """A source of training mosaics, each made of up to four augmented windows of the images.

    Args:
        images: The training images. At least one must have a box.
        size_px: The side of a mosaic.
        seed: Determines each batch together with its step, so that training can resume exactly.
    """

    def __init__(self, images: list[DetectorTrainingImage], size_px: int, seed: int) -> None:
        self._images, self._size_px, self._seed = images, size_px, seed
        self._defects = [
            (image, annotation) for image in images for annotation in _get_annotations(image)
        ]
        class_indices = np.array([annotation.class_index for _, annotation in self._defects])
        images_per_piece = Counter(image.piece for image in images if len(image.boxes))
        weights = 1 / np.array(
            [len(image.boxes) * images_per_piece[image.piece] ** 0.5 for image, _ in self._defects]
        )
        # An exponent of 1 would balance the classes fully.
        weights /= np.bincount(class_indices, weights)[class_indices] ** 0.7
        self._cumulative_probabilities = np.cumsum(weights / weights.sum())
        piece_classes = {
            (image.piece, annotation.class_index) for image, annotation in self._defects
        }
        self._is_rare_class = (
            np.bincount([class_index for _, class_index in piece_classes]) < _RARE_CLASS_PIECE_COUNT
        )
        self._allows_rotation = not has_oriented_class(images)
        # Without a polygon, a box stays tight only under rotations by multiples of 90 degrees.
        self._allows_any_angle = all(image.has_polygon_labels for image in images)

    def generate_batches(
        self, batch_size: int, first_step: int, *, light_augmentation: bool
    ) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield batches of (network inputs, targets) indefinitely.

        Args:
            batch_size: Mosaics per batch.
            first_step: The zero-based step of the first batch.
            light_augmentation: Use one window per mosaic, with half the zoom range and paste
                probability. Training ends with these, since they are closer to real frames.

        Yields:
            (batch_size, size_px, size_px) inputs and (batch_size, M, 5) targets, whose rows are
            x0, y0, x1, y1 and the class index. A row of class -1 is padding.
        """
        for step in count(first_step):
            rng = np.random.default_rng([self._seed, step])
            inputs = np.zeros((batch_size, self._size_px, self._size_px), np.float32)
            box_lists = [
                self._fill_mosaic(mosaic, rng, light_augmentation=light_augmentation)
                for mosaic in inputs
            ]
            # Pad to a power of two, since each new shape is recompiled on a GPU.
            capacity = 1 << (max(8, *map(len, box_lists)) - 1).bit_length()
            targets = np.full((batch_size, capacity, 5), -1, np.float32)
            for padded_boxes, boxes in zip(targets, box_lists, strict=True):
                padded_boxes[: len(boxes)] = np.reshape(boxes, (-1, 5))
            yield inputs, targets

    def _fill_mosaic(
        self, mosaic: FloatArray, rng: Generator, *, light_augmentation: bool
    ) -> list[tuple[float, ...]]:
        """Fill `mosaic` with windows, and return its boxes as (x0, y0, x1, y1, class index)."""
        size_px = self._size_px
        boundaries = [
            [0, size_px]
            if light_augmentation or rng.random() > _SEAM_PROBABILITY
            else [0, int(rng.uniform(0.3, 0.7) * size_px), size_px]
            for _ in range(2)
        ]
        return [
            (*compute_bounding_box(outline + np.array([x0, y0])), class_index)
            for (x0, x1), (y0, y1) in product(*map(pairwise, boundaries))
            for outline, class_index in self._fill_window(
                mosaic[y0:y1, x0:x1], 0.5 if light_augmentation else 1, rng
            )
        ]

    def _sample_defect(self, rng: Generator) -> tuple[DetectorTrainingImage, _Annotation]:
        """Draw one defect and its image, weighted by `_cumulative_probabilities`."""
        return self._defects[np.searchsorted(self._cumulative_probabilities[:-1], rng.random())]

    def _fill_window(
        self, window: FloatArray, magnitude: float, rng: Generator
    ) -> list[_Annotation]:
        """Fill `window` from one image, and return its defects.

        `magnitude` scales the zoom range and the paste probability.
        """
        window_size = np.array(window.shape[::-1])
        if rng.random() < _DEFECT_WINDOW_PROBABILITY:
            source, (outline, _) = self._sample_defect(rng)
            anchor = rng.dirichlet(np.full(len(outline), 2 / len(outline))) @ outline
        else:
            source = self._images[rng.integers(len(self._images))]
            anchor = rng.random(2) * source.image.shape[::-1]
        zoom = np.exp(
            magnitude
            * (
                rng.uniform(-_MAX_LOG_ZOOM, _MAX_LOG_ZOOM)
                + rng.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH, 2)
            )
        )
        source_size = np.array(source.image.shape[::-1])
        crop_size = np.clip(window_size / zoom, 1, source_size).astype(int)
        x, y = corner = np.clip(
            anchor - rng.uniform(0.15, 0.85, 2) * crop_size, 0, source_size - crop_size
        ).astype(int)
        width, height = scaled_size = np.clip(
            np.round(crop_size * zoom).astype(int), 1, window_size
        )
        crop = cast(
            GrayImage,
            cv2.resize(
                source.image[y : y + crop_size[1], x : x + crop_size[0]], scaled_size.tolist()
            ),
        )
        scale = scaled_size / crop_size
        annotations = _transform_annotations(
            _get_annotations(source), np.c_[np.diag(scale), -corner * scale], scaled_size
        )
        if rng.random() < 0.6 * magnitude:
            annotations += self._paste_rare_defect(crop, annotations, rng)

        network_input = np.empty((height, width), np.float32)
        write_network_input(_apply_photometric_jitter(crop, rng), network_input)
        matrix = np.diag(rng.choice([-1.0, 1.0], 2))
        center = scaled_size / 2 + rng.integers(window_size - scaled_size + 1) * (
            rng.random() < 0.5
        )
        if self._allows_rotation and rng.random() < _ROTATION_PROBABILITY:
            angle = rng.uniform(0, np.pi) if self._allows_any_angle else np.pi / 2
            matrix = matrix @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        affine = np.c_[matrix, center - matrix @ scaled_size / 2]
        # Integer coordinates are pixel centers in OpenCV, and pixel corners in outlines.
        window[:] = cv2.warpAffine(
            network_input, np.c_[matrix, affine @ [0.5, 0.5, 1] - 0.5], window_size.tolist()
        )
        return _transform_annotations(annotations, affine, window_size)

    def _paste_rare_defect(
        self, image: GrayImage, annotations: list[_Annotation], rng: Generator
    ) -> list[_Annotation]:
        """Sample a defect and, if its class is rare, blend it into `image` in place.

        A defect on a border of its source stays on that border. Return its annotation, or [] if it
        is not rare, does not fit, overlaps `annotations` or differs too much in brightness.
        """
        source, (outline, class_index) = self._sample_defect(rng)
        if not self._is_rare_class[class_index]:
            return []
        start = np.maximum(outline.min(axis=0) - _FEATHER_PX, 0).astype(int)
        end = np.minimum(outline.max(axis=0) + _FEATHER_PX, source.image.shape[::-1]).astype(int)
        zoom = np.exp(rng.uniform(-0.4, 0.4) + rng.uniform(-0.3, 0.3, 2))
        size = np.maximum(((end - start) * zoom).astype(int), 4)
        max_offset = np.array(image.shape[::-1]) - size
        offset = (rng.random(2) * max_offset).astype(int)
        offset = np.where(
            start == 0, 0, np.where(end == source.image.shape[::-1], max_offset, offset)
        )
        occupied_boxes = np.reshape(
            [compute_bounding_box(annotation.outline) for annotation in annotations], (-1, 4)
        )
        if (max_offset < 0).any() or compute_intersection_areas(
            np.r_[offset, offset + size][None], occupied_boxes
        ).any():
            return []
        patch = cv2.resize(source.image[start[1] : end[1], start[0] : end[0]], size.tolist())
        outline = (outline - start) * size / (end - start)
        outside_mask = cv2.fillConvexPoly(
            np.ones_like(patch), outline.round().astype(np.int32), (0,)
        )
        feather_px = _FEATHER_PX * min(zoom)
        alpha = (1 - cv2.distanceTransform(outside_mask, cv2.DIST_L2, 3) / feather_px).clip(0, 1)
        background = image[offset[1] : offset[1] + size[1], offset[0] : offset[0] + size[0]]
        border_weights = alpha * (1 - alpha) + 1e-4
        gain = np.average(background, weights=border_weights) / (
            np.average(patch, weights=border_weights) + 1
        )
        if not 0.3 < gain < 3:
            return []
        background[:] = (
            background + alpha * rng.uniform(0.7, 1) * (patch * gain - background)
        ).clip(0, 255)
        return [_Annotation(outline + offset, class_index)]


def _get_annotations(image: DetectorTrainingImage) -> list[_Annotation]:
    """Return an (outline, class index) annotation for each box of `image`."""
    return list(
        map(_Annotation, image.outlines, image.boxes[:, 4].astype(int).tolist(), strict=True)
    )


def _transform_annotations(
    annotations: list[_Annotation], affine: np.ndarray, window_size: np.ndarray
) -> list[_Annotation]:
    """Apply the (2, 3) `affine` to each outline, and clip it to `window_size` (width, height).

    An outline is dropped if it is outside the window, or if its visible extent along either axis is
    less than both 35% of its full extent and 20 pixels.
    """
    clipped = (
        (
            clip_outline_to_window(outline @ affine[:, :2].T + affine[:, 2], *window_size),
            class_index,
        )
        for outline, class_index in annotations
    )
    return [
        _Annotation(outline, class_index) for outline, class_index in clipped if outline is not None
    ]


def _apply_photometric_jitter(image: GrayImage, rng: Generator) -> GrayImage:
    """Return `image` with random gain and gamma, and sometimes sharpening or blur."""
    mean = cv2.mean(image)[0] + 1
    gain, gamma = np.exp(rng.uniform((-0.35, -0.3), (0.25, 0.3)))
    lookup_table = mean * gain * (np.arange(256) / mean) ** gamma
    adjusted = cv2.LUT(image, lookup_table.round().clip(0, 255).astype(np.uint8))
    if rng.random() < 0.25:
        sharpening = rng.uniform(-0.7, 0.7)
        adjusted = cv2.addWeighted(
            adjusted, 1 + sharpening, cv2.blur(adjusted, (3, 3)), -sharpening, 0
        )
    return cast(GrayImage, adjusted)
