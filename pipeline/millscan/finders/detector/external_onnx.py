"""Tiled inference of an external ONNX model with a fixed input size, on frames of any size."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from millscan.config.site import Device
from millscan.core.arrays import BoxArray, FloatArray, GrayImage
from millscan.core.errors import ConfigError
from millscan.core.parameters import declare_parameter
from millscan.finders.detector.boxes import Detections, to_integer_detections
from millscan.finders.detector.tile_merging import merge_across_tiles
from millscan.images.region import Region
from millscan.images.tiling import split_evenly
from millscan.models.external_onnx import ANOMALY_THRESHOLD, ExternalOnnxNetwork, has_input_resize
from millscan.models.metadata import ExternalOnnxMetadata

_MIN_TILE_OVERLAP_FRACTION = declare_parameter("external.min_tile_overlap_fraction", 0.2)
# For a box detector, a frame of up to this multiple of the input size is not tiled.
_MAX_UNTILED_BOX_FACTOR = declare_parameter("external.max_untiled_box_factor", 1.25)
# For an anomaly model, a frame of up to this multiple of the input size is not tiled.
_MAX_UNTILED_MAP_FACTOR = declare_parameter("external.max_untiled_map_factor", 2)
# The gray level of the letterbox padding, as in Ultralytics.
_LETTERBOX_LEVEL = declare_parameter("external.letterbox_level", 114)
# The IoU threshold of non-maximum suppression within a tile, as in Ultralytics.
_NMS_IOU = declare_parameter("external.nms_iou", 0.7)
# The maximum score of a pixel or a tile that an anomaly model itself labels as normal.
_MAX_NORMAL_SCORE = declare_parameter("external.max_normal_score", 0.499)


class _ExternalBackend:
    """The base class of the `DetectorBackend` implementations for external ONNX files.

    Args:
        model_path: The ONNX file.
        metadata: The metadata that was read from that file.
        tile_px: The width and height of its training images, if the recipe specifies them.
    """

    parameter_groups: tuple[str, ...] = ("detector", "external")
    benefits_from_gpu = False

    def __init__(
        self, model_path: Path, metadata: ExternalOnnxMetadata, tile_px: tuple[int, int] | None
    ) -> None:
        self._model_path, self._metadata, self._tile_px = model_path, metadata, tile_px

    def load(self, device: Device) -> str:
        """Load the network on the CPU, and return a description of that device.

        Raises:
            ConfigError: `device` is "gpu".
        """
        if device == "gpu":
            raise ConfigError(
                f"{self._model_path.name} is an ONNX file, which runs only on the CPU. "
                "Set `device` to `cpu` or `auto`."
            )
        self._network = ExternalOnnxNetwork(self._model_path)
        blank_image = np.full(self._metadata.size_px[::-1], _LETTERBOX_LEVEL, np.uint8)
        self._read_output_shapes(self._network(blank_image))
        return self._network.device

    def _read_output_shapes(self, outputs: dict[str, FloatArray]) -> None:
        """Store the sizes that inference needs, from the network's `outputs` for a blank image."""
        raise NotImplementedError

    def _compute_tiles(self, image_shape: tuple[int, ...], max_untiled_factor: float) -> BoxArray:
        """Return the (N, 4) boxes of the overlapping tiles that cover an image of `image_shape`.

        Without `tile_px`, an image of up to `max_untiled_factor` times the input size is one tile.
        """
        image_size = np.array(image_shape[::-1])
        tile_size = np.minimum(self._tile_px or self._metadata.size_px, image_size)
        if (image_size <= (1 if self._tile_px else max_untiled_factor) * tile_size).all():
            return np.array([[0, 0, *image_size]], np.int32)
        starts = [
            split_evenly(length, side, side * (1 - _MIN_TILE_OVERLAP_FRACTION))
            for length, side in zip(image_size, tile_size, strict=True)
        ]
        origins = np.array(list(product(*starts)), np.int32)
        return np.c_[origins, origins + tile_size].astype(np.int32)


