"""The interfaces of loaded networks, which each inference backend implements."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage

DeviceTransform = Callable[[Any, Any], Any]
"""A pre- or postprocessing step on the network's device: `(keras.ops, tensors) -> tensors`."""


class LoadedNetwork(Protocol):
    """A network that is ready for inference.

    Attributes:
        device: A description of the device and backend, for the run summary.
    """

    device: str


class ClassifierNetwork(LoadedNetwork, Protocol):
    """A network that classifies square crops."""

    def __call__(self, crops: GrayImage) -> tuple[FloatArray, FloatArray]:
        """Return the (N, C) class probabilities and the (N,) novelty scores.

        Args:
            crops: (N, size, size) uint8 crops, where N is at least 1.
        """
        ...


class DenseNetwork(LoadedNetwork, Protocol):
    """A fully convolutional network, which outputs maps for an image of any size."""

    def __call__(self, network_input: FloatArray) -> list[FloatArray]:
        """Return a map for each output stride, given a preprocessed (1, H, W) `network_input`."""
        ...


@runtime_checkable
class BatchedDenseNetwork(Protocol):
    """A dense network that benefits from batching, and from minimal transfers to its device."""

    def predict_images(
        self,
        images: Sequence[GrayImage],
        preprocess: DeviceTransform,
        postprocess: DeviceTransform | None = None,
    ) -> list[list[NDArray[Any]]]:
        """Run inference, and return each image's list of outputs, without the batch axis.

        Args:
            images: (H, W) uint8 images, whose sizes may differ.
            preprocess: Converts an (N, H, W) float32 batch of gray levels to the network's input.
            postprocess: Converts the list of output maps to the list of tensors to return. With
                None, the maps are returned.
        """
        ...


class PatchEncoder(LoadedNetwork, Protocol):
    """A network that computes an embedding (a token) for each patch of a crop."""

    def __call__(self, crops: GrayImage) -> FloatArray:
        """Return the (N, rows, columns, C) patch tokens of N uint8 `crops`, for N of 1 or more."""
        ...
