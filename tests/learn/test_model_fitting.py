"""Tests of calibration with a trained segmentation network and memory bank."""

import os
import shutil

import cv2
import numpy as np
import pytest
from safetensors.numpy import save_file

import millscan
from millscan.config.recipe import Recipe
from millscan.datasets.load import load_dataset
from millscan.learn.calibration.examples import read_labeled_examples
from millscan.learn.calibration.files import CalibrationFiles
from millscan.learn.calibration.frame_similarity import (
    assign_folds,
    assign_surface_ids,
    compute_frame_descriptor,
)
from millscan.learn.calibration.plan import CalibrationOptions, calibrate_recipe
from millscan.learn.calibration.reference_frames import ReferenceFrameSet
from millscan.models.keras_backend import KerasPatchEncoder
from millscan.models.loading import load_patch_encoder
from tests.datasets.test_load import format_voc_annotation
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_all_tables,
    read_rows,
    run_cli,
    run_inline,
    save_image,
    write_site_file,
    write_yaml,
)

pytestmark = pytest.mark.slow


def draw_ring_pattern(seed):
    """Return a defect-free surface with rings that have more contrast than most defects."""
    rng, image = np.random.default_rng(seed), draw_surface(256, 512, seed=seed)
    for x in (60, 170, 280):
        center = (x + int(rng.integers(-20, 20)), int(rng.integers(40, 216)))
        cv2.circle(image, center, int(rng.integers(16, 22)), (int(rng.integers(80, 100)),), 5)
    return image


def draw_blot(image):
    return cv2.rectangle(image, (400, 100), (460, 130), (20,), cv2.FILLED)


def write_small_dino_weights(path, width=24):
    """Write random weights in DINOv2's layout, whose tokens still depend on patch appearance."""
    rng, tensors = np.random.default_rng(0), {}
    shapes = {"attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.fc1": (2, 1), "mlp.fc2": (1, 2)}
    layers = {"norm": (width,), "patch_embed.proj": (width, 3, 14, 14)}
    for block in (f"blocks.{index}" for index in range(9)):
        layers |= {f"{block}.{name}": np.multiply(shape, width) for name, shape in shapes.items()}
        layers |= {f"{block}.norm{index}": (width,) for index in (1, 2)}
        tensors |= {f"{block}.ls{index}.gamma": np.full(width, 0.1) for index in (1, 2)}
    for name, shape in layers.items():
        tensors[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.05, shape)
        tensors[f"{name}.bias"] = rng.normal(0, 0.5, shape[0])
    tensors |= {"pos_embed": np.zeros((1, 17, width)), "cls_token": np.zeros((1, 1, width))}
    save_file({name: np.float32(values) for name, values in tensors.items()}, path)
    return path


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory):
    """40 frames with the ring pattern, of which `7.bmp` also has a defect."""
    directory = tmp_path_factory.mktemp("good")
    for seed in range(40):
        save_image(
            directory / f"{seed}.bmp",
            draw_blot(draw_ring_pattern(seed)) if seed == 7 else draw_ring_pattern(seed),
        )
    return directory


@pytest.fixture(scope="module")
def calibration(reference_directory, tmp_path_factory):
    """The path of the recipe, moved after calibration, and the completed CLI process."""
    root = tmp_path_factory.mktemp("calibrated")
    save_image(root / "examples/a.png", draw_pit(draw_ring_pattern(50), 400, 100, 5))
    (root / "examples/a.xml").write_text(format_voc_annotation(box=[394, 94, 407, 107]))
    save_image(root / "examples/b.png", cv2.circle(draw_surface(), (100, 100), 18, (90,), 5))
    (root / "examples/b.xml").write_text(
        format_voc_annotation("background", box=[78, 78, 122, 122])
    )
    process = run_cli(
        "calibrate", reference_directory, "--out", root / "a/ours.yaml",
        "--examples", root / "examples",
        "--recipe", write_yaml(root / "base.yaml", {"shrink": 2}), "--false-alarms", 0.2,
        "--weights", write_small_dino_weights(root / "dino.safetensors"),
    )  # fmt: skip
    assert process.returncode == 0, process.stderr
    return (root / "a").rename(root / "b") / "ours.yaml", process


