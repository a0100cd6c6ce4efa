"""The steps that inspect a frame: region, extract, novelty, merge and classify."""

from collections.abc import Sequence

from millscan.config.site import Device
from millscan.core.arrays import GrayImage, to_read_only
from millscan.core.status import FrameStatus
from millscan.finders.base import MergeContext
from millscan.finders.ensemble import FinderEnsemble
from millscan.finders.postprocessing.box_merging import merge_same_class_finds
from millscan.images.frames import Frame
from millscan.images.health import is_noise, measure_health
from millscan.images.masks import exclude_column_ranges, is_within_column_ranges
from millscan.images.region import find_region
from millscan.images.spans import compute_row_spans
from millscan.images.tile_statistics import measure_tiles

_MAX_SATURATED_FRACTION = 0.9

_MIN_SUSPECT_NOISE_LEVEL = 5  # pixel-to-pixel deviation, in gray levels


ImageBatch = Sequence[GrayImage | None]
"""The working image of each frame in a batch; None for a frame that has none."""


class InspectionStep:
    """One operation on frames. A subclass implements `process_frame` or `process_batch`.

    Args:
        ensemble: The recipe's finders and classifier.
        device: The device on which to run any network.
        thread_count: The number of threads that a network may use on a CPU.

    Attributes:
        needs_pixels: Whether the step reads the working images.
        is_batched: Whether the step is faster on a batch than frame by frame.
        device: A description of the inference device, or None if the step runs no network.
    """

    needs_pixels = True
    is_batched = False
    device: str | None = None

    def __init__(self, ensemble: FinderEnsemble, device: Device, thread_count: int) -> None:
        self._ensemble, self._recipe = ensemble, ensemble.recipe

    def process_batch(self, frames: list[Frame], images: ImageBatch) -> None:
        """Set this step's fields of `frames` in place, from their working `images`."""
        for frame, image in zip(frames, images, strict=True):
            self.process_frame(frame, image)

    def process_frame(self, frame: Frame, image: GrayImage | None) -> None:
        """Set this step's fields of `frame`. `image` may be None only without `needs_pixels`."""
        raise NotImplementedError

    def _record_overload(self, frame: Frame, count: int, *, is_output_full: bool = False) -> None:
        """Mark `frame` as overloaded if `count` exceeds `max_regions`, or if `is_output_full`."""
        detail = self._ensemble.describe_overload(count, is_output_full=is_output_full)
        if detail and frame.status is not FrameStatus.OVERLOADED:
            frame.record_loss(FrameStatus.OVERLOADED, detail)


class RegionStep(InspectionStep):
    """Detection of the metal ROI, and measurement of the statistics that reveal view faults."""

    def process_frame(self, frame: Frame, image: GrayImage | None) -> None:
        """Set the frame's region, health, metal share, row spans and tile statistics.

        The status becomes NO_METAL if no span is metal, CLIPPED if the metal is saturated, or
        OVERLOADED if the image is noise.
        """
        assert frame.width and frame.height and image is not None
        region = exclude_column_ranges(
            find_region(image, self._recipe.region), frame.masked_columns
        )
        frame.health, frame.metal_share = measure_health(image, region), region.metal_fraction
        frame.spans = compute_row_spans(region, self._recipe.shrink, frame.width, frame.height)
        frame.region = region if frame.metal_share else None
        frame.tiles = measure_tiles(image, region, self._recipe.region)
        if not any(span.is_metal for span in frame.spans):
            frame.status = FrameStatus.NO_METAL
        elif frame.health and frame.health.saturation > _MAX_SATURATED_FRACTION:
            frame.record_loss(
                FrameStatus.CLIPPED, "the metal is all at full white. Shorten the exposure"
            )
            frame.metal_share = 0
        elif not frame.tiles.noise_level < _MIN_SUSPECT_NOISE_LEVEL and is_noise(image):
            frame.record_loss(
                FrameStatus.OVERLOADED,
                "the picture is noise, not a surface. Check the camera and its cable",
            )