class ExternalBoxBackend(_ExternalBackend):
    """The `DetectorBackend` for a detector that Ultralytics exported."""

    min_ranking_score = 0.0

    def _read_output_shapes(self, outputs: dict[str, FloatArray]) -> None:
        """Store the first output's row count as `_max_row_count`."""
        # A fixed-size output has its `max_det` rows even for a blank image.
        self._max_row_count = len(next(iter(outputs.values())))

    def detect_batch(
        self,
        images: Sequence[GrayImage],
        regions: Sequence[Region],
        min_score: float,
        max_count: int,
    ) -> list[Detections]:
        """Tile each of `images`, and run `detect_boxes` on it. `regions` is ignored."""
        detections = []
        for image in images:
            tiles = self._compute_tiles(image.shape, _MAX_UNTILED_BOX_FACTOR)
            # Training may have used full frames or tiles, so without `tile_px` both are run.
            if len(tiles) > 1 and not self._tile_px:
                tiles = np.vstack([tiles, np.array([0, 0, *image.shape[::-1]], np.int32)])
            detections.append(
                detect_boxes(
                    image,
                    tiles,
                    self._network,
                    self._metadata,
                    min_score,
                    max_count,
                    self._max_row_count,
                )
            )
        return detections


class ExternalAnomalyMapBackend(_ExternalBackend):
    """The `DetectorBackend` for an anomaly model that anomalib exported."""

    min_ranking_score = ANOMALY_THRESHOLD

    def _read_output_shapes(self, outputs: dict[str, FloatArray]) -> None:
        """Store the training size: the input size, capped by the map's if the model resizes."""
        self._training_size_px = self._metadata.size_px
        if has_input_resize(self._model_path):  # anomalib's map has the size of the resized image
            map_size = outputs["anomaly_map"].squeeze().shape[::-1]
            self._training_size_px = tuple(map(min, self._metadata.size_px, map_size, strict=True))

    def detect_batch(
        self,
        images: Sequence[GrayImage],
        regions: Sequence[Region],
        min_score: float,
        max_count: int,
    ) -> list[Detections]:
        """Tile each of `images`, and run `detect_anomalies` within its ROI in `regions`."""
        return [
            detect_anomalies(
                image,
                self._compute_tiles(image.shape, _MAX_UNTILED_MAP_FACTOR),
                self._network,
                self._metadata,
                min_score,
                max_count,
                region,
                self._training_size_px,
            )
            for image, region in zip(images, regions, strict=True)
        ]


def detect_boxes(
    image: GrayImage,
    tiles: BoxArray,
    network: ExternalOnnxNetwork,
    metadata: ExternalOnnxMetadata,
    min_score: float,
    max_count: int,
    max_row_count: int,
) -> Detections:
    """Run a box detector on each tile, and return the merged detections by descending score.

    Args:
        image: An (H, W) uint8 working image.
        tiles: The (N, 4) boxes of its tiles, as x0, y0, x1, y1.
        network: The loaded detector.
        metadata: Its input size, output layout and classes.
        min_score: The confidence threshold.
        max_count: The maximum number of detections.
        max_row_count: The number of rows in a fixed-size output of final boxes, or 0 if it varies.

    Raises:
        FloatingPointError: The network's output contains NaN or infinity.
    """
    rows_by_tile, is_output_full = [], False
    for tile_index, (x0, y0, x1, y1) in enumerate(tiles.tolist()):
        rows, row_count = _detect_in_tile(image[y0:y1, x0:x1], network, metadata, min_score)
        is_output_full |= metadata.arch == "rows" and 0 < max_row_count == row_count
        rows[:, :4] += (x0, y0) * 2
        rows_by_tile.append(np.c_[rows, np.full(len(rows), tile_index)])
    rows = np.vstack(rows_by_tile)
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    # Nothing is merged at the limit, so that the count still indicates truncation.
    should_merge = len(tiles) > 1 and len(rows) < 2 * max_count
    rows = merge_across_tiles(rows, tiles[rows[:, 6].astype(int)]) if should_merge else rows
    detections = to_integer_detections(rows[:max_count], image.shape)
    return detections._replace(is_output_full=is_output_full)


