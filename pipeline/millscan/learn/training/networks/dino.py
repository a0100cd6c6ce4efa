"""The first blocks of DINOv2-small (Oquab et al., 2023), loaded from weights in timm's layout."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import keras
import numpy as np
from keras import layers, ops
from safetensors import SafetensorError
from safetensors.numpy import load_file

from millscan.core.errors import ConfigError
from millscan.models.keras_backend import FULL_PRECISION_PREFIX

PATCH_SIZE_PX = 14
_HEAD_COUNT = 6
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def build_dino_encoder(
    weights_path: Path, input_shape: tuple[int, int], block_indices: Sequence[int]
) -> Any:
    """Return a Keras model from (N, H, W) uint8 crops to (N, rows, columns, C) unit patch tokens.

    Args:
        weights_path: The safetensors file of DINOv2-small.
        input_shape: (H, W) in pixels. There is one token per `PATCH_SIZE_PX` along each axis.
        block_indices: The zero-based transformer blocks whose outputs are concatenated.

    Raises:
        ConfigError: The file does not hold this network's weights.
    """
    try:
        return _build_encoder(load_file(weights_path), input_shape, block_indices)
    except (SafetensorError, KeyError, ValueError) as error:
        raise ConfigError(
            f"{weights_path} is not the safetensors file of DINOv2-small in timm's layout: {error}"
        ) from error


def apply_l2_normalization(x: Any) -> Any:
    """Return the tensor `x` with unit L2 norm along its last axis, computed in full precision."""
    return layers.UnitNormalization(
        name=f"{FULL_PRECISION_PREFIX}{keras.backend.get_uid(FULL_PRECISION_PREFIX)}"
    )(x)


def _subtract_mean(values: Any) -> Any:
    """Center `values` along the last axis.

    If every term of a token has zero mean, layer normalization reduces to scaling, which is faster.
    """
    return values - values.mean(axis=-1, keepdims=True)


def _apply_with_weights(layer: Any, x: Any, *weights: Any) -> Any:
    """Return `layer(x)`, and set the weights of the layer that this call builds."""
    output = layer(x)
    layer.set_weights(weights)
    return output


def _build_encoder(
    tensors: dict[str, Any], input_shape: tuple[int, int], block_indices: Sequence[int]
) -> Any:
    """Build a DINOv2 Keras model from the weights in `tensors`.

    It maps uint8 crops of `input_shape` to (batch, patch rows, patch columns, features): the patch
    tokens of the blocks `block_indices`, concatenated to unit length.
    """
    rows, columns, width = (
        input_shape[0] // PATCH_SIZE_PX,
        input_shape[1] // PATCH_SIZE_PX,
        len(tensors["norm.weight"]),
    )
    token_count = rows * columns + 1

    def apply_input_projection(
        unit_tokens: Any,
        norm_name: str,
        name: str,
        scale: float = 1,
        output_slice: slice = slice(None),
    ) -> Any:
        """Apply the dense layer `name`, with the preceding layer normalization folded into it."""
        kernel, bias = (
            tensors[f"{name}.weight"][output_slice].T,
            tensors[f"{name}.bias"][output_slice],
        )
        bias = bias + tensors[f"{norm_name}.bias"] @ kernel
        kernel = kernel * tensors[f"{norm_name}.weight"][:, None] * width**0.5
        return _apply_with_weights(
            layers.Dense(len(bias)), unit_tokens, kernel * scale, bias * scale
        )

    def apply_output_projection(x: Any, name: str, layer_scale_name: str) -> Any:
        """Apply the dense layer `name`, with the following LayerScale and centering folded in."""
        kernel, bias = tensors[f"{name}.weight"].T, tensors[f"{name}.bias"]
        weights = (_subtract_mean(weight * tensors[layer_scale_name]) for weight in (kernel, bias))
        return _apply_with_weights(layers.Dense(width), x, *weights)

    def apply_attention(unit_tokens: Any, block: str) -> Any:
        """Return the multi-head self-attention of `block`, before its output projection."""

        def project_heads(qkv_index: int, axes: tuple[int, ...], scale: float = 1) -> Any:
            """Return the query (0), key (1) or value (2), split by head and permuted by `axes`."""
            output_slice = slice(qkv_index * width, (qkv_index + 1) * width)
            x = apply_input_projection(
                unit_tokens, f"{block}.norm1", f"{block}.attn.qkv", scale, output_slice
            )
            return ops.transpose(
                ops.reshape(x, (-1, token_count, _HEAD_COUNT, width // _HEAD_COUNT)), axes
            )

        query, key = (
            project_heads(0, (0, 2, 1, 3), (_HEAD_COUNT / width) ** 0.5),
            project_heads(1, (0, 2, 3, 1)),
        )
        attended = ops.matmul(ops.softmax(ops.matmul(query, key)), project_heads(2, (0, 2, 1, 3)))
        return ops.reshape(ops.transpose(attended, (0, 2, 1, 3)), (-1, token_count, width))

    crops = keras.Input(input_shape, dtype="uint8", name="crops")
    x, outputs = _embed_patches(crops, tensors, rows, columns), []
    for block_index in range(max(block_indices) + 1):
        block = f"blocks.{block_index}"
        x += apply_output_projection(
            apply_attention(apply_l2_normalization(x), block),
            f"{block}.attn.proj",
            f"{block}.ls1.gamma",
        )
        hidden = apply_input_projection(
            apply_l2_normalization(x), f"{block}.norm2", f"{block}.mlp.fc1"
        )
        x += apply_output_projection(
            ops.gelu(hidden, approximate=True), f"{block}.mlp.fc2", f"{block}.ls2.gamma"
        )
        if block_index in block_indices:
            scaled = apply_l2_normalization(x[:, 1:]) * (tensors["norm.weight"] * width**0.5)
            outputs.append(apply_l2_normalization(scaled + tensors["norm.bias"]))
    tokens = ops.concatenate(outputs, -1) / len(block_indices) ** 0.5
    return keras.Model(crops, ops.reshape(tokens, (-1, rows, columns, width * len(block_indices))))


def _embed_patches(crops: Any, tensors: dict[str, Any], rows: int, columns: int) -> Any:
    """Return the class token and the patch tokens. The RGB kernel is folded into one channel."""
    rgb_kernel = tensors["patch_embed.proj.weight"].transpose(2, 3, 0, 1) / _IMAGENET_STD
    kernel = rgb_kernel.sum(axis=-1)[:, :, None]
    bias = tensors["patch_embed.proj.bias"] - (rgb_kernel * _IMAGENET_MEAN).sum(axis=(0, 1, 3))
    images = ops.expand_dims(ops.cast(crops, "float32") / 255, -1)
    patches = _apply_with_weights(
        layers.Conv2D(len(bias), PATCH_SIZE_PX, PATCH_SIZE_PX),
        images,
        *map(_subtract_mean, (kernel, bias)),
    )
    tokens = layers.ZeroPadding1D((1, 0))(layers.Reshape((rows * columns, -1))(patches))

    class_position, patch_positions = tensors["pos_embed"][0, :1], tensors["pos_embed"][0, 1:]
    grid_size = round(len(patch_positions) ** 0.5)
    planes = patch_positions.T.reshape(-1, grid_size, grid_size)
    resized_planes = [
        cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_AREA) for plane in planes
    ]
    positions = np.vstack(
        [class_position + tensors["cls_token"][0], np.reshape(resized_planes, (len(bias), -1)).T]
    )
    # An Embedding layer stores the position embeddings as weights, so that they are serialized.
    indices = ops.cast(ops.cumsum(ops.ones_like(tokens[:, :, 0]), axis=1) - 1, "int32")
    return tokens + _apply_with_weights(
        layers.Embedding(*positions.shape), indices, _subtract_mean(positions)
    )
