"""Association of an archive's end marker files with the frames that they follow."""

from contextlib import suppress
from pathlib import Path

from millscan.config.line import PieceSettings
from millscan.ingest.numbering import FrameSequencer


class ArchiveMarkers:
    """The end markers that have been listed so far in one camera's archive.

    Args:
        settings: Provides `by`.
        sequencer: Parses piece names from paths.
    """

    def __init__(self, settings: PieceSettings, sequencer: FrameSequencer) -> None:
        self._piece_mode, self._sequencer = settings.by, sequencer
        self._marked_pieces: set[tuple[Path, str]] = set()  # (marker's directory, piece name)
        self._marked_paths: set[str] = set()  # on a belt, the last frame before each marker

    def add_markers(self, marker_paths: list[str], frame_paths: list[str]) -> None:
        """Record the markers of one directory.

        A marker whose path names no piece follows the last frame that is not newer than it.

        Args:
            marker_paths: The directory's markers.
            frame_paths: The directory's frames, in capture order.
        """
        mtimes_ns: dict[str, int] = {}
        for marker_path in marker_paths if self._piece_mode != "frame" else ():
            piece = self._parse_piece(marker_path)
            if not piece and frame_paths:
                mtimes_ns = mtimes_ns or {path: _read_mtime_ns(path) for path in frame_paths}
                marker_mtime_ns = _read_mtime_ns(marker_path)
                last_path = next(
                    (path for path in reversed(frame_paths) if mtimes_ns[path] <= marker_mtime_ns),
                    None,
                )
                piece = self._parse_piece(last_path or frame_paths[0])
                if last_path and self._piece_mode == "belt":
                    self._marked_paths.add(last_path)
            if piece:
                self._marked_pieces.add((Path(marker_path).parent, piece))

    def has_marker_between(self, path: str, next_path: str | None) -> bool:
        """Return whether a marker ends a piece after `path`. `next_path` is None at the end."""
        if not self._marked_pieces:
            return path in self._marked_paths
        piece = self._parse_piece(path)
        return (next_path is None or self._parse_piece(next_path) != piece) and any(
            (directory, piece) in self._marked_pieces for directory in Path(path).parents
        )

    def _parse_piece(self, path: str) -> str:
        return self._sequencer.parse_piece_and_counter(path)[0]


def _read_mtime_ns(path: str) -> int:
    """Return the modification time in Unix nanoseconds, or 0 on `OSError`."""
    with suppress(OSError):
        return Path(path).stat().st_mtime_ns
    return 0
