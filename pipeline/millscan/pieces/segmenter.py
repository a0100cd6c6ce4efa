"""Splitting of one camera's frames into metal, belt and lost segments, under one setup."""

import math
import os
from dataclasses import dataclass, field

from millscan.core.arrays import StoredArray
from millscan.core.file_names import VIDEO_SUFFIXES, escape_file_name, get_suffix
from millscan.core.finds import BoolArray
from millscan.core.status import FrameStatus
from millscan.images.frames import Frame
from millscan.images.spans import RowSpan
from millscan.images.tile_statistics import TILE_PX, TileStatistics
from millscan.images.view_faults import (
    ViewFault,
    collect_fault_masks,
    compute_defect_tile_mask,
    find_view_faults,
)
from millscan.pieces.baseline import BaselineState, CameraBaseline
from millscan.pieces.darkness import (
    DARK_METAL_REASON,
    LAMP_FAILURE_REASON,
    get_span_tile_levels,
    has_visible_edges,
    is_lamp_off,
)
from millscan.pieces.defects import Defect, DefectFragment, compute_box_area
from millscan.pieces.geometry import FrameLocation, LineBox, compute_enclosing_box
from millscan.pieces.segments import FrameRecord, FrameSegment
from millscan.pieces.sensor_baseline import CROPPED_FRAME_REASON, SensorBaseline, SensorState
from millscan.pieces.setup_context import SetupContext

_DEFAULT_FRAME_HEIGHT_PX = 1024  # for a lost frame, if no frame of the camera has had a height


@dataclass(slots=True)
class SegmenterState:
    """The persistent state of a `FrameSegmenter`.

    Attributes:
        next_row: The stream row at which the next frame starts.
        frame_height: The height to assume for a lost frame, in source pixels.
        belt_levels: `RowSpan.belt_levels` of the latest metal.
        metal_edges_px: The left and right edges of the latest metal, in source pixels.
        last_belt_tile_levels: The levels of the last two tile rows, if they contained no metal.
        baseline: The camera's baseline for the current product.
        sensor: The camera's baseline for all products.
    """

    next_row: int = 0
    frame_height: int | None = None
    belt_levels: tuple[int, int] | None = None
    metal_edges_px: tuple[int, int] | None = None
    last_belt_tile_levels: StoredArray | None = None
    baseline: BaselineState = field(default_factory=BaselineState)
    sensor: SensorState = field(default_factory=SensorState)


