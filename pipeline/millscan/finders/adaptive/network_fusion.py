"""Fusion of the adaptive search's detections with those of the bundled segmentation network.

The search has false positives on shadows, glare and strong texture, which the network was trained
on. The network misses some defects that the search detects, so the two are complementary.
"""

import numpy as np

from millscan.config.adaptive import CANDIDATE_KINDS
from millscan.config.recipe import Recipe
from millscan.core import resources
from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.boxes import compute_box_areas, compute_intersection_areas
from millscan.core.finds import Finds
from millscan.core.parameters import declare_parameter
from millscan.finders.adaptive.enclosed_contrast import exceeds_suppression_limit
from millscan.finders.postprocessing.box_merging import merge_linked_finds
from millscan.finders.segmentation import SegmentationModel
from millscan.finders.segmentation.inference import MASKED_LOGIT
from millscan.finders.segmentation.outlines import ScoreMaps
from millscan.images.cells import CELL_PX
from millscan.images.region import Region
from millscan.models.metadata import LearntMetadata
from millscan.models.model_directory import read_model_metadata

_MIN_IMAGE_AREA_PX = declare_parameter("fusion.min_image_area_px", 40_000)
# The strength threshold, and the gap that is bridged, for the network's detections.
_MIN_NETWORK_STRENGTH = declare_parameter("fusion.min_network_strength", 2)
_GAP_PX = declare_parameter("fusion.gap_px", 8)
# By default, a search box is kept if the `_LOGIT_QUANTILE` of its cells' logits exceeds this.
_MIN_QUANTILE_LOGIT = declare_parameter("fusion.min_quantile_logit", -1.5)
_LOGIT_QUANTILE = declare_parameter("fusion.logit_quantile", 0.8)
# A search box that contains a network detection is kept if its median logit exceeds this.
# Otherwise it is only a loose box around the network's detections.
_MIN_MEDIAN_LOGIT = declare_parameter("fusion.min_median_logit", 0)
# A line whose box covers less than this fraction of the inspected metal is kept if its maximum
# logit exceeds `_MIN_LINE_PEAK_LOGIT`.
_MAX_LINE_BOX_FRACTION = declare_parameter("fusion.max_line_box_fraction", 0.4)
_MIN_LINE_PEAK_LOGIT = declare_parameter("fusion.min_line_peak_logit", 0)
_LINE_KIND_INDICES, _EDGE_KIND_INDEX = (
    [CANDIDATE_KINDS.index("dark_lines"), CANDIDATE_KINDS.index("bright_lines")],
    CANDIDATE_KINDS.index("edges"),
)
_DISC_DILATION_CELLS = declare_parameter("fusion.disc_dilation_cells", 3)
# If fusion would leave a frame with no detections, the search's are kept from this strength up.
_MIN_FALLBACK_STRENGTH = declare_parameter("fusion.min_fallback_strength", 3)
_MAX_NOTCH_DEPTH_PX = declare_parameter("fusion.max_notch_depth_px", 200)
# The fraction of a box that must lie in another for it to be contained in that box, to match it
# (tested in both directions), and to be merged with it.
_CONTAINMENT_FRACTION = declare_parameter("fusion.containment_fraction", 0.7)
_MATCH_FRACTION = declare_parameter("fusion.match_fraction", 0.5)
_MERGE_FRACTION = declare_parameter("fusion.merge_fraction", 0.3)
# A box that is this many times smaller in area than another stays a separate detection.
_MAX_MERGE_AREA_RATIO = declare_parameter("fusion.max_merge_area_ratio", 6)


def has_second_opinion(image: GrayImage, recipe: Recipe) -> bool:
    """Return whether `recipe` enables the network, and the working `image` is large enough for it.

    A close-up has too little defect-free metal to compare an anomaly with.
    """
    return recipe.adaptive.second_opinion and image.size >= _MIN_IMAGE_AREA_PX


def _get_dilation_cells(region: Region) -> int:
    """Return the dilation of the ROI in cells, which lets a disc be inspected up to its edge."""
    return _DISC_DILATION_CELLS if region.compute_disc_radius() else 0


