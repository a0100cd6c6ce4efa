import shutil
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import av
import numpy as np
import pytest

import millscan
from millscan.finders.setups import create_job
from millscan.images.frames import SourcePosition
from millscan.ingest import ingestor
from millscan.ingest.genicam import count_missed_frames
from millscan.ingest.stream import Grab
from tests.cameras import PLACEHOLDER_CAMERA_SETTINGS
from tests.helpers import (
    count_written_frames,
    draw_pit,
    draw_surface,
    find_free_port,
    read_all_tables,
    read_rows,
    run_in_thread,
    run_inline,
    wait_until,
    write_site_file,
    write_yaml,
)


def draw_ingot_frames(seed=0):
    """Return four consecutive frames of an ingot with one pit."""
    return np.split(
        draw_pit(draw_surface(1024, 1024, side_px=100, end_px=150, seed=seed), 500, 512), 4
    )


def test_replay_of_recording_reproduces_live_rows(tmp_path, fake_cameras):
    grabs_12_bit = [Grab(frame.astype(np.uint16) * 16, 4095) for frame in draw_ingot_frames(2)]
    second_ingot = draw_ingot_frames(1)
    site = write_site_file(
        tmp_path, {"top": PLACEHOLDER_CAMERA_SETTINGS}, {"by": "belt"}, live={"record": "tape"}
    )
    with run_in_thread(site, tmp_path / "live") as monitor:
        fake_cameras.send(
            "top",
            *draw_ingot_frames(),
            second_ingot[0],
            Grab(second_ingot[2], missed=1),
            second_ingot[3],
            *grabs_12_bit,
        )
        wait_until(lambda: count_written_frames(monitor) == 12)
    assert [row["verdict"] for row in read_rows(tmp_path / "live", "pieces")] == [
        "hold",
        "incomplete",
        "hold",
    ]
    run_inline(
        write_site_file(
            tmp_path, {"top": {"source": "tape/mill/top", "mm_per_px": 1}}, {"by": "belt"}
        ),
        tmp_path / "again",
    )
    ignored_columns = ("detail", "reason")  # a recording preserves a gap, but not its reason
    assert read_all_tables(tmp_path / "again", ignored_columns) == read_all_tables(
        tmp_path / "live", ignored_columns
    )


@pytest.mark.parametrize(
    ("declared_depth", "expected_depth", "expected_status"),
    [(None, 16, "no_metal"), (12, 12, "inspected")],
)
def test_mono16_camera_uses_16_bits_unless_bit_depth_is_set(
    tmp_path, fake_cameras, declared_depth, expected_depth, expected_status
):
    site = write_site_file(
        tmp_path,
        {"top": PLACEHOLDER_CAMERA_SETTINGS | {"bit_depth": declared_depth}},
        {"by": "frame"},
    )
    with run_in_thread(site, tmp_path / "out") as monitor:
        fake_cameras.send("top", Grab(draw_surface().astype(np.uint16) * 15, 0xFFFF))
        wait_until(lambda: count_written_frames(monitor))
    assert [(row["bit_depth"], row["status"]) for row in read_rows(tmp_path / "out", "frames")] == [
        (expected_depth, expected_status)
    ]


def test_recording_budget_evicts_only_oldest_frames(tmp_path, fake_cameras):
    live = {"record": "tape", "record_budget_gb": 3.5 * 256 * 1024 / 1e9}
    with run_in_thread(
        write_site_file(tmp_path, {"top": PLACEHOLDER_CAMERA_SETTINGS}, {"by": "belt"}, live=live),
        tmp_path / "out",
    ) as monitor:
        fake_cameras.send("top", *draw_ingot_frames())
        (tmp_path / "tape/mill/top/000000/notes.txt").write_text("mine")
        fake_cameras.send("top", *draw_ingot_frames())
        wait_until(lambda: count_written_frames(monitor) == 8)
    remaining_names = sorted(path.name for path in (tmp_path / "tape/mill/top/000000").iterdir())
    assert remaining_names == ["000000005.pgm", "000000006.pgm", "000000007.pgm", "notes.txt"]
    assert len(read_rows(tmp_path / "out", "frames")) == 8
    with pytest.raises(millscan.ConfigError, match="another run's frames"):
        run_inline(tmp_path / "site.yaml", tmp_path / "other")