def _detect_in_tile(
    tile: GrayImage, network: ExternalOnnxNetwork, metadata: ExternalOnnxMetadata, min_score: float
) -> tuple[FloatArray, int]:
    """Letterbox `tile` as Ultralytics does, and run the detector on it.

    Returns:
        (N, 6) rows of box (in tile pixels), score and class index, and the number of boxes that
        reach `min_score`, which includes those in the padding.
    """
    tile_size, input_size = np.array(tile.shape[::-1]), np.array(metadata.size_px)
    scaled_size = np.maximum((tile_size * (input_size / tile_size).min()).round().astype(int), 1)
    x, y = offset = (input_size - scaled_size) // 2
    letterbox = np.full(input_size[::-1], _LETTERBOX_LEVEL, np.uint8)
    letterbox[y : y + scaled_size[1], x : x + scaled_size[0]] = cv2.resize(
        tile, scaled_size.tolist()
    )
    output = _require_finite(next(iter(network(letterbox).values())))
    if metadata.arch == "rows":
        rows = output[output[:, 4] >= min_score, :6]
    else:
        class_scores = output[4 : 4 + len(metadata.classes)]
        is_confident = class_scores.max(axis=0) >= min_score
        (centers, sizes), class_scores = (
            np.split(output[:4, is_confident].T, 2, axis=1),
            class_scores[:, is_confident],
        )
        scores, class_indices = class_scores.max(axis=0), class_scores.argmax(axis=0)
        xywh = np.c_[centers - sizes / 2, sizes].tolist()
        keep_indices = cv2.dnn.NMSBoxesBatched(
            xywh, scores.tolist(), class_indices.tolist(), 0, _NMS_IOU
        )
        rows = np.c_[centers - sizes / 2, centers + sizes / 2, scores, class_indices][
            np.array(keep_indices, int)
        ]
    tile_xyxy = (rows[:, :4] - np.tile(offset, 2)) * np.tile(tile_size / scaled_size, 2)
    rows[:, :4] = tile_xyxy.clip(0, np.tile(tile_size, 2))
    return rows[(rows[:, 2:4] > rows[:, :2]).all(axis=1)], len(rows)


def detect_anomalies(
    image: GrayImage,
    tiles: BoxArray,
    network: ExternalOnnxNetwork,
    metadata: ExternalOnnxMetadata,
    min_score: float,
    max_count: int,
    region: Region,
    training_size_px: tuple[int, ...],
) -> Detections:
    """Stitch the tiles' anomaly maps, and return their connected components by descending peak.

    Args:
        image: An (H, W) uint8 working image.
        tiles: The (N, 4) boxes of its tiles, as x0, y0, x1, y1.
        network: The loaded anomaly model.
        metadata: Its input size.
        min_score: The minimum peak anomaly score of a component.
        max_count: The maximum number of detections.
        region: The ROI. Pixels outside it are ignored.
        training_size_px: The width and height to which anomalib resized the training images.

    Raises:
        FloatingPointError: The network's output contains NaN or infinity.
    """
    anomaly_map, pixel_threshold = (
        np.zeros(image.shape, np.float32),
        min(min_score, ANOMALY_THRESHOLD),
    )
    for x0, y0, x1, y1 in tiles.tolist():
        outputs = network(_resize_tile(image[y0:y1, x0:x1], training_size_px, metadata.size_px))
        tile_map = _compute_tile_map(outputs, min_score)
        np.maximum(
            anomaly_map[y0:y1, x0:x1],
            _resize_anomaly_map(tile_map, (x1 - x0, y1 - y0), pixel_threshold),
            out=anomaly_map[y0:y1, x0:x1],
        )
    mask = (anomaly_map >= pixel_threshold) & (region.mask(image.shape) > 0)
    component_count, label_map, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    peaks = np.zeros(component_count, np.float32)
    np.maximum.at(peaks, label_map[mask].astype(np.intp), anomaly_map[mask])
    rows = np.c_[stats[:, :2], stats[:, :2] + stats[:, 2:4], peaks, np.zeros(component_count)]
    rows = rows[peaks >= min_score]
    return to_integer_detections(
        rows[np.argsort(-rows[:, 4], kind="stable")[:max_count]], image.shape
    )


