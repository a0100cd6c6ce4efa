"""Reload requests to a live run, passed as files in its output directory."""

import secrets
import time
from pathlib import Path

from millscan.core.atomic_io import write_file_atomically
from millscan.core.errors import ConfigError, MillscanError, translate_write_errors
from millscan.results.run_manifest import parse_manifest_lines, read_run_manifest
from millscan.results.store import acquire_output_lock

_REQUEST_DIRECTORY_NAME = ".reload"
_RESPONSE_TIMEOUT_S = 600  # a new model may have to be compiled
_WRITER_RESTART_TIMEOUT_S = 10  # how long the output lock may be free while a writer restarts


def request_reload(output_directory: Path) -> str | None:
    """Ask the live run in `output_directory` to reload its settings, and wait for its response.

    Returns:
        The run's error message if it rejected the settings, otherwise None.

    Raises:
        ConfigError: The directory holds a replay, or no results.
        MillscanError: No run is writing to it, or no response arrives within 600 seconds.
    """
    manifest = read_run_manifest(output_directory)
    if not any(
        camera.is_live
        for line in parse_manifest_lines(manifest).values()
        for camera in line.cameras.values()
    ):
        raise ConfigError(
            f"{output_directory} is a replay. To continue with other settings, use `run --append`."
        )
    request_path = output_directory / _REQUEST_DIRECTORY_NAME / f"{secrets.token_hex(8)}.request"
    response_path, start_time = request_path.with_suffix(".answer"), time.monotonic()
    last_running_time = start_time - _WRITER_RESTART_TIMEOUT_S
    with translate_write_errors(output_directory):
        request_path.parent.mkdir(exist_ok=True)
        request_path.touch()
    try:
        while not response_path.exists():
            now = time.monotonic()
            last_running_time = now if is_writer_running(output_directory) else last_running_time
            if now - last_running_time >= _WRITER_RESTART_TIMEOUT_S:
                raise MillscanError(
                    f"No run is writing to {output_directory}. "
                    "The next run reads the current settings when it starts."
                )
            if now - start_time > _RESPONSE_TIMEOUT_S:
                raise MillscanError(
                    f"The run in {output_directory} did not respond within {_RESPONSE_TIMEOUT_S} s."
                )
            time.sleep(0.1)
        return response_path.read_text("utf-8") or None
    finally:
        request_path.unlink(missing_ok=True)
        response_path.unlink(missing_ok=True)


def is_writer_running(output_directory: Path) -> bool:
    """Return whether a writer holds the lock of `output_directory`."""
    try:
        acquire_output_lock(output_directory, 0).release()
    except ConfigError:
        return True
    return False


def list_pending_reload_requests(output_directory: Path) -> list[Path]:
    """Return the paths of the reload requests in `output_directory` that have no response yet."""
    return sorted((output_directory / _REQUEST_DIRECTORY_NAME).glob("*.request"))


def write_reload_response(request_path: Path, error_message: str | None) -> None:
    """Respond to `request_path` with `error_message` (None for success), and delete the request."""
    write_file_atomically(
        request_path.with_suffix(".answer"), (error_message or "").encode(errors="backslashreplace")
    )
    request_path.unlink(missing_ok=True)


def format_reload_outcome(error_message: str | None) -> str:
    """Return the user-facing message for a reload, where `error_message` is None on success."""
    if error_message:
        return f"Not reloaded, so the previous settings remain in use. {error_message}"
    return "Reloaded. Each line applies the settings from its next piece."
