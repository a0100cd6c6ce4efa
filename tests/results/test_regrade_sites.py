"""Tests of regrading the results of a site with several cameras and products."""

import pytest

import millscan
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_all_tables,
    read_rows,
    run_cli,
    run_inline,
    save_as_frames,
    write_yaml,
)


def write_site(directory, can_verdict, alloy="1", **line_two):
    """Write a site whose line `one` has the products `can`, with its own rules, and `lid`."""
    camera = {"source": "in", "mm_per_px": 1}
    line = {"pieces": {"by": "folder"}, "attributes": {"pattern": r"(?P<alloy>\d)"}}
    write_yaml(directory / "main.yaml", {"grading": {}})
    site = {
        "recipe": "main.yaml",
        "lines": {
            "one": line | {"cameras": {"top": camera}},
            "two": line | {"cameras": {"top": camera | line_two}, "products": []},
        },
        "products": {
            "can": {"when": {"alloy": alloy}, "grading": {"unknown": can_verdict}},
            "lid": {"when": {"alloy": "2"}},
        },
    }
    return write_yaml(directory / "site.yaml", site)


def read_verdicts(output_directory):
    rows = read_rows(output_directory, "pieces")
    return [row["verdict"] for row in sorted(rows, key=lambda row: (row["line"], row["piece"]))]


@pytest.fixture
def output_directory(tmp_path):
    for seed in (1, 2):
        image = draw_pit(draw_surface(512, side_px=40, end_px=64, seed=seed), 200, 200)
        save_as_frames(image, tmp_path / "in" / str(seed))
    run_inline(write_site(tmp_path, "reject"), tmp_path / "out")
    return tmp_path / "out"


def test_regrading_with_site_equals_new_run(output_directory, tmp_path):
    write_yaml(tmp_path / "camera.yaml", {"grading": {"unknown": "rework"}})
    site = write_site(tmp_path, "pass", recipe="camera.yaml")
    millscan.regrade(output_directory, tmp_path / "regraded", site)
    assert read_verdicts(tmp_path / "regraded") == ["pass", "hold", "rework", "rework"]
    run_inline(site, tmp_path / "rerun")
    assert read_all_tables(tmp_path / "regraded") == read_all_tables(tmp_path / "rerun")


def test_rules_file_keeps_product_rules_and_says_so(output_directory, tmp_path):
    rules = write_yaml(tmp_path / "rules.yaml", {"grading": {"unknown": "pass"}})
    result = run_cli("regrade", output_directory, "--recipe", rules, "--out", tmp_path / "new")
    assert read_verdicts(tmp_path / "new") == ["reject", "pass", "pass", "pass"]
    assert "Product can keeps its own" in result.stdout


def test_site_that_changes_more_than_rules_is_refused(output_directory, tmp_path):
    write_yaml(tmp_path / "fine.yaml", {"shrink": 1})
    for changes, message in (({"recipe": "fine.yaml"}, "shrink"), ({"alloy": "*"}, "product can")):
        site = write_site(tmp_path, "pass", **changes)
        with pytest.raises(millscan.ConfigError, match=message):
            millscan.regrade(output_directory, tmp_path / "new", site)
