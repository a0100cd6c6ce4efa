import numpy as np
import pytest

import millscan
from millscan.config.recipe import RegionSettings
from millscan.images.reader import read_image
from millscan.images.region import find_region
from millscan.images.scale import shrink_image
from tests.helpers import BELT_LEVEL, METAL_LEVEL, draw_pit, draw_surface


def compute_roi_mask(image):
    """Return the ROI of `image` in source pixels, as found at a shrink factor of 2."""
    working_image = shrink_image(image, 2)
    return (
        find_region(working_image, RegionSettings())
        .mask(working_image.shape)
        .repeat(2, 0)
        .repeat(2, 1)
    )


def test_frame_full_of_metal_is_inspected_to_its_border():
    assert compute_roi_mask(draw_surface()).all()


def test_empty_belt_has_no_metal():
    assert millscan.inspect(draw_surface(side_px=256)).status == "no_metal"


@pytest.mark.parametrize("skew", [0, 0.01, -0.05])
@pytest.mark.parametrize("head_row", [-500, 12, 30, 150])
def test_skewed_ingot_edges_are_not_defects(skew, head_row):
    y, x = np.mgrid[:512, :2048]
    metal_mask = (abs(x - 1024 - skew * y) < 900) & (y + skew * (x - 1024) > head_row)
    frame = np.where(metal_mask, draw_surface(512, 2048), draw_surface(512, 2048, side_px=1024))
    assert millscan.inspect(frame).defects == []
    mask = compute_roi_mask(frame)
    assert not (mask & ~metal_mask).any()
    assert mask.sum() > 0.88 * metal_mask.sum()


def test_belt_on_all_four_sides_causes_no_detections():
    assert millscan.inspect(draw_surface(512, 1024, side_px=60, end_px=60)).defects == []


def test_glint_on_belt_does_not_widen_roi():
    frame = draw_surface(256, 1024, side_px=200)
    frame[100:120, 30:50] = 255
    assert not compute_roi_mask(frame)[:, :200].any()


def test_black_defect_at_frame_boundary_is_not_segmented_as_belt():
    frame = draw_surface(256, 1024, side_px=100)
    frame[:20, 500:540] = 5
    (find,) = millscan.inspect(frame).defects
    assert find.x0 <= 500 < 540 <= find.x1


def test_full_width_crack_does_not_split_ingot():
    frame = draw_surface(512, 1024, side_px=100)
    frame[250:262] = BELT_LEVEL
    assert any(
        find.y0 <= 250 and find.x1 - find.x0 > 600 for find in millscan.inspect(frame).defects
    )


def test_metal_under_illumination_falloff_is_inspected():
    frame = (draw_surface(256, 2048) * np.linspace(0.1, 1, 2048)).astype(np.uint8)
    assert compute_roi_mask(frame).all()


def test_pit_near_edge_is_detected():
    frame = draw_pit(
        np.where(draw_surface(256, 1024, side_px=100) > 90, METAL_LEVEL, BELT_LEVEL).astype(
            np.uint8
        ),
        135,
        99,
    )
    assert len(millscan.inspect(frame).defects) == 1


def test_real_dark_sheet_is_separated_from_surround(data_directory):
    mask = compute_roi_mask(read_image(data_directory / "gc10/images/img_01_425391600_00018.jpg"))
    assert mask[:, 850:].all()
    assert not mask[:, :640].any()


def test_dark_texture_stripe_in_first_row_does_not_extend_belt():
    image = draw_surface(side_px=40)
    image[0] = image[0] * 0.85
    edge_columns = find_region(image, RegionSettings()).edge_columns
    assert (edge_columns[0] == edge_columns[1]).all()
