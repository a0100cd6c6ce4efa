"""The inputs of grading, rebuilt from a piece's stored rows."""

import json
from collections.abc import Iterable
from typing import Any

from millscan.config.setup import Setup
from millscan.pieces.camera_coverage import CoverageGap
from millscan.pieces.extent import PieceExtent
from millscan.pieces.setup_context import SetupContext

_Row = dict[str, Any]


def create_piece_context(piece_row: _Row, setup: Setup) -> SetupContext:
    """Return the context of `setup` for the cameras that saw the piece in `piece_row`."""
    camera = piece_row["pass_id"].rpartition("/")[0]
    is_single_camera = setup.line.pieces.by == "frame" and camera in setup.line.cameras
    return SetupContext(setup, [camera] if is_single_camera else None)


def parse_outlines(piece_row: _Row, setup: Setup) -> dict[str, list[float]]:
    """Return the metal's bounds (left, start, right, end) by face in mm, or by camera in pixels.

    Args:
        piece_row: A row of `pieces`. One of an older format has one box, used for every face.
        setup: The piece's setup.
    """
    bounds = [piece_row[key] for key in ("left_mm", "start_mm", "right_mm", "end_mm")]
    faces = (camera.face for camera in setup.line.cameras.values() if None not in bounds)
    return dict(json.loads(piece_row["outlines"] or "null") or dict.fromkeys(faces, bounds))


def build_piece_extent(
    piece_row: _Row, gap_rows: Iterable[_Row], setup: Setup, *, has_inspected_metal: bool
) -> PieceExtent:
    """Return a stored piece's extent. On a line with no scale, its gaps' positions are all 0.

    Args:
        piece_row: Its row of `pieces`.
        gap_rows: Its rows of `gaps`.
        setup: Its setup.
        has_inspected_metal: Whether any of its inspected frames contained metal.
    """
    return PieceExtent(
        None if piece_row["end_mm"] is None else (piece_row["start_mm"], piece_row["end_mm"]),
        [
            (face, (x0, y0, x1, y1))
            for face, (x0, y0, x1, y1) in parse_outlines(piece_row, setup).items()
        ],
        [
            CoverageGap(
                gap["camera"],
                gap["start_mm"] or 0,
                gap["end_mm"] or 0,
                gap["reason"],
                None if gap["left_mm"] is None else (gap["left_mm"], gap["right_mm"]),
            )
            for gap in gap_rows
        ],
        has_inspected_metal,
    )


def has_missing_rows(piece_row: _Row, defect_count: int, frame_count: int) -> bool:
    """Return whether fewer rows are stored than the verdict in `piece_row` was based on.

    Args:
        piece_row: A row of `pieces`.
        defect_count: The number of rows in `defects`, over all the piece's passes.
        frame_count: The sum of `span` in `frames`, over all the piece's passes.
    """
    return bool(defect_count < piece_row["defects"] or frame_count < piece_row["frames"])
