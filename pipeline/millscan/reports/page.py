"""The HTML report on a run or a piece, with size limits that keep it fast to open."""

from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from millscan.core.errors import ConfigError
from millscan.pieces.grading import VERDICTS
from millscan.queries.catalog import ResultCatalog
from millscan.queries.piece_filters import append_decision_column
from millscan.queries.piece_index import build_pass_keys
from millscan.queries.piece_rows import read_pieces
from millscan.queries.piece_service import PieceReview, PieceService
from millscan.reports.detail import build_piece_detail
from millscan.reports.render import create_palette, create_template_environment, write_page
from millscan.results.decisions import DecisionStore
from millscan.results.read import (
    get_earlier_passes,
    open_table,
    read_rows_with_day,
    read_thumbnails,
)
from millscan.results.run_manifest import parse_manifest_time_zone, read_run_manifest
from millscan.results.setup_store import StoredSetupReader

MAX_LISTED_PIECES = 1000
MAX_DETAILED_PIECES = 60
MAX_PLOTTED_DEFECTS = 12_000
MAX_THUMBNAILS = 900
_LISTED_COLUMNS = [
    "line",
    "piece",
    "pass_id",
    "continues",
    "provisional",
    "time",
    "verdict",
    "rule",
    "defects",
    "coverage",
    "product",
]


def read_final_passes(output_directory: Path, piece_name: str | None) -> pa.Table:
    """Return the summary columns and `day` of the passes that no later pass continues.

    Args:
        output_directory: The run's results directory.
        piece_name: The piece to select, or None for all pieces.

    Raises:
        ConfigError: No finished piece is named `piece_name`.
    """
    rows = read_rows_with_day(
        output_directory,
        "pieces",
        None if piece_name is None else pc.field("piece") == piece_name,
        None,
        _LISTED_COLUMNS,
    )
    if piece_name is not None and not rows.num_rows:
        raise ConfigError(f"{output_directory} has no finished piece named {piece_name!r}.")
    superseded_keys = build_pass_keys(
        pa.table({"line": rows["line"], "pass_id": rows["continues"]})
    ).drop_null()
    return rows.filter(pc.invert(pc.is_in(build_pass_keys(rows), superseded_keys.combine_chunks())))


def _read_final_pass_keys(output_directory: Path) -> dict[str, str]:
    """Return the key of the final pass, for the key of each pass that was continued."""
    continuations = read_rows_with_day(
        output_directory, "pieces", pc.field("continues").is_valid(), None, _LISTED_COLUMNS
    )
    return {
        f"{line}\n{earlier_id}": f"{line}\n{pass_id}"
        for (line, pass_id), earlier_ids in get_earlier_passes(continuations).items()
        for earlier_id in earlier_ids
    }


def write_report(output_directory: Path, path: Path, piece_name: str | None = None) -> None:
    """Write a self-contained HTML report that lists pieces by descending verdict severity.

    Args:
        output_directory: The run's results directory.
        path: The file to write.
        piece_name: Limits the report to the passes of this piece. None reports on the whole run.

    Raises:
        ConfigError: No finished piece is named `piece_name`, or `path` is a directory.
    """
    manifest, pieces = (
        read_run_manifest(output_directory),
        read_final_passes(output_directory, piece_name),
    )
    piece_filter = None if piece_name is None else pc.field("piece") == piece_name
    days = None if piece_name is None else set(pieces["day"].to_pylist())
    severity = pc.index_in(pieces["verdict"], pa.array(VERDICTS))
    listed_table = pieces.take(
        pc.array_sort_indices(severity, order="descending")[:MAX_LISTED_PIECES]
    )
    decisions = DecisionStore(output_directory).read_decisions(manifest["run"])
    piece_service = (
        PieceService(ResultCatalog(output_directory, track_latest=False))
        if DecisionStore(output_directory).path.exists()
        else None
    )
    correction_times_us = piece_service.get_correction_times() if piece_service else {}
    listed_pieces = append_decision_column(
        listed_table.append_column("key", build_pass_keys(listed_table)),
        _read_final_pass_keys(output_directory) if piece_service else {},
        decisions,
        correction_times_us,
    ).to_pylist()

    piece_keys = [
        (row["day"], row["line"], row["pass_id"]) for row in listed_pieces[:MAX_DETAILED_PIECES]
    ]
    detailed_pieces = read_pieces(
        output_directory, manifest, StoredSetupReader(output_directory, manifest), piece_keys
    )
    details = [
        build_piece_detail(
            piece,
            decisions,
            correction_times_us,
            piece_service.compute_review(piece)
            if piece_service
            else PieceReview({}, [], piece.defects, []),
            MAX_PLOTTED_DEFECTS // len(piece_keys),
        )
        for piece in detailed_pieces
    ]
    for detail in details:
        detail["thumbnail_defects"] = detail["plotted_defects"][
            : min(MAX_THUMBNAILS // len(piece_keys), 120)
        ]
    thumbnail_defects = [row for detail in details for row in detail["thumbnail_defects"]]
    thumbnails = read_thumbnails(
        output_directory,
        [row["defect_id"] for row in thumbnail_defects],
        {key[0] for key in piece_keys},
    )
    for row in thumbnail_defects:
        row["picture"] = thumbnails[row["defect_id"]]

    def count_values(table_name: str, column: str) -> Counter[str]:
        """Count the rows per value of `column`, within `days` and `piece_filter`."""
        counts: Counter[str] = Counter()
        for batch in open_table(output_directory, table_name, days).to_batches(
            [column], filter=piece_filter
        ):
            counts.update(
                {row["values"]: row["counts"] for row in batch[0].value_counts().to_pylist()}
            )
        return counts

    class_counts = count_values("defects", "label")
    write_page(
        path,
        create_template_environment().get_template("report.html"),
        run_name=output_directory.absolute().name,
        piece_name=piece_name,
        manifest=manifest,
        time_zone=parse_manifest_time_zone(manifest),
        piece_count=pieces.num_rows,
        verdict_counts=Counter(pieces["verdict"].to_pylist()),
        all_verdicts=VERDICTS,
        frame_counts=count_values("frames", "status"),
        class_counts=class_counts.most_common(),
        dismissed_counts=count_values("dismissed", "label").most_common(),
        get_class_color=create_palette(class_counts),
        listed_pieces=listed_pieces,
        details=details,
    )
