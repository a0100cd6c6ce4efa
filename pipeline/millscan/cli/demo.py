"""The `demo` and `simulate` commands."""

import subprocess
import sys
import threading
from itertools import count
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from millscan.cli.dashboards import DEFAULT_METRICS_PORT
from millscan.cli.run import EngineOption, MetricsPortOption, run_site_with_progress
from millscan.cli.terminal import print_message, show_progress
from millscan.core.errors import require_empty_directory

_WARM_UP_SCRIPT = "import millscan; millscan.Inspector('ingot').warm_up()"


def run_demo(
    output_directory: Annotated[
        Path | None,
        Option(
            "--out", help="The output directory. It must be new or empty. Default: millscan-demo."
        ),
    ] = None,
    live: Annotated[
        bool,
        Option(
            "--live",
            help=f"Run until Ctrl-C, and serve metrics on port {DEFAULT_METRICS_PORT}.",
        ),
    ] = False,
    engine: EngineOption = "ray",
    metrics_port: MetricsPortOption = None,
) -> None:
    """Simulate and inspect two milling lines, and write a report."""
    from millscan.config.site import load_site
    from millscan.reports.page import write_report
    from millscan.simulation.archive import write_simulated_archive
    from millscan.simulation.line import SimulationSettings

    default_paths = (Path("millscan-demo" if n == 1 else f"millscan-demo-{n}") for n in count(1))
    output_directory = output_directory or next(path for path in default_paths if not path.exists())
    require_empty_directory(output_directory)
    if live:
        _run_live_demo(output_directory, engine, metrics_port or DEFAULT_METRICS_PORT)
        return
    settings = SimulationSettings(
        seed=32, lines=2, cameras=2, ingots=3, frames=4, marks=0.4, repeats=0.2, format="jpg"
    )
    print_message("Simulating two lines, each with two cameras and three ingots.")
    # The first run has to JIT-compile the pixel loops. A subprocess does so while Ray starts.
    with subprocess.Popen([sys.executable, "-P", "-c", _WARM_UP_SCRIPT], stderr=subprocess.DEVNULL):
        with show_progress("Simulating") as report_progress:
            write_simulated_archive(
                output_directory / "archive",
                settings,
                lambda fraction: report_progress("Simulating", fraction),
            )
        site = load_site(output_directory / "archive" / "site.yaml")
        run_site_with_progress(
            lambda: site, output_directory, engine=engine, draw=True, metrics_port=metrics_port
        )
    write_report(output_directory, output_directory / "report.html")
    print_message(
        f"\nOpen {output_directory / 'report.html'}. "
        f"The annotated frames are in {output_directory / 'drawn'}."
    )


def _run_live_demo(output_directory: Path, engine: str, metrics_port: int) -> None:
    """Simulate two lines in `output_directory/plant` and inspect them, until interrupted."""
    from millscan.config.site import load_site
    from millscan.simulation import live

    site, stop_event = (
        load_site(live.create_simulated_site(output_directory / "plant")),
        threading.Event(),
    )
    line_threads = [
        threading.Thread(
            target=live.run_simulated_line,
            args=(output_directory / "plant", line_number, stop_event),
        )
        for line_number in (1, 2)
    ]
    print_message(
        f"Two simulated lines are running. Metrics: http://127.0.0.1:{metrics_port}/metrics. "
        "Press Ctrl-C to stop."
    )
    print_message(f"For Grafana: millscan dashboards --out DIR --metrics-port {metrics_port}")
    for thread in line_threads:
        thread.start()
    try:
        run_site_with_progress(
            lambda: site, output_directory, engine=engine, metrics_port=metrics_port
        )
    finally:
        stop_event.set()
        for thread in line_threads:
            thread.join()
    print_message(
        f"To resume: millscan run {output_directory / 'plant' / 'site.yaml'} "
        f"--out {output_directory}"
    )


def simulate_archive(
    output_directory: Annotated[
        Path, Option("--out", help="The output directory. It must be new or empty.")
    ],
    seed: Annotated[int, Option("--seed", help="The random seed.")] = 0,
    line_count: Annotated[int, Option("--lines", help="The number of lines.")] = 1,
    camera_count: Annotated[
        int, Option("--cameras", help="The number of side-by-side cameras per line.")
    ] = 1,
    ingot_count: Annotated[int, Option("--ingots", help="The number of ingots per line.")] = 4,
    frame_count: Annotated[
        int, Option("--frames", help="The number of frames per ingot and camera.")
    ] = 4,
    width_px: Annotated[int, Option("--width", help="The frame width in pixels.")] = 4096,
    height_px: Annotated[int, Option("--height", help="The frame height in pixels.")] = 1024,
    marks_per_frame: Annotated[
        float, Option("--marks", help="The mean number of surface marks per frame.")
    ] = 2,
    repeat_fraction: Annotated[
        float, Option("--repeats", help="The fraction of ingots that have a periodic mark.")
    ] = 0,
    image_format: Annotated[
        Literal["bmp", "png", "jpg", "tif"], Option("--format", help="The image file format.")
    ] = "bmp",
) -> None:
    """Write a labeled archive of simulated ingots."""
    from millscan.config.settings import parse_settings
    from millscan.simulation.archive import write_simulated_archive
    from millscan.simulation.line import SimulationSettings

    option_values = {
        "seed": seed,
        "lines": line_count,
        "cameras": camera_count,
        "ingots": ingot_count,
        "frames": frame_count,
        "width": width_px,
        "height": height_px,
        "marks": marks_per_frame,
        "repeats": repeat_fraction,
        "format": image_format,
    }
    settings = parse_settings(SimulationSettings, option_values, "Options")
    with show_progress("Simulating") as report_progress:
        write_simulated_archive(
            output_directory, settings, lambda fraction: report_progress("Simulating", fraction)
        )
    print_message(
        f"Wrote {line_count * camera_count * ingot_count * frame_count:,} simulated frames, "
        f"labels.json and site.yaml to {output_directory}."
    )
