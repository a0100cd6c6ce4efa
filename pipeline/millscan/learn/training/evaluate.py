"""Evaluation of a classifier on whole images, or of a recipe on frames with ground-truth boxes."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from millscan.config.recipe import Recipe
from millscan.core.boxes import compute_iou, is_duplicate_box, match_boxes
from millscan.core.errors import ConfigError
from millscan.core.finds import UNKNOWN_LABEL
from millscan.core.status import FrameStatus
from millscan.datasets.dataset import Dataset, LoadedSample
from millscan.engine.inspection import Find
from millscan.engine.inspector import Inspector
from millscan.finders.ensemble import FinderEnsemble
from millscan.finders.recipes import load_recipe
from millscan.images.crops import extract_full_image_crop
from millscan.learn.training.metrics import (
    MIN_RANKING_SCORE,
    AveragePrecisionAccumulator,
    compute_calibration_error,
    compute_classification_metrics,
    compute_confusion_matrix,
    compute_precision_recall,
)
from millscan.learn.training.threshold_sweep import ThresholdSweep
from millscan.models.loading import load_classifier_network
from millscan.models.metadata import ClassifierMetadata

NO_MATCH_LABEL = "(nothing)"
"""In a confusion matrix: the true class of a false positive, and the prediction for a miss."""


def evaluate_on_dataset(
    dataset: Dataset,
    recipe: Recipe | str | Path | None = None,
    model: str | Path | None = None,
    *,
    min_iou: float = 0.3,
    brightness_gain: float = 1,
    bit_depth: int | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> dict[str, Any]:
    """Evaluate a recipe or a model on a dataset's test split, and return the metrics.

    If the dataset has image labels, whole images are classified when it has no boxes, or when
    the model was trained on whole images and no recipe is selected. Otherwise the recipe inspects
    each frame, and unlabeled frames count as defect-free.

    Args:
        dataset: Used in full if it has no split. Warnings are added to `dataset.problems`.
        recipe: A recipe, or its name or path. With neither `recipe` nor `model`, the dataset's
            recipe is used if it has one.
        model: A model name or path, which replaces the recipe's model.
        min_iou: The minimum IoU for a detection to match a ground-truth box.
        brightness_gain: The factor by which every image is multiplied first.
        bit_depth: The significant bits per pixel, as for `Dataset.read_samples`.
        on_progress: Called with the fraction of samples evaluated.

    Returns:
        JSON-serializable metrics. The key "unit" is "images" or "frames".

    Raises:
        ConfigError: No sample is usable, the dataset and the model have no class in common, or
            whole images must be classified and there is no classifier.
    """
    dataset = dataset.select_split("test")
    if not (recipe or model) and dataset.recipe:
        recipe = dataset.recipe
    resolved_recipe = load_recipe(recipe, model)
    ensemble = FinderEnsemble(resolved_recipe)
    classifier = ensemble.classifier and ensemble.classifier.model_metadata

    def read_samples() -> Iterator[LoadedSample]:
        """Yield each sample multiplied by `brightness_gain`, and report the completed fraction."""
        for sample_count, image in enumerate(dataset.read_samples(bit_depth), 1):
            pixels = (
                image.image
                if brightness_gain == 1
                else cv2.convertScaleAbs(image.image, alpha=brightness_gain)
            )
            yield replace(image, image=np.asarray(pixels, np.uint8))
            on_progress(sample_count / len(dataset.samples))

    uses_whole_images = classifier and not classifier.is_for_frames and not recipe
    if dataset.has_image_labels and (uses_whole_images or not dataset.has_boxes):
        if not classifier:
            raise ConfigError(
                f"{dataset.root} has image labels and no boxes, "
                "so it needs a classifier as --model."
            )
        return _evaluate_images(read_samples(), dataset, resolved_recipe, classifier)
    return _evaluate_frames(read_samples(), dataset, ensemble, min_iou)


def _evaluate_images(
    samples: Iterable[LoadedSample], dataset: Dataset, recipe: Recipe, metadata: ClassifierMetadata
) -> dict[str, Any]:
    """Return the classification metrics of the recipe's model on whole images."""
    labeled_crops = [
        (extract_full_image_crop(loaded.image, metadata.crop), loaded.sample.label)
        for loaded in samples
        if loaded.sample.label
    ]
    if not labeled_crops:
        raise dataset.create_no_samples_error()
    crops, true_labels = (
        np.stack([crop for crop, _ in labeled_crops]),
        _to_model_labels([label for _, label in labeled_crops], metadata.classes),
    )
    _check_classes(set(true_labels), dataset, metadata.classes)
    assert recipe.model is not None
    network = load_classifier_network(recipe.model)
    network(crops[:2])  # warm-up, excluded from the timing
    start_time = time.perf_counter()
    probabilities, novelty = network(crops)
    elapsed_s = time.perf_counter() - start_time
    predicted_labels = np.array(metadata.classes)[probabilities.argmax(axis=1)]
    is_correct, is_unknown = (
        predicted_labels == np.array(true_labels),
        novelty > recipe.classify.unknown_above,
    )
    return {
        "unit": "images",
        **compute_classification_metrics(true_labels, predicted_labels.tolist()),
        "unknown_rate": float(is_unknown.mean()),
        "accuracy_with_unknown_as_wrong": float((is_correct & ~is_unknown).mean()),
        "calibration_error": compute_calibration_error(probabilities.max(axis=1), is_correct),
        "per_second": len(crops) / elapsed_s,
    }


