"""The limit on what the second opinion may suppress, in terms of a box's enclosed contrast.

That is the absolute log ratio of the mark in the box to the side of the box that is most similar.
A gradient, a vignette or the shading along an edge continues on at least one side of any box, so
its enclosed contrast is near 0. A stain differs from every side, however soft its outline is.
"""

import math

import cv2
import numpy as np

from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.parameters import declare_parameter

# The limit is this multiple of the surrounding metal's variation, clipped to the range below.
_VARIATION_FACTOR = declare_parameter("fusion.variation_factor", 5)
_MIN_CONTRAST_LIMIT = declare_parameter("fusion.min_contrast_limit", 0.15)
_MAX_CONTRAST_LIMIT = declare_parameter("fusion.max_contrast_limit", 0.4)
# The box is averaged into this many bins per axis, and each side is half as many bins deep.
_BOX_BIN_COUNT = declare_parameter("fusion.box_bin_count", 8)
# The level of a mark is this quantile of the box's bins, from the dark or the bright end.
_MARK_QUANTILE = declare_parameter("fusion.mark_quantile", 0.1)
# The level of a side is this quantile from the same end, so that texture reduces the contrast.
_SIDE_QUANTILE = declare_parameter("fusion.side_quantile", 0.3)
# A dark mark with only two opposite sides, such as a stain longer than the frame, needs this much.
_MIN_BAND_CONTRAST = declare_parameter("fusion.min_band_contrast", 0.22)
# A side counts if it is measured along this fraction of the box, which excludes a curved rim.
_MIN_SIDE_FRACTION = declare_parameter("fusion.min_side_fraction", 0.85)
# Gray levels that are added to both terms of a ratio, so that noise in dark areas has low contrast.
_LEVEL_OFFSET = declare_parameter("fusion.level_offset", 8)


def exceeds_suppression_limit(image: GrayImage, mask: GrayImage, box: list[int]) -> bool:
    """Return whether `box` has too much enclosed contrast to be lighting or texture.

    Args:
        image: The (H, W) uint8 working image.
        mask: An (H, W) uint8 mask that is 1 on the pixels to measure, and 0 elsewhere.
        box: x0, y0, x1, y1 in working pixels.
    """
    levels = _compute_bin_levels(image, mask, box)
    contrast = _compute_enclosed_contrast(levels)
    return contrast > _MIN_CONTRAST_LIMIT and contrast > min(
        _VARIATION_FACTOR * _compute_surround_variation(levels), _MAX_CONTRAST_LIMIT
    )


def _compute_surround_variation(levels: FloatArray) -> float:
    """Return the interquartile range of the outer bins' log `levels`, without a linear gradient."""
    is_outer, depth = np.isfinite(levels), _BOX_BIN_COUNT // 4
    is_outer[depth:-depth, depth:-depth] = False
    if not is_outer.any():
        return 0
    log_levels = np.log(levels[is_outer])
    coordinates = np.c_[np.argwhere(is_outer), np.ones(len(log_levels))]
    residuals = np.sort(log_levels - coordinates @ np.linalg.lstsq(coordinates, log_levels)[0])
    return float(residuals[3 * len(residuals) // 4] - residuals[len(residuals) // 4])


def _compute_enclosed_contrast(levels: FloatArray) -> float:
    """Return the enclosed contrast of the `levels` from `_compute_bin_levels`.

    It is 0 unless the mark is darker than all measured sides, or brighter. One side may be beyond
    the frame or the metal. Two may be only for a dark band, because a vignette has a dark corner and
    a bright band.
    """
    start, end = _BOX_BIN_COUNT // 2, _BOX_BIN_COUNT * 3 // 2
    inner, sides_by_axis = slice(start, end), []
    if not (mark := _sort_measured_levels(levels[inner, inner])):
        return 0
    for grid in (levels, levels.T):
        min_length = _MIN_SIDE_FRACTION * np.isfinite(grid[inner, inner]).any(axis=0).sum()
        sides_by_axis.append(
            [
                _sort_measured_levels(bins)
                for bins in (grid[:start, inner], grid[end:, inner])
                if np.isfinite(bins).any(axis=0).sum() >= min_length
            ]
        )
    if max(map(len, sides_by_axis)) < 2:
        return 0
    sides, mark_index = sides_by_axis[0] + sides_by_axis[1], int(_MARK_QUANTILE * len(mark))
    darkest_side = min(side[int(_SIDE_QUANTILE * len(side))] for side in sides)
    dark_contrast = math.log(darkest_side / mark[mark_index])
    if len(sides) == 2:
        return dark_contrast if dark_contrast >= _MIN_BAND_CONTRAST else 0
    brightest_side = max(side[-1 - int(_SIDE_QUANTILE * len(side))] for side in sides)
    return max(dark_contrast, math.log(mark[-1 - mark_index] / brightest_side), 0)


def _sort_measured_levels(levels: FloatArray) -> list[float]:
    """Return the finite values of `levels` in ascending order."""
    return sorted(levels[np.isfinite(levels)].tolist())


def _compute_bin_levels(image: GrayImage, mask: GrayImage, box: list[int]) -> FloatArray:
    """Return the offset mean levels of a square grid of bins that is twice the size of `box`.

    A bin without pixels in `mask` is NaN.
    """
    fractions = np.arange(2 * _BOX_BIN_COUNT + 1) / _BOX_BIN_COUNT - 0.5
    rows, columns = (
        (start + fractions * (end - start)).round().clip(0, size).astype(np.intp)
        for start, end, size in zip(box[1::-1], box[:1:-1], image.shape, strict=True)
    )
    window = np.s_[rows[0] : rows[-1], columns[0] : columns[-1]]
    corners = np.ix_(rows - rows[0], columns - columns[0])
    sums, counts = (
        np.diff(np.diff(cv2.integral(values, sdepth=cv2.CV_64F)[corners], axis=0), axis=1)
        for values in (image[window] * mask[window], mask[window])
    )
    return np.asarray(sums / np.where(counts, counts, np.nan) + _LEVEL_OFFSET, np.float32)
