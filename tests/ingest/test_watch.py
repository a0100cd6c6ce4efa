import os
import time

import cv2
import pytest

import millscan
from millscan.images.frames import SourcePosition
from millscan.ingest import scanner
from millscan.ingest.watch import WatchSource
from tests.helpers import (
    count_written_frames,
    draw_pit,
    draw_surface,
    read_rows,
    run_in_thread,
    save_image,
    wait_until,
    write_site_file,
)

FAST_LIVE_SETTINGS = {"settle_s": 0.05, "silent_after_s": 5}


def start_watch_run(tmp_path, camera_names=("top",), pieces=None, **live):
    """Return a context manager that runs millscan with a watched directory for each camera."""
    for name in camera_names:
        (tmp_path / name).mkdir(exist_ok=True)
    site = write_site_file(
        tmp_path,
        {name: {"watch": name} for name in camera_names},
        pieces,
        live=FAST_LIVE_SETTINGS | live,
    )
    return run_in_thread(site, tmp_path / "out")


def read_frame_statuses(tmp_path):
    """Return (source path relative to `tmp_path`, status) for each frame row."""
    return [
        (os.path.relpath(row["source"], tmp_path), row["status"])
        for row in read_rows(tmp_path / "out", "frames")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["bmp", "png", "jpg", "tif", "pgm"])
