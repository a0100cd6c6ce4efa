"""Polling of all the cameras on one machine, and health monitoring of the live ones."""

import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from millscan.config.job import Job
from millscan.config.line import Camera
from millscan.config.site import CameraKey
from millscan.core.errors import ConfigError, UnreadableError, translate_write_errors
from millscan.core.file_names import sanitize_file_name
from millscan.core.plugins import load_plugin
from millscan.images.frames import CameraSignal, Frame, SourcePosition
from millscan.images.listing import walk_frame_files
from millscan.images.reader import read_image
from millscan.ingest.archive import ArchiveSource, CameraArchive
from millscan.ingest.source import CameraSource
from millscan.ingest.spool import FrameSpool
from millscan.ingest.stream import CameraConnector, StreamSource

CameraState = Literal["running", "stopped", "dead", "finished"]
PieceEndsByLine = dict[str, tuple[tuple[float, str], ...]]
"""The plant's latest piece-end signals by line, each as (Unix time, piece name or "")."""
_POLL_INTERVAL_S = 0.004


@dataclass(frozen=True, slots=True)
class CameraStatus:
    """The health of one camera.

    Attributes:
        state: "dead" if it has a fault, "stopped" if it has otherwise been idle for longer than
            `live.silent_after_s`, "finished" if it will emit no more frames, or else "running".
        fault: The error message of a dead camera.
        frame_age_s: The time since a live camera's last frame, or since startup if it has sent
            none. None for an archive or a finished camera.
    """

    state: CameraState
    fault: str | None = None
    frame_age_s: float | None = None


@dataclass(frozen=True, slots=True)
class PollResult:
    """The result of one `Ingestor.poll` call.

    Attributes:
        frames: The new frames and signals, in sequence order for each camera.
        camera_statuses: The status of every camera that the ingestor serves.
        skipped_file_counts: The cumulative number of files in unsupported formats, by suffix.
        file_count: The total number of files in the archives, or None until they are counted.
    """

    frames: list[Frame]
    camera_statuses: dict[CameraKey, CameraStatus]
    skipped_file_counts: Counter[str]
    file_count: int | None

    @property
    def is_last(self) -> bool:
        """Whether every camera has finished."""
        return all(status.state == "finished" for status in self.camera_statuses.values())


