"""The extent of a region's metal in source pixels, and the positions of boxes relative to it."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import BoxArray
from millscan.core.parameters import declare_parameter
from millscan.images.cells import CELL_PX
from millscan.images.region import Region

# A box whose center is at most this far outside the metal's outline counts as on the metal.
_OUTLINE_TOLERANCE_CELLS = declare_parameter("images.outline_tolerance_cells", 3)


class RowSpan(NamedTuple):
    """A run of consecutive rows that either all contain metal or all contain none.

    Coordinates and widths are in source pixels.

    Attributes:
        top: The first row.
        bottom: The end row, exclusive.
        left: The first column with metal, or 0 if there is none.
        right: The end column of the metal, exclusive, or 0 if there is none.
        widths: The metal's width in the first row, its upper quartile, and the last row.
        belt_levels: The median gray levels at the frame's left and right borders. A level is 0 if
            the metal reaches that border.
    """

    top: int
    bottom: int
    left: int = 0
    right: int = 0
    widths: tuple[int, int, int] = (0, 0, 0)
    belt_levels: tuple[int, int] = (0, 0)

    @property
    def is_metal(self) -> bool:
        """Whether the rows contain metal."""
        return self.right > 0


def compute_row_spans(region: Region, shrink: int, width: int, height: int) -> list[RowSpan]:
    """Partition a frame, from top to bottom, into spans with and without metal.

    Args:
        region: The frame's ROI.
        shrink: The number of source pixels per working pixel.
        width: The frame's width in source pixels.
        height: The frame's height in source pixels.
    """
    cell_size = CELL_PX * shrink
    has_metal = region.edge_columns[:, 1] > 0
    boundaries = (np.flatnonzero(has_metal[1:] != has_metal[:-1]) + 1).tolist()
    spans = []
    for top, bottom in pairwise([0, *boundaries, len(has_metal)]):
        lefts, rights = region.edge_columns[top:bottom].T.tolist()
        widths = [cell_size * (right - left) for left, right in zip(lefts, rights, strict=True)]
        left_level, right_level = np.sort(region.side_levels[top:bottom], axis=0)[
            len(lefts) // 2
        ].tolist()
        left, right = min(lefts), max(rights)
        spans.append(
            RowSpan(
                top * cell_size,
                min(bottom * cell_size, height),
                left * cell_size,
                min(right * cell_size, width),
                (widths[0], sorted(widths)[3 * len(widths) // 4], widths[-1]),
                (
                    left_level if left > 1 or not right else 0,
                    right_level if right < region.column_count - 1 else 0,
                ),
            )
        )
    return spans


def is_on_metal(region: Region, xyxy: BoxArray) -> NDArray[np.bool_]:
    """Return an (N,) mask of the boxes whose center is inside or near the metal's outline.

    Args:
        region: The frame's ROI.
        xyxy: (N, 4) boxes in working pixels.
    """
    x, y = ((xyxy[:, :2] + xyxy[:, 2:]) // (2 * CELL_PX)).T
    neighbor_rows = np.clip(
        y[:, None] + np.arange(-_OUTLINE_TOLERANCE_CELLS, _OUTLINE_TOLERANCE_CELLS + 1),
        0,
        len(region.edge_columns) - 1,
    )
    left, right = region.edge_columns[neighbor_rows].T
    return (
        (right > 0)
        & (left - _OUTLINE_TOLERANCE_CELLS <= x)
        & (x < right + _OUTLINE_TOLERANCE_CELLS)
    ).any(axis=0)


def compute_edge_distances(region: Region, xyxy: BoxArray, shrink: int) -> list[float]:
    """Return the distance from each box to the nearer side edge of the metal, in source pixels.

    The distance is infinite if neither edge is in view.

    Args:
        region: The frame's ROI.
        xyxy: (N, 4) boxes in working pixels.
        shrink: The number of source pixels per working pixel.
    """
    distances = []
    for x0, y0, x1, y1 in xyxy.tolist():
        left, right = region.edge_columns[(y0 + y1) // 2 // CELL_PX].tolist()
        left_distance = x0 - left * CELL_PX if left else math.inf
        right_distance = right * CELL_PX - x1 if right < region.column_count else math.inf
        distances.append(max(min(left_distance, right_distance), 0) * shrink)
    return distances
