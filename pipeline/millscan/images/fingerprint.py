"""Detection of changes to a file's content."""

import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import imagecodecs

_SAMPLE_BYTES = 8192
_CHUNK_BYTES = 1 << 18


class FileFingerprint(NamedTuple):
    """The state of a file at the time that it was read.

    Attributes:
        size_bytes: Its size.
        modified_ns: Its mtime.
        checksum: The CRC-32 of its content.
        changed_ns: Its ctime, which also reveals a write that preserves the mtime. None in a
            version 1 file index, whose `checksum` covers only four sampled blocks.
    """

    size_bytes: int
    modified_ns: int
    checksum: int
    changed_ns: int | None = None

    def matches_stat(self, file_stat: os.stat_result) -> bool:
        """Return whether `file_stat` shows that the file has not been written to since."""
        return (
            self.size_bytes == file_stat.st_size
            and self.modified_ns == file_stat.st_mtime_ns
            and self.changed_ns in {None, file_stat.st_ctime_ns}
        )

    def matches_content(self, path: str, file_stat: os.stat_result) -> bool:
        """Return whether the file at `path`, with the current `file_stat`, has the same content."""
        return self.size_bytes == file_stat.st_size and self.checksum == (
            _compute_sampled_checksum(path, self.size_bytes)
            if self.changed_ns is None
            else _compute_checksum(path)
        )


def compute_fingerprint(path: str, file_stat: os.stat_result) -> FileFingerprint:
    """Return the fingerprint of the file at `path`, given its current `file_stat`."""
    return FileFingerprint(
        file_stat.st_size, file_stat.st_mtime_ns, _compute_checksum(path), file_stat.st_ctime_ns
    )


def _compute_checksum(path: str) -> int:
    """Return the file's CRC-32. On `OSError`, return that of the bytes read so far, or 0."""
    checksum = 0
    with suppress(OSError), Path(path).open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = imagecodecs.zlibng_crc32(chunk, checksum)  # five times zlib's speed
    return checksum


def _compute_sampled_checksum(path: str, size_bytes: int) -> int:
    """Return the CRC-32 of `_SAMPLE_BYTES` from the start of each quarter of the file.

    On `OSError`, returns the checksum of the bytes read so far, or 0.
    """
    checksum = 0
    with suppress(OSError), Path(path).open("rb") as file:
        for quarter in range(4):
            file.seek(size_bytes * quarter // 4)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return checksum


def has_file_changed(path: str, fingerprint: FileFingerprint) -> bool:
    """Return whether the file at `path` differs from `fingerprint`, or False if it is missing.

    A copy, a remount or a clock change can shift a file's times, so a new time only triggers a
    comparison of the content.
    """
    with suppress(OSError):
        file_stat = Path(path).stat()
        return not (
            fingerprint.matches_stat(file_stat) or fingerprint.matches_content(path, file_stat)
        )
    return False


def compute_prefix_checksum(path: str) -> int | None:
    """Return the CRC-32 of the first 16 KiB of the file at `path`.

    The result is None if the file is unreadable, or if the prefix is mostly zeros, which means that
    it has not been written yet.
    """
    with suppress(OSError), Path(path).open("rb") as file:
        prefix = file.read(2 * _SAMPLE_BYTES)
        return zlib.crc32(prefix) if prefix.count(0) < 0.75 * len(prefix) else None
    return None
