"""A fast pass over the reference frames before training: their scale, and which ones are usable."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from millscan.config.recipe import Recipe
from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.errors import UnreadableError
from millscan.core.page import ImagePage
from millscan.core.status import FrameStatus
from millscan.engine.stages import PipelineStage
from millscan.images.cells import CELL_PX
from millscan.images.frames import Frame
from millscan.images.region import Region
from millscan.images.scale import shrink_image
from millscan.learn.calibration.frame_similarity import (
    assign_surface_ids,
    compute_frame_descriptor,
    find_two_product_clusters,
)
from millscan.learn.calibration.reference_frames import ReferenceFrameSet

# A frame with no more pixels than this is a close-up, whose defects are too small to downscale.
_MAX_UNSCALED_AREA_PX = 250_000
_MAX_SAMPLED_FRAME_COUNT = 15  # for the median frame size
_CROP_MARGIN_PX = 24  # of background around the ROI, so that the metal's edge is trained on too


@dataclass(frozen=True, slots=True, eq=False)
class ReferenceFrame:
    """A defect-free frame that passed screening.

    Attributes:
        page: The frame's location on disk.
        region: The ROI in its working image.
        surface_id: An ID that is shared by all frames of the same physical surface.
        features: (4,) medians over the metal: the gray level, then three texture deviations.
    """

    page: ImagePage
    region: Region
    surface_id: int
    features: FloatArray

    def crop_to_metal(self, working_image: GrayImage) -> GrayImage:
        """Return a copy of `working_image`, cropped to the ROI's bounding box plus a margin."""
        x, y, width, height = np.multiply(cv2.boundingRect(self.region.cell_mask), CELL_PX)
        rows, columns = (
            slice(max(start - _CROP_MARGIN_PX, 0), start + length + _CROP_MARGIN_PX)
            for start, length in ((y, height), (x, width))
        )
        return working_image[rows, columns].copy()


def choose_shrink(frames: ReferenceFrameSet) -> int:
    """Return the downscaling factor: 1 if the median size of `frames` is small, and otherwise 2."""
    pixel_counts = []
    for page in frames.usable_pages[:: len(frames.usable_pages) // _MAX_SAMPLED_FRAME_COUNT + 1]:
        try:
            pixel_counts.append(frames.read_frame(page).size)
        except UnreadableError:
            continue  # `screen_frames` reports it
    return 1 if pixel_counts and np.median(pixel_counts) <= _MAX_UNSCALED_AREA_PX else 2


def screen_frames(
    frames: ReferenceFrameSet, recipe: Recipe, report_progress: Callable[[float], None]
) -> list[ReferenceFrame]:
    """Return the frames that are readable, are not duplicates, and show inspectable metal.

    Args:
        frames: The other frames are removed from its `usable_pages` and recorded in its `problems`.
        recipe: Provides the downscaling factor and the ROI settings.
        report_progress: Called with the completed fraction.

    Raises:
        ConfigError: No frame is usable.
    """
    stage, reference_frames, descriptors = PipelineStage("region", recipe), [], []
    content_hashes: set[int] = set()
    for frame_number, page in enumerate(frames.usable_pages, 1):
        report_progress(frame_number / len(frames.usable_pages))
        try:
            source_image = frames.read_frame(page)
        except UnreadableError as error:
            frames.problems.add("Unreadable images, excluded", f"{Path(page.path).name} ({error})")
            continue
        if (content_hash := hash(source_image.tobytes())) in content_hashes:
            frames.problems.add("Duplicate frames, excluded", Path(page.path).name)
            continue
        content_hashes.add(content_hash)
        working_image = shrink_image(source_image, recipe.shrink)
        frame = Frame(
            ("", ""), 0, 0, page, width=source_image.shape[1], height=source_image.shape[0]
        )
        stage.process_frames([frame], [working_image])
        if frame.status is FrameStatus.INSPECTED and frame.region and (tiles := frame.tiles):
            tile_mask = tiles.metal_mask if tiles.metal_mask.any() else ~tiles.metal_mask
            features = np.median(tiles.features[:, tile_mask], axis=1)
            features[1:] = np.sqrt(features[1:])
            region = Region(
                frame.region.cell_mask, frame.region.edge_columns, frame.region.side_levels
            )
            reference_frames.append(ReferenceFrame(page, region, 0, features))
            descriptors.append(compute_frame_descriptor(working_image))
        else:
            frames.problems.add(
                f"Frames with status {frame.status}, excluded", Path(page.path).name
            )
    frames.set_usable_pages([frame.page for frame in reference_frames])
    surface_ids = assign_surface_ids(descriptors).tolist()
    return [
        replace(frame, surface_id=surface_id)
        for frame, surface_id in zip(reference_frames, surface_ids, strict=True)
    ]


def format_mixed_products_warning(reference_frames: list[ReferenceFrame]) -> str | None:
    """Return a warning if `reference_frames` appear to show more than one product, or else None."""
    if not (
        clusters := find_two_product_clusters(
            np.array([frame.features for frame in reference_frames])
        )
    ):
        return None
    first_summary, second_summary = (
        f"{len(indices):,} like {Path(reference_frames[indices[len(indices) // 2]].page.path).name}"
        for indices in clusters
    )
    return (
        f"These frames appear to show several products: {first_summary}, and {second_summary}. "
        "One recipe for all of them will miss more defects. Calibrate each product separately."
    )
