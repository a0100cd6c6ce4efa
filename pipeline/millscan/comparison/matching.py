"""Matching of two runs' detections by box overlap."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.core.boxes import compute_box_areas

_Boxes = NDArray[np.float64]
_Indices = NDArray[np.intp]
_MIN_IOU = 0.1  # Low, because two recipes can give one defect very different boxes.


def pair_boxes(
    old_boxes: _Boxes, old_surfaces: _Indices, new_boxes: _Boxes, new_surfaces: _Indices
) -> _Indices:
    """Match boxes on the same surface one to one, greedily by descending IoU.

    Args:
        old_boxes: (N, 4) boxes as x0, y0, x1, y1.
        old_surfaces: (N,) ID of the surface that each old box is on.
        new_boxes: (M, 4) boxes in the same units.
        new_surfaces: (M,) ID of the surface that each new box is on.

    Returns:
        (N,) index of each old box's match in `new_boxes`, or -1 if it has none with IoU >= 0.1.
    """
    i, j, intersections = _compute_intersections(old_boxes, old_surfaces, new_boxes, new_surfaces)
    ious = intersections / (
        compute_box_areas(old_boxes)[i] + compute_box_areas(new_boxes)[j] - intersections
    )
    order = np.argsort(-ious, kind="stable")[: np.count_nonzero(ious >= _MIN_IOU)]
    old_to_new, is_new_matched = np.full(len(old_boxes), -1), np.zeros(len(new_boxes), bool)
    for old_index, new_index in zip(i[order].tolist(), j[order].tolist(), strict=True):
        if old_to_new[old_index] < 0 and not is_new_matched[new_index]:
            old_to_new[old_index], is_new_matched[new_index] = new_index, True
    return old_to_new


def compute_covered_mask(
    boxes: _Boxes, surfaces: _Indices, other_boxes: _Boxes, other_surfaces: _Indices
) -> NDArray[np.bool_]:
    """Return an (N,) mask of the `boxes` that have over half their area in one of `other_boxes`.

    `surfaces` and `other_surfaces` give each box's surface ID, as for `pair_boxes`.
    """
    i, _, intersections = _compute_intersections(boxes, surfaces, other_boxes, other_surfaces)
    return np.isin(np.arange(len(boxes)), i[intersections > compute_box_areas(boxes)[i] / 2])


def _compute_intersections(
    old_boxes: _Boxes, old_surfaces: _Indices, new_boxes: _Boxes, new_surfaces: _Indices
) -> tuple[Any, ...]:
    """Return the old indices, new indices and intersection areas of the pairs that overlap in y."""
    # The surfaces are shifted to disjoint y ranges, so that one sweep finds the pairs on them all.
    y_stride = np.ptp(np.r_[old_boxes[:, 1::2].ravel(), new_boxes[:, 1::2].ravel(), 0]) + 1
    old_boxes, new_boxes = (
        boxes + np.outer(surfaces * y_stride, (0, 1, 0, 1))
        for boxes, surfaces in ((old_boxes, old_surfaces), (new_boxes, new_surfaces))
    )
    i, j = np.hstack(
        [_find_starts_within(old_boxes, new_boxes), _find_starts_within(new_boxes, old_boxes)[::-1]]
    )
    sizes = np.minimum(old_boxes[i, 2:], new_boxes[j, 2:]) - np.maximum(
        old_boxes[i, :2], new_boxes[j, :2]
    )
    return i, j, sizes.clip(0).prod(axis=1)


def _find_starts_within(outer: _Boxes, inner: _Boxes) -> _Indices:
    """Return the (2, K) outer and inner indices of pairs with outer y0 <= inner y0 < outer y1."""
    order = np.argsort(inner[:, 1])
    starts, ends = (np.searchsorted(inner[order, 1], outer[:, column]) for column in (1, 3))
    counts = ends - starts
    offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.stack(
        [np.repeat(np.arange(len(outer)), counts), order[np.repeat(starts, counts) + offsets]]
    )
