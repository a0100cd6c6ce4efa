"""Replay of archived frame files."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path

from natsort import natsort_key

from millscan.config.site import CameraKey, Site
from millscan.core.errors import ConfigError
from millscan.core.file_names import READABLE_SUFFIXES
from millscan.core.page import ImagePage
from millscan.images.fingerprint import FileFingerprint, compute_fingerprint
from millscan.images.frames import CameraSignal, Frame, SourcePosition
from millscan.images.listing import walk_frame_files
from millscan.ingest.end_markers import ArchiveMarkers
from millscan.ingest.file_index import IngestedFile, IngestedFileIndex
from millscan.ingest.numbering import FrameSequencer
from millscan.ingest.source import CameraSource


class CameraArchive:
    """One camera's files that pass the replay filters, in capture order.

    Args:
        key: The (line, camera) names. The camera must set `source` or `watch`.
        site: Provides the camera's settings and the `replay` filters.

    Attributes:
        source_path: The camera's `source` or `watch` path.
        sequencer: Numbers the files' frames, starting from 0.
        markers: The end markers in the directories that `iter_files` has listed.
    """

    def __init__(self, key: CameraKey, site: Site) -> None:
        line, self._replay = site.lines[key[0]], site.replay
        camera = line.cameras[key[1]]
        source = camera.source or camera.watch
        assert source and camera.root_directory
        self.source_path, self._has_named_pieces = source, line.pieces.by in {"folder", "pattern"}
        self.sequencer = FrameSequencer(key, line, camera.root_directory, SourcePosition())
        self.markers, self._is_marker = (
            ArchiveMarkers(line.pieces, self.sequencer),
            line.pieces.is_end_marker,
        )

    def iter_files(self, skipped_counts: Counter[str] | None = None) -> Iterator[ImagePage]:
        """Iterate over the files lazily, so that memory use does not grow with the archive.

        Args:
            skipped_counts: Incremented, by suffix, for each file in an unsupported format.
        """
        return self._filter_files(
            self._sort_by_capture_order(
                walk_frame_files(self.source_path, skipped_counts, is_marker=self._is_marker)
            ),
            self.sequencer.restore_from_paths,
        )

    def count_files(self) -> int:
        """Count the files that pass the replay filters. Each call lists the archive again."""
        return sum(1 for _ in self._filter_files(walk_frame_files(self.source_path)))

    def is_empty(self) -> bool:
        """Return whether no file passes the replay filters.

        Raises:
            ConfigError: There is no frame file, and no piece or time filter is set.
        """
        is_empty = next(self.iter_files(), None) is None
        if is_empty and not (self._replay.pieces or self._replay.since or self._replay.until):
            raise ConfigError(
                f"{self.source_path} holds no frames. "
                f"millscan reads {' '.join(sorted(READABLE_SUFFIXES))}."
            )
        return is_empty

    def _sort_by_capture_order(self, files: Iterator[ImagePage]) -> Iterator[ImagePage]:
        """Yield each directory's frame files in capture order, and register its end markers."""
        sequencer = self.sequencer
        for _, directory_files in groupby(files, lambda file: file.path.rpartition(os.sep)[0]):
            files_by_path = {file.path: file for file in directory_files}
            paths: Iterable[str] = sequencer.sort_by_capture_order(
                filter(self._is_frame_file, files_by_path), has_complete_pieces=True
            )
            if marker_paths := list(filter(self._is_marker, files_by_path)):
                self.markers.add_markers(marker_paths, paths := list(paths))
            yield from map(files_by_path.__getitem__, paths)

    def _is_frame_file(self, path: str) -> bool:
        """Return whether the sequencer accepts `path` and it is not an end marker."""
        return self.sequencer.accepts_file(path) and not self._is_marker(path)

    def _filter_files(
        self, files: Iterator[ImagePage], on_excluded: Callable[[Iterable[str]], object] = list
    ) -> Iterator[ImagePage]:
        """Yield the `files` that pass the replay filters.

        A time filter includes or excludes a named piece as a unit, by its first file's mtime.
        `on_excluded` receives the paths of each excluded named piece, so that they are not
        mistaken for a gap in the frame counter.
        """
        replay, sequencer = self._replay, self.sequencer
        files = (file for file in files if self._is_frame_file(file.path))
        if not (replay.pieces or replay.since or replay.until):
            yield from files
            return
        since = replay.since.timestamp() if replay.since else float("-inf")
        until = replay.until.timestamp() if replay.until else float("inf")
        for piece, piece_files in groupby(
            files, lambda file: sequencer.parse_piece_and_counter(file.path)[0] or file
        ):
            first_file = next(piece_files)
            is_selected = not replay.pieces or piece in replay.pieces
            if is_selected and (
                (mtime := _read_mtime(first_file)) is None or since <= mtime < until
            ):
                yield first_file
                yield from piece_files  # noqa: B031
            elif isinstance(piece, str) and self._has_named_pieces:
                on_excluded(file.path for file in (first_file, *piece_files))


