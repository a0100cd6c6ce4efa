"""Tests of defect positions, and of merging across frames and cameras."""

import json

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from millscan.results.read import compute_boxes_on_piece
from millscan.simulation.archive import write_simulated_archive
from millscan.simulation.line import SimulationSettings
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_rows,
    run_inline,
    save_as_frames,
    save_image,
    write_site_file,
)

SCALE = {"mm_per_px": 0.5}


def read_measured_boxes(output_directory):
    defects = pq.read_table(output_directory / "defects")
    return compute_boxes_on_piece(defects, np.zeros(len(defects), bool)).T.tolist()


def test_scratch_across_ten_frames_is_one_defect(tmp_path):
    image = draw_surface(2560)
    cv2.line(image, (200, 100), (260, 2450), (70,), 3)
    save_as_frames(image, tmp_path / "in" / "coil")
    run_inline(write_site_file(tmp_path, {"top": {"source": "in"} | SCALE}), tmp_path / "out")
    (scratch,) = read_rows(tmp_path / "out", "defects")
    assert scratch["length_mm"] == pytest.approx(2350 * 0.5, rel=0.02)
    assert (scratch["frame"], scratch["y1"] > 2400) == (0, True)
    assert cv2.imdecode(np.frombuffer(scratch["picture"], np.uint8), 0).min() < 120


@pytest.mark.parametrize("mirrored", [False, True])
def test_pit_in_camera_overlap_counts_once(tmp_path, mirrored):
    image = draw_surface(768, 900)
    pit_centers = [(450, 100), (390, 256), (100, 500), (800, 600)]
    for x, y in pit_centers:
        draw_pit(image, x, y)
    # The right camera sees each point 40 rows later.
    right_image = np.vstack([draw_surface(40, 512), image[:-40, 388:]])
    save_as_frames(image[:, :512], tmp_path / "left" / "7")
    save_as_frames(
        np.ascontiguousarray(right_image[:, :: -1 if mirrored else 1]), tmp_path / "right" / "7"
    )
    right_camera = {"source": "right", "offset_mm": 194, "lag_mm": 20, "mirrored": mirrored}
    run_inline(
        write_site_file(
            tmp_path, {"left": {"source": "left"} | SCALE, "right": right_camera | SCALE}
        ),
        tmp_path / "out",
    )
    positions_mm = sorted(
        (row["y_mm"], row["x_mm"]) for row in read_rows(tmp_path / "out", "defects")
    )
    assert np.array(positions_mm) == pytest.approx(np.array(pit_centers)[:, ::-1] * 0.5, abs=2)
    assert len(read_rows(tmp_path / "out", "pieces")) == 1


def test_defects_on_different_faces_are_not_merged(tmp_path):
    for face in ("top", "bottom"):
        save_image(tmp_path / face / "7" / "1.png", draw_pit(draw_surface(), 100, 100))
    cameras = {face: {"source": face, "face": face} | SCALE for face in ("top", "bottom")}
    run_inline(write_site_file(tmp_path, cameras), tmp_path / "out")
    assert sorted(row["face"] for row in read_rows(tmp_path / "out", "defects")) == [
        "bottom",
        "top",
    ]


def test_positions_are_within_2_mm_of_simulated_ground_truth(tmp_path):
    write_simulated_archive(
        tmp_path / "in",
        SimulationSettings(seed=21, cameras=2, ingots=5, width=2048, height=512, marks=1.5),
    )
    run_inline(tmp_path / "in" / "site.yaml", tmp_path / "out")
    defects = read_rows(tmp_path / "out", "defects")
    # A stain or a cluster has no sharp boundary, and so no exact position.
    sharp_edged_labels = {"slag_inclusion", "crack"}
    ground_truth = [
        expected
        for expected in json.loads((tmp_path / "in/labels.json").read_text())["marks"]
        if expected["label"] in sharp_edged_labels
    ]
    errors_mm = [
        min(
            max(abs(defect["x_mm"] - expected["x_mm"]), abs(defect["y_mm"] - expected["y_mm"]))
            for defect in defects
            if defect["piece"] == expected["piece"]
        )
        for expected in ground_truth
    ]
    assert len(errors_mm) >= 8
    assert max(errors_mm) <= 2