def _resize_tile(
    tile: GrayImage, training_size_px: tuple[int, ...], input_size_px: tuple[int, ...]
) -> FloatArray:
    """Resize `tile` as anomalib does in training: bilinearly, with antialiasing.

    An export's own resizing has no antialiasing. If `input_size_px` is larger than
    `training_size_px`, the pixels are therefore repeated, so that it reproduces the result.
    """
    width, height = training_size_px
    resized = Image.fromarray(tile).convert("F").resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(
        cv2.resize(np.asarray(resized), input_size_px, interpolation=cv2.INTER_NEAREST_EXACT),
        np.float32,
    )


def _compute_tile_map(outputs: dict[str, FloatArray], min_score: float) -> FloatArray:
    """Return the anomaly map in `outputs`, adjusted to the model's decisions and image score."""
    tile_map = _require_finite(outputs["anomaly_map"]).squeeze()
    tile_map = _apply_model_decisions(tile_map, outputs.get("pred_mask"), min_score)
    raw_score = _require_finite(outputs.get("pred_score", tile_map)).max(keepdims=True)
    tile_score = _apply_model_decisions(raw_score, outputs.get("pred_label"), min_score).max()
    # The image-level score has a separate threshold. A tile that reaches it needs a detection.
    if tile_score >= min_score > tile_map.max():
        return np.asarray(tile_map - tile_map.max() + tile_score)
    return tile_map


def _apply_model_decisions(
    scores: FloatArray, is_anomalous: FloatArray | None, min_score: float
) -> FloatArray:
    """Clip each score to the side of `ANOMALY_THRESHOLD` on which the model's own decision is.

    An export with a non-default sensitivity has its threshold at another score.

    Args:
        scores: The model's `anomaly_map` or `pred_score`.
        is_anomalous: Its `pred_mask` or `pred_label` respectively, if it has that output.
        min_score: The recipe's threshold. No score is lowered unless it is `ANOMALY_THRESHOLD`.
    """
    if is_anomalous is None or is_anomalous.size != scores.size:
        return scores
    max_normal_score = _MAX_NORMAL_SCORE if min_score == ANOMALY_THRESHOLD else np.inf
    return np.where(
        is_anomalous.reshape(scores.shape),
        np.maximum(scores, ANOMALY_THRESHOLD),
        np.minimum(scores, max_normal_score),
    )


def _resize_anomaly_map(
    tile_map: FloatArray, size_px: tuple[int, int], threshold: float
) -> FloatArray:
    """Resize `tile_map` to `size_px`, and keep the peaks from `threshold` up at their full score."""
    kernel = np.ones(-(-np.array(tile_map.shape) // size_px[::-1]), np.uint8)
    peaks = cv2.dilate(tile_map * (tile_map >= threshold), kernel)
    return np.asarray(
        np.maximum(
            cv2.resize(tile_map, size_px),
            cv2.resize(peaks, size_px, interpolation=cv2.INTER_NEAREST_EXACT),
        ),
        np.float32,
    )


def _require_finite(output: FloatArray) -> FloatArray:
    """Return `output`, or raise `FloatingPointError` if it contains NaN or infinity."""
    if not np.isfinite(output).all():
        raise FloatingPointError("the model's answer is not a number")
    return output
