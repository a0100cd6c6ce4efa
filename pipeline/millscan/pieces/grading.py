"""Grading of a piece from its defects, its coverage and the recipe's rules."""

import math
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from millscan.config.grading import GradingRule, GradingSettings
from millscan.core.finds import UNCLASSIFIED_LABEL, UNKNOWN_LABEL

VERDICTS = ("pass", "rework", "hold", "incomplete", "reject")
"""By ascending severity. Only `reject` outranks a gap: inspecting more metal could not undo it."""

EPSILON_MM = 0.002
"""Sizes are whole pixels, so they often equal a limit. Rounding must never put one outside it."""

_AREA_ROUNDING_FRACTION = 1e-4  # stored outlines are rounded, which must not change a count limit
_Mask = NDArray[np.bool_]
_Indices = NDArray[np.intp]


class InspectedSurface(NamedTuple):
    """The metal that one camera inspected, without gaps and cropped ends.

    Attributes:
        face: The camera's face.
        width_mm: Its mean width.
        length_mm: Its total length.
    """

    face: str
    width_mm: float
    length_mm: float


@dataclass(frozen=True, slots=True, eq=False)
class DefectColumns:
    """A piece's N defects in columnar form, as the input to the grading rules.

    Attributes:
        defect_records: (N,) array of `DEFECT_RECORD_DTYPE`.
        labels: (N,) class labels.
        faces: (N,) face names.
        is_repeating: (N,) mask of the defects that belong to a periodic series.
        metal_y_range: The y of the metal's head and tail.
        has_scale: Whether positions are in millimeters, and not in pixels.
        doubted_indices: The defects whose labels are unreliable.
        outline_areas: The area within the outline by defect index, for those that have one.
        camera_names: Indexed by a record's `camera` code.
        repeat_periods: (N,) period of each defect's series, or NaN. A scalar applies to all.
        first_open_index: For an unfinished piece, the index from which the defects may still grow.
            None for a finished piece.
        has_pending_edges: Whether another camera may yet supply an open defect's edge distance.
    """

    defect_records: NDArray[Any]
    labels: NDArray[np.str_]
    faces: NDArray[np.str_]
    is_repeating: _Mask
    metal_y_range: tuple[float, float]
    has_scale: bool
    doubted_indices: Sequence[int] = ()
    outline_areas: Mapping[int, float] = field(default_factory=dict)
    camera_names: Sequence[str] = ()
    repeat_periods: NDArray[np.float64] | float = math.nan
    first_open_index: int | None = None
    has_pending_edges: bool = False

    def compute_camera_mask(self, cameras: Sequence[str]) -> _Mask:
        """Return the (N,) mask of the defects that start in the view of one of `cameras`."""
        return np.array([name in cameras for name in self.camera_names], bool)[
            self.defect_records["camera"]
        ]

    def compute_scope_mask(
        self, cameras: Sequence[str], crop_boundaries: tuple[float, float]
    ) -> _Mask:
        """Return the (N,) mask of the defects of `cameras` that reach between `crop_boundaries`."""
        is_uncropped = (self.defect_records["y1"] > crop_boundaries[0] + EPSILON_MM) & (
            self.defect_records["y0"] < crop_boundaries[1] - EPSILON_MM
        )
        return self.compute_camera_mask(cameras) & is_uncropped

    def compute_areas(self) -> NDArray[Any]:
        """Return the (N,) areas: of the outline where there is one, and otherwise of the box."""
        areas = np.multiply(*_compute_sizes(self.defect_records))
        areas[list(self.outline_areas)] = np.add(list(self.outline_areas.values()), EPSILON_MM)
        return np.asarray(areas)


@dataclass(frozen=True, slots=True, eq=False)
class Grade:
    """A verdict with its cause.

    Attributes:
        verdict: One of `VERDICTS`.
        rule: The name of the matching rule, or another reason. None for a pass by default.
        defect_indices: The indices of the defects that caused the verdict. For a rule with
            `per_length_mm`, those of the densest window.
        all_window_indices: The defects of every window that meets the rule's limits. None for a
            grade that involves no count or total.
    """

    verdict: str
    rule: str | None = None
    defect_indices: NDArray[np.intp] = field(default_factory=lambda: np.empty(0, np.intp))
    all_window_indices: NDArray[np.intp] | None = None

    @property
    def involved_indices(self) -> NDArray[np.intp]:
        """The indices of all the defects that take part in the match."""
        return self.defect_indices if self.all_window_indices is None else self.all_window_indices


