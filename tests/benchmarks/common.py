"""Helpers shared by the benchmarks. Run a benchmark with `python -m tests.benchmarks.NAME`."""

import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
import psutil

from millscan.simulation.line import SimulationSettings, simulate_ingot_pass

HELD_OUT_SEED = 1000
"""The lowest held-out seed: no setting or model was tuned on this seed or a higher one."""

_DISTINCT_FRAME_COUNT = 257  # a camera's frame is `frozen` if it repeats one of the last 256


def simulate_benchmark_frames(frame_count, **settings):
    """Return `frame_count` `SimulatedFrame`s, rounded down to a whole number of ingots.

    `settings` override the simulation's. By default, frames are 4096 x 1024, four per ingot.
    """
    simulation = SimulationSettings(**{"seed": HELD_OUT_SEED, "marks": 4} | settings)
    ingot_passes = (
        simulate_ingot_pass(simulation, 1, ingot_index)
        for ingot_index in range(frame_count // simulation.frames)
    )
    return [frame for ingot_pass in ingot_passes for _, _, frame in ingot_pass.render_frames()]


def get_data_directory():
    """Return the directory of real datasets from `MILLSCAN_DATA`, or exit if that is not set."""
    if "MILLSCAN_DATA" not in os.environ:
        raise SystemExit(
            "Set MILLSCAN_DATA to the directory of real images: see docs/development.md."
        )
    return Path(os.environ["MILLSCAN_DATA"])


@contextmanager
def create_temporary_directory():
    """Yield the path of a new directory, which is deleted at the end of the block."""
    with tempfile.TemporaryDirectory(prefix="millscan-bench-") as directory:
        yield Path(directory)


def create_hard_links(source_paths, directory, link_count):
    """Create `directory` with `link_count` hard links, numbered from 1, and return their paths.

    The links cycle through `source_paths`, so a few files make a long archive.
    """
    directory.mkdir(parents=True)
    link_paths = [directory / f"{i + 1:07}{source_paths[0].suffix}" for i in range(link_count)]
    for i, link_path in enumerate(link_paths):
        link_path.hardlink_to(source_paths[i % len(source_paths)])
    return link_paths


def stamp_frame_number(image, frame_number):
    """Write `frame_number` into the lowest bit of the first 16 columns, and return `image`."""
    image[:, :16] = image[:, :16] & 0xFE | (frame_number >> np.arange(16) & 1).astype(np.uint8)
    return image


def create_camera_archive(source_paths, directory, frame_count):
    """Return the paths from `create_hard_links`, with too long a cycle to count as `frozen`."""
    images = [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in source_paths]
    originals_directory = Path(tempfile.mkdtemp(dir=source_paths[0].parent))
    cycle_length = min(-(-_DISTINCT_FRAME_COUNT // len(images)) * len(images), frame_count)
    paths = [originals_directory / f"{i}{source_paths[0].suffix}" for i in range(cycle_length)]
    for i, path in enumerate(paths):
        cv2.imwrite(str(path), stamp_frame_number(images[i % len(images)], i))
    return create_hard_links(paths, directory, frame_count)


def measure_process_tree_memory():
    """Return the bytes used by this process and its descendants. Shared pages count once (PSS)."""
    total_bytes = 0
    for process in (root_process := psutil.Process(), *root_process.children(recursive=True)):
        with suppress(psutil.Error):
            total_bytes += process.memory_full_info().pss
    return total_bytes
