"""Synthetic defects and surfaces, and the training batches that are built from them."""

import cv2
import numpy as np
import pytest

from millscan.learn.training.dense.batches import SegmentationExample, generate_segmentation_batches
from millscan.simulation.generic_defects import inject_defects
from millscan.simulation.surfaces import generate_surface
from tests.helpers import draw_pit, draw_surface


@pytest.mark.parametrize("shape", [(16, 16), (24, 900), (700, 40), (128, 128)])
def test_injected_defects_change_pixels_only_near_alpha_mask(shape):
    rng, image, visible_count = np.random.default_rng(0), draw_surface(*shape), 0
    for _ in range(40):
        defective_image, alpha_mask = inject_defects(image, 3, rng)
        difference = np.abs(defective_image.astype(int) - image)
        assert not difference[cv2.dilate(alpha_mask, np.ones((21, 21))) == 0].any()
        visible_count += difference[alpha_mask > 0.3].max(initial=0) > 8
    assert visible_count > 20


def test_no_defect_is_injected_into_dark_background():
    assert not inject_defects(np.full((200, 200), 1, np.uint8), 20, np.random.default_rng(0))[
        1
    ].any()


def test_generated_surfaces_vary_in_roughness():
    rng = np.random.default_rng(0)
    roughness = [np.diff(generate_surface(rng).astype(int)).std() for _ in range(20)]
    assert max(roughness) > 4 * min(roughness)


@pytest.mark.parametrize("shape", [(9, 300), (200, 200)])
def test_batch_targets_align_with_example_defect_at_any_image_size(shape):
    image = draw_pit(draw_surface(*shape), 60, 4, 4)
    defect_mask = np.uint8(image < 100)
    example = SegmentationExample(
        image, defect_mask, 0 * defect_mask, np.argwhere(defect_mask), is_defect=True
    )
    network_inputs, targets = next(
        generate_segmentation_batches([draw_surface(*shape)], [example], np.random.default_rng(0))
    )
    for network_input, target in zip(network_inputs[:4], targets[:4], strict=True):
        y, x = np.unravel_index(network_input.argmin(), network_input.shape)
        assert target[y // 8, x // 8, y // 4 % 2 * 2 + x // 4 % 2] == 1
        assert target[..., :4].sum() < 16
