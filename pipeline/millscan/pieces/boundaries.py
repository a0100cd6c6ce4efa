"""The tracker class for each kind of piece boundary."""

from millscan.pieces.belt_tracker import BeltTracker
from millscan.pieces.named_tracker import NamedPieceTracker, SingleFrameTracker
from millscan.pieces.tracker import PieceTracker

TRACKER_CLASS_BY_BOUNDARY: dict[str, type[PieceTracker]] = {
    "belt": BeltTracker,
    "folder": NamedPieceTracker,
    "pattern": NamedPieceTracker,
    "frame": SingleFrameTracker,
}
"""Keyed by the value of `pieces.by`."""
