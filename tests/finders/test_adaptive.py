"""Tests of the `adaptive` finder with each tuning."""

import cv2
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import millscan
from millscan.config.recipe import Recipe
from millscan.core.boxes import compute_iou, match_boxes
from millscan.datasets.load import load_dataset
from millscan.finders.adaptive.tuning import parse_tuning
from millscan.learn.training.evaluate import evaluate_on_dataset
from millscan.simulation.ingot_defects import DEFECT_GENERATORS
from millscan.simulation.line import SimulationSettings, simulate_ingot_pass
from tests.benchmarks import fit_tuning
from tests.helpers import BELT_LEVEL, draw_pit, draw_surface

RECIPES = {"general": Recipe(), "milled": millscan.load_recipe("ingot").to_candidate_recipe()}
parametrize_tunings = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def detect_defects(image, recipe):
    inspection = millscan.inspect(image, recipe)
    assert inspection.status == "inspected"
    return inspection.defects


def detect_boxes(image, recipe):
    return np.array([find.box for find in detect_defects(image, recipe)]).reshape(-1, 4)


def add_shape(image, draw_mask, contrast, blur_sigma=0.7):
    """Return a copy of `image` with a shape's levels scaled by 1 + `contrast`, and its box."""
    mask = np.zeros(image.shape, np.uint8)
    draw_mask(mask)
    x, y, width, height = cv2.boundingRect(mask)
    blurred_mask = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), blur_sigma)
    return (image * (1 + contrast * blurred_mask)).clip(0, 255).astype(np.uint8), np.array(
        [[x, y, x + width, y + height]]
    )


@parametrize_tunings
@pytest.mark.parametrize("contrast", [-0.25, 0.25])
@pytest.mark.parametrize("degrees", [0, 20, 45, 70, 90, 135])
def test_scratch_is_one_detection_at_any_angle_and_polarity(recipe, contrast, degrees):
    dx, dy = (round(150 * function(np.radians(degrees))) for function in (np.cos, np.sin))
    image, expected_box = add_shape(
        draw_surface(512, 1024),
        lambda mask: cv2.line(mask, (500 - dx, 256 - dy), (500 + dx, 256 + dy), 1, 5),
        contrast,
    )
    (detected_box,) = detect_boxes(image, recipe)
    assert np.abs(detected_box - expected_box).max() <= 24


@parametrize_tunings
@pytest.mark.parametrize("contrast", [-0.25, 0.3])
@pytest.mark.parametrize("radius", [6, 25, 140])
def test_spot_or_large_patch_gets_one_tight_box(recipe, contrast, radius):
    image, expected_box = add_shape(
        draw_surface(1024, 2048),
        lambda mask: cv2.circle(mask, (900, 500), radius, 1, -1),
        contrast,
        radius / 12,
    )
    assert compute_iou(detect_boxes(image, recipe), expected_box).tolist() > [[0.45]]
    assert len(detect_boxes(image, recipe)) == 1


@parametrize_tunings
def test_illumination_falloff_and_curved_texture_cause_no_false_positives(recipe):
    y, x = np.mgrid[:1024, :2048]
    texture = 0.07 * (0.3 + x / 2048) * np.sin((y + (x - 1024) ** 2 / 2000) / 3)
    illumination = 1 - 0.3 * (x / 1024 - 1) ** 2
    assert (
        detect_defects(
            (draw_surface(1024, 2048) * illumination * (1 + texture)).astype(np.uint8), recipe
        )
        == []
    )


@parametrize_tunings
def test_pit_is_not_suppressed_by_enclosing_stain_or_scratch(recipe):
    stained_image, stain_box = add_shape(
        draw_surface(1024, 2048), lambda mask: cv2.circle(mask, (500, 500), 120, 1, -1), -0.17, 3
    )
    image, scratch_box = add_shape(
        stained_image, lambda mask: cv2.line(mask, (1200, 200), (1700, 800), 1, 5), -0.4
    )
    cv2.circle(image, (520, 480), 9, 15, -1)
    draw_pit(image, 1600, 300, 9)
    expected_boxes = np.vstack(
        [stain_box, scratch_box, [511, 471, 530, 490], [1591, 291, 1610, 310]]
    )
    assert len(match_boxes(expected_boxes, detect_boxes(image, recipe), 0.3)) == 4


