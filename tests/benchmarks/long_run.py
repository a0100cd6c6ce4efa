"""Memory use over a long coil, the time of its report, and the overhead of pieces and metrics."""

import argparse
import subprocess
import threading
import time
from contextlib import suppress

import cv2
import numpy as np
import psutil
from prometheus_client import generate_latest

import millscan
from millscan.monitor.metrics import MetricsCollector
from millscan.monitor.monitor import Monitor
from millscan.reports.page import write_report
from millscan.simulation.line import SimulationSettings, simulate_ingot_pass
from tests.benchmarks.common import (
    HELD_OUT_SEED,
    create_camera_archive,
    create_temporary_directory,
    measure_process_tree_memory,
)


def write_coil_frames(directory, width, height, marks):
    """Write 40 frames from one long ingot, without its head and tail, and return their paths.

    `marks` is the mean number of marks per frame.
    """
    simulation = SimulationSettings(
        seed=HELD_OUT_SEED, frames=42, width=width, height=height, marks=marks
    )
    images = [frame.image for *_, frame in simulate_ingot_pass(simulation, 1, 1).render_frames()][
        1:-1
    ]
    paths = [directory / f"{width}-{i}.bmp" for i in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        cv2.imwrite(str(path), image)
    return paths


def measure_long_coil(work_directory, frame_count):
    """Print the memory growth over a coil of `frame_count` frames, and the time of its report.

    The report is also rendered in Chromium, if that is installed.
    """
    create_camera_archive(
        write_coil_frames(work_directory, 1024, 256, 0.3), work_directory / "coil", frame_count
    )
    monitor, samples, stop_event = Monitor(), [], threading.Event()

    def sample_memory():
        while not stop_event.wait(2):
            if monitor.start_time and not monitor.progress.is_finished:
                samples.append(
                    (monitor.counters.frames.total(), measure_process_tree_memory() / 1e6)
                )

    threading.Thread(target=sample_memory, daemon=True).start()
    site = millscan.load_site(work_directory / "coil", continuous=True, camera={"mm_per_px": 0.315})
    summary = millscan.run(site, work_directory / "out", recipe="ingot", monitor=monitor)
    stop_event.set()
    initial_mb, final_mb = (
        np.median(
            [
                memory_mb
                for written_count, memory_mb in samples
                if start_fraction * frame_count <= written_count < end_fraction * frame_count
            ]
        )
        for start_fraction, end_fraction in ((0.1, 0.3), (0.8, 1))
    )
    print(
        f"coil of {frame_count:,} frames of 1024 x 256, {summary.tally.defects.total():,} defects: "
        f"{summary.new_frames / summary.seconds:.0f} frames/s; "
        f"memory {initial_mb:.0f} MB after warm-up, "
        f"{final_mb:.0f} MB at the end ({final_mb / initial_mb - 1:+.1%}); "
        f"{len(list(work_directory.glob('out/*/*.parquet')))} files"
    )
    start_time = time.perf_counter()
    write_report(work_directory / "out", report_path := work_directory / "report.html")
    print(
        f"report: written in {time.perf_counter() - start_time:.1f} s, "
        f"{report_path.stat().st_size / 1e6:.1f} MB"
    )
    with suppress(FileNotFoundError):
        offline_flags = [
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--no-first-run",
        ]
        root_user_flags = ["--no-sandbox"] * (psutil.Process().uids().effective == 0)
        screenshot_arguments = [
            f"--user-data-dir={work_directory}/browser",
            f"--screenshot={work_directory}/report.png",
            report_path.as_uri(),
        ]
        start_time = time.perf_counter()
        subprocess.run(
            ["chromium", "--headless", "--disable-gpu", *offline_flags, *root_user_flags,
             *screenshot_arguments],
            capture_output=True,
            check=True,
        )  # fmt: skip
        print(f"report: Chromium starts and renders it in {time.perf_counter() - start_time:.1f} s")


def measure_overhead(work_directory, frame_count):
    """Print the fractions of an inline run's time that are spent on pieces and on metrics.

    Each is timed directly within one run, because a few percent is below the noise between runs.
    """
    from millscan.engine import steps
    from millscan.finders import ensemble
    from millscan.finders.setups import create_job

    create_camera_archive(
        write_coil_frames(work_directory, 4096, 1024, 4), work_directory / "wide", frame_count
    )
    site = millscan.load_site(work_directory / "wide", continuous=True, camera={"mm_per_px": 0.315})
    monitor, elapsed_s = Monitor(), {"pieces": 0.0, "metrics": 0.0}

    def add_timer(function, category):
        """Wrap `function` so that each call's duration is added to `elapsed_s[category]`."""

        def call_with_timer(*arguments):
            start_time = time.perf_counter()
            result = function(*arguments)
            elapsed_s[category] += time.perf_counter() - start_time
            return result

        return call_with_timer

    millscan.Inspector("ingot").warm_up()
    ensemble.encode_thumbnail = add_timer(ensemble.encode_thumbnail, "pieces")
    ensemble.compute_edge_distances = add_timer(ensemble.compute_edge_distances, "pieces")
    steps.compute_row_spans = add_timer(steps.compute_row_spans, "pieces")
    steps.measure_health = add_timer(steps.measure_health, "metrics")
    collector = MetricsCollector(create_job(site, work_directory, "ingot"), monitor)
    monitor.batch_listeners[:] = [
        add_timer(listener, "metrics") for listener in monitor.batch_listeners
    ]
    monitor.progress_listeners[:] = [
        add_timer(listener, "metrics") for listener in monitor.progress_listeners
    ]
    summary = millscan.run(
        site, work_directory / "wide-out", recipe="ingot", engine="inline", monitor=monitor
    )
    for _ in range(int(summary.seconds / 5) + 1):  # one Prometheus scrape per 5 s of the run
        add_timer(generate_latest, "metrics")(collector.registry)
    piece_time_s = elapsed_s["pieces"] + monitor.stage_statistics["write"].busy_s
    print(
        f"4096 x 1024, inline, {summary.new_frames / summary.seconds:.0f} frames/s: thumbnails, "
        f"merging, grading and writing take {piece_time_s / summary.seconds:.1%} of the time, "
        f"and metrics {elapsed_s['metrics'] / summary.seconds:.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=100_000)
    with create_temporary_directory() as temporary_directory:
        if coil_frame_count := parser.parse_args().frames:
            measure_long_coil(temporary_directory, coil_frame_count)
        measure_overhead(temporary_directory, 2000)
