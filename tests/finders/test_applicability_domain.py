"""Tests that a piece passes only if every detection is dismissed within the model's domain."""

import shutil

import cv2
import numpy as np
import pytest

import millscan
from millscan.config.recipe import RegionSettings
from millscan.core import resources
from millscan.core.boxes import is_duplicate_box
from millscan.finders.postprocessing.applicability_domain import (
    ApplicabilityDomainBuilder,
    compute_box_features,
)
from millscan.images.region import find_region
from millscan.simulation.ingot import IngotDefect
from millscan.simulation.ingot_defects import GENERATORS_BY_CLASS
from millscan.simulation.line import SimulationSettings, simulate_ingot_pass
from tests.helpers import draw_pit, draw_surface, read_rows, run_inline
from tests.scenes import DAMAGE_IMAGES, add_sensor_noise, grade_among_clean_pieces


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["default", "ingot", "strip"])
def test_gross_damage_never_passes_and_adjacent_clean_pieces_do(tmp_path, recipe):
    verdicts_by_damage = grade_among_clean_pieces(tmp_path, DAMAGE_IMAGES, recipe)
    assert [
        name for name, verdicts in verdicts_by_damage.items() if verdicts.pop(3) == "pass"
    ] == []
    assert verdicts_by_damage == {name: ["pass"] * 4 for name in DAMAGE_IMAGES}


def test_model_without_applicability_domain_file_does_not_dismiss_break(tmp_path):
    shutil.copytree(resources.MODELS_DIRECTORY / "ingot", tmp_path / "legacy_model")
    (tmp_path / "legacy_model" / "experience.json").unlink()
    result = millscan.inspect(
        add_sensor_noise(DAMAGE_IMAGES["break"])[256:512], "ingot", model=tmp_path / "legacy_model"
    )
    assert result.defects
    assert not result.dismissed


def test_class_limits_extend_only_slightly_beyond_training_examples():
    def create_example(radius):
        image = draw_pit(draw_surface(), 250, 120, radius)
        box = np.array([[250 - radius, 120 - radius, 251 + radius, 121 + radius]], np.int32)
        return image, box, compute_box_features(image, box, find_region(image, RegionSettings()))[0]

    builder = ApplicabilityDomainBuilder()
    for radius in [*range(4, 10)] * 5:
        builder.add_image(*create_example(radius)[:2], ["fly"], RegionSettings())
    domain = builder.build()
    assert (
        domain.compute_limit_ratios("fly", create_example(10)[2]).max()
        < 1
        < domain.compute_limit_ratios("fly", create_example(30)[2]).max()
    )


@pytest.mark.parametrize(("piece_index", "is_nested"), [(16, False), (85, True), (197, True)])
def test_dismissing_texture_patch_keeps_defect_nested_in_its_box(piece_index, is_nested):
    settings = SimulationSettings(seed=303, frames=1, marks=0, width=1536, height=1280)
    ingot_pass, rng = (
        simulate_ingot_pass(settings, 1, piece_index),
        np.random.default_rng([piece_index, 7]),
    )
    for label in (
        "texture_background",
        ("slag_inclusion", "pitted_slag_inclusion")[piece_index % 4],
    ):
        patch = GENERATORS_BY_CLASS[label](rng)
        height, width = patch.brightness_delta.shape
        ingot_pass.ingot.defects.append(
            IngotDefect(label, 768 - width // 2, 640 - height // 2, patch)
        )
    result = millscan.inspect(next(ingot_pass.render_frames())[2].image, "ingot")
    boxes = (np.array([find.box for find in finds]) for finds in (result.defects, result.dismissed))
    assert is_duplicate_box(*boxes).any() == is_nested
    assert any("slag" in find.label or find.label == "unknown" for find in result.defects)


def test_out_of_domain_surface_is_reported_and_nothing_is_dismissed(data_directory):
    inspector = millscan.Inspector("ingot")
    for path in sorted((data_directory / "aluminium-sheet" / "images").iterdir())[::40]:
        result = inspector.inspect(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE))
        assert ("unlike" in result.detail, result.dismissed) == (True, [])


@pytest.mark.slow
def test_bundled_models_pass_almost_no_real_defective_frames(data_directory, tmp_path):
    pass_count = 0
    for recipe in ("ingot", "strip"):
        for dataset_path in ("aluminium-sheet/images", "gc10/images", "severstal-masked/bad"):
            site = millscan.load_site(data_directory / dataset_path, camera={"mm_per_px": 0.315})
            run_inline(site, output_directory := tmp_path / recipe / dataset_path, recipe=recipe)
            pass_count += sum(
                piece["verdict"] == "pass" for piece in read_rows(output_directory, "pieces")
            )
    assert pass_count <= 2


def test_detector_recipe_reports_broken_corner():
    image = draw_surface(768, 1024, side_px=100, end_px=100)
    assert not millscan.inspect(image, "strip").defects
    cv2.fillConvexPoly(image, np.array([[100, 100], [190, 100], [100, 190]]), 20)
    assert millscan.inspect(image, "strip").defects
