"""The inline engine: the pipeline in one process, for small jobs and as the reference for Ray."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from millscan.config.job import Job
from millscan.config.setup import Setup
from millscan.core.runtime import get_cpu_count, increase_mmap_threshold
from millscan.engine.background_loader import BackgroundLoader
from millscan.engine.dispatcher import FrameDispatcher
from millscan.engine.drawing import DrawingStage
from millscan.engine.source import FrameSource
from millscan.engine.stage_router import StageRouter
from millscan.engine.stages import STAGE_NAMES
from millscan.engine.writer import ResultWriter
from millscan.images.frames import Frame
from millscan.ingest.ingestor import Ingestor
from millscan.models.loading import has_gpu
from millscan.monitor.monitor import Monitor, StageStatistics

_MAX_BATCH_FRAMES = 32
_MAX_BATCH_BYTES = 4 << 20  # small enough to stay in the CPU cache between stages
_IDLE_POLL_TIMEOUT_S = 0.2


def run_inline(job: Job, monitor: Monitor, should_stop: Callable[[], bool] = bool) -> None:
    """Run `job` in this process until its input ends or it is stopped.

    Args:
        job: The job to start or resume.
        monitor: Receives the progress, and carries stop and reload requests.
        should_stop: Polled before each batch. If it returns True, the run stops in a resumable
            state. The default always returns False.
    """
    increase_mmap_threshold()
    stages = _InlineStages(job, monitor)
    writer = ResultWriter(job)
    try:
        progress = writer.get_progress()
        assert progress.updated_job is not None
        stages.load_setups(progress.updated_job.setups.values())
        dispatcher = FrameDispatcher(progress, progress.updated_job)
        ingestor = Ingestor(progress.updated_job, dispatcher.received_positions)
        try:
            monitor.record_start(progress, stages.device)
            _stream_frames(monitor, ingestor, dispatcher, stages, writer, should_stop)
        finally:
            ingestor.stop()
        monitor.record_progress(progress := writer.close(monitor.consume_deliveries()))
        ingestor.poll({}, progress.committed_positions)
    finally:
        writer.release_resources()


class _InlineStages:
    """All stages from the source up to, but excluding, the writer."""

    def __init__(self, job: Job, monitor: Monitor) -> None:
        device = job.site.device if job.site.device != "auto" or has_gpu() else "cpu"
        self._monitor, self._is_live, self._source = (
            monitor,
            job.site.is_live,
            FrameSource(job.site),
        )
        self._routers = {name: StageRouter(name, device, get_cpu_count()) for name in STAGE_NAMES}
        self._drawing_stages = {"draw": DrawingStage(job.output_directory)} if job.draw else {}
        monitor.stage_statistics = {
            name: StageStatistics()
            for name in ("source", *STAGE_NAMES, *self._drawing_stages, "write")
        }
        self._batch_size = 1
        self.load_setups(job.setups.values())

    @property
    def device(self) -> str | None:
        """The inference device of the last stage that runs a network, or None."""
        return next(
            (router.device for router in reversed(self._routers.values()) if router.device), None
        )

    def load_setups(self, setups: Iterable[Setup]) -> None:
        """Replace the loaded setups of every stage with `setups`."""
        self._source.load_setups(setups := list(setups))
        for router in self._routers.values():
            router.load_setups(setups, nullcontext if self._is_live else None)

    def process_next_batch(self, dispatcher: FrameDispatcher) -> list[Frame]:
        """Dequeue a batch from `dispatcher`, run every stage on it, and return its frames."""
        frames = dispatcher.dequeue_frames(self._batch_size)
        self._monitor.stage_statistics["source"].queued_frame_count = len(dispatcher)
        with _measure_stage_time(self._monitor, "source", frames):
            images = self._source.read_images(frames, _MAX_BATCH_BYTES)
            dispatcher.requeue_frames(frames[len(images) :])
            del frames[len(images) :]
        pixel_bytes = sum(image.nbytes for image in images if image is not None)
        self._batch_size = min(
            _MAX_BATCH_FRAMES, max(1, _MAX_BATCH_BYTES * len(frames) // max(pixel_bytes, 1))
        )
        for name, stage in (self._routers | self._drawing_stages).items():
            with _measure_stage_time(self._monitor, name, frames):
                stage.process_frames(frames, images)
        return frames


@contextmanager
def _measure_stage_time(monitor: Monitor, stage_name: str, frames: list[Frame]) -> Iterator[None]:
    """Record the context's wall time in `monitor` as a batch of `stage_name`, unless it raises."""
    start_time_s = time.perf_counter()
    yield
    monitor.record_batch(stage_name, len(frames), time.perf_counter() - start_time_s)


def _stream_frames(
    monitor: Monitor,
    ingestor: Ingestor,
    dispatcher: FrameDispatcher,
    stages: _InlineStages,
    writer: ResultWriter,
    should_stop: Callable[[], bool],
) -> None:
    """Ingest, inspect and write frames until the input has ended and the queues are empty."""
    has_input_ended, loader, sent_announcements = False, None, None
    while dispatcher or not has_input_ended:
        if is_stopping := monitor.stop_requested or should_stop():
            ingestor.stop()
        if (pending_reload := monitor.pending_reload) and monitor.job:
            setups = (monitor.job.setups | pending_reload.job.setups).values()
            loader = loader or BackgroundLoader(partial(stages.load_setups, setups))
            if loader.is_done:
                if not loader.error_message:
                    dispatcher.apply_progress(progress := writer.apply_job(pending_reload.job))
                    monitor.record_progress(progress)
                monitor.finalize_reload(loader.error_message)
                loader = None
        dispatcher.update_queues(is_stopping=is_stopping)
        if not has_input_ended:
            poll_result = ingestor.poll(
                dispatcher.compute_capacity(),
                dispatcher.committed_positions,
                0 if dispatcher else _IDLE_POLL_TIMEOUT_S,
                monitor.piece_ends,
            )
            monitor.record_poll_result(ingestor, poll_result)
            dispatcher.enqueue_frames(poll_result.frames)
            has_input_ended = poll_result.is_last
        frames = stages.process_next_batch(dispatcher)
        if sent_announcements is not monitor.announcements:
            writer.record_announcements(sent_announcements := monitor.announcements)
        with _measure_stage_time(monitor, "write", frames):
            progress = writer.write_frames(frames, monitor.consume_deliveries())
        dispatcher.apply_progress(progress)
        monitor.record_progress(progress)