class SecondOpinion:
    """The bundled segmentation network, and the rules that fuse its output with the search's.

    Attributes:
        segmentation: The network. The caller loads it and runs inference.
    """

    def __init__(self) -> None:
        metadata = read_model_metadata(resources.SURFACE_MODEL_DIRECTORY)
        assert isinstance(metadata, LearntMetadata)
        self.segmentation = SegmentationModel(
            resources.SURFACE_MODEL_DIRECTORY,
            metadata,
            _MIN_NETWORK_STRENGTH,
            _GAP_PX,
            _get_dilation_cells,
        )

    def fuse_detections(
        self, finds: Finds, logits: FloatArray, image: GrayImage, region: Region
    ) -> Finds:
        """Drop the search's detections that the network rejects, add the network's, and merge them.

        Args:
            finds: The search's detections, with `strength_by_kind`.
            logits: The network's defect logit for each cell. Cells at or below `MASKED_LOGIT` are
                outside the ROI.
            image: The (H, W) uint8 working image.
            region: Its ROI.
        """
        network_finds = self.segmentation.trace_detections(ScoreMaps(logits), image.shape)
        # Without areas and outlines, they are graded by their boxes, like the search's detections.
        network_finds.area_px[:], network_finds.outlines[:] = np.nan, None
        contained_counts = np.count_nonzero(
            _compute_overlap_mask(network_finds, finds, _CONTAINMENT_FRACTION), axis=0
        )
        is_line = finds.strength_by_kind[:, _LINE_KIND_INDICES].max(axis=1, initial=0) >= 1
        is_line &= (
            compute_box_areas(finds.xyxy)
            < _MAX_LINE_BOX_FRACTION * np.count_nonzero(logits > MASKED_LOGIT) * CELL_PX**2
        )
        keep_mask = np.ones(len(finds), bool)
        for i, (x0, y0, x1, y1) in enumerate(finds.xyxy.tolist()):
            box_logits = logits[
                y0 // CELL_PX : -(-y1 // CELL_PX), x0 // CELL_PX : -(-x1 // CELL_PX)
            ]
            is_notch = (
                finds.strength_by_kind[i, _EDGE_KIND_INDEX] >= 1
                and min(x1 - x0, y1 - y0) < _MAX_NOTCH_DEPTH_PX
            )
            if is_notch or not len(box_logits := box_logits[box_logits > MASKED_LOGIT]):
                continue  # always kept: the network has no model of the edge's expected shape
            if is_line[i]:  # most of its box is defect-free metal
                keep_mask[i] = box_logits.max() > _MIN_LINE_PEAK_LOGIT
            elif contained_counts[i]:
                keep_mask[i] = np.median(box_logits) > _MIN_MEDIAN_LOGIT
            else:
                keep_mask[i] = np.quantile(box_logits, _LOGIT_QUANTILE) > _MIN_QUANTILE_LOGIT
        # The network alone may not pass a frame in which the search has a strong detection.
        if not network_finds and not keep_mask.any():
            keep_mask = finds.strength >= _MIN_FALLBACK_STRENGTH
        if not keep_mask.all():
            # The network's boxes are masked, so that a loose box around them has no contrast.
            pixel_mask = region.mask(image.shape)
            for x0, y0, x1, y1 in network_finds.xyxy.tolist():
                pixel_mask[y0:y1, x0:x1] = 0
            for index, box in zip(
                np.flatnonzero(~keep_mask), finds.xyxy[~keep_mask].tolist(), strict=True
            ):
                keep_mask[index] = exceeds_suppression_limit(image, pixel_mask, box)
        finds = finds.filter_rows(keep_mask)
        # Where both detect a defect, the search's box is tighter, unless it covers only a part.
        is_match = _compute_overlap_mask(
            finds, network_finds, _MATCH_FRACTION
        ).T & _compute_overlap_mask(network_finds, finds, _MATCH_FRACTION)
        is_match &= (
            _compute_overlap_mask(finds, network_finds, _CONTAINMENT_FRACTION).sum(axis=0)[:, None]
            < 2
        )
        network_finds = network_finds.filter_rows(
            np.count_nonzero(
                is_match | _compute_overlap_mask(network_finds, finds, _CONTAINMENT_FRACTION),
                axis=1,
            )
            == 0
        )
        is_separate = (
            np.count_nonzero(
                _compute_overlap_mask(finds, network_finds, _CONTAINMENT_FRACTION), axis=1
            )
            == 0
        )
        return _merge_overlapping_finds(finds.filter_rows(is_separate) + network_finds)


def _compute_overlap_mask(inner: Finds, outer: Finds, min_fraction: float) -> np.ndarray:
    """Return (N, M): whether over `min_fraction` of each `inner` box lies in each `outer` box."""
    return np.asarray(
        compute_intersection_areas(inner.xyxy, outer.xyxy)
        > min_fraction * compute_box_areas(inner.xyxy)[:, None]
    )


def _merge_overlapping_finds(finds: Finds) -> Finds:
    """Merge overlapping boxes of similar area until none remain, so that a defect gets one box."""
    while True:
        is_linked = _compute_overlap_mask(finds, finds, _MERGE_FRACTION)
        areas = compute_box_areas(finds.xyxy)
        merged_finds = merge_linked_finds(
            finds, np.argwhere(is_linked & (areas[:, None] * _MAX_MERGE_AREA_RATIO > areas))
        )
        if len(merged_finds) == len(finds):
            return finds
        finds = merged_finds
