"""Pretraining of the bundled model `flaws`, which initializes other detectors, on synthetic images.

python -m millscan.learn.training.detector.pretraining OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
from numpy.random import Generator

from millscan.datasets.dataset import Dataset, LabeledBox, Sample
from millscan.learn.training.detector.train import train_detector
from millscan.learn.training.options import TrainingOptions
from millscan.simulation.generic_defects import draw_defects_in_place
from millscan.simulation.surfaces import apply_uneven_illumination, generate_surface

_IMAGE_COUNT, _STEP_COUNT = 14_000, 13_000
_UNEVEN_LIGHT_PROBABILITY = 0.3
_MAX_DEFECTS_PER_IMAGE = 4
_MIN_DEFECT_ALPHA = 0.3  # for a pixel to be labeled, or half the defect's peak if that is lower


def generate_synthetic_sample(index: int, rng: Generator) -> Sample:
    """Return a synthetic surface with defects, labeled by polarity and shape (`dark_crack`).

    Args:
        index: Becomes the sample's path, which only identifies it.
        rng: Generates the surface and the defects.
    """
    image = generate_surface(rng)
    image, boxes = (
        apply_uneven_illumination(image, rng)
        if rng.random() < _UNEVEN_LIGHT_PROBABILITY
        else image,
        [],
    )
    for defect in draw_defects_in_place(
        image, int(rng.integers(1, _MAX_DEFECTS_PER_IMAGE + 1)), rng
    ):
        points = np.argwhere(
            defect.alpha_mask > min(_MIN_DEFECT_ALPHA, float(defect.alpha_mask.max()) / 2)
        )[:, ::-1]
        points += [axis_slice.start for axis_slice in defect.slices[::-1]]
        polarity = "dark" if defect.is_dark else "bright"
        # The radius pads the smallest defects, as human annotators do.
        boxes.append(
            LabeledBox.from_points(f"{polarity}_{defect.shape_name}", points + 0.5, radius=2)
        )
    return Sample(Path(str(index)), boxes=boxes, image_loader=lambda: image)


def pretrain_detector(output_directory: Path) -> None:
    """Train the model from scratch into `output_directory`, which must be empty or not exist."""
    rng = np.random.default_rng(0)
    dataset = Dataset(
        Path("drawn surfaces"), [generate_synthetic_sample(i, rng) for i in range(_IMAGE_COUNT)]
    )
    train_detector(
        dataset,
        output_directory,
        TrainingOptions(task="detect", weights="none", shrink=1, steps=_STEP_COUNT),
    )


if __name__ == "__main__":
    pretrain_detector(Path(sys.argv[1]))
