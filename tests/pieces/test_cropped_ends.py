"""Tests of cropped ends and densities in runs and regrades, and of early alarms."""

import pytest

import millscan
from millscan.config.grading import GradingSettings
from millscan.finders.setups import create_job, replace_grading
from millscan.pieces.camera_coverage import CameraCoverage, CoverageGap
from millscan.pieces.defects import Defect
from millscan.pieces.extent import is_blocking_gap
from millscan.pieces.geometry import FrameLocation
from millscan.pieces.piece import IncrementalGrader, Piece
from millscan.pieces.setup_context import SetupContext
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_rows,
    run_inline,
    save_as_frames,
    write_site_file,
    write_yaml,
)

CROP = {"crop_head_mm": 400, "crop_tail_mm": 200}
REJECT_RULE = {"name": "a", "verdict": "reject"}


def read_verdicts(output_directory):
    return {row["piece"]: row["verdict"] for row in read_rows(output_directory, "pieces")}


def create_context(tmp_path, cameras=("top",), **grading):
    (tmp_path / "in").mkdir(exist_ok=True)
    site = write_site_file(
        tmp_path, {name: {"source": "in", "mm_per_px": 1, "face": name} for name in cameras}
    )
    setup, settings = (
        create_job(millscan.load_site(site), tmp_path).get_active_setups()[0],
        GradingSettings(**grading),
    )
    return SetupContext(
        setup.map_recipes(
            lambda hashed: replace_grading(hashed, settings, should_check_rules=False)
        )
    )


def test_cropped_ends_and_density_agree_in_run_and_regrade(tmp_path):
    # The metal spans y = 64 to 1216, so the crop lines are at 464 and 1016, and leave 0.24 m².
    pieces = {  # name: pit positions, indices of damaged frames, expected verdict
        "cropped pits": ([150, 230, 330, 1100], [], "pass"),
        "sparse": ([150, 230, 600, 1100], [], "rework"),
        "dense": ([464, 600, 800], [], "reject"),
        "cropped gap": ([], [2], "pass"),
        "crossing gap": ([], [3], "incomplete"),
        "unseen head": ([], [0], "incomplete"),
    }
    for seed, (name, (pit_ys, damaged_indices, _)) in enumerate(pieces.items()):
        image = draw_surface(1280, side_px=40, end_px=64, seed=seed)
        for y in pit_ys:
            draw_pit(image, 200, y)
        paths = save_as_frames(image, tmp_path / "in" / name, 128)
        for index in damaged_indices:
            paths[index].write_bytes(b"")
    save_as_frames(draw_surface(640, side_px=40, end_px=64, seed=9), tmp_path / "in" / "short", 128)
    expected = {name: verdict for name, (*_, verdict) in pieces.items()} | {"short": "hold"}
    grading = CROP | {"unknown": "rework", "rules": [REJECT_RULE | {"min_count_per_m2": 10}]}
    rules = write_yaml(tmp_path / "rules.yaml", {"grading": grading})
    site = write_site_file(tmp_path, {"top": {"source": "in", "mm_per_px": 1}})
    run_inline(site, tmp_path / "cropped", recipe=rules)
    assert read_verdicts(tmp_path / "cropped") == expected
    assert len(read_rows(tmp_path / "cropped", "defects")) == 11

    no_rules = write_yaml(tmp_path / "none.yaml", {"grading": {}})
    millscan.regrade(tmp_path / "cropped", tmp_path / "uncropped", no_rules)
    assert read_verdicts(tmp_path / "uncropped") == expected | {
        "cropped pits": "hold",
        "sparse": "hold",
        "dense": "hold",
        "cropped gap": "incomplete",
        "short": "pass",
    }
    millscan.regrade(tmp_path / "uncropped", tmp_path / "again", rules)
    assert read_verdicts(tmp_path / "again") == expected


