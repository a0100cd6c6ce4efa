import os
import time

import pytest

import millscan
from millscan.core.page import ImagePage
from millscan.engine.dispatcher import FrameDispatcher
from millscan.finders.setups import create_job
from millscan.images.frames import Frame, SourcePosition
from millscan.ingest.frame_counter import FrameCounterTracker, FrameFileName
from millscan.results.counters import RunCounters
from millscan.results.progress import WriterProgress
from tests.helpers import draw_surface, read_rows, run_inline, save_image


@pytest.mark.parametrize(
    ("names", "step", "expected_missing_count"),
    [
        ("1 2 5", 1, 2),
        ("1 3", 1, 1),
        ("10 20 40", 10, 1),
        ("f0007_cam2 f0009_cam2", 1, 1),
        ("img_01_425005700_00159 img_01_425005700_00161", 1, 1),
        ("20270102_120001_0041 20270102_120004_0043", 1, 1),
        ("0002_20270102_120000_055 0004_20270102_120001_310", 1, 1),
        ("20270102_120000_001 20270102_120000_003", 1, 1),
        ("104001 104002 104003 104005", 1, 1),
        ("ingot7_0031 ingot8_0001", 1, 0),
        ("20270102_120058 20270102_120059 20270102_120100 20270102_120107", 1, 0),
        ("2027-01-02T12-00-01.120 2027-01-02T12-00-01.640 2027-01-02T12-00-02.160", 1, 0),
        ("cam1_1798877107 cam1_1798877110 cam1_1798877113", 1, 0),
        ("1798877107028 1798877107529", 1, 0),
        ("120058 120059 120100 120101", 1, 0),
        ("093001 093004 093007", 1, 0),
        ("20270104_0007 20270104_0009", 1, 1),
        ("20270104_000006 20270104_000007 20270104_000009", 1, 1),
        ("20270104_000003 20270104_000006 20270104_000009", 1, 0),
        ("00007_20270104_100001.22 00009_20270104_100001.96", 1, 1),
        ("20270104_100001.22 20270104_100001.59 20270104_100002.04", 1, 0),
        ("20270104100001220000 20270104100001590000", 1, 0),
        ("04.01.2027_100001_220 04.01.2027_100001_590", 1, 0),
        ("1799056801.22 1799056801.59", 1, 0),
        ("12-00-01 12-00-04", 1, 0),
    ],
)
def test_counter_implies_gaps_but_timestamp_does_not(names, step, expected_missing_count):
    tracker = FrameCounterTracker(step)
    assert (
        sum(tracker.advance_and_count_missing(FrameFileName(name)) for name in names.split())
        == expected_missing_count
    )


def test_large_counter_jump_is_recorded_in_bounded_row_count(tmp_path):
    for frame_number in (1, 9000):
        save_image(tmp_path / "in" / f"{frame_number}.png", draw_surface())
    assert (
        run_inline(tmp_path / "in", tmp_path / "out", continuous=True).tally.frames["dropped"]
        == 8998
    )
    assert len(read_rows(tmp_path / "out", "frames")) == 1002


@pytest.fixture
def dated_archive(tmp_path):
    """An archive of pieces a, b and c on consecutive days, each with two frames 0.3 s apart."""
    for day, piece in enumerate("abc", 1):
        for frame_number in (1, 2):
            mtime = 1_798_761_600 + 86_400 * day + 0.3 * frame_number  # 2 to 4 January 2027
            os.utime(
                save_image(tmp_path / "in" / piece / f"{frame_number}.png", draw_surface()),
                (mtime, mtime),
            )
    return tmp_path / "in"


@pytest.mark.parametrize(
    ("replay", "expected_pieces"),
    [
        ({"pieces": ["a", "c"]}, "ac"),
        ({"since": "2027-01-03T00:00Z"}, "bc"),
        ({"until": "2027-01-03T00:00:00.4Z"}, "ab"),
    ],
)
def test_replay_filters_select_complete_pieces(tmp_path, dated_archive, replay, expected_pieces):
    run_inline(millscan.load_site(dated_archive, continuous=True, replay=replay), tmp_path / "out")
    assert [(row["piece"], row["frames"]) for row in read_rows(tmp_path / "out", "pieces")] == [
        (piece, 2) for piece in expected_pieces
    ]


def test_replay_filter_without_matches_is_rejected(tmp_path, dated_archive):
    with pytest.raises(millscan.ConfigError, match="replay"):
        run_inline(
            millscan.load_site(dated_archive, continuous=True, replay={"pieces": "z"}),
            tmp_path / "out",
        )


def test_replay_filter_selects_one_line(tmp_path, archive_directory):
    run_inline(
        millscan.load_site(archive_directory / "site.yaml", replay={"lines": "line-2"}),
        tmp_path / "out",
    )
    assert {row["line"] for row in read_rows(tmp_path / "out", "frames")} == {"line-2"}


@pytest.mark.parametrize("pace", [1 / 0.3, "recorded"])
def test_paced_replay_delays_each_frame(tmp_path, dated_archive, pace):
    start_time = time.monotonic()
    run_inline(millscan.load_site(dated_archive / "a", replay={"pace": pace}), tmp_path / "out")
    assert time.monotonic() - start_time >= 0.29


def test_high_rate_line_does_not_starve_low_rate_line(tmp_path):
    keys = [("busy", "a"), ("busy", "b"), ("busy", "c"), ("quiet", "a")]
    dispatcher = FrameDispatcher(
        WriterProgress(
            dict.fromkeys(keys, 0),
            dict.fromkeys(keys, SourcePosition()),
            RunCounters(),
            0,
            False,
            0,
            {},
        ),
        create_job(millscan.load_site(tmp_path), tmp_path / "out"),
    )
    dispatcher.enqueue_frames(
        [
            Frame(key, sequence_number, sequence_number, ImagePage(""))
            for key in keys
            for sequence_number in range(500 if key[0] == "busy" else 4)
        ]
    )
    assert [frame.camera[0] for frame in dispatcher.dequeue_frames(8)] == ["busy", "quiet"] * 4
    assert list(dispatcher.compute_capacity()) == [("quiet", "a")]
