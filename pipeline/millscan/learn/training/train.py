"""Classifier training, from a labeled dataset to a model directory."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from millscan.config.recipe import Recipe
from millscan.core.errors import ConfigError, require_empty_directory
from millscan.core.runtime import get_cpu_count, increase_mmap_threshold
from millscan.datasets.dataset import Dataset
from millscan.finders.recipes import load_recipe
from millscan.images.crops import CropSettings
from millscan.learn.training.architectures import ClassifierArchitecture
from millscan.learn.training.card import build_common_card_fields, write_model_card
from millscan.learn.training.examples import (
    VALIDATION_FRACTION,
    ClassifierExamples,
    extract_examples,
)
from millscan.learn.training.metrics import compute_classification_metrics
from millscan.learn.training.options import (
    ProgressCallback,
    TrainingOptions,
    resolve_harmless_classes,
)
from millscan.learn.training.weights import resolve_weights_path
from millscan.models.keras_backend import import_keras
from millscan.models.loading import load_classifier_network
from millscan.models.metadata import ClassifierMetadata


def train_classifier(
    dataset: Dataset,
    output_directory: Path,
    options: TrainingOptions,
    recipe: Recipe | None = None,
    on_progress: ProgressCallback = lambda *_: None,
) -> ClassifierMetadata:
    """Train and save a classifier, and return its metadata. An interrupted run is resumed.

    Args:
        dataset: Its training split is used, and part of that is held out for validation.
        output_directory: The model directory to create. It must be empty or not exist.
        options: The architecture and hyperparameters.
        recipe: Its candidates are the training crops. With None, whole images are used if the
            dataset has image labels, and otherwise the dataset's recipe or the default.
        on_progress: Called with a status message and the fraction completed.

    Raises:
        ConfigError: The dataset, the options, `output_directory` or its checkpoint is unusable.
        MillscanError: Training diverged, or the ONNX export differs from the trained model.
    """
    if recipe and not dataset.has_boxes:
        raise ConfigError(f"--recipe trains on candidates, but {dataset.root} has no boxes.")
    if not dataset.has_image_labels:
        recipe = recipe or dataset.recipe or load_recipe()
    architecture = options.resolve_architecture()
    crop = create_crop_settings(architecture, options.size, for_candidates=recipe is not None)
    require_empty_directory(output_directory)
    increase_mmap_threshold()
    examples = extract_examples(
        dataset.select_split("train"),
        crop,
        recipe,
        options.bit_depth,
        partial(on_progress, "Reading"),
    )
    classes = tuple(np.unique(examples.labels).tolist())
    if len(classes) < 2:
        message = f"Training needs two classes or more, but {dataset.root} has only {classes[0]}."
        raise ConfigError("\n".join([message, *dataset.problems.format_lines()]))
    metadata = ClassifierMetadata(
        arch=options.architecture_name,
        classes=classes,
        harmless=resolve_harmless_classes(dataset, classes, options),
        crop=crop,
        found_by=recipe and recipe.to_candidate_recipe(),
    )
    return _fit_classifier(metadata, examples, dataset, output_directory, options, on_progress)


def create_crop_settings(
    architecture: ClassifierArchitecture, size_px: int | None, *, for_candidates: bool
) -> CropSettings:
    """Return the crop settings of a classifier.

    Args:
        architecture: Supplies the default size.
        size_px: The side of a crop, or None for the default.
        for_candidates: True to crop candidate boxes with some context, False for whole images.
    """
    if not for_candidates:
        return CropSettings(size_px=size_px or architecture.size_px)
    size_px = size_px or architecture.candidate_size_px or architecture.size_px
    return CropSettings(size_px=size_px, context=0.15, min_side_px=40)


def _fit_classifier(
    metadata: ClassifierMetadata,
    examples: ClassifierExamples,
    dataset: Dataset,
    output_directory: Path,
    options: TrainingOptions,
    on_progress: ProgressCallback,
) -> ClassifierMetadata:
    """Train, calibrate and save the network, and return `metadata` with its card."""
    keras = import_keras()
    from millscan.learn.training import export, fit, heads
    from millscan.learn.training.training_run import TrainingRun, compute_training_hash

    architecture, classes, seed = options.resolve_architecture(), metadata.classes, options.seed
    training, validation = examples.split_train_validation(
        VALIDATION_FRACTION, np.random.default_rng(seed)
    )
    steps = options.steps or int(
        np.clip(
            architecture.epoch_count * -(-len(training) // architecture.batch_size),
            *architecture.step_count_range,
        )
    )
    keras.utils.set_random_seed(seed)
    model = fit.build_classifier(architecture, metadata.crop.size_px, len(classes))
    network_fields = _initialize_weights(model, architecture, options.freeze) | {
        "backend": keras.backend.backend()
    }
    training_model = fit.compile_training_copy(model, architecture, steps)
    hash_inputs = (examples.crops, examples.labels, examples.pieces)
    training_run = TrainingRun(
        training_model,
        steps,
        output_directory,
        compute_training_hash(options, steps, hash_inputs),
        on_progress,
    )

    def to_labeled_crops(subset: ClassifierExamples) -> heads.LabeledCrops:
        """Return the crops, and the index of each label in `classes`."""
        return subset.crops, np.searchsorted(classes, subset.labels)

    def train_and_export(model_directory: Path) -> ClassifierMetadata:
        """Train, add the calibrated inference heads, and export to `model_directory`.

        Writes the network, model card and any applicability domain, and returns the final metadata.
        """
        training_run.train_until_step(
            partial(
                fit.generate_classifier_batches,
                architecture,
                *to_labeled_crops(training),
                len(classes),
                seed,
            ),
            steps,
        )
        training_run.report_phase("Calibrating and exporting")
        model.set_weights(training_model.get_weights())
        training_subset, validation_subset = (
            split.filter_rows(training_run.get_subsample_slice(len(split)))
            for split in (training, validation)
        )
        rng = np.random.default_rng([seed, 3])
        inference_model, temperature = heads.add_inference_heads(
            model,
            architecture,
            to_labeled_crops(training_subset),
            to_labeled_crops(validation_subset),
            rng,
        )
        export.save_classifier(
            inference_model,
            model_directory,
            training_subset.crops[rng.permutation(len(training_subset))[:16]],
        )
        card = (
            build_common_card_fields(dataset, options, steps, training_run.elapsed_s)
            | network_fields
        )
        card |= {
            "temperature": round(temperature, 3),
            "loss": architecture.loss,
            "examples": dict(sorted(Counter(training.labels.tolist()).items())),
            "validation": _validate_classifier(model_directory, classes, validation_subset),
        }
        write_model_card(
            model_directory,
            output_directory.name,
            final_metadata := metadata.model_copy(update={"card": card}),
        )
        if examples.applicability_domain:
            examples.applicability_domain.save(model_directory)
        return final_metadata

    return training_run.run_training(train_and_export)


def _initialize_weights(
    model: Any, architecture: ClassifierArchitecture, frozen_fraction: float | None
) -> dict[str, Any]:
    """Load and freeze the pretrained weights, if any, and return the card fields of the network."""
    from millscan.learn.training import fit
    from millscan.learn.training.networks.pretrained import load_pretrained_weights

    parameter_count = sum(int(np.prod(weight.shape)) for weight in model.trainable_weights)
    weights = None if architecture.weights == "none" else architecture.weights
    if weights:
        load_pretrained_weights(
            model, resolve_weights_path(weights, "or train from scratch with --weights none")
        )
        fit.freeze_layers(model, frozen_fraction or 0)
    source_name = weights and (Path(weights).name if Path(weights).is_file() else weights)
    return {"parameters": parameter_count, "pretrained": source_name, "frozen": frozen_fraction}


def _validate_classifier(
    model_directory: Path, classes: tuple[str, ...], validation: ClassifierExamples
) -> dict[str, Any] | None:
    """Return the exported model's metrics on `validation`, or None if that is empty."""
    if not len(validation):
        return None
    probabilities, _ = load_classifier_network(model_directory, thread_count=get_cpu_count())(
        validation.crops
    )
    predicted_labels = [classes[index] for index in probabilities.argmax(axis=1)]
    metrics = compute_classification_metrics(validation.labels.tolist(), predicted_labels)
    del metrics["confusion"]
    return metrics
