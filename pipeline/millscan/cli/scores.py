"""Text formatting of evaluation metrics."""

from collections.abc import Iterator
from typing import Any

from millscan.learn.training.metrics import MIN_SAMPLE_COUNT, format_score

_COLUMN_WIDTH = 17
_IMAGE_METRIC_TITLES = {
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "unknown_rate": "Unknown rate",
    "calibration_error": "Calibration error",
}


def format_score_lines(metrics: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of a text report on `metrics`, the result of `evaluate_on_dataset`."""
    if metrics["unit"] == "images":
        yield f"{metrics['count']:,} images with image-level labels"
    else:
        yield f"{metrics['frames']:,} frames, with boxes matched one to one at IoU {metrics['iou']}"
    yield from _format_class_table(metrics)
    yield ""
    overall_metrics = (
        _format_image_metrics(metrics)
        if metrics["unit"] == "images"
        else _format_frame_metrics(metrics)
    )
    for title, text in overall_metrics:
        yield f"{title:<19}{text}"
    yield f"{'Speed':<19}{metrics['per_second']:,.0f} {metrics['unit']} per second, on one core"


def _format_class_table(metrics: dict[str, Any]) -> Iterator[str]:
    """Yield a table with a row per class, and the class-agnostic rows in parentheses."""
    rows = dict(metrics.get("classes", {}))
    rows |= {
        f"({key.replace('_', ' ')})": metrics[key]
        for key in ("candidates", "any_class")
        if key in metrics
    }
    if not rows:
        return
    name_width = max(map(len, rows))
    titles = ["Precision", "Recall", *["AP50"] * any("ap50" in row for row in rows.values())]
    yield (
        f"\n{'':{name_width}}    Count Predicted      F1"
        f"{''.join(f'{title:>{_COLUMN_WIDTH}}' for title in titles)}"
    )
    for name, row in rows.items():
        count = row["count"]
        cells = [format_score(row["precision"], row["found"]), format_score(row["recall"], count)]
        cells += [format_score(row["ap50"], count, row["ap50_range"])] if "ap50" in row else []
        f1 = f"{row['f1']:.1%}" if count >= MIN_SAMPLE_COUNT else ""
        padded_cells = "".join(f"{cell:>{_COLUMN_WIDTH}}" for cell in cells)
        yield f"{name:{name_width}}  {count:7,} {row['found']:9,} {f1:>7}{padded_cells}"
    yield (
        "Parentheses show the 95% confidence interval. "
        f"Under {MIN_SAMPLE_COUNT} samples are too few for a score."
    )


def _format_image_metrics(metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the title and value of each overall classification metric."""
    yield "Accuracy", format_score(metrics["accuracy"], metrics["count"])
    if metrics["count"] >= MIN_SAMPLE_COUNT:
        yield from ((title, f"{metrics[key]:.2%}") for key, title in _IMAGE_METRIC_TITLES.items())


def _format_frame_metrics(metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the title and value of each overall detection metric.

    Accuracy is shown only as counts, because it covers just the located defects, which may be few.
    """
    if "classes" in metrics:
        defect_count, located_count = metrics["any_class"]["count"], metrics["matched"]
        correct_count = round(metrics["accuracy"] * located_count)
        yield "mAP50", format_score(metrics["map50"], defect_count, metrics["map50_range"])
        yield (
            "Defects",
            f"{defect_count:,} in the ground truth, {located_count:,} located, "
            f"{correct_count:,} of those classified correctly",
        )
        if defect_count >= MIN_SAMPLE_COUNT:
            yield "Macro F1", f"{metrics['macro_f1']:.2%}"
            yield "Unknown rate", f"{metrics['unknown_rate']:.2%}"
    if clean_frame_count := metrics["clean_frames"]:
        false_alarm_rate = metrics["false_alarms_per_clean_frame"]
        yield (
            "False positives",
            f"{false_alarm_rate:.2f} per frame, on {clean_frame_count:,} clean frames",
        )
    if "frame_auroc" in metrics:
        minority_count = min(clean_frame_count, metrics["frames"] - clean_frame_count)
        yield "Frame AUROC", format_score(metrics["frame_auroc"], minority_count)
