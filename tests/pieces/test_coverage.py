"""Tests of coverage gaps, and of their effect on the verdict."""

import numpy as np
import pytest

from tests.helpers import (
    draw_pit,
    draw_surface,
    read_rows,
    run_inline,
    save_as_frames,
    save_image,
    write_site_file,
)

TOP_CAMERA = {"source": "in", "mm_per_px": 1}


def draw_ingot(frame_count=5, **options):
    return draw_surface(256 * frame_count, 1024, side_px=100, end_px=100, **options)


def run_inspection(tmp_path, cameras=None, pieces=None, **options):
    """Inspect `tmp_path`, and return the piece rows and each gap's (start_mm, end_mm)."""
    summary = run_inline(
        write_site_file(tmp_path, cameras or {"top": TOP_CAMERA}, pieces),
        tmp_path / "out",
        **options,
    )
    gaps = [(gap["start_mm"], gap["end_mm"]) for gap in read_rows(tmp_path / "out", "gaps")]
    piece_rows = read_rows(tmp_path / "out", "pieces")
    assert summary.complete == (not gaps and all(piece["coverage"] for piece in piece_rows))
    return piece_rows, gaps


def test_clean_ingot_passes(tmp_path):
    save_as_frames(draw_ingot(), tmp_path / "in" / "007")
    (piece,), gaps = run_inspection(tmp_path)
    assert (piece["piece"], piece["verdict"], piece["coverage"], gaps) == ("007", "pass", 1, [])
    assert (piece["start_mm"], piece["end_mm"]) == pytest.approx((100, 1180), abs=8)


@pytest.mark.parametrize("corruption", ["remove", "truncate", "blacken", "noise"])
@pytest.mark.parametrize("index", range(5))
def test_missing_or_corrupt_frame_leaves_gap_at_its_position(tmp_path, corruption, index):
    path = save_as_frames(draw_ingot(), tmp_path / "in" / "a")[index]
    if corruption == "remove":
        path.unlink()
    elif corruption == "truncate":
        path.write_bytes(path.read_bytes()[:5000])
    else:
        save_image(
            path,
            np.random.default_rng(0).integers(
                0, 3 if corruption == "blacken" else 256, (256, 1024), np.uint8
            ),
        )
    (piece,), gaps = run_inspection(tmp_path)
    # y is measured from the first frame that exists.
    start = -256 if (corruption, index) == ("remove", 0) else 256 * index
    assert (piece["verdict"], gaps) == ("incomplete", [(start, start + 256)])
    assert 0.7 < piece["coverage"] < 0.85


def test_empty_belt_before_and_after_ingot_is_not_a_gap(tmp_path):
    belt = draw_surface(256, 1024, side_px=512)
    save_as_frames(
        np.vstack([belt, draw_surface(512, 1024, side_px=100), belt]), tmp_path / "in" / "a"
    )
    assert run_inspection(tmp_path)[0][0]["verdict"] == "pass"


@pytest.mark.parametrize("dark_region", [np.s_[560:700], np.s_[512:768, 400:]])
def test_lamp_failure_in_part_of_frame_leaves_gap(tmp_path, dark_region):
    image = draw_ingot()
    image[dark_region] = 18
    save_as_frames(image, tmp_path / "in" / "a")
    (piece,), [(start, end)] = run_inspection(tmp_path)
    assert piece["verdict"] == "incomplete"
    assert 500 <= start <= 570 < 690 <= end <= 770


@pytest.mark.parametrize(
    ("dark_region", "level"),
    [
        (np.s_[512:, 500:], 18),
        (np.s_[:768, 500:], 18),
        (np.s_[470:555, 100:160], 20),
        (np.s_[900:], None),
    ],
    ids=[
        "half-lamp-off-until-tail",
        "half-lamp-off-from-head",
        "notch-at-frame-boundary",
        "permanent-lamp-failure",
    ],
)
def test_darkened_metal_is_not_classified_as_belt(tmp_path, dark_region, level):
    image = draw_ingot()
    image[dark_region] = level or image[dark_region] // 10
    save_as_frames(image, tmp_path / "in" / "a")
    assert run_inspection(tmp_path)[0][0]["verdict"] == "incomplete"


@pytest.mark.parametrize(
    "region", [np.s_[:, 400:650], np.s_[512:768]], ids=["dead-columns", "glare"]
)
def test_black_columns_or_saturated_frame_do_not_pass(tmp_path, region):
    image = draw_ingot()
    image[region] = 0 if isinstance(region, tuple) else 255
    save_as_frames(image, tmp_path / "in" / "a")
    assert run_inspection(tmp_path)[0][0]["verdict"] != "pass"


def test_ingot_missing_both_ends_is_not_treated_as_continuous_strip(tmp_path):
    save_as_frames(draw_ingot(), tmp_path / "in" / "a")
    for path in save_as_frames(draw_ingot(), tmp_path / "in" / "b")[::4]:
        path.unlink()
    assert [piece["verdict"] for piece in run_inspection(tmp_path)[0]] == ["pass", "incomplete"]


