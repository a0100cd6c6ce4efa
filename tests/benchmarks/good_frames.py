"""Three real datasets, each split into calibration frames, good test frames and defective ones."""

import csv
from typing import NamedTuple

import cv2
import numpy as np

from tests.benchmarks.common import get_data_directory

MATCH_TOLERANCE_PX = 8


class SurfaceDataset(NamedTuple):
    """The images of one surface.

    Attributes:
        calibration_paths: The good frames to calibrate on.
        good_paths: The good test frames.
        defective_frames: The (mask path, piece name) of each defective test frame, by image path.
    """

    calibration_paths: list
    good_paths: list
    defective_frames: dict


def list_data_files(subdirectory):
    """Return the sorted paths in `subdirectory` of the data directory."""
    return sorted((get_data_directory() / subdirectory).iterdir())


def list_defective_frames(subdirectory):
    """Return `defective_frames` from `subdirectory`'s `bad` and `masks`, one piece per frame."""
    mask_directory = get_data_directory() / subdirectory / "masks"
    return {
        path: (mask_directory / f"{path.stem}.png", path.stem)
        for path in list_data_files(f"{subdirectory}/bad")
    }


def load_severstal():
    """Return the Severstal dataset, with its first 100 clean frames for calibration."""
    clean_paths = list_data_files("severstal/clean")
    return SurfaceDataset(
        clean_paths[:100], clean_paths[100:], list_defective_frames("severstal-masked")
    )


def load_fabric():
    """Return the AITEX fabric dataset."""
    return SurfaceDataset(
        list_data_files("fabric/fit"),
        list_data_files("fabric/good"),
        list_defective_frames("fabric"),
    )


def load_magnetic_tile():
    """Return the magnetic tile dataset, without the defective frames whose mask is empty."""
    directory, dataset = get_data_directory() / "magnetic-tile", SurfaceDataset([], [], {})
    with (directory / "split.csv").open() as split_file:
        for row in csv.DictReader(split_file):
            path, is_test = directory / row["file"], row["split"] == "test"
            if "Free" in row["file"]:
                (dataset.good_paths if is_test else dataset.calibration_paths).append(path)
            elif is_test and read_binary_mask(path.with_suffix(".png")).any():
                dataset.defective_frames[path] = path.with_suffix(".png"), row["piece"]
    return dataset


DATASET_LOADERS = {"severstal": load_severstal, "tile": load_magnetic_tile, "fabric": load_fabric}


def read_binary_mask(path):
    """Return an (H, W) uint8 mask of the pixels above 127, or above 0 if there are none."""
    levels = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    return np.uint8(levels > 127 * (levels.max() > 127))


def is_defect_located(boxes, mask):
    """Return whether one of `boxes` is within `MATCH_TOLERANCE_PX` of `mask`, and not oversized.

    A box may have 10 times the area of the mask's bounding box, after each side of that is
    lengthened by 31 pixels.
    """
    *_, width, height = cv2.boundingRect(mask)
    return any(
        (x1 - x0) * (y1 - y0) <= 10 * (width + 31) * (height + 31)
        and mask[
            max(y0 - MATCH_TOLERANCE_PX, 0) : y1 + MATCH_TOLERANCE_PX,
            max(x0 - MATCH_TOLERANCE_PX, 0) : x1 + MATCH_TOLERANCE_PX,
        ].any()
        for x0, y0, x1, y1 in boxes
    )
