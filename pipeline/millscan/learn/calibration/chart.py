"""The calibration charts: the recipe's sensitivity, and its detections on the reference frames."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from millscan.learn.calibration.calibrate import SuspectedDefect
from millscan.learn.calibration.defect_injection import (
    DEFECT_CONTRASTS,
    DEFECT_SIZES_PX,
    SensitivityTrials,
    SyntheticDefect,
)
from millscan.learn.calibration.reference_frames import ReferenceFrameSet

_COLUMN_COUNT, _CROP_MARGIN_PX = 4, 100


def plot_sensitivity(
    sensitivity: SensitivityTrials, output_path: Path, subtitle: str, mm_per_px: float | None
) -> None:
    """Save heat maps of the recall on synthetic defects, by size and contrast.

    Args:
        sensitivity: The outcomes of the trials.
        output_path: The image file to write.
        subtitle: The second line of the title.
        mm_per_px: The scale for the size axis. None means that sizes are shown in pixels.
    """
    figure = Figure(figsize=(10, 8), layout="constrained")
    figure.suptitle(f"Recall on synthetic defects\n{subtitle}", parse_math=False)
    axes_grid = figure.subplots(
        2, 2, height_ratios=[len(sizes) for sizes in DEFECT_SIZES_PX.values()]
    )
    for axes_row, (shape, sizes) in zip(axes_grid, DEFECT_SIZES_PX.items(), strict=True):
        for axes, (polarity, polarity_name) in zip(
            axes_row, ((-1, "Dark"), (1, "Bright")), strict=True
        ):
            outcome_grid = [
                [
                    sensitivity[SyntheticDefect(shape, polarity, size, contrast)]
                    for contrast in DEFECT_CONTRASTS
                ]
                for size in sizes
            ]
            recalls = np.array(
                [
                    [np.mean(outcomes) if outcomes else np.nan for outcomes in row]
                    for row in outcome_grid
                ]
            )
            axes.imshow(recalls, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
            for (y, x), recall in np.ndenumerate(recalls):
                text = "no trials" if np.isnan(recall) else f"{recall:.0%}"
                axes.text(
                    x,
                    y,
                    text,
                    ha="center",
                    va="center",
                    color="white" if recall > 0.55 else "black",
                )
            axes.set_title(f"{polarity_name} {shape}s")
            axes.set_xticks(
                range(len(DEFECT_CONTRASTS)), [f"{contrast:.0%}" for contrast in DEFECT_CONTRASTS]
            )
            axes.set_yticks(range(len(sizes)), [f"{size * (mm_per_px or 1):.3g}" for size in sizes])
            axes.set_xlabel("Contrast, relative to the metal's brightness")
            axes.set_ylabel(
                f"{'Diameter' if shape == 'spot' else 'Width'} in {'mm' if mm_per_px else 'pixels'}"
            )
    figure.savefig(output_path, dpi=100)


def plot_suspected_defects(
    suspects: Sequence[SuspectedDefect], frames: ReferenceFrameSet, output_path: Path
) -> None:
    """Save a grid with one crop from `frames` around each of `suspects` to `output_path`."""
    row_count = -(-len(suspects) // _COLUMN_COUNT)
    figure = Figure(figsize=(3 * _COLUMN_COUNT, 3 * row_count + 0.5), layout="constrained")
    figure.suptitle(
        "The strongest detections on the reference frames. Check them for real defects."
    )
    for subplot_index, suspect in enumerate(suspects, 1):
        axes, (x0, y0, x1, y1) = (
            figure.add_subplot(row_count, _COLUMN_COUNT, subplot_index),
            suspect.box,
        )
        top, left = max(y0 - _CROP_MARGIN_PX, 0), max(x0 - _CROP_MARGIN_PX, 0)
        crop = frames.read_frame(suspect.page)[
            top : y1 + _CROP_MARGIN_PX, left : x1 + _CROP_MARGIN_PX
        ]
        axes.imshow(crop, cmap="gray", extent=(left, left + crop.shape[1], top + len(crop), top))
        axes.add_patch(
            Rectangle((x0 - 3, y0 - 3), x1 - x0 + 6, y1 - y0 + 6, fill=False, color="red")
        )
        title = f"{suspect.frame_name}\nstrength {suspect.strength:.1f}"
        axes.set_title(title, fontsize="small", parse_math=False)
        axes.tick_params(labelsize="x-small")
    figure.savefig(output_path, dpi=100)
