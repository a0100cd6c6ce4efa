"""The merge stage: linking line segments, clustering specks, and suppressing duplicates."""

from typing import Any

import numpy as np

from millscan.config.adaptive import CANDIDATE_KINDS, AdaptiveSettings
from millscan.core.arrays import FloatArray, jit_compile
from millscan.core.parameters import declare_parameter
from millscan.finders.adaptive.component_rows import (
    compute_box_area,
    compute_box_gaps,
    compute_enclosing_size,
    merge_groups,
    propagate_max_strengths,
)
from millscan.finders.adaptive.tuning import TUNINGS, MergeParameters
from millscan.finders.columns import (
    CONTRAST,
    INTEGRATED_CONTRAST,
    KIND,
    KIND_CLUSTER,
    KIND_LINE,
    KIND_STRENGTHS_START,
    POLARITY,
    STRENGTH,
    X0,
    X1,
    Y0,
    Y1,
)
from millscan.finders.union_find import find_root

# Weaker candidates are discarded before the recipe's thresholds are applied.
_MIN_CANDIDATE_STRENGTH = declare_parameter("adaptive.min_candidate_strength", 0.5)
# A region counts as a line if its area is at most this fraction of its box's squared diagonal.
_MAX_LINE_AREA_FRACTION = declare_parameter("adaptive.max_line_area_fraction", 0.15)
# A region that fills this fraction of its box is solid: it accounts for what lies within the box.
_MIN_SOLID_FILL_FRACTION = declare_parameter("adaptive.min_solid_fill_fraction", 0.15)
# A region with this multiple of the surrounding candidate's contrast stays a separate candidate.
_DISTINCT_CONTRAST_RATIO = declare_parameter("adaptive.distinct_contrast_ratio", 2.5)
# The maximum box area of a fragment, as a fraction of that of the candidate that absorbs it.
_MAX_FRAGMENT_AREA_FRACTION = declare_parameter("adaptive.max_fragment_area_fraction", 0.4)
# A solid candidate's halo is a region this close, with at most this fraction of its contrast.
_MAX_HALO_GAP_PX = declare_parameter("adaptive.max_halo_gap_px", 4)
_MAX_HALO_CONTRAST_FRACTION = declare_parameter("adaptive.max_halo_contrast_fraction", 0.25)
# The maximum ratio of two specks' integrated contrasts: a lump beside a cluster of pits stays out.
_MAX_SPECK_RATIO = declare_parameter("adaptive.max_speck_ratio", 30)
# The maximum margin around a box, as a fraction of its longer side.
_MAX_MARGIN_FRACTION = declare_parameter("adaptive.max_margin_fraction", 0.16)


def merge_regions(
    regions: FloatArray, image_shape: tuple[int, ...], settings: AdaptiveSettings
) -> tuple[Any, ...]:
    """Merge regions into candidates, and return those that reach a threshold, from top to bottom.

    Args:
        regions: (N, COLUMN_COUNT) table from `extract_adaptive_regions`.
        image_shape: (H, W) of the working image, to which the boxes are clipped.
        settings: The tuning, thresholds, cluster gap and box margin.

    Returns:
        The (M, 4) boxes with their margins, the (M,) strengths relative to `settings.min_strength`,
        and the (M, len(CANDIDATE_KINDS)) strengths by kind, before division by those thresholds.
    """
    candidates = merge_nearby_regions(
        regions, TUNINGS[settings.tuning].merge_parameters, settings.gap_px
    )
    thresholds = [getattr(settings.min_strength, kind) for kind in CANDIDATE_KINDS]
    candidates[:, STRENGTH] = (candidates[:, KIND_STRENGTHS_START:] / thresholds).max(axis=1)
    candidates = candidates[candidates[:, STRENGTH] >= 1]
    candidates = candidates[np.lexsort((candidates[:, X0], candidates[:, Y0]))]
    longer_sides = (candidates[:, 2:4] - candidates[:, :2]).max(axis=1, keepdims=True)
    margins = np.minimum(settings.margin_px, _MAX_MARGIN_FRACTION * longer_sides).round() * (
        -1,
        -1,
        1,
        1,
    )
    return (
        (candidates[:, :4] + margins).clip(0, image_shape[::-1] * 2),
        candidates[:, STRENGTH],
        candidates[:, KIND_STRENGTHS_START:],
    )


