"""The unit of piece tracking: consecutive rows of one frame that are all metal, belt or lost."""

from dataclasses import dataclass, field
from typing import Literal

from millscan.config.products import PieceAttributes
from millscan.pieces.defects import Defect
from millscan.pieces.geometry import FrameLocation, LineBox


@dataclass(frozen=True, slots=True)
class FrameRecord:
    """The values for a row of the `frames` table, other than the frame's location.

    Each field is copied from the `Frame` field of the same name.
    """

    status: str
    detail: str | None
    width: int | None
    height: int | None
    bit_depth: int | None
    metal_share: float | None
    span: int
    is_depth_inferred: bool
    checksum: int | None
    is_unfamiliar: bool = False


@dataclass(slots=True)
class FrameSegment:
    """Consecutive rows of one frame that are all of one kind.

    Attributes:
        kind: The rows' content. An `end` segment has no rows, and marks the plant's end signal.
        location: The frame that contains it.
        piece: The escaped piece name from the frame. Empty if the frame has none.
        box: Its bounds in line coordinates.
        row_range: Its first and past-the-end rows in the camera's stream.
        metal_widths_px: As in `RowSpan.widths`.
        loss_reason: The reason why none of it counts as inspected, if that is so.
        view_faults: The box and the reason for each part that does not count as inspected.
        starts_piece: As in `Frame`. Set on a frame's first segment only.
        finds: One defect for each detection that is centered in it.
        frame_record: The frame's row. Set on one segment of each frame.
        missing_head_count: As in `Frame`. Set on a frame's first segment only.
        missing_previous_tail_count: As in `Frame`. Set on a frame's first segment only.
        is_late: Whether the frame arrived out of order.
        attributes: The piece attributes from the frame.
        setup: The ID of the setup under which the frame was inspected.
    """

    kind: Literal["metal", "belt", "lost", "end"]
    location: FrameLocation
    piece: str
    box: LineBox
    row_range: tuple[int, int]
    metal_widths_px: tuple[int, int, int] = (0, 0, 0)
    loss_reason: str | None = None
    view_faults: list[tuple[LineBox, str]] = field(default_factory=list)
    starts_piece: bool = False
    finds: list[Defect] = field(default_factory=list)
    frame_record: FrameRecord | None = None
    missing_head_count: int = 0
    missing_previous_tail_count: int = 0
    is_late: bool = False
    attributes: PieceAttributes = field(default_factory=dict)
    setup: str = ""
