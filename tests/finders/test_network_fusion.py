"""Tests of the default recipe, which fuses the adaptive search with the segmentation network."""

import cv2
import numpy as np
import pytest

import millscan
from millscan.config.recipe import Recipe
from tests.helpers import draw_pit, draw_surface

Y, X = np.mgrid[:512, :1024]


def add_noise(levels):
    return (levels + np.random.default_rng(0).normal(0, 2, X.shape)).clip(0, 255).astype(np.uint8)


def contains_point(find, x, y, max_width=80):
    """Return whether the box of `find` contains (x, y) and is narrower than `max_width`."""
    return find.x0 < x < find.x1 < find.x0 + max_width and find.y0 < y < find.y1


def test_fusion_rejects_strong_curved_texture_and_keeps_pit():
    image = add_noise(150 * (1 + 0.15 * np.sin((Y + (X - 512) ** 2 / 1600) / 3.5)))
    assert millscan.inspect(image, Recipe()).defects
    assert millscan.inspect(image).defects == []
    (find,) = millscan.inspect(draw_pit(image, 900, 200)).defects
    assert contains_point(find, 900, 200)


@pytest.mark.parametrize("has_pit", [False, True])
@pytest.mark.parametrize(
    ("gain", "radius", "center_y"),
    [(-0.3, 60, 256), (-0.4, 100, 256), (0.5, 70, 256), (-0.4, 80, 505)],
)
def test_soft_stain_is_kept_with_or_without_other_detections(gain, radius, center_y, has_pit):
    stain = np.exp(-((X - 400) ** 2 + (Y - center_y) ** 2) / radius**2)
    image = add_noise(140 * (1 + gain * stain) * (1 + (X - 512) / 5000))
    defects = millscan.inspect(draw_pit(image, 900, 100) if has_pit else image).defects
    assert any(contains_point(find, 400, center_y, 300) for find in defects)
    assert len(defects) == 1 + has_pit


def test_dark_stain_longer_than_frame_is_kept_beside_pit():
    image = add_noise(140 * (1 - 0.4 * np.exp(-(((X - 400) / 60) ** 2) - ((Y - 256) / 600) ** 2)))
    defects = millscan.inspect(draw_pit(image, 900, 100)).defects
    assert any(contains_point(find, 400, 256, 300) for find in defects)


@pytest.mark.parametrize(
    "shading",
    [X / 1024, ((X - 512) ** 2 + (Y - 256) ** 2) / 572**2, np.exp(-((X / 80) ** 2))],
    ids=["gradient", "vignette", "edge"],
)
def test_uneven_lighting_is_suppressed(shading):
    assert millscan.inspect(add_noise(150 * (1 - 0.4 * shading))).defects == []


@pytest.mark.parametrize("x", [430, 695])
def test_defect_on_disc_is_detected_up_to_rim_and_rim_is_not(x):
    radius = np.hypot(X - 512, Y - 256)
    disc_levels = 190 - 130 * np.exp((radius - 200).clip(max=0) / 12)
    image = add_noise(np.select([radius > 212, radius > 200], [8, 130], disc_levels))
    (find,) = millscan.inspect(cv2.circle(image, (x, 256), 14, (15,), cv2.FILLED)).defects
    assert contains_point(find, x, 256)


def test_broken_corner_is_kept_without_network_confirmation():
    image = draw_surface(512, 1024, side_px=100, end_px=60)
    cv2.fillPoly(image, [np.array([[100, 60], [190, 60], [100, 150]])], (int(image[0, 0]),))
    assert any(contains_point(find, 125, 85, 200) for find in millscan.inspect(image).defects)
