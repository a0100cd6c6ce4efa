"""Tests of the camera's own baseline, which is kept across products, pieces and frame sizes."""

import cv2
import numpy as np
import pytest

from millscan.config.recipe import RegionSettings
from millscan.images.region import find_region
from millscan.images.tile_statistics import measure_tiles
from millscan.images.view_faults import ViewLimits
from millscan.pieces.sensor_baseline import SensorBaseline, SensorState
from tests.helpers import (
    count_written_frames,
    draw_pit,
    draw_surface,
    read_rows,
    run_cli,
    run_in_thread,
    run_inline,
    save_as_frames,
    save_image,
    wait_until,
    write_site_file,
    write_yaml,
)
from tests.scenes import add_sensor_noise, draw_milled_surface

SHARP_IMAGE = draw_milled_surface()[:256]
DEFOCUSED_IMAGE = cv2.GaussianBlur(SHARP_IMAGE, (0, 0), 3)


def compute_verdicts(directory, images_by_piece, pieces=None, **site_settings):
    """Inspect one piece for each image, adding fresh sensor noise unless it is already uint8."""
    for seed, (name, image) in enumerate(images_by_piece.items()):
        pixels = image if image.dtype == np.uint8 else add_sensor_noise(image, seed)
        save_as_frames(pixels, directory / "in" / name)
    line = {
        "cameras": {"top": {"source": "in", "mm_per_px": 1}},
        "pieces": {"by": "folder"} | (pieces or {}),
        "attributes": {"pattern": r"_(?P<product>\w+)$"} if site_settings else {},
    }
    site = write_yaml(directory / "site.yaml", {"lines": {"mill": line}, **site_settings})
    run_inline(site, directory / "out")
    return [piece["verdict"] for piece in read_rows(directory / "out", "pieces")]


def compute_tiles(image):
    return measure_tiles(image, find_region(image, RegionSettings()), RegionSettings())


def test_defocus_is_detected_in_first_piece_of_new_product(tmp_path):
    images = {"a": SHARP_IMAGE, "b": DEFOCUSED_IMAGE, "c": DEFOCUSED_IMAGE, "d": SHARP_IMAGE}
    verdicts = compute_verdicts(tmp_path, images, {"new_products": ["b"]})
    assert verdicts == ["pass", "incomplete", "incomplete", "pass"]


def test_defocus_and_repeats_are_detected_across_products_with_different_shrink(tmp_path):
    write_yaml(tmp_path / "coarse.yaml", {"shrink": 2})
    repeated_image = add_sensor_noise(SHARP_IMAGE, 99)
    images = {
        "1_fine": repeated_image,
        "2_fine": SHARP_IMAGE,
        "3_coarse": cv2.GaussianBlur(SHARP_IMAGE, (0, 0), 5),
        "4_coarse": repeated_image,
        "5_coarse": SHARP_IMAGE,
    }
    products = {"fine": {}, "coarse": {"recipe": "coarse.yaml"}}
    verdicts = compute_verdicts(tmp_path, images, products=products)
    assert verdicts == ["pass", "pass", "incomplete", "incomplete", "pass"]


@pytest.mark.parametrize(
    ("image", "expected_verdict", "expected_statuses"),
    [
        (SHARP_IMAGE[:, :1088], "pass", set()),
        (SHARP_IMAGE[:, :800], "incomplete", {"narrow", "outside"}),
        (DEFOCUSED_IMAGE[:, :1088], "incomplete", {"blurred"}),
        (SHARP_IMAGE[:, :1088] * 0.5, "incomplete", {"unlit"}),
    ],
)
def test_baseline_survives_change_of_frame_width(
    tmp_path, image, expected_verdict, expected_statuses
):
    images = dict.fromkeys("abc", SHARP_IMAGE) | {"d": image, "e": SHARP_IMAGE}
    assert compute_verdicts(tmp_path, images) == ["pass"] * 3 + [expected_verdict, "pass"]
    statuses = {gap["reason"].partition(":")[0] for gap in read_rows(tmp_path / "out", "gaps")}
    assert statuses == expected_statuses


def test_ring_of_repeated_frames_is_frozen(tmp_path):
    ring = add_sensor_noise(np.vstack([SHARP_IMAGE] * 5))
    assert compute_verdicts(tmp_path, {"a": np.vstack([ring, ring])}) == ["incomplete"]
    statuses = [frame["status"] for frame in read_rows(tmp_path / "out", "frames")]
    assert statuses == ["inspected"] * 5 + ["frozen"] * 5


def test_frame_matches_only_other_frames_among_latest_256():
    sensor, tiles = SensorBaseline(SensorState(), 1), compute_tiles(draw_surface())
    assert not any(sensor.detect_repeated_frame(number, number, tiles) for number in range(257))
    assert sensor.detect_repeated_frame(257, 1, tiles)
    assert not sensor.detect_repeated_frame(256, 256, tiles)
    assert not sensor.detect_repeated_frame(258, 0, tiles)
    assert not sensor.detect_repeated_frame(259, 100, compute_tiles(draw_surface(seed=1)))


def test_sharp_edge_in_middle_of_pixel_is_not_blurred(tmp_path):
    shifted_image = cv2.blur(SHARP_IMAGE, (2, 1))
    images = dict.fromkeys("abc", SHARP_IMAGE) | {"d": shifted_image}
    assert compute_verdicts(tmp_path, images) == ["pass"] * 4


def test_texture_limit_below_sampling_error_is_not_applied():
    tiles = compute_tiles(draw_surface(2048, 2048))
    min_features = np.median(tiles.features, axis=(1, 2))[:, None] / 7
    assert (tiles.features < min_features[:, None]).any()
    masks = ViewLimits(min_features).compute_fault_masks(tiles)
    assert not any(mask.any() for mask in masks.values())


def test_good_frame_after_rough_defect_is_not_blurred(tmp_path):
    image = draw_surface(512, 384)
    for x in range(10, 240, 14):
        for y in range(10, 240, 14):
            draw_pit(image, x, y, 3)
    compute_verdicts(tmp_path, {"a": image})
    assert read_rows(tmp_path / "out", "frames")[1]["status"] == "inspected"


def test_only_camera_changed_option_resets_edge_sharpness(tmp_path):
    def send_frame(name, image):
        frame_count = count_written_frames(monitor)
        save_image(tmp_path / "in" / name / "1.bmp", add_sensor_noise(image, frame_count))
        wait_until(lambda: count_written_frames(monitor) > frame_count)

    (tmp_path / "in").mkdir()
    site = write_site_file(
        tmp_path, {"top": {"watch": "in"}}, live={"settle_s": 0}, commit_every_s=0
    )
    with run_in_thread(site, tmp_path / "out") as monitor:
        send_frame("a", SHARP_IMAGE)
        for name, options in (("b", []), ("c", ["--camera-changed"])):
            assert run_cli("accept", tmp_path / "out", *options).returncode == 0
            wait_until(lambda: not any((tmp_path / "out" / ".accept").iterdir()))
            send_frame(name, DEFOCUSED_IMAGE)
        send_frame("d", DEFOCUSED_IMAGE)
    statuses = [frame["status"] for frame in read_rows(tmp_path / "out", "frames")]
    assert statuses == ["inspected", "blurred", "inspected", "inspected"]
