"""Inference through Keras, on its configured backend. It is the implementation used on a GPU."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.errors import ConfigError, NoGpuError
from millscan.models.metadata import KERAS_FILE
from millscan.models.network import DeviceTransform

FULL_PRECISION_PREFIX = "exact_"
"""Layers whose names have this prefix stay in float32 when the others run in half precision."""

_CLASSIFIER_PIXELS_PER_BATCH = 1 << 24
_DENSE_PIXELS_PER_BATCH, _MAX_IMAGES_PER_BATCH = 1 << 23, 32
_MAX_CACHED_MODELS = 32


def import_keras() -> Any:
    """Import and return Keras, with quiet backend logging and on-demand GPU memory allocation."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import keras

    return keras


def _backend_has_gpu(backend: str) -> bool:
    import importlib

    library = importlib.import_module(backend)
    if backend == "tensorflow":
        return bool(library.config.list_logical_devices("GPU"))
    if backend == "jax":
        return bool(library.default_backend() == "gpu")
    return backend == "torch" and bool(library.cuda.is_available())


def require_gpu() -> None:
    """Raise `NoGpuError` unless the Keras backend can use a GPU."""
    backend = import_keras().backend.backend()
    if not _backend_has_gpu(backend):
        raise NoGpuError(
            f"Keras on {backend} finds no GPU that it can use. "
            "Check the driver, and install the `gpu` extra"
        )


def load_keras_model(model_directory: Path) -> Any:
    """Load the Keras file in `model_directory` in safe mode, so that no code from it is executed.

    Raises:
        ConfigError: The file is missing or cannot be loaded.
    """
    try:
        return import_keras().saving.load_model(
            model_directory / KERAS_FILE, compile=False, safe_mode=True
        )
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{model_directory / KERAS_FILE} cannot be loaded: {error}") from error


class _KerasNetwork:
    """The base class of the networks that Keras runs.

    Args:
        model_directory: The directory that contains the Keras file.
        half_precision: Whether to compute in mixed float16 instead of float32.
        device: The device name to report, such as `GPU`. It does not select the device.
    """

    def __init__(self, model_directory: Path, *, half_precision: bool, device: str) -> None:
        keras, model = import_keras(), load_keras_model(model_directory)
        self._model = clone_with_dtype_policy(model, "mixed_float16") if half_precision else model
        precision = "float16" if half_precision else "float32"
        self.device = f"{device} (Keras on {keras.backend.backend()}, {precision})"


