"""The only use of Pillow's internals: its registry of formats, and its decoders' arguments."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

from PIL import Image, ImageFile, UnidentifiedImageError

_SIGNATURE_BYTES = 16


class PixelLayout(NamedTuple):
    """How a BMP, PGM or PPM file stores its pixels.

    Attributes:
        codec: `raw` for uncompressed rows, `ppm` for binary values with a non-default maximum,
            `ppm_plain` for text, or the name of a compression.
        offset: The byte offset of the pixel data.
        row_stride: The bytes per row of a `raw` file that declares them, or else None.
        row_step: -1 if the rows are stored from the bottom up, and otherwise 1.
        max_value: The declared white level of a `ppm` or `ppm_plain` file that has one.
    """

    codec: str
    offset: int
    row_stride: int | None = None
    row_step: int = 1
    max_value: int | None = None


@contextmanager
def open_image(file: BinaryIO, formats: Sequence[str] = ()) -> Iterator[ImageFile.ImageFile]:
    """Open an image as `Image.open` does, but without Pillow's process-wide limit on its size.

    Line-scan frames exceed that limit. Callers apply millscan's own before they decode any pixels.

    Args:
        file: A binary file, which stays open.
        formats: Pillow's names of the formats to try. By default, all registered formats.

    Raises:
        UnidentifiedImageError: The file is in none of these formats.
    """
    with _identify_image(file, formats) as image:
        yield image


def _identify_image(file: BinaryIO, formats: Sequence[str]) -> ImageFile.ImageFile:
    """Open `file` lazily as the first of `formats` that matches, or as any format if empty.

    Raises `UnidentifiedImageError` if none matches.
    """
    Image.preinit()
    signature = file.read(_SIGNATURE_BYTES)
    for format_name in formats or _list_all_formats():
        if format_name not in Image.OPEN:  # importing every plugin is slow, so it is deferred
            Image.init()
        create_image, accepts_signature = Image.OPEN[format_name]
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # format mismatch
            if accepts_signature is None or accepts_signature(signature) is True:
                file.seek(0)
                return create_image(file, "")
    raise UnidentifiedImageError("the format is not recognized")


def _list_all_formats() -> list[str]:
    """Import every Pillow plugin, and return the names of their formats."""
    Image.init()
    return Image.ID


def get_pixel_layout(image: ImageFile.ImageFile) -> PixelLayout:
    """Return the pixel layout of `image`, an opened BMP, PGM or PPM file."""
    codec, _, offset, arguments = image.tile[0]
    if not isinstance(arguments, tuple):
        return PixelLayout(codec, offset)
    if codec == "raw":
        return PixelLayout(codec, offset, row_stride=arguments[1], row_step=arguments[2])
    return PixelLayout(codec, offset, max_value=arguments[-1] if image.format == "PPM" else None)
