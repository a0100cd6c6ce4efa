"""Compiled operations on the rows of a component table. `finders.columns` defines the layout."""

from typing import Any

from millscan.core.arrays import FloatArray, jit_compile
from millscan.finders.columns import (
    INTEGRATED_CONTRAST,
    KIND_STRENGTHS_START,
    STRENGTH,
    X0,
    X1,
    Y0,
    Y1,
)
from millscan.finders.union_find import unite_groups


@jit_compile
def compute_box_area(row: FloatArray) -> float:
    """Return the area of the box in `row`."""
    return (row[X1] - row[X0]) * (row[Y1] - row[Y0])


@jit_compile
def compute_box_gaps(a: FloatArray, b: FloatArray) -> tuple[float, float]:
    """Return the x and y gaps between the boxes in `a` and `b`, negative where they overlap."""
    return max(a[X0], b[X0]) - min(a[X1], b[X1]), max(a[Y0], b[Y0]) - min(a[Y1], b[Y1])


@jit_compile
def compute_enclosing_size(a: FloatArray, b: FloatArray) -> tuple[float, float]:
    """Return the width and height of the smallest box that encloses those of rows `a` and `b`."""
    return max(a[X1], b[X1]) - min(a[X0], b[X0]), max(a[Y1], b[Y1]) - min(a[Y0], b[Y0])


@jit_compile
def propagate_max_strengths(source: FloatArray, target: FloatArray) -> None:
    """Set the overall and per-kind strengths of row `target` to their maximum with `source`."""
    target[STRENGTH] = max(target[STRENGTH], source[STRENGTH])
    for column in range(KIND_STRENGTHS_START, len(target)):
        target[column] = max(target[column], source[column])


@jit_compile
def merge_groups(groups: FloatArray, parent: Any, kept_root: int, merged_root: int) -> None:
    """Merge one group of components into another, in place.

    Args:
        groups: (N, COLUMN_COUNT) table in which a representative's row describes its group.
        parent: (N,) union-find parent indices.
        kept_root: The representative that remains. It gets the enclosing box, the sum of the
            integrated contrasts, and the maximum of each strength.
        merged_root: The representative of the other group.
    """
    unite_groups(groups, parent, kept_root, merged_root)
    kept_row, merged_row = groups[kept_root], groups[merged_root]
    kept_row[INTEGRATED_CONTRAST] += merged_row[INTEGRATED_CONTRAST]
    propagate_max_strengths(merged_row, kept_row)