def test_model_ignores_learned_pattern_and_detects_adjacent_pit(calibration):
    inspector = millscan.Inspector(calibration[0])
    finds = [
        inspector.inspect(draw_pit(draw_ring_pattern(seed), 420, 128, 8)).defects
        for seed in range(100, 130)
    ]
    is_on_pit = [[find.x0 < 420 < find.x1 for find in frame] for frame in finds]
    assert all(frame.count(True) == 1 for frame in is_on_pit)
    assert np.mean([frame.count(False) for frame in is_on_pit]) <= 0.2
    assert len(millscan.inspect(draw_ring_pattern(100)).defects) == 3


def test_defect_in_reference_frames_is_reported_and_still_detected(calibration):
    recipe, process = calibration
    assert "good frames are in 7.bmp" in process.stdout
    assert (
        "1 defects and 1 false positives" in process.stderr and "frames a second" in process.stdout
    )
    assert {file.name for file in recipe.parent.iterdir()} == {
        "ours.yaml", "ours-usual", "ours-sensitivity.png", "ours-suspects.png",
    }  # fmt: skip
    assert millscan.inspect(draw_blot(draw_ring_pattern(200)), recipe).defects


@pytest.mark.parametrize("shape", [(3, 5), (41, 1001), (4301, 67)])
def test_frames_of_any_size_are_inspected(calibration, shape):
    x, y = shape[1] - 20, shape[0] - 20
    result = millscan.inspect(draw_pit(draw_surface(*shape), x, y), calibration[0])
    assert result.status != "failed", result.detail
    assert any(find.x0 < x < find.x1 and find.y0 < y < find.y1 for find in result.defects) == (
        x > 0
    )


def test_diagonal_crack_is_one_defect_graded_by_outline_area(calibration, tmp_path):
    for frame_number, image in enumerate(
        np.split(cv2.line(draw_surface(512), (20, 50), (460, 490), 40, 14), 2)
    ):
        save_image(tmp_path / f"in/coil/{frame_number}.png", image)

    def build_grading_settings(area):
        return {
            "grading": {"rules": [{"name": "large", "verdict": "reject", "min_area_mm2": area}]}
        }

    recipe = Recipe(
        **millscan.load_recipe(calibration[0]).model_dump() | build_grading_settings(50_000)
    )
    site = write_site_file(tmp_path, {"top": {"source": "in", "mm_per_px": 1}})
    run_inline(site, tmp_path / "out", recipe=recipe, draw=True)
    (crack,), (piece,) = (
        read_rows(tmp_path / "out", "defects"),
        read_rows(tmp_path / "out", "pieces"),
    )
    assert crack["width_mm"] * crack["length_mm"] > 100_000
    assert crack["area_mm2"] == pytest.approx(15 * 630, rel=0.1)
    assert piece["verdict"] == "hold"
    for area, verdict in ((crack["area_mm2"], "reject"), (crack["area_mm2"] + 1, "hold")):
        rules_path = write_yaml(tmp_path / "rules.yaml", build_grading_settings(area))
        assert millscan.regrade(tmp_path / "out", tmp_path / verdict, rules_path) == {verdict: 1}
    overlay = cv2.imread(str(min((tmp_path / "out/drawn").rglob("*.jpg")))).astype(int)
    redness = overlay[..., 2] - overlay[..., 0]
    assert redness[85, 70] > 50 > 10 > redness[20, 220]


def test_ray_and_inline_engines_write_same_defects(calibration, tmp_path):
    for seed in range(6):
        save_image(
            tmp_path / f"in/{seed}.png", draw_pit(draw_ring_pattern(seed), 420, 40 + 30 * seed)
        )
    for engine in ("inline", "ray"):
        arguments = ["run", tmp_path / "in", "--recipe", calibration[0], "--engine", engine]
        assert run_cli(*arguments, "--out", tmp_path / engine).returncode == 0
    assert len(read_rows(tmp_path / "ray", "defects")) >= 6
    assert (
        read_all_tables(tmp_path / "ray")["defects"]
        == read_all_tables(tmp_path / "inline")["defects"]
    )