def test_slowly_copied_file_is_read_once_when_complete(tmp_path, suffix):
    content = cv2.imencode(f".{suffix}", draw_pit(draw_surface(), 99, 240))[1].tobytes()
    with start_watch_run(tmp_path, pieces={"by": "frame"}) as monitor:
        with (tmp_path / "top" / f"1.{suffix}").open("wb", buffering=0) as file:
            time.sleep(0.2)
            save_image(tmp_path / "top" / "2.bmp", draw_surface(seed=1))
            for offset in range(0, len(content), len(content) // 2 - 1):
                time.sleep(0.3)  # much longer than `settle_s`
                file.write(content[offset : offset + len(content) // 2 - 1])
        wait_until(lambda: count_written_frames(monitor) == 2)
    assert read_frame_statuses(tmp_path) == [
        (f"top/1.{suffix}", "inspected"),
        ("top/2.bmp", "inspected"),
    ]
    assert len(read_rows(tmp_path / "out", "defects")) == 1


def test_remounted_share_with_shifted_mtimes_is_not_inspected_twice(tmp_path):
    with start_watch_run(tmp_path) as monitor:
        existing_paths = [
            save_image(tmp_path / "top" / "a" / f"{number}.png", draw_surface(seed=number))
            for number in (1, 2)
        ]
        wait_until(lambda: count_written_frames(monitor) == 2)
        (tmp_path / "top").rename(tmp_path / "away")
        wait_until(lambda: monitor.camera_statuses["mill", "top"].state == "dead")
        (tmp_path / "away").rename(tmp_path / "top")
        for path in existing_paths:
            os.utime(path, (path.stat().st_mtime - 3600,) * 2)
        save_image(tmp_path / "top" / "a" / "3.png", draw_surface())
        wait_until(lambda: count_written_frames(monitor) >= 3)
        assert monitor.camera_statuses["mill", "top"].state == "running"
    assert [source for source, _ in read_frame_statuses(tmp_path)] == [
        f"top/a/{number}.png" for number in (1, 2, 3)
    ]


def test_restart_continues_piece_and_detects_reused_file_name(tmp_path):
    save_image(tmp_path / "top" / "a" / "1.png", draw_surface())
    with start_watch_run(tmp_path) as monitor:
        wait_until(lambda: count_written_frames(monitor) == 1)
    save_image(tmp_path / "top" / "a" / "3.png", draw_surface())
    save_image(tmp_path / "top" / "b" / "1.png", draw_surface())
    with start_watch_run(tmp_path) as monitor:
        wait_until(lambda: monitor.counters.pieces)
    assert [
        (row["piece"], row["frames"], row["verdict"])
        for row in read_rows(tmp_path / "out", "pieces")
    ] == [("a", 3, "incomplete")]
    # A file name is reused, as happens when daylight saving time ends.
    save_image(tmp_path / "top" / "a" / "1.png", draw_surface(seed=5))
    with start_watch_run(tmp_path) as monitor:
        wait_until(lambda: count_written_frames(monitor) == 5)


def test_stopped_line_and_dead_camera_are_distinguished_and_both_close_piece(tmp_path):
    def get_camera_states():
        return [monitor.camera_statuses["mill", name].state for name in ("a", "b")]

    with start_watch_run(tmp_path, "ab", silent_after_s=0.6, close_after_s=1.5) as monitor:
        for name in "ab":
            save_image(tmp_path / name / "one" / "1.png", draw_surface(end_px=40))
        wait_until(lambda: monitor.counters.pieces)
        assert get_camera_states() == ["stopped", "stopped"]
        save_image(tmp_path / "a" / "two" / "1.png", draw_surface(end_px=40, seed=1))
        wait_until(lambda: get_camera_states() == ["running", "dead"])
        wait_until(lambda: monitor.counters.pieces.total() == 2)
    assert [row["verdict"] for row in read_rows(tmp_path / "out", "pieces")] == [
        "pass",
        "incomplete",
    ]


def test_queued_files_survive_share_outage(tmp_path):
    def disconnect_share(progress):
        if progress.counters.frames.total() and not disconnections:
            disconnections.append((tmp_path / "top").rename(tmp_path / "away"))

    disconnections = []
    with start_watch_run(tmp_path) as monitor:
        monitor.progress_listeners.append(disconnect_share)
        for number in range(40):
            save_image(tmp_path / "batch" / f"{number}.bmp", draw_surface(seed=number))
        (tmp_path / "batch").rename(tmp_path / "top" / "a")
        wait_until(
            lambda: disconnections and monitor.camera_statuses["mill", "top"].state == "dead"
        )
        time.sleep(0.3)
        assert count_written_frames(monitor) < 40
        (tmp_path / "away").rename(tmp_path / "top")
        wait_until(lambda: count_written_frames(monitor) == 40)
    assert monitor.counters.frames == {"inspected": 40}


def test_commit_inside_gap_resumes_at_exact_position(tmp_path):
    def read_frames_from(position, min_count):
        camera_source, frames = WatchSource(("mill", "top"), site, position, tmp_path / "index"), []
        wait_until(
            lambda: frames.extend(camera_source.consume_frames(99)) or len(frames) >= min_count
        )
        camera_source.stop()
        return [
            (frame.sequence_number, frame.frame_number, frame.status, frame.page.path)
            for frame in frames
        ]

    for number in (100039, 100040, 100041, 100045):
        save_image(tmp_path / "top" / f"{number}.png", draw_surface(8, 8))
    site = millscan.load_site(
        write_site_file(tmp_path, {"top": {"watch": "top"}}, live=FAST_LIVE_SETTINGS)
    )
    all_frames = read_frames_from(SourcePosition(), 7)
    assert read_frames_from(SourcePosition(4, 4), 3) == all_frames[4:]


def test_unchanged_directory_is_not_listed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(scanner, "_MTIME_RESOLUTION_S", -1)
    for number in range(20):
        save_image(tmp_path / f"old-{number}" / "1.png", draw_surface(8, 8))
    directory_scanner, listed_directories, original_scandir = (
        scanner.DirectoryScanner(tmp_path),
        [],
        os.scandir,
    )
    assert len(directory_scanner.scan_new_files()) == 20
    new_path = save_image(tmp_path / "old-7" / "2.png", draw_surface(8, 8))
    os.utime(new_path.parent, (1, 1))
    monkeypatch.setattr(
        os, "scandir", lambda path: listed_directories.append(path) or original_scandir(path)
    )
    assert (directory_scanner.scan_new_files(), listed_directories) == (
        [str(new_path)],
        [str(new_path.parent)],
    )
