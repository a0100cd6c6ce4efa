"""Acquisition from a camera without backpressure. Frames that overflow are recorded as dropped."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from millscan.config.site import CameraKey, Site
from millscan.core.errors import translate_write_errors
from millscan.core.page import ImagePage
from millscan.images.frames import CameraSignal, Frame, SourcePosition
from millscan.ingest.numbering import FrameSequencer
from millscan.ingest.source import CameraSource
from millscan.ingest.spool import FrameSpool

_RECONNECT_DELAY_S = 1.0
_CORRUPT_FRAME_THRESHOLD = 8  # consecutive corrupt frames that make a fault
_CORRUPT_FRAMES_FAULT = (
    "its frames arrive incomplete. Check the cable, and the packet size against the MTU"
)
_MAX_SPOOL_LATENCY_S = 0.2  # from a frame's arrival until it is in the backlog


@dataclass(frozen=True, slots=True, eq=False)
class Grab:
    """One frame acquired from a camera.

    Attributes:
        pixels: (H, W) uint8 or uint16 image, or None if the frame arrived corrupt or incomplete.
        white: The maximum pixel value, such as 255 for 8 bits or 4095 for 12 bits.
        missed: The number of frames lost directly before this one, by the camera's own counter.
    """

    pixels: NDArray[Any] | None
    white: int = 0xFF
    missed: int = 0


CameraConnector = Callable[[], Generator[Grab | None]]
"""A function that opens a camera and yields its frames.

