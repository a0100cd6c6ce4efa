"""Detection of gross damage: holes, breaks, long scratches, and anomalies in the metal's margin.

This finder needs no training and runs alongside the others, so that a model that was never trained
on a break cannot pass one. Its sensitivity is deliberately low. A contrast in this module is the
natural logarithm of a ratio of gray levels.
"""

import math
from dataclasses import replace
from typing import Any, cast

import cv2
import numpy as np

from millscan.config.recipe import Recipe
from millscan.core.arrays import BoxArray, GrayImage, jit_compile, to_read_only
from millscan.core.boxes import compute_box_areas, compute_intersection_areas, is_half_covered
from millscan.core.finds import GROSS_DAMAGE_DOUBT, Extraction, Finds
from millscan.core.parameters import declare_parameter
from millscan.finders.adaptive.edges import ILLUMINATION_CELL_PX, find_edge_notches
from millscan.finders.adaptive.network_fusion import has_second_opinion
from millscan.finders.base import Finder, MergeContext
from millscan.images.cells import CELL_PX, compute_cell_levels
from millscan.images.region import Region, compute_row_extents
from millscan.images.tile_statistics import TILE_PX, TileStatistics

_Candidate = tuple[int, int, int, int, float]  # x0, y0, x1, y1 in cells, and the strength

# The contrast thresholds on smooth metal. Roughness raises them.
_MIN_LINE_CONTRAST = declare_parameter("damage.min_line_contrast", 0.22)
_MIN_MARGIN_CONTRAST = declare_parameter("damage.min_margin_contrast", 0.35)
_MIN_HOLE_CONTRAST = declare_parameter("damage.min_hole_contrast", 0.69)  # half the metal's level
# A line's contrast must also reach this multiple of the frame's roughness.
_ROUGHNESS_FACTOR = declare_parameter("damage.roughness_factor", 5)
# It must also reach this multiple of the texture's contrast within `_TEXTURE_RADIUS_CELLS` of it.
_TEXTURE_FACTOR = declare_parameter("damage.texture_factor", 2.5)
_TEXTURE_RADIUS_CELLS = declare_parameter("damage.texture_radius_cells", 12)
_MIN_LINE_LENGTH_CELLS = declare_parameter("damage.min_line_length_cells", 24)
_MAX_LINE_WIDTH_CELLS = declare_parameter("damage.max_line_width_cells", 9)
# An anomaly in the margin must have metal within this distance on two opposite sides.
_MAX_METAL_DISTANCE_PX = declare_parameter("damage.max_metal_distance_px", 9)
# The minimum number of sampled pixels in such an anomaly.
_MIN_MARGIN_SAMPLE_COUNT = declare_parameter("damage.min_margin_sample_count", 2)
# The minimum length of the shorter side of a notch.
_MIN_NOTCH_SIZE_CELLS = declare_parameter("damage.min_notch_size_cells", 4)
# The width of the rim that is left to the network, as a fraction of a disc's radius.
_DISC_RIM_FRACTION = declare_parameter("damage.disc_rim_fraction", 0.25)
# The flag of a tile that may contain a hole. One that may contain a line has 1, and any other 0.
_HOLE_TILE_FLAG = declare_parameter("damage.hole_tile_flag", 2)
# With more windows than this, it is faster to search the whole frame.
_MAX_WINDOW_COUNT = declare_parameter("damage.max_window_count", 8)
# Gray levels that are added to both terms of a ratio, so that noise in dark areas has low contrast.
_LEVEL_OFFSET = declare_parameter("damage.level_offset", 4)


class DamageFinder(Finder):
    """The gross-damage finder. It runs in the merge stage, where it can skip earlier detections."""

    parameter_groups = ("damage", "edges")
    emits_unclassified = False  # the ensemble labels its detections

    def extract_candidates(self, image: GrayImage, region: Region) -> Extraction:
        """Return an empty extraction: this finder does all its work in `merge_candidates`."""
        return Extraction()

    def merge_candidates(
        self, extraction: Extraction, context: MergeContext, earlier_finds: Finds | None
    ) -> Finds | None:
        """Detect gross damage, given the undismissed `earlier_finds` as known boxes.

        Each detection gets `GROSS_DAMAGE_DOUBT`. Returns None without tile statistics.
        """
        if context.tile_statistics is None:
            return None
        known_boxes = (
            earlier_finds.xyxy[~earlier_finds.dismissed]
            if earlier_finds
            else np.empty((0, 4), np.int32)
        )
        include_outline = "outline" in self.settings
        region, recipe = context.region, self.recipe
        has_network = not include_outline and has_second_opinion(context.image, recipe)
        if has_network and (radius := region.compute_disc_radius()):
            # A disc's rim and its shadow would be false positives. The network inspects them.
            edge_distance = cv2.distanceTransform(region.cell_mask, cv2.DIST_L2, 3)
            region = replace(
                region, cell_mask=np.asarray(edge_distance > _DISC_RIM_FRACTION * radius, np.uint8)
            )
            adaptive = recipe.adaptive.model_copy(update={"edges": False})
            recipe = recipe.model_copy(update={"adaptive": adaptive})
        if finds := find_damage(
            context.image, region, context.tile_statistics, recipe, known_boxes, include_outline
        ):
            finds.doubts[:] = GROSS_DAMAGE_DOUBT
        return finds


