"""The detector's label assignment and loss.

Each ground-truth box is assigned the few cells that already classify and localize it best (the
task-aligned assignment of TOOD, Feng et al.). Their target score is based on their predicted box's
IoU, so that ranking by score ranks by localization quality.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from millscan.finders.detector.boxes import (
    BOX_OFFSET_SIGNS,
    ENCODED_OFFSET_RANGE,
    compute_anchor_grid,
)

_TOP_K_CELL_COUNT = 13
_MIN_ASSIGNMENT_RADIUS_PX = 6  # from a box's center, so that a tiny box still has candidate cells
_BOX_LOSS_WEIGHT = 3


def _compute_iou_and_union(a: list[Any], b: list[Any]) -> tuple[Any, Any]:
    """Return the IoU and union area of boxes given as broadcastable [x0, y0, x1, y1] tensors."""
    width, height = (
        ops.relu(ops.minimum(a[i + 2], b[i + 2]) - ops.maximum(a[i], b[i])) for i in (0, 1)
    )
    intersection = width * height
    union = _compute_area(a) + 1e-3 + _compute_area(b) - intersection
    return intersection / union, union


def _compute_area(coordinates: list[Any]) -> Any:
    """Return the areas of boxes given as [x0, y0, x1, y1] tensors, with 0 for an inverted box."""
    return ops.relu(coordinates[2] - coordinates[0]) * ops.relu(coordinates[3] - coordinates[1])


def _compute_generalized_iou(a: list[Any], b: list[Any]) -> Any:
    """Return the elementwise GIoU, from -1 to 1, of boxes given as [x0, y0, x1, y1] tensors."""
    iou, union = _compute_iou_and_union(a, b)
    enclosing_box = [
        *map(ops.minimum, a[:2], b[:2], strict=True),
        *map(ops.maximum, a[2:], b[2:], strict=True),
    ]
    return iou - 1 + union / (_compute_area(enclosing_box) + 1e-3)


def _unstack_boxes(boxes: Any) -> list[Any]:
    """Return [x0, y0, x1, y1]. Four tensors are several times faster than a last axis of four."""
    return list(ops.unstack(boxes, 4, axis=-1))


def _assign_targets(
    true_boxes: Any, true_classes: Any, predicted_boxes: Any, probabilities: Any, centers: Any
) -> tuple[Any, Any]:
    """Assign cells to ground-truth boxes.

    Args:
        true_boxes: (batch, boxes, 4) xyxy boxes.
        true_classes: (batch, boxes, classes) one-hot classes, all zero for padding.
        predicted_boxes: (batch, cells, 4) xyxy boxes.
        probabilities: (batch, cells, classes) predicted scores.
        centers: (cells, 4) cell centers as x, y, x, y.

    Returns:
        Two (batch, boxes, cells) tensors: the assignment weight, and the cell's target score. The
        weight is 1 for the cell's box, 1/n for each of n boxes that tie on IoU, and otherwise 0.
    """
    true_coordinates = _unstack_boxes(true_boxes[:, :, None])
    candidate_mask = ops.sum(true_classes, -1, keepdims=True)
    for start, end, center in zip(
        true_coordinates[:2], true_coordinates[2:], centers.T[:2], strict=True
    ):
        radius = ops.maximum((end - start) / 2, _MIN_ASSIGNMENT_RADIUS_PX)
        candidate_mask *= ops.cast(ops.abs((start + end) / 2 - center) < radius, "float32")
    iou = (
        _compute_iou_and_union(true_coordinates, _unstack_boxes(predicted_boxes[:, None]))[0] + 0.01
    )
    alignment = ops.einsum("bgc,bpc->bgp", true_classes, ops.sqrt(probabilities))
    alignment *= ops.square(ops.square(iou)) * candidate_mask
    top_k_mask = (
        ops.cast(alignment >= ops.top_k(alignment, _TOP_K_CELL_COUNT)[0][..., -1:], "float32")
        * candidate_mask
    )
    iou *= top_k_mask
    assignment = ops.cast(iou >= ops.max(iou, 1, keepdims=True), "float32") * top_k_mask
    # Split ties evenly, since a box may be labeled twice.
    assignment /= ops.maximum(ops.sum(assignment, 1, keepdims=True), 1)
    alignment, best_iou = (
        alignment * assignment,
        ops.clip(ops.max(iou * assignment, -1, keepdims=True), 0.1, 1),
    )
    return assignment, alignment * (best_iou / (ops.max(alignment, -1, keepdims=True) + 1e-30))


def create_detection_loss(size_px: int, class_count: int) -> Callable[[Any, Any], Any]:
    """Return the Keras loss for mosaics of side `size_px`: quality focal loss, GIoU and L1.

    The loss takes (batch, boxes, 5) targets, in which a box of class -1 is padding, and the
    concatenated output maps as (batch, cells, `class_count` + 4).
    """
    centers, strides = compute_anchor_grid(size_px, size_px)

    def compute_loss(targets: Any, output: Any) -> Any:
        """Return the focal class loss plus the GIoU and L1 box loss, per unit of target score.

        `targets` is (batch, boxes, 5): xyxy and class index. `output` is (batch, cells, classes +
        4): logits and encoded box offsets.
        """
        logits, encoded_offsets = output[..., :class_count], output[..., class_count:]
        boxes = centers + BOX_OFFSET_SIGNS * strides * ops.sinh(
            ops.clip(encoded_offsets, *ENCODED_OFFSET_RANGE)
        )
        true_classes = ops.cast(
            targets[..., 4:] == np.arange(class_count, dtype=np.float32), "float32"
        )
        assignment, quality = _assign_targets(
            targets[..., :4],
            true_classes,
            ops.stop_gradient(boxes),
            ops.sigmoid(ops.stop_gradient(logits)),
            centers,
        )
        target_scores = ops.minimum(ops.einsum("bgp,bgc->bpc", quality, true_classes), 1)
        target_boxes, cell_weights = (
            ops.einsum("bgp,bgk->bpk", assignment, targets[..., :4]),
            ops.sum(target_scores, -1),
        )

        class_loss = ops.binary_crossentropy(target_scores, logits, from_logits=True)
        class_loss *= 2 * ops.abs(target_scores - ops.sigmoid(logits))  # down-weight easy negatives
        l1_loss = ops.mean(
            ops.abs(
                encoded_offsets - ops.arcsinh((target_boxes - centers) * BOX_OFFSET_SIGNS / strides)
            ),
            -1,
        )
        box_loss = cell_weights * (
            1
            - _compute_generalized_iou(_unstack_boxes(boxes), _unstack_boxes(target_boxes))
            + l1_loss / 2
        )
        return (ops.sum(class_loss) + _BOX_LOSS_WEIGHT * ops.sum(box_loss)) / ops.maximum(
            ops.sum(cell_weights), 1
        )

    return compute_loss