class KerasDenseNetwork(_KerasNetwork):
    """A `DenseNetwork` and `BatchedDenseNetwork` that is compiled on first use for each image size.

    The constructor's parameters are those of `_KerasNetwork`.
    """

    def __init__(self, model_directory: Path, *, half_precision: bool, device: str) -> None:
        super().__init__(model_directory, half_precision=half_precision, device=device)
        self._get_compiled_model = lru_cache(_MAX_CACHED_MODELS)(self._compile_model)

    def __call__(self, network_input: FloatArray) -> list[FloatArray]:
        return list(import_keras().tree.flatten(self._model.predict_on_batch(network_input)))

    def predict_images(
        self,
        images: Sequence[GrayImage],
        preprocess: DeviceTransform,
        postprocess: DeviceTransform | None = None,
    ) -> list[list[NDArray[Any]]]:
        """Return the outputs for each image, as specified by `BatchedDenseNetwork.predict_images`.

        Each image size has one fixed batch size, to which batches are zero-padded, so an image's
        result does not depend on the other images.
        """
        indices_by_shape, results = defaultdict(list), dict[int, list[NDArray[Any]]]()
        for index, image in enumerate(images):
            indices_by_shape[image.shape].append(index)
        for shape, indices in indices_by_shape.items():
            batch_size = min(
                max(_DENSE_PIXELS_PER_BATCH // (shape[0] * shape[1]), 1), _MAX_IMAGES_PER_BATCH
            )
            for start in range(0, len(indices), batch_size):
                batch, batch_indices = (
                    np.zeros((batch_size, *shape), np.uint8),
                    indices[start : start + batch_size],
                )
                np.stack(
                    [images[index] for index in batch_indices], out=batch[: len(batch_indices)]
                )
                outputs = self._get_compiled_model(shape, preprocess, postprocess).predict_on_batch(
                    batch
                )
                results |= {
                    index: [output[row] for output in outputs]
                    for row, index in enumerate(batch_indices)
                }
        return [results[index] for index in range(len(images))]

    def _compile_model(
        self,
        shape: tuple[int, ...],
        preprocess: DeviceTransform,
        postprocess: DeviceTransform | None,
    ) -> Any:
        """Fuse the network and both transforms into one XLA-compiled model.

        `shape` is only a cache key. Each shape needs its own model, because TensorFlow makes a
        dimension dynamic once it has varied between calls.
        """
        keras, network = import_keras(), self._model

        class FusedModel(keras.Model):  # type: ignore[name-defined,misc]
            def __init__(self) -> None:
                super().__init__()
                self.network, self.built = network, True

            def call(self, images: Any) -> Any:
                """Run `preprocess`, the network and any `postprocess`. The maps are float32."""
                network_input = preprocess(keras.ops, keras.ops.cast(images, "float32"))
                maps = [
                    keras.ops.cast(output, "float32")
                    for output in keras.tree.flatten(network(network_input))
                ]
                return postprocess(keras.ops, maps) if postprocess else maps

        fused_model = FusedModel()
        fused_model.compile(jit_compile=True)
        return fused_model


class KerasPatchEncoder(_KerasNetwork):
    """A `PatchEncoder` that Keras runs. The constructor is that of `_KerasNetwork`."""

    def __call__(self, crops: GrayImage) -> FloatArray:
        return np.asarray(self._model.predict_on_batch(crops), np.float32)


class KerasClassifierNetwork(_KerasNetwork):
    """A `ClassifierNetwork` that is compiled and warmed up for up to three batch sizes on creation.

    Each batch is zero-padded to the smallest of `batch_sizes` that fits it.

    Args:
        model_directory: The directory that contains the Keras file.
        half_precision: Whether to compute in mixed float16 instead of float32.
        device: The device name to report, such as `GPU`. It does not select the device.
        max_batch_size: The largest batch size. It is reduced if the crops are large.
    """

    def __init__(
        self,
        model_directory: Path,
        *,
        half_precision: bool,
        device: str,
        max_batch_size: int = 2048,
    ) -> None:
        super().__init__(model_directory, half_precision=half_precision, device=device)
        self._model.compile(jit_compile=True)
        crop_size = self._model.input_shape[1]
        max_batch_size = min(
            max_batch_size, 1 << max(_CLASSIFIER_PIXELS_PER_BATCH // crop_size**2, 1).bit_length()
        )
        self.batch_sizes = sorted(
            {max(max_batch_size // 64, 1), max(max_batch_size // 8, 1), max_batch_size}
        )
        for batch_size in self.batch_sizes:
            self(np.zeros((batch_size, crop_size, crop_size), np.uint8))

    def __call__(self, crops: GrayImage) -> tuple[FloatArray, FloatArray]:
        batch_size = self.batch_sizes[-1]
        batch_outputs = [
            self._predict_batch(crops[start : start + batch_size])
            for start in range(0, len(crops), batch_size)
        ]
        probabilities, novelty = (
            np.concatenate(output) for output in zip(*batch_outputs, strict=True)
        )
        return probabilities, novelty[:, 0]

    def _predict_batch(self, crops: GrayImage) -> list[FloatArray]:
        """Pad `crops` to the smallest of `batch_sizes` that fits, and return unpadded outputs."""
        crop_count = len(crops)
        batch_size = next(size for size in self.batch_sizes if size >= crop_count)
        if batch_size > crop_count:
            crops = np.pad(crops, ((0, batch_size - crop_count), (0, 0), (0, 0)))
        return [output[:crop_count] for output in self._model.predict_on_batch(crops)]


def clone_with_dtype_policy(model: Any, policy: str) -> Any:
    """Return a copy of the Keras `model`, with its weights, that uses the dtype policy `policy`.

    Layers whose names start with `FULL_PRECISION_PREFIX` keep their original policy.
    """
    keras = import_keras()

    def clone_layer(layer: Any) -> Any:
        """Copy `layer` without weights, with dtype `policy` unless it must stay in float32."""
        config = layer.get_config()
        if isinstance(layer, keras.Layer) and not layer.name.startswith(FULL_PRECISION_PREFIX):
            config["dtype"] = policy
        return type(layer).from_config(config)

    cloned_model = keras.models.clone_model(model, clone_function=clone_layer)
    cloned_model.set_weights(model.get_weights())
    return cloned_model
