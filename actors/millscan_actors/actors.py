"""One Ray actor for each stage, each a thin wrapper around a plain millscan object.

Results are returned, never `ray.put`, so that the coordinator owns them and they outlive their
actor. Initialization is in `start`, not `__init__`, so that its exceptions keep their type.
"""

import fcntl
import gc
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import cv2

from millscan.config.job import Job
from millscan.config.setup import Setup
from millscan.config.site import CameraKey, Device
from millscan.core.file_names import sanitize_file_name
from millscan.core.runtime import increase_mmap_threshold
from millscan.engine.background_loader import BackgroundLoader
from millscan.engine.drawing import DrawingStage
from millscan.engine.source import FrameSource
from millscan.engine.stage_router import StageRouter
from millscan.engine.stages import STAGE_NAMES
from millscan.engine.steps import ImageBatch
from millscan.images.frames import Frame, SourcePosition


@dataclass(frozen=True, slots=True)
class CallMetadata:
    """The small second result of an actor call, and the only one that the coordinator fetches.

    Attributes:
        frame_count: The number of frames processed.
        wall_time_s: The elapsed wall-clock time.
        cpu_time_s: The thread's CPU time, which other actors on the same core do not inflate.
        pixel_bytes: The size of the pixels that the call produced: working images for a source,
            otherwise crops.
        writer_progress: The `WriterProgress` of a writer call, otherwise None.
        fused_stage_metadata: The metadata of later stages that ran in the same call, by stage name.
    """

    frame_count: int
    wall_time_s: float
    cpu_time_s: float
    pixel_bytes: int = 0
    writer_progress: Any = None
    fused_stage_metadata: dict[str, CallMetadata] = field(default_factory=dict)


@contextmanager
def _coordinate_compilation(stage: str) -> Iterator[None]:
    """Let one actor of `stage` compile first, so that the others load its cached code.

    The lock is on a source file of this package, because every actor can open those.
    """
    lock_files = sorted(Path(__file__).parent.glob("*.py"))
    with lock_files[list(STAGE_NAMES).index(stage)].open("rb") as file:
        with suppress(OSError):  # some network file systems cannot lock a read-only file
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                fcntl.flock(file, fcntl.LOCK_SH)
        yield


class _Stopwatch:
    def __init__(self) -> None:
        self._wall_start_s, self._cpu_start_s = time.perf_counter(), time.thread_time()

    def get_elapsed_times(self) -> tuple[float, float]:
        """Return the wall-clock time and the thread's CPU time since construction, in seconds."""
        return time.perf_counter() - self._wall_start_s, time.thread_time() - self._cpu_start_s


ModelFiles = dict[Path, dict[str, bytes]]
"""For each model or flat field, its files' contents by path relative to its parent directory."""


class _Actor:
    def start(self, job: Job, model_files: ModelFiles, **options: Any) -> Any:
        """Configure the process, and return the result of `initialize_stage`.

        Args:
            job: The job to run.
            model_files: On a cluster, copies of the models for a node that lacks their directories.
            **options: Keyword arguments for `initialize_stage`.
        """
        cv2.setNumThreads(1)
        increase_mmap_threshold()
        self._model_files = model_files
        gc.disable()
        try:
            return self.initialize_stage(job, **options)
        finally:  # a GC pass over all loaded objects would stall a frame for 0.1 s
            gc.freeze()
            gc.enable()

    def initialize_stage(self, job: Job, *args: Any, **options: Any) -> Any:
        """Create the stage's object for `job`. The result becomes the worker's `start_result`."""
        raise NotImplementedError


