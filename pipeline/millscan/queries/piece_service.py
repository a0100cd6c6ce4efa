"""One piece as quality review shows it, with reviewer labels and frame positions."""

import hashlib
import json
from functools import lru_cache, partial
from typing import NamedTuple

import pyarrow as pa

from millscan.pieces.piece import parse_first_frame_number
from millscan.queries.catalog import ResultCatalog, Row
from millscan.queries.corrections import query_correction_times
from millscan.queries.frame_positions import PositionedFrame, compute_frame_positions
from millscan.queries.piece_rows import PieceRows, read_pieces
from millscan.queries.regrading import (
    VerdictReason,
    apply_reviewer_labels,
    compute_verdict_reasons,
    locate_drawn_box,
)
from millscan.results.read import compute_boxes_on_piece, read_with_retries

_MAX_MAP_BOX_COUNT = 20_000


class PieceReview(NamedTuple):
    """The effect of reviewer labels on one piece.

    Attributes:
        reviewer_labels: The reviewer label of each detection that has one, by defect ID.
        drawn_finds: The manually drawn boxes, with their positions on the piece.
        defects: The piece's defects after the labels are applied.
        reasons: The result of grading `defects`. Empty if there is no label.
    """

    reviewer_labels: dict[str, str]
    drawn_finds: list[Row]
    defects: pa.Table
    reasons: list[VerdictReason]

    @property
    def digest(self) -> str:
        """A short hash that changes whenever a label does."""
        return hashlib.sha256(
            json.dumps(self.reviewer_labels, sort_keys=True).encode()
        ).hexdigest()[:12]