def test_half_precision_encoder_matches_quantized_encoder(calibration):
    directory, crops = (
        calibration[0].with_name("ours-usual") / "checker",
        draw_ring_pattern(0)[None, :112, :224],
    )
    half_precision_encoder = KerasPatchEncoder(directory, half_precision=True, device="CPU")
    assert (half_precision_encoder(crops) * load_patch_encoder(directory)(crops)).sum(
        axis=-1
    ).min() > 0.99


def test_model_with_missing_memory_bank_is_rejected(calibration, tmp_path):
    ignore_memory_bank = shutil.ignore_patterns("usual.npz")
    shutil.copytree(calibration[0].parent, tmp_path / "copy", ignore=ignore_memory_bank)
    with pytest.raises(millscan.ConfigError, match="not whole"):
        millscan.Inspector(tmp_path / "copy/ours.yaml")


def test_invalid_inputs_are_rejected_before_training(reference_directory, calibration, tmp_path):
    save_image(tmp_path / "few/1.png", draw_surface())
    (tmp_path / "bad.safetensors").write_text("no")
    for directory, recipe, options, expected_message in [
        (tmp_path / "few", None, {"quick": True}, "--quick needs 20 frames"),
        (reference_directory, "ingot", {"learn": True}, "has one"),
        (reference_directory, calibration[0], {}, "already trained"),
        (reference_directory, None, {"learn": False, "quick": True}, "cannot be combined"),
        (reference_directory, None, {"examples_directory": tmp_path / "few"}, "No labels found"),
        (reference_directory, None, {"weights": "absent.safetensors"}, "no file"),
        (
            reference_directory,
            None,
            {"weights": str(tmp_path / "bad.safetensors")},
            "not the safetensors file",
        ),
    ]:
        steps, base_recipe = set(), millscan.load_recipe(recipe)
        with (
            pytest.raises(millscan.ConfigError, match=expected_message),
            CalibrationFiles(tmp_path / "out/a.yaml").stage_files() as staged_files,
        ):
            calibrate_recipe(
                ReferenceFrameSet(directory),
                base_recipe,
                staged_files.model_directory,
                CalibrationOptions(**options),
                lambda step, _, steps=steps: steps.add(step),
            )
        assert "Training" not in steps and not any((tmp_path / "out").iterdir())


def test_mixed_products_and_failed_download_are_reported_before_training(tmp_path):
    for seed in range(24):
        save_image(tmp_path / f"good/{seed}.png", draw_surface(seed=seed) // (1 + seed % 2))
    offline_env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    process = run_cli(
        "calibrate", tmp_path / "good", "--out", tmp_path / "out/a.yaml", env=offline_env
    )
    assert process.returncode == 2 and not any((tmp_path / "out").iterdir())
    assert "several products: 12 like" in process.stderr
    assert (
        "dinov2" in process.stderr
        and "cannot be fetched" in process.stderr
        and "--quick" in process.stderr
    )


def test_frames_of_same_surface_share_a_fold():
    images = [np.uint8(draw_ring_pattern(seed) * gain) for gain in (1, 0.6) for seed in range(23)]
    bright_folds, dark_folds = np.split(
        assign_folds(assign_surface_ids(list(map(compute_frame_descriptor, images))), 4), 2
    )
    assert (bright_folds == dark_folds).all() and len(set(bright_folds)) == 4


def test_defect_mask_from_box_approximates_annotated_mask(tmp_path):
    mask = cv2.line(np.zeros((256, 512), np.uint8), (100, 50), (200, 150), 255, 9)
    for name in ("boxed/a.png", "masked/images/a.png"):
        save_image(tmp_path / name, draw_surface() - mask // 4)
    (tmp_path / "boxed/a.xml").write_text(format_voc_annotation(box=[95, 45, 206, 156]))
    save_image(tmp_path / "masked/masks/a.png", mask)
    (box_example,), (mask_example,) = (
        read_labeled_examples(load_dataset(tmp_path / name), 2, None)
        for name in ("boxed", "masked")
    )
    assert mask_example.defect_mask.sum() == pytest.approx(np.count_nonzero(mask) / 4, rel=0.25)
    assert (
        mask_example.defect_mask.sum()
        <= box_example.defect_mask.sum()
        < 2.2 * mask_example.defect_mask.sum()
    )