FINDER = DamageFinder


def find_damage(
    image: GrayImage,
    region: Region,
    tile_statistics: TileStatistics,
    recipe: Recipe,
    known_boxes: BoxArray,
    include_outline: bool = False,
) -> Finds | None:
    """Return the gross damage in one frame, largest box first, or None if there is none.

    Args:
        image: (H, W) working image.
        region: The ROI.
        tile_statistics: The statistics of `image`, from which the areas to search are selected.
        recipe: Supplies `damage.min_strength`, `max_regions` and `region.margin_px`. The margin and
            the outline are searched only if `adaptive.edges` is set.
        known_boxes: (N, 4) boxes of earlier detections. Damage that they half cover is dropped,
            except in the margin, where it is returned with `is_nested` set.
        include_outline: Also search for notches and broken corners, as the adaptive finder does.
    """
    line_contrast = max(_MIN_LINE_CONTRAST, _ROUGHNESS_FACTOR * tile_statistics.roughness)
    hole_contrast = max(_MIN_HOLE_CONTRAST, 1.5 * line_contrast)
    tile_levels, tile_flags = np.empty((2, *tile_statistics.metal_mask.shape), np.uint8)
    _flag_candidate_tiles(
        to_read_only(tile_statistics.level_ranges),
        math.exp(line_contrast),
        math.exp(hole_contrast),
        tile_levels,
        tile_flags,
    )
    candidates = [
        candidate
        for window in _select_search_windows(tile_flags, known_boxes)
        for candidate in _search_window(image, region, window, line_contrast, hole_contrast)
    ]
    if include_outline and recipe.adaptive.edges and region.metal_fraction < 1:
        candidates += _search_outline(image, region, tile_levels, recipe.region.margin_px)
    margin_start_index = len(candidates)
    if recipe.adaptive.edges and region.metal_fraction < 1:
        margin_contrast = max(_MIN_MARGIN_CONTRAST, line_contrast)
        candidates += _search_margin(
            image, region, tile_levels, margin_contrast, recipe.region.margin_px
        )
    if not candidates:
        return None
    table = np.array(candidates)
    finds = Finds.of(np.minimum(table[:, :4] * CELL_PX, image.shape[::-1] * 2), table[:, 4])
    finds.is_nested = is_half_covered(finds.xyxy, known_boxes)
    keep_mask = (~finds.is_nested | (np.arange(len(finds)) >= margin_start_index)) & (
        finds.strength >= recipe.damage.min_strength
    )
    order = np.flatnonzero(keep_mask)[
        np.argsort(-compute_box_areas(finds.xyxy[keep_mask]), kind="stable")
    ]
    finds = finds.filter_rows(order[: recipe.max_regions + 1])
    if len(finds) > recipe.max_regions:  # returned unmerged, so that the count shows the overload
        return finds
    # A break is detected as both a line and a hole, so drop a box that lies within a larger one.
    is_contained = (
        np.tril(compute_intersection_areas(finds.xyxy, finds.xyxy), -1)
        >= 0.8 * compute_box_areas(finds.xyxy)[:, None]
    )
    return finds.filter_rows(np.count_nonzero(is_contained, axis=1) == 0) if len(finds) else None


