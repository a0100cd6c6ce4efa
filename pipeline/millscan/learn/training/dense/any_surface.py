"""Training of the bundled segmentation model `surface` on synthetic surfaces of every kind.

python -m millscan.learn.training.dense.any_surface OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np

from millscan.core.errors import create_directory_atomically
from millscan.learn.training.card import write_model_card
from millscan.learn.training.dense.batches import generate_segmentation_batches
from millscan.learn.training.dense.network import SegmentationTrainer
from millscan.models.metadata import LearntMetadata, PeakStatistics
from millscan.simulation.surfaces import apply_uneven_illumination, generate_surface

_SURFACE_COUNT, _UNIFORM_LIGHT_STEPS, _UNEVEN_LIGHT_STEPS = 4000, 12_000, 4500
_LOGIT_STATISTICS = PeakStatistics(usual=0, spread=0.5)  # a strength of 1 is a probability of 0.5


def train_surface_model(output_directory: Path) -> None:
    """Train into the new `output_directory`: in uniform light, then in uneven light too."""
    with create_directory_atomically(output_directory) as model_directory:
        rng, trainer = np.random.default_rng(0), SegmentationTrainer(_UNIFORM_LIGHT_STEPS)
        trainer.reset_and_fit(
            generate_segmentation_batches(
                [generate_surface(rng) for _ in range(_SURFACE_COUNT)], [], rng
            ),
            lambda _: None,
        )
        trainer.save_model(model_directory)

        rng, trainer = (
            np.random.default_rng(0),
            SegmentationTrainer(_UNEVEN_LIGHT_STEPS, model_directory),
        )
        surfaces = [generate_surface(rng) for _ in range(_SURFACE_COUNT // 2)]
        surfaces += [apply_uneven_illumination(surface, rng) for surface in surfaces]
        trainer.reset_and_fit(generate_segmentation_batches(surfaces, [], rng), lambda _: None)
        card = {
            "data": "drawn surfaces",
            "images": _SURFACE_COUNT * 3 // 2,
            "seed": 0,
            "pretrained": None,
            "steps": _UNIFORM_LIGHT_STEPS + _UNEVEN_LIGHT_STEPS,
            "parameters": trainer.save_model(model_directory),
        }
        write_model_card(
            model_directory,
            output_directory.name,
            LearntMetadata(shrink=2, odds=_LOGIT_STATISTICS, card=card),
        )


if __name__ == "__main__":
    train_surface_model(Path(sys.argv[1]))
