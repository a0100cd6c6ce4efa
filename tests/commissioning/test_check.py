"""Tests of the commissioning check: geometry, image quality and connections."""

import json
import re

import cv2
import numpy as np
import pytest
import yaml

import millscan
from millscan.commissioning.overlap import measure_overlap
from millscan.commissioning.page import check_site
from millscan.commissioning.target import measure_target
from millscan.finders.setups import create_job
from tests.cameras import PLACEHOLDER_CAMERA_SETTINGS
from tests.helpers import (
    draw_surface,
    find_free_port,
    read_rows,
    run_cli,
    run_inline,
    save_as_frames,
    write_site_file,
    write_yaml,
)
from tests.monitor.plant import MOSQUITTO_PATH, run_mqtt_broker
from tests.pieces.test_masks import draw_roller_occlusion


def collect_diagnostics(site_path, **options):
    """Check the site, and return each diagnostic as "LEVEL SUBJECT MESSAGE"."""
    options = {"target_size_mm": None, "flat_field_directory": None, "timeout_s": 1} | options
    job = create_job(millscan.load_site(site_path), site_path.parent)
    return [
        " ".join(diagnostic)
        for diagnostic in check_site(job, site_path.parent / "check.html", **options)
    ]


@pytest.mark.parametrize("configured", [{}, {"mm_per_px": 0.3, "offset_mm": 250, "lag_mm": 9}])
def test_simulated_geometry_is_recovered_when_settings_are_wrong_or_missing(
    archive_directory, tmp_path, configured
):
    site = yaml.safe_load((archive_directory / "site.yaml").read_text())
    expected = site["lines"]["line-1"]["cameras"]["camera-2"]
    cameras = {
        name: {"source": str(archive_directory / "line-1" / name)}
        for name in ("camera-1", "camera-2")
    }
    cameras["camera-1"] |= {"mm_per_px": 0.3} if configured else {}
    cameras["camera-2"] |= configured
    piece_label = json.loads((archive_directory / "labels.json").read_text())["pieces"][0]
    diagnostics = collect_diagnostics(
        write_site_file(tmp_path, cameras),
        target_size_mm=(piece_label["width_mm"], piece_label["length_mm"]),
    )
    pattern = (
        r"warning.*camera-2 (\w+) is .* measures ([\d.]+)\."
        if configured
        else r"camera-2 Set (\w+): ([\d.]+)\."
    )
    measured = {key: float(value) for key, value in re.findall(pattern, "\n".join(diagnostics))}
    assert measured["offset_mm"] == pytest.approx(expected["offset_mm"], abs=1)
    assert measured["lag_mm"] == pytest.approx(expected["lag_mm"], abs=1)
    assert [measured["mm_per_px"], measured["mm_per_row"]] == pytest.approx([0.315] * 2, rel=0.005)


@pytest.mark.slow
def test_valid_site_has_no_warnings_and_only_report_is_written(archive_directory, tmp_path):
    result = run_cli("check", archive_directory / "site.yaml", "--line", "line-2", cwd=tmp_path)
    assert (result.returncode, re.findall("(?m)^(?:warning|fault).*", result.stdout)) == (0, [])
    assert [path.name for path in tmp_path.iterdir()] == ["check.html"]
    assert (tmp_path / "check.html").read_text().count("<img") == 4


def test_overlap_is_measured_on_real_steel_and_is_none_for_disjoint_views(data_directory):
    images = [
        cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        for path in sorted((data_directory / "gc10").rglob("*.jpg"))[:3]
    ]
    rng = np.random.default_rng(0)

    def create_image_pairs(offset_px):
        def simulate_camera(crop, gain):
            return (crop * gain + rng.normal(0, 2, crop.shape)).clip(0, 255).astype(np.uint8)

        return [
            (simulate_camera(image[23:, :1100], 1), simulate_camera(image[:-23, offset_px:], 0.8))
            for image in images
        ]

    overlap = measure_overlap(create_image_pairs(1010), expected_lag_rows=0, tolerance_px=2)
    assert (overlap.offset_px, overlap.lag_rows) == pytest.approx((1010, 23), abs=0.5)
    assert (
        measure_overlap(create_image_pairs(1130), expected_lag_rows=0, tolerance_px=2).offset_px
        is None
    )


def test_rotated_target_is_measured_with_non_square_pixels():
    image = np.full((1500, 1500), 20, np.uint8)
    cv2.fillConvexPoly(image, cv2.boxPoints(((750, 750), (1000, 600), 8)).round().astype(int), 180)
    assert measure_target(cv2.resize(image, (750, 1500))) == pytest.approx((500, 600), rel=0.004)
    assert measure_target(image[:, 400:]) is None


