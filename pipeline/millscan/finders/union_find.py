"""Connected groups of boxes and their bounding boxes. Each caller has its own rule for linking."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import BoxArray, jit_compile


@jit_compile
def find_root(parent: Any, member: int) -> int:
    """Return the index of `member`'s group representative, and compress its path in `parent`."""
    while parent[member] != member:
        parent[member] = parent[parent[member]]
        member = parent[member]
    return member


@jit_compile
def unite_groups(bounds: Any, parent: Any, kept_root: int, merged_root: int) -> None:
    """Merge one group into another, in place.

    Args:
        bounds: (N, 4 or more). A representative's row starts with its group's x0, y0, x1, y1.
        parent: (N,) index of each member's parent. A representative is its own parent.
        kept_root: The representative that remains. Its bounds grow to cover both groups.
        merged_root: The representative of the other group.
    """
    parent[merged_root] = kept_root
    for axis in range(2):
        bounds[kept_root, axis] = min(bounds[kept_root, axis], bounds[merged_root, axis])
        bounds[kept_root, axis + 2] = max(
            bounds[kept_root, axis + 2], bounds[merged_root, axis + 2]
        )


@jit_compile
def group_linked_boxes(
    xyxy: BoxArray, pairs: NDArray[np.intp], priorities: NDArray[np.float64]
) -> tuple[NDArray[np.intp], BoxArray]:
    """Group the boxes that chains of `pairs` connect.

    Args:
        xyxy: (N, 4) boxes.
        pairs: (M, 2) indices of linked boxes.
        priorities: (N,). A group's representative has its highest priority. In a tie, that of the
            second box's group remains.

    Returns:
        The (N,) index of each box's representative, and (N, 4) boxes in which the row of each
        representative bounds its group.
    """
    parent, bounds = np.arange(len(xyxy)), xyxy.copy()
    for index in range(len(pairs)):
        first, second = find_root(parent, pairs[index, 0]), find_root(parent, pairs[index, 1])
        if priorities[first] > priorities[second]:
            first, second = second, first
        unite_groups(bounds, parent, second, first)
    for index in range(len(xyxy)):
        parent[index] = find_root(parent, index)
    return parent, bounds
