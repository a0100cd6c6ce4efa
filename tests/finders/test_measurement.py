"""Tests of the sizes that are measured from a defect's own pixels."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import millscan
from millscan.config.recipe import RegionSettings
from millscan.core import resources
from millscan.core.finds import Finds
from millscan.finders.postprocessing.box_merging import merge_linked_finds
from millscan.finders.postprocessing.measurement import measure_finds
from millscan.images.region import find_region
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_rows,
    run_inline,
    save_as_frames,
    save_image,
    write_site_file,
    write_yaml,
)
from tests.stored import inputs

SIZES_PX = (2, 3, 5, 8, 16, 33, 80, 200)
CRACK_ANGLES_DEG = (0, 20, 45, 90, 120)
CRACK_WIDTH_PX = 3


def draw_shape_coverage(shape, size, center=(251, 190), image_shape=(384, 512)):
    """Return each pixel's coverage by a "square", a "disc", or a crack at the angle `shape`."""
    y, x = np.indices(image_shape) + 0.5 - np.reshape(center[::-1], (2, 1, 1))
    if shape == "disc":
        return (size / 2 + 0.5 - np.hypot(x, y)).clip(0, 1)
    angle, width = (0, size) if shape == "square" else (np.radians(shape), CRACK_WIDTH_PX)
    u, v = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    return (size / 2 + 0.5 - abs(u)).clip(0, 1) * (width / 2 + 0.5 - abs(v)).clip(0, 1)


def add_contrast(image, contrast):
    return (image + contrast).clip(0, 255).astype(np.uint8)


def measure_boxes(image, *boxes):
    finds = Finds.of(boxes)
    measure_finds(finds, image, find_region(image, RegionSettings()))
    return finds


def prepare_recipe(name, directory):
    """Return the recipe `name`, and a defect-free frame of the surface that it expects."""
    if name == "calibration":
        shutil.unpack_archive(Path(__file__).parents[1] / "stored/format-3.tar.xz", directory)
        return directory / "calibrated.yaml", inputs.draw_metal(384, 512, seed=99)
    if name == "surface":
        content = {"model": str(resources.SURFACE_MODEL_DIRECTORY)}
        return write_yaml(directory / "surface.yaml", content), draw_surface(384)
    return name, draw_surface(384)


def check_shape_sizes(directory, recipe_name, cases):
    recipe, surface = prepare_recipe(recipe_name, directory)
    tolerance = 2 * millscan.load_recipe(recipe).shrink
    for index, (shape, size, contrast) in enumerate(cases):
        image = add_contrast(surface, contrast * draw_shape_coverage(shape, size))
        save_image(directory / f"in/{index}/1.bmp", image)
    site = write_site_file(directory, {"top": {"source": "in", "mm_per_px": 1}})
    run_inline(site, directory / "out", recipe=recipe)
    rows = read_rows(directory / "out", "defects") + read_rows(directory / "out", "dismissed")
    assert len({row["piece"] for row in rows}) > 0.6 * len(cases)
    errors = []
    for row in rows:
        shape, size, _ = case = cases[int(row["piece"])]
        coverage = draw_shape_coverage(shape, size)
        expected_sizes = cv2.boundingRect((coverage >= 0.5).view(np.uint8))[2:]
        sizes = row["width_mm"], row["length_mm"]
        # The width of a thin structure that is aligned with the pixel grid is known to one pixel.
        area_tolerance = max(tolerance**2, size * tolerance / 2, 0.1 * coverage.sum())
        if sizes != pytest.approx(expected_sizes, abs=tolerance, rel=0.1) or row[
            "area_mm2"
        ] != pytest.approx(coverage.sum(), abs=area_tolerance):
            errors.append((case, sizes, expected_sizes, row["area_mm2"], round(coverage.sum())))
    assert not errors, "\n".join(map(str, errors))


def test_shapes_are_measured_within_two_working_pixels(tmp_path):
    cases = [("square", 3, -90), ("square", 33, 70), ("disc", 16, -60), (20, 200, -90)]
    check_shape_sizes(tmp_path, "default", cases)


@pytest.mark.slow
@pytest.mark.parametrize("recipe_name", ["default", "ingot", "surface", "calibration"])
def test_shapes_of_every_size_and_polarity_are_measured(tmp_path, recipe_name):
    cases = [
        (shape, size, contrast)
        for shape in ("square", "disc", *CRACK_ANGLES_DEG)
        for size in SIZES_PX
        for contrast in (-80, 70)
    ]
    check_shape_sizes(tmp_path, recipe_name, cases)


