"""A random generator for each class of ingot defect, including the harmless classes.

Sizes are in pixels of the ingot paper's camera, at 0.315 mm per pixel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray


@dataclass(frozen=True, slots=True, eq=False)
class DefectPatch:
    """The effect of a defect on the surface, as three (H, W) arrays.

    Attributes:
        brightness_delta: The change in brightness, as a fraction of the metal's brightness.
        texture_delta: The relative change in the texture's amplitude. -1 removes the texture.
        mask: The ground-truth pixels of the defect.
    """

    brightness_delta: FloatArray
    texture_delta: FloatArray
    mask: NDArray[np.bool_]


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Sample the log-uniform distribution between `low` and `high`, which must be positive."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_smooth_noise(
    rng: Generator, shape: tuple[int, ...], feature_size_px: float
) -> FloatArray:
    """Generate smooth float32 noise with zero mean and a standard deviation of about 1.

    Args:
        rng: The source of randomness.
        shape: The (H, W) of the result.
        feature_size_px: The approximate spacing of the Gaussian samples that are interpolated.
    """
    coarse_noise = rng.standard_normal(
        [int(side / feature_size_px) + 3 for side in shape], np.float32
    )
    return cast(FloatArray, cv2.resize(coarse_noise, shape[::-1], interpolation=cv2.INTER_CUBIC))


def _blur_image(image: NDArray[Any], sigma: float) -> FloatArray:
    """Return a float32 Gaussian blur of `image`, with `sigma` in pixels."""
    return cast(FloatArray, cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma))


def _generate_blob(
    rng: Generator, width: float, height: float, *, roughness: float, fade_px: float
) -> FloatArray:
    """Return the alpha mask of a randomly rotated ellipse with an irregular outline.

    `roughness` is the relative amplitude of the outline's noise, and `fade_px` the edge's width.
    """
    side = int(max(width, height) * (1 + 2 * roughness) + 4 * fade_px) + 8
    y, x = np.ogrid[:side, :side]
    dx, dy = (x - side / 2).astype(np.float32), (y - side / 2).astype(np.float32)
    angle = rng.uniform(0, np.pi)
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    radius = np.hypot((dx * cos + dy * sin) * 2 / width, (dy * cos - dx * sin) * 2 / height)
    minor_axis = min(width, height)
    outline_noise = generate_smooth_noise(
        rng, radius.shape, minor_axis / 2.5
    ) + 0.4 * generate_smooth_noise(rng, radius.shape, minor_axis / 7 + 1)
    signed_distance = (1 + roughness * outline_noise.clip(-2, 2) - radius) * minor_axis / 2
    return cast(FloatArray, (signed_distance / fade_px + 0.5).clip(0, 1))


def _generate_path(
    rng: Generator, length: float, heading: float, *, jitter: float, drift: float, step_px: float
) -> NDArray[np.float64]:
    """Return the (N, 2) xy points of a random walk from the origin.

    A `heading` of 0 radians runs along the ingot. `jitter` and `drift` are the standard deviations,
    in radians, of the independent and the cumulative heading noise at each step.
    """
    step_count = max(3, int(length / step_px))
    angles = (
        heading + rng.normal(0, jitter, step_count) + np.cumsum(rng.normal(0, drift, step_count))
    )
    steps = np.c_[np.sin(angles), np.cos(angles)] * length / step_count
    return np.vstack([[0, 0], np.cumsum(steps, axis=0)])


def _rasterize_strokes(strokes: list[tuple[NDArray[np.float64], float]]) -> FloatArray:
    """Return the alpha mask of (path, thickness) `strokes`, with a 14-pixel margin around them."""
    points = np.vstack([path for path, _ in strokes])
    origin = points.min(axis=0) - 14
    width, height = (points.max(axis=0) - origin + 14).astype(int)
    canvas = np.zeros((2 * height, 2 * width), np.uint8)  # 2x supersampling, for thin lines
    for path, thickness in strokes:
        polyline = np.round((path - origin) * 2).astype(np.int32)
        cv2.polylines(canvas, [polyline], False, (255,), max(1, round(2 * thickness)))
    downsampled = cv2.resize(canvas, (width, height), interpolation=cv2.INTER_AREA)
    return _blur_image(downsampled, 0.6) / np.float32(255)


def _build_patch(
    alpha: FloatArray, brightness_delta: FloatArray | float, texture_attenuation: float
) -> DefectPatch:
    """Scale both effects by `alpha`. The ground-truth mask is where it exceeds 25% of its peak."""
    return DefectPatch(
        alpha * brightness_delta, alpha * -texture_attenuation, alpha > 0.25 * alpha.max()
    )


def _generate_mottle(
    rng: Generator, reference: FloatArray, feature_size_px: float, amplitude: float
) -> FloatArray:
    """Return a smooth random gain around 1, with the shape of `reference`."""
    return (1 + amplitude * generate_smooth_noise(rng, reference.shape, feature_size_px)).clip(
        0.1, 1.6
    )


def generate_slag_inclusion(rng: Generator) -> DefectPatch:
    """Generate a dark, irregular blob."""
    size = sample_log_uniform(rng, 9, 70)
    alpha = _generate_blob(
        rng,
        size * sample_log_uniform(rng, 1, 2.4),
        size,
        roughness=rng.uniform(0.03, 0.3),
        fade_px=2,
    )
    contrast = rng.uniform(0.2, 0.85) * _generate_mottle(
        rng, alpha, sample_log_uniform(rng, 2, 8), rng.uniform(0, 0.25)
    )
    return _build_patch(alpha, -contrast, rng.uniform(0.3, 1))


def generate_pitted_slag_inclusion(rng: Generator) -> DefectPatch:
    """Generate a cluster of small dark pits."""
    half_extent = np.array([sample_log_uniform(rng, 25, 170), sample_log_uniform(rng, 25, 170)])
    pit_count = int(np.clip(half_extent.prod() / sample_log_uniform(rng, 60, 500), 7, 110))
    normalized_centers = rng.normal(0, 0.45, (pit_count, 2)).clip(-1, 1)
    if rng.random() < 0.5:
        normalized_centers = rng.uniform(-1, 1, (pit_count, 2))
    pit_size = rng.uniform(3, 8)
    strokes = [
        (np.array([center, center + rng.normal(0, 1, 2)]), pit_size * rng.uniform(0.6, 1.5))
        for center in normalized_centers * half_extent
    ]
    alpha = _rasterize_strokes(strokes)
    return _build_patch(alpha, -rng.uniform(0.25, 0.8) * _generate_mottle(rng, alpha, 10, 0.2), 0.7)


def generate_crack(rng: Generator) -> DefectPatch:
    """Generate a jagged dark line, which may branch."""
    heading = rng.uniform(-np.pi, np.pi) if rng.random() < 0.6 else rng.normal(0, 0.3)
    length, thickness = sample_log_uniform(rng, 70, 700), sample_log_uniform(rng, 1.8, 8)
    jitter, step_px = rng.uniform(0.25, 0.75), sample_log_uniform(rng, 5, 24)
    main_path = _generate_path(
        rng, length, heading, jitter=jitter, drift=rng.uniform(0, 0.15), step_px=step_px
    )
    taper = np.sin(np.linspace(0.4, np.pi - 0.4, len(main_path))) ** rng.uniform(0, 1)
    strokes = [(main_path[i : i + 2], thickness * taper[i]) for i in range(len(main_path) - 1)]
    for _ in range(rng.poisson(0.8)):
        branch_heading = heading + rng.choice([-1, 1]) * rng.uniform(0.4, 1)
        branch_path = _generate_path(
            rng,
            length * rng.uniform(0.1, 0.35),
            branch_heading,
            jitter=jitter,
            drift=0.1,
            step_px=step_px,
        )
        strokes.append((branch_path + main_path[rng.integers(len(main_path))], 0.6 * thickness))
    return _build_patch(_rasterize_strokes(strokes), -rng.uniform(0.3, 0.9), 0.8)


def generate_scratch(rng: Generator) -> DefectPatch:
    """Generate a thin straight line, dark or bright, usually along the direction of travel."""
    heading = rng.normal(0, 0.04) if rng.random() < 0.75 else rng.uniform(-1.57, 1.57)
    path = _generate_path(
        rng, sample_log_uniform(rng, 120, 1500), heading, jitter=0, drift=0.002, step_px=40
    )
    thickness = sample_log_uniform(rng, 1.6, 7)
    normal_vector = np.array([np.cos(heading), -np.sin(heading)])
    strokes = [(path, thickness)]
    for _ in range(rng.poisson(0.35)):
        subpath = path[
            rng.integers(len(path) // 3 + 1) : len(path) - rng.integers(len(path) // 3 + 1)
        ]
        strokes.append((subpath + normal_vector * rng.uniform(-14, 14), 0.7 * thickness))
    alpha = _rasterize_strokes(strokes)
    contrast = rng.uniform(0.14, 0.55) * _generate_mottle(rng, alpha, 60, rng.uniform(0, 0.2))
    brightness_delta = alpha * contrast * (1 if rng.random() < 0.4 else -1)
    if rng.random() < 0.3:  # a groove, with one wall lit and the other in shadow
        brightness_delta -= 0.7 * np.roll(brightness_delta, round(thickness) + 1, axis=1)
    return DefectPatch(brightness_delta, -0.6 * alpha, alpha > 0.25 * alpha.max())


def generate_adhesion_aluminium(rng: Generator) -> DefectPatch:
    """Generate metal smeared on by the cutter: a raised, rough, bright blob with a shadow."""
    size = sample_log_uniform(rng, 24, 130)
    alpha = _generate_blob(
        rng,
        size * sample_log_uniform(rng, 1, 2.6),
        size,
        roughness=rng.uniform(0.08, 0.35),
        fade_px=2.5,
    )
    texture = rng.uniform(0.03, 0.2) * generate_smooth_noise(
        rng, alpha.shape, sample_log_uniform(rng, 2.5, 9)
    )
    shadow = np.roll(alpha, tuple(rng.integers(-5, 6, 2)), axis=(0, 1)) * (1 - alpha)
    brightness_delta = alpha * (rng.uniform(0.12, 0.55) + texture) - rng.uniform(0, 0.6) * shadow
    return DefectPatch(brightness_delta, -alpha, alpha > 0.25)


def generate_oxide_film(rng: Generator) -> DefectPatch:
    """Generate a large, dark, mottled region."""
    size = sample_log_uniform(rng, 60, 330)
    roughness, fade_px = rng.uniform(0.08, 0.32), sample_log_uniform(rng, 3, 30)
    alpha = _generate_blob(
        rng, size * sample_log_uniform(rng, 1, 2.8), size, roughness=roughness, fade_px=fade_px
    )
    mottle = _generate_mottle(rng, alpha, sample_log_uniform(rng, 5, 35), rng.uniform(0.1, 0.5))
    return _build_patch(alpha, -rng.uniform(0.14, 0.45) * mottle, rng.uniform(0, 0.4))


def generate_oil_stain(rng: Generator) -> DefectPatch:
    """Generate a smooth, round, translucent film, sometimes with a darker rim and droplets."""
    size = sample_log_uniform(rng, 22, 150)
    roughness, fade_px = rng.uniform(0, 0.07), size * sample_log_uniform(rng, 0.04, 0.3)
    alpha = np.pad(
        _generate_blob(
            rng, size * sample_log_uniform(rng, 1, 1.7), size, roughness=roughness, fade_px=fade_px
        ),
        24,
    )
    droplet_mask = np.zeros(alpha.shape, np.uint8)
    for _ in range(rng.poisson(1)):
        angle, center = rng.uniform(0, 2 * np.pi), len(alpha) / 2
        droplet_xy = center + (size / 2 + 14) * np.array([np.cos(angle), np.sin(angle)])
        cv2.circle(
            droplet_mask,
            (int(droplet_xy[0]), int(droplet_xy[1])),
            int(rng.integers(3, 9)),
            (1,),
            cv2.FILLED,
        )
    alpha = np.maximum(alpha, _blur_image(droplet_mask, 1.5))
    rim_gain = 1 - rng.choice([0, rng.uniform(0.2, 0.7)]) * _blur_image(alpha, size / 10) ** 3
    return _build_patch(
        alpha, (-rng.uniform(0.18, 0.55) * rim_gain).astype(np.float32), rng.uniform(0, 0.6)
    )


def generate_mosquito(rng: Generator) -> DefectPatch:
    """Generate an insect with six legs and two wings. The class is harmless."""
    size, heading = rng.uniform(12, 32), rng.uniform(0, 2 * np.pi)
    half_axis = np.array([np.sin(heading), np.cos(heading)]) * size / 2
    strokes = [(np.array([-half_axis, half_axis]), size * rng.uniform(0.16, 0.3))]
    for side in (-1, 1):
        for leg_angle in (0.7, 1.6, 2.4):
            limb_heading = heading + side * leg_angle + rng.normal(0, 0.2)
            leg_path = _generate_path(
                rng,
                size * rng.uniform(0.6, 1.2),
                limb_heading,
                jitter=0.25,
                drift=0.2,
                step_px=size / 4,
            )
            strokes.append((leg_path + half_axis * rng.uniform(0, 0.5), rng.uniform(0.8, 1.7)))
    alpha = _rasterize_strokes(strokes)
    wing_mask = np.zeros(alpha.shape, np.uint8)
    body_xy = 14 - np.vstack([path for path, _ in strokes]).min(axis=0)
    for side in (-1, 1):
        limb_heading = heading + side * rng.uniform(1.7, 2.8)
        wing_xy = body_xy + 0.45 * size * np.array([np.sin(limb_heading), np.cos(limb_heading)])
        ellipse = ((wing_xy[0], wing_xy[1]), (0.3 * size, 0.9 * size), -np.degrees(limb_heading))
        cv2.ellipse(wing_mask, ellipse, (1,), cv2.FILLED)
    alpha = np.maximum(alpha, rng.uniform(0, 0.45) * _blur_image(wing_mask, 0.8))
    return _build_patch(alpha, -rng.uniform(0.55, 0.92), 1)


def generate_aluminium_chip(rng: Generator) -> DefectPatch:
    """Generate a loose machining chip: a bright arc that casts a shadow. The class is harmless."""
    radius, start_angle = sample_log_uniform(rng, 6, 32), rng.uniform(0, 2 * np.pi)
    angles = start_angle + np.linspace(0, rng.uniform(1.2, 5.5), 20)
    path = np.c_[np.cos(angles), np.sin(angles) * rng.uniform(0.5, 1)]
    path *= radius * np.linspace(1, rng.uniform(0.5, 1), 20)[:, None]
    alpha = _rasterize_strokes([(path, rng.uniform(3, 8))])
    shadow = _blur_image(np.roll(alpha, tuple(rng.integers(-5, 6, 2)), axis=(0, 1)), 1.2) * (
        1 - alpha
    )
    highlight = rng.uniform(0.3, 0.9) * _generate_mottle(rng, alpha, 5, 0.2)
    return DefectPatch(alpha * highlight - rng.uniform(0.1, 0.7) * shadow, -alpha, alpha > 0.25)


def generate_texture_background(rng: Generator) -> DefectPatch:
    """Generate a region of stronger texture, caused by cutter chatter. The class is harmless."""
    size = sample_log_uniform(rng, 60, 260)
    alpha = _generate_blob(
        rng, size * sample_log_uniform(rng, 1, 2), size, roughness=0.15, fade_px=size / 3
    )
    return DefectPatch(np.zeros_like(alpha), alpha * rng.uniform(0.8, 2), alpha > 0.5)


DEFECT_GENERATORS: dict[str, Callable[[Generator], DefectPatch]] = {
    "slag_inclusion": generate_slag_inclusion,
    "pitted_slag_inclusion": generate_pitted_slag_inclusion,
    "crack": generate_crack,
    "adhesion_aluminium": generate_adhesion_aluminium,
    "scratch": generate_scratch,
    "oxide_film": generate_oxide_film,
    "oil_stain": generate_oil_stain,
}
HARMLESS_GENERATORS: dict[str, Callable[[Generator], DefectPatch]] = {
    "mosquito": generate_mosquito,
    "aluminium_chip": generate_aluminium_chip,
    "texture_background": generate_texture_background,
}
GENERATORS_BY_CLASS = DEFECT_GENERATORS | HARMLESS_GENERATORS
