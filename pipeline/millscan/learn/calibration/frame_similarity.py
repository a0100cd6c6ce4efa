"""Grouping of reference frames by physical surface, by cross-validation fold and by product."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage
from millscan.finders.segmentation.inference import write_network_input

_BLOCK_COUNT = 10  # of consecutive frames, which are too correlated to validate each other
_DESCRIPTOR_SIZE_PX, _BORDER_FRACTION = 24, 0.1
_MIN_SAME_SURFACE_CORRELATION = 0.6  # between two descriptors
_MAX_MEAN_FRAMES_PER_SURFACE = 8  # with more, the correlation is due to the product's own pattern
_MIN_CLUSTER_FRACTION = 0.1  # of the frames, for a cluster to count as a product
# Between the means of two products: the difference in summed standard deviations, and the ratio.
_MIN_CLUSTER_SEPARATION, _MIN_CLUSTER_RATIO = 3, 1.3


def compute_frame_descriptor(image: GrayImage) -> FloatArray:
    """Return a float32 unit vector that describes the coarse pattern of the (H, W) uint8 `image`.

    Illumination and streaks along the rows or columns are removed.
    """
    network_input = np.empty(image.shape, np.float32)
    write_network_input(image, network_input)
    interior = tuple(
        slice(int(side * _BORDER_FRACTION), side - int(side * _BORDER_FRACTION))
        for side in image.shape
    )
    descriptor = cv2.resize(
        network_input[interior], (_DESCRIPTOR_SIZE_PX,) * 2, interpolation=cv2.INTER_AREA
    )
    descriptor = descriptor - descriptor.mean(axis=0)
    descriptor = descriptor - descriptor.mean(axis=1, keepdims=True)
    descriptor = descriptor.clip(-2 * descriptor.std(), 2 * descriptor.std()).ravel()
    return np.asarray(descriptor / (np.linalg.norm(descriptor) + 1e-6), np.float32)


def assign_surface_ids(descriptors: Sequence[FloatArray]) -> NDArray[np.intp]:
    """Return a 0-based ID for each frame, which frames of the same physical surface share.

    If that would give too few distinct surfaces, every frame has its own ID.

    Args:
        descriptors: One result of `compute_frame_descriptor` per frame.
    """
    # Subtracting the mean removes anything that is in every frame, such as a fixture.
    centered = descriptors - np.mean(descriptors, axis=0) + 1e-4
    centered /= np.linalg.norm(centered, axis=1, keepdims=True)
    correlations, root_indices = np.tril(centered @ centered.T, -1), np.arange(len(centered))
    for frame_index in np.flatnonzero(correlations.max(axis=1) > _MIN_SAME_SURFACE_CORRELATION):
        root_indices[frame_index] = root_indices[correlations[frame_index].argmax()]
    surface_ids = np.unique(root_indices, return_inverse=True)[1]
    return (
        surface_ids
        if surface_ids.max() + 1 >= max(len(centered) / _MAX_MEAN_FRAMES_PER_SURFACE, _BLOCK_COUNT)
        else np.arange(len(centered))
    )


def assign_folds(surface_ids: NDArray[np.intp], fold_count: int) -> NDArray[np.intp]:
    """Return each frame's cross-validation fold.

    Frames of the same surface share a fold, as does each block of consecutive surfaces.

    Args:
        surface_ids: (N,) result of `assign_surface_ids`.
        fold_count: The number of folds.
    """
    return np.asarray(surface_ids * _BLOCK_COUNT // (surface_ids.max() + 1) % fold_count)


def find_two_product_clusters(
    features: FloatArray,
) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
    """Return the frame indices of two clusters that one feature separates clearly, or None.

    Args:
        features: (frames, features) non-negative values, which are compared on a log scale.
    """
    frame_count, best_separation, clusters = len(features), float(_MIN_CLUSTER_SEPARATION), None
    min_cluster_size = max(round(_MIN_CLUSTER_FRACTION * frame_count), 3)
    for log_values in np.log(features + 1e-6).T:
        order = np.argsort(log_values, kind="stable")
        for split_index in range(min_cluster_size, frame_count - min_cluster_size + 1):
            low_values, high_values = (
                log_values[order[:split_index]],
                log_values[order[split_index:]],
            )
            mean_difference = high_values.mean() - low_values.mean()
            separation = mean_difference / (low_values.std() + high_values.std() + 1e-6)
            if mean_difference > np.log(_MIN_CLUSTER_RATIO) and separation > best_separation:
                best_separation, clusters = separation, (order[:split_index], order[split_index:])
    return clusters
