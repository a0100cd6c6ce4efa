"""The ways in which a plant runs millscan on its files."""

import os
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from unittest import mock

import millscan
from millscan.config.adaptive import CANDIDATE_KINDS
from millscan.results.reload_requests import request_reload
from tests.helpers import run_in_thread, run_inline, wait_until, write_yaml

CLOSING_FRAME_COUNT = 8  # of the extra piece whose arrival closes a live line's last one
_DAY_S = 86_400


class SimulatedCrash(BaseException):
    pass


def write_recipe(directory, scenario, **grading):
    """Write the scenario's recipe, under which any detection rejects its piece."""
    # The thresholds are raised as a calibration would, since grading is under test and not texture.
    min_strength = {kind: 1.5 for kind in CANDIDATE_KINDS if kind != "edges"}
    adaptive = {"second_opinion": scenario.uses_second_opinion, "min_strength": min_strength}
    write_yaml(
        directory / "recipe.yaml",
        {
            "shrink": scenario.shrink,
            "adaptive": adaptive,
            "grading": {"unknown": "reject", **grading},
        },
    )


def _write_files(directory, files, age_days=0):
    """Move `files` into the input directory, each with its final content and time."""
    temporary_path, now = directory / "partial", time.time()
    for file in files:
        temporary_path.write_bytes(file.content)
        if age_days:
            os.utime(temporary_path, (now - age_days * _DAY_S + file.time_index,) * 2)
        (path := directory / "in" / file.path).parent.mkdir(parents=True, exist_ok=True)
        temporary_path.replace(path)


def _split_files(files, rng):
    """Split `files`, which are in order of time, at a random frame period."""
    boundary = rng.randrange(files[0].time_index + 1, files[-1].time_index + 1)
    return (
        [file for file in files if file.time_index < boundary],
        [file for file in files if file.time_index >= boundary],
    )


def run_replay(directory, scenario, files, rng):
    _write_files(directory, files)
    run_inline(directory / "site.yaml", directory / "out")


def run_with_crashes(directory, scenario, files, rng):
    """Abort the run twice, each time within a random commit, and then let it finish."""
    _write_files(directory, files)
    for _ in range(2):
        outcomes = [None] * rng.randrange(5, 150) + [SimulatedCrash]
        with (
            mock.patch("millscan.engine.inline._MAX_BATCH_FRAMES", 4),
            mock.patch("os.fsync", side_effect=outcomes + [None] * 100_000),
            suppress(SimulatedCrash),
        ):
            run_inline(directory / "site.yaml", directory / "out")
    run_inline(directory / "site.yaml", directory / "out")


def run_with_append(directory, scenario, files, rng):
    for batch in _split_files(files, rng):
        _write_files(directory, batch)
        run_inline(directory / "site.yaml", directory / "out", append=True)


def run_with_retention(directory, scenario, files, rng):
    """Inspect an old archive, and append new files while the old rows expire."""
    old_files, new_files = _split_files(files, rng)
    _write_files(directory, old_files, age_days=10)
    run_inline(directory / "site.yaml", directory / "out", append=True)
    _write_files(directory, new_files)
    site = millscan.load_site(directory / "site.yaml", retention={"rows_days": 5})
    run_inline(site, directory / "out", append=True)


def run_live(directory, scenario, files, rng):
    """Feed watched directories, with a reload part of the way through and late files at the end."""
    closing_start = files[-1].time_index + 1 - CLOSING_FRAME_COUNT
    punctual_files = [f for f in files if not f.is_late and f.time_index < closing_start]
    first_batch, second_batch = _split_files(punctual_files, rng)
    # Frames are not written until every camera has caught up with them.
    max_pending_count = 16 * len(scenario.cameras)
    with run_in_thread(directory / "site.yaml", directory / "out") as monitor:

        def wait_for_frames(delivered_files, pending_count):
            expected_count = sum(file.path.endswith(".bmp") for file in delivered_files)

            def count_read_frames():
                counts = monitor.counters.frames
                return counts.total() - counts["dropped"]

            wait_until(lambda: count_read_frames() >= expected_count - pending_count, 15)

        _write_files(directory, first_batch)
        wait_for_frames(first_batch, max_pending_count)
        if rng.random() < 0.5:
            write_recipe(directory, scenario, unlisted="reject")
            with redirect_stdout(None), redirect_stderr(None):
                assert request_reload(directory / "out") is None
        _write_files(directory, second_batch)
        if late_files := [file for file in files if file.is_late]:
            pending_count = max_pending_count // 2 if len(scenario.cameras) > 1 else 0
            wait_for_frames(punctual_files, pending_count)
            _write_files(directory, late_files)
            wait_for_frames(punctual_files + late_files, pending_count)
        _write_files(directory, [file for file in files if file.time_index >= closing_start])
        wait_for_frames(files, 3 * len(scenario.cameras) * (scenario.grouping == "belt"))


OPERATIONS = {
    "replay": run_replay,
    "crash": run_with_crashes,
    "append": run_with_append,
    "retention": run_with_retention,
    "live": run_live,
}