def test_crack_is_traced_beyond_its_box():
    image = add_contrast(draw_surface(384), -60 * draw_shape_coverage(0, 354))
    finds = measure_boxes(image, (140, 184, 300, 196))
    assert finds.xyxy.tolist() == [[140, 184, 300, 196]]
    assert finds.measured_xyxy[0, ::2].tolist() == [74, 428]
    assert finds.area_px[0] == pytest.approx(354 * CRACK_WIDTH_PX, rel=0.1)


def test_cluster_keeps_its_faint_specks():
    image = draw_pit(draw_surface(), 100, 100, 3)
    image[120:123, 130:133] -= 30
    assert measure_boxes(image, (93, 93, 137, 127)).measured_xyxy.tolist() == [[97, 97, 133, 123]]


@pytest.mark.parametrize("kind", ["stain", "faint stain", "rough patch", "faint line", "texture"])
def test_large_defect_is_not_measured_by_its_strong_core(kind):
    image, rng = draw_surface().astype(float), np.random.default_rng(1)
    box = (196, 118, 304, 138) if kind == "faint line" else (196, 74, 304, 182)
    if kind == "faint line":
        image[128, 200:300] -= 5
    elif kind == "texture":
        image += rng.normal(0, 8, image.shape)
    else:
        contrasts = {"stain": -25, "faint stain": -4, "rough patch": rng.normal(0, 4, (100, 100))}
        image[78:178, 200:300] += contrasts[kind]
    finds = measure_boxes(draw_pit(add_contrast(image, 0), 250, 128, 5), box)
    assert finds.measured_xyxy[0, 2] - finds.measured_xyxy[0, 0] >= 100
    assert not finds.area_px[0] < 9000


def test_notch_in_edge_keeps_its_box():
    image = draw_surface(side_px=64)
    image[100:130, 64:72] = image[100:130, :8]
    finds = measure_boxes(image, (60, 96, 84, 134))
    assert finds.measured_xyxy.tolist() == finds.xyxy.tolist()


def test_only_connected_detections_share_a_component():
    image = cv2.line(draw_surface(), (100, 50), (300, 210), (60,), 2)
    boxes = (95, 45, 200, 130), (240, 160, 305, 215), (170, 50, 190, 70)
    first, second, pit = measure_boxes(draw_pit(image, 180, 60, 5), *boxes).component_ids
    assert first == second != pit


def test_merged_detections_unite_boxes_and_add_areas():
    finds = Finds.of([(0, 0, 20, 20), (30, 0, 50, 20), (60, 0, 64, 5)])
    finds.measured_xyxy[:2], finds.area_px[:2] = [(5, 5, 15, 15), (35, 5, 45, 15)], (70, 80)
    merged = merge_linked_finds(finds, np.array([[0, 1], [1, 2]]))
    assert (merged.measured_xyxy.tolist(), merged.area_px.tolist()) == ([[5, 0, 64, 15]], [170])


def test_rules_and_regrade_use_measured_size_across_seam_and_camera_overlap(tmp_path):
    image = draw_surface(512, 900)
    image[246:266, 440:460] = 40
    save_as_frames(image[:, :512], tmp_path / "left/1")
    save_as_frames(image[:, 388:], tmp_path / "right/1")
    cameras = {
        "left": {"source": "left", "mm_per_px": 1},
        "right": {"source": "right", "mm_per_px": 1, "offset_mm": 388},
    }

    def write_rules(min_size_mm):
        rule = {"name": "large", "verdict": "reject", "classes": ["unclassified"]}
        content = {"grading": {"rules": [rule | {"min_size_mm": min_size_mm}], "unknown": "pass"}}
        return write_yaml(tmp_path / "rules.yaml", content)

    run_inline(write_site_file(tmp_path, cameras), tmp_path / "out", recipe=write_rules(21))
    (row,) = read_rows(tmp_path / "out", "defects")
    assert [row[name] for name in ("x_mm", "y_mm", "width_mm", "length_mm")] == [450, 256, 20, 20]
    assert row["area_mm2"] == pytest.approx(400, rel=0.05)
    assert row["x1"] - row["x0"] > 21
    assert read_rows(tmp_path / "out", "pieces")[0]["verdict"] == "pass"
    for size, verdict in ((21, "pass"), (20, "reject")):
        assert millscan.regrade(tmp_path / "out", tmp_path / verdict, write_rules(size)) == {
            verdict: 1
        }