class PieceService:
    """Cached queries on single pieces.

    Args:
        catalog: The run's catalog. A change of its `version` invalidates the cache.
    """

    def __init__(self, catalog: ResultCatalog) -> None:
        self._catalog, self._read_piece_cached = catalog, lru_cache(maxsize=8)(self._read_piece)
        self._query_corrections_cached = lru_cache(maxsize=1)(
            lambda _version: query_correction_times(catalog)
        )

    def get_piece(self, day: str, line: str, pass_id: str) -> PieceRows | None:
        """Return the pass `pass_id` of `line` in partition `day`, or None if it has not ended."""
        return self._read_piece_cached(day, line, pass_id, self._catalog.version)

    def get_version(self) -> tuple[int, ...]:
        """Return the results version, the latest decision number and the latest label action ID."""
        sql = (
            "SELECT (SELECT max(number) FROM decisions) AS d, "
            "(SELECT max(action) FROM actions) AS a"
        )
        return self._catalog.version, *(
            number or 0 for number in self._catalog.query_rows(sql)[0].values()
        )

    def get_correction_times(self) -> dict[str, int]:
        """Return the result of `query_correction_times`, cached until `get_version` changes."""
        return self._query_corrections_cached(self.get_version())

    def compute_review(self, piece: PieceRows) -> PieceReview:
        """Apply the current reviewer labels to `piece`, and regrade it. Nothing is stored."""
        line, pass_ids_json = piece.row["line"], json.dumps(piece.pass_ids)
        finds = self._catalog.query_rows(
            """SELECT * FROM reviewed WHERE line = ? AND pass_id IN (SELECT value FROM json_each(?))
            AND given IS NOT NULL""",
            line,
            pass_ids_json,
        )
        reviewer_labels, drawn_boxes = (
            {find["defect_id"]: find["given"] for find in finds},
            [find for find in finds if find["kind"] == "drawn"],
        )
        if not reviewer_labels or piece.is_verdict_only:
            return PieceReview({}, [], piece.defects, [])
        frames_by_key = {
            (frame.location.camera, frame.location.frame_number): frame
            for frame in (self.get_positioned_frames(piece) if drawn_boxes else ())
        }
        labeled_boxes = (
            box | {"label": box["given"]}
            for box in drawn_boxes
            if (box["camera"], box["frame"]) in frames_by_key
        )
        drawn_finds = piece.add_relative_positions(
            [
                locate_drawn_box(piece, box, frames_by_key[box["camera"], box["frame"]])
                for box in labeled_boxes
            ]
        )
        defects = apply_reviewer_labels(piece, reviewer_labels, drawn_finds)
        return PieceReview(
            reviewer_labels, drawn_finds, defects, compute_verdict_reasons(piece, defects)
        )

    def get_positioned_frames(self, piece: PieceRows) -> list[PositionedFrame]:
        """Return the frames of `piece`, including on a belt those at its ends that it may share."""
        row, columns = (
            piece.row,
            ["camera", "frame", "pass_id", "row", "span", "width", "height", "status", "day"],
        )
        frames = piece.frames.select(columns).to_pylist()
        for camera in piece.setup.line.cameras if piece.setup.line.pieces.by == "belt" else ():
            frame_numbers = [frame["frame"] for frame in frames if frame["camera"] == camera]
            first_number = parse_first_frame_number(piece.pass_ids[0])
            adjacent_numbers = {
                *range(first_number, min(frame_numbers, default=first_number))[:8],
                first_number,
                max(frame_numbers, default=first_number) + 1,
            } - set(frame_numbers)
            frames += filter(
                None,
                (
                    self._catalog.get_frame(row["line"], camera, number, row["day"])
                    for number in adjacent_numbers
                ),
            )
        return list(compute_frame_positions(piece, frames))

    def build_surface_layouts(self, piece: PieceRows) -> dict[str, Row]:
        """Return the JSON data from which a browser draws the maps of `piece`, by surface ID.

        Returns:
            For each surface, `cameras` and `boxes`. Each camera has its `transform`, and its
            `frames` as [number, top row, width, height, has an image]. A box is [x0, y0, x1, y1,
            defect ID, label]. There are at most 20,000 boxes in total, the drawn ones first.
        """
        surfaces: dict[str, Row] = {}
        for frame, location, transform in self.get_positioned_frames(piece):
            cameras = surfaces.setdefault(transform.surface_id, {"cameras": {}, "boxes": []})[
                "cameras"
            ]
            if location.camera not in cameras:
                transform_fields = {
                    "x_scale": transform.x_scale,
                    "y_scale": transform.y_scale,
                    "offset": transform.x_offset,
                    "lag": transform.y_lag,
                    "mirrored": transform.mirrored,
                }
                cameras[location.camera] = {"transform": transform_fields, "frames": []}
            cameras[location.camera]["frames"].append(
                [
                    location.frame_number,
                    location.top_row,
                    location.width,
                    location.height,
                    bool(frame["width"]),
                ]
            )
        drawn_defects = pa.Table.from_pylist(
            self.compute_review(piece).drawn_finds, piece.defects.schema
        )
        defects = pa.concat_tables([drawn_defects, piece.defects])[:_MAX_MAP_BOX_COUNT]
        in_pixels = defects["x_mm"].is_null().to_numpy()
        defect_fields = zip(
            *(defects[name].to_pylist() for name in ("defect_id", "label", "face", "camera")),
            strict=True,
        )
        for box, (defect_id, label, face, camera) in zip(
            compute_boxes_on_piece(defects, in_pixels).T.round(1).tolist(),
            defect_fields,
            strict=True,
        ):
            if surface := surfaces.get(face if piece.setup.line.has_scale else camera):
                surface["boxes"].append([*box, defect_id, label])
        return surfaces

    def _read_piece(self, day: str, line: str, pass_id: str, _version: int) -> PieceRows | None:
        """Read a piece from Parquet. `_version` serves only as part of the cache key."""
        catalog = self._catalog
        read_rows = partial(
            read_pieces,
            catalog.output_directory,
            catalog.manifest,
            catalog.setup_store,
            [(day, line, pass_id)],
        )
        return next(iter(read_with_retries(read_rows, catalog.output_directory)), None)
