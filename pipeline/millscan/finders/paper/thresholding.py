"""Thresholding of candidate pixels by MGRTS and DoG: equations 1 to 8 of the ingot paper.

Both methods compare each pixel with a wide Gaussian mean, and those Gaussians are most of the cost
of a literal implementation. Here the mean is estimated on the cell grid, which rejects nearly every
cell in one test. The exact Gaussian is computed only for pixels that are close to their threshold.

Equation 5 as printed contradicts the paper's worked example. We follow the example, and stop when
the statistic decreases by delta or less.
"""

from functools import cache
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from millscan.config.recipe import ExtractSettings
from millscan.core.arrays import FloatArray, GrayImage, jit_compile, to_read_only
from millscan.core.parameters import declare_parameter
from millscan.images.borders import reflect_index
from millscan.images.cells import CELL_PX
from millscan.images.region import Region

# The assumed error of the coarse estimate of a mean: a fraction of the mean, plus gray levels.
_GRADIENT_TOLERANCE = declare_parameter("paper.gradient_tolerance", (0.08, 1.0))
_DOG_TOLERANCE = declare_parameter("paper.dog_tolerance", (0.0, 1.0))


def compute_candidate_mask(
    image: GrayImage, region: Region, settings: ExtractSettings
) -> GrayImage:
    """Return an (H, W) mask that is 1 at each ROI pixel that exceeds the MGRTS or DoG threshold.

    Args:
        image: (H, W) working image.
        region: The ROI.
        settings: Which of the two methods to apply, and their windows and thresholds.
    """
    image, cell_mask = to_read_only(image), to_read_only(region.cell_mask)
    gradient, gradient_sum, gradient_max, level_sum, level_min, totals = (
        _compute_gradient_statistics(image, cell_mask)
    )
    mask = np.zeros_like(image)
    if settings.mgrts and totals[0]:
        _apply_mgrts(gradient, gradient_sum, gradient_max, totals, cell_mask, settings, mask)
    if settings.dog:
        window_px = settings.dog_window_px
        indices = _find_outlier_indices(
            image,
            level_min,
            _estimate_coarse_mean(level_sum, window_px),
            cell_mask,
            _get_gaussian_kernel(window_px),
            -1.0,
            float(settings.dog_threshold),
            _DOG_TOLERANCE,
        )
        mask.ravel()[indices] = 1
    return mask


def _apply_mgrts(
    gradient: NDArray[np.int16],
    cell_sum: FloatArray,
    cell_max: NDArray[np.int16],
    totals: NDArray[np.int64],
    cell_mask: GrayImage,
    settings: ExtractSettings,
    mask: GrayImage,
) -> None:
    """Set `mask` at strong gradients, zero them, and repeat until the statistic converges."""
    window_px = settings.gradient_window_px
    mean, deviation = _compute_mean_and_deviation(totals)
    for _ in range(settings.max_iterations):
        indices = _find_outlier_indices(
            gradient,
            cell_max,
            _estimate_coarse_mean(cell_sum, window_px),
            cell_mask,
            _get_gaussian_kernel(window_px),
            1.0,
            settings.sigmas * deviation,
            _GRADIENT_TOLERANCE,
        )
        mask.ravel()[indices] = 1
        _zero_gradients(indices, gradient, cell_sum, totals)
        previous_statistic = mean + settings.sigmas * deviation
        mean, deviation = _compute_mean_and_deviation(totals)
        if previous_statistic - (mean + settings.sigmas * deviation) <= settings.stop_change:
            break


def _compute_mean_and_deviation(totals: NDArray[np.int64]) -> tuple[float, float]:
    """Return the mean and population standard deviation from (count, sum, sum of squares)."""
    count, total, square_sum = totals.tolist()
    return total / count, max(square_sum / count - (total / count) ** 2, 0) ** 0.5


@cache
def _get_gaussian_kernel(window_px: int) -> FloatArray:
    """Return OpenCV's 1D kernel for `window_px`. A window of 45 gives the paper's sigma of 7.1."""
    return cast(FloatArray, cv2.getGaussianKernel(window_px, 0, cv2.CV_32F).ravel())


