"""Reading of any image or video page as 8-bit grayscale."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from millscan.core.arrays import GrayImage
from millscan.core.errors import UnreadableError
from millscan.core.file_names import IMAGE_SUFFIXES, VIDEO_SUFFIXES, get_suffix
from millscan.core.page import ImagePage
from millscan.images import decoder
from millscan.images.bit_depth import compute_min_bit_depth, infer_bit_depth, to_8_bits
from millscan.images.layout import DecodedPixels
from millscan.images.listing import iter_pages, walk_frame_files

if TYPE_CHECKING:
    from millscan.images.video import VideoCursor

_BIT_DEPTH_SAMPLE_COUNT = 12  # the approximate number of frames read to resolve a bit depth


@dataclass(frozen=True, slots=True, eq=False)
class DecodedImage:
    """A page that has been converted to 8-bit grayscale.

    Attributes:
        pixels: (H, W) uint8 image.
        bit_depth: The number of significant bits per pixel in the source.
        is_depth_inferred: Whether a bit depth below 16 was inferred from the pixel values alone.
    """

    pixels: GrayImage
    bit_depth: int
    is_depth_inferred: bool = False


class ImageReader:
    """A reader that keeps videos open between reads and caches each directory's bit depth."""

    def __init__(self) -> None:
        self._video_cursors: dict[str, VideoCursor] = {}
        self._get_bit_depths = lru_cache(maxsize=256)(_infer_bit_depths_by_width)

    def read_page(self, page: ImagePage, bit_depth: int | None = None) -> DecodedImage:
        """Decode a page and convert it to 8-bit grayscale.

        Args:
            page: A page of an image file, or a frame of a video.
            bit_depth: The number of significant bits in a 16-bit page that declares no white level.
                None infers it from the page and the frames stored with it.

        Raises:
            UnreadableError: The page is missing, corrupt or unsupported, its bit depth is
                ambiguous, or a value exceeds `bit_depth` bits.
        """
        pixels, white_level = self._decode_page(page)
        # No right shift maps such a white level to 255.
        if white_level and (white_level < 0xFF or white_level & (white_level + 1)):
            return DecodedImage(
                np.asarray(cv2.convertScaleAbs(pixels, alpha=0xFF / white_level), np.uint8),
                max(white_level.bit_length(), 8),
            )
        if pixels.dtype != np.uint16:
            bit_depth = 8
        elif white_level:
            bit_depth = white_level.bit_length()
        elif bit_depth is None:
            container_path = page.path if page.page_count > 1 else str(Path(page.path).parent)
            width = pixels.shape[1]
            bit_depth = infer_bit_depth(
                pixels, lambda: self._get_bit_depths(container_path).get(width, 8)
            )
            return DecodedImage(
                to_8_bits(pixels, bit_depth), bit_depth, is_depth_inferred=bit_depth < 16
            )
        return DecodedImage(to_8_bits(pixels, bit_depth), bit_depth)

    def read_first_image(self, path: str | Path, bit_depth: int | None = None) -> GrayImage:
        """Return the first page's pixels from `path`. `bit_depth` is as in `read_page`."""
        return self.read_page(next(iter_pages(ImagePage(str(path)))), bit_depth).pixels

    def _decode_page(self, page: ImagePage) -> DecodedPixels:
        """Decode an image page or video frame. A video's cursor is cached until its last frame."""
        if get_suffix(page.path) not in VIDEO_SUFFIXES:
            return decoder.decode_page(page)
        from millscan.images.video import VideoCursor

        cursor = self._video_cursors.pop(page.path, None)
        if cursor is None or cursor.next_frame_index > page.index:
            cursor = VideoCursor(page.path)
        if page.index + 1 < page.page_count:
            self._video_cursors[page.path] = cursor
        if page.error_message:
            raise UnreadableError(page.error_message)
        return cursor.read_frame(page.index)


def read_image(path: str | Path, bit_depth: int | None = None) -> GrayImage:
    """Return the first frame of a file as an (H, W) uint8 grayscale image.

    Args:
        path: An image or video file.
        bit_depth: The number of significant bits in a 16-bit file. None infers it.

    Raises:
        UnreadableError: The frame cannot be decoded, or its bit depth is ambiguous or exceeded.
    """
    return ImageReader().read_first_image(path, bit_depth)


def _infer_bit_depths_by_width(container_path: str) -> dict[int, int]:
    """Return the maximum bit depth among frames sampled from a multi-page file or a directory.

    The result is keyed by image width, as a proxy for the camera.
    """
    reader = ImageReader()
    bit_depths: dict[int, int] = {}
    for page in _sample_pages(Path(container_path)):
        with suppress(UnreadableError):
            pixels, white_level = reader._decode_page(page)
            if pixels.dtype == np.uint16 and not white_level:
                width = pixels.shape[1]
                bit_depths[width] = max(bit_depths.get(width, 8), compute_min_bit_depth(pixels))
    return bit_depths


def _sample_pages(container_path: Path) -> Iterator[ImagePage]:
    """Return evenly spaced pages from which to infer the bit depth.

    For a directory, these are the first pages of the images directly in it. For a file, they come
    from its first `20 * _BIT_DEPTH_SAMPLE_COUNT` pages.
    """
    if not container_path.is_dir():
        return iter(
            _sample_evenly(
                list(
                    islice(iter_pages(ImagePage(str(container_path))), 20 * _BIT_DEPTH_SAMPLE_COUNT)
                )
            )
        )
    files = takewhile(
        lambda file: Path(file.path).parent == container_path,
        walk_frame_files(container_path, suffixes=IMAGE_SUFFIXES),
    )
    return (next(iter_pages(file)) for file in _sample_evenly(list(files)))


def _sample_evenly[T](items: list[T]) -> list[T]:
    """Return every nth item, with n chosen to keep at least `_BIT_DEPTH_SAMPLE_COUNT`, or all."""
    return items[:: max(1, len(items) // _BIT_DEPTH_SAMPLE_COUNT)]
