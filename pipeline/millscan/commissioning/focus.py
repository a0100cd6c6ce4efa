"""Measurement of focus from the texture in a single image, without a baseline.

The second-order structure function is the variance of `I(x - lag) - 2 I(x) + I(x + lag)`. Sensor
noise adds the same amount at every lag, so it cancels in a difference between two lags. In a sharp
image the function rises most at the shortest lags, whereas defocus makes it rise as `lag**4`.
"""

import numpy as np

from millscan.core.arrays import FloatArray, GrayImage

MIN_TEXTURE_SHARPNESS = 0.045
"""The result of `measure_texture_sharpness` for a step edge with a Gaussian sigma of 1.8 px."""

_LAGS_PX = (1, 2, 6)
_BAND_ROWS = 128  # bands are measured separately, so that a piece's head or tail is not diluted
# A smaller rise, as a fraction of the variance at lag 1, may be sampling error.
_MIN_SIGNIFICANT_RISE = 0.15
# A smaller rise, in squared gray levels, may be sensor noise that compression has correlated.
_MIN_ABSOLUTE_RISE = 1.0


def measure_texture_sharpness(image: GrayImage) -> float:
    """Return the structure function's rise from lag 1 to 2, as a fraction of that from 1 to 6.

    Args:
        image: (H, W) gray levels.

    Returns:
        The maximum over both axes and over bands of rows, from 0 to 1. It is 0 if no detail is
        distinguishable from sensor noise.
    """
    sharpness = 0.0
    for band in np.array_split(image.astype(np.float32), max(len(image) // _BAND_ROWS, 1)):
        for lines in (band, band.T) if min(band.shape) > 2 * _LAGS_PX[-1] else ():
            noise, fine, coarse = (_compute_structure_function(lines, lag) for lag in _LAGS_PX)
            if fine - noise > max(_MIN_SIGNIFICANT_RISE * noise, _MIN_ABSOLUTE_RISE):
                sharpness = max(sharpness, (fine - noise) / (max(coarse, fine) - noise))
    return sharpness


def _compute_structure_function(lines: FloatArray, lag: int) -> float:
    """Return the structure function along the first axis, scaled to equal white noise's variance."""
    return float(np.square(lines[: -2 * lag] - 2 * lines[lag:-lag] + lines[2 * lag :]).mean()) / 6
