"""The parameters of the adaptive finder, which are loaded from `configs/tunings`.

docs/method.md names the data that they were fitted to.
"""

from typing import Any, NamedTuple

import yaml

from millscan.core import resources
from millscan.core.parameters import declare_parameter
from millscan.finders.columns import KIND_EDGE, KIND_LINE, KIND_PATCH, KIND_SPOT


class SearchParameters(NamedTuple):
    """The parameters of one search: one kind of anomaly at one scale.

    Responses are measured against the noise level: the typical peak response of the local texture,
    limited by `min_noise_fraction` and `max_noise_fraction`.

    Attributes:
        kind: `KIND_SPOT`, `KIND_LINE`, `KIND_PATCH` or `KIND_EDGE`.
        scale: The downsampling factor: working pixels along each side of a pixel of this search.
        strength_threshold: The divisor that converts a component's weighted features to a strength.
        min_noise_fraction: The noise floor, as a fraction of the illumination.
        max_noise_fraction: The maximum noise level, as a fraction of the illumination, so that
            damage that covers the whole surface is not treated as texture.
        dominant_polarity_weight: See `texture.estimate_texture_noise`.
        seed_threshold: The response, in noise levels, that starts a component.
        growth_threshold: The response, in noise levels, that extends a component.
        peak_fraction: The fraction of a component's peak response at which it stops growing.
        median_window_px: The size, in working pixels, of the median filter that estimates a patch's
            background.
        has_reflected_border: Whether that filter reflects the image at the frame's border, so that
            a patch on the border does not become its own background.
    """

    kind: int
    scale: int
    strength_threshold: float
    min_noise_fraction: float = 0
    max_noise_fraction: float = 1
    dominant_polarity_weight: float = 0
    seed_threshold: float = 0
    growth_threshold: float = 0
    peak_fraction: float = 0
    median_window_px: int = 0
    has_reflected_border: bool = False


class StrengthWeights(NamedTuple):
    """The weights that convert the features of one kind of component to a strength.

    Attributes:
        bright_divisor: The divisor of a bright component's strength.
        snr_exponent: The exponent of the `SNR` feature.
        contrast_exponent: The exponent of `MEAN_RESPONSE`.
        size_exponent: The exponent of `POINT_COUNT`.
        sharpness_exponent: The exponent of `SHARPNESS`.
    """

    bright_divisor: float
    snr_exponent: float
    contrast_exponent: float
    size_exponent: float
    sharpness_exponent: float


class MergeParameters(NamedTuple):
    """The thresholds for merging components into regions, and regions into candidates.

    All are floats, so that every tuning uses the same compiled functions.

    Attributes:
        min_component_strength: Weaker components are discarded.
        rank_strength_exponent: The exponent of strength in a component's processing priority.
        touch_radius_px: The distance within which components touch, in pixels of their scale.
        duplicate_overlap_fraction: A component is a duplicate if more than this fraction of its
            points lies on components of higher priority.
        salience_strength_exponent: Salience is contrast times strength to this power.
        min_salience_ratio: A component that lies on another is kept only if it is at least this
            many times as salient.
        max_touching_contrast_ratio: The maximum contrast ratio of touching components that merge.
        min_touching_strength: The strength that a component needs to merge with a touching one.
        max_nearby_contrast_ratio: The maximum contrast ratio of nearby regions that are linked.
        min_link_strength_ratio: The fraction of the stronger region's strength that the weaker one
            needs to be linked to it. A strength of 1 always meets this condition.
        max_collinear_gap_px: The maximum gap that is bridged in the direction of a line.
        max_bend_gap_px: The maximum gap that is bridged in any direction from a line.
        min_line_strength: The strength that both regions need to be linked as one line.
        max_speck_size_px: The maximum side length of a speck: a region that can join a cluster.
        min_speck_strength: The strength that a speck needs to join a cluster.
        cluster_weight: The factor on the specks' mean strength, in a cluster's strength.
        cluster_count_exponent: The exponent of the number of specks, in a cluster's strength.
        standalone_strength_ratio: A speck with more than this multiple of its cluster's strength is
            also a separate candidate.
        suppression_overlap_fraction: Two candidates may be duplicates if their intersection exceeds
            this fraction of the smaller box.
        max_inner_area_ratio: A weaker, smaller candidate is a duplicate if the ratio of the larger
            area to the smaller is below this.
        max_outer_area_ratio: The same limit for a weaker, larger candidate.
        max_fragment_gap_px: The distance within which a solid candidate absorbs fragments and
            shadows. With 0, it absorbs only its halo.
    """

    min_component_strength: float
    rank_strength_exponent: float
    touch_radius_px: float
    duplicate_overlap_fraction: float
    salience_strength_exponent: float
    min_salience_ratio: float
    max_touching_contrast_ratio: float
    min_touching_strength: float
    max_nearby_contrast_ratio: float
    min_link_strength_ratio: float
    max_collinear_gap_px: float
    max_bend_gap_px: float
    min_line_strength: float
    max_speck_size_px: float
    min_speck_strength: float
    cluster_weight: float
    cluster_count_exponent: float
    standalone_strength_ratio: float
    suppression_overlap_fraction: float
    max_inner_area_ratio: float
    max_outer_area_ratio: float
    max_fragment_gap_px: float


class AdaptiveTuning(NamedTuple):
    """A complete parameter set: the content of one file in `configs/tunings`.

    Attributes:
        searches: The searches to run on each frame.
        weights: The weights for spots, lines, patches and edges, in that order.
        border_patch_factors: The factors on the strength of a patch that touches the frame's left
            or right border, and its top or bottom border.
        merge_parameters: The merge thresholds.
    """

    searches: tuple[SearchParameters, ...]
    weights: tuple[StrengthWeights, ...]
    border_patch_factors: tuple[float, ...]
    merge_parameters: MergeParameters


def parse_tuning(content: dict[str, Any]) -> AdaptiveTuning:
    """Build a tuning from `content`, the parsed YAML of a file in `configs/tunings`."""
    kinds = {"spot": KIND_SPOT, "line": KIND_LINE, "patch": KIND_PATCH, "edge": KIND_EDGE}
    return AdaptiveTuning(
        searches=tuple(
            SearchParameters(**search | {"kind": kinds[search["kind"]]})
            for search in content["searches"]
        ),
        weights=tuple(StrengthWeights(**content["weights"][kind]) for kind in kinds),
        border_patch_factors=tuple(content["border_patch_factors"]),
        merge_parameters=MergeParameters(
            **{name: float(value) for name, value in content["merge_parameters"].items()}
        ),
    )


TUNINGS = {
    path.stem: parse_tuning(
        declare_parameter(f"tuning-{path.stem}.content", yaml.safe_load(path.read_bytes()))
    )
    for path in sorted(resources.TUNINGS_DIRECTORY.glob("*.yaml"))
}
