"""Plant announcements of the names and attributes of a line's upcoming pieces."""

from dataclasses import dataclass, field
from typing import NamedTuple

from millscan.config.products import PieceAttributes
from millscan.core.block_store import BlockStored

MAX_ANNOUNCEMENT_COUNT = 256


class PieceAnnouncement(NamedTuple):
    """One plant message: a piece's name (possibly empty) and attributes, with its timestamp."""

    timestamp_s: float
    piece_name: str
    attributes: PieceAttributes


AnnouncementsByLine = dict[str, tuple[PieceAnnouncement, ...]]
"""The most recent announcements by line name, oldest first."""


@dataclass(slots=True)
class AnnouncementBuffer:
    """A bounded buffer of one line's announcements.

    Attributes:
        entries: The last `MAX_ANNOUNCEMENT_COUNT` announcements, oldest first.
    """

    entries: BlockStored[list[PieceAnnouncement]] = field(default_factory=list)

    def add_announcements(self, announcements: tuple[PieceAnnouncement, ...]) -> bool:
        """Append the `announcements` newer than the last entry, and return whether any was."""
        new_entries = [
            entry
            for entry in announcements
            if not self.entries or entry.timestamp_s > self.entries[-1].timestamp_s
        ]
        self.entries = [*self.entries, *new_entries][-MAX_ANNOUNCEMENT_COUNT:]
        return bool(new_entries)

    def get_attributes(self, piece_name: str) -> PieceAttributes:
        """Return the attributes last announced for `piece_name`, or an empty dict."""
        return next(
            (
                entry.attributes
                for entry in reversed(self.entries)
                if entry.piece_name == piece_name and entry.attributes
            ),
            {},
        )

    def is_unannounced(self, piece_name: str) -> bool:
        """Return whether the plant announces this line's pieces, but has not named `piece_name`."""
        return bool(self.entries) and all(entry.piece_name != piece_name for entry in self.entries)

    def list_in_time_range(self, start_time_s: float, end_time_s: float) -> list[PieceAnnouncement]:
        """Return the entries with `start_time_s < timestamp_s <= end_time_s`, oldest first."""
        return [entry for entry in self.entries if start_time_s < entry.timestamp_s <= end_time_s]