class Ingestor:
    """The camera sources of one machine. Constructing it starts acquisition.

    Args:
        job: Provides the site's settings and the output directory.
        positions: The cameras to serve, each with the position to resume from.

    Raises:
        ConfigError: A camera's paths, files or settings are invalid.
        MillscanError: A camera's state or recording directory cannot be written.
    """

    def __init__(self, job: Job, positions: dict[CameraKey, SourcePosition]) -> None:
        self._job, self._live_settings, self._start_monotonic_time = (
            job,
            job.site.live,
            time.monotonic(),
        )
        self._sources = {
            key: self._create_source(key, position) for key, position in positions.items()
        }
        self._sources_by_line: dict[str, list[CameraSource]] = {}
        for (line, _), source in self._sources.items():
            self._sources_by_line.setdefault(line, []).append(source)
        for sources in self._sources_by_line.values():
            streams = [source for source in sources if isinstance(source, StreamSource)]
            for stream in streams:
                stream.sibling_sources = [sibling for sibling in streams if sibling is not stream]
                stream.start()
        self._is_stopping, self._start_unix_time = False, time.time()
        self._last_piece_end_times: dict[str, float] = {}
        self._sent_signals: dict[CameraKey, CameraSignal] = {}  # since each camera's last frame
        self._file_count: int | None = None
        threading.Thread(target=self._count_files, daemon=True).start()

    def poll(
        self,
        capacity: dict[CameraKey, int],
        committed_positions: dict[CameraKey, SourcePosition],
        timeout_s: float = 0,
        piece_ends: PieceEndsByLine | None = None,
    ) -> PollResult:
        """Return the cameras' new frames and their statuses.

        Args:
            capacity: The approximate maximum number of frames from each camera. An omitted camera
                returns none. It is ignored after `stop`.
            committed_positions: For every camera, the position before which frames can be released.
            timeout_s: The maximum time to wait for the first frame.
            piece_ends: The plant's latest piece-end signals. Those that were already received, or
                that predate this ingestor, are ignored.
        """
        for line, signals in (piece_ends or {}).items():
            new_signals = [
                signal
                for signal in signals
                if signal[0] > self._last_piece_end_times.get(line, self._start_unix_time)
            ]
            for source in self._sources_by_line.get(line, ()) if new_signals else ():
                source.pending_piece_ends.extend(new_signals)
                self._last_piece_end_times[line] = new_signals[-1][0]
        for key, source in self._sources.items():
            source.release_frames(committed_positions[key])
        # A stream must drain even while the writer waits for another camera of its line.
        if self._is_stopping:
            capacity = dict.fromkeys(self._sources, self._live_settings.backlog)
        deadline = time.monotonic() + timeout_s
        frames: list[Frame] = []
        while True:
            for key, source in self._sources.items():
                if new_frames := source.consume_frames(capacity[key]) if capacity.get(key) else []:
                    self._sent_signals.pop(key, None)
                    frames += new_frames
            if (
                frames
                or time.monotonic() >= deadline
                or all(source.has_ended for source in self._sources.values())
            ):
                break
            time.sleep(_POLL_INTERVAL_S)
        statuses = {key: self._compute_status(key, source) for key, source in self._sources.items()}
        for key, source in self._sources.items():
            signal = self._select_idle_signal(key, source, statuses[key])
            if signal and self._sent_signals.get(key) not in {signal, CameraSignal.PAUSE}:
                self._sent_signals[key] = signal
                frames.append(source.sequencer.create_signal_frame(signal))
        skipped_counts = sum(
            (source.skipped_file_counts for source in self._sources.values()), Counter[str]()
        )
        return PollResult(frames, statuses, skipped_counts, self._file_count)

    def stop(self) -> None:
        """Stop acquisition. `poll` still returns the frames that a stream has already spooled."""
        self._is_stopping = True
        for source in self._sources.values():
            if not source.has_ended:
                source.stop()

    def _compute_idle_s(self, source: CameraSource) -> float:
        """Return the seconds since the source's last frame, or since startup if it has had none."""
        return time.monotonic() - (
            self._start_monotonic_time if source.last_frame_time is None else source.last_frame_time
        )

    def _compute_status(self, key: CameraKey, source: CameraSource) -> CameraStatus:
        """Return the status: an idle camera is stopped if its whole line is idle, or else dead."""
        if source.has_ended or isinstance(source, ArchiveSource):
            return CameraStatus("finished" if source.has_ended else "running")
        idle_s, timeout_s = self._compute_idle_s(source), self._live_settings.silent_after_s
        fault = source.fault
        if (
            not fault
            and idle_s - min(map(self._compute_idle_s, self._sources_by_line[key[0]])) > timeout_s
        ):
            fault = "it sends nothing while the line's other cameras do. Check its trigger"
        state: CameraState = "dead" if fault else "stopped" if idle_s > timeout_s else "running"
        return CameraStatus(state, fault, idle_s)

    def _select_idle_signal(
        self, key: CameraKey, source: CameraSource, status: CameraStatus
    ) -> CameraSignal | None:
        """Return PAUSE for a line idle past `live.close_after_s`, or SILENT for a dead camera."""
        if status.frame_age_s is None or source.has_backlog:
            return None
        if (
            min(map(self._compute_idle_s, self._sources_by_line[key[0]]))
            > self._live_settings.close_after_s
        ):
            return CameraSignal.PAUSE
        # Files survive a short outage. A stream's frames do not, so other cameras need not wait.
        is_stream_lost = (
            isinstance(source, StreamSource)
            and source.last_frame_time is not None
            and not source.has_only_corrupt_frames
        )
        if status.state == "dead" and (
            is_stream_lost or status.frame_age_s > self._live_settings.silent_after_s
        ):
            return CameraSignal.SILENT
        return None

    def _count_files(self) -> None:
        """Store the total file count of the archive sources in `_file_count`."""
        archive_sources = [
            source for source in self._sources.values() if isinstance(source, ArchiveSource)
        ]
        self._file_count = sum(source.archive.count_files() for source in archive_sources)

    def _create_source(self, key: CameraKey, position: SourcePosition) -> CameraSource:
        """Return the camera's archive, watch or stream source, which resumes at `position`.

        Its state is in `.intake` in the output directory. With `live.record`, a stream is spooled
        there instead, with an equal share of the budget. Raises `ConfigError` for an invalid path.
        """
        site, output_directory = self._job.site, self._job.output_directory
        camera = site.lines[key[0]].cameras[key[1]]
        try:
            camera.validate_paths()
        except ValueError as error:
            raise ConfigError(f"Camera {key[1]} of {key[0]}: {error}.") from error
        path_parts = [sanitize_file_name(name) for name in key]
        state_directory = output_directory.joinpath(".intake", *path_parts)
        if camera.source:
            with translate_write_errors(state_directory):
                return ArchiveSource(key, site, position, state_directory, append=self._job.append)
        if camera.watch:
            from millscan.ingest.watch import WatchSource

            with translate_write_errors(state_directory):
                return WatchSource(key, site, position, state_directory)
        spool_directory, budget_bytes = state_directory, 0.0
        if site.live.record:
            budget_bytes = (
                (site.live.record_budget_gb or float("inf")) * 1e9 / len(site.list_stream_cameras())
            )
            spool_directory = site.live.record.joinpath(*path_parts)
        with translate_write_errors(spool_directory):
            return StreamSource(
                key,
                site,
                position,
                FrameSpool(spool_directory, self._job.run_id, budget_bytes),
                create_connector(self._job, key),
            )


