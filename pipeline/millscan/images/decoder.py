"""Decoding of one page of an image file to 8-bit or 16-bit grayscale pixels."""

from contextlib import suppress
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from millscan.core.errors import UnreadableError
from millscan.core.file_names import TIFF_SUFFIXES, get_suffix
from millscan.core.page import FULL_RANGE_PGM_HEADER, ImagePage, get_size_error_message
from millscan.images.layout import (
    DecodedPixels,
    apply_orientation,
    composite_on_black,
    decode_gray_jpeg,
)
from millscan.images.pillow_adapter import get_pixel_layout, open_image

_SUPPORTED_FORMATS = ("BMP", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MAX_RAW_HEADER_BYTES = 2048
_MIN_FAST_PNG_PIXELS = 1 << 18  # a smaller PNG does not amortize loading the compiled decoder
_IMREAD_FLAGS = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_ANYDEPTH
_MULTI_PAGE_MESSAGE = "it has several pages. Save them as a .tif file or a video"


def decode_page(page: ImagePage) -> DecodedPixels:
    """Decode `page` of an image file, and return its grayscale pixels and declared white level.

    Raises:
        UnreadableError: The page is missing, corrupt or too large, or its layout is unsupported.
    """
    if page.error_message:
        raise UnreadableError(page.error_message)
    try:
        if get_suffix(page.path) in TIFF_SUFFIXES:
            return _decode_tiff_page(page)
        if (raw_pixels := _read_raw_pixels(page.path)) is not None:
            return raw_pixels, None
        with Path(page.path).open("rb") as file, open_image(file, _SUPPORTED_FORMATS) as header:
            if size_error_message := get_size_error_message(*header.size):
                raise UnreadableError(size_error_message)
            if header.format != "MPO" and getattr(header, "is_animated", False):
                raise UnreadableError(_MULTI_PAGE_MESSAGE)
            if header.format == "TIFF":
                return _decode_tiff_page(page)
            data = np.fromfile(page.path, np.uint8)
            white_level = _read_pnm_white_level(header, data) if header.format == "PPM" else None
            return _decode_pixels(header, data), white_level
    except UnidentifiedImageError as error:
        raise UnreadableError("the file is empty, or is not an image") from error
    except (OSError, ValueError, SyntaxError, cv2.error) as error:
        if isinstance(error, cv2.error) and error.code == cv2.Error.StsNoMem:
            raise MemoryError from error
        reason = getattr(error, "strerror", None) or f"the image is cut short or damaged ({error})"
        raise UnreadableError(reason) from error


def _read_raw_pixels(path: str) -> NDArray[np.uint8] | None:
    """Read an uncompressed 8-bit grayscale BMP or PGM directly. Return None for any other file."""
    if get_suffix(path) not in {".bmp", ".dib", ".pgm"}:
        return None
    with Path(path).open("rb", buffering=0) as file:
        prefix = file.read(_MAX_RAW_HEADER_BYTES)
        is_bmp = prefix.startswith(b"BM")
        layout = _parse_raw_layout(
            prefix[: int.from_bytes(prefix[10:14], "little")] if is_bmp else prefix
        )
        if layout is None:
            return None
        offset, row_stride, row_step, width, height = layout
        file.seek(offset)
        rows = np.empty((height, row_stride), np.uint8)
        if file.readinto(rows.data) != rows.size:
            raise UnreadableError("the image is cut short")
        if not is_bmp and file.read(2) == b"P5":
            raise UnreadableError(_MULTI_PAGE_MESSAGE)
    return rows[::row_step, :width]


@lru_cache(maxsize=64)
def _parse_raw_layout(header_bytes: bytes) -> tuple[int, int, int, int, int] | None:
    """Return the offset, row stride, row step, width and height, or None unless raw grayscale.

    Cached because a camera's files share one header, and parsing its palette takes as long as
    reading the pixels.
    """
    with (
        suppress(OSError, ValueError, SyntaxError),
        open_image(BytesIO(header_bytes), ("BMP", "PPM")) as header,
    ):
        layout = get_pixel_layout(header)
        row_stride = header.width if layout.row_stride is None else layout.row_stride
        is_raw_gray = (
            header.mode == "L"
            and layout.codec == "raw"
            and not get_size_error_message(*header.size)
        )
        if is_raw_gray and row_stride >= header.width:
            return layout.offset, row_stride, layout.row_step, *header.size
    return None


def _decode_tiff_page(page: ImagePage) -> DecodedPixels:
    from millscan.images import tiff

    return tiff.decode_tiff_page(page)


def _decode_pixels(header: ImageFile.ImageFile, data: NDArray[np.uint8]) -> NDArray[Any]:
    """Decode the file bytes `data` to grayscale, with transparent pixels composited on black.

    Applies the EXIF orientation, except on the fast path for large gray PNGs. Raises
    `UnreadableError` for a truncated or damaged file.
    """
    if header.format in {"JPEG", "MPO"}:
        return _apply_exif_orientation(decode_gray_jpeg(data), header)
    if header.format == "PNG" and header.width * header.height >= _MIN_FAST_PNG_PIXELS:
        from millscan.images.png import decode_gray_png

        if (png_pixels := decode_gray_png(data)) is not None:
            return png_pixels
    # Only IMREAD_UNCHANGED preserves transparency, and it ignores the EXIF orientation.
    has_transparency = header.has_transparency_data
    pixels = cv2.imdecode(data, cv2.IMREAD_UNCHANGED if has_transparency else _IMREAD_FLAGS)
    if pixels is None:
        # imdecode also returns None when out of memory. This then raises MemoryError.
        np.empty((header.height, header.width), np.uint16)
        raise UnreadableError("the image is cut short or damaged")
    if not has_transparency:
        return pixels
    if pixels.ndim == 2:  # one gray level is transparent
        return _apply_exif_orientation(pixels * (pixels != header.info["transparency"]), header)
    image = cv2.cvtColor(pixels, cv2.COLOR_BGRA2GRAY)
    if pixels.shape[2] == 4:
        image = composite_on_black(image, pixels[..., 3], np.iinfo(str(pixels.dtype)).max)
    return _apply_exif_orientation(image, header)


def _apply_exif_orientation(pixels: NDArray[Any], header: ImageFile.ImageFile) -> NDArray[Any]:
    exif = header.getexif() if "exif" in header.info else Image.Exif()
    return apply_orientation(pixels, exif.get(ExifTags.Base.Orientation, 1))


def _read_pnm_white_level(header: ImageFile.ImageFile, data: NDArray[np.uint8]) -> int | None:
    """Return a PGM or PPM file's declared white level, unless it is a default or OpenCV applies it.

    Raises:
        UnreadableError: A second image follows the first.
    """
    codec, offset, *_, max_value = get_pixel_layout(header)
    default_white_level = 0xFF if header.mode in {"1", "L", "RGB"} else 0xFFFF
    white_level = max_value or default_white_level
    end = offset + (
        header.width * header.height * len(header.getbands()) * (1 + (white_level > 0xFF))
    )
    if codec != "ppm_plain" and data[end : end + 2].tobytes() in {b"P5", b"P6"}:
        raise UnreadableError(_MULTI_PAGE_MESSAGE)
    if data[: len(FULL_RANGE_PGM_HEADER)].tobytes() == FULL_RANGE_PGM_HEADER:
        return 0xFFFF
    return (
        None
        if white_level in {0xFF, 0xFFFF} or (white_level < 0xFF and codec == "ppm_plain")
        else white_level
    )
