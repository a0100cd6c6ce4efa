"""The `run` command, and the options that other commands share with it."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from millscan.cli.terminal import ProgressStatus, print_message, show_polled_progress
from millscan.core.errors import ConfigError

if TYPE_CHECKING:
    from millscan.api import Summary
    from millscan.config.site import Site
    from millscan.monitor.monitor import Monitor

EXIT_STATUS_INCOMPLETE = 3
"""The exit status when some input was not inspected."""
RecipeOption = Annotated[
    str | None,
    Option(
        "--recipe",
        metavar="NAME|FILE",
        help="A built-in recipe (default, paper, ingot, strip) or a YAML file.",
    ),
]
ModelOption = Annotated[
    str | None,
    Option(
        "--model",
        metavar="NAME|PATH",
        help="A bundled model's name, a trained model's directory, or an ONNX file.",
    ),
]
BitDepthOption = Annotated[
    int | None,
    Option("--bit-depth", min=8, max=16, help="The number of significant bits in 16-bit images."),
]
EngineOption = Annotated[
    Literal["auto", "ray", "inline"],
    Option(
        "--engine",
        help="The execution engine. `ray` uses parallel actors, `inline` uses one process, and "
        "`auto` uses `inline` for a short replay.",
    ),
]
MetricsPortOption = Annotated[
    int | None,
    Option("--metrics-port", min=1, max=65535, help="Serve /metrics and /health on this port."),
]


def run_inspection(
    input_path: Annotated[
        Path,
        Argument(metavar="INPUT", help="An image, a directory, a video or a site's YAML file."),
    ],
    output_directory: Annotated[
        Path,
        Option(
            "--out",
            help="The results directory. If it already contains this run, the run is resumed.",
        ),
    ],
    recipe: RecipeOption = None,
    model: ModelOption = None,
    continuous: Annotated[
        bool,
        Option(
            "--continuous",
            help="Treat each directory as one piece, and its files as consecutive frames.",
        ),
    ] = False,
    mm_per_px: Annotated[
        float | None, Option("--mm-per-px", help="The pixel size in mm, for every camera.")
    ] = None,
    bit_depth: BitDepthOption = None,
    file_pattern: Annotated[
        str | None,
        Option("--files", help="Read only files whose names match this glob, such as '*.png'."),
    ] = None,
    draw: Annotated[
        bool, Option("--draw", help="Save each frame annotated with its bounding boxes.")
    ] = False,
    append: Annotated[
        bool,
        Option(
            "--append",
            help="Add the archive's new files to existing results, using the current recipes.",
        ),
    ] = False,
    engine: EngineOption = "auto",
    device: Annotated[
        Literal["auto", "cpu", "gpu"] | None,
        Option("--device", help="The device for model inference."),
    ] = None,
    workers: Annotated[
        str | None,
        Option(
            "--workers",
            metavar="STAGE=N,...",
            help="The number of workers per stage, such as source=4,extract=8.",
        ),
    ] = None,
    cluster_address: Annotated[
        str | None,
        Option("--address", metavar="HOST:PORT", help="The address of an existing Ray cluster."),
    ] = None,
    metrics_port: MetricsPortOption = None,
    metrics_host: Annotated[
        str, Option("--metrics-host", help="The address that the metrics server listens on.")
    ] = "127.0.0.1",
    line_names: Annotated[
        list[str] | None, Option("--line", help="Inspect only this line. May be repeated.")
    ] = None,
    piece_names: Annotated[
        list[str] | None, Option("--piece", help="Inspect only this piece. May be repeated.")
    ] = None,
    since: Annotated[
        str | None,
        Option(
            "--since",
            metavar="TIME",
            help="Inspect only pieces whose first file is from this ISO 8601 time or later.",
        ),
    ] = None,
    until: Annotated[
        str | None,
        Option(
            "--until",
            metavar="TIME",
            help="Inspect only pieces whose first file is from before this ISO 8601 time.",
        ),
    ] = None,
    pace: Annotated[
        str | None,
        Option(
            "--pace",
            metavar="FPS|recorded",
            help="Replay at this frame rate per camera, or follow the files' timestamps. "
            "Default: unlimited.",
        ),
    ] = None,
) -> None:
    """Inspect images, and write the results as Parquet tables."""
    from millscan.config.site import load_site

    read_site = partial(
        load_site,
        input_path,
        continuous=continuous,
        camera={"mm_per_px": mm_per_px, "bit_depth": bit_depth, "files": file_pattern},
        device=device,
        workers=_parse_pool_sizes(workers),
        replay={
            "lines": line_names,
            "pieces": piece_names,
            "since": since,
            "until": until,
            "pace": pace,
        },
    )
    summary = run_site_with_progress(
        read_site,
        output_directory,
        append=append,
        recipe=recipe,
        model=model,
        engine=engine,
        address=cluster_address,
        draw=draw,
        metrics_port=metrics_port,
        metrics_host=metrics_host,
    )
    raise typer.Exit(0 if summary.complete else EXIT_STATUS_INCOMPLETE)


def run_site_with_progress(
    read_site: Callable[[], Site], output_directory: Path, **options: Any
) -> Summary:
    """Run a site with a progress display and signal handlers, then print and return its summary.

    Args:
        read_site: Loads the site. A live run calls it again on each reload.
        output_directory: The results directory.
        **options: Keyword arguments for `millscan.run`.
    """
    from millscan import api
    from millscan.cli.summary import format_summary_lines
    from millscan.monitor.monitor import Monitor

    is_live = read_site().is_live
    monitor, printed_states = Monitor(), dict[tuple[str, str], str]()

    def poll_status() -> ProgressStatus:
        """Print any change in a camera's state, and return the run's progress."""
        for camera_key, status in monitor.camera_statuses.items():
            if (
                status.state != "finished"
                and printed_states.get(camera_key, "running") != status.state
            ):
                printed_states[camera_key] = status.state
                print_message(
                    f"{camera_key[0]}, {camera_key[1]}: "
                    f"{status.state}{f': {status.fault}' if status.fault else ''}",
                    to_stderr=True,
                )
        if monitor.start_time is None:
            return "Starting", None
        counters = monitor.counters
        frame_count = counters.frames.total()
        frame_rate = (frame_count - monitor.initial_frame_count) / max(
            time.monotonic() - monitor.start_time, 1e-3
        )
        description = (
            f"{frame_count:,} frames, {counters.defects.total():,} defects, "
            f"{frame_rate:,.1f} frames/s"
        )
        return description, None if is_live else monitor.completed_fraction

    with _handle_signals(monitor, is_live), show_polled_progress(poll_status):
        summary = api.run(read_site, output_directory, monitor=monitor, **options)
    for line in format_summary_lines(summary):
        print_message(line)
    return summary


@contextmanager
def _handle_signals(monitor: Monitor, is_live: bool) -> Iterator[None]:
    """Make SIGINT and SIGTERM request a graceful stop, and SIGHUP a reload if `is_live`."""

    def request_stop(signal_number: int, _: object) -> None:
        """Set `monitor.stop_requested`. If already set, SIGINT raises `KeyboardInterrupt`."""
        if monitor.stop_requested and signal_number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C exits at once. The last commit stays valid.
        monitor.stop_requested = True

    previous_handlers = {
        signal_number: signal.signal(signal_number, request_stop)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    if is_live:
        previous_handlers[signal.SIGHUP] = signal.signal(
            signal.SIGHUP, lambda *_: setattr(monitor, "reload_requested", True)
        )
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _parse_pool_sizes(text: str | None) -> dict[str, str] | None:
    """Split `STAGE=N,...` into sizes by stage, which `load_site` validates. None if it is empty."""
    pairs = [entry.split("=") for entry in text.split(",")] if text else []
    if any(len(pair) != 2 for pair in pairs):
        raise ConfigError(
            f"--workers must be STAGE=N pairs, such as source=4,extract=8, not {text!r}."
        )
    return {stage.strip(): size.strip() for stage, size in pairs} or None
