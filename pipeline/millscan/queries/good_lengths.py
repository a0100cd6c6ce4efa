"""The good lengths of a piece: what remains when everything that counts against it is cut out."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from millscan.pieces.extent import Interval, compute_uncropped_range, subtract_intervals
from millscan.pieces.grading import VERDICTS
from millscan.pieces.piece import PieceGrade
from millscan.queries.piece_rows import PieceRows
from millscan.queries.regrading import grade_stored_piece
from millscan.results.read import compute_boxes_on_piece


class GoodLength(NamedTuple):
    """A section of a piece that passes.

    Attributes:
        start_mm: Its start, measured from the piece's head.
        end_mm: Its end, measured from the piece's head.
        defect_count: The number of allowed defects that overlap it.
    """

    start_mm: float
    end_mm: float
    defect_count: int


def get_disqualifying_reason(piece: PieceRows) -> str | None:
    """Return why no part of `piece` can be certified, as a clause, or None if a part may be."""
    if piece.is_verdict_only:
        return "retention has removed rows that its verdict was based on"
    if piece.replaced_by or piece.has_pending_frames:
        return "more of its frames arrived after this verdict"
    if piece.row["doubt"]:
        return f"the entire piece is in doubt ({piece.row['doubt']})"
    if not piece.extent.has_inspected_metal:
        return "none of its metal was inspected"
    verdict = grade_stored_piece(piece, piece.defects).grade.verdict
    if VERDICTS.index(verdict) < VERDICTS.index(piece.row["verdict"]):
        return "its stored rows do not account for its verdict"
    return None


def compute_good_lengths(
    piece: PieceRows, defects: pa.Table, min_length_mm: float
) -> list[GoodLength]:
    """Return the sections without a cropped end, a blocking gap or a defect that does not pass.

    The piece is graded as a whole, because a section alone may hold too few defects of a series
    or a count to match their rule. The sections are sorted from the head.

    Args:
        piece: A piece with metal on a line with a scale, and no `get_disqualifying_reason`.
        defects: The defects to use in place of the piece's own.
        min_length_mm: Shorter sections are omitted.
    """
    head, tail = piece.row["start_mm"], piece.row["end_mm"]
    piece_grade = grade_stored_piece(piece, defects)
    _, starts, _, ends = compute_boxes_on_piece(defects, np.zeros(len(defects), bool))
    is_cut = np.zeros(len(defects), bool)
    for grade in piece_grade.rule_grades:
        is_cut[grade.involved_indices] |= grade.verdict != "pass"
    cuts = [
        *((gap.start_position, gap.end_position) for gap in piece_grade.blocking_gaps),
        *zip(starts[is_cut].tolist(), ends[is_cut].tolist(), strict=True),
        *_iter_missed_repeats(piece_grade, starts.tolist(), ends.tolist(), is_cut.tolist()),
    ]
    starts, ends = np.sort(starts), np.sort(ends)
    return [
        GoodLength(
            start - head,
            end - head,
            int(np.searchsorted(starts, end) - np.searchsorted(ends, start, "right")),
        )
        for start, end in subtract_intervals(
            compute_uncropped_range((head, tail), piece.context), cuts
        )
        if end - start >= min_length_mm
    ]


def _iter_missed_repeats(
    piece_grade: PieceGrade, starts: list[float], ends: list[float], is_cut: list[bool]
) -> Iterator[Interval]:
    """Yield the interpolated y range of each undetected mark between two cut marks of a series."""
    for series in piece_grade.repeats:
        for previous, following in pairwise(series.member_indices.tolist()):
            if is_cut[previous] and is_cut[following]:
                point_count = round((starts[following] - starts[previous]) / series.period) + 1
                start_ys, end_ys = (
                    np.linspace(ys[previous], ys[following], max(point_count, 2))[1:-1].tolist()
                    for ys in (starts, ends)
                )
                yield from zip(start_ys, end_ys, strict=True)
