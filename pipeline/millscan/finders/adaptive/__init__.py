"""The `adaptive` finder: multi-scale detection of anomalies relative to the local texture noise."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.config.adaptive import CANDIDATE_KINDS, MinStrengthSettings
from millscan.config.recipe import FinderSettings, Recipe
from millscan.config.site import Device
from millscan.core.arrays import BoxArray, FloatArray, GrayImage
from millscan.core.finds import Extraction, Finds
from millscan.core.parameters import declare_parameter
from millscan.finders.adaptive.extract import extract_adaptive_regions
from millscan.finders.adaptive.merge import merge_regions
from millscan.finders.adaptive.network_fusion import SecondOpinion, has_second_opinion
from millscan.finders.base import Finder, MergeContext, drop_redundant_finds, select_inner_finds
from millscan.finders.columns import COLUMN_COUNT, CONTRAST, KIND_STRENGTHS_START
from millscan.images.region import Region

# Below this threshold, the noise of very clean metal would cause false positives.
_MIN_CALIBRATED_THRESHOLD = declare_parameter("adaptive.min_calibrated_threshold", 0.8)


class AdaptiveFinder(Finder):
    """A finder of spots, lines, patches, clusters and edge notches that needs no training.

    With `adaptive.second_opinion`, its detections are fused with those of the bundled segmentation
    network. The payload of its `Extraction` is the region table and the logit map (or None).
    """

    inspects_outline = merges_labeled_fragments = True

    def __init__(self, recipe: Recipe, choice: FinderSettings) -> None:
        super().__init__(recipe, choice)
        self._second_opinion = SecondOpinion() if recipe.adaptive.second_opinion else None
        self.can_use_gpu = self._second_opinion is not None
        self.parameter_groups = ("adaptive", "edges", f"tuning-{recipe.adaptive.tuning}")
        if self._second_opinion:
            self.parameter_groups += ("fusion", "segmentation")

    def load(self, device: Device) -> str | None:
        """Load the network, if any, and describe its device. Return None if `device` is "cpu"."""
        if self._second_opinion is None:
            return None
        device_description = self._second_opinion.segmentation.load(device)
        return None if device == "cpu" else device_description

    def extract_batch(
        self, images: Sequence[GrayImage], regions: Sequence[Region]
    ) -> list[Extraction]:
        """Extract each image's candidates, with second opinion logits where those apply."""
        logits_by_index: dict[int, FloatArray] = {}
        if self._second_opinion:
            indices = [
                i for i, image in enumerate(images) if has_second_opinion(image, self.recipe)
            ]
            logit_maps = self._second_opinion.segmentation.predict_logits(
                [images[i] for i in indices], [regions[i] for i in indices]
            )
            logits_by_index = dict(zip(indices, logit_maps, strict=True))
        return list(
            map(
                self._extract_frame,
                images,
                regions,
                map(logits_by_index.get, range(len(images))),
                strict=True,
            )
        )

    def _extract_frame(
        self, image: GrayImage, region: Region, logits: FloatArray | None
    ) -> Extraction:
        """Return an extraction with the payload `(regions, logits)` and the strong region count.

        `logits` is None if the image has no second opinion.
        """
        # A disc's curved edge deviates from any straight baseline, so it is left to the network.
        edges = self.recipe.adaptive.edges and not (
            logits is not None and region.compute_disc_radius()
        )
        regions, strong_count = extract_adaptive_regions(
            image, region, self.recipe, include_edges=edges
        )
        return Extraction((regions, logits), strong_count)

    def merge_candidates(
        self, extraction: Extraction, context: MergeContext, earlier_finds: Finds | None
    ) -> Finds:
        """Merge regions, fuse any second opinion, and drop what `earlier_finds` already covers."""
        regions, logits = extraction.payload or (np.empty((0, COLUMN_COUNT), np.float32), None)
        finds = Finds.of(*merge_regions(regions, context.image.shape, self.recipe.adaptive))
        if self._second_opinion and logits is not None:
            finds = self._second_opinion.fuse_detections(
                finds, logits, context.image, context.region
            )
        return drop_redundant_finds(finds, earlier_finds)

    def find_inner_candidates(self, outer_boxes: BoxArray, extraction: Extraction) -> Finds | None:
        """Select regions in `outer_boxes` that reach `min_strength`, highest contrast first."""
        regions, thresholds = (
            extraction.payload[0],
            [threshold for _, threshold in self.recipe.adaptive.min_strength],
        )
        strengths = (regions[:, KIND_STRENGTHS_START:] / thresholds).max(axis=1)
        order = np.argsort(-regions[:, CONTRAST], kind="stable")
        order = order[strengths[order] >= 1]
        return select_inner_finds(outer_boxes, regions[order], strengths[order])

    def get_min_thresholds(self) -> dict[str, float]:
        """Return the same minimum calibrated threshold for each candidate kind."""
        return dict.fromkeys(CANDIDATE_KINDS, _MIN_CALIBRATED_THRESHOLD)

    def apply_thresholds(self, recipe: Recipe, values: dict[str, float]) -> Recipe:
        """Copy `recipe` with `values` as `adaptive.min_strength`, and no second opinion."""
        # The second opinion is disabled, because these thresholds do not apply to its detections.
        updates = {"min_strength": MinStrengthSettings(**values), "second_opinion": False}
        return recipe.model_copy(update={"adaptive": recipe.adaptive.model_copy(update=updates)})

    def get_threshold_scores(self, finds: Finds) -> NDArray[Any]:
        """Return each detection's strength per candidate kind."""
        return finds.strength_by_kind


FINDER = AdaptiveFinder
