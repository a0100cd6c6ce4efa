import json

import cv2
import numpy as np
import pytest

import millscan
from millscan.datasets.load import load_dataset
from millscan.learn.training.architectures import CLASSIFIER_ARCHITECTURES
from millscan.learn.training.evaluate import evaluate_on_dataset
from millscan.learn.training.examples import ClassifierExamples, label_candidates
from millscan.learn.training.options import TrainingOptions
from millscan.learn.training.train import train_classifier
from millscan.models.keras_backend import KerasClassifierNetwork, import_keras
from millscan.models.loading import load_classifier_network
from tests.helpers import draw_pit, draw_surface, run_cli, save_image

pytestmark = pytest.mark.slow


def draw_class_image(label, seed):
    rng, image = np.random.default_rng(seed), draw_surface(48, 48, seed=seed)
    x, y = rng.integers(14, 34, 2).tolist()
    if label == "pit":
        return draw_pit(image, x, y, 5)
    if label == "scratch":
        return cv2.line(image, (x, 0), (x + 2, 47), (70,), 2)
    return cv2.circle(image, (x, y), 9, (250,), 2) if label == "ring" else image


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    for split, first_seed, counts in (
        ("train", 0, (60, 60, 60, 3)),
        ("test", 100, (10, 10, 10, 2)),
    ):
        for label, count in zip(("pit", "scratch", "good", "ring"), counts, strict=True):
            for seed in range(first_seed, first_seed + count):
                save_image(root / split / label / f"{seed}.png", draw_class_image(label, seed))
    return root


