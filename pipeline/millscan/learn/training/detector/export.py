"""Detector export. The ONNX model is quantized to 8 bits, which doubles its speed on a CPU."""

import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnxruntime import quantization

from millscan.core.arrays import FloatArray
from millscan.core.errors import MillscanError
from millscan.learn.training.export import (
    EXPORT_MISMATCH_MESSAGE,
    save_keras_and_onnx,
    suppress_quantizer_warnings,
)
from millscan.models.keras_backend import import_keras
from millscan.models.loading import load_dense_network
from millscan.models.metadata import KERAS_FILE, ONNX_FILE

_MAX_FLOAT_ERROR = 0.05  # absolute, for any output of the float32 export
_MAX_MEAN_QUANTIZED_ERROR = 0.15  # absolute, averaged over the outputs of the quantized export


def save_detector(model: Any, model_directory: Path, calibration_inputs: FloatArray) -> None:
    """Save a detector or a segmentation network in the Keras and ONNX formats.

    The ONNX model is quantized, unless that makes it too inaccurate.

    Args:
        model: The Keras model. Its kernels are rounded to bfloat16 precision in place.
        model_directory: An existing directory.
        calibration_inputs: (N, H, W) training inputs, which set each layer's quantization range.
            The first four also verify the export.

    Raises:
        MillscanError: The float32 ONNX export differs from `model`.
    """
    for weight in model.trainable_weights:
        if len(weight.shape) == 4:  # the file then compresses to less than half its size
            weight.assign(np.asarray(weight).astype(ml_dtypes.bfloat16).astype(np.float32))
    save_keras_and_onnx(model, model_directory)
    _compress_archive(model_directory / KERAS_FILE)
    expected_maps = import_keras().tree.flatten(model.predict_on_batch(calibration_inputs[:4]))

    def compute_export_errors() -> FloatArray:
        """Return the flattened absolute errors of the exported maps, on the first 4 inputs."""
        pairs = zip(
            load_dense_network(model_directory)(calibration_inputs[:4]), expected_maps, strict=True
        )
        return np.concatenate([np.abs(actual - expected).ravel() for actual, expected in pairs])

    if not compute_export_errors().max() <= _MAX_FLOAT_ERROR:
        raise MillscanError(EXPORT_MISMATCH_MESSAGE)
    float_model_bytes = (model_directory / ONNX_FILE).read_bytes()
    _quantize_onnx_file(model_directory / ONNX_FILE, calibration_inputs)
    if not compute_export_errors().mean() <= _MAX_MEAN_QUANTIZED_ERROR:
        # Fall back to float32, which is slower but accurate.
        (model_directory / ONNX_FILE).write_bytes(float_model_bytes)


def _compress_archive(path: Path) -> None:
    """Rewrite the zip file at `path` in place, with deflate compression."""
    with zipfile.ZipFile(path) as source_archive:
        members = {name: source_archive.read(name) for name in source_archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as compressed_archive:
        for name, content in members.items():
            compressed_archive.writestr(name, content)


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, input_name: str, inputs: FloatArray) -> None:
        self._feeds = ({input_name: network_input[None]} for network_input in inputs)

    def get_next(self) -> dict[str, FloatArray] | None:
        """Return the next calibration feed, keyed by input name, or None after the last."""
        return next(self._feeds, None)


def _quantize_onnx_file(path: Path, calibration_inputs: FloatArray) -> None:
    """Overwrite `path` with its static 8-bit quantization, calibrated on `calibration_inputs`.

    The first convolution and the heads stay in float32.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    io_names = (
        [value.name for value in values] for values in (model.graph.input, model.graph.output)
    )
    onnx.save(onnx.utils.Extractor(model).extract_model(*io_names), path)  # drops unused nodes
    graph = model.graph
    conv_nodes = [node for node in graph.node if node.op_type == "Conv"]
    # The first layer is faster in float32, and the heads need its precision for box regression.
    float_nodes = [conv_nodes[0], *(node for node in conv_nodes if "map_" in node.output[0])]
    with suppress_quantizer_warnings():
        quantization.quantize_static(
            path,
            path,
            _CalibrationReader(graph.input[0].name, calibration_inputs),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool", "Concat", "Resize"],
            nodes_to_exclude=[node.name for node in float_nodes],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # A layer's range is its average peak per input rather than its overall maximum, which
            # reduces the rounding error of all other values.
            extra_options={"CalibMovingAverage": True},
            reduce_range=True,  # otherwise accumulators overflow on a CPU without VNNI
        )
