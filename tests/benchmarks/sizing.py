"""Throughput on 1, 2, 4, ... cores, and the CPU time per frame of each kind of process."""

import os
from collections import Counter

import cv2
import psutil

import millscan
from millscan.core.runtime import get_cpu_count
from millscan.monitor.monitor import Monitor
from tests.benchmarks.common import (
    create_camera_archive,
    create_temporary_directory,
    simulate_benchmark_frames,
)


def read_cpu_times():
    """Return the CPU seconds of the coordinator, each actor class, and Ray's own processes."""
    coordinator = psutil.Process()
    cpu_times_s = Counter(coordinator=sum(coordinator.cpu_times()[:2]))
    for process in coordinator.children(recursive=True):
        title = "".join(process.cmdline())
        name = title[5:].split(".")[0] if "Actor" in title[:25] or "Intake" in title[:25] else "Ray"
        cpu_times_s[name] += sum(process.cpu_times()[:2])
    return cpu_times_s


def measure_replay(input_directory, output_directory):
    """Return the frames per second on Ray, and the CPU ms per frame of each kind of process."""
    monitor, snapshots = Monitor(), {}

    def record_cpu_times(progress):
        """Take a snapshot at the first progress report (key False) and at the end (key True)."""
        if progress.is_finished not in snapshots:
            snapshots[progress.is_finished] = read_cpu_times()

    monitor.progress_listeners.append(record_cpu_times)
    summary = millscan.run(
        input_directory,
        output_directory,
        recipe="ingot",
        continuous=True,
        engine="ray",
        monitor=monitor,
    )
    cpu_ms_per_frame = {
        name: round(cpu_time_s / summary.new_frames * 1e3, 2)
        for name, cpu_time_s in (snapshots[True] - snapshots[False]).items()
    }
    return summary.new_frames / summary.seconds, cpu_ms_per_frame


if __name__ == "__main__":
    available_cores, single_core_fps = sorted(os.sched_getaffinity(0)), None
    with create_temporary_directory() as work_directory:
        paths = [work_directory / f"{i}.bmp" for i in range(32)]
        for path, frame in zip(paths, simulate_benchmark_frames(32), strict=True):
            cv2.imwrite(str(path), frame.image)
        for core_count in sorted({min(1 << exponent, get_cpu_count()) for exponent in range(9)}):
            os.sched_setaffinity(0, available_cores[:core_count])
            create_camera_archive(paths, work_directory / f"in-{core_count}", 1600 * core_count)
            fps, cpu_ms_per_frame = measure_replay(
                work_directory / f"in-{core_count}", work_directory / f"out-{core_count}"
            )
            single_core_fps = single_core_fps or fps
            print(
                f"{core_count} cores: {fps:.0f} frames/s, "
                f"{fps / core_count / single_core_fps:.0%} efficiency. CPU ms per frame:",
                cpu_ms_per_frame,
            )
