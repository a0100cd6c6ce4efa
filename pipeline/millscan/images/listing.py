"""Enumeration of the frames in a directory tree, in natural sort order."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from natsort import natsort_keygen

from millscan.core.file_names import (
    READABLE_SUFFIXES,
    RUN_MANIFEST_FILE,
    TIFF_SUFFIXES,
    VIDEO_SUFFIXES,
    get_suffix,
)
from millscan.core.page import ImagePage

_SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "$RECYCLE.BIN", "@eaDir", "System Volume Information"})
_get_natural_key = natsort_keygen()


def sort_directory_entries(entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
    """Return `entries` in natural order (1, 2, 10), with files before directories."""
    return sorted(entries, key=_get_sort_key)


def _get_sort_key(entry: os.DirEntry[str]) -> tuple[Any, ...]:
    """Return a key that sorts files by stem, so that `a (1).png` follows `a.png`."""
    name, is_directory = entry.name.lower(), entry.is_dir()
    return (
        is_directory,
        _get_natural_key(name if is_directory else name.rpartition(".")[0]),
        entry.name,
    )


def is_user_directory(entry: os.DirEntry[str]) -> bool:
    """Return False if `entry` is an operating system's directory, such as `$RECYCLE.BIN`."""
    return entry.name not in _SYSTEM_DIRECTORIES


def walk_frame_files(
    root: Path,
    skipped_counts: Counter[str] | None = None,
    suffixes: frozenset[str] = READABLE_SUFFIXES,
    is_marker: Callable[[str], bool] = lambda _: False,
) -> Iterator[ImagePage]:
    """Yield one `ImagePage` per file, unopened, with a directory's files before its subdirectories.

    Hidden entries, system directories and millscan's output directories are ignored. A directory
    that cannot be listed yields a page with an `error_message`.

    Args:
        root: A directory to walk recursively, or a single file.
        skipped_counts: Updated in place with the number of other files, by suffix.
        suffixes: The suffixes of the files to yield from a directory.
        is_marker: A predicate on file names. Matching files are yielded too, even hidden ones.
    """
    if root.is_dir():
        yield from _walk_directory(
            str(root),
            Counter() if skipped_counts is None else skipped_counts,
            suffixes,
            is_marker,
            (),
        )
    else:
        yield ImagePage(str(root))


def _walk_directory(
    directory: str,
    skipped_counts: Counter[str],
    suffixes: frozenset[str],
    is_marker: Callable[[str], bool],
    ancestors: tuple[Path, ...],
) -> Iterator[ImagePage]:
    """Recursively yield files with one of `suffixes`, and markers, in sorted order.

    Other files are counted by suffix in `skipped_counts`. Hidden entries other than markers,
    non-user directories, run output directories and symlink cycles to `ancestors` are ignored. An
    unlistable directory or a non-regular file yields a page with `error_message`.
    """
    resolved_path = Path(directory).resolve()
    if resolved_path in ancestors:  # a symlink cycle
        return
    try:
        with os.scandir(directory) as listing:
            entries = [
                entry
                for entry in listing
                if not entry.name.startswith(".") or (is_marker(entry.name) and not entry.is_dir())
            ]
    except OSError as error:
        yield ImagePage(directory, error_message=f"the folder cannot be listed: {error.strerror}")
        return
    if any(entry.name == RUN_MANIFEST_FILE for entry in entries):
        return
    for entry in sort_directory_entries(entries):
        if entry.is_dir():
            if is_user_directory(entry):
                yield from _walk_directory(
                    entry.path, skipped_counts, suffixes, is_marker, (*ancestors, resolved_path)
                )
        elif get_suffix(entry.name) in suffixes or is_marker(entry.name):
            yield ImagePage(
                entry.path, error_message=None if entry.is_file() else "not a regular file"
            )
        else:
            skipped_counts[get_suffix(entry.name)] += 1


def iter_pages(file: ImagePage) -> Iterator[ImagePage]:
    """Iterate over the pages of `file`. A truncated TIFF or video ends with an error page."""
    suffix = get_suffix(file.path)
    if file.error_message or suffix not in TIFF_SUFFIXES | VIDEO_SUFFIXES:
        return iter([file])
    if suffix in TIFF_SUFFIXES:
        from millscan.images import tiff

        return iter(tiff.list_pages(file.path))
    from millscan.images import video

    return video.list_frames(file.path)
