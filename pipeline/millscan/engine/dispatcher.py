"""Scheduling and redelivery of frames between their ingestion and their commit."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from millscan.config.job import Job
from millscan.config.site import CameraKey
from millscan.core.file_names import escape_file_name
from millscan.images.frames import Frame, SourcePosition
from millscan.pieces.camera_track import LOOKAHEAD_FRAME_COUNT
from millscan.results.progress import WriterProgress

_RETRY_INTERVAL_S = 1.0
_MAX_IN_FLIGHT_FRAMES = 4096  # divided among the cameras


class FrameDispatcher:
    """Per-camera frame queues, served round-robin by line and then by camera.

    The order does not depend on the queue lengths. `len()` is the number of queued frames.

    Args:
        progress: The writer's initial progress, which gives each camera's start position.
        job: The job, with every setup that is in use.

    Attributes:
        received_positions: Each camera's position after the last frame that was enqueued.
        committed_positions: Each camera's position at the writer's last commit.
    """

    def __init__(self, progress: WriterProgress, job: Job) -> None:
        self._job, self._active_setups, site = job, progress.active_setups, job.site
        self._archive_cameras = [key for key, camera in site.get_cameras().items() if camera.source]
        self.received_positions: dict[CameraKey, SourcePosition] = dict(
            progress.committed_positions
        )
        self.committed_positions = progress.committed_positions
        self._next_sequences = progress.next_sequences
        self._window_size = max(
            2 * LOOKAHEAD_FRAME_COUNT, _MAX_IN_FLIGHT_FRAMES // len(self.received_positions)
        )
        # The sequence numbers of each stream's in-flight images. The ingestor holds and bounds the
        # stream's backlog.
        self._in_flight_stream_sequences = {key: deque[int]() for key in site.list_stream_cameras()}
        self._postponed_frames: list[Frame] = []
        self._next_retry_time_s = 0.0
        self._queues: dict[CameraKey, deque[Frame]] = {
            key: deque() for key in self.received_positions
        }
        self._uncommitted_frames: dict[CameraKey, deque[Frame]] = {
            key: deque() for key in self.received_positions
        }
        cameras_by_line: dict[str, deque[CameraKey]] = {}
        for key in self.received_positions:
            cameras_by_line.setdefault(key[0], deque()).append(key)
        self._line_rotation = deque(cameras_by_line.values())
        self._queued_frame_count = 0
        self._last_dequeued_sequences: dict[CameraKey, int] = {}

    def __len__(self) -> int:
        return self._queued_frame_count

    def compute_capacity(self) -> dict[CameraKey, int]:
        """Return how many more frames each camera may deliver, omitting cameras with no capacity.

        Capacity is freed only as the writer consumes frames, which bounds memory use.
        """
        capacities = {}
        for key, queue in self._queues.items():
            capacity = min(
                self._window_size
                - (self.received_positions[key].sequence_number - self._next_sequences[key]),
                self._window_size // 4,
            )
            # Dropped-frame records must not displace images.
            if key in self._in_flight_stream_sequences:
                capacity = min(
                    capacity, 2 * LOOKAHEAD_FRAME_COUNT - len(self._in_flight_stream_sequences[key])
                )
            if capacity > 0 and len(queue) < self._window_size // 4:
                capacities[key] = capacity
        return capacities

    def enqueue_frames(self, frames: list[Frame]) -> None:
        """Queue new `frames` from the ingestor, and retain them until they are committed."""
        for frame in frames:
            self._queues[frame.camera].append(frame)
            self._uncommitted_frames[frame.camera].append(frame)
            if frame.page.path and frame.camera in self._in_flight_stream_sequences:
                self._in_flight_stream_sequences[frame.camera].append(frame.sequence_number)
            self.received_positions[frame.camera] = self.received_positions[
                frame.camera
            ].compute_next_position(frame)
        self._queued_frame_count += len(frames)

    def dequeue_frames(
        self, max_count: int, is_eligible: Callable[[Frame], bool] = lambda _: True
    ) -> list[Frame]:
        """Remove and return queued frames, each camera's in sequence order.

        A frame without a `setup_id` is assigned a predicted one.

        Args:
            max_count: The maximum number of frames to return.
            is_eligible: A camera is skipped if this returns False for its next frame.
        """
        frames: list[Frame] = []
        idle_line_count = 0
        while (
            self._queued_frame_count
            and len(frames) < max_count
            and idle_line_count < len(self._line_rotation)
        ):
            cameras = self._line_rotation[0]
            self._line_rotation.rotate(-1)
            idle_line_count += 1
            for _ in range(len(cameras)):
                queue = self._queues[cameras[0]]
                cameras.rotate(-1)
                if queue and is_eligible(queue[0]):
                    frames.append(queue.popleft())
                    self._queued_frame_count -= 1
                    idle_line_count = 0
                    break
        for frame in frames:
            frame.setup_id = frame.setup_id or self._predict_setup_id(frame)
            self._last_dequeued_sequences[frame.camera] = max(
                self._last_dequeued_sequences.get(frame.camera, -1), frame.sequence_number
            )
        return frames

    def _predict_setup_id(self, frame: Frame) -> str:
        """Predict the setup of `frame`. A miss only costs time: the writer requeues the frame."""
        if len(self._job.setups) == 1:
            return next(iter(self._job.setups))
        piece_name, (active_piece_name, active_setup_id) = (
            escape_file_name(frame.piece),
            self._active_setups.get(frame.camera, ("", "")),
        )
        if active_setup_id and (active_piece_name is None or active_piece_name == piece_name):
            return active_setup_id
        return self._job.select_setup(frame.camera[0], piece_name, frame.attributes).setup.id

    def requeue_frames(self, frames: Iterable[Frame]) -> None:
        """Queue `frames` again, in each camera's sequence order and without duplicates."""
        frames_by_camera: dict[CameraKey, list[Frame]] = {}
        for frame in frames:
            frames_by_camera.setdefault(frame.camera, []).append(frame)
        for key, camera_frames in frames_by_camera.items():
            frames_by_sequence = {
                frame.sequence_number: frame for frame in (*camera_frames, *self._queues[key])
            }
            self._queued_frame_count += len(frames_by_sequence) - len(self._queues[key])
            self._queues[key] = deque(
                frames_by_sequence[sequence] for sequence in sorted(frames_by_sequence)
            )

    def apply_progress(self, progress: WriterProgress) -> None:
        """Release the frames that `progress` reports as committed, and schedule its retries."""
        self._next_sequences, self.committed_positions = (
            progress.next_sequences,
            progress.committed_positions,
        )
        self._job, self._active_setups = progress.updated_job or self._job, progress.active_setups
        for key, frames in self._uncommitted_frames.items():
            while (
                frames and frames[0].sequence_number < self.committed_positions[key].sequence_number
            ):
                frames.popleft()
        for key, sequences in self._in_flight_stream_sequences.items():
            while sequences and sequences[0] < self._next_sequences[key]:
                sequences.popleft()
        self._postponed_frames += progress.postponed_frames
        self.requeue_frames(progress.requeued_frames)

    def update_queues(self, *, is_stopping: bool) -> None:
        """Requeue the postponed frames, at most once per retry interval.

        Args:
            is_stopping: If True, postponed frames are left for a later run instead, and archive
                frames that were never dequeued are removed from the queues.
        """
        for key in self._archive_cameras if is_stopping else ():
            queue = self._queues[key]
            while queue and queue[-1].sequence_number > self._last_dequeued_sequences.get(key, -1):
                queue.pop()
                self._queued_frame_count -= 1
        if (
            self._postponed_frames
            and not is_stopping
            and time.monotonic() >= self._next_retry_time_s
        ):
            self.requeue_frames(self._postponed_frames)
            self._postponed_frames, self._next_retry_time_s = (
                [],
                time.monotonic() + _RETRY_INTERVAL_S,
            )

    def requeue_uncommitted_frames(self, progress: WriterProgress) -> None:
        """Requeue every uncommitted frame, given the initial `progress` of a restarted writer."""
        self.apply_progress(progress)
        self.requeue_frames(
            frame for frames in self._uncommitted_frames.values() for frame in frames
        )
