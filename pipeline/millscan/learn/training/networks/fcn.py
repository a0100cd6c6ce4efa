"""The detector: a fully convolutional network with a feature pyramid, of about 700,000 weights.

Most weights are at the coarsest stride, where they need little computation. No layer is global, so
the input may have any size.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers
from numpy.random import Generator

from millscan.models.keras_backend import FULL_PRECISION_PREFIX

_STEM_CHANNELS = (16, 32)
_STAGE_SPECS = ((48, 1), (64, 2), (128, 2))  # (channels, residual layers) at each output stride
_PYRAMID_CHANNELS = (96, 48, 32)  # of the top-down path, coarsest first
_SYMMETRY_BREAKING_NOISE = 0.2  # as a fraction of a kernel's standard deviation


def _apply_conv_block(
    x: Any, channels: int, kernel_size: int = 3, stride: int = 1, *, residual: Any = None
) -> Any:
    """Apply convolution, batch normalization, the addition of any `residual`, and ReLU."""
    x = layers.Conv2D(channels, kernel_size, stride, padding="same", use_bias=False)(x)
    x = layers.BatchNormalization(momentum=0.95)(x)
    return layers.ReLU()(x if residual is None else layers.Add()([x, residual]))


def build_fcn_detector(class_count: int) -> Any:
    """Return an untrained Keras model from (N, H, W) inputs to maps at strides 8, 16 and 32.

    Each cell holds `class_count` logits and four box offsets, as `millscan.finders.detector.boxes`
    decodes them.
    """
    inputs = keras.Input((None, None), name="views")
    x = keras.ops.expand_dims(inputs, -1)
    # No batch normalization: on maps this large it would take a fifth of the training time.
    for channels in _STEM_CHANNELS:
        x = layers.ReLU()(layers.Conv2D(channels, 3, 2, "same", kernel_initializer="he_normal")(x))
    stages = []
    for channels, depth in _STAGE_SPECS:
        x = _apply_conv_block(x, channels, 3, 2)
        for _ in range(depth):
            x = _apply_conv_block(x, channels, residual=x)
        stages.append(x)

    context_maps = [_apply_conv_block(x, 48, 1)]
    for _ in range(3):  # each extends the receptive field by 64 pixels, to cover a long scratch
        context_maps.append(layers.MaxPooling2D(5, 1, "same")(context_maps[-1]))
    x = _apply_conv_block(
        _apply_conv_block(layers.Concatenate()([x, *context_maps[1:]]), _PYRAMID_CHANNELS[0], 1),
        _PYRAMID_CHANNELS[0],
    )
    levels = [x]
    for stage, channels in zip(stages[-2::-1], _PYRAMID_CHANNELS[1:], strict=True):
        top_down = layers.Conv2D(channels, 1, use_bias=False)(x)
        top_down = layers.UpSampling2D(interpolation="bilinear")(top_down)
        x = _apply_conv_block(_apply_conv_block(stage, channels, 1, residual=top_down), channels)
        levels.insert(0, x)

    output_maps = []
    for i, level in enumerate(levels):
        head = layers.Conv2D(class_count + 4, 1, name=f"{FULL_PRECISION_PREFIX}map_{i}")
        output_maps.append(head(level))
        # The initial biases predict no detections, and boxes four strides wide.
        head.set_weights([head.get_weights()[0] / 10, np.r_[[-4.5] * class_count, [1.5] * 4]])
    return keras.Model(inputs, output_maps)


def adapt_detector(
    network: Any,
    source_classes: Sequence[str],
    target_classes: Sequence[str],
    width_factor: int,
    rng: Generator,
) -> Any:
    """Return a copy of a detector with other classes and more channels, preserving its outputs.

    Args:
        network: A model from `build_fcn_detector` or from this function.
        source_classes: The classes of `network`, in output order.
        target_classes: The classes of the copy. A new one starts as the mean of the source classes.
        width_factor: The number of copies of each hidden channel.
        rng: Generates the noise that lets those copies diverge in training.
    """

    def clone_layer(layer: Any) -> Any:
        """Copy `layer` without weights, widening a convolution or sizing a head for the classes."""
        config = layer.get_config()
        if isinstance(layer, layers.Conv2D):
            is_head = layer.name.startswith(FULL_PRECISION_PREFIX)
            config["filters"] = len(target_classes) + 4 if is_head else width_factor * layer.filters
        return type(layer).from_config(config)

    def remap_head_weight(weight: Any) -> Any:
        """Map the class channels to `target_classes`, and keep the 4 box channels.

        A new class gets the mean of the source classes' weights.
        """
        class_weights, box_weights = weight[..., :-4], weight[..., -4:]
        columns = [
            class_weights[..., source_classes.index(name)]
            if name in source_classes
            else class_weights.mean(-1)
            for name in target_classes
        ]
        return np.concatenate([np.stack(columns, -1), box_weights], -1)

    adapted_network = keras.models.clone_model(network, clone_function=clone_layer)
    for layer in (layer for layer in adapted_network.layers if layer.weights):
        weights = network.get_layer(layer.name).get_weights()
        if layer.name.startswith(FULL_PRECISION_PREFIX):
            weights = list(map(remap_head_weight, weights))
        else:
            weights = [weight.repeat(width_factor, axis=-1) for weight in weights]
        if weights[0].ndim == 4 and weights[0].shape != layer.weights[0].shape:
            weights[0] = _split_input_channels(weights[0], width_factor, rng)
        layer.set_weights(weights)
    return adapted_network


def _split_input_channels(kernel: Any, copy_count: int, rng: Generator) -> Any:
    """Divide each input channel's weights among its copies, with zero-sum noise."""
    rows, columns, input_count, output_count = kernel.shape
    noise = rng.normal(
        0,
        _SYMMETRY_BREAKING_NOISE * kernel.std(),
        (rows, columns, input_count, copy_count, output_count),
    )
    split_kernel = kernel[:, :, :, None] / copy_count + noise - noise.mean(axis=3, keepdims=True)
    return split_kernel.reshape(rows, columns, input_count * copy_count, output_count)
