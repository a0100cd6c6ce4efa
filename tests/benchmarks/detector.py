"""The detector's latency against YOLO11n on one core, and a trained model's mAP50 by pycocotools.

Ultralytics is under the AGPL, so it is never installed here. In a temporary environment, run
`YOLO("yolo11n.yaml").export(format="onnx", imgsz=(480, 640))`, and pass that file as `--peer`.
"""

import argparse
import contextlib
import io
import time
from pathlib import Path

import cv2
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import millscan
from millscan.config.recipe import DetectSettings
from millscan.core import resources
from millscan.core.runtime import increase_mmap_threshold
from millscan.datasets.dataset import LabeledBox
from millscan.datasets.formats import build_coco_annotation, build_coco_categories
from millscan.datasets.load import load_dataset
from millscan.finders.detector.inference import detect_in_image
from millscan.images.reader import read_image
from millscan.learn.training.detector.train import train_detector
from millscan.learn.training.export import save_keras_and_onnx, suppress_quantizer_warnings
from millscan.learn.training.metrics import MIN_RANKING_SCORE
from millscan.learn.training.options import TrainingOptions
from millscan.models.keras_backend import load_keras_model
from millscan.models.loading import load_dense_network
from tests.benchmarks.common import create_temporary_directory, get_data_directory


def compute_coco_map50(image_results):
    """Return pycocotools' mAP50, and its average precision by class.

    `image_results` has a pair for each image: its ground-truth `LabeledBox`es, and its detections
    as (`LabeledBox`, score) pairs.
    """
    classes = sorted(
        {
            box.label
            for true_boxes, detections in image_results
            for box in (*true_boxes, *(box for box, _ in detections))
        }
    )
    annotations, predictions = [], []
    for image_id, (true_boxes, detections) in enumerate(image_results):
        for box in true_boxes:
            annotations.append(
                build_coco_annotation(box, classes)
                | {"id": len(annotations) + 1, "image_id": image_id}
            )
        predictions += [
            build_coco_annotation(box, classes) | {"image_id": image_id, "score": score}
            for box, score in detections
        ]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(len(image_results))],
        "annotations": annotations,
        "categories": build_coco_categories(classes, ()),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
        evaluator = COCOeval(coco, coco.loadRes(predictions), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator.stats[1], dict(
        zip(
            classes,
            evaluator.eval["precision"][0, :, :, 0, -1].mean(axis=0).round(3).tolist(),
            strict=True,
        )
    )


def evaluate_detector(dataset_name, model):
    """Print the mAP50 of `model`, a built-in name or a directory, on the dataset's test split."""
    recipe = millscan.load_recipe(model=model)
    inspector = millscan.Inspector(
        recipe.model_copy(update={"detect": DetectSettings(min_score=MIN_RANKING_SCORE)})
    )
    image_results = [
        (
            list(map(LabeledBox, image.labels, image.xyxy.tolist(), strict=True)),
            [
                (LabeledBox(find.label, find.box), find.score)
                for find in inspector.inspect(image.image).defects
            ],
        )
        for image in load_dataset(
            get_data_directory() / dataset_name, get_data_directory() / dataset_name / "split.csv"
        )
        .select_split("test")
        .read_samples()
    ]
    print(
        dataset_name,
        "mAP50 {:.1%}".format(*(metrics := compute_coco_map50(image_results))),
        metrics[1],
    )


def evaluate_few_shot_training(dataset_name, image_count, seed, model_directory):
    """Train with default options on `image_count` random training images, and print the mAP50."""
    dataset = load_dataset(
        get_data_directory() / dataset_name, get_data_directory() / dataset_name / "split.csv"
    ).select_split("train")
    selected_indices = np.random.default_rng(seed).permutation(len(dataset.samples))[:image_count]
    dataset.samples = [dataset.samples[i] for i in sorted(selected_indices)]
    train_detector(dataset, model_directory, TrainingOptions(task="detect", seed=seed))
    evaluate_detector(dataset_name, model_directory)


def quantize_baseline(baseline_path, input_feed, work_directory):
    """Quantize the ONNX model to 8 bits as millscan does its own, and return the new file's path.

    `input_feed` is the only calibration sample. The quantized model's accuracy is not checked.
    """
    from onnxruntime import quantization

    class SingleSampleReader(quantization.CalibrationDataReader):
        def __init__(self):
            self._pending_feeds = [input_feed]

        def get_next(self):
            return self._pending_feeds.pop() if self._pending_feeds else None

    with suppress_quantizer_warnings():
        quantization.quantize_static(
            baseline_path,
            work_directory / "peer.onnx",
            SingleSampleReader(),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
        )
    return work_directory / "peer.onnx"


def compare_latency(baseline_path, model_directory, work_directory):
    """Print the median latency of the detector and of the baseline, each in float and in 8 bits.

    The detector is timed from a uint8 image to boxes. The baseline is timed for its forward pass
    only, without box decoding.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, network = (
        onnxruntime.InferenceSession(baseline_path, options),
        load_dense_network(model_directory),
    )
    height, width = session.get_inputs()[0].shape[2:]
    image = np.tile(read_image(next(get_data_directory().glob("neu/*/inclusion_1.jpg"))), (9, 9))[
        :height, :width
    ].copy()
    input_feed = {session.get_inputs()[0].name: np.float32([[image] * 3]) / 255}
    quantized_session = onnxruntime.InferenceSession(
        quantize_baseline(baseline_path, input_feed, work_directory), options
    )
    save_keras_and_onnx(load_keras_model(model_directory), work_directory)
    float_network = load_dense_network(work_directory)
    inference_functions = {
        "millscan": lambda: detect_in_image(image, network, 0.25),
        "millscan (float)": lambda: detect_in_image(image, float_network, 0.25),
        "YOLO11n": lambda: session.run(None, input_feed),
        "YOLO11n (8-bit)": lambda: quantized_session.run(None, input_feed),
    }
    latencies_by_name = {name: [] for name in inference_functions}
    for _ in range(20):
        for name, run_inference in inference_functions.items():
            for _ in range(5):
                start_time = time.perf_counter()
                run_inference()
                latencies_by_name[name].append(time.perf_counter() - start_time)
    median_texts = (
        f"{name} {1000 * np.median(latencies_s):.2f} ms"
        for name, latencies_s in latencies_by_name.items()
    )
    print(f"{width} x {height}:", ", ".join(median_texts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", default=[], help="YOLO11n as an ONNX file.")
    parser.add_argument("--score", nargs=2, action="append", metavar=("DATA", "MODEL"), default=[])
    parser.add_argument(
        "--timed",
        type=Path,
        default=resources.MODELS_DIRECTORY / "strip",
        help="The directory of the millscan model to time against `--peer`.",
    )
    parser.add_argument("--few", nargs=3, metavar=("DATA", "IMAGES", "SEED"))
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    increase_mmap_threshold()
    for onnx_path in arguments.peer:
        with create_temporary_directory() as directory:
            compare_latency(onnx_path, arguments.timed, directory)
    if few_shot_values := arguments.few:
        with create_temporary_directory() as directory:
            evaluate_few_shot_training(
                few_shot_values[0],
                int(few_shot_values[1]),
                int(few_shot_values[2]),
                directory / "model",
            )
    for dataset_and_model in arguments.score or (
        [] if arguments.peer or few_shot_values else [("neu", "strip")]
    ):
        evaluate_detector(*dataset_and_model)
