"""The limit `max_regions`, for the finders whose count is known only in the merge step."""

import numpy as np

import millscan
from millscan.config.recipe import Recipe
from tests.helpers import draw_pit, draw_surface


def draw_eight_pits(radius):
    image = draw_surface(512, 1024)
    for row, column in np.ndindex(2, 4):
        draw_pit(image, 130 + 250 * column, 130 + 250 * row, radius)
    return image


def assert_limit_is_enforced(image, **settings):
    for max_regions, expected in ((3, ("overloaded", 3)), (50, ("inspected", 8))):
        inspection = millscan.inspect(image, Recipe(max_regions=max_regions, **settings))
        assert (inspection.status, len(inspection.defects)) == expected


def test_learnt_finder_overloads_frame():
    assert_limit_is_enforced(draw_eight_pits(7), model="surface", damage={"enabled": False})


def test_damage_finder_overloads_frame():
    image = draw_eight_pits(45)
    image[image == 50] = 5
    assert_limit_is_enforced(image, finders=["damage"])


def test_second_opinion_overloads_frame():
    thresholds = {name: 100 for name, _ in Recipe().adaptive.min_strength}
    adaptive = {"second_opinion": True, "min_strength": thresholds}
    assert_limit_is_enforced(draw_eight_pits(7), adaptive=adaptive, damage={"enabled": False})
