"""Synthetic defects of random shape and shading, which can be injected into any image of metal.

They model no physical process. They are varied enough that a network can only distinguish them from
the surrounding metal by learning the appearance of that metal.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from millscan.core.arrays import FloatArray, GrayImage
from millscan.simulation.ingot_defects import sample_log_uniform

_CONTRAST_RANGE = (0.06, 0.85)
# Of shading a defect with the image's own texture, so that a synthetic appearance is not a cue.
_SAMPLED_TEXTURE_PROBABILITY = 0.5
# Of altering the metal's texture as well as its brightness.
_TEXTURE_CHANGE_PROBABILITY = 0.3
# Of each orientation of a defect's long axis. Rolling elongates defects along the line.
_LONGITUDINAL_PROBABILITY, _TRANSVERSE_PROBABILITY = 0.4, 0.2
_MIN_MEAN_DIFFERENCE = 2.5  # in gray levels; a fainter defect is discarded


def generate_multiscale_noise(shape: tuple[int, ...], rng: Generator) -> FloatArray:
    """Generate noise of `shape` (H, W), with zero mean and unit standard deviation.

    It is a randomly weighted sum of scales from 1 to 50 pixels, often stretched along one axis.
    """
    noise, scale_exponent = np.zeros(shape, np.float32), rng.uniform(-0.4, 0.9)
    stretch_factors = np.exp(np.maximum(rng.normal(0, 1.2) * np.array([1, -1]), 0))
    for scale in (1, 2, 4, 9, 20, 50):
        coarse_noise = rng.standard_normal(
            (shape / (scale * stretch_factors)).astype(int) + 2, np.float32
        )
        noise += (
            scale**scale_exponent
            * rng.random()
            * cv2.resize(coarse_noise, shape[::-1], interpolation=cv2.INTER_CUBIC)
        )
    return (noise - noise.mean()) / (noise.std() + 1e-6)


def _generate_blob(width: float, length: float, roughness: float, rng: Generator) -> FloatArray:
    """Return the alpha mask of a vertical ellipse, perturbed by noise of amplitude `roughness`."""
    y, x = np.ogrid[-1.3 : 1.3 : (1.3 * length + 3) * 1j, -1.3 : 1.3 : (1.3 * width + 3) * 1j]
    signed_distance = 1 - np.hypot(x, y)
    signed_distance += (
        roughness
        * generate_multiscale_noise(signed_distance.shape, rng)
        * (signed_distance + 0.3).clip(0, 0.5)
    )
    return (signed_distance * sample_log_uniform(rng, 1.5, 12)).clip(0, 1).astype(np.float32)


def _generate_spot(max_length: float, rng: Generator) -> FloatArray:
    """Return the alpha mask of a blob 3 to 24 pixels wide and at most 4 times as long."""
    width = sample_log_uniform(rng, 3, 24)
    return _generate_blob(
        width, min(width * sample_log_uniform(rng, 1, 4), max_length), rng.uniform(0, 0.6), rng
    )


def _generate_patch(max_length: float, rng: Generator) -> FloatArray:
    """Return the alpha mask of a rough blob, from 20 pixels to `max_length` long."""
    length = sample_log_uniform(rng, min(20, max_length), max_length)
    return _generate_blob(
        length / sample_log_uniform(rng, 1, 4), length, rng.uniform(0.2, 1.2), rng
    )


def _generate_specks(max_length: float, rng: Generator) -> FloatArray:
    """Return the alpha mask of random specks within a patch."""
    envelope = _generate_patch(max_length, rng)
    noise = generate_multiscale_noise(envelope.shape, rng)
    noise = cv2.GaussianBlur(noise, (0, 0), 1) - cv2.GaussianBlur(noise, (0, 0), rng.uniform(2, 6))
    return envelope * (2 * (noise / (noise.std() + 1e-6) - rng.uniform(0.3, 1.6))).clip(0, 1)


def _generate_strokes(
    max_length: float, jitter_px: float, stroke_count: int, rng: Generator
) -> FloatArray:
    """Return the alpha mask of roughly parallel, vertical strokes with tapered ends.

    `jitter_px` is the standard deviation of a stroke's lateral step from one row to the next.
    """
    length, max_offset = (
        int(sample_log_uniform(rng, min(16, max_length), max_length)),
        sample_log_uniform(rng, 2, 25),
    )
    rows = np.arange(length)
    parabola = rng.normal(0, 0.08) * (rows - length / 2) ** 2 / length
    paths = parabola + rng.normal(0, jitter_px, (stroke_count, length)).cumsum(axis=1)
    paths += rng.uniform(0, max_offset, (stroke_count, 1))
    paths += 6 - paths.min()
    columns = np.arange(int(paths.max()) + 7)
    alpha = np.zeros((length, len(columns)), np.float32)
    for index, path in enumerate(paths):
        start_trim, end_trim = (rng.uniform(0, 0.4, 2) * length * bool(index)).astype(int)
        taper = (np.minimum(rows - start_trim, length - end_trim - rows) / 8).clip(0, 1)[:, None]
        stroke_alpha = (
            sample_log_uniform(rng, 0.4, 3) + 0.5 - np.abs(columns - path[:, None])
        ).clip(0, 1)
        alpha = np.maximum(alpha, stroke_alpha * taper, dtype=np.float32)
    return alpha


def _generate_scratch(max_length: float, rng: Generator) -> FloatArray:
    """Return the alpha mask of 1 to 6 nearly straight strokes."""
    return _generate_strokes(max_length, 0.03, int(sample_log_uniform(rng, 1, 7)), rng)


def _generate_crack(max_length: float, rng: Generator) -> FloatArray:
    """Return the alpha mask of 1 or 2 jagged strokes."""
    return _generate_strokes(
        max_length, rng.uniform(0.3, 1), int(sample_log_uniform(rng, 1, 3)), rng
    )


def _generate_band(max_length: float, rng: Generator) -> FloatArray:
    """Return a uniform rectangle up to 1.5 `max_length` long, as left by a roll or a line stop."""
    width = int(
        sample_log_uniform(rng, 1, 8)
        if rng.random() < 0.7
        else sample_log_uniform(rng, 8, max_length + 8)
    )
    return np.ones(
        (int(sample_log_uniform(rng, max_length / 3, 1.5 * max_length)) + 1, width), np.float32
    )


# Each returns an alpha mask. They are sampled uniformly, so a repeated entry has twice the weight.
_SHAPE_GENERATORS: tuple[tuple[str, Callable[[float, Generator], FloatArray]], ...] = (
    ("spot", _generate_spot),
    ("spot", _generate_spot),
    ("patch", _generate_patch),
    ("specks", _generate_specks),
    ("scratch", _generate_scratch),
    ("crack", _generate_crack),
    ("band", _generate_band),
)


def _rotate_mask(alpha: FloatArray, rng: Generator) -> FloatArray:
    """Rotate `alpha` by a random angle, and crop it to its bounding box, which may be empty."""
    candidate_angles = [0, 90, rng.uniform(0, 360)]
    angle_deg = rng.choice(
        candidate_angles,
        p=[
            _LONGITUDINAL_PROBABILITY,
            _TRANSVERSE_PROBABILITY,
            1 - _LONGITUDINAL_PROBABILITY - _TRANSVERSE_PROBABILITY,
        ],
    ) + rng.normal(0, 2)
    side = int(np.hypot(*alpha.shape)) + 2
    center = np.array(alpha.shape[::-1]) / 2
    transform = cv2.getRotationMatrix2D(center.tolist(), angle_deg, 1)
    transform[:, 2] += side / 2 - center
    alpha = np.asarray(cv2.warpAffine(alpha, transform, (side, side)), np.float32)
    x, y, width, height = cv2.boundingRect((alpha > 0.1).view(np.uint8))
    return alpha[y : y + height, x : x + width]


def _sample_texture(image: GrayImage, shape: tuple[int, ...], rng: Generator) -> FloatArray:
    """Return a random, possibly transposed crop of `image`, resized to `shape` and standardized."""
    source = image.T if rng.random() < 0.5 else image
    crop_shape = np.clip(
        np.divide(shape, sample_log_uniform(rng, 0.7, 2.5)), 1, source.shape
    ).astype(int)
    y, x = rng.integers(source.shape - crop_shape + 1)
    crop = cv2.resize(
        source[y : y + crop_shape[0], x : x + crop_shape[1]].astype(np.float32), shape[::-1]
    )
    return (crop - crop.mean()) / (crop.std() + 1e-3)


def _generate_shading(alpha: FloatArray, image: GrayImage, rng: Generator) -> FloatArray:
    """Return a defect's brightness change, as a fraction of the metal's gray level.

    It combines a constant offset, mottling and, optionally, the directional lighting of a relief.
    """
    offset: Any = rng.choice([-1, -1, 1]) * rng.uniform(0.3, 1)
    if rng.random() < _SAMPLED_TEXTURE_PROBABILITY:
        mottle = _sample_texture(image, alpha.shape, rng)
        offset += rng.uniform(0.2, 1.5) * mottle
    else:
        mottle = generate_multiscale_noise(alpha.shape, rng)
        offset += rng.uniform(0, 0.8) ** 2 * mottle
    shading = alpha * offset
    if rng.random() < 0.5:
        height_map = cv2.GaussianBlur(
            alpha * (1 + rng.uniform(0, 0.5) * mottle), (0, 0), rng.uniform(0.7, 2)
        )
        slope = sum(rng.normal() * gradient for gradient in np.gradient(height_map))
        shading = rng.random() * shading + slope / (np.abs(slope).max() + 1e-6)
    shading = cv2.GaussianBlur(shading, (0, 0), rng.uniform(0.3, 0.9))
    return shading * (
        sample_log_uniform(rng, *_CONTRAST_RANGE) / (np.quantile(np.abs(shading), 0.97) + 1e-3)
    )


def _alter_texture(roi: FloatArray, image: GrayImage, rng: Generator) -> FloatArray:
    """Return `roi` with the same brightness and an altered texture.

    The texture is motion-blurred, attenuated, amplified, or replaced with a sample of `image`.
    """
    local_mean = np.asarray(cv2.blur(roi, (15, 15)), np.float32)
    match rng.integers(4):
        case 0:
            kernel_size = rng.permutation([1, int(rng.integers(7, 30))]).tolist()
            return np.asarray(cv2.blur(roi, kernel_size), np.float32)
        case 1:
            return local_mean + (roi - local_mean) * rng.uniform(0, 0.4)
        case 2:
            return local_mean + (roi - local_mean) * rng.uniform(1.8, 3.5)
    texture = _sample_texture(image, roi.shape, rng)
    return local_mean + texture * (roi - local_mean).std() * rng.uniform(0.8, 2.5)


class SyntheticDefect(NamedTuple):
    """A defect that has been drawn into an image.

    Attributes:
        shape_name: `spot`, `patch`, `specks`, `scratch`, `crack` or `band`.
        slices: The (row, column) slices of its ROI in the image.
        alpha_mask: Its coverage, from 0 to 1, of each pixel of the ROI.
        is_dark: Whether it lowered the mean gray level of the ROI.
    """

    shape_name: str
    slices: tuple[slice, slice]
    alpha_mask: FloatArray
    is_dark: bool


def inject_defects(image: GrayImage, count: int, rng: Generator) -> tuple[GrayImage, FloatArray]:
    """Draw up to `count` defects into a copy of `image`, as `draw_defects_in_place` does.

    Returns:
        The (H, W) uint8 copy, and the (H, W) float32 maximum of the defects' alpha masks.
    """
    defective_image, alpha_mask = image.copy(), np.zeros(image.shape, np.float32)
    for defect in draw_defects_in_place(defective_image, count, rng):
        alpha_mask[defect.slices] = np.maximum(alpha_mask[defect.slices], defect.alpha_mask)
    return defective_image, alpha_mask


def draw_defects_in_place(image: GrayImage, count: int, rng: Generator) -> list[SyntheticDefect]:
    """Draw random defects into an image, and return them.

    Args:
        image: (H, W) uint8 working image, which is modified.
        count: The number of attempts. A defect that is too small or too faint is discarded.
        rng: The source of randomness.
    """
    original_image, defects = image.copy(), []
    for shape_index in rng.integers(len(_SHAPE_GENERATORS), size=count):
        shape_name, generate_shape = _SHAPE_GENERATORS[shape_index]
        alpha = np.pad(_rotate_mask(generate_shape(min(*original_image.shape, 160), rng), rng), 2)
        size = np.array(alpha.shape)
        # Like a real defect, it may extend beyond the image.
        origin = rng.integers(-size // 2, np.maximum(original_image.shape - size // 2, 1))
        (y0, x0), (y1, x1) = origin.clip(0), np.minimum(origin + size, original_image.shape)
        alpha = alpha[y0 - origin[0] : y1 - origin[0], x0 - origin[1] : x1 - origin[1]]
        if min(alpha.shape) < 2 or alpha.sum() < 3:
            continue
        slices = np.s_[y0:y1, x0:x1]
        roi = image[slices].astype(np.float32)
        new_roi, shading = roi, _generate_shading(alpha, original_image, rng)
        if rng.random() < _TEXTURE_CHANGE_PROBABILITY:
            new_roi = roi + alpha * (_alter_texture(roi, original_image, rng) - roi)
            shading *= rng.uniform(0, 0.5)
        new_roi = (new_roi * (1 + shading.clip(-0.9))).round().clip(0, 255)
        if np.average(np.abs(new_roi - roi), weights=alpha) >= _MIN_MEAN_DIFFERENCE:
            image[slices] = new_roi
            defects.append(
                SyntheticDefect(shape_name, slices, alpha, bool(new_roi.sum() < roi.sum()))
            )
    return defects
