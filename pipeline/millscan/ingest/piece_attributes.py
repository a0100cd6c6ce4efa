"""Loading of the attributes of one camera's pieces, and reloading of corrected sidecar files."""

import re
import time
from pathlib import Path

from millscan.config.job import extract_match_attributes
from millscan.config.line import Line
from millscan.config.products import ERROR_ATTRIBUTE_KEY, PieceAttributes
from millscan.core.file_names import escape_file_name
from millscan.ingest.attributes import is_sidecar_missing, read_sidecar_attributes

_RELOAD_INTERVAL_S = 1  # of the sidecar file of a live camera's current piece


class AttributeLoader:
    """A cache of the current piece's attributes, from `pieces.pattern` and its sidecar files.

    Args:
        line: Provides the piece and attribute settings, and every camera's directory.
        root_directory: This camera's directory, to which the paths of its frames are relative.
        is_live: Whether a sidecar file may change while its piece is being inspected.
    """

    def __init__(self, line: Line, root_directory: Path, *, is_live: bool) -> None:
        self._settings, self._file_name, self._is_live = line.pieces, line.attributes.file, is_live
        camera_roots = (camera.root_directory for camera in line.cameras.values())
        self._roots = list(dict.fromkeys(filter(None, [root_directory, *camera_roots])))
        self._piece: str | None = None
        self._name_attributes: PieceAttributes = {}
        self._attributes: PieceAttributes = {}
        self._reload_time = 0.0

    def get_cached_attributes(self, piece: str) -> PieceAttributes:
        """Return the attributes that were last loaded if they are those of `piece`, or else {}."""
        return self._attributes if piece == self._piece else {}

    def load_attributes(
        self, piece: str, relative_path: str, *, starts_piece: bool
    ) -> PieceAttributes:
        """Return the attributes for a frame. While the sidecar is unreadable, every call retries.

        Args:
            piece: The frame's piece name.
            relative_path: The frame's path below the camera's directory, with "/" separators.
            starts_piece: Whether it is the first frame of `piece`.
        """
        if starts_piece or piece != self._piece:
            pattern, self._piece = self._settings.pattern, piece
            self._name_attributes = extract_match_attributes(
                pattern and re.search(pattern, escape_file_name(relative_path))
            )
        elif ERROR_ATTRIBUTE_KEY not in self._attributes and not (
            self._is_live
            and time.monotonic() >= self._reload_time
            and self._has_dedicated_sidecar(piece, relative_path)
        ):
            return self._attributes
        self._attributes = self._name_attributes | self._read_sidecar(piece, relative_path)
        self._reload_time = time.monotonic() + _RELOAD_INTERVAL_S
        return self._attributes

    def load_final_attributes(
        self, piece: str, relative_path: str, *, is_signaled_end: bool
    ) -> tuple[str, PieceAttributes] | None:
        """Read the sidecar file of `piece` once more, because the piece may have ended.

        Args:
            piece: The piece name.
            relative_path: The path of its last frame, as in `load_attributes`.
            is_signaled_end: Whether the plant has signaled its end, so no other piece has begun.

        Returns:
            The escaped piece name and the file's attributes. None if the file has been removed,
            or if it may already describe the next piece.
        """
        is_awaited = is_signaled_end and ERROR_ATTRIBUTE_KEY in self.get_cached_attributes(piece)
        if not (is_awaited or self._has_dedicated_sidecar(piece, relative_path)):
            return None
        attributes = self._read_sidecar(piece, relative_path)
        return None if is_sidecar_missing(attributes) else (escape_file_name(piece), attributes)

    def _has_dedicated_sidecar(self, piece: str, relative_path: str) -> bool:
        """Return whether the sidecar's path is specific to a piece of several frames."""
        if not self._file_name or self._settings.by == "frame":
            return False
        return (
            self._settings.by == "folder"
            or "{piece}" in self._file_name
            or piece in relative_path.rpartition("/")[0]
        )

    def _read_sidecar(self, piece: str, relative_path: str) -> PieceAttributes:
        """Read the sidecar in the directory of `relative_path` under each root, or {} if unset."""
        if not self._file_name:
            return {}
        directories = (root / relative_path.rpartition("/")[0] for root in self._roots)
        return read_sidecar_attributes(directories, self._file_name, piece)
