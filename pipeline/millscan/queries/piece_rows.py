"""All stored rows of one piece, read from the partitions that hold them."""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from millscan.config.setup import Setup
from millscan.pieces.extent import PieceExtent, is_blocking_gap
from millscan.pieces.piece import NO_METAL_REASON
from millscan.pieces.setup_context import SetupContext
from millscan.results.read import get_earlier_passes, read_rows_with_day
from millscan.results.retention import is_day_expired
from millscan.results.schema import TABLE_SCHEMAS
from millscan.results.setup_store import StoredSetupReader
from millscan.results.stored_pieces import (
    build_piece_extent,
    create_piece_context,
    has_missing_rows,
    parse_outlines,
)

Row = dict[str, Any]
_PIECE_KEY_COLUMNS = ["line", "piece", "pass_id"]
_LARGE_COLUMNS = {"picture", "joined_ids"}


@dataclass(frozen=True, slots=True, eq=False)
class PieceRows:
    """The stored rows of one pass of a piece, without the columns `picture` and `joined_ids`.

    Attributes:
        row: Its row in `pieces`.
        pass_ids: The passes that it continues, earliest first, followed by itself.
        setup: The setup that it was inspected with.
        defects: The defects of all of `pass_ids`.
        dismissed: The dismissed detections of all of `pass_ids`.
        frames: The frames of all of `pass_ids`.
        gaps: Its rows in `gaps`.
        repeats: Its rows in `repeats`.
        replaced_by: The ID of the later pass that continues it, if any.
        has_pending_frames: Whether more frames of the piece have arrived that have no verdict yet.
        is_verdict_only: Whether retention has deleted rows of any of `pass_ids`, so that only
            `row` is reliable.
    """

    row: Row
    pass_ids: list[str]
    setup: Setup
    defects: pa.Table
    dismissed: pa.Table
    frames: pa.Table
    gaps: list[Row]
    repeats: list[Row]
    replaced_by: str | None
    has_pending_frames: bool
    is_verdict_only: bool

    @property
    def attributes(self) -> dict[str, str]:
        """The piece's attributes, such as its order and alloy."""
        return dict(json.loads(self.row["attributes"] or "{}"))

    @property
    def outlines(self) -> dict[str, list[float]]:
        """The metal's bounds (left, start, right, end) by face in mm, or by camera in pixels."""
        return parse_outlines(self.row, self.setup)

    @property
    def context(self) -> SetupContext:
        """The context of `setup`, for the cameras that saw the piece."""
        return create_piece_context(self.row, self.setup)

    @property
    def extent(self) -> PieceExtent:
        """The piece's metal and gaps, as the input to grading."""
        is_inspected = self.row["coverage"] > 0 and self.row["rule"] != NO_METAL_REASON
        return build_piece_extent(self.row, self.gaps, self.setup, has_inspected_metal=is_inspected)

    @property
    def blocking_gaps(self) -> list[Row]:
        """The gaps that prevent a `pass` verdict."""
        extent, context = self.extent, self.context
        return [
            row
            for row, gap in zip(self.gaps, extent.gaps, strict=True)
            if is_blocking_gap(gap, extent.metal_y_range, context)
        ]

    @property
    def uninspected_ends(self) -> list[str]:
        """Those of `head` and `tail` that are in a gap, which makes the true length unknown."""
        start, end = self.row["start_mm"], self.row["end_mm"]
        gaps = self.blocking_gaps if end is not None else []
        has_head_gap, has_tail_gap = (
            any(gap["start_mm"] < start - 1 for gap in gaps),
            any(gap["end_mm"] > end + 1 for gap in gaps),
        )
        return ["head"] * has_head_gap + ["tail"] * has_tail_gap

    def add_relative_positions(self, finds: list[Row]) -> list[Row]:
        """Add `along` and `across` in place to those `finds` with a known position, and return all.

        They are the distances of the box's center from the piece's head and from its edge at the
        lowest x, in mm, or in pixels on an unscaled line.
        """
        outlines = self.outlines
        for find in finds:
            in_mm = find["x_mm"] is not None
            outline = outlines.get(find["face"] if in_mm else find["camera"])
            if outline and in_mm:
                find["along"], find["across"] = find["y_mm"] - outline[1], find["x_mm"] - outline[0]
            elif outline and find["row"] is not None:
                find["along"] = find["row"] + (find["y1"] - find["y0"]) / 2 - outline[1]
                find["across"] = (find["x0"] + find["x1"]) / 2 - outline[0]
        return finds


