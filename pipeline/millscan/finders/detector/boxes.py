"""Decoding of a detector's output maps into boxes, and non-maximum suppression (NMS).

Each cell of a map holds C class logits, then the distances from the cell's center to the left, top,
right and bottom of its box. A distance is encoded as the inverse hyperbolic sine of its length in
strides, which is precise for a tiny defect and still spans a full frame.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import BoxArray, FloatArray
from millscan.core.boxes import compute_iou
from millscan.core.parameters import declare_parameter
from millscan.finders.detector.collinear_merging import (
    MAX_UNFRAGMENTED_LENGTH_PX,
    MIN_FRAGMENT_LENGTH_PX,
    merge_collinear_boxes,
)

# The cell size of each output map, in working pixels.
STRIDES = declare_parameter("detector.strides", (8, 16, 32))
# The direction from a cell's center to x0, y0, x1 and y1.
BOX_OFFSET_SIGNS = declare_parameter(
    "detector.box_offset_signs", np.array([-1, -1, 1, 1], np.float32)
)
# Encoded distances are clipped to this range before decoding.
ENCODED_OFFSET_RANGE = declare_parameter("detector.encoded_offset_range", (-2, 6))
# The number of cells per tile that are copied from the device to the host.
TOP_K_CELL_COUNT = declare_parameter("detector.top_k_cell_count", 2048)
_NMS_IOU = declare_parameter("detector.nms_iou", 0.5)
# The minimum IoU with a kept box for a candidate to contribute to its coordinates.
_VOTING_IOU = declare_parameter("detector.voting_iou", 0.6)
# The number of kept boxes that are refined at once, which bounds the size of the IoU matrix.
_VOTING_BATCH_SIZE = declare_parameter("detector.voting_batch_size", 64)


class Detections(NamedTuple):
    """A detector's boxes for one image.

    Attributes:
        xyxy: (N, 4) int32 boxes, in working pixels.
        scores: (N,) float32 confidences.
        class_indices: (N,) indices into the model's `classes`.
        is_output_full: Whether the network's fixed-size output may have omitted detections.
    """

    xyxy: BoxArray
    scores: FloatArray
    class_indices: NDArray[np.intp]
    is_output_full: bool = False


@lru_cache(maxsize=16)
def compute_anchor_grid(height: int, width: int) -> tuple[FloatArray, FloatArray]:
    """Return the anchor of each cell for a network input of `height` by `width` pixels.

    Returns:
        The (N, 4) cell centers as x, y, x, y, and the (N, 1) strides, in the row order of
        `flatten_output_maps`. The arrays are cached, and must not be modified.
    """
    grids = [
        np.mgrid[: height // stride, : width // stride][::-1].reshape(2, -1).T for stride in STRIDES
    ]
    strides = np.repeat(STRIDES, list(map(len, grids)))[:, None].astype(np.float32)
    return np.tile(np.vstack(grids) + 0.5, 2).astype(np.float32) * strides, strides


def flatten_output_maps(output_maps: list[FloatArray]) -> FloatArray:
    """Concatenate the `output_maps` of one input into an (N, C + 4) array with a row per cell."""
    return np.concatenate([level.reshape(-1, level.shape[-1]) for level in output_maps])


def select_top_k_cells(ops: Any, output_maps: list[Any]) -> list[Any]:
    """Select each input's highest-scoring cells on the device, to reduce the transfer to the host.

    Args:
        ops: `keras.ops`.
        output_maps: A (B, rows, columns, C + 4) tensor for each stride.

    Returns:
        The (B, K, C + 4) cells, and their (B, K) ascending indices in the flattened maps. K is at
        most `TOP_K_CELL_COUNT`.
    """
    levels = [
        ops.reshape(level, (-1, level.shape[1] * level.shape[2], level.shape[3]))
        for level in output_maps
    ]
    cells = ops.concatenate(levels, axis=1)
    # A non-finite cell ranks first, so that `decode_boxes` receives it and raises an error.
    logits = ops.where(ops.all(ops.isfinite(cells), -1), ops.max(cells[..., :-4], -1), np.inf)
    cell_indices = ops.sort(ops.top_k(logits, min(TOP_K_CELL_COUNT, cells.shape[1]))[1])
    return [ops.take_along_axis(cells, cell_indices[..., None], axis=1), cell_indices]


def compute_score_mask(cells: FloatArray, min_score: float) -> NDArray[np.bool_]:
    """Return an (N, C) mask of the classes of the (N, C + 4) `cells` that exceed `min_score`."""
    return cells[:, :-4] > math.log(min_score / (1 - min_score))


def decode_boxes(
    cells: FloatArray,
    cell_indices: NDArray[Any] | None,
    input_shape: tuple[int, ...],
    min_score: float,
) -> tuple[FloatArray, FloatArray]:
    """Decode a box for each cell and class whose confidence exceeds `min_score`.

    Args:
        cells: (M, C + 4) rows of the flattened output maps.
        cell_indices: The (M,) index of each row in those maps, or None if `cells` has all rows.
        input_shape: The height and width of the padded network input.
        min_score: The confidence threshold, between 0 and 1.

    Returns:
        (N, 6) rows of x0, y0, x1, y1, score and class index, and the (N, 4) centers of their cells
        as x, y, x, y.

    Raises:
        FloatingPointError: `cells` contains NaN or infinity.
    """
    if not np.isfinite(cells).all():
        raise FloatingPointError("the detector's answer is not a number")
    row_indices, class_indices = np.divmod(
        np.flatnonzero(compute_score_mask(cells, min_score)), cells.shape[1] - 4
    )
    anchor_indices = row_indices if cell_indices is None else cell_indices[row_indices]
    centers, strides = (array[anchor_indices] for array in compute_anchor_grid(*input_shape))
    candidates = np.empty((len(row_indices), 6), np.float32)
    candidates[:, :4] = centers + BOX_OFFSET_SIGNS * strides * np.sinh(
        cells[row_indices, -4:].clip(*ENCODED_OFFSET_RANGE)
    )
    candidates[:, 4], candidates[:, 5] = (
        1 / (1 + np.exp(-cells[row_indices, class_indices])),
        class_indices,
    )
    return candidates, centers


def apply_non_max_suppression(
    candidates: FloatArray, image_shape: tuple[int, ...], min_score: float, max_count: int
) -> Detections:
    """Apply per-class NMS with box voting, then merge the collinear fragments of long defects.

    Box voting replaces each kept box with the weighted mean of the same-class candidates that
    overlap it.

    Args:
        candidates: (N, 6) rows from `decode_boxes`, with scores down to
            `MIN_FRAGMENT_SCORE_FRACTION * min_score`. Their boxes are clipped in place.
        image_shape: The height and width of the working image.
        min_score: The confidence threshold of the result.
        max_count: The maximum number of detections. Those with the highest scores are kept.
    """
    candidates[:, :4] = candidates[:, :4].clip(0, image_shape[::-1] * 2)
    candidates = candidates[(candidates[:, 2:4] - candidates[:, :2] >= 0.5).all(axis=1)]
    xywh = np.hstack([candidates[:, :2], candidates[:, 2:4] - candidates[:, :2]]).tolist()
    scores, class_indices = candidates[:, 4].tolist(), candidates[:, 5].astype(int).tolist()
    rows = candidates[
        np.array(cv2.dnn.NMSBoxesBatched(xywh, scores, class_indices, 0, _NMS_IOU), int)
    ]
    is_long = (rows[:, 2:4] - rows[:, :2]).max(axis=1) >= MIN_FRAGMENT_LENGTH_PX
    is_long &= max(image_shape) > MAX_UNFRAGMENTED_LENGTH_PX
    is_confident = rows[:, 4] >= min_score
    # Nothing is merged at `max_count`, so that the count still indicates truncation.
    should_merge = np.count_nonzero(is_confident) < max_count and (is_long & is_confident).any()
    rows = (
        rows[is_confident | is_long][: 2 * max_count]
        if should_merge
        else rows[is_confident][:max_count]
    )
    for start in range(0, len(rows), _VOTING_BATCH_SIZE):
        batch = rows[start : start + _VOTING_BATCH_SIZE]
        iou = compute_iou(batch[:, :4], candidates[:, :4])
        weights = (
            ((iou >= _VOTING_IOU) & (batch[:, 5:] == candidates[:, 5])) * iou**2 * candidates[:, 4]
        )
        batch[:, :4] = weights @ candidates[:, :4] / weights.sum(axis=1, keepdims=True)
    if should_merge:
        rows = merge_collinear_boxes(rows, min_score)
    return to_integer_detections(rows, image_shape)


def to_integer_detections(rows: FloatArray, image_shape: tuple[int, ...]) -> Detections:
    """Round boxes to integer pixels, so that each is at least one pixel wide and high.

    Args:
        rows: N rows that begin x0, y0, x1, y1, score, class index.
        image_shape: The height and width of the image, to which the boxes are already clipped.
    """
    xyxy = rows[:, :4].round().astype(np.int32)
    xyxy[:, :2] = np.minimum(xyxy[:, :2], np.array(image_shape[::-1]) - 1)
    xyxy[:, 2:] = np.maximum(xyxy[:, 2:], xyxy[:, :2] + 1)
    return Detections(xyxy, rows[:, 4].astype(np.float32), rows[:, 5].astype(np.intp))
