"""The segmentation network, and the detections that are traced from its output.

The finder `learnt` and the network fusion of `adaptive` (`second_opinion`) both use it, each with
its own fusion rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from millscan.config.site import Device
from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.finds import Finds
from millscan.finders.segmentation.inference import MASKED_LOGIT, predict_defect_logits
from millscan.finders.segmentation.outlines import ScoreMaps, extract_outlined_finds
from millscan.images.region import Region
from millscan.models.loading import load_dense_network
from millscan.models.metadata import LearntMetadata
from millscan.models.network import DenseNetwork


def mask_logits(logits: FloatArray, region: Region, dilation_cells: int) -> FloatArray:
    """Return `logits` inside `region` dilated by `dilation_cells`, and `MASKED_LOGIT` elsewhere."""
    kernel = np.ones((2 * dilation_cells + 1,) * 2, np.uint8)
    mask = cv2.dilate(region.cell_mask, kernel) if dilation_cells else region.cell_mask
    return np.where(mask, logits, np.float32(MASKED_LOGIT))


@dataclass(slots=True, eq=False)
class SegmentationModel:
    """A segmentation network with the settings that turn its logits into detections.

    Attributes:
        directory: The model directory.
        metadata: The content of its `model.json`.
        min_strength: The minimum anomaly score of a detection.
        gap_px: Fragments within this many working pixels of each other are one detection.
        get_dilation_cells: Returns how many cells beyond an ROI are inspected.
    """

    directory: Path
    metadata: LearntMetadata
    min_strength: float
    gap_px: float
    get_dilation_cells: Callable[[Region], int]
    _network: DenseNetwork = field(init=False)

    def load(self, device: Device) -> str:
        """Load the network on `device`, and return a description of the device in use."""
        self._network = load_dense_network(self.directory, device)
        return self._network.device

    def predict_logits(
        self, images: Sequence[GrayImage], regions: Sequence[Region]
    ) -> list[FloatArray]:
        """Return a map with one defect logit per cell for each image. Call `load` first.

        Args:
            images: (H, W) uint8 working images.
            regions: The ROI of each image. Cells outside the dilated ROI are `MASKED_LOGIT`.
        """
        return [
            mask_logits(logits, region, self.get_dilation_cells(region))
            for logits, region in zip(
                predict_defect_logits(images, self._network), regions, strict=True
            )
        ]

    def trace_detections(self, score_maps: ScoreMaps, image_shape: tuple[int, ...]) -> Finds:
        """Return the outlined detections in `score_maps`, for a working image of `image_shape`."""
        return extract_outlined_finds(
            score_maps, self.metadata, self.min_strength, self.gap_px, image_shape
        )
