"""Atomic replacement of a non-empty directory, which `rename` cannot do."""

import ctypes
import errno
import os
import shutil
from pathlib import Path

UNSUPPORTED_ERRNOS = frozenset(
    {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV}
)
"""The errors of a file system without hard links or atomic exchange, like most network shares."""
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # see renameat2(2)


def hardlink_directory_contents(source: Path, destination: Path, excluded_names: set[str]) -> None:
    """Hard-link a directory's contents recursively into another, and copy its permission bits.

    Args:
        source: The directory to link from.
        destination: An existing directory.
        excluded_names: The entries directly in `source` to skip.

    Raises:
        OSError: With one of `UNSUPPORTED_ERRNOS` if `source` is a symbolic link or the file system
            has no hard links.
    """
    if source.is_symlink():
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
    for entry in (entry for entry in source.iterdir() if entry.name not in excluded_names):
        if entry.is_dir():
            shutil.copytree(entry, destination / entry.name, copy_function=os.link)
        else:
            os.link(entry, destination / entry.name)
    shutil.copymode(source, destination)


def exchange_directories(first_directory: Path, second_directory: Path) -> None:
    """Atomically swap `first_directory` and `second_directory`.

    Raises:
        OSError: With one of `UNSUPPORTED_ERRNOS` if the platform or the file system cannot.
    """
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if renameat2(
        _AT_FDCWD, bytes(first_directory), _AT_FDCWD, bytes(second_directory), _RENAME_EXCHANGE
    ):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
