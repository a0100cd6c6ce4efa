"""Regrading of one stored piece: to list every rule that applies, and to apply labels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from millscan.core.finds import BACKGROUND_LABEL
from millscan.pieces.defect_table import DefectTable
from millscan.pieces.grading import VERDICTS
from millscan.pieces.piece import Piece, PieceGrade, grade_piece
from millscan.queries.frame_positions import PositionedFrame
from millscan.queries.piece_rows import PieceRows, Row
from millscan.results.read import to_defect_records


class VerdictReason(NamedTuple):
    """One reason for a verdict on a piece.

    Attributes:
        verdict: The verdict that this reason gives.
        rule: The name of the grading rule, another explanation, or None if nothing applies.
        defect_ids: The defects that triggered it.
    """

    verdict: str
    rule: str | None
    defect_ids: list[str]


def compute_verdict_reasons(piece: PieceRows, defects: pa.Table) -> list[VerdictReason]:
    """Grade `piece` with `defects` in place of its own, and return every reason that applies.

    The deciding reason is first. The other rules whose verdict is not `pass` follow, the most
    severe first, and then the piece's `doubt` if it did not decide.
    """
    row, piece_grade = piece.row, grade_stored_piece(piece, defects)
    other_grades = (
        grade
        for grade in piece_grade.rule_grades
        if grade is not piece_grade.grade and grade.verdict != "pass"
    )
    doubt_reasons = (
        [VerdictReason("hold", row["doubt"], [])]
        if row["doubt"] not in {None, piece_grade.grade.rule}
        else []
    )
    rule_reasons = [
        VerdictReason(
            grade.verdict, grade.rule, defects["defect_id"].take(grade.defect_indices).to_pylist()
        )
        for grade in (
            piece_grade.grade,
            *sorted(other_grades, key=lambda grade: -VERDICTS.index(grade.verdict)),
        )
    ]
    return rule_reasons + doubt_reasons


def apply_reviewer_labels(
    piece: PieceRows, reviewer_labels: Mapping[str, str], drawn_finds: list[Row]
) -> pa.Table:
    """Return a piece's defects as reviewers have corrected them.

    A labeled detection gets a `score` of 1 and no `doubt`. It is removed if its label is a harmless
    class, and is otherwise a defect, even if it was dismissed.

    Args:
        piece: The stored piece.
        reviewer_labels: The labels by defect ID, including those of `drawn_finds`.
        drawn_finds: The manually drawn boxes, from `locate_drawn_box`.
    """
    finds = pa.concat_tables([piece.defects, piece.dismissed])
    drawn_table = pa.Table.from_pylist(drawn_finds, finds.schema)
    is_defect = np.arange(len(finds) + len(drawn_table)) < len(piece.defects)
    finds = pa.concat_tables([finds, drawn_table])
    labels = pa.array([*reviewer_labels.values()], pa.string()).take(
        pc.index_in(finds["defect_id"], pa.array([*reviewer_labels], pa.string()))
    )
    has_label = labels.is_valid()
    harmless_labels = [
        BACKGROUND_LABEL,
        *(label for hashed in piece.setup.list_recipes() for label in hashed.harmless),
    ]
    for name, value in (("label", labels), ("score", pa.scalar(1, pa.float32())), ("doubt", None)):
        finds = finds.set_column(
            finds.column_names.index(name), name, pc.if_else(has_label, value, finds[name])
        )
    return finds.filter(
        pc.if_else(has_label, pc.invert(pc.is_in(labels, pa.array(harmless_labels))), is_defect)
    )


def grade_stored_piece(piece: PieceRows, defects: pa.Table) -> PieceGrade:
    """Grade `piece` with `defects` in place of its own. The result's indices refer to `defects`."""
    records, names_by_column = to_defect_records(defects), {}
    for column in ("camera", "label"):
        encoded = defects[column].combine_chunks().dictionary_encode()
        records[column], names_by_column[column] = (
            encoded.indices.to_numpy(),
            encoded.dictionary.to_pylist(),
        )
    areas = defects["area_mm2"].to_numpy()
    outlined_indices = np.flatnonzero(~np.isnan(areas))
    defect_table = DefectTable(
        names_by_column["camera"],
        names_by_column["label"],
        bytearray(records.tobytes()),
        np.flatnonzero(defects["doubt"].is_valid().to_numpy()).tolist(),
        dict(zip(outlined_indices.tolist(), areas[outlined_indices].tolist(), strict=True)),
    )
    return grade_piece(
        Piece("", "", 0, defect_table=defect_table, doubt=piece.row["doubt"]),
        piece.context,
        piece.extent,
    )


def locate_drawn_box(piece: PieceRows, find: Row, frame: PositionedFrame) -> Row:
    """Return a copy of `find`, a box drawn on `frame`, with its position on `piece` and score 1.

    The columns in mm are added only on a line with a scale.
    """
    find = find | {
        "row": frame.location.top_row + find["y0"],
        "face": frame.transform.face,
        "score": 1,
    }
    if not piece.setup.line.has_scale:
        return find
    x0, y0, x1, y1 = frame.transform.to_line_box(
        frame.location, tuple(find[name] for name in ("x0", "y0", "x1", "y1"))
    )
    left, _, right, _ = piece.outlines.get(frame.transform.face, [x0, 0, x1, 0])
    position_columns = {
        "x_mm": (x0 + x1) / 2,
        "y_mm": (y0 + y1) / 2,
        "width_mm": x1 - x0,
        "length_mm": y1 - y0,
    }
    return find | position_columns | {"edge_mm": max(min(x0 - left, right - x1), 0)}
