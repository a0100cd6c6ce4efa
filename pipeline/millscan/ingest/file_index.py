"""An on-disk index of ingested files, which keeps memory use constant."""

import os
import sqlite3
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from millscan.core.errors import translate_write_errors
from millscan.images.fingerprint import FileFingerprint
from millscan.images.frames import SourcePosition

# The number of file names from which the frame counter and the latest pieces are restored.
_RECENT_FILE_COUNT = 5000


class IngestedFile(NamedTuple):
    """An entry of the file index.

    Attributes:
        path: The path under which the file is indexed.
        start_sequence: The sequence number of its first record, which may represent a missing
            frame that precedes the file.
        first_frame_number: The frame number of that record.
        end_sequence: The sequence number after its last record. 0 for an archive's files.
        fingerprint: Its size, times and checksum when it was ingested.
    """

    path: str
    start_sequence: int
    first_frame_number: int
    end_sequence: int
    fingerprint: FileFingerprint


class IngestedFileIndex:
    """A SQLite index of the files that one camera has ingested.

    Args:
        path: The database file. It is created, with its parent directories, if it is missing.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._lock = path, threading.Lock()  # never held while reading a network share
        self._connection = sqlite3.connect(path, check_same_thread=False)
        self._connection.executescript(
            """
            CREATE TABLE IF NOT EXISTS files (
                path BLOB, turn INTEGER PRIMARY KEY, number INTEGER, end_turn INTEGER,
                size INTEGER, modified_ns INTEGER, sample INTEGER
            );
            CREATE INDEX IF NOT EXISTS by_path ON files (path);
            CREATE TABLE IF NOT EXISTS piece_ends (sequence INTEGER PRIMARY KEY);
            """
        )
        columns = self._connection.execute("SELECT name FROM pragma_table_info('files')").fetchall()
        if ("changed_ns",) not in columns:
            self._connection.executescript(
                "ALTER TABLE files ADD COLUMN changed_ns INTEGER; PRAGMA user_version = 2;"
            )

    def rewind_to_position(self, position: SourcePosition) -> tuple[list[IngestedFile], list[str]]:
        """Delete the entries that start at or after `position`.

        Returns:
            The latest remaining entries (at most 5000) and the paths of the deleted entries, both
            in ingestion order.
        """
        with self._lock, self._connection:
            query = "SELECT path FROM files WHERE turn >= ? ORDER BY turn"
            deleted_rows = self._connection.execute(query, (position.sequence_number,)).fetchall()
            self._connection.execute(
                "DELETE FROM files WHERE turn >= ?", (position.sequence_number,)
            )
            self._connection.execute(
                "DELETE FROM piece_ends WHERE sequence >= ?", (position.sequence_number,)
            )
            query = "SELECT * FROM files ORDER BY turn DESC LIMIT ?"
            recent_rows = self._connection.execute(query, (_RECENT_FILE_COUNT,)).fetchall()
        recent_entries = [
            IngestedFile(os.fsdecode(row[0]), row[1], row[2], row[3], FileFingerprint(*row[4:]))
            for row in reversed(recent_rows)
        ]
        return recent_entries, [os.fsdecode(path) for (path,) in deleted_rows]

    def has_file(
        self, path: str, file_stat: os.stat_result, *, compare_content: bool = True
    ) -> bool:
        """Return whether an entry has the same path and size, and the same times or content.

        Args:
            path: The file to look up.
            file_stat: Its current `stat` result.
            compare_content: If the mtime or ctime differs, compare checksums, because a copy or a
                remount can shift the times of an unmodified file. If False, the mtime decides.
        """
        query = (
            "SELECT turn, size, modified_ns, sample, changed_ns FROM files "
            "WHERE path = ? AND size = ? ORDER BY turn DESC"
        )
        with self._lock:
            rows = self._connection.execute(
                query, (os.fsencode(path), file_stat.st_size)
            ).fetchall()
        fingerprints = [FileFingerprint(*row[1:]) for row in rows]
        if not (compare_content and rows):
            return any(stored.modified_ns == file_stat.st_mtime_ns for stored in fingerprints)
        if fingerprints[0].matches_stat(file_stat):
            return True
        if not fingerprints[0].matches_content(path, file_stat):
            return False
        if fingerprints[0].changed_ns is not None:  # so that the file is not compared again
            with suppress(sqlite3.OperationalError), self._lock, self._connection:
                self._connection.execute(
                    "UPDATE files SET modified_ns = ?, changed_ns = ? WHERE turn = ?",
                    (file_stat.st_mtime_ns, file_stat.st_ctime_ns, rows[0][0]),
                )
        return True

    def get_adjacent_paths(self, path: str) -> tuple[str | None, str | None]:
        """Return the paths that were ingested just before and after the first entry for `path`."""
        query = """
            SELECT (SELECT path FROM files WHERE turn < first ORDER BY turn DESC LIMIT 1),
                   (SELECT path FROM files WHERE turn > first ORDER BY turn LIMIT 1)
            FROM (SELECT min(turn) AS first FROM files WHERE path = ?)
        """
        with self._lock:
            before, after = self._connection.execute(query, (os.fsencode(path),)).fetchone()
        return before and os.fsdecode(before), after and os.fsdecode(after)

    def has_piece_end_after(self, sequence_number: int) -> bool:
        """Return whether an archive's end marker was signaled after `sequence_number`."""
        query = "SELECT 1 FROM piece_ends WHERE sequence > ?"
        return self._connection.execute(query, (sequence_number,)).fetchone() is not None

    def has_path(self, path: str) -> bool:
        """Return whether any entry has `path`, regardless of its content."""
        query = "SELECT 1 FROM files WHERE path = ?"
        return self._connection.execute(query, (os.fsencode(path),)).fetchone() is not None

    def count_files(self) -> int:
        """Return the number of entries."""
        return int(self._connection.execute("SELECT count(*) FROM files").fetchone()[0])

    def prune_stale_entries(
        self, existing_paths: Collection[str], committed_position: SourcePosition
    ) -> None:
        """Delete the old entries whose file no longer exists or whose path has been reused.

        Args:
            existing_paths: The paths that a full scan found. If it has none of the latest entries,
                the network share may only be unavailable, so nothing is deleted.
            committed_position: The entries from here on, and the 5000 before, are always retained.
        """
        query = "SELECT turn, path FROM files WHERE turn < ? ORDER BY turn DESC LIMIT ?"
        with self._lock:
            recent_rows = self._connection.execute(
                query, (committed_position.sequence_number, _RECENT_FILE_COUNT)
            ).fetchall()
        if len(recent_rows) < _RECENT_FILE_COUNT or not any(
            os.fsdecode(path) in existing_paths for _, path in recent_rows
        ):
            return
        retained_paths, sequence_number = {path for _, path in recent_rows}, recent_rows[-1][0]
        while True:
            with self._lock, self._connection:  # in batches, because new files wait for the lock
                if not (
                    older_rows := self._connection.execute(
                        query, (sequence_number, _RECENT_FILE_COUNT)
                    ).fetchall()
                ):
                    return
                stale_keys = []
                for sequence_number, path in older_rows:
                    if path in retained_paths or os.fsdecode(path) not in existing_paths:
                        stale_keys.append((sequence_number,))
                    else:
                        retained_paths.add(path)
                self._connection.executemany("DELETE FROM files WHERE turn = ?", stale_keys)

    def add_files(self, files: list[IngestedFile], piece_ends: Collection[int] = ()) -> None:
        """Insert `files`, and the sequence numbers of an archive's `piece_ends`, in one transaction.

        Raises:
            MillscanError: The database cannot be written.
        """
        rows = [(os.fsencode(file.path), *file[1:4], *file.fingerprint) for file in files]
        try:
            with self._lock, self._connection:
                self._connection.executemany(
                    "INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows
                )
                self._connection.executemany("INSERT INTO piece_ends VALUES (?)", zip(piece_ends))
        except sqlite3.OperationalError as error:
            with translate_write_errors(self._path.parent):
                self._path.stat()  # SQLite reports a deleted database file as read-only
                raise OSError(str(error)) from error

    def close(self) -> None:
        """Close the database."""
        self._connection.close()