class _LoadingActor(_Actor):
    """An actor that loads resources for each setup."""

    _pending_load: tuple[set[str], BackgroundLoader] | None = None
    _model_copy_directory: tempfile.TemporaryDirectory[str] | None = None

    def poll_setup_loading(
        self, setups: list[Setup], model_files: ModelFiles
    ) -> tuple[bool, str | None]:
        """Start loading `setups` in the background, or poll the load that is in progress.

        Args:
            setups: All setups to serve after the reload.
            model_files: Copies of their models, as in `start`.

        Returns:
            Whether loading has ended, and its error message or None.
        """
        setup_ids = {setup.id for setup in setups}
        if self._pending_load is None or (
            self._pending_load[0] != setup_ids and self._pending_load[1].is_done
        ):
            self._model_files = model_files
            self._pending_load = (
                setup_ids,
                BackgroundLoader(lambda: self.load_setups(self._localize_setups(setups))),
            )
        loader = self._pending_load[1]
        if self._pending_load[0] != setup_ids or not loader.is_done:
            return False, None
        self._pending_load = None
        return True, loader.error_message

    def load_setups(self, setups: list[Setup]) -> None:
        """Replace the loaded setups with `setups`."""

    def _localize_setups(self, setups: Iterable[Setup]) -> list[Setup]:
        """Return copies of `setups` whose file paths are valid on this actor's node."""
        return [setup.map_paths(self._localize_path) for setup in setups]

    def _localize_path(self, path: Path) -> Path:
        """Return `path`, or the path of a temporary copy if it does not exist on this node."""
        if path.exists() or path not in self._model_files:
            return path
        self._model_copy_directory = self._model_copy_directory or tempfile.TemporaryDirectory(
            prefix="millscan-model-"
        )
        copy_directory = Path(self._model_copy_directory.name, sanitize_file_name(str(path)))
        for relative_path, content in (
            () if copy_directory.exists() else self._model_files[path].items()
        ):
            (copy_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            (copy_directory / relative_path).write_bytes(content)
        return copy_directory / path.name


class IntakeActor(_Actor):
    """The actor that runs the `Ingestor` for the cameras on one node."""

    def initialize_stage(self, job: Job, positions: dict[CameraKey, SourcePosition]) -> None:
        """Open the cameras in `positions`, each at its position."""
        from millscan.ingest.ingestor import Ingestor

        self._ingestor = Ingestor(job, positions)

    def poll(
        self,
        capacities: dict[CameraKey, int],
        committed_positions: dict[CameraKey, SourcePosition],
        timeout_s: float,
        piece_ends: Any,
        should_stop: bool,
    ) -> Any:
        """Return the `PollResult` of `Ingestor.poll`.

        Args:
            capacities: The approximate maximum number of frames to return for each camera.
            committed_positions: Each camera's committed position. Earlier frames are released.
            timeout_s: The maximum wait for the first frame.
            piece_ends: The plant's end-of-piece signals, by line.
            should_stop: Whether to stop the cameras before polling.
        """
        if should_stop:
            self._ingestor.stop()
        return self._ingestor.poll(capacities, committed_positions, timeout_s, piece_ends)


class SourceActor(_LoadingActor):
    """The actor that decodes frames, and runs any fused stages on them."""

    def initialize_stage(
        self, job: Job, fused_stages: tuple[str, ...] = ()
    ) -> tuple[set[CameraKey], str | None]:
        """Load the setups of `job` for the source, and for `fused_stages`, which it also runs.

        Returns:
            The cameras whose archives exist on this node, and the inference device or None.
        """
        self._source, self._routers = (
            FrameSource(job.site),
            {name: StageRouter(name) for name in fused_stages},
        )
        self.load_setups(self._localize_setups(job.setups.values()))
        readable_cameras = {
            key
            for key, camera in job.site.get_cameras().items()
            if camera.source and camera.source.exists()
        }
        return readable_cameras, next(
            (router.device for router in self._routers.values() if router.device), None
        )

    def load_setups(self, setups: list[Setup]) -> None:
        """Load `setups` into the frame source and every stage router, and warm up their models."""
        self._source.load_setups(setups)
        for name, router in self._routers.items():
            router.load_setups(setups, warm_up_context=partial(_coordinate_compilation, name))

    def read_frames(
        self, frames: list[Frame], max_bytes: int, *, keeps_pixels: bool
    ) -> tuple[list[Frame], CallMetadata, ImageBatch]:
        """Decode a prefix of `frames`, and run the fused stages on it.

        Args:
            frames: The frames to read, in order.
            max_bytes: Decoding stops once the working images reach this total size.
            keeps_pixels: Whether to return the working images, because a later stage needs them.

        Returns:
            The frames that were read, the call's metadata, and their working images (empty unless
            `keeps_pixels`).
        """
        stopwatch = _Stopwatch()
        images = self._source.read_images(frames, max_bytes)
        frames, nbytes = (
            frames[: len(images)],
            sum(image.nbytes for image in images if image is not None),
        )
        metadata = CallMetadata(len(images), *stopwatch.get_elapsed_times(), nbytes)
        fused_metadata = {
            name: _run_stage(router, frames, images) for name, router in self._routers.items()
        }
        return (
            frames,
            replace(metadata, fused_stage_metadata=fused_metadata),
            images if keeps_pixels else (),
        )


def _run_stage(
    stage: StageRouter | DrawingStage, frames: list[Frame], images: ImageBatch
) -> CallMetadata:
    """Process `frames` in place, and return their count, the elapsed times and the crop bytes."""
    stopwatch = _Stopwatch()
    stage.process_frames(frames, images)
    nbytes = sum(frame.finds.crops.nbytes for frame in frames if frame.finds is not None)
    return CallMetadata(len(frames), *stopwatch.get_elapsed_times(), nbytes)


class _StageActor(_LoadingActor):
    """An actor that runs one stage. Each stage has a subclass, whose name Ray gives the process."""

    stage: str

    _stage: Any

    def initialize_stage(self, job: Job, device: Device = "cpu", threads: int = 1) -> str | None:
        """Load the setups of `job` on `device`, with `threads` CPU threads for inference.

        Returns:
            A description of the inference device, or None if the stage runs no network.
        """
        self._stage = StageRouter(self.stage, device, threads)
        self.load_setups(self._localize_setups(job.setups.values()))
        return self._stage.device

    def load_setups(self, setups: list[Setup]) -> None:
        """Load `setups` into the stage, and warm up their models."""
        self._stage.load_setups(
            setups, warm_up_context=partial(_coordinate_compilation, self.stage)
        )

    def process_frames(
        self, batch_count: int, *batch_arguments: Any
    ) -> tuple[list[Frame], CallMetadata]:
        """Run the stage on several batches as one, and return their frames and the metadata.

        Args:
            batch_count: The number of batches.
            *batch_arguments: The frame list of each batch, followed by any image lists. They are
                separate arguments because Ray does not resolve references inside a list.
        """
        frames = list(chain(*batch_arguments[:batch_count]))
        return frames, _run_stage(self._stage, frames, list(chain(*batch_arguments[batch_count:])))


class RegionActor(_StageActor):
    """The actor for the region stage."""

    stage = "region"


class ExtractActor(_StageActor):
    """The actor for the extract stage."""

    stage = "extract"


class MergeActor(_StageActor):
    """The actor for the merge stage."""

    stage = "merge"


class ClassifierActor(_StageActor):
    """The actor for the classify stage."""

    stage = "classify"


class DrawActor(_StageActor):
    """The actor for the stage that `--draw` adds."""

    def initialize_stage(self, job: Job, *_: Any, **options: Any) -> None:
        """Create a `DrawingStage` for the job's output directory. Other arguments are ignored."""
        self._stage = DrawingStage(job.output_directory)

    def load_setups(self, setups: list[Setup]) -> None:
        """Do nothing, because drawing does not depend on the setup."""


class WriterActor(_Actor):
    """The actor that runs the `ResultWriter`. A run has exactly one."""

    def initialize_stage(self, job: Job) -> Any:
        """Open the output directory of `job`, and return the progress that it already holds."""
        from millscan.engine.writer import ResultWriter

        self._writer = ResultWriter(job)
        return self._writer.get_progress()

    def process_frames(
        self, deliveries: list[tuple[str, str]], announcements: Any, *batches: list[Frame]
    ) -> tuple[None, CallMetadata]:
        """Write the frames of `batches`.

        Args:
            deliveries: The (output, message ID) pairs that the plant has acknowledged.
            announcements: The piece announcements by line, or empty if they are unchanged.
            *batches: The frame list of each batch. With none, only a due commit is made.

        Returns:
            None in place of the frames, and the metadata with its `writer_progress`.
        """
        stopwatch = _Stopwatch()
        frames = list(chain(*batches))
        self._writer.record_announcements(announcements)
        progress = self._writer.write_frames(frames, deliveries)
        return None, CallMetadata(
            len(frames), *stopwatch.get_elapsed_times(), writer_progress=progress
        )

    def apply_job(self, job: Job) -> Any:
        """Apply the settings of `job` from each line's next piece, and return the progress."""
        return self._writer.apply_job(job)

    def close(self, deliveries: list[tuple[str, str]]) -> Any:
        """Record `deliveries`, make the last commit, and return the final progress."""
        return self._writer.close(deliveries)
