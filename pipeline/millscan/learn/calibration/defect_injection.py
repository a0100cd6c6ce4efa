"""Sensitivity measurement by injecting synthetic defects of known size and contrast into frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from millscan.core.arrays import GrayImage
from millscan.core.boxes import compute_box_areas, compute_intersection_areas
from millscan.engine.inspection import Find
from millscan.engine.inspector import Inspector
from millscan.images.cells import CELL_PX
from millscan.images.region import find_region
from millscan.images.scale import shrink_image

DEFECT_CONTRASTS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.8)
DEFECT_SIZES_PX = {"spot": (4, 8, 16, 32, 64, 128), "line": (1, 2, 4, 8)}
"""Spot diameters and line widths, in source pixels."""
DEFAULT_TRIAL_COUNT = 12
MIN_SCORED_CONTRAST, MIN_ACCEPTABLE_RECALL = 0.3, 0.8
"""The lowest contrast that should be detected, and the recall below which a recipe is poor."""
_MAX_LINE_LENGTH_PX = 200
_MIN_BAND_WIDTH_PX = (
    500  # a frame is divided into vertical bands, with one defect at a time in each
)
_MAX_PLACEMENT_ATTEMPTS = 8
_MAX_DETECTION_AREA_RATIO = 10  # of a detection's box to the padded box of the defect


@dataclass(frozen=True, slots=True)
class SyntheticDefect:
    """The parameters of an injected defect.

    Attributes:
        shape: `spot` or `line`.
        polarity: -1 for a dark defect, and 1 for a bright one.
        size_px: The spot's diameter or the line's width, in source pixels.
        contrast: The change in brightness, as a fraction of the underlying gray level.
    """

    shape: str
    polarity: int
    size_px: int
    contrast: float


SensitivityTrials = dict[SyntheticDefect, list[bool]]
"""For each defect, whether it was detected in each trial in which it could be placed."""


def compute_injection_recall(sensitivity: SensitivityTrials) -> float | None:
    """Return the recall over the scored trials in `sensitivity`, or None if there are none.

    A defect is scored if its contrast is at least `MIN_SCORED_CONTRAST`, and it is not the
    smallest of its shape.
    """
    scored_outcomes = [
        is_detected
        for defect, outcomes in sensitivity.items()
        if defect.contrast >= MIN_SCORED_CONTRAST
        and defect.size_px > DEFECT_SIZES_PX[defect.shape][0]
        for is_detected in outcomes
    ]
    return float(np.mean(scored_outcomes)) if scored_outcomes else None


def measure_sensitivity(
    inspector: Inspector,
    frame_loaders: Sequence[Callable[[], GrayImage]],
    report_progress: Callable[[float], None],
    trial_count: int = DEFAULT_TRIAL_COUNT,
) -> SensitivityTrials:
    """Inject every synthetic defect into defect-free frames, and return which ones are detected.

    A defect is placed inside the ROI, where the unmodified frame has no detection. It counts as
    detected if a detection that is not much larger overlaps it.

    Args:
        inspector: Runs the recipe under test.
        frame_loaders: Each returns one (H, W) uint8 source frame.
        report_progress: Called with the completed fraction.
        trial_count: The number of trials for each defect, which are distributed over the frames.
    """
    rng = np.random.default_rng(0)
    sensitivity: SensitivityTrials = {
        SyntheticDefect(shape, polarity, size, contrast): []
        for shape, sizes in DEFECT_SIZES_PX.items()
        for polarity, size, contrast in product((-1, 1), sizes, DEFECT_CONTRASTS)
    }
    trials = [*sensitivity] * trial_count
    indices_by_frame = np.array_split(rng.permutation(len(trials)), len(frame_loaders))
    for frame_number, (load_frame, trial_indices) in enumerate(
        zip(frame_loaders, indices_by_frame, strict=True), 1
    ):
        image, recipe = load_frame(), inspector.recipe
        cell_mask = find_region(shrink_image(image, recipe.shrink), recipe.region).cell_mask
        baseline_boxes = _to_box_array(inspector.inspect(image).defects)
        band_edges = np.linspace(
            0, image.shape[1], max(image.shape[1] // _MIN_BAND_WIDTH_PX, 1) + 1
        ).astype(int)
        for start in range(0, len(trial_indices), len(band_edges) - 1):
            injected_image, injected_boxes = image.copy(), {}
            for band_index, trial_index in enumerate(
                trial_indices[start : start + len(band_edges) - 1]
            ):
                alpha = _render_alpha_mask(trials[trial_index], min(image.shape), rng)
                if box := _find_free_box(
                    alpha.shape,
                    band_edges[band_index : band_index + 2],
                    cell_mask,
                    CELL_PX * recipe.shrink,
                    baseline_boxes,
                    image.shape,
                    rng,
                ):
                    crop = injected_image[box[1] : box[3], box[0] : box[2]]
                    relative_change = (
                        trials[trial_index].polarity * trials[trial_index].contrast * alpha
                    )
                    crop[:] = (crop * (1 + relative_change)).round().clip(0, 255)
                    injected_boxes[trial_index] = box
            detected_boxes = _to_box_array(inspector.inspect(injected_image).defects)
            for trial_index, box in injected_boxes.items():
                sensitivity[trials[trial_index]].append(
                    _is_detected(np.array([box]), detected_boxes)
                )
        report_progress(frame_number / len(frame_loaders))
    return sensitivity


def _is_detected(injected_box: NDArray[np.int64], detected_boxes: NDArray[np.int64]) -> bool:
    """Return whether a detection overlaps the (1, 4) `injected_box`.

    A much larger detection that merely contains it, such as a stain, does not count.
    """
    is_small_enough = compute_box_areas(
        detected_boxes
    ) < _MAX_DETECTION_AREA_RATIO * compute_box_areas(injected_box + np.array([-4, -4, 4, 4]))
    return bool(compute_intersection_areas(injected_box, detected_boxes[is_small_enough]).any())


def _to_box_array(finds: list[Find]) -> NDArray[np.int64]:
    """Return the (N, 4) xyxy boxes of `finds`."""
    return np.array([find.box for find in finds], np.int64).reshape(-1, 4)


def _render_alpha_mask(
    defect: SyntheticDefect, min_side_px: int, rng: Generator
) -> NDArray[np.float64]:
    """Return the defect's opacity in [0, 1], anti-aliased over one pixel, at a random angle."""
    length = min(_MAX_LINE_LENGTH_PX, min_side_px // 2) if defect.shape == "line" else 0
    angle = rng.uniform(0, np.pi)
    cos, sin = np.cos(angle), np.sin(angle)
    half_size = [
        int((length * abs(component) + defect.size_px) / 2) + 1 for component in (sin, cos)
    ]
    y, x = np.ogrid[-half_size[0] : half_size[0] + 1, -half_size[1] : half_size[1] + 1]
    projection = (x * cos + y * sin).clip(-length / 2, length / 2)
    return (defect.size_px / 2 + 0.5 - np.hypot(x - projection * cos, y - projection * sin)).clip(
        0, 1
    )


def _find_free_box(
    defect_shape: tuple[int, ...],
    x_range: NDArray[np.int64],
    cell_mask: GrayImage,
    cell_px: int,
    occupied_boxes: NDArray[np.int64],
    frame_shape: tuple[int, ...],
    rng: Generator,
) -> tuple[int, int, int, int] | None:
    """Return a random box within `x_range` and the ROI that overlaps no occupied box, or None."""
    height, width = defect_shape
    if height > frame_shape[0] or width > x_range[1] - x_range[0]:
        return None
    for _ in range(_MAX_PLACEMENT_ATTEMPTS):
        x, y = (
            int(rng.integers(x_range[0], x_range[1] - width + 1)),
            int(rng.integers(frame_shape[0] - height + 1)),
        )
        box = (x, y, x + width, y + height)
        covered_cells = cell_mask[
            y // cell_px : (box[3] - 1) // cell_px + 1, x // cell_px : (box[2] - 1) // cell_px + 1
        ]
        if (
            cv2.countNonZero(covered_cells) == covered_cells.size
            and not compute_intersection_areas(np.array([box]), occupied_boxes).any()
        ):
            return box
    return None
