"""End-to-end throughput against three baselines, excluding start-up.

Each reads the same files, and writes a Parquet row for each frame and for each detection, with its
thumbnail. Two baselines run the paper's method as published, with millscan's model and runtime. The
third is a plain process pool of `Inspector`s. None tracks or grades pieces. Ray Data is installed
with the dev extra.
"""

import argparse
import logging
import multiprocessing
import os
import time
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import millscan
from millscan.core.runtime import get_cpu_count, increase_mmap_threshold
from millscan.finders.postprocessing.label_assignment import assign_labels
from millscan.images.crops import encode_thumbnail, extract_crops
from millscan.images.reader import read_image
from millscan.models.loading import load_classifier_network
from millscan.models.model_directory import read_model_metadata
from millscan_actors.cluster import open_ray_session
from tests import literal
from tests.benchmarks.common import (
    create_hard_links,
    create_temporary_directory,
    simulate_benchmark_frames,
)


@cache
def initialize_literal_worker():
    """Configure this process once, and return the recipe, and its model's metadata and network."""
    cv2.setNumThreads(1)
    increase_mmap_threshold()
    recipe = literal.SENSITIVE_RECIPE
    return recipe, read_model_metadata(recipe.model), load_classifier_network(recipe.model)


def build_rows(path, boxes=(), labels=(), thumbnails=()):
    """Return one row for the frame at `path`, followed by one for each detection."""
    detections = zip(boxes, labels, thumbnails, strict=True)
    return [
        {"source": path, "box": box, "label": label, "picture": thumbnail}
        for box, label, thumbnail in [([0] * 4, "the frame", b""), *detections]
    ]


def inspect_with_literal_method(path):
    """Return the rows for the image at `path`, from `tests/literal.py` and the classifier."""
    recipe, metadata, network = initialize_literal_worker()
    image, boxes = literal.find_reference_candidates(cv2.imread(path, cv2.IMREAD_GRAYSCALE), recipe)
    if not len(boxes):
        return build_rows(path)
    assignments = assign_labels(
        *network(extract_crops(image, boxes, metadata.crop)), metadata, recipe.classify
    )
    boxes = boxes.tolist()
    return build_rows(
        path, boxes, assignments.labels, [encode_thumbnail(image, box) for box in boxes]
    )


def inspect_ray_data_batch(batch):
    """Return a table of the literal method's rows for the paths in `batch`."""
    rows = [row for path in batch["item"] for row in inspect_with_literal_method(str(path))]
    return pa.Table.from_pylist(rows)


@cache
def get_inspector():
    """Return this process's single-threaded `Inspector`."""
    cv2.setNumThreads(1)
    return millscan.Inspector("ingot", threads=1)


def inspect_with_inspector(path):
    """Return the rows for the image at `path`, from an `Inspector`."""
    finds = get_inspector().inspect_to_frame(read_image(path)).finds
    return (
        build_rows(path, finds.xyxy.tolist(), finds.labels, finds.thumbnails)
        if finds
        else build_rows(path)
    )


def decode_image(path):
    """Decode the image at `path` with OpenCV, and return no rows."""
    initialize_literal_worker()
    cv2.imread(path, cv2.IMREAD_GRAYSCALE)
    return []


def measure_pool_fps(process_file, paths, output_path):
    """Return the frames per second of a process pool that maps `process_file` over `paths`."""
    with multiprocessing.get_context("spawn").Pool(get_cpu_count()) as pool:
        pool.map(process_file, paths[: 32 * get_cpu_count()], 4)
        start_time = time.perf_counter()
        rows = [row for file_rows in pool.imap(process_file, paths, 8) for row in file_rows]
        pq.write_table(pa.Table.from_pylist(rows), output_path)
        return len(paths) / (time.perf_counter() - start_time)


def measure_ray_data_fps(paths, output_directory):
    """Return the frames per second of the literal method on Ray Data, after a warm-up."""
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False

    def process_files(input_paths, directory):
        dataset = ray.data.from_items(input_paths, override_num_blocks=8 * get_cpu_count())
        dataset.map_batches(inspect_ray_data_batch, batch_size=None).write_parquet(str(directory))

    process_files(paths[: 16 * get_cpu_count()], output_directory.with_suffix(".warm"))
    start_time = time.perf_counter()
    process_files(paths, output_directory)
    return len(paths) / (time.perf_counter() - start_time)


def measure_millscan_fps(input_directory, output_directory):
    """Return the frames per second of `millscan.run` on Ray."""
    summary = millscan.run(input_directory, output_directory, recipe="ingot", engine="ray")
    assert summary.tally.frames["inspected"] == summary.new_frames, summary.tally.frames
    return summary.new_frames / summary.seconds


def run_round(input_directory, paths, output_directory):
    """Measure millscan, each baseline and decoding once, and return frames per second by name."""
    output_directory.mkdir()
    rates = {
        "Inspector pool": measure_pool_fps(
            inspect_with_inspector, paths, output_directory / "inspector"
        )
    }
    rates["millscan"] = measure_millscan_fps(input_directory, output_directory / "ours")
    rates["decoding"] = measure_pool_fps(decode_image, paths, output_directory / "nothing")
    rates["literal pool"] = measure_pool_fps(
        inspect_with_literal_method, paths, output_directory / "literal"
    )
    with open_ray_session(None, 1 << 30):
        return rates | {"Ray Data": measure_ray_data_fps(paths, output_directory / "data")}


def main():
    """Print the median frame rates for each file format, with millscan's ratio to each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["bmp", "png", "jpg"])
    parser.add_argument("--frames", type=int, default=960)
    parser.add_argument(
        "--rounds",
        type=int,
        default=3,
        help="Repetitions to take the median of, because a shared machine's speed drifts.",
    )
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])  # for Ray Data's workers
    from tests.benchmarks import pipeline as this  # the workers cannot import `__main__`

    frames = simulate_benchmark_frames(64)
    for extension in options.formats:
        with create_temporary_directory() as work_directory:
            source_paths = [work_directory / f"{i}.{extension}" for i in range(len(frames))]
            for source_path, frame in zip(source_paths, frames, strict=True):
                cv2.imwrite(str(source_path), frame.image)
            paths = [
                str(path)
                for path in create_hard_links(source_paths, work_directory / "in", options.frames)
            ]
            rounds = [
                this.run_round(work_directory / "in", paths, work_directory / f"out-{i}")
                for i in range(options.rounds)
            ]
        median_rates = {name: np.median([rates[name] for rates in rounds]) for name in rounds[0]}
        cells = (
            f"{name} {rate:.0f} ({median_rates['millscan'] / rate:.2f}x)"
            for name, rate in median_rates.items()
        )
        print(extension, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
