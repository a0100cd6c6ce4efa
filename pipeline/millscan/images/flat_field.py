"""Flat-field correction for illumination and sensor response that vary across the line."""

from typing import cast

import cv2
import numpy as np

from millscan.core.arrays import GrayImage
from millscan.core.errors import UnreadableError
from millscan.core.parameters import declare_parameter

# As a fraction of the bright columns' level. Darker columns show the belt, and keep a gain of 1.
_MIN_LIT_FRACTION = declare_parameter("images.min_lit_fraction", 0.3)


class FlatField:
    """A per-column gain that compensates for non-uniform illumination.

    Args:
        reference_image: (H, W) image of uniform, defect-free metal. Its column medians are the
            illumination profile.
    """

    def __init__(self, reference_image: GrayImage) -> None:
        profile = np.median(reference_image, axis=0).clip(1)
        is_lit = profile >= _MIN_LIT_FRACTION * np.quantile(profile, 0.9)
        self._gain = np.where(is_lit, np.median(profile[is_lit]) / profile, 1).astype(np.float32)

    def correct_image(self, image: GrayImage) -> GrayImage:
        """Return a copy of `image` with each column scaled so that uniform metal has one level.

        Raises:
            UnreadableError: `image` and the reference image differ in width.
        """
        if image.shape[1] != len(self._gain):
            raise UnreadableError("it is not as wide as the camera's flat_field image")
        return cast(GrayImage, cv2.convertScaleAbs(image * self._gain))
