"""Ingestion from a watched directory that another system writes to."""

import os
import sqlite3
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from millscan.config.site import CameraKey, Site
from millscan.core.file_names import TIFF_SUFFIXES, VIDEO_SUFFIXES, get_suffix
from millscan.core.page import ImagePage
from millscan.images.file_completeness import is_file_complete
from millscan.images.fingerprint import (
    FileFingerprint,
    compute_fingerprint,
    compute_prefix_checksum,
    has_file_changed,
)
from millscan.images.frames import CameraSignal, Frame, SourcePosition
from millscan.ingest.file_index import IngestedFile, IngestedFileIndex
from millscan.ingest.numbering import FrameSequencer
from millscan.ingest.scanner import DirectoryScanner, predict_next_path
from millscan.ingest.source import CameraSource

_POLL_INTERVAL_S = 0.05
_SCAN_DUTY_CYCLE = 0.05  # the maximum fraction of time spent on incremental directory scans
_FULL_SCAN_DUTY_CYCLE = 0.01  # the same for full scans, which check old files for new content
_MIN_FULL_SCAN_INTERVAL_S = 60
_MAX_READY_FILES = 512
_OVERWRITE_CHECK_FILE_COUNT = 512  # the latest ingested files, which are polled for overwrites
_OVERWRITE_CHECK_DUTY_CYCLE = 0.02
_MAX_DISCOVERY_LATENCY_S = 0.5  # an end signal is delayed by this, so it cannot overtake a file


@dataclass(slots=True)
class _PendingFile:
    """A discovered file that may still be being written.

    Attributes:
        size_bytes: The last observed size.
        modified_ns: The last observed mtime.
        unchanged_since: The monotonic time at which the size or mtime last changed.
        discovery_time: The Unix time at which the file was discovered.
        prefix_checksum: A checksum of its first bytes, once it has appeared complete.
        overwrite_count: The number of images in it that were overwritten before it was stable.
    """

    size_bytes: int
    modified_ns: int
    unchanged_since: float
    discovery_time: float = field(default_factory=time.time)
    prefix_checksum: int | None = None
    overwrite_count: int = 0


class _ReadyFile(NamedTuple):
    """A stable file that awaits consumption. `arrival_time` is the Unix time it became ready."""

    path: str
    fingerprint: FileFingerprint
    arrival_time: float
    discovery_time: float
    overwrite_count: int