def test_cropped_marks_form_no_repeat(tmp_path):
    image = draw_surface(1280, side_px=40, end_px=64)
    for y in range(150, 1100, 150):
        draw_pit(image, 200, y)
    save_as_frames(image, tmp_path / "in" / "a", 128)
    grading = {"unknown": "pass", "rules": [REJECT_RULE | {"period_mm": 152}]}
    site = write_site_file(tmp_path, {"top": {"source": "in", "mm_per_px": 1}})
    run_inline(site, tmp_path / "out", recipe=write_yaml(tmp_path / "r.yaml", {"grading": grading}))
    assert read_verdicts(tmp_path / "out") == {"a": "reject"}
    rules = write_yaml(tmp_path / "cropped.yaml", {"grading": grading | CROP})
    assert millscan.regrade(tmp_path / "out", tmp_path / "cropped", rules) == {"pass": 1}
    assert read_rows(tmp_path / "cropped", "repeats") == []


@pytest.mark.parametrize(
    ("start", "end", "is_blocking"),
    [
        (0, 400, False),
        (-2, 100, False),
        (800, 1002, False),
        (0, 401, True),
        (-100, 200, True),
        (-1, 0, True),
        (1000, 1002, True),
    ],
)
def test_gap_blocks_unless_within_cropped_metal(tmp_path, start, end, is_blocking):
    gap, context = CoverageGap("top", start, end, "missing"), create_context(tmp_path, **CROP)
    assert is_blocking_gap(gap, (0, 1000), context) == is_blocking


def collect_alarms(context, boxes_by_frame, edge_distance=99):
    """Return the frame of each `reject` alarm, for 10 frames of 100 mm and one defect."""
    piece, defect, alarm_frames = Piece("", "", 0), None, []
    grader = IncrementalGrader(piece, context)
    for frame in range(10):
        metal_box = (0, 0, 500, 100 * frame + 100)
        piece.coverage_by_camera["top"] = CameraCoverage("top", 0, metal_box=metal_box)
        if box := boxes_by_frame.get(frame):
            location = FrameLocation("top", 0, None, 0, None, 0, 0, 0)
            votes = {"pit": (1, 1)}
            defect = Defect(("top", 0, 0), location, box, edge_distance, [], votes, False, b"", 0)
        elif defect:
            piece.defect_table.add_defect(defect)
            defect = None
        grades = grader.grade_open_defects([defect] if defect else [])
        alarm_frames += [frame for _, grade in grades if grade.verdict == "reject"]
    return alarm_frames


@pytest.mark.parametrize(("y", "expected_frames"), [(350, []), (550, [7]), (850, [])])
def test_alarm_waits_until_defect_is_clear_of_cropped_ends(tmp_path, y, expected_frames):
    context = create_context(tmp_path, rules=[REJECT_RULE], **CROP)
    assert collect_alarms(context, {y // 100: (0, y, 9, y + 9)}) == expected_frames


def test_alarm_waits_until_defect_cannot_outgrow_rule(tmp_path):
    context = create_context(tmp_path, rules=[REJECT_RULE | {"max_size_mm": 20}])
    assert collect_alarms(context, {0: (0, 90, 9, 100)}) == [1]
    assert collect_alarms(context, {0: (0, 90, 9, 100), 1: (0, 90, 9, 150)}) == []


def test_alarm_waits_for_edge_distance_from_other_cameras(tmp_path):
    context = create_context(tmp_path, ("top", "side"), rules=[REJECT_RULE | {"zone": "centre"}])
    assert collect_alarms(context, {0: (0, 0, 9, 9)}, float("inf")) == [1]


@pytest.mark.parametrize(
    "rule",
    [
        {"verdict": "reject", "min_count_per_m2": 1},
        {"verdict": "pass", "period_mm": 300},
        {"verdict": "pass", "zone": "tail"},
    ],
)
def test_no_alarm_for_what_the_rest_of_the_piece_decides(tmp_path, rule):
    rules = [{"name": "a", "classes": "pit"} | rule]
    context = create_context(tmp_path, rules=rules, unlisted="reject")
    assert collect_alarms(context, {0: (0, 0, 9, 9)}) == []
