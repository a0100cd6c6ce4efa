"""Defect outlines as convex polygons, which give tight boxes after any rotation or clipping."""

import cv2
import numpy as np

from millscan.core.arrays import FloatArray


def convert_box_to_outline(x0: float, y0: float, x1: float, y1: float) -> FloatArray:
    """Return the (4, 2) x, y corners of the box from (`x0`, `y0`) to (`x1`, `y1`)."""
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], np.float32)


def compute_bounding_box(outline: FloatArray) -> FloatArray:
    """Return the bounding box (x0, y0, x1, y1) of the (N, 2) x, y vertices `outline`."""
    return np.concatenate([outline.min(axis=0), outline.max(axis=0)])


def clip_outline_to_window(outline: FloatArray, width: int, height: int) -> FloatArray | None:
    """Clip the convex (N, 2) `outline` to a window of `width` x `height` pixels at the origin.

    Returns:
        The visible polygon, or None if too little remains to recognize the defect: along either
        axis, less than both 35% of its extent and 20 pixels.
    """
    box = compute_bounding_box(outline)
    if box[0] >= 0 and box[1] >= 0 and box[2] <= width and box[3] <= height:
        return outline
    if box[2] <= 0 or box[3] <= 0 or box[0] >= width or box[1] >= height:
        return None
    # The window is slightly enlarged, since OpenCV's intersection can fail on collinear edges.
    window = convert_box_to_outline(-0.013, -0.017, width + 0.019, height + 0.023)
    area, intersection = cv2.intersectConvexConvex(outline.astype(np.float32), window)
    if area <= 0:
        return None
    clipped = np.asarray(intersection[:, 0].clip(0, (width, height)), np.float32)
    is_large_enough = np.ptp(clipped, axis=0) >= np.minimum(0.35 * (box[2:] - box[:2]), 20)
    return clipped if is_large_enough.all() else None
