"""The `check` command."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from millscan.cli.run import RecipeOption
from millscan.cli.terminal import print_message, show_progress
from millscan.core.errors import ConfigError


def run_site_check(
    site_path: Annotated[Path, Argument(metavar="SITE", help="The site's YAML file.")],
    report_path: Annotated[
        Path, Option("--out", metavar="HTML", help="The HTML report to write.")
    ] = Path("check.html"),
    line_names: Annotated[
        list[str] | None, Option("--line", help="Check only this line. May be repeated.")
    ] = None,
    piece_names: Annotated[
        list[str] | None, Option("--piece", help="Sample only this piece. May be repeated.")
    ] = None,
    recipe: RecipeOption = None,
    target: Annotated[
        str | None,
        Option(
            "--target",
            metavar="WIDTH[xLENGTH]",
            help="Measure the pixel size, using the first piece as a calibration target of this "
            "size in mm.",
        ),
    ] = None,
    flat_field_directory: Annotated[
        Path | None,
        Option(
            "--flat-field",
            metavar="DIR",
            help="Save each camera's flat-field image in this directory. The sampled metal must "
            "be uniform and defect-free.",
        ),
    ] = None,
    timeout_s: Annotated[
        float,
        Option(
            "--wait",
            min=0.1,
            max=600,
            help="The timeout in seconds for a camera stream or an MQTT broker.",
        ),
    ] = 10,
) -> None:
    """Check a site's settings, cameras and connections.

    Writes an HTML report, and does not start a run. Exits with status 1 if there is a fault.
    """
    from millscan.commissioning.page import check_site
    from millscan.config.site import load_site
    from millscan.finders.setups import create_job

    target_size_mm = _parse_target_size(target) if target else None
    job = create_job(
        load_site(site_path, replay={"lines": line_names, "pieces": piece_names}), Path(), recipe
    )
    with show_progress("Checking"):
        diagnostics = check_site(
            job,
            report_path,
            target_size_mm=target_size_mm,
            flat_field_directory=flat_field_directory,
            timeout_s=timeout_s,
        )
    for level, subject, message in diagnostics:
        print_message(f"{level:<9}{subject}: {message}")
    print_message(f"\nReport with images: {report_path}")
    raise typer.Exit(any(diagnostic.level == "fault" for diagnostic in diagnostics))


def _parse_target_size(text: str) -> tuple[float, float | None]:
    """Parse `WIDTH[xLENGTH][mm]` into the width and the optional length, in mm."""
    try:
        sides_mm = [float(side) for side in text.lower().removesuffix("mm").split("x")]
    except ValueError:
        sides_mm = []
    if len(sides_mm) not in {1, 2} or not all(0 < side < math.inf for side in sides_mm):
        raise ConfigError(f"--target must be a size in mm, such as 500 or 500x300, not {text!r}.")
    return sides_mm[0], sides_mm[1] if len(sides_mm) == 2 else None
