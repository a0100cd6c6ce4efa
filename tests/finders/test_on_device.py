"""Tests for the GPU code path, run on the CPU with the configured Keras backend."""

import numpy as np
import pytest

import millscan
from millscan.core import resources
from millscan.core.boxes import compute_iou
from millscan.finders.detector import boxes, preprocessing
from millscan.finders.detector.inference import detect_in_images
from millscan.finders.ensemble import FinderEnsemble
from millscan.finders.recipes import load_recipe
from millscan.finders.segmentation import inference
from millscan.models import keras_backend
from millscan.models.loading import load_dense_network
from tests.helpers import draw_pit, draw_surface, read_rows, save_image

pytestmark = pytest.mark.slow


class UnbatchedNetwork:
    """A wrapper that hides `predict_images`, so that the network takes the CPU code path."""

    def __init__(self, network):
        self._network = network

    def __call__(self, inputs):
        return self._network(inputs)


def draw_defective_image(height, width, seed):
    image = draw_pit(draw_surface(height, width, seed=seed), width // 2, height // 2, 9)
    image[20:90, 40:44] = 30
    return image


@pytest.fixture(scope="module")
def strip_network():
    return keras_backend.KerasDenseNetwork(
        load_recipe("strip").model, half_precision=False, device="CPU"
    )


@pytest.mark.parametrize("preprocessor", [preprocessing.PREPROCESSOR, inference.PREPROCESSOR])
@pytest.mark.parametrize("shape", [(256, 320), (203, 77), (5, 1001), (1, 1)])
def test_device_preprocessing_matches_training_preprocessing(preprocessor, shape):
    rng, ops = np.random.default_rng(0), keras_backend.import_keras().ops
    images = (rng.random((2, *shape)) * np.linspace(20, 255, shape[1])).astype(np.uint8)
    expected = np.zeros((2, *preprocessor.compute_padded_shape(shape)), np.float32)
    for image, output_array in zip(images, expected, strict=True):
        preprocessor.write_input(image, output_array[: shape[0], : shape[1]])
    actual = ops.convert_to_numpy(preprocessor(ops, ops.cast(images, "float32")))
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("top_k_count", [boxes.TOP_K_CELL_COUNT, 2])
def test_batched_detections_match_unbatched_even_when_top_k_overflows(
    strip_network, top_k_count, monkeypatch
):
    monkeypatch.setattr(boxes, "TOP_K_CELL_COUNT", top_k_count)
    monkeypatch.setattr(keras_backend, "_MAX_IMAGES_PER_BATCH", 2)
    strip_network._get_compiled_model.cache_clear()
    images = [
        draw_defective_image(*shape, seed)
        for seed, shape in enumerate([(200, 200), (120, 2100), *[(200, 200)] * 2])
    ]
    batched, unbatched = (
        detect_in_images(images, variant, 0.1, 50)
        for variant in (strip_network, UnbatchedNetwork(strip_network))
    )
    for actual, expected in zip(batched, unbatched, strict=True):
        assert (
            len(expected.xyxy) and actual.class_indices.tolist() == expected.class_indices.tolist()
        )
        assert np.diag(compute_iou(actual.xyxy, expected.xyxy)).min() > 0.95
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)


def test_top_k_selection_propagates_nan_to_host():
    ops, output_map = keras_backend.import_keras().ops, np.zeros((1, 64, 64, 6), np.float32)
    output_map[0, 63, 63] = -9, -9, 0, 0, 0, np.nan
    cells, cell_indices = map(
        ops.convert_to_numpy, boxes.select_top_k_cells(ops, [ops.array(output_map)])
    )
    with pytest.raises(FloatingPointError):
        boxes.decode_boxes(cells[0], cell_indices[0], (512, 512), 0.9)


def test_batched_segmentation_matches_unbatched_and_onnx(monkeypatch):
    monkeypatch.setattr(keras_backend, "_MAX_IMAGES_PER_BATCH", 2)
    images = [draw_defective_image(203, 250, seed) for seed in range(3)]
    network = keras_backend.KerasDenseNetwork(
        resources.SURFACE_MODEL_DIRECTORY, half_precision=False, device="CPU"
    )
    batched, unbatched, onnx_logits = (
        np.array(inference.predict_defect_logits(images, variant))
        for variant in (
            network,
            UnbatchedNetwork(network),
            load_dense_network(resources.SURFACE_MODEL_DIRECTORY),
        )
    )
    np.testing.assert_allclose(batched, unbatched, atol=0.01)
    assert ((batched > 0) == (onnx_logits > 0)).mean() > 0.995 and (batched > 0).any()


def test_gpu_stages_depend_on_recipe_and_device():
    stages = {
        (name, device): FinderEnsemble(load_recipe(name)).select_gpu_stages(device)
        for name in ("default", "ingot", "strip", "paper")
        for device in ("cpu", "auto", "gpu")
    }
    assert {key: names for key, names in stages.items() if names} == {
        ("default", "gpu"): {"extract"},
        ("ingot", "auto"): {"classify"},
        ("ingot", "gpu"): {"classify"},
        ("strip", "auto"): {"extract"},
        ("strip", "gpu"): {"extract"},
    }


def test_inline_engine_batches_on_gpu_and_isolates_failing_frame(
    strip_network, tmp_path, monkeypatch
):
    def predict_or_fail(images, *transforms):
        batch_sizes.append(len(images))
        if any(image.shape == (210, 200) for image in images):
            raise RuntimeError("out of memory")
        return type(strip_network).predict_images(strip_network, images, *transforms)

    batch_sizes = []
    monkeypatch.setattr(keras_backend, "_MAX_IMAGES_PER_BATCH", 2)
    monkeypatch.setattr("millscan.engine.inline.has_gpu", lambda: True)
    monkeypatch.setattr(keras_backend, "require_gpu", lambda: None)
    monkeypatch.setattr(keras_backend, "KerasDenseNetwork", lambda *_, **__: strip_network)
    monkeypatch.setattr(strip_network, "predict_images", predict_or_fail)
    for index in range(5):
        save_image(
            tmp_path / f"in/{index}.png",
            draw_defective_image(210 if index == 3 else 200, 200, index),
        )
    summary = millscan.run(tmp_path / "in", tmp_path / "out", recipe="strip", engine="inline")
    failed_frames = [
        row["frame"] for row in read_rows(tmp_path / "out", "frames") if row["status"] == "failed"
    ]
    assert "Keras" in summary.device and max(batch_sizes) == 4 and failed_frames == [3]
