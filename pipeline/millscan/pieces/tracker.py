"""Tracking of the pieces on one line.

The cameras' segments are consumed in order of position, never in order of arrival. The output rows
therefore depend only on the frames, and not on the number or the timing of the workers.
"""

import math
import os
from abc import ABC, abstractmethod
from typing import Protocol

from millscan.config.job import Job, SetupSelection
from millscan.config.products import PieceAttributes
from millscan.core.status import FrameStatus
from millscan.images.cells import CELL_PX
from millscan.images.frames import CameraSignal, Frame
from millscan.pieces.camera_coverage import CameraCoverage
from millscan.pieces.camera_track import CameraTrack, CameraTrackState
from millscan.pieces.defects import Defect
from millscan.pieces.outline import OUTLINE_SAMPLE_COUNT
from millscan.pieces.piece import Piece, PieceResult, compute_piece_result
from millscan.pieces.segments import FrameSegment
from millscan.pieces.setup_context import SetupContext
from millscan.pieces.tracker_state import VISIBLE_ENDS_VOTE_THRESHOLD, TrackerState

_RECENT_NAME_COUNT = 64  # names of closed pieces that a lagging camera may still send
_MAX_CLOSED_PIECE_COUNT = 8  # closed pieces whose full state is retained for late frames
_VISIBLE_ENDS_VOTE_RANGE = (-4, 8)
_INTERRUPTED_REASON = "missing: the line's cameras were changed before the tail"


class RowSink(Protocol):
    """The receiver of a tracker's output."""

    def write_frame(self, segment: FrameSegment, piece: Piece | None) -> None:
        """Write the frame record of `segment`. `piece` is None for belt between pieces."""

    def write_defect(self, defect: Defect, piece: Piece) -> None:
        """Write a finalized `defect` of `piece`, which may be a dismissed detection."""

    def write_piece(self, piece: Piece, result: PieceResult) -> None:
        """Write a closed `piece`, with its coverage and grade in `result`."""

    def report_open_defects(
        self, defects: list[Defect], piece: Piece, context: SetupContext
    ) -> None:
        """Receive the open `defects` of `piece` and its setup's `context`, after new detections."""


