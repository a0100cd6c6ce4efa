"""The extract stage of the `paper` finder: thresholding, then connected components."""

import numpy as np

from millscan.config.recipe import ExtractSettings
from millscan.core.arrays import BoxArray, GrayImage
from millscan.finders.paper.components import find_dilated_component_boxes
from millscan.finders.paper.thresholding import compute_candidate_mask
from millscan.images.region import Region


def extract_paper_regions(
    image: GrayImage, region: Region, settings: ExtractSettings, max_regions: int
) -> tuple[BoxArray, int]:
    """Find the connected components of the dilated candidate mask.

    Args:
        image: (H, W) working image.
        region: The ROI.
        settings: The thresholds, the dilation size and the minimum number of candidate pixels.
        max_regions: The maximum number of boxes. Those with the most candidate pixels are kept.

    Returns:
        The (N, 4) boxes from top to bottom, and their number before `max_regions` is applied.
    """
    xyxy, pixel_counts = find_dilated_component_boxes(
        compute_candidate_mask(image, region, settings), settings.dilate_px
    )
    indices = np.flatnonzero(pixel_counts >= settings.min_marked_px)
    xyxy = xyxy[indices[np.argsort(-pixel_counts[indices], kind="stable")[:max_regions]]]
    return xyxy[np.lexsort((xyxy[:, 0], xyxy[:, 1]))], len(indices)
