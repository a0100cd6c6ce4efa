"""Atomic, durable file writes: a crash leaves either the old content or the new."""

import os
from pathlib import Path


def fsync_path(path: Path) -> None:
    """Flush the file or the directory entries at `path` to disk, and block until that is done."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file_atomically(path: Path, content: bytes) -> None:
    """Atomically create or replace `path` with `content`, and flush it to disk before returning."""
    temporary_path = path.with_name(f".{path.name}")
    temporary_path.write_bytes(content)
    fsync_path(temporary_path)
    temporary_path.replace(path)
    fsync_path(path.parent)
