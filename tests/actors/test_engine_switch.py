"""The `auto` engine: inline for a short replay, and Ray for the remainder of a long one."""

import os
import time
from types import SimpleNamespace

import pytest

import millscan
from millscan.engine import engine_switch
from millscan.results.counters import RunCounters
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_all_tables,
    run_cli,
    save_as_frames,
    save_image,
)


@pytest.mark.slow
def test_short_replay_reports_inline_engine_and_never_imports_ray(tmp_path):
    save_image(tmp_path / "1.png", draw_surface())
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = run_cli("run", tmp_path / "1.png", "--out", tmp_path / "out", env=environment)
    assert result.returncode == 0 and "Engine     inline" in result.stdout
    assert " numpy\n" in result.stderr and " ray\n" not in result.stderr


@pytest.mark.parametrize(
    ("file_count", "core_count", "expected_switch_time_s"),
    [(500, 2, None), (5000, 2, 1.5), (1500, 16, 1.5), (10**6, 1, None), (None, 16, 6.5)],
)
def test_engine_switches_only_when_ray_saves_time(
    file_count, core_count, expected_switch_time_s, monkeypatch
):
    """The replay runs at 100 files per second. A `file_count` of None is still being counted."""
    monitor = SimpleNamespace(file_count=file_count, initial_frame_count=-1, counters=RunCounters())
    policy, switch_times_s = engine_switch.EngineSwitchPolicy(monitor, core_count), []
    for step in range(min((file_count or 10**6) // 50, 100)):
        monkeypatch.setattr(time, "monotonic", lambda now=step / 2: now)
        monitor.progress = SimpleNamespace(processed_file_count=50 * step)
        switch_times_s += [step / 2] * policy.should_switch_engine()
    assert next(iter(switch_times_s), None) == expected_switch_time_s


@pytest.mark.slow
def test_engine_switch_within_coil_does_not_change_rows(tmp_path, monkeypatch):
    coil = draw_surface(128 * 90, 512)
    for y in range(128, len(coil), 128 * 4):  # each pit spans two frames
        draw_pit(coil, 200, y)
    save_as_frames(coil, tmp_path / "in/coil", 128)
    (tmp_path / "in/coil/0.txt").write_text("no frame")
    inline_summary = millscan.run(
        tmp_path / "in", tmp_path / "inline", continuous=True, engine="inline"
    )
    monkeypatch.setattr(engine_switch, "_MIN_MEASUREMENT_S", -1)
    monkeypatch.setattr(engine_switch, "_RAY_STARTUP_S", -1)
    auto_summary = millscan.run(tmp_path / "in", tmp_path / "auto", continuous=True)
    assert (auto_summary.engine, auto_summary.finished, auto_summary.new_frames) == (
        "ray",
        True,
        90,
    )
    assert auto_summary.skipped == inline_summary.skipped != {} and auto_summary.seconds > 0
    assert read_all_tables(tmp_path / "auto") == read_all_tables(tmp_path / "inline")
    assert inline_summary.tally.defects.total() > 15