@pytest.mark.parametrize(
    ("edge_px", "expected_verdict"), [(700, "pass"), (935, "pass"), (1500, "incomplete")]
)
def test_camera_without_metal_leaves_gap_unless_neighbor_sees_edge(
    tmp_path, edge_px, expected_verdict
):
    image = draw_surface(1024, 1948, side_px=1948)
    image[100:900, 100:edge_px] = draw_surface(800, edge_px - 100)
    save_as_frames(image[:, :1024], tmp_path / "in" / "a")
    save_as_frames(image[:, 924:] // (20 if edge_px > 1024 else 1), tmp_path / "right" / "a")
    (piece,), _ = run_inspection(
        tmp_path, {"left": TOP_CAMERA, "right": TOP_CAMERA | {"source": "right", "offset_mm": 924}}
    )
    assert piece["verdict"] == expected_verdict


def test_piece_without_inspected_frames_is_incomplete(tmp_path):
    save_as_frames(draw_surface(512, side_px=256), tmp_path / "in" / "a")
    assert [(row["verdict"], row["coverage"]) for row in run_inspection(tmp_path)[0]] == [
        ("incomplete", 0)
    ]


def test_expected_length_reveals_missing_frame_of_continuous_strip(tmp_path):
    save_as_frames(draw_surface(1024), tmp_path / "in" / "a")[-1].unlink()
    assert run_inspection(tmp_path, pieces={"by": "folder", "length_mm": 1000})[1] == [(768, 1000)]


def test_detected_defect_rejects_piece_despite_gap(tmp_path):
    save_as_frames(draw_pit(draw_ingot(), 500, 300), tmp_path / "in" / "a")[3].unlink()
    (tmp_path / "r.yaml").write_text("grading: {rules: [{name: any, verdict: reject}]}")
    (piece,), gaps = run_inspection(tmp_path, recipe=tmp_path / "r.yaml")
    assert (piece["verdict"], piece["rule"], len(gaps)) == ("reject", "any", 1)


def test_camera_missing_one_piece_does_not_affect_other_pieces(tmp_path):
    for camera, names in (("in", "abc"), ("under", "ac")):
        for name in names:
            save_as_frames(draw_ingot(2, seed=ord(name)), tmp_path / camera / name)
    piece_rows, _ = run_inspection(
        tmp_path, {"top": TOP_CAMERA, "under": TOP_CAMERA | {"source": "under", "face": "bottom"}}
    )
    assert [(row["piece"], row["verdict"], row["coverage"]) for row in piece_rows] == [
        ("a", "pass", 1), ("b", "incomplete", 0.5), ("c", "pass", 1),
    ]  # fmt: skip


def test_metal_between_fields_of_view_is_a_gap(tmp_path):
    save_as_frames(draw_surface(512), tmp_path / "in" / "a")
    (piece,), _ = run_inspection(
        tmp_path, {"left": TOP_CAMERA, "right": TOP_CAMERA | {"offset_mm": 600}}
    )
    assert piece["verdict"] == "incomplete"
    assert "88 mm" in read_rows(tmp_path / "out", "gaps")[0]["reason"]


def test_belt_separates_ingots_within_one_frame(tmp_path):
    save_as_frames(
        np.vstack([draw_ingot(2), draw_pit(draw_ingot(3, seed=1), 500, 400), draw_ingot(2)])[40:],
        tmp_path / "in",
        300,
    )
    piece_rows, gaps = run_inspection(tmp_path, pieces={"by": "belt"})
    assert [(row["piece"], row["provisional"], row["verdict"]) for row in piece_rows] == [
        ("auto-000001", True, "pass"), ("auto-000002", True, "hold"), ("auto-000003", True, "pass"),
    ]  # fmt: skip
    assert [row["end_mm"] - row["start_mm"] for row in piece_rows] == pytest.approx(
        [312, 568, 312], abs=16
    )
    assert (gaps, len(read_rows(tmp_path / "out", "frames"))) == ([], 6)


def test_lamp_failure_does_not_split_ingot_into_two_passing_pieces(tmp_path):
    image = draw_ingot()
    image[512:768] = 1
    save_as_frames(image, tmp_path / "in")
    assert [row["verdict"] for row in run_inspection(tmp_path, pieces={"by": "belt"})[0]] == [
        "incomplete"
    ]


def test_repeated_piece_name_starts_new_pass(tmp_path):
    for timestamp, name in (("0800", "=1+1"), ("0900", "<b>"), ("1000", "=1+1")):
        for number in (1, 2):
            save_image(tmp_path / "in" / f"{timestamp}_{name}_{number}.png", draw_surface())
    piece_rows, _ = run_inspection(
        tmp_path, pieces={"by": "pattern", "pattern": r"_(?P<piece>.+)_(?P<counter>\d+)\."}
    )
    assert [(row["piece"], row["frames"]) for row in piece_rows] == [
        ("=1+1", 2),
        ("<b>", 2),
        ("=1+1", 2),
    ]
    assert len({row["pass_id"] for row in piece_rows}) == 3