class WatchSource(CameraSource):
    """A camera source that emits each file of a directory once, in order, when it is complete.

    Constructing it starts a polling thread. Unconsumed files remain on disk and are not dropped.

    Args:
        key: The (line, camera) names. The camera must set `watch`.
        site: Provides the camera's settings, the `live` timeouts and `replay.since`.
        position: The position to resume from.
        state_directory: Stores the index of ingested files.
    """

    def __init__(
        self, key: CameraKey, site: Site, position: SourcePosition, state_directory: Path
    ) -> None:
        super().__init__()
        line, self._live_settings = site.lines[key[0]], site.live
        watch_directory = line.cameras[key[1]].watch
        assert watch_directory is not None
        self._marker_pattern, self._is_marker = line.pieces.end_marker, line.pieces.is_end_marker
        self._has_named_pieces = line.pieces.by in {"folder", "pattern"}
        # Whether the current pass has only reread files so far, and their piece has further ones.
        self._is_tail_skipped = False
        self._scanner, self._counter_step = (
            DirectoryScanner(watch_directory, self._is_marker),
            line.pieces.counter_step,
        )
        self._since_ns = site.replay.since.timestamp() * 1e9 if site.replay.since else float("-inf")
        self._file_index = IngestedFileIndex(state_directory / "seen.sqlite")
        recent_entries, uncommitted_paths = self._file_index.rewind_to_position(position)
        self.sequencer = FrameSequencer(key, line, watch_directory, position)
        self._resumed_frames = self._restore_sequence(recent_entries, position)
        self._pending_files = {path: _PendingFile(-1, 0, 0) for path in uncommitted_paths}
        self._ready_files: deque[_ReadyFile] = deque()
        self._recent_fingerprints = deque(
            ((entry.path, entry.fingerprint) for entry in recent_entries),
            _OVERWRITE_CHECK_FILE_COUNT,
        )
        self._watermark_time = (
            0.0  # each file discovered before this Unix time is ready or consumed
        )
        self._ready_paths: set[str] = set()
        self._newest_path = os.fsdecode(position.last_file)
        self._committed_position = position
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_watch_loop, daemon=True)
        self._thread.start()

    def consume_frames(self, count: int) -> list[Frame]:
        """Return any resumed frames, then those of ready files, with due piece end signals.

        Adds the consumed files to the file index. The result can exceed `count`: the limit is
        checked only between files.
        """
        frames, self._resumed_frames = self._resumed_frames, []
        new_entries: list[IngestedFile] = []
        watermark_time = self._watermark_time
        while self._ready_files and len(frames) < count and not self.has_ended:
            file = self._ready_files.popleft()
            frames += self.consume_piece_ends_before(file.discovery_time - _MAX_DISCOVERY_LATENCY_S)
            start_position = self.sequencer.position
            frames += self._create_frames(file)
            if (
                end_sequence := self.sequencer.position.sequence_number
            ) > start_position.sequence_number:
                new_entries.append(
                    IngestedFile(
                        file.path,
                        start_position.sequence_number,
                        start_position.frame_number,
                        end_sequence,
                        file.fingerprint,
                    )
                )
        if new_entries:
            self._file_index.add_files(new_entries)
            self._recent_fingerprints.extend(
                (entry.path, entry.fingerprint) for entry in new_entries
            )
            self._ready_paths.difference_update(entry.path for entry in new_entries)
        if not self._ready_files and not self.has_ended:
            frames += self.consume_piece_ends_before(watermark_time - _MAX_DISCOVERY_LATENCY_S)
        return frames

    def _create_frames(self, file: _ReadyFile) -> list[Frame]:
        """Return a PIECE_END signal for a marker, or else the file's frames.

        The frames are followed by dropped frames for the file's `overwrite_count`.
        """
        sequencer = self.sequencer
        if self._is_marker(file.path):
            # A marker gets a sequence number even if it ends no piece, so that it is indexed.
            signal = sequencer.create_signal_frame(CameraSignal.PIECE_END)
            signal.piece = sequencer.get_marker_piece(file.path)
            return [signal]
        frames = list(sequencer.create_frames(ImagePage(file.path)))
        if frames and self._has_named_pieces:
            self._record_skipped_siblings(file.path, frames[0])
        for frame in frames:
            frame.arrival_time = file.arrival_time
            frame.fingerprint = (
                file.fingerprint if frame.page.path and frame.page.page_count == 1 else None
            )
        return [
            *frames,
            *sequencer.create_dropped_frames(
                file.overwrite_count, "it was overwritten before it was read"
            ),
        ]

    def _record_skipped_siblings(self, path: str, first_frame: Frame) -> None:
        """Report missing frames for a pass that consists of only some modified files of a piece."""
        has_predecessor, has_successor = (
            sibling is not None
            and not self._is_marker(sibling)
            and self.sequencer.parse_piece_and_counter(sibling)[0] == first_frame.piece
            and os.path.exists(sibling)  # noqa: PTH110
            for sibling in self._file_index.get_adjacent_paths(path)
        )
        if first_frame.starts_piece:
            first_frame.missing_head_count = max(first_frame.missing_head_count, has_predecessor)
            first_frame.missing_previous_tail_count = max(
                first_frame.missing_previous_tail_count, self._is_tail_skipped
            )
        self._is_tail_skipped = has_successor and (
            first_frame.starts_piece or self._is_tail_skipped
        )

    @property
    def has_backlog(self) -> bool:
        """Return whether ready files or resumed frames are waiting to be consumed."""
        return bool(self._ready_files or self._resumed_frames)

    def _restore_sequence(
        self, recent_entries: list[IngestedFile], position: SourcePosition
    ) -> list[Frame]:
        """Restore the sequencer, and return the remaining frames of a partially committed file."""
        sequencer = self.sequencer
        partial_entry = (
            recent_entries.pop()
            if recent_entries and recent_entries[-1].end_sequence > position.sequence_number
            else None
        )
        frame_entries = [entry for entry in recent_entries if not self._is_marker(entry.path)]
        sequencer.restore_from_paths(entry.path for entry in frame_entries)
        if partial_entry is None:
            last_entry = frame_entries[-1] if frame_entries else None
            if last_entry and not Path(last_entry.path).exists():
                sequencer.record_file_absence("removed")
            elif last_entry and has_file_changed(last_entry.path, last_entry.fingerprint):
                sequencer.record_file_absence("overwritten")
            return []
        sequencer.position = SourcePosition(
            partial_entry.start_sequence, partial_entry.first_frame_number
        )
        frames = list(sequencer.create_frames(ImagePage(partial_entry.path)))
        if sequencer.position.sequence_number == partial_entry.end_sequence:
            return frames[position.sequence_number - partial_entry.start_sequence :]
        sequencer.position = position  # the file has been modified, so ingest all of it again
        return list(sequencer.create_frames(ImagePage(partial_entry.path)))

    def release_frames(self, committed_position: SourcePosition) -> None:
        """Store `committed_position`, which the next full scan uses to prune the file index."""
        self._committed_position = committed_position

    def stop(self) -> None:
        """Stop the watch thread, and close the file index if the thread exits within 2 s."""
        super().stop()
        self._stop_event.set()
        self._thread.join(2)  # an unresponsive network share can block the thread indefinitely
        if not self._thread.is_alive():
            self._file_index.close()

    def _run_watch_loop(self) -> None:
        """Poll for new and overwritten files until stopped, and enqueue the stable ones.

        Scans are throttled by duty cycle. A full scan also prunes the file index. Each iteration
        sets `_watermark_time` to the oldest pending file's discovery time, or else to now.
        """
        next_scan_time = next_full_scan_time = next_overwrite_check_time = 0.0
        while not self._stop_event.wait(_POLL_INTERVAL_S):
            start_time = time.monotonic()
            if start_time >= next_scan_time:
                if is_full_scan := start_time >= next_full_scan_time:
                    self._scanner.clear_cache()
                paths = self._scan_files()
                if is_full_scan:
                    # The next `consume_frames` call reports a full disk.
                    with suppress(sqlite3.OperationalError):
                        self._file_index.prune_stale_entries(set(paths), self._committed_position)
                elapsed_s = time.monotonic() - start_time
                if is_full_scan:
                    next_full_scan_time = start_time + max(
                        _MIN_FULL_SCAN_INTERVAL_S, elapsed_s / _FULL_SCAN_DUTY_CYCLE
                    )
                else:
                    next_scan_time = start_time + elapsed_s / _SCAN_DUTY_CYCLE
            if (start_time := time.monotonic()) >= next_overwrite_check_time:
                self._detect_overwrites()
                next_overwrite_check_time = (
                    start_time + (time.monotonic() - start_time) / _OVERWRITE_CHECK_DUTY_CYCLE
                )
            # No prediction with markers: a predicted file could overtake one not yet scanned.
            while not (self._marker_pattern or self.sequencer.has_hex_counter) and self._track_file(
                predict_next_path(self._newest_path, self._counter_step) or ""
            ):
                pass
            self._enqueue_stable_files()
            oldest_pending = next(iter(self._pending_files.values()), None)
            self._watermark_time = oldest_pending.discovery_time if oldest_pending else time.time()

    def _detect_overwrites(self) -> None:
        """Track overwritten recent files. A scan misses them: the directory's mtime is unchanged."""
        modified_files = []
        for path, fingerprint in dict(self._recent_fingerprints.copy()).items():
            with suppress(OSError):
                file_stat = os.stat(path)  # noqa: PTH116
                if not fingerprint.matches_stat(file_stat):
                    modified_files.append((file_stat.st_mtime_ns, path))
        for _, path in sorted(modified_files):
            self._track_file(path)

    def _scan_files(self) -> list[str]:
        """Track the files that the scanner reports and return their paths, or set `fault`."""
        try:
            paths = self._scanner.scan_new_files()
        except OSError as error:
            self.fault = f"{error.filename}: {error.strerror}"
            return []
        self.fault = None
        marker_paths = list(filter(self._is_marker, paths))
        frame_paths = (
            path
            for path in paths
            if self.sequencer.accepts_file(path) and not self._is_marker(path)
        )
        paths = [
            *self.sequencer.sort_by_capture_order(frame_paths, has_complete_pieces=False),
            *marker_paths,
        ]
        for path in self._interleave_markers(paths) if self._marker_pattern else paths:
            self._track_file(path)
        return paths

    def _interleave_markers(self, paths: list[str]) -> list[str]:
        """Sort each marker in `paths` after the last file in its directory that is not newer."""
        frame_paths = [path for path in paths if not self._is_marker(path)]
        marker_paths = list(filter(self._is_marker, paths))
        directories = {os.path.dirname(marker_path) for marker_path in marker_paths}  # noqa: PTH120
        mtimes: dict[str, dict[str, int]] = {directory: {} for directory in directories}
        for path in paths if marker_paths else ():
            with suppress(OSError, KeyError):
                mtimes[os.path.dirname(path)][path] = os.stat(path).st_mtime_ns  # noqa: PTH116, PTH120
        sort_keys = {path: (index, 0) for index, path in enumerate(frame_paths)}
        for marker_path in marker_paths:
            sibling_mtimes = mtimes[os.path.dirname(marker_path)]  # noqa: PTH120
            marker_mtime_ns = sibling_mtimes.get(marker_path, 0)
            older_indices = (
                sort_keys[sibling_path][0]
                for sibling_path, mtime_ns in sibling_mtimes.items()
                if mtime_ns <= marker_mtime_ns and sibling_path in sort_keys
            )
            sort_keys[marker_path] = (max(older_indices, default=-1), 1)
        return sorted(sort_keys, key=sort_keys.__getitem__)

    def _track_file(self, path: str) -> bool:
        """Add `path` to the pending files, and return whether it was added.

        A file that is missing, filtered out, older than `replay.since`, or known is not added.
        """
        with suppress(OSError):
            is_marker = self._is_marker(path)
            is_accepted = is_marker or self.sequencer.accepts_file(path)
            if path in self._pending_files or path in self._ready_paths or not is_accepted:
                return False
            file_stat = os.stat(path)  # noqa: PTH116
            if file_stat.st_mtime_ns < self._since_ns or self._file_index.has_file(
                path, file_stat, compare_content=not is_marker
            ):
                return False
            self._pending_files[path] = file = _PendingFile(
                file_stat.st_size, file_stat.st_mtime_ns, time.monotonic()
            )
            if not is_marker:
                file.prefix_checksum, self._newest_path = _compute_checksum_if_complete(path), path
            return True
        return False

    def _enqueue_stable_files(self) -> None:
        """Move pending files to the ready queue in order, up to the first unstable one."""
        is_blocked = False
        for path, file in list(
            islice(self._pending_files.items(), _MAX_READY_FILES - len(self._ready_files))
        ):
            now = time.monotonic()
            try:
                file_stat = os.stat(path)  # noqa: PTH116
            except OSError:  # renamed, or the network share is unavailable: a scan rediscovers it
                del self._pending_files[path]
                continue
            if (file_stat.st_size, file_stat.st_mtime_ns) != (file.size_bytes, file.modified_ns):
                file.size_bytes, file.modified_ns, file.unchanged_since = (
                    file_stat.st_size,
                    file_stat.st_mtime_ns,
                    now,
                )
                file.overwrite_count += (
                    file.prefix_checksum is not None
                    and compute_prefix_checksum(path) != file.prefix_checksum
                )
                file.prefix_checksum = _compute_checksum_if_complete(path)
            unchanged_s = now - file.unchanged_since
            # A truncated file is enqueued after `silent_after_s`, and then recorded as unreadable.
            is_marker = self._is_marker(path)
            is_blocked = is_blocked or unchanged_s < (
                _MAX_DISCOVERY_LATENCY_S if is_marker else self._live_settings.settle_s
            )
            can_skip_check = is_blocked or is_marker or file.prefix_checksum is not None
            is_blocked = is_blocked or not (
                can_skip_check
                or unchanged_s >= self._live_settings.silent_after_s
                or is_file_complete(path)
            )
            if not is_blocked:
                self._ready_paths.add(path)
                fingerprint = compute_fingerprint(path, file_stat)
                self._ready_files.append(
                    _ReadyFile(
                        path, fingerprint, time.time(), file.discovery_time, file.overwrite_count
                    )
                )
                del self._pending_files[path]
                self.last_frame_time = now


def _compute_checksum_if_complete(path: str) -> int | None:
    """Return the prefix checksum of a complete single-image file, or else None.

    TIFF and video files are excluded, because their first bytes change as pages are appended.
    """
    is_single_image = get_suffix(path) not in TIFF_SUFFIXES | VIDEO_SUFFIXES
    return compute_prefix_checksum(path) if is_single_image and is_file_complete(path) else None
