"""The model card `CARD.md`, and `model.json`, which holds the same metadata for programs."""

import json
from pathlib import Path
from typing import Any

from millscan.datasets.dataset import Dataset
from millscan.learn.training.metrics import format_score
from millscan.learn.training.options import TrainingOptions
from millscan.models.metadata import (
    METADATA_FILE,
    MODEL_CARD_FILE,
    ClassifierMetadata,
    DetectorMetadata,
    LearntMetadata,
    ModelMetadata,
)

_MIN_RELIABLE_VALIDATION_COUNT = 50
_INTERVAL_NOTE = "Ranges in parentheses are 95% confidence intervals."


def build_common_card_fields(
    dataset: Dataset, options: TrainingOptions, step_count: int, duration_s: int
) -> dict[str, Any]:
    """Return the card fields that classifiers and detectors have in common.

    Args:
        dataset: The training data, whose name and metadata are recorded.
        options: The training options, whose credit and seed are recorded.
        step_count: The number of training steps.
        duration_s: The training time.
    """
    return {
        "data": dataset.root.name,
        "about_data": dataset.metadata,
        "credit": options.credit,
        "seed": options.seed,
        "steps": step_count,
        "seconds": duration_s,
    }


def write_model_card(model_directory: Path, model_name: str, metadata: ModelMetadata) -> None:
    """Write `metadata` to `model.json` and `CARD.md` (titled `model_name`) in `model_directory`."""
    (model_directory / METADATA_FILE).write_text(
        json.dumps(metadata.model_dump(mode="json"), indent=1) + "\n", "utf-8"
    )
    (model_directory / MODEL_CARD_FILE).write_text(render_model_card(model_name, metadata), "utf-8")


def render_model_card(model_name: str, metadata: ModelMetadata) -> str:
    """Return the model card for `metadata` as Markdown, with `model_name` in the title."""
    notes = (metadata.card.get("about_data", {}).get("description"), metadata.card.get("credit"))
    data_lines = [line for note in notes if note for line in (f"Data: {note}", "")]
    body = _BODY_RENDERERS[metadata.task](metadata, data_lines)
    return "\n".join([f"# Model `{model_name}`", "", *body]) + "\n"


def _render_detector_body(metadata: DetectorMetadata, data_lines: list[str]) -> list[str]:
    """Return the model card's Markdown lines: training summary, mAP50 and per-class table."""
    card, validation = metadata.card, metadata.card["validation"]
    lines = [
        f"A detector with {card['parameters']:,} trainable parameters, "
        f"for frames at `shrink: {metadata.shrink}`.",
        f"Trained {_format_initialization(card)} on {card['images']:,} images "
        f"from `{card['data']}`:",
        f"seed {card['seed']}, {card['steps']:,} steps.",
        f"The confidence threshold is {metadata.min_score:g}.",
        "",
        *data_lines,
    ]
    if validation:
        lines += [
            f"mAP50 on {validation['count']:,} validation boxes, split from the training data "
            "by piece where known: "
            f"{format_score(validation['map50'], validation['count'], validation['map50_range'])}.",
            "It was measured before the final training steps, which also used those boxes.",
            _INTERVAL_NOTE,
        ]
    else:
        lines += [
            "There were too few boxes for a validation set, so there are no metrics. "
            "Label more, and evaluate on those."
        ]
    lines += ["", "| Class | Harmless | Boxes | Validation boxes | AP50 |", "|---|---|--:|--:|--:|"]
    for label in metadata.classes:
        metrics = validation and validation["classes"].get(label)
        metric_cells = (
            f"{metrics['count']:,} | "
            f"{format_score(metrics['ap50'], metrics['count'], metrics['ap50_range'])}"
            if metrics
            else "0 | "
        )
        lines.append(_format_class_row(metadata, label, metric_cells))
    return lines


def _render_segmentation_body(metadata: LearntMetadata, data_lines: list[str]) -> list[str]:
    """Return the model card's Markdown lines: a training summary, without metrics."""
    card = metadata.card
    lines = [
        f"A defect segmentation network with {card['parameters']:,} parameters, for frames at "
        f"`shrink: {metadata.shrink}`. It does not classify defects.",
        f"Trained {_format_initialization(card)} on {card['images']:,} images "
        f"from `{card['data']}`, with synthetic defects:",
        f"seed {card['seed']}, {card['steps']:,} steps.",
    ]
    if card.get("examples"):
        lines += [f"Training also used {card['examples']:,} labelled defects and false positives."]
    if metadata.novelty:
        lines += [
            "Its memory bank (the checker) uses part of DINOv2-small (Meta AI, Apache 2.0), "
            f"from `{card['checker']}`."
        ]
    return [*lines, "", *data_lines] if data_lines else lines


def _format_initialization(card: dict[str, Any]) -> str:
    """Return "from scratch", or a phrase with the pretrained source and the frozen fraction."""
    frozen_clause = (
        f", with the first {card['frozen']:.0%} of its layers frozen," if card.get("frozen") else ""
    )
    return (
        f"starting from `{card['pretrained']}`{frozen_clause}"
        if card["pretrained"]
        else "from scratch"
    )


def _format_class_row(metadata: ModelMetadata, label: str, metric_cells: str) -> str:
    """Return a Markdown table row: label, whether harmless, example count and `metric_cells`."""
    harmless = "yes" if label in metadata.harmless else "no"
    return f"| `{label}` | {harmless} | {metadata.card['examples'][label]:,} | {metric_cells} |"


def _render_classifier_body(metadata: ClassifierMetadata, data_lines: list[str]) -> list[str]:
    """Return the model card's Markdown lines: training summary, accuracy and per-class table."""
    card = metadata.card
    input_kind = (
        f"candidates of the `{metadata.found_by.name}` recipe"
        if metadata.found_by
        else "whole images"
    )
    size = metadata.crop.size_px
    lines = [
        f"`{metadata.arch}`, {card['parameters']:,} trainable parameters, "
        f"{size} x {size} pixel input.",
        f"Trained {_format_initialization(card)} on {input_kind} from `{card['data']}`:",
        f"seed {card['seed']}, {card['steps']:,} steps, {card['loss']} loss.",
        "",
        *data_lines,
    ]
    validation = card["validation"]
    if validation:
        lines += [
            f"Accuracy on {validation['count']:,} validation examples, "
            "split from the training data by piece where known: "
            f"{format_score(validation['accuracy'], validation['count'])}.",
            "The confidence scores were calibrated on the same examples.",
            *["Accuracy omits defects that the search misses. `millscan evaluate` counts them."]
            * bool(metadata.found_by),
            _INTERVAL_NOTE,
        ]
        if validation["count"] < _MIN_RELIABLE_VALIDATION_COUNT:
            lines += ["The validation set is too small for a reliable estimate. Label more."]
    else:
        lines += [
            "There were too few examples for a validation set, "
            "so the confidence scores are not calibrated."
        ]
    lines += [
        "",
        "| Class | Harmless | Training examples | Validation examples | Precision | Recall |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for label in metadata.classes:
        metrics = validation and validation["classes"].get(label)
        metric_cells = (
            f"{metrics['count']} | {format_score(metrics['precision'], metrics['found'])} | "
            f"{format_score(metrics['recall'], metrics['count'])}"
            if metrics
            else "0 | | "
        )
        lines.append(_format_class_row(metadata, label, metric_cells))
    return lines


_BODY_RENDERERS: dict[str, Any] = {
    "detect": _render_detector_body,
    "classify": _render_classifier_body,
    "learnt": _render_segmentation_body,
}
