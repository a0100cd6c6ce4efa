"""Tests for training, running and scoring the native detector."""

import json

import cv2
import numpy as np
import pytest

import millscan
from millscan.config.recipe import DetectSettings, Recipe
from millscan.core.boxes import match_boxes
from millscan.datasets.dataset import LabeledBox
from millscan.datasets.load import load_dataset
from millscan.finders.detector.boxes import apply_non_max_suppression
from millscan.finders.detector.inference import detect_in_image
from millscan.learn.training.evaluate import evaluate_on_dataset
from millscan.learn.training.metrics import AveragePrecisionAccumulator
from millscan.models.keras_backend import KerasDenseNetwork
from millscan.models.loading import load_dense_network
from millscan.models.model_directory import read_model_metadata
from tests.benchmarks.detector import compute_coco_map50
from tests.helpers import (
    draw_pit,
    draw_surface,
    read_all_tables,
    read_rows,
    run_cli,
    run_inline,
    save_image,
)

pytestmark = pytest.mark.slow


def draw_annotated_image(seed, height=128, width=160, defect_count=2):
    """Return an image with a pit or vertical scratch in each column band, and its annotations."""
    rng, image, annotations = (
        np.random.default_rng(seed),
        draw_surface(height, width, seed=seed),
        [],
    )
    for band_index in range(defect_count):
        x = int((band_index + rng.uniform(0.3, 0.7)) * width / defect_count)
        y, size = int(rng.integers(35, height - 35)), int(rng.integers(6, 12))
        if rng.random() < 0.5:
            draw_pit(image, x, y, size)
            annotations.append(([x - size, y - size, x + size + 1, y + size + 1], "pit"))
        else:
            image[y - 3 * size : y + 3 * size, x - 5 : x + 5] = 220
            annotations.append(([x - 5, y - 3 * size, x + 5, y + 3 * size], "scratch"))
    return image, annotations


@pytest.fixture(scope="module")
def labeled_dataset_directory(tmp_path_factory):
    dataset_directory = tmp_path_factory.mktemp("boxes")
    for seed in range(80):
        image, annotations = draw_annotated_image(seed)
        path = save_image(
            dataset_directory / ("train" if seed < 60 else "test") / f"{seed}.png", image
        )
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": box} for box, name in annotations
        ]
        path.with_suffix(".json").write_text(json.dumps({"shapes": shapes}))
    return dataset_directory


@pytest.fixture(scope="module")
def model(labeled_dataset_directory):
    output_directory = labeled_dataset_directory.parent / "detector"
    process = run_cli(
        "train",
        labeled_dataset_directory,
        "--task",
        "detect",
        "--steps",
        100,
        "--out",
        output_directory,
    )
    assert process.returncode == 0, process.stderr
    return output_directory


def test_trained_detector_locates_and_labels_held_out_defects(labeled_dataset_directory, model):
    scores = json.loads(
        run_cli("evaluate", labeled_dataset_directory, "--model", model, "--json").stdout
    )
    assert scores["frames"] == 20
    assert scores["map50"] > 0.85
    assert read_model_metadata(model).classes == ("pit", "scratch")


def test_tiled_large_frame_yields_one_detection_per_defect(model):
    image, annotations = draw_annotated_image(500, 2200, 4800, defect_count=40)
    cv2.circle(image, (1536, 1536), 9, (50,), cv2.FILLED)  # where four tiles meet
    ground_truth = np.array([box for box, _ in annotations] + [[1527, 1527, 1546, 1546]])
    boxes = np.array([find.box for find in millscan.inspect(image, model=model).defects])
    matches = match_boxes(ground_truth, boxes, 0.4)
    assert len(ground_truth) - 1 in matches
    assert 0.9 * len(ground_truth) <= len(matches) <= len(boxes) <= 1.15 * len(ground_truth)


def test_long_collinear_fragments_merge_but_short_neighbors_do_not():
    fragments = [
        [50, top, 70, top + 200, score, 0] for top, score in ((0, 0.2), (150, 0.6), (300, 0.5))
    ]
    other_class, offset_box = [50, 450, 70, 650, 0.5, 1], [66, 300, 96, 500, 0.45, 0]
    short_boxes = [[200, 0, 220, 80, 0.44, 0], [200, 70, 220, 150, 0.43, 0]]
    detections = apply_non_max_suppression(
        np.float32([*fragments, other_class, offset_box, *short_boxes]), (700, 300), 0.4, 99
    )
    assert detections.xyxy.tolist() == [
        [50, 0, 70, 500],
        *(box[:4] for box in (other_class, offset_box, *short_boxes)),
    ]


def test_low_confidence_wide_box_does_not_merge_parallel_bands():
    bands = [[100, 0, 500, 100, 0.9, 0], [100, 500, 500, 600, 0.85, 0]]
    detections = apply_non_max_suppression(
        np.float32([*bands, [0, 0, 600, 600, 0.3, 0]]), (600, 600), 0.5, 99
    )
    assert len(detections.xyxy) == 2


