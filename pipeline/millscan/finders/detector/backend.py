"""The interface between the finder `detector` and the types of network that it runs."""

from collections.abc import Sequence
from typing import Protocol

from millscan.config.site import Device
from millscan.core.arrays import GrayImage
from millscan.finders.detector.boxes import Detections
from millscan.images.region import Region


class DetectorBackend(Protocol):
    """The inference code for one type of detection network.

    Attributes:
        parameter_groups: The groups of `core.parameters` that it uses.
        benefits_from_gpu: Whether it is faster on a GPU.
        min_ranking_score: The lowest score threshold that does not change its boxes' shapes.
    """

    parameter_groups: tuple[str, ...]
    benefits_from_gpu: bool
    min_ranking_score: float

    def load(self, device: Device) -> str:
        """Load the network on `device`, and return a description of the device in use."""
        ...

    def detect_batch(
        self,
        images: Sequence[GrayImage],
        regions: Sequence[Region],
        min_score: float,
        max_count: int,
    ) -> list[Detections]:
        """Return the detections in each image, by descending score.

        Args:
            images: (H, W) uint8 working images of any size.
            regions: The ROI of each image. A backend may ignore them.
            min_score: The score threshold, between 0 and 1.
            max_count: The limit on the number of detections per image.

        Raises:
            FloatingPointError: The network's output contains NaN or infinity.
        """
        ...
