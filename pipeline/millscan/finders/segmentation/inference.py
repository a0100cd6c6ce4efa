"""Inference of the segmentation network, which maps a working image to a defect logit per cell.

The network's input is (N, H, W). Its output is (N, H / 8, W / 8, 4): the logits of the 2 x 2 cells
in each block of 8 x 8 pixels.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.parameters import declare_parameter
from millscan.finders.tiled_inference import (
    Preprocessor,
    apply_separable_filter,
    predict_tile_maps,
    split_into_tiles,
)
from millscan.images.cells import CELL_PX
from millscan.models.network import DenseNetwork

# The stride of the network's coarsest feature map. Inputs are padded to a multiple of it.
COARSEST_STRIDE = declare_parameter("segmentation.coarsest_stride", 16)
# The logit of a cell that is not inspected.
MASKED_LOGIT = declare_parameter("segmentation.masked_logit", -1000.0)
# The illumination is estimated by a box blur over a downscaled image, with one value per cell.
_ILLUMINATION_CELL_PX = declare_parameter("segmentation.illumination_cell_px", 8)
_ILLUMINATION_KERNEL_CELLS = declare_parameter("segmentation.illumination_kernel_cells", 9)
_CONTRAST_GAIN = declare_parameter("segmentation.contrast_gain", 4)
# Gray levels added before the logarithm, so that noise in dark areas does not appear as contrast.
_LEVEL_OFFSET = declare_parameter("segmentation.level_offset", 8)
_LOG_LOOKUP_TABLE = _CONTRAST_GAIN * np.log(np.arange(256, dtype=np.float32) + _LEVEL_OFFSET)


def write_network_input(image: GrayImage, output_array: FloatArray) -> None:
    """Write each pixel's log contrast relative to the local illumination into `output_array`.

    The contrast is 0 on uniform metal, so the input can be zero-padded.

    Args:
        image: An (H, W) uint8 working image or tile.
        output_array: An (H, W) float32 array, which is overwritten.
    """
    log_image = cv2.LUT(image, _LOG_LOOKUP_TABLE)
    grid_size = [-(-side // _ILLUMINATION_CELL_PX) for side in image.shape[::-1]]
    cells = cv2.resize(log_image, grid_size, interpolation=cv2.INTER_AREA)
    illumination = cv2.blur(cells, (_ILLUMINATION_KERNEL_CELLS,) * 2, borderType=cv2.BORDER_REFLECT)
    np.subtract(log_image, cv2.resize(illumination, image.shape[::-1]), out=output_array)


def _preprocess_on_device(ops: Any, images: Any) -> Any:
    """Compute `write_network_input` for the (N, H, W) tensor `images`. `ops` is `keras.ops`."""

    def downscale_and_blur_columns(identity: FloatArray, _: int) -> Any:
        """Return the matrix that area-averages a column into illumination cells and blurs it."""
        grid_size = len(identity), -(-len(identity) // _ILLUMINATION_CELL_PX)
        cells = cv2.resize(identity, grid_size, interpolation=cv2.INTER_AREA)
        return cv2.blur(cells, (1, _ILLUMINATION_KERNEL_CELLS), borderType=cv2.BORDER_REFLECT)

    shape, log_images = images.shape[1:], _CONTRAST_GAIN * ops.log(images + _LEVEL_OFFSET)
    # Center the values, because matrix multiplication on a GPU has only three significant digits.
    log_images -= ops.mean(log_images, (1, 2), keepdims=True)
    illumination = apply_separable_filter(ops, log_images, downscale_and_blur_columns)
    return log_images - apply_separable_filter(
        ops, illumination, lambda identity, axis: cv2.resize(identity, (len(identity), shape[axis]))
    )


PREPROCESSOR = Preprocessor(COARSEST_STRIDE, write_network_input, _preprocess_on_device)


def predict_defect_logits(images: Sequence[GrayImage], network: DenseNetwork) -> list[FloatArray]:
    """Return a float32 logit map of shape (ceil(H / CELL_PX), ceil(W / CELL_PX)) for each image.

    Args:
        images: (H, W) uint8 working images. A side over 2048 pixels is split into tiles.
        network: The segmentation network, loaded on the CPU or a GPU.
    """
    logit_maps = [
        np.empty([-(-side // CELL_PX) for side in image.shape], np.float32) for image in images
    ]
    tiles = split_into_tiles(images)
    for tile, (blocks, *_) in zip(
        tiles, predict_tile_maps(tiles, network, PREPROCESSOR), strict=True
    ):
        row_count, column_count = blocks.shape[:2]
        tile_logits = (
            blocks.reshape(row_count, column_count, 2, 2).swapaxes(1, 2).reshape(2 * row_count, -1)
        )
        core = tuple(
            slice(start // CELL_PX, end // CELL_PX)
            for start, end in (tile.core_row_range, tile.core_column_range)
        )
        target = logit_maps[tile.image_index][tile.top // CELL_PX :, tile.left // CELL_PX :][core]
        target[:] = tile_logits[core][: target.shape[0], : target.shape[1]]
    return logit_maps
