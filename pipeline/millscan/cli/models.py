"""The `train`, `evaluate` and `classify` commands."""

import json
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from millscan.cli.run import EXIT_STATUS_INCOMPLETE, BitDepthOption, ModelOption, RecipeOption
from millscan.cli.terminal import print_message, show_progress
from millscan.core.errors import ConfigError, UnreadableError, translate_write_errors

if TYPE_CHECKING:
    from millscan.datasets.dataset import Dataset

_DatasetArgument = Annotated[
    Path,
    Argument(
        metavar="DATA",
        help="A labeled dataset, or reviewed results. docs/training.md lists the formats.",
    ),
]
_SplitOption = Annotated[
    Path | None,
    Option(
        "--split",
        metavar="CSV",
        help="The dataset split: a CSV file with the columns `file` and `split`.",
    ),
]
_CLASSIFY_BATCH_SIZE = 16
_ARCHITECTURE_HELP = (
    "The network architecture. Classifiers: compact (default), inception-v3, vgg16-adb, "
    "vgg16-ad, vgg16-a, vgg16. Detectors: fcn (default), fcn-large."
)


def run_training(
    dataset_directory: _DatasetArgument,
    model_directory: Annotated[
        Path, Option("--out", metavar="MODEL", help="A new directory for the trained model.")
    ],
    task: Annotated[
        Literal["classify", "detect"] | None,
        Option("--task", help="Train a classifier (default) or a detector."),
    ] = None,
    architecture: Annotated[str | None, Option("--arch", help=_ARCHITECTURE_HELP)] = None,
    split_path: _SplitOption = None,
    extra_directories: Annotated[
        list[Path] | None,
        Option(
            "--also",
            metavar="DATA",
            help="Additional training data, such as the results of an earlier review. "
            "May be repeated.",
        ),
    ] = None,
    seed: Annotated[int, Option("--seed", help="The random seed.")] = 0,
    recipe: Annotated[
        str | None,
        Option(
            "--recipe",
            metavar="NAME|FILE",
            help="Train the classifier on the candidate regions that this recipe detects.",
        ),
    ] = None,
    harmless_classes: Annotated[
        list[str] | None,
        Option(
            "--harmless",
            help="A class that is not a defect, so its detections are dismissed. May be repeated.",
        ),
    ] = None,
    size_px: Annotated[
        int | None, Option("--size", help="The side of a classifier's square input, in pixels.")
    ] = None,
    step_count: Annotated[
        int | None, Option("--steps", help="The number of training steps (batches).")
    ] = None,
    learning_rate: Annotated[
        float | None, Option("--learning-rate", help="The peak learning rate.")
    ] = None,
    loss: Annotated[
        Literal["focal", "cross-entropy"] | None,
        Option("--loss", help="A classifier's loss function."),
    ] = None,
    balance: Annotated[
        float | None,
        Option("--balance", help="A classifier's class rebalancing, from 0 (none) to 1 (uniform)."),
    ] = None,
    weights: Annotated[
        str | None,
        Option(
            "--weights",
            help="The initial weights: a Hugging Face model name, a .safetensors file, a detector "
            "to fine-tune, or `none` to train from scratch.",
        ),
    ] = None,
    freeze_fraction: Annotated[
        float | None,
        Option("--freeze", help="The fraction of a pretrained classifier's layers to freeze."),
    ] = None,
    shrink: Annotated[
        int | None,
        Option(
            "--shrink",
            help="A detector's image downscaling factor. Default: derived from the box sizes.",
        ),
    ] = None,
    credit: Annotated[
        str | None,
        Option("--credit", help="The dataset's source and license, for the model card."),
    ] = None,
    bit_depth: BitDepthOption = None,
) -> None:
    """Train a classifier or a detector.

    The training data is a labeled dataset, or reviewed results. If training is interrupted, the
    same command resumes it.
    """
    from millscan.config.settings import parse_settings
    from millscan.datasets.load import load_dataset
    from millscan.finders.recipes import load_recipe
    from millscan.learn.training.card import render_model_card
    from millscan.learn.training.detector.train import train_detector
    from millscan.learn.training.options import TrainingOptions
    from millscan.learn.training.task_selection import build_task_recommendation
    from millscan.learn.training.train import train_classifier
    from millscan.models.metadata import ModelMetadata

    option_values = {
        "arch": architecture,
        "seed": seed,
        "size": size_px,
        "steps": step_count,
        "learning_rate": learning_rate,
        "loss": loss,
        "balance": balance,
        "weights": weights,
        "harmless": harmless_classes or (),
        "credit": credit,
        "bit_depth": bit_depth,
        "task": task or "classify",
        "freeze": freeze_fraction,
        "shrink": shrink,
    }
    options = parse_settings(TrainingOptions, option_values, "Options")
    if recipe and task == "detect":
        raise ConfigError("--recipe does not go with --task detect, which trains on full frames.")
    candidate_recipe = load_recipe(recipe) if recipe else None
    dataset = load_dataset(dataset_directory, split_path)
    for extra_dataset in map(load_dataset, extra_directories or ()):
        _print_dataset_problems(extra_dataset)
        dataset.merge_training_samples(extra_dataset)
    phases_after_reading: set[str] = set()
    recommendation = None
    with show_progress("Reading") as update_display:

        def report_progress(phase: str, fraction: float) -> None:
            """Update the display, and print the dataset's problems once, when reading has ended."""
            if phase != "Reading" and not phases_after_reading:
                _print_dataset_problems(dataset)
                phases_after_reading.add(phase)
            if phase.startswith("Resuming"):
                print_message(phase, to_stderr=True)
            update_display(phase, fraction)

        metadata: ModelMetadata
        if task == "detect":
            metadata = train_detector(dataset, model_directory, options, report_progress)
        else:
            if not task and (
                recommendation := build_task_recommendation(
                    dataset, candidate_recipe, options.bit_depth
                )
            ):
                print_message(recommendation, to_stderr=True)
            metadata = train_classifier(
                dataset, model_directory, options, candidate_recipe, report_progress
            )
    print_message(render_model_card(model_directory.name, metadata))
    usage = (
        f"run INPUT --out DIR{f' --recipe {recipe}' if recipe else ''}"
        if metadata.is_for_frames
        else "classify IMAGES"
    )
    print_message(
        f"Saved in {model_directory}. Use it with: millscan {usage} --model {model_directory}"
    )
    if recommendation:
        print_message(recommendation)
    if test_pieces := {
        sample.piece for sample in dataset.samples if sample.split == "test" and dataset.recipe
    }:
        print_message(
            f"Pieces kept apart for a test: {len(test_pieces):,}. To evaluate the model on them: "
            f"millscan evaluate {dataset_directory} --model {model_directory}"
        )


