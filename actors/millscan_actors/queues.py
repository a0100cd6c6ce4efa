"""Bounded queues of object references. The coordinator holds all of them, and fetches none."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from millscan.images.frames import Frame


@dataclass(slots=True, eq=False)
class InFlightBatch:
    """A batch of frames that is passing through the stages.

    Attributes:
        original_frames: The frames as ingested, to be read again if the batch is lost.
        remaining_pools: The pools that the batch has yet to pass, starting with the current one.
        frames_ref: The object reference to the frames as the previous stage returned them.
        image_refs: The object references to the working images. Empty once no stage needs them.
        nbytes: The size of the batch's pixels: its working images, or later its crops.
        is_crash_suspect: Whether the batch may have crashed a worker, and so must not be merged.
    """

    original_frames: list[Frame]
    remaining_pools: tuple[Any, ...]
    frames_ref: Any = None
    image_refs: tuple[Any, ...] = ()
    nbytes: int = 0
    is_crash_suspect: bool = False


class BoundedBatchQueue:
    """A FIFO queue that is bounded by `max_batches` and `max_bytes`.

    Capacity is reserved when an upstream call starts, so that its result always fits.

    Attributes:
        nbytes: The total size of the queued batches, excluding reservations.
        frame_count: The number of frames in the queued batches.
    """

    def __init__(self, max_batches: int, max_bytes: int) -> None:
        self._max_batches, self._max_bytes = max_batches, max_bytes
        self._batches: deque[InFlightBatch] = deque()
        self._reserved_batch_count = self._reserved_bytes = 0
        self.nbytes = 0
        self.frame_count = 0

    def __len__(self) -> int:
        return len(self._batches)

    def has_capacity(self, nbytes: int) -> bool:
        """Return whether a batch of `nbytes` fits, counting reservations.

        An empty queue accepts any size, or one oversized frame would stall the line.
        """
        batch_count = len(self._batches) + self._reserved_batch_count
        is_within_byte_limit = self.nbytes + self._reserved_bytes + nbytes <= self._max_bytes
        return batch_count == 0 or (batch_count < self._max_batches and is_within_byte_limit)

    def reserve_capacity(self, nbytes: int) -> None:
        """Reserve capacity for one batch of `nbytes` that an upstream call will produce."""
        self._reserved_batch_count += 1
        self._reserved_bytes += nbytes

    def release_capacity(self, nbytes: int) -> None:
        """Release one reservation of `nbytes` that `reserve_capacity` made."""
        self._reserved_batch_count -= 1
        self._reserved_bytes -= nbytes

    def put(self, batch: InFlightBatch) -> None:
        """Append `batch` without checking the capacity."""
        self._batches.append(batch)
        self.nbytes += batch.nbytes
        self.frame_count += len(batch.original_frames)

    def peek(self) -> InFlightBatch:
        """Return the oldest batch without removing it."""
        return self._batches[0]

    def get(self) -> InFlightBatch:
        """Remove and return the oldest batch."""
        batch = self._batches.popleft()
        self.nbytes -= batch.nbytes
        self.frame_count -= len(batch.original_frames)
        return batch