@pytest.mark.slow
@settings(max_examples=20)
@given(seed=st.integers(0, 999), height=st.integers(120, 500), first_height=st.integers(8, 119))
@example(seed=998, height=120, first_height=9)  # a slanted scratch is detected in two parts
def test_defects_are_independent_of_frame_boundaries(tmp_path_factory, seed, height, first_height):
    """Each defect is one row, and every side of its measured box is within 10 pixels of the truth.

    A fragment of a few rows beyond a frame boundary is too small to be detected.
    """
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("cut")
    image = draw_surface(1200, 640, seed=seed)
    for y in range(80, 1150, 170):
        draw_pit(image, rng.integers(40, 200), y + rng.integers(-20, 20), int(rng.integers(5, 14)))
    cv2.line(
        image, (350, int(rng.integers(20, 300))), (int(rng.integers(330, 420)), 1100), (70,), 3
    )
    cv2.line(image, (520, 400), (620, int(rng.integers(450, 700))), (60,), 4)
    save_as_frames(image, directory / "in" / "coil", height, first_height)
    site = write_site_file(directory, {"top": {"source": "in", "mm_per_px": 1}})
    run_inline(site, directory / "out")

    def sort_boxes(boxes):
        return np.array(sorted(boxes, key=lambda box: (box[0] > 260, box[0] > 480, box[1])))

    stats = cv2.connectedComponentsWithStats((image <= 70).view(np.uint8))[2][1:]
    expected_boxes = sort_boxes(np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]))
    assert len(expected_boxes) == 9
    assert sort_boxes(read_measured_boxes(directory / "out")) == pytest.approx(
        expected_boxes, abs=10
    )


@pytest.mark.parametrize("angle_deg", [2, 8, 45, 90, 150, 176])
def test_crack_across_seam_and_cameras_is_one_defect_at_any_angle(tmp_path, angle_deg):
    center, angle = np.array([450, 256]), np.radians(angle_deg)
    offset = np.round(200 * np.array([np.cos(angle), np.sin(angle)])).astype(int)
    image = cv2.line(draw_surface(512, 900), center - offset, center + offset, (60,), 2)
    save_as_frames(image[:, :512], tmp_path / "left" / "7")
    save_as_frames(image[:, 388:], tmp_path / "right" / "7")
    cameras = {
        "left": {"source": "left", "mm_per_px": 1},
        "right": {"source": "right", "mm_per_px": 1, "offset_mm": 388},
    }
    run_inline(write_site_file(tmp_path, cameras), tmp_path / "out")
    (box,) = read_measured_boxes(tmp_path / "out")
    assert box == pytest.approx([*center - abs(offset), *center + abs(offset)], abs=4)
    (crack,) = read_rows(tmp_path / "out", "defects")
    assert crack["area_mm2"] == pytest.approx(np.count_nonzero(image == 60), rel=0.35)


def test_flat_field_corrects_dark_sensor_columns(tmp_path):
    gain = np.where(abs(np.arange(512) - 300) < 4, 0.6, 1)
    save_image(tmp_path / "flat.png", (draw_surface(seed=1) * gain).astype(np.uint8))
    save_image(
        tmp_path / "in" / "1.png", (draw_pit(draw_surface(), 100, 100) * gain).astype(np.uint8)
    )
    run_inline(
        write_site_file(tmp_path, {"top": {"source": "in", "flat_field": "flat.png"}}),
        tmp_path / "out",
    )
    assert [row["x0"] < 100 < row["x1"] for row in read_rows(tmp_path / "out", "defects")] == [True]


def test_thumbnails_of_dismissed_detections_are_limited_per_piece(tmp_path, archive_directory):
    cameras = {"top": {"source": str(archive_directory / "line-1/camera-1")}}
    site = write_site_file(
        tmp_path, cameras, {"by": "folder", "dismissed_pictures": 1}, recipe="ingot"
    )
    run_inline(site, tmp_path / "out")
    dismissed = read_rows(tmp_path / "out", "dismissed")
    assert (
        sum(bool(row["picture"]) for row in dismissed)
        == len({row["piece"] for row in dismissed})
        < len(dismissed)
    )
    assert all(row["picture"] for row in read_rows(tmp_path / "out", "defects"))
