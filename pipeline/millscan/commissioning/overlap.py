"""Registration of two adjacent cameras, by normalized cross-correlation of their overlap."""

from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np

from millscan.core.arrays import FloatArray, GrayImage

_MIN_OVERLAP_PX = 16
_MAX_OVERLAP_PX = 1024
_BAND_ROWS = 1024
_FINE_SIGMA_PX, _COARSE_SIGMA_PX = 0.8, 6.0  # Of the difference-of-Gaussians band-pass filter.
_MIN_CORRELATION = 0.05
# The minimum ratio of the peak to the standard deviation of the correlation at unrelated shifts.
_MIN_PEAK_TO_NOISE_RATIO = 6


@dataclass(frozen=True, slots=True)
class CameraOverlap:
    """The right camera's position relative to the left camera, in the left camera's pixels.

    A value is None if the images do not determine it.

    Attributes:
        offset_px: The distance from the left camera's first column to the right camera's.
        lag_rows: The number of rows by which a point appears later in the right camera's stream.
    """

    offset_px: float | None
    lag_rows: float | None


def measure_overlap(
    image_pairs: list[tuple[GrayImage, GrayImage]], *, expected_lag_rows: int, tolerance_px: float
) -> CameraOverlap:
    """Measure the offset and the lag between two cameras whose fields of view overlap.

    Surface texture is periodic and extends sideways, which can produce false peaks. A result is
    therefore accepted only if two disjoint halves of the rows each reproduce it.

    Args:
        image_pairs: The left and the right camera's (H, W) images of each piece, at the same scale.
        expected_lag_rows: The center of the searched lags, which extend up to 512 rows either way.
        tolerance_px: The maximum difference between each half's shift and the combined shift.
    """
    width = min(
        min(image.shape[1] for pair in image_pairs for image in pair) * 2 // 3, _MAX_OVERLAP_PX
    )
    search_radius = min(max(min(len(image) for image, _ in image_pairs) // 2, 1), _BAND_ROWS // 2)
    sums_by_half = np.zeros((2, 3, 2 * search_radius + 1, width), np.float32)
    band_count = 0
    for left_image, right_image in image_pairs:
        left, right = (
            _extract_texture(left_image[:, -width:]),
            _extract_texture(right_image[:, :width]),
        )
        band_height = min(_BAND_ROWS, -(-len(left) // 2))
        for top in range(0, len(left), band_height):
            left_band = left[top : top + band_height]
            rows = np.arange(
                top + expected_lag_rows - search_radius,
                top + expected_lag_rows + len(left_band) + search_radius,
            )
            right_band = (
                right[rows.clip(0, len(right) - 1)] * ((rows >= 0) & (rows < len(right)))[:, None]
            )
            sums_by_half[band_count % 2] += _compute_correlation_sums(left_band, right_band)
            band_count += 1
    best_shift, *half_shifts = (
        _find_best_shift(sums) for sums in (sums_by_half.sum(axis=0), *sums_by_half)
    )
    if best_shift is None or None in half_shifts:
        return CameraOverlap(None, None)
    is_consistent = np.abs(np.array(half_shifts) - best_shift).max(axis=0) <= tolerance_px
    offset_px, lag_rows = (
        float(image_pairs[0][0].shape[1] - width + best_shift[1]),
        float(expected_lag_rows + best_shift[0] - search_radius),
    )
    return CameraOverlap(
        offset_px if is_consistent.all() else None, lag_rows if is_consistent[0] else None
    )


def _extract_texture(image: GrayImage) -> FloatArray:
    """Band-pass `image`, to remove uneven illumination and the camera's fixed column pattern."""
    log_image = np.log(image.astype(np.float32) + 16)
    texture = cv2.GaussianBlur(log_image, (0, 0), _FINE_SIGMA_PX) - cv2.GaussianBlur(
        log_image, (0, 0), _COARSE_SIGMA_PX
    )
    texture -= np.median(texture, axis=0)
    # Limit the amplitude: a piece's head or tail is far stronger than any texture, and carries no
    # information about the offset.
    amplitude = max(float(np.quantile(np.abs(texture[::4, ::4]), 0.9)), 1e-4)
    return cast(FloatArray, np.tanh(texture / (3 * amplitude)))


def _compute_correlation_sums(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return the terms of the normalized cross-correlation at each shift.

    Args:
        left: (H, W) texture.
        right: Texture of the same width with more rows. It is shifted by 0 to W - 1 columns.

    Returns:
        A (3, row shifts, W) array of sums over the overlap: the products, the squares of `left`,
        and the squares of `right`.
    """
    height, width = left.shape
    row_shift_count = len(right) - height + 1
    dft_shape = cv2.getOptimalDFTSize(len(right)), cv2.getOptimalDFTSize(2 * width)
    spectra = [
        cv2.dft(np.pad(band, ((0, dft_shape[0] - len(band)), (0, dft_shape[1] - width))))
        for band in (right, left)
    ]
    cross_spectrum = cv2.mulSpectrums(spectra[0], spectra[1], 0, conjB=True)
    products = cv2.idft(cross_spectrum, flags=cv2.DFT_SCALE | cv2.DFT_REAL_OUTPUT)[
        :row_shift_count, -np.arange(width)
    ]
    left_energy = np.cumsum(np.square(left).sum(axis=0)[::-1])[::-1]
    integral_image = cv2.integral(np.square(right), sdepth=cv2.CV_64F)[:, :0:-1]
    right_energy = integral_image[height:] - integral_image[:row_shift_count]
    return np.array(
        [products, np.broadcast_to(left_energy, right_energy.shape), right_energy], np.float32
    )


def _find_best_shift(sums: FloatArray) -> tuple[float, float] | None:
    """Return the subpixel (row, column) of the correlation peak, or None if it is not distinct."""
    correlation = (sums[0] / np.sqrt(sums[1] * sums[2] + 1))[:, :-_MIN_OVERLAP_PX]
    if min(correlation.shape) < 3:
        return None
    row, column = np.unravel_index(np.argmax(correlation), correlation.shape)
    is_interior = 0 < row < len(correlation) - 1 and 0 < column < correlation.shape[1] - 1
    noise_sigma = 1.48 * np.median(np.abs(correlation[:, column]))
    if not is_interior or correlation[row, column] < max(
        _MIN_CORRELATION, min(_MIN_PEAK_TO_NOISE_RATIO * noise_sigma, 0.3)
    ):
        return None
    return (
        row + _interpolate_peak(correlation[row - 1 : row + 2, column]),
        column + _interpolate_peak(correlation[row, column - 1 : column + 2]),
    )


def _interpolate_peak(values: FloatArray) -> float:
    """Return the vertex of the parabola through three `values`, as an offset from the center."""
    before, center, after = values.tolist()
    return (before - after) / (2 * (before - 2 * center + after) or 1)
