"""Assignment of steps to stages, and isolation of errors within a batch."""

import logging

import pytest

import millscan
from millscan.engine.stages import assign_steps
from millscan.engine.steps import ClassifyStep, MergeStep
from millscan.finders.ensemble import FinderEnsemble
from millscan.models.onnx_backend import OnnxClassifierNetwork
from tests.helpers import draw_pit, draw_surface, read_all_tables, read_rows, run_inline, save_image


@pytest.fixture
def frame_directory(tmp_path):
    """Six frames with a pit each. Only the pit of `3.png` contains black pixels."""
    for index in range(6):
        image = draw_pit(draw_surface(seed=index), 200, 100)
        image[96:104, 196:204] = 0 if index == 3 else 50
        save_image(tmp_path / "in" / f"{index}.png", image)
    return tmp_path / "in"


def test_step_assignment_depends_on_recipe():
    assert assign_steps(FinderEnsemble(millscan.load_recipe("ingot")))["classify"] == [ClassifyStep]
    steps = assign_steps(FinderEnsemble(millscan.load_recipe("default")))
    assert (steps["merge"], steps["classify"]) == ([MergeStep], [])


def test_inference_error_fails_only_its_own_frame_and_is_logged(
    frame_directory, tmp_path, monkeypatch, caplog
):
    run_inline(frame_directory, tmp_path / "expected", recipe="ingot")
    original_call = OnnxClassifierNetwork.__call__

    def fail_on_black_pixels(network, crops):
        if crops.min() < 15:
            raise RuntimeError("inference failed")
        return original_call(network, crops)

    monkeypatch.setattr(OnnxClassifierNetwork, "__call__", fail_on_black_pixels)
    with caplog.at_level(logging.WARNING, "millscan"):
        summary = run_inline(frame_directory, tmp_path / "out", recipe="ingot")

    assert summary.tally.frames == {"inspected": 5, "failed": 1}
    assert (
        "3.png: failed: Classify: RuntimeError: inference failed" in summary.tally.loss_messages[0]
    )
    assert "failed in the classify stage" in caplog.text
    verdicts = {row["piece"]: row["verdict"] for row in read_rows(tmp_path / "out", "pieces")}
    assert verdicts["3"] == "incomplete"
    expected_defects = read_all_tables(tmp_path / "expected")["defects"]
    assert read_all_tables(tmp_path / "out")["defects"] == [
        row for row in expected_defects if row["piece"] != "3"
    ]
