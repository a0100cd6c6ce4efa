"""A decoder, twice as fast as libpng, for the simple grayscale PNG files that cameras write."""

import struct
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import GrayImage, jit_compile

_SIGNATURE_BYTES = 8
# IHDR is parsed separately, and the others do not affect the pixel values.
_SKIPPED_CHUNK_TYPES = {b"IHDR", b"pHYs", b"tIME", b"tEXt"}
_FILTER_NONE, _FILTER_SUB, _FILTER_UP, _FILTER_AVERAGE, _FILTER_PAETH = range(5)


def decode_gray_png(data: GrayImage) -> NDArray[Any] | None:
    """Decode a non-interlaced 8-bit or 16-bit grayscale PNG.

    Args:
        data: The bytes of the file, as a 1-D uint8 array.

    Returns:
        (H, W) uint8 or uint16 pixels. None if the file is corrupt, has another layout, or has a
        chunk that may affect its pixels. The caller then falls back to libpng.
    """
    width, height, bit_depth, *format_fields = struct.unpack_from(">IIBBBBB", data.data, 16)
    if (
        bit_depth not in {8, 16}
        or any(format_fields)
        or not (stream := _read_idat_stream(data.data))
    ):
        return None
    scanlines = np.empty((height, 1 + width * bit_depth // 8), np.uint8)
    try:  # this verifies the zlib stream's checksum
        decoded_size = len(imagecodecs.deflate_decode(stream, out=scanlines.reshape(-1).data))
    except imagecodecs.DeflateError:
        return None
    if decoded_size != scanlines.size or scanlines[:, 0].max() > _FILTER_PAETH:
        return None
    pixels = _unfilter_scanlines(scanlines, bit_depth // 8)
    return pixels if bit_depth == 8 else pixels.view(">u2").astype(np.uint16)


def _read_idat_stream(data: memoryview) -> bytes | None:
    """Concatenate the IDAT chunks. Return None if a chunk is unsupported or IEND is missing."""
    idat_chunks, offset = [], _SIGNATURE_BYTES
    while offset + 12 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        if chunk_type == b"IDAT":
            idat_chunks.append(data[offset + 8 : offset + 8 + length])
        elif chunk_type not in _SKIPPED_CHUNK_TYPES:
            return b"".join(idat_chunks) if chunk_type == b"IEND" else None
        offset += length + 12
    return None


@jit_compile
def _unfilter_scanlines(scanlines: GrayImage, bytes_per_pixel: int) -> GrayImage:
    """Reverse each scanline's prediction filter, whose type is the scanline's first byte."""
    row_bytes = scanlines.shape[1] - 1
    pixels, previous_row = (
        np.empty((len(scanlines), row_bytes), np.uint8),
        np.zeros(row_bytes, np.uint8),
    )
    for y in range(len(scanlines)):
        filter_type, residuals, row = scanlines[y, 0], scanlines[y, 1:], pixels[y]
        if filter_type in (_FILTER_NONE, _FILTER_UP):
            for x in range(row_bytes):
                row[x] = residuals[x] + previous_row[x] * (filter_type == _FILTER_UP)
        else:
            for byte_index in range(bytes_per_pixel):
                _unfilter_byte_plane(
                    filter_type,
                    residuals[byte_index::bytes_per_pixel],
                    previous_row[byte_index::bytes_per_pixel],
                    row[byte_index::bytes_per_pixel],
                )
        previous_row = row
    return pixels


@jit_compile
def _unfilter_byte_plane(filter_type: int, residuals: Any, previous_row: Any, row: Any) -> None:
    """Reverse a filter that depends on the left neighbor, for one byte of each pixel in `row`."""
    left = upper_left = 0
    if filter_type == _FILTER_SUB:
        for x in range(len(row)):
            row[x] = left = left + residuals[x]
        return
    for x in range(len(row)):
        up = previous_row[x] + 0  # promotes it to a signed integer
        prediction = (left + up) >> 1
        if filter_type == _FILTER_PAETH:
            left_distance, up_distance = abs(up - upper_left), abs(left - upper_left)
            upper_left_distance = abs(left + up - 2 * upper_left)
            prediction = up if up_distance <= upper_left_distance else upper_left
            prediction = (
                left if left_distance <= min(up_distance, upper_left_distance) else prediction
            )
        left, upper_left = (residuals[x] + prediction) & 0xFF, up
        row[x] = left
