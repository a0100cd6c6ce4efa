"""Verdict counts for defective and for good metal: false passes and false rejections.

See docs/evidence.md.
"""

from collections import Counter

import cv2
import numpy as np

import millscan
from millscan.simulation.ingot_defects import HARMLESS_GENERATORS
from millscan.simulation.line import MM_PER_PX, SimulationSettings, simulate_ingot_pass
from tests.benchmarks.common import HELD_OUT_SEED, create_temporary_directory, get_data_directory
from tests.helpers import save_image

DEFECTIVE_DIRECTORIES = ("aluminium-sheet/images", "gc10/images", "severstal-masked/bad")
GOOD_DIRECTORIES = ("severstal/clean", "fabric/good")


def write_harmless_ingots(directory, ingot_count=200, seed=HELD_OUT_SEED):
    """Write simulated ingots with an average of three harmless marks, one subdirectory per ingot.

    Each has a random width, texture and camera, and a brightness gain from 0.8 to 1.2.
    """
    simulation = SimulationSettings(seed=seed, frames=3, marks=0)
    for ingot_index in range(ingot_count):
        ingot_pass, rng = (
            simulate_ingot_pass(simulation, 1, ingot_index),
            np.random.default_rng([seed, ingot_index, 7]),
        )
        for label in rng.choice(list(HARMLESS_GENERATORS), rng.poisson(3)).tolist():
            ingot_pass.ingot.add_defect_at_random_position(
                rng, label, HARMLESS_GENERATORS[label](rng)
            )
        gain = rng.uniform(0.8, 1.2)
        for frame_index, _, frame in ingot_pass.render_frames():
            image = cv2.convertScaleAbs(frame.image, alpha=gain)
            save_image(directory / f"{ingot_index:03}" / f"{frame_index + 1:04}.bmp", image)


def count_verdicts(source, recipe, continuous=False):
    """Inspect `source` with `recipe`, and return a `Counter` of pieces by verdict."""
    site = millscan.load_site(source, continuous=continuous, camera={"mm_per_px": MM_PER_PX})
    with create_temporary_directory() as output_directory:
        return millscan.run(site, output_directory, recipe=recipe, engine="inline").tally.pieces


def main():
    """Print the verdict counts for the real frames, and for simulated ingots without defects."""
    for title, directories in (("Defective", DEFECTIVE_DIRECTORIES), ("Good", GOOD_DIRECTORIES)):
        for recipe in ("default", "ingot", "strip"):
            verdict_counts = sum(
                (count_verdicts(get_data_directory() / name, recipe) for name in directories),
                Counter(),
            )
            print(f"{title} real frames, {recipe}: {dict(verdict_counts)}")
    with create_temporary_directory() as directory:
        write_harmless_ingots(directory)
        print(
            "Simulated ingots with harmless marks: "
            f"{dict(count_verdicts(directory, 'ingot', True))}"
        )


if __name__ == "__main__":
    main()
