"""The conversion of a working image to a detector's input, shared by training and inference."""

from typing import Any

import cv2
import numpy as np

from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.parameters import declare_parameter
from millscan.finders.detector.boxes import STRIDES
from millscan.finders.tiled_inference import Preprocessor, apply_separable_filter
from millscan.images.scale import shrink_image

# The illumination is estimated by a box blur over a downscaled image, with one value per cell.
_ILLUMINATION_CELL_PX = declare_parameter("detector.illumination_cell_px", 8)
_ILLUMINATION_KERNEL_CELLS = declare_parameter("detector.illumination_kernel_cells", 21)
_CONTRAST_GAIN = declare_parameter("detector.contrast_gain", 3)


def write_network_input(image: GrayImage, output_array: FloatArray) -> None:
    """Write each pixel's contrast relative to the local illumination into `output_array`.

    The contrast is invariant to the lamp's brightness. It is 0 on uniform metal, so the input can
    be zero-padded.

    Args:
        image: An (H, W) uint8 working image or tile.
        output_array: An (H, W) float32 array, which is overwritten.
    """
    cells = shrink_image(image, _ILLUMINATION_CELL_PX).astype(np.float32)
    illumination = cv2.blur(cells, (_ILLUMINATION_KERNEL_CELLS,) * 2, borderType=cv2.BORDER_REFLECT)
    np.multiply(
        image, cv2.resize(_CONTRAST_GAIN / (illumination + 2), image.shape[::-1]), out=output_array
    )
    output_array -= _CONTRAST_GAIN


def _preprocess_on_device(ops: Any, images: Any) -> Any:
    """Compute `write_network_input` for the (N, H, W) tensor `images`. `ops` is `keras.ops`."""
    shape, cells = images.shape[1:], images
    for axis, side in enumerate(shape, 1):
        if side % _ILLUMINATION_CELL_PX:
            cells = ops.take(
                cells, np.arange(side + -side % _ILLUMINATION_CELL_PX).clip(max=side - 1), axis
            )
    # Round after each halving, as `shrink_image` does.
    while cells.shape[1] > -(-shape[0] // _ILLUMINATION_CELL_PX):
        cells = ops.floor(ops.average_pool(cells[..., None], 2, strides=2)[..., 0] + 0.5)
    illumination = apply_separable_filter(
        ops,
        cells,
        lambda identity, _: cv2.blur(
            identity, (1, _ILLUMINATION_KERNEL_CELLS), borderType=cv2.BORDER_REFLECT
        ),
    )
    gain = apply_separable_filter(
        ops,
        _CONTRAST_GAIN / (illumination + 2),
        lambda identity, axis: cv2.resize(identity, (len(identity), shape[axis])),
    )
    return images * gain - _CONTRAST_GAIN


PREPROCESSOR = Preprocessor(STRIDES[-1], write_network_input, _preprocess_on_device)
