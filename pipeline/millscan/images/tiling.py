"""Splitting of one image axis into overlapping windows, for tiled inference."""

import math
from collections.abc import Iterator

import numpy as np

from millscan.core.parameters import declare_parameter

# A longer axis is split, which bounds a network's memory.
_MAX_WINDOW_PX = declare_parameter("images.max_window_px", 2048)
# The context that a window includes on each side of the range whose results it provides.
_HALO_PX = declare_parameter("images.halo_px", 256)


def split_with_fixed_stride(length: int) -> Iterator[tuple[int, int, tuple[int, int]]]:
    """Split an axis for a fully convolutional network. The windows may differ in size.

    Args:
        length: The size of the axis, in pixels.

    Yields:
        Each window's start and end, and the range relative to its start whose results are kept.
        These ranges cover the axis without overlap. The last may extend past `length`.
    """
    stride = _MAX_WINDOW_PX if length <= _MAX_WINDOW_PX else _MAX_WINDOW_PX - 2 * _HALO_PX
    for output_start in range(0, length, stride):
        start = max(output_start - _HALO_PX, 0)
        end = min(output_start + stride + _HALO_PX, length)
        yield start, end, (output_start - start, output_start - start + stride)


def split_evenly(length: int, window_size: int, max_stride: float) -> list[int]:
    """Split an axis for a network with a fixed input size, into the fewest evenly spaced windows.

    Args:
        length: The size of the axis.
        window_size: The size of each window, in the unit of `length`.
        max_stride: The maximum distance between the starts of adjacent windows.

    Returns:
        The windows' starts. The last window ends at `length`, unless it is longer than the axis.
    """
    last_start = max(length - window_size, 0)
    starts = np.linspace(0, last_start, math.ceil(last_start / max_stride) + 1)
    return list(map(int, starts.round()))