def merge_nearby_regions(
    regions: FloatArray, parameters: MergeParameters, gap_px: float
) -> FloatArray:
    """Link line segments, cluster specks, suppress duplicates, and return the candidate table.

    Args:
        regions: (N, COLUMN_COUNT) region table. It is not modified.
        parameters: The tuning's merge thresholds.
        gap_px: The maximum distance between two linked specks of a cluster, in working pixels.
    """
    regions = regions[np.argsort(regions[:, X0], kind="stable")]
    regions, roots, _ = _group_regions(
        regions,
        parameters,
        max(parameters.max_collinear_gap_px, parameters.max_bend_gap_px),
        link_specks=False,
    )
    regions = regions[roots == np.arange(len(roots))]
    regions = regions[np.argsort(regions[:, X0], kind="stable")]
    clusters, roots, member_counts = _group_regions(regions, parameters, gap_px, link_specks=True)
    # A cluster's strength grows with its number of specks. A speck that is far stronger than the
    # others also stays a separate candidate.
    mean_strengths = np.bincount(roots, regions[:, STRENGTH], len(roots)) / np.maximum(
        member_counts, 1
    )
    clusters[:, STRENGTH] = (
        parameters.cluster_weight
        * mean_strengths
        * member_counts**parameters.cluster_count_exponent
        * (member_counts > 1)
    )
    kind_column = KIND_STRENGTHS_START + 2 * KIND_CLUSTER + (clusters[:, POLARITY] > 0)
    clusters[np.arange(len(clusters)), kind_column] = clusters[:, STRENGTH]
    clusters[:, INTEGRATED_CONTRAST] = clusters[:, CONTRAST] * (
        clusters[:, 2:4] - clusters[:, :2]
    ).prod(axis=1)
    candidates = np.vstack(
        [
            clusters,
            regions[
                regions[:, STRENGTH]
                > parameters.standalone_strength_ratio * clusters[roots, STRENGTH]
            ],
        ]
    )
    candidates = candidates[candidates[:, STRENGTH] >= _MIN_CANDIDATE_STRENGTH]
    candidates = candidates[np.argsort(-candidates[:, STRENGTH], kind="stable")]
    _absorb_fragments(candidates, parameters)
    _suppress_duplicates(candidates, parameters)
    return candidates[candidates[:, STRENGTH] > 0]


def _group_regions(
    regions: FloatArray, parameters: MergeParameters, max_gap_px: float, *, link_specks: bool
) -> tuple[FloatArray, Any, Any]:
    """Group `regions`, which must be sorted by X0, into clusters if `link_specks`, or else lines.

    Returns:
        A table in which each representative's row describes its group, the index of each region's
        representative, and the member counts by representative.
    """
    groups, roots = regions.copy(), np.arange(len(regions))
    _link_pairs(regions, groups, roots, parameters, float(max_gap_px), link_specks)
    return groups, roots, np.bincount(roots, minlength=len(roots))


@jit_compile
def _is_line_continuation(
    line: FloatArray, other: FloatArray, gap: float, parameters: MergeParameters
) -> bool:
    """Return whether `line` is line-shaped, and `other` extends it across `gap` pixels."""
    width, height = line[X1] - line[X0], line[Y1] - line[Y0]
    if line[KIND] != KIND_LINE and line[INTEGRATED_CONTRAST] > _MAX_LINE_AREA_FRACTION * line[
        CONTRAST
    ] * (width * width + height * height):
        return False
    merged_width, merged_height = compute_enclosing_size(line, other)
    lateral_offset = abs(merged_width * height - merged_height * width) / np.hypot(width, height)
    is_collinear = lateral_offset < 4 + 0.05 * np.hypot(merged_width, merged_height)
    return gap < (
        max(parameters.max_collinear_gap_px, parameters.max_bend_gap_px)
        if is_collinear
        else parameters.max_bend_gap_px
    )


