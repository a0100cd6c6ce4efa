"""Rendering of detections and heatmaps on a working image."""

from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.finds import UNCLASSIFIED_LABEL, Finds
from millscan.images.cells import CELL_PX

_DEFECT_BGR, _DISMISSED_BGR = (40, 40, 230), (200, 140, 20)
_HEATMAP_BGR, _MAX_HEATMAP_OPACITY = (0, 170, 255), 0.45
_MIN_HEATMAP_SCORE = 0.5  # as a fraction of the finder's threshold
_BOX_PADDING_PX = 3  # so that the rectangle does not cover the detection


def to_heatmap(score_map: FloatArray) -> GrayImage:
    """Max-pool a score map 2x and quantize it to uint8, for transfer between processes.

    Args:
        score_map: One score per cell, normalized so that 1 is the finder's threshold.

    Returns:
        A map that is 0 up to half of the threshold, and 128 at the threshold.
    """
    pooled_scores = cv2.dilate(score_map, np.ones((2, 2), np.uint8), anchor=(0, 0))[::2, ::2]
    return np.asarray(
        ((pooled_scores - _MIN_HEATMAP_SCORE) / (1 - _MIN_HEATMAP_SCORE) * 128).clip(0, 255),
        np.uint8,
    )


def draw_finds(
    image: GrayImage, finds: Finds | None, heatmap: GrayImage | None = None
) -> NDArray[np.uint8]:
    """Return an annotated (H, W, 3) BGR copy of an image.

    Args:
        image: (H, W) working image.
        finds: Detections in working pixels. Defects are red, and dismissed candidates are blue.
        heatmap: A result of `to_heatmap`, which is overlaid in amber.
    """
    canvas = cast(NDArray[np.uint8], cv2.cvtColor(image, cv2.COLOR_GRAY2BGR))
    if heatmap is not None:
        upscaled_heatmap = cv2.resize(heatmap, None, fx=2 * CELL_PX, fy=2 * CELL_PX)[
            : len(image), : image.shape[1]
        ]
        opacity = upscaled_heatmap * np.float32(_MAX_HEATMAP_OPACITY / 255)
        canvas[:] = cv2.blendLinear(
            canvas, np.full_like(canvas, _HEATMAP_BGR), 1 - opacity, opacity
        )
    if finds is None:
        return canvas
    scale = float(np.clip(image.shape[1] / 3000, 0.4, 2))
    for i, (x0, y0, x1, y1) in enumerate(finds.xyxy.tolist()):
        color = _DISMISSED_BGR if finds.dismissed[i] else _DEFECT_BGR
        top_left, bottom_right = (
            (x0 - _BOX_PADDING_PX, y0 - _BOX_PADDING_PX),
            (x1 + _BOX_PADDING_PX - 1, y1 + _BOX_PADDING_PX - 1),
        )
        cv2.rectangle(canvas, top_left, bottom_right, color, max(1, round(2.5 * scale)))
        if finds.outlines[i]:
            cv2.polylines(canvas, finds.outlines[i], True, color)
        if finds.labels[i] == UNCLASSIFIED_LABEL:
            continue
        text = f"{finds.labels[i]} {finds.scores[i]:.2f}"
        (width, height), baseline = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, 1)
        x, y = max(min(top_left[0], image.shape[1] - width), 0), max(top_left[1], height + baseline)
        cv2.rectangle(canvas, (x, y - height - baseline), (x + width, y), color, cv2.FILLED)
        cv2.putText(
            canvas, text, (x, y - baseline), cv2.FONT_HERSHEY_SIMPLEX, scale, (255, 255, 255)
        )
    return canvas
