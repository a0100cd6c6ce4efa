"""Selection of detection thresholds for a target false positive rate on unseen frames."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

_StrengthArray = NDArray[np.float64]
_BOOTSTRAP_SAMPLE_COUNT = 200
_THRESHOLD_MARGIN_FACTOR = 1.01  # times the strongest false positive that must be suppressed
CONFIDENCE_LEVEL = 0.8
# A bootstrap rate has variance from its fit, and e times as much again from being scored on only
# the out-of-bag 1/e of the frames. Only the first is uncertainty about the long-run rate.
_SPREAD_INFLATION_FACTOR = math.sqrt(1 + math.e)


@dataclass(frozen=True, slots=True, eq=False)
class FalseAlarmTable:
    """The false positives that a recipe produces on defect-free frames at its minimum thresholds.

    Attributes:
        min_thresholds: The lowest allowed value of each threshold, by name.
        strengths: (N, thresholds) strength of each false positive on each threshold's scale.
        frame_indices: (N,) index of the frame that contains each false positive.
        frame_count: The number of frames, including those without false positives.
        surface_ids: (frame_count,) IDs that frames of the same physical surface share. None means
            that all frames are independent.
    """

    min_thresholds: dict[str, float]
    strengths: _StrengthArray
    frame_indices: NDArray[np.intp]
    frame_count: int
    surface_ids: NDArray[np.intp] | None = None

    @classmethod
    def from_frame_strengths(
        cls,
        min_thresholds: dict[str, float],
        frame_strengths: list[_StrengthArray],
        surface_ids: NDArray[np.intp] | None = None,
    ) -> Self:
        """Build a table from `frame_strengths`, which has one (N, thresholds) array per frame.

        `min_thresholds` and `surface_ids` become the attributes of the same names.
        """
        frame_indices = np.repeat(np.arange(len(frame_strengths)), list(map(len, frame_strengths)))
        return cls(
            min_thresholds,
            np.vstack(frame_strengths),
            frame_indices,
            len(frame_strengths),
            surface_ids,
        )


@dataclass(frozen=True, slots=True)
class ThresholdFit:
    """Fitted thresholds and their false positives per frame. Adding two fits sums their rates.

    Attributes:
        thresholds: The value of each threshold, by name.
        observed_rate: The rate on the frames that were fitted to.
        expected_rate: The estimated rate on unseen frames. None if there was only one frame or
            surface.
        rate_upper_bound: The upper bound of that estimate at `CONFIDENCE_LEVEL`, or likewise None.
    """

    thresholds: dict[str, float]
    observed_rate: float
    expected_rate: float | None
    rate_upper_bound: float | None

    def __add__(self, other: ThresholdFit) -> ThresholdFit:
        rate_pairs = (
            (self.expected_rate, other.expected_rate),
            (self.rate_upper_bound, other.rate_upper_bound),
        )
        expected_rate, rate_upper_bound = (
            None if left is None or right is None else left + right for left, right in rate_pairs
        )
        return ThresholdFit(
            self.thresholds | other.thresholds,
            self.observed_rate + other.observed_rate,
            expected_rate,
            rate_upper_bound,
        )


def round_threshold_up(threshold: float) -> float:
    """Round `threshold` up to three decimal places, for a recipe file."""
    return math.ceil(round(threshold * 1000, 6)) / 1000


def fit_thresholds(false_alarms: FalseAlarmTable, max_false_alarm_rate: float) -> ThresholdFit:
    """Return the lowest thresholds that meet a false positive rate on unseen frames.

    Every threshold is allowed the same number of false positives. These cluster on a few stained
    frames, so their count on the given frames is a poor estimate. The fit is therefore repeated on
    bootstrap samples and scored on the out-of-bag frames. Frames of the same surface are sampled
    together.

    Args:
        false_alarms: The false positives at the minimum thresholds.
        max_false_alarm_rate: The allowed mean number of false positives per frame, which is to hold
            at `CONFIDENCE_LEVEL`. If no count achieves that, none is allowed on the given frames.
    """
    rng, frame_count = np.random.default_rng(0), false_alarms.frame_count
    allowed_counts = np.arange(int(max_false_alarm_rate * frame_count) + 1)
    order = np.argsort(-false_alarms.strengths, axis=0, kind="stable")
    bootstrap_rates = []
    surface_ids = (
        np.arange(frame_count) if false_alarms.surface_ids is None else false_alarms.surface_ids
    )
    unique_ids, surface_ids = np.unique(surface_ids, return_inverse=True)
    for _ in range(_BOOTSTRAP_SAMPLE_COUNT):
        frame_weights = np.bincount(
            rng.integers(len(unique_ids), size=len(unique_ids)), minlength=len(unique_ids)
        )[surface_ids]
        if out_of_bag_count := np.count_nonzero(frame_weights == 0):
            alarm_weights = frame_weights[false_alarms.frame_indices]
            # A false positive is reported once the allowed count reaches the number of stronger
            # in-bag ones, for any threshold.
            stronger_counts = np.empty_like(order)
            np.put_along_axis(stronger_counts, order, alarm_weights[order].cumsum(axis=0), axis=0)
            stronger_counts[false_alarms.strengths < list(false_alarms.min_thresholds.values())] = (
                len(allowed_counts)
            )
            required_counts = np.sort(stronger_counts.min(axis=1)[alarm_weights == 0])
            bootstrap_rates.append(
                np.searchsorted(required_counts, allowed_counts, "right") / out_of_bag_count
            )
    selected_count, expected_rate, rate_upper_bound = 0, None, None
    if bootstrap_rates:
        mean_rates, upper_bounds = (
            np.mean(bootstrap_rates, axis=0),
            np.quantile(bootstrap_rates, CONFIDENCE_LEVEL, axis=0),
        )
        upper_bounds = (
            mean_rates + np.maximum(upper_bounds - mean_rates, 0) / _SPREAD_INFLATION_FACTOR
        )
        selected_count = max(int(np.count_nonzero(upper_bounds <= max_false_alarm_rate)) - 1, 0)
        expected_rate, rate_upper_bound = (
            float(mean_rates[selected_count]),
            float(upper_bounds[selected_count]),
        )
    next_strongest = np.take_along_axis(
        false_alarms.strengths, order[selected_count : selected_count + 1], axis=0
    )
    thresholds = np.vstack(
        [_THRESHOLD_MARGIN_FACTOR * next_strongest, list(false_alarms.min_thresholds.values())]
    ).max(axis=0)
    observed_rate = (
        np.count_nonzero((false_alarms.strengths >= thresholds).any(axis=1)) / frame_count
    )
    return ThresholdFit(
        dict(zip(false_alarms.min_thresholds, thresholds.tolist(), strict=True)),
        float(observed_rate),
        expected_rate,
        rate_upper_bound,
    )
