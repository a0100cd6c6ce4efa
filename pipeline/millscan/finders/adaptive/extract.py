"""The extract stage: running every search, scoring its components, and merging those that touch."""

from functools import cache
from typing import Any

import numpy as np

from millscan.config.recipe import Recipe
from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.parameters import declare_parameter
from millscan.finders import columns
from millscan.finders.adaptive.component_merging import merge_touching_components
from millscan.finders.adaptive.edges import ILLUMINATION_CELL_PX
from millscan.finders.adaptive.region_growing import ComponentPoints
from millscan.finders.adaptive.searches import SearchPyramid
from millscan.finders.adaptive.texture import BAND_HEIGHT_PX
from millscan.finders.adaptive.tuning import TUNINGS, AdaptiveTuning
from millscan.images.cells import CELL_PX
from millscan.images.region import Region

# Up to this multiple of `max_regions` is kept, because weak regions can still form a cluster.
_REGION_LIMIT_FACTOR = declare_parameter("adaptive.region_limit_factor", 10)


def extract_adaptive_regions(
    image: GrayImage, region: Region, recipe: Recipe, *, include_edges: bool
) -> tuple[FloatArray, int]:
    """Run the searches of the recipe's tuning on one frame.

    Args:
        image: (H, W) working image.
        region: The ROI.
        recipe: Supplies the tuning, the thresholds and `max_regions`.
        include_edges: Whether to search for edge notches too.

    Returns:
        An (N, COLUMN_COUNT) region table, and the number of regions that reach the lowest
        `min_strength` without merging. If that number exceeds `max_regions`, the table has only
        the `max_regions` strongest.
    """
    settings, tuning = recipe.adaptive, TUNINGS[recipe.adaptive.tuning]
    pyramid = SearchPyramid(image, region, recipe.region.margin_px)
    regions = build_regions(
        *find_components(pyramid, tuning, include_edges=include_edges), image.shape, tuning
    )
    min_threshold = min(threshold for _, threshold in settings.min_strength)
    strong_count = int(np.count_nonzero(regions[:, columns.STRENGTH] >= min_threshold))
    limit = recipe.max_regions * (1 if strong_count > recipe.max_regions else _REGION_LIMIT_FACTOR)
    if len(regions) > limit:
        regions = regions[np.argsort(-regions[:, columns.STRENGTH], kind="stable")[:limit]]
    return regions, strong_count


