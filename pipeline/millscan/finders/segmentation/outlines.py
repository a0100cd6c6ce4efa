"""Fusion of the logit and novelty maps, and extraction of detections with outlines."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.finds import Finds
from millscan.core.parameters import declare_parameter
from millscan.finders.segmentation.inference import MASKED_LOGIT
from millscan.images.cells import CELL_PX
from millscan.models.metadata import LearntMetadata, PeakStatistics

# The z-score, in units of `PeakStatistics.spread`, that adds 1 to the strength.
_Z_SCORE_PER_STRENGTH = declare_parameter("segmentation.z_score_per_strength", 4)
# The outline of a faint defect lies where its logit is this far below its peak.
_OUTLINE_LOGIT_DROP = declare_parameter("segmentation.outline_logit_drop", 1)
# A patch that contains any part of a defect is novel, so novelty extends this far beyond a defect.
_NOVELTY_HALO_CELLS = declare_parameter("segmentation.novelty_halo_cells", 7)


class ScoreMaps(NamedTuple):
    """The per-cell scores of one frame.

    Attributes:
        logits: The segmentation network's defect logits. `MASKED_LOGIT` outside the ROI.
        novelty: The memory bank's distances, NaN where none was computed. None without a bank.
    """

    logits: FloatArray
    novelty: FloatArray | None = None


def compute_strength_map(score_maps: ScoreMaps, metadata: LearntMetadata) -> FloatArray:
    """Return each cell's anomaly score, scaled so that 1 is the typical maximum on a good frame.

    Args:
        score_maps: The maps whose z-scores are summed. Masked cells score 0.
        metadata: Provides the statistics of each map's peaks on defect-free frames.
    """
    z_scores = _compute_z_scores(score_maps.logits, metadata.odds) + _standardize_novelty(
        score_maps, metadata
    )
    return np.where(
        score_maps.logits > MASKED_LOGIT, 1 + z_scores / _Z_SCORE_PER_STRENGTH, np.float32(0)
    )


def extract_outlined_finds(
    score_maps: ScoreMaps,
    metadata: LearntMetadata,
    min_strength: float,
    gap_px: float,
    image_shape: tuple[int, ...],
) -> Finds:
    """Return the detections in one frame, each with its outline, area and peak strength.

    Args:
        score_maps: The frame's logits and optional novelty.
        metadata: Provides the statistics that normalize the maps.
        min_strength: The minimum peak strength of a detection. For values of 1 or more, it does not
            affect a detection's extent. Calibration relies on this.
        gap_px: Fragments within this many working pixels of each other are one detection.
        image_shape: The height and width of the working image.
    """
    strengths = compute_strength_map(score_maps, metadata)
    if not (seed_mask := strengths >= min_strength).any():
        return Finds.of([])
    logits, novelty = score_maps.logits, _standardize_novelty(score_maps, metadata)
    candidate_mask = seed_mask | (strengths >= 1) | (logits >= metadata.odds.usual)
    _, label_map, stats, _ = cv2.connectedComponentsWithStats(
        _dilate_mask(candidate_mask, gap_px / CELL_PX / 2)
    )
    outlines, peaks, areas = [], [], []
    for label in np.unique(label_map[seed_mask]):
        x, y, width, height = stats[label, :4]
        box = np.s_[y : y + height, x : x + width]
        component_mask = (label_map[box] == label) & candidate_mask[box]
        cell_mask = _select_defect_cells(
            component_mask, logits[box], novelty[box], strengths[box], metadata.odds
        )
        pixel_mask = _to_pixel_mask(
            cell_mask, (image_shape[0] - y * CELL_PX, image_shape[1] - x * CELL_PX)
        )
        origin = (int(x * CELL_PX), int(y * CELL_PX))
        contour_result = cv2.findContours(
            pixel_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=origin
        )
        cv2.fillPoly(pixel_mask, contour_result[0], (1,), offset=(-origin[0], -origin[1]))
        outlines.append(contour_result[0])
        peaks.append(strengths[box][component_mask].max())
        areas.append(cv2.countNonZero(pixel_mask))
    point_sets = [np.vstack(contours)[:, 0] for contours in outlines]
    finds = Finds.of(
        [(*points.min(axis=0), *points.max(axis=0) + 1) for points in point_sets], peaks
    )
    finds.area_px[:], finds.outlines = areas, np.fromiter(outlines, object)
    return finds


def _compute_z_scores(values: FloatArray, peak_statistics: PeakStatistics) -> FloatArray:
    """Return `(values - usual) / spread`, with the terms from `peak_statistics`."""
    return np.asarray((values - peak_statistics.usual) / peak_statistics.spread)


def _standardize_novelty(score_maps: ScoreMaps, metadata: LearntMetadata) -> FloatArray:
    """Return the novelty's z-scores. An unscored cell gets 0, so its strength is not reduced."""
    if score_maps.novelty is None or metadata.novelty is None:
        return np.zeros(score_maps.logits.shape, np.float32)
    return np.nan_to_num(_compute_z_scores(score_maps.novelty, metadata.novelty))


def _select_defect_cells(
    component_mask: Any,
    logits: FloatArray,
    novelty: FloatArray,
    strengths: FloatArray,
    logit_statistics: PeakStatistics,
) -> Any:
    """Return a mask of the cells in `component_mask` that belong to the defect.

    It follows the logits, and adds the coarser novelty mask if they miss most of that. If the
    logits stay below their typical peak, it follows the strengths instead.
    """
    max_logit = logits[component_mask].max()
    if max_logit < logit_statistics.usual:
        return component_mask & (
            strengths >= min((peak := strengths[component_mask].max()), (1 + peak) / 2)
        )
    logit_mask = component_mask & (logits >= min(max_logit - _OUTLINE_LOGIT_DROP, 0))
    novelty_mask = component_mask & (
        novelty >= max(novelty[component_mask].max() / 2, _Z_SCORE_PER_STRENGTH / 2)
    )
    missed_count = np.count_nonzero(novelty_mask > _dilate_mask(logit_mask, _NOVELTY_HALO_CELLS))
    return (
        logit_mask | novelty_mask
        if 2 * missed_count > np.count_nonzero(novelty_mask)
        else logit_mask
    )


def _dilate_mask(mask: Any, radius: float) -> GrayImage:
    """Dilate a boolean `mask` with a square of side `2 * radius + 1`. The result is uint8."""
    side = round(2 * radius) + 1
    return np.asarray(cv2.dilate(mask.view(np.uint8), np.ones((side, side), np.uint8)), np.uint8)


def _to_pixel_mask(cell_mask: Any, max_shape: tuple[int, int]) -> GrayImage:
    """Upscale `cell_mask` to pixels, crop it to `max_shape`, and erode it unless that empties it.

    A cell is positive if any of its pixels is defective, so the cells overestimate the extent.
    """
    pixel_mask = (
        cell_mask.view(np.uint8)
        .repeat(CELL_PX, axis=0)
        .repeat(CELL_PX, axis=1)[: max_shape[0], : max_shape[1]]
    )
    eroded_mask = cv2.erode(pixel_mask, np.ones((3, 3), np.uint8))
    return np.asarray(eroded_mask if eroded_mask.any() else pixel_mask, np.uint8)
