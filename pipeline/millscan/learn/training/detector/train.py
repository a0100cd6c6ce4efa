"""Detector training, from images with boxes to a model directory."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from millscan.config.recipe import RegionSettings
from millscan.core.errors import ConfigError, require_empty_directory
from millscan.core.runtime import increase_mmap_threshold
from millscan.datasets.dataset import Dataset
from millscan.finders.detector.inference import detect_in_image
from millscan.finders.postprocessing.applicability_domain import (
    ApplicabilityDomain,
    ApplicabilityDomainBuilder,
)
from millscan.learn.training.card import build_common_card_fields, write_model_card
from millscan.learn.training.detector.augmentation import MosaicGenerator
from millscan.learn.training.detector.images import (
    DetectorTrainingImage,
    collect_box_classes,
    compute_mosaic_size,
    read_training_images,
    select_shrink_factor,
)
from millscan.learn.training.examples import VALIDATION_FRACTION, select_validation_pieces
from millscan.learn.training.metrics import MIN_RANKING_SCORE, AveragePrecisionAccumulator
from millscan.learn.training.options import (
    ProgressCallback,
    TrainingOptions,
    resolve_harmless_classes,
)
from millscan.models.keras_backend import import_keras
from millscan.models.metadata import DetectorMetadata
from millscan.models.network import DenseNetwork

_STEPS_PER_SQRT_EXAMPLE_COUNT = 750
_STEP_COUNT_RANGE = (2500, 60_000)
_LEARNING_RATE = 5e-3
_PIXELS_PER_BATCH = 8 * 224 * 224
_LIGHT_AUGMENTATION_STEP_FRACTION = 0.55  # light augmentation starts at this fraction of the steps
_VALIDATION_STEP_FRACTION = 0.85  # the validation images are evaluated here, then trained on too
_MIN_SCORE_RANGE = (0.15, 0.5)
_DEFAULT_MIN_SCORE = 0.3
_QUANTIZATION_MOSAIC_COUNT = 128
_MIN_VALIDATION_BOX_COUNT = 20  # fewer can neither evaluate a detector nor select its threshold


def compute_default_step_count(image_count: int, piece_count: int) -> int:
    """Return the default number of training steps, from 2,500 to 60,000.

    Args:
        image_count: The number of images with defects.
        piece_count: The number of distinct pieces among them. Images of one piece count for less.
    """
    effective_example_count = (image_count * piece_count) ** 0.5
    return int(
        np.clip(
            round(_STEPS_PER_SQRT_EXAMPLE_COUNT * effective_example_count**0.5, -2),
            *_STEP_COUNT_RANGE,
        )
    )


def train_detector(
    dataset: Dataset,
    output_directory: Path,
    options: TrainingOptions,
    on_progress: ProgressCallback = lambda *_: None,
) -> DetectorMetadata:
    """Train and save a detector, and return its metadata. An interrupted run is resumed.

    Args:
        dataset: Its training split is used, and must have boxes or masks.
        output_directory: The model directory to create. It must be empty or not exist.
        options: The architecture, initial weights and hyperparameters.
        on_progress: Called with a status message and the fraction completed.

    Raises:
        ConfigError: The dataset, the options, `output_directory` or its checkpoint is unusable.
        MillscanError: Training diverged, or the ONNX export differs from the trained model.
    """
    pretrained_directory, arch = options.resolve_initial_detector()
    require_empty_directory(output_directory)
    increase_mmap_threshold()
    training_split = dataset.select_split("train")
    if not (classes := collect_box_classes(training_split)):
        raise ConfigError(
            f"--task detect needs boxes or masks of defects, but {dataset.root} has none."
        )
    shrink = options.shrink or select_shrink_factor(training_split, classes, options.bit_depth)
    images = read_training_images(
        training_split, classes, shrink, options.bit_depth, partial(on_progress, "Reading")
    )
    box_counts = Counter(classes[int(index)] for image in images for index in image.boxes[:, 4])
    metadata = DetectorMetadata(
        arch=arch,
        classes=classes,
        harmless=resolve_harmless_classes(dataset, classes, options),
        shrink=shrink,
        min_score=_DEFAULT_MIN_SCORE,
        card={
            "pretrained": pretrained_directory and pretrained_directory.name,
            "images": len(images),
            "examples": {name: box_counts[name] for name in classes},
        },
    )
    return _fit_detector(metadata, images, dataset, output_directory, options, on_progress)


def compute_applicability_domain(
    images: list[DetectorTrainingImage], classes: tuple[str, ...]
) -> ApplicabilityDomain:
    """Return the feature limits of the surfaces in `images`, and of their boxes of `classes`."""
    domain_builder = ApplicabilityDomainBuilder()
    for image in images:
        labels = [classes[int(index)] for index in image.boxes[:, 4]]
        domain_builder.add_image(
            image.image, image.boxes[:, :4].round().astype(np.int32), labels, RegionSettings()
        )
    return domain_builder.build()


def _fit_detector(
    metadata: DetectorMetadata,
    images: list[DetectorTrainingImage],
    dataset: Dataset,
    output_directory: Path,
    options: TrainingOptions,
    on_progress: ProgressCallback,
) -> DetectorMetadata:
    """Train and save the network, and return `metadata` with its full card and its `min_score`."""
    keras = import_keras()
    from millscan.learn.training.detector.export import save_detector
    from millscan.learn.training.detector.fit import DetectorTrainer, create_initial_network
    from millscan.learn.training.training_run import TrainingRun, compute_training_hash

    classes, seed, size_px = metadata.classes, options.seed, compute_mosaic_size(images)
    defective_image_pieces = [image.piece for image in images if len(image.boxes)]
    steps = options.steps or compute_default_step_count(
        len(defective_image_pieces), len(set(defective_image_pieces))
    )
    network = create_initial_network(
        classes, metadata.arch, options.resolve_initial_detector()[0], seed
    )
    trainer = DetectorTrainer(network, size_px, steps, options.learning_rate or _LEARNING_RATE)
    hash_inputs = [
        classes,
        *(item for image in images for item in (image.image, image.boxes, image.piece)),
    ]
    training_run = TrainingRun(
        trainer.training_model,
        steps,
        output_directory,
        compute_training_hash(options, steps, hash_inputs),
        on_progress,
    )
    training_images, validation_images = _split_train_validation(images, seed)
    training_mosaics, all_mosaics = (
        MosaicGenerator(training_images, size_px, seed),
        MosaicGenerator(images, size_px, seed),
    )
    batch_size = round(_PIXELS_PER_BATCH / size_px**2)

    def run_validation() -> tuple[dict[str, Any] | None, float]:
        """Sync the weights, and return (AP50 metrics or None, confidence threshold)."""
        trainer.sync_weights()
        return validate_detector(
            trainer,
            validation_images[training_run.get_subsample_slice(len(validation_images))],
            classes,
        )

    def train_and_export(model_directory: Path) -> DetectorMetadata:
        """Train, validate, train on all images, and export to `model_directory`.

        Writes the network, model card and applicability domain, and returns the final metadata.
        """
        training_run.train_until_step(
            partial(training_mosaics.generate_batches, batch_size, light_augmentation=False),
            round(_LIGHT_AUGMENTATION_STEP_FRACTION * steps),
        )
        training_run.train_until_step(
            partial(training_mosaics.generate_batches, batch_size, light_augmentation=True),
            round(_VALIDATION_STEP_FRACTION * steps),
        )
        validation_metrics, min_score = training_run.measure_once("validation", run_validation)
        training_run.train_until_step(
            partial(all_mosaics.generate_batches, batch_size, light_augmentation=True), steps
        )
        training_run.report_phase("Exporting")
        trainer.sync_weights()
        calibration_inputs = next(
            all_mosaics.generate_batches(_QUANTIZATION_MOSAIC_COUNT, steps, light_augmentation=True)
        )[0]
        save_detector(
            network,
            model_directory,
            calibration_inputs[training_run.get_subsample_slice(len(calibration_inputs))],
        )
        card = (
            build_common_card_fields(dataset, options, steps, training_run.elapsed_s)
            | metadata.card
        )
        card |= {
            "parameters": sum(int(np.prod(weight.shape)) for weight in network.trainable_weights),
            "backend": keras.backend.backend(),
            "validation": validation_metrics,
        }
        final_metadata = metadata.model_copy(update={"card": card, "min_score": min_score})
        write_model_card(model_directory, output_directory.name, final_metadata)
        compute_applicability_domain(
            images[training_run.get_subsample_slice(len(images))], classes
        ).save(model_directory)
        return final_metadata

    return training_run.run_training(train_and_export)


def _split_train_validation(
    images: list[DetectorTrainingImage], seed: int
) -> tuple[list[DetectorTrainingImage], list[DetectorTrainingImage]]:
    """Split `images` by piece. Nothing is held out if that would give too few validation boxes."""
    labels = [(image.piece, int(index)) for image in images for index in image.boxes[:, 4]]
    labels += [(image.piece, -1) for image in images if not len(image.boxes)]
    pieces, class_indices = map(np.array, zip(*labels, strict=True))
    validation_pieces = select_validation_pieces(
        pieces, class_indices, VALIDATION_FRACTION, np.random.default_rng(seed)
    )
    validation_images = [image for image in images if image.piece in validation_pieces]
    if sum(len(image.boxes) for image in validation_images) < _MIN_VALIDATION_BOX_COUNT:
        return images, []
    return [image for image in images if image.piece not in validation_pieces], validation_images


def validate_detector(
    network: DenseNetwork, images: list[DetectorTrainingImage], classes: tuple[str, ...]
) -> tuple[dict[str, Any] | None, float]:
    """Evaluate a detector on validation images, and select its confidence threshold.

    Args:
        network: The detector.
        images: The validation images, at the detector's scale.
        classes: The class names, in output order.

    Returns:
        The AP50 metrics, and the threshold with the best F2, clipped to between 0.15 and 0.5.
        If `images` have no boxes, None and the default threshold.
    """
    accumulator = AveragePrecisionAccumulator()
    for image in images:
        detections = detect_in_image(image.image, network, MIN_RANKING_SCORE)
        accumulator.add_image(
            detections.xyxy,
            [classes[index] for index in detections.class_indices],
            detections.scores,
            image.boxes[:, :4],
            [classes[int(index)] for index in image.boxes[:, 4]],
            image.piece,
        )
    if not accumulator.ground_truth_counts:
        return None, _DEFAULT_MIN_SCORE
    return accumulator.compute_metrics(), round(
        float(np.clip(accumulator.compute_best_f2_threshold(), *_MIN_SCORE_RANGE)), 3
    )
