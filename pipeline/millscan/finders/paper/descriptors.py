"""Compiled loops of the similar-area merge: region descriptors, and grouping of boxes."""

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import BoxArray, FloatArray, GrayImage, jit_compile
from millscan.finders.union_find import find_root, unite_groups


@jit_compile
def compute_descriptors(image: GrayImage, xyxy: BoxArray) -> tuple[NDArray[np.float64], FloatArray]:
    """Compute a descriptor and a contrast for each of the boxes `xyxy` in the working `image`.

    Returns:
        The (N, 4) descriptors: the mean and standard deviation of the gray level, then those of the
        absolute horizontal Sobel gradient. Also the (N,) contrasts: the largest deviation of a gray
        level from its box's mean. All values are divided by 255.
    """
    height, width = image.shape
    descriptors = np.empty((len(xyxy), 4))
    contrast = np.empty(len(xyxy), np.float32)
    for i in range(len(xyxy)):
        x0, y0, x1, y1 = xyxy[i, 0], xyxy[i, 1], xyxy[i, 2], xyxy[i, 3]
        level_sum = level_square_sum = gradient_sum = gradient_square_sum = np.int64(0)
        min_level, max_level = np.uint8(255), np.uint8(0)
        # The border is reflected, so the gradient is 0 in the image's first and last columns.
        left, right = max(x0, 1) - 1, min(x1, width - 1) + 1
        for y in range(y0, y1):
            row = image[y, x0:x1]
            for x in range(len(row)):
                level_sum += np.int32(row[x])
                level_square_sum += np.int32(row[x]) * np.int32(row[x])
                min_level, max_level = min(min_level, row[x]), max(max_level, row[x])
            above = image[y - 1 if y else min(1, height - 1), left:right]
            below = image[y + 1 if y < height - 1 else max(y - 1, 0), left:right]
            center = image[y, left:right]
            for x in range(len(center) - 2):
                right_sum = (
                    np.int32(above[x + 2]) + 2 * np.int32(center[x + 2]) + np.int32(below[x + 2])
                )
                left_sum = np.int32(above[x]) + 2 * np.int32(center[x]) + np.int32(below[x])
                gradient = abs(np.int32(right_sum - left_sum))
                gradient_sum += gradient
                gradient_square_sum += np.int32(gradient * gradient)
        area = float(x1 - x0) * (y1 - y0)
        level_mean, gradient_mean = level_sum / area, gradient_sum / area
        descriptors[i, 0] = level_mean / 255
        descriptors[i, 1] = np.sqrt(max(level_square_sum / area - level_mean**2, 0)) / 255
        descriptors[i, 2] = gradient_mean / 255
        descriptors[i, 3] = np.sqrt(max(gradient_square_sum / area - gradient_mean**2, 0)) / 255
        contrast[i] = max(max_level - level_mean, level_mean - min_level) / 255
    return descriptors, contrast


@jit_compile
def group_similar_boxes(
    xyxy: BoxArray, descriptors: NDArray[np.float64], max_distance_px: float, max_difference: float
) -> tuple[NDArray[np.int64], BoxArray]:
    """Group the boxes that are connected by a chain of nearby, similar pairs.

    Args:
        xyxy: (N, 4) boxes.
        descriptors: (N, 4), from `compute_descriptors`.
        max_distance_px: Boxes are nearby if they overlap, or their centers are closer than this.
        max_difference: They are similar if their descriptors' Euclidean distance is less than this.

    Returns:
        The (N,) index of each box's representative, which is the lowest index in its group, and
        (N, 4) boxes in which the row of each representative bounds its group.
    """
    parent, bounds = np.arange(len(xyxy)), xyxy.copy()
    for i in range(len(xyxy)):
        for j in range(i):
            root_i, root_j = find_root(parent, i), find_root(parent, j)
            if root_i == root_j:
                continue
            a, b = xyxy[i], xyxy[j]
            has_overlap = a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
            dx, dy = (a[0] + a[2] - b[0] - b[2]) / 2, (a[1] + a[3] - b[1] - b[3]) / 2
            if not has_overlap and dx**2 + dy**2 >= max_distance_px**2:
                continue
            squared_difference = 0.0
            for k in range(4):
                squared_difference += (descriptors[i, k] - descriptors[j, k]) ** 2
            if squared_difference < max_difference**2:
                unite_groups(bounds, parent, min(root_i, root_j), max(root_i, root_j))
    for i in range(len(xyxy)):
        parent[i] = find_root(parent, i)
    return parent, bounds