@parametrize_tunings
def test_nearby_pits_form_cluster_that_excludes_distant_pit(recipe):
    image = draw_surface(512, 1024)
    for x, y in np.random.default_rng(0).integers((200, 200), (330, 300), (20, 2)):
        draw_pit(image, x, y, 3)
    draw_pit(image, 470, 250, 4)
    assert (
        len(
            match_boxes(
                detect_boxes(image, recipe),
                np.array([[197, 197, 332, 300], [466, 246, 475, 255]]),
                0.3,
            )
        )
        == 2
    )
    assert len(detect_boxes(image, recipe)) == 2


@parametrize_tunings
@pytest.mark.parametrize(
    "notch",
    [
        np.s_[400:440, 100:116],
        np.s_[500:505, 900:924],
        np.s_[100:118, 500:560],
        np.s_[880:924, 100:144],
        np.s_[300:620, 100:124],
    ],
    ids=["notch", "crack", "notch in the head", "broken corner", "long notch"],
)
def test_edge_notch_is_detected_and_straight_edge_is_not(recipe, notch):
    image = draw_surface(1024, 1024, side_px=100, end_px=100)
    assert detect_defects(image, recipe) == []
    image[notch] = BELT_LEVEL
    expected_box = np.array([[notch[1].start, notch[0].start, notch[1].stop, notch[0].stop]])
    assert compute_iou(detect_boxes(image, recipe), expected_box).max(initial=0) > 0.2


@parametrize_tunings
def test_strength_increases_with_contrast_at_any_gain(recipe):
    image = draw_surface(512, 1024)
    for x, contrast in ((200, -0.2), (500, -0.4), (800, -0.7)):
        image, _ = add_shape(
            image, lambda mask, x=x: cv2.circle(mask, (x, 256), 10, 1, -1), contrast
        )
    for gain in (0.6, 1, 1.4):
        detections = sorted(
            detect_defects(cv2.convertScaleAbs(image, alpha=gain), recipe),
            key=lambda find: find.strength,
        )
        assert [round(find.x0, -2) for find in detections] == [200, 500, 800]


def test_full_height_dark_stripe_is_one_detection():
    image = draw_surface(1400, 1024)
    image[:, 500:560] = 70
    assert compute_iou(
        detect_boxes(image, Recipe()), np.array([[500, 0, 560, 1400]])
    ).round().tolist() == [[1]]


@given(height=st.integers(1, 150), width=st.integers(1, 150), seed=st.integers(0, 9))
def test_boxes_lie_within_image_of_any_small_size(height, width, seed):
    image = draw_pit(draw_surface(height, width, seed=seed), width // 2, height // 2, 2 + seed)
    for recipe in RECIPES.values():
        inspection = millscan.inspect(image, recipe)
        assert inspection.status in {"inspected", "no_metal"}, inspection.detail
        assert all(
            0 <= find.x0 < find.x1 <= width and 0 <= find.y0 < find.y1 <= height
            for find in inspection.defects
        )


@pytest.mark.slow
def test_recall_on_simulated_defects_exceeds_95_percent():
    simulation = SimulationSettings(seed=7, frames=2, marks=6)
    match_count = defect_count = 0
    for frame in (
        frame
        for piece_index in range(15)
        for *_, frame in simulate_ingot_pass(simulation, 1, piece_index).render_frames()
    ):
        true_boxes = frame.xyxy[[label in DEFECT_GENERATORS for label in frame.labels]]
        match_count += len(
            match_boxes(true_boxes, detect_boxes(frame.image, RECIPES["milled"]), 0.3)
        )
        defect_count += len(true_boxes)
    assert defect_count > 80
    assert match_count / defect_count > 0.95


@pytest.mark.slow
def test_recall_on_real_strip_exceeds_paper_method_with_no_more_candidates(data_directory):
    dataset = load_dataset(data_directory / "neu", data_directory / "neu" / "split.csv")
    adaptive_metrics, paper_metrics = (
        evaluate_on_dataset(dataset, recipe_name)["candidates"]
        for recipe_name in ("default", "paper")
    )
    assert adaptive_metrics["recall"] > 1.7 * paper_metrics["recall"]
    assert adaptive_metrics["found"] <= paper_metrics["found"]


def test_fit_tuning_writes_parsable_tuning(archive_directory, tmp_path):
    output_path = tmp_path / "milled.yaml"
    fit_tuning.main(
        [
            "milled",
            str(archive_directory),
            "--out",
            str(output_path),
            "--tries",
            "5",
            "--frames",
            "8",
        ]
    )
    assert len(parse_tuning(yaml.safe_load(output_path.read_text())).searches) == 6
