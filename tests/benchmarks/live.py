"""Live lines on Ray: latency, overload, 64 cameras, and the delay until an alarm is received.

The cameras are threads in the intake actor that deliver simulated 4096 x 1024 frames on a timer.
Everything downstream is the production path of a stream, including each frame's spool file.
"""

import argparse
import itertools
import os
import time
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from asyncua.sync import Client

import millscan
from millscan.ingest import ingestor
from millscan.ingest.stream import Grab
from millscan_actors import actors
from millscan_actors.cluster import open_ray_session
from tests.benchmarks.common import (
    create_hard_links,
    create_temporary_directory,
    measure_process_tree_memory,
    simulate_benchmark_frames,
    stamp_frame_number,
)
from tests.helpers import (
    draw_pit,
    draw_surface,
    find_free_port,
    read_rows,
    run_in_thread,
    write_yaml,
)
from tests.monitor.plant import (
    REJECT_ANY_DEFECT_YAML,
    OpcUaMessageRecorder,
    connect_mqtt_subscriber,
    run_mqtt_broker,
)

_FIRST_FRAME_DELAY_S = 2
_WARM_UP_S = 7  # until the first commit has released the first spool files


@cache
def load_frame_stack(path):
    """Return the (N, H, W) array in the `.npy` file at `path`, memory-mapped copy-on-write."""
    return np.load(path, mmap_mode="c")


class TimedIntakeActor(actors.IntakeActor):
    """An intake actor with simulated cameras, each configured by its RTSP URL.

    The URL has the form `rtsp://unused|NPY_PATH|FPS|FRAME_COUNT|PHASE`, where `PHASE` is a fraction
    of the frame interval. No connection is opened.
    """

    def initialize_stage(self, job, positions):
        def create_timed_connector(job, key):
            stack_path, *numeric_fields = job.site.get_cameras()[key].rtsp.url.split("|")[1:]
            fps, frame_count, phase = map(float, numeric_fields)

            def generate_grabs():
                images, start_time = (
                    load_frame_stack(stack_path),
                    time.monotonic() + _FIRST_FRAME_DELAY_S,
                )
                for index in itertools.count():
                    while (
                        index >= frame_count
                        or (delay_s := start_time + (index + phase) / fps - time.monotonic()) > 0
                    ):
                        time.sleep(0.5 if index >= frame_count else min(delay_s, 0.5))
                        yield None
                    image = images[(index + int(phase * 64)) % len(images)]
                    yield Grab(stamp_frame_number(image, index))

            return generate_grabs

        ingestor.create_connector = create_timed_connector
        return super().initialize_stage(job, positions)


def write_timed_site(
    work_directory, name, stack_path, camera_count, total_fps, duration_s, **settings
):
    """Write a site with one simulated camera per line. Return its path and the total frame count.

    `total_fps` is the frame rate of all cameras together.
    """
    frames_per_camera = int(total_fps / camera_count * duration_s)
    lines = {
        f"line-{i}": {
            "cameras": {
                "top": {
                    "rtsp": {
                        "url": f"rtsp://unused|{stack_path}|{total_fps / camera_count}"
                        f"|{frames_per_camera}|{i / camera_count}"
                    }
                }
            }
        }
        for i in range(camera_count)
    }
    return write_yaml(
        work_directory / f"{name}.yaml", {"recipe": "ingot", "lines": lines} | settings
    ), frames_per_camera * camera_count


def measure_live_run(
    work_directory, name, camera_count, total_fps, duration_s, *, sample_memory=False, **settings
):
    """Print a live run's frame counts and latency, and return the frames inspected per second.

    The rate and the latency exclude the warm-up.
    """
    site_path, sent_count = write_timed_site(
        work_directory,
        name,
        work_directory / "frames.npy",
        camera_count,
        total_fps,
        duration_s,
        **settings,
    )
    latency_samples, memory_samples_mb = [], []
    with run_in_thread(site_path, work_directory / name, engine="ray") as monitor:
        monitor.progress_listeners.append(
            lambda progress: latency_samples.extend(
                (time.monotonic(), latency_s) for _, latency_s in progress.latencies_s
            )
        )
        start_time, end_time = (
            monitor.start_time + _FIRST_FRAME_DELAY_S + offset_s
            for offset_s in (_WARM_UP_S, duration_s)
        )
        while time.monotonic() < end_time + 0.5:
            time.sleep(duration_s / 4 if sample_memory else 0.5)
            if sample_memory:  # sampling is slow enough to distort the latency
                memory_samples_mb.append(round(measure_process_tree_memory() / 1e6))
    latencies_s = [
        latency_s for timestamp, latency_s in latency_samples if start_time <= timestamp < end_time
    ]
    median_ms, p99_ms = np.quantile(latencies_s, [0.5, 0.99]) * 1e3
    print(
        f"{name}: {camera_count} cameras, {total_fps:.0f} frames/s for {duration_s} s. "
        f"Sent {sent_count}, recorded",
        f"{dict(monitor.counters.frames)}. Latency {median_ms:.0f} ms median, {p99_ms:.0f} ms p99.",
        f"Memory {memory_samples_mb} MB" * sample_memory,
        flush=True,
    )
    return len(latencies_s) / (end_time - start_time)


