"""Detection of files that arrive out of order, and assignment of their index within a piece."""

import re
from dataclasses import dataclass, field

from millscan.ingest.frame_counter import FrameCounterTracker, FrameFileName

_MAX_PREVIOUS_PIECES = 8
_MAX_DISTANCE_FRAMES = 1000  # between a late file and the rest of its piece
_DIGITS_PATTERN = re.compile(r"\d+")


@dataclass(slots=True)
class _PieceFiles:
    """The files received for one piece.

    Indices are relative to the first file received, and include missing frames.

    Attributes:
        first_file_name: The name with the lowest index.
        last_file_name: The name with the highest index.
        first_index: The lowest index, negative if a late file precedes the first one received.
        last_index: The highest index.
        path_hashes: The hash of each received path.
        missing_index_by_number: The index of each missing frame, by its counter value.
    """

    first_file_name: FrameFileName
    last_file_name: FrameFileName
    first_index: int = 0
    last_index: int = 0
    path_hashes: set[int] = field(default_factory=set)
    missing_index_by_number: dict[int, int] = field(default_factory=dict)


class LateFileTracker:
    """A record of the latest pieces' files, used to recognize files that arrive out of order.

    Args:
        counter: The camera's counter tracker, which parses the counter value in a name.
    """

    def __init__(self, counter: FrameCounterTracker) -> None:
        self._counter = counter
        self._files_by_piece: dict[str, _PieceFiles] = {}  # the current piece is last

    def add_file(
        self, piece: str, path: str, name: FrameFileName, *, starts_piece: bool, missing_count: int
    ) -> None:
        """Record a file that arrived in order.

        Args:
            piece: The file's piece name, which is empty on a belt.
            path: The file's path.
            name: Its parsed name.
            starts_piece: Whether it is the first file of `piece`.
            missing_count: The number of frames missing directly before it.
        """
        if starts_piece:
            self._files_by_piece.pop(piece, None)
            self._files_by_piece = dict(list(self._files_by_piece.items())[-_MAX_PREVIOUS_PIECES:])
            self._files_by_piece[piece] = _PieceFiles(name, name)
        else:
            self._advance_last_file(self._files_by_piece[piece], name, missing_count)
        if piece:  # a belt's single unnamed piece never ends, so its set would be unbounded
            self._files_by_piece[piece].path_hashes.add(hash(path))

    def has_file(self, piece: str, path: str) -> bool:
        """Return whether `piece` is recent and `path` has already been received for it."""
        return (
            piece in self._files_by_piece and hash(path) in self._files_by_piece[piece].path_hashes
        )

    def assign_late_index(self, piece: str, path: str, name: FrameFileName) -> int | None:
        """Reserve and return a late file's index in its piece, or return None if it is not late.

        Args:
            piece: The file's piece name.
            path: The file's path.
            name: Its parsed name.

        Returns:
            The index relative to the first file received for `piece`, so it may be negative.
        """
        files = self._files_by_piece.get(piece)
        # A repeated path belongs to a new pass of the piece.
        if files is None or hash(path) in files.path_hashes:
            return None
        current_files = next(reversed(self._files_by_piece.values()))
        value, first_value, last_value = map(
            self._counter.parse_counter_value, (name, files.first_file_name, files.last_file_name)
        )
        index = None
        if value is None or first_value is None or last_value is None:
            if files is not current_files and _parse_sort_key(name, piece) < _parse_sort_key(
                current_files.first_file_name, next(reversed(self._files_by_piece))
            ):
                index = self._advance_last_file(files, name, 0)
        # The second condition excludes the next cycle of a counter that wraps around.
        elif value in files.missing_index_by_number and value < last_value:
            index = files.missing_index_by_number.pop(value)
        elif (
            0
            < (steps_before_first := (first_value - value) // self._counter.step)
            <= min(_MAX_DISTANCE_FRAMES, first_value)
        ):
            if piece and (
                files is not current_files or not self._counter.may_wrap_after(last_value)
            ):
                index = files.first_index - steps_before_first
                files.missing_index_by_number |= {
                    first_value - i * self._counter.step: files.first_index - i
                    for i in range(1, steps_before_first)
                }
                files.first_file_name, files.first_index = name, index
        elif (
            files is not current_files
            and 0
            < (steps_after_last := (value - last_value) // self._counter.step)
            <= _MAX_DISTANCE_FRAMES
        ):
            is_newest = self._counter.is_continuous and value > (
                self._counter.parse_counter_value(current_files.last_file_name) or 0
            )
            index = (
                None if is_newest else self._advance_last_file(files, name, steps_after_last - 1)
            )
        if index is not None:
            files.path_hashes.add(hash(path))
        return index

    def _advance_last_file(
        self, files: _PieceFiles, name: FrameFileName, missing_count: int
    ) -> int:
        """Set `name` as the last of `files`, record the missing frames, and return its index."""
        files.last_file_name, files.last_index = name, files.last_index + missing_count + 1
        if (value := self._counter.parse_counter_value(name)) is not None:
            offsets = range(1, min(missing_count, _MAX_DISTANCE_FRAMES) + 1)
            files.missing_index_by_number |= {
                value - i * self._counter.step: files.last_index - i for i in offsets
            }
        return files.last_index


def _parse_sort_key(name: FrameFileName, piece: str) -> list[int]:
    """Return the numbers in `name`, excluding those in the piece name."""
    return list(map(int, _DIGITS_PATTERN.findall(name.stem.replace(piece, "", 1))))
