"""Unpacking of monochrome GenICam PFNC (Pixel Format Naming Convention) and GigE Vision formats."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

BIT_DEPTH_BY_PIXEL_FORMAT = {
    **{f"Mono{bit_depth}": bit_depth for bit_depth in (8, 10, 12, 14, 16)},
    **{f"Mono{bit_depth}p": bit_depth for bit_depth in (10, 12, 14)},
    **{f"Mono{bit_depth}Packed": bit_depth for bit_depth in (10, 12)},
}


def unpack_pixels(
    payload: NDArray[np.uint8], pixel_format: str, width: int, row_count: int, padding_bytes: int
) -> NDArray[Any]:
    """Unpack a buffer into a new (row_count, width) image: uint8 for Mono8, otherwise uint16.

    Args:
        payload: (N,) bytes, starting at the first pixel. Bytes after the last row are ignored.
        pixel_format: A key of `BIT_DEPTH_BY_PIXEL_FORMAT`.
        width: The number of pixels per row.
        row_count: The number of rows to unpack.
        padding_bytes: The padding that follows each row.

    Raises:
        ValueError: `payload` contains fewer than `row_count` rows.
    """
    bit_depth = BIT_DEPTH_BY_PIXEL_FORMAT[pixel_format]
    storage_bits = (
        bit_depth
        if pixel_format.endswith("p")
        else 12
        if pixel_format.endswith("Packed")
        else 8 * math.ceil(bit_depth / 8)
    )
    # Without padding, a row may end within a byte, so the entire image is one run of pixels.
    run_count, run_length = (row_count, width) if padding_bytes else (1, row_count * width)
    run_bytes = math.ceil(run_length * storage_bits / 8)
    runs = payload[: run_count * (run_bytes + padding_bytes)].reshape(
        run_count, run_bytes + padding_bytes
    )[:, :run_bytes]
    if storage_bits in {8, 16}:
        return np.array(runs, order="C").view(f"<u{storage_bits // 8}").reshape(row_count, width)
    group_bytes = math.lcm(storage_bits, 8) // 8  # after which a pixel is byte-aligned again
    groups = np.pad(runs, ((0, 0), (0, -run_bytes % group_bytes))).reshape(-1, group_bytes)
    pixels = (_unpack_gige if pixel_format.endswith("Packed") else _unpack_lsb_first)(
        groups, bit_depth
    )
    return np.stack(pixels, axis=1).reshape(run_count, -1)[:, :run_length].reshape(row_count, width)


def _unpack_gige(groups: NDArray[np.uint8], bit_depth: int) -> list[Any]:
    """Unpack 3-byte groups: two pixels' high bytes around one byte with their low-order nibbles."""
    first_high, low_nibbles, second_high = groups.T.astype(np.uint16)
    low_mask = (1 << bit_depth - 8) - 1
    return [
        first_high << bit_depth - 8 | low_nibbles & low_mask,
        second_high << bit_depth - 8 | low_nibbles >> 4 & low_mask,
    ]


def _unpack_lsb_first(groups: NDArray[np.uint8], bit_depth: int) -> list[Any]:
    """Unpack groups whose pixels are contiguous, least significant bit first."""
    byte_columns, pixels = groups.T.astype(np.uint16), []
    for start_bit in range(0, 8 * len(byte_columns), bit_depth):
        values = byte_columns[start_bit // 8] >> start_bit % 8
        for byte_index in range(start_bit // 8 + 1, (start_bit + bit_depth - 1) // 8 + 1):
            values |= byte_columns[byte_index] << 8 * byte_index - start_bit
        pixels.append(values & (1 << bit_depth) - 1)
    return pixels
