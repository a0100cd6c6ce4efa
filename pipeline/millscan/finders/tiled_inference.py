"""Tiled inference of a dense (fully convolutional) network, on the CPU or a GPU.

On the CPU, tiles are preprocessed and run one at a time, which keeps each in the cache. A GPU
receives batches of uint8 tiles, and preprocesses them itself.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage
from millscan.images.tiling import split_with_fixed_stride
from millscan.models.network import BatchedDenseNetwork, DenseNetwork, DeviceTransform


class ImageTile(NamedTuple):
    """One of the overlapping windows of a working image.

    Attributes:
        image_index: The index of the image in its batch.
        top: The tile's first row in the image.
        left: The tile's first column in the image.
        core_row_range: The start and exclusive end, relative to the tile, of the rows whose results
            are kept. The cores of an image's tiles cover it without overlap.
        core_column_range: The corresponding range of columns.
        pixels: A uint8 view of the image.
    """

    image_index: int
    top: int
    left: int
    core_row_range: tuple[int, int]
    core_column_range: tuple[int, int]
    pixels: GrayImage


@dataclass(frozen=True, slots=True)
class Preprocessor:
    """The conversion of grayscale pixels to one network's input.

    Attributes:
        size_multiple: Each side of the input is zero-padded to a multiple of this many pixels.
        write_input: Preprocesses one (H, W) uint8 image on the CPU, into an (H, W) float32 array.
        preprocess_on_device: The equivalent for a batch on the device. A test checks that the two
            agree.
    """

    size_multiple: int
    write_input: Callable[[GrayImage, FloatArray], None]
    preprocess_on_device: DeviceTransform

    def compute_padded_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the network input for a tile of shape `shape`."""
        return tuple(side + -side % self.size_multiple for side in shape)

    def __call__(self, ops: Any, images: Any) -> Any:
        """Preprocess and pad the (N, H, W) tensor `images` on the device. `ops` is `keras.ops`."""
        padding = [(0, -side % self.size_multiple) for side in images.shape[1:]]
        return ops.pad(self.preprocess_on_device(ops, images), [(0, 0), *padding])


def split_into_tiles(images: Sequence[GrayImage]) -> list[ImageTile]:
    """Return the overlapping tiles of all `images`, ordered by image, then by row and column."""
    return [
        ImageTile(image_index, top, left, core_rows, core_columns, image[top:bottom, left:right])
        for image_index, image in enumerate(images)
        for top, bottom, core_rows in split_with_fixed_stride(image.shape[0])
        for left, right, core_columns in split_with_fixed_stride(image.shape[1])
    ]


def predict_tile_maps(
    tiles: list[ImageTile], network: DenseNetwork, preprocessor: Preprocessor
) -> Iterator[list[NDArray[Any]]]:
    """Yield the output maps of `network` for each of `tiles`, without the batch axis.

    `preprocessor` runs on the device for a `BatchedDenseNetwork`, and otherwise on the CPU.
    """
    if isinstance(network, BatchedDenseNetwork):
        yield from network.predict_images([tile.pixels for tile in tiles], preprocessor)
        return
    for *_, pixels in tiles:
        inputs = np.zeros((1, *preprocessor.compute_padded_shape(pixels.shape)), np.float32)
        preprocessor.write_input(pixels, inputs[0, : pixels.shape[0], : pixels.shape[1]])
        yield [output[0] for output in network(inputs)]


def apply_separable_filter(
    ops: Any, images: Any, filter_columns: Callable[[FloatArray, int], Any]
) -> Any:
    """Apply a separable linear OpenCV filter on the device, with OpenCV's border handling.

    The filter of each axis is applied to an identity matrix, which yields the filter as a matrix.
    The batch is then multiplied by the two matrices.

    Args:
        ops: `keras.ops`.
        images: An (N, H, W) tensor.
        filter_columns: Takes a 2-D array and an axis (0 for y, 1 for x), and applies the 1-D filter
            of that axis to each column of the array. It may change the number of rows.
    """
    y_matrix, x_matrix = (
        filter_columns(np.eye(side, dtype=np.float32), axis)
        for axis, side in enumerate(images.shape[1:])
    )
    return ops.matmul(ops.matmul(y_matrix, images), x_matrix.T)
