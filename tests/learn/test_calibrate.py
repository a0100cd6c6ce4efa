"""Tests of threshold calibration without a trained model."""

import shutil

import cv2
import numpy as np
import pytest

import millscan
from millscan.learn.calibration.calibrate import calibrate_thresholds
from millscan.learn.calibration.defect_injection import SyntheticDefect
from millscan.learn.calibration.reference_frames import ReferenceFrameSet
from millscan.learn.calibration.thresholds import FalseAlarmTable, fit_thresholds
from tests.helpers import draw_pit, draw_surface, run_cli, save_image

pytestmark = pytest.mark.slow


def draw_stained_surface(seed):
    """Return a defect-free surface with a few harmless stains."""
    rng, image = np.random.default_rng(seed), draw_surface(256, 1024, seed=seed)
    for _ in range(rng.poisson(3)):
        center = (int(rng.integers(30, 990)), int(rng.integers(30, 220)))
        cv2.circle(
            image, center, int(rng.integers(4, 9)), (int(rng.integers(130, 150)),), cv2.FILLED
        )
    return image


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    for seed in range(60):
        save_image(directory / f"{seed}.bmp", draw_stained_surface(seed))
    return directory


def test_calibrated_recipe_meets_rate_on_unseen_frames_and_detects_pit(
    reference_directory, tmp_path
):
    process = run_cli(
        "calibrate",
        reference_directory,
        "--out",
        tmp_path / "ours.yaml",
        "--false-alarms",
        0.3,
        "--no-learn",
    )
    assert process.returncode == 0, process.stderr
    assert cv2.imread(str(tmp_path / "ours-sensitivity.png")).shape[1] > 500

    def measure_false_alarm_rate(recipe):
        inspector = millscan.Inspector(recipe)
        return np.mean(
            [len(inspector.inspect(draw_stained_surface(seed)).defects) for seed in range(100, 200)]
        )

    assert (
        measure_false_alarm_rate(tmp_path / "ours.yaml")
        <= 0.3
        < 2
        < measure_false_alarm_rate("default")
    )
    assert millscan.inspect(
        draw_pit(draw_surface(256, 1024), 500, 128), tmp_path / "ours.yaml"
    ).defects
    assert not (tmp_path / "ours-usual").exists()
    second_process = run_cli("calibrate", reference_directory, "--out", tmp_path / "ours.yaml")
    assert (second_process.returncode, "exists" in second_process.stderr) == (2, True)


def test_defect_injection_shows_low_recall_below_stain_contrast(reference_directory):
    sensitivity = calibrate_thresholds(
        ReferenceFrameSet(reference_directory), millscan.load_recipe(), 0.3
    ).sensitivity
    assert np.mean(sensitivity[SyntheticDefect("spot", -1, 16, 0.05)]) < 0.2
    assert np.mean(sensitivity[SyntheticDefect("spot", -1, 16, 0.5)]) == 1
    assert np.mean(sensitivity[SyntheticDefect("line", 1, 4, 0.3)]) == 1


def test_clustered_false_alarms_get_higher_threshold_than_uniform_ones():
    strengths = np.random.default_rng(0).uniform(1, 9, (200, 1))
    uniform_fit, clustered_fit = (
        fit_thresholds(
            FalseAlarmTable({"spots": 1}, strengths, np.arange(200) % frame_count, 100), 0.5
        )
        for frame_count in (100, 5)
    )
    assert (
        clustered_fit.observed_rate
        < uniform_fit.observed_rate
        < uniform_fit.rate_upper_bound
        <= 0.5
    )


def test_frames_of_same_surface_are_not_treated_as_independent():
    frame_strengths = [
        np.array([[value]]) for value in np.random.default_rng(0).uniform(1, 9, 60).repeat(6)
    ]
    independent_fit, grouped_fit = (
        fit_thresholds(
            FalseAlarmTable.from_frame_strengths({"spots": 1}, frame_strengths, surface_ids), 0.2
        )
        for surface_ids in (None, np.arange(360) // 6)
    )
    assert grouped_fit.observed_rate < independent_fit.observed_rate - 0.02


def test_long_run_rate_is_met_at_about_stated_confidence_level():
    rng = np.random.default_rng(0)

    def simulate_false_alarms(frame_count):
        counts = rng.poisson(rng.gamma(0.4, 30, frame_count))
        return FalseAlarmTable.from_frame_strengths(
            {"spots": 1}, [1 + rng.exponential(size=(count, 1)) for count in counts]
        )

    unseen_strengths = simulate_false_alarms(4000).strengths
    rates = np.array(
        [
            (
                unseen_strengths
                >= fit_thresholds(simulate_false_alarms(50), 0.5).thresholds["spots"]
            ).sum()
            / 4000
            for _ in range(60)
        ]
    )
    assert 0.7 <= np.mean(rates <= 0.5) < 0.97


def test_fixed_thresholds_and_unusable_frames_are_rejected(reference_directory, tmp_path):
    with pytest.raises(millscan.ConfigError, match="fixed thresholds"):
        calibrate_thresholds(
            ReferenceFrameSet(reference_directory), millscan.load_recipe("paper"), 0.5
        )
    (tmp_path / "1.png").write_bytes(b"")
    save_image(tmp_path / "2.png", np.zeros((64, 64), np.uint8))
    with pytest.raises(
        millscan.ConfigError, match=r"(?s)no usable frame of metal.*1\.png.*no_metal"
    ):
        calibrate_thresholds(ReferenceFrameSet(tmp_path), millscan.load_recipe(), 0.5)


def test_rate_is_met_on_held_out_severstal_frames(data_directory, tmp_path):
    files = sorted(data_directory.glob("severstal/clean/*.jpg"))
    for file in files[:100]:
        shutil.copy(file, tmp_path)
    inspector = millscan.Inspector(
        calibrate_thresholds(ReferenceFrameSet(tmp_path), millscan.load_recipe(), 0.5).recipe
    )
    assert np.mean([len(inspector.inspect(file).defects) for file in files[100:]]) < 0.5