def measure_replay_fps(work_directory, name):
    """Return the frames per second of a replay of the cameras' images from BMP files."""
    paths = [
        work_directory / f"{i}.bmp"
        for i in range(len(load_frame_stack(work_directory / "frames.npy")))
    ]
    for path, image in zip(paths, load_frame_stack(work_directory / "frames.npy"), strict=True):
        cv2.imwrite(str(path), image)
    create_hard_links(paths, work_directory / f"{name}-in", 1200)
    summary = millscan.run(
        work_directory / f"{name}-in", work_directory / name, recipe="ingot", engine="ray"
    )
    return summary.new_frames / summary.seconds


def measure_alarm_latency(work_directory):
    """Print the delay from a frame's timestamp until its alarm arrives over MQTT and OPC UA."""
    np.save(
        work_directory / "pits.npy",
        [draw_pit(draw_surface(1024, 4096, seed=seed), 900, 500) for seed in range(4)],
    )
    (work_directory / "severe.yaml").write_text("model: ingot\n" + REJECT_ANY_DEFECT_YAML)
    mqtt_port, opcua_url, opcua_recorder = (
        find_free_port(),
        f"opc.tcp://127.0.0.1:{find_free_port()}",
        OpcUaMessageRecorder(),
    )
    outputs = {"mqtt": {"host": "127.0.0.1", "port": mqtt_port}, "opcua": {"endpoint": opcua_url}}
    site_path, sent_count = write_timed_site(
        work_directory, "alarms", work_directory / "pits.npy", 1, 10, 12,
        recipe="severe.yaml", alarms=outputs,
    )  # fmt: skip
    with (
        run_mqtt_broker(work_directory, mqtt_port),
        connect_mqtt_subscriber(mqtt_port) as (_, mqtt_messages),
        run_in_thread(site_path, work_directory / "alarms", engine="ray"),
        Client(opcua_url) as opcua_client,
    ):
        opcua_client.create_subscription(20, opcua_recorder).subscribe_data_change(
            opcua_client.get_node("ns=2;s=lines/line-0/Defect"), queuesize=100
        )
        time.sleep(_FIRST_FRAME_DELAY_S + 13)
    capture_times = {
        row["defect_id"]: row["time"].timestamp()
        for row in read_rows(work_directory / "alarms", "defects")
    }
    for protocol, messages in (("MQTT", mqtt_messages), ("OPC UA", opcua_recorder.messages)):
        delays_s = [
            message["at"] - capture_times[message["defect_id"]]
            for message in messages
            if message["type"] == "defect"
        ]
        median_ms, max_ms = np.quantile(delays_s, [0.5, 1]) * 1e3
        print(
            f"{protocol}: {len(delays_s)} alarms of {sent_count}, "
            f"{median_ms:.0f} ms median, {max_ms:.0f} ms maximum"
        )


def main():
    """Run the benchmarks that the command line names, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["load", "cameras", "alarms"])
    benchmark_names = parser.parse_args().parts
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    from tests.benchmarks.live import TimedIntakeActor  # Ray's workers cannot import `__main__`

    actors.IntakeActor = TimedIntakeActor
    with create_temporary_directory() as work_directory, open_ray_session(None, 2 << 30):
        np.save(
            work_directory / "frames.npy", [frame.image for frame in simulate_benchmark_frames(16)]
        )
        if "cameras" in benchmark_names:
            measure_live_run(work_directory, "plant", 64, 64 * 0.31, 40, sample_memory=True)
        if "load" in benchmark_names:
            initial_replay_fps = measure_replay_fps(work_directory, "before")
            capacity_fps = measure_live_run(
                work_directory, "overload", 4, 280, 16, sample_memory=True, live={"backlog": 16}
            )
            replay_fps = (initial_replay_fps + measure_replay_fps(work_directory, "after")) / 2
            print(
                f"capacity: {capacity_fps:.0f} frames/s, "
                f"{capacity_fps / replay_fps:.0%} of the replay rate"
            )
            measure_live_run(work_directory, "half", 4, capacity_fps / 2, 22)
            measure_live_run(work_directory, "light", 4, 10, 22)
        if "alarms" in benchmark_names:
            measure_alarm_latency(work_directory)


if __name__ == "__main__":
    main()
