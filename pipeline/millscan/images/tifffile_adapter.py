"""The only use of tifffile's internals: its page headers, its description format and its log."""

import struct
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

_is_strict = ContextVar("is_strict", default=False)
_get_default_logger = tifffile.tifffile.logger


def _raise_logged_error(message: str, *_: object) -> None:
    """Raise a tifffile log `message` as `ValueError`, without its `<object> ` prefix."""
    raise ValueError(message.partition("> ")[2] or message)


def _get_logger() -> Any:
    """Return tifffile's logger or, in strict mode, a substitute whose `error` raises."""
    logger = _get_default_logger()
    if not _is_strict.get():
        return logger
    return SimpleNamespace(error=_raise_logged_error, warning=logger.warning, debug=logger.debug)


# A log handler would miss the errors in a program that has disabled logging.
tifffile.tifffile.logger = _get_logger


def decode_strictly(page: Any) -> NDArray[Any]:
    """Return the samples of `page`.

    Raises:
        ValueError: A strip or tile is truncated. tifffile itself pads it and only logs an error.
    """
    with _is_strict.set(True):
        return np.asarray(page.asarray(maxworkers=1))


def get_described_shape(page: Any) -> list[int]:
    """Return the full array shape that tifffile recorded in a file's first `page`."""
    return list(tifffile.tifffile.shaped_description_metadata(page.shaped_description)["shape"])


def has_unreadable_next_page(file: tifffile.TiffFile) -> bool:
    """Return whether the last parsed page of `file` links to another, which tifffile only logs."""
    file.filehandle.seek(file.pages.next_page_offset or 0)
    offset_bytes = file.filehandle.read(file.tiff.offsetsize)
    return bool(struct.unpack(file.tiff.offsetformat, offset_bytes)[0])


def read_page_at(file: tifffile.TiffFile, offset: int, index: int) -> tifffile.TiffPage:
    """Read the header of page `index` at byte `offset` of `file`, without parsing earlier pages."""
    file.filehandle.seek(offset)
    return tifffile.TiffPage(file, index)
