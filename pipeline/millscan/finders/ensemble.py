"""The ensemble of a recipe's finders and classifier, through which other packages use finders."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from millscan.config.grading import GradingSettings
from millscan.config.recipe import (
    DamageSettings,
    DetectSettings,
    LearntSettings,
    Recipe,
)
from millscan.config.site import Device
from millscan.core.arrays import GrayImage
from millscan.core.errors import ConfigError
from millscan.core.finds import (
    GROSS_DAMAGE_DOUBT,
    UNCLASSIFIED_LABEL,
    UNKNOWN_LABEL,
    Extraction,
    Finds,
)
from millscan.core.parameters import declare_parameter
from millscan.finders.base import Finder, MergeContext, NetworkFinder, ScoreMapFinder
from millscan.finders.factory import create_finders
from millscan.finders.postprocessing.applicability_domain import compute_box_features
from millscan.finders.postprocessing.classifier import CropClassifier
from millscan.finders.postprocessing.measurement import measure_finds
from millscan.images.crops import encode_thumbnail, extract_crops
from millscan.images.draw import to_heatmap
from millscan.images.region import find_region
from millscan.images.spans import compute_edge_distances
from millscan.images.tile_statistics import TileStatistics
from millscan.models.metadata import ClassifierMetadata, ExternalOnnxMetadata, apply_recipe_classes
from millscan.models.model_directory import read_model_metadata

# The minimum area, in working pixels, of a box that is searched for nested candidates.
_MIN_OUTER_BOX_AREA_PX = declare_parameter("ensemble.min_outer_box_area_px", 40 * 40)
# The threshold of the finder `learnt` in a ranking recipe.
_MIN_RANKING_STRENGTH = declare_parameter("ensemble.min_ranking_strength", 0.5)


class FinderEnsemble:
    """The finders and the optional classifier of one recipe.

    The constructor reads the models' metadata, but loads no network.

    Args:
        recipe: The recipe that specifies them.

    Attributes:
        finders: The finders, in the order in which they run.
        classifier: None unless the recipe's `model` is a classifier.
        models_metadata: The metadata of each network finder's model, then the classifier's.
        classes: The classes of all models and finders, without duplicates.
        harmless_classes: The classes that any model dismisses.
        labels: All labels that a detection can have.
        gap_px: The maximum gap, in working pixels, across which fragments of one defect in adjacent
            frames are merged.
        fragment_gap_px: The maximum gap for labeled fragments within one frame. None if those are
            not merged.
        memory_bank_finders: The finders that have a memory bank, by their index in `finders`.

    Raises:
        ConfigError: The recipe's finders, models and grading rules are incompatible.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.classifier = recipe, None
        metadata = read_model_metadata(recipe.model) if recipe.model else None
        if isinstance(metadata, ClassifierMetadata) and recipe.model:
            self.classifier = CropClassifier(
                recipe.model, apply_recipe_classes(metadata, recipe), recipe.classify
            )
        self.finders = create_finders(recipe, metadata)
        self._network_finders = [
            finder for finder in self.finders if isinstance(finder, NetworkFinder)
        ]
        predictors: list[NetworkFinder | CropClassifier] = [*self._network_finders]
        predictors += [self.classifier] if self.classifier else []
        self.models_metadata = [predictor.model_metadata for predictor in predictors]
        self._applicability_domains = [
            predictor.applicability_domain
            for predictor in predictors
            if predictor.applicability_domain
        ]
        self.classes = list(
            dict.fromkeys(
                chain(
                    *(model.supervised_classes for model in self.models_metadata),
                    *(finder.classes for finder in self.finders),
                )
            )
        )
        self.harmless_classes = list(
            dict.fromkeys(name for model in self.models_metadata for name in model.harmless)
        )
        self.gap_px = max(finder.gap_px for finder in self.finders)
        self.fragment_gap_px = (
            self.gap_px / 2
            if any(finder.merges_labeled_fragments for finder in self.finders)
            else None
        )
        self.memory_bank_finders = {
            index: finder
            for index, finder in enumerate(self.finders)
            if isinstance(finder, ScoreMapFinder) and finder.has_memory_bank
        }
        self.labels = [*self.classes, UNKNOWN_LABEL] if self.classes else []
        is_always_labeled = not any(finder.emits_unclassified for finder in self.finders)
        if not self.classes or not (self.classifier or is_always_labeled):
            self.labels.append(UNCLASSIFIED_LABEL)
        check_rule_classes(recipe, self.labels)
        if recipe.detect.tile_px and not any(
            isinstance(model, ExternalOnnxMetadata) for model in self.models_metadata
        ):
            raise ConfigError(
                f"Recipe {recipe.name}: `detect.tile_px` applies only to an external ONNX model. "
                "Remove it, or set `model` to an ONNX file."
            )

    def select_gpu_stages(self, device: Device) -> set[str]:
        """Return which of the stages "extract" and "classify" use a GPU, on any engine.

        A mostly CPU-bound finder is faster in a pool of CPU workers, so it is assigned a GPU only
        if `device` is "gpu" and no other stage would use one.
        """
        uses_gpu_by_stage = {
            "extract": any(finder.benefits_from_gpu for finder in self.finders),
            "classify": bool(self.classifier or self.memory_bank_finders),
        }
        if device == "gpu" and not any(uses_gpu_by_stage.values()):
            uses_gpu_by_stage["extract"] = any(finder.can_use_gpu for finder in self.finders)
        return {
            stage for stage, uses_gpu in uses_gpu_by_stage.items() if uses_gpu and device != "cpu"
        }

    def is_surface_in_domain(self, tile_statistics: TileStatistics) -> bool:
        """Return whether a frame's `tile_statistics` are in every model's applicability domain."""
        return all(
            domain.is_surface_in_domain(tile_statistics) for domain in self._applicability_domains
        )

    def create_ranking_recipe(self, min_score: float) -> Recipe | None:
        """Return a low-threshold copy of the recipe, whose detections can be ranked by score.

        The copy lists only the network finders, and has no grading rules.

        Args:
            min_score: The confidence threshold. It is raised to the highest `min_ranking_score` of
                the finders.

        Returns:
            The copy, or None if the recipe has no network finder.
        """
        if not self._network_finders:
            return None
        listed_finders = zip(self.recipe.finders or (), self.finders, strict=False)
        network_entries = tuple(
            entry for entry, finder in listed_finders if isinstance(finder, NetworkFinder)
        )
        min_score = max(min_score, *(finder.min_ranking_score for finder in self._network_finders))
        updates: dict[str, Any] = {
            "detect": DetectSettings(min_score=min_score, tile_px=self.recipe.detect.tile_px),
            "finders": network_entries or None,
        }
        updates["learnt"] = LearntSettings(min_strength=_MIN_RANKING_STRENGTH)
        return self.recipe.model_copy(update=updates | {"grading": GradingSettings()})

    def describe_overload(
        self, candidate_count: int, *, is_output_full: bool = False
    ) -> str | None:
        """Return why a finder's result is incomplete, as a frame's `detail`. None if it is not.

        Args:
            candidate_count: The finder's number of candidates or detections in the frame.
            is_output_full: Whether the fixed-size output of the finder's network was full.
        """
        if candidate_count > (max_regions := self.recipe.max_regions):
            return (
                f"more than {max_regions} marked regions, of which the strongest were examined. "
                "Check the light and the camera, or raise max_regions"
            )
        if is_output_full:
            return (
                "the detector's output is full of boxes above the threshold, so some may be "
                "missing. Export the model with a higher max_det, or raise detect.min_score"
            )
        return None

    def merge_extractions(
        self, extractions: list[Extraction], context: MergeContext
    ) -> tuple[Finds | None, int]:
        """Run the merge stage of every finder on one frame, and combine the results.

        Args:
            extractions: The output of the extract stage, one per finder in the order of `finders`.
            context: The frame's image, ROI and statistics.

        Returns:
            The detections, with the thumbnails, sizes, edge distances and classifier crops that
            later stages need, or None if there are none. Then the highest detection count of any
            finder, before each was limited to the `max_regions` with the highest scores.
        """
        finds, nested_finds, max_count = None, [], 0
        for finder, extraction in zip(self.finders, extractions, strict=True):
            if new_finds := finder.merge_candidates(extraction, context, finds):
                max_count = max(max_count, len(new_finds))
                if len(new_finds) > self.recipe.max_regions:
                    order = np.argsort(-new_finds.scores, kind="stable")
                    new_finds = new_finds.filter_rows(np.sort(order[: self.recipe.max_regions]))
                if self.classifier:
                    nested_finds += self._prepare_for_classifier(
                        new_finds, finder, extraction, context
                    )
                finds = finds + new_finds if finds else new_finds
        if not finds:
            return None, max_count
        if (is_damage := finds.doubts == GROSS_DAMAGE_DOUBT).any():
            finds.labels[is_damage] = UNKNOWN_LABEL if self.classes else UNCLASSIFIED_LABEL
            finds.doubts[is_damage] = GROSS_DAMAGE_DOUBT if self.models_metadata else None
            finds = finds.filter_rows(
                ~finds.is_nested | bool(self.classifier and self.classifier.can_dismiss)
            )
        # Most of `nested_finds` are discarded, so their thumbnails are encoded later, from crops.
        finds.thumbnails[:] = [encode_thumbnail(context.image, box) for box in finds.xyxy.tolist()]
        finds = sum(nested_finds, finds)
        measure_finds(finds, context.image, context.region)
        finds.edge_distance_px[:] = compute_edge_distances(
            context.region, finds.measured_xyxy, self.recipe.shrink
        )
        if self.classifier:
            finds.crops = extract_crops(
                context.image, finds.xyxy, self.classifier.model_metadata.crop
            )
        return finds, max_count

    def compute_heatmap(self, extractions: list[Extraction]) -> GrayImage | None:
        """Return the first available score map as a coarse heatmap for drawing, or None.

        Args:
            extractions: The output of the extract stage, one per finder in the order of `finders`.
        """
        for finder, extraction in zip(self.finders, extractions, strict=True):
            if (
                isinstance(finder, ScoreMapFinder)
                and (score_map := finder.compute_score_map(extraction)) is not None
            ):
                return to_heatmap(score_map)
        return None

    def _prepare_for_classifier(
        self, finds: Finds, finder: Finder, extraction: Extraction, context: MergeContext
    ) -> list[Finds]:
        """Set `finds.box_features`, and return the candidates nested in large, dismissible boxes.

        The list has at most one element.
        """
        assert self.classifier is not None
        finds.box_features = compute_box_features(context.image, finds.xyxy, context.region)
        is_outer = finds.box_features[:, 0] * finds.box_features[:, 1] >= _MIN_OUTER_BOX_AREA_PX
        if not (self.classifier.can_dismiss and context.is_in_domain and is_outer.any()):
            return []
        is_outer &= self.classifier.applicability_domain.is_within_any_class(
            self.classifier.model_metadata.harmless, finds.box_features
        )
        if not (
            is_outer.any()
            and (nested_finds := finder.find_inner_candidates(finds.xyxy[is_outer], extraction))
        ):
            return []
        nested_finds.box_features = compute_box_features(
            context.image, nested_finds.xyxy, context.region
        )
        return [nested_finds]