def validate_cameras(job: Job) -> None:
    """Validate the cameras of `job` that are on this machine, without connecting to them.

    Raises:
        ConfigError: An archive is empty, the replay filters exclude every frame, a flat-field image
            is unreadable or has the wrong width, RTSP credentials are missing, or a plugin cannot
            be loaded.
    """
    empty_count = 0
    for key, camera in job.site.get_cameras().items():
        if camera.node:
            continue
        if camera.source and not job.append:
            empty_count += CameraArchive(key, job.site).is_empty()
        elif camera.rtsp or camera.plugin:
            create_connector(job, key)
        if camera.flat_field:
            _validate_flat_field(camera, camera.flat_field)
    if empty_count == len(job.site.get_cameras()):
        raise ConfigError(
            "No frame matches the filters replay.pieces, replay.since and replay.until."
        )


def _validate_flat_field(camera: Camera, path: Path) -> None:
    """Check that the image `path` is readable and as wide as the camera's first frame, if any."""
    try:
        width = read_image(path, camera.bit_depth).shape[1]
    except UnreadableError as error:
        raise ConfigError(f"flat_field {path}: {error}.") from error
    source_path = camera.source or camera.watch
    frame_paths = (file.path for file in walk_frame_files(source_path)) if source_path else ()
    if first_path := next(filter(camera.matches_file_pattern, frame_paths), None):
        with suppress(UnreadableError):
            if (frame_width := read_image(first_path, camera.bit_depth).shape[1]) != width:
                raise ConfigError(
                    f"flat_field {path} is {width} pixels wide, and {first_path} is {frame_width}."
                )


def create_connector(job: Job, key: CameraKey) -> CameraConnector:
    """Return a function that connects to the plugin, RTSP or GenICam camera `key` of `job`.

    Raises:
        ConfigError: The plugin or GenTL producer cannot be loaded, or RTSP credentials are missing.
    """
    camera = job.site.lines[key[0]].cameras[key[1]]
    if camera.plugin:
        return partial(load_plugin("millscan.cameras", camera.plugin.name), camera.plugin.settings)
    if camera.rtsp:
        from millscan.ingest import rtsp

        rtsp.build_authenticated_url(camera.rtsp)
        detect_gaps = job.site.lines[key[0]].pieces.counter != "none"
        return partial(rtsp.connect_camera, camera.rtsp, detect_gaps=detect_gaps)
    from millscan.ingest import genicam

    assert camera.genicam is not None
    genicam.open_producer(str(camera.genicam.producer))
    return partial(genicam.connect_camera, camera.genicam)
