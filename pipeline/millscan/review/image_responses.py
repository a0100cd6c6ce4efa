"""Encoding of source frames, and of crops from them, for HTTP responses."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import GrayImage
from millscan.core.errors import UnreadableError
from millscan.images.scale import shrink_image
from millscan.queries.catalog import Row
from millscan.queries.source_frames import SourceFrameService

_MAX_PREVIEW_SIDE_PX, _MAX_JPEG_SIDE_PX = 4096, 65_000
_CONTEXT_SIZE_PX = (1100, 560)  # the width and height that a context image is scaled to fit
_MIN_MARGIN_PX = 60
_MAX_BOX_ROWS = 8192
_BOX_COLOR_BGR = (40, 40, 230)


def encode_frame_jpeg(image: GrayImage, shrink: int | None) -> bytes:
    """Return a downscaled frame as a JPEG.

    Args:
        image: (H, W) uint8 frame.
        shrink: The downscaling factor. None limits each side to 4096 pixels. The factor is raised
            where a side would exceed the JPEG format's limit.
    """
    min_shrink = -(-max(image.shape) // _MAX_JPEG_SIDE_PX)
    return _encode_jpeg(
        shrink_image(image, max(shrink or -(-max(image.shape) // _MAX_PREVIEW_SIDE_PX), min_shrink))
    )


def encode_frame_png(image: GrayImage) -> bytes:
    """Return the (H, W) uint8 `image` as a lossless PNG at full resolution."""
    return cv2.imencode(".png", np.ascontiguousarray(image))[1].tobytes()


def render_find_context(source_frames: SourceFrameService, find: Row) -> bytes:
    """Return a JPEG of a detection and the surrounding metal, with a box drawn just outside it.

    Args:
        source_frames: Reads the frames, which are stitched across frame seams. Unreadable
            neighboring frames are skipped.
        find: The detection's catalog row. Its box is truncated to 8192 rows.

    Raises:
        UnreadableError: The detection's own frame is unreadable, or is not in the results yet.
    """
    box = np.array(
        [find["x0"], find["y0"], find["x1"], min(find["y1"], find["y0"] + _MAX_BOX_ROWS)]
    )
    box_size = box[2:] - box[:2]
    crop_height = (
        max(box_size[1], box_size[0] * _CONTEXT_SIZE_PX[1] // _CONTEXT_SIZE_PX[0]) * 1.3
        + 2 * _MIN_MARGIN_PX
    )
    margin = (
        (
            np.array([crop_height * _CONTEXT_SIZE_PX[0] / _CONTEXT_SIZE_PX[1], crop_height])
            - box_size
        )
        / 2
    ).astype(int)
    crop_box = dict(
        zip(("x0", "y0", "x1", "y1"), (box + np.r_[-margin, margin]).tolist(), strict=True)
    )
    crops: list[GrayImage] = []
    origin = np.zeros(2, int)
    for frame, (x0, y0, x1, y1) in source_frames.iter_frames_for_find(find | crop_box):
        if frame["camera"] != find["camera"]:
            continue
        try:
            crop = source_frames.read_image(frame)[y0:y1, x0:x1]
        except UnreadableError:
            if frame["frame"] == find["frame"]:
                raise
            continue
        if frame["frame"] == find["frame"]:
            origin = np.array([x0, y0 - sum(map(len, crops))])
        crops.append(crop)
    if not crops:
        raise UnreadableError("its frame has not been written to the results yet")
    width = min(crop.shape[1] for crop in crops)
    stitched = np.vstack([crop[:, :width] for crop in crops])
    scale = min(_CONTEXT_SIZE_PX[0] / stitched.shape[1], _CONTEXT_SIZE_PX[1] / stitched.shape[0])
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    color_image = cv2.cvtColor(
        cv2.resize(stitched, None, fx=scale, fy=scale, interpolation=interpolation),
        cv2.COLOR_GRAY2BGR,
    )
    corners = ((box.reshape(2, 2) - origin) * scale).astype(int) + np.array([[-5], [5]])
    cv2.rectangle(color_image, corners[0].tolist(), corners[1].tolist(), _BOX_COLOR_BGR, 2)
    return _encode_jpeg(color_image)


def _encode_jpeg(image: NDArray[Any]) -> bytes:
    """Encode a gray or BGR `image` at JPEG quality 90."""
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()
