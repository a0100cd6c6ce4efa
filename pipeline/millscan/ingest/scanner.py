"""Discovery of new files in a directory tree by polling, which also works on a network share."""

import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from millscan.core.file_names import READABLE_SUFFIXES, RUN_MANIFEST_FILE, get_suffix
from millscan.images.listing import is_user_directory, sort_directory_entries

_MTIME_RESOLUTION_S = 3  # FAT and some network shares store a directory's mtime in 2 s units
_LAST_NUMBER_PATTERN = re.compile(r"(\d+)(\D*)$")


@dataclass(slots=True)
class _DirectoryListing:
    """The cached listing of one directory.

    Attributes:
        modified_ns: The directory's mtime.
        unchanged_since: The monotonic time at which that mtime was first observed.
        listing_time: The monotonic time of the listing.
        entry_hashes: (N,) hashes of each entry's name and inode, so a known file costs 8 bytes.
        subdirectories: The paths of the subdirectories to scan.
    """

    modified_ns: int
    unchanged_since: float
    listing_time: float
    entry_hashes: NDArray[np.int64]
    subdirectories: list[str]


class DirectoryScanner:
    """A scanner that reports new frame files, and relists a directory only if its mtime changes.

    Args:
        root_directory: The root of the tree to scan.
        is_marker: A predicate on file names. Matching files are reported too, even hidden ones.
    """

    def __init__(
        self, root_directory: Path, is_marker: Callable[[str], bool] = lambda _: False
    ) -> None:
        self._root, self._is_marker = str(root_directory), is_marker
        self._listings: dict[str, _DirectoryListing] = {}

    def clear_cache(self) -> None:
        """Clear the cached listings, so that the next scan reports every file."""
        self._listings = {}

    def scan_new_files(self) -> list[str]:
        """Return the paths of the frame files and markers that are new since the previous scan.

        Raises:
            OSError: The root or an existing subdirectory cannot be read. The cache is cleared.
        """
        previous_listings, self._listings = self._listings, {}
        try:
            return list(self._scan_directory(self._root, previous_listings))
        except OSError:
            self.clear_cache()
            raise

    def _scan_directory(
        self, directory: str, previous_listings: dict[str, _DirectoryListing]
    ) -> Iterator[str]:
        """Recursively yield the paths of frame files, then markers, not in `previous_listings`.

        Stores each directory's listing in `_listings`. A directory with a stable mtime is not
        listed again, and one that contains a run manifest is skipped.
        """
        now, modified_ns = time.monotonic(), os.stat(directory).st_mtime_ns  # noqa: PTH116
        cached = previous_listings.get(directory)
        unchanged_since = (
            cached.unchanged_since if cached and cached.modified_ns == modified_ns else now
        )
        if (
            cached
            and cached.modified_ns == modified_ns
            and cached.listing_time - unchanged_since > _MTIME_RESOLUTION_S
        ):
            listing = cached
        else:
            with os.scandir(directory) as all_entries:
                entries = [
                    entry
                    for entry in all_entries
                    if entry.name[0] != "." or self._is_marker(entry.name)
                ]
            if any(entry.name == RUN_MANIFEST_FILE for entry in entries):
                entries = []
            entry_hashes = np.fromiter(
                (hash((entry.name, entry.inode())) for entry in entries), np.int64, len(entries)
            )
            new_indices = (
                np.flatnonzero(~np.isin(entry_hashes, cached.entry_hashes))
                if cached
                else range(len(entries))
            )
            new_entries = sort_directory_entries([entries[i] for i in new_indices])
            yield from (
                entry.path
                for entry in new_entries
                if get_suffix(entry.name) in READABLE_SUFFIXES and not entry.is_dir()
            )
            yield from (
                entry.path
                for entry in new_entries
                if self._is_marker(entry.name) and not entry.is_dir()
            )
            subdirectories = [
                entry.path
                for entry in new_entries
                if entry.is_dir(follow_symlinks=False) and is_user_directory(entry)
            ]
            subdirectories = list(
                dict.fromkeys([*(cached.subdirectories if cached else ()), *subdirectories])
            )
            listing = _DirectoryListing(
                modified_ns, unchanged_since, now, entry_hashes, subdirectories
            )
        self._listings[directory] = listing
        for subdirectory in list(listing.subdirectories):
            try:
                yield from self._scan_directory(subdirectory, previous_listings)
            except FileNotFoundError:
                listing.subdirectories.remove(subdirectory)
                # Clear the hashes, so that a directory recreated with the same name is detected.
                listing.entry_hashes = listing.entry_hashes[:0]


def predict_next_path(path: str, step: int) -> str | None:
    """Return `path` with `step` added to the last number in its stem, or None if it has no number.

    Zero padding is preserved. Probing the predicted path needs no directory listing.
    """
    base_path, dot, suffix = path.rpartition(".")
    directory, separator, stem = base_path.rpartition(os.sep)
    match = _LAST_NUMBER_PATTERN.search(stem)
    if not match:
        return None
    next_digits = str(int(match[1]) + step).zfill(len(match[1]))
    return f"{directory}{separator}{stem[: match.start()]}{next_digits}{match[2]}{dot}{suffix}"
