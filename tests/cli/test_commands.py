"""End-to-end tests of the commands, each in a subprocess."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import cv2
import pytest

from tests.helpers import draw_pit, draw_surface, read_rows, run_cli, save_image

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    """The results directory and the stdout of one `millscan demo` run."""
    working_directory = tmp_path_factory.mktemp("demo")
    (working_directory / "pipeline.py").write_text(
        "raise SystemExit('a module in the working directory was imported')"
    )
    result = run_cli("demo", "--out", "results", cwd=working_directory)
    assert result.returncode == 0, result.stderr
    return working_directory / "results", result.stdout


@pytest.mark.slow
def test_demo_writes_report(demo_run):
    output_directory, stdout = demo_run
    assert "results/report.html" in stdout
    assert len({piece["verdict"] for piece in read_rows(output_directory, "pieces")}) >= 3
    assert read_rows(output_directory, "repeats")
    assert (output_directory / "report.html").stat().st_size > 50_000


@pytest.mark.slow
@pytest.mark.parametrize("page_name", ["results.md", "python.md"])
def test_documentation_examples_run(demo_run, page_name):
    examples = re.findall(
        r"```python\n(.*?)```", (DOCS_DIRECTORY / page_name).read_text("utf-8"), re.DOTALL
    )
    assert examples
    result = subprocess.run(
        [sys.executable, "-c", "\n".join(examples)],
        cwd=demo_run[0].parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert re.search("slag_inclusion|scratch|crack", result.stdout)


def test_help_imports_no_heavy_modules():
    script = (
        "import sys, millscan.cli; print({'ray', 'tensorflow', 'numpy', 'cv2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
    assert "demo" in run_cli("--help").stdout


@pytest.mark.slow
def test_exit_status_is_0_if_complete_and_3_if_frame_is_unreadable(tmp_path):
    save_image(tmp_path / "in" / "1.png", draw_pit(draw_surface(), 99, 99))
    inline_options = ("--engine", "inline", "--draw")
    result = run_cli("run", tmp_path / "in", "--out", tmp_path / "a", *inline_options)
    assert (result.returncode, "millscan train" in result.stdout) == (0, True)
    (annotated_path,) = (tmp_path / "a" / "drawn").rglob("*.jpg")
    assert (cv2.imread(str(annotated_path)) @ [-1, 0, 1]).max() > 80  # The box is drawn in red.

    (tmp_path / "in" / "2.jpg").touch()
    result = run_cli("run", tmp_path / "in", "--out", tmp_path / "b", *inline_options)
    assert (result.returncode, "2.jpg: unreadable" in result.stdout) == (3, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["run", "nowhere", "--out", "o"], "does not exist"),
        (["run", ".", "--out", "o"], "holds no frames"),
        (["run", ".", "--out", "o", "--recipe", "best"], "Built-in recipes"),
        (["run", ".", "--out", "o", "--workers", "sorce=2"], "workers.sorce"),
        (["train", ".", "--out", "o", "--arch", "alexnet"], "compact"),
        (["evaluate", "."], "holds no images"),
        (["report", "."], "holds no results"),
    ],
)
def test_invalid_usage_prints_message_and_exits_with_status_2(
    tmp_path, arguments, expected_message
):
    result = run_cli(*arguments, cwd=tmp_path)
    assert (result.returncode, expected_message in result.stderr, "Traceback" in result.stderr) == (
        2,
        True,
        False,
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_simulate_is_deterministic_and_labels_every_class(tmp_path):
    for name in "ab":
        run_cli(
            "simulate",
            "--out",
            tmp_path / name,
            "--width",
            1500,
            "--height",
            700,
            "--frames",
            2,
            "--marks",
            14,
        )
    labels = json.loads((tmp_path / "a" / "labels.json").read_text())
    assert len({annotation["category_id"] for annotation in labels["annotations"]}) == 10
    frame_name = labels["images"][-1]["file_name"]
    assert (tmp_path / "a" / frame_name).read_bytes() == (tmp_path / "b" / frame_name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subdirectory", "expected_statuses"),
    [("gc10/images", {"inspected": 6}), ("severstal", {"inspected": 238, "clipped": 2})],
)
def test_real_frames_are_inspected_except_two_with_glare(
    data_directory, tmp_path, subdirectory, expected_statuses
):
    result = run_cli("run", data_directory / subdirectory, "--out", tmp_path, "--engine", "inline")
    assert result.returncode == (3 if "clipped" in expected_statuses else 0)
    assert Counter(row["status"] for row in read_rows(tmp_path, "frames")) == expected_statuses
