"""Tests of coverage against a piece's expected outline."""

import cv2
import numpy as np
import pytest

from tests.helpers import (
    BELT_LEVEL,
    draw_surface,
    read_rows,
    run_inline,
    save_as_frames,
    write_site_file,
    write_yaml,
)


def draw_coil(left=80, right=944, *, frame_count=3, seed=0):
    """Return a strip of 1,024 columns with metal from column `left` to `right`."""
    image = draw_surface(256 * frame_count, 1024, seed=seed)
    is_belt = (np.arange(1024) < left) | (np.arange(1024) >= right)
    noise = np.random.default_rng(seed).normal(BELT_LEVEL, 2, image.shape)
    return np.where(is_belt, noise, image).astype(np.uint8)


def inspect_pieces(tmp_path, cameras, pieces=None, **settings):
    """Run a site whose cameras read the directories with their names, and return the piece rows."""
    cameras = {name: {"source": name, "mm_per_px": 1, **keys} for name, keys in cameras.items()}
    run_inline(write_site_file(tmp_path, cameras, pieces, **settings), tmp_path / "out")
    return sorted(read_rows(tmp_path / "out", "pieces"), key=lambda row: row["piece"])


def get_verdicts(piece_rows):
    return [row["verdict"] for row in piece_rows]


@pytest.mark.parametrize(("left", "right"), [(260, 1024), (0, 764)])
def test_coil_that_leaves_view_is_incomplete_and_next_coil_passes(tmp_path, left, right):
    for index, edges in enumerate([(80, 944), (left, right), (120, 984)]):
        save_as_frames(draw_coil(*edges, seed=index), tmp_path / "top" / f"c{index}")
    rows = inspect_pieces(tmp_path, {"top": {}})
    assert get_verdicts(rows) == ["pass", "incomplete", "pass"]
    assert rows[1]["coverage"] == pytest.approx(764 / 864, abs=0.02)


def test_new_product_may_fill_view(tmp_path):
    for index, edges in enumerate([(80, 944), (0, 1024), (0, 1024)]):
        save_as_frames(draw_coil(*edges, seed=index), tmp_path / "top" / f"c{index}")
    rows = inspect_pieces(tmp_path, {"top": {}}, {"by": "folder", "new_products": ["c1"]})
    assert get_verdicts(rows) == ["pass"] * 3


@pytest.mark.parametrize(
    ("face", "right", "expected_verdict"),
    [("bottom", 930, "pass"), ("bottom", 700, "incomplete"), ("side", 500, "pass")],
)
def test_opposite_faces_must_be_equally_wide(tmp_path, face, right, expected_verdict):
    save_as_frames(draw_coil(), tmp_path / "top" / "c")
    save_as_frames(draw_coil(right=right, seed=1), tmp_path / "other" / "c")
    rows = inspect_pieces(tmp_path, {"top": {}, "other": {"face": face}})
    assert get_verdicts(rows) == [expected_verdict]


@pytest.mark.parametrize(("crop_mm", "expected_verdict"), [(0, "incomplete"), (210, "pass")])
def test_corners_that_lagging_camera_misses_must_be_cropped(tmp_path, crop_mm, expected_verdict):
    save_as_frames(draw_coil(right=1024, frame_count=5), tmp_path / "near" / "c")
    save_as_frames(draw_coil(left=0, frame_count=5, seed=1), tmp_path / "far" / "c")
    rows = inspect_pieces(
        tmp_path,
        {"near": {}, "far": {"offset_mm": 1000, "lag_mm": 200}},
        products={
            "all": {"when": {}, "grading": {"crop_head_mm": crop_mm, "crop_tail_mm": crop_mm}}
        },
    )
    assert get_verdicts(rows) == [expected_verdict]
    assert rows[0]["coverage"] == pytest.approx(1280 / 1480, abs=0.02)


def test_coil_without_its_end_marker_is_incomplete(tmp_path):
    for index in range(3):
        save_as_frames(draw_coil(seed=index), tmp_path / "top" / f"c{index}")
    for name in ("c0", "c2"):
        (tmp_path / "top" / name / "END").touch()
    rows = inspect_pieces(tmp_path, {"top": {}}, {"by": "folder", "end_marker": "END"})
    assert get_verdicts(rows) == ["pass", "incomplete", "pass"]


@pytest.mark.parametrize("belt_row_count", [1, 2, 3, 246, 247, 248])
@pytest.mark.parametrize("width", [512, 1024])
def test_square_head_near_frame_boundary_is_not_a_defect(tmp_path, belt_row_count, width):
    image = draw_surface(1280, width, side_px=60, end_px=256 + belt_row_count)
    save_as_frames(image, tmp_path / "top" / "c")
    assert get_verdicts(inspect_pieces(tmp_path, {"top": {}})) == ["pass"]


def test_repeated_head_frame_does_not_split_piece_on_belt(tmp_path):
    paths = save_as_frames(draw_surface(1536, 1024, side_px=80, end_px=140), tmp_path / "top")
    paths[3].write_bytes(paths[0].read_bytes())
    assert get_verdicts(inspect_pieces(tmp_path, {"top": {}}, {"by": "belt"})) == ["incomplete"]


@pytest.mark.parametrize("metal_row_count", [32, 48, 64])
def test_texture_of_short_head_and_tail_is_not_a_defect(tmp_path, metal_row_count):
    image = draw_surface(1280, 1024, side_px=60, end_px=256 - metal_row_count)
    grain = cv2.GaussianBlur(np.random.default_rng(1).normal(0, 0.16, image.shape), (0, 0), 1.6)
    save_as_frames((image * (1 + grain)).astype(np.uint8), tmp_path / "top" / "c")
    recipe = write_yaml(tmp_path / "recipe.yaml", {"adaptive": {"second_opinion": False}})
    assert get_verdicts(inspect_pieces(tmp_path, {"top": {}}, recipe=recipe.name)) == ["pass"]
