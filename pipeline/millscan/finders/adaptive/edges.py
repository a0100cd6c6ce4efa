"""Detection of cracks and notches in the metal's edge, which the other searches exclude."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage, jit_compile
from millscan.core.parameters import declare_parameter
from millscan.finders.adaptive.texture import RowSpans
from millscan.finders.columns import COLUMN_COUNT, SHARPNESS, X0, X1, Y0, Y1
from millscan.images.cells import CELL_PX

# Lengths, along the edge, of the two windows over which its baseline is estimated.
_SHORT_WINDOW_PX = declare_parameter("edges.short_window_px", 129)
_LONG_WINDOW_PX = declare_parameter("edges.long_window_px", 1025)
# Steps this close to an end of the edge are ignored, because a skewed piece always has them.
_CORNER_PX = declare_parameter("edges.corner_px", 64)
# The maximum distance that is scanned inward for the first metal pixel.
_MAX_SCAN_DEPTH_PX = declare_parameter("edges.max_scan_depth_px", 200)
# A pixel below this fraction of the illumination is part of a notch, if it is open to the outside.
_MIN_METAL_FRACTION = declare_parameter("edges.min_metal_fraction", 0.6)
_MIN_NOTCH_DEPTH_PX = declare_parameter("edges.min_notch_depth_px", 3)
ILLUMINATION_CELL_PX = declare_parameter("edges.illumination_cell_px", 16)
"""Working pixels along each side of a cell of the illumination map."""


@jit_compile
def _trace_edge_profiles(
    image: GrayImage,
    illumination: FloatArray,
    spans: RowSpans,
    outset_px: int,
    is_transposed: bool,
    profiles: FloatArray,
) -> None:
    """Fill `profiles`, (2, H), with each row's distance to the metal from the left and the right.

    The scan starts `outset_px` outside the ROI. A row that has no ROI gets -1.
    """
    height, width = (image.shape[1], image.shape[0]) if is_transposed else image.shape
    for y in range(height):
        left, right = spans[y // CELL_PX, 0] * CELL_PX, min(spans[y // CELL_PX, 1] * CELL_PX, width)
        for side in range(2):
            roi_x, direction = (left, 1) if side == 0 else (right - 1, -1)
            depth = -1
            if right > left:
                row, column = y // ILLUMINATION_CELL_PX, roi_x // ILLUMINATION_CELL_PX
                threshold = _MIN_METAL_FRACTION * (
                    illumination[column, row] if is_transposed else illumination[row, column]
                )
                depth = max((left if side == 0 else width - right) - outset_px, 0)
                max_depth, origin = (
                    min(depth + _MAX_SCAN_DEPTH_PX, width),
                    0 if side == 0 else width - 1,
                )
                while depth < max_depth:
                    x = origin + direction * depth
                    if (image[x, y] if is_transposed else image[y, x]) >= threshold:
                        break
                    depth += 1
                # Beside a slanted edge, the ROI ends in steps where the metal does not end at all.
                while 0 < depth < max_depth:
                    x = origin + direction * (depth - 1)
                    if (image[x, y] if is_transposed else image[y, x]) < threshold:
                        break
                    depth -= 1
            profiles[side, y] = depth


def find_edge_notches(
    image: GrayImage,
    illumination: FloatArray,
    spans: RowSpans,
    margin_px: int,
    *,
    is_transposed: bool,
) -> FloatArray:
    """Return an unscored (N, COLUMN_COUNT) component table of the notches in two opposite edges.

    Args:
        image: (H, W) working image, in which the surround is darker than the metal.
        illumination: The metal's gray level in each `ILLUMINATION_CELL_PX` square of `image`.
        spans: The ROI's extent in each row of cells, in cells.
        margin_px: The distance between the metal's edge and the ROI.
        is_transposed: Search the top and bottom edges instead of the left and right. `spans` and
            the returned boxes then refer to the transposed image.
    """
    height, width = image.shape[::-1] if is_transposed else image.shape
    profiles = np.empty((2, height), np.float32)
    _trace_edge_profiles(
        image, illumination, spans, margin_px + 2 * CELL_PX, is_transposed, profiles
    )
    notches = []
    for side, profile in enumerate(profiles):
        for top, bottom in _find_runs(profile >= 0) if profile.max() >= _MIN_NOTCH_DEPTH_PX else ():
            for x0, y0, x1, y1, *features in _find_profile_notches(profile[top:bottom]):
                # The outermost cell of a head or tail is partly beside the metal, if it is skewed.
                if is_transposed and (y1 <= CELL_PX or y0 >= bottom - top - CELL_PX):
                    continue
                x0, x1 = (width - x1, width - x0) if side else (x0, x1)
                notches.append([x0, top + y0, x1, top + y1, *features])
    components = np.zeros((len(notches), COLUMN_COUNT), np.float32)
    components[:, : SHARPNESS + 1] = np.reshape(notches, (-1, SHARPNESS + 1))
    return components


def _fit_linear_trend(profile: FloatArray, trend: FloatArray) -> float:
    """Write the linear trend of `profile` to `trend`, and return the peak-to-peak residual.

    If `profile` is too short to fit, return 0 and leave `trend` unchanged.
    """
    lag = min(len(profile) // 3, _SHORT_WINDOW_PX)
    if lag < CELL_PX:
        return 0.0
    differences = profile[lag:] - profile[:-lag]
    median_difference = np.partition(differences, len(differences) // 2)[len(differences) // 2]
    trend[:] = np.arange(len(profile), dtype=np.float32) * median_difference / np.float32(lag)
    return float(np.ptp(profile - trend))


def _find_profile_notches(profile: FloatArray) -> list[list[float]]:
    """Return the notches and broken corners of one contiguous edge, as columns X0 to SHARPNESS."""
    trend = np.empty_like(profile)
    if _fit_linear_trend(profile, trend) < _MIN_NOTCH_DEPTH_PX:
        return []
    notches = _find_baseline_deviations(profile, trend, _SHORT_WINDOW_PX)
    # A longer concavity may be the piece's normal shape, unless it ends in a step.
    if np.abs(np.diff(profile[_CORNER_PX:-_CORNER_PX])).max(initial=0) < _MIN_NOTCH_DEPTH_PX:
        return notches
    long_notches = (
        notch
        for notch in _find_baseline_deviations(profile, trend, _LONG_WINDOW_PX)
        if notch[Y1] - notch[Y0] >= _SHORT_WINDOW_PX
    )
    return notches + [
        notch
        for notch in long_notches
        if notch[SHARPNESS] * (notch[X1] - notch[X0]) >= _MIN_NOTCH_DEPTH_PX
    ]


def _find_baseline_deviations(
    profile: FloatArray, trend: FloatArray, window_px: int
) -> list[list[float]]:
    """Return the notches relative to a baseline: the detrended profile opened by `window_px`."""
    baseline = _compute_sliding_min(
        -_compute_sliding_min(profile - trend, window_px // 2), window_px // 2
    )
    baseline = trend - baseline
    depth = profile - baseline
    if depth.max() < _MIN_NOTCH_DEPTH_PX:
        return []
    roughness = max(1.0, 2 * float(np.sort(depth)[len(depth) // 3]))
    notches: list[list[Any]] = []
    for top, bottom in _find_runs(depth > roughness + 0.5):
        max_depth = float(depth[top:bottom].max())
        # The head of a skewed piece enters the frame as a thin wedge, which is not a broken corner.
        is_wedge = (top == 0 or bottom == len(profile)) and max_depth > 3 * (bottom - top)
        # A deviation that reaches the scan limit is a dark lane, and not a notch.
        if _MIN_NOTCH_DEPTH_PX <= max_depth < _MAX_SCAN_DEPTH_PX - CELL_PX and not is_wedge:
            box = [max(baseline[top:bottom].min(), 0), top, profile[top:bottom].max(), bottom]
            max_step = np.abs(np.diff(depth[max(top - 1, 0) : bottom + 1])).max(initial=0.1)
            features = [
                max_depth / roughness,
                0,
                depth[top:bottom].sum(),
                min(max_step / max_depth, 1),
            ]
            notches.append([*box, -1, *features])
    return notches


@jit_compile
def _compute_sliding_min(values: FloatArray, radius: int) -> FloatArray:
    """Return the minimum within `radius` of each element, in O(N) time by a monotonic queue."""
    minima, queue, head, tail = np.empty_like(values), np.empty(len(values), np.int64), 0, 0
    for i in range(len(values) + radius):
        if i < len(values):
            while tail > head and values[queue[tail - 1]] >= values[i]:
                tail -= 1
            queue[tail], tail = i, tail + 1
        if i >= radius:
            head += queue[head] < i - 2 * radius
            minima[i - radius] = values[queue[head]]
    return minima


def _find_runs(mask: NDArray[np.bool_]) -> list[list[int]]:
    """Return the start and exclusive end of each run of True in `mask`."""
    padded = np.zeros(len(mask) + 2, bool)
    padded[1:-1] = mask
    return np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2).tolist()
