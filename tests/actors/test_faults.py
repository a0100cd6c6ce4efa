"""Recovery from killed actors, a killed driver and Ctrl-C."""

import os
import random
import signal
import subprocess

import pytest

from tests.actors.faults import (
    ACTOR_NAMES,
    count_committed_frames,
    prepare_site_and_reference_run,
    run_with_faults,
)
from tests.helpers import MILLSCAN_COMMAND, read_all_tables, run_cli, wait_until

pytestmark = pytest.mark.slow


def test_killing_each_actor_and_driver_loses_and_duplicates_no_rows(tmp_path):
    rng = random.Random(0)
    targets = [*rng.sample(ACTOR_NAMES, len(ACTOR_NAMES)), "driver"]
    site = prepare_site_and_reference_run(tmp_path, 60)
    assert run_with_faults(site, tmp_path / "out", targets, rng, pace_fps=4).total() == 8
    assert read_all_tables(tmp_path / "out") == read_all_tables(tmp_path / "unbroken")


def test_sigint_drains_and_commits_and_run_resumes(tmp_path):
    site, output_directory = prepare_site_and_reference_run(tmp_path, 40), tmp_path / "out"
    command = [*MILLSCAN_COMMAND, "run", str(site), "--out", str(output_directory), "--pace", "5"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as driver:
        wait_until(lambda: count_committed_frames(output_directory), 200)
        os.killpg(driver.pid, signal.SIGINT)  # like a terminal, signal Ray's processes too
        summary = driver.communicate(timeout=100)[0]
    assert driver.returncode == 3
    assert f"Frames     {count_committed_frames(output_directory)} " in summary
    assert "resume" in summary
    assert run_cli("run", site, "--out", output_directory, "--engine", "inline").returncode == 0
    assert read_all_tables(output_directory) == read_all_tables(tmp_path / "unbroken")
