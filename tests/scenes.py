"""Synthetic images of milled metal on a belt, with surface damage and camera view faults."""

import cv2
import numpy as np

from tests.helpers import read_rows, run_inline, save_as_frames, write_yaml

WIDTH_PX, HEIGHT_PX, METAL_LEFT_PX, METAL_RIGHT_PX = 1152, 768, 120, 1040
ROW_INDICES, COLUMN_INDICES = np.mgrid[:HEIGHT_PX, :WIDTH_PX]


def draw_milled_surface(level=140, belt_level=18):
    """Return a noise-free float32 image of milled metal on a belt, three frames long."""
    arcs = np.sin((ROW_INDICES + (COLUMN_INDICES - 500) ** 2 / 2500) / 2.3)
    return np.where(
        (COLUMN_INDICES >= METAL_LEFT_PX) & (COLUMN_INDICES < METAL_RIGHT_PX),
        level * (1 + 0.035 * arcs),
        belt_level,
    ).astype("f4")


def draw_shaded_surface(region, gain):
    """Return a milled surface with `region` multiplied by `gain`, a scalar or a full image."""
    image = draw_milled_surface()
    image[region] *= gain[region] if np.ndim(gain) else gain
    return image


def add_sensor_noise(image, seed=0):
    """Return `image` as uint8, with Gaussian noise of 2 gray levels."""
    noise = np.random.default_rng(seed).normal(0, 2, image.shape)
    return (image + noise).clip(0, 255).astype(np.uint8)


def add_occlusion(image, x=600, y=400, radius=120, level=150):
    """Blend in a disk of gray `level`, opaque within `radius` and fading out at twice that."""
    opacity = np.clip(2 - np.hypot(COLUMN_INDICES - x, ROW_INDICES - y) / radius, 0, 1)
    return image * (1 - opacity) + level * opacity


DAMAGE_IMAGES = {
    "break": draw_shaded_surface(np.s_[380:410, METAL_LEFT_PX:METAL_RIGHT_PX], 0.15),
    "hairline": draw_shaded_surface(np.s_[330:333, METAL_LEFT_PX:METAL_RIGHT_PX], 0.2),
    "long scratch": draw_shaded_surface(np.s_[:, 700:704], 0.5),
    "long bright scratch": draw_shaded_surface(np.s_[:, 700:704], 1.6),
    "hole": cv2.circle(draw_milled_surface(), (500, 400), 60, 10, -1),
    "chatter": draw_shaded_surface(
        np.s_[300:470, METAL_LEFT_PX:METAL_RIGHT_PX], 1 + 0.4 * np.sin(ROW_INDICES / 4)
    ),
    "chatter all over": draw_shaded_surface(
        np.s_[:, METAL_LEFT_PX:METAL_RIGHT_PX], 1 + 0.25 * np.sin(ROW_INDICES / 4)
    ),
    "one darker frame": draw_shaded_surface(np.s_[256:512, METAL_LEFT_PX:METAL_RIGHT_PX], 0.7),
    "edge gone for a frame": draw_shaded_surface(
        np.s_[256:512, METAL_RIGHT_PX - 40 : METAL_RIGHT_PX], 0.13
    ),
    "crack in the margin": draw_shaded_surface(
        np.s_[300:420, METAL_RIGHT_PX - 11 : METAL_RIGHT_PX - 7], 0.3
    ),
    "pit in the margin": cv2.circle(draw_milled_surface(), (METAL_RIGHT_PX - 10, 380), 6, 40, -1),
}
VIEW_FAULT_CASES = {  # name: (image transform, expected frame status)
    "covered lens": (lambda image: image * 0 + 45, "unlit"),
    "dim lamp": (lambda image: image * 0.4, "unlit"),
    "half the lamp dead": (
        lambda image: image * np.where(COLUMN_INDICES > 600, 0.02, 1),
        "unlit",
    ),
    "fog": (lambda image: cv2.blur(image, (7, 7)) * 0.06 + 125, "blurred"),
    "steam": (add_occlusion, "blurred"),
    "out of focus": (lambda image: cv2.GaussianBlur(image, (0, 0), 6), "blurred"),
    "motion blur": (lambda image: cv2.blur(image, (1, 98)), "blurred"),
    "glare": (lambda image: add_occlusion(image, level=400), "clipped"),
}


def grade_among_clean_pieces(directory, images, recipe=None, piece_settings=None):
    """Run each image as the fourth of five pieces on its own line. Return the verdicts by line."""
    clean_images = [add_sensor_noise(draw_milled_surface(), seed) for seed in range(5)]
    lines = {}
    for name, image in images.items():
        for piece_index in range(5):
            test_image = image if image.dtype == np.uint8 else add_sensor_noise(image, 3)
            save_as_frames(
                test_image if piece_index == 3 else clean_images[piece_index],
                directory / name / str(piece_index),
            )
        camera = {"source": name, "mm_per_px": 0.3}
        lines[name] = {
            "pieces": {"by": "folder"} | (piece_settings or {}),
            "cameras": {"top": camera},
        }
    run_inline(
        write_yaml(directory / "site.yaml", {"lines": lines}), directory / "out", recipe=recipe
    )
    piece_rows = sorted(read_rows(directory / "out", "pieces"), key=lambda row: row["piece"])
    return {name: [row["verdict"] for row in piece_rows if row["line"] == name] for name in images}
