"""Connected components of a square-dilated mask, without computing the dilation or contours."""

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import BoxArray, GrayImage, jit_compile
from millscan.finders.union_find import find_root, unite_groups


@jit_compile
def find_dilated_component_boxes(
    mask: GrayImage, kernel_px: int
) -> tuple[BoxArray, NDArray[np.int64]]:
    """Find the connected components that `mask` would have after dilation.

    Args:
        mask: (H, W) contiguous array of 0 and 1.
        kernel_px: The side length of the square dilation kernel. It must be odd.

    Returns:
        The (N, 4) boxes of the dilated components, and the (N,) number of pixels of `mask` that are
        set within each box.
    """
    height, width = mask.shape
    parent = np.empty(height * (width // (kernel_px + 1) + 1), np.int32)
    bounds = np.empty((len(parent), 4), np.int32)
    # Two pixels are connected if they are within `kernel_px` in both x and y, so it is sufficient
    # to test the most recent pixel of each column.
    last_row, last_group = np.full(width, -kernel_px - 1, np.int32), np.empty(width, np.int32)
    group_count = 0
    flat_mask = mask.reshape(-1)
    mask_words = flat_mask[: len(flat_mask) // 8 * 8].view(np.uint64)  # to test 8 pixels at once
    for word_index in range(len(mask_words) + 1):
        if word_index < len(mask_words) and not mask_words[word_index]:
            continue
        for index in range(8 * word_index, min(8 * word_index + 8, len(flat_mask))):
            if not flat_mask[index]:
                continue
            y, x = index // width, index % width
            root = -1
            for column in range(max(x - kernel_px, 0), min(x + kernel_px + 1, width)):
                if last_row[column] < y - kernel_px or last_group[column] == root:
                    continue
                neighbor_root = find_root(parent, last_group[column])
                if root >= 0 and neighbor_root != root:
                    unite_groups(bounds, parent, root, neighbor_root)
                elif root < 0:
                    root = neighbor_root
            if root < 0:
                root, group_count = group_count, group_count + 1
                parent[root], bounds[root, 0], bounds[root, 1], bounds[root, 2] = root, x, y, x
            bounds[root, 0], bounds[root, 2] = min(bounds[root, 0], x), max(bounds[root, 2], x)
            bounds[root, 3], last_row[x], last_group[x] = y, y, root

    xyxy, pixel_counts = np.empty((group_count, 4), np.int32), np.zeros(group_count, np.int64)
    box_count, radius = 0, kernel_px // 2
    for group in range(group_count):
        if parent[group] != group:
            continue
        x0, y0 = max(bounds[group, 0] - radius, 0), max(bounds[group, 1] - radius, 0)
        x1, y1 = (
            min(bounds[group, 2] + radius + 1, width),
            min(bounds[group, 3] + radius + 1, height),
        )
        xyxy[box_count, 0], xyxy[box_count, 1], xyxy[box_count, 2], xyxy[box_count, 3] = (
            x0,
            y0,
            x1,
            y1,
        )
        for y in range(y0, y1):
            row, row_sum = mask[y, x0:x1], 0
            for x in range(len(row)):
                row_sum += row[x]
            pixel_counts[box_count] += row_sum
        box_count += 1
    return xyxy[:box_count], pixel_counts[:box_count]
