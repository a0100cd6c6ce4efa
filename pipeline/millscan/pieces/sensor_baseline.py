"""The part of a camera's baseline that is independent of the product.

Edge sharpness, the frame width and the hashes of recent frames are properties of the camera. They
are kept across pieces, products and frame sizes.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low

import numpy as np

from millscan.core.arrays import StoredArray
from millscan.images.spans import RowSpan
from millscan.images.tile_statistics import TileStatistics

CROPPED_FRAME_REASON = (
    "narrow: the frame has fewer columns than the camera's earlier frames, and the metal reaches "
    "its side"
)
MIN_SHARPNESS_RATIO = 0.3
"""The minimum edge sharpness, relative to the lower quartile of its baseline."""

_SAMPLED_PIECE_COUNT, _SAMPLED_FRAME_COUNT, _HASHED_FRAME_COUNT = 9, 3, 256
# If the baseline spans less than the first ratio, the second applies, relative to its minimum.
_MAX_STABLE_SHARPNESS_SPREAD, _MIN_STABLE_SHARPNESS_RATIO = 1.4, 0.6
# An edge in focus has a sharpness of 1 between two pixels, but 0.5 in the middle of one. Noise and
# texture lower that to this value, so a higher sharpness is no evidence of blur.
_MIN_FOCUSED_SHARPNESS = 0.42


@dataclass(slots=True)
class SensorState:
    """The persistent state of a `SensorBaseline`.

    Attributes:
        frame_width: The width of the widest frame so far, in source pixels. 0 before the first.
        piece_sharpness: The recipe's `shrink` and the edge sharpness, for each of the earliest
            pieces with a visible edge.
        frame_sharpness: The same for the current piece's first fault-free frames.
        frame_hashes: (N, 4) uint32 rows for the latest frames: the frame number, the checksum of
            the source image, the recipe's `shrink`, and the CRC-32 of the tile hashes.
    """

    frame_width: int = 0
    piece_sharpness: list[tuple[int, float]] = field(default_factory=list)
    frame_sharpness: list[tuple[int, float]] = field(default_factory=list)
    frame_hashes: StoredArray | None = None


class SensorBaseline:
    """A detector of defocus, repeated frames and cropped frames, for one camera.

    Args:
        state: The persistent state, which is updated in place.
        shrink: The current recipe's ratio of source pixels to working pixels.
    """

    def __init__(self, state: SensorState, shrink: int) -> None:
        self._state, self._shrink = state, shrink

    def detect_cropped_span(self, span: RowSpan, frame_width: int) -> bool:
        """Return whether the metal of `span` may continue in columns that its frame lacks.

        This also records `frame_width`, which is in source pixels.
        """
        self._state.frame_width = max(self._state.frame_width, frame_width)
        return frame_width < self._state.frame_width and (
            not span.left or span.right >= frame_width
        )

    def detect_repeated_frame(
        self, frame_number: int, checksum: int, tiles: TileStatistics
    ) -> bool:
        """Return whether a frame is identical to another recent frame, and store its hashes.

        Args:
            frame_number: Identifies the frame, so that a reinspected one does not match itself.
            checksum: Of a few source rows, which may all be black belt in two different frames.
            tiles: Their hashes cover the whole frame, but are comparable only at equal `shrink`.
        """
        entry = np.array(
            [[frame_number % 2**32, checksum, self._shrink, zlib.crc32(tiles.hashes.tobytes())]],
            np.uint32,
        )
        hashes = entry[:0] if self._state.frame_hashes is None else self._state.frame_hashes
        self._state.frame_hashes = np.concatenate([hashes[1 - _HASHED_FRAME_COUNT :], entry])
        number, _, shrink, tile_crc = entry[0].tolist()
        return any(
            other_number != number and (other_shrink != shrink or other_tile_crc == tile_crc)
            for other_number, _, other_shrink, other_tile_crc in hashes[
                hashes[:, 1] == checksum
            ].tolist()
        )

    def has_soft_edges(self, edge_sharpness: float) -> bool:
        """Return whether `edge_sharpness` is far below the camera's baseline. 0 means no edge."""
        samples = self._state.piece_sharpness or self._state.frame_sharpness
        if not (samples and edge_sharpness):
            return False
        # At a higher resolution, the same edge spreads over proportionally more pixels.
        references = sorted(value * min(self._shrink / shrink, 1) for shrink, value in samples)
        return edge_sharpness < MIN_SHARPNESS_RATIO * references[
            len(references) // 4
        ] or is_below_stable_sharpness(edge_sharpness, references)

    def add_frame_sample(self, edge_sharpness: float) -> None:
        """Record the `edge_sharpness` of a frame without a view fault."""
        if edge_sharpness and len(self._state.frame_sharpness) < _SAMPLED_FRAME_COUNT:
            self._state.frame_sharpness.append((self._shrink, edge_sharpness))

    def finalize_piece(self) -> None:
        """End the current piece, and add its sharpness to the baseline if that is not yet full."""
        state = self._state
        if state.frame_sharpness and len(state.piece_sharpness) < _SAMPLED_PIECE_COUNT:
            state.piece_sharpness.append(median_low(state.frame_sharpness))
        state.frame_sharpness = []


def is_below_stable_sharpness(edge_sharpness: float, references: Sequence[float]) -> bool:
    """Return whether the sorted `references` agree, and a nonzero `edge_sharpness` is far lower."""
    return (
        len(references) >= 2
        and references[-1] < _MAX_STABLE_SHARPNESS_SPREAD * references[0]
        and 0
        < edge_sharpness
        < min(_MIN_STABLE_SHARPNESS_RATIO * references[0], _MIN_FOCUSED_SHARPNESS)
    )
