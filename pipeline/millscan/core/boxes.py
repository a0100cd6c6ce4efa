"""Areas, overlaps and matching of axis-aligned boxes, given as rows of x0, y0, x1, y1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_box_areas(xyxy: NDArray[Any]) -> NDArray[np.float64]:
    """Return the (N,) areas of the boxes `xyxy`. Columns after the first four are ignored."""
    return np.multiply(xyxy[:, 2] - xyxy[:, 0], xyxy[:, 3] - xyxy[:, 1], dtype=np.float64)


def compute_intersection_areas(
    boxes: NDArray[Any], other_boxes: NDArray[Any]
) -> NDArray[np.float64]:
    """Return the (N, M) pairwise intersection areas of N `boxes` and M `other_boxes`."""
    widths, heights = (
        np.maximum(
            np.minimum.outer(boxes[:, end], other_boxes[:, end])
            - np.maximum.outer(boxes[:, start], other_boxes[:, start]),
            0,
        )
        for start, end in ((0, 2), (1, 3))
    )
    return np.multiply(widths, heights, dtype=np.float64)


def compute_iou(boxes: NDArray[Any], other_boxes: NDArray[Any]) -> NDArray[np.float64]:
    """Return the (N, M) pairwise intersection over union of N `boxes` and M `other_boxes`."""
    intersections = compute_intersection_areas(boxes, other_boxes)
    return intersections / (
        compute_box_areas(boxes)[:, None] + compute_box_areas(other_boxes) - intersections
    )


def compute_box_gaps(xyxy: NDArray[Any]) -> NDArray[Any]:
    """Return the (N, N) pairwise gaps between the (N, 4) boxes `xyxy`.

    A pair's gap is the larger of its x gap and its y gap. It is negative if the boxes overlap.
    """
    gaps = np.maximum(xyxy[:, None, :2] - xyxy[:, 2:], xyxy[:, :2] - xyxy[:, None, 2:])
    return np.asarray(gaps.max(axis=2))


def is_duplicate_box(boxes: NDArray[Any], other_boxes: NDArray[Any]) -> NDArray[np.bool_]:
    """Return an (N,) mask of the `boxes` that duplicate one of `other_boxes`.

    A box duplicates another if over half of its area lies within it, or their IoU exceeds 0.3.
    """
    overlap_fractions = (
        compute_intersection_areas(boxes, other_boxes) / compute_box_areas(boxes)[:, None]
    )
    return (
        np.count_nonzero(
            (overlap_fractions > 0.5) | (compute_iou(boxes, other_boxes) > 0.3), axis=1
        )
        > 0
    )


def is_half_covered(boxes: NDArray[Any], other_boxes: NDArray[Any]) -> NDArray[np.bool_]:
    """Return an (N,) mask of the `boxes` that are at least half covered by `other_boxes` in total.

    The intersection areas are summed, so an area that two of `other_boxes` cover counts twice.
    """
    return np.asarray(
        compute_intersection_areas(boxes, other_boxes).sum(axis=1) >= compute_box_areas(boxes) / 2
    )


def match_boxes(boxes: NDArray[Any], other_boxes: NDArray[Any], min_iou: float) -> dict[int, int]:
    """Match boxes one to one, greedily by descending IoU, among the pairs with at least `min_iou`.

    Returns:
        The index into `other_boxes` for each matched index into `boxes`.
    """
    ious = compute_iou(boxes, other_boxes)
    matches: dict[int, int] = {}
    for i, j in sorted(np.argwhere(ious >= min_iou).tolist(), key=lambda pair: -ious[*pair]):
        if i not in matches and j not in matches.values():
            matches[i] = j
    return matches
