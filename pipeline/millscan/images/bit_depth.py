"""Inference of the number of significant bits in a 16-bit image.

A single frame can be ambiguous: a dark 16-bit frame has the same values as a bright 12-bit one.
The frames stored with it are therefore sampled too, and a frame that stays ambiguous is rejected.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import GrayImage
from millscan.core.errors import UnreadableError

_BIT_DEPTH_HINT = "Set `bit_depth` for the camera, or pass --bit-depth"


def compute_min_bit_depth(pixels: NDArray[np.uint16]) -> int:
    """Return the smallest bit depth (8, 10, 12, 14 or 16) that is consistent with `pixels`."""
    bit_depth = max(8, int(pixels.max()).bit_length() + 1 & ~1)
    if bit_depth == 16:
        return bit_depth
    # Values that were scaled up to 16 bits are multiples of a large quantization step.
    step = int(np.gcd.reduce(pixels.ravel()[:: max(1, pixels.size // 4093)]))
    is_upscaled = step % 256 == 0 or step % 257 == 0 or (bit_depth == 14 and step % 16 == 0)
    return 16 if is_upscaled else bit_depth


def infer_bit_depth(pixels: NDArray[np.uint16], get_sibling_bit_depth: Callable[[], int]) -> int:
    """Return the number of significant bits in a 16-bit image.

    Args:
        pixels: (H, W) image.
        get_sibling_bit_depth: Returns the bit depth of the images stored with this one. It is
            called only if `pixels` alone allow fewer than 16 bits.

    Raises:
        UnreadableError: The values suggest 12 bits, but the sibling images have 16.
    """
    min_bit_depth = compute_min_bit_depth(pixels)
    bit_depth = (
        min_bit_depth if min_bit_depth == 16 else max(min_bit_depth, get_sibling_bit_depth())
    )
    if min_bit_depth == 12 and bit_depth == 16:
        raise UnreadableError(
            "either a 12-bit picture, or a very dark one of the 16-bit pictures beside it. "
            f"{_BIT_DEPTH_HINT}"
        )
    return bit_depth


def to_8_bits(pixels: NDArray[Any], bit_depth: int) -> GrayImage:
    """Scale uint16 `pixels` from `bit_depth` significant bits to 8. Return uint8 ones unchanged.

    Raises:
        UnreadableError: The dtype is neither uint8 nor uint16, or a value exceeds `bit_depth` bits.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype != np.uint16:
        raise UnreadableError(f"its pixels are {pixels.dtype}. Save them as 8 or 16 bits, unsigned")
    if bit_depth < 16 and (max_value := int(pixels.max())) >> bit_depth:
        raise UnreadableError(
            f"it holds the value {max_value}, too large for {bit_depth} bits. {_BIT_DEPTH_HINT}"
        )
    return np.right_shift(
        pixels, bit_depth - 8, out=np.empty(pixels.shape, np.uint8), casting="unsafe"
    )
