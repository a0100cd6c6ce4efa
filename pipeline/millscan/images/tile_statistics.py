"""Per-tile statistics of a frame, from which local view faults are detected."""

import math
from dataclasses import dataclass
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from millscan.config.recipe import RegionSettings
from millscan.core.arrays import (
    FloatArray,
    GrayImage,
    jit_compile,
    pack_array,
    to_read_only,
    unpack_array,
)
from millscan.core.finds import BoolArray
from millscan.core.parameters import declare_parameter
from millscan.core.status import FrameStatus
from millscan.images.cells import CELL_PX
from millscan.images.quickselect import select_by_rank, select_median
from millscan.images.region import Region

TILE_PX = declare_parameter("images.tile_px", 32)
"""The side length of a tile, in working pixels. An axis's last tile may overlap its neighbor."""

FEATURE_LEVEL, FEATURE_FINE_DETAIL, FEATURE_TEXTURE_Y, FEATURE_TEXTURE = range(4)
"""The tile feature indices: the mean gray level, and three variances divided by its square.

`FEATURE_FINE_DETAIL` is the pixel-to-pixel variance, which is mostly sensor noise.
`FEATURE_TEXTURE_Y` is the surface texture in the direction of travel, with that noise subtracted.
`FEATURE_TEXTURE` adds the texture across the line.
"""

# The rows of each tile that are sampled, as offsets from its top.
_TILE_SAMPLE_ROWS = declare_parameter("images.tile_sample_rows", (0, 4, 8, 11, 15, 19, 22, 26))
# The maximum distance between the two pixels of a texture difference.
_MAX_LAG_PX = declare_parameter("images.max_lag_px", 5)
_SAMPLES_PER_TILE = len(_TILE_SAMPLE_ROWS) * (TILE_PX - _MAX_LAG_PX)
# About three standard errors of one tile's texture, as a fraction of the noise variance.
_TEXTURE_ERROR_FRACTION = declare_parameter("images.texture_error_fraction", 0.5)
# The minimum gray level of a pixel that counts as clipped.
_CLIPPED_LEVEL = declare_parameter("images.clipped_level", 254)
# The maximum standard deviation that is attributed to the sensor, in gray levels.
_MAX_SENSOR_NOISE_STD = declare_parameter("images.max_sensor_noise_std", 8)
# A frame whose ratio of texture variance to noise variance is below this is featureless.
_MIN_TEXTURE_TO_NOISE_RATIO = declare_parameter("images.min_texture_to_noise_ratio", 0.15)
# The approximate number of cell rows in which the sharpness of the metal's edges is measured.
_EDGE_SAMPLE_ROW_COUNT = declare_parameter("images.edge_sample_row_count", 16)
# The length of an edge profile on each side of the edge.
_EDGE_PROFILE_RADIUS_PX = declare_parameter("images.edge_profile_radius_px", 16)


@dataclass(frozen=True, slots=True, eq=False)
class TileStatistics:
    """The image quality statistics of one frame, on a grid of (rows, columns) tiles.

    Attributes:
        features: (4, rows, columns), indexed by the `FEATURE_` constants. Each texture is the upper
            bound that the noise allows.
        metal_mask: (rows, columns) mask of the tiles that lie entirely within the ROI.
        level_ranges: (4, rows, columns) gray levels of each tile's metal: the darkest pixel, the
            darkest cell, the mean and the brightest pixel.
        hashes: (rows, columns) content hashes, which match between frames only where the pixels do.
            The hash is 0 for a tile whose rows are all identical.
        median_features: (5,) medians over the metal: the four features, then the variance between
            consecutive tiles in the direction of travel. NaN if there is no metal tile.
        fault_masks: Masks of the tiles that this frame alone shows to be clipped, blank or unlit.
        edge_sharpness: The fraction of the gray level step at the metal's side edges that falls
            between two adjacent pixels. It is 0 if no edge is in view.
        is_backlit: Whether the surround is brighter than the metal.
        has_white_sides: Whether white sides were treated as a backlight that the recipe does not
            declare.
    """

    features: FloatArray
    metal_mask: BoolArray
    level_ranges: GrayImage
    hashes: NDArray[np.uint32]
    median_features: FloatArray
    fault_masks: dict[FrameStatus, BoolArray]
    edge_sharpness: float
    is_backlit: bool
    has_white_sides: bool

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = (
            self.features,
            self.metal_mask,
            self.level_ranges,
            self.hashes,
            self.median_features,
        )
        other_fields = self.fault_masks, self.edge_sharpness, self.is_backlit, self.has_white_sides
        return _unpickle_statistics, (list(map(pack_array, arrays)), *other_fields)

    @property
    def noise_level(self) -> float:
        """The metal's pixel-to-pixel standard deviation in gray levels. NaN with no metal tile."""
        return math.sqrt(self.median_features[FEATURE_FINE_DETAIL]) * float(
            self.median_features[FEATURE_LEVEL]
        )

    @property
    def roughness(self) -> float:
        """The standard deviation of defect-free metal, as a fraction of its mean gray level."""
        variance = (
            self.median_features[FEATURE_FINE_DETAIL] + self.median_features[FEATURE_TEXTURE] / 2
        )
        return float(np.sqrt(variance)) if variance > 0 else 0