class PieceTracker(ABC):
    """An assigner of camera segments to pieces. Each subclass implements one kind of boundary.

    Args:
        job: The site and its setups.
        line_name: The line to track.
        cameras: The names of the cameras that see the same pieces: all the line's, or only one
            with `by: frame`.
        state: The persistent state, which is updated in place.
        sink: Receives the frames, defects and pieces.

    Attributes:
        camera_tracks: By camera name. The caller adds inspected frames to them.
    """

    def __init__(
        self, job: Job, line_name: str, cameras: list[str], state: TrackerState, sink: RowSink
    ) -> None:
        line = job.site.lines[line_name]
        self._job, self._line_name, self._state, self._sink = job, line_name, state, sink
        self._is_live = line.cameras[cameras[0]].is_live
        self._context_cache: dict[str, SetupContext] = {}
        self.camera_tracks = {
            camera: CameraTrack(
                (line_name, camera),
                line,
                state.camera_tracks.setdefault(camera, CameraTrackState()),
                self._get_setup_context,
                self._get_required_setup,
            )
            for camera in cameras
        }
        self._single_setup: str | None = None  # the line's setup ID, if it has only one
        self.apply_job(job)

    def apply_job(self, job: Job) -> None:
        """Use the setups of `job` for the pieces that start from now on."""
        self._job, self._context_cache = job, {}
        setup_ids = [
            setup.id for setup in job.setups.values() if setup.line_name == self._line_name
        ]
        self._single_setup = setup_ids[0] if len(setup_ids) == 1 else None
        self._state.setup = self._select_default_setup()

    def _select_default_setup(self) -> str:
        """Return the ID of the line's active setup when no product is specified."""
        return self._job.get_active_setup(self._line_name, None).id

    @abstractmethod
    def get_active_setup(self) -> tuple[str | None, str] | None:
        """Return the open piece's name and setup ID, or None if no piece is open.

        On a belt, the name is always None, and the setup applies to every frame.
        """

    @abstractmethod
    def _get_required_setup(self, camera: str, item: Frame | FrameSegment) -> str:
        """Return the setup ID of the piece that `item` belongs to, or else that it would start."""

    @abstractmethod
    def _belongs_to_open_piece(self, segment: FrameSegment) -> bool:
        """Return whether the segment may be consumed before the open piece is closed."""

    @abstractmethod
    def _find_continued_piece(self, segment: FrameSegment) -> Piece | None:
        """Return the closed piece that the segment continues, if any."""

    @abstractmethod
    def _matches_name(self, segment: FrameSegment, piece: Piece) -> bool:
        """Return whether the segment's piece name allows it to be part of `piece`."""

    @abstractmethod
    def _is_camera_on_piece(self, camera: str) -> bool:
        """Return whether the rows of `camera` are comparable with positions on the open piece."""

    def _consume_segment(self, segment: FrameSegment) -> bool:
        """Add the next segment by position, or return False if it needs another setup first."""
        self._add_segment(segment)
        return True

    def _get_start_row(self, segment: FrameSegment) -> int:
        """Return the row within the frame for the ID of a pass that the segment starts."""
        return 0

    def _is_head_in_view(self, *, after_belt: bool) -> bool:
        """Return whether a camera's first segment of a piece shows the piece's head."""
        return False

    def _update_attributes(self, piece: Piece, segment: FrameSegment | None) -> None:  # noqa: B027
        """Add the segment's attributes to `piece`, or for None, any newly announced ones."""

    def reset_expected_outline(self) -> None:
        """Forget the earlier pieces' outlines, so that those of a new product become the norm."""
        self._state.outline_samples = []

    def interrupt_piece(self) -> None:
        """Close the open piece at its current position, before the line's cameras are changed."""
        state, segments = self._state, self._state.list_pending_segments()
        for segment in segments:  # it can no longer be reinspected or assigned to a piece
            if segment.frame_record:
                self._sink.write_frame(segment, None)
        if piece := state.open_piece:
            for coverage in piece.coverage_by_camera.values():
                end = coverage.end_position + (coverage.frame_length or 1)
                if segments or not (coverage.is_tail_in_view or coverage.has_end_signal):
                    coverage.record_gap(coverage.end_position, end, _INTERRUPTED_REASON)
        closed_names = [
            *(other.name for other in state.list_pieces()[::-1] if other is not piece),
            "",
        ]
        name = piece.name if piece else segments[0].piece if segments else closed_names[0]
        self._close_piece()
        for track in state.camera_tracks.values():
            track.interrupted_piece_name = name or track.interrupted_piece_name or ""

    def _get_setup_context(self, setup_id: str) -> SetupContext:
        if setup_id not in self._context_cache:
            self._context_cache[setup_id] = SetupContext(
                self._job.setups[setup_id], self.camera_tracks
            )
        return self._context_cache[setup_id]

    def consume_ready_segments(self) -> None:
        """Consume every segment that is certain to be next by position, and write its rows."""
        while self._consume_next_segment():
            pass

    def _consume_next_segment(self) -> bool:
        """Advance by at most one segment, and return whether another call may make progress."""
        sequence_numbers = [
            track.state.source_position.sequence_number for track in self.camera_tracks.values()
        ]
        next_segments = {
            name: segment
            for name, track in self.camera_tracks.items()
            if (segment := track.peek_next_segment())
        }
        if any(track.pending_setup for track in self.camera_tracks.values()):
            return False
        empty_tracks = [
            track for name, track in self.camera_tracks.items() if name not in next_segments
        ]
        awaited_tracks = [track for track in empty_tracks if track.state.idle_signal is None]
        if not next_segments:
            # Silent cameras alone do not end a piece: the line may only have stopped as well.
            if not awaited_tracks and any(
                track.state.idle_signal is not CameraSignal.SILENT for track in empty_tracks
            ):
                self._close_piece(
                    is_paused=any(
                        track.state.idle_signal is CameraSignal.PAUSE for track in empty_tracks
                    )
                )
            return sequence_numbers != [
                track.state.source_position.sequence_number for track in self.camera_tracks.values()
            ]
        for segment in next_segments.values():
            if segment.is_late or (
                segment.kind == "end" and not self._is_end_signal_expected(segment)
            ):
                self._consume_out_of_order(segment)
                return True
        return self._consume_in_order(list(next_segments.values()), awaited_tracks)

    def _consume_in_order(
        self, next_segments: list[FrameSegment], awaited_tracks: list[CameraTrack]
    ) -> bool:
        """Consume the open piece's first segment by position, or close the piece if it has none.

        Args:
            next_segments: The next segment of each camera that has one.
            awaited_tracks: The cameras that have no segment, and are not idle.

        Returns:
            False if one of `awaited_tracks` must send a frame first.
        """
        piece_segments = [
            segment for segment in next_segments if self._belongs_to_open_piece(segment)
        ]
        segment = min(piece_segments, key=lambda segment: segment.box[1], default=None)
        if not all(
            segment and self._has_passed_segment(track, segment) for track in awaited_tracks
        ):
            return False
        if segment and not self._consume_segment(segment):
            return True
        if not segment or self._completes_piece(segment, self._state.open_piece):
            self._close_piece()
        return True

    def _completes_piece(self, segment: FrameSegment, piece: Piece | None) -> bool:
        """Return whether the consumed `segment` ends a frame after which `piece` is complete."""
        if (
            self.camera_tracks[segment.location.camera].state.pending_segments
            and segment.kind != "end"
        ):
            return False
        return self._is_complete(piece, segment.location.camera)

    def _is_complete(self, piece: Piece | None, camera: str) -> bool:
        """Return whether the frame that `camera` has just finished was the last of `piece`."""
        return has_received_end_signal(piece, camera) and all(
            track.state.idle_signal is CameraSignal.SILENT or has_received_end_signal(piece, name)
            for name, track in self.camera_tracks.items()
        )

    def _is_end_signal_expected(self, signal: FrameSegment) -> bool:
        """Return whether `signal` ends the open piece, or a piece that was closed without one."""
        piece, camera = self._state.open_piece, signal.location.camera
        if piece is None:
            piece = self._find_continued_piece(signal)
            return bool(
                piece
                and (
                    piece.has_timed_out
                    or (piece.is_truncated and not has_received_end_signal(piece, camera))
                )
            )
        return self._matches_name(signal, piece) and not has_received_end_signal(piece, camera)

    def _has_passed_segment(self, track: CameraTrack, segment: FrameSegment) -> bool:
        """Return whether all future frames of `track` follow `segment`, so it is not awaited."""
        piece = self._state.open_piece
        if has_received_end_signal(piece, track.camera_name):
            return True
        transform = self._get_setup_context(segment.setup).transforms[track.camera_name]
        return (
            self._is_camera_on_piece(track.camera_name)
            and transform.to_line_y(track.state.next_row) > segment.box[1]
        )

    def _select_setup(self, piece_name: str, attributes: PieceAttributes) -> SetupSelection:
        """Select the setup for a piece named by its files. Announcements override `attributes`."""
        return self._job.select_setup(
            self._line_name,
            piece_name,
            attributes | self._state.announcements.get_attributes(piece_name),
        )

    def _open_piece(self, segment: FrameSegment) -> Piece:
        """Start a pass at `segment`, store it as the open piece, and return it."""
        self._state.open_piece = self._start_pass(segment)
        return self._state.open_piece

    def _start_pass(self, segment: FrameSegment) -> Piece:
        """Return a new pass. If its piece was closed prematurely, it inherits all that state."""
        state, location = self._state, segment.location
        start_row = self._get_start_row(segment)
        pass_id = f"{location.camera}/{location.frame_number}" + (
            "+end" if segment.kind == "end" else f"+{start_row}" * bool(start_row)
        )
        state.piece_count += 1
        if (piece := self._find_continued_piece(segment)) is None:
            state.closed_pieces = (
                state.closed_pieces if self._is_live or self._has_any_archive_ended() else []
            )
            selection = self._select_setup(segment.piece, segment.attributes)
            return Piece(
                segment.piece, pass_id, state.piece_count, is_provisional=not segment.piece,
                setup=selection.setup.id, attributes=selection.attributes, doubt=selection.doubt,
            )  # fmt: skip
        state.closed_pieces.remove(piece)
        piece.continued_pass_id, piece.pass_id, piece.sequence = (
            piece.pass_id,
            pass_id,
            state.piece_count,
        )
        piece.has_timed_out, piece.is_truncated = piece.has_timed_out and segment.is_late, False
        return piece

    def _consume_out_of_order(self, segment: FrameSegment) -> None:
        """Consume a late segment, or an end signal that ends no piece."""
        state, camera = self._state, segment.location.camera
        track_state = self.camera_tracks[camera].state
        track_state.pending_segments.pop(0)
        if segment.kind == "end":
            track_state.is_after_end_signal = True
            return
        if state.reopened_piece and state.reopened_piece.name != segment.piece:
            self._close_reopened_piece()
        if state.open_piece and state.open_piece.name == segment.piece:
            piece = state.open_piece
        else:
            piece = state.reopened_piece = state.reopened_piece or self._start_pass(segment)
        if camera not in piece.coverage_by_camera:  # its earlier frames are no longer retained
            start = segment.box[1]
            piece.coverage_by_camera[camera] = CameraCoverage(
                camera, start, start, missing_head_count=1
            )
            piece.coverage_by_camera[camera].record_gap(
                start - 1, start, "missing: too late to join its piece"
            )
        coverage, previous_missing_count = (
            piece.coverage_by_camera[camera],
            piece.coverage_by_camera[camera].missing_tail_count,
        )
        coverage.add_late_segment(segment)
        # Frames that proved to be the earlier piece's tail are not missing from the open piece.
        if (
            state.open_piece
            and (open_coverage := state.open_piece.coverage_by_camera.get(camera))
            and open_coverage is not coverage
        ):
            open_coverage.missing_head_count = max(
                open_coverage.missing_head_count
                - (previous_missing_count - coverage.missing_tail_count),
                0,
            )
        self._record_frame(segment, piece)
        context = self._get_setup_context(piece.setup)
        piece.open_defects = context.defect_merger.merge_defects(piece.open_defects, segment.finds)
        if segment.finds:
            self._sink.report_open_defects(piece.open_defects, piece, context)
        if self._completes_piece(segment, state.reopened_piece):
            self._close_reopened_piece()

    def _add_segment(self, segment: FrameSegment) -> None:
        """Remove `segment` from its track, and add it to the open piece if there is one."""
        self._close_reopened_piece()
        piece, camera = self._state.open_piece, segment.location.camera
        track_state = self.camera_tracks[camera].state
        track_state.pending_segments.pop(0)
        after_belt, track_state.is_on_belt = track_state.is_on_belt, segment.kind == "belt"
        after_end_signal, track_state.is_after_end_signal = (
            track_state.is_after_end_signal,
            segment.kind == "end",
        )
        interrupted_name, track_state.interrupted_piece_name = (
            track_state.interrupted_piece_name,
            None,
        )
        self._record_frame(segment, piece)
        if piece is None:
            return
        if interrupted_name is not None and (
            interrupted_name == segment.piece or not segment.starts_piece
        ):
            segment.missing_head_count = max(segment.missing_head_count, 1)
        if segment.kind in {"metal", "lost"}:
            piece.end_position = max(piece.end_position, segment.box[3])
        if camera not in piece.coverage_by_camera:
            is_head_in_view = self._is_head_in_view(after_belt=after_belt)
            piece.coverage_by_camera[camera] = CameraCoverage(
                camera,
                0,
                segment.box[1],
                is_head_in_view=is_head_in_view,
                is_after_end_signal=after_end_signal,
            )
        context = self._get_setup_context(piece.setup)
        piece.coverage_by_camera[camera].add_segment(
            segment, context.transforms[camera], CELL_PX * context.recipes[camera].shrink
        )
        self._update_attributes(piece, segment)
        if new_products := context.line.pieces.new_products:
            names = {segment.piece, (segment.location.source or "").rpartition(os.sep)[2]}
            if names.intersection(new_products):
                self.reset_expected_outline()
        self._add_detections(piece, segment, context)

    def _add_detections(self, piece: Piece, segment: FrameSegment, context: SetupContext) -> None:
        """Merge the segment's detections into the open defects, and record those that are final."""
        open_defects = context.defect_merger.merge_defects(piece.open_defects, segment.finds)
        if segment.finds or context.defers_alarms:
            self._sink.report_open_defects(open_defects, piece, context)
        # Segments are consumed by ascending start, so no later one starts before this one.
        completed_position = segment.box[1] if len(self.camera_tracks) > 1 else segment.box[3]
        piece.open_defects, final_defects = context.defect_merger.finalize_defects(
            open_defects, completed_position
        )
        self._record_defects(final_defects, piece)

    def _record_frame(self, segment: FrameSegment, piece: Piece | None) -> None:
        """Write the segment's frame record, and update the piece's frame counts and time range."""
        if segment.frame_record:
            self._sink.write_frame(segment, piece)
        if piece and segment.frame_record:
            piece.frame_count += segment.frame_record.span
            piece.inspected_frame_count += (
                segment.frame_record.status == FrameStatus.INSPECTED
                and bool(segment.frame_record.metal_share)
            )
        if piece and (time_us := segment.location.time_us) is not None:
            piece.start_time_us = min(piece.start_time_us or time_us, time_us)
            piece.end_time_us = max(piece.end_time_us or time_us, time_us)

    def _record_defects(self, defects: list[Defect], piece: Piece) -> None:
        """Write the finalized `defects`, and add those that are not dismissed to the table."""
        for defect in defects:
            defect.revoke_oversized_dismissal()
            if math.isinf(defect.edge_distance) and len(piece.coverage_by_camera) > 1:
                defect.edge_distance = self._compute_edge_distance(defect, piece)
            if defect.is_dismissed:
                piece.dismissed_count += 1
                if (
                    piece.dismissed_count
                    > self._get_setup_context(piece.setup).line.pieces.dismissed_pictures
                ):
                    defect.thumbnail = b""
            else:
                piece.defect_table.add_defect(defect)
            self._sink.write_defect(defect, piece)

    def _compute_edge_distance(self, defect: Defect, piece: Piece) -> float:
        """Return the distance in line units to the nearer edge, or infinity if either is unseen."""
        transforms = self._get_setup_context(piece.setup).transforms
        surface_id = transforms[defect.start_location.camera].surface_id
        extents = [
            (coverage.metal_box, coverage.field_x_range)
            for name, coverage in piece.coverage_by_camera.items()
            if coverage.metal_box
            and coverage.field_x_range
            and transforms[name].surface_id == surface_id
        ]
        metal_left, field_left = min((box[0], field_range[0]) for box, field_range in extents)
        metal_right, field_right = max((box[2], field_range[1]) for box, field_range in extents)
        are_edges_in_view = field_left < metal_left and metal_right < field_right
        return (
            max(min(defect.graded_box[0] - metal_left, metal_right - defect.graded_box[2]), 0)
            if are_edges_in_view
            else math.inf
        )

    def _has_any_archive_ended(self) -> bool:
        """Return whether any camera of the line is idle with the END signal."""
        return any(
            track.state.idle_signal is CameraSignal.END for track in self.camera_tracks.values()
        )

    def _close_piece(self, *, is_paused: bool = False) -> None:
        """Close the reopened and the open piece. `is_paused` means that the cause is a timeout."""
        self._close_reopened_piece(is_paused=is_paused)
        state = self._state
        piece, state.open_piece = state.open_piece, None
        if piece is None:
            return
        piece.has_timed_out, piece.is_truncated = is_paused, self._has_any_archive_ended()
        if not any(coverage.metal_box for coverage in piece.coverage_by_camera.values()):
            # It had no metal, so its announcement may belong to the next piece.
            state.last_announcement_time_s = piece.previous_announcement_time_s
        for name, coverage in piece.coverage_by_camera.items():
            if pending_segments := self.camera_tracks[name].state.pending_segments:
                coverage.missing_tail_count = (
                    0
                    if coverage.has_end_signal
                    else pending_segments[0].missing_previous_tail_count
                )
        self._finalize_piece(piece)
        self._update_visible_ends_votes(piece)
        if len(piece.coverage_by_camera) < len(self.camera_tracks):
            state.recent_piece_names = [*state.recent_piece_names[-_RECENT_NAME_COUNT:], piece.name]

    def _close_reopened_piece(self, *, is_paused: bool = False) -> None:
        """Finalize any reopened piece, keeping its `has_timed_out` flag only if `is_paused`."""
        if piece := self._state.reopened_piece:
            self._state.reopened_piece, piece.has_timed_out = (
                None,
                is_paused and piece.has_timed_out,
            )
            self._finalize_piece(piece)

    def _finalize_piece(self, piece: Piece) -> None:
        """Write the piece's remaining defects and its result, and retain it if it may continue."""
        state = self._state
        self._record_defects(piece.open_defects, piece)
        piece.open_defects, requires_visible_ends = (
            [],
            state.visible_ends_vote_count >= VISIBLE_ENDS_VOTE_THRESHOLD,
        )
        self._update_attributes(piece, None)
        context = self._get_setup_context(piece.setup)
        result = compute_piece_result(
            piece, context, state.outline_samples, requires_visible_ends=requires_visible_ends
        )
        self._sink.write_piece(piece, result)
        outline = None if result.piece_grade.blocking_gaps else result.coverage.outline
        if outline and context.line.pieces.by != "frame":
            state.outline_samples = [*state.outline_samples, outline][-OUTLINE_SAMPLE_COUNT:]
        if self._may_continue(piece):
            state.closed_pieces = [*state.closed_pieces, piece][-_MAX_CLOSED_PIECE_COUNT:]

    def _may_continue(self, piece: Piece) -> bool:
        """Return whether more frames of the closed `piece` may still arrive."""
        return (
            self._is_live
            or piece.is_truncated
            or any(coverage.has_end_signal for coverage in piece.coverage_by_camera.values())
        )

    def _update_visible_ends_votes(self, piece: Piece) -> None:
        """Count the vote of `piece` on whether the line's pieces have both ends in view.

        Damage can resemble a head and a tail, so a piece with defects has half the weight.
        """
        end_visibilities = [
            (coverage.is_head_in_view, coverage.is_tail_in_view)
            for coverage in piece.coverage_by_camera.values()
            if coverage.metal_box and not coverage.gaps
        ]
        vote = 0
        if (True, True) in end_visibilities:
            vote = 1 if piece.defect_table else VISIBLE_ENDS_VOTE_THRESHOLD
        elif set(end_visibilities) == {(False, False)} and not piece.has_timed_out:
            vote = -1
        min_votes, max_votes = _VISIBLE_ENDS_VOTE_RANGE
        self._state.visible_ends_vote_count = min(
            max(self._state.visible_ends_vote_count + vote, min_votes), max_votes
        )


def has_received_end_signal(piece: Piece | None, camera: str) -> bool:
    """Return whether the plant's end signal for `piece` has reached `camera`."""
    return bool(
        piece
        and camera in piece.coverage_by_camera
        and piece.coverage_by_camera[camera].has_end_signal
    )
