"""Replacement of a recipe's model by `--model`."""

import pytest

import millscan
from millscan.config.recipe import Recipe
from tests.helpers import draw_pit, draw_surface, read_rows, run_inline, save_image, write_yaml

CALIBRATED_SETTINGS = {"model": "surface", "shrink": 1, "learnt": {"min_strength": 1.5}}


@pytest.mark.parametrize(
    ("settings", "expected_names"),
    [
        ({}, ["learnt"]),
        ({"method": "paper", "extract": {"dog_threshold": 30}}, ["learnt"]),
        ({"detect": {"beside": True}}, ["learnt", "adaptive"]),
        ({"finders": ["adaptive", "learnt"]}, ["adaptive", "learnt"]),
    ],
)
def test_classifier_keeps_calibrated_finder(settings, expected_names):
    calibrated = Recipe(**CALIBRATED_SETTINGS, **settings)
    recipe = millscan.load_recipe(millscan.load_recipe(calibrated, "ingot"), "ingot")
    assert [entry.name for entry in recipe.finders] == expected_names
    assert recipe.finders[expected_names.index("learnt")].model == calibrated.model
    assert (recipe.model.name, recipe.shrink, recipe.learnt.min_strength) == ("ingot", 1, 1.5)
    assert Recipe(**recipe.model_dump()) == recipe


def test_detector_replaces_calibrated_finder():
    recipe = millscan.load_recipe(Recipe(**CALIBRATED_SETTINGS), "strip")
    assert (recipe.finders, recipe.learnt.min_strength) == (None, None)


def test_run_with_calibration_and_classifier_can_be_appended_to_and_regraded(tmp_path):
    options = {"recipe": write_yaml(tmp_path / "mill.yaml", CALIBRATED_SETTINGS), "model": "ingot"}
    for index in range(2):
        save_image(tmp_path / f"in/{index}.png", draw_pit(draw_surface(seed=index), 200, 100, 20))
        run_inline(tmp_path / "in", tmp_path / "out", append=bool(index), **options)
    defects = read_rows(tmp_path / "out", "defects")
    assert len({row["piece"] for row in defects}) == 2
    assert "unclassified" not in {row["label"] for row in defects}
    rules = {"grading": {"rules": [{"name": "any", "verdict": "reject"}]}}
    millscan.regrade(tmp_path / "out", tmp_path / "new", write_yaml(tmp_path / "rules.yaml", rules))
    assert [row["verdict"] for row in read_rows(tmp_path / "new", "pieces")] == ["reject"] * 2
