import os
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

import millscan
from millscan.core.page import ImagePage
from millscan.images.frames import SourcePosition
from millscan.ingest.numbering import FrameSequencer
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_rows,
    run_cli,
    run_inline,
    save_image,
    write_site_file,
)


def replay_files(directory, names, piece_settings=None, *, has_distinct_mtimes=True):
    """Inspect files with the comma-separated `names`, and return their read order and the verdict.

    The order has `-` for each missing frame. The mtimes follow `names` if `has_distinct_mtimes`.
    """
    for i, name in enumerate(names.split(",")):
        path = save_image(directory / "in" / f"{name}.png", draw_surface(64, 64, seed=i))
        os.utime(path, (1e9 + i * has_distinct_mtimes,) * 2)
    run_inline(
        write_site_file(directory, {"top": {"source": "in"}}, piece_settings), directory / "out"
    )
    stems = [Path(row["source"] or "-").stem for row in read_rows(directory / "out", "frames")]
    return ",".join(stems), read_rows(directory / "out", "pieces")[0]["verdict"]


@pytest.mark.parametrize(
    "expected",
    [
        "f1_pos256,f2_pos512,-,f4_pos1024",
        "f1_pos256,-,f3_pos768,f4_pos1024",
        "y256_n1,y512_n2,y768_n3,-,y1280_n5",
        "pos900_f1,pos600_f2,pos300_f3,pos0_f4",
        "t23_f1,t21_f2,t27_f3,-,t22_f5,t21_f6",
        "f1_t23,f2_t21,f3_t22,-,f5_t23,f6_t20",
        "r1_c1,r1_c2,r1_c3,r2_c1,r2_c2,r2_c3",
        "20260131_170430,20260131_170430 (1),20260131_170430 (2),20260131_170431",
        "20260131_170430,20260131_170430_1,20260131_170431,20260131_170431-1",
        "20260131_170430,20260131_170430 (1),-,20260131_170430 (3),20260131_170431",
        "20260131_170430,-,20260131_170431 (1),20260131_170432",
        "f1,f2,f2 (1),-,f4",
        "IMG (1),IMG (2),-,IMG (4)",
        "9998,9999,0000,0001",
        "9999,-,0001,0002",
        "0001_a3f9,0002_7bc2,-,0004_1d0e,0005_99aa",
        "a3f9_0001,7bc2_0002,1d0e_0003",
        "f1_v120,-,f3_v121,f4_v121,f5_v121",
        "f1_rest900,-,f3_rest300,f4_rest0",
        "left4_f1,left3_f2,left2_f3,left1_f4",
        "T851_0001,T850_0002,-,T848_0004,T847_0005",
        "r1_c1,r1_c2,r1_c3,-,r2_c2,r2_c3",
        "d0_0,d0_1,d0_2,d1_0,d1_1,d1_2,d2_0,d2_1,-,d3_0",
        "d0_0,d0_1,d1_0,d1_1,d2_0,d2_1,-,-,d4_0",
        "31-01-2026_23-59-58,31-01-2026_23-59-59,01-02-2026_00-00-00",
        "23-59-59,00-00-00,00-00-01",
        "20260131_170430,-,20260131_170431_1,20260131_170432",
        "20260131_170430,20260131_170430_1,20260131_170431,-,20260131_170431_2",
        "img,-,img (3),img (4)",
        "f65534,f65535,f0,f1",
        "254,255,0,-,2,3",
        "0108,0109,010A,-,-,010D,010E,010F,0110,0111",
        "frame01fe,frame01ff,frame0200,frame0201",
        "0x12E_top,0x12F_top,-,0x131_top",
        "FFFE,FFFF,0000,0001",
        "f1008,f1009,f1010,f1011",
        "1008a,1009a,1010a,1011a",
    ],
)
def test_files_are_read_in_capture_order_with_every_gap(tmp_path, expected):
    expected_verdict = "incomplete" if ",-," in expected else "pass"
    assert replay_files(tmp_path, expected.replace("-,", "")) == (expected, expected_verdict)


