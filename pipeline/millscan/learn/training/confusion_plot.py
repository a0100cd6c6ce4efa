"""Plotting of confusion matrices."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from millscan.core.errors import ConfigError


def plot_confusion_matrix(matrix: dict[str, Any], output_path: Path) -> None:
    """Save a confusion matrix as an image, shaded per row so that rare classes stay readable.

    Args:
        matrix: The result of `compute_confusion_matrix`.
        output_path: The image file. Its suffix selects the format.

    Raises:
        ConfigError: The file cannot be written, or its format is unsupported.
    """
    labels, counts = matrix["labels"], np.array(matrix["counts"])
    row_fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
    side_inches = 2.5 + 0.5 * len(labels)
    figure = Figure((side_inches, side_inches), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(xlabel="Predicted class", ylabel="True class")
    for row, column in np.argwhere(counts):
        color = "white" if row_fractions[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=color)
    try:
        figure.savefig(output_path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"--picture: {error}") from error
