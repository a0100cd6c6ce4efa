"""Tests of piece ends: a piece passes only if its full length was inspected."""

import os
import shutil
import time
from contextlib import contextmanager
from itertools import count

import pytest

import millscan
from tests.helpers import (
    count_written_frames,
    draw_pit,
    draw_surface,
    read_rows,
    run_cli,
    run_in_thread,
    run_inline,
    save_image,
    wait_until,
    write_site_file,
)

SEEDS = count()


def write_frames(directory, piece, *frame_numbers, pit_frame=None):
    """Write one image per frame number, with a pit in the frame numbered `pit_frame`."""
    for number in frame_numbers:
        image = draw_surface(seed=next(SEEDS))
        save_image(
            directory / "in" / piece / f"{number:04}.bmp",
            draw_pit(image, 250, 99) if number == pit_frame else image,
        )


def read_verdicts(directory):
    return " ".join(
        f"{row['piece']}:{row['verdict']}" for row in read_rows(directory / "out", "pieces")
    )


@contextmanager
def run_live_line(directory, pieces=None, **live):
    """Yield a live run's monitor, and a `write_frames` that waits until each frame is inspected."""

    def send_frames(piece, *frame_numbers, pit_frame=None):
        for number in frame_numbers:
            previous_count = monitor.counters.frames["inspected"]
            write_frames(directory, piece, number, pit_frame=pit_frame)
            wait_until(lambda: monitor.counters.frames["inspected"] > previous_count, 20)  # noqa: B023

    (directory / "in").mkdir(exist_ok=True)
    cameras = {"top": {"watch": "in", "mm_per_px": 1}}
    site = write_site_file(
        directory, cameras, {"by": "folder"} | (pieces or {}), live={"settle_s": 0.02} | live
    )
    with run_in_thread(site, directory / "out") as monitor:
        yield monitor, send_frames


@pytest.mark.parametrize(
    ("frame_numbers", "counter", "expected"),
    [
        ([(1, 2), (3, 4), (5, 6)], "auto", "pass pass pass"),
        ([(7001, 7002), (7003, 7004), (7009, 7010)], "auto", "pass incomplete incomplete"),
        ([(7001, 7002), (7003, 7004), (7009, 7010)], "within", "pass pass pass"),
        ([(0, 1), (0, 1), (1, 2)], "auto", "pass pass incomplete"),
        ([(1, 2), (1, 2), (3, 4)], "auto", "pass pass incomplete"),
        ([(3, 4), (1, 2), (1, 2)], "auto", "incomplete pass pass"),
        ([(9996, 9997), (9998, 9999), (0, 1)], "auto", "pass pass pass"),
        ([(9994, 9995), (9996, 9997), (0, 1)], "auto", "pass incomplete incomplete"),
    ],
)
def test_frame_counter_reveals_missing_frames_between_pieces(
    tmp_path, frame_numbers, counter, expected
):
    for name, piece_frame_numbers in zip("abc", frame_numbers, strict=True):
        write_frames(tmp_path, name, *piece_frame_numbers)
    site = write_site_file(
        tmp_path, {"top": {"source": "in"}}, {"by": "folder", "counter": counter}
    )
    run_inline(site, tmp_path / "out")
    assert [row["verdict"] for row in read_rows(tmp_path / "out", "pieces")] == expected.split()


def test_pieces_excluded_from_replay_are_not_a_counter_gap(tmp_path):
    for name, first_number in zip("abc", (1, 3, 5), strict=True):
        write_frames(tmp_path, name, first_number, first_number + 1)
    run_inline(
        write_site_file(tmp_path, {"top": {"source": "in"}}, replay={"pieces": ["a", "c"]}),
        tmp_path / "out",
    )
    assert read_verdicts(tmp_path) == "a:pass c:pass"


