"""Merging of the collinear fragments of defects longer than a detector's training crops."""

import numpy as np

from millscan.core.arrays import FloatArray
from millscan.core.boxes import compute_intersection_areas
from millscan.core.parameters import declare_parameter

# A box with this fraction of a detection's score may extend it, and takes part in box voting.
MIN_FRAGMENT_SCORE_FRACTION = declare_parameter("detector.min_fragment_score_fraction", 0.3)
# The detector covers a defect of up to this length with a single box.
MAX_UNFRAGMENTED_LENGTH_PX = declare_parameter("detector.max_unfragmented_length_px", 208)
MIN_FRAGMENT_LENGTH_PX = declare_parameter("detector.min_fragment_length_px", 48)
# The minimum 1-D IoU of two collinear fragments, perpendicular to their length.
_MIN_LATERAL_IOU = declare_parameter("detector.min_lateral_iou", 0.5)


def merge_collinear_boxes(rows: FloatArray, min_score: float) -> FloatArray:
    """Extend each confident box along its longer axis by the collinear fragments that overlap it.

    A box absorbs a lower-scoring one of its class only if together they are longer than
    `MAX_UNFRAGMENTED_LENGTH_PX`. A shorter pair would have been detected as one box if it were one
    defect, so it remains two.

    Args:
        rows: (N, 6) rows of x0, y0, x1, y1, score and class index, by descending score. They are
            modified in place.
        min_score: The confidence threshold. A box below it can only extend another.

    Returns:
        The rows that reach `min_score` and were not absorbed, with their extended boxes.
    """
    is_overlapping = (compute_intersection_areas(rows, rows) > 0) & (rows[:, 5:] == rows[:, 5])
    boxes, is_unmerged = rows.tolist(), np.ones(len(rows), bool)
    for i in np.flatnonzero((rows[:, 4] >= min_score) & (is_overlapping.sum(axis=1) > 1)).tolist():
        detection, stack = boxes[i], [i] if is_unmerged[i] else []
        axis = int(detection[3] - detection[1] > detection[2] - detection[0])
        while stack:
            for j in np.flatnonzero(is_overlapping[stack.pop()] & is_unmerged).tolist():
                if j > i and _is_continuation(boxes[j], detection, axis):
                    detection[axis] = min(detection[axis], boxes[j][axis])
                    detection[axis + 2] = max(detection[axis + 2], boxes[j][axis + 2])
                    is_unmerged[j] = False
                    stack.append(j)
        rows[i] = detection
    return rows[is_unmerged & (rows[:, 4] >= min_score)]


def _is_continuation(fragment: list[float], detection: list[float], axis: int) -> bool:
    """Return whether `fragment` continues `detection` along `axis` (0 for x, 1 for y)."""
    overlap_length, union_length = _compute_axis_overlap(fragment, detection, axis)
    overlap_width, union_width = _compute_axis_overlap(fragment, detection, 1 - axis)
    is_long = (
        min(fragment[axis + 2] - fragment[axis], detection[axis + 2] - detection[axis])
        >= MIN_FRAGMENT_LENGTH_PX
    )
    is_collinear = overlap_length > 0 and overlap_width >= _MIN_LATERAL_IOU * union_width
    return (
        is_long
        and is_collinear
        and union_length > MAX_UNFRAGMENTED_LENGTH_PX
        and fragment[4] >= MIN_FRAGMENT_SCORE_FRACTION * detection[4]
    )


def _compute_axis_overlap(box_a: list[float], box_b: list[float], axis: int) -> tuple[float, float]:
    """Return the length of two boxes' overlap along `axis` (negative for a gap), and their span."""
    return (
        min(box_a[axis + 2], box_b[axis + 2]) - max(box_a[axis], box_b[axis]),
        max(box_a[axis + 2], box_b[axis + 2]) - min(box_a[axis], box_b[axis]),
    )
