"""The state that a tracker keeps between frames, which is stored in the resume state."""

from dataclasses import dataclass, field

from millscan.pieces.announcements import AnnouncementBuffer
from millscan.pieces.camera_track import CameraTrackState
from millscan.pieces.outline import OutlineSample
from millscan.pieces.piece import Piece
from millscan.pieces.segments import FrameSegment

VISIBLE_ENDS_VOTE_THRESHOLD = 2
"""The vote count from which every piece of a line must have its head and its tail in view."""


@dataclass(slots=True)
class TrackerState:
    """The persistent state of a `PieceTracker`.

    Attributes:
        camera_tracks: By camera name.
        open_piece: The piece that is currently receiving segments.
        piece_count: The number of passes opened so far.
        visible_ends_vote_count: Increases with each piece that has both ends in view, and
            decreases with each that has neither.
        last_announcement_time_s: The timestamp of the last announcement assigned to a piece.
        announcements: The plant's recent announcements for the line.
        consumed_position: With `by: belt`, the y at which the last consumed segment starts.
        recent_piece_names: The names of recently closed pieces that a camera has not sent.
        closed_pieces: The closed pieces for which more frames may still arrive.
        reopened_piece: A closed piece that is currently receiving late frames.
        setup: The ID of the setup under which the belt is currently inspected.
        outline_samples: The outlines of the latest pieces that had no gap.
    """

    camera_tracks: dict[str, CameraTrackState] = field(default_factory=dict)
    open_piece: Piece | None = None
    piece_count: int = 0
    visible_ends_vote_count: int = 0
    last_announcement_time_s: float = 0
    announcements: AnnouncementBuffer = field(default_factory=AnnouncementBuffer)
    consumed_position: float = -1e18
    recent_piece_names: list[str] = field(default_factory=list)
    closed_pieces: list[Piece] = field(default_factory=list)
    reopened_piece: Piece | None = None
    setup: str = ""
    outline_samples: list[OutlineSample] = field(default_factory=list)

    def list_pieces(self) -> list[Piece]:
        """Return the pieces that may still receive frames: open, reopened, then closed."""
        return [
            piece for piece in (self.open_piece, self.reopened_piece, *self.closed_pieces) if piece
        ]

    def list_pending_segments(self) -> list[FrameSegment]:
        """Return the unconsumed segments of all cameras."""
        return [
            segment for track in self.camera_tracks.values() for segment in track.pending_segments
        ]

    def get_setup_ids(self) -> set[str]:
        """Return the setup IDs that the state still references."""
        return {referrer.setup for referrer in self._list_setup_referrers()}

    def rename_setups(self, new_id_by_old_id: dict[str, str]) -> None:
        """Replace every setup ID through `new_id_by_old_id`, which must contain them all."""
        for referrer in self._list_setup_referrers():
            referrer.setup = new_id_by_old_id[referrer.setup]

    def _list_setup_referrers(self) -> list[Piece | FrameSegment | TrackerState]:
        """Return the objects that hold a setup ID: this state, its pieces and pending segments."""
        return [self, *self.list_pieces(), *self.list_pending_segments()]
