"""Listing and decoding of the pages of a TIFF file, according to its tags."""

import logging
import math
import mmap
import operator
import os
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

import cv2
import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from millscan.core.errors import UnreadableError
from millscan.core.page import ImagePage, get_size_error_message
from millscan.images.bit_depth import compute_min_bit_depth
from millscan.images.layout import (
    DecodedPixels,
    apply_orientation,
    composite_on_black,
    decode_gray_jpeg,
)
from millscan.images.tifffile_adapter import (
    decode_strictly,
    get_described_shape,
    has_unreadable_next_page,
    read_page_at,
)

# tifffile logs the same corruption that this module reports.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_CHANNEL_COUNTS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_ALPHA_SAMPLE_TYPES = {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA}
_TRUNCATED_MESSAGE = "the page is cut short"
_MAX_PAGE_COUNT = 1_000_000


def list_pages(path: str) -> list[ImagePage]:
    """Return the full-resolution pages of the TIFF file at `path`, without thumbnails and masks.

    An unreadable page has an `error_message`. An error in the file as a whole adds a last page that
    has one, so the list is never empty.
    """
    pages: list[ImagePage] = []
    error_message = None
    try:
        with tifffile.TiffFile(path) as file:
            for index, page in enumerate(file.pages):
                header = page.aspage()
                if not (header.is_reduced or header.is_mask):
                    pages.append(ImagePage(path, index, error_message=_get_error_message(header)))
            declared_count, first_header = _get_declared_frame_count(file), file.pages.first
            if len(file.pages) == 1 and not first_header.is_final:
                declared_count = 1  # the file was re-saved, and its description is stale
            if len(file.pages) == 1 < declared_count and not pages[0].error_message:
                stored_count = (
                    file.filehandle.size - first_header.dataoffsets[0]
                ) // first_header.nbytes
                pages = [
                    ImagePage(path, index)
                    for index in range(min(declared_count, stored_count, _MAX_PAGE_COUNT))
                ]
            if _has_channel_axis(file):
                pages, error_message = (
                    [],
                    "its pages are channels, not frames. "
                    "Save one channel, or a stack with the axes TYX",
                )
            elif has_unreadable_next_page(file) or (pages and len(pages) < declared_count):
                error_message = "the TIFF file is cut short or damaged"
            elif not pages:
                error_message = "the TIFF file has only thumbnails as its pages"
    except MemoryError:
        raise
    except Exception as error:  # a corrupt header can raise almost any exception
        error_message = f"not a readable TIFF file ({error})"
    if error_message:
        pages.append(
            ImagePage(path, pages[-1].index + 1 if pages else 0, error_message=error_message)
        )
    return [replace(page, page_count=len(pages)) for page in pages]


def decode_tiff_page(page: ImagePage) -> DecodedPixels:
    """Decode `page` of a TIFF file, and return its grayscale pixels and declared white level.

    Raises:
        UnreadableError: The page is corrupt or too large, or its layout is unsupported.
        OSError: The file cannot be read.
    """
    try:
        with tifffile.TiffFile(page.path) as file:
            header, frame_offset = _find_page_header(file, page)
            if error_message := _get_error_message(header):
                raise UnreadableError(error_message)
            pixels, white_level = _to_grayscale(header, _read_samples(header, frame_offset))
            return apply_orientation(pixels, header.tags.valueof("Orientation", 1)), white_level
    except UnreadableError, MemoryError, OSError:
        raise
    except Exception as error:  # each codec has its own exception types
        raise UnreadableError(
            f"the page is damaged, or in a rare kind of TIFF ({error})"
        ) from error


