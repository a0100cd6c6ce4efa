"""The finder interface, which maps a working image and its ROI to detections (`Finds`).

To add a finder, subclass `Finder` and implement `find`. Then either assign the class to `FINDER` in
a module of this package, or register it as an entry point in the group `millscan.finders`. A recipe
refers to it by the name of the module or entry point. docs/extending.md has an example.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.config.recipe import FinderSettings, Recipe
from millscan.config.site import Device
from millscan.core.arrays import BoxArray, FloatArray, GrayImage
from millscan.core.boxes import (
    compute_box_areas,
    compute_intersection_areas,
    compute_iou,
    is_duplicate_box,
)
from millscan.core.finds import UNCLASSIFIED_LABEL, UNKNOWN_LABEL, Extraction, Finds
from millscan.core.parameters import declare_parameter
from millscan.finders.postprocessing.applicability_domain import ApplicabilityDomain
from millscan.images.region import Region
from millscan.images.tile_statistics import TileStatistics
from millscan.models.metadata import ModelMetadata

# Above this IoU, a detection duplicates an earlier finder's, even a dismissed one.
_DUPLICATE_IOU = declare_parameter("ensemble.duplicate_iou", 0.5)
# The maximum area of a nested candidate, relative to its enclosing box.
_MAX_NESTED_AREA_FRACTION = declare_parameter("ensemble.max_nested_area_fraction", 0.2)
_MAX_NESTED_PER_BOX = declare_parameter("ensemble.max_nested_per_box", 3)


@dataclass(frozen=True, slots=True, eq=False)
class MergeContext:
    """The per-frame inputs of the merge stage.

    Attributes:
        image: The (H, W) uint8 working image.
        region: Its ROI.
        tile_statistics: None if the frame has too many candidates or too much noise for the damage
            search.
        is_in_domain: Whether the surface is in the applicability domain of all the recipe's models.
    """

    image: GrayImage
    region: Region
    tile_statistics: TileStatistics | None = None
    is_in_domain: bool = True


class Finder:
    """The base class of components that propose defects, and optionally label them.

    A subclass only has to implement `find`. A finder is instantiated in several processes, so slow
    initialization belongs in `load`. The built-in finders override `extract_batch` and
    `merge_candidates` instead of `find`, which divides their work between two pipeline stages.

    Args:
        recipe: The recipe that uses this finder.
        choice: This finder's entry in the recipe's `finders`.

    Attributes:
        classes: The labels that it assigns to its own detections, if any.
        settings: The `settings` of its entry in the recipe. Each value is a string.
        gap_px: The maximum gap, in working pixels, across which fragments of one defect in adjacent
            frames are merged.
        parameter_groups: The groups of `core.parameters` that a built-in finder uses. A plugin has
            none, and the upper-case numeric constants of its module are hashed instead.
        can_use_gpu: Whether `load` can place a network on a GPU.
        benefits_from_gpu: Whether that network accounts for most of its computation.
        emits_unclassified: Whether it may leave detections without a class.
        inspects_outline: Whether it can detect notches in the metal's outline. If no finder can,
            `damage` does.
        needs_damage_search: Whether `damage` runs after it by default.
        merges_labeled_fragments: Whether its detections of one class are also merged within a
            frame, after a classifier has labeled them.
    """

    classes: tuple[str, ...] = ()
    parameter_groups: tuple[str, ...] = ()
    can_use_gpu = benefits_from_gpu = False
    emits_unclassified = True
    inspects_outline = False
    needs_damage_search = True
    merges_labeled_fragments = False

    def __init__(self, recipe: Recipe, choice: FinderSettings) -> None:
        self.recipe = recipe
        self.settings: Mapping[str, str] = choice.settings
        self.gap_px = recipe.adaptive.gap_px

    def load(self, device: Device) -> str | None:
        """Load models or other slow resources. Called once per process that runs the finder.

        Args:
            device: "cpu", "gpu" or "auto".

        Returns:
            A description of the device in use, or None if there is nothing to report.
        """
        return None

    def find(self, gray: GrayImage, region: Region) -> Finds:
        """Detect the defects in one frame.

        Args:
            gray: The read-only (H, W) uint8 working image: the frame, downscaled by the recipe's
                `shrink`.
            region: The ROI. `region.mask(gray.shape)` is 1 on the metal to inspect.

        Returns:
            `Finds.of(boxes, strength)`. A box is x0, y0, x1, y1 in pixels of `gray`. `strength` is
            the anomaly score, normalized so that 1 is a barely detectable defect.
        """
        raise NotImplementedError

    def extract_candidates(self, image: GrayImage, region: Region) -> Extraction:
        """Run the extract stage on the working image `image`, within the ROI `region`.

        This implementation calls `find`, clips the boxes to the image, and keeps the recipe's
        `max_regions` strongest.

        Returns:
            The input of `merge_candidates`, with the candidate count before truncation.

        Raises:
            TypeError: `find` did not return `Finds`.
            ValueError: A box is empty or outside the image, or a label is not in `classes`.
        """
        method_name, finds = f"{type(self).__name__}.find", self.find(image, region)
        if not isinstance(finds, Finds):
            raise TypeError(
                f"{method_name} must return millscan.Finds.of(boxes), and Finds.of([]) for none"
            )
        finds.xyxy = finds.xyxy.clip(0, image.shape[::-1] * 2).astype(np.int32)
        if (finds.xyxy[:, 2:] <= finds.xyxy[:, :2]).any():
            raise ValueError(
                f"{method_name} gave a box that is empty or outside the image. "
                "Give x0, y0, x1, y1 in pixels"
            )
        if undeclared := set(finds.labels) - {*self.classes, UNCLASSIFIED_LABEL, UNKNOWN_LABEL}:
            raise ValueError(
                f"{method_name} gave the label {undeclared.pop()!r}, which is not in its `classes`"
            )
        count, max_count = len(finds), self.recipe.max_regions
        top_indices = np.argsort(-finds.strength, kind="stable")[:max_count]
        return Extraction(finds.filter_rows(top_indices) if count > max_count else finds, count)

    def extract_batch(
        self, images: Sequence[GrayImage], regions: Sequence[Region]
    ) -> list[Extraction]:
        """Run the extract stage on a batch, and return one `Extraction` per frame.

        Args:
            images: (H, W) uint8 working images, from any cameras and of any sizes.
            regions: The ROI of each image.
        """
        return list(map(self.extract_candidates, images, regions, strict=True))

    def merge_candidates(
        self, extraction: Extraction, context: MergeContext, earlier_finds: Finds | None
    ) -> Finds | None:
        """Run the merge stage on one frame, which turns candidates into detections.

        Args:
            extraction: This finder's output from the extract stage.
            context: The frame's image, ROI and statistics.
            earlier_finds: The detections of the preceding finders, if any.

        Returns:
            The detections that do not duplicate `earlier_finds`. None is equivalent to zero rows.
        """
        return extraction.payload and drop_redundant_finds(extraction.payload, earlier_finds)

    def find_inner_candidates(self, outer_boxes: BoxArray, extraction: Extraction) -> Finds | None:
        """Return the small candidates that were merged into large boxes, or None if there are none.

        A classifier examines them if it dismisses the enclosing box.

        Args:
            outer_boxes: (N, 4) boxes from `merge_candidates`, in working pixels.
            extraction: This finder's output from the extract stage, for the same frame.
        """
        return None

    def get_min_thresholds(self) -> dict[str, float]:
        """Return the minimum value of each threshold that calibration may set, by name."""
        return {}

    def apply_thresholds(self, recipe: Recipe, values: dict[str, float]) -> Recipe:
        """Return `recipe` with its thresholds set to `values`, keyed like `get_min_thresholds`."""
        return recipe

    def get_threshold_scores(self, finds: Finds) -> NDArray[Any]:
        """Return the (N, T) scores of `finds`, one column per key of `get_min_thresholds`.

        Each score is on the scale of its threshold.
        """
        raise NotImplementedError


class NetworkFinder(Finder):
    """A finder whose proposals come from a trained model, which its entry in a recipe may specify.

    Attributes:
        model_metadata: The metadata of that model.
        applicability_domain: The range of its training data, if the finder uses one.
        min_ranking_score: The lowest `detect.min_score` that does not change its boxes' shapes.
    """

    model_metadata: ModelMetadata
    applicability_domain: ApplicabilityDomain | None = None
    min_ranking_score = 0.0
    can_use_gpu = True


class ScoreMapFinder(NetworkFinder):
    """A network finder that scores every cell, so that a memory bank can add its novelty score.

    Attributes:
        has_memory_bank: Whether `add_novelty` must run between `extract_batch` and
            `merge_candidates`.
    """

    has_memory_bank = False

    def load_memory_bank(self, device: Device, thread_count: int) -> str:
        """Load the memory bank that `add_novelty` needs, and return a description of its device.

        Args:
            device: "cpu", "gpu" or "auto".
            thread_count: The number of threads for inference on the CPU.
        """
        raise NotImplementedError

    def add_novelty(self, extraction: Extraction, image: GrayImage) -> Extraction:
        """Return `extraction` with the novelty map of the working image `image` added."""
        raise NotImplementedError

    def compute_score_map(self, extraction: Extraction) -> FloatArray | None:
        """Return a score per cell, which is 1 at the threshold. None if `extraction` is empty."""
        raise NotImplementedError


def drop_redundant_finds(finds: Finds, earlier_finds: Finds | None) -> Finds:
    """Return the rows of `finds` that neither duplicate nor lie within an earlier detection.

    Args:
        finds: One finder's detections.
        earlier_finds: The detections of the preceding finders, if any. A dismissed one suppresses only
            its duplicates, because a harmless stain may contain a pit.
    """
    if not earlier_finds:
        return finds
    is_redundant = is_duplicate_box(finds.xyxy, earlier_finds.xyxy[~earlier_finds.dismissed])
    is_redundant |= (
        compute_iou(finds.xyxy, earlier_finds.xyxy).max(axis=1, initial=0) > _DUPLICATE_IOU
    )
    return finds.filter_rows(~is_redundant)


def select_inner_finds(
    outer_boxes: BoxArray, candidates: NDArray[Any], strengths: NDArray[Any]
) -> Finds | None:
    """Select the first few small candidates inside each box, for `Finder.find_inner_candidates`.

    Args:
        outer_boxes: (M, 4) enclosing boxes, in working pixels.
        candidates: N rows that begin x0, y0, x1, y1, in order of priority.
        strengths: The (N,) anomaly scores of the candidates.

    Returns:
        The selected candidates with `is_nested` set, or None if there are none.
    """
    areas = compute_box_areas(candidates)
    is_inside = (compute_intersection_areas(outer_boxes, candidates) >= 0.8 * areas) & (
        areas <= _MAX_NESTED_AREA_FRACTION * compute_box_areas(outer_boxes)[:, None]
    )
    selected_indices = np.flatnonzero(
        (is_inside & (is_inside.cumsum(axis=1) <= _MAX_NESTED_PER_BOX)).any(axis=0)
    )
    if not len(selected_indices):
        return None
    nested_finds = Finds.of(candidates[selected_indices, :4], strengths[selected_indices])
    nested_finds.is_nested[:] = True
    return nested_finds
