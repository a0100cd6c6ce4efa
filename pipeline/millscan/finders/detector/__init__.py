"""The finder `detector`: a native or external network that both locates and labels defects."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from millscan.config.recipe import FinderSettings, Recipe
from millscan.config.site import Device
from millscan.core.arrays import GrayImage
from millscan.core.errors import ConfigError
from millscan.core.finds import UNKNOWN_LABEL, Extraction, Finds
from millscan.core.parameters import declare_parameter
from millscan.finders.base import MergeContext, NetworkFinder, drop_redundant_finds
from millscan.finders.detector.backend import DetectorBackend
from millscan.finders.detector.boxes import Detections
from millscan.finders.detector.inference import NativeDetectorBackend
from millscan.finders.postprocessing.applicability_domain import (
    ApplicabilityDomain,
    compute_box_features,
    flag_out_of_domain_finds,
    read_applicability_domain,
)
from millscan.images.region import Region
from millscan.images.spans import is_on_metal
from millscan.models.metadata import DetectorMetadata, ExternalOnnxMetadata, apply_recipe_classes
from millscan.models.model_directory import read_model_metadata

# The lowest `detect.min_score` that calibration may select.
_MIN_CALIBRATED_SCORE = declare_parameter("detector.min_calibrated_score", 0.1)


def read_detector_metadata(model_path: Path | None) -> DetectorMetadata | None:
    """Return the metadata of the model at `model_path`. None if that is None or not a detector."""
    metadata = model_path and read_model_metadata(model_path)
    return metadata if isinstance(metadata, DetectorMetadata) else None


def _create_backend(
    model_path: Path, metadata: DetectorMetadata, recipe: Recipe
) -> DetectorBackend:
    """Create the native backend, or for external ONNX, the anomaly map or box backend."""
    if not isinstance(metadata, ExternalOnnxMetadata):
        return NativeDetectorBackend(model_path)
    from millscan.finders.detector.external_onnx import (
        ExternalAnomalyMapBackend,
        ExternalBoxBackend,
    )

    backend_class = ExternalAnomalyMapBackend if metadata.arch == "map" else ExternalBoxBackend
    return backend_class(model_path, metadata, recipe.detect.tile_px)


class DetectorFinder(NetworkFinder):
    """A finder that runs a detector trained by millscan, or an external ONNX model.

    Args:
        recipe: Its `detect.min_score`, if set, overrides the model's confidence threshold.
        choice: This finder's entry. Its `model`, if set, is used instead of the recipe's, and the
            recipe's `classify` settings then do not apply to it.

    Raises:
        ConfigError: There is no model, it is not a detector, or its classes conflict with the
            recipe's `classify` settings.
    """

    model_metadata: DetectorMetadata
    applicability_domain: ApplicabilityDomain

    def __init__(self, recipe: Recipe, choice: FinderSettings) -> None:
        super().__init__(recipe, choice)
        model_path = choice.model or recipe.model
        if not (model_path and (metadata := read_detector_metadata(model_path))):
            raise ConfigError(
                f"Recipe {recipe.name}: the finder `detector` needs a detector as `model`."
            )
        self.model_metadata = metadata if choice.model else apply_recipe_classes(metadata, recipe)
        self.applicability_domain = read_applicability_domain(
            model_path, self.model_metadata.harmless
        )
        self._backend = _create_backend(model_path, metadata, recipe)
        self.parameter_groups = self._backend.parameter_groups
        self.emits_unclassified = not self.model_metadata.supervised_classes
        self.benefits_from_gpu = self._backend.benefits_from_gpu
        self.min_ranking_score = self._backend.min_ranking_score
        self._min_score = recipe.detect.min_score or metadata.min_score

    def load(self, device: Device) -> str:
        """Load the backend's network, and return a description of the device in use."""
        return self._backend.load(device)

    def extract_batch(
        self, images: Sequence[GrayImage], regions: Sequence[Region]
    ) -> list[Extraction]:
        """Run the detector, keeping at most `max_regions + 1` detections per image."""
        # One more than the limit, so that the count shows when the limit is exceeded.
        max_count = self.recipe.max_regions + 1
        detections = self._backend.detect_batch(images, regions, self._min_score, max_count)
        return list(map(self._to_extraction, detections, regions, strict=True))

    def _to_extraction(self, detections: Detections, region: Region) -> Extraction:
        """Drop the detections off the metal, label the others, and dismiss the harmless classes."""
        xyxy, scores, classes, is_output_full = detections
        keep_mask = is_on_metal(region, xyxy)
        finds = Finds.of(xyxy[keep_mask], np.nan)
        finds.labels, finds.scores = (
            np.array(self.model_metadata.classes, object)[classes[keep_mask]],
            scores[keep_mask],
        )
        finds.dismissed[:] = [label in self.model_metadata.harmless for label in finds.labels]
        return Extraction(finds, len(xyxy), is_output_full)

    def merge_candidates(
        self, extraction: Extraction, context: MergeContext, earlier_finds: Finds | None
    ) -> Finds:
        """Add box features, flag out-of-domain detections, and drop redundant ones."""
        finds = extraction.payload or Finds.of([])
        finds.box_features = compute_box_features(context.image, finds.xyxy, context.region)
        flag_out_of_domain_finds(
            finds, self.applicability_domain, UNKNOWN_LABEL, is_in_domain=context.is_in_domain
        )
        return drop_redundant_finds(finds, earlier_finds)

    def get_min_thresholds(self) -> dict[str, float]:
        """Return the minimum calibrated score under the key "detector"."""
        return {"detector": max(_MIN_CALIBRATED_SCORE, self.min_ranking_score)}

    def apply_thresholds(self, recipe: Recipe, values: dict[str, float]) -> Recipe:
        """Copy `recipe` with `detect.min_score` set to `values["detector"]`, at most 0.999."""
        settings = recipe.detect.model_copy(update={"min_score": min(values["detector"], 0.999)})
        return recipe.model_copy(update={"detect": settings})

    def get_threshold_scores(self, finds: Finds) -> NDArray[Any]:
        """Return the (N, 1) confidences of `finds`, with 0 for the detections of other finders."""
        return (finds.scores * np.isnan(finds.strength))[:, None]


FINDER = DetectorFinder