def _get_error_message(header: Any) -> str | None:
    """Return why the page with this `header` cannot be decoded, or None if its tags are valid."""
    if size_error_message := get_size_error_message(header.imagewidth, header.imagelength):
        return size_error_message
    # Tags 273 and 279 are StripOffsets and StripByteCounts.
    has_offsets = {273, 279} <= {*header.tags.keys()} or header.is_tiled
    end_offset = max(
        map(operator.add, header.dataoffsets, header.databytecounts, strict=False), default=0
    )
    if not has_offsets or end_offset > header.parent.filehandle.size:
        return _TRUNCATED_MESSAGE
    if len(header.dataoffsets) < math.prod(header.chunked) or not all(header.databytecounts):
        return "parts of the page were never written"
    if header.dtype is None or header.dtype.kind not in "ub" or header.dtype.itemsize > 2:
        return f"its pixels are {header.dtype}. Save them as 8 or 16 bits, unsigned"
    channel_count = _CHANNEL_COUNTS.get(header.photometric, 0)
    is_jpeg = header.compression == COMPRESSION.JPEG
    if not channel_count or (header.photometric == PHOTOMETRIC.YCBCR and not is_jpeg):
        return (
            f"its colours are {getattr(header.photometric, 'name', 'unknown')}. "
            "Save it as grey or RGB"
        )
    allows_extra_sample = channel_count > 1 or bool(
        _ALPHA_SAMPLE_TYPES.intersection(header.extrasamples)
    )
    if (
        header.imagedepth > 1
        or not channel_count <= header.samplesperpixel <= channel_count + allows_extra_sample
    ):
        return "one page holds several pictures. Save a page for each"
    return None


def _has_channel_axis(file: Any) -> bool:
    """Return whether the pages of an OME or ImageJ `file` are channels and not frames.

    tifffile before 2026.11 saved a plain ImageJ stack as grayscale channels. Those count as frames.
    """
    if file.is_ome:
        return any("C" in series.axes for series in file.series)
    metadata = file.imagej_metadata or {}
    is_plain_stack = (
        metadata.get("channels") == metadata.get("images") and metadata.get("mode") == "grayscale"
    )
    return metadata.get("channels", 1) > 1 and not is_plain_stack


