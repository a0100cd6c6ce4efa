"""User-facing exceptions, each with its CLI exit status, and the checks that raise them."""

import errno
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class MillscanError(Exception):
    """A failure that the user can act on, and the base class of millscan's other such errors."""

    exit_status = 1


class ConfigError(MillscanError):
    """An invalid setting, path or file, detected before any processing starts."""

    exit_status = 2


class UnreadableError(MillscanError):
    """A failure to read or decode a single image."""


class NoGpuError(ConfigError):
    """The lack of a usable GPU where one is required."""


def require_linux() -> None:
    """Raise `ConfigError` on Windows, which lacks the file locks and directory fsync we rely on."""
    if sys.platform == "win32":
        raise ConfigError("millscan needs Linux. On Windows, install it within WSL 2.")


def require_empty_directory(directory: Path) -> None:
    """Raise `ConfigError` if `directory` exists, unless it is an empty directory."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ConfigError(f"{directory} is not empty. Choose a new directory.")


@contextmanager
def create_directory_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory, and rename it to `output_directory` if the block succeeds.

    If the block raises an exception, the staging directory is deleted.

    Raises:
        ConfigError: `output_directory` exists, and is not an empty directory.
    """
    require_empty_directory(output_directory)
    output_directory = output_directory.absolute()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=f".{output_directory.name}-", dir=output_directory.parent
    ) as temporary_directory:
        staging_directory = Path(temporary_directory, "new")
        staging_directory.mkdir()
        yield staging_directory
        staging_directory.replace(output_directory)


@contextmanager
def translate_write_errors(output_directory: Path) -> Iterator[None]:
    """Convert an `OSError` in the block to a `MillscanError` that says how to recover.

    Args:
        output_directory: The directory that the block writes to, for the message.
    """
    try:
        yield
    except OSError as error:
        advice = "Previously written data is intact. Check the disk and its permissions"
        if error.errno in {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}:
            advice = "Previously written data is intact. Free some disk space"
        elif isinstance(error, FileNotFoundError):
            advice = "The directory or one of its entries is gone. Restore it"
        raise MillscanError(
            f"Cannot write to {output_directory}: {error.strerror or error}. "
            f"{advice}, then run the same command again."
        ) from error
