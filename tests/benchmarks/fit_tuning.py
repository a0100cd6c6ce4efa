"""A random search that fits the adaptive finder's parameters to labeled frames.

    python -m tests.benchmarks.fit_tuning general DATA [DATA ...] --out general.yaml

It starts from the named file in `configs/tunings`, and accepts each perturbation that raises the
mean F-score over the datasets. Only their training splits are read, and synthetic defects are
injected into a dataset without boxes. Evaluate the result on the test splits.
"""

import argparse
import copy
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import yaml

import millscan
from millscan.core import resources
from millscan.core.boxes import match_boxes
from millscan.datasets.load import load_dataset
from millscan.finders.adaptive.extract import build_regions, find_components
from millscan.finders.adaptive.merge import merge_regions
from millscan.finders.adaptive.searches import SearchPyramid
from millscan.finders.adaptive.tuning import TUNINGS, parse_tuning
from millscan.finders.damage import find_damage
from millscan.images.region import find_region
from millscan.images.scale import shrink_boxes, shrink_image
from millscan.images.tile_statistics import measure_tiles
from millscan.learn.training.examples import MIN_MATCH_IOU
from millscan.simulation.generic_defects import inject_defects


class TrainingFrame:
    """A working image with its ground truth, which stands in for its own `SearchPyramid`.

    It caches each search's components, because most perturbations leave them unchanged.
    """

    def __init__(self, image, true_boxes, recipe):
        self.image, self.true_boxes, self.recipe = image, true_boxes, recipe
        self.region = find_region(image, recipe.region)
        self.tile_statistics = measure_tiles(image, self.region, recipe.region)
        pyramid = SearchPyramid(image, self.region, recipe.region.margin_px)
        self.illumination = pyramid.illumination
        self._run_cached_search = lru_cache(16)(
            lambda search: copy.deepcopy(list(pyramid.run_search(search)))
        )

    def run_search(self, search):
        """Return copies of the cached results of `search`. They ignore its `strength_threshold`."""
        results = self._run_cached_search(search._replace(strength_threshold=0))
        return [(components.copy(), points.copy()) for components, points in results]

    def find_boxes(self, tuning):
        """Return the (N, 4) boxes of the adaptive finder with `tuning` and the damage finder."""
        regions = build_regions(
            *find_components(self, tuning, include_edges=True), self.image.shape, tuning
        )
        boxes = merge_regions(regions, self.image.shape, self.recipe.adaptive)[0].astype(np.int32)
        damage = find_damage(self.image, self.region, self.tile_statistics, self.recipe, boxes)
        return np.vstack([boxes, damage.xyxy[~damage.is_nested]]) if damage else boxes


def read_training_frames(dataset_directory, max_frame_count, recipe):
    """Return up to `max_frame_count` evenly spaced training frames that contain metal."""
    split_path, rng, frames = dataset_directory / "split.csv", np.random.default_rng(0), []
    dataset = load_dataset(
        dataset_directory, split_path if split_path.exists() else None, require_labels=False
    )
    dataset = dataset.select_split("train")
    dataset.samples = dataset.samples[:: -(-len(dataset.samples) // max_frame_count)]
    for image in dataset.read_samples(None):
        working_image = shrink_image(image.image, recipe.shrink)
        true_boxes = shrink_boxes(image.xyxy, recipe.shrink)
        true_boxes = true_boxes[[label not in dataset.harmless_classes for label in image.labels]]
        if not dataset.has_boxes:
            working_image, alpha_mask = inject_defects(working_image, 1, rng)
            x, y, width, height = cv2.boundingRect(np.uint8(alpha_mask > 0.3))
            true_boxes = np.int32([[x, y, x + width, y + height]])[: bool(width)]
        if find_region(working_image, recipe.region).metal_fraction:
            frames.append(TrainingFrame(working_image, true_boxes, recipe))
    return frames


def count_matches(frames, find_boxes):
    """Return the numbers of located defects, of detections and of defects, summed over `frames`."""
    pairs = [(find_boxes(frame), frame.true_boxes) for frame in frames]
    return np.sum(
        [(len(match_boxes(*pair, MIN_MATCH_IOU)), *map(len, pair)) for pair in pairs], axis=0
    )


def compute_f_score(match_count, detection_count, defect_count, beta):
    """Return the F-beta score, which weights recall `beta` times as much as precision."""
    return (1 + beta**2) * match_count / max(beta**2 * defect_count + detection_count, 1)


def perturb_parameters(parameters, rng):
    """Return a copy of `parameters`, a tuning's parsed YAML, with three floats scaled at random.

    Integers are sizes, and are not changed.
    """
    parameters = copy.deepcopy(parameters)
    groups = [
        *parameters["searches"],
        *parameters["weights"].values(),
        parameters["merge_parameters"],
    ]
    float_entries = [
        (group, key) for group in groups for key in group if isinstance(group[key], float)
    ]
    for index in rng.choice(len(float_entries), 3, replace=False):
        group, key = float_entries[index]
        group[key] = float(f"{group[key] * rng.lognormal(0, 0.3):.3g}")
    return parameters


def fit_parameters(parameters, datasets, options):
    """Yield `parameters` and then each improvement, with its score and each dataset's counts.

    `TUNINGS[options.tuning]` is replaced during the search, and restored afterwards.
    """
    rng, best_score = np.random.default_rng(options.seed), -np.inf
    original_tuning = TUNINGS[options.tuning]
    try:
        for attempt in range(options.tries + 1):
            trial_parameters = perturb_parameters(parameters, rng) if attempt else parameters
            TUNINGS[options.tuning] = parse_tuning(trial_parameters)
            dataset_counts = [
                count_matches(frames, lambda frame: frame.find_boxes(TUNINGS[options.tuning]))
                for frames in datasets
            ]
            score = np.mean([compute_f_score(*counts, options.beta) for counts in dataset_counts])
            if score > best_score:
                parameters, best_score = trial_parameters, score
                yield parameters, score, dataset_counts
    finally:
        TUNINGS[options.tuning] = original_tuning


def main(arguments=None):
    """Run the search with the command line `arguments`, and write each improvement to `--out`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tuning", choices=TUNINGS)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--recipe", default="default", help="The recipe with the settings that are not fitted."
    )
    for name, default in (("tries", 2000), ("frames", 200), ("beta", 2), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)
    recipe = millscan.load_recipe(options.recipe)
    adaptive = recipe.adaptive.model_copy(
        update={"tuning": options.tuning, "second_opinion": False}
    )
    recipe = recipe.model_copy(update={"adaptive": adaptive})
    datasets = [
        read_training_frames(directory, options.frames, recipe) for directory in options.data
    ]
    initial_parameters = yaml.safe_load(
        (resources.TUNINGS_DIRECTORY / f"{options.tuning}.yaml").read_bytes()
    )
    for best_parameters, score, dataset_counts in fit_parameters(
        initial_parameters, datasets, options
    ):
        options.out.write_text(
            yaml.safe_dump(best_parameters, sort_keys=False, default_flow_style=None), "utf-8"
        )
        print(
            f"F-score {score:.3f} on the training frames:",
            *(
                f"{match_count}/{defect_count} located by {detection_count} detections"
                for match_count, detection_count, defect_count in dataset_counts
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