def select_most_severe_grade(
    grades: Iterable[Grade], *, incomplete_reason: str | None, doubt: str | None = None
) -> Grade:
    """Return the most severe grade, and the first among equals. The default is `pass`.

    Args:
        grades: The grades from the rules.
        incomplete_reason: Why the coverage is incomplete, if it is. Adds an `incomplete` grade.
        doubt: Why these may be the wrong rules for the piece, if they may. Adds a `hold` grade.
    """
    base_grades = [Grade("incomplete", incomplete_reason) if incomplete_reason else Grade("pass")]
    base_grades += [Grade("hold", doubt)] if doubt else []
    return max([*base_grades, *grades], key=lambda grade: VERDICTS.index(grade.verdict))


def evaluate_rules(
    columns: DefectColumns,
    settings: GradingSettings,
    scope_mask: _Mask | bool = True,
    surfaces: Sequence[InspectedSurface] | None = None,
) -> Iterator[Grade]:
    """Evaluate the grading rules against a piece's defects.

    A rule covers the defects of its classes that satisfy its face, zone and repeat filters and
    its maximum sizes. Those that are too small or too few to match it are allowed. A rule without
    classes covers only the defects that match it.

    For an unfinished piece, it yields nothing that the rest of the piece could revoke.

    Args:
        columns: The piece's defects.
        settings: The rules, and the verdicts for unknown and for uncovered defects.
        scope_mask: (N,) mask of the defects to which these rules apply. True means all.
        surfaces: The metal to which these rules apply. With None, no density limit is reached.

    Yields:
        A grade for each matching rule, and `hold` for one that lacks a scale or a visible edge.
        Then one grade each for any unknown, uncovered and doubted defects.
    """
    defect_records = columns.defect_records
    is_covered, is_penalized = np.zeros((2, len(defect_records)), bool)
    overlap_by_zone: dict[str | None, Any] = {}
    present_labels = set(columns.labels.tolist())
    for rule in settings.rules:
        if not (labels := present_labels.intersection(rule.classes or present_labels)):
            continue
        is_selected = _compute_filter_mask(columns, rule, labels) & scope_mask
        is_confident, is_penalty_rule = (
            defect_records["score"] >= rule.min_score,
            rule.verdict != "pass",
        )
        if rule.requires_scale and not columns.has_scale:
            is_covered |= is_selected & bool(
                rule.classes and is_penalty_rule and not (rule.zone or rule.has_max_size)
            )
            if is_penalty_rule and np.count_nonzero(is_selected & is_confident) >= rule.min_count:
                yield Grade(
                    "hold",
                    f"{rule.name} (needs mm_per_px)",
                    np.flatnonzero(is_selected & is_confident),
                )
            continue
        is_zone_unknown = is_selected & _is_zone_unknown(columns, rule)
        overlaps_zone, is_eligible = (
            is_selected & _overlaps_zone(columns, rule),
            is_confident & _meets_size_limits(columns, rule),
        )
        if columns.first_open_index is not None:
            if rule.has_max_size and is_penalty_rule:  # an open defect may outgrow the rule
                is_eligible[columns.first_open_index :] = False
            if columns.has_pending_edges:
                is_open = np.arange(len(defect_records)) >= columns.first_open_index
                is_eligible &= ~(is_open & is_zone_unknown)
                is_covered |= is_open & is_zone_unknown
            if _may_cover_later(rule):
                is_covered |= _compute_filter_mask(columns, rule, labels, ignore_repeats=True)
        is_within_zone = overlaps_zone & ~is_zone_unknown & _is_within_zone(columns, rule)
        min_count = _compute_min_count(rule, surfaces)
        is_candidate = (overlaps_zone if is_penalty_rule else is_within_zone) & is_eligible
        matches, all_matches = _select_matches(columns, is_candidate, rule, min_count)
        if rule.classes:
            is_covered |= is_within_zone
            overlap_by_zone[rule.zone] = overlap_by_zone.get(rule.zone, False) | (
                overlaps_zone & ~is_zone_unknown
            )
        is_covered[all_matches] = True
        is_penalized[all_matches] |= is_penalty_rule
        if len(matches):
            yield Grade(rule.verdict, rule.name, matches, all_matches)
        if is_penalty_rule and (is_zone_unknown & is_eligible).any():
            is_candidate |= is_zone_unknown & is_eligible
            possible_matches = _select_matches(columns, is_candidate, rule, min_count)
            if len(possible_matches[1]) > len(all_matches):
                yield Grade("hold", f"{rule.name} (no edge in view)", *possible_matches)

    is_covered |= overlap_by_zone.get("edge", False) & overlap_by_zone.get("centre", False)
    is_out_of_scope = ~(np.ones(len(defect_records), bool) & scope_mask)
    is_covered, is_penalized = is_covered | is_out_of_scope, is_penalized | is_out_of_scope
    is_unknown = (
        (columns.labels == UNKNOWN_LABEL) | (columns.labels == UNCLASSIFIED_LABEL)
    ) & scope_mask
    if is_unknown.any():
        rule_name = f"{columns.labels[is_unknown][0]} find"
        yield Grade(settings.unknown, rule_name, np.flatnonzero(is_unknown))
    if (unlisted := ~is_covered & ~is_unknown).any():
        yield Grade(settings.unlisted, "class with no rule", np.flatnonzero(unlisted))
    if doubted_indices := [
        index for index in columns.doubted_indices if not (is_penalized[index] or is_unknown[index])
    ]:
        yield Grade(settings.unknown, "doubtful find", np.array(doubted_indices))


