"""Tests of the grading rules and of periodic defect detection."""

from dataclasses import replace

import numpy as np
import pytest

from millscan.config.grading import GradingSettings
from millscan.pieces.defect_table import DEFECT_RECORD_DTYPE
from millscan.pieces.grading import (
    DefectColumns,
    InspectedSurface,
    evaluate_rules,
    select_most_severe_grade,
)
from millscan.pieces.repeats import find_repeats
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_rows,
    run_inline,
    save_as_frames,
    write_site_file,
)

# label, y, size, edge distance, face
DEFECTS = [
    ("pit", 30, 5, 400, "top"),
    ("pit", 2000, 20, 10, "top"),
    ("pit", 2300, 5, 400, "bottom"),
    ("stain", 4900, 80, 400, "top"),
]


def create_columns(defects=DEFECTS, has_scale=True):
    """Return the columns for square `defects` on a 5000 mm piece. The third is repeating."""
    labels, y, size, edge_distance, faces = map(np.array, zip(*defects, strict=True))
    defect_records = np.zeros(len(y), DEFECT_RECORD_DTYPE)
    (
        defect_records["y0"],
        defect_records["y1"],
        defect_records["x1"],
        defect_records["edge"],
        defect_records["score"],
    ) = (
        y,
        y + size,
        size,
        edge_distance,
        0.9,
    )
    return DefectColumns(
        defect_records, labels, faces, np.arange(len(y)) == 2, (0, 5000), has_scale
    )


def grade_defects(columns, *rules, incomplete_reason=None, **settings):
    """Return the verdict, rule name and defect indices. A rule's default verdict is `rework`."""
    rules = [{"name": f"rule {i}", "verdict": "rework"} | rule for i, rule in enumerate(rules)]
    grade = select_most_severe_grade(
        evaluate_rules(columns, GradingSettings(rules=rules, **settings)) if columns else (),
        incomplete_reason=incomplete_reason,
    )
    return grade.verdict, grade.rule, grade.defect_indices.tolist()


@pytest.mark.parametrize(
    ("conditions", "expected_indices"),
    [
        ({"classes": "stain"}, [3]),
        ({"min_size_mm": 20}, [1, 3]),
        ({"min_area_mm2": 401}, [3]),
        ({"min_score": 0.95}, []),
        ({"zone": "edge"}, [1]),
        ({"zone": "centre"}, [0, 2, 3]),
        ({"zone": "head"}, [0]),
        ({"zone": "tail"}, [3]),
        ({"faces": ["bottom"]}, [2]),
        ({"repeating": True}, [2]),
        ({"min_count": 5}, []),
        ({"min_count": 2, "per_length_mm": 500}, [1, 2]),
        ({"min_count": 3, "per_length_mm": 500}, []),
        ({"classes": "pit", "min_total_area_mm2": 440}, [0, 1, 2]),
        ({"classes": "pit", "min_total_area_mm2": 440, "per_length_mm": 1000}, []),
    ],
)
def test_rule_reports_matching_defects(conditions, expected_indices):
    expected = ("rework", "rule 0", expected_indices) if expected_indices else ("pass", None, [])
    assert grade_defects(create_columns(), conditions, unlisted="pass") == expected


def test_most_severe_rule_wins_and_only_reject_outranks_gap():
    assert grade_defects(create_columns(), {}, {"verdict": "hold", "classes": "stain"})[:2] == (
        "hold",
        "rule 1",
    )
    assert (
        grade_defects(create_columns(), {"verdict": "hold"}, incomplete_reason="gap")[0]
        == "incomplete"
    )
    assert (
        grade_defects(create_columns(), {"verdict": "reject"}, incomplete_reason="gap")[0]
        == "reject"
    )


@pytest.mark.parametrize("label", ["unknown", "unclassified", "a new class"])
def test_detection_without_covering_rule_holds_piece(label):
    assert (
        grade_defects(create_columns([(label, 0, 1, 400, "top")]), {"classes": "pit"})[0] == "hold"
    )


def test_size_rule_without_scale_holds_piece():
    outcome = grade_defects(
        create_columns(has_scale=False), {"verdict": "reject", "min_size_mm": 500}
    )
    assert outcome[:2] == ("hold", "rule 0 (needs mm_per_px)")


