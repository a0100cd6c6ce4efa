"""The `paper` finder: the ingot paper's MGRTS and DoG extraction, and its similar-area merge."""

import numpy as np

from millscan.config.recipe import FinderSettings, Recipe
from millscan.core.arrays import BoxArray, GrayImage
from millscan.core.boxes import compute_box_areas
from millscan.core.errors import ConfigError
from millscan.core.finds import Extraction, Finds
from millscan.finders.base import Finder, MergeContext, drop_redundant_finds, select_inner_finds
from millscan.finders.paper.extract import extract_paper_regions
from millscan.finders.paper.merge import merge_similar_regions
from millscan.images.region import Region


class PaperFinder(Finder):
    """The published method. The payload of its `Extraction` is the (N, 4) boxes of the regions."""

    parameter_groups = ("paper",)
    needs_damage_search = False  # the published method has none

    def __init__(self, recipe: Recipe, choice: FinderSettings) -> None:
        super().__init__(recipe, choice)
        self.gap_px = recipe.merge.max_distance_px / 2

    def extract_candidates(self, image: GrayImage, region: Region) -> Extraction:
        """Segment regions by MGRTS and DoG thresholding. The payload is their (N, 4) boxes."""
        return Extraction(
            *extract_paper_regions(image, region, self.recipe.extract, self.recipe.max_regions)
        )

    def merge_candidates(
        self, extraction: Extraction, context: MergeContext, earlier_finds: Finds | None
    ) -> Finds:
        """Merge similar regions, and drop those that are redundant with `earlier_finds`.

        The strength is the contrast relative to `extract.dog_threshold`.
        """
        regions = np.empty((0, 4), np.int32) if extraction.payload is None else extraction.payload
        xyxy, contrast = merge_similar_regions(context.image, regions, self.recipe.merge)
        return drop_redundant_finds(
            Finds.of(xyxy, contrast * 255 / self.recipe.extract.dog_threshold), earlier_finds
        )

    def find_inner_candidates(self, outer_boxes: BoxArray, extraction: Extraction) -> Finds | None:
        """Select from the unmerged regions inside `outer_boxes`, smallest first, at strength 1."""
        boxes = extraction.payload[np.argsort(compute_box_areas(extraction.payload), kind="stable")]
        return select_inner_finds(outer_boxes, boxes, np.ones(len(boxes)))

    def get_min_thresholds(self) -> dict[str, float]:
        """Raise `ConfigError`, because this finder cannot be calibrated."""
        raise ConfigError("The method `paper` has fixed thresholds. Calibrate another recipe.")


FINDER = PaperFinder
