"""Measurement of a flat, rectangular calibration target, which may be rotated."""

import math

import cv2
import numpy as np

from millscan.core.arrays import GrayImage

_MIN_SIDE_PX = 100
_MIN_FILL_FRACTION = 0.95  # Of the enclosing parallelogram.
_MIN_CONTRAST_RATIO = 1.5


def measure_target(
    image: GrayImage, *, is_backlit: bool = False
) -> tuple[float, float | None] | None:
    """Measure the largest bright region as a rectangular target, correcting for its rotation.

    Args:
        image: (H, W) image. Its pixels need not be square.
        is_backlit: Whether to measure the largest dark region instead.

    Returns:
        The width in columns, and the length in rows (None unless both ends are in view). The result
        is None if a side is out of view, or if the region is too small, faint or irregular.
    """
    smoothed = cv2.medianBlur(~image if is_backlit else image, 5)
    threshold, _ = cv2.threshold(smoothed, 0, 1, cv2.THRESH_OTSU)
    is_bright = smoothed[::4, ::4] > threshold
    if is_bright.all() or not is_bright.any():
        return None
    background_level, target_level = (
        float(np.median(smoothed[::4, ::4][mask])) for mask in (~is_bright, is_bright)
    )
    foreground = (smoothed > (background_level + target_level) / 2).view(np.uint8)
    contours = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    if target_level < _MIN_CONTRAST_RATIO * background_level or not contours:
        return None
    target_mask = np.zeros_like(foreground)
    cv2.drawContours(target_mask, [max(contours, key=cv2.contourArea)], -1, (1,), cv2.FILLED)
    x_fit, y_fit = _fit_parallel_edges(target_mask), _fit_parallel_edges(target_mask.T)
    if x_fit is None:
        return None
    if y_fit is None:
        return x_fit[0] / math.hypot(1, x_fit[1]), None
    if cv2.countNonZero(target_mask) < _MIN_FILL_FRACTION * x_fit[0] * y_fit[0] / (
        1 + abs(x_fit[1] * y_fit[1])
    ):
        return None
    # The product of the two slopes gives the angle, independently of the pixel aspect ratio.
    rotation_factor = math.sqrt(1 + abs(x_fit[1] * y_fit[1]))
    return x_fit[0] / rotation_factor, y_fit[0] / rotation_factor


def _fit_parallel_edges(mask: GrayImage) -> tuple[float, float] | None:
    """Return the horizontal distance between the left and right edges of `mask`, and their slope.

    The slope is in columns per row. Return None if an edge is out of view or the mask is too small.
    """
    rows = np.flatnonzero(mask.any(axis=1))
    rows = rows[len(rows) // 4 : -len(rows) // 4]
    if len(rows) < _MIN_SIDE_PX // 4:
        return None
    center_rows = mask[rows]
    left, right = (
        center_rows.argmax(axis=1),
        center_rows.shape[1] - center_rows[:, ::-1].argmax(axis=1),
    )
    distance = float(np.median(right - left))
    if left.min() == 0 or right.max() == center_rows.shape[1] or distance < _MIN_SIDE_PX:
        return None
    return distance, float(np.polyfit(rows, (left + right) / 2, 1)[0])
