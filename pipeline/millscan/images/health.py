"""Metrics, from a few sampled rows, that reveal a fading lamp, a dirty lens or a failed camera."""

import zlib
from typing import NamedTuple

import cv2
import numpy as np

from millscan.core.arrays import GrayImage
from millscan.core.parameters import declare_parameter
from millscan.images.cells import CELL_PX
from millscan.images.region import Region

_HEALTH_ROW_COUNT = declare_parameter("images.health_row_count", 4)
# The minimum standard deviation of a noise image, in gray levels.
_MIN_NOISE_STD = declare_parameter("images.min_noise_std", 10)
# In a noise image, the correlation between adjacent working pixels is below this.
_MAX_NOISE_CORRELATION = declare_parameter("images.max_noise_correlation", 0.15)


class ImageHealth(NamedTuple):
    """The image quality metrics of the metal in one frame.

    Attributes:
        brightness: The mean gray level.
        saturation: The fraction of pixels at 255.
        sharpness: The mean absolute difference between horizontally adjacent pixels, divided by
            `brightness`.
    """

    brightness: float
    saturation: float
    sharpness: float


def compute_frame_checksum(image: GrayImage) -> int:
    """Return the CRC-32 of about 16 rows of `image`, which is enough to distinguish frames."""
    row_step = max(1, len(image) // (4 * _HEALTH_ROW_COUNT))
    return zlib.crc32(image[row_step // 2 :: row_step].tobytes())


def measure_health(image: GrayImage, region: Region) -> ImageHealth | None:
    """Measure a working `image` within `region`. Return None if the sampled rows have no metal."""
    row_step = max(1, len(region.cell_mask) // _HEALTH_ROW_COUNT)
    first_row = row_step // 2
    rows = image[first_row * CELL_PX :: row_step * CELL_PX]
    mask = region.cell_mask[first_row::row_step].repeat(CELL_PX, axis=1)[:, : image.shape[1]]
    if rows.shape[1] < 2 or not cv2.countNonZero(mask):
        return None
    brightness = cv2.mean(rows, mask)[0]
    mean_gradient = cv2.mean(cv2.absdiff(rows[:, 1:], rows[:, :-1]), mask[:, 1:])[0]
    saturation = cv2.mean((rows == 255).view("u1"), mask)[0]
    return ImageHealth(brightness, saturation, mean_gradient / max(brightness, 1))


def is_noise(image: GrayImage) -> bool:
    """Return whether `image` has a high variance and almost no correlation between neighbors."""
    row_step = max(1, image.size // 8192)
    samples, lower_neighbors = image[:-1:row_step, :-1].astype(np.float32), image[1::row_step, :-1]
    if samples.size < 256 or samples.std() < _MIN_NOISE_STD:
        return False
    samples -= samples.mean()
    covariances = (
        np.mean(samples * neighbors) for neighbors in (lower_neighbors, image[:-1:row_step, 1:])
    )
    return all(
        abs(covariance) < _MAX_NOISE_CORRELATION * samples.var() for covariance in covariances
    )
