"""Tests for merging same-class detections within a frame."""

import numpy as np

from millscan.core.finds import Finds
from millscan.finders.postprocessing.box_merging import merge_same_class_finds


def test_crack_merges_with_its_branches_but_not_with_pit_or_distant_crack():
    boxes = [[0, 0, 9, 9], [12, 0, 90, 40], [95, 40, 99, 60], [20, 20, 24, 24], [300, 0, 340, 40]]
    finds = Finds.of(boxes, [9, 2, 3, 4, 5])
    finds.labels[:] = ["crack", "crack", "crack", "pit", "crack"]
    finds.edge_distance_px[:], finds.thumbnails[:] = [1, 13, 96, 21, 301], list("abcde")
    finds.scores, finds.doubts[2] = np.linspace(0.5, 0.9, 5), "darker"
    merged = merge_same_class_finds(finds, 6)
    assert merged.xyxy.tolist() == [[0, 0, 99, 60], *boxes[3:]]
    assert (list(merged.labels), list(merged.thumbnails)) == (
        ["crack", "pit", "crack"],
        list("bde"),
    )
    assert (merged.edge_distance_px.tolist(), merged.strength.tolist()) == ([1, 21, 301], [9, 4, 5])
    assert list(merged.doubts) == ["darker", None, None]
