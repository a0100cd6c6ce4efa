"""A reference to one frame in an image or video file, and the limit on a frame's size."""

from dataclasses import dataclass

MAX_IMAGE_PIXELS = 400_000_000

FULL_RANGE_PGM_HEADER = b"P5\n# 16 bits\n"
"""The PGM header by which a recorded frame declares that it uses all 16 bits.

The maximum value in the header is not sufficient: many writers store 65535 for any bit depth.
"""


@dataclass(frozen=True, slots=True)
class ImagePage:
    """A reference to one frame in a file.

    Attributes:
        path: The path of the image or video file.
        index: The 0-based index of the frame within a multi-page TIFF or a video.
        page_count: The number of frames in the file.
        error_message: The reason why the frame is unreadable, if that is known before decoding.
        missing_frame_count: The number of frames that are missing immediately before this one,
            according to the video's timestamps.
        may_reference_missing_frame: Whether decoding this video frame may depend on a missing one.
    """

    path: str
    index: int = 0
    page_count: int = 1
    error_message: str | None = None
    missing_frame_count: int = 0
    may_reference_missing_frame: bool = False


def get_size_error_message(width: int, height: int) -> str | None:
    """Return an error message if `width` x `height` exceeds `MAX_IMAGE_PIXELS`, or else None."""
    if width * height <= MAX_IMAGE_PIXELS:
        return None
    return (
        f"{width} x {height} is past the limit of {MAX_IMAGE_PIXELS:,} pixels. Cut it into frames"
    )
