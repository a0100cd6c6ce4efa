"""Partitioning by day, deletion of expired days, and bounds on the size of state."""

import os
import random
import shutil
import time
from datetime import UTC, datetime

import duckdb
import numpy as np
import pytest

import millscan
from millscan.config.grading import GradingSettings
from millscan.core import block_store
from millscan.finders.setups import create_job
from millscan.images.frames import SourcePosition
from millscan.ingest import file_index
from millscan.pieces.defects import Defect
from millscan.pieces.geometry import FrameLocation
from millscan.pieces.piece import IncrementalGrader, Piece
from millscan.pieces.setup_context import SetupContext
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_all_tables,
    read_rows,
    run_cli,
    run_inline,
    save_as_frames,
    write_site_file,
    write_yaml,
)

DAY_S = 86_400
RETENTION = {"pictures_days": 2, "rows_days": 4, "verdicts_days": 6}


def set_modification_times(paths, *timestamps):
    for path, timestamp in zip(paths, timestamps, strict=True):
        os.utime(path, (timestamp, timestamp))


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """A site with results in `out`: pieces 0 to 8, one on each of the last nine days."""
    root = tmp_path_factory.mktemp("week")
    for index in range(9):
        frame_paths = save_as_frames(
            draw_pit(draw_surface(512, 512, side_px=40, end_px=60, seed=index), 200, 300),
            root / "in" / str(index),
        )
        set_modification_times(frame_paths, *[time.time() - (8 - index) * DAY_S] * 2)
        site = write_site_file(root, {"top": {"source": "in"}}, commit_every_s=0, time_zone="UTC")
    run_inline(site, root / "out")
    return root


def run_with_retention(site_directory, output_directory):
    site = millscan.load_site(site_directory / "site.yaml", retention=RETENTION)
    return run_inline(site, output_directory)


def test_piece_is_partitioned_by_local_start_date(tmp_path):
    midnight = datetime(2026, 3, 1, 15, tzinfo=UTC).timestamp()  # in Tokyo
    for name, offset_s in (("a", -1), ("b", 5)):
        frame_paths = save_as_frames(
            draw_pit(draw_surface(512, 512, side_px=40, end_px=60), 200, 300),
            tmp_path / "in" / name,
        )
        set_modification_times(frame_paths, midnight + offset_s, midnight + offset_s + 2)
    run_inline(
        write_site_file(tmp_path, {"top": {"source": "in"}}, time_zone="Asia/Tokyo"),
        tmp_path / "out",
    )
    for table in ("frames", "defects", "pieces"):
        for day, piece in (("2026-03-01", "a"), ("2026-03-02", "b")):
            query = f"SELECT DISTINCT piece FROM '{tmp_path}/out/{table}/*{day}*.parquet'"
            assert duckdb.sql(query).fetchall() == [(piece,)]


@pytest.mark.slow
def test_retention_is_off_by_default_and_deletes_thumbnails_first_and_verdicts_last(
    site_directory, tmp_path
):
    assert [bool(row["picture"]) for row in read_rows(site_directory / "out", "defects")] == [
        True
    ] * 9
    run_with_retention(
        site_directory,
        output_directory := shutil.copytree(site_directory / "out", tmp_path / "out"),
    )
    assert [row["piece"] for row in read_rows(output_directory, "pieces")] == list("2345678")
    assert {row["piece"] for row in read_rows(output_directory, "frames")} == set("45678")
    assert [bool(row["picture"]) for row in read_rows(output_directory, "defects")] == [
        False,
        False,
        True,
        True,
        True,
    ]
    assert run_with_retention(site_directory, output_directory).new_frames == 0
    assert run_cli("report", output_directory).returncode == 0
    assert (output_directory / "report.html").read_text().count("retention has removed") == 2
    rules = write_yaml(tmp_path / "rules.yaml", {"grading": {"unknown": "pass"}})
    assert millscan.regrade(output_directory, tmp_path / "regraded", rules) == {
        "pass": 5,
        "hold": 2,
    }


def test_replay_of_old_frames_gets_full_retention_period(site_directory, tmp_path):
    run_with_retention(site_directory, tmp_path / "out")
    assert [bool(row["picture"]) for row in read_rows(tmp_path / "out", "defects")] == [True] * 9


class SimulatedCrash(BaseException):
    pass


def test_interrupted_retention_leaves_complete_days_and_finishes_on_resume(
    site_directory, tmp_path, monkeypatch
):
    run_with_retention(
        site_directory,
        uninterrupted_directory := shutil.copytree(
            site_directory / "out", tmp_path / "uninterrupted"
        ),
    )
    original_tables, output_directory, crash_count = (
        read_all_tables(site_directory / "out", {"picture"}),
        shutil.copytree(site_directory / "out", tmp_path / "out"),
        0,
    )
    remaining_calls = [0]

    def inject_crash(function):
        def call_or_crash(*arguments, **options):
            remaining_calls[0] -= 1
            if not remaining_calls[0]:
                raise SimulatedCrash
            return function(*arguments, **options)

        return call_or_crash

    rng = random.Random(0)
    for name in ("fsync", "unlink"):
        monkeypatch.setattr(os, name, inject_crash(getattr(os, name)))
    while remaining_calls[0] <= 0:
        remaining_calls[0] = rng.randrange(1, 12 + 2 * crash_count)
        try:
            run_with_retention(site_directory, output_directory)
        except SimulatedCrash:
            crash_count += 1
        for name, rows in read_all_tables(output_directory, {"picture"}).items():
            pieces = {row["piece"] for row in rows}
            assert rows == [row for row in original_tables[name] if row["piece"] in pieces]
    remaining_calls[0] = -1
    assert crash_count > 5
    assert read_all_tables(output_directory) == read_all_tables(uninterrupted_directory)


