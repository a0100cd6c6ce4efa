"""Similar-area merge: equations 9 and 10 of the ingot paper.

Two regions are linked if they overlap or are close, and their descriptors are similar. The paper
does not specify the merge order. We take the transitive closure of the links, which is independent
of order.
"""

import numpy as np

from millscan.config.recipe import MergeSettings
from millscan.core.arrays import BoxArray, FloatArray, GrayImage, to_read_only
from millscan.finders.paper.descriptors import compute_descriptors, group_similar_boxes


def merge_similar_regions(
    image: GrayImage, xyxy: BoxArray, settings: MergeSettings
) -> tuple[BoxArray, FloatArray]:
    """Merge each connected group of nearby, similar regions into one box.

    Args:
        image: (H, W) working image.
        xyxy: (N, 4) boxes of the regions.
        settings: The maximum center distance and descriptor difference of a link.

    Returns:
        The (M, 4) merged boxes, and the (M,) maximum contrast of each group's regions, from 0 to 1.
    """
    xyxy = to_read_only(xyxy)
    descriptors, contrast = compute_descriptors(to_read_only(image), xyxy)
    roots, bounds = group_similar_boxes(
        xyxy, descriptors, float(settings.max_distance_px), float(settings.max_difference)
    )
    np.maximum.at(contrast, roots, contrast.copy())
    is_root = roots == np.arange(len(roots))
    return bounds[is_root], contrast[is_root]
