"""Robust estimation of the background level and noise around a detection."""

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage, jit_compile
from millscan.core.finds import BoolArray
from millscan.core.parameters import declare_parameter
from millscan.images.quickselect import select_median

MAX_SAMPLE_COUNT = declare_parameter("measurement.max_sample_count", 600)
# The lower bound of a noise estimate, in gray levels.
_MIN_NOISE_LEVEL = declare_parameter("measurement.min_noise_level", 0.5)
# Samples that deviate by more than this multiple of the noise are excluded from the fit.
_OUTLIER_NOISE_FACTOR = declare_parameter("measurement.outlier_noise_factor", 3)

_MAD_TO_SIGMA = declare_parameter("measurement.mad_to_sigma", 1.4826)


@jit_compile
def sample_indices(mask: BoolArray) -> NDArray[np.intp]:
    """Return at most `MAX_SAMPLE_COUNT` evenly spaced flat indices of the pixels in `mask`."""
    values, pixel_count = mask.ravel(), 0
    for is_set in values:
        pixel_count += int(is_set)
    indices = np.empty(min(pixel_count, MAX_SAMPLE_COUNT), np.intp)
    sample_count = credit = 0
    for index in range(len(values)):
        credit += values[index] * len(indices)
        if credit >= pixel_count > 0:
            indices[sample_count] = index
            sample_count, credit = sample_count + 1, credit - pixel_count
    return indices


@jit_compile
def estimate_noise(errors: FloatArray) -> float:
    """Return the standard deviation of the 1-D `errors` about 0, from their median magnitude."""
    return max(_MAD_TO_SIGMA * select_median(np.abs(errors)), _MIN_NOISE_LEVEL)


@jit_compile
def subtract_background(pixels: GrayImage, ring_mask: BoolArray) -> tuple[FloatArray, float]:
    """Fit a plane to the background, and return the (H, W) residual and the background's noise.

    Args:
        pixels: A contiguous (H, W) window of the working image.
        ring_mask: (H, W) mask of the background pixels, of which there is at least one.
    """
    (height, width), indices = pixels.shape, sample_indices(ring_mask)
    samples = np.empty((3, len(indices)), np.float32)
    xs, ys, errors = samples[0], samples[1], samples[2]
    for i, index in enumerate(indices):
        xs[i], ys[i], errors[i] = index % width, index // width, pixels.flat[index]
    offset, x_slope, y_slope = 0.0, 0.0, 0.0
    plane = select_median(errors.copy()), 0.0, 0.0
    for iteration in range(3):
        if iteration:
            plane = _fit_plane(xs, ys, errors, _OUTLIER_NOISE_FACTOR * estimate_noise(errors))
        offset, x_slope, y_slope = offset + plane[0], x_slope + plane[1], y_slope + plane[2]
        for i in range(len(errors)):
            errors[i] -= plane[0] + plane[1] * xs[i] + plane[2] * ys[i]
    residual = np.empty((height, width), np.float32)
    for y in range(height):
        for x in range(width):
            residual[y, x] = pixels[y, x] - (offset + x_slope * x + y_slope * y)
    return residual, estimate_noise(errors)


@jit_compile
def _fit_plane(
    xs: FloatArray, ys: FloatArray, values: FloatArray, max_value: float
) -> tuple[float, float, float]:
    """Return the least-squares offset, x slope and y slope of the `values` within ±`max_value`."""
    count = sum_x = sum_y = sum_v = xx = xy = yy = xv = yv = 0.0
    for i in range(len(values)):
        if abs(values[i]) <= max_value:
            x, y, v = np.float64(xs[i]), np.float64(ys[i]), np.float64(values[i])
            count, sum_x, sum_y, sum_v = count + 1, sum_x + x, sum_y + y, sum_v + v
            xx, xy, yy, xv, yv = xx + x * x, xy + x * y, yy + y * y, xv + x * v, yv + y * v
    mean_x, mean_y = sum_x / count, sum_y / count
    # Adding 1 to the variances keeps the system regular if the samples lie on one line.
    xx, xy, yy = xx - sum_x * mean_x + 1, xy - sum_x * mean_y, yy - sum_y * mean_y + 1
    xv, yv, determinant = xv - sum_v * mean_x, yv - sum_v * mean_y, xx * yy - xy * xy
    x_slope, y_slope = (xv * yy - yv * xy) / determinant, (yv * xx - xv * xy) / determinant
    return sum_v / count - x_slope * mean_x - y_slope * mean_y, x_slope, y_slope