def _get_declared_frame_count(file: Any) -> int:
    """Return the frame count in the metadata. A large stack has one header for all frames."""
    if file.is_imagej:
        return int(file.imagej_metadata.get("images", 1))
    if file.is_stk:
        return int(file.stk_metadata["NumberPlanes"])
    first_header = file.pages.first
    if file.is_shaped and not first_header.is_reduced:
        shape = get_described_shape(first_header)
        return int(math.prod(shape) // first_header.size)
    return 1


def _find_page_header(file: Any, page: ImagePage) -> tuple[Any, int]:
    """Return the header of `page`, and the number of earlier frames that share that header."""
    if page.index:
        file_stat = os.fstat(file.filehandle.fileno())
        offsets = _read_header_offsets(page.path, file_stat.st_mtime_ns, file_stat.st_size)
        if len(offsets) > 1:
            return read_page_at(file, offsets[page.index], page.index), 0
    return file.pages.first, page.index


@lru_cache(maxsize=16)
def _read_header_offsets(path: str, *_cache_key: int) -> list[int]:
    """Return the byte offset of each page header.

    Cached because the headers form a linked list, so traversing it for every page takes quadratic
    time. `_cache_key` invalidates the entry when the file changes.
    """
    with tifffile.TiffFile(path) as file:
        return [page.offset for page in file.pages]


def _read_samples(header: Any, frame_offset: int) -> NDArray[Any]:
    """Return a frame as an (H, W, samples) array. A JPEG page is decoded to one gray sample."""
    file, shape = header.parent, (header.imagelength, header.imagewidth)
    if header.compression == COMPRESSION.JPEG:
        return _decode_jpeg_page(header)[: shape[0], : shape[1], None]
    if frame_offset:
        file.filehandle.seek(header.dataoffsets[0] + frame_offset * header.nbytes)
        samples = file.filehandle.read_array(file.byteorder + header.dtype.char, header.size)
    elif header.compression == COMPRESSION.LZW and _can_use_libtiff(header):
        # libtiff's LZW decoder is a third faster.
        mapped_file = mmap.mmap(file.filehandle.fileno(), 0, access=mmap.ACCESS_READ)
        samples = imagecodecs.tiff_decode(mapped_file, header.index)
    else:
        samples = decode_strictly(header)
    if header.planarconfig == tifffile.PLANARCONFIG.SEPARATE:
        return np.moveaxis(samples.reshape(-1, *shape), 0, -1)
    return np.asarray(samples.reshape(*shape, -1))


def _can_use_libtiff(header: Any) -> bool:
    """Return whether `imagecodecs.tiff_decode` returns this page's samples unconverted."""
    return header.bitspersample in {8, 16} and header.photometric in {
        PHOTOMETRIC.MINISBLACK,
        PHOTOMETRIC.RGB,
    }


def _decode_jpeg_page(header: Any) -> NDArray[np.uint8]:
    """Decode a JPEG-compressed page strictly. tifffile's own decoder conceals corruption."""
    if header.shaped[0] > 1 or header.samplesperpixel not in {1, 3}:
        raise ValueError("JPEG that is neither plain grey nor plain colour")
    tables, handle = header.jpegtables, header.parent.filehandle
    segments = [
        decode_gray_jpeg(tables[:-2] + data[2:] if tables else data)
        for data, _ in handle.read_segments(header.dataoffsets, header.databytecounts, sort=False)
    ]
    segments_per_row = -(-header.imagewidth // header.tilewidth) if header.is_tiled else 1
    image = np.block(
        [segments[i : i + segments_per_row] for i in range(0, len(segments), segments_per_row)]
    )
    if image.shape[0] < header.imagelength or image.shape[1] < header.imagewidth:
        raise ValueError("it holds fewer pixels than it states")
    return image


def _to_grayscale(header: Any, samples: NDArray[Any]) -> DecodedPixels:
    """Convert (H, W, C) TIFF `samples` to (gray image, declared white level or None).

    Handles palette, min-is-white, CMYK, RGB and alpha. Raises `UnreadableError` for a 16-bit
    min-is-white image whose range is ambiguous.
    """
    samples = samples.view(np.uint8) if samples.dtype == bool else samples
    full_scale, photometric = (1 << header.bitspersample) - 1, header.photometric
    image, white_level = samples[..., 0], _get_declared_white_level(header, samples, full_scale)
    if photometric == PHOTOMETRIC.PALETTE:
        palette = header.colormap.T >> (8 if header.colormap.max() > 0xFF else 0)
        image, white_level = _compute_luma(palette[None].astype(np.uint8))[0][image], None
    elif photometric == PHOTOMETRIC.MINISWHITE:
        if not white_level and full_scale == 0xFFFF and compute_min_bit_depth(image) < 16:
            raise UnreadableError(
                "0 is its white, but its black is not stated. Save it with 0 as black"
            )
        image = (white_level or full_scale) - image
    elif photometric == PHOTOMETRIC.SEPARATED:
        image = cv2.multiply(
            full_scale - _compute_luma(samples), full_scale - samples[..., 3], scale=1 / full_scale
        )
    elif samples.shape[2] >= 3:
        image = _compute_luma(samples)
    if EXTRASAMPLE.UNASSALPHA in header.extrasamples:  # associated alpha is premultiplied
        image = composite_on_black(np.ascontiguousarray(image), samples[..., -1], full_scale)
    return image, white_level


def _compute_luma(samples: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(cv2.cvtColor(np.ascontiguousarray(samples[..., :3]), cv2.COLOR_RGB2GRAY))


def _get_declared_white_level(header: Any, samples: NDArray[Any], full_scale: int) -> int | None:
    """Return the white level that the tags declare, or None for a default of 8 or 16 bits.

    Some writers set `MaxSampleValue` to the image's own maximum, so only 2**n - 1 is accepted.
    """
    white_level = int(np.max(header.tags.valueof("MaxSampleValue", full_scale)))
    if ome_match := re.search(r'SignificantBits="(\d\d?)"', header.parent.pages.first.description):
        white_level = min(white_level, (1 << int(ome_match[1])) - 1)
    if (
        0xFF <= white_level < full_scale
        and not white_level & (white_level + 1)
        and samples.max() <= white_level
    ):
        return white_level
    return None if full_scale in {0xFF, 0xFFFF} else full_scale
