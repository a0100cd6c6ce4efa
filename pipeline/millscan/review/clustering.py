"""Clustering of detections by visual similarity, with hand-crafted features and no model."""

from itertools import pairwise

import cv2
import numpy as np
import simplejpeg

from millscan.core.arrays import FloatArray
from millscan.queries.catalog import Row

_RESIZED_SIDE_PX = 32
_MAX_CLUSTER_DIAMETER = 3.6  # the Euclidean feature distance between a cluster's farthest members


def cluster_finds(finds: list[Row]) -> list[list[Row]]:
    """Return complete-linkage clusters of detections, ordered by their first member.

    All members of a cluster have the same label: the reviewer's if there is one, or else the
    predicted label.

    Args:
        finds: Catalog rows with a box, `label`, `given` and `picture` (a JPEG thumbnail or None).
    """
    if not finds:
        return []
    features = np.array([_compute_features(find) for find in finds])
    labels = np.array([find["given"] or find["label"] for find in finds])
    distances = np.linalg.norm(features[:, None] - features, axis=2)
    distances[labels[:, None] != labels] = np.inf
    np.fill_diagonal(distances, np.inf)
    clusters = {i: [find] for i, find in enumerate(finds)}
    while distances.min() < _MAX_CLUSTER_DIAMETER:
        target, source = divmod(int(distances.argmin()), len(distances))
        clusters[target] += clusters.pop(source)
        distances[target] = distances[:, target] = np.maximum(distances[target], distances[source])
        distances[source] = distances[:, source] = np.inf
    return list(clusters.values())


def _compute_features(find: Row) -> list[float]:
    """Return size, shape, polarity and texture features, scaled so 1 is a noticeable difference."""
    box_size = np.array([find["x1"] - find["x0"], find["y1"] - find["y0"]]).clip(1)
    box_features = [1.2 * np.log(box_size.max()), 1.2 * np.log(box_size[1] / box_size[0])]
    if not find["picture"]:
        return [*box_features, *[0] * 10]
    thumbnail = simplejpeg.decode_jpeg(find["picture"], "GRAY")[..., 0]
    resized = cv2.resize(
        thumbnail, (_RESIZED_SIDE_PX, _RESIZED_SIDE_PX), interpolation=cv2.INTER_AREA
    ).astype(np.float32)
    contrast = (
        resized / (np.median(np.r_[resized[0], resized[-1], resized[:, 0], resized[:, -1]]) + 1) - 1
    )
    dark_peak, bright_peak = max(-contrast.min(), 0.02), max(contrast.max(), 0.02)
    core_mask = (
        (contrast if bright_peak > dark_peak else -contrast) > max(dark_peak, bright_peak) / 2
    ).astype(np.uint8)
    component_count, _ = cv2.connectedComponents(core_mask)
    interior_fraction = cv2.erode(core_mask, np.ones((3, 3), np.uint8)).sum() / max(
        core_mask.sum(), 1
    )
    polarity = (bright_peak - dark_peak) / (bright_peak + dark_peak)
    return [
        *box_features,
        3 * polarity,
        1.2 * np.log(max(dark_peak, bright_peak)),
        1.2 * np.log(component_count),
        5 * float(interior_fraction),
        4 * core_mask.mean(),
        *_compute_texture_features(thumbnail.astype(np.float32)),
    ]


def _compute_texture_features(image: FloatArray) -> list[float]:
    """Return the median gray level, the roughness at three scales, and the texture's anisotropy."""
    level = float(np.median(image)) + 1
    blurred = [image, *(cv2.GaussianBlur(image, (0, 0), sigma) for sigma in (0.8, 1.6, 3.2))]
    roughness = (np.median(np.abs(fine - coarse)) / level for fine, coarse in pairwise(blurred))
    x_gradient, y_gradient = (
        np.abs(cv2.Sobel(blurred[1], -1, *axis, ksize=1)).mean() + 0.1 for axis in ((1, 0), (0, 1))
    )
    return [
        2 * np.log(level),
        *(4 * np.log(band_roughness + 0.002) for band_roughness in roughness),
        5 * np.log(x_gradient / y_gradient),
    ]