def _evaluate_frames(
    samples: Iterable[LoadedSample], dataset: Dataset, ensemble: FinderEnsemble, min_iou: float
) -> dict[str, Any]:
    """Return the recipe's detection metrics, with per-class metrics if it classifies."""
    recipe = ensemble.recipe
    inspector, ranking_recipe = (
        Inspector(recipe, threads=1),
        ensemble.create_ranking_recipe(MIN_RANKING_SCORE),
    )
    # Its low-confidence detections count only towards mAP and the threshold sweep.
    ranking_inspector = ranking_recipe and Inspector(ranking_recipe)
    inspector.warm_up()
    harmless_classes = dataset.harmless_classes | set(ensemble.harmless_classes)
    totals: Counter[str] = Counter()
    label_pairs: list[tuple[str, str]] = []  # (true, predicted)
    accumulator, sweep = AveragePrecisionAccumulator(), ThresholdSweep()
    elapsed_s = 0.0
    for image in samples:
        start_time = time.perf_counter()
        inspection = inspector.inspect(image.image)
        elapsed_s += time.perf_counter() - start_time
        if inspection.status is not FrameStatus.INSPECTED:
            dataset.problems.add(
                f"Frames that were {inspection.status}",
                dataset.format_relative_path(image.sample.path),
            )
        box_labels = _to_model_labels(image.labels, ensemble.classes)
        defect_indices = [i for i, label in enumerate(box_labels) if label not in harmless_classes]
        true_boxes, true_labels = (
            image.xyxy[defect_indices],
            [box_labels[i] for i in defect_indices],
        )
        defects = _exclude_unreviewed(inspection.defects, image)
        candidates = _to_boxes(defects + _exclude_unreviewed(inspection.dismissed, image))
        ranked_finds = (
            _exclude_unreviewed(ranking_inspector.inspect(image.image).defects, image)
            if ranking_inspector
            else defects
        )
        scores = np.array([find.score for find in ranked_finds])
        piece = image.sample.piece or str(image.sample.path)
        accumulator.add_image(
            _to_boxes(ranked_finds),
            [find.label for find in ranked_finds],
            scores,
            true_boxes,
            true_labels,
            piece,
        )
        matches, candidate_matches = (
            match_boxes(_to_boxes(defects), true_boxes, min_iou),
            match_boxes(candidates, true_boxes, min_iou),
        )
        label_pairs += [
            (true_labels[matches[i]] if i in matches else NO_MATCH_LABEL, find.label)
            for i, find in enumerate(defects)
        ]
        label_pairs += [
            (label, NO_MATCH_LABEL)
            for j, label in enumerate(true_labels)
            if j not in matches.values()
        ]
        unmatched_candidates = np.delete(candidates, list(candidate_matches), axis=0)
        is_clean = (
            not defect_indices
            and not len(image.unreviewed_xyxy)
            and inspection.status is FrameStatus.INSPECTED
        )
        if is_clean:
            sweep.add_clean_frame(scores)
        elif defect_indices:
            sweep.add_defective_frame(
                scores,
                list(match_boxes(_to_boxes(ranked_finds), true_boxes, min_iou)),
                len(defect_indices),
            )
        totals.update(
            frames=1,
            true_boxes=len(true_boxes),
            detections=len(defects),
            matches=len(matches),
            candidates=len(candidates),
            candidate_matches=len(candidate_matches),
            clean_frames=is_clean,
            clean_frame_detections=is_clean * len(defects),
            harmless_matches=len(
                match_boxes(
                    unmatched_candidates, np.delete(image.xyxy, defect_indices, axis=0), min_iou
                )
            ),
        )
    if not totals:
        raise dataset.create_no_samples_error()

    metrics: dict[str, Any] = {
        "unit": "frames",
        "frames": totals["frames"],
        "iou": min_iou,
        "clean_frames": totals["clean_frames"],
        "false_alarms_per_clean_frame": totals["clean_frame_detections"] / totals["clean_frames"]
        if totals["clean_frames"]
        else None,
        "per_second": totals["frames"] / elapsed_s,
    }
    if not totals["true_boxes"]:
        return metrics
    metrics["candidates"] = compute_precision_recall(
        totals["candidate_matches"], totals["candidates"], totals["true_boxes"]
    ) | {"on_harmless_marks": totals["harmless_matches"]}
    metrics["any_class"] = compute_precision_recall(
        totals["matches"], totals["detections"], totals["true_boxes"]
    )
    metrics |= sweep.compute_metrics()
    true_counts = Counter(true for true, _ in label_pairs if true != NO_MATCH_LABEL)
    if ensemble.classes:
        _check_classes(set(true_counts), dataset, ensemble.classes)
    ranking_metrics = accumulator.compute_metrics()
    predicted_counts, correct_counts = (
        Counter(predicted for _, predicted in label_pairs),
        Counter(predicted for true, predicted in label_pairs if predicted == true),
    )
    class_metrics = {
        name: compute_precision_recall(correct_counts[name], predicted_counts[name], true_count)
        | ranking_metrics["classes"][name]
        for name, true_count in sorted(true_counts.items())
    }
    metrics |= {key: ranking_metrics[key] for key in ("map50", "map50_range")}
    if ensemble.classes:
        metrics |= {
            "matched": totals["matches"],
            "accuracy": correct_counts.total() / max(totals["matches"], 1),
            "macro_f1": float(np.mean([row["f1"] for row in class_metrics.values()])),
            "unknown_rate": predicted_counts[UNKNOWN_LABEL] / max(totals["detections"], 1),
            "classes": class_metrics,
            "confusion": compute_confusion_matrix(*zip(*label_pairs, strict=True)),
        }
    return metrics


