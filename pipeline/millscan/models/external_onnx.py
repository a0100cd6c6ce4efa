"""ONNX files from other tools: Ultralytics detectors and anomalib anomaly map models."""

import operator
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import yaml

from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.errors import ConfigError
from millscan.core.finds import RESERVED_LABELS, UNCLASSIFIED_LABEL
from millscan.models.metadata import ExternalOnnxMetadata
from millscan.models.onnx_backend import open_session

ANOMALY_THRESHOLD = 0.5
"""The value to which anomalib normalizes its fitted threshold in an anomaly map."""
# The tools' default confidence threshold and input sizes.
_ULTRALYTICS_MIN_SCORE, _ULTRALYTICS_SIZE_PX, _ANOMALIB_SIZE_PX = 0.25, 640, 256
_ANOMALY_MAP_OUTPUT = "anomaly_map"
# The operators whose output is still the input image, as opposed to a feature map.
_PREPROCESSING_OP_TYPES = {"Add", "Cast", "Div", "Identity", "Mul", "Reshape", "Resize", "Sub"}
_INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_SUPPORTED_MODELS_MESSAGE = (
    "Two model types are supported. Both take floats of shape (batch, 3 or 1, height, width).\n"
    "- A detector from Ultralytics returns (batch, 4 + classes, cells), or (batch, boxes, 6).\n"
    f"- A model from anomalib returns `{_ANOMALY_MAP_OUTPUT}` as (batch, 1, height, width), "
    "scaled from 0 to 1."
)


class ExternalOnnxNetwork:
    """A network from another tool, run on the CPU by ONNX Runtime.

    Args:
        path: The ONNX file.

    Raises:
        ConfigError: ONNX Runtime cannot load the file.
    """

    device = "CPU (ONNX Runtime)"

    def __init__(self, path: Path) -> None:
        self.session = open_session(path)
        self._output_names = [output.name for output in self.session.get_outputs()]

    def __call__(self, image: GrayImage | FloatArray) -> dict[str, FloatArray]:
        """Run inference on one image, and return the outputs by name, without the batch axis.

        Args:
            image: (H, W) gray levels, of the network's input size. They are scaled to [0, 1], and
                repeated across the channels and any fixed batch size.
        """
        model_input = self.session.get_inputs()[0]
        batch_size, channel_count = _resolve_shape(model_input.shape[:2], (1, 3))
        batch = np.empty((batch_size, channel_count, *image.shape), _INPUT_DTYPES[model_input.type])
        batch[:] = image / np.float32(255)
        outputs = self.session.run(None, {model_input.name: batch})
        return {
            name: np.atleast_1d(np.asarray(output, np.float32))[0]
            for name, output in zip(self._output_names, outputs, strict=True)
        }


def read_external_onnx_metadata(path: Path) -> ExternalOnnxMetadata:
    """Infer the output layout, classes and input size of the ONNX file at `path`.

    The result is cached until the file's modification time or size changes.

    Raises:
        ConfigError: The file is neither a supported detector nor a supported anomaly map model.
    """
    file_stat = path.stat()
    return _read_cached_metadata(path, file_stat.st_mtime_ns, file_stat.st_size)


@lru_cache(maxsize=8)
def _read_cached_metadata(path: Path, *_cache_key: int) -> ExternalOnnxMetadata:
    """Probe the model for its metadata, or raise `ConfigError` if it is unsupported.

    `_cache_key` only distinguishes cache entries.
    """
    network = ExternalOnnxNetwork(path)
    try:
        return _probe_network(network, onnx.load(path, load_external_data=False).graph)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class
        input_summary, output_summary = (
            ", ".join(f"`{tensor.name}` {tuple(tensor.shape)}" for tensor in tensors)
            for tensors in (network.session.get_inputs(), network.session.get_outputs())
        )
        raise ConfigError(
            f"{path} cannot be used: {error}. It takes {input_summary} and returns "
            f"{output_summary}.\n{_SUPPORTED_MODELS_MESSAGE}"
        ) from error