def run_evaluation(
    dataset_directory: _DatasetArgument,
    model: ModelOption = None,
    recipe: RecipeOption = None,
    split_path: _SplitOption = None,
    min_iou: Annotated[
        float,
        Option(
            "--iou",
            min=0.01,
            max=1,
            help="The minimum IoU for a detection to match a ground-truth box.",
        ),
    ] = 0.3,
    brightness_gain: Annotated[
        float,
        Option("--brightness", min=0.1, max=10, help="Multiply the pixel values by this gain."),
    ] = 1,
    confusion_path: Annotated[
        Path | None,
        Option("--picture", metavar="PNG", help="Plot the confusion matrix to this file."),
    ] = None,
    chart_path: Annotated[
        Path | None,
        Option(
            "--chart",
            metavar="PNG",
            help="Plot recall against false positives per frame (an FROC curve) to this file.",
        ),
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the metrics as one JSON object.")
    ] = False,
    bit_depth: BitDepthOption = None,
) -> None:
    """Evaluate a model or a recipe on a labeled dataset."""
    from millscan.cli.scores import format_score_lines
    from millscan.datasets.load import load_dataset
    from millscan.learn.training import evaluate

    if chart_path and (chart_path.suffix.lower() != ".png" or not chart_path.parent.is_dir()):
        raise ConfigError(f"--chart {chart_path} must be a .png file in an existing directory.")
    dataset = load_dataset(dataset_directory, split_path, require_labels=False)
    if not dataset.is_split:
        print_message(
            "No split was provided, so every image is evaluated, including any training images.",
            to_stderr=True,
        )
    with show_progress("Evaluating") as report_progress:
        metrics = evaluate.evaluate_on_dataset(
            dataset,
            recipe,
            model,
            min_iou=min_iou,
            brightness_gain=brightness_gain,
            bit_depth=bit_depth,
            on_progress=lambda fraction: report_progress("Evaluating", fraction),
        )
    _print_dataset_problems(dataset)
    if confusion_path and "confusion" in metrics:
        from millscan.learn.training.confusion_plot import plot_confusion_matrix

        plot_confusion_matrix(metrics["confusion"], confusion_path)
    if chart_path and "trade_off" in metrics:
        from millscan.learn.training.threshold_sweep import plot_threshold_sweep

        with translate_write_errors(chart_path.parent):
            plot_threshold_sweep(metrics, chart_path)
    elif chart_path:
        print_message(
            "--chart was skipped: it needs both frames with boxes and defect-free frames.",
            to_stderr=True,
        )
    if as_json:
        print(json.dumps(metrics | {"problems": dataset.problems.format_lines()}))
        return
    for line in format_score_lines(metrics):
        print_message(line)
    if "confusion" in metrics:
        print_message(
            f"\nConfusion matrix: {confusion_path or 'pass --picture FILE.png to plot it'}"
        )


