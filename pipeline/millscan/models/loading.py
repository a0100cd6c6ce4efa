"""Loading a network on the selected device. Only the backend in use is imported."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

from millscan.config.site import Device
from millscan.core.errors import NoGpuError
from millscan.models.network import ClassifierNetwork, DenseNetwork, LoadedNetwork, PatchEncoder


@cache
def has_gpu() -> bool:
    """Return whether the NVIDIA driver exposes a GPU to this process.

    The driver is queried directly, because querying a framework would take seconds.
    """
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def load_classifier_network(
    model_directory: Path, device: Device = "cpu", thread_count: int = 1
) -> ClassifierNetwork:
    """Load a classifier network for inference.

    Args:
        model_directory: The directory that contains the network's ONNX and Keras files.
        device: `cpu` uses ONNX Runtime, and `gpu` uses Keras in half precision. `auto` falls back
            to the CPU if the GPU is unusable.
        thread_count: The maximum number of inference threads on the CPU.

    Raises:
        NoGpuError: `device` is `gpu`, and no GPU is usable.
        ConfigError: The network cannot be loaded.
    """

    def load_on_gpu() -> ClassifierNetwork:
        """Load the Keras file, in half precision."""
        from millscan.models.keras_backend import KerasClassifierNetwork

        return KerasClassifierNetwork(model_directory, half_precision=True, device="GPU")

    def load_on_cpu() -> ClassifierNetwork:
        """Load the ONNX file, with `thread_count` threads."""
        from millscan.models.onnx_backend import OnnxClassifierNetwork

        return OnnxClassifierNetwork(model_directory, thread_count)

    return _load_on_device(device, load_on_gpu, load_on_cpu)


def load_dense_network(model_directory: Path, device: Device = "cpu") -> DenseNetwork:
    """Load a detector's or segmentation model's network for inference.

    Args:
        model_directory: The directory that contains the network's ONNX and Keras files.
        device: `cpu` uses ONNX Runtime, and `gpu` uses Keras in half precision. `auto` falls back
            to the CPU if the GPU is unusable.

    Raises:
        NoGpuError: `device` is `gpu`, and no GPU is usable.
        ConfigError: The network cannot be loaded.
    """

    def load_on_gpu() -> DenseNetwork:
        """Load the Keras file, in half precision."""
        from millscan.models.keras_backend import KerasDenseNetwork

        return KerasDenseNetwork(model_directory, half_precision=True, device="GPU")

    def load_on_cpu() -> DenseNetwork:
        """Load the ONNX file."""
        from millscan.models.onnx_backend import OnnxDenseNetwork

        return OnnxDenseNetwork(model_directory)

    return _load_on_device(device, load_on_gpu, load_on_cpu)


def load_patch_encoder(
    model_directory: Path, device: Device = "cpu", thread_count: int = 1
) -> PatchEncoder:
    """Load a patch encoder for inference.

    Args:
        model_directory: The directory that contains the network's ONNX and Keras files.
        device: `cpu` uses ONNX Runtime, and `gpu` uses Keras in half precision. `auto` falls back
            to the CPU if the GPU is unusable.
        thread_count: The maximum number of inference threads on the CPU.

    Raises:
        NoGpuError: `device` is `gpu`, and no GPU is usable.
        ConfigError: The network cannot be loaded.
    """

    def load_on_gpu() -> PatchEncoder:
        """Load the Keras file, in half precision."""
        from millscan.models.keras_backend import KerasPatchEncoder

        return KerasPatchEncoder(model_directory, half_precision=True, device="GPU")

    def load_on_cpu() -> PatchEncoder:
        """Load the ONNX file, with `thread_count` threads."""
        from millscan.models.onnx_backend import OnnxPatchEncoder

        return OnnxPatchEncoder(model_directory, thread_count)

    return _load_on_device(device, load_on_gpu, load_on_cpu)


def _load_on_device[Loaded: LoadedNetwork](
    device: Device, load_on_gpu: Callable[[], Loaded], load_on_cpu: Callable[[], Loaded]
) -> Loaded:
    """With `device="auto"`, fall back to the CPU if the GPU is unusable, and record why."""
    fallback_reason = ""
    if device != "cpu":
        from millscan.models import keras_backend

        try:
            keras_backend.require_gpu()
            return load_on_gpu()
        except NoGpuError as error:
            if device == "gpu":
                raise
            fallback_reason = f". A GPU is present, but {error}"
    network = load_on_cpu()
    network.device += fallback_reason
    return network
