"""Running totals of the written results, read by both the run summary and the metrics."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from millscan.core.status import FrameStatus

MAX_LOSS_MESSAGES = 20
DEFECT_LANE_COUNT = 10
"""The number of equal-width lanes across a camera's field of view in which defects are counted."""


def _sum_counters(counters: Iterable[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for counter in counters:
        # Copy first: the inline engine updates the counter while a display thread reads it.
        total.update(dict(counter))
    return total


@dataclass(slots=True)
class CameraCounters:
    """The totals of one camera.

    Attributes:
        frames_by_status: Frame counts by `FrameStatus` value.
        defects_by_label: Defect counts by class label.
        dismissed_by_label: Counts of dismissed detections by class label.
        defects_by_lane: Defect counts in each of `DEFECT_LANE_COUNT` lanes, from the image's left.
        inspected_area_m2: The inspected metal area. It stays 0 on a line with no scale.
        unfamiliar_frame_count: Frames whose surface is outside the model's training distribution.
        inferred_bit_depths: The bit depths that were inferred from pixel values.
    """

    frames_by_status: Counter[str] = field(default_factory=Counter)
    defects_by_label: Counter[str] = field(default_factory=Counter)
    dismissed_by_label: Counter[str] = field(default_factory=Counter)
    defects_by_lane: list[int] = field(default_factory=lambda: [0] * DEFECT_LANE_COUNT)
    inspected_area_m2: float = 0
    unfamiliar_frame_count: int = 0
    inferred_bit_depths: set[int] = field(default_factory=set)


@dataclass(slots=True)
class LineCounters:
    """The totals of one line.

    Attributes:
        cameras: Each camera's totals, by camera name.
        pieces_by_verdict: Counts of finished pieces by verdict.
        coverage_sum: The sum of the pieces' inspected fractions.
        pieces_with_gaps_count: Pieces that have a blocking gap or, unless each frame is a piece,
            no visible metal.
    """

    cameras: dict[str, CameraCounters] = field(default_factory=dict)
    pieces_by_verdict: Counter[str] = field(default_factory=Counter)
    coverage_sum: float = 0
    pieces_with_gaps_count: int = 0


@dataclass(slots=True)
class RunCounters:
    """The totals of a run.

    Attributes:
        lines: Each line's totals, by line name.
        loss_messages: The source and the reason for the first `MAX_LOSS_MESSAGES` frames that were
            not inspected.
        dropped_alarm_count: Undelivered plant messages that were evicted by newer ones.
    """

    lines: dict[str, LineCounters] = field(default_factory=dict)
    loss_messages: list[str] = field(default_factory=list)
    dropped_alarm_count: int = 0

    def get_camera_counters(self) -> list[CameraCounters]:
        """Return the totals of every camera on every line."""
        return [camera for line in self.lines.values() for camera in line.cameras.values()]

    @property
    def frames(self) -> Counter[str]:
        """Frame counts by status."""
        return _sum_counters(camera.frames_by_status for camera in self.get_camera_counters())

    @property
    def defects(self) -> Counter[str]:
        """Defect counts by label."""
        return _sum_counters(camera.defects_by_label for camera in self.get_camera_counters())

    @property
    def dismissed(self) -> Counter[str]:
        """Counts of dismissed detections by label."""
        return _sum_counters(camera.dismissed_by_label for camera in self.get_camera_counters())

    @property
    def pieces(self) -> Counter[str]:
        """Piece counts by verdict."""
        return _sum_counters(line.pieces_by_verdict for line in self.lines.values())

    @property
    def lost_frame_count(self) -> int:
        """The number of frames that were not fully inspected."""
        return sum(count for status, count in self.frames.items() if FrameStatus(status).is_loss)

    @property
    def pieces_with_gaps_count(self) -> int:
        """The number of pieces that were not fully inspected."""
        return sum(line.pieces_with_gaps_count for line in self.lines.values())
