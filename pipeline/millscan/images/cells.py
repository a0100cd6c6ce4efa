"""The grid of small cells on which the metal is segmented and gross damage is detected."""

import numpy as np

from millscan.core.arrays import GrayImage, jit_compile, to_read_only
from millscan.core.parameters import declare_parameter

CELL_PX = declare_parameter("images.cell_px", 4)
"""The side length of a cell, in working pixels."""


def compute_cell_levels(image: GrayImage) -> GrayImage:
    """Return the minimum, mean and maximum gray level of each cell.

    Args:
        image: (H, W) working image. Its last row and column are replicated to fill partial cells.

    Returns:
        A uint8 array of shape (3, ceil(H / CELL_PX), ceil(W / CELL_PX)).
    """
    cell_levels = np.empty((3, *(-(-side // CELL_PX) for side in image.shape)), np.uint8)
    _fill_cell_levels(to_read_only(image), cell_levels)
    return cell_levels


@jit_compile
def _fill_cell_levels(image: GrayImage, cell_levels: GrayImage) -> None:
    """Fill `cell_levels`. The mean is rounded in two steps, to equal `shrink_image(image, 4)`."""
    height, width = image.shape
    padded_width = cell_levels.shape[2] * CELL_PX
    column_min, column_max = np.empty(padded_width, np.uint8), np.empty(padded_width, np.uint8)
    upper_sum, lower_sum = np.empty(padded_width, np.uint16), np.empty(padded_width, np.uint16)
    for row in range(cell_levels.shape[1]):
        row0, row1 = image[row * CELL_PX], image[min(row * CELL_PX + 1, height - 1)]
        row2, row3 = (
            image[min(row * CELL_PX + 2, height - 1)],
            image[min(row * CELL_PX + 3, height - 1)],
        )
        for x in range(width):
            column_min[x] = min(row0[x], row1[x], row2[x], row3[x])
        for x in range(width):
            column_max[x] = max(row0[x], row1[x], row2[x], row3[x])
        for x in range(width):
            upper_sum[x] = np.uint16(row0[x]) + row1[x]
        for x in range(width):
            lower_sum[x] = np.uint16(row2[x]) + row3[x]
        column_min[width:], column_max[width:] = column_min[width - 1], column_max[width - 1]
        upper_sum[width:], lower_sum[width:] = upper_sum[width - 1], lower_sum[width - 1]
        # Adjacent values are read as one 32-bit word, so that the loops below vectorize.
        min_words, max_words = column_min.view(np.uint32), column_max.view(np.uint32)
        upper_words, lower_words = upper_sum.view(np.uint32), lower_sum.view(np.uint32)
        cell_min, cell_mean, cell_max = (
            cell_levels[0, row],
            cell_levels[1, row],
            cell_levels[2, row],
        )
        for i in range(len(cell_mean)):
            word = min_words[i]
            cell_min[i] = min(
                np.uint8(word), np.uint8(word >> 8), np.uint8(word >> 16), np.uint8(word >> 24)
            )
        for i in range(len(cell_mean)):
            word = max_words[i]
            cell_max[i] = max(
                np.uint8(word), np.uint8(word >> 8), np.uint8(word >> 16), np.uint8(word >> 24)
            )
        for i in range(len(upper_words)):
            upper_word, word = upper_words[i], lower_words[i]
            upper_mean = np.uint16(np.uint16(upper_word) + np.uint16(upper_word >> 16) + 2) >> 2
            upper_words[i] = upper_mean + (
                np.uint16(np.uint16(word) + np.uint16(word >> 16) + 2) >> 2
            )
        for i in range(len(cell_mean)):
            cell_mean[i] = np.uint32(upper_words[2 * i] + upper_words[2 * i + 1] + 2) >> 2