def find_candidates(image: GrayImage, recipe: Recipe) -> Finds:
    """Return the proposals in one image, as training data for a classifier.

    Args:
        image: An (H, W) uint8 working image.
        recipe: The finders of `recipe.to_candidate_recipe()` run on the CPU, except for `damage`.
    """
    candidate_recipe = recipe.to_candidate_recipe().model_copy(
        update={"damage": DamageSettings(enabled=False)}
    )
    region, finds = find_region(image, recipe.region), Finds.of([])
    context = MergeContext(image, region)
    for finder in FinderEnsemble(candidate_recipe).finders if region.metal_fraction else ():
        finder.load("cpu")
        [extraction] = finder.extract_batch([image], [region])
        finds += finder.merge_candidates(extraction, context, finds) or Finds.of([])
    return finds


def check_rule_classes(recipe: Recipe, labels: Sequence[str]) -> None:
    """Raise `ConfigError` if a grading rule of `recipe` refers to a class not in `labels`."""
    for rule in recipe.grading.rules:
        if unknown_classes := set(rule.classes or ()) - set(labels):
            raise ConfigError(
                f"Recipe {recipe.name}, grading.rules: {rule.name!r} names "
                f"{', '.join(sorted(unknown_classes))}, but the only possible labels are "
                f"{', '.join(labels)}. Change the rule, choose another model, or add the class to "
                "your finder's `classes`."
            )
