"""The `report`, `export`, `accept` and `reload` commands."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from millscan.cli.terminal import format_counts, print_message
from millscan.core.errors import ConfigError

ResultsArgument = Annotated[Path, Argument(metavar="DIR", help="A run's results directory.")]


def generate_report(
    results_directory: ResultsArgument,
    piece_name: Annotated[str | None, Option("--piece", help="Report only this piece.")] = None,
    output_path: Annotated[
        Path | None,
        Option("--out", metavar="HTML", help="The file to write. Default: a file in DIR."),
    ] = None,
    certificate: Annotated[
        bool,
        Option("--certificate", help="Write a printable customer certificate for --piece."),
    ] = False,
    min_length_m: Annotated[
        float | None,
        Option(
            "--least-m",
            min=0,
            max=1e6,
            help="List the piece's good lengths of at least this many meters. "
            "Implies --certificate.",
        ),
    ] = None,
) -> None:
    """Write an HTML report or a certificate.

    The report is a single file with each piece's defect map, thumbnails and verdict.
    """
    from millscan.core.file_names import sanitize_file_name
    from millscan.reports.certificate import write_certificate
    from millscan.reports.page import write_report
    from millscan.results.read import translate_read_errors

    kind = "certificate" if certificate or min_length_m is not None else "report"
    path = output_path or results_directory / (
        "report.html" if piece_name is None else f"{kind}-{sanitize_file_name(piece_name)}.html"
    )
    with translate_read_errors(results_directory):
        if kind == "report":
            write_report(results_directory, path, piece_name)
        elif piece_name is None:
            raise ConfigError("A certificate is for one piece. Select it with --piece.")
        else:
            write_certificate(results_directory, path, piece_name, min_length_m)
    print_message(str(path))


def export_results(
    results_directory: ResultsArgument,
    output_directory: Annotated[
        Path | None, Option("--out", help="The directory for the CSV or COCO files.")
    ] = None,
    database_url: Annotated[
        str | None,
        Option(
            "--to",
            metavar="URL",
            help="Export to this database: postgresql://USER@HOST/NAME or sqlite:///FILE.",
        ),
    ] = None,
    follow: Annotated[
        bool, Option("--follow", help="Keep exporting new rows to the database until Ctrl-C.")
    ] = False,
    raw: Annotated[
        bool,
        Option("--raw", help="Do not escape CSV text that a spreadsheet would run as a formula."),
    ] = False,
    coco: Annotated[
        bool,
        Option("--coco", help="Export the reviewers' labels and their frames in COCO format."),
    ] = False,
) -> None:
    """Export results to CSV or a database, or labels to COCO."""
    from millscan.results.read import export_csv, translate_read_errors

    if database_url and not (output_directory or raw or coco):
        _export_to_database(results_directory, database_url, follow=follow)
        return
    if not output_directory or database_url or follow:
        raise ConfigError(
            "Pass either --out DIR (optionally with --raw or --coco), "
            "or --to URL (optionally with --follow)."
        )
    if coco:
        from millscan.datasets.reviewed import export_coco

        for line in export_coco(results_directory, output_directory).problems.format_lines():
            print_message(line, to_stderr=True)
        print_message(str(output_directory / "labels.json"))
        return
    with translate_read_errors(results_directory):
        paths = export_csv(results_directory, output_directory, raw=raw)
    for path in paths:
        print_message(str(path))


def _export_to_database(results_directory: Path, database_url: str, *, follow: bool) -> None:
    """Export new rows once and print their counts, or with `follow`, export until Ctrl-C.

    Raises `ConfigError` if the `database` extra is not installed.
    """
    try:
        from millscan.results.database import DatabaseExporter

        exporter = DatabaseExporter(results_directory, database_url)
    except ImportError as error:
        raise ConfigError(
            "`export --to` needs optional dependencies. Install millscan[database]."
        ) from error
    if follow:
        with suppress(KeyboardInterrupt):
            exporter.export_continuously(lambda message: print_message(message, to_stderr=True))
    else:
        print_message(
            f"New rows in {exporter.redacted_url}: {format_counts(exporter.export_new_rows())}"
        )


def accept_product_change(
    results_directory: ResultsArgument,
    line_names: Annotated[
        list[str] | None,
        Option(
            "--line",
            help="The line whose product changed. Required if the run has several live lines. "
            "May be repeated.",
        ),
    ] = None,
    has_camera_changed: Annotated[
        bool,
        Option(
            "--camera-changed",
            help="Also reset the edge sharpness and frame width that each camera keeps for all "
            "products. Use it after a change of optics, or for a product with rounded edges.",
        ),
    ] = False,
) -> None:
    """Reset a live line's camera baselines.

    Use this after a product change, so that the new appearance is not reported as a camera fault.
    """
    from millscan.results.accept import request_product_acceptance

    accepted_lines = ", ".join(
        request_product_acceptance(
            results_directory, line_names or (), has_camera_changed=has_camera_changed
        )
    )
    print_message(f"The camera baselines of {accepted_lines} will be reset at the next commit.")


def reload_live_run(results_directory: ResultsArgument) -> None:
    """Reload a live run's site file and recipes.

    Each line applies the new settings from its next piece.
    """
    from millscan.results.reload_requests import format_reload_outcome, request_reload

    if error_message := request_reload(results_directory):
        raise ConfigError(format_reload_outcome(error_message))
    print_message(format_reload_outcome(None))
