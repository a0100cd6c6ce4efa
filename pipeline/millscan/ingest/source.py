"""The interface that the ingestor requires of every camera type."""

from collections import Counter, deque

from millscan.images.frames import CameraSignal, Frame, SourcePosition
from millscan.ingest.numbering import FrameSequencer


class CameraSource:
    """The base class for a source of one camera's frames.

    Attributes:
        sequencer: Numbers the source's frames and signals.
        has_ended: Whether the source will never emit another frame.
        fault: The error message while a live camera is unavailable, or None.
        last_frame_time: The monotonic time of a live camera's last frame, or None before its first.
        skipped_file_counts: The number of files in unsupported formats, by suffix.
        pending_piece_ends: The plant's piece-end signals that are not yet inserted into the frame
            sequence, each as (Unix time, piece name).
    """

    sequencer: FrameSequencer
    has_ended = False
    fault: str | None = None
    last_frame_time: float | None = None

    def __init__(self) -> None:
        self.skipped_file_counts: Counter[str] = Counter()
        self.pending_piece_ends: deque[tuple[float, str]] = deque()

    def consume_frames(self, count: int) -> list[Frame]:
        """Remove and return the available frames without blocking. `count` is a soft maximum."""
        raise NotImplementedError

    @property
    def has_backlog(self) -> bool:
        """Whether a live source has received frames that have not been consumed."""
        return False

    def consume_piece_ends_before(self, unix_time: float) -> list[Frame]:
        """Dequeue the end signals before `unix_time`, and return those for the current piece."""
        signals = []
        while self.pending_piece_ends and self.pending_piece_ends[0][0] < unix_time:
            if self.sequencer.is_current_piece(self.pending_piece_ends.popleft()[1]):
                signals.append(self.sequencer.create_signal_frame(CameraSignal.PIECE_END))
        return signals

    def release_frames(self, committed_position: SourcePosition) -> None:
        """Release the frames before `committed_position`, which will not be requested again."""

    def stop(self) -> None:
        """Stop acquiring frames from the camera."""
        self.has_ended = True
