"""Selection of the frames that a source actor reads next."""

from collections import Counter
from functools import partial

from millscan.config.site import CameraKey, Site
from millscan.core.file_names import VIDEO_SUFFIXES, get_suffix
from millscan.core.status import FrameStatus
from millscan.engine.dispatcher import FrameDispatcher
from millscan.images.frames import Frame
from millscan_actors.actors import CallMetadata
from millscan_actors.placement import NodePipeline
from millscan_actors.pools import ActorWorker

_MAX_BATCH_FRAMES = 256
_MIN_BUSY_BATCH_FRAMES = 16  # the smallest partial batch that is sent while no core is idle
# The target time for a batch in the slowest stage. In a live run, expensive frames must not delay
# other lines. A replay only needs to minimize the call overhead.
_LIVE_BATCH_TIME_S, _REPLAY_BATCH_TIME_S = 0.15, 0.7
# The first attempt is batched. Retries use batch size 1, to isolate the frame that crashes the
# worker.
_MAX_CRASHES_PER_FRAME = 4


class FrameBatcher:
    """Adaptive batching of queued frames, by their measured size and processing time.

    Args:
        site: Provides the cameras, and whether the run is live.
        max_batch_bytes: The limit on a batch's estimated pixel size.
    """

    def __init__(self, site: Site, max_batch_bytes: int) -> None:
        self.max_batch_bytes, self._cameras = max_batch_bytes, site.get_cameras()
        self._target_batch_time_s = _LIVE_BATCH_TIME_S if site.is_live else _REPLAY_BATCH_TIME_S
        self._bytes_per_frame = float(self.max_batch_bytes)  # keeps the first batches small
        self._frame_time_s_by_stage: dict[str, float] = {}
        self._crash_counts: Counter[tuple[CameraKey, int]] = Counter()
        self._video_readers: dict[CameraKey, ActorWorker] = {}

    def compute_batch_size(
        self, queued_frame_count: int, node_pipeline: NodePipeline
    ) -> tuple[int, int]:
        """Return the number of frames to read now, and their estimated size in bytes.

        While `node_pipeline` has idle cores, `queued_frame_count` is divided among them at once.
        With none, a small batch would only wait downstream and add a call to each stage, so the
        result is 0 until more frames are queued.
        """
        max_frame_time_s = max(
            self._frame_time_s_by_stage.values(), default=self._target_batch_time_s
        )
        full_batch_size = max(
            1,
            int(
                min(
                    _MAX_BATCH_FRAMES,
                    self.max_batch_bytes / self._bytes_per_frame,
                    self._target_batch_time_s / max_frame_time_s,
                )
            ),
        )
        idle_core_count = node_pipeline.core_count - node_pipeline.count_in_flight_batches()
        if idle_core_count > 0:
            batch_size = min(full_batch_size, -(-queued_frame_count // idle_core_count))
        else:
            batch_size = (
                min(full_batch_size, queued_frame_count)
                if queued_frame_count >= min(full_batch_size, _MIN_BUSY_BATCH_FRAMES)
                else 0
            )
        return batch_size, int(batch_size * self._bytes_per_frame)

    def dequeue_frames(
        self,
        dispatcher: FrameDispatcher,
        max_count: int,
        node_pipeline: NodePipeline,
        worker: ActorWorker,
    ) -> list[Frame]:
        """Dequeue up to `max_count` frames that `worker` of `node_pipeline` can read.

        A crash suspect is always returned as a batch of one.
        """
        can_read_frame = partial(self._can_read_frame, node_pipeline, worker)
        frames = dispatcher.dequeue_frames(1, can_read_frame)
        if frames and not self.is_crash_suspect(frames[0]):
            frames += dispatcher.dequeue_frames(
                max_count - 1,
                lambda frame: not self.is_crash_suspect(frame) and can_read_frame(frame),
            )
        return frames

    def update_cost_estimates(self, stage: str, metadata: CallMetadata) -> None:
        """Update the per-frame time and size estimates from the `metadata` of a call to `stage`."""
        # Waiting for a GPU or a slow network share counts too, with a lower weight.
        all_metadata = (metadata, *metadata.fused_stage_metadata.values())
        frame_time_s = (
            sum(
                max(stage_metadata.cpu_time_s, stage_metadata.wall_time_s / 8)
                for stage_metadata in all_metadata
            )
            / metadata.frame_count
        )
        self._frame_time_s_by_stage[stage] = (
            self._frame_time_s_by_stage.get(stage, frame_time_s) + frame_time_s
        ) / 2
        if stage == "source" and metadata.pixel_bytes:
            self._bytes_per_frame = metadata.pixel_bytes / metadata.frame_count

    def is_crash_suspect(self, frame: Frame) -> bool:
        """Return whether a worker crashed on a call with `frame`. Such a frame is not batched."""
        return (frame.camera, frame.sequence_number) in self._crash_counts

    def record_worker_crash(self, frames: list[Frame], worker: ActorWorker) -> None:
        """Count a crash of `worker` against `frames`, and mark any at the crash limit as failed."""
        for frame in frames:
            self._crash_counts[frame.camera, frame.sequence_number] += 1
            if (
                self._crash_counts[frame.camera, frame.sequence_number] >= _MAX_CRASHES_PER_FRAME
                and not frame.signal
            ):
                frame.record_loss(
                    FrameStatus.FAILED,
                    f"it kept stopping the {worker.stage} actor ({worker.last_error_message})",
                )

    def clear_crash_counts(self, frames: list[Frame]) -> None:
        """Delete the crash counts of `frames`, which have been written."""
        for frame in frames if self._crash_counts else ():
            self._crash_counts.pop((frame.camera, frame.sequence_number), None)

    def _can_read_frame(
        self, node_pipeline: NodePipeline, worker: ActorWorker, frame: Frame
    ) -> bool:
        """Return whether `worker` can read `frame`. A video without a reader is assigned one."""
        camera = self._cameras[frame.camera]
        if camera.node or camera.is_live:
            if frame.camera not in node_pipeline.pinned_cameras:
                return False
        elif frame.camera not in worker.start_result[0] and not node_pipeline.is_coordinator_node:
            return False
        if frame.page.page_count == 1 or get_suffix(frame.page.path) not in VIDEO_SUFFIXES:
            return True
        # A video is decoded sequentially, so all its frames go to one worker.
        reader = self._video_readers.get(frame.camera)
        if reader is None or not reader.is_ready:
            video_counts = Counter(self._video_readers.values())
            reader = min(
                (
                    candidate
                    for candidate in node_pipeline.source_pool.workers
                    if candidate.is_ready
                ),
                key=video_counts.__getitem__,
            )
            self._video_readers[frame.camera] = reader
        return reader is worker
