"""The per-piece template context shared by reports, certificates and the review server."""

from collections import Counter
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from millscan.queries.piece_filters import append_decision_column
from millscan.queries.piece_rows import PieceRows, Row
from millscan.queries.piece_service import PieceReview
from millscan.queries.regrading import VerdictReason, compute_verdict_reasons
from millscan.reports.maps import build_defect_maps

_MAX_PLOTTED_GAPS = 2000


def build_piece_detail(
    piece: PieceRows,
    decisions: pa.Table,
    correction_times_us: Mapping[str, int],
    review: PieceReview,
    max_plotted_defects: int,
) -> Row:
    """Return a piece's verdict reasons, defect maps, class counts and decisions, for templates.

    Args:
        piece: The piece's stored rows.
        decisions: The decisions on all pieces, oldest first.
        correction_times_us: The result of `query_correction_times`.
        review: The reviewers' labels and drawn boxes for this piece.
        max_plotted_defects: The maximum number of defects on the maps, not counting drawn boxes.
    """
    row = piece.row
    piece_filter = (pc.field("line") == row["line"]) & pc.field("pass_id").isin(piece.pass_ids)
    stored_reason = VerdictReason(row["verdict"], row["rule"], row["defect_ids"])
    all_reasons = [] if piece.is_verdict_only else compute_verdict_reasons(piece, piece.defects)
    other_reasons = [
        reason for reason in all_reasons if reason.rule and reason.rule != stored_reason.rule
    ]
    deciding_ids = [
        defect_id
        for reason in (stored_reason, *other_reasons)
        if reason.verdict == stored_reason.verdict
        for defect_id in reason.defect_ids
    ]
    plotted_defects = select_ranked_finds(
        piece, piece.defects, deciding_ids, 0, max_plotted_defects
    )
    piece_decisions = decisions.filter(piece_filter).to_pylist()[::-1]
    drawn_finds = [find | {"is_deciding": False} for find in review.drawn_finds]
    return {
        "piece": row,
        "rows": piece,
        "reasons": [stored_reason, *other_reasons],
        "deciding_ids": deciding_ids,
        "plotted_defects": plotted_defects,
        "maps": []
        if piece.is_verdict_only
        else build_defect_maps(
            piece, drawn_finds + plotted_defects, piece.gaps[:_MAX_PLOTTED_GAPS]
        ),
        "label_counts": Counter(
            [*piece.defects["label"].to_pylist(), *(find["label"] for find in drawn_finds)]
        ).most_common(),
        "review": review,
        "decisions": piece_decisions,
        "decision": next(
            (decision for decision in piece_decisions if decision["pass_id"] == row["pass_id"]),
            None,
        ),
        "decision_state": _get_decision_state(
            piece, decisions.filter(piece_filter), correction_times_us
        ),
    }


def _get_decision_state(
    piece: PieceRows, decisions: pa.Table, correction_times_us: Mapping[str, int]
) -> str | None:
    """Return the piece's `decision` as the queue has it: a valid decision, `waiting` or None."""
    *earlier_keys, key = (f"{piece.row['line']}\n{pass_id}" for pass_id in piece.pass_ids)
    table = pa.table({"key": [key], "verdict": [piece.row["verdict"]]})
    state: str | None = append_decision_column(
        table, dict.fromkeys(earlier_keys, key), decisions, correction_times_us
    )["decision"][0].as_py()
    return "waiting" if state and (piece.replaced_by or piece.has_pending_frames) else state


def select_ranked_finds(
    piece: PieceRows, finds: pa.Table, deciding_ids: list[str], offset: int, limit: int
) -> list[Row]:
    """Return a slice of `finds`: those that decided the verdict first, then by descending size.

    Each row gains `is_deciding`, `size` (width plus length, in pixels) and, where known, its
    position on the piece.

    Args:
        piece: The piece that the detections belong to.
        finds: Rows of the defects table or the dismissed table.
        deciding_ids: The IDs of the defects that decided the verdict.
        offset: The number of sorted rows to skip.
        limit: The maximum number of rows to return.
    """
    width, length = (pc.subtract(finds[f"{axis}1"], finds[f"{axis}0"]) for axis in "xy")
    is_deciding = pc.is_in(finds["defect_id"], pa.array(deciding_ids, pa.string()))
    table = finds.append_column("is_deciding", is_deciding).append_column(
        "size", pc.add(width, length)
    )
    order = pc.sort_indices(table, [("is_deciding", "descending"), ("size", "descending")])
    return piece.add_relative_positions(table.take(order[offset : offset + limit]).to_pylist())
