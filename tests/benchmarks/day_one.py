"""Detection without labels on real surfaces: `calibrate` on good frames, then `run` on others."""

import argparse
import shutil
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from tests.benchmarks.common import create_temporary_directory
from tests.benchmarks.good_frames import DATASET_LOADERS, is_defect_located, read_binary_mask
from tests.helpers import read_rows, run_cli

EXAMPLE_COUNT = 10


def copy_files(paths, directory):
    """Create `directory`, copy `paths` into it, and return it."""
    directory.mkdir(parents=True)
    for path in paths:
        shutil.copy(path, directory)
    return directory


def write_labeled_examples(defective_frames, examples_directory):
    """Write a frame and its mask from each of `EXAMPLE_COUNT` random pieces, for `--examples`.

    Return the entries of `defective_frames` that belong to the other pieces.
    """
    pieces = np.random.default_rng(1).permutation(
        sorted({piece for _, piece in defective_frames.values()})
    )
    first_path_by_piece = {piece: path for path, (_, piece) in reversed(defective_frames.items())}
    example_paths = [first_path_by_piece[piece] for piece in pieces[:EXAMPLE_COUNT]]
    copy_files(example_paths, examples_directory / "images")
    (examples_directory / "masks").mkdir()
    for path in example_paths:
        cv2.imwrite(
            str(examples_directory / "masks" / f"{path.stem}.png"),
            read_binary_mask(defective_frames[path][0]) * 255,
        )
    return {
        path: mask_and_piece
        for path, mask_and_piece in defective_frames.items()
        if mask_and_piece[1] not in pieces[:EXAMPLE_COUNT]
    }


def evaluate_calibration(dataset_name, work_directory, use_examples, calibrate_options):
    """Calibrate on one dataset, and print its test recall and false positive rates."""
    (calibration_paths, good_paths, defective_frames), recipe_path = (
        DATASET_LOADERS[dataset_name](),
        work_directory / "mill.yaml",
    )
    if use_examples:
        defective_frames, calibrate_options = (
            write_labeled_examples(defective_frames, work_directory / "shown"),
            [*calibrate_options, "--examples", work_directory / "shown"],
        )
    calibration_directory, start_time = (
        copy_files(calibration_paths, work_directory / "fit"),
        time.monotonic(),
    )
    process = run_cli(
        "calibrate", calibration_directory, "--out", recipe_path, "--false-alarms", 0.1,
        *calibrate_options, timeout_s=3600,
    )  # fmt: skip
    assert process.returncode == 0, process.stderr
    calibration_time_s = time.monotonic() - start_time
    for subset, paths in {"good": good_paths, "bad": defective_frames}.items():
        run_arguments = [
            "run", copy_files(paths, work_directory / subset), "--recipe", recipe_path,
            "--engine", "inline",
        ]  # fmt: skip
        run_cli(*run_arguments, "--out", work_directory / f"{subset}-out", timeout_s=3600)
    flagged_fraction = np.mean(
        [piece["verdict"] != "pass" for piece in read_rows(work_directory / "good-out", "pieces")]
    )
    false_alarms_per_frame, boxes_by_file_name = (
        len(read_rows(work_directory / "good-out", "defects")) / len(good_paths),
        defaultdict(list),
    )
    for row in read_rows(work_directory / "bad-out", "defects"):
        boxes_by_file_name[Path(row["source"]).name].append(
            [row[key] for key in ("x0", "y0", "x1", "y1")]
        )
    is_located = [
        is_defect_located(boxes_by_file_name[path.name], read_binary_mask(mask_path))
        for path, (mask_path, _) in defective_frames.items()
    ]
    print(
        f"{process.stdout}{dataset_name}: {np.mean(is_located):.1%} of {len(defective_frames)} "
        f"located, {flagged_fraction:.1%} of {len(good_paths)} flagged, "
        f"{false_alarms_per_frame:.2f} false alarms per frame, "
        f"calibrated in {calibration_time_s:.0f} s",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=f"{__doc__} Other options are passed to `calibrate`."
    )
    parser.add_argument("--surfaces", nargs="+", default=list(DATASET_LOADERS))
    parser.add_argument("--examples", action="store_true")
    parser.add_argument("--keep", type=Path, help="A new directory for the recipes and results.")
    arguments, extra_arguments = parser.parse_known_args()
    with create_temporary_directory() as temporary_directory:
        for surface in arguments.surfaces:
            evaluate_calibration(
                surface,
                (arguments.keep or temporary_directory) / surface,
                arguments.examples,
                extra_arguments,
            )
