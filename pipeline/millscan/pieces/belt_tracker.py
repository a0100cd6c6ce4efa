"""Tracking of pieces that are separated by empty belt: `pieces.by: belt`."""

from millscan.images.frames import Frame
from millscan.pieces.announcements import PieceAnnouncement
from millscan.pieces.piece import Piece
from millscan.pieces.segments import FrameSegment
from millscan.pieces.tracker import PieceTracker, has_received_end_signal


class BeltTracker(PieceTracker):
    """A tracker whose pieces start with metal, and end after `pieces.min_gap_mm` of belt."""

    def get_active_setup(self) -> tuple[str | None, str]:
        """Return None as the piece name, and the line's current setup ID."""
        return None, self._state.setup

    def _select_default_setup(self) -> str:
        """Return the current setup ID if there is one: it stays until the open piece has ended."""
        return self._state.setup or super()._select_default_setup()

    def _get_required_setup(self, camera: str, item: Frame | FrameSegment) -> str:
        """Return the line's only or current setup ID, regardless of `camera` and `item`."""
        return self._single_setup or self._state.setup

    def _belongs_to_open_piece(self, segment: FrameSegment) -> bool:
        """Return True unless the segment's camera has had the open piece's end signal."""
        return not has_received_end_signal(self._state.open_piece, segment.location.camera)

    def _find_continued_piece(self, segment: FrameSegment) -> Piece | None:
        """Return the last closed piece if it was interrupted, or else None.

        It must have timed out, or have been truncated with no end signal from the segment's camera
        and no missing head files. At least one camera must not have seen its tail.
        """
        closed_pieces = self._state.closed_pieces
        was_interrupted = closed_pieces and (
            closed_pieces[-1].has_timed_out
            or (
                closed_pieces[-1].is_truncated
                and not segment.missing_head_count
                and not has_received_end_signal(closed_pieces[-1], segment.location.camera)
            )
        )
        is_continued = was_interrupted and not all(
            coverage.is_tail_in_view for coverage in closed_pieces[-1].coverage_by_camera.values()
        )
        return closed_pieces[-1] if is_continued else None

    def _matches_name(self, segment: FrameSegment, piece: Piece) -> bool:
        """Return True: pieces on a belt are not matched by name."""
        return True

    def _is_camera_on_piece(self, camera: str) -> bool:
        """Return True: all cameras share the belt's coordinates."""
        return True

    def _get_start_row(self, segment: FrameSegment) -> int:
        """Return the segment's first row, relative to the top of its frame."""
        return segment.row_range[0] - segment.location.top_row

    def _is_head_in_view(self, *, after_belt: bool) -> bool:
        """Return `after_belt`: the head is visible only if empty belt preceded it."""
        return after_belt

    def _consume_segment(self, segment: FrameSegment) -> bool:
        """Consume the segment, or return False if a setup change requires its reinspection."""
        state, min_gap = (
            self._state,
            self._get_setup_context(self._state.setup).line.pieces.min_gap_mm,
        )
        if segment.kind == "lost" and segment.box[3] <= state.consumed_position:
            # A recovered camera reports its lost frames. The pieces there already have that gap.
            self.camera_tracks[segment.location.camera].state.pending_segments.pop(0)
            self._sink.write_frame(segment, None)
            return True
        state.consumed_position = max(state.consumed_position, segment.box[1])
        if state.open_piece is None and self._find_continued_piece(segment):
            self._open_piece(segment)
        if state.open_piece and segment.box[1] >= state.open_piece.end_position + min_gap:
            self._close_piece()
        if state.open_piece is None and segment.kind not in {"belt", "end"}:
            self._open_belt_piece(segment)
        required_setup = (
            state.open_piece.setup if state.open_piece else self._select_setup_between_pieces()
        )
        if required_setup != state.setup:
            state.setup, state.consumed_position = required_setup, -1e18
            return False
        self._add_segment(segment)
        if state.open_piece and len(
            coverages := state.open_piece.coverage_by_camera.values()
        ) == len(self.camera_tracks):
            has_passed_all_cameras = (
                min(coverage.end_position for coverage in coverages)
                >= state.open_piece.end_position + min_gap
            )
            if has_passed_all_cameras:
                self._close_piece()
        return True

    def _list_pending_announcements(self) -> list[PieceAnnouncement]:
        """Return the announcements that may name the next piece.

        They are newer than the one that named the last piece, and no newer than the first camera's
        frame of the current belt position.
        """
        arrival_times_s = (
            track.last_arrival_time_s
            for track in self._state.camera_tracks.values()
            if track.idle_signal is None
        )
        return self._state.announcements.list_in_time_range(
            self._state.last_announcement_time_s, min(arrival_times_s, default=0)
        )

    def _open_belt_piece(self, segment: FrameSegment) -> None:
        """Open a piece at `segment`, named by the latest announcement or else provisionally."""
        state, announcements = self._state, self._list_pending_announcements()
        piece, announcement = (
            self._open_piece(segment),
            announcements[-1]
            if announcements
            else PieceAnnouncement(state.last_announcement_time_s, "", {}),
        )
        piece.name, piece.is_provisional = (
            announcement.piece_name or f"auto-{state.piece_count:06}",
            not announcement.piece_name,
        )
        selection = self._job.select_setup(
            self._line_name, announcement.piece_name, announcement.attributes
        )
        piece.setup, piece.attributes, piece.doubt = selection.setup.id, *selection[1:]
        if not announcements and state.announcements.entries and not piece.doubt:
            piece.doubt = self._job.get_unannounced_doubt(self._line_name, piece.attributes)
        if other := next(
            (entry for entry in announcements if entry.piece_name != announcement.piece_name), None
        ):
            piece.doubt = (
                f"unknown piece: {other.piece_name or 'another'} was announced before its head too"
            )
        piece.previous_announcement_time_s, state.last_announcement_time_s = (
            state.last_announcement_time_s,
            announcement.timestamp_s,
        )
        transform = self._get_setup_context(piece.setup).transforms[segment.location.camera]
        piece.y_origin, piece.end_position = (
            segment.location.top_row * transform.y_scale,
            transform.to_line_y(segment.row_range[1]),
        )

    def _select_setup_between_pieces(self) -> str:
        """Return the next piece's setup ID if it is announced, and else the current product's.

        The setup changes this early because one recipe's belt can be another recipe's metal.
        """
        if announcements := self._list_pending_announcements():
            return self._job.select_setup(
                self._line_name, announcements[-1].piece_name, announcements[-1].attributes
            ).setup.id
        return self._job.get_active_setup(
            self._line_name, self._job.setups[self._state.setup].product
        ).id
