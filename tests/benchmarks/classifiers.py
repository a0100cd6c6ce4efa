"""Classifier benchmarks that follow the papers' protocols. Each run prints one line of JSON."""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from millscan.datasets.load import load_dataset
from millscan.finders.recipes import load_recipe
from millscan.images.crops import CropSettings
from millscan.learn.training.architectures import CLASSIFIER_ARCHITECTURES
from millscan.learn.training.evaluate import evaluate_on_dataset
from millscan.learn.training.examples import extract_examples
from millscan.learn.training.options import TrainingOptions
from millscan.learn.training.train import train_classifier
from millscan.models.loading import load_classifier_network
from tests.benchmarks.common import create_temporary_directory, get_data_directory

# The sample count of each class, from Table 2 of the ingot paper.
INGOT_CLASS_COUNTS = {
    "slag_inclusion": 3709,
    "pitted_slag_inclusion": 5413,
    "crack": 5204,
    "adhesion_aluminium": 347,
    "scratch": 1932,
    "oxide_film": 6062,
    "mosquito": 902,
    "texture_background": 9096,
}
_REPORTED_METRICS = ("count", "accuracy", "balanced_accuracy", "unknown_rate", "calibration_error")


def assign_stratified_split(dataset, train_fraction, seed):
    """Split `dataset` at random in place, with `train_fraction` of each class for training."""
    rng = np.random.default_rng(seed)
    for label in sorted({sample.label for sample in dataset.samples}):
        class_samples = [sample for sample in dataset.samples if sample.label == label]
        for rank, index in enumerate(rng.permutation(len(class_samples))):
            class_samples[index].split = (
                "train" if rank < train_fraction * len(class_samples) else "test"
            )
    return dataset


def train_and_evaluate(run_name, dataset, options, model):
    """Train a classifier into the directory `model`, and return its options, cost and metrics."""
    start_time = time.process_time()
    metadata = train_classifier(dataset, model, options)
    result = {"run": run_name, **options.model_dump(exclude_none=True, exclude={"harmless"})}
    result |= {
        "cpu_seconds": round(time.process_time() - start_time),
        "weights": metadata.card["parameters"],
    }
    metrics = evaluate_on_dataset(dataset, model=model)
    result |= {key: round(metrics[key], 4) for key in _REPORTED_METRICS}
    result["recall"] = {label: round(row["recall"], 3) for label, row in metrics["classes"].items()}
    if run_name == "neu" and options.arch == "compact":
        result["brightness"] = {
            gain: round(
                evaluate_on_dataset(dataset, model=model, brightness_gain=gain)["accuracy"],
                4,
            )
            for gain in (0.6, 0.8, 1.2, 1.4)
        }
    return result


def benchmark_neu(options, work_directory, _):
    """Train on a random half of NEU, and evaluate on the other half."""
    dataset = assign_stratified_split(load_dataset(get_data_directory() / "neu"), 0.5, options.seed)
    return train_and_evaluate("neu", dataset, options, work_directory / "model")


def benchmark_tile_random_split(options, work_directory, _):
    """Train on a random 70% of the magnetic tile images, and evaluate on the rest."""
    dataset = assign_stratified_split(
        load_dataset(get_data_directory() / "magnetic-tile"), 0.7, options.seed
    )
    return train_and_evaluate("tile-random", dataset, options, work_directory / "model")


def benchmark_tile_piece_split(options, work_directory, _):
    """Train and evaluate on the magnetic tile images, split by tile as in their `split.csv`."""
    dataset_directory = get_data_directory() / "magnetic-tile"
    dataset = load_dataset(dataset_directory, dataset_directory / "split.csv")
    return train_and_evaluate("tile-by-piece", dataset, options, work_directory / "model")


