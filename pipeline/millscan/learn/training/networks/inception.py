"""Inception-v3 (Szegedy et al., 2016). Layer names match timm's weights.

Keras's version has no scale in its batch normalization, so it cannot load those weights.
"""

from typing import Any

from keras import layers

from millscan.learn.training.networks.pretrained import normalize_imagenet_input

_ConvSpec = tuple[str, int, Any]  # (layer name suffix, channels, kernel size)
_ROW_KERNEL, _COLUMN_KERNEL = (1, 7), (7, 1)


def build_inception_v3_backbone(images: Any) -> Any:
    """Return the (N, 2048) embedding tensor of (N, size, size, 1) grayscale `images`."""
    x = normalize_imagenet_input(images, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
    x = _apply_conv_block(x, "Conv2d_1a_3x3", 32, 3, stride=2, padding="valid")
    x = _apply_conv_block(x, "Conv2d_2a_3x3", 32, 3, padding="valid")
    x = layers.MaxPooling2D(3, 2)(_apply_conv_block(x, "Conv2d_2b_3x3", 64, 3))
    x = _apply_conv_block(x, "Conv2d_3b_1x1", 80, 1)
    x = layers.MaxPooling2D(3, 2)(_apply_conv_block(x, "Conv2d_4a_3x3", 192, 3, padding="valid"))

    for block, pool_channels in (("5b", 32), ("5c", 64), ("5d", 64)):
        branch_5x5: list[_ConvSpec] = [("5x5_1", 48, 1), ("5x5_2", 64, 5)]
        x = _apply_mixed_block(
            x,
            block,
            [[("1x1", 64, 1)], branch_5x5, _create_double_3x3_specs(64, 96, 96)],
            pool_channels,
        )
    x = _apply_reduction_block(x, "6a", [[("3x3", 384, 3)], _create_double_3x3_specs(64, 96, 96)])
    for block, width in (("6b", 128), ("6c", 160), ("6d", 160), ("6e", 192)):
        branch_7x7: list[_ConvSpec] = [
            ("7x7_1", width, 1),
            ("7x7_2", width, _ROW_KERNEL),
            ("7x7_3", 192, _COLUMN_KERNEL),
        ]
        shapes = (
            (width, 1),
            (width, _COLUMN_KERNEL),
            (width, _ROW_KERNEL),
            (width, _COLUMN_KERNEL),
            (192, _ROW_KERNEL),
        )
        branch_double_7x7: list[_ConvSpec] = [
            (f"7x7dbl_{i}", *shape) for i, shape in enumerate(shapes, 1)
        ]
        x = _apply_mixed_block(x, block, [[("1x1", 192, 1)], branch_7x7, branch_double_7x7], 192)
    branch_7x7x3: list[_ConvSpec] = [
        (f"7x7x3_{i}", 192, kernel_size)
        for i, kernel_size in enumerate((1, _ROW_KERNEL, _COLUMN_KERNEL, 3), 1)
    ]
    x = _apply_reduction_block(x, "7a", [[("3x3_1", 192, 1), ("3x3_2", 320, 3)], branch_7x7x3])
    for block in ("7b", "7c"):
        outputs = [_apply_branch(x, block, [("1x1", 320, 1)])]
        stems: dict[str, list[_ConvSpec]] = {
            "3x3_2": [("3x3_1", 384, 1)],
            "3x3dbl_3": _create_double_3x3_specs(448, 384),
        }
        for fork_name, specs in stems.items():
            stem = _apply_branch(x, block, specs)
            outputs.append(_apply_branch(stem, block, [(f"{fork_name}a", 384, (1, 3))]))
            outputs.append(_apply_branch(stem, block, [(f"{fork_name}b", 384, (3, 1))]))
        x = layers.Concatenate()([*outputs, _apply_pool_branch(x, block, 192)])
    return layers.GlobalAveragePooling2D()(x)


def _create_double_3x3_specs(*channels: int) -> list[_ConvSpec]:
    """Return (name, channels, kernel size) for a 1x1 convolution followed by 3x3 convolutions."""
    return [(f"3x3dbl_{i}", width, 1 if i == 1 else 3) for i, width in enumerate(channels, 1)]


def _apply_conv_block(
    x: Any, name: str, channels: int, kernel_size: Any, stride: int = 1, padding: str = "same"
) -> Any:
    """Apply convolution (`{name}.conv`), batch normalization (`{name}.bn`) and ReLU."""
    x = layers.Conv2D(channels, kernel_size, stride, padding, use_bias=False, name=f"{name}.conv")(
        x
    )
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9, name=f"{name}.bn")(x))


def _apply_branch(x: Any, block: str, specs: list[_ConvSpec]) -> Any:
    """Apply one convolution block per entry of `specs`, in sequence."""
    for name, channels, kernel_size in specs:
        x = _apply_conv_block(x, f"Mixed_{block}.branch{name}", channels, kernel_size)
    return x


def _apply_pool_branch(x: Any, block: str, channels: int) -> Any:
    """Apply zero-padded 3x3 average pooling at stride 1, then a 1x1 convolution block."""
    # The source model includes the padding in the average, which Keras's "same" padding does not.
    pooled = layers.AveragePooling2D(3, 1)(layers.ZeroPadding2D()(x))
    return _apply_branch(pooled, block, [("_pool", channels, 1)])


def _apply_mixed_block(
    x: Any, block: str, branches: list[list[_ConvSpec]], pool_channels: int
) -> Any:
    """Apply `branches` and a pooling branch to `x` in parallel, and concatenate the channels."""
    outputs = [_apply_branch(x, block, specs) for specs in branches]
    return layers.Concatenate()([*outputs, _apply_pool_branch(x, block, pool_channels)])


def _apply_reduction_block(x: Any, block: str, branches: list[list[_ConvSpec]]) -> Any:
    """Halve the resolution: the last convolution of each branch has a stride of 2."""
    outputs = [
        _apply_conv_block(
            _apply_branch(x, block, specs),
            f"Mixed_{block}.branch{name}",
            channels,
            kernel_size,
            2,
            "valid",
        )
        for *specs, (name, channels, kernel_size) in branches
    ]
    return layers.Concatenate()([*outputs, layers.MaxPooling2D(3, 2)(x)])
