"""Detection of missing frames from a video's timestamps."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_MAX_JITTER_FRACTION = 0.15  # of the frame period
_MIN_INTERVAL_COUNT = 5  # needed to estimate the frame period from the intervals
_TIMESTAMP_RESOLUTION_S = 0.001  # many containers round timestamps to this
_SINGLE_FRAME_INTERVAL_RANGE = (0.25, 1.75)  # as multiples of the median interval
_LOOKAHEAD_FRAMES = 16  # a delay that is recovered within this many frames is not a loss
_MIN_EXCESS_FRACTION = 0.6  # of the frame period, to count as one more missing frame


def count_missing_frames(intervals_s: NDArray[np.float64], declared_rate: Any) -> NDArray[np.int64]:
    """Return the number of frames that are missing within each interval.

    A frame with a merely late timestamp is not a loss, because the next frames recover the delay.

    Args:
        intervals_s: (N,) differences between consecutive timestamps, in seconds.
        declared_rate: The file's frame rate in frames per second, or None if it is unknown.
    """
    if not (intervals_s > 0).any():
        return np.zeros(len(intervals_s), np.int64)
    excess = intervals_s / _estimate_frame_period(intervals_s, declared_rate) - 1
    cumulative_delay = np.pad(np.r_[0, excess.cumsum()], (0, _LOOKAHEAD_FRAMES), "edge")
    persistent_excess = np.diff(
        sliding_window_view(cumulative_delay, _LOOKAHEAD_FRAMES + 1).min(axis=1)
    )
    return (
        np.floor(np.minimum(excess, persistent_excess) + 1 - _MIN_EXCESS_FRACTION)
        .clip(0)
        .astype(np.int64)
    )


def _estimate_frame_period(intervals_s: NDArray[np.float64], declared_rate: Any) -> float:
    """Return the frame period in seconds.

    Many files declare a wrong rate, so `declared_rate` is used only if the intervals confirm it or
    are too few to do so.
    """
    if declared_rate and 1 / declared_rate >= _TIMESTAMP_RESOLUTION_S / _MAX_JITTER_FRACTION:
        period_counts = intervals_s * float(declared_rate)
        is_regular = (np.abs(period_counts - period_counts.round()) < _MAX_JITTER_FRACTION).all()
        if is_regular and (
            1 in period_counts.round()
            or (
                len(intervals_s) < _MIN_INTERVAL_COUNT and period_counts.min() < _MIN_INTERVAL_COUNT
            )
        ):
            return 1 / float(declared_rate)
    min_interval_s, max_interval_s = np.quantile(
        intervals_s[intervals_s > 0], 0.5, method="lower"
    ) * np.array(_SINGLE_FRAME_INTERVAL_RANGE)
    return float(
        intervals_s[
            (min_interval_s < intervals_s)
            & (intervals_s < max_interval_s + _TIMESTAMP_RESOLUTION_S)
        ].mean()
    )
