"""Tracking of pieces that are named by their files: `pieces.by: folder`, `pattern` and `frame`."""

from natsort import natsort_key

from millscan.config.job import WRONG_RECIPE_PREFIX
from millscan.config.products import ERROR_ATTRIBUTE_KEY, PieceAttributes, merge_attributes
from millscan.core.file_names import escape_file_name
from millscan.images.frames import Frame
from millscan.pieces.camera_track import CameraTrack
from millscan.pieces.piece import Piece
from millscan.pieces.segments import FrameSegment
from millscan.pieces.setup_context import SetupContext
from millscan.pieces.tracker import PieceTracker


class NamedPieceTracker(PieceTracker):
    """A tracker whose frames carry their piece's name. A piece ends when all cameras leave it."""

    def get_active_setup(self) -> tuple[str | None, str] | None:
        """Return the open piece's name and setup ID, or None if no piece is open."""
        piece = self._state.open_piece
        return (piece.name, piece.setup) if piece else None

    def _get_required_setup(self, camera: str, item: Frame | FrameSegment) -> str:
        """Return the setup ID of the pass that `item` continues, or select one for a new pass."""
        if self._single_setup:
            return self._single_setup
        name, starts_piece = escape_file_name(item.piece), item.starts_piece
        for piece in self._state.list_pieces()[
            : bool(self._state.open_piece) + bool(self._state.reopened_piece)
        ]:
            if piece.name == name and not (starts_piece and camera in piece.coverage_by_camera):
                return piece.setup
        closed_piece = self._find_closed_piece(name, camera, starts_piece)
        return (
            closed_piece.setup
            if closed_piece
            else self._select_setup(name, item.attributes).setup.id
        )

    def _consume_in_order(
        self, next_segments: list[FrameSegment], awaited_tracks: list[CameraTrack]
    ) -> bool:
        """Open a piece if none is open, then consume as the base class does.

        Returns False if no piece is open and `awaited_tracks` is not empty. On a line with several
        setups, returns True right after opening, without consuming in order.
        """
        if self._state.open_piece is None:
            if awaited_tracks:
                return False
            self._open_piece(self._select_opening_segment(next_segments))
            if not self._single_setup:
                return True  # the other cameras' segments may have another setup
        return super()._consume_in_order(next_segments, awaited_tracks)

    def _belongs_to_open_piece(self, segment: FrameSegment) -> bool:
        """Return whether `segment` has the open piece's name and does not start a new pass."""
        piece = self._state.open_piece
        assert piece is not None
        is_new_pass = segment.starts_piece and segment.location.camera in piece.coverage_by_camera
        return self._matches_name(segment, piece) and not is_new_pass

    def _find_continued_piece(self, segment: FrameSegment) -> Piece | None:
        """Return the latest closed piece of the same name, or None if absent or on a new pass."""
        return self._find_closed_piece(segment.piece, segment.location.camera, segment.starts_piece)

    def _matches_name(self, segment: FrameSegment, piece: Piece) -> bool:
        return segment.piece == piece.name

    def _is_camera_on_piece(self, camera: str) -> bool:
        """Return whether a piece is open and has coverage from `camera`."""
        return (
            self._state.open_piece is not None
            and camera in self._state.open_piece.coverage_by_camera
        )

    def _update_attributes(self, piece: Piece, segment: FrameSegment | None) -> None:
        """Add the segment's attributes, unless they hold an error, or for None, the final ones.

        For None, also sets `piece.doubt` if it is unset and the piece was not announced.
        """
        if segment:
            # An error may be transient: the sidecar file may be in the middle of being saved.
            if segment.attributes and ERROR_ATTRIBUTE_KEY not in segment.attributes:
                self._add_attributes(piece, segment.attributes)
            return
        for attributes in self._consume_final_attributes(piece):
            self._add_attributes(piece, attributes)
        if ERROR_ATTRIBUTE_KEY not in piece.attributes:
            self._add_attributes(piece, {})
        if not piece.doubt and self._state.announcements.is_unannounced(piece.name):
            piece.doubt = self._job.get_unannounced_doubt(self._line_name, piece.attributes)

    def _consume_final_attributes(self, piece: Piece) -> list[PieceAttributes]:
        """Return each camera's last reading of the sidecar file of `piece`, with errors last."""
        readings = []
        for track in self._state.camera_tracks.values():
            if track.final_attributes and track.final_attributes[0] == piece.name:
                readings.append(track.final_attributes[1])
                track.final_attributes = None
        return sorted(readings, key=lambda attributes: ERROR_ATTRIBUTE_KEY in attributes)

    def _select_opening_segment(self, next_segments: list[FrameSegment]) -> FrameSegment:
        """Return the segment that opens the next piece.

        The cameras' names differ only when one lacks a piece. A recently closed piece comes first.
        Otherwise the lowest name does, because names mostly ascend.
        """
        if len(next_segments) == 1:
            return next_segments[0]
        recent_names = self._state.recent_piece_names
        return min(
            next_segments,
            key=lambda segment: (segment.piece not in recent_names, natsort_key(segment.piece)),
        )

    def _find_closed_piece(self, name: str, camera: str, starts_piece: bool) -> Piece | None:
        """Return the latest closed piece called `name`, unless `camera` starts a new pass of it."""
        piece = next(
            (piece for piece in reversed(self._state.closed_pieces) if piece.name == name), None
        )
        return None if piece and starts_piece and camera in piece.coverage_by_camera else piece

    def _add_attributes(self, piece: Piece, new_attributes: PieceAttributes) -> None:
        """Store the attributes that arrive after a piece's head. They cannot change its setup."""
        if ERROR_ATTRIBUTE_KEY in piece.attributes:  # the file overrides the name's attributes
            attributes = {
                key: value for key, value in piece.attributes.items() if key != ERROR_ATTRIBUTE_KEY
            } | new_attributes
        else:
            attributes = merge_attributes([*piece.attributes.items(), *new_attributes.items()])
        attributes |= self._state.announcements.get_attributes(piece.name)
        if attributes == piece.attributes:
            return
        setup, piece.attributes, doubt = self._job.select_setup(self._line_name, "", attributes)
        if not doubt and setup.product != self._get_setup_context(piece.setup).setup.product:
            doubt = f"{WRONG_RECIPE_PREFIX}: it was said to be {setup.product} after its head"
        # A wrong-recipe doubt is never cleared, because two sources may continue to disagree.
        if not (piece.doubt or "").startswith(WRONG_RECIPE_PREFIX):
            piece.doubt = doubt


class SingleFrameTracker(NamedPieceTracker):
    """A tracker with one piece per frame, so that no defect or piece extends into another frame."""

    def _is_complete(self, piece: Piece | None, camera: str) -> bool:
        """Return True: each frame is a whole piece."""
        return True

    def _may_continue(self, piece: Piece) -> bool:
        """Return False: a single-frame piece receives no more frames."""
        return False

    def _add_detections(self, piece: Piece, segment: FrameSegment, context: SetupContext) -> None:
        """Report and record the segment's detections at once, without merging."""
        if segment.finds:
            self._sink.report_open_defects(segment.finds, piece, context)
        piece.open_defects = []
        self._record_defects(segment.finds, piece)
