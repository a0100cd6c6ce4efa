"""Known file names and suffixes, and the escaping of names for use in paths and tables."""

import hashlib
import os
import re
from pathlib import Path

RUN_MANIFEST_FILE = "millscan-run.json"
"""The file whose presence identifies a run's output directory."""

TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf"})
IMAGE_SUFFIXES = TIFF_SUFFIXES | {
    ".bmp",
    ".dib",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".pnm",
    ".ppm",
    ".webp",
}
VIDEO_SUFFIXES = frozenset(
    {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
)
READABLE_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES


def get_suffix(path: str) -> str:
    """Return the lower-case suffix of `path` with its dot. It is empty if the name has no dot."""
    return path[path.rfind(".") :].lower() if "." in path.rpartition(os.sep)[2] else ""


def escape_file_name(name: str) -> str:
    """Return `name` as valid Unicode, with a backslash escape for each byte that is not UTF-8."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def unescape_path(text: str) -> Path:
    """Reverse `escape_file_name`, unless a file exists under the literal path `text`."""
    raw_path = re.sub(r"\\x([89a-f][0-9a-f])", lambda match: chr(0xDC00 + int(match[1], 16)), text)
    return Path(text) if Path(text).exists() else Path(raw_path)


def sanitize_file_name(name: str) -> str:
    """Convert `name` to a single safe path component.

    Characters other than letters, digits, `_` and `-` become `_`, and the name is truncated to 48
    characters. An altered or empty name gets a hash suffix, so that distinct names stay distinct.
    """
    safe_name = re.sub(r"[^\w\-]", "_", escape_file_name(name))[:48]
    if safe_name == name and name:
        return name
    return f"{safe_name}-{hashlib.sha256(escape_file_name(name).encode()).hexdigest()[:6]}"
