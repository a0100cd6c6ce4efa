import re

import numpy as np
import pytest

from millscan.cli.scores import format_score_lines
from millscan.core import resources
from millscan.datasets.load import load_dataset
from millscan.learn.training.evaluate import evaluate_on_dataset
from millscan.learn.training.metrics import (
    AveragePrecisionAccumulator,
    compute_average_precision,
    compute_calibration_error,
    compute_classification_metrics,
    format_score,
)
from millscan.learn.training.task_selection import build_task_recommendation
from millscan.learn.training.threshold_sweep import ThresholdSweep
from millscan.simulation.archive import write_simulated_archive
from millscan.simulation.line import SimulationSettings
from tests.datasets.test_load import format_voc_annotation
from tests.helpers import draw_pit, draw_surface, run_cli, save_image


def test_metrics_match_hand_computed_values():
    metrics = compute_classification_metrics(list("aaab"), list("aabb"))
    assert (metrics["accuracy"], metrics["balanced_accuracy"]) == pytest.approx((0.75, 5 / 6))
    assert metrics["classes"]["b"] == pytest.approx(
        {"precision": 0.5, "recall": 1, "f1": 2 / 3, "count": 1, "found": 2}
    )
    is_correct = np.array([True, False, True])
    assert compute_average_precision(np.array([0.9, 0.8, 0.7]), is_correct, 4) == pytest.approx(
        (26 + 25 * 2 / 3) / 101
    )
    assert compute_calibration_error(np.array([0.9, 0.9, 0.9]), is_correct) == pytest.approx(
        0.9 - 2 / 3
    )


def test_format_score_shows_interval_and_omits_small_samples():
    assert (format_score(1, 4), format_score(1, 10), format_score(0.5, 100)) == (
        "too few", "100.0% (72-100)", "50.0% (40-60)"
    )  # fmt: skip


def test_boxes_on_one_piece_count_as_one_trial_in_confidence_interval():
    accumulator, box = AveragePrecisionAccumulator(), np.array([[0, 0, 9, 9]])
    for _ in range(50):
        accumulator.add_image(box, ["pit"], np.ones(1), box, ["pit"], "coil")
    assert accumulator.compute_metrics()["map50"] == 1
    assert accumulator.compute_metrics()["map50_range"][0] < 0.3


def test_task_recommendation_depends_on_candidate_recall(tmp_path):
    save_image(tmp_path / "a.png", draw_pit(draw_surface(), 100, 100))
    for box, expected_pattern in (
        ([92, 92, 109, 109], "1 of 1 .* classifier is suitable"),
        ([300, 9, 400, 99], "0 of 1 .*--task detect"),
    ):
        (tmp_path / "a.xml").write_text(format_voc_annotation(box=box))
        assert re.search(
            expected_pattern, build_task_recommendation(load_dataset(tmp_path), None, None)
        )


def test_boxes_match_one_to_one_and_clean_frames_count_false_positives(tmp_path):
    save_image(tmp_path / "a.png", draw_pit(draw_pit(draw_surface(), 100, 100), 400, 100))
    save_image(tmp_path / "b.png", draw_pit(draw_surface(), 100, 100))
    duplicate_box_annotation = (
        format_voc_annotation(box=[92, 92, 109, 109]).replace("</object></annotation>", "</object>")
        + format_voc_annotation(box=[90, 90, 110, 110])[12:]
    )
    (tmp_path / "a.xml").write_text(duplicate_box_annotation)
    metrics = evaluate_on_dataset(load_dataset(tmp_path))
    assert (metrics["candidates"]["recall"], metrics["candidates"]["precision"]) == pytest.approx(
        (1 / 2, 1 / 3)
    )
    assert metrics["false_alarms_per_clean_frame"] == 1


def test_threshold_sweep_matches_hand_computed_values():
    sweep = ThresholdSweep()
    for scores in ([], [0.6, 0.3]):
        sweep.add_clean_frame(np.array(scores))
    assert sweep.compute_metrics() == {}
    sweep.add_defective_frame(np.array([0.9, 0.5]), [0, 1], 3)
    sweep.add_defective_frame(np.array([]), [], 1)
    scores = sweep.compute_metrics()
    assert scores["frame_auroc"] == (2 + 0.5) / 4
    assert scores["trade_off"]["false_alarms_per_clean_frame"] == [0, 0.5, 0.5, 1]
    assert scores["trade_off"]["located"] == [0.25, 0.25, 0.5, 0.5]


@pytest.mark.slow
def test_evaluate_command_reports_frame_auroc_and_writes_chart(tmp_path):
    save_image(tmp_path / "in/a.png", draw_pit(draw_surface(), 100, 100))
    save_image(tmp_path / "in/b.png", draw_surface())
    (tmp_path / "in/a.xml").write_text(format_voc_annotation(box=[92, 92, 109, 109]))
    result = run_cli("evaluate", tmp_path / "in", "--chart", tmp_path / "chart.png")
    assert "Frame AUROC        too few" in result.stdout
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_bundled_ingot_model_classifies_defects_on_unseen_ingots(tmp_path):
    write_simulated_archive(
        tmp_path, SimulationSettings(seed=77, ingots=12, frames=2, width=2048, marks=4)
    )
    metrics = evaluate_on_dataset(load_dataset(tmp_path), "ingot")
    assert metrics["any_class"]["recall"] > 0.85
    assert metrics["accuracy"] > 0.9
    report = "\n".join(format_score_lines(metrics))
    assert "Accuracy" not in report
    assert re.search(r"mAP50 +[\d.]+% \(\d+-\d+\)", report)


@pytest.mark.slow
def test_bundled_strip_model_classifies_matched_detections_on_test_split(data_directory):
    assert (
        evaluate_on_dataset(
            load_dataset(data_directory / "neu", data_directory / "neu/split.csv"), "strip"
        )["accuracy"]
        > 0.9
    )


@pytest.mark.parametrize("name", ["ingot", "strip"])
def test_bundled_model_is_small_and_has_card(name):
    assert sum(file.stat().st_size for file in (resources.MODELS_DIRECTORY / name).iterdir()) < 3e6
    assert "millscan train" in (resources.MODELS_DIRECTORY / name / "CARD.md").read_text()
