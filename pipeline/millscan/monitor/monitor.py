"""The live state of a run, which the progress bar, the metrics and the summary read."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from millscan.config.job import Job
from millscan.config.products import PieceAttributes
from millscan.config.site import CameraKey
from millscan.ingest.ingestor import CameraStatus, PieceEndsByLine, PollResult
from millscan.pieces.announcements import (
    MAX_ANNOUNCEMENT_COUNT,
    AnnouncementsByLine,
    PieceAnnouncement,
)
from millscan.results.counters import RunCounters
from millscan.results.progress import MessageDelivery, WriterProgress

STALL_TIMEOUT_S = 60
_MAX_PIECE_END_COUNT = 16  # earlier signals that each line retains when a new one arrives


@dataclass(slots=True)
class StageStatistics:
    """The load of one pipeline stage.

    Attributes:
        worker_count: The number of workers in the stage's pools.
        busy_s: The cumulative processing time, summed over workers.
        blocked_s: The cumulative time under backpressure: frames were queued and a worker was
            idle, but the downstream queue was full.
        queued_frame_count: The number of frames in the stage's input queue.
        queued_bytes: The size of those frames.
        restart_count: The number of workers that have been replaced.
    """

    worker_count: int = 1
    busy_s: float = 0
    blocked_s: float = 0
    queued_frame_count: int = 0
    queued_bytes: int = 0
    restart_count: int = 0


@dataclass(slots=True)
class PendingReload:
    """Validated settings that the engine has yet to apply.

    Attributes:
        job: The job with the new settings.
        error_message: Set by `Monitor.finalize_reload` if the engine could not apply them.
    """

    job: Job
    error_message: str | None = None


@dataclass
class Monitor:
    """The state that a running engine shares with its observers, and the flags that control it.

    Attributes:
        stop_requested: Set it, from any thread or a signal handler, to make the run drain and
            commit.
        reload_requested: Set it in the same way, to make a live run reload its site and recipes.
        reload_count: The number of completed reloads, including failed ones.
        reload_error_message: Why the last reload failed, or None if it succeeded.
        pending_reload: The reload that the engine has yet to apply.
        job: The current job.
        device: A description of the inference device.
        start_time: The monotonic time at which the pipeline was first ready for frames. It is
            advanced by the duration of an engine switch.
        last_heartbeat_time: The monotonic time at which the pipeline last proved to be alive.
        last_write_time: The monotonic time of the writer's last progress report.
        progress: That report.
        initial_frame_count: The number of frames that earlier runs wrote to the output directory.
        camera_statuses: The latest status of each camera.
        stage_statistics: The load of each stage, by stage name.
        batch_listeners: Called with the arguments of `record_batch` for each nonempty batch.
        progress_listeners: Called with each progress report.
        is_up_by_output: Whether each alarm output (`mqtt`, `opcua`) can deliver messages.
        deliveries: Deliveries to the plant that have not yet been reported to the writer.
        announcements: The plant's latest piece announcements, by line.
        piece_ends: The plant's latest piece-end signals, by line.
    """

    stop_requested: bool = False
    reload_requested: bool = False
    reload_count: int = 0
    reload_error_message: str | None = None
    pending_reload: PendingReload | None = None
    job: Job | None = None
    device: str | None = None
    start_time: float | None = None
    last_heartbeat_time: float = field(default_factory=time.monotonic)
    last_write_time: float = 0
    progress: WriterProgress | None = None
    initial_frame_count: int = 0
    camera_statuses: dict[CameraKey, CameraStatus] = field(default_factory=dict)
    stage_statistics: dict[str, StageStatistics] = field(default_factory=dict)
    batch_listeners: list[Callable[[str, int, float], None]] = field(default_factory=list)
    progress_listeners: list[Callable[[WriterProgress], None]] = field(default_factory=list)
    is_up_by_output: dict[str, bool] = field(default_factory=dict)
    deliveries: deque[MessageDelivery] = field(default_factory=deque)
    announcements: AnnouncementsByLine = field(default_factory=dict)
    piece_ends: PieceEndsByLine = field(default_factory=dict)
    _poll_results: dict[object, PollResult] = field(default_factory=dict)

    @property
    def counters(self) -> RunCounters:
        """The totals of everything written so far, including uncommitted rows."""
        return self.progress.counters if self.progress else RunCounters()

    @property
    def skipped_file_counts(self) -> Counter[str]:
        """The number of archive files that are not frames, by suffix."""
        return sum(
            (result.skipped_file_counts for result in list(self._poll_results.values())), Counter()
        )

    @property
    def file_count(self) -> int | None:
        """The number of files in a replay's archives, or None while they are being counted."""
        counts = [result.file_count for result in list(self._poll_results.values())]
        return None if None in counts else sum(filter(None, counts))

    @property
    def completed_fraction(self) -> float | None:
        """The processed fraction of a replay's files, or None if their total is zero or unknown."""
        if not self.progress or not (file_count := self.file_count):
            return None
        return (
            1
            if self.progress.is_finished
            else min(self.progress.processed_file_count / file_count, 1)
        )

    def get_health(self) -> dict[str, Any]:
        """Return the run's health as a JSON-serializable dict.

        Returns:
            `status`: `starting`, `ok`, `degraded` (a camera is dead) or `stalled` (no heartbeat for
            `STALL_TIMEOUT_S`). `dead_cameras`: the `line`, `camera` and `fault` of each.
        """
        dead_cameras = [
            {"line": line, "camera": camera, "fault": camera_status.fault}
            for (line, camera), camera_status in self.camera_statuses.items()
            if camera_status.state == "dead"
        ]
        if self.start_time is None:
            status = "starting"
        elif time.monotonic() - self.last_heartbeat_time > STALL_TIMEOUT_S:
            status = "stalled"
        else:
            status = "degraded" if dead_cameras else "ok"
        return {"status": status, "dead_cameras": dead_cameras}

    def announce_piece(
        self, line: str, name: str, attributes: PieceAttributes | None = None
    ) -> None:
        """Record the plant's announcement of an upcoming piece.

        Args:
            line: The line name.
            name: The piece name. On a belt line, the next piece is given this name.
            attributes: The piece's attributes, on any type of line.
        """
        line_announcements = (
            *self.announcements.get(line, ())[-MAX_ANNOUNCEMENT_COUNT:],
            PieceAnnouncement(time.time(), name, attributes or {}),
        )
        self.announcements = self.announcements | {line: line_announcements}

    def record_piece_end(self, line: str, name: str) -> None:
        """Record that the piece `name` (may be empty) has left `line`, to grade it immediately."""
        self.piece_ends = self.piece_ends | {
            line: (*self.piece_ends.get(line, ())[-_MAX_PIECE_END_COUNT:], (time.time(), name))
        }

    def consume_deliveries(self) -> list[MessageDelivery]:
        """Remove and return the deliveries that were recorded since the last call."""
        return [self.deliveries.popleft() for _ in range(len(self.deliveries))]

    def record_start(self, progress: WriterProgress, device: str | None) -> None:
        """Record that an engine is ready for frames.

        Args:
            progress: The writer's initial progress.
            device: A description of the inference device.
        """
        self.device, self.last_heartbeat_time, self._poll_results = device, time.monotonic(), {}
        if (
            self.start_time
            and self.job
            and progress.updated_job
            and self.job.launch_id == progress.updated_job.launch_id
        ):
            # An engine switch within one launch: exclude its duration from the elapsed time.
            self.start_time += self.last_heartbeat_time - self.last_write_time
        else:
            self.start_time, self.initial_frame_count = (
                self.last_heartbeat_time,
                progress.counters.frames.total(),
            )
        self.record_progress(progress)

    def record_poll_result(self, ingestor_key: object, poll_result: PollResult) -> None:
        """Record the camera statuses and file counts of a poll, without retaining its frames.

        Args:
            ingestor_key: Any hashable object that identifies the ingestor.
            poll_result: It replaces that ingestor's previous result.
        """
        self._poll_results[ingestor_key] = replace(poll_result, frames=[])
        self.camera_statuses = self.camera_statuses | poll_result.camera_statuses

    def finalize_reload(self, error_message: str | None = None) -> None:
        """Clear the pending reload, and store `error_message` in it if it could not be applied."""
        if self.pending_reload:
            self.pending_reload.error_message, self.pending_reload = error_message, None

    def record_batch(self, stage: str, frame_count: int, duration_s: float) -> None:
        """Record that `stage` spent `duration_s` on a batch of `frame_count` frames."""
        self.stage_statistics[stage].busy_s += duration_s
        # The writer is also called with empty batches while the line is idle. Those count as a
        # heartbeat only if no frames are queued.
        if frame_count or not any(
            statistics.queued_frame_count for statistics in self.stage_statistics.values()
        ):
            self.last_heartbeat_time = time.monotonic()
        for listener in self.batch_listeners if frame_count else ():
            listener(stage, frame_count, duration_s)

    def record_progress(self, progress: WriterProgress) -> None:
        """Store the writer's latest `progress`, and pass it to the progress listeners."""
        self.progress, self.last_write_time = progress, time.monotonic()
        self.job = progress.updated_job or self.job
        for listener in self.progress_listeners:
            listener(progress)
