"""Detection of partially written files, without decoding their pixels."""

import os
from pathlib import Path

from millscan.core.file_names import TIFF_SUFFIXES, VIDEO_SUFFIXES, get_suffix
from millscan.core.page import ImagePage
from millscan.images.listing import iter_pages
from millscan.images.pillow_adapter import get_pixel_layout, open_image


def is_file_complete(path: str) -> bool:
    """Return False if the image or video at `path` is provably truncated, or cannot be parsed.

    A multi-page file whose writer has paused between pages can still appear complete.
    """
    suffix = get_suffix(path)
    try:
        if suffix in TIFF_SUFFIXES | VIDEO_SUFFIXES:
            return not any(page.error_message for page in iter_pages(ImagePage(path)))
        with Path(path).open("rb") as file, open_image(file) as header:
            file_size = os.fstat(file.fileno()).st_size
            if header.format in {"BMP", "PPM"} and get_pixel_layout(header).codec in {"raw", "ppm"}:
                if header.format == "BMP":
                    file.seek(2)
                    return file_size >= int.from_bytes(file.read(4), "little")
                bytes_per_pixel = {"L": 1, "RGB": 3}.get(header.mode, 2)
                return file_size >= (
                    get_pixel_layout(header).offset + header.width * header.height * bytes_per_pixel
                )
            file.seek(max(file_size - 64, 0))
            trailer = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9"}.get(header.format or "", b"")
            return trailer in file.read()
    except OSError, ValueError, SyntaxError:
        return False
