"""millscan's compact backbone: seven convolutions, about 210,000 weights, trained from scratch."""

from typing import Any

from keras import layers, ops

from millscan.models.keras_backend import FULL_PRECISION_PREFIX

# (channels, stride) of each convolution
_CONV_SPECS = ((16, 2), (32, 2), (32, 1), (64, 2), (64, 1), (96, 2), (96, 1))


def build_compact_backbone(images: Any) -> Any:
    """Return the (N, 192) embedding tensor of (N, size, size, 1) grayscale `images`."""
    # Both input channels are invariant to illumination gain. The first preserves defect contrast.
    # The second is the high-pass texture at unit RMS, which uneven illumination would dominate.
    contrast = images / (ops.mean(images, axis=(1, 2), keepdims=True) + 1) - 1
    vertical_mean = layers.AveragePooling2D((5, 1), 1, "same", name=f"{FULL_PRECISION_PREFIX}down")(
        contrast
    )
    high_pass = contrast - layers.AveragePooling2D(
        (1, 5), 1, "same", name=f"{FULL_PRECISION_PREFIX}across"
    )(vertical_mean)
    texture_rms = ops.sqrt(ops.mean(ops.square(high_pass), axis=(1, 2), keepdims=True) + 2e-5)
    x = layers.Concatenate()([contrast * 4, high_pass / texture_rms])
    for channels, stride in _CONV_SPECS:
        x = layers.Conv2D(channels, 3, stride, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    # Average pooling describes texture. Max pooling preserves the response to one small defect.
    pooled = [layers.GlobalAveragePooling2D()(x), layers.GlobalMaxPooling2D()(x)]
    return layers.Concatenate()(pooled)
