"""Assignment of frame numbers and pieces to one camera's files."""

import os
import re
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

from millscan.config.line import Line
from millscan.config.products import PieceAttributes
from millscan.config.site import CameraKey
from millscan.core.file_names import get_suffix
from millscan.core.page import ImagePage
from millscan.core.status import FrameStatus
from millscan.images.frames import CameraSignal, Frame, SourcePosition
from millscan.images.listing import iter_pages
from millscan.ingest.file_order import sort_piece_files
from millscan.ingest.frame_counter import FrameCounterTracker, FrameFileName
from millscan.ingest.hex_counter import HexCounterDetector, HexField, decode_hex_counter
from millscan.ingest.late_files import LateFileTracker
from millscan.ingest.piece_attributes import AttributeLoader

_MAX_ROWS_PER_GAP = 1000
_RECENT_NAME_COUNT = 64  # the window in which a frame's duplicate in another format is detected
_WRAP_HINT_MIN_GAP_FRAMES = 50
_TRAILING_TEXT_PATTERN = re.compile(r"(?<=\d)\D+$")
_COUNTER_GAP_DETAIL = "missing from the numbered sequence"
_WRAP_HINT = ". If the counter only began again, set pieces.counter_wraps"
_VIDEO_GAP_DETAIL = (
    "missing by the video's timestamps. If its rate varies, set pieces.counter: none"
)
_DUPLICATE_FORMAT_DETAIL = (
    "{} seems to be the same frame. To read one format, set `files` or --files to '*{}'"
)

FileAbsenceReason = Literal["removed", "overwritten"]
"""The reason why the last file that a previous run ingested is no longer present."""


class _FilePlacement(NamedTuple):
    """A file's location in the frame sequence, inferred from its name.

    `gap_frame_count` is the number of frames missing directly before the file. The other fields
    are as in `Frame`.
    """

    piece: str
    starts_piece: bool = False
    gap_frame_count: int = 0
    missing_head_count: int = 0
    missing_previous_tail_count: int = 0
    late_index: int | None = None


