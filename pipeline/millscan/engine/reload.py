"""Reloading of changed settings during a live run."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from millscan.config.job import Job
from millscan.config.settings import iter_differences
from millscan.config.site import Site
from millscan.core.background import run_background_thread
from millscan.core.errors import ConfigError, MillscanError
from millscan.monitor.monitor import Monitor, PendingReload
from millscan.results.reload_requests import (
    format_reload_outcome,
    list_pending_reload_requests,
    write_reload_response,
)
from millscan.results.setup_store import store_setups

_POLL_INTERVAL_S = 0.1
_RELOADABLE_CAMERA_KEYS = {
    "recipe",
    "masks",
    "flat_field",
    "mm_per_px",
    "mm_per_row",
    "offset_mm",
    "lag_mm",
    "mirrored",
    "face",
}
_RELOADABLE_PIECE_KEYS = {
    "min_gap_mm",
    "length_mm",
    "width_mm",
    "new_products",
    "join_mm",
    "dismissed_pictures",
    "max_masked_share",
}
_RELOADABLE_LINE_KEYS = {
    "recipe": True,
    "products": True,
    "attributes": {"pattern", "width_from", "length_from"},
    "pieces": _RELOADABLE_PIECE_KEYS,
    "cameras": {"__all__": _RELOADABLE_CAMERA_KEYS},
}
_RELOADABLE_SITE_KEYS: dict[str, Any] = {
    "lines": {"__all__": _RELOADABLE_LINE_KEYS},
    **dict.fromkeys(("recipe", "products", "shifts", "retention", "commit_every_s"), True),
}
_log = logging.getLogger("millscan")


@contextmanager
def serve_reload_requests(
    job: Job, monitor: Monitor, read_job: Callable[[], Job]
) -> Iterator[None]:
    """Handle reload requests in a background thread for the duration of the `with` block.

    Requests come from files in the output directory, or from `monitor.reload_requested`. A failed
    reload is logged and reported, and the run keeps its settings.

    Args:
        job: The job with which the run started.
        monitor: Passes the new job to the engine, and records the outcome.
        read_job: Reads the current settings and returns a new job.
    """

    def poll_requests(stop_event: threading.Event) -> None:
        """Reload the settings on each request file or `monitor.reload_requested`, until stopped.

        The outcome is stored in `monitor`, logged and written as the response to each request.
        """
        while not stop_event.wait(_POLL_INTERVAL_S):
            requests = (
                list_pending_reload_requests(job.output_directory) if monitor.start_time else []
            )
            if requests or (monitor.reload_requested and monitor.start_time):
                monitor.reload_requested = False
                error_message = _reload_settings(job, monitor, read_job, stop_event)
                monitor.reload_error_message, monitor.reload_count = (
                    error_message,
                    monitor.reload_count + 1,
                )
                _log.warning(format_reload_outcome(error_message))
                for request in requests:
                    with suppress(OSError):
                        write_reload_response(request, error_message)

    with run_background_thread(poll_requests):
        yield


def _reload_settings(
    initial_job: Job, monitor: Monitor, read_job: Callable[[], Job], stop_event: threading.Event
) -> str | None:
    """Read the new job and wait for the engine to apply it. Return an error message, or None."""
    try:
        job = read_job()
        _validate_reloadable(initial_job.site, job.site)
        job = replace(
            job,
            setups=store_setups(job.output_directory, job.get_active_setups()),
            launch_id=initial_job.launch_id,
        )
    except Exception as error:  # an invalid edit must never stop the run
        return (
            str(error) if isinstance(error, MillscanError) else f"{type(error).__name__}: {error}"
        )
    monitor.pending_reload = pending_reload = PendingReload(job)
    while monitor.pending_reload is pending_reload:
        if stop_event.is_set():
            return "The run has ended."
        time.sleep(_POLL_INTERVAL_S / 5)
    return pending_reload.error_message


def _validate_reloadable(old_site: Site, new_site: Site) -> None:
    """Raise `ConfigError` if the sites differ in a setting that cannot be reloaded."""
    old_settings, new_settings = (
        site.model_dump(exclude=_RELOADABLE_SITE_KEYS) for site in (old_site, new_site)
    )
    changed_keys = [key for key, _, _ in iter_differences(old_settings, new_settings)]
    changed_keys += [
        f"whether {name} has a scale"
        for name, line in old_site.lines.items()
        if name in new_site.lines and line.has_scale != new_site.lines[name].has_scale
    ]
    if changed_keys:
        raise ConfigError(
            f"A change of {', '.join(changed_keys[:5])} needs a restart, which continues the same results."
        )
