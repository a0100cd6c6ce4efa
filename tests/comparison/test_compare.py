"""Tests of comparing and regrading runs."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import millscan
from millscan.comparison.matching import pair_boxes
from millscan.config.recipe import Recipe
from millscan.core.boxes import match_boxes
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_all_tables,
    read_rows,
    run_cli,
    run_inline,
    save_as_frames,
    save_image,
    write_site_file,
    write_yaml,
)

GRADING_RULES = [
    {"name": "large", "verdict": "reject", "min_size_mm": 40},
    {"name": "edge", "verdict": "rework", "zone": "edge", "zone_mm": 60},
    {"name": "tail", "verdict": "hold", "zone": "tail", "zone_mm": 80, "min_count": 2},
    {"name": "roll", "verdict": "reject", "repeating": True},
]


def save_plates(directory, *pits_by_plate):
    """Save three plates as frames, each with pits at its (x, y) centers. Return `directory`."""
    for name, pit_centers in zip(("007", "<b>", "c"), pits_by_plate, strict=True):
        image = draw_surface(512, 512, seed=ord(name[0]))
        for x, y in pit_centers:
            draw_pit(image, x, y)
        save_as_frames(image, directory / name)
    return directory


@pytest.mark.slow
def test_changed_verdicts_and_defects_appear_in_json_text_and_html(tmp_path):
    old_directory, new_directory = tmp_path / "old", tmp_path / "new"
    run_inline(
        save_plates(tmp_path / "a", [(100, 100)], [], [(50, 255), (300, 300)]),
        old_directory,
        continuous=True,
    )
    run_inline(
        save_plates(tmp_path / "b", [], [(99, 400)], [(52, 256), (300, 300)]),
        new_directory,
        continuous=True,
        recipe=millscan.load_recipe("ingot").to_candidate_recipe(),
    )
    comparison = json.loads(run_cli("compare", old_directory, new_directory, "--json").stdout)
    assert [
        (change["piece"], change["old"]["verdict"], change["new"]["verdict"])
        for change in comparison["pieces"]["changed"]
    ] == [("007", "hold", "pass"), ("<b>", "pass", "hold")]
    defects = comparison["defects"]
    assert [
        [change["piece"] for change in defects[kind]] for kind in ("lost", "gained", "relabelled")
    ] == [
        ["007"],
        ["<b>"],
        [],
    ]
    assert defects["unchanged"] == 2
    assert (
        "007: hold (unclassified find) -> pass"
        in run_cli("compare", old_directory, new_directory).stdout
    )
    html = (new_directory / "compare.html").read_text()
    assert html.count("data:image/jpeg") == 4 and "&lt;b&gt;" in html


def test_partial_replay_compares_common_pieces_with_relabeled_and_dismissed_defects(
    archive_directory, tmp_path
):
    run_inline(
        archive_directory / "site.yaml",
        tmp_path / "old",
        recipe=millscan.load_recipe("ingot").to_candidate_recipe(),
    )
    site = millscan.load_site(
        archive_directory / "site.yaml", replay={"pieces": ["ingot-1-0002", "ingot-2-0003"]}
    )
    run_inline(site, tmp_path / "new")
    comparison = millscan.compare(tmp_path / "old", tmp_path / "new")
    assert (comparison["pieces"]["compared"], len(comparison["pieces"]["only_old"])) == (2, 4)
    defects = comparison["defects"]
    assert (
        len(defects["relabelled"]) + len(defects["gained"])
        == len(read_rows(tmp_path / "new", "defects"))
        > 5
    )
    assert any(change["new"] and change["new"]["dismissed"] for change in defects["lost"])


@pytest.mark.slow
def test_runs_on_different_files_are_rejected(tmp_path):
    for name in "ab":
        run_inline(save_image(tmp_path / f"{name}.png", draw_surface()), tmp_path / name)
    result = run_cli("compare", tmp_path / "a", tmp_path / "b")
    assert (result.returncode, "no finished piece in common" in result.stderr) == (2, True)


@given(seed=st.integers(0, 1000))
def test_pair_boxes_equals_brute_force_matching(seed):
    rng = np.random.default_rng(seed)
    old_boxes, new_boxes = (
        np.c_[top_left, top_left + rng.uniform(5, 90, top_left.shape)]
        for top_left in rng.uniform(-50, 150, (2, 25, 2))
    )
    old_surfaces, new_surfaces = rng.integers(2, size=(2, 25))
    expected = match_boxes(
        old_boxes + 1000 * old_surfaces[:, None], new_boxes + 1000 * new_surfaces[:, None], 0.1
    )
    assert pair_boxes(old_boxes, old_surfaces, new_boxes, new_surfaces).tolist() == [
        expected.get(i, -1) for i in range(25)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("has_scale", [True, False])
def test_regrade_without_frames_equals_rerun(archive_directory, tmp_path, has_scale):
    frames_directory = shutil.copytree(archive_directory, tmp_path / "frames")
    (frames_directory / "line-1/camera-1/ingot-1-0002/0002.bmp").write_bytes(b"")
    for camera in ("camera-1", "camera-2"):
        coil = draw_surface(2048, 1024)
        for y in range(100, 2000, 300) if camera == "camera-1" else ():
            draw_pit(coil, 300, y)
        save_as_frames(coil, frames_directory / "line-1" / camera / "ingot-1-0009", 512)
    source = frames_directory / ("site.yaml" if has_scale else "line-1/camera-1")
    rules_path = write_yaml(
        tmp_path / "rules.yaml", {"grading": {"rules": GRADING_RULES, "unknown": "rework"}}
    )
    stricter_recipe = millscan.load_recipe("ingot").model_copy(
        update={"grading": millscan.load_recipe(rules_path).grading}
    )
    for name, recipe in (("old", "ingot"), ("again", stricter_recipe)):
        run_inline(source, tmp_path / name, recipe=recipe, continuous=True)
    shutil.rmtree(frames_directory)

    result = run_cli("regrade", tmp_path / "old", "--recipe", rules_path, "--out", tmp_path / "new")
    assert result.returncode == 0, result.stderr
    assert read_all_tables(tmp_path / "new") == read_all_tables(tmp_path / "again")
    assert read_rows(tmp_path / "new", "repeats")
    comparison = millscan.compare(tmp_path / "old", tmp_path / "new")
    assert comparison["pieces"]["changed"]
    assert comparison["defects"]["unchanged"] == len(read_rows(tmp_path / "old", "defects"))


def test_regrade_rejects_changes_that_need_frames(tmp_path):
    run_inline(save_image(tmp_path / "1.png", draw_pit(draw_surface(), 99, 99)), tmp_path / "old")
    with pytest.raises(millscan.ConfigError, match=r"also changes .*method"):
        millscan.regrade(tmp_path / "old", tmp_path / "new", "paper")
    rules_path = write_yaml(
        tmp_path / "r.yaml", {"grading": {"rules": [GRADING_RULES[0] | {"classes": "crack"}]}}
    )
    with pytest.raises(millscan.ConfigError, match="names crack"):
        millscan.regrade(tmp_path / "old", tmp_path / "new", rules_path)
    assert not (tmp_path / "new").exists()


def test_size_equal_to_limit_matches_rule_in_run_and_regrade(tmp_path):
    for i in range(12):
        save_image(
            tmp_path / "in" / f"{i}.png", draw_pit(draw_surface(), 100 + 16 * i, 40 + 16 * i)
        )
    site = millscan.load_site(tmp_path / "in", camera={"mm_per_px": 0.3})
    run_inline(site, tmp_path / "plain")
    min_length_mm = min(row["length_mm"] for row in read_rows(tmp_path / "plain", "defects"))
    rule = {"name": "long", "verdict": "reject", "min_length_mm": min_length_mm}
    rules_path = write_yaml(tmp_path / "r.yaml", {"grading": {"rules": [rule]}})
    assert run_inline(site, tmp_path / "run", recipe=rules_path).tally.pieces == {"reject": 12}
    assert millscan.regrade(tmp_path / "plain", tmp_path / "again", rules_path) == {"reject": 12}


def test_identical_file_names_are_distinguished_by_camera(tmp_path):
    save_image(tmp_path / "top" / "1.png", draw_pit(draw_surface(), 99, 99))
    save_image(tmp_path / "bottom" / "1.png", draw_surface())
    for camera_names in (("top", "bottom"), ("bottom", "top")):
        site = write_site_file(
            tmp_path, {name: {"source": name} for name in camera_names}, {"by": "frame"}
        )
        run_inline(site, tmp_path / f"out-{camera_names[0]}")
    comparison = millscan.compare(tmp_path / "out-top", tmp_path / "out-bottom")
    assert (comparison["pieces"]["compared"], comparison["pieces"]["changed"]) == (2, [])


def test_missing_belt_piece_does_not_shift_later_matches(tmp_path):
    belt = draw_surface(1536, 512, side_px=60)
    for top in (0, 512, 1024):
        belt[top : top + 100] = belt[top + 400 : top + 512] = 20
    belt[100:400, 60:-60] //= 3
    save_as_frames(draw_pit(belt, 200, 700), tmp_path / "in")
    site = write_site_file(tmp_path, {"top": {"source": "in"}}, {"by": "belt"})
    run_inline(site, tmp_path / "old")
    run_inline(site, tmp_path / "new", recipe=Recipe(region={"min_metal_level": 80}))
    pieces = millscan.compare(tmp_path / "old", tmp_path / "new")["pieces"]
    assert (pieces["compared"], len(pieces["only_old"]), pieces["changed"]) == (2, 1, [])