@pytest.mark.parametrize("arch", ["fcn", "fcn-large"])
def test_fine_tuning_initialization_preserves_detections_of_shared_classes(model, arch):
    from millscan.learn.training.detector.fit import DetectorTrainer, create_initial_network

    image, _ = draw_annotated_image(900)
    original = detect_in_image(image, load_dense_network(model), 0.3)
    network = create_initial_network(["dent", "scratch", "pit"], arch, model, 0)
    assert (network.count_params() > 2e6) == (arch == "fcn-large")
    transferred = detect_in_image(image, DetectorTrainer(network, 192, 100, 1e-3), 0.3)
    transferred = type(transferred)(
        *(column[transferred.class_indices > 0] for column in transferred[:3])
    )
    pairs = match_boxes(original.xyxy, transferred.xyxy, 0.8)
    assert len(pairs) == len(original.xyxy) > 0
    assert all(
        transferred.class_indices[j] == 2 - original.class_indices[i] for i, j in pairs.items()
    )


def test_model_card_names_initial_weights_and_omits_scores_with_too_few_boxes(model):
    card = (model / "CARD.md").read_text()
    assert "starting from `flaws`" in card
    assert "too few boxes" in card and "%" not in card


def test_replacing_detector_resets_score_threshold(model):
    calibrated_recipe = millscan.load_recipe("strip").model_copy(
        update={"detect": DetectSettings(min_score=0.9)}
    )
    assert millscan.load_recipe(calibrated_recipe, "strip").detect.min_score == 0.9
    assert millscan.load_recipe(calibrated_recipe, model).detect.min_score is None


def test_beside_option_detects_defect_class_absent_from_training(model):
    image = draw_pit(draw_surface(256, 512), 100, 128, 9)
    cv2.line(image, (250, 100), (480, 110), (135,), 2)
    detector_only, combined = (
        millscan.inspect(image, Recipe(model=model, detect={"beside": is_enabled})).defects
        for is_enabled in (False, True)
    )
    assert [find.label for find in detector_only] == ["pit"]
    assert [find.label for find in combined] == ["pit", "unclassified"]


def test_inline_and_ray_engines_write_identical_rows(labeled_dataset_directory, model, tmp_path):
    run_inline(labeled_dataset_directory / "test", tmp_path / "inline", model=model)
    process = run_cli(
        "run",
        labeled_dataset_directory / "test",
        "--model",
        model,
        "--out",
        tmp_path / "ray",
        "--engine",
        "ray",
    )
    assert process.returncode == 0, process.stderr
    assert len(read_rows(tmp_path / "ray", "defects")) >= 36
    assert read_all_tables(tmp_path / "ray") == read_all_tables(tmp_path / "inline")


def test_half_precision_keras_backend_matches_onnx_detections(model):
    image, _ = draw_annotated_image(900)
    actual, expected = (
        detect_in_image(image, network, 0.3)
        for network in (
            KerasDenseNetwork(model, half_precision=True, device="CPU"),
            load_dense_network(model),
        )
    )
    assert (
        len(match_boxes(actual.xyxy, expected.xyxy, 0.9))
        == len(actual.xyxy)
        == len(expected.xyxy)
        > 0
    )


def test_unsupported_detector_usage_is_rejected(model, tmp_path):
    with pytest.raises(millscan.ConfigError, match="is a detector"):
        millscan.Classifier(model)
    for name in ("a/1.png", "b/1.png"):
        save_image(tmp_path / "no_boxes" / name, draw_surface())
    for options, expected_message in (
        ((), "needs boxes"),
        (("--size", 64), "does not go with"),
        (("--weights", "ingot"), "is not a detector"),
    ):
        process = run_cli(
            "train", tmp_path / "no_boxes", "--task", "detect", "--out", tmp_path / "m", *options
        )
        assert (process.returncode, expected_message in process.stderr) == (2, True)
    assert not (tmp_path / "m").exists()


def test_map50_matches_coco_evaluator():
    rng, accumulator, images = np.random.default_rng(0), AveragePrecisionAccumulator(), []
    for _ in range(30):
        origins = rng.uniform(0, 100, (4, 2))
        ground_truth, true_labels = (
            np.c_[origins, origins + rng.uniform(20, 60, (4, 2))],
            rng.choice(list("abc"), 4),
        )
        boxes, scores = ground_truth.repeat(3, axis=0) + rng.uniform(-9, 9, (12, 4)), rng.random(12)
        labels = np.where(rng.random(12) < 0.8, true_labels.repeat(3), "a").tolist()
        accumulator.add_image(
            boxes, labels, scores, ground_truth, true_labels.tolist(), str(len(images))
        )
        images.append(
            (
                list(map(LabeledBox, true_labels, ground_truth, strict=True)),
                list(zip(map(LabeledBox, labels, boxes, strict=True), scores, strict=True)),
            )
        )
    map50 = np.mean(list(accumulator.compute_average_precisions().values()))
    assert map50 == pytest.approx(compute_coco_map50(images)[0])


def test_bundled_strip_detector_reaches_documented_map50(data_directory):
    assert (
        evaluate_on_dataset(
            load_dataset(data_directory / "neu", data_directory / "neu" / "split.csv"), "strip"
        )["map50"]
        > 0.7
    )
