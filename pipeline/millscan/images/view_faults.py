"""View faults: the areas of a frame whose image quality is too poor to reveal a defect."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from millscan.config.recipe import Recipe, ViewSettings
from millscan.core.arrays import FloatArray
from millscan.core.finds import UNCLASSIFIED_LABEL, UNKNOWN_LABEL, BoolArray, Finds
from millscan.core.parameters import declare_parameter
from millscan.core.status import FrameStatus
from millscan.images.tile_statistics import (
    FEATURE_FINE_DETAIL,
    FEATURE_LEVEL,
    FEATURE_TEXTURE_Y,
    TILE_PX,
    TileStatistics,
    dilate_tile_mask,
)

# In order of precedence, for a tile that has several faults.
_FAULT_MESSAGES = {
    FrameStatus.FROZEN: "repeats an earlier picture exactly. Check the camera and its trigger",
    FrameStatus.CLIPPED: "is at full white. Shorten the exposure, or shield the glare",
    FrameStatus.BLANK: "shows no picture. Check the camera and its cable",
    FrameStatus.UNLIT: "is too dark. Check the lamp and the lens",
    FrameStatus.BLURRED: "has lost its detail. Check the focus and the lens, and for steam",
    FrameStatus.CHANGED: "is unlike the metal before it. Check the light and the metal",
}
# The minimum size of a fault, by status. For the other statuses it is one tile.
_MIN_FAULT_TILES = declare_parameter(
    "images.min_fault_tiles", {FrameStatus.UNLIT: 2, FrameStatus.BLURRED: 4, FrameStatus.FROZEN: 2}
)
# The minimum mean gray level of a tile that counts as white.
_WHITE_TILE_LEVEL = declare_parameter("images.white_tile_level", 240)
# As a fraction of the frame. A larger white surround may be glare instead of a backlight.
_MAX_WHITE_SURROUND_FRACTION = declare_parameter("images.max_white_surround_fraction", 0.4)
# Per frame. More faults of one status are merged into a single fault.
_MAX_FAULTS_PER_STATUS = declare_parameter("images.max_faults_per_status", 8)
# A larger clipped area counts as a defect only if a model has classified it with confidence.
_MAX_UNCLASSIFIED_CLIPPED_TILES = declare_parameter("images.max_unclassified_clipped_tiles", 12)
# The fraction of an area's tiles that detections must overlap for it to count as a defect.
_MIN_DEFECT_OVERLAP_FRACTION = declare_parameter("images.min_defect_overlap_fraction", 0.7)
# A defect that hides the texture differs from the surrounding level by more than this fraction.
_MIN_DEFECT_CONTRAST = declare_parameter("images.min_defect_contrast", 0.15)
# About two standard errors of each texture feature, as a fraction of the tile's noise variance. A
# lower limit cannot be tested, because sampling error alone takes some estimates down to 0.
_MIN_TESTABLE_TEXTURE_FRACTIONS = declare_parameter(
    "images.min_testable_texture_fractions", np.array([0.1, 0.15], np.float32)
)


class ViewFault(NamedTuple):
    """An area of a frame that could not be inspected because of its image quality.

    Attributes:
        status: The type of fault.
        box: x0, y0, x1, y1 in working pixels. It may extend past the right and bottom borders.
        metal_fraction: The affected fraction of the frame's metal.
    """

    status: FrameStatus
    box: tuple[int, int, int, int]
    metal_fraction: float

    @property
    def reason(self) -> str:
        """The text for this fault's row in the `gaps` table."""
        return f"{self.status}: the metal {_FAULT_MESSAGES[self.status]}"


@dataclass(frozen=True, slots=True, eq=False)
class ViewLimits:
    """The lower bounds on a camera's tile features.

    Attributes:
        min_features: The minimum of each feature. The shape is (4, 1), or (4, columns) for separate
            bounds in each column of tiles.
    """

    min_features: FloatArray

    @classmethod
    def from_settings(cls, settings: ViewSettings) -> Self:
        """Create the limits from a calibrated recipe's view `settings`."""
        deviations = (settings.min_fine_detail, settings.min_texture_along, settings.min_texture)
        return cls(np.array([settings.min_level, *np.square(deviations)], np.float32)[:, None])

    def compute_fault_masks(self, tiles: TileStatistics) -> dict[FrameStatus, BoolArray]:
        """Return masks, by status, of the metal `tiles` that are too dark or too smooth.

        The dictionary is empty if no metal tile is below a limit.
        """
        is_below_limit = tiles.features < self.min_features[:, None]
        is_below_limit &= tiles.metal_mask
        if not is_below_limit.any():
            return {}
        is_below_limit[FEATURE_TEXTURE_Y:] &= (
            self.min_features[FEATURE_TEXTURE_Y:, None]
            > _MIN_TESTABLE_TEXTURE_FRACTIONS[:, None, None] * tiles.features[FEATURE_FINE_DETAIL]
        )
        return {
            FrameStatus.UNLIT: is_below_limit[FEATURE_LEVEL],
            FrameStatus.BLURRED: is_below_limit[FEATURE_LEVEL + 1 :].any(axis=0),
        }


