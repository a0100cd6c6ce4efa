"""Inference of the capture order and the frame counter from all the file names of one piece."""

import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from millscan.config.line import PieceSettings
from millscan.ingest.daylight_saving import sort_across_clock_change
from millscan.ingest.frame_counter import WRAP_TOLERANCE_STEPS, FrameFileName

_MIN_SINGLE_STEP_FRACTION = 0.6  # of a counter's increments, which must equal `counter_step`
_MIN_WRAP_VALUE = 99  # a lower maximum is a wraparound only with `counter_wraps`
_MAX_COUNTER_DIGITS = 18  # fits in int64
_MIN_ROLLOVER_JUMP = 20  # days or hours by which a timestamp falls at the end of a month or a day
_TIME_OF_DAY_PATTERN = re.compile(r"[0-2]\d[0-5]\d[0-5]\d")
_DigitColumn = list[str]  # the digits of one numeric field, for each file name


def sort_piece_files(
    paths: list[str], names: list[FrameFileName], settings: PieceSettings
) -> list[tuple[str, str | None]]:
    """Sort the files of one piece into capture order.

    Args:
        paths: The files, sorted by name. Their mtimes resolve ambiguous cases.
        names: The parsed name of each path.
        settings: Provides `counter_step` and `counter_wraps`.

    Returns:
        (path, counter digits) pairs. The digits are None if there is no counter, or if parsing the
        names one at a time already identifies it.
    """
    if not names[0].counter_digits and (clock_order := sort_across_clock_change(paths, names)):
        return [(paths[i], None) for i in clock_order]
    has_varying_timestamps = len({name.parse_timestamps() for name in names}) > 1
    columns = _extract_varying_columns(names)
    counter_columns = [
        column
        for column in columns
        if names[0].counter_digits
        or is_counter_sequence(_to_integers(column).tolist(), settings.counter_step)
    ]
    if not counter_columns or (has_varying_timestamps and not names[0].counter_digits):
        return [(paths[i], None) for i in _compute_rollover_order(names)]
    if len(counter_columns) > 1:  # one of them may count down
        counter_columns.sort(
            key=lambda column: _count_mtime_decreases(paths, np.argsort(_to_integers(column)))
        )
    values = _to_integers(counter_columns[0])
    order = np.argsort(values, kind="stable")
    increments = np.diff(values[order])
    low_indices, high_indices = np.split(order, [increments.argmax() + 1])
    if 2 * increments.max() > values.max() and _is_wraparound(
        int(values.max()), paths, np.r_[high_indices, low_indices], settings
    ):
        order = np.r_[high_indices, low_indices]
    is_trivial = len(columns) == len({name.compute_template() for name in names}) == 1 and all(
        np.diff(order) > 0
    )
    is_trivial |= all(map(_TIME_OF_DAY_PATTERN.fullmatch, counter_columns[0]))
    return [(paths[i], None if is_trivial else counter_columns[0][i]) for i in order]


def _extract_varying_columns(names: list[FrameFileName]) -> list[_DigitColumn]:
    """Return each numeric field that has the same token index in all `names` and varies."""
    if all(name.counter_digits for name in names):
        rows = [[("", str(name.counter_digits))] for name in names]
    else:
        rows = [name.parse_tokens() for name in names]
    if (
        len({len(row) for row in rows}) > 1
        or len({bool(name.counter_digits) for name in names}) > 1
    ):
        return []
    token_columns = (list(zip(*tokens, strict=True)) for tokens in zip(*rows, strict=True))
    return [
        list(digits)
        for prefixes, digits in token_columns
        if len(set(prefixes)) == 1 < len(set(digits)) and all(digits)
    ]


def _to_integers(column: _DigitColumn) -> NDArray[np.int64]:
    """Parse the last `_MAX_COUNTER_DIGITS` digits of each string as a decimal integer."""
    return np.array([int(digits[-_MAX_COUNTER_DIGITS:]) for digits in column])


def is_counter_sequence(values: list[int], step: int) -> bool:
    """Return whether there are three or more `values`, all distinct and mostly `step` apart."""
    increments = [high - low for low, high in pairwise(sorted(values))]
    return (
        all(increments)
        and increments.count(step) >= _MIN_SINGLE_STEP_FRACTION * (len(increments) - 1) > 0
    )


def _compute_rollover_order(names: list[FrameFileName]) -> list[int]:
    """Return the indices of `names`, rotated if their timestamps cross a month's end or midnight.

    Timestamps that start with the day or the hour sort incorrectly across such a rollover.
    """
    order = list(range(len(names)))
    if not all(timestamps_per_name := [name.parse_timestamps() for name in names]):
        return order
    increments = np.diff([int(timestamps[0][:2]) for timestamps in timestamps_per_name])
    split_indices = np.flatnonzero(increments >= _MIN_ROLLOVER_JUMP) + 1
    return (
        order[split_indices[0] :] + order[: split_indices[0]]
        if len(split_indices) == 1 and (increments >= 0).all()
        else order
    )


def _count_mtime_decreases(paths: list[str], order: NDArray[np.intp]) -> float:
    """Count the files that are older than their predecessor in `order`.

    The result is infinite if the mtimes are all equal or cannot be read.
    """
    with suppress(OSError):
        mtime_deltas = np.diff([Path(paths[i]).stat().st_mtime_ns for i in order])
        return float(np.count_nonzero(mtime_deltas < 0)) if mtime_deltas.any() else np.inf
    return np.inf


def _is_wraparound(
    max_value: int, paths: list[str], order: NDArray[np.intp], settings: PieceSettings
) -> bool:
    """Return whether a large counter jump is a wraparound, as opposed to lost frames.

    It is if `counter_wraps` is set, or if `max_value` is close to a power of 10 or 2 and the
    mtimes confirm `order`.
    """
    wrap_limits = (10 ** len(str(max_value - 1)), 1 << (max_value - 1).bit_length())
    is_near_limit = (
        max_value >= _MIN_WRAP_VALUE
        and min(wrap_limits) - max_value <= WRAP_TOLERANCE_STEPS * settings.counter_step
    )
    return settings.counter_wraps or (is_near_limit and not _count_mtime_decreases(paths, order))