def test_backlog_overflow_records_every_dropped_frame(tmp_path, fake_cameras):
    site = millscan.load_site(
        write_site_file(
            tmp_path, {"top": PLACEHOLDER_CAMERA_SETTINGS}, {"by": "belt"}, live={"backlog": 3}
        )
    )
    key = ("mill", "top")
    camera_ingestor = ingestor.Ingestor(create_job(site, tmp_path / "out"), {key: SourcePosition()})
    fake_cameras.send("top", *[draw_surface()] * 10)
    frames = camera_ingestor.poll({key: 100}, {key: SourcePosition()}).frames
    camera_ingestor.stop()
    assert [(frame.frame_number, frame.status) for frame in frames] == [
        (frame_number, "inspected" if frame_number < 3 else "dropped") for frame_number in range(10)
    ]
    assert len(list(tmp_path.rglob("*.pgm"))) == 3


def test_disconnected_camera_resynchronizes_while_sibling_continues(tmp_path, fake_cameras):
    def send_frames(frames, camera_names="ab"):
        for frame in frames:
            for name in camera_names:
                fake_cameras.send(name, frame)
            time.sleep(0.1)

    site = write_site_file(
        tmp_path,
        {"a": PLACEHOLDER_CAMERA_SETTINGS, "b": PLACEHOLDER_CAMERA_SETTINGS | {"face": "bottom"}},
        {"by": "belt"},
    )
    with run_in_thread(site, tmp_path / "out") as monitor:
        send_frames(draw_ingot_frames())
        fake_cameras.send("b", ConnectionError("unplugged"))
        wait_until(lambda: monitor.camera_statuses["mill", "b"].fault == "unplugged")
        send_frames(draw_ingot_frames(1), "a")
        wait_until(lambda: monitor.camera_statuses["mill", "b"].state == "running")
        send_frames(draw_ingot_frames(2))
        wait_until(lambda: monitor.counters.frames["inspected"] >= 19)
    pieces = read_rows(tmp_path / "out", "pieces")
    assert [(piece["verdict"], piece["defects"]) for piece in pieces] == [
        ("hold", 2),
        ("incomplete", 1),
        ("hold", 2),
    ]
    assert monitor.counters.frames == {"inspected": 20, "dropped": 4}
    assert not [*tmp_path.rglob("*.pgm"), *tmp_path.rglob(".spare-*")]


def test_camera_with_only_corrupt_frames_is_dead_not_stopped(tmp_path, fake_cameras):
    with run_in_thread(
        write_site_file(tmp_path, {"top": PLACEHOLDER_CAMERA_SETTINGS}, {"by": "belt"}),
        tmp_path / "out",
    ) as monitor:
        fake_cameras.send("top", *[Grab(None)] * 10)
        wait_until(lambda: "MTU" in (monitor.camera_statuses["mill", "top"].fault or ""))
        fake_cameras.send("top", draw_surface())
        wait_until(lambda: monitor.camera_statuses["mill", "top"].state == "running")
    assert monitor.counters.frames == {"dropped": 10, "inspected": 1}


def test_stop_mid_piece_leaves_piece_incomplete_and_restart_records_gap(tmp_path, fake_cameras):
    site = write_site_file(tmp_path, {"top": PLACEHOLDER_CAMERA_SETTINGS}, {"by": "belt"})
    for expected_frame_count in (1, 3):
        with run_in_thread(site, tmp_path / "out") as monitor:
            fake_cameras.send("top", draw_surface(seed=expected_frame_count))
            wait_until(lambda: count_written_frames(monitor) == expected_frame_count)  # noqa: B023
    assert [row["status"] for row in read_rows(tmp_path / "out", "frames")] == [
        "inspected",
        "dropped",
        "inspected",
    ]
    assert [piece["verdict"] for piece in read_rows(tmp_path / "out", "pieces")] == [
        "incomplete"
    ] * 2


@pytest.mark.parametrize(
    ("last_frame_id", "frame_id", "expected_count"),
    [(4, 5, 0), (4, 8, 3), (65535, 1, 0), (65534, 2, 2), (900, 1, 1)],
)
def test_missed_frames_are_counted_from_frame_ids(last_frame_id, frame_id, expected_count):
    assert count_missed_frames(last_frame_id, frame_id) == expected_count


def test_genicam_camera_is_selected_by_serial_number(tmp_path):
    import genicam

    producer = str(Path(genicam.__file__).with_name("viky.cti"))  # a simulator that opens no socket
    settings = {"producer": producer, "serial": "1", "features": {"PixelFormat": "Mono8"}}
    lines = {"there": {"cameras": {"a": {"genicam": settings}}},
             "absent": {"cameras": {"a": {"genicam": settings | {"serial": "9"}}}}}  # fmt: skip
    with run_in_thread(
        write_yaml(tmp_path / "site.yaml", {"lines": lines}), tmp_path / "out"
    ) as monitor:
        wait_until(lambda: count_written_frames(monitor) >= 10)
        wait_until(lambda: "no camera 9 among" in monitor.camera_statuses["absent", "a"].fault)
        assert monitor.camera_statuses["there", "a"].state == "running"
    frames = read_rows(tmp_path / "out", "frames")
    assert {(row["line"], row["width"], row["bit_depth"]) for row in frames} == {("there", 400, 8)}


