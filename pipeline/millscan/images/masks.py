"""Exclusion of the columns in which a fixture or a roller occludes the metal."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from millscan.config.line import ColumnMask
from millscan.core.arrays import BoxArray, GrayImage
from millscan.core.parameters import declare_parameter
from millscan.images.cells import CELL_PX
from millscan.images.region import Region

ColumnRanges = tuple[tuple[int, int], ...]
"""Half-open (left, right) ranges of columns in a working image."""

# The size of the median filter that estimates the gray level on each side of a mask.
_MASK_FILL_WINDOW_PX = declare_parameter("images.mask_fill_window_px", 15)


def compute_masked_range(mask: ColumnMask, shrink: int) -> tuple[int, int]:
    """Return the half-open range of working columns that a mask excludes from inspection.

    The range is rounded outward to whole cells, and padded by one cell on each side.

    Args:
        mask: The occluded columns, in source pixels.
        shrink: The number of source pixels per working pixel.
    """
    cell_size = CELL_PX * shrink
    return (
        max(mask.left_px // cell_size - 1, 0) * CELL_PX,
        (-(-mask.right_px // cell_size) + 1) * CELL_PX,
    )


def fill_masked_columns(image: GrayImage, masks: Sequence[ColumnMask], shrink: int) -> ColumnRanges:
    """Fill the masked columns with the adjacent gray level, so that no later step detects an edge.

    Args:
        image: (H, W) working image, which is modified in place.
        masks: The occluded columns, in source pixels.
        shrink: The number of source pixels per working pixel.

    Returns:
        The result of `compute_masked_range` for each mask.
    """
    is_masked = np.zeros(image.shape[1] + 2, np.int8)
    for mask in masks:
        is_masked[1:-1][mask.left_px // shrink : -(-mask.right_px // shrink)] = 1
    for left, right in np.flatnonzero(np.diff(is_masked)).reshape(-1, 2).tolist():
        sides = (
            image[:, max(left - _MASK_FILL_WINDOW_PX, 0) : left],
            image[:, right : right + _MASK_FILL_WINDOW_PX],
        )
        fill_levels = [
            cv2.medianBlur(np.ascontiguousarray(side), _MASK_FILL_WINDOW_PX)[
                :, side.shape[1] // 2, None
            ]
            for side in sides
            if side.size
        ] or [np.zeros((1, 1), np.uint8)]
        middle = (left + right) // 2
        image[:, left:middle], image[:, middle:right] = fill_levels[0], fill_levels[-1]
    return tuple(compute_masked_range(mask, shrink) for mask in masks)


def exclude_column_ranges(region: Region, column_ranges: ColumnRanges) -> Region:
    """Return `region` with `column_ranges` cleared from its mask. `edge_columns` is unchanged."""
    if not column_ranges:
        return region
    cell_mask = region.cell_mask.copy()
    for left, right in column_ranges:
        cell_mask[:, left // CELL_PX : right // CELL_PX] = 0
    return replace(region, cell_mask=cell_mask)


def is_within_column_ranges(xyxy: BoxArray, column_ranges: ColumnRanges) -> NDArray[np.bool_]:
    """Return an (N,) mask of the boxes in `xyxy` that lie fully within one of `column_ranges`."""
    return np.logical_or.reduce(
        [(xyxy[:, 0] >= left) & (xyxy[:, 2] <= right) for left, right in column_ranges]
    )