def _probe_network(network: ExternalOnnxNetwork, graph: Any) -> ExternalOnnxMetadata:
    """Infer the metadata by running `network` once, because its declared shapes may be dynamic."""
    model_input, *extra_inputs = network.session.get_inputs()
    is_image = len(model_input.shape) == 4 and _resolve_shape(model_input.shape[1:2], [3])[0] in {
        1,
        3,
    }
    if extra_inputs or not is_image or model_input.type not in _INPUT_DTYPES:
        raise ValueError("its input is not a single floating-point image tensor")
    properties = network.session.get_modelmeta().custom_metadata_map
    has_anomaly_map = any(
        output.name == _ANOMALY_MAP_OUTPUT for output in network.session.get_outputs()
    )
    default_size = yaml.safe_load(
        properties.get("imgsz", str(_ANOMALIB_SIZE_PX if has_anomaly_map else _ULTRALYTICS_SIZE_PX))
    )
    input_shape = _resolve_shape(model_input.shape[2:], np.broadcast_to(default_size, 2).tolist())
    outputs = network(np.full(input_shape, 128, np.uint8))
    data_files = {
        entry.value
        for tensor in graph.initializer
        for entry in tensor.external_data
        if entry.key == "location"
    }
    common_fields: dict[str, Any] = {"shrink": 1, "data_files": sorted(data_files)}
    if not has_anomaly_map:
        layout, classes = _infer_detector_layout(next(iter(outputs.values())), properties)
        return ExternalOnnxMetadata(
            arch=layout,
            classes=classes,
            size_px=input_shape[::-1],
            min_score=_ULTRALYTICS_MIN_SCORE,
            **common_fields,
        )
    anomaly_map = outputs[_ANOMALY_MAP_OUTPUT].squeeze()
    if anomaly_map.ndim != 2 or not 0 <= anomaly_map.min() <= anomaly_map.max() <= 1:
        raise ValueError("its anomaly map is not scaled from 0 to 1. Export it after `Engine.fit`")
    if "Slice" in _list_input_op_types(graph):
        raise ValueError("it would not inspect the image borders. Train it with no centre crop")
    input_shape = _resolve_shape(model_input.shape[2:], anomaly_map.shape)
    return ExternalOnnxMetadata(
        arch="map",
        classes=(UNCLASSIFIED_LABEL,),
        size_px=input_shape[::-1],
        min_score=ANOMALY_THRESHOLD,
        **common_fields,
    )


def _infer_detector_layout(
    output: FloatArray, properties: dict[str, str]
) -> tuple[Literal["cells", "rows"], tuple[str, ...]]:
    """Return a detector's output layout and class names. A segmenter's masks are ignored.

    Args:
        output: The first output for a uniform image, without the batch axis.
        properties: The ONNX file's custom metadata.
    """
    task = properties.get("task", "detect")
    if task not in {"detect", "segment"} or "DETR" in properties.get(
        "head", properties.get("description", "")
    ):
        raise ValueError(f"it is not a YOLO model that outputs upright boxes (its task is {task})")
    names = yaml.load(properties.get("names", "{}"), yaml.BaseLoader)
    classes = tuple(names.values() if isinstance(names, dict) else names)
    if reserved_names := RESERVED_LABELS.intersection(classes):
        raise ValueError(f"the class name {min(reserved_names)} is reserved by millscan")
    if output.ndim == 2:
        row_count, column_count = output.shape
        # A segmenter's output has additional mask coefficients.
        matches_size = operator.ge if task == "segment" else operator.eq
        # Ultralytics reads any output with 6 columns as final boxes. The raw cells of a one-class
        # YOLOv5 also have 6, but the last is a probability instead of a class index.
        has_box_rows = column_count == 6 and np.isin(output[:, 5], range(len(classes))).all()
        if classes and (
            has_box_rows or (matches_size(column_count, 6) and _is_end_to_end(properties))
        ):
            return "rows", classes
        classes = classes or tuple(map(str, range(row_count - 4)))
        if classes and matches_size(row_count, 4 + len(classes)) and column_count > row_count:
            return "cells", classes
    raise ValueError("its output has another shape than the supported ones")


def _is_end_to_end(properties: dict[str, str]) -> bool:
    """Return whether the network outputs final boxes, which need no non-maximum suppression."""
    return (
        properties.get("end2end") == "True"
        or yaml.safe_load(properties.get("args", "{}")).get("nms") is True
    )


def has_input_resize(path: Path) -> bool:
    """Return whether the ONNX file at `path` resizes the input image before its first layer."""
    return "Resize" in _list_input_op_types(onnx.load(path, load_external_data=False).graph)


def _list_input_op_types(graph: Any) -> set[str]:
    """Return the types of the operators that `graph` applies to the image, up to its first layer."""
    image_tensor_names, op_types = {graph.input[0].name}, set()
    for node in graph.node:
        if image_tensor_names.intersection(node.input[:1]):
            op_types.add(node.op_type)
            if node.op_type in _PREPROCESSING_OP_TYPES:
                image_tensor_names.update(node.output)
    return op_types


def _resolve_shape(declared_shape: Any, default_shape: Any) -> tuple[int, ...]:
    """Return `declared_shape`, with each dynamic dimension replaced by that of `default_shape`."""
    return tuple(
        size if isinstance(size, int) else default_size
        for size, default_size in zip(declared_shape, default_shape, strict=True)
    )
