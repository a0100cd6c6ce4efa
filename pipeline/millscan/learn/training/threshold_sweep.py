"""Recall against false positives per frame as the score threshold varies (an FROC curve)."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_CURVE_POINTS = 200


@dataclass(slots=True)
class ThresholdSweep:
    """Detection scores over many frames, for the FROC curve and the frame-level AUROC.

    Attributes:
        defect_count: The number of ground-truth defects.
        true_positive_scores: The score of each detection that matches a defect.
        false_positive_scores: The score of each detection on a defect-free frame.
        clean_frame_scores: The highest score on each defect-free frame, or 0 with no detection.
        defective_frame_scores: The same for each frame with defects.
    """

    defect_count: int = 0
    true_positive_scores: list[float] = field(default_factory=list)
    false_positive_scores: list[float] = field(default_factory=list)
    clean_frame_scores: list[float] = field(default_factory=list)
    defective_frame_scores: list[float] = field(default_factory=list)

    def add_clean_frame(self, scores: NDArray[Any]) -> None:
        """Record the (N,) detection `scores` of a defect-free frame."""
        self.false_positive_scores += scores.tolist()
        self.clean_frame_scores.append(scores.max(initial=0))

    def add_defective_frame(
        self, scores: NDArray[Any], matched_indices: list[int], defect_count: int
    ) -> None:
        """Record a frame with defects.

        Args:
            scores: (N,) the score of each detection.
            matched_indices: The indices into `scores` of the detections that match a defect.
            defect_count: The number of ground-truth defects in the frame.
        """
        self.defect_count += defect_count
        self.true_positive_scores += scores[matched_indices].tolist()
        self.defective_frame_scores.append(scores.max(initial=0))

    def compute_metrics(self) -> dict[str, Any]:
        """Return "frame_auroc" and the curve "trade_off", or {} without frames of both kinds."""
        if not (self.clean_frame_scores and self.defective_frame_scores):
            return {}
        clean_scores = np.sort(self.clean_frame_scores)
        ranks = [
            np.searchsorted(clean_scores, self.defective_frame_scores, side)
            for side in ("left", "right")
        ]
        thresholds = np.unique(self.true_positive_scores + self.false_positive_scores)[::-1]
        if len(thresholds) > _MAX_CURVE_POINTS:  # keep fewer points where false positives are many
            thresholds = thresholds[
                np.unique(np.geomspace(1, len(thresholds), _MAX_CURVE_POINTS).astype(int)) - 1
            ]

        def count_at_or_above_thresholds(scores: list[float]) -> NDArray[Any]:
            return len(scores) - np.searchsorted(np.sort(scores), thresholds)

        return {
            "frame_auroc": float(np.mean(ranks) / len(clean_scores)),  # a tie counts as 0.5
            "trade_off": {
                "score": thresholds.tolist(),
                "false_alarms_per_clean_frame": (
                    count_at_or_above_thresholds(self.false_positive_scores) / len(clean_scores)
                ).tolist(),
                "located": (
                    count_at_or_above_thresholds(self.true_positive_scores) / self.defect_count
                ).tolist(),
            },
        }


def plot_threshold_sweep(metrics: dict[str, Any], output_path: Path) -> None:
    """Save a chart of the FROC curve, with the recipe's operating point.

    Args:
        metrics: A result of `evaluate_on_dataset` that has the key "trade_off".
        output_path: The image file.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter, ScalarFormatter

    figure, curve = Figure(figsize=(7, 4.5), layout="constrained"), metrics["trade_off"]
    axes = figure.subplots()
    false_positive_rates, recalls = (
        [0, *curve[key]] for key in ("false_alarms_per_clean_frame", "located")
    )
    axes.step(false_positive_rates, recalls, where="post", label="Threshold sweep")
    operating_point = metrics["false_alarms_per_clean_frame"], metrics["any_class"]["recall"]
    axes.plot(*operating_point, "o", label="Operating point of the recipe", clip_on=False)
    axes.set_xscale("symlog", linthresh=0.1)
    axes.set(xlim=(0, max(*false_positive_rates, operating_point[0], 1)), ylim=(0, 1))
    axes.set_title(f"Frame AUROC {metrics['frame_auroc']:.1%}")
    axes.set_xlabel(f"False positives per frame, on {metrics['clean_frames']:,} clean frames")
    axes.set_ylabel(f"Recall at IoU {metrics['iou']}, of {metrics['any_class']['count']:,} defects")
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(output_path, dpi=100)
