"""Tests of masked columns: their gaps, and their effect on detections and verdicts."""

import cv2
import numpy as np
import pytest

import millscan
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_rows,
    run_inline,
    save_as_frames,
    save_image,
    write_site_file,
    write_yaml,
)

ROLLER_MASKS = [{"name": "roller", "left_px": 296, "right_px": 334}]


def draw_roller_occlusion(image, left=300, right=330):
    """Return a copy of `image` with a dark roller and its highlight from `left` to `right`."""
    image = image.copy()
    image[:, left:right] = 45
    image[:, left + 10 : left + 13] = 255
    return image


def run_inspection(directory, cameras, **piece_settings):
    """Inspect `directory`, and return the rows of `pieces`, `defects` and `gaps`."""
    run_inline(
        write_site_file(directory, cameras, {"by": "folder", **piece_settings}), directory / "out"
    )
    return [read_rows(directory / "out", name) for name in ("pieces", "defects", "gaps")]


@pytest.mark.parametrize(
    ("max_masked_fraction", "expected_verdict"), [(0, "incomplete"), (0.1, "pass")]
)
def test_masked_metal_yields_no_defect_and_counts_as_uninspected(
    tmp_path, max_masked_fraction, expected_verdict
):
    save_as_frames(
        draw_roller_occlusion(draw_surface(768, 1024, side_px=60, end_px=60)), tmp_path / "in" / "a"
    )
    camera = {"source": "in", "mm_per_px": 1, "masks": ROLLER_MASKS}
    (piece,), defects, (gap,) = run_inspection(
        tmp_path, {"top": camera}, max_masked_share=max_masked_fraction
    )
    assert (piece["verdict"], defects) == (expected_verdict, [])
    assert piece["coverage"] == pytest.approx(1 - 56 / 904, abs=0.002)
    assert (gap["left_mm"], gap["right_mm"]) == (288, 344)
    assert gap["reason"].startswith("masked: roller")


@pytest.mark.parametrize("mirrored", [False, True])
def test_second_camera_covers_masked_columns_and_pit_beside_mask_is_detected(tmp_path, mirrored):
    plate = draw_pit(draw_pit(draw_surface(768, 1024, side_px=60, end_px=60), 315, 200), 282, 500)
    left_image = draw_roller_occlusion(plate[:, :600])
    save_as_frames(left_image[:, ::-1] if mirrored else left_image, tmp_path / "near" / "a")
    save_as_frames(plate[:, 290:], tmp_path / "far" / "a")
    masks = [{"left_px": 270, "right_px": 300} if mirrored else {"left_px": 300, "right_px": 330}]
    cameras = {
        "near": {"source": "near", "mm_per_px": 1, "masks": masks, "mirrored": mirrored},
        "far": {"source": "far", "mm_per_px": 1, "offset_mm": 290},
    }
    _, defects, gaps = run_inspection(tmp_path, cameras)
    assert [round(defect["y_mm"], -2) for defect in defects] == [200, 500]
    assert all(gap["right_mm"] <= 290 for gap in gaps)


def test_mask_over_belt_leaves_no_gap_and_mask_over_edge_counts_in_full(tmp_path):
    plate = draw_surface(768, 1024, side_px=120, end_px=60)
    plate[:, 20:60], plate[:, 890:940] = 200, 90
    save_as_frames(plate, tmp_path / "in" / "a")
    masks = [{"left_px": 16, "right_px": 64}, {"name": "guide", "left_px": 888, "right_px": 944}]
    _, defects, gaps = run_inspection(
        tmp_path, {"top": {"source": "in", "mm_per_px": 1, "masks": masks}}
    )
    assert defects == []
    assert [(gap["reason"][:13], gap["left_px"], gap["right_px"]) for gap in gaps] == [
        ("masked: guide", 880, 952)
    ]


def test_allowed_mask_stays_allowed_in_regrade(tmp_path):
    save_as_frames(
        draw_roller_occlusion(draw_pit(draw_surface(768, 1024, side_px=60, end_px=60), 700, 300)),
        tmp_path / "in" / "a",
    )
    run_inspection(tmp_path, {"top": {"source": "in", "masks": ROLLER_MASKS}}, max_masked_share=0.1)
    recipe_path = write_yaml(tmp_path / "rules.yaml", {"grading": {"unknown": "pass"}})
    assert millscan.regrade(tmp_path / "out", tmp_path / "again", recipe_path) == {"pass": 1}


def test_masked_fixture_adds_at_most_one_detection_on_real_steel(tmp_path, data_directory):
    for path in sorted((data_directory / "gc10").rglob("*.jpg")):
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        save_image(tmp_path / "free" / f"{path.stem}.bmp", image)
        save_image(
            tmp_path / "hidden" / f"{path.stem}.bmp", draw_roller_occlusion(image, 1000, 1060)
        )
    detection_counts = {}
    for name, source, masks in (
        ("free", "free", []),
        ("bare", "hidden", []),
        ("masked", "hidden", [{"left_px": 1000, "right_px": 1060}]),
    ):
        site = write_site_file(
            tmp_path, {"top": {"source": source, "masks": masks}}, {"by": "frame"}
        )
        run_inline(site, tmp_path / f"{name}-out")
        x_ranges = np.array(
            [
                (defect["x0"], defect["x1"])
                for defect in read_rows(tmp_path / f"{name}-out", "defects")
            ]
        )
        detection_counts[name] = np.count_nonzero((x_ranges[:, 0] < 1100) & (x_ranges[:, 1] > 960))
    assert detection_counts["masked"] <= detection_counts["free"] + 1 < detection_counts["bare"]