@pytest.mark.parametrize("seed", range(20))
def test_period_is_found_among_random_pits_despite_missed_repeats(seed):
    rng = np.random.default_rng(seed)
    period = rng.uniform(150, 2500)
    cycle_numbers = np.delete(np.arange(24), [3, 4, 11, 17, 19])
    x = np.r_[rng.normal(700, 0.7, len(cycle_numbers)), rng.uniform(0, 1500, 300)]
    y = np.r_[
        cycle_numbers * period + rng.normal(0, 0.7, len(cycle_numbers)),
        rng.uniform(0, 24 * period, 300),
    ]
    (repeat,) = find_repeats(x, y, tolerance=3, min_count=5)
    assert repeat.period == pytest.approx(period, rel=0.02)
    assert set(repeat.member_indices) >= set(range(len(cycle_numbers)))


@pytest.mark.parametrize(("pit_count", "width"), [(8, 2), (60, 2), (300, 1500), (3000, 1500)])
def test_random_pits_yield_no_repeat_series(pit_count, width):
    for seed in range(20 if pit_count < 1000 else 3):
        rng = np.random.default_rng(seed)
        x, y = rng.uniform(0, width, pit_count), rng.uniform(0, 20_000, pit_count)
        assert find_repeats(x, y, tolerance=3, min_count=5) == []


def test_damaged_roll_yields_one_repeat_row(tmp_path):
    image = draw_surface(3072)
    for cycle_number in (0, 1, 2, 4, 5, 6, 7):
        draw_pit(image, 300, 100 + 377 * cycle_number)
    save_as_frames(image, tmp_path / "in" / "coil")
    run_inline(
        write_site_file(tmp_path, {"top": {"source": "in", "mm_per_px": 0.5}}), tmp_path / "out"
    )
    (repeat,) = read_rows(tmp_path / "out", "repeats")
    assert (repeat["period_mm"], repeat["x_mm"]) == pytest.approx((188.5, 150), rel=0.02)
    assert (repeat["count"], repeat["missed"]) == (7, 1)
    assert set(repeat["defect_ids"]) == {
        row["defect_id"] for row in read_rows(tmp_path / "out", "defects")
    }


@pytest.mark.parametrize(
    ("conditions", "unlisted_indices"),
    [
        ({"classes": "pit", "faces": "top"}, [2, 3]),
        ({"classes": "pit", "zone": "edge"}, [0, 2, 3]),
        ({"classes": "pit", "repeating": True}, [0, 1, 3]),
        ({"classes": "pit", "min_size_mm": 500}, [3]),
        ({"min_size_mm": 50}, [0, 1, 2]),
    ],
)
def test_rule_covers_only_defects_that_pass_its_filters(conditions, unlisted_indices):
    assert grade_defects(create_columns(), conditions) == (
        "hold",
        "class with no rule",
        unlisted_indices,
    )


def test_edge_rule_without_visible_edge_holds_piece():
    columns = create_columns([("pit", 0, 1, np.inf, "top")])
    rules = {"classes": "pit", "zone": "edge"}, {"classes": "pit", "verdict": "pass"}
    assert grade_defects(columns, *rules)[:2] == ("hold", "rule 0 (no edge in view)")


def test_edge_distance_uses_neighboring_cameras(tmp_path):
    image = draw_pit(draw_surface(512, 1536, side_px=100), 700, 99)
    cameras = {}
    for camera_index in range(3):
        save_as_frames(
            image[:, 512 * camera_index : 512 * camera_index + 512],
            tmp_path / str(camera_index) / "a",
        )
        cameras[str(camera_index)] = {
            "source": str(camera_index),
            "mm_per_px": 1,
            "offset_mm": 512 * camera_index,
        }
    run_inline(write_site_file(tmp_path, cameras), tmp_path / "out")
    assert read_rows(tmp_path / "out", "defects")[0]["edge_mm"] == pytest.approx(590, abs=12)


def test_doubted_label_is_not_allowed_by_its_rule():
    columns = replace(create_columns(), doubted_indices=[3])
    rules = {"classes": ["pit", "stain"], "min_size_mm": 500}
    assert grade_defects(columns, rules) == ("hold", "doubtful find", [3])
    assert grade_defects(columns, rules | {"min_size_mm": 50})[0] == "rework"


def test_zone_rule_allows_only_defects_entirely_within_zone():
    head_rule = {"classes": "pit", "zone": "head", "verdict": "pass"}
    assert grade_defects(create_columns([("pit", 10, 20, 400, "top")]), head_rule)[0] == "pass"
    assert grade_defects(create_columns([("pit", 10, 250, 400, "top")]), head_rule)[0] == "hold"
    rules = ({"classes": "pit", "zone": zone, "min_size_mm": 99} for zone in ("edge", "centre"))
    assert grade_defects(create_columns([("pit", 900, 20, 40, "top")]), *rules)[0] == "pass"


