"""The review server's POST endpoints: labels, drawn boxes, classes and decisions."""

import json
from typing import Annotated

from flask import Flask, abort
from pydantic import BaseModel, Field

from millscan.core.errors import ConfigError
from millscan.core.finds import BACKGROUND_LABEL, RESERVED_LABELS
from millscan.monitor.status import read_status
from millscan.queries.catalog import Row
from millscan.results.decisions import PieceDecision
from millscan.results.labels import NO_LABEL, LabelingResult
from millscan.results.review_database import StaleUpdateError
from millscan.review import labelling_queries
from millscan.review.state import FrameQuery, PieceQuery, ReviewState

_NonNegativeInt = Annotated[int, Field(ge=0, lt=1 << 62)]


class _FindIdsRequest(BaseModel):
    ids: list[str] = Field(max_length=5000)


class _MutationRequest(BaseModel):
    who: str


class _LabelRequest(_MutationRequest, _FindIdsRequest):
    label: str | None = Field(
        description="The class. None confirms the predicted labels, and an empty string clears."
    )
    expected: dict[str, str] | None = Field(
        default=None, description="The labels that the page displayed, to detect conflicts."
    )


class _DrawRequest(_MutationRequest, FrameQuery):
    key: str = Field(
        pattern=r"^[0-9a-f]{8,32}$", description="An identifier that is unique within the frame."
    )
    box: tuple[_NonNegativeInt, _NonNegativeInt, _NonNegativeInt, _NonNegativeInt]
    label: str = Field(min_length=1)


class _RenameRequest(_MutationRequest):
    old: str
    new: str


class _UndoRequest(_MutationRequest):
    action: _NonNegativeInt


class _DecisionRequest(_MutationRequest, PieceQuery):
    decision: PieceDecision
    reason: str
    after: _NonNegativeInt
    labels: str = Field(description="The digest of the labels that the page displayed.")


