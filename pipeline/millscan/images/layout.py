"""Color, transparency and orientation handling that the image format decoders share."""

from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

DecodedPixels = tuple[NDArray[Any], int | None]
"""Upright (H, W) grayscale pixels, and the white level if the file declares one."""

# By EXIF orientation: whether to transpose, then the row step and the column step.
_ORIENTATION_TRANSFORMS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def apply_orientation(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return (H, W) `pixels` upright, given their EXIF or TIFF `orientation` (1 to 8)."""
    is_transposed, row_step, column_step = _ORIENTATION_TRANSFORMS.get(orientation, (False, 1, 1))
    return np.ascontiguousarray((pixels.T if is_transposed else pixels)[::row_step, ::column_step])


def composite_on_black(image: NDArray[Any], alpha: NDArray[Any], max_alpha: int) -> NDArray[Any]:
    """Composite an image on black, so that transparent areas are treated as surround.

    Args:
        image: (H, W) grayscale pixels.
        alpha: (H, W) alpha channel. It is ignored if it is all zeros, because frame grabbers pad
            each pixel with a zero byte.
        max_alpha: The value of `alpha` that means fully opaque.
    """
    if alpha.min() == max_alpha or not alpha.any():
        return image
    return np.asarray(cv2.multiply(image, np.ascontiguousarray(alpha), scale=1 / max_alpha))


def decode_gray_jpeg(data: Any) -> NDArray[np.uint8]:
    """Decode the JPEG in the buffer `data` to (H, W) grayscale pixels.

    Raises:
        ValueError: The JPEG is corrupt. Other decoders fill in the corrupt area, which would then
            pass as clean metal.
    """
    return np.asarray(simplejpeg.decode_jpeg(data, "GRAY", strict=True)[..., 0])