@cache
def _get_coarse_kernel(window_px: int) -> FloatArray:
    """Return a kernel for cell sums that, after interpolation, has the pixel kernel's variance."""
    offsets = np.arange(window_px) - window_px // 2
    variance = float(_get_gaussian_kernel(window_px) @ offsets**2)
    # Summing over cells and interpolating between them add this much variance.
    variance -= (CELL_PX**2 - 1) / 12 + CELL_PX**2 / 6
    size = 2 * (window_px // 2 // CELL_PX) + 3
    return cast(
        FloatArray, cv2.getGaussianKernel(size, variance**0.5 / CELL_PX, cv2.CV_32F) / CELL_PX
    )


def _estimate_coarse_mean(cell_sum: FloatArray, window_px: int) -> FloatArray:
    """Filter `cell_sum` with the separable kernel for `window_px`, reflecting at the border."""
    kernel = _get_coarse_kernel(window_px)
    return cast(
        FloatArray, cv2.sepFilter2D(cell_sum, -1, kernel, kernel, borderType=cv2.BORDER_REFLECT)
    )


@jit_compile
def _compute_gradient_statistics(image: GrayImage, cell_mask: GrayImage) -> tuple[Any, ...]:
    """Compute the absolute horizontal Sobel gradient and the per-cell statistics in one pass.

    Returns:
        The gradient (0 outside the ROI), each cell's sum and maximum of the gradient, each cell's
        sum and minimum of the gray level, and the count, sum and sum of squares of the gradient
        over the ROI.
    """
    height, width = image.shape
    row_count, column_count = cell_mask.shape
    gradient = np.empty((height, width), np.int16)
    cell_gradient_sum = np.empty((row_count, column_count), np.float32)
    cell_gradient_max = np.empty((row_count, column_count), np.int16)
    cell_level_sum = np.empty((row_count, column_count), np.float32)
    cell_level_min = np.empty((row_count, column_count), np.uint8)
    totals = np.zeros(3, np.int64)

    # Accumulators for each pixel column of one row of cells. Short, simple loops vectorize.
    padded_width = column_count * CELL_PX
    smoothed = np.empty(width + 2, np.int16)
    in_roi = np.empty(padded_width, np.int16)
    gradient_sum, gradient_max = np.empty(padded_width, np.int16), np.empty(padded_width, np.int16)
    level_sum, level_min = np.empty(padded_width, np.int16), np.empty(padded_width, np.uint8)
    for row in range(row_count):
        for column in range(column_count):
            for k in range(CELL_PX):
                in_roi[column * CELL_PX + k] = cell_mask[row, column]
        roi_width = 0
        for x in range(width):
            roi_width += in_roi[x]
        for x in range(padded_width):
            gradient_sum[x], gradient_max[x], level_sum[x], level_min[x] = 0, 0, 0, 255
        for padded_y in range(row * CELL_PX, (row + 1) * CELL_PX):
            y = min(padded_y, height - 1)  # a partial row of cells repeats the last pixel row
            above, center = image[reflect_index(y - 1, height)], image[y]
            below, gradient_row = image[reflect_index(y + 1, height)], gradient[y]
            for x in range(width):
                smoothed[x + 1] = np.int16(above[x]) + 2 * np.int16(center[x]) + np.int16(below[x])
            smoothed[0] = smoothed[1 + reflect_index(-1, width)]
            smoothed[width + 1] = smoothed[1 + reflect_index(width, width)]
            for x in range(width):
                gradient_row[x] = abs(np.int16(smoothed[x + 2] - smoothed[x])) * in_roi[x]
            for x in range(width):
                gradient_sum[x] += gradient_row[x]
                gradient_max[x] = max(gradient_max[x], gradient_row[x])
            for x in range(width):
                level_sum[x] += center[x]
                level_min[x] = min(level_min[x], center[x])
            if padded_y < height:
                row_sum = square_sum = np.int64(0)
                for x in range(width):
                    row_sum += gradient_row[x]
                    square_sum += np.int32(np.int32(gradient_row[x]) * np.int32(gradient_row[x]))
                totals[0] += roi_width
                totals[1] += row_sum
                totals[2] += square_sum
        for x in range(width, padded_width):
            gradient_sum[x], level_sum[x] = gradient_sum[width - 1], level_sum[width - 1]
        for column in range(column_count):
            x = column * CELL_PX
            cell_gradient_sum[row, column] = np.int16(
                gradient_sum[x] + gradient_sum[x + 1] + gradient_sum[x + 2] + gradient_sum[x + 3]
            )
            cell_level_sum[row, column] = np.int16(
                level_sum[x] + level_sum[x + 1] + level_sum[x + 2] + level_sum[x + 3]
            )
        for column in range(column_count):
            x = column * CELL_PX
            cell_gradient_max[row, column] = max(
                gradient_max[x], gradient_max[x + 1], gradient_max[x + 2], gradient_max[x + 3]
            )
            cell_level_min[row, column] = min(
                level_min[x], level_min[x + 1], level_min[x + 2], level_min[x + 3]
            )
    return gradient, cell_gradient_sum, cell_gradient_max, cell_level_sum, cell_level_min, totals


@jit_compile
def _compute_exact_mean(
    image: NDArray[Any], y: int, x: int, kernel: FloatArray, padded_kernel: FloatArray
) -> float:
    """Return the Gaussian mean of `image` at (x, y).

    `padded_kernel` is `kernel` followed by zeros, to a length that vectorizes with no remainder.
    """
    height, width = image.shape
    size = len(kernel)
    left, top = x - size // 2, y - size // 2
    mean = np.float32(0)
    if left >= 0 and left + len(padded_kernel) <= width:
        for i in range(size):
            row = image[reflect_index(top + i, height), left : left + len(padded_kernel)]
            row_mean = np.float32(0)
            for j in range(len(padded_kernel)):
                row_mean += padded_kernel[j] * np.float32(row[j])
            mean += kernel[i] * row_mean
        return float(mean)
    for i in range(size):
        for j in range(size):
            pixel = image[reflect_index(top + i, height), reflect_index(left + j, width)]
            mean += kernel[i] * kernel[j] * np.float32(pixel)
    return float(mean)


@jit_compile
def _find_outlier_indices(
    image: NDArray[Any],
    cell_extrema: NDArray[Any],
    coarse_mean: FloatArray,
    cell_mask: GrayImage,
    kernel: FloatArray,
    sign: float,
    threshold: float,
    tolerance: tuple[float, float],
) -> NDArray[np.int32]:
    """Return the flat indices of ROI pixels where `sign * (pixel - Gaussian mean) > threshold`.

    Args:
        image: (H, W) gray levels or gradients.
        cell_extrema: Each cell's maximum if `sign` is 1, or its minimum if `sign` is -1.
        coarse_mean: The estimated Gaussian mean at each cell's center.
        cell_mask: The ROI, one value per cell.
        kernel: The 1D Gaussian kernel.
        sign: 1 to find pixels above the mean, or -1 to find those below it.
        threshold: In the units of `image`.
        tolerance: The relative and absolute error of `coarse_mean`. A pixel within that error of
            the threshold is tested against the exact mean.
    """
    height, width = image.shape
    row_count, column_count = cell_mask.shape
    indices = np.empty(height * width, np.int32)
    count = 0
    padded_kernel = np.zeros(-(-len(kernel) // 32) * 32, np.float32)
    padded_kernel[: len(kernel)] = kernel
    min_means = np.empty(column_count + 2, np.float32)
    is_candidate = np.zeros(-(-column_count // 8) * 8, np.uint8)
    candidate_words = is_candidate.view(np.uint64)  # to test eight cells at once
    sign32, relative_tolerance, absolute_tolerance = (
        np.float32(sign),
        np.float32(tolerance[0]),
        np.float32(tolerance[1]),
    )
    relaxed_threshold = np.float32(threshold) - absolute_tolerance
    for row in range(row_count):
        # A pixel's interpolated mean is bounded by the means of the 3 x 3 cells around it.
        above, center, below = (
            coarse_mean[max(row - 1, 0)],
            coarse_mean[row],
            coarse_mean[min(row + 1, row_count - 1)],
        )
        for column in range(column_count):
            min_means[column + 1] = min(
                sign32 * above[column], sign32 * center[column], sign32 * below[column]
            )
        min_means[0], min_means[column_count + 1] = min_means[1], min_means[column_count]
        for column in range(column_count):
            bound = min(min_means[column], min_means[column + 1], min_means[column + 2])
            max_deviation = (
                sign32 * np.float32(cell_extrema[row, column])
                - bound
                + relative_tolerance * center[column]
            )
            is_candidate[column] = (max_deviation > relaxed_threshold) & cell_mask[row, column]

        for word_index in range(len(candidate_words)):
            if not candidate_words[word_index]:
                continue
            for column in range(8 * word_index, 8 * word_index + 8):
                if not is_candidate[column]:
                    continue
                bound = min(min_means[column], min_means[column + 1], min_means[column + 2])
                bound += relaxed_threshold - relative_tolerance * center[column]
                for y in range(row * CELL_PX, min((row + 1) * CELL_PX, height)):
                    dy = (y % CELL_PX + 0.5) / CELL_PX - 0.5
                    adjacent = above if dy < 0 else below
                    for x in range(column * CELL_PX, min((column + 1) * CELL_PX, width)):
                        if sign32 * np.float32(image[y, x]) <= bound:
                            continue
                        dx = (x % CELL_PX + 0.5) / CELL_PX - 0.5
                        adjacent_column = (
                            max(column - 1, 0) if dx < 0 else min(column + 1, column_count - 1)
                        )
                        center_mean = center[column] + abs(dx) * (
                            center[adjacent_column] - center[column]
                        )
                        adjacent_mean = adjacent[column] + abs(dx) * (
                            adjacent[adjacent_column] - adjacent[column]
                        )
                        mean = center_mean + abs(dy) * (adjacent_mean - center_mean)
                        excess = sign * (image[y, x] - mean) - threshold
                        if abs(excess) <= relative_tolerance * mean + absolute_tolerance:
                            excess = sign * (
                                image[y, x]
                                - _compute_exact_mean(image, y, x, kernel, padded_kernel)
                            )
                            excess -= threshold
                        if excess > 0:
                            indices[count] = y * width + x
                            count += 1
    return indices[:count]


@jit_compile
def _zero_gradients(
    indices: NDArray[np.int32],
    gradient: NDArray[np.int16],
    cell_sum: FloatArray,
    totals: NDArray[np.int64],
) -> None:
    """Set `gradient` to 0 at the flat `indices`, and update `cell_sum` and `totals` to match."""
    for index in indices:
        y, x = divmod(index, gradient.shape[1])
        value = np.int64(gradient[y, x])
        gradient[y, x] = 0
        cell_sum[y // CELL_PX, x // CELL_PX] -= value
        totals[1] -= value
        totals[2] -= value * value
