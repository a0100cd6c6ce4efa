"""The writer's progress report, which the engine, the metrics and the alarms read."""

from dataclasses import dataclass, field
from typing import Any

from millscan.config.job import Job
from millscan.config.site import CameraKey
from millscan.images.frames import Frame, SourcePosition
from millscan.images.health import ImageHealth
from millscan.results.counters import RunCounters

MessageDelivery = tuple[str, str]
"""An output's name, and the ID of a message that the plant has acknowledged through it."""


@dataclass(frozen=True, slots=True)
class WriterProgress:
    """The writer's state after one batch of frames.

    Attributes:
        next_sequences: For each camera, the sequence number that the writer expects next.
        committed_positions: Each camera's source position at the last commit.
        counters: The run's totals, including uncommitted rows.
        processed_file_count: The archive files processed. A multi-page file counts fractionally.
        is_finished: Whether every camera has reached the end of its input.
        open_piece_count: The number of pieces that have started and not yet ended.
        camera_health: For each camera, its latest image's health and that image's repeat count.
        run_id: The run's ID.
        committed_counters: The totals at the last commit, which survive a crash.
        pending_alarm_count: The number of plant messages that are not yet acknowledged.
        postponed_frames: Frames whose network share is unavailable, to be read again later.
        requeued_frames: Frames to inspect again immediately, under another setup.
        active_setups: For each camera, the open piece's name (None on a belt) and the setup ID, as
            `PieceTracker.get_active_setup` returns them.
        open_piece_summaries: By line, the name, product and counts of its open piece, if any.
        updated_job: The job, with every setup in use as stored with the results. It is set once
            after each change, and is otherwise None.
        new_messages: New plant messages, each preceded by the name of its output.
        latencies_s: For each frame of this batch, its camera and the time since it arrived.
    """

    next_sequences: dict[CameraKey, int]
    committed_positions: dict[CameraKey, SourcePosition]
    counters: RunCounters
    processed_file_count: float
    is_finished: bool
    open_piece_count: int
    camera_health: dict[CameraKey, tuple[ImageHealth, int]]
    run_id: str = ""
    committed_counters: RunCounters = field(default_factory=RunCounters)
    pending_alarm_count: int = 0
    postponed_frames: list[Frame] = field(default_factory=list)
    requeued_frames: list[Frame] = field(default_factory=list)
    active_setups: dict[CameraKey, tuple[str | None, str]] = field(default_factory=dict)
    open_piece_summaries: dict[str, dict[str, object]] = field(default_factory=dict)
    updated_job: Job | None = None
    new_messages: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    latencies_s: list[tuple[CameraKey, float]] = field(default_factory=list)