@pytest.fixture(scope="module")
def model(dataset_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("models") / "model"
    result = run_cli(
        "train",
        dataset_directory,
        "--out",
        output_directory,
        "--size",
        32,
        "--steps",
        250,
        "--seed",
        1,
    )
    assert result.returncode == 0, result.stderr
    return output_directory


def test_trained_model_is_evaluated_on_test_split(dataset_directory, model, tmp_path):
    result = run_cli(
        "evaluate",
        dataset_directory,
        "--model",
        model,
        "--json",
        "--picture",
        tmp_path / "matrix.png",
    )
    metrics = json.loads(result.stdout)
    assert (metrics["count"], metrics["accuracy"] > 0.95, metrics["calibration_error"] < 0.1) == (
        32,
        True,
        True,
    )
    assert metrics["classes"]["ring"]["recall"] > 0  # the class had only three training images
    assert cv2.imread(str(tmp_path / "matrix.png")).std() > 0


def test_classifier_labels_images_and_marks_out_of_distribution_image_unknown(model):
    checkerboard = (np.indices((48, 48)).sum(axis=0) // 5 % 2 * 200 + 20).astype(np.uint8)
    answers = millscan.Classifier(model).classify(
        [draw_class_image("pit", 500), draw_class_image("good", 500), checkerboard]
    )
    assert [(answer.label, answer.harmless) for answer in answers] == [
        ("pit", False),
        ("good", True),
        ("unknown", False),
    ]


@pytest.mark.parametrize("half_precision", [False, True])
def test_keras_inference_matches_onnx_inference(model, half_precision):
    """Run the GPU code on the CPU, with the same compilation, batch padding and precision."""
    crops = np.stack(
        [
            cv2.resize(draw_class_image(label, seed), (32, 32))
            for label in ("pit", "scratch")
            for seed in range(11)
        ]
    )
    network = KerasClassifierNetwork(
        model, half_precision=half_precision, device="CPU", max_batch_size=8
    )
    (probabilities, novelty), (expected_probabilities, expected_novelty) = (
        network(crops),
        load_classifier_network(model)(crops),
    )
    assert probabilities == pytest.approx(
        expected_probabilities, abs=0.02 if half_precision else 1e-4
    )
    assert novelty == pytest.approx(expected_novelty, abs=0.05, rel=0.05)
    assert ("float16" in network.device) == half_precision


def test_unusable_gpu_is_reported_for_auto_and_rejected_for_gpu_device(model, monkeypatch):
    from millscan.engine.stages import PipelineStage

    monkeypatch.setattr("millscan.models.keras_backend._backend_has_gpu", lambda _: False)
    recipe = millscan.load_recipe(model=model)
    assert (
        "CPU (ONNX Runtime). A GPU is present, but"
        in PipelineStage("classify", recipe, "auto").device
    )
    with pytest.raises(millscan.ConfigError, match="`gpu` extra"):
        PipelineStage("classify", recipe, "gpu")


def test_seed_determines_trained_model(dataset_directory, tmp_path):
    crops = np.stack([cv2.resize(draw_class_image("pit", seed), (32, 32)) for seed in range(4)])
    outputs = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train_classifier(
            load_dataset(dataset_directory),
            tmp_path / name,
            TrainingOptions(size=32, steps=5, seed=seed),
        )
        outputs.append(load_classifier_network(tmp_path / name)(crops)[0])
    assert outputs[0] == pytest.approx(outputs[1], abs=1e-4)
    assert outputs[0] != pytest.approx(outputs[2], abs=1e-4)


def test_export_mismatch_fails_in_dry_run_and_leaves_no_model(
    dataset_directory, model, tmp_path, monkeypatch
):
    import_keras()
    monkeypatch.setattr(
        "millscan.learn.training.export.load_classifier_network",
        lambda _: load_classifier_network(model),
    )
    with pytest.raises(millscan.MillscanError, match="disagrees"):
        train_classifier(
            load_dataset(dataset_directory),
            tmp_path / "model",
            TrainingOptions(size=32, steps=10**6),
        )
    assert list(tmp_path.iterdir()) == []


def test_training_rejects_non_empty_output_directory(dataset_directory, model):
    with pytest.raises(millscan.ConfigError, match="not empty"):
        train_classifier(load_dataset(dataset_directory), model, TrainingOptions())


def test_frames_with_boxes_train_on_candidates_with_background_class(archive_directory, tmp_path):
    options = TrainingOptions(steps=3, loss="focal")
    metadata = train_classifier(
        load_dataset(archive_directory), tmp_path / "model", options, millscan.load_recipe("ingot")
    )
    assert metadata.found_by and "texture_background" in metadata.harmless
    assert (
        evaluate_on_dataset(load_dataset(archive_directory), model=tmp_path / "model")[
            "candidates"
        ]["recall"]
        > 0.7
    )


@pytest.mark.parametrize(
    ("arch", "expected_count"),
    [
        ("vgg16", 65_079_110),
        ("vgg16-a", 65_079_110),
        ("vgg16-ad", 18_912_582),
        ("vgg16-adb", 18_913_606),
        ("inception-v3", 21_785_568 + 2049 * 6),
    ],
)
def test_paper_architectures_have_published_parameter_counts(arch, expected_count):
    import_keras()
    from millscan.learn.training.fit import build_classifier

    network = build_classifier(CLASSIFIER_ARCHITECTURES[arch], 128, 6)
    assert sum(int(np.prod(weight.shape)) for weight in network.trainable_weights) == expected_count


def test_weights_load_from_file_in_timm_layout(tmp_path):
    keras = import_keras()
    from safetensors.numpy import save_file

    from millscan.learn.training.networks.pretrained import load_pretrained_weights
    from millscan.learn.training.weights import resolve_weights_path

    kernel = np.random.default_rng(0).normal(size=(4, 3, 1, 2)).astype(np.float32)
    save_file(
        {"a.0.weight": kernel, "a.0.bias": np.ones(4, np.float32)}, tmp_path / "w.safetensors"
    )
    network = keras.Sequential([keras.Input((1, 2, 3)), keras.layers.Conv2D(4, (1, 2), name="a.0")])
    load_pretrained_weights(
        network, resolve_weights_path(str(tmp_path / "w.safetensors"), "or stop")
    )
    image = np.arange(6, dtype=np.float32).reshape(1, 1, 2, 3)
    expected = np.einsum("hwc,ochw->o", image[0], kernel) + 1
    assert network.predict_on_batch(image).ravel() == pytest.approx(expected, abs=1e-4)


def test_freeze_layers_leaves_only_last_convolutions_trainable():
    import_keras()
    from millscan.learn.training.fit import build_classifier, freeze_layers

    freeze_layers(network := build_classifier(CLASSIFIER_ARCHITECTURES["vgg16-adb"], 32, 6), 0.75)
    trainable_names = [
        layer.name for layer in network.layers if "." in layer.name and layer.trainable
    ]
    assert trainable_names == ["features.24", "features.26", "features.28"]


def test_training_and_validation_splits_share_no_piece():
    pieces = np.arange(400) // 4
    examples = ClassifierExamples(
        np.zeros((400, 1, 1), np.uint8), np.where(pieces < 2, "rare", "common"), pieces.astype(str)
    )
    training, validation = examples.split_train_validation(0.1, np.random.default_rng(0))
    assert not set(training.pieces) & set(validation.pieces)
    assert (len(validation), set(validation.labels)) == (36, {"common"})


def test_candidate_that_contains_defect_is_not_labeled_background():
    candidates = np.array([[0, 0, 10, 11], [2, 2, 4, 4], [0, 0, 90, 90], [50, 50, 60, 60]])
    assert label_candidates(candidates, np.array([[0, 0, 10, 10]]), ["pit"], "none") == [
        "pit",
        "pit",
        None,
        "none",
    ]
