"""Detection of periodic defects at a fixed x, such as a damaged roll or cutter leaves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_Positions = NDArray[np.float64]
_Indices = NDArray[np.intp]

_MAX_STRIDE_PERIODS = 4  # between consecutive members: up to three in a row may be missed
_JITTER_FRACTION = 0.01  # of the period, in addition to the fixed tolerance
_MIN_PERIOD_TOLERANCES = 10  # the shortest period, as a multiple of the tolerance
_MIN_KNOWN_PERIOD_TOLERANCES = 4  # likewise, for a period that a rule names
_CANDIDATE_PERIOD_COUNT = 120  # longer lists of spacings are subsampled to about this
_MAX_FALSE_POSITIVE_RATE = 1e-3  # the probability per piece that random defects form a series


@dataclass(frozen=True, slots=True, eq=False)
class RepeatSeries:
    """A periodic series of defects.

    Attributes:
        member_indices: The indices of its defects, by ascending y.
        period: The least-squares period, in line units.
        missed_count: The periods between its first and last members that have no defect.
    """

    member_indices: _Indices
    period: float
    missed_count: int


def find_repeats(
    x: _Positions,
    y: _Positions,
    *,
    tolerance: float,
    min_count: int,
    known_periods: Sequence[tuple[float, float]] = (),
) -> list[RepeatSeries]:
    """Return the periodic series that are unlikely to be random. No defect is in two series.

    Args:
        x: (N,) defect centers across the line.
        y: (N,) defect centers along the line.
        tolerance: The maximum error of a center, in the same unit.
        min_count: The minimum number of defects in a series.
        known_periods: The (shortest, longest) period of each known roll. They are searched for
            among the defects that are in no other series. Random defects rarely have a given
            period, so such a series needs fewer members.
    """
    repeats: list[RepeatSeries] = []
    if len(x) < min_count:
        return repeats
    x_order = np.argsort(x)
    band_ends = np.searchsorted(x[x_order], x[x_order] + 4 * tolerance, "right")
    band_counts = band_ends - np.arange(len(x))
    # The periods that could have been proposed over all x bands, for a Bonferroni correction.
    hypothesis_count = 3 * len(x) * _MAX_STRIDE_PERIODS
    is_visited, is_assigned = np.zeros(len(x), bool), np.zeros(len(x), bool)
    for band_start in np.argsort(-band_counts, kind="stable")[
        : np.count_nonzero(band_counts >= min_count)
    ]:
        indices = x_order[band_start : band_ends[band_start]]
        if is_visited[indices].mean() > 0.5:
            continue
        is_visited[indices] = True
        indices = indices[np.argsort(y[indices], kind="stable")]
        for period_range in (None, *known_periods):
            # With a known period, only the first member of a series is a free choice.
            max_probability = _MAX_FALSE_POSITIVE_RATE / (
                len(x) - min_count + 1 if period_range else hypothesis_count
            )
            while len(indices := indices[~is_assigned[indices]]) >= min_count:
                series = _find_best_series(
                    y[indices], tolerance, min_count, max_probability, period_range
                )
                if series is None:
                    break
                repeats.append(
                    RepeatSeries(indices[series.member_indices], series.period, series.missed_count)
                )
                is_assigned[repeats[-1].member_indices] = True
    return repeats


def _find_best_series(
    y: _Positions,
    tolerance: float,
    min_count: int,
    max_probability: float,
    period_range: tuple[float, float] | None,
) -> RepeatSeries | None:
    """Return the series in sorted `y` least likely to be random, if below `max_probability`."""
    spacings = np.concatenate([y[lag:] - y[:-lag] for lag in (1, 2, 3)])
    min_period, max_period = _MIN_PERIOD_TOLERANCES * tolerance, math.inf
    if period_range:
        min_period = max(period_range[0] - tolerance, _MIN_KNOWN_PERIOD_TOLERANCES * tolerance)
        max_period = period_range[1] + tolerance
    spacings = np.sort(spacings[(spacings >= min_period) & (spacings <= max_period)])
    periods = spacings[:: max(1, len(spacings) // _CANDIDATE_PERIOD_COUNT)]
    if not len(periods):
        return None
    density = len(y) / (y[-1] - y[0])
    radii = tolerance + _JITTER_FRACTION * periods
    expected_y = y + periods[:, None]
    has_successor = np.searchsorted(y, expected_y + radii[:, None]) > np.searchsorted(
        y, expected_y - radii[:, None]
    )
    excess_counts = has_successor.sum(axis=1) - len(y) * (1 - np.exp(-2 * radii * density))

    best_series, min_log_probability = None, math.log(max_probability)
    for period in periods[np.argsort(-excess_counts, kind="stable")[:3]].tolist():
        radius = tolerance + _JITTER_FRACTION * period
        member_indices, cycle_numbers = _find_longest_chain(y, period, radius)
        if len(member_indices) < min_count or 2 * len(member_indices) <= cycle_numbers[-1]:
            continue
        # The first two members define the period and the phase, so they are not counted as hits.
        hit_probability = 1 - math.exp(-2 * radius * density)
        hit_count, trial_count = len(member_indices) - 2, int(cycle_numbers[-1]) - 1
        log_probability = math.log(math.comb(trial_count, hit_count)) + hit_count * math.log(
            hit_probability
        )
        if period_range:  # the second member is a hit too, anywhere within the range
            log_probability += math.log(1 - math.exp(-(max_period - min_period) * density))
        if log_probability < min_log_probability:
            fitted_period = float(np.polyfit(cycle_numbers, y[member_indices], 1)[0])
            best_series, min_log_probability = (
                RepeatSeries(member_indices, fitted_period, trial_count - hit_count),
                log_probability,
            )
    return best_series


def _find_longest_chain(y: _Positions, period: float, radius: float) -> tuple[_Indices, _Indices]:
    """Return the indices and cycle numbers of the longest chain in `y` spaced by whole periods."""
    successors, strides = np.full(len(y), -1), np.zeros(len(y), np.intp)
    for stride in range(_MAX_STRIDE_PERIODS, 0, -1):
        expected_y = y + stride * period
        upper_indices = np.searchsorted(y, expected_y).clip(1, len(y) - 1)
        nearest_indices = upper_indices - (
            expected_y - y[upper_indices - 1] < y[upper_indices] - expected_y
        )
        is_match = np.abs(y[nearest_indices] - expected_y) <= radius
        successors[is_match], strides[is_match] = nearest_indices[is_match], stride
    next_indices = successors.tolist()
    chain_lengths = [1] * len(y)
    for i in reversed(range(len(y))):
        chain_lengths[i] += chain_lengths[next_indices[i]] if next_indices[i] > i else 0
    member_indices = [int(np.argmax(chain_lengths))]
    while next_indices[member_indices[-1]] > member_indices[-1]:
        member_indices.append(next_indices[member_indices[-1]])
    return np.array(member_indices), np.r_[0, np.cumsum(strides[member_indices[:-1]])]