@pytest.mark.parametrize("verdict", ["pass", "rework"])
@pytest.mark.parametrize(
    "limit", [{"max_size_mm": 5}, {"max_length_mm": 5}, {"max_width_mm": 5}, {"max_area_mm2": 25}]
)
def test_defect_above_maximum_is_not_covered(verdict, limit):
    rule = {"classes": "pit", "verdict": verdict} | limit
    assert grade_defects(create_columns(DEFECTS[:3]), rule) == ("hold", "class with no rule", [1])
    assert grade_defects(create_columns(DEFECTS[:1]), rule)[0] == verdict
    assert grade_defects(create_columns(DEFECTS[:1], has_scale=False), rule)[0] == "hold"


@pytest.mark.parametrize(
    ("conditions", "expected_verdict"),
    [
        ({"period_mm": 510}, "rework"),
        ({"period_mm": 530}, "pass"),
        ({"period_mm": 510, "period_tolerance_mm": 5}, "pass"),
        ({"period_mm": 530, "period_tolerance_mm": 40}, "rework"),
    ],
)
def test_period_selects_series(conditions, expected_verdict):
    columns = replace(create_columns(), repeat_periods=np.array([np.nan, np.nan, 500, np.nan]))
    assert grade_defects(columns, conditions, unlisted="pass")[0] == expected_verdict


@pytest.mark.parametrize(
    ("conditions", "is_match"),
    [
        ({"min_count_per_m2": 0.4}, True),
        ({"min_count_per_m2": 0.41}, False),
        ({"min_count_per_m2": 0.6, "faces": "top"}, True),
        ({"min_count_per_m2": 0.61, "faces": "top"}, False),
        ({"min_count_per_m2": 2, "per_length_mm": 500}, True),
        ({"min_count_per_m2": 2.1, "per_length_mm": 500}, False),
        ({"min_count_per_m2": 0.4, "per_length_mm": 99_000}, True),
        ({"min_count_per_m2": 0.4, "min_count": 5}, False),
    ],
)
def test_density_uses_area_of_faces_in_scope(conditions, is_match):
    settings = GradingSettings(rules=[{"name": "dense", "verdict": "reject"} | conditions])
    surfaces = [InspectedSurface(face, 1000, 5000) for face in ("top", "bottom")]
    grades = evaluate_rules(create_columns(), settings, True, surfaces)
    assert any(grade.rule == "dense" for grade in grades) == is_match


def test_windowed_match_involves_every_window_that_reaches_limit():
    columns = create_columns([("pit", y, 5, 400, "top") for y in (0, 50, 99, 900, 2000, 2050)])
    rule = {"name": "a", "verdict": "hold", "classes": "pit", "min_count": 2, "per_length_mm": 100}
    (grade,) = evaluate_rules(columns, GradingSettings(rules=[rule]))
    assert grade.defect_indices.tolist() == [0, 1, 2]
    assert grade.involved_indices.tolist() == [0, 1, 2, 4, 5]


@pytest.mark.parametrize(
    "limits",
    [
        {"min_size_mm": 6, "max_size_mm": 5},
        {"min_length_mm": 6, "max_size_mm": 5},
        {"min_size_mm": 6, "max_length_mm": 5, "max_width_mm": 5},
        {"min_area_mm2": 26, "max_size_mm": 5},
        {"period_tolerance_mm": 5},
    ],
)
def test_contradictory_limits_are_refused(limits):
    with pytest.raises(ValueError, match=next(iter(limits))):
        GradingSettings(rules=[{"name": "a", "verdict": "pass"} | limits])


def test_known_period_needs_fewer_marks_and_matches_no_other_roll():
    def find_periods(y):
        repeats = find_repeats(0 * y, y, tolerance=4, min_count=5, known_periods=[(485, 515)])
        return [round(series.period) for series in repeats]

    y = 500.0 * np.arange(5)
    assert find_repeats(0 * y, y, tolerance=4, min_count=5) == []
    assert find_periods(y) == [500]
    assert find_periods(250.0 * np.arange(12)) == [250]
    assert 500 not in find_periods(1000.0 * np.arange(5))
    rng = np.random.default_rng(0)
    false_positives = [find_periods(rng.uniform(0, 10_000, 5 + i % 55)) for i in range(1000)]
    assert sum(map(bool, false_positives)) <= 4  # the design rate is 1 in 1,000