class FrameSegmenter:
    """A converter of one camera's frames to segments, which also detects their view faults.

    Args:
        camera_name: The camera's name within its line.
        context: The setup under which the frames were inspected.
        state: The persistent state, which is updated in place.
        is_single_camera: False for a directory of unrelated images, which share no baseline.
    """

    def __init__(
        self,
        camera_name: str,
        context: SetupContext,
        state: SegmenterState,
        *,
        is_single_camera: bool,
    ) -> None:
        self.camera_name, self.transform, self.state = (
            camera_name,
            context.transforms[camera_name],
            state,
        )
        self.setup, self._is_single_camera = context.setup.id, is_single_camera
        self._recipe, self._settings = context.recipes[camera_name], context.line.pieces
        self._shrink = self._recipe.shrink
        # If so, a frame carries no information about the next one.
        self._is_piece_per_frame = self._settings.by == "frame"
        self._has_scale = context.line.has_scale
        self._is_width_known = bool(self._settings.width_mm or context.line.attributes.width_from)
        self.baseline = CameraBaseline(
            state.baseline,
            self._shrink,
            is_calibrated=bool(self._recipe.view),
            is_width_known=self._is_width_known,
        )
        self._sensor = SensorBaseline(state.sensor, self._shrink)
        if not (state.sensor.frame_width or state.sensor.piece_sharpness):  # as in format 3
            state.sensor.piece_sharpness = [
                (self._shrink, sample.edge_sharpness)
                for sample in state.baseline.first_piece_samples
                if sample.edge_sharpness
            ]

    def finalize_piece(self) -> None:
        """End the current piece in the product's baseline and in the sensor's."""
        self.baseline.finalize_piece()
        self._sensor.finalize_piece()

    def segment_frame(self, frame: Frame, *, is_full_frame: bool = True) -> list[FrameSegment]:
        """Return a frame's segments from top to bottom, with their detections and view faults.

        Args:
            frame: The next inspected frame, or a late one. Its `status`, `detail` and
                `metal_share` are updated if it has a view fault.
            is_full_frame: False if its first rows were already consumed under another setup. It
                then does not update the baseline.
        """
        state = self.state
        height = frame.height or (state.frame_height or _DEFAULT_FRAME_HEIGHT_PX) * frame.span
        is_late = frame.late_index is not None
        location = FrameLocation(
            self.camera_name,
            frame.frame_number,
            escape_file_name(frame.page.path) or None,
            frame.page.index,
            frame.time_us,
            (frame.late_index or 0) * height if is_late else state.next_row,
            frame.width or 0,
            height,
        )
        state.next_row += 0 if is_late else height
        loss_reason = (
            f"{frame.status}: {escape_file_name(frame.detail or '')}"
            if frame.status.is_loss
            else None
        )
        segments = []
        for span in frame.spans or [RowSpan(0, height)]:
            box = self.transform.to_line_box(
                location, (span.left, span.top, span.right or location.width, span.bottom)
            )
            row_range = (location.top_row + span.top, location.top_row + span.bottom)
            segment = FrameSegment(
                "metal",
                location,
                escape_file_name(frame.piece),
                box,
                row_range,
                span.widths,
                loss_reason,
            )
            segment.is_late = is_late
            segment.attributes, segment.setup = frame.attributes, frame.setup_id
            if not span.is_metal:
                segment.loss_reason = (
                    self._detect_dark_span(frame, span) if frame.spans else loss_reason
                )
                segment.kind = "lost" if segment.loss_reason else "belt"
            elif not (is_late or self._is_piece_per_frame):
                self._track_metal_edges(span, segment)
            if (
                span.is_metal
                and self._is_single_camera
                and self._sensor.detect_cropped_span(span, location.width)
            ):
                segment.view_faults.append((box, CROPPED_FRAME_REASON))
            segments.append(segment)
        if len(segments) == 1 and segments[0].loss_reason in {
            LAMP_FAILURE_REASON,
            DARK_METAL_REASON,
        }:
            frame.detail = segments[0].loss_reason

        metal_segments = [segment for segment in segments if segment.kind == "metal"] or segments
        for fault in self._detect_view_faults(frame, is_full_frame):
            self._assign_view_fault(fault, metal_segments)
            if fault.status is FrameStatus.FROZEN:  # a repeated frame's belt is no evidence either
                for segment in (segment for segment in segments if segment.kind == "belt"):
                    segment.kind, segment.loss_reason = "lost", fault.reason
        first_segment = segments[0]
        first_segment.starts_piece = frame.starts_piece
        first_segment.missing_head_count, first_segment.missing_previous_tail_count = (
            frame.missing_head_count,
            frame.missing_previous_tail_count,
        )
        metal_segments[0].frame_record = FrameRecord(
            frame.status.value,
            frame.detail and escape_file_name(frame.detail),
            frame.width,
            frame.height,
            frame.bit_depth,
            frame.metal_share,
            frame.span,
            frame.is_depth_inferred,
            frame.checksum,
            frame.is_unfamiliar,
        )
        for defect in self._create_defects(frame, location):
            center_y = (defect.box[1] + defect.box[3]) / 2
            next(
                (segment for segment in metal_segments if center_y <= segment.box[3]),
                metal_segments[-1],
            ).finds.append(defect)
        return segments

    def _detect_dark_span(self, frame: Frame, span: RowSpan) -> str | None:
        """Return the loss reason if a metal-free `span` may hide metal, or None for empty belt."""
        state = self.state
        if self._is_piece_per_frame or frame.late_index is not None or frame.tiles is None:
            return None
        levels = get_span_tile_levels(frame.tiles, span, self._shrink)
        state.last_belt_tile_levels = levels[-2:] if len(levels) else state.last_belt_tile_levels
        if state.belt_levels and is_lamp_off(span, state.belt_levels):
            return LAMP_FAILURE_REASON
        return (
            DARK_METAL_REASON
            if state.metal_edges_px
            and has_visible_edges(levels, state.metal_edges_px, self._shrink)
            else None
        )

    def _track_metal_edges(self, span: RowSpan, segment: FrameSegment) -> None:
        """Store the metal's edges, and add a view fault if the rows above were its dark head."""
        state = self.state
        state.metal_edges_px, preceding_levels, state.last_belt_tile_levels = (
            (span.left, span.right),
            state.last_belt_tile_levels,
            None,
        )
        if preceding_levels is not None and has_visible_edges(
            preceding_levels, state.metal_edges_px, self._shrink
        ):
            x0, y0, x1, _ = segment.box
            dark_length = len(preceding_levels) * TILE_PX * self._shrink * self.transform.y_scale
            segment.view_faults.append(((x0, y0 - dark_length, x1, y0), DARK_METAL_REASON))

    def _detect_view_faults(self, frame: Frame, is_full_frame: bool) -> list[ViewFault]:
        """Return the frame's view faults, record them in its status, and update the baseline."""
        baseline, tiles, metal_span = self.baseline, frame.tiles, find_longest_metal_span(frame)
        has_baseline = self._is_single_camera or get_suffix(frame.page.path) in VIDEO_SUFFIXES
        updates_baseline = has_baseline and frame.late_index is None and is_full_frame
        is_belt_frame = self._settings.by == "belt" and updates_baseline and bool(frame.spans)
        has_multiple_pieces = is_belt_frame and sum(span.is_metal for span in frame.spans) > 1
        if (
            has_multiple_pieces
            or (is_belt_frame and not frame.spans[0].is_metal)
            or (updates_baseline and frame.starts_piece)
        ):
            self.finalize_piece()
        if has_baseline and not (self._is_single_camera or frame.page.index):
            self._start_unrelated_video(frame)
        updates_baseline &= not has_multiple_pieces
        piece_and_file_names = {
            frame.piece if frame.starts_piece else None,
            frame.page.path.rpartition(os.sep)[2],
        }
        if not frame.page.index and piece_and_file_names.intersection(self._settings.new_products):
            baseline.reset_baseline()
        if not (tiles and metal_span and frame.width and frame.status is FrameStatus.INSPECTED):
            return []
        suspect_masks = collect_fault_masks(
            tiles, self._recipe, is_width_known=self._is_width_known
        )
        if updates_baseline:
            defect_mask = compute_defect_tile_mask(tiles, frame.finds)
            suspect_masks += baseline.detect_suspect_tiles(
                tiles, defect_mask, metal_span, frame.width
            )
            if baseline.has_excess_variance(tiles) and not defect_mask.any():
                suspect_masks.append({FrameStatus.CHANGED: tiles.metal_mask})
        elif has_baseline:
            suspect_masks += baseline.compare_with_earlier_pieces(tiles, metal_span, frame.width)
        if has_baseline:
            suspect_masks.append(self._compare_with_sensor(frame, tiles))
        faults = find_view_faults(tiles, frame.finds, suspect_masks)
        frame.record_view_faults(faults)
        if faults and updates_baseline:
            baseline.record_fault()
        elif updates_baseline and not self._sensor.has_soft_edges(tiles.edge_sharpness):
            self._sensor.add_frame_sample(tiles.edge_sharpness)
        if is_belt_frame and not frame.spans[-1].is_metal:
            self.finalize_piece()
        return faults

    def _start_unrelated_video(self, frame: Frame) -> None:
        """Reset the baselines if the video that starts with `frame` is from another camera."""
        sensor_state = self.state.sensor
        if frame.width and frame.width != sensor_state.frame_width:
            self.baseline.reset_baseline()
            sensor_state.frame_width, sensor_state.piece_sharpness = frame.width, []

    def _compare_with_sensor(
        self, frame: Frame, tiles: TileStatistics
    ) -> dict[FrameStatus, BoolArray]:
        """Return the masks of suspect `tiles` if `frame` is a repeat or is out of focus."""
        masks = {}
        if self._sensor.detect_repeated_frame(frame.frame_number, frame.checksum or 0, tiles):
            masks[FrameStatus.FROZEN] = tiles.hashes != 0
        if self._sensor.has_soft_edges(tiles.edge_sharpness):
            masks[FrameStatus.BLURRED] = tiles.metal_mask
        return masks

    def _assign_view_fault(self, fault: ViewFault, metal_segments: list[FrameSegment]) -> None:
        """Add `fault`, in line coordinates, to the segment that contains its center.

        A side that is as close to the metal's border as the tile grid allows is snapped to it.
        """
        location, tile_size_px = metal_segments[0].location, TILE_PX * self._shrink
        x0, y0, x1, y1 = (value * self._shrink for value in fault.box)
        box = self.transform.to_line_box(
            location, (x0, y0, min(x1, location.width), min(y1, location.height))
        )
        segment = next(
            (segment for segment in metal_segments if (box[1] + box[3]) / 2 <= segment.box[3]),
            metal_segments[-1],
        )
        snap_distances = (
            2 * tile_size_px * self.transform.x_scale,
            0.99 * tile_size_px * self.transform.y_scale,
        ) * 2
        left, top, right, bottom = (
            border if abs(border - coordinate) <= max_distance else coordinate
            for coordinate, border, max_distance in zip(
                box, segment.box, snap_distances, strict=True
            )
        )
        snapped_box: LineBox = (left, top, right, bottom)
        segment.view_faults.append(
            (snapped_box if compute_box_area(snapped_box) else box, fault.reason)
        )

    def _create_defects(self, frame: Frame, location: FrameLocation) -> list[Defect]:
        """Return one single-fragment defect per detection, in line coordinates."""
        if (finds := frame.finds) is None:
            return []
        frame_box = self.transform.to_line_box(location, (0, 0, location.width, location.height))
        scores, dismissed = finds.scores.tolist(), finds.dismissed.tolist()
        strengths, edge_distances_px = finds.strength.tolist(), finds.edge_distance_px.tolist()
        max_harmless_lengths_px, defects = (
            (finds.max_harmless_length_px * self._shrink).tolist(),
            [],
        )
        outline_areas = (
            finds.area_px * (self._shrink**2 * self.transform.x_scale * self.transform.y_scale)
        ).tolist()
        boxes, measured_boxes = (
            [
                self.transform.to_line_box(
                    location, (x0, y0, min(x1, location.width), min(y1, location.height))
                )
                for x0, y0, x1, y1 in (xyxy * self._shrink).tolist()
            ]
            for xyxy in (finds.xyxy, finds.measured_xyxy)
        )
        for i, (box, measured_box) in enumerate(zip(boxes, measured_boxes, strict=True)):
            label, box_area = finds.labels[i], compute_box_area(box)
            area = (
                None
                if math.isnan(outline_areas[i])
                else min(round(outline_areas[i], 3), compute_box_area(measured_box))
            )
            defects.append(
                Defect(
                    key=(self.camera_name, frame.frame_number, i),
                    start_location=location,
                    box=box,
                    edge_distance=edge_distances_px[i] * self.transform.x_scale,
                    fragments=[
                        DefectFragment(
                            self.camera_name,
                            frame.frame_number,
                            compute_enclosing_box(box, measured_box),
                            frame_box,
                            label,
                            dismissed[i],
                            measured_box,
                            area,
                            int(finds.component_ids[i]),
                        )
                    ],
                    label_votes={label: (box_area, scores[i])},
                    is_dismissed=dismissed[i],
                    thumbnail=finds.thumbnails[i],
                    thumbnail_box_area=box_area,
                    strength=None if math.isnan(strengths[i]) else strengths[i],
                    doubt=finds.doubts[i],
                    outline_area=area,
                    # Without a scale no size is stored, and `regrade` has only the detection box.
                    measured_box=measured_box if self._has_scale else None,
                    max_harmless_size=max_harmless_lengths_px[i]
                    * max(self.transform.x_scale, self.transform.y_scale),
                )
            )
        return defects


def find_longest_metal_span(frame: Frame) -> RowSpan | None:
    """Return the metal span of `frame` with the most rows, or None if it has no metal."""
    metal_spans = (span for span in frame.spans if span.is_metal)
    return max(metal_spans, key=lambda span: span.bottom - span.top, default=None)
