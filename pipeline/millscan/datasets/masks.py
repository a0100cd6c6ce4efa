"""Decoding of segmentation masks: binary, class-index and color images, and run-length encoding."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ImageOps

from millscan.core.boxes import compute_iou
from millscan.core.finds import UNREVIEWED_LABEL
from millscan.core.page import get_size_error_message
from millscan.datasets.classes import ClassList
from millscan.datasets.dataset import MAX_BOXES_PER_IMAGE, TOO_MANY_BOXES_MESSAGE, LabeledBox
from millscan.images.pillow_adapter import open_image

_WHITE = 0xFF  # also the ignore index in a class-index mask
_MAX_CLASS_INDEX = 64
_MAX_DISTINCT_VALUES = 32  # more indicate an anti-aliased binary mask, or a photograph
_MIN_BIMODAL_FRACTION = 0.9  # of an anti-aliased mask's pixels, which must be near 0 or its maximum
_SOFT_EDGE_KERNEL_PX, _MAX_UNIFORM_FRACTION = 33, 0.25  # see `_has_soft_edges`
_COLOR_OFFSET = 1 << 24  # added to a packed RGB color, to distinguish it from a class index
_GRAY_TO_RGB_MULTIPLIER = 0x010101
_MIN_BORDER_IOU = 0.3  # with a labeled box, from which an ignore region counts as that box's border


@dataclass(frozen=True, slots=True)
class LabelMask:
    """The connected components of a mask file.

    Attributes:
        size: (width, height) in pixels.
        boxes_by_value: The normalized boxes of each nonzero mask value, with empty labels.
    """

    size: tuple[int, int]
    boxes_by_value: dict[int, list[LabeledBox]]

    @property
    def has_ignore_index(self) -> bool:
        """Whether the mask has white (255) together with class indices, where it means "ignore"."""
        other_values = self.boxes_by_value.keys() - {_WHITE}
        return (
            _WHITE in self.boxes_by_value
            and bool(other_values)
            and max(other_values) <= _MAX_CLASS_INDEX
        )

    def to_labeled_boxes(
        self, label: str, class_list: ClassList, *, white_is_ignore_index: bool
    ) -> list[LabeledBox]:
        """Return the box of each component, labeled with its class.

        Args:
            label: The class of the values to which `class_list` does not apply.
            class_list: The class names by index or color.
            white_is_ignore_index: If True, a white component is labeled `UNREVIEWED_LABEL`, or is
                dropped if it is only the border of a labeled component.

        Raises:
            ValueError: A class index or color is missing from `class_list`.
        """
        boxes = [
            box._replace(label=_get_class_name(value, class_list) or label)
            for value, component_boxes in self.boxes_by_value.items()
            for box in component_boxes
            if not (white_is_ignore_index and value == _WHITE)
        ]
        if white_is_ignore_index and (ignored_boxes := self.boxes_by_value.get(_WHITE)):
            ignored_xyxy, labeled_xyxy = (
                np.reshape([box.xyxy for box in group], (-1, 4)) for group in (ignored_boxes, boxes)
            )
            is_separate = (
                compute_iou(ignored_xyxy, labeled_xyxy).max(axis=1, initial=0) < _MIN_BORDER_IOU
            )
            boxes += [
                ignored_boxes[i]._replace(label=UNREVIEWED_LABEL)
                for i in np.flatnonzero(is_separate)
            ]
        return boxes


def read_mask(path: Path) -> LabelMask:
    """Read the mask file at `path`, and extract the connected components of each value.

    Raises:
        ValueError: The image is too large, is not a mask, or has too many components.
        OSError: The file is unreadable or corrupt.
    """
    values = read_mask_values(path)
    boxes_by_value = {
        value: find_component_boxes(values == value, "")
        for value in _find_unique_values(values)
        if value
    }
    return LabelMask((values.shape[1], values.shape[0]), boxes_by_value)


def read_mask_values(path: Path) -> Any:
    """Return the (H, W) integer values of the mask file at `path`, with 0 for the background.

    A value is a class index, a palette index, or a packed RGB color plus 2**24. An anti-aliased or
    JPEG mask is binarized to 0 and 254, which cannot be mistaken for the ignore index.

    Raises:
        ValueError: The image is too large, or is not a mask.
        OSError: The file is unreadable or corrupt.
    """
    with path.open("rb") as file, open_image(file) as stored_image:
        if size_error_message := get_size_error_message(*stored_image.size):
            raise ValueError(size_error_message)
        is_lossy, image = stored_image.format == "JPEG", ImageOps.exif_transpose(stored_image)
    if image.mode == "1" or is_lossy:
        image = image.convert("L")
    values = np.asarray(image)
    if values.ndim == 3:
        rgba = np.asarray(image.convert("RGBA")).astype(np.int32)
        red, green, blue = np.moveaxis(rgba[..., :3] * (rgba[..., 3:] > 0), -1, 0)
        packed_colors = (_COLOR_OFFSET + (red << 16 | green << 8 | blue)) * (red + green + blue > 0)
        values = red if (red == green).all() and (red == blue).all() else packed_colors
        if not values.any() and rgba[..., 3].min() == 0:  # black on a transparent background
            values = rgba[..., 3]
    unique_values = _find_unique_values(values)
    has_many_values = len(unique_values) > (
        _MAX_DISTINCT_VALUES if unique_values[0] == 0 else _MAX_DISTINCT_VALUES // 4
    )
    if not (is_lossy or has_many_values or _has_soft_edges(values, unique_values)):
        return values
    levels = (
        np.asarray(image.convert("L"))
        if unique_values[-1] > _COLOR_OFFSET or image.mode == "P"
        else values
    )
    max_level = int(levels.max())
    if np.mean((levels <= 0.1 * max_level) | (levels >= 0.9 * max_level)) < _MIN_BIMODAL_FRACTION:
        raise ValueError("it lies where a mask would, but is a photograph. Rename or move it")
    return (levels > max_level // 2) * np.uint8(_WHITE - 1)


def _has_soft_edges(values: Any, unique_values: list[int]) -> bool:
    """Return whether the secondary values are blur or JPEG artifacts around one foreground level.

    Artifacts all lie within the foreground dilated by `_SOFT_EDGE_KERNEL_PX`, and less than
    `_MAX_UNIFORM_FRACTION` of them are the corner of a uniform 2 x 2 block.
    """
    if len(unique_values) < 3 or not _MAX_CLASS_INDEX < unique_values[-1] <= _WHITE:
        return False
    foreground_values = values[values > unique_values[-1] // 2]
    is_secondary = (values > 0) & (values != np.bincount(foreground_values).argmax())
    dilated_foreground = cv2.dilate(
        (values > unique_values[-1] // 2).view(np.uint8),
        np.ones((_SOFT_EDGE_KERNEL_PX,) * 2, np.uint8),
    )
    corner = values[1:, 1:]
    is_uniform = (
        (corner == values[:-1, 1:]) & (corner == values[1:, :-1]) & (corner == values[:-1, :-1])
    )
    return bool(
        dilated_foreground[is_secondary].all()
        and (is_uniform & is_secondary[1:, 1:]).sum() < _MAX_UNIFORM_FRACTION * is_secondary.sum()
    )


def decode_run_lengths(text: str, size: tuple[int, int]) -> Any:
    """Return the (H, W) boolean mask that a run-length encoding describes.

    Args:
        text: Whitespace-separated pairs of a 1-based start and a length, in column-major order.
        size: The image's (width, height).

    Raises:
        ValueError: `text` is malformed, or a run lies outside the image.
    """
    width, height = size
    starts, lengths = np.array(text.split(), np.int64).reshape(-1, 2).T
    if ((starts < 1) | (lengths < 0) | (starts + lengths > width * height + 1)).any():
        raise ValueError(f"its run lengths do not fit an image of {width} x {height}")
    deltas = np.zeros(width * height + 1, np.int32)
    np.add.at(deltas, starts - 1, 1)
    np.add.at(deltas, starts + lengths - 1, -1)
    return np.ascontiguousarray((deltas[:-1].cumsum() > 0).reshape(width, height).T)


def find_component_boxes(mask: Any, label: str) -> list[LabeledBox]:
    """Return a normalized box of class `label` per connected component of the boolean `mask`.

    Raises:
        ValueError: `mask` has more than `MAX_BOXES_PER_IMAGE` contours.
    """
    return list(_iter_component_boxes(mask, label))[::-1]


def _iter_component_boxes(mask: Any, label: str) -> Iterator[LabeledBox]:
    """Yield a normalized box per connected component of `mask`, from its convex hull.

    Raises `ValueError` if there are more than `MAX_BOXES_PER_IMAGE` contours, including holes.
    """
    contours, hierarchy = cv2.findContours(
        mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
    )
    if len(contours) > MAX_BOXES_PER_IMAGE:
        raise ValueError(TOO_MANY_BOXES_MESSAGE)
    # A contour that has a parent is a hole.
    for contour in (contour for i, contour in enumerate(contours) if hierarchy[0, i, 3] < 0):
        corners = cv2.convexHull(contour) + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        yield LabeledBox.from_points(label, corners / mask.shape[::-1], is_normalized=True)


def _find_unique_values(values: Any) -> list[int]:
    is_uint8 = values.dtype == np.uint8
    unique_values = (
        np.flatnonzero(cv2.calcHist([values], [0], None, [256], [0, 256]))
        if is_uint8
        else np.unique(values)
    )
    return list(map(int, unique_values))


def _get_class_name(value: int, class_list: ClassList) -> str | None:
    """Return the class of a mask value, or None if `class_list` does not apply to it.

    Class indices are 1-based, unless the first name in the list is the background.
    """
    if value * _GRAY_TO_RGB_MULTIPLIER in class_list.names_by_color and value <= _WHITE:
        return class_list.names_by_color[value * _GRAY_TO_RGB_MULTIPLIER]
    if value > _COLOR_OFFSET:
        if class_list.names_by_color and value - _COLOR_OFFSET not in class_list.names_by_color:
            raise ValueError(f"the colour #{value - _COLOR_OFFSET:06x}, which has no name")
        return class_list.names_by_color.get(value - _COLOR_OFFSET)
    if not class_list.names or value > max(_MAX_CLASS_INDEX, len(class_list.names)):
        return None
    names = class_list.names
    index = value - (names[0].casefold().strip("_") != "background")
    if index >= len(names):
        raise ValueError(f"class {value}, which has no name")
    return names[index]