def select_contributing_defects(
    columns: DefectColumns, settings: GradingSettings, scope_mask: _Mask | bool
) -> _Mask:
    """Return the (N,) mask of the defects that could help a later one to match a cumulative rule.

    For each rule with a count or a total area, it keeps only the latest defects that reach those.

    Args:
        columns: The piece's defects so far.
        settings: The rules.
        scope_mask: (N,) mask of the defects to which these rules apply. True means all.
    """
    keep_mask, defect_records = np.zeros(len(columns.defect_records), bool), columns.defect_records
    areas = columns.compute_areas()
    for rule in settings.rules:
        if rule.min_count_per_m2 or (rule.min_count == 1 and not rule.min_total_area_mm2):
            continue
        is_selected = (
            _compute_filter_mask(columns, rule, rule.classes)
            & scope_mask
            & (defect_records["score"] >= rule.min_score)
        )
        is_eligible, overlaps_zone = (
            is_selected & _meets_size_limits(columns, rule),
            _overlaps_zone(columns, rule),
        )
        masks = (
            is_eligible & overlaps_zone,
            is_eligible & (overlaps_zone | _is_zone_unknown(columns, rule)),
        )
        for indices in map(np.flatnonzero, masks if columns.has_scale else (*masks, is_selected)):
            indices = indices[np.argsort(-defect_records["y0"][indices], kind="stable")]
            count_for_area = np.searchsorted(np.cumsum(areas[indices]), rule.min_total_area_mm2) + 1
            keep_mask[indices[: max(rule.min_count, int(count_for_area))]] = True
    return keep_mask


def _may_cover_later(rule: GradingRule) -> bool:
    """Return whether the rest of a piece decides if `rule` allows a defect."""
    if not rule.classes and rule.verdict != "pass":
        return False
    is_cumulative = rule.min_count > 1 or bool(rule.min_total_area_mm2 or rule.min_count_per_m2)
    return rule.requires_repeat or rule.zone == "tail" or (is_cumulative and not rule.classes)


def _compute_min_count(rule: GradingRule, surfaces: Sequence[InspectedSurface] | None) -> int:
    """Return the number of defects in one window that meets both `min_count` and the density."""
    if not rule.min_count_per_m2:
        return rule.min_count
    if surfaces is None:
        return sys.maxsize
    area_mm2 = sum(
        surface.width_mm * min(surface.length_mm, rule.per_length_mm or math.inf)
        for surface in surfaces
        if not rule.faces or surface.face in rule.faces
    )
    count = rule.min_count_per_m2 * area_mm2 / 1e6 * (1 - _AREA_ROUNDING_FRACTION)
    return max(rule.min_count, math.ceil(min(count, sys.maxsize)))


def _compute_filter_mask(
    columns: DefectColumns,
    rule: GradingRule,
    classes: Iterable[str] | None,
    *,
    ignore_repeats: bool = False,
) -> _Mask:
    """Return the mask of the defects in `classes` within the rule's faces, maxima and repeats."""
    class_masks = [columns.labels == label for label in classes or ()]
    mask = (
        reduce(operator.or_, class_masks)
        if class_masks
        else np.ones(len(columns.defect_records), bool)
    )
    if rule.faces:
        mask &= np.isin(columns.faces, rule.faces)
    if rule.has_max_size and columns.has_scale:
        mask &= _is_within_max_size(columns, rule)
    if rule.requires_repeat and not ignore_repeats:
        mask &= columns.is_repeating
        if columns.has_scale and (period_range := rule.period_range_mm):
            periods = columns.repeat_periods
            mask &= (periods >= period_range[0]) & (periods <= period_range[1])
    return mask


