"""Growing components from strong responses: areas by flood fill, and lines by ridge linking."""

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage, jit_compile
from millscan.core.parameters import declare_parameter
from millscan.finders.adaptive.texture import BAND_HEIGHT_PX, SLOPE_COUNT, ResponseArray
from millscan.finders.columns import (
    COLUMN_COUNT,
    MEAN_RESPONSE,
    POINT_COUNT,
    POLARITY,
    SHARPNESS,
    SNR,
    X0,
    X1,
    Y0,
    Y1,
)
from millscan.images.cells import CELL_PX

ComponentPoints = NDArray[np.int32]
"""(N, 3): a component's row index, then x and y in pixels of its search's scale."""

# The maximum distance, in bands, between two consecutive points of a line.
_MAX_BAND_STEP = declare_parameter("adaptive.max_band_step", 3)
# The distance to each side of a ridge point within which its line's previous point is searched for.
_LINK_RADIUS_PX = declare_parameter("adaptive.link_radius_px", 32)
# The maximum error between a line's predicted and observed position, including the penalties for
# a change of slope and for skipped bands.
_MAX_LINK_ERROR_PX = declare_parameter("adaptive.max_link_error_px", 3.5)


@jit_compile
def find_seed_indices(
    response: ResponseArray, thresholds: FloatArray, block_px: int
) -> NDArray[np.int64]:
    """Return the flat indices of pixels whose absolute response exceeds their block's threshold.

    Args:
        response: (H, W) signed response.
        thresholds: One value per block. Rows below the last row of blocks use its values.
        block_px: The side length of a block.
    """
    height, width = response.shape
    indices, count = np.empty(height * width, np.int64), 0
    row_thresholds = np.empty(width, np.int16)
    is_seed = np.zeros(-(-width // 8) * 8, np.uint8)
    seed_words = is_seed.view(np.uint64)  # to test eight flags at once
    for y in range(height):
        if y % block_px == 0 and y // block_px < len(thresholds):
            for column in range(-(-width // block_px)):
                row_thresholds[column * block_px : column * block_px + block_px] = min(
                    thresholds[y // block_px, column], 32767
                )
        row = response[y]
        for x in range(width):
            is_seed[x] = np.int16(abs(row[x])) > row_thresholds[x]
        for word_index in range(len(seed_words)):
            if seed_words[word_index]:
                for x in range(8 * word_index, 8 * word_index + 8):
                    indices[count] = y * width + x
                    count += is_seed[x] if count < len(indices) - 1 else 0
    return indices[:count]


@jit_compile
def grow_components(
    response: ResponseArray,
    seeds: NDArray[np.int64],
    noise_levels: FloatArray,
    block_px: int,
    cell_mask: GrayImage,
    scale: int,
    growth_threshold: float,
    peak_fraction: float,
) -> tuple[FloatArray, ComponentPoints]:
    """Flood-fill an 8-connected component from each peak, and return the unscored table and points.

    Args:
        response: (H, W) signed response.
        seeds: Flat indices into `response`, strongest first.
        noise_levels: One value per block, in the units of `response`.
        block_px: The side length of a block.
        cell_mask: The ROI, one value per cell of the working image.
        scale: Working pixels along each side of a pixel of `response`.
        growth_threshold: A pixel must exceed this multiple of the noise level at the seed.
        peak_fraction: A pixel must also exceed this fraction of the seed's response. Stopping here,
            and not at the noise level, keeps the box tight.
    """
    height, width = response.shape
    components = np.empty((len(seeds), COLUMN_COUNT), np.float32)
    points = np.empty((height * width, 3), np.int32)
    visited = np.zeros((height, width), np.bool_)
    component_count = point_count = 0
    for seed in seeds:
        y, x = int(seed // width), int(seed % width)
        if visited[y, x] or not cell_mask[y * scale // CELL_PX, x * scale // CELL_PX]:
            continue
        sign = 1 if response[y, x] > 0 else -1
        peak, is_peak = sign * response[y, x], True
        for v in range(max(y - 1, 0), min(y + 2, height)):
            for u in range(max(x - 1, 0), min(x + 2, width)):
                is_peak &= not (visited[v, u] and sign * response[v, u] > peak)
        if not is_peak:
            continue
        noise = noise_levels[min(y // block_px, len(noise_levels) - 1), x // block_px]
        threshold = max(growth_threshold * noise, peak_fraction * peak)
        x0, y0, x1, y1, first_point = x, y, x, y, point_count
        total = square_sum = step_sum = step_count = 0.0
        points[point_count, 0], points[point_count, 1], points[point_count, 2], visited[y, x] = (
            component_count,
            x,
            y,
            True,
        )
        cursor, point_count = point_count, point_count + 1
        while cursor < point_count:
            x, y, cursor = int(points[cursor, 1]), int(points[cursor, 2]), cursor + 1
            value = sign * response[y, x]
            total, square_sum = total + value, square_sum + value * value
            x0, y0, x1, y1 = min(x0, x), min(y0, y), max(x1, x), max(y1, y)
            for v in range(max(y - 1, 0), min(y + 2, height)):
                for u in range(max(x - 1, 0), min(x + 2, width)):
                    if sign * response[v, u] <= threshold:
                        step_sum, step_count = (
                            step_sum + value - sign * response[v, u],
                            step_count + 1,
                        )
                    elif (
                        not visited[v, u] and cell_mask[v * scale // CELL_PX, u * scale // CELL_PX]
                    ):
                        points[point_count, 0], points[point_count, 1], points[point_count, 2] = (
                            component_count,
                            u,
                            v,
                        )
                        visited[v, u], point_count = True, point_count + 1
        row, area = components[component_count], point_count - first_point
        row[X0], row[Y0], row[X1], row[Y1], row[POLARITY] = x0, y0, x1 + 1, y1 + 1, sign
        row[SNR], row[MEAN_RESPONSE], row[POINT_COUNT] = (
            square_sum / total / noise,
            total / area,
            area,
        )
        row[SHARPNESS] = min(max(step_sum, 1) / max(step_count, 1) / row[MEAN_RESPONSE], 1)
        component_count += 1
    return components[:component_count], points[:point_count]


@jit_compile
def link_ridge_points(
    responses: ResponseArray,
    peaks: FloatArray,
    noise_levels: FloatArray,
    block_height: int,
    block_width: int,
    cell_mask: GrayImage,
    scale: int,
    growth_threshold: float,
) -> tuple[FloatArray, ComponentPoints]:
    """Link each band's ridge points to the lines above, and return the unscored table and points.

    A line's `SNR` excludes its strongest band, because a spot can cause one strong band. It is 0
    for a line of fewer than three points.

    Args:
        responses: (slopes, bands, W), from `texture.compute_line_responses`.
        peaks: (slopes, block rows, block columns) maximum absolute response of each block.
        noise_levels: The noise level of each block, with the shape of `peaks`.
        block_height: The height of a block, in bands.
        block_width: The width of a block, in pixels.
        cell_mask: The ROI, one value per cell of the working image.
        scale: Working pixels along each side of a pixel of the searched image.
        growth_threshold: A ridge point must exceed this multiple of its noise level.
    """
    _, band_count, width = responses.shape
    capacity = band_count * (width // 3 + 1)
    lines, points = (
        np.empty((capacity, COLUMN_COUNT), np.float32),
        np.empty((capacity, 3), np.int32),
    )
    states = np.empty((capacity, 4), np.float32)  # each line's last band, x, slope and maximum SNR
    end_responses = np.empty((capacity, 2), np.float32)  # in each line's first and last band
    last_line_at_x = np.full(width + 2 * _LINK_RADIUS_PX, -1, np.int32)
    snrs, best_slopes = np.zeros(width + 4, np.float32), np.zeros(width, np.int64)
    line_count = point_count = 0
    for band in range(band_count):
        left, right = width, 0
        for slope_index in range(SLOPE_COUNT):
            for column in range(noise_levels.shape[2]):
                noise = noise_levels[slope_index, band // block_height, column]
                if peaks[slope_index, band // block_height, column] <= growth_threshold * noise:
                    continue
                left, right = (
                    min(left, column * block_width),
                    max(right, min(column * block_width + block_width, width)),
                )
                for x in range(
                    column * block_width, min(column * block_width + block_width, width)
                ):
                    magnitude = abs(responses[slope_index, band, x])
                    if magnitude > growth_threshold * noise:
                        if not snrs[x + 2] or magnitude > abs(responses[best_slopes[x], band, x]):
                            best_slopes[x] = slope_index
                        snrs[x + 2] = max(snrs[x + 2], magnitude / noise)
        y = band * BAND_HEIGHT_PX + BAND_HEIGHT_PX // 2
        for x in range(left, right):
            snr = snrs[x + 2]
            if snr <= max(snrs[x], snrs[x + 1]) or snr < max(snrs[x + 3], snrs[x + 4]):
                continue
            if not cell_mask[y * scale // CELL_PX, x * scale // CELL_PX]:
                continue
            response, slope = (
                responses[best_slopes[x], band, x],
                2 * best_slopes[x] / (SLOPE_COUNT - 1) - 1,
            )
            sign, line_index, min_cost = 1 if response > 0 else -1, -1, np.inf
            for padded_x in range(x, x + 2 * _LINK_RADIUS_PX):
                candidate = last_line_at_x[padded_x]
                if (
                    candidate < 0
                    or lines[candidate, POLARITY] != sign
                    or not 0 < band - states[candidate, 0] <= _MAX_BAND_STEP
                ):
                    continue
                band_step, last_x, last_slope = (
                    band - states[candidate, 0],
                    states[candidate, 1],
                    states[candidate, 2],
                )
                error = abs(last_x + (last_slope + slope) / 2 * BAND_HEIGHT_PX * band_step - x)
                error += 2 * abs(last_slope - slope) + (band_step - 1) / 2
                if error < _MAX_LINK_ERROR_PX and error + band_step < min_cost:
                    line_index, min_cost = candidate, error + band_step
            if line_index < 0:
                line_index, line_count = line_count, line_count + 1
                line, states[line_index, 2], states[line_index, 3] = lines[line_index], slope, 0
                line[X0], line[Y0], line[X1], line[POLARITY], line[SHARPNESS] = (
                    x,
                    band * BAND_HEIGHT_PX,
                    x + 1,
                    sign,
                    1,
                )
                line[SNR], line[MEAN_RESPONSE], line[POINT_COUNT] = 0, 0, 0
            line, state, last_line_at_x[x + _LINK_RADIUS_PX] = (
                lines[line_index],
                states[line_index],
                line_index,
            )
            line[X0], line[X1], line[Y1] = (
                min(line[X0], x),
                max(line[X1], x + 1),
                (band + 1) * BAND_HEIGHT_PX,
            )
            line[SNR] += snr
            end_responses[line_index, 1] = abs(response) / BAND_HEIGHT_PX
            end_responses[line_index, 0] = (
                end_responses[line_index, 0] if line[POINT_COUNT] else end_responses[line_index, 1]
            )
            line[MEAN_RESPONSE] += end_responses[line_index, 1]
            line[POINT_COUNT] += 1
            state[0], state[1], state[2], state[3] = (
                band,
                x,
                (state[2] + slope) / 2,
                max(state[3], snr),
            )
            points[point_count, 0], points[point_count, 1], points[point_count, 2] = (
                line_index,
                x,
                y,
            )
            point_count += 1
        for x in range(left, right):
            snrs[x + 2] = 0
    for line_index in range(line_count):
        line = lines[line_index]
        line[SNR] = (
            (line[SNR] - states[line_index, 3])
            / max(line[POINT_COUNT] - 1, 1)
            * (line[POINT_COUNT] > 2)
        )
        line[MEAN_RESPONSE] /= line[POINT_COUNT]
        # A weak response in an end band means that the line covers only part of that band.
        line[Y0] += int(
            BAND_HEIGHT_PX * max(1 - end_responses[line_index, 0] / line[MEAN_RESPONSE], 0)
        )
        line[Y1] -= int(
            BAND_HEIGHT_PX * max(1 - end_responses[line_index, 1] / line[MEAN_RESPONSE], 0)
        )
    return lines[:line_count], points[:point_count]