It yields None at least once per second while idle, and raises when the connection is lost.
"""


class StreamSource(CameraSource):
    """A camera source that acquires frames in a background thread and spools them to disk.

    Args:
        key: The (line, camera) names.
        site: Provides the camera's settings and `live.backlog`.
        position: The position to resume from. Frames already spooled from there on are emitted.
        spool: Stores the frames.
        connect: Opens the camera. It is called again after each disconnection.

    Attributes:
        sibling_sources: The line's other streams, whose frame numbers this one synchronizes with
            when it connects.
    """

    def __init__(
        self,
        key: CameraKey,
        site: Site,
        position: SourcePosition,
        spool: FrameSpool,
        connect: CameraConnector,
    ) -> None:
        super().__init__()
        line = site.lines[key[0]]
        line_without_counter = line.model_copy(
            update={"pieces": line.pieces.model_copy(update={"counter": "none"})}
        )
        self.sequencer = FrameSequencer(key, line_without_counter, spool.root_directory, position)
        self.sequencer.restore_from_paths(
            [os.fsdecode(position.last_file)] if position.last_file else []
        )
        self._has_bit_depth = line.cameras[key[1]].bit_depth is not None
        self.sibling_sources: list[StreamSource] = []
        self._spool, self._connect, self._max_backlog = spool, connect, site.live.backlog
        # Each entry is (frame number, arrival time, reason for any gap directly before the frame).
        self._backlog = deque(
            (frame_number, time.time(), "not stored")
            for frame_number in spool.list_frame_numbers(position.frame_number)
        )
        self._frame_count = self._backlog[-1][0] + 1 if self._backlog else position.frame_number
        self._frame_interval_s = 1.0  # the default until two frames have arrived
        self._drop_reason = "not stored"
        self._consecutive_corrupt_count = 0
        self._was_interrupted = self._frame_count > 0  # frames may be lost since the last one
        self._disk_error: OSError | None = None
        self._lock, self._stop_event = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run_acquisition_loop, daemon=True)
        self.fault = "not connected yet"

    def start(self) -> None:
        """Start the acquisition thread, which connects to the camera and reconnects on failure."""
        self._thread.start()

    def consume_frames(self, count: int) -> list[Frame]:
        """Remove and return up to `count` spooled frames, plus dropped-frame and signal records.

        Raises:
            MillscanError: The acquisition thread could not write to the spool.
        """
        if self._disk_error:
            with translate_write_errors(self._spool.root_directory):
                raise self._disk_error
        sequencer, frames = self.sequencer, list[Frame]()
        for _ in range(0 if self.has_ended else count):
            with self._lock:
                entry = self._backlog.popleft() if self._backlog else None
                frame_number, arrival_time, drop_reason = entry or (
                    self._frame_count,
                    0,
                    self._drop_reason,
                )
            frames += sequencer.create_dropped_frames(
                frame_number - sequencer.position.frame_number, drop_reason
            )
            frames += self.consume_piece_ends_before(
                arrival_time or time.time() - _MAX_SPOOL_LATENCY_S
            )
            if entry is None:
                if self._stop_event.is_set():
                    frames.append(sequencer.create_signal_frame(CameraSignal.PAUSE))
                    self.has_ended = True
                break
            frames += sequencer.create_frames(
                ImagePage(str(self._spool.get_frame_path(frame_number)))
            )
            frames[-1].arrival_time = arrival_time
        return frames

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    @property
    def has_only_corrupt_frames(self) -> bool:
        """Whether the camera is connected but at least its last 8 frames were all corrupt."""
        return self.fault == _CORRUPT_FRAMES_FAULT

    def release_frames(self, committed_position: SourcePosition) -> None:
        """Let the spool evict committed frames, keeping the last until the stream is drained.

        Once acquisition has ended, the spool's spare files are deleted too.
        """
        # The writer may request its last frame again, if that frame also shows the next piece.
        is_drained = self.has_ended and committed_position == self.sequencer.position
        self._spool.evict_committed_frames(committed_position.frame_number - (not is_drained))
        if self.has_ended and not self._thread.is_alive():
            self._spool.delete_spare_files()

    def stop(self) -> None:
        """Stop acquisition. Spooled frames can still be consumed, so that the run drains."""
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join(3)

    def count_preceding_frames(self) -> int:
        """Return the frame number that a sibling's frame arriving now should have.

        This is the frame count, excluding a frame that arrived within the last half interval,
        because the line's cameras capture that frame simultaneously.
        """
        has_recent_frame = (
            self.last_frame_time
            and time.monotonic() - self.last_frame_time < self._frame_interval_s / 2
        )
        return self._frame_count - bool(has_recent_frame)

    def _run_acquisition_loop(self) -> None:
        """Connect and store grabs, reconnecting after any failure, until a stop or a disk error.

        Sets `fault` on an exception, at the end of the stream or after consecutive corrupt frames.
        """
        while not self._stop_event.is_set() and not self._disk_error:
            try:
                with closing(self._connect()) as grabs:
                    for grab in grabs:
                        self._consecutive_corrupt_count = (
                            0
                            if grab and grab.pixels is not None
                            else self._consecutive_corrupt_count + bool(grab)
                        )
                        self.fault = (
                            _CORRUPT_FRAMES_FAULT
                            if self._consecutive_corrupt_count >= _CORRUPT_FRAME_THRESHOLD
                            else None
                        )
                        if self._stop_event.is_set() or self._disk_error:
                            return
                        if grab:
                            self._store_grab(grab)
                self.fault = "the stream ended"
            except Exception as error:  # each camera driver raises its own exception types
                self.fault = str(error) or type(error).__name__
            self._was_interrupted = self._frame_count > 0
            self._stop_event.wait(_RECONNECT_DELAY_S)

    def _store_grab(self, grab: Grab) -> None:
        """Spool `grab`, or record it as dropped if it is corrupt or the backlog is full."""
        now = time.monotonic()
        self._frame_interval_s = (
            self._frame_interval_s if self.last_frame_time is None else now - self.last_frame_time
        )
        self.last_frame_time = now
        if self._was_interrupted or not self._frame_count:
            # Synchronize with the line's other cameras. An interruption loses at least one frame.
            sibling_frame_count = max(
                (sibling.count_preceding_frames() for sibling in self.sibling_sources), default=0
            )
            self._record_dropped_frames(
                max(sibling_frame_count - self._frame_count, self._was_interrupted),
                "the camera was not connected",
            )
            self._was_interrupted = False
        self._record_dropped_frames(grab.missed, "the camera's frame counter or clock jumped")
        if grab.pixels is None:
            return self._record_dropped_frames(
                1, "it arrived incomplete, or builds on one that did"
            )
        if len(self._backlog) >= self._max_backlog:
            return self._record_dropped_frames(
                1, "inspection was behind, and live.backlog was full"
            )
        arrival_time = time.time()
        try:
            white = None if self._has_bit_depth and grab.white == 0xFFFF else grab.white
            self._spool.write_frame(self._frame_count, grab.pixels, white)
        except OSError as error:
            self._disk_error = error
            return None
        with self._lock:
            if not self._stop_event.is_set():
                self._backlog.append((self._frame_count, arrival_time, self._drop_reason))
                self._frame_count += 1
        return None

    def _record_dropped_frames(self, count: int, reason: str) -> None:
        """Advance the frame counter by `count` and store `reason`, if `count` is positive."""
        if count > 0:
            with self._lock:
                self._frame_count, self._drop_reason = self._frame_count + count, reason
