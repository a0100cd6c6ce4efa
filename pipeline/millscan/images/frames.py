"""The per-frame record that is passed through the pipeline stages."""

import os
from dataclasses import dataclass, field
from enum import StrEnum

from millscan.config.products import PieceAttributes
from millscan.config.site import CameraKey
from millscan.core.arrays import GrayImage
from millscan.core.finds import UNFAMILIAR_SURFACE_DOUBT, Extraction, Finds
from millscan.core.page import ImagePage
from millscan.core.status import FrameStatus
from millscan.images.fingerprint import FileFingerprint
from millscan.images.health import ImageHealth
from millscan.images.masks import ColumnRanges
from millscan.images.region import Region
from millscan.images.spans import RowSpan
from millscan.images.tile_statistics import TileStatistics
from millscan.images.view_faults import ViewFault, format_view_faults


class CameraSignal(StrEnum):
    """A control event that is delivered in sequence with a camera's frames.

    Attributes:
        END: The archive is exhausted.
        PAUSE: The line has been idle long enough to close its piece.
        PIECE_END: The plant has signaled the end of the piece.
        SILENT: The camera has stopped sending, and must not be waited for.
    """

    END = "end"
    PAUSE = "pause"
    PIECE_END = "piece-end"
    SILENT = "silent"


@dataclass(slots=True, eq=False)
class Frame:
    """The metadata and intermediate results of one frame, or of one camera signal.

    Each stage sets its outputs and clears the inputs that it has consumed. The pixels are passed
    separately.

    Attributes:
        camera: The names of the line and the camera.
        sequence_number: The zero-based index among the camera's frames and signals.
        frame_number: The zero-based index among the camera's frames.
        page: The location of the pixels. Its path is empty if there is no file.
        signal: The event, if this record is a signal and not a frame.
        piece: The name of the piece.
        starts_piece: Whether this is the first frame of its piece.
        attributes: The piece's attributes, as derived from its files.
        final_attributes: On a signal or a piece's first frame, the name of the preceding piece and
            the content of its sidecar file at that time.
        setup_id: The setup to inspect it under. It is provisional until the writer confirms it.
        missing_head_count: The number of frames that, by the frame counter, may be missing from the
            head of this piece.
        missing_previous_tail_count: The same for the tail of the previous piece.
        late_index: The index within its piece, if the frame arrived out of order.
        span: The number of frames that this record represents. It exceeds 1 only for a long run of
            lost frames.
        status: The outcome of the inspection.
        detail: The reason for a loss, or a note that the surface is unfamiliar.
        fingerprint: The fingerprint of a watched file, taken when the file was complete.
        is_postponed: Whether its network share is unavailable. The writer then requeues it.
        arrival_time: The wall-clock time of ingestion, in seconds since the epoch.
        time_us: The frame's timestamp, in microseconds since the epoch.
        width: The width in source pixels.
        height: The height in source pixels.
        bit_depth: The number of significant bits per source pixel.
        is_depth_inferred: Whether a bit depth below 16 was inferred from the pixel values alone.
        checksum: The result of `compute_frame_checksum`.
        masked_columns: The working columns that the camera's masks exclude.
        metal_share: The fraction of the frame that is inspected metal.
        health: The image quality metrics.
        spans: The runs of rows with and without metal.
        region: The ROI.
        extractions: One intermediate result per finder.
        tiles: The tile statistics, for view fault detection.
        finds: The detections.
        heatmap: The overlay for drawing, from a finder that produces a score map.
        is_unfamiliar: Whether the surface is out of distribution for the recipe's model.
    """

    camera: CameraKey
    sequence_number: int
    frame_number: int
    page: ImagePage
    signal: CameraSignal | None = None
    piece: str = ""
    starts_piece: bool = False
    attributes: PieceAttributes = field(default_factory=dict)
    final_attributes: tuple[str, PieceAttributes] | None = None
    setup_id: str = ""
    missing_head_count: int = 0
    missing_previous_tail_count: int = 0
    late_index: int | None = None
    span: int = 1
    status: FrameStatus = FrameStatus.INSPECTED
    detail: str | None = None
    fingerprint: FileFingerprint | None = None
    is_postponed: bool = False
    arrival_time: float = 0
    # Set by the source stage.
    time_us: int | None = None
    width: int | None = None
    height: int | None = None
    bit_depth: int | None = None
    is_depth_inferred: bool = False
    checksum: int | None = None
    masked_columns: ColumnRanges = ()
    # Set by the later stages.
    metal_share: float | None = None
    health: ImageHealth | None = None
    spans: list[RowSpan] = field(default_factory=list)
    region: Region | None = None
    extractions: list[Extraction] = field(default_factory=list)
    tiles: TileStatistics | None = None
    finds: Finds | None = None
    heatmap: GrayImage | None = None
    is_unfamiliar: bool = False

    def copy_for_reinspection(self, setup_id: str) -> Frame:
        """Return a copy with only the fields set at ingestion, to be inspected under `setup_id`."""
        frame = Frame(
            self.camera,
            self.sequence_number,
            self.frame_number,
            self.page,
            piece=self.piece,
            starts_piece=self.starts_piece,
            attributes=self.attributes,
            final_attributes=self.final_attributes,
            setup_id=setup_id,
            missing_head_count=self.missing_head_count,
            missing_previous_tail_count=self.missing_previous_tail_count,
            late_index=self.late_index,
            span=self.span,
            fingerprint=self.fingerprint,
            arrival_time=self.arrival_time,
        )
        if not self.page.path:
            frame.status, frame.detail = self.status, self.detail
        return frame

    def record_loss(self, status: FrameStatus, detail: str) -> None:
        """Mark the frame as not fully inspected, with its `status` and the reason in `detail`."""
        self.status, self.detail = status, detail

    def record_view_faults(self, faults: list[ViewFault]) -> None:
        """Record view faults as a loss, and deduct their area from `metal_share`.

        Args:
            faults: Sorted by descending area. The first sets the status. If there is none, an
                unfamiliar surface is noted in `detail` instead.
        """
        if faults:
            self.record_loss(faults[0].status, format_view_faults(faults))
            self.metal_share = (self.metal_share or 0) * max(
                1 - sum(fault.metal_fraction for fault in faults), 0
            )
        elif self.is_unfamiliar:
            self.detail = UNFAMILIAR_SURFACE_DOUBT


@dataclass(frozen=True, slots=True)
class SourcePosition:
    """The position from which a camera's stream resumes.

    Attributes:
        sequence_number: The sequence number of the next frame or signal.
        frame_number: The number of the next frame.
        last_file: The path of the last file read. It is bytes because a path may not be valid text.
    """

    sequence_number: int = 0
    frame_number: int = 0
    last_file: bytes = b""

    def compute_next_position(self, frame: Frame) -> SourcePosition:
        """Return the position that follows `frame`."""
        next_frame_number = frame.frame_number + (0 if frame.signal else frame.span)
        return SourcePosition(
            frame.sequence_number + 1,
            next_frame_number,
            os.fsencode(frame.page.path) or self.last_file,
        )
