"""Extraction of labeled defects and false positives, as optional training data for calibration."""

import cv2
import numpy as np

from millscan.core.arrays import GrayImage
from millscan.core.errors import ConfigError
from millscan.datasets.dataset import Dataset, LoadedSample
from millscan.datasets.masks import read_mask_values
from millscan.images.scale import shrink_boxes, shrink_image
from millscan.learn.training.dense.batches import SegmentationExample

_CROP_MARGIN_PX = 160  # working pixels on each side of a labeled box
_MAX_EXAMPLES_PER_IMAGE = 8  # so that one frame with many small defects cannot dominate training
_MAX_POINTS_PER_EXAMPLE = 256
_MIN_FOREGROUND_FRACTION = (
    0.1  # of a box, for its high-contrast pixels to be used as the defect mask
)


def read_labeled_examples(
    dataset: Dataset, shrink: int, bit_depth: int | None
) -> list[SegmentationExample]:
    """Return a crop at the working scale around each labeled box, up to 8 per image.

    Args:
        dataset: Only its training split is used. A box of a harmless class is a false positive.
        shrink: The downscaling factor from source pixels to working pixels.
        bit_depth: The number of significant bits per pixel in the image files, if specified.

    Raises:
        ConfigError: `dataset` has no usable boxes or masks.
    """
    examples, rng = [], np.random.default_rng(0)
    for image in dataset.select_split("train").read_samples(bit_depth):
        working_image, boxes = (
            shrink_image(image.image, shrink),
            shrink_boxes(image.xyxy, shrink),
        )
        is_defect = np.array(
            [label not in dataset.harmless_classes for label in image.labels], bool
        )
        defect_mask = _build_defect_mask(image, working_image, boxes[is_defect], shrink)
        # A window that contains an unreviewed detection must not be trained on as defect-free.
        unreviewed_mask = np.zeros_like(defect_mask)
        for x0, y0, x1, y1 in shrink_boxes(image.unreviewed_xyxy, shrink):
            unreviewed_mask[y0:y1, x0:x1] = 1
        for box_index in rng.permutation(len(boxes))[:_MAX_EXAMPLES_PER_IMAGE]:
            x0, y0, x1, y1 = boxes[box_index]
            example_mask = defect_mask[y0:y1, x0:x1] == is_defect[box_index]
            if not example_mask.any():
                continue
            top, left = max(y0 - _CROP_MARGIN_PX, 0), max(x0 - _CROP_MARGIN_PX, 0)
            window = np.s_[top : y1 + _CROP_MARGIN_PX, left : x1 + _CROP_MARGIN_PX]
            points = rng.permutation(np.argwhere(example_mask))[:_MAX_POINTS_PER_EXAMPLE]
            points += (y0 - top, x0 - left)
            crops = np.stack([working_image[window], defect_mask[window], unreviewed_mask[window]])
            examples.append(
                SegmentationExample(
                    crops[0], crops[1], crops[2], points, bool(is_defect[box_index])
                )
            )
    if not examples:
        error_message = f"--examples: {dataset.root} has no boxes or masks that locate its defects."
        raise ConfigError("\n".join([error_message, *dataset.problems.format_lines()]))
    return examples


def _build_defect_mask(
    image: LoadedSample, working_image: GrayImage, boxes: np.ndarray, shrink: int
) -> GrayImage:
    """Return the defect pixels within `boxes`, from the sample's mask files or else by contrast."""
    defect_mask, annotated_mask = np.zeros_like(working_image), None
    if image.sample.mask_paths:
        size, interpolation = image.image.shape[::-1], cv2.INTER_NEAREST
        layers = ((read_mask_values(path) > 0) * np.uint8(255) for path in image.sample.mask_paths)
        union_mask = np.max(
            [cv2.resize(layer, size, interpolation=interpolation) for layer in layers], axis=0
        )
        annotated_mask = shrink_image(np.asarray(union_mask, np.uint8), shrink) > 0
    for x0, y0, x1, y1 in boxes.tolist():
        box = np.s_[y0:y1, x0:x1]
        defect_mask[box] |= (
            _segment_by_contrast(working_image, x0, y0, x1, y1)
            if annotated_mask is None
            else annotated_mask[box]
        )
    return defect_mask


def _segment_by_contrast(image: GrayImage, x0: int, y0: int, x1: int, y1: int) -> np.ndarray:
    """Return a mask of the box's pixels that differ from the local median, or of all if few do."""
    top, left = max(y0 - 16, 0), max(x0 - 16, 0)
    blurred = cv2.GaussianBlur(image[top : y1 + 16, left : x1 + 16].astype(np.float32), (0, 0), 1)
    contrast = np.abs(blurred - np.median(blurred))
    outlier_mask = np.asarray(contrast > 4 * np.median(contrast) + 2, np.uint8)
    box_mask = cv2.dilate(outlier_mask, np.ones((3, 3), np.uint8))[
        y0 - top : y1 - top, x0 - left : x1 - left
    ]
    return box_mask if box_mask.mean() >= _MIN_FOREGROUND_FRACTION else np.ones_like(box_mask)