class FrameSequencer:
    """A converter from one camera's files to numbered `Frame` records, including missing frames.

    Args:
        key: The (line, camera) names.
        line: Provides the piece, attribute and camera settings.
        root_directory: Piece names are derived from paths relative to this directory.
        position: The position of the next record. It is an attribute that each record advances.

    Attributes:
        accepts_file: A predicate for whether a path matches the camera's `files` pattern.
    """

    def __init__(
        self, key: CameraKey, line: Line, root_directory: Path, position: SourcePosition
    ) -> None:
        self.position = position
        self._key, self._settings, self._root = key, line.pieces, str(root_directory)
        self._camera = line.cameras[key[1]]
        self.accepts_file = self._camera.matches_file_pattern
        self._counter = FrameCounterTracker(line.pieces.counter_step)
        self._uses_counter = line.pieces.counter == "always" or (
            line.pieces.counter != "none" and line.pieces.by != "frame"
        )
        self._has_named_pieces = line.pieces.by in {"folder", "pattern"}
        tracks_late_files = self._camera.watch and line.pieces.by != "frame"
        self._late_files = LateFileTracker(self._counter) if tracks_late_files else None
        self._has_piece_ended = False  # whether a PIECE_END signal has ended the current piece
        self._absence_reason: FileAbsenceReason | None = None
        # Files directly in the source directory form a piece with its name. Several cameras have
        # different directories, so they use the line's name instead.
        source = self._camera.source or root_directory
        source_name = source.stem if source.is_file() else source.name
        self._root_piece = source_name if len(line.cameras) == 1 else key[0]
        self._current_piece: str | None = None
        self._current_directory: str | None = None
        # The first file name for each recent (directory, stem up to the end of its last number).
        self._first_name_by_frame: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._counter_digits_by_path: dict[str, str] = {}  # for sorted files not yet processed
        self._attribute_loader = AttributeLoader(line, root_directory, is_live=self._camera.is_live)
        self._last_path: str | None = None  # of the current piece, excluding late files
        self._hex_detector = HexCounterDetector(line.pieces.counter_step)
        self._tracked_hex_field: HexField | None = None  # with which `_last_path` was parsed

    @property
    def has_hex_counter(self) -> bool:
        """Whether the file names so far show that the counter is hexadecimal."""
        return self._hex_detector.field is not None

    def restore_from_paths(self, paths: Iterable[str]) -> None:
        """Restore the piece and counter state from earlier `paths`, without creating frames."""
        for path in paths:
            if self._uses_counter and self._settings.by != "frame":
                self._hex_detector.observe_names([self._get_counter_text(path)])
            self._track_file(path)

    def record_file_absence(self, reason: FileAbsenceReason) -> None:
        """Record that the last ingested file was removed or overwritten, as `reason` states.

        Other files may have been created and deleted while millscan was not running, so the next
        file reports missing frames unless the counter rules that out.
        """
        self._absence_reason = reason

    def is_current_piece(self, piece: str) -> bool:
        """Return whether an end signal for `piece` ends the current piece. On a belt, all do."""
        return (
            piece == self._current_piece if self._has_named_pieces else self._settings.by == "belt"
        )

    def get_marker_piece(self, path: str) -> str:
        """Return the piece that the end marker at `path` identifies, or else the current piece."""
        return self.parse_piece_and_counter(path)[0] or self._current_piece or ""

    def parse_piece_and_counter(self, path: str) -> tuple[str, str | None]:
        """Return the piece name of `path`, and any counter digits that `pieces.pattern` captures.

        The piece name is empty on a belt, or if the pattern does not match.
        """
        relative_path = self._to_relative_path(path)
        match self._settings.by:
            case "frame":
                return relative_path[: len(relative_path) - len(get_suffix(path))], None
            case "folder":
                return relative_path.rpartition("/")[0] or self._root_piece, None
            case "pattern" if match := re.search(self._settings.pattern or "", relative_path):
                digits = match.groupdict().get("counter")
                return match["piece"] or "", digits if digits and digits.isdecimal() else None
        return "", None

    def _to_relative_path(self, path: str) -> str:
        """Return `path` relative to the source root, with "/" separators."""
        return path.removeprefix(self._root).lstrip(os.sep).replace(os.sep, "/")

    def _load_final_attributes(
        self, path: str | None, *, is_signaled_end: bool = False
    ) -> tuple[str, PieceAttributes] | None:
        """Return `Frame.final_attributes` for the piece whose last file is `path`."""
        if path is None:
            return None
        return self._attribute_loader.load_final_attributes(
            self.parse_piece_and_counter(path)[0],
            self._to_relative_path(path),
            is_signaled_end=is_signaled_end,
        )

    def sort_by_capture_order(
        self, paths: Iterable[str], *, has_complete_pieces: bool
    ) -> Iterator[str]:
        """Yield `paths` with the files of each piece in capture order.

        Args:
            paths: The files, sorted by name.
            has_complete_pieces: Whether `paths` has every file of its pieces. If so, the counter
                that is inferred from their names is stored for `create_frames`.
        """
        if not self._uses_counter or self._settings.by == "frame":
            yield from paths
            return
        for _, group in groupby(
            paths, lambda path: (path.rpartition(os.sep)[0], self.parse_piece_and_counter(path)[0])
        ):
            piece_paths = list(group)
            self._hex_detector.observe_names(list(map(self._get_counter_text, piece_paths)))
            for path, counter_digits in sort_piece_files(
                piece_paths, list(map(self._parse_file_name, piece_paths)), self._settings
            ):
                if counter_digits and has_complete_pieces:
                    self._counter_digits_by_path[path] = counter_digits
                yield path

    def create_frames(self, file: ImagePage) -> Iterator[Frame]:
        """Yield a frame for each page of `file`, and a `dropped` record for each missing frame.

        Gaps are detected from the counter in the file name and from a video's timestamps. A file
        that arrives late on a belt yields nothing.
        """
        if original_name := self._find_other_format(file.path):
            file = replace(
                file,
                error_message=_DUPLICATE_FORMAT_DETAIL.format(
                    original_name, get_suffix(original_name)
                ),
            )
        previous_piece, previous_path = self._current_piece, self._last_path
        placement = self._track_file(file.path)
        if placement.late_index is not None and not self._has_named_pieces:
            return  # on a belt the frame stays `dropped`, to keep the line's cameras synchronized
        yield from self.create_dropped_frames(
            placement.gap_frame_count,
            _COUNTER_GAP_DETAIL
            + _WRAP_HINT * (placement.gap_frame_count >= _WRAP_HINT_MIN_GAP_FRAMES),
        )
        is_piece_per_frame = self._settings.by == "frame"
        final_attributes = (
            None
            if self._current_piece == previous_piece
            else self._load_final_attributes(previous_path)
        )
        attributes = self._attribute_loader.load_attributes(
            placement.piece, self._to_relative_path(file.path), starts_piece=placement.starts_piece
        )
        for index, page in enumerate(iter_pages(file)):
            if self._settings.counter != "none":
                yield from self.create_dropped_frames(page.missing_frame_count, _VIDEO_GAP_DETAIL)
                if page.may_reference_missing_frame:
                    page = replace(page, error_message="it may build on a frame that is missing")
            yield self._create_next_frame(
                page,
                piece=f"{placement.piece}#{page.index}"
                if is_piece_per_frame and page.page_count > 1
                else placement.piece,
                starts_piece=is_piece_per_frame or (placement.starts_piece and not index),
                attributes=attributes,
                final_attributes=None if index else final_attributes,
                missing_head_count=placement.missing_head_count,
                missing_previous_tail_count=placement.missing_previous_tail_count,
                late_index=None
                if placement.late_index is None
                else placement.late_index * page.page_count + index,
            )

    def create_dropped_frames(self, count: int, detail: str) -> Iterator[Frame]:
        """Yield a `dropped` record for each of `count` lost frames, with `detail` as the reason.

        At most 1000 records are yielded. The `span` of the last one covers the remaining frames.
        """
        is_piece_per_frame = self._settings.by == "frame"
        for i in range(min(count, _MAX_ROWS_PER_GAP)):
            yield self._create_next_frame(
                ImagePage(""),
                piece=f"lost-{self.position.frame_number}"
                if is_piece_per_frame
                else self._current_piece or "",
                starts_piece=is_piece_per_frame,
                span=count - i if i == _MAX_ROWS_PER_GAP - 1 else 1,
                attributes={}
                if is_piece_per_frame
                else self._attribute_loader.get_cached_attributes(self._current_piece or ""),
                status=FrameStatus.DROPPED,
                detail=detail,
            )

    def create_signal_frame(self, signal: CameraSignal) -> Frame:
        """Return a record for `signal`, which consumes a sequence number but no frame number."""
        is_end = signal is CameraSignal.PIECE_END
        self._has_piece_ended |= is_end
        return self._create_next_frame(
            ImagePage(""),
            signal=signal,
            piece=self._current_piece or "",
            # A silent camera's network share may be unavailable, and a read could block.
            final_attributes=None
            if signal is CameraSignal.SILENT
            else self._load_final_attributes(self._last_path, is_signaled_end=is_end),
        )

    def _get_counter_text(self, path: str) -> str:
        """Return the `counter` group of `pieces.pattern` in `path`, or else the file's stem."""
        pattern = self._settings.pattern if self._settings.by == "pattern" else None
        match = re.search(pattern, self._to_relative_path(path)) if pattern else None
        return (match and match.groupdict().get("counter")) or _get_stem(path)

    def _parse_file_name(self, path: str) -> FrameFileName:
        """Parse `path`, consuming any counter that `sort_by_capture_order` stored for it."""
        counter_digits = self._counter_digits_by_path.pop(path, None)
        if hex_field := self._hex_detector.field:
            counter_digits = decode_hex_counter(self._get_counter_text(path), hex_field)
        return FrameFileName(
            _get_stem(path), counter_digits or self.parse_piece_and_counter(path)[1]
        )

    def _find_other_format(self, path: str) -> str | None:
        """Return the name of a recent file that has the same frame as `path` in another format.

        Two names refer to the same frame if they are equal up to the end of their last number.
        """
        if self._settings.by == "frame":
            return None
        directory, _, name = path.rpartition(os.sep)
        first_name = self._first_name_by_frame.setdefault(
            (directory, _TRAILING_TEXT_PATTERN.sub("", name.rpartition(".")[0])), name
        )
        if len(self._first_name_by_frame) > _RECENT_NAME_COUNT:
            self._first_name_by_frame.popitem(last=False)
        return None if get_suffix(first_name) == get_suffix(name) else first_name

    def _track_file(self, path: str) -> _FilePlacement:
        """Advance the piece and counter state to `path`, and return its placement."""
        if self._tracked_hex_field != (hex_field := self._hex_detector.field):
            self._tracked_hex_field = hex_field
            if hex_field and self._last_path:
                self._counter.replace_last_name(self._parse_file_name(self._last_path))
        piece, name = self.parse_piece_and_counter(path)[0], self._parse_file_name(path)
        if (
            self._late_files
            and (late_index := self._late_files.assign_late_index(piece, path, name)) is not None
        ):
            return _FilePlacement(piece, late_index=late_index)
        is_new_pass = (
            self._has_piece_ended
            and self._late_files is not None
            and self._late_files.has_file(piece, path)
        )
        starts_piece, self._current_piece = is_new_pass or piece != self._current_piece, piece
        self._has_piece_ended &= not starts_piece
        self._last_path = path
        directory = path.rpartition(os.sep)[0]
        is_new_directory, self._current_directory = (
            self._current_directory not in {None, directory},
            directory,
        )
        counter, placement = self._counter, _FilePlacement(piece, starts_piece)
        if self._uses_counter and starts_piece and self._has_named_pieces:
            missing_head_count, missing_tail_count = counter.begin_piece(name)
            placement = _FilePlacement(
                piece, starts_piece, 0, missing_head_count, missing_tail_count
            )
        elif self._uses_counter and is_new_directory and not self._has_named_pieces:
            # The counter may restart in each directory.
            placement = _FilePlacement(piece, starts_piece, counter.begin_piece(name)[0])
        elif self._uses_counter:
            missing_count = counter.advance_and_count_missing(name)
            placement = _FilePlacement(
                piece,
                starts_piece,
                missing_count,
                counter.consume_missing_head_count() * self._has_named_pieces,
            )
        if self._settings.counter == "within":
            placement = _FilePlacement(piece, starts_piece, placement.gap_frame_count)
        if self._absence_reason:
            placement, self._absence_reason = self._adjust_for_absence(placement, name), None
        if self._late_files:
            self._late_files.add_file(
                piece,
                path,
                name,
                starts_piece=starts_piece,
                missing_count=placement.gap_frame_count,
            )
        return placement

    def _adjust_for_absence(self, placement: _FilePlacement, name: FrameFileName) -> _FilePlacement:
        """Add missing frames to `placement`, unless a counter that has not wrapped rules it out."""
        counter = self._counter
        is_counter_reliable = (
            self._absence_reason == "removed" and counter.parse_counter_value(name) is not None
        )
        if self._settings.by == "frame" or (is_counter_reliable and not placement.starts_piece):
            return placement
        if not placement.starts_piece:
            return placement._replace(gap_frame_count=max(placement.gap_frame_count, 1))
        if is_counter_reliable and counter.is_consistently_continuous:
            return placement
        return placement._replace(
            missing_head_count=max(
                placement.missing_head_count, not counter.has_initial_value(name)
            ),
            missing_previous_tail_count=max(placement.missing_previous_tail_count, 1),
        )

    def _create_next_frame(self, page: ImagePage, **frame_fields: Any) -> Frame:
        """Create a frame at `self.position` that arrives now, and advance the position."""
        position = self.position
        frame = Frame(
            self._key,
            position.sequence_number,
            position.frame_number,
            page,
            arrival_time=time.time(),
            **frame_fields,
        )
        self.position = position.compute_next_position(frame)
        return frame


def _get_stem(path: str) -> str:
    return path.rpartition(os.sep)[2].rpartition(".")[0]
