"""The finder `learnt`: a small segmentation network, combined with an optional memory bank.

The network gives a defect logit for each cell. The memory bank uses a large pretrained encoder to
score how far a few suspect crops are from all defect-free metal. The two fail on different inputs,
so their normalized scores are summed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.config.recipe import FinderSettings, LearntSettings, Recipe
from millscan.config.site import Device
from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.errors import ConfigError
from millscan.core.finds import Extraction, Finds
from millscan.core.parameters import declare_parameter
from millscan.finders.base import MergeContext, ScoreMapFinder, drop_redundant_finds
from millscan.finders.postprocessing.memory_bank import PatchMemoryBank
from millscan.finders.segmentation import SegmentationModel
from millscan.finders.segmentation.outlines import ScoreMaps, compute_strength_map
from millscan.images.cells import CELL_PX
from millscan.images.region import Region
from millscan.models.metadata import LearntMetadata
from millscan.models.model_directory import read_model_metadata

# The lowest `learnt.min_strength` that calibration may select.
MIN_CALIBRATED_STRENGTH = declare_parameter("learnt.min_calibrated_strength", 1.0)


def compute_margin_cells(recipe: Recipe) -> int:
    """Return the dilation, in cells, that extends the ROI of `recipe` to the metal's edge.

    It is 0 if `recipe.adaptive.edges` is disabled.
    """
    return -(-recipe.region.margin_px // CELL_PX) + 1 if recipe.adaptive.edges else 0


class LearntFinder(ScoreMapFinder):
    """An anomaly detector that runs a model from `millscan calibrate`.

    Args:
        recipe: Its `learnt.min_strength`, if set, overrides the model's threshold.
        choice: This finder's entry. Its `model`, if set, is used instead of the recipe's.

    Raises:
        ConfigError: There is no model, or it is of another type.
    """

    parameter_groups = ("learnt", "segmentation", "novelty")
    model_metadata: LearntMetadata
    benefits_from_gpu = True

    def __init__(self, recipe: Recipe, choice: FinderSettings) -> None:
        super().__init__(recipe, choice)
        model_directory = choice.model or recipe.model
        if not (
            model_directory
            and isinstance(metadata := read_model_metadata(model_directory), LearntMetadata)
        ):
            raise ConfigError(
                f"Recipe {recipe.name}: the finder `learnt` needs a model from `millscan calibrate`."
            )
        self.model_metadata, self._model_directory, self.has_memory_bank = (
            metadata,
            model_directory,
            metadata.novelty is not None,
        )
        self._min_strength = recipe.learnt.min_strength or metadata.min_strength
        self._segmentation = SegmentationModel(
            model_directory,
            metadata,
            self._min_strength,
            self.gap_px,
            lambda _: compute_margin_cells(recipe),
        )

    def load(self, device: Device) -> str:
        """Load the segmentation network, and return a description of the device in use."""
        return self._segmentation.load(device)

    def load_memory_bank(self, device: Device, thread_count: int) -> str:
        """Load the patch memory bank for `add_novelty`, and return the device in use."""
        self._memory_bank = PatchMemoryBank.load(self._model_directory, device, thread_count)
        return self._memory_bank.device

    def extract_batch(
        self, images: Sequence[GrayImage], regions: Sequence[Region]
    ) -> list[Extraction]:
        """Return one extraction per image, with its segmentation logits and no novelty map."""
        logit_maps = self._segmentation.predict_logits(images, regions)
        return [Extraction(ScoreMaps(logits)) for logits in logit_maps]

    def add_novelty(self, extraction: Extraction, image: GrayImage) -> Extraction:
        """Return a new extraction with the same logits and the memory bank's novelty map."""
        logits = extraction.payload.logits
        return Extraction(ScoreMaps(logits, self._memory_bank.compute_novelty_map(image, logits)))

    def merge_candidates(
        self, extraction: Extraction, context: MergeContext, earlier_finds: Finds | None
    ) -> Finds | None:
        """Trace the score maps into non-redundant detections, or return None without maps."""
        if extraction.payload is None:
            return None
        finds = self._segmentation.trace_detections(extraction.payload, context.image.shape)
        return drop_redundant_finds(finds, earlier_finds)

    def compute_score_map(self, extraction: Extraction) -> FloatArray | None:
        """Return the strength map, scaled so that 1 is the threshold, or None without maps."""
        return (
            extraction.payload
            and compute_strength_map(extraction.payload, self.model_metadata) / self._min_strength
        )

    def get_min_thresholds(self) -> dict[str, float]:
        """Return the minimum calibrated strength under the key "learnt"."""
        return {"learnt": MIN_CALIBRATED_STRENGTH}

    def apply_thresholds(self, recipe: Recipe, values: dict[str, float]) -> Recipe:
        """Copy `recipe` with new `learnt` settings, whose `min_strength` is `values["learnt"]`."""
        return recipe.model_copy(update={"learnt": LearntSettings(min_strength=values["learnt"])})

    def get_threshold_scores(self, finds: Finds) -> NDArray[Any]:
        """Return the (N, 1) strengths of `finds`, with 0 for detections that have no outline."""
        return np.where([outline is None for outline in finds.outlines], 0, finds.strength)[:, None]


FINDER = LearntFinder
