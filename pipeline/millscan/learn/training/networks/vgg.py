"""VGG16 and the strip paper's variants of its head. Layer names match timm's weights."""

from typing import Any

from keras import layers

from millscan.learn.training.networks.pretrained import normalize_imagenet_input

_BLOCK_SPECS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # (channels, convolutions)


def build_vgg16_convolutions(images: Any) -> Any:
    """Return VGG16's last feature map, at stride 32, for (N, H, W, 1) grayscale `images`."""
    x = normalize_imagenet_input(images, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    layer_index = 0
    for channels, conv_count in _BLOCK_SPECS:
        for _ in range(conv_count):
            name = f"features.{layer_index}"
            x = layers.Conv2D(channels, 3, padding="same", activation="relu", name=name)(x)
            layer_index += 2
        x = layers.MaxPooling2D()(x)
        layer_index += 1
    return x


def build_vgg16_backbone(
    images: Any, *, dense_units: tuple[int, ...] = (4096, 4096), use_batch_norm: bool = False
) -> Any:
    """Return the embedding tensor of VGG16.

    Args:
        images: An (N, size, size, 1) tensor of gray levels.
        dense_units: The width of each dense layer. The paper's variant D has one layer of 512.
        use_batch_norm: Whether batch normalization follows them, as in the paper's variant B.
    """
    x = layers.Flatten()(build_vgg16_convolutions(images))
    for units in dense_units:
        x = layers.Dense(units, activation="relu")(x)
    return layers.BatchNormalization(momentum=0.9)(x) if use_batch_norm else x
