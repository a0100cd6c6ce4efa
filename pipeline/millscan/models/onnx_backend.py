"""Inference on the CPU through ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.errors import ConfigError
from millscan.models.metadata import ONNX_FILE

_PIXELS_PER_BATCH = 1 << 14  # larger batches exceed the CPU cache, and run slower
_MIN_MULTITHREADED_MODEL_BYTES = 8 << 20  # below this size, threading overhead exceeds the gain
_LOG_SEVERITY_FATAL = 4


def open_session(path: Path, thread_count: int = 1) -> Any:
    """Create an ONNX Runtime inference session on the CPU.

    Args:
        path: The ONNX file.
        thread_count: The number of intra-op threads. A file smaller than 8 MiB always uses one.

    Raises:
        ConfigError: The file does not contain a network that ONNX Runtime can run.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = (
        1 if path.stat().st_size < _MIN_MULTITHREADED_MODEL_BYTES else thread_count
    )
    options.log_severity_level = _LOG_SEVERITY_FATAL  # errors are also raised as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class
        raise ConfigError(f"{path} cannot be loaded as ONNX: {error}") from error


class _OnnxNetwork:
    """The base class of the networks that ONNX Runtime runs.

    Args:
        model_directory: The directory that contains the ONNX file.
        thread_count: The maximum number of intra-op threads.
    """

    device = "CPU (ONNX Runtime)"

    def __init__(self, model_directory: Path, thread_count: int = 1) -> None:
        self._session = open_session(model_directory / ONNX_FILE, thread_count)
        self._input_name = self._session.get_inputs()[0].name


class OnnxDenseNetwork(_OnnxNetwork):
    """A `DenseNetwork` on the CPU. The constructor is that of `_OnnxNetwork`."""

    def __call__(self, network_input: FloatArray) -> list[FloatArray]:
        return list(self._session.run(None, {self._input_name: network_input}))


class OnnxPatchEncoder(_OnnxNetwork):
    """A `PatchEncoder` on the CPU, which runs each crop in a separate inference call.

    The network's dynamic quantization ranges are computed over the batch, so in a shared batch a
    crop's tokens would depend on the other crops.

    Args:
        model_directory: The directory that contains the ONNX file.
        thread_count: The number of crops to encode concurrently.
    """

    def __init__(self, model_directory: Path, thread_count: int = 1) -> None:
        super().__init__(model_directory)
        self._executor = ThreadPoolExecutor(thread_count)

    def __call__(self, crops: GrayImage) -> FloatArray:
        def encode_crop(crop: GrayImage) -> FloatArray:
            """Return the patch features of one (H, W) crop, without a batch axis."""
            return np.asarray(self._session.run(None, {self._input_name: crop[None]})[0][0])

        return np.stack(list(self._executor.map(encode_crop, crops)))


class OnnxClassifierNetwork(_OnnxNetwork):
    """A `ClassifierNetwork` on the CPU. The constructor is that of `_OnnxNetwork`."""

    def __call__(self, crops: GrayImage) -> tuple[FloatArray, FloatArray]:
        batch_size = max(2, _PIXELS_PER_BATCH // crops[0].size)
        # Pad to a constant batch size: other sizes select other kernels, which round differently.
        crop_count = len(crops)
        crops = np.concatenate(
            [crops, np.zeros((-crop_count % batch_size, *crops.shape[1:]), np.uint8)]
        )
        batch_outputs = [
            self._session.run(None, {self._input_name: crops[start : start + batch_size]})
            for start in range(0, len(crops), batch_size)
        ]
        probabilities, novelty = (
            np.concatenate(output) for output in zip(*batch_outputs, strict=True)
        )
        return probabilities[:crop_count], novelty[:crop_count, 0]