def _exclude_unreviewed(finds: list[Find], loaded: LoadedSample) -> list[Find]:
    """Drop the detections that duplicate an unreviewed box and match no labeled box as well."""
    boxes = _to_boxes(finds)
    is_labeled = compute_iou(boxes, loaded.xyxy).max(axis=1, initial=0) >= compute_iou(
        boxes, loaded.unreviewed_xyxy
    ).max(axis=1, initial=0.1)
    keep_mask = is_labeled | ~is_duplicate_box(boxes, loaded.unreviewed_xyxy)
    return [find for find, is_kept in zip(finds, keep_mask, strict=True) if is_kept]


def _to_boxes(finds: list[Find]) -> Any:
    """Return the (N, 4) int32 xyxy boxes of `finds`."""
    return np.array([find.box for find in finds], np.int32).reshape(-1, 4)


def _to_model_labels(labels: list[Any], classes: Sequence[str]) -> list[str]:
    """Map `labels` to the model's `classes` by name, ignoring case. Others are left unchanged."""
    names = {name.casefold(): name for name in classes}
    return [
        label if label in names.values() else names.get(label.casefold(), label) for label in labels
    ]


def _check_classes(data_classes: set[str], dataset: Dataset, model_classes: Sequence[str]) -> None:
    """Record the `data_classes` that the model lacks, or raise `ConfigError` if it lacks all."""
    unknown_classes = sorted(data_classes - set(model_classes))
    if len(unknown_classes) == len(data_classes):
        raise ConfigError(
            f"None of the dataset's classes ({', '.join(unknown_classes)}) is among the model's "
            f"({', '.join(model_classes)})."
        )
    for name in unknown_classes:
        dataset.problems.add("Classes that the model lacks, counted as wrong", name)
