"""Recommendation of a training task: a classifier for the search's candidates, or a detector."""

import math
from dataclasses import replace

from millscan.config.recipe import Recipe
from millscan.core.boxes import match_boxes
from millscan.datasets.dataset import Dataset
from millscan.finders.ensemble import find_candidates
from millscan.finders.recipes import load_recipe
from millscan.images.scale import shrink_boxes, shrink_image
from millscan.learn.training.examples import MIN_MATCH_IOU

_MIN_CANDIDATE_RECALL = 0.9  # for a classifier to be recommended
_MAX_SAMPLED_IMAGES = 60


def count_located_boxes(dataset: Dataset, recipe: Recipe, bit_depth: int | None) -> tuple[int, int]:
    """Return how many labeled defects a candidate matches, and how many there are in total.

    Args:
        dataset: At most 60 evenly spaced training images with defects are read.
        recipe: The recipe whose searches produce the candidates.
        bit_depth: The significant bits per pixel, as for `Dataset.read_samples`.
    """
    defective_samples = [
        sample
        for sample in dataset.select_split("train").samples
        if any(box.label not in dataset.harmless_classes for box in sample.boxes)
    ]
    located_count = total_count = 0
    subsample = defective_samples[:: math.ceil(len(defective_samples) / _MAX_SAMPLED_IMAGES) or 1]
    for image in replace(dataset, samples=subsample).read_samples(bit_depth):
        true_boxes = image.xyxy[
            [i for i, label in enumerate(image.labels) if label not in dataset.harmless_classes]
        ]
        candidates = find_candidates(shrink_image(image.image, recipe.shrink), recipe).xyxy
        located_count += len(
            match_boxes(candidates, shrink_boxes(true_boxes, recipe.shrink), MIN_MATCH_IOU)
        )
        total_count += len(true_boxes)
    return located_count, total_count


def build_task_recommendation(
    dataset: Dataset, recipe: Recipe | None, bit_depth: int | None
) -> str | None:
    """Return a message that recommends a classifier or a detector, based on candidate recall.

    Args:
        dataset: The training data. If it has no defect boxes, only a classifier can be trained
            and the result is None.
        recipe: Produces the candidates. None means the dataset's recipe, or else the default.
        bit_depth: The significant bits per pixel, as for `Dataset.read_samples`.
    """
    recipe = recipe or dataset.recipe or load_recipe()
    located_count, total_count = count_located_boxes(dataset, recipe, bit_depth)
    if not total_count:
        return None
    recall_summary = (
        f"The search locates {located_count:,} of {total_count:,} labelled boxes "
        f"({located_count / total_count:.0%} recall)"
    )
    if located_count >= _MIN_CANDIDATE_RECALL * total_count:
        return (
            f"{recall_summary}, so a classifier is suitable: it classifies the search's candidates."
        )
    return (
        f"{recall_summary}, and a classifier can classify only those. "
        "A detector is recommended for this dataset: train with --task detect."
    )