def _is_within_max_size(columns: DefectColumns, rule: GradingRule) -> _Mask:
    """Return a mask of defects within all the rule's `max_*` sizes, with rounding tolerance."""
    widths, lengths = (size - 2 * EPSILON_MM for size in _compute_sizes(columns.defect_records))
    areas = columns.compute_areas() - 2 * EPSILON_MM * (widths + lengths + 1)
    is_small = (widths <= (rule.max_width_mm or np.inf)) & (
        lengths <= (rule.max_length_mm or np.inf)
    )
    is_small &= np.maximum(widths, lengths) <= (rule.max_size_mm or np.inf)
    return is_small & (areas <= (rule.max_area_mm2 or np.inf))


def _is_zone_unknown(columns: DefectColumns, rule: GradingRule) -> _Mask:
    """Return the mask of the defects with no edge in view, if the rule's zone depends on that."""
    return np.isinf(columns.defect_records["edge"]) & (rule.zone in {"edge", "centre"})


def _meets_size_limits(columns: DefectColumns, rule: GradingRule) -> _Mask:
    """Return a mask of defects that reach all the rule's `min_*` sizes. Maxima are ignored."""
    widths, lengths = _compute_sizes(columns.defect_records)
    is_large = (widths >= rule.min_width_mm) & (lengths >= rule.min_length_mm)
    is_large &= np.maximum(widths, lengths) >= rule.min_size_mm
    return is_large & (columns.compute_areas() >= rule.min_area_mm2)


def _overlaps_zone(columns: DefectColumns, rule: GradingRule) -> _Mask:
    """Return a mask of defects that extend into `rule.zone`.

    The edge, head and tail zones are `zone_mm` deep, and the center is what lies beyond the edge
    zone. Any other zone matches every defect.
    """
    defect_records, max_distance = columns.defect_records, rule.zone_mm + EPSILON_MM
    match rule.zone:
        case "edge":
            return defect_records["edge"] <= max_distance
        case "centre":  # a defect that starts at the edge may extend into the center
            return (
                defect_records["edge"] + _compute_sizes(defect_records)[0]
                > max_distance + EPSILON_MM
            )
        case "head":
            return defect_records["y0"] <= columns.metal_y_range[0] + max_distance
        case "tail":
            return defect_records["y1"] >= columns.metal_y_range[1] - max_distance
    return np.ones(len(defect_records), bool)


def _is_within_zone(columns: DefectColumns, rule: GradingRule) -> _Mask:
    """Return the mask of the defects that lie entirely within the rule's zone.

    A rule penalizes any defect that overlaps its zone, but allows only these.
    """
    defect_records, max_distance = columns.defect_records, rule.zone_mm + 2 * EPSILON_MM
    match rule.zone:
        case "edge":
            return defect_records["edge"] + _compute_sizes(defect_records)[0] <= max_distance
        case "centre":
            return defect_records["edge"] >= rule.zone_mm
        case "head":
            return defect_records["y1"] <= columns.metal_y_range[0] + max_distance
        case "tail":
            return defect_records["y0"] >= columns.metal_y_range[1] - max_distance
    return np.ones(len(defect_records), bool)


def _compute_sizes(defect_records: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the widths and the lengths, each increased by `EPSILON_MM`."""
    return defect_records["x1"] - defect_records["x0"] + EPSILON_MM, defect_records[
        "y1"
    ] - defect_records["y0"] + EPSILON_MM


def _select_matches(
    columns: DefectColumns, mask: _Mask, rule: GradingRule, min_count: int
) -> tuple[_Indices, _Indices]:
    """Return the indices in `mask` from windows that meet `min_count` and the rule's total area.

    A window is `per_length_mm` long, or else the entire piece.

    Returns:
        The indices from the densest such window, and those from all of them. Both may be empty.
    """
    indices = np.flatnonzero(mask)
    if not len(indices) or (min_count == 1 and not rule.min_total_area_mm2):
        return indices, indices
    indices = indices[np.argsort(columns.defect_records["y0"][indices], kind="stable")]
    defect_records, cumulative_areas = (
        columns.defect_records[indices],
        np.r_[0, np.cumsum(columns.compute_areas()[indices])],
    )
    window_starts = np.arange(len(indices))
    window_ends = np.searchsorted(
        defect_records["y0"],
        defect_records["y0"] + (rule.per_length_mm or np.inf) + EPSILON_MM,
        "right",
    )
    meets_limits = (window_ends - window_starts >= min_count) & (
        cumulative_areas[window_ends] - cumulative_areas[window_starts] >= rule.min_total_area_mm2
    )
    if not meets_limits.any():
        return indices[:0], indices[:0]
    best_start = np.argmax((window_ends - window_starts) * meets_limits)
    is_in_any_window = np.maximum.accumulate(window_ends * meets_limits) > window_starts
    return indices[best_start : window_ends[best_start]], indices[is_in_any_window]
