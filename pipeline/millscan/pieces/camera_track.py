"""Reordering of one camera's frames, and reinspection of those that had the wrong setup.

A frame's piece is known for certain only here, after inspection. A frame that was inspected under a
setup other than its piece's is therefore sent through the stages again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from millscan.config.line import Line
from millscan.config.products import PieceAttributes
from millscan.config.site import CameraKey
from millscan.core.block_store import BlockStored
from millscan.core.file_names import escape_file_name, unescape_path
from millscan.core.page import ImagePage
from millscan.core.status import FrameStatus
from millscan.images.cells import CELL_PX
from millscan.images.frames import CameraSignal, Frame, SourcePosition
from millscan.images.health import ImageHealth
from millscan.pieces.baseline import BaselineState
from millscan.pieces.geometry import FrameLocation
from millscan.pieces.segmenter import FrameSegmenter, SegmenterState, find_longest_metal_span
from millscan.pieces.segments import FrameSegment
from millscan.pieces.setup_context import SetupContext

LOOKAHEAD_FRAME_COUNT = 32
"""The maximum frames searched for a lost frame's height, or a metal-free frame's belt level."""

_MAX_INACTIVE_BASELINE_COUNT = 32
_BOUNDARY_TOLERANCE_CELLS = 2  # by which two recipes may disagree on where the metal ends


@dataclass(slots=True)
class CameraTrackState(SegmenterState):
    """The persistent state of a `CameraTrack`.

    Attributes:
        source_position: The position of the next frame to consume.
        pending_segments: The unconsumed segments of the last frame.
        idle_signal: The signal that explains why the camera is not awaited, or None if it is.
        is_on_belt: Whether the last consumed segment was belt.
        is_after_end_signal: Whether the last consumed segment was the plant's end signal.
        interrupted_piece_name: The piece that a change of cameras has just interrupted.
        processed_file_count: The files consumed. Each page counts as a fraction of its file.
        last_arrival_time_s: The last frame's `arrival_time`.
        final_attributes: The latest `Frame.final_attributes`, until its piece is finalized.
        last_page_count: The number of pages in the last frame's file.
        last_late_index: The last frame's `late_index`.
        last_find_count: The number of detections in the last frame, over all its inspections.
        product: The product to which `baseline` belongs. Empty for none.
        inactive_baselines: The other products' baselines, least recently used first.
    """

    source_position: SourcePosition = field(default_factory=SourcePosition)
    pending_segments: list[FrameSegment] = field(default_factory=list)
    idle_signal: CameraSignal | None = None
    is_on_belt: bool = False
    is_after_end_signal: bool = False
    interrupted_piece_name: str | None = None
    processed_file_count: float = 0
    last_arrival_time_s: float = 0
    final_attributes: tuple[str, PieceAttributes] | None = None
    last_page_count: int = 1
    last_late_index: int | None = None
    last_find_count: int = 0
    product: str = ""
    inactive_baselines: dict[str, BlockStored[BaselineState]] = field(default_factory=dict)


class CameraTrack:
    """A reorder buffer that turns one camera's inspected frames into ordered segments.

    Args:
        key: The line name and the camera name.
        line: The line's settings.
        state: The persistent state, which is updated in place.
        get_setup_context: Returns the context for a setup ID.
        get_required_setup: Given the camera name and a frame or segment, returns the ID of the
            setup under which it must have been inspected.

    Attributes:
        pending_setup: The setup ID under which the last frame is being reinspected, if it is.
        frames_to_reinspect: The frames to send through the stages again. The caller drains it.
        health: The image health of the latest frame that contained metal.
        repeated_frame_count: The number of consecutive frames identical to their predecessor.
    """

    def __init__(
        self,
        key: CameraKey,
        line: Line,
        state: CameraTrackState,
        get_setup_context: Callable[[str], SetupContext],
        get_required_setup: Callable[[str, Frame | FrameSegment], str],
    ) -> None:
        self._key, self.camera_name, self.state = key, key[1], state
        self._get_setup_context, self._get_required_setup, self._boundary_kind = (
            get_setup_context,
            get_required_setup,
            line.pieces.by,
        )
        self._is_piece_per_frame = self._boundary_kind == "frame"
        self._is_single_camera = (
            not self._is_piece_per_frame
            or line.cameras[self.camera_name].is_live
            or line.pieces.counter == "always"
        )
        self._segmenter: FrameSegmenter | None = None
        self._buffered_frames: dict[int, Frame] = {}  # by sequence number
        self._reinspected_frame: Frame | None = None
        self.pending_setup: str | None = None
        self.frames_to_reinspect: list[Frame] = []
        self.health: ImageHealth | None = None
        self._last_checksum: int | None = None
        self.repeated_frame_count = 0

    def add_frame(self, frame: Frame) -> None:
        """Buffer an inspected `frame`. Frames may arrive in any order, and more than once."""
        sequence_offset = frame.sequence_number - self.state.source_position.sequence_number
        if sequence_offset >= 0:
            self._buffered_frames[frame.sequence_number] = frame
        elif sequence_offset == -1 and frame.setup_id == self.pending_setup:
            self._reinspected_frame = frame

    def reset_baseline(self) -> None:
        """Discard the current product's baseline, so that the following frames define a new one."""
        self.state.baseline, self._segmenter = BaselineState(), None

    def peek_next_segment(self) -> FrameSegment | None:
        """Return the next segment without removing it from `state.pending_segments`.

        If no segment is pending, the next buffered frame is segmented. Frames with the wrong setup
        are moved to `frames_to_reinspect`.

        Returns:
            None if the camera is idle, or its next frame has not arrived under the required setup.
        """
        state = self.state
        while not state.pending_segments:
            frame = self._buffered_frames.get(state.source_position.sequence_number)
            if frame is None:
                return None
            if not frame.signal and frame.setup_id != self._get_required_setup(
                self.camera_name, frame
            ):
                self._requeue_buffered_frames()
                continue
            if not (
                frame.signal or frame.late_index is not None or self._infer_height_and_level(frame)
            ):
                return None
            del self._buffered_frames[frame.sequence_number]
            state.source_position = state.source_position.compute_next_position(frame)
            state.final_attributes = frame.final_attributes or state.final_attributes
            if frame.signal is CameraSignal.PIECE_END:
                state.pending_segments = [self._create_end_segment(frame)]
                break
            state.idle_signal = frame.signal
            if frame.signal:
                return None
            state.pending_segments = self._get_segmenter(frame.setup_id).segment_frame(frame)
            state.last_page_count, state.last_late_index, state.last_arrival_time_s = (
                frame.page.page_count,
                frame.late_index,
                frame.arrival_time,
            )
            state.last_find_count, frame.tiles = len(frame.finds or ()), None
            state.processed_file_count += bool(frame.page.path) / frame.page.page_count
            if frame.health:
                is_repeated, self._last_checksum = (
                    frame.checksum == self._last_checksum,
                    frame.checksum,
                )
                self.health, self.repeated_frame_count = (
                    frame.health,
                    self.repeated_frame_count + 1 if is_repeated else 0,
                )
        segment = state.pending_segments[0]
        if segment.kind == "end" or segment.setup == (
            required_setup := self._get_required_setup(self.camera_name, segment)
        ):
            self.pending_setup = None
            return segment
        return self._reinspect_pending_segments(required_setup)

    def _get_segmenter(self, setup: str) -> FrameSegmenter:
        """Return the segmenter for `setup`, and switch to the baseline of its product."""
        if self._segmenter and self._segmenter.setup == setup:
            return self._segmenter
        state, context = self.state, self._get_setup_context(setup)
        segmenter = FrameSegmenter(
            self.camera_name, context, state, is_single_camera=self._is_single_camera
        )
        if (product := context.setup.product or "") != state.product:
            segmenter.baseline.finalize_piece()
            baselines, previous_baseline = state.inactive_baselines, state.baseline
            state.baseline = baselines.pop(product, BaselineState())
            state.baseline.recent_tile_hashes, previous_baseline.recent_tile_hashes = (
                previous_baseline.recent_tile_hashes,
                [],
            )
            baselines[state.product], state.product = previous_baseline, product
            if len(baselines) > _MAX_INACTIVE_BASELINE_COUNT:
                del baselines[next(iter(baselines))]
            segmenter = FrameSegmenter(
                self.camera_name, context, state, is_single_camera=self._is_single_camera
            )
        self._segmenter = segmenter
        return segmenter

    def _requeue_buffered_frames(self) -> None:
        """Queue buffered frames with the wrong setup for reinspection. Relabel any with no file."""
        for sequence_number, frame in list(self._buffered_frames.items()):
            if frame.signal or frame.setup_id == (
                required_setup := self._get_required_setup(self.camera_name, frame)
            ):
                continue
            if frame.page.path:
                self.frames_to_reinspect.append(
                    self._buffered_frames.pop(sequence_number).copy_for_reinspection(required_setup)
                )
            else:
                frame.setup_id = required_setup

    def _reinspect_pending_segments(self, setup_id: str) -> FrameSegment | None:
        """Return the next segment under `setup_id`, or None while its frame is reinspected."""
        frame, self._reinspected_frame = self._reinspected_frame, None
        if frame is None or frame.setup_id != setup_id:
            frame = self._rebuild_last_frame(setup_id)
            if frame.page.path:
                if self.pending_setup != setup_id:
                    self.frames_to_reinspect.append(frame)
                    self._requeue_buffered_frames()
                self.pending_setup = setup_id
                return None
        self._resegment_frame(frame)
        self.pending_setup = None
        return self.state.pending_segments[0]

    def _rebuild_last_frame(self, setup_id: str) -> Frame:
        """Return the pending segments' frame as it was ingested, but with `setup_id`."""
        state, segment = self.state, self.state.pending_segments[0]
        location = segment.location
        page = ImagePage(
            str(unescape_path(location.source)) if location.source else "",
            location.page_index,
            state.last_page_count,
        )
        frame = Frame(
            self._key,
            state.source_position.sequence_number - 1,
            location.frame_number,
            page,
            piece=segment.piece,
            starts_piece=segment.starts_piece,
            attributes=segment.attributes,
            setup_id=setup_id,
            missing_head_count=segment.missing_head_count,
            missing_previous_tail_count=segment.missing_previous_tail_count,
            late_index=state.last_late_index,
        )
        if segment.frame_record and not location.source:
            frame.status, frame.detail = (
                FrameStatus(segment.frame_record.status),
                segment.frame_record.detail,
            )
            frame.span = segment.frame_record.span
        return frame

    def _resegment_frame(self, frame: Frame) -> None:
        """Replace the pending segments with those of the reinspected `frame`.

        On a belt, the previous piece may have consumed the frame's first rows. They stay with it.
        """
        state, old_segments = self.state, self.state.pending_segments
        start_row, top_row, next_row = (
            old_segments[0].row_range[0],
            old_segments[0].location.top_row,
            state.next_row,
        )
        self._get_segmenter(old_segments[0].setup).baseline.discard_piece()
        segmenter, state.next_row = self._get_segmenter(frame.setup_id), top_row
        segments, state.next_row = (
            segmenter.segment_frame(frame, is_full_frame=start_row == top_row),
            next_row,
        )
        if start_row > top_row:
            tolerance_px = (
                _BOUNDARY_TOLERANCE_CELLS
                * CELL_PX
                * self._get_setup_context(frame.setup_id).recipes[self.camera_name].shrink
            )
            frame_record = next(
                segment.frame_record for segment in segments if segment.frame_record
            )
            remaining_segments = [
                segment
                for segment in segments
                if segment.row_range[0] >= start_row
                or segment.row_range[1] > start_row + tolerance_px
            ]
            segments = remaining_segments or [replace(segments[-1], finds=[])]
            for segment in segments:
                segment.frame_record = None
                for find in segment.finds:  # offset the indices, so that defect IDs stay unique
                    find.key = (*find.key[:2], find.key[2] + state.last_find_count)
            state.last_find_count += len(frame.finds or ())
            if any(segment.frame_record for segment in old_segments):
                next(
                    (segment for segment in segments if segment.kind == "metal"), segments[0]
                ).frame_record = frame_record
        state.pending_segments = segments

    def _create_end_segment(self, signal: Frame) -> FrameSegment:
        """Return the zero-row segment for the plant's end `signal`."""
        row, setup = self.state.next_row, self._get_required_setup(self.camera_name, signal)
        location = FrameLocation(self.camera_name, signal.frame_number, None, 0, None, row, 0, 0)
        if self._boundary_kind == "belt":
            self._get_segmenter(setup).baseline.finalize_piece()
        box = (
            self._get_setup_context(setup)
            .transforms[self.camera_name]
            .to_line_box(location, (0,) * 4)
        )
        piece = escape_file_name(signal.piece)
        return FrameSegment(
            "end",
            location,
            piece,
            box,
            (row, row),
            attributes=signal.attributes,
            setup=setup,
        )

    def _infer_height_and_level(self, frame: Frame) -> bool:
        """Set the frame height and belt levels from `frame` or its successors.

        Returns:
            False if a required successor has not arrived yet.
        """
        state = self.state
        if frame.starts_piece:
            state.next_row, state.belt_levels, state.metal_edges_px, state.last_belt_tile_levels = (
                0, None, None, None,
            )  # fmt: skip
        needs_height = not frame.height and (frame.starts_piece or not state.frame_height)
        needs_level = frame.status is FrameStatus.NO_METAL and state.belt_levels is None
        for sequence_number in range(
            frame.sequence_number,
            frame.sequence_number + (1 if self._is_piece_per_frame else LOOKAHEAD_FRAME_COUNT),
        ):
            lookahead_frame = self._buffered_frames.get(sequence_number)
            if lookahead_frame is None:
                return False
            if (
                lookahead_frame.signal
                or lookahead_frame.late_index is not None
                or (lookahead_frame.starts_piece and lookahead_frame is not frame)
            ):
                break
            if lookahead_frame.height and (needs_height or lookahead_frame is frame):
                state.frame_height, needs_height = lookahead_frame.height, False
            if metal_span := find_longest_metal_span(lookahead_frame):
                state.belt_levels = (
                    metal_span.belt_levels
                    if any(metal_span.belt_levels)
                    else state.belt_levels or metal_span.belt_levels
                )
                needs_level = False
            if not (needs_height or needs_level):
                break
        if needs_level and not self._is_piece_per_frame:
            state.belt_levels = (0, 0)  # unknown, but not None: later frames must not wait again
        return True
