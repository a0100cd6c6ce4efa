"""Discrimination of empty belt from underexposed metal, using the adjacent frames."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.images.spans import RowSpan
from millscan.images.tile_statistics import FEATURE_LEVEL, TILE_PX, TileStatistics

LAMP_FAILURE_REASON = "dark: far darker than the belt, as when the lamp fails"
DARK_METAL_REASON = "dark: the metal's edges still show, but it is too dark to inspect"
MIN_BELT_LEVEL = 8
"""The gray level below which a belt looks the same with the lamp on and off."""

_LAMP_OFF_LEVEL_FRACTION = 0.5  # of the belt's level beside the metal


def is_lamp_off(span: RowSpan, belt_levels: tuple[int, int]) -> bool:
    """Return whether a span is less than half as bright as the belt, on every side that can tell.

    Args:
        span: A span with no metal.
        belt_levels: The gray levels to the left and right of the latest metal. A side below
            `MIN_BELT_LEVEL` is ignored, and the result is False if both are.
    """
    level_pairs = zip(span.belt_levels, belt_levels, strict=True)
    is_side_dark = [
        level < _LAMP_OFF_LEVEL_FRACTION * baseline
        for level, baseline in level_pairs
        if baseline >= MIN_BELT_LEVEL
    ]
    return bool(is_side_dark) and all(is_side_dark)


def get_span_tile_levels(tiles: TileStatistics, span: RowSpan, shrink: int) -> NDArray[Any]:
    """Return the (rows, columns) gray levels of the tiles that lie entirely within a span's rows.

    Args:
        tiles: The frame's tile statistics. The levels are inverted if it is backlit.
        span: The rows, in source pixels.
        shrink: Source pixels per working pixel.
    """
    tile_size_px = TILE_PX * shrink
    levels = tiles.features[
        FEATURE_LEVEL, -(-span.top // tile_size_px) : span.bottom // tile_size_px
    ]
    return 255 - levels if tiles.is_backlit else levels


def has_visible_edges(levels: NDArray[Any], metal_edges_px: tuple[int, int], shrink: int) -> bool:
    """Return whether most tile rows are brighter just inside the metal's edges than just outside.

    An empty belt is uniform across those positions.

    Args:
        levels: (rows, columns) tile levels from `get_span_tile_levels`.
        metal_edges_px: The left and right edges, in source pixels. Only those in view are tested.
        shrink: Source pixels per working pixel.
    """
    left, right = (edge_px // (TILE_PX * shrink) for edge_px in metal_edges_px)
    last_column = levels.shape[1] - 1
    column_pairs = (
        [(left - 1, left + 1)] * (left > 0) + [(right + 1, right - 2)] * (right < last_column)
    )  # fmt: skip
    if not column_pairs or not len(levels) or right - left < 4 or right > last_column + 1:
        return False
    outside, inside = (levels[:, columns] for columns in zip(*column_pairs, strict=True))
    return bool(np.mean((inside > 1.3 * outside + 3).all(axis=1)) > 0.5)
