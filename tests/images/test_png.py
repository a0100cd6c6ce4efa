import struct
import zlib

import cv2
import numpy as np
import pytest

from millscan.core.errors import UnreadableError
from millscan.images.png import decode_gray_png
from millscan.images.reader import read_image


def encode_chunk(chunk_type, content=b""):
    body = chunk_type + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


def create_png(bit_depth=8, side_px=512, row_count=None, extra_chunks=b"", filter_type_count=5):
    """Return a square PNG of random bytes and filter types, which is valid by default."""
    rng = np.random.default_rng(bit_depth)
    scanlines = rng.integers(0, 256, (row_count or side_px, 1 + side_px * bit_depth // 8), np.uint8)
    scanlines[:, 0] = rng.integers(0, filter_type_count, len(scanlines))
    stream = zlib.compress(scanlines.tobytes(), 1)
    idat_chunks = b"".join(
        encode_chunk(b"IDAT", stream[i : i + 8192]) for i in range(0, len(stream), 8192)
    )
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", side_px, side_px, bit_depth, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + extra_chunks + idat_chunks + encode_chunk(b"IEND")


@pytest.mark.parametrize("bit_depth", [8, 16])
@pytest.mark.parametrize("side_px", [1, 37, 512])
def test_decoded_pixels_match_libpng(bit_depth, side_px):
    data = np.frombuffer(create_png(bit_depth, side_px), np.uint8)
    assert np.array_equal(decode_gray_png(data), cv2.imdecode(data, cv2.IMREAD_UNCHANGED))


@pytest.mark.parametrize(
    "data",
    [
        create_png(4),
        create_png(extra_chunks=encode_chunk(b"tRNS", b"\0\7")),
        create_png(row_count=513),
    ],
    ids=len,
)
def test_unsupported_png_returns_none_for_libpng_fallback(data):
    assert decode_gray_png(np.frombuffer(data, np.uint8)) is None


def test_corrupt_png_is_unreadable(tmp_path):
    valid_png = create_png()
    bit_flipped_png = valid_png[:5000] + bytes([valid_png[5000] ^ 1]) + valid_png[5001:]
    for data in (
        valid_png[: len(valid_png) // 2],
        bit_flipped_png,
        create_png(row_count=511),
        create_png(filter_type_count=6),
    ):
        (tmp_path / "a.png").write_bytes(data)
        with pytest.raises(UnreadableError):
            read_image(tmp_path / "a.png")
