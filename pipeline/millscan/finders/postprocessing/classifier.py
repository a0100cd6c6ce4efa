"""Classification of detections from their image crops."""

from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from millscan.config.recipe import ClassifySettings
from millscan.config.site import Device
from millscan.core.boxes import is_half_covered
from millscan.core.finds import GROSS_DAMAGE_DOUBT, UNCLASSIFIED_LABEL, BoolArray, Finds
from millscan.core.parameters import declare_parameter
from millscan.finders.postprocessing.applicability_domain import (
    flag_out_of_domain_finds,
    read_applicability_domain,
)
from millscan.finders.postprocessing.label_assignment import assign_labels
from millscan.images.crops import encode_thumbnail
from millscan.models.loading import load_classifier_network
from millscan.models.metadata import ClassifierMetadata

# Part of a harmless object is easily misclassified, so a nested defect needs a high confidence.
_MIN_NESTED_SCORE = declare_parameter("ensemble.min_nested_score", 0.9)

_Batch = list[tuple[Finds, bool]]
"""For each frame: its detections, and whether its surface is in the applicability domain."""


class CropClassifier:
    """A classifier that labels detections, and dismisses the harmless ones.

    Args:
        model_directory: The directory of the classifier model.
        metadata: Its metadata, with the recipe's harmless classes applied.
        settings: The recipe's thresholds, which apply unless the model has calibrated ones.

    Attributes:
        applicability_domain: The range of the model's training data.
        can_dismiss: Whether the model has supervised classes that are harmless. If so, the
            candidates nested in a dismissed box must be classified too.
    """

    def __init__(
        self, model_directory: Path, metadata: ClassifierMetadata, settings: ClassifySettings
    ) -> None:
        self.model_directory, self.model_metadata, self._settings = (
            model_directory,
            metadata,
            settings,
        )
        self.applicability_domain = read_applicability_domain(model_directory, metadata.harmless)
        self.can_dismiss = bool(metadata.supervised_classes and metadata.harmless)

    def load(self, device: Device, thread_count: int) -> str:
        """Load the network on `device` with `thread_count` threads. Return the device's name."""
        self._network = load_classifier_network(self.model_directory, device, thread_count)
        return self._network.device

    def classify_batch(self, batch: _Batch) -> list[Finds]:
        """Label the detections of several frames. Call `load` first.

        Args:
            batch: For each frame, its detections with their `crops` and `box_features`, and whether
                its surface is in the applicability domain. It is not modified.

        Returns:
            Each frame's labeled detections, without crops. A nested detection remains only if its
            enclosing box was dismissed and it is confirmed as a defect.
        """
        # Work on copies, so that a batch which fails midway can be retried frame by frame.
        batch = [
            (finds.filter_rows(np.arange(len(finds))), is_in_domain)
            for finds, is_in_domain in batch
        ]
        self._classify_rows(batch, [~finds.is_nested for finds, _ in batch])
        # Dismissing a box does not dismiss the candidates nested in it.
        nested_masks = [_select_uncovered_nested_finds(finds) for finds, _ in batch]
        self._classify_rows(batch, nested_masks)
        return [
            _drop_unconfirmed_nested_finds(finds, row_mask)
            for (finds, _), row_mask in zip(batch, nested_masks, strict=True)
        ]

    def _classify_rows(self, batch: _Batch, row_masks: list[BoolArray]) -> None:
        """Label the rows in `row_masks` that have no label or doubt, in place, in one inference."""
        pending_masks = [
            row_mask & (finds.labels == UNCLASSIFIED_LABEL) & ~finds.doubts.astype(bool)
            if row_mask.any()
            else row_mask
            for (finds, _), row_mask in zip(batch, row_masks, strict=True)
        ]
        crops = [
            finds.crops[row_mask] for (finds, _), row_mask in zip(batch, pending_masks, strict=True)
        ]
        if not any(map(len, crops)):
            return
        assignments = assign_labels(
            *self._network(np.concatenate(crops)), self.model_metadata, self._settings
        )
        frame_ranges = pairwise(accumulate(map(len, crops), initial=0))
        for (finds, is_in_domain), row_mask, (start, end) in zip(
            batch, pending_masks, frame_ranges, strict=True
        ):
            columns = (column[start:end] for column in assignments)
            finds.labels[row_mask], finds.scores[row_mask], finds.dismissed[row_mask] = columns
            fallback_label = self.model_metadata.fallback_label
            flag_out_of_domain_finds(
                finds,
                self.applicability_domain,
                fallback_label,
                is_in_domain=is_in_domain,
                row_mask=row_mask,
            )


def _select_uncovered_nested_finds(finds: Finds) -> BoolArray:
    """Return a mask of the nested detections that no defect covers, if any box was dismissed."""
    if not (finds.is_nested.any() and finds.dismissed.any()):
        return np.zeros(len(finds), bool)
    return finds.is_nested & ~is_half_covered(
        finds.xyxy, finds.xyxy[~finds.is_nested & ~finds.dismissed]
    )


def _drop_unconfirmed_nested_finds(finds: Finds, is_examined: BoolArray) -> Finds:
    """Drop all crops, and the nested detections other than confirmed defects in `is_examined`."""
    crops, finds.crops = finds.crops, np.empty((len(finds), 0, 0), np.uint8)
    if not finds.is_nested.any():
        return finds
    is_confirmed = (
        is_examined
        & ~finds.dismissed
        & ((finds.scores >= _MIN_NESTED_SCORE) | (finds.doubts == GROSS_DAMAGE_DOUBT))
    )
    for i in np.flatnonzero(is_confirmed):
        finds.thumbnails[i] = finds.thumbnails[i] or encode_thumbnail(
            crops[i], [0, 0, *crops[i].shape]
        )
    return finds.filter_rows(~finds.is_nested | is_confirmed)