class ArchiveSource(CameraSource):
    """A camera source that emits each file of an archive exactly once, across restarts too.

    Args:
        key: The (line, camera) names.
        site: Provides the camera's settings and the `replay` filters and pace.
        position: The position to resume from.
        state_directory: Stores the index of ingested files.
        append: Accept an archive that has grown or rotated, and emit only new or modified files.

    Raises:
        ConfigError: Without `append`, the archive is empty or its files differ from those that the
            run started with. `consume_frames` can also raise it, because listing is lazy.
    """

    def __init__(
        self,
        key: CameraKey,
        site: Site,
        position: SourcePosition,
        state_directory: Path,
        *,
        append: bool,
    ) -> None:
        super().__init__()
        self.archive, self._replay, self._append = CameraArchive(key, site), site.replay, append
        self.sequencer, self._piece_mode = self.archive.sequencer, site.lines[key[0]].pieces.by
        # The index stores resolved paths, so it does not depend on how `source` is spelled.
        self._root, self._resolved_root = (
            str(self.archive.source_path),
            str(self.archive.source_path.resolve()),
        )
        self._file_index, self._pending_entries = (
            IngestedFileIndex(state_directory / "seen.sqlite"),
            list[IngestedFile](),
        )
        self._pending_piece_ends: list[int] = []  # sequence numbers, not yet in the index
        self._unended_path: str | None = None  # the last file, unless an end signal followed it
        recent_entries, _ = self._file_index.rewind_to_position(position)
        last_file = Path(os.fsdecode(position.last_file))
        if (
            position.last_file
            and not recent_entries
            and last_file.resolve().is_relative_to(self._resolved_root)
        ):
            recent_entries = self._index_legacy_run(CameraArchive(key, site), position)
        elif not position.sequence_number and not append:
            CameraArchive(key, site).is_empty()
        self._recent_paths = [
            self._root + entry.path.removeprefix(self._resolved_root)
            for entry in recent_entries
            if Path(entry.path).is_relative_to(self._resolved_root)
        ]
        self._frames = self._iter_frames(position, recent_entries[-1] if recent_entries else None)
        self._pace_origin: tuple[float, float] | None = None  # (frame time, monotonic time)
        self._next_frame = next(self._frames, None)

    def consume_frames(self, count: int) -> list[Frame]:
        """Return up to `count` ready frames, with the current time as their `arrival_time`.

        Sets `has_ended` after the last frame, and writes pending entries to the file index.
        """
        frames: list[Frame] = []
        while (
            self._next_frame
            and not self.has_ended
            and len(frames) < count
            and self._is_frame_ready(self._next_frame)
        ):
            self._next_frame.arrival_time = time.time()
            frames.append(self._next_frame)
            self._next_frame = next(self._frames, None)
            self.has_ended = self._next_frame is None
        if self._pending_entries or self._pending_piece_ends:
            self._file_index.add_files(self._pending_entries, self._pending_piece_ends)
            self._pending_entries, self._pending_piece_ends = [], []
        return frames

    def _to_index_path(self, file: ImagePage) -> str:
        """Return the file's path with the source root replaced by the resolved root."""
        return self._resolved_root + file.path.removeprefix(self._root)

    def _is_ingested(self, file: ImagePage) -> bool:
        """Return whether `file` is in the index. With `append`, a modified file counts as new."""
        if self._append:
            with suppress(OSError):
                return self._file_index.has_file(self._to_index_path(file), Path(file.path).stat())
        return self._file_index.has_path(self._to_index_path(file))

    def _iter_frames(
        self, start_position: SourcePosition, last_entry: IngestedFile | None
    ) -> Iterator[Frame]:
        """Yield frames from `start_position` on, then those of new files before `last_entry`."""
        sequencer, files = self.sequencer, self.archive.iter_files(self.skipped_file_counts)
        # New files that sort before `last_entry`, each with whether it directly follows a new file.
        earlier_files: list[tuple[ImagePage, bool]] = []
        # `unmatched_count` counts the other index entries that the listing has not yet matched.
        unmatched_count, is_last_found, was_finished, is_contiguous = (
            self._file_index.count_files() - 1,
            False,
            False,
            False,
        )
        for file in files if last_entry else ():
            if not self._is_ingested(file):
                earlier_files.append((file, is_contiguous))
                is_contiguous = True
            elif last_entry and (is_last_found := self._to_index_path(file) == last_entry.path):
                break
            else:
                sequencer.restore_from_paths([file.path])
                unmatched_count, is_contiguous = unmatched_count - 1, False
        if last_entry and not self._append and (earlier_files or not is_last_found):
            raise self._create_mismatch_error()
        if last_entry and is_last_found:
            has_piece_end = self._file_index.has_piece_end_after(last_entry.start_sequence)
            sequencer.position = SourcePosition(
                last_entry.start_sequence, last_entry.first_frame_number
            )
            for frame in sequencer.create_frames(file):
                if frame.frame_number >= start_position.frame_number:
                    yield frame
                elif sequencer.position.frame_number >= start_position.frame_number:
                    was_finished = (
                        sequencer.position.sequence_number + has_piece_end
                        < start_position.sequence_number
                    )
                    sequencer.position = start_position
            if not has_piece_end and (self._append or not was_finished):
                self._unended_path = file.path
        elif (
            self._recent_paths
            and earlier_files
            and _is_ordered_after(earlier_files[0][0].path, self._recent_paths[-1])
        ):
            sequencer.restore_from_paths(self._recent_paths)  # the archive has rotated
            sequencer.record_file_absence("removed")
            earlier_files[0] = earlier_files[0][0], True
        if last_entry and unmatched_count and not (self._append or was_finished):
            raise self._create_mismatch_error()
        if sequencer.position.sequence_number < start_position.sequence_number:
            sequencer.position = start_position
        is_contiguous = True
        for file in files:
            if last_entry and self._is_ingested(file):
                sequencer.restore_from_paths([file.path])
                unmatched_count, is_contiguous = unmatched_count - 1, False
            elif was_finished and not self._append:
                raise self._create_mismatch_error()
            else:
                yield from self._ingest_file(
                    file, is_contiguous, is_first=sequencer.position == start_position
                )
                is_contiguous = True
        for file, is_contiguous in earlier_files:
            yield from self._ingest_file(
                file, is_contiguous, is_first=sequencer.position == start_position
            )
        if last_entry and unmatched_count and not self._append:
            raise self._create_mismatch_error()
        yield from self._signal_piece_end(None)
        yield sequencer.create_signal_frame(CameraSignal.END)

    def _signal_piece_end(self, next_path: str | None) -> Iterator[Frame]:
        """Yield PIECE_END if a marker lies between the last emitted file and `next_path`."""
        path, self._unended_path = self._unended_path, next_path
        if path and self.archive.markers.has_marker_between(path, next_path):
            signal = self.sequencer.create_signal_frame(CameraSignal.PIECE_END)
            signal.piece = self.sequencer.parse_piece_and_counter(path)[0]
            self._pending_piece_ends.append(signal.sequence_number)
            yield signal

    def _ingest_file(
        self, file: ImagePage, is_contiguous: bool, *, is_first: bool
    ) -> Iterator[Frame]:
        """Yield the frames of `file`, joined to the previous file only if `is_contiguous`."""
        yield from self._signal_piece_end(file.path)
        is_modified = self._append and self._file_index.has_path(self._to_index_path(file))
        self._pending_entries.append(self._create_index_entry(file, self.sequencer.position))
        is_belt = self._piece_mode == "belt"
        if is_belt and not (is_contiguous or is_first):
            yield from self.sequencer.create_dropped_frames(
                1, "the files that follow were added to the archive later"
            )
        for frame in self.sequencer.create_frames(file):
            is_contiguous &= not (is_modified and frame.starts_piece)
            if not is_contiguous and self._piece_mode != "frame":
                is_partial_piece = (
                    is_belt or not frame.starts_piece or self._has_ingested_piece(frame.piece, file)
                )
                frame.missing_head_count = max(frame.missing_head_count, is_partial_piece)
                frame.starts_piece = not is_belt
            is_contiguous = True
            yield frame

    def _create_index_entry(self, file: ImagePage, start_position: SourcePosition) -> IngestedFile:
        """Create an entry with end sequence 0, and a zero fingerprint if `file` is unreadable."""
        fingerprint = FileFingerprint(0, 0, 0)
        with suppress(OSError):
            fingerprint = (
                fingerprint
                if file.error_message
                else compute_fingerprint(file.path, Path(file.path).stat())
            )
        return IngestedFile(
            self._to_index_path(file),
            start_position.sequence_number,
            start_position.frame_number,
            0,
            fingerprint,
        )

    def _has_ingested_piece(self, piece: str, file: ImagePage) -> bool:
        """Return whether a recent file, or any ingested below the parent of `file`, is of `piece`."""
        sibling_paths = (
            sibling.path
            for sibling in walk_frame_files(Path(file.path).parent)
            if self._file_index.has_path(self._to_index_path(sibling))
        )
        return any(
            self.sequencer.parse_piece_and_counter(path)[0] == piece
            for path in chain(self._recent_paths, sibling_paths)
        )

    def _index_legacy_run(
        self, archive: CameraArchive, position: SourcePosition
    ) -> list[IngestedFile]:
        """Build the file index for results of format 1 or 2, which store only their last file."""
        entries, sequencer = [], archive.sequencer
        last_file = Path(os.fsdecode(position.last_file)).resolve()
        for file in archive.iter_files():
            entries.append(self._create_index_entry(file, sequencer.position))
            for frame in sequencer.create_frames(file):
                if frame.frame_number + frame.span == position.frame_number and (
                    not frame.page.path or Path(file.path).resolve() == last_file
                ):
                    self._file_index.add_files(entries)
                    return entries
        raise ConfigError(
            f"The files in {self._root} are not those that this run began with. The run is from an "
            "older millscan, so restore the original files and resume it once, before you remove "
            "any or add files that sort before them."
        )

    def _create_mismatch_error(self) -> ConfigError:
        """Return the error for source files that differ from those the run started with."""
        return ConfigError(
            f"The files in {self._root} are not those that this run began with. Restore them, "
            "choose another --out directory, or pass --append to add only the new files."
        )

    def _is_frame_ready(self, frame: Frame) -> bool:
        """Return whether `replay.pace` allows `frame` to be emitted now."""
        pace = self._replay.pace
        if pace is None or frame.signal:
            return True
        frame_time = _read_mtime(frame.page) if pace == "recorded" else frame.frame_number / pace
        if frame_time is None:
            return True
        self._pace_origin = self._pace_origin or (frame_time, time.monotonic())
        return frame_time - self._pace_origin[0] <= time.monotonic() - self._pace_origin[1]


def _is_ordered_after(path: str, other_path: str) -> bool:
    """Return whether `path` follows `other_path` in case-insensitive natural sort order."""
    return bool(natsort_key(path.lower()) > natsort_key(other_path.lower()))


def _read_mtime(file: ImagePage) -> float | None:
    """Return the modification time in Unix seconds, or None without a path or on `OSError`."""
    with suppress(OSError):
        return Path(file.path).stat().st_mtime if file.path else None
    return None
