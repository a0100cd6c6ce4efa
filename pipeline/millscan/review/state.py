"""The review server's shared state for one results directory, refreshed on each request."""

import os
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from flask import abort, request
from pydantic import BaseModel, Field

from millscan.config.settings import parse_settings
from millscan.queries.catalog import ResultCatalog, Row
from millscan.queries.piece_filters import append_decision_column
from millscan.queries.piece_index import PieceIndex, PieceIndexSnapshot
from millscan.queries.piece_rows import PieceRows
from millscan.queries.piece_service import PieceService
from millscan.queries.source_frames import SourceFrameService
from millscan.results.decisions import DecisionStore
from millscan.results.read import read_rows_with_day


class FrameQuery(BaseModel):
    """The request parameters that identify a frame.

    Attributes:
        line: The line's name.
        camera: The camera's name.
        frame: The frame number.
        day: Limits the search to this day partition and its neighbors. None searches all days.
    """

    line: str
    camera: str
    frame: int = Field(ge=0, lt=1 << 62)
    day: str | None = None


class PieceQuery(BaseModel):
    """The request parameters that identify one pass of a piece: its `line` and `pass_id`."""

    line: str
    pass_id: str


class ReviewState:
    """The services and cached piece tables that all request threads share.

    Args:
        output_directory: The run's results directory, which may be read-only.

    Attributes:
        catalog: Looks up detections, frames and labels.
        source_frame_service: Reads source images.
        piece_service: Loads pieces and regrades them with reviewers' labels.
        decision_store: Reads and records decisions.
    """

    def __init__(self, output_directory: Path) -> None:
        self.catalog = catalog = ResultCatalog(output_directory)
        self.source_frame_service, self.piece_service = (
            SourceFrameService(catalog),
            PieceService(catalog),
        )
        self.decision_store = DecisionStore(output_directory)
        # A previous server may have been killed between recording a decision and publishing it.
        if os.access(output_directory, os.W_OK):
            self.decision_store.publish_parquet_table(catalog.manifest["run"])
        self._index, self._lock = (
            PieceIndex(output_directory, catalog.setup_store),
            threading.Lock(),
        )
        self._cached_version: tuple[int, ...] | None = None
        self._cached_tables: tuple[PieceIndexSnapshot, pa.Table, pa.Table]
        self.get_piece_tables()

    def parse_request[Model: BaseModel](self, model: type[Model]) -> Model:
        """Refresh the catalog, then return the current request's parameters as a `model`.

        They come from the JSON body of a POST, or else from the non-empty query parameters.

        Raises:
            ConfigError: The parameters fail validation.
        """
        self.catalog.refresh()
        if request.method == "POST":
            return parse_settings(model, request.get_json(), "The request body")
        return parse_settings(
            model, {key: value for key, value in request.args.items() if value}, "The query string"
        )

    def get_piece_tables(self) -> tuple[PieceIndexSnapshot, pa.Table, pa.Table]:
        """Return the piece index snapshot, its table with a `decision` column, and all decisions.

        The result is cached until `PieceService.get_version` changes.
        """
        with self._lock:
            if (version := self.piece_service.get_version()) != self._cached_version:
                if not self._cached_version or self._cached_version[0] != version[0]:
                    self._index.refresh(self.catalog.manifest)
                decisions = self.decision_store.read_decisions(self.catalog.manifest["run"])
                self._cached_tables = (
                    self._index.snapshot,
                    append_decision_column(
                        self._index.snapshot.table,
                        self._index.snapshot.final_pass_keys,
                        decisions,
                        self.piece_service.get_correction_times(),
                    ),
                    decisions,
                )
                self._cached_version = version
            return self._cached_tables

    def get_piece_or_404(self, query: PieceQuery) -> PieceRows:
        """Return the rows of the piece that `query` identifies, or abort with HTTP 404."""
        table = self.get_piece_tables()[1]
        row_index = pc.index(table["key"], f"{query.line}\n{query.pass_id}").as_py()
        days = [table["day"][row_index].as_py()] if row_index >= 0 else []
        if not days:  # the index omits a pass that a later pass continues
            continuation_filter = (pc.field("line") == query.line) & (
                pc.field("continues") == query.pass_id
            )
            days = read_rows_with_day(
                self.catalog.output_directory, "pieces", continuation_filter, None, ["line"]
            )["day"].to_pylist()
        piece = self.piece_service.get_piece(days[0], query.line, query.pass_id) if days else None
        return piece or abort(
            404, "No piece has this line and pass_id. A piece has no page until it is finished."
        )

    def get_frame_or_404(self, query: FrameQuery) -> Row:
        """Return the row of the frame that `query` identifies, or abort with HTTP 404."""
        frame = self.catalog.get_frame(query.line, query.camera, query.frame, query.day)
        return frame or abort(404, "No frame has this line, camera and frame number.")
