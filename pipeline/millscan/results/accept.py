"""Product change requests to a live run, passed as files in its output directory."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from millscan.core.atomic_io import write_file_atomically
from millscan.core.errors import ConfigError, translate_write_errors
from millscan.core.file_names import sanitize_file_name
from millscan.results.run_manifest import parse_manifest_lines, read_run_manifest

_REQUEST_DIRECTORY_NAME = ".accept"
_CAMERA_CHANGE_CONTENT = b"camera-changed"  # a product change request is an empty file


def request_product_acceptance(
    output_directory: Path, line_names: Sequence[str] = (), *, has_camera_changed: bool = False
) -> list[str]:
    """Ask a live run to accept the lines' current images as their baseline, without waiting.

    Args:
        output_directory: The run's output directory.
        line_names: The lines whose product has changed. May be empty if only one line is live.
        has_camera_changed: Also reset the baseline that each camera has for all products.

    Returns:
        The names of the lines for which a request was written.

    Raises:
        ConfigError: The run is a replay, a name is not that of a live line, or `line_names` is
            empty and several lines are live.
    """
    lines = parse_manifest_lines(read_run_manifest(output_directory))
    live_names = [
        name
        for name, line in lines.items()
        if any(camera.is_live for camera in line.cameras.values())
    ]
    if not live_names:
        raise ConfigError(
            f"{output_directory} is a replay. "
            "List the first piece of each product in pieces.new_products."
        )
    if unknown_names := set(line_names) - set(live_names):
        raise ConfigError(
            f"{output_directory} has no live line {min(unknown_names)}, "
            f"only {', '.join(live_names)}."
        )
    if not line_names and len(live_names) > 1:
        raise ConfigError(
            f"Pass --line with the line whose product has changed: {', '.join(live_names)}."
        )
    with translate_write_errors(output_directory):
        (output_directory / _REQUEST_DIRECTORY_NAME).mkdir(exist_ok=True)
        for name in line_names or live_names:
            request_path = output_directory / _REQUEST_DIRECTORY_NAME / sanitize_file_name(name)
            if has_camera_changed:
                write_file_atomically(request_path, _CAMERA_CHANGE_CONTENT)
            else:
                request_path.touch()
    return list(line_names or live_names)


def list_acceptance_requests(output_directory: Path, line_names: Iterable[str]) -> dict[str, Path]:
    """Return the request file in `output_directory` of each of `line_names` that has one.

    The caller deletes a file once it has handled the request.
    """
    request_paths = {
        name: output_directory / _REQUEST_DIRECTORY_NAME / sanitize_file_name(name)
        for name in line_names
    }
    return {name: path for name, path in request_paths.items() if path.exists()}


def is_camera_change_request(request_path: Path) -> bool:
    """Return whether the file at `request_path` also asks for the cameras' own baselines' reset."""
    with suppress(OSError):
        return request_path.read_bytes() == _CAMERA_CHANGE_CONTENT
    return False
