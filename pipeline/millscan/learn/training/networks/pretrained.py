"""Input normalization and weight loading for ImageNet models in timm's layout."""

from pathlib import Path
from typing import Any

from keras import layers
from safetensors import SafetensorError
from safetensors.numpy import load_file

from millscan.core.errors import ConfigError

_RgbValues = tuple[float, float, float]


def normalize_imagenet_input(images: Any, *, mean: _RgbValues, std: _RgbValues) -> Any:
    """Replicate grayscale images to three channels, normalized as in pretraining.

    Args:
        images: An (N, H, W, 1) tensor of gray levels from 0 to 255.
        mean: The mean of each channel, on a scale of 0 to 1.
        std: The standard deviation of each channel, on the same scale.
    """
    scale = [1 / (255 * channel_std) for channel_std in std]
    offset = [
        -channel_mean / channel_std for channel_mean, channel_std in zip(mean, std, strict=True)
    ]
    return layers.Rescaling(scale, offset)(layers.Concatenate()([images] * 3))


def load_pretrained_weights(model: Any, weights_path: Path) -> None:
    """Load each layer of `model` with a dot in its name from the tensors in `weights_path`.

    Raises:
        ConfigError: The file is not in safetensors format, or a tensor is missing or mismatched.
    """
    try:
        tensors = load_file(weights_path)
        for layer in (layer for layer in model.layers if "." in layer.name):
            if isinstance(layer, layers.BatchNormalization):
                keys = ["weight", "bias", "running_mean", "running_var"]
            else:
                keys = ["weight", "bias"] if layer.use_bias else ["weight"]
            weights = [tensors[f"{layer.name}.{key}"] for key in keys]
            layer.set_weights(
                [weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight for weight in weights]
            )
    except (SafetensorError, KeyError, ValueError) as error:
        raise ConfigError(
            f"{weights_path} is not a safetensors file for this network: {error}"
        ) from error