@pytest.mark.parametrize(("pit_frame", "final_verdict"), [(None, "pass"), (1, "hold"), (3, "hold")])
def test_piece_continues_after_timeout_and_is_graded_in_full(tmp_path, pit_frame, final_verdict):
    with run_live_line(tmp_path, close_after_s=1) as (monitor, send_frames):
        send_frames("a", 1, 2, pit_frame=pit_frame)
        wait_until(lambda: monitor.counters.pieces)
        send_frames("a", 3, pit_frame=pit_frame)
        send_frames("b", 1)
    assert read_verdicts(tmp_path).startswith(f"a:incomplete a:{final_verdict}")
    first_pass, second_pass, *_ = read_rows(tmp_path / "out", "pieces")
    assert (second_pass["continues"], second_pass["frames"], second_pass["end_mm"]) == (
        first_pass["pass_id"],
        3,
        768,
    )
    assert second_pass["pass_id"] != first_pass["pass_id"]
    (tmp_path / "r.yaml").write_text("grading: {unknown: reject}")
    millscan.regrade(tmp_path / "out", tmp_path / "again", tmp_path / "r.yaml")
    assert read_rows(tmp_path / "again", "pieces")[1]["verdict"] == (
        "reject" if pit_frame else "pass"
    )
    assert run_cli("report", tmp_path / "out").returncode == 0
    assert ("unclassified (1)" in (tmp_path / "out" / "report.html").read_text()) == bool(pit_frame)


def test_piece_with_expected_length_is_complete_at_timeout(tmp_path):
    with run_live_line(tmp_path, {"length_mm": 500}, close_after_s=1) as (monitor, send_frames):
        send_frames("a", 1, 2)
        wait_until(lambda: monitor.counters.pieces)
    assert read_verdicts(tmp_path) == "a:pass"


def test_end_marker_or_message_triggers_verdict_immediately(tmp_path):
    with run_live_line(tmp_path, {"end_marker": "*.done"}) as (monitor, send_frames):
        write_frames(tmp_path, "a", 1, 2)
        (tmp_path / "in" / "a" / "0.DONE").touch()
        wait_until(lambda: monitor.counters.pieces.total() == 1, 20)
        send_frames("b", 1, 2)
        monitor.record_piece_end("mill", "a")  # a stale signal must not end another piece
        time.sleep(1)
        send_frames("b", 3, pit_frame=3)
        monitor.record_piece_end("mill", "b")
        wait_until(lambda: monitor.counters.pieces.total() == 2, 20)
    assert read_verdicts(tmp_path) == "a:pass b:hold"


def test_end_signal_after_timeout_completes_piece(tmp_path):
    with run_live_line(tmp_path, close_after_s=1) as (monitor, send_frames):
        send_frames("a", 1, 2)
        wait_until(lambda: monitor.counters.pieces)
        monitor.record_piece_end("mill", "a")
        wait_until(lambda: monitor.counters.pieces["pass"], 20)
    assert read_verdicts(tmp_path) == "a:incomplete a:pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("early_numbers", "late_number", "pit_frame", "expected"),
    [
        ((1, 2, 4), 3, None, "a:incomplete a:pass b:pass"),
        ((1, 2, 4), 3, 3, "a:incomplete a:hold b:pass"),
        ((2, 3, 4), 1, None, "a:incomplete a:pass b:pass"),
        ((1, 2), 3, 3, "a:pass a:hold b:pass"),
        ((1, 2), 4, None, "a:pass a:incomplete b:pass"),
    ],
)
def test_late_file_joins_its_piece_without_affecting_next_piece(
    tmp_path, early_numbers, late_number, pit_frame, expected
):
    with run_live_line(tmp_path) as (_, send_frames):
        send_frames("a", *early_numbers)
        send_frames("b", 1, 2)
        send_frames("a", late_number, pit_frame=pit_frame)
        send_frames("b", 3)
        send_frames("c", 1)
    assert read_verdicts(tmp_path) == expected


@pytest.mark.parametrize(
    ("frame_numbers", "expected_verdict"),
    [((1, 2, 4, 3, 5), "pass"), ((9998, 9999, 0, 1), "pass"), ((9997, 9998, 0, 1), "incomplete")],
)
def test_reordered_files_leave_no_gap_and_counter_wraparound_hides_no_gap(
    tmp_path, frame_numbers, expected_verdict
):
    with run_live_line(tmp_path) as (_, send_frames):
        send_frames("a", *frame_numbers)
        send_frames("b", frame_numbers[-1] + 1)
    assert read_verdicts(tmp_path) == f"a:{expected_verdict}"