def test_part_files_of_past_days_are_merged(tmp_path, monkeypatch):
    monkeypatch.setattr("millscan.engine.inline._MAX_BATCH_FRAMES", 1)
    frame_paths = save_as_frames(draw_surface(64 * 30, 64), tmp_path / "in", 64)
    set_modification_times(frame_paths, *(1.7e9 + index // 10 * DAY_S for index in range(30)))
    run_inline(millscan.load_site(tmp_path / "in", commit_every_s=0), tmp_path / "out")
    assert len(list((tmp_path / "out" / "frames").iterdir())) == 1 + 2 + 10
    assert [row["frame"] for row in read_rows(tmp_path / "out", "frames")] == list(range(30))


def test_long_coil_has_bounded_resume_state_and_resumes_exactly(tmp_path, monkeypatch):
    from tests.results.test_store import create_stopping_monitor

    monkeypatch.setattr(block_store, "_BLOCK_BYTES", 4096)
    monkeypatch.setattr(block_store, "_MAX_INLINE_BYTES", 512)
    monkeypatch.setattr("millscan.engine.inline._MAX_BATCH_FRAMES", 4)
    coil = draw_surface(256 * 40, 512)
    for x, y in np.mgrid[40:500:70, 40 : len(coil) : 64].reshape(2, -1).T:
        draw_pit(coil, x + y % 13, y)
    save_as_frames(coil, tmp_path / "in" / "coil")
    site, output_directory, state_sizes = (
        millscan.load_site(tmp_path / "in", continuous=True),
        tmp_path / "out",
        [],
    )
    while not run_inline(site, output_directory, monitor=create_stopping_monitor(3)).finished:
        state_sizes.append((output_directory / ".resume.json").stat().st_size)
    assert len(read_rows(output_directory, "defects")) > 1000
    assert len(state_sizes) > 2 and max(state_sizes) < state_sizes[0] + 4000
    assert sum(path.stat().st_size for path in (output_directory / ".resume").iterdir()) < 100_000
    run_inline(site, tmp_path / "uninterrupted")
    assert read_all_tables(output_directory) == read_all_tables(tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    "rule",
    [
        {"min_count": 90},
        {"min_count": 5, "per_length_mm": 60},
        {"min_total_area_mm2": 9000, "min_size_mm": 8},
    ],
)
def test_incremental_grader_retains_few_defects_and_alarms_like_full_grading(tmp_path, rule):
    save_as_frames(draw_surface(), tmp_path / "in")
    site = millscan.load_site(tmp_path / "in", camera={"mm_per_px": 1})
    recipe = millscan.load_recipe().model_copy(
        update={"grading": GradingSettings(rules=[{"name": "many", "verdict": "reject", **rule}])}
    )
    context, piece = (
        SetupContext(create_job(site, tmp_path, recipe).get_active_setups()[0]),
        Piece("", "", 0),
    )
    grader, rng, y, alarms = IncrementalGrader(piece, context), np.random.default_rng(1), 0, []
    for frame_number in range(600):
        y, size = y + rng.uniform(1, 60), rng.uniform(2, 12)
        location = FrameLocation("camera-1", frame_number, None, 0, None, 0, 0, 0)
        defect = Defect(
            ("camera-1", frame_number, 0),
            location,
            (0, y, size, y + size),
            9,
            [],
            {"pit": (1, 1)},
            False,
            b"",
            0,
        )
        alarms.append(any(grade.rule == "many" for _, grade in grader.grade_open_defects([defect])))
        piece.defect_table.add_defect(defect)
        records = piece.defect_table.to_defect_records()
        matching_records = records[records["x1"] >= rule.get("min_size_mm", 0)]
        matching_records = matching_records[
            matching_records["y0"] >= y - rule.get("per_length_mm", np.inf)
        ]
        is_alarm_expected = len(matching_records) >= rule.get("min_count", 1) and (
            matching_records["x1"] ** 2
        ).sum() >= rule.get("min_total_area_mm2", 0)
        if "per_length_mm" in rule or not any(alarms[:-1]):
            assert alarms[-1] <= is_alarm_expected
        if not any(alarms[:-1]):
            assert alarms[-1] == is_alarm_expected
    assert any(alarms)
    assert len(grader._contributing_indices) < 120


def test_file_index_prunes_deleted_files_unless_network_share_is_unavailable(tmp_path, monkeypatch):
    monkeypatch.setattr(file_index, "_RECENT_FILE_COUNT", 10)
    index = file_index.IngestedFileIndex(tmp_path / "seen.sqlite")
    file_names = [f"{i}.bmp" if i < 60 else f"ring-{i % 5}.bmp" for i in range(100)]
    index.add_files(
        [
            file_index.IngestedFile(name, i, i, i + 1, file_index.FileFingerprint(1, i, 0))
            for i, name in enumerate(file_names)
        ]
    )
    index.prune_stale_entries({"other.bmp"}, SourcePosition(100))
    assert index.count_files() == 100
    index.prune_stale_entries({"3.bmp", *file_names[60:]}, SourcePosition(100))
    assert (index.count_files(), index.has_path("3.bmp"), index.has_path("4.bmp")) == (
        11,
        True,
        False,
    )
