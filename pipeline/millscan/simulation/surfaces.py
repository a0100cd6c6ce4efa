"""Defect-free surfaces of varied texture and lighting, to train networks that suit any metal."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from millscan.core.arrays import FloatArray, GrayImage
from millscan.simulation.generic_defects import generate_multiscale_noise
from millscan.simulation.ingot import MillingTexture
from millscan.simulation.ingot_defects import generate_smooth_noise, sample_log_uniform

_SIDE_PX = 192


def _generate_rough_texture(rng: Generator) -> FloatArray:
    """Return a square of high-pass filtered multiscale noise."""
    noise = generate_multiscale_noise((_SIDE_PX, _SIDE_PX), rng)
    return noise - rng.uniform(0.5, 1) * cv2.GaussianBlur(
        noise, (0, 0), sample_log_uniform(rng, 2, 12)
    )


def _generate_rolled_texture(rng: Generator) -> FloatArray:
    """Generate fine streaks, usually along the direction of travel."""
    padded_side = 3 * _SIDE_PX // 2
    noise_size = (
        int(padded_side / sample_log_uniform(rng, 1, 5)),
        int(padded_side / sample_log_uniform(rng, 6, 200)) + 1,
    )
    streaks = cv2.resize(
        rng.standard_normal(noise_size[::-1], np.float32), (padded_side, padded_side)
    )
    angle_deg = rng.choice([0, 0, 90, rng.uniform(0, 180)]) + rng.normal(0, 1)
    transform = np.asarray(
        cv2.getRotationMatrix2D((padded_side / 2, padded_side / 2), angle_deg, 1), float
    )
    transform[:, 2] -= (padded_side - _SIDE_PX) / 2
    return np.asarray(cv2.warpAffine(streaks, transform, (_SIDE_PX, _SIDE_PX)))


def _generate_milled_texture(rng: Generator) -> FloatArray:
    """Return a square of the milling pattern, from a random position across a random ingot."""
    ingot_width, step_px = sample_log_uniform(rng, 600, 4000), rng.uniform(1.5, 2.5)
    positions = np.arange(_SIDE_PX, dtype=np.float32) * step_px
    return MillingTexture.create_random(rng, 0, ingot_width).render_pattern(
        positions + rng.uniform(0, ingot_width - positions[-1]), positions
    )


def _generate_woven_texture(rng: Generator) -> FloatArray:
    """Return a square of two perpendicular, slightly warped sinusoids and their product."""
    y, x = np.mgrid[:_SIDE_PX, :_SIDE_PX] + rng.uniform(0, 0.4) * generate_smooth_noise(
        rng, (_SIDE_PX, _SIDE_PX), 20
    )
    angle, periods = (
        rng.choice([0, rng.uniform(0, np.pi)]),
        [sample_log_uniform(rng, 2.5, 12) for _ in "xy"],
    )
    rotated_x, rotated_y = (
        x * np.cos(angle) + y * np.sin(angle),
        y * np.cos(angle) - x * np.sin(angle),
    )
    waves = np.sin(rotated_x * 2 * np.pi / periods[0]), np.sin(rotated_y * 2 * np.pi / periods[1])
    return waves[0] + rng.random() * waves[1] + rng.random() * waves[0] * waves[1]


def _generate_speckled_texture(rng: Generator) -> FloatArray:
    """Return a square of bright or dark speckles: fine noise, clipped on one side."""
    noise = generate_smooth_noise(rng, (_SIDE_PX, _SIDE_PX), sample_log_uniform(rng, 1.2, 4))
    speckles: Any = rng.choice([-1, 1]) * np.maximum(noise, rng.uniform(-0.5, 1))
    return speckles


# They are sampled uniformly, so a repeated entry has a higher weight.
_TEXTURE_GENERATORS: tuple[Callable[[Generator], FloatArray], ...] = (
    *(
        _generate_rough_texture,
        _generate_rough_texture,
        _generate_rolled_texture,
        _generate_rolled_texture,
        _generate_rolled_texture,
    ),
    *(
        _generate_milled_texture,
        _generate_milled_texture,
        _generate_woven_texture,
        _generate_speckled_texture,
    ),
)


def _add_straight_edge(surface: FloatArray, rng: Generator) -> FloatArray:
    """Return `surface` with an edge, possibly specular, and a dark or white background beyond it.

    The input array is also modified.
    """
    y, x = np.mgrid[:_SIDE_PX, :_SIDE_PX] - _SIDE_PX / 2
    angle = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.03)
    edge_distance = x * np.cos(angle) + y * np.sin(angle) + rng.uniform(0, _SIDE_PX / 2)
    edge_distance += rng.uniform(0, 0.7) * generate_smooth_noise(rng, surface.shape, 12)
    surface *= 1 + rng.normal(0, 0.25) * np.exp(
        -((edge_distance / sample_log_uniform(rng, 2, 20)) ** 2)
    )
    background_level = 255 if rng.random() < 0.2 else surface.mean() * rng.uniform(0, 0.3)
    return background_level + (surface - background_level) * (
        edge_distance / sample_log_uniform(rng, 1, 5)
    ).clip(0, 1)


def apply_uneven_illumination(image: GrayImage, rng: Generator) -> GrayImage:
    """Return a copy of an image with the smooth highlights and shadows of reflective metal.

    Args:
        image: (192, 192) uint8, as from `generate_surface`.
        rng: The source of randomness. With probability 0.6, a curved edge with a rim is added too.
    """
    log_gain = sum(
        rng.uniform(0, 0.35)
        * generate_smooth_noise(rng, image.shape, sample_log_uniform(rng, 45, 130))
        for _ in "ab"
    )
    surface = image * np.exp(log_gain - np.max(log_gain) / 2)
    if rng.random() < 0.6:
        y, x = np.mgrid[:_SIDE_PX, :_SIDE_PX] - _SIDE_PX / 2
        radius, angle = sample_log_uniform(rng, 50, 400), rng.uniform(0, 2 * np.pi)
        center_offset = max(radius - rng.uniform(0, 0.4 * _SIDE_PX), 0)
        edge_distance = radius - np.hypot(
            x - center_offset * np.cos(angle), y - center_offset * np.sin(angle)
        )
        rim_width, shadow_scale = (
            sample_log_uniform(rng, 2, 14),
            np.exp(0.4 * generate_smooth_noise(rng, image.shape, 80)),
        )
        shadow = np.exp(
            -(edge_distance - rim_width).clip(0) / (sample_log_uniform(rng, 3, 25) * shadow_scale)
        )
        mean_level, surface = surface.mean(), surface * (1 - rng.uniform(0, 0.95) * shadow)
        surface += (mean_level * rng.uniform(0.3, 1.3) - surface) * (
            (rim_width - edge_distance) / 1.5
        ).clip(0, 1)
        surface += (mean_level * rng.uniform(0, 0.2) - surface) * (-edge_distance / 1.5).clip(0, 1)
    return np.asarray((surface + rng.normal(0, 0.7, image.shape)).round().clip(0, 255), np.uint8)


def generate_surface(rng: Generator) -> GrayImage:
    """Generate a (192, 192) uint8 working image of defect-free metal, sometimes with an edge."""
    shape, strength = (_SIDE_PX, _SIDE_PX), sample_log_uniform(rng, 0.008, 0.13)
    log_gain = rng.uniform(0, 0.15) * generate_smooth_noise(
        rng, shape, sample_log_uniform(rng, 100, 400)
    )
    log_gain += (
        rng.uniform(0, 0.3)
        * strength
        * generate_smooth_noise(rng, shape, sample_log_uniform(rng, 15, 60))
    )
    for layer_index, generator_index in enumerate(
        rng.integers(len(_TEXTURE_GENERATORS), size=rng.integers(1, 4))
    ):
        texture = _TEXTURE_GENERATORS[generator_index](rng)
        modulation = np.exp(
            rng.uniform(0, 0.35)
            * generate_smooth_noise(rng, shape, sample_log_uniform(rng, 50, 250))
        )
        weight = rng.random() if layer_index else 1
        log_gain += (
            (texture - texture.mean()) * modulation * (weight * strength / (texture.std() + 1e-6))
        )
    surface: Any = sample_log_uniform(rng, 40, 220) * np.exp(log_gain)
    if rng.random() < 0.2:
        surface = _add_straight_edge(surface, rng)
    surface = cv2.GaussianBlur(surface, (0, 0), rng.uniform(0.2, 0.8))
    return (
        (surface + rng.normal(0, sample_log_uniform(rng, 0.3, 2.5), shape))
        .round()
        .clip(0, 255)
        .astype("u1")
    )
