"""Spot and line filter responses, and estimation of the response that the texture alone causes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage, jit_compile
from millscan.core.parameters import declare_parameter
from millscan.images.borders import reflect_index

ResponseArray = NDArray[np.int16]
"""Signed filter responses: positive for bright anomalies, and negative for dark ones."""
RowSpans = NDArray[np.int32]
"""(rows, 2): the start and exclusive end of the ROI in each row."""

NEIGHBOR_DISTANCE_PX = declare_parameter("adaptive.neighbor_distance_px", 3)
"""The distance from a pixel to the two neighbors that the spot filter compares it with."""
NEIGHBOR_OFFSETS = declare_parameter(
    "adaptive.neighbor_offsets", ((3, 0), (3, 1), (2, 2), (1, 3), (0, 3), (-1, 3), (-2, 2), (-3, 1))
)
"""(dx, dy) of one neighbor, for each direction of the spot filter. The other is at (-dx, -dy)."""
BAND_HEIGHT_PX = declare_parameter("adaptive.band_height_px", 8)
"""The number of rows in a band, which the line filter sums along each slope."""
SLOPE_COUNT = declare_parameter("adaptive.slope_count", 9)
"""The number of slopes (dx/dy) of the line filter, evenly spaced from -1 to 1."""
LINE_PADDING_PX = BAND_HEIGHT_PX // 2 + 2


@jit_compile
def _compute_minmod_response(
    source: NDArray[Any],
    source_start: int,
    offset: int,
    output: ResponseArray,
    output_start: int,
    count: int,
) -> None:
    """Write how far each of `count` values lies above, or below, both neighbors at +/- `offset`.

    A step or a ramp gives 0, and there is no ringing. The arrays are flat and the indices unsigned,
    because slicing costs more than these short loops, and a signed index prevents vectorization.
    """
    center, before, after = (
        np.uint64(source_start),
        np.uint64(source_start - offset),
        np.uint64(source_start + offset),
    )
    for x in range(np.uint64(count)):
        a = np.int16(np.int16(source[center + x]) - np.int16(source[before + x]))
        b = np.int16(np.int16(source[center + x]) - np.int16(source[after + x]))
        output[np.uint64(output_start) + x] = max(min(a, b), min(max(a, b), np.int16(0)))


@jit_compile
def sample_directional_responses(padded: GrayImage, output: ResponseArray) -> None:
    """Compute the spot response in every direction, on the middle row of each band.

    Args:
        padded: The image, padded by `NEIGHBOR_DISTANCE_PX` on every side.
        output: (directions, bands, W) array that receives the responses.
    """
    (_, band_count, width), row_stride = output.shape, padded.shape[1]
    source, flat_output = padded.reshape(-1), output.reshape(-1)
    for band in range(band_count):
        start = (
            band * BAND_HEIGHT_PX + BAND_HEIGHT_PX // 2 + NEIGHBOR_DISTANCE_PX
        ) * row_stride + NEIGHBOR_DISTANCE_PX
        for direction, (dx, dy) in enumerate(NEIGHBOR_OFFSETS):
            _compute_minmod_response(
                source,
                start,
                dy * row_stride + dx,
                flat_output,
                (direction * band_count + band) * width,
                width,
            )


@jit_compile
def compute_spot_responses(
    padded: GrayImage, directions: NDArray[np.intp], block_px: int, output: ResponseArray
) -> None:
    """Compute the spot response of every pixel, in one direction per block.

    Args:
        padded: The image, padded by `NEIGHBOR_DISTANCE_PX` on every side.
        directions: (block rows, block columns) indices into `NEIGHBOR_OFFSETS`: the direction in
            which each block has the least texture noise.
        block_px: The side length of a block. The last row of blocks extends to the last image row.
        output: (H, W) array that receives the responses.
    """
    (row_count, column_count), (height, width), row_stride = (
        directions.shape,
        output.shape,
        padded.shape[1],
    )
    source, flat_output = padded.reshape(-1), output.reshape(-1)
    for row in range(row_count):
        run_start = 0
        for run_end in range(1, column_count + 1):
            if run_end < column_count and directions[row, run_end] == directions[row, run_start]:
                continue
            (dx, dy), x, run_start = (
                NEIGHBOR_OFFSETS[directions[row, run_start]],
                run_start * block_px,
                run_end,
            )
            pixel_count = min(run_end * block_px, width) - x
            for y in range(
                row * block_px, height if row == row_count - 1 else row * block_px + block_px
            ):
                _compute_minmod_response(
                    source,
                    (y + NEIGHBOR_DISTANCE_PX) * row_stride + x + NEIGHBOR_DISTANCE_PX,
                    dy * row_stride + dx,
                    flat_output,
                    y * width + x,
                    pixel_count,
                )


@jit_compile
def compute_line_responses(padded: GrayImage, output: ResponseArray) -> None:
    """Sum each band along each slope, and compare each sum with those two pixels to either side.

    Args:
        padded: The image, padded by `LINE_PADDING_PX` on the left and right.
        output: (SLOPE_COUNT, bands, W) array that receives the responses.
    """
    sums = np.empty(output.shape[2] + 4, np.int16)
    for band in range(output.shape[1]):
        y = band * BAND_HEIGHT_PX
        for slope_index in range(SLOPE_COUNT):
            slope, x = 2 * slope_index / (SLOPE_COUNT - 1) - 1, BAND_HEIGHT_PX / 2 + 0.5
            a, b = padded[y, int(x - 3.5 * slope) :], padded[y + 1, int(x - 2.5 * slope) :]
            c, d = padded[y + 2, int(x - 1.5 * slope) :], padded[y + 3, int(x - 0.5 * slope) :]
            e, f = padded[y + 4, int(x + 0.5 * slope) :], padded[y + 5, int(x + 1.5 * slope) :]
            g, h = padded[y + 6, int(x + 2.5 * slope) :], padded[y + 7, int(x + 3.5 * slope) :]
            for i in range(len(sums)):
                sums[i] = np.int16(a[i]) + b[i] + c[i] + d[i] + e[i] + f[i] + g[i] + h[i]
            _compute_minmod_response(sums, 2, 2, output[slope_index, band], 0, output.shape[2])


@jit_compile
def compute_block_peaks(
    responses: ResponseArray, spans: RowSpans, block_height: int, block_width: int
) -> tuple[FloatArray, GrayImage]:
    """Compute the peak response of each polarity in each block, within the ROI.

    Args:
        responses: (layers, H, W), with a layer for each direction or slope.
        spans: (H, 2) extent of the ROI in each row of `responses`.
        block_height: The height of a block, in rows of `responses`.
        block_width: The width of a block, in pixels.

    Returns:
        The (2, layers, block rows, block columns) peak magnitudes, bright and then dark, and a
        (block rows, block columns) mask of the blocks that have a row at least half in the ROI.
    """
    layer_count, height, width = responses.shape
    row_count, column_count = -(-height // block_height), -(-width // block_width)
    peaks = np.empty((2, layer_count, row_count, column_count), np.float32)
    has_metal = np.zeros((row_count, column_count), np.uint8)
    maxima, minima = (
        np.empty(column_count * block_width, np.int16),
        np.empty(column_count * block_width, np.int16),
    )
    for row in range(row_count):
        for layer in range(layer_count):
            for x in range(len(maxima)):
                maxima[x], minima[x] = 0, 0
            for y in range(row * block_height, min(row * block_height + block_height, height)):
                left, right = spans[y, 0], min(spans[y, 1], width)
                values, max_view, min_view = (
                    responses[layer, y, left:right],
                    maxima[left:],
                    minima[left:],
                )
                for x in range(len(values)):
                    max_view[x], min_view[x] = (
                        max(max_view[x], values[x]),
                        min(min_view[x], values[x]),
                    )
                for column in range(
                    left // block_width, -(-right // block_width) if layer == 0 else 0
                ):
                    covered_px = min(right, column * block_width + block_width) - max(
                        left, column * block_width
                    )
                    has_metal[row, column] |= 2 * covered_px >= min(block_width, width)
            for column in range(column_count):
                max_view, min_view = maxima[column * block_width :], minima[column * block_width :]
                block_max = block_min = np.int16(0)
                for x in range(block_width):
                    block_max, block_min = max(block_max, max_view[x]), min(block_min, min_view[x])
                peaks[0, layer, row, column], peaks[1, layer, row, column] = block_max, -block_min
    return peaks, has_metal


@jit_compile
def fill_from_nearest(values: FloatArray, valid_mask: GrayImage) -> None:
    """Replace the `values` where `valid_mask` is 0 with the nearest valid value in the same row.

    A row with no valid element is copied from the next row that has one, or else the previous one.
    """
    height, width = values.shape
    last_y = -1
    for y in range(height + 1):
        last_x = -1
        for x in range(width if y < height else 0):
            if valid_mask[y, x]:
                for i in range(last_x + 1, x):
                    values[y, i] = values[y, x if last_x < 0 or x - i < i - last_x else last_x]
                last_x = x
        for i in range(last_x + 1, width if last_x >= 0 else 0):
            values[y, i] = values[y, last_x]
        if last_x >= 0 or (y == height and last_y >= 0):
            for i in range(last_y + 1, y):
                for x in range(width):
                    values[i, x] = values[y if y < height else last_y, x]
            last_y = y


@jit_compile
def _compute_median(a: float, b: float, c: float, d: float, e: float) -> float:
    low, high = max(min(a, b), min(d, e)), min(max(a, b), max(d, e))
    return max(min(c, low), min(max(c, low), high))


@jit_compile
def estimate_texture_noise(
    peaks: FloatArray, has_metal: GrayImage, dominant_polarity_weight: float
) -> FloatArray:
    """Return the typical peak response around each block, as (layers, block rows, block columns).

    The estimate is a separable 5 x 5 median over blocks, so it is robust to a defect.

    Args:
        peaks: The bright and dark peaks from `compute_block_peaks`.
        has_metal: The mask of the blocks to use. The others are filled from the nearest of these.
        dominant_polarity_weight: The weight of a block's larger peak, against its smaller one.
            Texture responds with both polarities and a defect with one, so a low weight ignores
            defects.
    """
    _, layer_count, row_count, column_count = peaks.shape
    noise = np.empty((layer_count, row_count, column_count), np.float32)
    padded_row, row_medians = (
        np.empty(column_count + 4, np.float32),
        np.empty((row_count, column_count), np.float32),
    )
    for layer in range(layer_count):
        bright, dark, layer_noise = peaks[0, layer], peaks[1, layer], noise[layer]
        for y in range(row_count):
            for x in range(column_count):
                layer_noise[y, x] = min(bright[y, x], dark[y, x]) + dominant_polarity_weight * abs(
                    bright[y, x] - dark[y, x]
                )
        fill_from_nearest(layer_noise, has_metal)
        for y in range(row_count):
            for x in range(column_count + 4):
                padded_row[x] = layer_noise[
                    y, reflect_index(min(x - 2, 2 * column_count - 2), column_count)
                ]
            for x in range(column_count):
                row_medians[y, x] = _compute_median(
                    padded_row[x],
                    padded_row[x + 1],
                    padded_row[x + 2],
                    padded_row[x + 3],
                    padded_row[x + 4],
                )
        for y in range(row_count):
            a, b = (
                row_medians[reflect_index(y - 2, row_count)],
                row_medians[reflect_index(y - 1, row_count)],
            )
            d, e = (
                row_medians[reflect_index(y + 1, row_count)],
                row_medians[reflect_index(min(y + 2, 2 * row_count - 2), row_count)],
            )
            for x in range(column_count):
                layer_noise[y, x] = _compute_median(a[x], b[x], row_medians[y, x], d[x], e[x])
    return noise