@jit_compile
def _link_pairs(
    regions: FloatArray,
    groups: FloatArray,
    parent: Any,
    parameters: MergeParameters,
    max_gap_px: float,
    link_specks: bool,
) -> None:
    """Merge the `groups` of each linked pair, and leave each region's representative in `parent`.

    Links are tested on the original `regions`, so a growing group does not gain new neighbors.
    """
    for i in range(len(regions)):
        current = regions[i]
        for j in range(i + 1, len(regions)):
            other = regions[j]
            x_gap, y_gap = compute_box_gaps(current, other)
            if other[X0] > current[X1] + max_gap_px:
                break
            if y_gap > max_gap_px or current[POLARITY] != other[POLARITY]:
                continue
            gap = np.hypot(max(x_gap, 0), max(y_gap, 0))
            lower_strength, higher_strength = (
                min(current[STRENGTH], other[STRENGTH]),
                max(current[STRENGTH], other[STRENGTH]),
            )
            required_strength = max(
                parameters.min_speck_strength if link_specks else parameters.min_line_strength,
                min(parameters.min_link_strength_ratio * higher_strength, 1),
            )
            if (
                gap > max_gap_px
                or lower_strength < required_strength
                or not 1 / parameters.max_nearby_contrast_ratio
                < current[CONTRAST] / other[CONTRAST]
                < parameters.max_nearby_contrast_ratio
            ):
                continue
            if link_specks:
                longest_side = max(
                    current[X1] - current[X0],
                    current[Y1] - current[Y0],
                    other[X1] - other[X0],
                    other[Y1] - other[Y0],
                )
                is_linked = (
                    longest_side <= parameters.max_speck_size_px
                    and 1 / _MAX_SPECK_RATIO
                    < current[INTEGRATED_CONTRAST] / other[INTEGRATED_CONTRAST]
                    < _MAX_SPECK_RATIO
                )
            else:
                is_linked = _is_line_continuation(
                    current, other, gap, parameters
                ) or _is_line_continuation(other, current, gap, parameters)
            root_i, root_j = find_root(parent, i), find_root(parent, j)
            if is_linked and root_i != root_j:
                keep_j = groups[root_j, STRENGTH] > groups[root_i, STRENGTH]
                merge_groups(
                    groups, parent, root_j if keep_j else root_i, root_i if keep_j else root_j
                )
    for i in range(len(regions)):
        parent[i] = find_root(parent, i)


@jit_compile
def _absorb_fragments(candidates: FloatArray, parameters: MergeParameters) -> None:
    """Merge each solid candidate's fragments, shadow and median-filter halo into it, in place.

    An absorbed row gets strength 0.
    """
    for i in range(len(candidates)):
        candidate = candidates[i]
        if candidate[STRENGTH] < 1 or candidate[
            INTEGRATED_CONTRAST
        ] < _MIN_SOLID_FILL_FRACTION * candidate[CONTRAST] * compute_box_area(candidate):
            continue
        original = candidate.copy()
        for j in range(len(candidates)):
            fragment = candidates[j]
            gap = max(compute_box_gaps(original, fragment))
            if (
                gap > max(parameters.max_fragment_gap_px, _MAX_HALO_GAP_PX)
                or not fragment[STRENGTH]
                or _MAX_FRAGMENT_AREA_FRACTION * compute_box_area(original)
                < compute_box_area(fragment)
            ):
                continue
            if (
                parameters.max_fragment_gap_px
                and fragment[CONTRAST] < _DISTINCT_CONTRAST_RATIO * candidate[CONTRAST]
            ):
                candidate[X0], candidate[Y0] = (
                    min(candidate[X0], fragment[X0]),
                    min(candidate[Y0], fragment[Y0]),
                )
                candidate[X1], candidate[Y1] = (
                    max(candidate[X1], fragment[X1]),
                    max(candidate[Y1], fragment[Y1]),
                )
            elif fragment[CONTRAST] > _MAX_HALO_CONTRAST_FRACTION * candidate[CONTRAST]:
                continue
            propagate_max_strengths(fragment, candidate)
            fragment[STRENGTH] = 0


@jit_compile
def _suppress_duplicates(candidates: FloatArray, parameters: MergeParameters) -> None:
    """Set the strength of each duplicate to 0. `candidates` must be sorted strongest first."""
    for i in range(len(candidates)):
        weaker = candidates[i]
        for j in range(i):
            stronger = candidates[j]
            x_gap, y_gap = compute_box_gaps(weaker, stronger)
            weaker_area, stronger_area = compute_box_area(weaker), compute_box_area(stronger)
            if not stronger[STRENGTH] or min(x_gap, 0) * min(
                y_gap, 0
            ) <= parameters.suppression_overlap_fraction * min(weaker_area, stronger_area):
                continue
            # A diagonal scratch has a mostly empty box, and must not suppress a pit inside it.
            is_solid = (
                stronger[INTEGRATED_CONTRAST]
                > _MIN_SOLID_FILL_FRACTION * stronger[CONTRAST] * stronger_area
            )
            is_subregion = (is_solid or weaker[STRENGTH] < 1.5) and weaker[
                CONTRAST
            ] < _DISTINCT_CONTRAST_RATIO * stronger[CONTRAST]
            if weaker_area < parameters.max_outer_area_ratio * stronger_area and (
                stronger_area < parameters.max_inner_area_ratio * weaker_area or is_subregion
            ):
                propagate_max_strengths(weaker, stronger)
                weaker[STRENGTH] = 0
                break
