"""The region, extract and merge stages on one core: optimized code against `tests/literal.py`."""

import time
from collections import Counter

import cv2

from millscan.core.boxes import compute_iou, match_boxes
from millscan.core.runtime import increase_mmap_threshold
from millscan.finders.ensemble import find_candidates
from millscan.finders.recipes import load_recipe
from millscan.images.scale import shrink_image
from millscan.simulation.ingot_defects import DEFECT_GENERATORS
from tests import literal
from tests.benchmarks.common import simulate_benchmark_frames


def compare_implementations(recipe, frames):
    """Print each implementation's time per frame, and how many defects both locate.

    A defect counts for both only if their two boxes have an IoU of at least 0.7.
    """
    implementations = {
        "optimized": lambda image: find_candidates(shrink_image(image, recipe.shrink), recipe).xyxy,
        "literal": lambda image: literal.find_reference_candidates(image, recipe)[1],
    }
    frame_times_s, boxes_by_name = Counter(), {}
    for name, find_boxes in implementations.items():
        find_boxes(frames[0].image)
        start_time = time.perf_counter()
        boxes_by_name[name] = [find_boxes(frame.image) * recipe.shrink for frame in frames]
        frame_times_s[name] = (time.perf_counter() - start_time) / len(frames)
    union_count = agreement_count = 0
    for frame, optimized_boxes, literal_boxes in zip(
        frames, boxes_by_name["optimized"], boxes_by_name["literal"], strict=True
    ):
        true_boxes = frame.xyxy[[label in DEFECT_GENERATORS for label in frame.labels]]
        optimized_matches, literal_matches = (
            match_boxes(true_boxes, optimized_boxes, 0.3),
            match_boxes(true_boxes, literal_boxes, 0.3),
        )
        iou = compute_iou(optimized_boxes, literal_boxes)
        union_count += len(optimized_matches.keys() | literal_matches.keys())
        agreement_count += sum(
            iou[optimized_matches[i], literal_matches[i]] >= 0.7
            for i in optimized_matches.keys() & literal_matches.keys()
        )
    print(
        f"{recipe.name}: literal {frame_times_s['literal'] * 1e3:.2f} ms, "
        f"optimized {frame_times_s['optimized'] * 1e3:.2f} ms, "
        f"{frame_times_s['literal'] / frame_times_s['optimized']:.1f}x. "
        f"Both locate {agreement_count} of the {union_count} defects that either does. Candidates:",
        {name: sum(map(len, boxes)) for name, boxes in boxes_by_name.items()},
    )


if __name__ == "__main__":
    cv2.setNumThreads(1)
    increase_mmap_threshold()  # for both implementations
    simulated_frames = simulate_benchmark_frames(120)
    for paper_recipe in (load_recipe("paper"), literal.SENSITIVE_RECIPE):
        compare_implementations(paper_recipe, simulated_frames)
    for adaptive_recipe in map(load_recipe, ("ingot", "default")):
        find_candidates(shrink_image(simulated_frames[0].image, 2), adaptive_recipe)
        start_time = time.perf_counter()
        candidate_count = sum(
            len(find_candidates(shrink_image(frame.image, 2), adaptive_recipe))
            for frame in simulated_frames
        )
        frame_time_s = (time.perf_counter() - start_time) / len(simulated_frames)
        print(f"{adaptive_recipe.name}: {frame_time_s * 1e3:.2f} ms, {candidate_count} candidates")