def _unpickle_statistics(
    packed_arrays: list[tuple[Any, ...]], *other_fields: Any
) -> TileStatistics:
    return TileStatistics(*[unpack_array(*array) for array in packed_arrays] + list(other_fields))


def measure_tiles(image: GrayImage, region: Region, settings: RegionSettings) -> TileStatistics:
    """Compute the tile statistics of an image.

    Args:
        image: (H, W) working image. If a side is shorter than `TILE_PX`, it has no metal tile.
        region: The image's ROI, which must still have its `cell_levels`.
        settings: The settings with which `region` was found.
    """
    shape = tuple(-(-side // TILE_PX) for side in image.shape)
    features, masks = np.zeros((4, *shape), np.float32), np.zeros((3, *shape), bool)
    hashes, median_features = np.zeros(shape, np.uint32), np.full(5, np.nan, np.float32)
    metal_mask, clipped_mask, blank_mask = masks
    edge_sharpness, level_ranges = 0.0, np.zeros((4, *shape), np.uint8)
    metal_fractions = np.zeros(shape, np.float32)
    assert region.cell_levels is not None
    _reduce_cells(
        to_read_only(region.cell_levels),
        to_read_only(region.cell_mask),
        level_ranges,
        metal_fractions,
        features[FEATURE_LEVEL],
    )
    if min(image.shape) >= TILE_PX:
        _measure_texture(
            to_read_only(image), metal_fractions, level_ranges[3], features, masks, hashes
        )
        _fill_median_features(features, metal_mask, median_features)
        _add_noise_margin(features, metal_mask)
        edge_sharpness = _measure_edge_sharpness(
            to_read_only(image), to_read_only(region.edge_columns)
        )
    fault_masks = {FrameStatus.CLIPPED: clipped_mask, FrameStatus.BLANK: blank_mask}
    # A covered lens produces pure noise without edges, at a level that the belt could have.
    is_dim = median_features[FEATURE_LEVEL] <= settings.max_surround_level
    if (
        is_dim
        and not edge_sharpness
        and median_features[FEATURE_TEXTURE] + median_features[4]
        < _MIN_TEXTURE_TO_NOISE_RATIO * median_features[FEATURE_FINE_DETAIL]
    ):
        fault_masks[FrameStatus.UNLIT] = metal_mask
    fault_masks = {status: mask for status, mask in fault_masks.items() if mask.any()}
    has_white_sides = region.is_backlit and settings.surround != "bright"
    return TileStatistics(
        features,
        metal_mask,
        level_ranges,
        hashes,
        median_features,
        fault_masks,
        edge_sharpness,
        region.is_backlit,
        has_white_sides,
    )


def compute_column_features(tiles: TileStatistics) -> FloatArray:
    """Return the lower quartile, which is robust to defects, of each feature per column of `tiles`.

    The result has shape (4, columns), and is NaN in a column without a metal tile.
    """
    return compute_nan_quantile(
        np.where(tiles.metal_mask, tiles.features, np.nan).swapaxes(0, 1), 0.25
    )


def compute_nan_quantile(values: FloatArray, quantile: float) -> FloatArray:
    """Return the `quantile` (0 to 1) of `values` along the first axis as float32, ignoring NaN.

    This is a faster `np.nanquantile(values, quantile, axis=0, method="lower")`.
    """
    return cast(
        FloatArray,
        _select_column_quantiles(
            np.ascontiguousarray(np.sort(values, axis=0), np.float32).reshape(len(values), -1),
            quantile,
        ).reshape(values.shape[1:]),
    )


def dilate_tile_mask(mask: BoolArray) -> BoolArray:
    """Return `mask` dilated by one tile, including diagonally."""
    return cv2.dilate(mask.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)


@jit_compile
def _select_column_quantiles(sorted_values: FloatArray, quantile: float) -> FloatArray:
    """Select from each sorted column. NaN sorts last, and under fastmath is tested by its bits."""
    selected_values, bits = sorted_values[0].copy(), sorted_values.view(np.uint32)
    for column in range(len(selected_values)):
        last_index = len(sorted_values) - 1
        while last_index and bits[last_index, column] & 0x7FFFFFFF > 0x7F800000:
            last_index -= 1
        selected_values[column] = sorted_values[int(last_index * quantile), column]
    return selected_values


@jit_compile
def _reduce_cells(
    cell_levels: GrayImage,
    cell_mask: GrayImage,
    level_ranges: GrayImage,
    metal_fractions: FloatArray,
    mean_levels: FloatArray,
) -> None:
    """Fill `level_ranges`, `metal_fractions` and `mean_levels`. The last includes the surround."""
    side, (height, width) = TILE_PX // CELL_PX, cell_mask.shape
    column_min, column_min_mean, column_max = (
        np.empty(width, np.uint8),
        np.empty(width, np.uint8),
        np.empty(width, np.uint8),
    )
    sums = np.empty((3, width), np.uint16)
    column_sum, column_metal_sum, column_metal_count = sums[0], sums[1], sums[2]
    for row in range(len(metal_fractions)):
        column_min[:], column_min_mean[:], column_max[:], sums[:] = 255, 255, 0, 0
        top = max(min(row * side, height - side), 0)
        for y in range(top, min(top + side, height)):
            is_metal, cell_min, cell_mean, cell_max = (
                cell_mask[y],
                cell_levels[0, y],
                cell_levels[1, y],
                cell_levels[2, y],
            )
            for x in range(width):
                column_min[x] = min(
                    column_min[x], np.uint8(cell_min[x] | np.uint8(is_metal[x] - 1))
                )
            for x in range(width):
                column_min_mean[x] = min(
                    column_min_mean[x], np.uint8(cell_mean[x] | np.uint8(is_metal[x] - 1))
                )
            for x in range(width):
                column_max[x] = max(column_max[x], np.uint8(cell_max[x] * is_metal[x]))
            for x in range(width):
                column_sum[x] += cell_mean[x]
            for x in range(width):
                column_metal_sum[x] += np.uint8(cell_mean[x] * is_metal[x])
            for x in range(width):
                column_metal_count[x] += is_metal[x]
        for column in range(metal_fractions.shape[1]):
            left = max(min(column * side, width - side), 0)
            min_pixel, min_cell, max_pixel, tile_sum, metal_sum, metal_count = 255, 255, 0, 0, 0, 0
            for x in range(np.uint64(left), np.uint64(min(left + side, width))):
                min_pixel, min_cell = (
                    min(min_pixel, column_min[x]),
                    min(min_cell, column_min_mean[x]),
                )
                max_pixel, tile_sum = max(max_pixel, column_max[x]), tile_sum + column_sum[x]
                metal_sum, metal_count = (
                    metal_sum + column_metal_sum[x],
                    metal_count + column_metal_count[x],
                )
            level_ranges[0, row, column], level_ranges[1, row, column] = min_pixel, min_cell
            level_ranges[2, row, column], level_ranges[3, row, column] = (
                metal_sum // max(metal_count, 1),
                max_pixel,
            )
            metal_fractions[row, column], mean_levels[row, column] = (
                metal_count / side**2,
                tile_sum / side**2,
            )


@jit_compile
def _measure_texture(
    image: GrayImage,
    metal_fractions: FloatArray,
    max_levels: GrayImage,
    features: FloatArray,
    masks: Any,
    hashes: Any,
) -> None:
    """Fill the variances in `features`, the metal, clipped and blank `masks`, and `hashes`.

    Differences at lags of 2 to 5 pixels contain texture and noise. The mixed difference within a
    2 x 2 block contains only noise.
    """
    height, width = image.shape
    sums = np.empty((3, width), np.int32)
    noise_squares, y_squares, x_squares = sums[0], sums[1], sums[2]
    for row in range(features.shape[1]):
        top = min(row * TILE_PX, height - TILE_PX)
        sums[:] = 0
        for i in range(len(_TILE_SAMPLE_ROWS)):
            y, lag = top + _TILE_SAMPLE_ROWS[i], 2 + i % 4
            pixels, below, y_lagged, x_lagged = (
                image[y],
                image[y + 1],
                image[y + lag],
                image[y, lag:],
            )
            right, diagonal = pixels[1:], below[1:]
            for x in range(width - _MAX_LAG_PX):
                difference = np.int32(np.int32(pixels[x]) - right[x] - below[x] + diagonal[x])
                noise_squares[x] += np.int32(difference * difference)
            for x in range(width - _MAX_LAG_PX):
                difference = np.int32(np.int32(pixels[x]) - y_lagged[x])
                y_squares[x] += np.int32(difference * difference)
            for x in range(width - _MAX_LAG_PX):
                difference = np.int32(np.int32(pixels[x]) - x_lagged[x])
                x_squares[x] += np.int32(difference * difference)
        for column in range(features.shape[2]):
            left = min(column * TILE_PX, width - TILE_PX)
            noise_sum = y_sum = x_sum = clipped_count = 0
            for x in range(np.uint64(left), np.uint64(left + TILE_PX - _MAX_LAG_PX)):
                noise_sum, y_sum, x_sum = (
                    noise_sum + noise_squares[x],
                    y_sum + y_squares[x],
                    x_sum + x_squares[x],
                )
            mean, metal_fraction = (
                features[FEATURE_LEVEL, row, column],
                metal_fractions[row, column],
            )
            scale = 1 / (_SAMPLES_PER_TILE * max(mean, 1) ** 2)
            features[FEATURE_FINE_DETAIL, row, column] = noise_sum / 4 * scale
            features[FEATURE_TEXTURE_Y, row, column] = (y_sum / 2 - noise_sum / 4) * scale
            features[FEATURE_TEXTURE, row, column] = (y_sum + x_sum - noise_sum) / 2 * scale
            masks[0, row, column] = metal_fraction == 1
            if (
                metal_fraction > 0.5
                and mean > _CLIPPED_LEVEL / 2
                and max_levels[row, column] >= _CLIPPED_LEVEL
            ):
                clipped_count = int(
                    (image[top : top + TILE_PX : 4, left : left + TILE_PX] >= _CLIPPED_LEVEL).sum()
                )
            masks[1, row, column] = clipped_count > 0.75 * TILE_PX * TILE_PX / 4
            masks[2, row, column] = metal_fraction > 0.5 and min(y_sum, x_sum) == 0
            hash_value = ((noise_sum * 8191 + y_sum) * 8191 + x_sum) * 8191 + int(mean * 64)
            hashes[row, column] = hash_value % 0xFFFFFFFB + 1 if y_sum else 0


@jit_compile
def _fill_median_features(
    features: FloatArray, metal_mask: Any, median_features: FloatArray
) -> None:
    """Write the medians over a subsample of metal tiles into `median_features`.

    Elements 0 to 3 are those of `features`. Element 4 is the relative level variance between
    vertically adjacent tiles. An element with no samples is left unchanged.
    """
    samples, tile_count, pair_count = np.empty((5, metal_mask.size), np.float32), 0, 0
    stride = 1 + metal_mask.size // 300  # a few hundred tiles are sufficient for a median
    for row in range(metal_mask.shape[0]):
        for column in range(row % stride, metal_mask.shape[1], stride):
            if metal_mask[row, column]:
                for feature in range(4):
                    samples[feature, tile_count] = features[feature, row, column]
                tile_count += 1
                # The illumination is constant in the direction of travel, so it adds no variance.
                if row and metal_mask[row - 1, column]:
                    level, previous_level = (
                        features[FEATURE_LEVEL, row, column],
                        features[FEATURE_LEVEL, row - 1, column],
                    )
                    samples[4, pair_count] = ((level - previous_level) / max(level, 1)) ** 2 / 2
                    pair_count += 1
    for feature in range(5):
        if sample_count := tile_count if feature < 4 else pair_count:
            median_features[feature] = max(select_median(samples[feature][:sample_count]), 0)


@jit_compile
def _add_noise_margin(features: FloatArray, metal_mask: Any) -> None:
    """Set each texture to the lower of two upper bounds: the tile's, and its 3 x 3 block's."""
    estimates, (row_count, column_count) = features.copy(), metal_mask.shape
    # Pixel-scale texture is measured as noise, so the sensor noise comes from the low-noise tiles.
    noise_variances = (estimates[FEATURE_FINE_DETAIL] * estimates[FEATURE_LEVEL] ** 2).ravel()[
        metal_mask.ravel()
    ]
    samples = noise_variances[:: 1 + len(noise_variances) // 100].copy()
    sensor_variance = (
        1.5 * select_by_rank(samples, min(len(noise_variances), 50) // 5)
        if len(noise_variances)
        else 0
    )
    sensor_variance = min(sensor_variance, _MAX_SENSOR_NOISE_STD**2)
    for row in range(row_count):
        for column in range(column_count):
            fine_texture = max(
                estimates[FEATURE_FINE_DETAIL, row, column]
                - sensor_variance / max(estimates[FEATURE_LEVEL, row, column], 1) ** 2,
                0,
            )
            estimates[FEATURE_TEXTURE_Y, row, column] += fine_texture
            estimates[FEATURE_TEXTURE, row, column] += 2 * fine_texture
    for row in range(row_count):
        for column in range(column_count):
            noise_sum = texture_y_sum = texture_sum = tile_count = 0.0
            for y in range(max(row - 1, 0), min(row + 2, row_count)):
                for x in range(max(column - 1, 0), min(column + 2, column_count)):
                    if metal_mask[y, x]:
                        noise_sum, tile_count = (
                            noise_sum + estimates[FEATURE_FINE_DETAIL, y, x],
                            tile_count + 1,
                        )
                        texture_y_sum, texture_sum = (
                            texture_y_sum + estimates[FEATURE_TEXTURE_Y, y, x],
                            texture_sum + estimates[FEATURE_TEXTURE, y, x],
                        )
            if tile_count:
                tile_margin, block_margin = (
                    _TEXTURE_ERROR_FRACTION * estimates[FEATURE_FINE_DETAIL, row, column],
                    _TEXTURE_ERROR_FRACTION * noise_sum / tile_count**1.5,
                )
                features[FEATURE_TEXTURE_Y, row, column] = max(
                    min(
                        estimates[FEATURE_TEXTURE_Y, row, column] + tile_margin,
                        texture_y_sum / tile_count + block_margin,
                    ),
                    0,
                )
                features[FEATURE_TEXTURE, row, column] = max(
                    min(
                        estimates[FEATURE_TEXTURE, row, column] + 1.5 * tile_margin,
                        texture_sum / tile_count + 1.5 * block_margin,
                    ),
                    0,
                )


@jit_compile
def _measure_edge_sharpness(image: GrayImage, edge_columns: Any) -> float:
    """Return the median, over sampled cell rows, of an edge profile's largest step over its range.

    Each profile is summed over the pixel rows of its cell, to reduce noise.
    """
    height, width = image.shape
    step_fractions, profile_count = np.empty(2 * len(edge_columns), np.float32), 0
    profile = np.empty(2 * _EDGE_PROFILE_RADIUS_PX, np.int32)
    for row in range(0, height // CELL_PX, max(len(edge_columns) // _EDGE_SAMPLE_ROW_COUNT, 1)):
        for side in range(2):
            edge_x = edge_columns[row, side] * CELL_PX
            if not (edge_columns[row, 1] and 0 < edge_x < width):
                continue
            profile[:] = 0
            for y in range(row * CELL_PX, row * CELL_PX + CELL_PX):
                for i in range(len(profile)):
                    profile[i] += image[
                        y, min(max(edge_x - _EDGE_PROFILE_RADIUS_PX + i, 0), width - 1)
                    ]
            max_step, min_level, max_level = 0, profile[0], profile[0]
            for i in range(1, len(profile)):
                max_step = max(max_step, abs(profile[i] - profile[i - 1]))
                min_level, max_level = min(min_level, profile[i]), max(max_level, profile[i])
            step_fractions[profile_count], profile_count = (
                max_step / max(max_level - min_level, 1),
                profile_count + 1,
            )
    return select_median(step_fractions[:profile_count]) if profile_count else 0.0
