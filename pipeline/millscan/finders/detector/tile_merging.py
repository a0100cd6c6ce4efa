"""Merging of the boxes that an external detector predicts for one defect in overlapping tiles."""

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import BoxArray, FloatArray, to_read_only
from millscan.core.boxes import compute_box_areas, compute_intersection_areas
from millscan.core.finds import BoolArray
from millscan.core.parameters import declare_parameter
from millscan.finders.union_find import group_linked_boxes

# Above this IoU, measured within the tiles' overlap, boxes from two tiles are one defect.
_CROSS_TILE_IOU = declare_parameter("external.cross_tile_iou", 0.3)
# A box within this fraction of the tile size from the tile's border may be truncated by it.
_TRUNCATION_MARGIN_FRACTION = declare_parameter("external.truncation_margin_fraction", 0.02)
# The fraction of a truncated box that must lie in another box for it to be a part of that box.
_CONTAINMENT_FRACTION = declare_parameter("external.containment_fraction", 0.7)
# The outward direction of x0, y0, x1 and y1.
_OUTWARD_SIGNS = np.array([-1, -1, 1, 1])


def merge_across_tiles(rows: FloatArray, source_tiles: BoxArray) -> FloatArray:
    """Return one row for each defect, by descending score, with a box that covers all its parts.

    Args:
        rows: (N, 7) rows of a box, a score, a class index and a tile index, by descending score.
        source_tiles: The (N, 4) box of each row's tile.
    """
    xyxy, areas = rows[:, :4], compute_box_areas(rows)
    margins = _TRUNCATION_MARGIN_FRACTION * np.tile(source_tiles[:, 2:] - source_tiles[:, :2], 2)
    is_at_border = np.abs(xyxy - source_tiles) <= margins
    intersections = compute_intersection_areas(rows, rows)
    visible_areas = compute_intersection_areas(rows, source_tiles)
    # Each pair is listed in both orders.
    i, j = np.nonzero(
        (intersections > 0) & (rows[:, 5:6] == rows[:, 5]) & (rows[:, 6:] != rows[:, 6])
    )
    overlaps = intersections[i, j]
    is_match = overlaps > _CROSS_TILE_IOU * (visible_areas[i, j] + visible_areas[j, i] - overlaps)
    is_contained = overlaps >= _CONTAINMENT_FRACTION * areas[i]

    def is_continued(first: NDArray[np.intp], second: NDArray[np.intp]) -> BoolArray:
        """Return whether `first` ends at a tile border that `second` reaches and its tile spans."""
        spans_border = (source_tiles[second] - source_tiles[first]) * _OUTWARD_SIGNS > 0
        reaches_border = (xyxy[second] - source_tiles[first]) * _OUTWARD_SIGNS >= -margins[first]
        return np.asarray((is_at_border[first] & spans_border & reaches_border).any(axis=1))

    # The boxes of a slanted defect's parts have a low IoU, but each continues the other.
    is_part = is_continued(i, j) & (is_match | is_contained | is_continued(j, i))
    is_truncated = np.zeros(len(rows), bool)
    is_truncated[i[is_part]] = True
    # A duplicate of a complete box is dropped, so that it cannot link that box to another defect.
    is_duplicate = is_match & ~is_truncated[j] & np.where(is_truncated[i], is_contained, j < i)
    scores, is_kept = rows[:, 4].copy(), np.ones(len(rows), bool)
    # Complete boxes are suppressed first, by descending score, and only by a box that is kept.
    for duplicate, original in sorted(
        zip(i[is_duplicate].tolist(), j[is_duplicate].tolist(), strict=True),
        key=lambda pair: is_truncated[pair[0]],
    ):
        if is_kept[duplicate] and is_kept[original]:
            is_kept[duplicate], scores[original] = False, max(scores[original], scores[duplicate])
    is_linked = (is_part | (is_match & is_truncated[i])) & is_kept[i] & is_kept[j]
    representatives, group_boxes = group_linked_boxes(
        to_read_only(xyxy.round().astype(np.int32)),
        to_read_only(np.c_[i, j][is_linked]),
        scores.astype(np.float64),
    )
    merged_rows = np.c_[group_boxes, scores, rows[:, 5:]][np.unique(representatives[is_kept])]
    return np.asarray(merged_rows[np.argsort(-merged_rows[:, 4], kind="stable")], np.float32)