class MutationHandlers:
    """The handlers of the POST routes under `/api/`, which read the current request's JSON body.

    All but `record_decision` return `action` (the ID to undo, or None), `taken` (the conflicting
    reviewer by defect ID), `labels` (the current label by defect ID) and `classes` (name and count
    pairs). An invalid body raises `ConfigError`.

    Args:
        app: The application on which the routes are registered.
        state: The results that the handlers read and modify.
    """

    def __init__(self, app: Flask, state: ReviewState) -> None:
        self._state, self._catalog = state, state.catalog
        for path, handler in {
            "/api/look": self.get_labels,
            "/api/label": self.assign_labels,
            "/api/draw": self.add_drawn_box,
            "/api/rename": self.rename_class,
            "/api/undo": self.undo_action,
            "/api/decide": self.record_decision,
        }.items():
            app.post(path)(handler)

    def get_labels(self) -> Row:
        """Return the current labels of the requested detections, without modifying anything."""
        return self._build_response(
            LabelingResult(None, self._state.parse_request(_FindIdsRequest).ids)
        )

    def assign_labels(self) -> Row:
        """Assign, confirm or clear the labels of the requested detections, as one action.

        Raises:
            NotFound: An ID is unknown.
            ConfigError: A detection to confirm has no predicted class.
        """
        body = self._state.parse_request(_LabelRequest)
        finds = self._catalog.load_finds_by_id(body.ids)
        if missing_ids := set(body.ids) - set(finds):
            abort(404, f"No detection has the ID {min(missing_ids)}. Nothing was changed.")
        if body.label is not None:
            labels = dict.fromkeys(finds, self._normalize_label(body.label))
        elif any(
            find["label"] in RESERVED_LABELS or find["kind"] == "drawn" for find in finds.values()
        ):
            raise ConfigError(
                "Some of these detections have no predicted class to confirm. Choose a class."
            )
        else:
            labels = {defect_id: find["label"] for defect_id, find in finds.items()}
        return self._build_response(
            self._catalog.label_store.assign_labels(body.who, labels, body.expected)
        )

    def add_drawn_box(self) -> Row:
        """Store a box that a reviewer drew on a frame, with its label and a thumbnail.

        Raises:
            NotFound: The frame is unknown.
            UnreadableError: The source image is missing or has changed.
            ConfigError: The box is empty or extends outside the frame.
        """
        body, source_frames = (
            self._state.parse_request(_DrawRequest),
            self._state.source_frame_service,
        )
        frame, (x0, y0, x1, y1) = self._state.get_frame_or_404(body), body.box
        image = source_frames.read_image(frame)
        if not (x0 < x1 <= frame["width"] and y0 < y1 <= frame["height"]):
            raise ConfigError("The box is empty or extends outside the frame. Draw it again.")
        box, frame_key = list(body.box), (body.line, body.camera, body.frame)
        defect_id, thumbnail = (
            f"{'/'.join(map(str, frame_key))}/drawn-{body.key}",
            source_frames.create_thumbnail(frame, image, box),
        )
        result = self._catalog.label_store.add_drawn_defect(
            body.who, defect_id, frame_key, box, thumbnail, self._normalize_label(body.label)
        )
        self._catalog.load_finds_by_id([defect_id], frame["day"])
        return self._build_response(result)

    def rename_class(self) -> Row:
        """Rename a class, merge it into an existing one, or remove it if the new name is empty."""
        body = self._state.parse_request(_RenameRequest)
        new_name = (
            body.new.strip()
            if body.new.strip().casefold() == body.old.casefold()
            else self._normalize_label(body.new)
        )
        return self._build_response(
            self._catalog.label_store.rename_class(body.who, body.old, new_name)
        )

    def undo_action(self) -> Row:
        """Undo one of the requesting reviewer's own labeling actions."""
        body = self._state.parse_request(_UndoRequest)
        return self._build_response(self._catalog.label_store.undo_action(body.who, body.action))

    def record_decision(self) -> Row:
        """Record a release, rework or reject decision for a piece, and return an empty object.

        Raises:
            NotFound: The piece is unknown.
            StaleUpdateError: The piece has had new frames, labels or decisions since its page was
                loaded.
        """
        state, body = self._state, self._state.parse_request(_DecisionRequest)
        piece = state.get_piece_or_404(body)
        current_piece = read_status(self._catalog.output_directory, self._catalog.manifest)[
            "passing"
        ].get(body.line, {})
        if (
            piece.replaced_by
            or piece.has_pending_frames
            or current_piece.get("piece") == piece.row["piece"]
        ):
            raise StaleUpdateError(
                "More frames of this piece have arrived, so it gets a new verdict. "
                "Nothing was changed."
            )
        if state.piece_service.compute_review(piece).digest != body.labels:
            raise StaleUpdateError(
                "The piece's labels have changed since this page was loaded. Nothing was changed."
            )
        state.decision_store.record_decision(
            piece.row,
            body.decision,
            body.who,
            body.reason,
            expected_latest_number=body.after,
        )
        state.decision_store.publish_parquet_table(self._catalog.manifest["run"])
        return {}

    def _normalize_label(self, label: str) -> str:
        """Return the existing class that matches `label` case-insensitively, or else `label`."""
        class_names = {
            name.casefold(): name for name in labelling_queries.count_labels_by_class(self._catalog)
        }
        class_names["not a defect"] = BACKGROUND_LABEL
        return class_names.get(label.strip().casefold(), label)

    def _build_response(self, result: LabelingResult) -> Row:
        """Return the JSON body for a labeling action.

        Its keys are `action` (the action ID), `taken` (the conflicts), `labels` (the current label
        by defect ID, or `NO_LABEL`) and `classes` (pairs of class name and label count).
        """
        sql = (
            "SELECT defect_id, label FROM current "
            "WHERE defect_id IN (SELECT value FROM json_each(?))"
        )
        current_labels = {
            row["defect_id"]: row["label"]
            for row in self._catalog.query_rows(sql, json.dumps(result.defect_ids))
        }
        return {
            "action": result.action_id,
            "taken": result.conflicts,
            "labels": {
                defect_id: current_labels.get(defect_id, NO_LABEL)
                for defect_id in result.defect_ids
            },
            "classes": list(labelling_queries.count_labels_by_class(self._catalog).items()),
        }
