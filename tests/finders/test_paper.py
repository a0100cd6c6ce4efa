"""Tests of the `paper` finder, including its agreement with the literal implementation."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import millscan
from millscan.config.recipe import ExtractSettings, MergeSettings, Recipe
from millscan.core.boxes import match_boxes
from millscan.finders.ensemble import find_candidates
from millscan.finders.paper.merge import merge_similar_regions
from millscan.finders.paper.thresholding import compute_candidate_mask
from millscan.finders.recipes import load_recipe
from millscan.images.reader import read_image
from millscan.images.region import find_region
from millscan.images.scale import shrink_image
from millscan.simulation.line import SimulationSettings, simulate_ingot_pass
from tests import literal
from tests.helpers import draw_pit, draw_surface


def measure_agreement(frames, recipe):
    """Return the fraction of boxes on which both implementations agree, and the optimized count."""
    optimized_count = reference_count = match_count = 0
    for frame in frames:
        optimized_boxes = find_candidates(shrink_image(frame, recipe.shrink), recipe).xyxy
        reference_boxes = literal.find_reference_candidates(frame, recipe)[1]
        optimized_count, reference_count, match_count = (
            optimized_count + len(optimized_boxes),
            reference_count + len(reference_boxes),
            match_count + len(match_boxes(optimized_boxes, reference_boxes, 0.7)),
        )
    return match_count / max(optimized_count, reference_count), optimized_count


@pytest.mark.parametrize(
    "recipe", [load_recipe("paper"), literal.SENSITIVE_RECIPE], ids=["paper", "sensitive"]
)
def test_boxes_match_literal_implementation_on_simulated_ingots(recipe):
    simulation = SimulationSettings(seed=5, width=2048, height=512, frames=2, marks=5)
    frames = [
        frame.image
        for piece_index in range(12)
        for *_, frame in simulate_ingot_pass(simulation, 1, piece_index).render_frames()
    ]
    agreement, box_count = measure_agreement(frames, recipe)
    assert box_count > 50
    assert agreement >= 0.99


def test_boxes_match_literal_implementation_on_real_strip(data_directory):
    frames = [read_image(path) for path in sorted(data_directory.glob("severstal/*/*.jpg"))[::4]]
    assert measure_agreement(frames, load_recipe("paper"))[0] >= 0.97


@given(height=st.integers(1, 70), width=st.integers(1, 70), seed=st.integers(0, 9))
def test_mask_matches_literal_implementation_at_any_small_size(height, width, seed):
    image = draw_pit(draw_surface(height, width, seed=seed), width // 2, height // 2, 2)
    recipe = Recipe(region={"surround": False})
    region = find_region(image, recipe.region)
    expected_mask, _ = literal.threshold_pixels(image, region.mask(image.shape), recipe.extract)
    assert (
        np.count_nonzero(compute_candidate_mask(image, region, recipe.extract) != expected_mask)
        <= 2
    )


def test_mgrts_iteration_detects_faint_scratch_beside_bright_chip():
    image = draw_surface(256, 256)
    image[20:230, 60:63] = 255
    image[30:220, 180:182] += 14
    region = find_region(image, Recipe().region)
    single_pass_count, iterated_count = (
        compute_candidate_mask(
            image, region, ExtractSettings(dog=False, max_iterations=iteration_count)
        )[:, 170:190].sum()
        for iteration_count in (1, 5)
    )
    assert single_pass_count < 10 < 200 < iterated_count


def test_dog_detects_blurred_stain_without_strong_gradient():
    stain = cv2.GaussianBlur(draw_pit(np.full((256, 256), 160, np.uint8), 128, 128, 9), (0, 0), 3)
    image = draw_surface(256, 256) - (160 - stain)
    mask = compute_candidate_mask(
        image, find_region(image, Recipe().region), ExtractSettings(mgrts=False)
    )
    assert mask[128, 128]
    assert not mask[:100].any()


def test_merge_joins_only_regions_that_are_both_nearby_and_similar():
    image = draw_surface(100, 600)
    for x in (20, 60, 500):
        draw_pit(image, x, 50, 4)
    image[45:56, 95:106] = 255
    boxes = np.array([[x - 6, 44, x + 6, 56] for x in (20, 60, 100, 500)], np.int32)
    merged_boxes = merge_similar_regions(image, boxes, MergeSettings())[0].tolist()
    assert merged_boxes == [[14, 44, 66, 56], [94, 44, 106, 56], [494, 44, 506, 56]]


@pytest.mark.parametrize("recipe", ["default", "paper", "ingot", "strip"])
@pytest.mark.parametrize("deviation", [30, 50, None])
def test_pure_noise_is_reported_as_overloaded(recipe, deviation):
    rng, shape = np.random.default_rng(0), (512, 2048)
    noise = rng.normal(128, deviation, shape) if deviation else rng.integers(0, 256, shape)
    inspection = millscan.inspect(noise.clip(0, 255).astype(np.uint8), recipe)
    assert inspection.status == "overloaded"
    assert inspection.detail


@pytest.mark.parametrize("method", ["paper", "adaptive"])
def test_frame_over_max_regions_keeps_largest_region_and_reports_overload(method):
    image = draw_surface(512, 512)
    for x, y in np.mgrid[30:500:60, 30:500:60].reshape(2, -1).T:
        draw_pit(image, x, y, 12 if (x, y) == (90, 90) else 5)
    inspection = millscan.inspect(image, Recipe(method=method, max_regions=1))
    assert inspection.status == "overloaded"
    assert "max_regions" in inspection.detail
    assert [(find.x0 < 90 < find.x1, find.y0 < 90 < find.y1) for find in inspection.defects] == [
        (True, True)
    ]
