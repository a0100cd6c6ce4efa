"""Label-preserving augmentation of classifier crops, and batch sampling.

The ingot paper uses flips, contrast and sharpening. We add affine jitter, exposure, blur and noise.
Crops are never rotated by 90 degrees: on a line, a defect's orientation indicates its class.
"""

from collections.abc import Iterator
from typing import cast

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage


def apply_paper_augmentation(crop: GrayImage, rng: Generator) -> GrayImage:
    """Return `crop` with the ingot paper's random flips, sharpening and contrast change."""
    image = cast(FloatArray, _flip_randomly(crop, rng).astype(np.float32))
    if rng.random() < 0.5:
        image = _sharpen_image(image, rng.uniform(0, 1))
    mean = image.mean()
    return _to_uint8(mean + (image - mean) * np.float32(rng.uniform(0.8, 1.4)))


def apply_strong_augmentation(crop: GrayImage, rng: Generator) -> GrayImage:
    """Return the square `crop` with random flips, warp, sharpness, contrast, gain and noise."""
    size = len(crop)
    angle = rng.normal(0, 0.05)
    matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix *= np.exp(rng.uniform(-0.15, 0.2) + rng.normal(0, 0.06, 2))
    shift = size / 2 - matrix @ [size / 2, size / 2] + rng.uniform(-0.08, 0.08, 2) * size
    image = cast(FloatArray, _flip_randomly(crop, rng).astype(np.float32))
    if rng.random() < 0.75:
        affine = np.c_[matrix, shift]
        image = cast(
            FloatArray, cv2.warpAffine(image, affine, (size, size), borderMode=cv2.BORDER_REFLECT)
        )
    if rng.random() < 0.4:
        image = _sharpen_image(image, rng.uniform(-0.7, 0.8))
    mean = image.mean()
    image = mean + (image - mean) * np.float32(np.exp(rng.uniform(-0.3, 0.3)))
    image *= np.float32(rng.uniform(0.55, 1.45) if rng.random() < 0.5 else 1)
    if rng.random() < 0.25:
        image += np.float32(rng.uniform(0, 3)) * rng.standard_normal(image.shape, np.float32)
    return _to_uint8(image)


def apply_no_augmentation(crop: GrayImage, rng: Generator) -> GrayImage:
    """Return `crop` unchanged. `rng` is unused."""
    return crop


def sample_batch_indices(
    labels: NDArray[np.intp], batch_size: int, balance: float, rng: Generator
) -> Iterator[NDArray[np.intp]]:
    """Yield shuffled batches of indices into `labels` indefinitely, oversampling rare classes.

    Args:
        labels: (N,) class indices.
        batch_size: Indices per batch.
        balance: 0 preserves the class frequencies, and 1 makes them equal.
        rng: Used to shuffle, and to round the repeat factors stochastically.
    """
    class_sizes = np.bincount(labels)[labels]
    repeat_factors = (class_sizes.max() / class_sizes) ** balance
    pending = np.empty(0, np.intp)
    while True:
        while len(pending) < batch_size:
            repeats = (repeat_factors + rng.random(len(labels))).astype(int)
            pending = np.r_[pending, rng.permutation(np.repeat(np.arange(len(labels)), repeats))]
        yield pending[:batch_size]
        pending = pending[batch_size:]


def _flip_randomly(crop: GrayImage, rng: Generator) -> GrayImage:
    """Return a view of `crop`, with each axis flipped independently with probability 0.5."""
    y_step, x_step = 2 * rng.integers(2, size=2) - 1
    return crop[::y_step, ::x_step]


def _sharpen_image(image: FloatArray, amount: float) -> FloatArray:
    """Apply a 3 x 3 unsharp mask. A negative `amount` blurs."""
    return cast(FloatArray, cv2.addWeighted(image, 1 + amount, cv2.blur(image, (3, 3)), -amount, 0))


def _to_uint8(image: FloatArray) -> GrayImage:
    """Round and clip `image` to 0 to 255, without rescaling."""
    return cast(GrayImage, cv2.convertScaleAbs(cv2.threshold(image, 0, 0, cv2.THRESH_TOZERO)[1]))