def _select_search_windows(
    tile_flags: GrayImage, known_boxes: BoxArray
) -> list[tuple[slice, slice]]:
    """Return row and column slices, in cells, around flagged tiles that no known box explains."""
    unexplained_flags = tile_flags.copy()
    # A defect also flags the adjacent tiles, because it shifts their local mean level.
    for x0, y0, x1, y1 in (known_boxes // TILE_PX).tolist():
        unexplained_flags[max(y0 - 1, 0) : y1 + 2, max(x0 - 1, 0) : x1 + 2] = 0
    windows, cells_per_tile = [], TILE_PX // CELL_PX
    for x0, y0, x1, y1 in _find_component_boxes(tile_flags) if unexplained_flags.any() else ():
        is_long = max(x1 - x0, y1 - y0) * TILE_PX >= _MIN_LINE_LENGTH_CELLS * CELL_PX
        if unexplained_flags[y0:y1, x0:x1].max() >= (1 if is_long else _HOLE_TILE_FLAG):
            rows = slice(max(y0 - 1, 0) * cells_per_tile, (y1 + 1) * cells_per_tile)
            windows.append(
                (rows, slice(max(x0 - 1, 0) * cells_per_tile, (x1 + 1) * cells_per_tile))
            )
    return windows if len(windows) <= _MAX_WINDOW_COUNT else [np.s_[0:, 0:]]


def _search_window(
    image: GrayImage,
    region: Region,
    window: tuple[slice, slice],
    line_contrast: float,
    hole_contrast: float,
) -> list[_Candidate]:
    """Return the dark lines, bright lines and holes in `window`, a pair of slices in cells."""
    rows, columns = (
        slice(span.start * CELL_PX, span.stop and span.stop * CELL_PX) for span in window
    )
    min_levels, mean_levels, max_levels = compute_cell_levels(image[rows, columns])
    roi_mask = region.cell_mask[window] * np.uint8(255)
    # For each operation, cells outside the ROI are set to the value that it ignores.
    closed = _apply_morphology(mean_levels & roi_mask, cv2.MORPH_CLOSE, _MAX_LINE_WIDTH_CELLS)
    eroded = (
        _apply_morphology(mean_levels | ~roi_mask, cv2.MORPH_ERODE, _MAX_LINE_WIDTH_CELLS)
        & roi_mask
    )
    opened = _apply_morphology(eroded, cv2.MORPH_DILATE, _MAX_LINE_WIDTH_CELLS)
    local_max = _apply_morphology(opened, cv2.MORPH_DILATE, _MAX_LINE_WIDTH_CELLS)
    lines = _find_contrast_components(
        min_levels, closed, roi_mask, line_contrast, _MIN_LINE_LENGTH_CELLS
    )
    lines += _find_contrast_components(
        opened, max_levels, roi_mask, line_contrast, _MIN_LINE_LENGTH_CELLS
    )
    y, x = window[0].start, window[1].start
    candidates = lines + _find_contrast_components(
        mean_levels, local_max, roi_mask, hole_contrast, 1
    )
    return [(x + x0, y + y0, x + x1, y + y1, strength) for x0, y0, x1, y1, strength in candidates]


def _apply_morphology(image: Any, operation: int, kernel_size: int) -> GrayImage:
    """Apply the `cv2.MORPH_*` `operation` with a square kernel of `kernel_size` pixels."""
    return cast(
        GrayImage, cv2.morphologyEx(image, operation, np.ones((kernel_size, kernel_size), np.uint8))
    )


def _find_contrast_components(
    darker: GrayImage,
    brighter: GrayImage,
    roi_mask: GrayImage,
    min_contrast: float,
    min_length_cells: int,
) -> list[_Candidate]:
    """Return the components of the cells where `darker` is `min_contrast` below `brighter`."""
    max_ratio = math.exp(-min_contrast)
    thresholds = cv2.addWeighted(brighter, max_ratio, brighter, 0, _LEVEL_OFFSET * (max_ratio - 1))
    mask = cv2.bitwise_and(cv2.compare(darker, thresholds, cv2.CMP_LT), roi_mask)
    candidates = []
    for x0, y0, x1, y1 in _find_component_boxes(mask, min_length_cells):
        box = np.s_[y0:y1, x0:x1]
        dark_mean, bright_mean = (
            cv2.mean(levels[box], mask[box])[0] + _LEVEL_OFFSET for levels in (darker, brighter)
        )
        required_contrast = min_contrast
        if min_length_cells > 1:  # an area of strong texture has many such lines side by side
            neighborhood = np.s_[
                max(y0 - _TEXTURE_RADIUS_CELLS, 0) : y1 + _TEXTURE_RADIUS_CELLS,
                max(x0 - _TEXTURE_RADIUS_CELLS, 0) : x1 + _TEXTURE_RADIUS_CELLS,
            ]
            ratios = (brighter[neighborhood] + np.float32(_LEVEL_OFFSET)) / (
                darker[neighborhood] + np.float32(_LEVEL_OFFSET)
            )
            ratios = ratios[roi_mask[neighborhood] > 0]
            upper_quartile = np.partition(ratios, rank := int(0.75 * len(ratios)))[rank]
            required_contrast = max(min_contrast, _TEXTURE_FACTOR * math.log(upper_quartile))
        if (strength := math.log(bright_mean / dark_mean) / required_contrast) >= 1:
            candidates.append((x0, y0, x1, y1, strength))
    return candidates


def _find_component_boxes(mask: Any, min_length: int = 1) -> list[tuple[int, int, int, int]]:
    """Return the boxes of the connected components whose longer side is at least `min_length`."""
    if cv2.countNonZero(mask) < min_length:
        return []
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return [
        (x, y, x + width, y + height)
        for x, y, width, height in map(cv2.boundingRect, contours)
        if max(width, height) >= min_length
    ]


def _search_outline(
    image: GrayImage, region: Region, tile_levels: GrayImage, margin_px: int
) -> list[_Candidate]:
    """Return the notches and broken corners of at least `_MIN_NOTCH_SIZE_CELLS` on each side."""
    image, tile_levels = (~image, ~tile_levels) if region.is_backlit else (image, tile_levels)
    factor = TILE_PX // ILLUMINATION_CELL_PX
    illumination = tile_levels.repeat(factor, axis=0).repeat(factor, axis=1).astype(np.float32)
    candidates = []
    for is_transposed, cell_mask in (
        (False, region.cell_mask),
        (True, cv2.transpose(region.cell_mask)),
    ):
        spans = compute_row_extents(cast(GrayImage, cell_mask))
        for box in find_edge_notches(
            to_read_only(image), illumination, spans, margin_px, is_transposed=is_transposed
        )[:, :4].tolist():
            x0, y0, x1, y1 = (
                int(box[i] // CELL_PX) for i in ((1, 0, 3, 2) if is_transposed else range(4))
            )
            if (size := min(x1 - x0, y1 - y0)) >= _MIN_NOTCH_SIZE_CELLS:
                candidates.append((x0, y0, x1 + 1, y1 + 1, size / _MIN_NOTCH_SIZE_CELLS))
    return candidates


def _search_margin(
    image: GrayImage, region: Region, tile_levels: GrayImage, min_contrast: float, margin_px: int
) -> list[_Candidate]:
    """Return the anomalies between the metal's edge and the ROI, which other searches exclude."""
    dilated_mask = _apply_morphology(
        region.cell_mask, cv2.MORPH_DILATE, 2 * -(-margin_px // CELL_PX) + 1
    )
    margin_mask = cv2.subtract(dilated_mask, region.cell_mask)
    outliers = _find_enclosed_outliers(
        to_read_only(image),
        margin_mask.reshape(-1),
        tile_levels,
        math.exp(min_contrast),
        region.is_backlit,
    )
    if len(outliers) < _MIN_MARGIN_SAMPLE_COUNT:
        return []
    counts, contrast_sums = np.zeros(margin_mask.shape, np.uint8), np.zeros(margin_mask.shape)
    for row, column, contrast in outliers:
        counts[row, column] += 1
        contrast_sums[row, column] += contrast
    candidates = []
    for x0, y0, x1, y1 in _find_component_boxes(counts):
        if (sample_count := int(counts[y0:y1, x0:x1].sum())) >= _MIN_MARGIN_SAMPLE_COUNT:
            candidates.append(
                (
                    x0,
                    y0,
                    x1,
                    y1,
                    max(contrast_sums[y0:y1, x0:x1].sum() / sample_count / min_contrast, 1),
                )
            )
    return candidates


@jit_compile
def _flag_candidate_tiles(
    level_ranges: GrayImage,
    line_ratio: float,
    hole_ratio: float,
    tile_levels: GrayImage,
    tile_flags: GrayImage,
) -> None:
    """Flag the tiles whose extreme gray levels differ enough from those of the surrounding metal.

    Args:
        level_ranges: `TileStatistics.level_ranges`.
        line_ratio: The gray-level ratio above which a tile may contain a line.
        hole_ratio: The gray-level ratio above which a tile may contain a hole.
        tile_levels: Receives the metal's mean level over the 3 x 3 tiles around each tile.
        tile_flags: Receives `_HOLE_TILE_FLAG` for a possible hole, 1 for a possible line, or 0.
    """
    min_levels, min_cell_levels, mean_levels, max_levels = (
        level_ranges[0],
        level_ranges[1],
        level_ranges[2],
        level_ranges[3],
    )
    row_count, column_count = mean_levels.shape
    for row in range(row_count):
        for column in range(column_count):
            local_max = total = count = 0
            for y in range(max(row - 1, 0), min(row + 2, row_count)):
                for x in range(max(column - 1, 0), min(column + 2, column_count)):
                    if max_levels[y, x] >= min_levels[y, x]:  # the tile contains metal
                        local_max = max(local_max, mean_levels[y, x])
                        total, count = total + mean_levels[y, x], count + 1
            tile_levels[row, column] = local_mean = total // max(count, 1)
            is_dark = (
                min_levels[row, column] + _LEVEL_OFFSET
            ) * line_ratio < local_mean + _LEVEL_OFFSET
            is_bright = (
                max_levels[row, column] + _LEVEL_OFFSET > (local_mean + _LEVEL_OFFSET) * line_ratio
            )
            may_be_hole = (
                min_cell_levels[row, column] + _LEVEL_OFFSET
            ) * hole_ratio < local_max + _LEVEL_OFFSET
            tile_flags[row, column] = _HOLE_TILE_FLAG if may_be_hole else int(is_dark or is_bright)


@jit_compile
def _find_enclosed_outliers(
    image: GrayImage, margin_mask: Any, tile_levels: GrayImage, min_ratio: float, is_backlit: bool
) -> list[tuple[int, int, float]]:
    """Return the cell row, cell column and contrast of each outlier pixel enclosed by metal.

    The surround's pixels are outliers too, but have metal on one side only. A pixel's two neighbors
    must also be enclosed outliers, which rejects an edge that is only rough. One pixel is sampled
    from each row and each column of a cell.

    Args:
        image: (H, W) working image.
        margin_mask: The cells to search, flattened in row-major order.
        tile_levels: The metal's local mean level, one value per tile.
        min_ratio: A pixel is an outlier if it differs from that level by more than this factor.
        is_backlit: Whether the surround is brighter than the metal.
    """
    height, width = image.shape
    outliers, column_count, index = [(0, 0, 0.0)][:0], -(-width // CELL_PX), -1
    mask_words = margin_mask[: len(margin_mask) // 8 * 8].view(np.uint64)  # to skip 8 cells at once
    while (index := index + 1) < len(margin_mask):
        if index % 8 == 0 and index // 8 < len(mask_words) and not mask_words[index // 8]:
            index += 7
        if not margin_mask[index]:
            continue
        row, column = divmod(index, column_count)
        level = (
            float(tile_levels[row * CELL_PX // TILE_PX, column * CELL_PX // TILE_PX])
            + _LEVEL_OFFSET
        )
        low, high = level / min_ratio - _LEVEL_OFFSET, level * min_ratio - _LEVEL_OFFSET
        metal_low, metal_high = (
            (low + level - _LEVEL_OFFSET) / 2,
            (high + level - _LEVEL_OFFSET) / 2,
        )
        for y_offset, x_offset in ((0, 1), (1, 3), (2, 0), (3, 2)):
            y, x = row * CELL_PX + y_offset, column * CELL_PX + x_offset
            if not (0 < y < height - 1 and 0 < x < width - 1) or low <= image[y, x] <= high:
                continue
            # An edge often has a specular highlight, and the transition from the surround to it
            # crosses the metal's level. An outlier of that polarity needs a longer run of metal.
            run_length = 1 if (image[y, x] > high) == is_backlit else 3
            for dx, dy in ((1, 0), (0, 1)):
                is_enclosed = True
                for lateral_offset in (0, -1, 1):
                    u, v = x + lateral_offset * dy, y + lateral_offset * dx
                    is_enclosed = is_enclosed and not low <= image[v, u] <= high
                    for sign in (-1, 1):
                        is_enclosed = is_enclosed and _has_metal_run(
                            image, u, v, sign * dx, sign * dy, metal_low, metal_high, run_length
                        )
                if is_enclosed:
                    outliers.append(
                        (row, column, abs(math.log((image[y, x] + _LEVEL_OFFSET) / level)))
                    )
                    break
    return outliers


@jit_compile
def _has_metal_run(
    image: GrayImage, x: int, y: int, dx: int, dy: int, low: float, high: float, run_length: int
) -> bool:
    """Return whether a scan from (x, y) finds `run_length` consecutive levels from `low` to `high`.

    The scan takes up to `_MAX_METAL_DISTANCE_PX` steps of (dx, dy), and stops at the border.
    """
    count = 0
    for _ in range(_MAX_METAL_DISTANCE_PX):
        x, y = x + dx, y + dy
        if not (0 <= x < image.shape[1] and 0 <= y < image.shape[0]):
            return False
        count = count + 1 if low <= image[y, x] <= high else 0
        if count == run_length:
            return True
    return False
