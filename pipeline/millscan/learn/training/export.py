"""Export of a network to the Keras and ONNX formats, and verification that the two agree."""

import logging
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from os import environ
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper, shape_inference

from millscan.core.arrays import GrayImage
from millscan.core.errors import MillscanError
from millscan.models.keras_backend import import_keras
from millscan.models.loading import load_classifier_network
from millscan.models.metadata import KERAS_FILE, ONNX_FILE

EXPORT_MISMATCH_MESSAGE = "The ONNX export disagrees with the trained model, so no model was saved."
_OUTPUT_TOLERANCE = 0.01  # float32 convolutions have more rounding error on a GPU than on a CPU


def save_classifier(model: Any, model_directory: Path, crops: GrayImage) -> None:
    """Save `model` in both formats in `model_directory`, and verify the export on `crops`.

    Raises:
        MillscanError: The outputs of the two formats differ.
    """
    save_keras_and_onnx(model, model_directory)
    verify_onnx_export(model, model_directory, crops)


def save_keras_and_onnx(model: Any, model_directory: Path) -> None:
    """Write the Keras `model` into `model_directory` as `model.keras` and `model.onnx`."""
    model.save(model_directory / KERAS_FILE)
    if import_keras().backend.backend() == "tensorflow":
        _write_onnx(model, model_directory)
    else:  # tf2onnx reads TensorFlow graphs, and a process can have only one Keras backend
        command = [sys.executable, "-m", __name__, str(model_directory)]
        subprocess.run(command, env=environ | {"KERAS_BACKEND": "tensorflow"}, check=True)


def verify_onnx_export(model: Any, model_directory: Path, crops: GrayImage) -> None:
    """Check that a classifier's ONNX export gives the same outputs as its Keras model.

    Args:
        model: The Keras model, which returns class probabilities and novelty.
        model_directory: The directory that holds the export.
        crops: (N, size, size) uint8 test inputs.

    Raises:
        MillscanError: An output differs by more than the tolerance.
    """
    probabilities, novelty = model.predict_on_batch(crops)
    onnx_probabilities, onnx_novelty = load_classifier_network(model_directory)(crops)
    if not (
        np.allclose(onnx_probabilities, probabilities, atol=_OUTPUT_TOLERANCE)
        and np.allclose(
            onnx_novelty, novelty[:, 0], rtol=5 * _OUTPUT_TOLERANCE, atol=_OUTPUT_TOLERANCE
        )
    ):
        raise MillscanError(EXPORT_MISMATCH_MESSAGE)


@contextmanager
def suppress_quantizer_warnings() -> Iterator[None]:
    """Disable log warnings within the block.

    ONNX Runtime's quantizer recommends a preprocessing step that our graphs do not need.
    """
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _write_onnx(model: Any, model_directory: Path) -> None:
    """Convert the Keras `model` to ONNX opset 17 through TensorFlow, and write `ONNX_FILE`."""
    import tensorflow as tf
    import tf2onnx

    signature = [tf.TensorSpec(model.input_shape, model.input.dtype, model.input.name)]
    inference_function = tf.function(
        lambda batch: model(batch, training=False), input_signature=signature
    )
    onnx_model, _ = tf2onnx.convert.from_function(inference_function, signature, opset=17)
    _expand_scalar_constants(onnx_model)
    _convert_resize_to_scales(onnx_model)
    (model_directory / ONNX_FILE).write_bytes(onnx_model.SerializeToString())


def _expand_scalar_constants(onnx_model: Any) -> None:
    """Reshape the scalar operands of elementwise image operations to rank 4. Values are unchanged.

    ONNX Runtime broadcasts a rank-0 constant over a single-channel image one pixel at a time,
    which took a third of the compact network's inference time.
    """
    values = shape_inference.infer_shapes(onnx_model).graph.value_info
    image_names = {value.name for value in values if len(value.type.tensor_type.shape.dim) == 4}
    scalars = {
        constant.name: constant for constant in onnx_model.graph.initializer if not constant.dims
    }
    for node in onnx_model.graph.node:
        if (
            node.op_type in {"Add", "Div", "Mul", "Sub"}
            and node.input[0] in image_names
            and node.input[1] in scalars
        ):
            expanded = numpy_helper.to_array(scalars[node.input[1]]).reshape(1, 1, 1, 1)
            node.input[1] = f"{node.name}/constant"
            onnx_model.graph.initializer.append(numpy_helper.from_array(expanded, node.input[1]))
    used_names = {name for node in onnx_model.graph.node for name in node.input}
    for name in scalars.keys() - used_names:
        onnx_model.graph.initializer.remove(scalars[name])


def _convert_resize_to_scales(onnx_model: Any) -> None:
    """Give every Resize node a scale factor of 2 instead of an output size.

    With an output size, ONNX Runtime leaves its optimized memory layout for that node.
    """
    for node in onnx_model.graph.node:
        if node.op_type == "Resize":
            node.input[2:] = [f"{node.name}/factors"]
            scales = np.array([1, 1, 2, 2], np.float32)
            onnx_model.graph.initializer.append(numpy_helper.from_array(scales, node.input[2]))


if __name__ == "__main__":
    _model_directory = Path(sys.argv[1])
    _write_onnx(import_keras().saving.load_model(_model_directory / KERAS_FILE), _model_directory)
