"""The command-line interface. Commands import heavy modules lazily, so that `--help` is fast."""

import gc
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from millscan.cli import calibrate, check, dashboards, demo, models, results, review, run
from millscan.core.errors import MillscanError, require_linux

app = typer.Typer(
    help="Surface inspection for metal lines.",
    epilog=(
        "Exit status: 0 success, 1 failure, 2 invalid usage or settings, "
        "3 some input was not inspected."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "check": check.run_site_check,
    "run": run.run_inspection,
    "simulate": demo.simulate_archive,
    "train": models.run_training,
    "evaluate": models.run_evaluation,
    "classify": models.classify_image_files,
    "calibrate": calibrate.run_calibration,
    "accept": results.accept_product_change,
    "reload": results.reload_live_run,
    "report": results.generate_report,
    "serve": review.serve_results,
    "compare": review.compare_runs,
    "regrade": review.regrade_results,
    "export": results.export_results,
    "dashboards": dashboards.export_dashboards,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


def _print_version(is_requested: bool) -> None:
    """If `is_requested`, print the version and exit the program."""
    if is_requested:
        from importlib.metadata import version

        print(f"millscan {version('millscan')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    require_linux()


def main() -> None:
    """Run the command in `sys.argv`, and exit.

    A `MillscanError`, `OSError` or `MemoryError` is printed without a traceback, and sets the exit
    status.
    """
    # millscan reports corrupt files itself. This is set here so that API users keep their level.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    gc.set_threshold(20_000)  # At a threshold of 700, collection takes 20% of the startup time.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Escape names that cannot be encoded.
    try:
        app(prog_name="millscan")
    except MillscanError as error:
        print(f"millscan: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"millscan: {error}", file=sys.stderr)
        sys.exit(1)
    except MemoryError:
        print("millscan: there is not enough free memory for this command.", file=sys.stderr)
        sys.exit(1)
    finally:
        gc.freeze()  # A final garbage collection would only delay the exit.