@pytest.mark.parametrize("name_format", ["%Y%m%d_%H%M%S", "%d.%m.%Y %H-%M-%S", "top_%H%M%S"])
@pytest.mark.parametrize("change_time", ["2026-10-25T01:00Z", "2026-03-29T01:00Z"])
def test_local_time_names_are_ordered_across_clock_changes(tmp_path, name_format, change_time):
    times_s = [datetime.fromisoformat(change_time).timestamp() + i for i in range(-3, 3)]
    names = [
        datetime.fromtimestamp(time_s, ZoneInfo("Europe/Berlin")).strftime(name_format)
        for time_s in times_s
    ]
    for i, (name, time_s) in enumerate(zip(names, times_s, strict=True)):
        path = save_image(tmp_path / "in" / f"{name}.png", draw_surface(64, 64, seed=i))
        os.utime(path, (time_s + 0.3,) * 2)
    site = write_site_file(
        tmp_path, {"top": {"source": "in"}}, {"by": "folder", "counter": "within"}
    )
    run_inline(site, tmp_path / "out")
    assert [
        Path(row["source"] or "-").stem for row in read_rows(tmp_path / "out", "frames")
    ] == names


@pytest.mark.parametrize("is_live", [False, True])
def test_hex_counter_continues_across_pieces(tmp_path, is_live):
    (tmp_path / "in").mkdir()
    camera = {"watch" if is_live else "source": "in"}
    line = millscan.load_site(write_site_file(tmp_path, {"top": camera})).lines["mill"]
    sequencer = FrameSequencer(("mill", "top"), line, tmp_path, SourcePosition())
    paths = [f"{tmp_path}/c{i // 8}/{0x1120 + i:04X}.png" for i in range(40) if i != 27]
    frames = [
        frame
        for batch in ([[path] for path in paths] if is_live else [paths])
        for path in sequencer.sort_by_capture_order(batch, has_complete_pieces=not is_live)
        for frame in sequencer.create_frames(ImagePage(path))
    ]
    assert [frame.frame_number for frame in frames if not frame.page.path] == [27]
    assert not any(
        frame.missing_head_count or frame.missing_previous_tail_count for frame in frames
    )


def test_unconfirmed_wraparound_is_reported_as_gap_with_setting_hint(tmp_path):
    names = "998,999,000,001"
    assert replay_files(tmp_path / "a", names, has_distinct_mtimes=False)[1] == "incomplete"
    assert "counter_wraps" in read_rows(tmp_path / "a/out", "gaps")[0]["reason"]
    result = replay_files(
        tmp_path / "b", names, {"by": "folder", "counter_wraps": True}, has_distinct_mtimes=False
    )
    assert result == (names, "pass")


def test_pattern_counter_group_determines_order(tmp_path):
    piece_settings = {"by": "pattern", "pattern": r"(?P<piece>coil)_\w_(?P<counter>\d+)"}
    names = "coil_c_1,coil_a_2,coil_b_3"
    assert replay_files(tmp_path, names, piece_settings) == (names, "pass")


def test_frame_in_two_formats_is_inspected_once_with_setting_hint(tmp_path):
    for frame_number in (1, 2):
        for suffix in (".png", ".bmp" if frame_number == 1 else "_preview.jpg"):
            save_image(
                tmp_path / f"in/f{frame_number}{suffix}",
                draw_pit(draw_surface(seed=frame_number), 99, 99),
            )
    (loss_message, _) = run_inline(
        tmp_path / "in", tmp_path / "out", continuous=True
    ).tally.loss_messages
    assert "f1.bmp" in loss_message and "--files" in loss_message
    assert len(read_rows(tmp_path / "out", "defects")) == 2
    options = ("--continuous", "--engine", "inline", "--files", "*.png")
    assert run_cli("run", tmp_path / "in", "--out", tmp_path / "one", *options).returncode == 0
