"""Commits, resumption, locking and part file merging in the output directory."""

import errno
import itertools
import os
import random
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest

import millscan
from millscan.engine.writer import ResultWriter
from millscan.finders.setups import create_job
from millscan.monitor.monitor import Monitor
from millscan.results import store
from millscan.results.schema import TABLE_SCHEMAS
from tests.helpers import draw_pit, draw_surface, read_all_tables, read_rows, run_inline, save_image
from tests.images.test_files import write_video


@pytest.fixture(scope="module")
def uninterrupted_directory(archive_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    run_inline(archive_directory / "site.yaml", output_directory)
    return output_directory


def load_site_with_immediate_commits(source, **options):
    return millscan.load_site(source, commit_every_s=0, **options)


def create_stopping_monitor(batch_count):
    """Return a monitor that requests a stop after `batch_count` progress reports."""
    monitor, counter = Monitor(), itertools.count()
    monitor.progress_listeners.append(
        lambda _: setattr(monitor, "stop_requested", next(counter) >= batch_count)
    )
    return monitor


def test_tables_open_in_duckdb_and_pandas_even_when_empty(tmp_path):
    run_inline(save_image(tmp_path / "007.png", draw_surface()), tmp_path / "out")
    for name in TABLE_SCHEMAS:
        expected = ["007"] * (name in {"frames", "pieces"})
        assert pd.read_parquet(tmp_path / "out" / name)["piece"].tolist() == expected
        result = duckdb.sql(f"SELECT piece, format_version FROM '{tmp_path}/out/{name}/*.parquet'")
        assert result.fetchall() == [(piece, 3) for piece in expected]


def test_frames_are_stored_in_order_per_camera(uninterrupted_directory):
    frames = pd.read_parquet(uninterrupted_directory / "frames")
    assert all(
        list(group["frame"]) == list(range(12)) for _, group in frames.groupby(["line", "camera"])
    )


def test_rerun_of_finished_run_adds_no_rows(archive_directory, uninterrupted_directory):
    expected = {path: path.read_bytes() for path in uninterrupted_directory.glob("*/*.parquet")}
    assert run_inline(archive_directory / "site.yaml", uninterrupted_directory).new_frames == 0
    assert {
        path: path.read_bytes() for path in uninterrupted_directory.glob("*/*.parquet")
    } == expected


def test_output_directory_of_another_run_is_rejected(
    archive_directory, uninterrupted_directory, tmp_path
):
    with pytest.raises(millscan.ConfigError, match="another recipe"):
        run_inline(archive_directory / "site.yaml", uninterrupted_directory, recipe="paper")
    with pytest.raises(millscan.ConfigError, match="another input"):
        run_inline(archive_directory / "line-1", uninterrupted_directory, recipe="ingot")
    (tmp_path / "frames").mkdir()
    with pytest.raises(millscan.ConfigError, match="already has `frames`"):
        run_inline(archive_directory / "line-1", tmp_path)


def test_files_added_to_finished_archive_raise_error(tmp_path):
    save_image(tmp_path / "in" / "1.png", draw_surface())
    run_inline(tmp_path / "in", tmp_path / "out")
    save_image(tmp_path / "in" / "2.png", draw_surface())
    with pytest.raises(millscan.ConfigError, match="not those that this run began with"):
        run_inline(tmp_path / "in", tmp_path / "out")


def test_missing_archive_stops_run_without_recording_lost_frames(tmp_path):
    for index in range(5):
        save_image(tmp_path / "in" / f"{index}.png", draw_surface())
    monitor = Monitor()
    monitor.progress_listeners.append(
        lambda progress: progress.counters.frames and (tmp_path / "in").rename(tmp_path / "moved")
    )
    with pytest.raises(millscan.MillscanError, match="is gone"):
        run_inline(tmp_path / "in", tmp_path / "out", monitor=monitor)
    (tmp_path / "moved").rename(tmp_path / "in")
    assert run_inline(tmp_path / "in", tmp_path / "out").tally.frames == {"inspected": 5}


def test_second_writer_is_rejected(archive_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LOCK_TIMEOUT_S", 0)
    first_writer = ResultWriter(
        create_job(millscan.load_site(archive_directory / "site.yaml"), tmp_path)
    )
    with pytest.raises(millscan.ConfigError, match="Another run is writing"):
        run_inline(archive_directory / "site.yaml", tmp_path)
    first_writer.close()


@pytest.mark.parametrize("by", ["folder", "belt", "frame"])
def test_repeatedly_stopped_run_matches_uninterrupted_run(
    archive_directory, tmp_path, by, monkeypatch
):
    monkeypatch.setattr("millscan.engine.inline._MAX_BATCH_FRAMES", 3)
    settings = millscan.load_site(archive_directory / "site.yaml").model_dump()
    for line in settings["lines"].values():
        line["pieces"] = {"by": by, "min_gap_mm": 15}
    site = millscan.config.site.Site.model_validate(settings)
    run_inline(site, tmp_path / "uninterrupted")
    stop_count = 0
    while not run_inline(site, tmp_path / "out", monitor=create_stopping_monitor(4)).finished:
        stop_count += 1
        assert stop_count < 50
    assert stop_count > 3
    assert read_all_tables(tmp_path / "out") == read_all_tables(tmp_path / "uninterrupted")


def test_resume_within_video_continues_at_next_frame(tmp_path):
    video = write_video(tmp_path / "a.mp4", "libx264", "yuv420p")
    run_inline(video, tmp_path / "uninterrupted", continuous=True)
    assert not run_inline(
        video, tmp_path / "out", continuous=True, monitor=create_stopping_monitor(1)
    ).complete
    assert 0 < run_inline(video, tmp_path / "out", continuous=True).new_frames < 12
    assert read_all_tables(tmp_path / "out") == read_all_tables(tmp_path / "uninterrupted")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_disk_error_at_any_commit_step_loses_no_rows(
    archive_directory, uninterrupted_directory, tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(store, "_MERGE_FILE_COUNT_THRESHOLD", 3)
    monkeypatch.setattr("millscan.engine.inline._MAX_BATCH_FRAMES", 2)
    rng, failure_count = random.Random(seed), 0

    def inject_disk_errors(function):
        def call_or_fail(*arguments):
            if rng.random() < 0.01:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments)

        return call_or_fail

    monkeypatch.setattr(os, "fsync", inject_disk_errors(os.fsync))
    monkeypatch.setattr(Path, "replace", inject_disk_errors(Path.replace))
    while True:
        try:
            run_inline(load_site_with_immediate_commits(archive_directory / "site.yaml"), tmp_path)
            break
        except millscan.MillscanError as error:
            assert "No space left" in str(error)  # noqa: PT017
            failure_count += 1
    assert failure_count
    assert read_all_tables(tmp_path) == read_all_tables(uninterrupted_directory)


def test_part_file_count_stays_bounded_over_many_commits(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_MERGE_FILE_COUNT_THRESHOLD", 8)
    monkeypatch.setattr("millscan.engine.inline._MAX_BATCH_FRAMES", 1)
    for index in range(60):
        save_image(tmp_path / "in" / f"{index}.png", draw_pit(draw_surface(64, 64), 30, 30))
    run_inline(load_site_with_immediate_commits(tmp_path / "in"), tmp_path / "out")
    assert len(list((tmp_path / "out" / "defects").iterdir())) <= 10
    assert [row["frame"] for row in read_rows(tmp_path / "out", "defects")] == list(range(60))


@pytest.mark.parametrize("supports_exchange", [True, False])
def test_reader_sees_every_row_at_each_merge_step(tmp_path, monkeypatch, supports_exchange):
    monkeypatch.setattr(store, "_MERGE_FILE_COUNT_THRESHOLD", 4)
    monkeypatch.setattr("millscan.engine.inline._MAX_BATCH_FRAMES", 1)
    row_counts, previous_paths = [0], []

    def add_reader_checks(function):
        def call_and_check(*arguments, **options):
            result = function(*arguments, **options)
            paths = sorted(tmp_path.glob("out/frames/*.parquet"))
            frame_numbers = [
                number for path in paths for number in pq.read_table(path)["frame"].to_pylist()
            ]
            assert frame_numbers == list(range(max(len(frame_numbers), row_counts[-1])))
            # Simulate a reader that listed the files one step earlier and skips missing ones.
            remaining_row_count = sum(
                pq.read_metadata(path).num_rows for path in previous_paths if path.exists()
            )
            assert remaining_row_count >= row_counts[-1]
            row_counts.append(len(frame_numbers))
            previous_paths[:] = paths
            return result

        return call_and_check

    def raise_unsupported(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    for index in range(9):
        save_image(tmp_path / "in" / f"{index}.png", draw_surface(64, 64))
    monkeypatch.setattr(
        store,
        "exchange_directories",
        add_reader_checks(store.exchange_directories if supports_exchange else raise_unsupported),
    )
    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, add_reader_checks(getattr(Path, name)))
    run_inline(load_site_with_immediate_commits(tmp_path / "in"), tmp_path / "out")
    assert row_counts[-1] == 9
    assert len(list(tmp_path.glob("out/frames/*"))) <= 5
