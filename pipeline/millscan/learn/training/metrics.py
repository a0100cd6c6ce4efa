"""Classification and detection metrics, with confidence intervals."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.core.boxes import compute_iou

MIN_RANKING_SCORE = 0.003
"""The lowest confidence of the detections that are ranked for average precision."""
MIN_SAMPLE_COUNT = 10
"""A metric that was measured on fewer samples is not shown."""
_Z_SCORE_95 = 1.96


def compute_wilson_interval(proportion: float, trial_count: float) -> tuple[float, float]:
    """Return the 95% Wilson interval of a `proportion` from `trial_count` independent trials."""
    if not trial_count:
        return 0, 1
    correction = _Z_SCORE_95**2 / trial_count
    margin = np.sqrt(max(correction * proportion * (1 - proportion), 0) + correction**2 / 4)
    low, high = np.clip(
        (proportion + correction / 2 + np.array([-margin, margin])) / (1 + correction), 0, 1
    ).tolist()
    return low, high


def format_score(
    proportion: float, sample_count: int, interval: Sequence[float] | None = None
) -> str:
    """Format a metric as a percentage with its confidence interval, such as `92.0% (84-96)`.

    Args:
        proportion: The metric, from 0 to 1.
        sample_count: The number of samples. Below `MIN_SAMPLE_COUNT` the result is "too few".
        interval: The lower and upper bounds, from 0 to 1. None means the Wilson interval.
    """
    if sample_count < MIN_SAMPLE_COUNT:
        return "too few"
    low, high = interval or compute_wilson_interval(proportion, sample_count)
    return f"{proportion:.1%} ({int(100 * low)}-{int(np.ceil(100 * high - 1e-9))})"


def compute_precision_recall(
    correct_count: int, predicted_count: int, true_count: int
) -> dict[str, float]:
    """Return "precision", "recall" and "f1", each 0 where it is undefined, and the counts.

    Args:
        correct_count: The number of true positives.
        predicted_count: The number of positive predictions, returned as "found".
        true_count: The number of ground-truth positives, returned as "count".
    """
    return {
        "precision": correct_count / predicted_count if predicted_count else 0.0,
        "recall": correct_count / true_count if true_count else 0.0,
        "f1": 2 * correct_count / (predicted_count + true_count) if correct_count else 0.0,
        "count": true_count,
        "found": predicted_count,
    }


def compute_confusion_matrix(
    true_labels: Sequence[str], predicted_labels: Sequence[str]
) -> dict[str, Any]:
    """Return sorted "labels", and "counts" of `true_labels` (rows) by `predicted_labels`."""
    names, indices = np.unique([*true_labels, *predicted_labels], return_inverse=True)
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (indices[: len(true_labels)], indices[len(true_labels) :]), 1)
    return {"labels": names.tolist(), "counts": counts.tolist()}


def compute_classification_metrics(
    true_labels: Sequence[str], predicted_labels: Sequence[str]
) -> dict[str, Any]:
    """Return accuracy, balanced accuracy, macro F1, per-class metrics and the confusion matrix.

    Args:
        true_labels: The class of each sample. Only these classes have per-class metrics.
        predicted_labels: The prediction for each sample.
    """
    matrix = compute_confusion_matrix(true_labels, predicted_labels)
    counts = np.array(matrix["counts"])
    class_metrics = {
        name: compute_precision_recall(
            int(counts[i, i]), int(counts[:, i].sum()), int(counts[i].sum())
        )
        for i, name in enumerate(matrix["labels"])
        if counts[i].any()
    }
    return {
        "count": len(true_labels),
        "accuracy": float(counts.trace() / len(true_labels)),
        "balanced_accuracy": float(np.mean([row["recall"] for row in class_metrics.values()])),
        "macro_f1": float(np.mean([row["f1"] for row in class_metrics.values()])),
        "classes": class_metrics,
        "confusion": matrix,
    }


def compute_calibration_error(
    confidences: NDArray[Any], is_correct: NDArray[np.bool_], bin_count: int = 10
) -> float:
    """Return the expected calibration error (ECE): the mean gap between confidence and accuracy.

    Args:
        confidences: (N,) the confidence of each prediction, from 0 to 1.
        is_correct: (N,) whether each prediction is correct.
        bin_count: The number of equal-width confidence bins.
    """
    bin_indices = np.minimum((confidences * bin_count).astype(int), bin_count - 1)
    return float(
        np.abs(np.bincount(bin_indices, confidences - is_correct)).sum() / len(confidences)
    )


class AveragePrecisionAccumulator:
    """Scored detections over many images, matched to the ground truth at IoU 0.5 as in COCO.

    Attributes:
        ground_truth_counts: The number of ground-truth boxes so far, by class.
    """

    def __init__(self) -> None:
        self.ground_truth_counts: Counter[str] = Counter()
        self._detections: list[tuple[str, float, bool]] = []
        self._pieces_by_class: dict[str, set[str]] = defaultdict(set)

    def add_image(
        self,
        boxes: NDArray[Any],
        labels: list[str],
        scores: NDArray[Any],
        true_boxes: NDArray[Any],
        true_labels: list[str],
        piece: str,
    ) -> None:
        """Match and record the detections of one image.

        In descending order of confidence, each takes the unmatched ground-truth box of its class
        with the highest IoU.

        Args:
            boxes: (N, 4) detected xyxy boxes.
            labels: The class of each detection.
            scores: (N,) the confidence of each detection.
            true_boxes: (M, 4) ground-truth boxes, in the same coordinates.
            true_labels: The class of each ground-truth box.
            piece: The piece that the image shows, for the confidence intervals.
        """
        self.ground_truth_counts.update(true_labels)
        for label in true_labels:
            self._pieces_by_class[label].add(piece)
        iou = compute_iou(boxes, true_boxes) * (
            np.array(labels, str)[:, None] == np.array(true_labels, str)
        )
        for i in np.argsort(-scores, kind="stable"):
            if is_correct := bool(iou[i].max(initial=0) >= 0.5):
                iou[:, iou[i].argmax()] = 0
            self._detections.append((labels[i], float(scores[i]), is_correct))

    def compute_average_precisions(self) -> dict[str, float]:
        """Return COCO's AP50 for each class that has a ground-truth box."""
        labels, scores, is_correct = self._to_columns()
        return {
            name: compute_average_precision(
                scores[labels == name], is_correct[labels == name], count
            )
            for name, count in sorted(self.ground_truth_counts.items())
        }

    def compute_metrics(self) -> dict[str, Any]:
        """Return mAP50 and each class's AP50, with 95% confidence intervals.

        A piece counts as one trial however many boxes it has, because their errors are correlated.
        At least one ground-truth box must have been added.
        """
        average_precisions = self.compute_average_precisions()
        piece_counts = {name: len(self._pieces_by_class[name]) for name in average_precisions}
        map50 = float(np.mean(list(average_precisions.values())))
        effective_trial_count = len(piece_counts) ** 2 / sum(
            1 / count for count in piece_counts.values()
        )
        return {
            "count": self.ground_truth_counts.total(),
            "map50": map50,
            "map50_range": compute_wilson_interval(map50, effective_trial_count),
            "classes": {
                name: {
                    "count": self.ground_truth_counts[name],
                    "pieces": piece_counts[name],
                    "ap50": ap50,
                    "ap50_range": compute_wilson_interval(ap50, piece_counts[name]),
                }
                for name, ap50 in average_precisions.items()
            },
        }

    def compute_best_f2_threshold(self) -> float:
        """Return the confidence threshold that maximizes F2, or 0 if there are no detections.

        F2 penalizes a missed defect more than a false positive.
        """
        _, scores, is_correct = self._to_columns()
        order = np.argsort(-scores)
        f2 = is_correct[order].cumsum() / (
            4 * self.ground_truth_counts.total() + np.arange(1, len(order) + 1)
        )
        return float(scores[order[f2.argmax()]]) if len(order) else 0.0

    def _to_columns(self) -> tuple[Any, Any, Any]:
        """Return the detections as (labels, scores, is_correct) arrays."""
        labels, scores, is_correct = (
            zip(*self._detections, strict=True) if self._detections else ((), (), ())
        )
        return np.array(labels, str), np.array(scores, float), np.array(is_correct, bool)


def compute_average_precision(
    scores: NDArray[Any], is_correct: NDArray[np.bool_], true_count: int
) -> float:
    """Return COCO's average precision: interpolated precision, averaged over 101 recall levels.

    Args:
        scores: (N,) the confidence of each detection of one class.
        is_correct: (N,) whether each detection is a true positive.
        true_count: The number of ground-truth boxes of that class.
    """
    true_positives = np.cumsum(is_correct[np.argsort(-scores, kind="stable")])
    precision = np.maximum.accumulate(
        (true_positives / np.arange(1, len(true_positives) + 1))[::-1]
    )[::-1]
    recall_indices = np.searchsorted(true_positives / true_count, np.linspace(0, 1, 101))
    return float(np.append(precision, 0)[recall_indices].mean())