class ExtractStep(InspectionStep):
    """Candidate extraction in the metal ROI, by each of the recipe's finders."""

    def __init__(self, ensemble: FinderEnsemble, device: Device, thread_count: int) -> None:
        super().__init__(ensemble, device, thread_count)
        self.device = next(filter(None, [finder.load(device) for finder in ensemble.finders]), None)
        self.is_batched = device != "cpu"

    def process_batch(self, frames: list[Frame], images: ImageBatch) -> None:
        """Run each finder on the frames with an ROI, set `extractions`, and mark any overload."""
        inputs = [
            (frame, to_read_only(image), frame.region)
            for frame, image in zip(frames, images, strict=True)
            if frame.region and image is not None
        ]
        if not inputs:
            return
        metal_frames, working_images, regions = zip(*inputs, strict=True)
        extractions_by_finder = [
            finder.extract_batch(working_images, regions) for finder in self._ensemble.finders
        ]
        for frame, *extractions in zip(metal_frames, *extractions_by_finder, strict=True):
            frame.extractions = extractions
            for extraction in extractions:
                self._record_overload(
                    frame, extraction.candidate_count, is_output_full=extraction.is_output_full
                )


class NoveltyStep(InspectionStep):
    """Addition of the memory banks' novelty maps to the finders' score maps."""

    def __init__(self, ensemble: FinderEnsemble, device: Device, thread_count: int) -> None:
        super().__init__(ensemble, device, thread_count)
        for finder in ensemble.memory_bank_finders.values():
            self.device = finder.load_memory_bank(device, thread_count)

    def process_frame(self, frame: Frame, image: GrayImage | None) -> None:
        """Add each memory bank finder's novelty map to its extraction, if there is a region."""
        if frame.region and image is not None:
            for index, finder in self._ensemble.memory_bank_finders.items():
                frame.extractions[index] = finder.add_novelty(frame.extractions[index], image)


class MergeStep(InspectionStep):
    """Merging of the finders' detections, and cropping, so that no later step needs the image."""

    def process_frame(self, frame: Frame, image: GrayImage | None) -> None:
        """Merge the extractions into `frame.finds`, dropping detections in masked columns.

        Also sets `is_unfamiliar` and `heatmap`, and records an overload. Always clears
        `frame.region` and `frame.extractions`.
        """
        ensemble, region, extractions = self._ensemble, frame.region, frame.extractions
        frame.region, frame.extractions = None, []
        if region and frame.tiles and image is not None:
            frame.is_unfamiliar = not ensemble.is_surface_in_domain(frame.tiles)
            tiles = None if frame.status is FrameStatus.OVERLOADED else frame.tiles
            frame.finds, max_count = ensemble.merge_extractions(
                extractions, MergeContext(image, region, tiles, not frame.is_unfamiliar)
            )
            self._record_overload(frame, max_count)
            if frame.masked_columns and frame.finds:
                frame.finds = (
                    frame.finds.filter_rows(
                        ~is_within_column_ranges(frame.finds.xyxy, frame.masked_columns)
                    )
                    or None
                )
            frame.heatmap = ensemble.compute_heatmap(extractions)


class ClassifyStep(InspectionStep):
    """Classification of the crops of a whole batch in one inference call."""

    needs_pixels = False
    is_batched = True

    def __init__(self, ensemble: FinderEnsemble, device: Device, thread_count: int) -> None:
        super().__init__(ensemble, device, thread_count)
        assert ensemble.classifier is not None
        self._classifier = ensemble.classifier
        self.device = self._classifier.load(device, thread_count)

    def process_batch(self, frames: list[Frame], images: ImageBatch) -> None:
        """Classify each frame's `finds`, then merge same-class ones if `fragment_gap_px` is set."""
        gap_px = self._ensemble.fragment_gap_px
        batch = [(frame.finds, not frame.is_unfamiliar) for frame in frames if frame.finds]
        classified_finds = [
            finds if gap_px is None or len(finds) < 2 else merge_same_class_finds(finds, gap_px)
            for finds in self._classifier.classify_batch(batch)
        ]
        for frame, finds in zip(
            [frame for frame in frames if frame.finds], classified_finds, strict=True
        ):
            frame.finds = finds