def test_suggested_mask_removes_fixture_and_flat_field_is_saved(tmp_path):
    illumination = np.linspace(0.6, 1.2, 1024)
    for seed in range(2):
        plate = (draw_surface(768, 1024, side_px=60, end_px=60, seed=seed) * illumination).astype(
            np.uint8
        )
        save_as_frames(draw_roller_occlusion(plate), tmp_path / "in" / str(seed))
    camera = {"source": "in"}
    (fixture_warning,) = [
        diagnostic
        for diagnostic in collect_diagnostics(write_site_file(tmp_path, {"top": camera}))
        if "fixture" in diagnostic
    ]
    camera |= yaml.safe_load(re.search(r"masks: .*\]", fixture_warning)[0])
    diagnostics = collect_diagnostics(
        write_site_file(tmp_path, {"top": camera}), flat_field_directory=tmp_path / "flat"
    )
    assert [diagnostic[:24] for diagnostic in diagnostics if not diagnostic.startswith("ok")] == [
        "warning mill Masks hide "
    ]
    flat_field = cv2.imread(str(tmp_path / "flat" / "mill-top.png"), cv2.IMREAD_GRAYSCALE)[0]
    assert flat_field[80:940] == pytest.approx(160 * illumination[80:940], abs=3)
    camera["flat_field"] = "flat/mill-top.png"
    run_inline(
        write_site_file(tmp_path, {"top": camera}, {"by": "folder", "max_masked_share": 0.2}),
        tmp_path / "out",
    )
    assert [row["verdict"] for row in read_rows(tmp_path / "out", "pieces")] == ["pass"] * 2


@pytest.mark.slow
@pytest.mark.skipif(not MOSQUITTO_PATH, reason="mosquitto is not installed")
def test_each_failing_camera_and_connection_is_reported(tmp_path, fake_cameras):
    port = find_free_port()
    lines = {
        "a": {"cameras": {"dark": PLACEHOLDER_CAMERA_SETTINGS}},
        "b": {"cameras": {"broken": PLACEHOLDER_CAMERA_SETTINGS}},
        "c": {"cameras": {"quiet": PLACEHOLDER_CAMERA_SETTINGS}},
        "d": {"cameras": {"share": {"watch": "gone"}}},
    }
    alarms = {
        "mqtt": {"host": "127.0.0.1", "port": port},
        "opcua": {"endpoint": f"opc.tcp://127.0.0.1:{find_free_port()}"},
    }
    site_path = write_yaml(tmp_path / "site.yaml", {"lines": lines, "alarms": alarms})
    fake_cameras.get_queue("dark").put(millscan.Grab(draw_surface(side_px=40) // 4))
    fake_cameras.get_queue("broken").put(OSError("no route"))
    with run_mqtt_broker(tmp_path, port, "allow_anonymous false"):
        diagnostics = "\n".join(collect_diagnostics(site_path, timeout_s=0.4))
    for expected_text in (
        "fault MQTT 127.0.0.1 refuses: Not authorized",
        "ok OPC UA",
        "warning a, dark The metal is underexposed",
        "fault b, broken no route",
        "fault c, quiet no frame arrived",
        "gone is not a directory",
    ):
        assert expected_text in diagnostics


@pytest.mark.parametrize("side_px", [0, 60])
@pytest.mark.parametrize("blur_sigma_px", [0.7, 3, 8])
def test_focus_is_judged_with_and_without_visible_edges(tmp_path, side_px, blur_sigma_px):
    rng = np.random.default_rng(0)
    scene = draw_surface(512, side_px=side_px) * rng.normal(1, 0.1, (512, 512))
    image = cv2.GaussianBlur(scene, (0, 0), blur_sigma_px) + rng.normal(0, 1.5, scene.shape)
    save_as_frames(image.astype(np.uint8), tmp_path / "in" / "a")
    diagnostics = collect_diagnostics(write_site_file(tmp_path, {"top": {"source": "in"}}))
    assert any("focus" in diagnostic for diagnostic in diagnostics) == (blur_sigma_px > 1)


@pytest.mark.parametrize(
    ("offsets_mm", "expected_pattern"),
    [
        ((0, 350), "every piece will be `incomplete`"),
        ((0, 280), "counted twice"),
        ((302.4, 0), r"Set offset_mm to 0 for camera-1, and to 30[12]\.\d for camera-2"),
    ],
)
def test_wrong_offset_is_reported_with_its_consequence(
    archive_directory, tmp_path, offsets_mm, expected_pattern
):
    cameras = {
        name: {
            "source": str(archive_directory / "line-1" / name),
            "mm_per_px": 0.315,
            "offset_mm": offset_mm,
        }
        for name, offset_mm in zip(("camera-1", "camera-2"), offsets_mm, strict=True)
    }
    diagnostics = collect_diagnostics(write_site_file(tmp_path, cameras))
    assert any(re.search(f"warning.*{expected_pattern}", text) for text in diagnostics)