@contextmanager
def run_rtsp_camera(directory, port, **overrides):
    """Run MediaMTX on loopback, and publish frames that show a pit.

    Each frame has a new surface, because a repeated image would get the status `frozen`.
    """
    user = {
        "user": "mill",
        "pass": "s3cret+word",
        "permissions": [{"action": "read"}, {"action": "publish"}],
    }
    settings = {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "authInternalUsers": [user],
        "paths": {"cam": {}},
    } | dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
    stop_event, seeds = threading.Event(), count()

    def publish_frames():
        while not stop_event.wait(0.1):
            url = f"rtsp://mill:s3cret%2Bword@127.0.0.1:{port}/cam"
            with (
                suppress(av.FFmpegError, OSError),
                av.open(url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as container,
            ):
                video_stream = container.add_stream(
                    "libx264", 20, {"tune": "zerolatency", "g": "5"}, width=512, height=256
                )
                while not stop_event.wait(0.05):
                    image = draw_pit(draw_surface(seed=next(seeds)), 200, 99)
                    container.mux(video_stream.encode(av.VideoFrame.from_ndarray(image, "gray")))

    command = ["mediamtx", write_yaml(directory / "mediamtx.yml", settings | overrides)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=directory) as server:
        (thread := threading.Thread(target=publish_frames)).start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
            server.kill()


@pytest.mark.skipif(
    not shutil.which("mediamtx"), reason="MediaMTX, an RTSP server, is not installed"
)
def test_rtsp_stream_reconnects_and_does_not_leak_password(tmp_path, monkeypatch):
    port = find_free_port()
    monkeypatch.setenv("LOGIN", "mill:s3cret+word")
    camera = {"rtsp": {"url": f"rtsp://127.0.0.1:{port}/cam", "credentials_env": "LOGIN"}}
    with run_in_thread(
        write_site_file(tmp_path, {"top": camera}, {"by": "frame"}), tmp_path / "out"
    ) as monitor:
        for _ in range(2):
            initial_count = monitor.counters.frames["inspected"]
            with run_rtsp_camera(tmp_path, port):
                wait_until(lambda: monitor.counters.frames["inspected"] > initial_count + 10)  # noqa: B023
            assert "s3cret" not in wait_until(lambda: monitor.camera_statuses["mill", "top"].fault)
    assert monitor.counters.frames["dropped"] >= 1
    pit_rows = [
        row for row in read_rows(tmp_path / "out", "defects") if row["x0"] < 200 < row["x1"]
    ]
    assert len(pit_rows) >= monitor.counters.frames["inspected"]
    assert not any(
        b"s3cret" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()
    )


@pytest.mark.skipif(not shutil.which("mediamtx"), reason="MediaMTX is not installed")
def test_rtsps_stream_is_trusted_only_with_its_ca_file(tmp_path, tls_certificate, monkeypatch):
    (certificate_path, key_path), port = map(str, tls_certificate), find_free_port()
    monkeypatch.setenv("LOGIN", "mill:s3cret+word")
    camera = {"url": f"rtsps://127.0.0.1:{port}/cam", "credentials_env": "LOGIN"}
    lines = {
        name: {"cameras": {"a": {"rtsp": camera | tls_settings}}}
        for name, tls_settings in (("trusting", {"ca_file": certificate_path}), ("wary", {}))
    }
    server_tls_settings = {
        "rtspEncryption": "optional",
        "rtspsAddress": f"127.0.0.1:{port}",
        "rtspServerCert": certificate_path,
        "rtspServerKey": key_path,
    }
    with (
        run_rtsp_camera(tmp_path, find_free_port(), **server_tls_settings),
        run_in_thread(
            write_yaml(tmp_path / "site.yaml", {"lines": lines}), tmp_path / "out"
        ) as monitor,
    ):
        wait_until(lambda: monitor.counters.frames["inspected"] > 5, 30)
        assert "ca_file" in monitor.camera_statuses["wary", "a"].fault
    assert {row["line"] for row in read_rows(tmp_path / "out", "frames")} == {"trusting"}