def read_pieces(
    output_directory: Path,
    manifest: Row,
    setup_reader: StoredSetupReader,
    piece_keys: list[tuple[str, str, str]],
) -> list[PieceRows]:
    """Return the rows of each requested piece, in order. Unknown pieces are omitted.

    Args:
        output_directory: The run's output directory.
        manifest: Its manifest, for the retention cutoffs.
        setup_reader: The reader of its stored setups.
        piece_keys: The partition day, line name and pass ID of each piece.
    """
    days = {day for day, _, _ in piece_keys}
    cutoffs = manifest.get("kept_from", {})
    # A piece's later rows go to another partition only once its own partition has begun to expire.
    continuations = read_rows_with_day(
        output_directory,
        "pieces",
        pc.field("continues").is_valid(),
        None if cutoffs else days,
        ["line", "pass_id", "continues"],
    )
    read_days = partial(
        _read_pieces, output_directory, manifest, setup_reader, piece_keys, continuations
    )
    pieces = read_days(days)
    if cutoffs and any(map(_has_missing_rows, pieces)):
        pieces = read_days(None)
    return [
        replace(piece, is_verdict_only=True)
        if "rows" in cutoffs and _has_missing_rows(piece)
        else piece
        for piece in pieces
    ]


def _has_missing_rows(piece: PieceRows) -> bool:
    """Return whether rows of `piece` are missing, although its own partition has not expired."""
    frame_count = int(piece.frames["span"].fill_null(1).to_numpy().sum())
    return not piece.is_verdict_only and has_missing_rows(
        piece.row, len(piece.defects), frame_count
    )


def _read_pieces(
    output_directory: Path,
    manifest: Row,
    setup_reader: StoredSetupReader,
    piece_keys: list[tuple[str, str, str]],
    continuations: pa.Table,
    days: set[str] | None,
) -> list[PieceRows]:
    """Return the requested pieces, with the rows that they have in `days`, or in all if None."""
    earlier_passes = get_earlier_passes(continuations)
    next_pass_ids = {
        (line, earlier_ids[-1]): pass_id for (line, pass_id), earlier_ids in earlier_passes.items()
    }
    pass_ids_by_piece = {key[1:]: [*earlier_passes.get(key[1:], ()), key[2]] for key in piece_keys}
    pass_filter = pc.field("pass_id").isin(
        pa.array(
            [pass_id for pass_ids in pass_ids_by_piece.values() for pass_id in pass_ids],
            pa.string(),
        )
    )
    tables = {
        name: read_rows_with_day(
            output_directory,
            name,
            pass_filter,
            days,
            [column for column in schema.names if column not in _LARGE_COLUMNS],
        )
        for name, schema in TABLE_SCHEMAS.items()
    }
    rows_by_pass: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for name in ("pieces", "gaps", "repeats"):
        for row in tables[name].to_pylist():
            rows_by_pass[name, row["line"], row["pass_id"]].append(row)
    name_filter = pc.field("piece").isin(tables["pieces"]["piece"].combine_chunks())
    graded_passes, frame_passes = (
        read_rows_with_day(output_directory, name, name_filter, days, _PIECE_KEY_COLUMNS)
        for name in ("pieces", "frames")
    )
    open_passes = (
        frame_passes.join(
            graded_passes.select(_PIECE_KEY_COLUMNS), _PIECE_KEY_COLUMNS, join_type="left anti"
        )
        .group_by(_PIECE_KEY_COLUMNS)
        .aggregate([])
    )
    open_pieces = {(row["line"], row["piece"]) for row in open_passes.to_pylist()}
    pieces = []
    for (line, pass_id), pass_ids in pass_ids_by_piece.items():
        piece_filter = (pc.field("line") == line) & pc.field("pass_id").isin(pass_ids)
        pieces += [
            PieceRows(
                row,
                pass_ids,
                setup_reader.get_setup(line, row["setup"]),
                defects=tables["defects"].filter(piece_filter),
                dismissed=tables["dismissed"].filter(piece_filter),
                frames=tables["frames"].filter(piece_filter),
                gaps=rows_by_pass["gaps", line, pass_id],
                repeats=rows_by_pass["repeats", line, pass_id],
                replaced_by=next_pass_ids.get((line, pass_id)),
                has_pending_frames=(line, row["piece"]) in open_pieces,
                is_verdict_only=is_day_expired(manifest, "rows", row["day"]),
            )
            for row in rows_by_pass["pieces", line, pass_id][:1]
        ]
    return pieces
