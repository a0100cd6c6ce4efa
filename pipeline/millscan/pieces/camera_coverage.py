"""One camera's coverage of one piece, with the gaps that are detected segment by segment."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from millscan.core.block_store import BlockStored
from millscan.core.status import FrameStatus
from millscan.pieces.geometry import CameraTransform, LineBox, compute_enclosing_box
from millscan.pieces.segments import FrameSegment

WIDTH_STEP_FRACTION = 0.08
"""The frame-to-frame change in metal width that skew cannot explain, over the frame width."""

_NOTCH_PX = 32  # a narrowing at a frame boundary that exceeds this is a gap
_MAX_WIDTH_JUMP_CELLS = 2  # the permitted change in metal width across a frame boundary
# Of the field of view. An edge that is closer to its side may be the lens's vignetting.
_MIN_EDGE_CLEARANCE_FRACTION = 0.025
_MIN_BODY_FRACTION = 0.4  # of the frame height; a shorter segment may be all skewed head or tail
_NARROW_REASON = (
    "narrow: the metal's outline steps in, as when an edge is broken or a lamp fails in part"
)
_NO_METAL_REASON = "dark: no metal showed, as when the lamp fails"
_MISSING_FRAME_REASON = f"{FrameStatus.DROPPED}: missing from the numbered sequence"
_EXTENDABLE_GAP_COUNT = 8  # the number of most recent gaps that a new gap may extend


class CoverageGap(NamedTuple):
    """An uninspected area of a piece, in line units.

    Attributes:
        camera: The name of the camera that did not inspect it.
        start_position: Its lower y.
        end_position: Its upper y.
        reason: The text for its row in `gaps`.
        x_range: Its extent across the line. None means the camera's full field of view.
    """

    camera: str
    start_position: float
    end_position: float
    reason: str
    x_range: tuple[float, float] | None = None


class BorderContact(NamedTuple):
    """A range along the line in which the metal reaches one side of a camera's field of view.

    Attributes:
        side: 0 for the near side of the line, and 1 for the far side.
        start_position: The y at which the contact begins, in line units.
        end_position: The y at which it ends.
    """

    side: int
    start_position: float
    end_position: float


@dataclass(slots=True)
class CameraCoverage:
    """The extent of one piece that one camera has covered so far, in line units.

    Attributes:
        camera: The camera's name.
        end_position: The y at which its last segment ends.
        start_position: The y at which its first segment starts.
        frame_length: The length of its longest frame.
        field_x_range: Its field of view across the line, once a frame has a known width.
        metal_box: The bounding box of all its metal segments, if there are any.
        is_head_in_view: Whether belt, or an area that is already a gap, preceded the metal.
        is_tail_in_view: Whether belt, or an area that is already a gap, followed the metal.
        is_after_end_signal: Whether the piece began at the plant's end signal for the previous one.
        has_end_signal: Whether the plant's end signal for this piece has reached the camera.
        missing_head_count: Frames that may be missing from the head, by the frame counter.
        missing_tail_count: Frames that may be missing from the tail, by the frame counter.
        last_body_extent: The last metal segment's start y, end y, typical width and bottom width
            (both in pixels). None if it was lost, or too short to tell from a head or tail.
        is_narrowed: Whether the metal's width has stepped down and not recovered.
        loss_end_position: The y at which the last segment with a `loss_reason` ends.
        gaps: The gaps recorded so far.
        is_edge_in_view: For the near and the far side, whether a full segment has shown that edge
            of the metal clear of the side of the view.
        border_contacts: The ranges along which the metal reached a side of the view.
    """

    camera: str
    end_position: float
    start_position: float = 0
    frame_length: float = 0
    field_x_range: tuple[float, float] | None = None
    metal_box: LineBox | None = None
    is_head_in_view: bool = False
    is_tail_in_view: bool = False
    is_after_end_signal: bool = False
    has_end_signal: bool = False
    missing_head_count: int = 0
    missing_tail_count: int = 0
    last_body_extent: tuple[float, float, int, int] | None = None
    is_narrowed: bool = False
    loss_end_position: float | None = None
    gaps: BlockStored[list[CoverageGap]] = field(default_factory=list)
    is_edge_in_view: tuple[bool, bool] = (False, False)
    border_contacts: BlockStored[list[BorderContact]] = field(default_factory=list)

    def add_segment(self, segment: FrameSegment, transform: CameraTransform, cell_px: int) -> None:
        """Extend the coverage by one segment, and record the gaps that it reveals.

        Args:
            segment: The camera's next segment in order.
            transform: The camera's pixel-to-line transform.
            cell_px: The resolution of the metal's edge positions, in source pixels.
        """
        _, start, _, end = segment.box
        if segment.kind == "end":
            self.has_end_signal = True
            return
        self.end_position = end
        self.missing_head_count = max(self.missing_head_count, segment.missing_head_count)
        if segment.location.width:
            self.field_x_range = transform.to_line_box(
                segment.location, (0, 0, segment.location.width, 0)
            )[::2]
            self.frame_length = max(self.frame_length, segment.location.height * transform.y_scale)
        if segment.kind != "metal":
            self.is_head_in_view |= self.metal_box is None
            self.is_tail_in_view = True
        if segment.kind == "belt":
            return
        if self.metal_box and segment.kind == "metal":
            previous_end = max(self.metal_box[3], self.loss_end_position or self.metal_box[3])
            if start > previous_end:
                self.record_gap(previous_end, start, _NO_METAL_REASON)
        self._record_gaps_and_metal(segment)
        if segment.loss_reason:
            self.loss_end_position = end
        if segment.kind == "metal":
            self.is_tail_in_view = False
            self._track_metal_width(segment, cell_px)

    def add_late_segment(self, segment: FrameSegment) -> None:
        """Add a `segment` that arrived out of order, and remove the gap that its absence left."""
        _, start, _, end = segment.box
        added_frame_count = math.ceil(
            max(end - self.end_position, self.start_position - start) / (self.frame_length or 1)
        )
        if start >= self.end_position:
            self.record_gap(self.end_position, start, _MISSING_FRAME_REASON)
            self.missing_tail_count = max(self.missing_tail_count - added_frame_count, 0)
            self.end_position, self.is_tail_in_view = end, segment.kind != "metal"
        elif start < self.start_position:
            self.record_gap(start, self.start_position, _MISSING_FRAME_REASON)
            self.missing_head_count = max(self.missing_head_count - added_frame_count, 0)
            self.start_position, self.is_head_in_view = start, segment.kind != "metal"
        elif (
            segment.kind == "belt"
            and self.metal_box
            and self.metal_box[1] <= start < end <= self.metal_box[3]
        ):
            self.record_gap(start, end, _NO_METAL_REASON)
        self.gaps = [
            remainder for gap in self.gaps for remainder in _subtract_late_range(gap, start, end)
        ]
        self._record_gaps_and_metal(segment)

    def record_gap(
        self, start: float, end: float, reason: str, x_range: tuple[float, float] | None = None
    ) -> None:
        """Add a gap, or extend a recent one that it touches with the same `reason` and `x_range`.

        Args:
            start: The lower y, in line units.
            end: The upper y. No gap is added unless it exceeds `start`.
            reason: The text for the gap's row.
            x_range: The extent across the line. None means the full field of view.
        """
        for index in range(max(len(self.gaps) - _EXTENDABLE_GAP_COUNT, 0), len(self.gaps)):
            gap = self.gaps[index]
            if (
                gap.reason == reason
                and gap.start_position <= start <= gap.end_position
                and gap.x_range == x_range
            ):
                self.gaps[index] = gap._replace(end_position=max(end, gap.end_position))
                return
        if end > start:
            self.gaps.append(CoverageGap(self.camera, start, end, reason, x_range))

    def _record_gaps_and_metal(self, segment: FrameSegment) -> None:
        """Record the segment's own loss and view faults as gaps, and extend `metal_box`."""
        if segment.loss_reason:
            self.record_gap(segment.box[1], segment.box[3], segment.loss_reason)
        for (x0, y0, x1, y1), reason in segment.view_faults:
            self.record_gap(y0, y1, reason, None if (x0, x1) == segment.box[::2] else (x0, x1))
        if segment.kind == "metal":
            self.metal_box = (
                compute_enclosing_box(self.metal_box, segment.box)
                if self.metal_box
                else segment.box
            )
            self._track_metal_edges(segment)

    def _track_metal_edges(self, segment: FrameSegment) -> None:
        """Record, for each side, whether the segment's metal ends within the field of view."""
        if self.field_x_range is None or segment.loss_reason:
            return
        (x0, start, x1, end), (field_x0, field_x1) = segment.box, self.field_x_range
        clearances = (x0 - field_x0, field_x1 - x1)
        for side in (side for side in (0, 1) if clearances[side] < 1e-6):
            contacts = self.border_contacts
            for index in range(max(len(contacts) - 2, 0), len(contacts)):
                if contacts[index].side == side and contacts[index].end_position == start:
                    contacts[index] = contacts[index]._replace(end_position=end)
                    break
            else:
                contacts.append(BorderContact(side, start, end))
        # A skewed or rounded head has edges that say nothing about those of the piece's body.
        top_width, width, bottom_width = segment.metal_widths_px
        row_count = segment.row_range[1] - segment.row_range[0]
        is_body = row_count >= _MIN_BODY_FRACTION * segment.location.height
        if is_body and min(top_width, bottom_width) >= (1 - WIDTH_STEP_FRACTION) * width:
            min_clearance = _MIN_EDGE_CLEARANCE_FRACTION * (field_x1 - field_x0)
            self.is_edge_in_view = (
                self.is_edge_in_view[0] or clearances[0] >= min_clearance,
                self.is_edge_in_view[1] or clearances[1] >= min_clearance,
            )

    def _track_metal_width(self, segment: FrameSegment, cell_px: int) -> None:
        """Record a gap where the metal is narrower than in the adjacent frame.

        Within a single frame, a missing part of the metal is indistinguishable from belt.
        """
        _, start, _, end = segment.box
        top_width, width, bottom_width = segment.metal_widths_px
        row_count = segment.row_range[1] - segment.row_range[0]
        previous = (
            self.last_body_extent
            if self.last_body_extent and self.last_body_extent[1] == start
            else None
        )
        is_body = (
            row_count >= _MIN_BODY_FRACTION * segment.location.height and not segment.loss_reason
        )
        self.last_body_extent = (start, end, width, bottom_width) if is_body else None
        if previous and is_body:
            max_step_px, max_jump_px = (
                WIDTH_STEP_FRACTION * segment.location.width,
                _MAX_WIDTH_JUMP_CELLS * cell_px,
            )
            # A skewed head or tail changes its width at every row, and so at a frame boundary too.
            is_stable = (
                max(width - top_width, previous[2] - previous[3]) <= max_jump_px + 0.04 * row_count
            )
            jump_px = top_width - previous[3] if is_stable else 0
            is_wider = width > previous[2] + max_step_px or jump_px > max_jump_px
            if is_wider and not self.is_narrowed:
                self.record_gap(previous[0], start, _NARROW_REASON)
            elif min(width, previous[2]) - min(top_width, previous[3]) > _NOTCH_PX:
                radius = _NOTCH_PX * (end - start) / row_count
                self.record_gap(start - radius, start + radius, _NARROW_REASON)
            is_narrower = width < previous[2] - max_step_px or jump_px < -max_jump_px
            self.is_narrowed = is_narrower or (self.is_narrowed and not is_wider)
        if self.is_narrowed:
            self.record_gap(start, end, _NARROW_REASON)


def _subtract_late_range(gap: CoverageGap, start: float, end: float) -> list[CoverageGap]:
    """Return the parts of `gap` that remain after a late frame covers `start` to `end`."""
    if gap.reason != _MISSING_FRAME_REASON:
        return [gap]
    parts = (
        gap._replace(end_position=min(gap.end_position, start)),
        gap._replace(start_position=max(gap.start_position, end)),
    )
    return [part for part in parts if part.end_position - part.start_position > 1e-6]
