"""Network input crops, which are identical in training and inference, and detection thumbnails."""

import re

import cv2
import numpy as np
import simplejpeg
from pydantic import Field

from millscan.config.settings import SettingsModel
from millscan.core.arrays import BoxArray, GrayImage
from millscan.images.scale import shrink_image

_THUMBNAIL_MARGIN_PX = 24
_MAX_THUMBNAIL_PIXELS = 144 * 144
_JFIF_HEADER_BYTES = 20  # a comment segment must come after this header
_BOX_COMMENT_FORMAT = b"mark %d %d %d %d in %d x %d."
_BOX_COMMENT_PATTERN = re.compile(_BOX_COMMENT_FORMAT.replace(b"%d", rb"(\d+)"))


class CropSettings(SettingsModel):
    """The parameters that convert a box to a square crop, whose side is `size_px`."""

    size_px: int = Field(ge=16, le=1024)
    context: float = Field(
        default=0, ge=0, le=2, description="Margin on each side, as a fraction of the box size."
    )
    min_side_px: int = Field(
        default=1, ge=1, description="Minimum window side, so that a tiny box does not fill a crop."
    )
    max_aspect: float = Field(
        default=6, ge=1, description="Maximum aspect ratio. Thinner boxes are widened to it."
    )


def extract_crops(image: GrayImage, xyxy: BoxArray, settings: CropSettings) -> GrayImage:
    """Crop each box with its context, and resize it to a square regardless of its aspect ratio.

    Args:
        image: (H, W) image.
        xyxy: (N, 4) boxes, in pixels of `image`.
        settings: The crop size and the amount of context.

    Returns:
        A uint8 array of shape (N, size_px, size_px).
    """
    size = settings.size_px
    crops = np.empty((len(xyxy), size, size), np.uint8)
    for crop, (x0, y0, x1, y1) in zip(crops, xyxy.tolist(), strict=True):
        scale = 1 + 2 * settings.context
        min_side = max(settings.min_side_px, scale * max(x1 - x0, y1 - y0) / settings.max_aspect)
        rows = _compute_window(y0, y1, max(min_side, scale * (y1 - y0)), image.shape[0])
        columns = _compute_window(x0, x1, max(min_side, scale * (x1 - x0)), image.shape[1])
        patch = image[rows, columns]
        while min(patch.shape) >= 2 * size:
            patch = shrink_image(patch, 2)
        # INTER_AREA preserves thin lines that point sampling would skip, but it averages only when
        # neither axis is upscaled. Any upscaling is therefore done first.
        if min(patch.shape) < size:
            upscaled_size = (max(patch.shape[1], size), max(patch.shape[0], size))
            patch = np.asarray(cv2.resize(patch, upscaled_size, interpolation=cv2.INTER_LINEAR))
        cv2.resize(patch, (size, size), crop, interpolation=cv2.INTER_AREA)
    return crops


def extract_full_image_crop(image: GrayImage, settings: CropSettings) -> GrayImage:
    """Resize an `image` that is itself one sample to a square crop of side `settings.size_px`."""
    return extract_crops(image, np.array([[0, 0, *image.shape[::-1]]], np.int32), settings)[0]


def encode_thumbnail(image: GrayImage, box: list[int]) -> bytes:
    """Encode a box and its margin as a small JPEG, to be stored with the results.

    The JPEG comment records the position of the box, for `read_thumbnail_box`.

    Args:
        image: (H, W) working image.
        box: x0, y0, x1, y1 in pixels of `image`.
    """
    x0, y0, x1, y1 = box
    rows = _compute_window(y0, y1, y1 - y0 + 2 * _THUMBNAIL_MARGIN_PX, image.shape[0])
    columns = _compute_window(x0, x1, x1 - x0 + 2 * _THUMBNAIL_MARGIN_PX, image.shape[1])
    patch = image[rows, columns]
    left, top = columns.start, rows.start
    comment = _BOX_COMMENT_FORMAT % (x0 - left, y0 - top, x1 - left, y1 - top, *patch.shape[::-1])
    while patch.size > _MAX_THUMBNAIL_PIXELS:
        # Cropping to even dimensions avoids a padded copy, and costs at most one pixel of margin.
        height, width = (max(side & ~1, 1) for side in patch.shape)
        patch = shrink_image(patch[:height, :width], 2)
    pixels = np.ascontiguousarray(patch)[..., None]
    jpeg = simplejpeg.encode_jpeg(
        pixels, quality=85, colorspace="GRAY", colorsubsampling="Gray", fastdct=True
    )
    comment_segment = b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment
    return jpeg[:_JFIF_HEADER_BYTES] + comment_segment + jpeg[_JFIF_HEADER_BYTES:]


def read_thumbnail_box(thumbnail: bytes, box_size: tuple[float, float]) -> tuple[float, ...]:
    """Return a detection's x, y, width and height, as fractions of its thumbnail's size.

    Args:
        thumbnail: A JPEG from `encode_thumbnail`.
        box_size: The detection's width and height in working pixels. It is used only if
            `thumbnail` has no box comment, in which case the box is assumed to be centered.
    """
    margin, match = _THUMBNAIL_MARGIN_PX, _BOX_COMMENT_PATTERN.search(thumbnail, 0, 100)
    centered_layout = (
        margin,
        margin,
        *(side + margin for side in box_size),
        *(side + 2 * margin for side in box_size),
    )
    x0, y0, x1, y1, width, height = map(int, match.groups()) if match else centered_layout
    return x0 / width, y0 / height, (x1 - x0) / width, (y1 - y0) / height


def _compute_window(box_start: int, box_end: int, min_length: float, axis_length: int) -> slice:
    """Return a slice centered on the box, then shifted and clipped to fit within the axis."""
    length = min(max(round(min_length), box_end - box_start), axis_length)
    start = min(max((box_start + box_end - length) // 2, 0), axis_length - length)
    return slice(start, start + length)
