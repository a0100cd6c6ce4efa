"""Estimation, from a replay's initial inline throughput, of whether Ray would finish sooner."""

import time

from millscan.monitor.monitor import Monitor

_RAY_STARTUP_S = 6.0
_RAY_CORE_EFFICIENCY = 0.85  # throughput per core on Ray, relative to the inline engine
_MIN_MEASUREMENT_S = 1.0


class EngineSwitchPolicy:
    """The decision to switch a replay from the inline engine to Ray.

    Args:
        monitor: Reports the progress of the inline run.
        core_count: The number of cores that Ray would use.

    Attributes:
        is_switch_required: Whether `should_switch_engine` has returned True. It is never reset.
    """

    def __init__(self, monitor: Monitor, core_count: int) -> None:
        self._monitor, self._saved_time_fraction = (
            monitor,
            1 - 1 / (_RAY_CORE_EFFICIENCY * core_count),
        )
        # (monotonic time, processed file count).
        self._first_sample: tuple[float, float] | None = None
        self.is_switch_required = False

    def should_switch_engine(self) -> bool:
        """Return whether Ray would save more time than its startup takes.

        The first frames are not timed, because they include loading the compiled code.
        """
        monitor, progress = self._monitor, self._monitor.progress
        if (
            self.is_switch_required
            or not progress
            or monitor.counters.frames.total() == monitor.initial_frame_count
        ):
            return self.is_switch_required
        self._first_sample = start_time_s, start_file_count = self._first_sample or (
            time.monotonic(),
            progress.processed_file_count,
        )
        elapsed_s, measured_file_count = (
            time.monotonic() - start_time_s,
            progress.processed_file_count - start_file_count,
        )
        remaining_s = elapsed_s  # the estimate until a large archive has been counted
        if measured_file_count and monitor.file_count:
            remaining_s *= (
                monitor.file_count - progress.processed_file_count
            ) / measured_file_count
        self.is_switch_required = (
            elapsed_s > _MIN_MEASUREMENT_S
            and remaining_s * self._saved_time_fraction > _RAY_STARTUP_S
        )
        return self.is_switch_required