def collect_fault_masks(
    tiles: TileStatistics, recipe: Recipe, *, is_width_known: bool
) -> list[dict[FrameStatus, BoolArray]]:
    """Return candidate fault masks by status, from each check that needs only a single frame.

    Args:
        tiles: The frame's tile statistics, whose own `fault_masks` come first.
        recipe: Its `view` limits are checked, if it has any.
        is_width_known: Whether the metal's width is known. If not, a large white surround that the
            recipe does not declare is reported as clipped.
    """
    candidate_masks = [tiles.fault_masks]
    if recipe.view:
        candidate_masks.append(ViewLimits.from_settings(recipe.view).compute_fault_masks(tiles))
    if tiles.has_white_sides and not is_width_known:
        white_mask = tiles.features[FEATURE_LEVEL] >= _WHITE_TILE_LEVEL
        candidate_masks += (
            [{FrameStatus.CLIPPED: white_mask}]
            if white_mask.mean() > _MAX_WHITE_SURROUND_FRACTION
            else []
        )
    return candidate_masks


def find_view_faults(
    tiles: TileStatistics, finds: Finds | None, candidate_masks: list[dict[FrameStatus, BoolArray]]
) -> list[ViewFault]:
    """Group a frame's candidate tiles into view faults, sorted by descending area.

    Args:
        tiles: The frame's tile statistics.
        finds: The frame's detections. An area that a defect explains is omitted: a hole has no
            texture, but it is not a camera fault.
        candidate_masks: Tile masks by status, one dictionary per check.
    """
    masks: dict[FrameStatus, BoolArray] = {}
    for masks_by_status in candidate_masks:
        for status, mask in masks_by_status.items():
            if mask.any():
                masks[status] = masks[status] | mask if status in masks else mask
    if not masks:
        return []
    tile_count = int(np.count_nonzero(np.logical_or.reduce([tiles.metal_mask, *masks.values()])))
    faults, assigned_mask = [], np.zeros_like(tiles.metal_mask)
    for status in (status for status in _FAULT_MESSAGES if status in masks):
        label_count, label_map = cv2.connectedComponents(
            (masks[status] & ~assigned_mask).view(np.uint8)
        )
        sizes = np.bincount(np.asarray(label_map, np.int32).ravel(), minlength=label_count)
        large_labels = (
            np.flatnonzero(sizes[1:] >= min(_MIN_FAULT_TILES.get(status, 1), tile_count)) + 1
        )
        components = [
            component
            for label in large_labels
            if not _is_explained_by_defect(component := label_map == label, tiles, finds, status)
        ]
        for component in (
            components
            if len(components) <= _MAX_FAULTS_PER_STATUS
            else [np.logical_or.reduce(components)]
        ):
            # The dilation keeps partially affected tiles from being reported as a second fault.
            assigned_mask |= dilate_tile_mask(component)
            x, y, width, height = (
                TILE_PX * value for value in cv2.boundingRect(component.view(np.uint8))
            )
            fraction = np.count_nonzero(component) / tile_count
            faults.append(ViewFault(status, (x, y, x + width, y + height), float(fraction)))
    return sorted(faults, key=lambda fault: -fault.metal_fraction)


def format_view_faults(faults: list[ViewFault]) -> str:
    """Return a frame's `detail` text for the status of the first, and largest, of its `faults`."""
    fraction = sum(fault.metal_fraction for fault in faults if fault.status is faults[0].status)
    return f"{max(fraction, 0.01):.0%} of the metal {_FAULT_MESSAGES[faults[0].status]}"


def compute_defect_tile_mask(
    tiles: TileStatistics, finds: Finds | None, *, classified_only: bool = False
) -> BoolArray:
    """Return a mask of the tiles that overlap a detection's box.

    Args:
        tiles: The frame's tile statistics, which determine the mask's shape.
        finds: The frame's detections. Dismissed ones are ignored.
        classified_only: Also ignore detections that are unknown, unclassified or have a `doubt`.
    """
    defect_mask = np.zeros_like(tiles.metal_mask)
    if finds is None:
        return defect_mask
    keep_mask = ~finds.dismissed
    if classified_only:
        keep_mask &= ~np.isin(
            finds.labels, [UNKNOWN_LABEL, UNCLASSIFIED_LABEL]
        ) & ~finds.doubts.astype(bool)
    for x0, y0, x1, y1 in finds.xyxy[keep_mask].tolist():
        defect_mask[y0 // TILE_PX : -(-y1 // TILE_PX), x0 // TILE_PX : -(-x1 // TILE_PX)] = True
    return defect_mask


def _is_explained_by_defect(
    component: BoolArray, tiles: TileStatistics, finds: Finds | None, status: FrameStatus
) -> bool:
    """Return whether detected defects, rather than a view fault, explain the tile `component`.

    Defects must overlap enough of it, and metal must adjoin it. Unless `status` is CHANGED, its
    gray level must also differ from that metal's. Always False for FROZEN.
    """
    # Glare also causes detections, so a large white area needs a confident classification.
    may_be_glare = (
        status is FrameStatus.CLIPPED
        and np.count_nonzero(component) > _MAX_UNCLASSIFIED_CLIPPED_TILES
    )
    defect_mask = compute_defect_tile_mask(tiles, finds, classified_only=bool(may_be_glare))
    if status is FrameStatus.FROZEN or defect_mask[component].mean() < _MIN_DEFECT_OVERLAP_FRACTION:
        return False
    ring_mask = dilate_tile_mask(dilate_tile_mask(component)) & ~component & tiles.metal_mask
    if not ring_mask.any():
        return False
    inner_level, outer_level = (
        np.median(tiles.features[FEATURE_LEVEL][mask]) for mask in (component, ring_mask)
    )
    return status is FrameStatus.CHANGED or bool(
        abs(inner_level - outer_level) > _MIN_DEFECT_CONTRAST * outer_level
    )
