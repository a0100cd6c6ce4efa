"""Tests of loading, validating and hashing recipes and sites."""

import pytest

import millscan
from millscan.config.settings import parse_settings, read_yaml
from millscan.config.site import Site, load_site
from millscan.core import resources
from millscan.finders import hashing
from millscan.finders.ensemble import FinderEnsemble
from millscan.finders.recipes import load_recipe
from tests.helpers import draw_pit, draw_surface, run_inline, save_image, write_site_file


@pytest.mark.parametrize(
    ("text", "error_pattern"),
    [
        ("extract: {sigmaz: 3}", "extract.sigmaz: no such setting"),
        ("extract: {sigmas: '4,5'}", "extract.sigmas: .*'4,5'"),
        ("extract: {sigmas: .nan}", "extract.sigmas"),
        ("extract: {dog_window_px: 44}", "extract.dog_window_px: must be odd"),
        ("shrink: 2\nshrink: 3", "given twice"),
        ("model: nowhere", "model: .*Bundled models"),
        ("format: 2", "format"),
        ("- a list", "key: value"),
        ("", "key: value"),
        ("a: [", "not valid YAML"),
        ("# " + "x" * (1 << 20), "1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_recipe_error_names_file_and_key(tmp_path, text, error_pattern):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(millscan.ConfigError, match=f"(?s)recipe.yaml.*{error_pattern}"):
        load_recipe(tmp_path / "recipe.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_recipe_accepts_windows_encodings_and_line_endings(tmp_path, encoding):
    text = (resources.RECIPES_DIRECTORY / "ingot.yaml").read_text()
    (tmp_path / "ingot.yaml").write_text(text, encoding, newline="\r\n")
    assert load_recipe(tmp_path / "ingot.yaml") == load_recipe("ingot")


def hash_recipe(recipe):
    return hashing.compute_recipe_hash(
        recipe, hashing.compute_models_hash(recipe), hashing.compute_method_hash(recipe)
    )


def test_numeric_and_boolean_names_remain_strings(tmp_path):
    (tmp_path / "site.yaml").write_text("lines:\n  007:\n    cameras:\n      no: {source: .}\n")
    assert list(load_site(tmp_path / "site.yaml").get_cameras()) == [("007", "no")]


def test_paper_recipe_values_are_frozen():
    extract, merge = (paper := load_recipe("paper")).extract, paper.merge
    assert (paper.shrink, extract.sigmas, extract.max_iterations, extract.stop_change) == (
        2,
        5,
        5,
        6,
    )
    assert (extract.gradient_window_px, extract.dog_window_px, merge.max_distance_px) == (
        25,
        45,
        150,
    )
    assert (extract.dog_threshold, extract.dilate_px, extract.min_marked_px) == (26, 5, 6)
    assert merge.max_difference == 0.082


def test_recipe_hash_covers_settings_and_model_but_not_name():
    paper = load_recipe("paper")
    assert hash_recipe(paper.model_copy(update={"name": "other"})) == hash_recipe(paper)
    recipes = [paper, load_recipe(), load_recipe("paper", "ingot"), load_recipe("paper", "strip")]
    assert len(set(map(hash_recipe, recipes))) == 4


def test_class_mismatch_between_recipe_and_model_is_rejected(tmp_path):
    with pytest.raises(millscan.ConfigError, match="'crack' names crack"):
        FinderEnsemble(load_recipe("ingot", "strip"))
    (tmp_path / "r.yaml").write_text("model: ingot\nclassify: {harmless: [moth]}")
    with pytest.raises(millscan.ConfigError, match="disagree on the classes moth"):
        FinderEnsemble(load_recipe(tmp_path / "r.yaml"))


@pytest.mark.parametrize(
    ("settings_a", "settings_b", "error_pattern"),
    [
        ({"mm_per_px": 0}, {}, "mm_per_px"),
        ({"mm_per_px": 1}, {}, "every camera"),
        ({"mm_per_px": 1}, {"mm_per_px": 1}, "same face and offset_mm"),
        ({"offset_mm": 5}, {}, "need mm_per_px"),
        ({"source": "missing"}, {}, "does not exist"),
        ({"flat_field": "site.yaml"}, {}, "flat_field"),
        ({"source": None, "rtsp": {"url": "rtsp://name:word@127.0.0.1/a"}}, {}, "rtsp.url"),
    ],
)
def test_invalid_line_is_rejected_before_output_is_written(
    tmp_path, settings_a, settings_b, error_pattern
):
    save_image(tmp_path / "in" / "1.png", draw_surface())
    site_path = write_site_file(
        tmp_path, {"a": {"source": "in"} | settings_a, "b": {"source": "in"} | settings_b}
    )
    with pytest.raises(millscan.ConfigError, match=error_pattern) as exception_info:
        run_inline(site_path, tmp_path / "out")
    assert "word@" not in str(exception_info.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "path", sorted((resources.RESOURCE_DIRECTORY / "configs/sites").glob("*.yaml")), ids=str
)
def test_example_sites_are_valid_except_for_paths(path, monkeypatch):
    monkeypatch.setattr("millscan.config.line.Camera.validate_paths", lambda _: None)
    assert parse_settings(Site, read_yaml(path), path).get_cameras()


def test_calibrated_recipe_can_list_detector_before_learnt_finder(tmp_path):
    (tmp_path / "mill.yaml").write_text(
        "model: surface\nadaptive: {second_opinion: true}\n"
        "finders: [{name: detector, model: strip}, learnt]"
    )
    assert (
        millscan.Inspector(tmp_path / "mill.yaml").inspect(draw_pit(draw_surface(), 99, 99)).defects
    )
