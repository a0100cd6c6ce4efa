"""Extraction of a classifier's training crops from labeled images, and the validation split."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from millscan.config.recipe import Recipe
from millscan.core.arrays import BoxArray, GrayImage
from millscan.core.boxes import compute_box_areas, compute_intersection_areas, compute_iou
from millscan.datasets.dataset import Dataset, LoadedSample
from millscan.finders.ensemble import find_candidates
from millscan.finders.postprocessing.applicability_domain import (
    ApplicabilityDomain,
    ApplicabilityDomainBuilder,
)
from millscan.images.crops import CropSettings, extract_crops, extract_full_image_crop
from millscan.images.scale import shrink_boxes, shrink_image

MIN_MATCH_IOU = 0.3
VALIDATION_FRACTION = 0.1
# A candidate with this fraction of its area inside a labeled box is a fragment of that defect.
_MIN_FRAGMENT_FRACTION = 0.7
# Two boxes are unrelated if their intersection is below this fraction of each one's area.
_MAX_BACKGROUND_OVERLAP_FRACTION = 0.05
# In working pixels. A thinner labeled box is the remnant of a truncated defect.
_MIN_TRUE_BOX_SIDE_PX = 3


@dataclass(frozen=True, slots=True, eq=False)
class ClassifierExamples:
    """Labeled crops for training or validating a classifier.

    Attributes:
        crops: (N, size, size) uint8 images.
        labels: (N,) class names.
        pieces: (N,) piece names. A split never separates the crops of one piece.
        applicability_domain: Computed over all the examples. None for whole images.
    """

    crops: GrayImage
    labels: NDArray[np.str_]
    pieces: NDArray[np.str_]
    applicability_domain: ApplicabilityDomain | None = None

    def __len__(self) -> int:
        return len(self.crops)

    def filter_rows(self, selection: NDArray[np.bool_] | slice) -> Self:
        """Return the examples in the mask or slice `selection`, with no applicability domain."""
        return type(self)(self.crops[selection], self.labels[selection], self.pieces[selection])

    def split_train_validation(self, fraction: float, rng: Generator) -> tuple[Self, Self]:
        """Return (training, validation) split by piece, holding out up to `fraction` per class."""
        is_validation = np.isin(
            self.pieces, list(select_validation_pieces(self.pieces, self.labels, fraction, rng))
        )
        return self.filter_rows(~is_validation), self.filter_rows(is_validation)


def select_validation_pieces(
    pieces: NDArray[np.str_], labels: NDArray[Any], fraction: float, rng: Generator
) -> set[str]:
    """Return the names of the pieces to hold out for validation, selected greedily.

    Args:
        pieces: (N,) the piece of each example.
        labels: (N,) the class of each example.
        fraction: The maximum fraction of each class's examples that the selected pieces hold.
        rng: Determines the order in which pieces are considered.
    """
    _, class_indices = np.unique(labels, return_inverse=True)
    piece_names, piece_indices = np.unique(pieces, return_inverse=True)
    counts = np.zeros((len(piece_names), class_indices.max() + 1), int)
    np.add.at(counts, (piece_indices, class_indices), 1)
    remaining_quota = fraction * counts.sum(axis=0)
    validation_pieces = set()
    for piece_index in rng.permutation(len(counts)):
        if (counts[piece_index] <= remaining_quota).all():
            remaining_quota -= counts[piece_index]
            validation_pieces.add(str(piece_names[piece_index]))
    return validation_pieces


def extract_examples(
    dataset: Dataset,
    crop_settings: CropSettings,
    recipe: Recipe | None,
    bit_depth: int | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> ClassifierExamples:
    """Read a dataset and return its labeled crops.

    Args:
        dataset: The labeled images. Skipped samples are added to `dataset.problems`.
        crop_settings: The size and context of each crop.
        recipe: Its candidates are cropped, as are the labeled boxes that none matches. With None,
            each whole image is one crop.
        bit_depth: The significant bits per pixel, as for `Dataset.read_samples`.
        on_progress: Called with the fraction of samples read.

    Raises:
        ConfigError: The dataset yields no crop.
    """
    crops: list[GrayImage] = []
    labels: list[str] = []
    pieces: list[str] = []
    domain_builder = ApplicabilityDomainBuilder()
    for sample_count, image in enumerate(dataset.read_samples(bit_depth), 1):
        sample = image.sample
        if recipe:
            labeled_crops = list(
                _extract_box_crops(image, recipe, crop_settings, dataset, domain_builder)
            )
        elif sample.label:
            labeled_crops = [(extract_full_image_crop(image.image, crop_settings), sample.label)]
        else:
            dataset.problems.add(
                "Images with no class, left out", dataset.format_relative_path(sample.path)
            )
            continue
        crops += [crop for crop, _ in labeled_crops]
        labels += [label for _, label in labeled_crops]
        pieces += [sample.piece or dataset.format_relative_path(sample.path)] * len(labeled_crops)
        on_progress(sample_count / len(dataset.samples))
    if not crops:
        raise dataset.create_no_samples_error()
    return ClassifierExamples(
        np.stack(crops),
        np.array(labels),
        np.array(pieces),
        domain_builder.build() if recipe else None,
    )


def label_candidates(
    candidates: BoxArray,
    true_boxes: BoxArray,
    true_labels: Sequence[str | None],
    background_class: str,
) -> list[str | None]:
    """Return each candidate's class, or None where its overlap with a labeled box is ambiguous.

    Args:
        candidates: (N, 4) xyxy boxes. One takes the label of a box that it matches or lies mostly
            within.
        true_boxes: (M, 4) ground-truth boxes, in the same coordinates.
        true_labels: The class of each ground-truth box. None for an unreviewed box.
        background_class: The class of a candidate that is unrelated to every ground-truth box.
    """
    if not len(true_boxes):
        return [background_class] * len(candidates)
    iou, intersections = (
        compute_iou(candidates, true_boxes),
        compute_intersection_areas(candidates, true_boxes),
    )
    candidate_fractions, true_box_fractions = (
        intersections / compute_box_areas(candidates)[:, None],
        intersections / compute_box_areas(true_boxes),
    )
    labels: list[str | None] = []
    for i in range(len(candidates)):
        if iou[i].max() >= MIN_MATCH_IOU:
            labels.append(true_labels[iou[i].argmax()])
        elif candidate_fractions[i].max() >= _MIN_FRAGMENT_FRACTION:
            labels.append(true_labels[candidate_fractions[i].argmax()])
        else:
            labels.append(
                background_class
                if max(*candidate_fractions[i], *true_box_fractions[i])
                < _MAX_BACKGROUND_OVERLAP_FRACTION
                else None
            )
    return labels


def _extract_box_crops(
    image: LoadedSample,
    recipe: Recipe,
    crop_settings: CropSettings,
    dataset: Dataset,
    domain_builder: ApplicabilityDomainBuilder,
) -> Iterator[tuple[GrayImage, str]]:
    """Return one frame's (crop, label) pairs, and add the frame to `domain_builder`."""
    working_image = shrink_image(image.image, recipe.shrink)
    true_boxes = shrink_boxes(image.xyxy, recipe.shrink)
    candidates = find_candidates(working_image, recipe).xyxy
    unreviewed_boxes = image.unreviewed_xyxy // recipe.shrink + (0, 0, 1, 1)
    true_labels = [*image.labels, *[None] * len(unreviewed_boxes)]
    labels = label_candidates(
        candidates, np.vstack([true_boxes, unreviewed_boxes]), true_labels, dataset.background_class
    )
    # A labeled box that no candidate matches is still an example of its class.
    missed_mask = compute_iou(true_boxes, candidates).max(axis=1, initial=0) < 0.5
    missed_mask &= (true_boxes[:, 2:] - true_boxes[:, :2]).min(axis=1) >= _MIN_TRUE_BOX_SIDE_PX
    labels += [
        label for label, is_missed in zip(image.labels, missed_mask, strict=True) if is_missed
    ]
    boxes = np.vstack([candidates, true_boxes[missed_mask]])
    domain_builder.add_image(working_image, boxes, labels, recipe.region)
    crops = extract_crops(working_image, boxes, crop_settings)
    return ((crop, label) for crop, label in zip(crops, labels, strict=True) if label)
