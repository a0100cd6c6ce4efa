"""Merging of the detections in one frame that are fragments of one defect."""

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import to_read_only
from millscan.core.boxes import compute_box_areas, compute_box_gaps
from millscan.core.finds import UNKNOWN_LABEL, Finds
from millscan.finders.union_find import group_linked_boxes


def merge_same_class_finds(finds: Finds, max_gap_px: float) -> Finds:
    """Merge nearby defects of the same class, with `merge_linked_finds`.

    This runs after classification, because without labels a branch of a crack cannot be
    distinguished from a pit next to that crack.

    Args:
        finds: One frame's labeled detections. Dismissed and `unknown` ones are never merged.
        max_gap_px: The maximum gap between two boxes, in working pixels.
    """
    xyxy, labels = finds.xyxy, finds.labels
    is_mergeable = ~finds.dismissed & (labels != UNKNOWN_LABEL)
    pairs = np.argwhere(
        np.triu(
            (compute_box_gaps(xyxy) <= max_gap_px)
            & (labels[:, None] == labels)
            & is_mergeable
            & is_mergeable[:, None],
            1,
        )
    )
    return merge_linked_finds(finds, pairs)


def merge_linked_finds(finds: Finds, pairs: NDArray[np.intp]) -> Finds:
    """Merge each group of `finds` that the (M, 2) row indices `pairs` connect, transitively.

    A merged detection has its group's bounding boxes, maximum strengths and minimum edge distance,
    and no outline. If any member has an area, it has their total, in which the others count by
    their boxes. Its label, score and thumbnail are those of the largest member, and so is its
    doubt, or else that of the first member that has one.
    """
    if not len(pairs):
        return finds
    representatives, group_boxes = group_linked_boxes(
        to_read_only(finds.xyxy),
        to_read_only(pairs),
        compute_box_areas(finds.xyxy).astype(np.float64),
    )
    keep_indices, group_indices = np.unique(representatives, return_inverse=True)
    merged = finds.filter_rows(keep_indices)
    merged.xyxy = group_boxes[keep_indices]
    np.maximum.at(merged.strength, group_indices, finds.strength)
    np.maximum.at(merged.strength_by_kind, group_indices, finds.strength_by_kind)
    np.minimum.at(merged.edge_distance_px, group_indices, finds.edge_distance_px)
    np.minimum.at(merged.measured_xyxy[:, :2], group_indices, finds.measured_xyxy[:, :2])
    np.maximum.at(merged.measured_xyxy[:, 2:], group_indices, finds.measured_xyxy[:, 2:])
    has_area = ~np.isnan(finds.area_px)
    areas = np.where(has_area, finds.area_px, compute_box_areas(finds.measured_xyxy))
    merged.area_px[:] = np.where(
        np.bincount(group_indices, has_area) > 0,
        np.minimum(np.bincount(group_indices, areas), compute_box_areas(merged.measured_xyxy)),
        np.nan,
    )
    merged.outlines[np.bincount(group_indices) > 1] = None
    for group_index, doubt in zip(group_indices, finds.doubts, strict=True):
        merged.doubts[group_index] = merged.doubts[group_index] or doubt
    return merged
