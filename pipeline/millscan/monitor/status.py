"""The status file in the output directory. Its modification time serves as the run's heartbeat."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from millscan.core.background import run_background_thread
from millscan.core.file_names import RUN_MANIFEST_FILE
from millscan.monitor.monitor import Monitor

_STATUS_FILE = ".status.json"
_WRITE_INTERVAL_S, STATUS_TIMEOUT_S = 1, 10


@contextmanager
def run_status_reporter(output_directory: Path, monitor: Monitor) -> Iterator[None]:
    """Rewrite the status file atomically every second during the `with` block.

    Args:
        output_directory: The results directory, which contains the file.
        monitor: The source of the status. Nothing is written until its run has started, and only
            then is the file deleted on exit.
    """
    temporary_path = output_directory / f"{_STATUS_FILE}.new"

    def write_status_periodically(stop_event: threading.Event) -> None:
        """Atomically rewrite the status file until `stop_event` is set, ignoring write errors.

        It holds `cameras`, `passing`, `reload_problem` and the keys of `monitor.get_health()`.
        Nothing is written before the writer's first progress report.
        """
        while not stop_event.wait(_WRITE_INTERVAL_S):
            cameras = [
                {
                    "line": line,
                    "camera": camera,
                    "state": camera_status.state,
                    "fault": camera_status.fault,
                    "quiet_s": camera_status.frame_age_s,
                }
                for (line, camera), camera_status in monitor.camera_statuses.items()
            ]
            if progress := monitor.progress:
                status = {
                    "cameras": cameras,
                    "passing": progress.open_piece_summaries,
                    "reload_problem": monitor.reload_error_message,
                }
                with suppress(OSError):  # the writer reports a full disk
                    temporary_path.write_text(json.dumps(status | monitor.get_health()), "utf-8")
                    temporary_path.replace(output_directory / _STATUS_FILE)

    try:
        with run_background_thread(write_status_periodically):
            yield
    finally:
        if monitor.start_time:
            with suppress(OSError):
                (output_directory / _STATUS_FILE).unlink()


def read_status(output_directory: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """Read a run's latest status.

    Args:
        output_directory: The results directory.
        manifest: Its parsed run manifest.

    Returns:
        The content of the status file, or defaults if it is missing or invalid, with two more keys.
        `heard` is the Unix time at which that file or the manifest was last modified. `state` is
        `running`, `stalled`, `silent` (no update for `STATUS_TIMEOUT_S`), `stopped` or `finished`.
    """
    status: dict[str, Any] = {"cameras": [], "passing": {}, "reload_problem": None, "status": "ok"}
    last_update_time = (output_directory / RUN_MANIFEST_FILE).stat().st_mtime
    with suppress(OSError, ValueError):
        last_update_time = max(last_update_time, (output_directory / _STATUS_FILE).stat().st_mtime)
        status |= json.loads((output_directory / _STATUS_FILE).read_bytes())
    state = manifest["state"]
    if state == "running" and time.time() - last_update_time > STATUS_TIMEOUT_S:
        state = "silent"
    elif state == "running" and status["status"] == "stalled":
        state = "stalled"
    return status | {"state": state, "heard": last_update_time}
