"""Ordering of files that are named in local time, across the end of daylight saving time."""

import re
from pathlib import Path

import numpy as np

from millscan.ingest.frame_counter import FrameFileName

_HOUR_S, _DAY_S = 3600, 86_400
_MAX_WRITE_JITTER_S = 120  # in the delay between the time in a file's name and its mtime
_REPEATED_HOURS = frozenset({23, 0, 1, 2, 3})  # in any time zone
_TIME_PATTERN = re.compile(r"(?:\d{8}|\d{6})?([0-2]\d)([0-5]\d)([0-6]\d)(?:\d{3})?")


def sort_across_clock_change(paths: list[str], names: list[FrameFileName]) -> list[int] | None:
    """Return the capture order of files whose names repeat an hour, or None if it has no effect.

    The names determine the order. An mtime only determines which occurrence of the hour a name
    refers to, so mtimes that a copy has reset have no effect.

    Args:
        paths: The files of one piece, sorted by name.
        names: The parsed name of each path.
    """
    name_times_s = []
    for name in names:
        if (time_s := _parse_time_of_day(name)) is None:
            return None
        name_times_s.append(time_s)
    if _REPEATED_HOURS.isdisjoint(time_s // _HOUR_S for time_s in name_times_s):
        return None
    try:
        mtimes_s = np.array([Path(path).stat().st_mtime for path in paths])
    except OSError:
        return None
    offsets_s = mtimes_s - name_times_s
    offsets_s -= offsets_s[0]
    offset_hours = np.round(offsets_s / _HOUR_S).astype(np.int64)
    if np.abs(offsets_s - offset_hours * _HOUR_S).max() > _MAX_WRITE_JITTER_S:
        return None
    if set((offset_hours % (_DAY_S // _HOUR_S)).tolist()) not in ({0, 1}, {0, 23}):
        return None
    order: list[int] = np.argsort(name_times_s + offset_hours * _HOUR_S, kind="stable").tolist()
    return None if order == sorted(order) else order


def _parse_time_of_day(name: FrameFileName) -> int | None:
    """Return the seconds since midnight in the timestamp of `name`, or else in its last number."""
    text = "".join(name.parse_timestamps()) or "".join(re.findall(r"\d+", name.stem)[-1:])
    match = _TIME_PATTERN.fullmatch(re.sub(r"\D", "", text))
    return int(match[1]) * _HOUR_S + int(match[2]) * 60 + int(match[3]) if match else None
