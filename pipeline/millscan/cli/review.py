"""The `serve`, `compare` and `regrade` commands."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from millscan.cli.results import ResultsArgument
from millscan.cli.terminal import format_counts, print_message
from millscan.core.errors import ConfigError, MillscanError

_MAX_LISTED_CHANGES = 20


def serve_results(
    results_directory: ResultsArgument,
    host: Annotated[
        str,
        Option(
            "--host",
            help="The address to listen on. A non-loopback address requires an access token in "
            "MILLSCAN_TOKEN.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int,
        Option("--port", min=0, max=65535, help="The port to listen on. 0 selects a free port."),
    ] = 8470,
    allowed_host_names: Annotated[
        list[str] | None,
        Option(
            "--name", help="An additional host name that clients may connect to. May be repeated."
        ),
    ] = None,
) -> None:
    """Serve the review web application.

    Use it to browse results, record decisions on pieces, and label detections.
    """
    try:
        from waitress.server import create_server

        from millscan.review.access_control import AccessController
        from millscan.review.server import create_app
    except ModuleNotFoundError as error:
        raise ConfigError(
            "`serve` needs optional dependencies. Install millscan[review]."
        ) from error

    app = create_app(
        results_directory,
        AccessController(host, os.environ.get("MILLSCAN_TOKEN"), allowed_host_names or ()),
    )
    address = "127.0.0.1" if host == "localhost" else host
    try:
        server = create_server(
            app,
            host=address,
            port=port,
            threads=8,
            max_request_body_size=app.config["MAX_CONTENT_LENGTH"],
        )
    except (OSError, ValueError) as error:
        raise MillscanError(
            f"Cannot serve on {host}, port {port}: {error}. Try another --port or --host."
        ) from error
    url_host = f"[{address}]" if ":" in address else address
    print_message(
        f"Serving {results_directory} at "
        f"http://{url_host}:{getattr(server, 'effective_port', port)}/ until Ctrl-C."
    )
    server.run()


def compare_runs(
    old_directory: Annotated[
        Path, Argument(metavar="OLD", help="The results directory of the baseline run.")
    ],
    new_directory: Annotated[
        Path,
        Argument(metavar="NEW", help="The results directory of another run on the same archive."),
    ],
    output_path: Annotated[
        Path | None,
        Option(
            "--out",
            metavar="HTML",
            help="The HTML report to write. Default: NEW/compare.html, or none with --json.",
        ),
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the comparison as one JSON object.")
    ] = False,
) -> None:
    """Compare the verdicts and defects of two runs."""
    from millscan.comparison import changes
    from millscan.comparison.page import write_comparison
    from millscan.results.read import translate_read_errors

    with translate_read_errors(old_directory, new_directory):
        comparison = changes.compare(old_directory, new_directory)
    if as_json:
        print(json.dumps(comparison))
    else:
        for line in _format_comparison_lines(comparison):
            print_message(line)
    if output_path or not as_json:
        with translate_read_errors(old_directory, new_directory):
            write_comparison(
                comparison, report_path := output_path or new_directory / "compare.html"
            )
        print_message(f"\nReport with images: {report_path}", to_stderr=as_json)


def regrade_results(
    results_directory: ResultsArgument,
    recipe: Annotated[
        str,
        Option("--recipe", metavar="NAME|FILE", help="The recipe or site with the new rules."),
    ],
    output_directory: Annotated[
        Path, Option("--out", help="A new directory for the regraded results.")
    ],
) -> None:
    """Apply new grading rules to stored results.

    No frames are read.
    """
    from millscan.results.read import open_table, translate_read_errors
    from millscan.results.regrade import regrade

    notes: list[str] = []
    with translate_read_errors(results_directory):
        counts = regrade(results_directory, output_directory, recipe, report_note=notes.append)
    print_message(f"Pieces     {format_counts(counts)}")
    rule_names = (
        open_table(output_directory, "pieces").to_table(["rule"])["rule"].drop_null().to_pylist()
    )
    print_message(f"By rule    {format_counts(Counter(rule_names))}")
    for note in notes:
        print_message(note)
    print_message(f"To see what changed: millscan compare {results_directory} {output_directory}")


def _format_comparison_lines(comparison: dict[str, Any]) -> Iterator[str]:
    """Yield a summary of setting, verdict and defect changes between two runs.

    Each list of changes is truncated to `_MAX_LISTED_CHANGES` entries.
    """
    from millscan.comparison.changes import CHANGE_KINDS, count_label_transitions

    pieces, defects = comparison["pieces"], comparison["defects"]
    for side in ("old", "new"):
        if not comparison[side]["finished"]:
            yield f"The run in {comparison[side]['folder']} has not finished."
        if unmatched_pieces := pieces[f"only_{side}"]:
            yield (
                f"{len(unmatched_pieces):,} pieces are only in {comparison[side]['folder']}, "
                "and were not compared."
            )
    for change in comparison["settings"][:_MAX_LISTED_CHANGES]:
        yield f"{change['key']}: {change['old']} -> {change['new']}"
    yield f"Verdicts changed: {len(pieces['changed']):,} of {pieces['compared']:,} pieces"
    for change in pieces["changed"][:_MAX_LISTED_CHANGES]:
        old_verdict, new_verdict = (
            f"{grade['verdict']} ({grade['rule']})" if grade["rule"] else grade["verdict"]
            for grade in (change["old"], change["new"])
        )
        yield f"  {change['line']}, {change['piece']}: {old_verdict} -> {new_verdict}"
    if len(pieces["changed"]) > _MAX_LISTED_CHANGES:
        yield f"  and {len(pieces['changed']) - _MAX_LISTED_CHANGES:,} more"
    for kind in CHANGE_KINDS:
        yield f"Defects {kind}: {len(defects[kind]):,}"
        yield from (
            f"  {count:,} {transition}"
            for transition, count in count_label_transitions(defects[kind])[:_MAX_LISTED_CHANGES]
        )
    if uncompared_defects := defects["not_compared"]:
        yield f"Defects in a coverage gap of the other run: {len(uncompared_defects):,}"
    yield f"Defects unchanged: {defects['unchanged']:,}"