def find_components(
    pyramid: SearchPyramid, tuning: AdaptiveTuning, *, include_edges: bool
) -> tuple[FloatArray, Any, ComponentPoints]:
    """Run each search of `tuning` on `pyramid`, the edge search only if `include_edges`.

    Returns:
        An unscored (N, COLUMN_COUNT) component table, with boxes in working pixels and
        `MEAN_RESPONSE` as a fraction of the illumination; the (N,) index of each component's search
        in `tuning.searches`; and the points, at their search's scale, sorted by component index.
    """
    tables, point_arrays = (
        [np.empty((0, columns.COLUMN_COUNT), np.float32)],
        [np.empty((0, 3), np.int32)],
    )
    search_indices: list[int] = []
    for index, search in enumerate(tuning.searches):
        for table, search_points in (
            pyramid.run_search(search) if include_edges or search.kind != columns.KIND_EDGE else ()
        ):
            table[:, :4] *= search.scale
            search_points[:, 0] += len(search_indices)
            tables.append(table)
            point_arrays.append(search_points)
            search_indices += [index] * len(table)
    components, points = np.concatenate(tables), np.concatenate(point_arrays)
    x, y = ((components[:, :2] + components[:, 2:4]) // (2 * ILLUMINATION_CELL_PX)).astype(int).T
    components[:, columns.MEAN_RESPONSE] /= pyramid.illumination[
        y.clip(max=len(pyramid.illumination) - 1), x.clip(max=pyramid.illumination.shape[1] - 1)
    ]
    return (
        components,
        np.array(search_indices, int),
        points[np.argsort(points[:, 0], kind="stable")],
    )


def build_regions(
    raw_components: FloatArray,
    search_indices: Any,
    points: ComponentPoints,
    image_shape: tuple[int, ...],
    tuning: AdaptiveTuning,
) -> FloatArray:
    """Score the components, merge those that touch, and return an (M, COLUMN_COUNT) region table.

    Args:
        raw_components: The unscored table from `find_components`. It is not modified.
        search_indices: (N,) index of each component's search in `tuning.searches`.
        points: The components' points, sorted by component index.
        image_shape: (H, W) of the working image.
        tuning: The strength weights and merge thresholds.
    """
    components, parameters = (
        _score_components(raw_components, search_indices, image_shape, tuning),
        tuning.merge_parameters,
    )
    strength, contrast = components[:, columns.STRENGTH], components[:, columns.CONTRAST]
    strength[strength < parameters.min_component_strength] = 0
    # Contrast times integrated contrast peaks at the scale that matches an anomaly's size, so the
    # component from that scale is processed first.
    priority = (
        components[:, columns.INTEGRATED_CONTRAST]
        * contrast
        * strength**parameters.rank_strength_exponent
        / components[:, columns.SCALE] ** 0.2
    )
    order = np.argsort(-priority, kind="stable")[: np.count_nonzero(priority)]
    point_offsets = np.searchsorted(points[:, 0], np.arange(len(components) + 1))
    owner_map = np.full([length // CELL_PX + 1 for length in image_shape], -1, np.int32)
    merge_touching_components(
        components,
        order,
        points,
        point_offsets,
        owner_map,
        contrast * strength ** np.float32(parameters.salience_strength_exponent),
        parameters,
    )
    return components[components[:, columns.STRENGTH] > 0]


def _score_components(
    raw_components: FloatArray,
    search_indices: Any,
    image_shape: tuple[int, ...],
    tuning: AdaptiveTuning,
) -> FloatArray:
    """Return a scored copy of `raw_components`.

    A strength is a product of powers of the features, each divided by a typical value.
    """
    coefficients = _build_coefficient_table(tuning)[search_indices]
    kind, scale, threshold, bright_divisor = coefficients[:, :4].T
    features = raw_components[:, columns.SNR : columns.SHARPNESS + 1] / np.array(
        [2.5, 0.15, 8, 0.35], np.float32
    )
    strength = (features ** coefficients[:, 4:]).prod(axis=1) / threshold
    strength[raw_components[:, columns.POLARITY] > 0] /= bright_divisor[
        raw_components[:, columns.POLARITY] > 0
    ]
    # A patch that touches the frame's border may be only illumination falloff.
    is_border_patch = (kind == columns.KIND_PATCH)[:, None] & (
        (raw_components[:, :2] <= 0) | (raw_components[:, 2:4] >= image_shape[::-1])
    )
    strength *= np.where(is_border_patch, tuning.border_patch_factors, 1).prod(axis=1)
    components = raw_components.copy()
    components[:, columns.KIND_STRENGTHS_START :] = 0
    kind_column = (
        columns.KIND_STRENGTHS_START
        + 2 * kind.astype(int)
        + (raw_components[:, columns.POLARITY] > 0)
    )
    components[np.arange(len(components)), kind_column] = strength
    components[:, columns.STRENGTH], components[:, columns.KIND], components[:, columns.SCALE] = (
        strength,
        kind,
        scale,
    )
    components[:, columns.INTEGRATED_CONTRAST] = (
        raw_components[:, columns.MEAN_RESPONSE]
        * raw_components[:, columns.POINT_COUNT]
        * scale**2
        * np.where(kind == columns.KIND_LINE, 0.8 * BAND_HEIGHT_PX, 1)
    )
    return components


@cache
def _build_coefficient_table(tuning: AdaptiveTuning) -> FloatArray:
    """Return a row for each search: its kind, scale, strength threshold and `StrengthWeights`."""
    rows = [
        (search.kind, search.scale, search.strength_threshold, *tuning.weights[min(search.kind, 3)])
        for search in tuning.searches
    ]
    return np.array(rows, np.float32)
