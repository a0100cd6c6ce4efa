"""Downscaling of a source frame to the working image that all later steps use."""

from typing import cast

import cv2
import numpy as np

from millscan.core.arrays import BoxArray, GrayImage


def shrink_image(image: GrayImage, factor: int) -> GrayImage:
    """Downscale `image` into a new array by averaging blocks of `factor` x `factor` pixels.

    The last row and column are replicated to fill partial blocks, so no pixel is dropped.
    """
    if factor == 1:
        return np.array(image, order="C")
    height, width = image.shape
    if height % factor or width % factor:
        border = (0, -height % factor, 0, -width % factor)
        image = cast(GrayImage, cv2.copyMakeBorder(image, *border, cv2.BORDER_REPLICATE))
    elif image.strides[0] < 0:
        # A bottom-up BMP. Flipping after downscaling is cheaper than flipping before.
        return cast(GrayImage, cv2.flip(shrink_image(image[::-1], factor), 0))
    if factor % 4 == 0:
        return shrink_image(shrink_image(image, 2), factor // 2)  # OpenCV vectorizes only 2x
    size = (image.shape[1] // factor, image.shape[0] // factor)
    return cast(GrayImage, cv2.resize(image, size, interpolation=cv2.INTER_AREA))


def shrink_boxes(xyxy: BoxArray, factor: int) -> BoxArray:
    """Downscale the (N, 4) boxes in `xyxy` by `factor`, rounding outward."""
    return np.hstack([xyxy[:, :2] // factor, -(-xyxy[:, 2:] // factor)])