def benchmark_class_imbalance(options, work_directory, archive_directory):
    """Train on a sixth of the ingot paper's class counts, as candidates from a simulated archive.

    The test split has 150 crops per class, from other ingots. Oil stains, on which the paper's
    network was not trained, measure how often an out-of-distribution defect is labeled unknown.
    """
    size_px = (
        options.size
        or options.resolve_architecture().candidate_size_px
        or options.resolve_architecture().size_px
    )
    crop_settings = CropSettings(size_px=size_px, context=0.15, min_side_px=40)
    examples = extract_examples(
        load_dataset(archive_directory), crop_settings, load_recipe("ingot")
    )
    train_examples, test_examples = examples.split_train_validation(
        0.2, np.random.default_rng(options.seed)
    )
    for label, sample_count in INGOT_CLASS_COUNTS.items():
        for split, crops in (
            ("train", train_examples.crops[train_examples.labels == label][: sample_count // 6]),
            ("test", test_examples.crops[test_examples.labels == label][:150]),
        ):
            (work_directory / "data" / split / label).mkdir(parents=True)
            for i, crop in enumerate(crops):
                cv2.imwrite(str(work_directory / "data" / split / label / f"{i}.png"), crop)
    options = options.model_copy(update={"size": crop_settings.size_px})
    result = train_and_evaluate(
        "imbalance", load_dataset(work_directory / "data"), options, work_directory / "model"
    )
    _, novelty = load_classifier_network(work_directory / "model")(
        test_examples.crops[test_examples.labels == "oil_stain"]
    )
    return result | {"oil_called_unknown": round(float(np.mean(novelty > 1)), 3)}


def benchmark_inference_speed(options, work_directory, _):
    """Measure crops per second on one core with ONNX Runtime.

    The values of the weights do not affect the speed, so each model is trained for one step.
    """
    dataset = load_dataset(get_data_directory() / "neu")
    dataset.samples = dataset.samples[::45]
    networks_and_crops = {}
    for arch in ("compact", "vgg16-adb"):
        weights = "none" if CLASSIFIER_ARCHITECTURES[arch].weights else None
        metadata = train_classifier(
            replace(dataset),
            work_directory / arch,
            TrainingOptions(arch=arch, steps=1, weights=weights),
        )
        networks_and_crops[arch] = (
            load_classifier_network(work_directory / arch),
            extract_examples(dataset, metadata.crop, None).crops[:8],
        )
    cpu_times_s, crop_counts = (
        dict.fromkeys(networks_and_crops, 0.0),
        dict.fromkeys(networks_and_crops, 0),
    )
    for _ in range(10):  # interleaved, and in CPU time, because a shared machine's speed drifts
        for arch, (network, crops) in networks_and_crops.items():
            start_time = time.process_time()
            while time.process_time() - start_time < 0.4:
                crop_counts[arch] += len(network(crops)[1])
            cpu_times_s[arch] += time.process_time() - start_time
    rates = {arch: round(crop_counts[arch] / cpu_times_s[arch], 1) for arch in networks_and_crops}
    return {"run": "speed", **rates, "ratio": round(rates["compact"] / rates["vgg16-adb"], 1)}


def main():
    """Run the benchmark that the command line names, and print its result."""
    benchmarks = {
        "neu": benchmark_neu,
        "tile-random": benchmark_tile_random_split,
        "tile-by-piece": benchmark_tile_piece_split,
        "imbalance": benchmark_class_imbalance,
        "speed": benchmark_inference_speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=benchmarks)
    parser.add_argument(
        "--archive", type=Path, help="For `imbalance`: a directory written by `millscan simulate`."
    )
    for name in ("arch", "seed", "size", "steps", "learning-rate", "loss", "balance", "freeze"):
        parser.add_argument(f"--{name}")
    arguments = {
        key: value for key, value in vars(parser.parse_args()).items() if value is not None
    }
    benchmark, archive_directory = benchmarks[arguments.pop("run")], arguments.pop("archive", None)
    with create_temporary_directory() as work_directory:
        print(
            json.dumps(benchmark(TrainingOptions(**arguments), work_directory, archive_directory)),
            flush=True,
        )


if __name__ == "__main__":
    main()