def test_cyclically_reused_file_names_are_read_in_every_cycle(tmp_path):
    with run_live_line(tmp_path) as (_, send_frames):
        send_frames("a", *range(10))
        send_frames("a", 0, 1, 2, pit_frame=1)
        send_frames("b", 3)
    assert read_verdicts(tmp_path) == "a:hold"


@pytest.mark.slow
def test_image_overwritten_within_settle_time_counts_as_dropped(tmp_path):
    with run_live_line(tmp_path, settle_s=4) as (monitor, send_frames):
        write_frames(tmp_path, "a", 1, pit_frame=1)
        time.sleep(2)  # half of settle_s, which leaves a loaded machine 2 s of margin each way
        send_frames("a", 1)
        send_frames("b", 1)
    assert (read_verdicts(tmp_path), monitor.counters.frames["dropped"]) == ("a:incomplete", 1)


def test_files_created_and_deleted_during_downtime_leave_gaps(tmp_path):
    with run_live_line(tmp_path) as (_, send_frames):
        send_frames("a", 1, 2)
    shutil.rmtree(tmp_path / "in" / "a")
    with run_live_line(tmp_path) as (monitor, send_frames):
        send_frames("b", 3, 4)
        send_frames("c", 1)
        assert count_written_frames(monitor) == 5
    assert read_verdicts(tmp_path) == "a:incomplete b:incomplete"


def test_resume_rejects_replaced_images_and_accepts_changed_mtime(tmp_path):
    write_frames(tmp_path, "a", 1, 2)
    run_inline(tmp_path / "in", tmp_path / "out")
    os.utime(tmp_path / "in" / "a" / "0001.bmp", (1, 1))
    assert run_inline(tmp_path / "in", tmp_path / "out").new_frames == 0
    write_frames(tmp_path, "a", 2, pit_frame=2)
    with pytest.raises(millscan.ConfigError, match=r"0002\.bmp is no longer the picture"):
        run_inline(tmp_path / "in", tmp_path / "out")


def test_end_markers_present_at_startup_end_correct_pieces(tmp_path):
    for number in range(1, 8):
        write_frames(tmp_path, "", number)
        os.utime(tmp_path / "in" / f"{number:04}.bmp", (number, number))
    for preceding_number in (2, 4, 6):
        (marker := tmp_path / "in" / f"x{preceding_number}.done").touch()
        os.utime(marker, (preceding_number + 0.5, preceding_number + 0.5))
    with run_live_line(tmp_path, {"by": "belt", "end_marker": "*.done"}) as (monitor, _):
        wait_until(lambda: count_written_frames(monitor) == 7)
    assert [piece["frames"] for piece in read_rows(tmp_path / "out", "pieces")] == [2, 2, 2]


def test_after_end_marker_new_file_name_updates_verdict_and_reused_name_starts_pass(tmp_path):
    with run_live_line(tmp_path, {"end_marker": "done"}) as (monitor, send_frames):
        send_frames("a", 1, 2)
        (tmp_path / "in" / "a" / "done").touch()
        wait_until(lambda: monitor.counters.pieces.total() == 1, 20)
        send_frames("a", 3, pit_frame=3)
        wait_until(lambda: monitor.counters.pieces.total() == 2, 20)
        send_frames("a", 1, 2)
        (tmp_path / "in" / "a" / "done").touch()
        wait_until(lambda: monitor.counters.pieces.total() == 3, 20)
    assert read_verdicts(tmp_path) == "a:pass a:hold a:pass"


def test_late_file_on_belt_adds_no_frame(tmp_path):
    with run_live_line(tmp_path, {"by": "belt"}) as (monitor, send_frames):
        send_frames("", 1, 2, 4)
        write_frames(tmp_path, "", 3)
        time.sleep(0.5)
        send_frames("", 5)
    assert monitor.counters.frames == {"inspected": 4, "dropped": 1}


def test_frame_counter_on_belt_may_restart_in_each_directory(tmp_path):
    for name in "abc":
        write_frames(tmp_path, name, 1, 2, 3)
    site = write_site_file(tmp_path, {"top": {"source": "in"}}, {"by": "belt"})
    assert run_inline(site, tmp_path / "out").tally.frames == {"inspected": 9}
