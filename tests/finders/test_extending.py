"""Tests for recipes with several finders, and for the plugin examples in docs/extending.md."""

import re
import sys
import tomllib

import pytest

import millscan
from millscan.config.recipe import Recipe
from millscan.core import plugins, resources
from millscan.finders import hashing
from tests.helpers import (
    count_written_frames,
    draw_pit,
    draw_surface,
    read_rows,
    run_cli,
    run_in_thread,
    save_image,
    wait_until,
)


def read_code_blocks(language):
    text = (resources.RESOURCE_DIRECTORY / "docs" / "extending.md").read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    """A directory on `sys.path` that contains the documented examples as an installed package."""
    for code in read_code_blocks("python"):
        (tmp_path / code.split()[1]).write_text(code)
    dist_info_directory = tmp_path / "examples-1.dist-info"
    dist_info_directory.mkdir()
    (dist_info_directory / "METADATA").write_text("Name: examples\nVersion: 1\n")
    tables = (tomllib.loads(block)["project"]["entry-points"] for block in read_code_blocks("toml"))
    (dist_info_directory / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n{name} = {target}\n"
            for table in tables
            for group, entry_points in table.items()
            for name, target in entry_points.items()
        )
    )
    for name, text in zip(("recipe", "site"), read_code_blocks("yaml"), strict=True):
        (tmp_path / f"{name}.yaml").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    plugins.load_plugin.cache_clear()
    return tmp_path


@pytest.mark.slow
def test_plugin_finder_runs_before_built_in_finder_under_ray(plugin_directory):
    image = draw_pit(draw_surface(), 100, 100, 20)
    image[190:200, 400:410] = 230
    save_image(plugin_directory / "in" / "1.png", image)
    process = run_cli(
        "run",
        plugin_directory / "in",
        "--recipe",
        plugin_directory / "recipe.yaml",
        "--out",
        plugin_directory / "out",
        "--engine",
        "ray",
    )
    assert process.returncode == 0, process.stderr
    soot_row, bright_row = read_rows(plugin_directory / "out", "defects")
    assert ([soot_row[key] for key in ("x0", "y0", "x1", "y1")], bright_row["x0"] > 390) == (
        pytest.approx([80, 80, 120, 120], abs=2),
        True,
    )


def test_plugin_camera_runs_as_live_stream(plugin_directory):
    with run_in_thread(plugin_directory / "site.yaml", plugin_directory / "out") as monitor:
        wait_until(lambda: count_written_frames(monitor) >= 3)
    assert {
        (row["status"], row["width"]) for row in read_rows(plugin_directory / "out", "frames")
    } == {("inspected", 512)}


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"finders": ["sooot"]}, "neither built in nor installed.*soot"),
        ({"finders": "recipes"}, "neither built in nor installed"),
        ({"finders": [{"name": "paper", "settings": {"sigmas": "3"}}]}, "unsupported key"),
        ({"finders": ["detector"]}, "needs a detector"),
        ({"finders": ["adaptive"], "model": "strip"}, "list `detector`"),
    ],
)
def test_invalid_finder_list_is_rejected(plugin_directory, settings, expected_message):
    with pytest.raises(millscan.ConfigError, match=expected_message):
        millscan.Inspector(Recipe(**settings))


@pytest.mark.parametrize(
    ("create_result", "expected_message"),
    [
        (lambda: [[0, 0, 9, 9]], "must return"),
        (lambda: millscan.Finds.of([[64, 64, 32, 32]]), "x0, y0, x1, y1"),
        (lambda: millscan.Finds.of([[0.1, 0.1, 0.5, 0.5]]), "in pixels"),
        (lambda: millscan.Finds.of([[0, 0, 9, 9, 1]] * 4), "shape"),
    ],
)
def test_invalid_finder_result_fails_frame_with_explanation(
    plugin_directory, monkeypatch, create_result, expected_message
):
    monkeypatch.setattr("soot.Soot.find", lambda *_: create_result())
    result = millscan.inspect(draw_surface(), Recipe(finders="soot"))
    assert (result.status, expected_message in result.detail) == ("failed", True)


def test_finder_list_is_equivalent_to_method_and_beside_keys():
    image = draw_pit(draw_surface(), 100, 100)
    for settings, finders in (
        ({"method": "paper"}, ["paper"]),
        ({"model": "strip", "detect": {"beside": True}}, ["detector", "adaptive"]),
    ):
        explicit_recipe = Recipe(finders=finders, model=settings.get("model"))
        assert millscan.inspect(image, explicit_recipe) == millscan.inspect(
            image, Recipe(**settings)
        )


def test_classifier_labels_proposals_that_detector_misses():
    recipe = Recipe(model="ingot", finders=[{"name": "detector", "model": "strip"}, "adaptive"])
    image = draw_surface()
    image[40:220, 100:106] = 230
    image[100:104, 400:404] = 60
    result = millscan.inspect(image, recipe)
    labels = {find.x0 > 300: find.label for find in result.defects + result.dismissed}
    assert (labels[False], labels[True] != "unclassified") == ("scratches", True)


def test_hash_covers_the_constants_of_a_plugin(plugin_directory, monkeypatch):
    recipe = Recipe(finders="soot")
    hashes = {hashing.compute_method_hash(recipe)}
    for version in (1, 2):
        monkeypatch.setattr("soot.VERSION", version, raising=False)
        hashes.add(hashing.compute_method_hash(recipe))
    assert len(hashes) == 3


def test_helper_module_does_not_shadow_plugin_finder_of_same_name(plugin_directory):
    entry_points = plugin_directory / "examples-1.dist-info" / "entry_points.txt"
    entry_points.write_text("[millscan.finders]\nrecipes = soot:Soot\n")
    image = draw_surface()
    image[100:120, 100:120] = 10
    assert millscan.inspect(image, Recipe(finders="recipes")).defects