def classify_image_files(
    input_paths: Annotated[
        list[Path],
        Argument(
            metavar="IMAGES...",
            help="Image files or directories. Each image gets a single class.",
        ),
    ],
    model: Annotated[
        str, Option("--model", metavar="NAME|DIR", help="A bundled or trained classifier.")
    ],
    bit_depth: BitDepthOption = None,
) -> None:
    """Classify single images.

    Prints one line per image: the class, the confidence and the file.
    """
    from millscan.core.file_names import IMAGE_SUFFIXES
    from millscan.engine.inspector import Classifier
    from millscan.images.listing import walk_frame_files
    from millscan.images.reader import ImageReader

    classifier, reader = Classifier(model), ImageReader()
    if missing_paths := [path for path in input_paths if not path.exists()]:
        raise ConfigError(f"{missing_paths[0]} does not exist.")
    classified_count = unreadable_count = 0
    image_paths = (
        file.path
        for path in input_paths
        for file in walk_frame_files(path, suffixes=IMAGE_SUFFIXES)
    )
    while batch := list(islice(image_paths, _CLASSIFY_BATCH_SIZE)):
        decoded_images = []
        for image_path in batch:
            try:
                decoded_images.append((image_path, reader.read_first_image(image_path, bit_depth)))
            except UnreadableError as error:
                print_message(f"{image_path}: {error}.", to_stderr=True)
                unreadable_count += 1
        for (image_path, _), prediction in zip(
            decoded_images, classifier.classify(image for _, image in decoded_images), strict=True
        ):
            print_message(f"{prediction.label:<24} {prediction.score:.3f}  {image_path}")
            classified_count += 1
    if not classified_count + unreadable_count:
        raise ConfigError("No image files were found in IMAGES.")
    raise typer.Exit(EXIT_STATUS_INCOMPLETE if unreadable_count else 0)


def _print_dataset_problems(dataset: Dataset) -> None:
    """Print the problems that were recorded while loading `dataset`, to stderr."""
    for line in dataset.problems.format_lines():
        print_message(line, to_stderr=True)
