"""The on-disk buffer for a stream's frames, which also stores its recording.

Each frame is a PGM file named by its frame number: lossless, fast, and declaring its bit depth.
"""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.core.errors import ConfigError
from millscan.core.page import FULL_RANGE_PGM_HEADER

_FRAMES_PER_DIRECTORY = 1000
_FRAME_FILE_PATTERN = re.compile(r"\d{9}\.pgm")
_OWNER_FILE = ".millscan-recording"


class FrameSpool:
    """A directory that stores one stream's frames, at least until their results are committed.

    Args:
        root_directory: The spool's directory. It is created if it is missing.
        run_id: The run that owns the directory.
        budget_bytes: The total size above which committed frames are evicted, oldest first.
            0 retains none, and infinity retains all.

    Raises:
        ConfigError: `root_directory` is not empty and does not belong to `run_id`.
    """

    def __init__(self, root_directory: Path, run_id: str, budget_bytes: float) -> None:
        self.root_directory, self._budget_bytes = root_directory, budget_bytes
        root_directory.mkdir(parents=True, exist_ok=True)
        owner_path = root_directory / _OWNER_FILE
        if not owner_path.exists() and not any(root_directory.iterdir()):
            owner_path.write_bytes(run_id.encode())
        if not owner_path.exists() or owner_path.read_bytes() != run_id.encode():
            raise ConfigError(
                f"live.record: {root_directory} contains another run's frames, or other files."
            )
        # (frame number, size in bytes). Only eviction needs it, so it is empty without a budget.
        self._stored_frames = deque(self._iter_frame_sizes() if budget_bytes < float("inf") else ())
        self._written_bytes = sum(size_bytes for _, size_bytes in self._stored_frames)
        self._spare_paths: list[Path] = []
        self.delete_spare_files()
        self._eviction_directory = root_directory  # of the last evicted frame
        self._evicted_bytes = 0  # a separate counter, because another thread does the writing

    def get_frame_path(self, frame_number: int) -> Path:
        """Return the path of the file for `frame_number`."""
        return (
            self.root_directory
            / f"{frame_number // _FRAMES_PER_DIRECTORY:06}"
            / f"{frame_number:09}.pgm"
        )

    def list_frame_numbers(self, min_frame_number: int) -> list[int]:
        """Return the stored frame numbers from `min_frame_number` on, in ascending order."""
        return [frame_number for frame_number, _ in self._iter_frame_sizes(min_frame_number)]

    def write_frame(self, frame_number: int, pixels: NDArray[Any], white_level: int | None) -> None:
        """Write a frame to a temporary file, and rename it atomically.

        Args:
            frame_number: Determines the file's path.
            pixels: (H, W) uint8 or uint16 image.
            white_level: The maximum pixel value. If None, the camera's `bit_depth` setting
                determines the depth of 16-bit pixels.

        Raises:
            OSError: The file cannot be written.
        """
        path = self.get_frame_path(frame_number)
        path.parent.mkdir(exist_ok=True)
        # Overwriting an evicted frame's file is many times faster than allocating new pages.
        spare_path = self._spare_paths.pop() if self._spare_paths else None
        temporary_path = spare_path or self.root_directory / ".spare-new"
        with temporary_path.open("r+b" if spare_path else "wb") as file:
            file.write(FULL_RANGE_PGM_HEADER if white_level == 0xFFFF else b"P5\n")
            file.write(b"%d %d\n%d\n" % (pixels.shape[1], pixels.shape[0], white_level or 0xFFFF))
            file.write(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).data)
            size_bytes = file.truncate()
        temporary_path.replace(path)
        if self._budget_bytes < float("inf"):
            self._stored_frames.append((frame_number, size_bytes))
            self._written_bytes += size_bytes

    def evict_committed_frames(self, committed_frame_number: int) -> None:
        """Evict the oldest frames before `committed_frame_number` until the budget is met.

        Their files become spare files, which `write_frame` reuses.
        """
        while (
            self._written_bytes - self._evicted_bytes > self._budget_bytes
            and self._stored_frames[0][0] < committed_frame_number
        ):
            frame_number, size_bytes = self._stored_frames.popleft()
            self._evicted_bytes += size_bytes
            with suppress(FileNotFoundError):
                self._spare_paths.append(
                    self.get_frame_path(frame_number).replace(
                        self.root_directory / f".spare-{frame_number}"
                    )
                )
            if (directory := self.get_frame_path(frame_number).parent) != self._eviction_directory:
                with suppress(OSError):  # the directory remains if it contains other files
                    self._eviction_directory.rmdir()
                self._eviction_directory = directory

    def delete_spare_files(self) -> None:
        """Delete the spare files. This must not run concurrently with `write_frame`."""
        self._spare_paths = []
        for spare_path in self.root_directory.glob(".spare-*"):
            spare_path.unlink()

    def _iter_frame_sizes(self, min_frame_number: int = 0) -> Iterator[tuple[int, int]]:
        """Yield (frame number, size in bytes) for each stored frame from `min_frame_number` on."""
        for directory in sorted(self.root_directory.glob("[0-9]" * 6)):
            if int(directory.name) >= min_frame_number // _FRAMES_PER_DIRECTORY:
                for path in sorted(directory.iterdir()):
                    if (
                        _FRAME_FILE_PATTERN.fullmatch(path.name)
                        and int(path.stem) >= min_frame_number
                    ):
                        yield int(path.stem), path.stat().st_size
