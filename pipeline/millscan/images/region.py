"""Segmentation of the metal (the ROI) in a frame. The ingot paper names this step, but no method.

An area is surround if it is dark, smooth, connected to the frame's border, outside the metal's
convex hull, and bounded by a step edge. An area that fails any of these tests is inspected, so an
ambiguous case costs a false positive and not a false negative. A bright surround is segmented in
the same way, in the inverted image.
"""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from millscan.config.recipe import RegionSettings
from millscan.core.arrays import GrayImage, jit_compile, to_read_only
from millscan.core.parameters import declare_parameter
from millscan.images.cells import CELL_PX, compute_cell_levels

# As a fraction of the metal's level. Belt texture that is darker than this is ignored.
_BLACK_LEVEL_FRACTION = declare_parameter("images.black_level_fraction", 0.18)
# As a fraction of the metal's level. The surround is darker than this.
_MAX_SURROUND_LEVEL_FRACTION = declare_parameter("images.max_surround_level_fraction", 0.45)
# The maximum gray level difference between adjacent cells of one smooth area.
_FLOOD_FILL_TOLERANCE = declare_parameter("images.flood_fill_tolerance", 3)
# Dark bands up to twice this wide are cracks. Wider bands separate two pieces.
_CRACK_CLOSING_RADIUS_CELLS = declare_parameter("images.crack_closing_radius_cells", 4)
# Notches in the metal's edge that are deeper than this are inspected.
_NOTCH_DEPTH_CELLS = declare_parameter("images.notch_depth_cells", 3)
# An image whose longer side is below this is a close-up, whose surround must span a full side.
_CLOSE_UP_SIZE_CELLS = declare_parameter("images.close_up_size_cells", 100)
# By bounding box area. Smaller bright objects next to the metal are glints or swarf.
_MIN_PIECE_AREA_CELLS = declare_parameter("images.min_piece_area_cells", 400)
# A disc fills more than this fraction of its minimum enclosing circle.
_MIN_DISC_FILL_FRACTION = declare_parameter("images.min_disc_fill_fraction", 0.85)
# A side of the frame that is at least this bright throughout may be an undeclared backlight.
_MIN_BACKLIGHT_LEVEL = declare_parameter("images.min_backlight_level", 250)
# As a fraction of the metal's level. A first or last row that is darker throughout is partly belt.
_MAX_END_SLIVER_FRACTION = declare_parameter("images.max_end_sliver_fraction", 0.8)
# For each gray level, the level that a step edge must rise to from it.
_STEP_EDGE_LUT = (1.3 * np.arange(256) + 6).clip(0, 255).astype(np.uint8)

_Contour = NDArray[Any]


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """The region of interest (ROI) of a frame, at cell resolution.

    Attributes:
        cell_mask: (ceil(H / CELL_PX), ceil(W / CELL_PX)) uint8 mask that is 1 where the surface is
            to be inspected.
        edge_columns: (rows, 2) start and exclusive end of the metal in each row of cells, in cells.
            Both are 0 in a row without metal.
        side_levels: (rows, 2) gray levels at the frame's left and right borders, inverted if
            `is_backlit`.
        is_backlit: Whether the surround is brighter than the metal.
        cell_levels: The frame's result of `compute_cell_levels`. It is dropped when pickled.
    """

    cell_mask: GrayImage
    edge_columns: NDArray[np.int32]
    side_levels: GrayImage
    is_backlit: bool = False
    cell_levels: GrayImage | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the mask as packed bits, because a region is sent between stages twice."""
        packed_mask = np.packbits(self.cell_mask, axis=1)
        return _unpickle_region, (
            packed_mask,
            self.column_count,
            self.edge_columns,
            self.side_levels,
            self.is_backlit,
        )

    @property
    def column_count(self) -> int:
        """The frame's width in cells."""
        return self.cell_mask.shape[1]

    @property
    def metal_fraction(self) -> float:
        """The fraction of the frame that is to be inspected, from 0 to 1."""
        return cv2.countNonZero(self.cell_mask) / self.cell_mask.size

    def compute_disc_radius(self) -> float | None:
        """Return the metal's radius in cells, or None if the metal is not a disc."""
        if (
            points := cv2.findNonZero(self.cell_mask) if self.metal_fraction < np.pi / 4 else None
        ) is None:
            return None
        radius = cv2.minEnclosingCircle(points)[1]
        return radius if len(points) > _MIN_DISC_FILL_FRACTION * np.pi * radius**2 else None

    def mask(self, shape: tuple[int, ...]) -> GrayImage:
        """Return the ROI as a per-pixel uint8 mask of 0 and 1, for a working image of `shape`."""
        pixel_mask = cv2.resize(
            self.cell_mask, None, fx=CELL_PX, fy=CELL_PX, interpolation=cv2.INTER_NEAREST
        )
        return cast(GrayImage, pixel_mask[: shape[0], : shape[1]])


def _unpickle_region(packed_mask: GrayImage, column_count: int, *other_fields: Any) -> Region:
    """Rebuild a `Region` from its cell mask, bit-packed by row, and its remaining fields."""
    return Region(np.unpackbits(packed_mask, axis=1, count=column_count), *other_fields)


def find_region(image: GrayImage, settings: RegionSettings) -> Region:
    """Segment the metal in an image, excluding a margin along its edges.

    Args:
        image: (H, W) working image.
        settings: The type of surround, the gray level thresholds and the margin.
    """
    cell_levels = compute_cell_levels(image)
    if settings.surround == "bright":
        return replace(
            _segment_on_dark_surround(~image, ~cell_levels[1], settings),
            is_backlit=True,
            cell_levels=cell_levels,
        )
    region = _segment_on_dark_surround(image, cell_levels[1].copy(), settings)
    if settings.surround:
        _exclude_end_slivers(region, image, cell_levels[1], settings.margin_px)
    is_side_white = region.side_levels.min(axis=0) >= _MIN_BACKLIGHT_LEVEL
    if (
        settings.surround
        and is_side_white.any()
        and max(region.cell_mask.shape) >= _CLOSE_UP_SIZE_CELLS
    ):
        # White sides are a backlight if no belt is visible and the metal spans all rows.
        backlit_region = _segment_on_dark_surround(~image, ~cell_levels[1], settings)
        if (
            region.metal_fraction == 1
            and backlit_region.metal_fraction < 1
            and backlit_region.edge_columns[:, 1].all()
        ):
            region = replace(backlit_region, is_backlit=True)
    return replace(region, cell_levels=cell_levels)


def _exclude_end_slivers(
    region: Region, image: GrayImage, cell_means: GrayImage, margin_px: int
) -> None:
    """Remove a square head or tail from `region`, if less than a cell of belt shows beyond it."""
    depth_cells = 1 - (-margin_px // CELL_PX)
    if len(cell_means) <= depth_cells:
        return
    for row, inner_row, rows in ((0, 1, np.s_[:depth_cells]), (-1, -2, np.s_[-depth_cells:])):
        is_metal = region.cell_mask[row] > 0
        outer_levels, inner_levels = image[row, ::CELL_PX], cell_means[inner_row]
        is_dark = is_metal & (outer_levels < _MAX_END_SLIVER_FRACTION * inner_levels)
        if np.count_nonzero(is_dark) > 0.95 * np.count_nonzero(is_metal):
            region.cell_mask[rows], region.edge_columns[row] = 0, 0


def _segment_on_dark_surround(
    image: GrayImage, cell_means: GrayImage, settings: RegionSettings
) -> Region:
    """Segment metal that is brighter than its surround. `cell_means` may be modified in place."""
    row_count, column_count = cell_means.shape
    side_levels = cell_means[:, [0, -1]]
    metal_level = int(_erode_image(cell_means, 1).max())  # erosion removes glints
    if metal_level < settings.min_metal_level:
        return Region(np.zeros_like(cell_means), np.zeros((row_count, 2), np.int32), side_levels)
    # A head or tail that fills only the first or last row of cells is brighter than its erosion.
    end_level = int(cv2.erode(cell_means[[0, -1]], np.ones((1, 9), np.uint8)).max())
    metal_level = end_level if end_level > 1.5 * metal_level else metal_level
    full_region = Region(
        np.ones_like(cell_means), np.full((row_count, 2), (0, column_count), np.int32), side_levels
    )
    if not settings.surround:
        return full_region
    sliver_masks = (
        []
        if max(row_count, column_count) < _CLOSE_UP_SIZE_CELLS
        else _darken_border_cells(image, cell_means)
    )
    black_level = min(settings.max_surround_level, int(_BLACK_LEVEL_FRACTION * metal_level))
    surround_mask = _flood_fill_surround(
        cell_means,
        black_level,
        min(settings.max_surround_level, int(_MAX_SURROUND_LEVEL_FRACTION * metal_level)),
    )
    if not cv2.countNonZero(surround_mask):
        return full_region
    boundary_mask = surround_mask - _erode_image(surround_mask, 1)
    _extend_surround_along_slivers(surround_mask, sliver_masks)
    hull_mask = _compute_hull_mask(
        1 - surround_mask, cell_means, metal_level, abreast=settings.abreast
    )
    if dark_metal_contours := _find_dark_metal(
        surround_mask, boundary_mask, cell_means, hull_mask, black_level
    ):
        cv2.drawContours(surround_mask, dark_metal_contours, -1, (0,), cv2.FILLED)
        if not cv2.countNonZero(surround_mask):
            return full_region
        hull_mask = _compute_hull_mask(
            1 - surround_mask, cell_means, metal_level, abreast=settings.abreast
        )
    metal_mask = hull_mask & (1 - surround_mask)

    margin_cells = -(-settings.margin_px // CELL_PX)
    hull_interior = _erode_image(hull_mask, margin_cells + _NOTCH_DEPTH_CELLS, borderValue=(0,))
    return Region(
        _erode_image(metal_mask, margin_cells) | hull_interior,
        compute_row_extents(hull_mask),
        side_levels,
    )


@cache
def _get_square_kernel(radius: int) -> GrayImage:
    return np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)


def _erode_image(image: GrayImage, radius: int, **border_options: Any) -> GrayImage:
    """Erode with a square kernel of side `2 * radius + 1`. Options go to `cv2.erode`."""
    return cast(GrayImage, cv2.erode(image, _get_square_kernel(radius), **border_options))


def _get_border_lines(image: GrayImage, inset: int = 0) -> tuple[GrayImage, ...]:
    """Return views of the top, bottom, left and right lines that are `inset` from the border."""
    row, column = min(inset, image.shape[0] - 1), min(inset, image.shape[1] - 1)
    return image[row], image[-1 - row], image[:, column], image[:, -1 - column]


def _darken_border_cells(image: GrayImage, cell_means: GrayImage) -> list[NDArray[np.bool_]]:
    """Set border cells to their outermost pixel if it is much darker, to expose a sliver of belt.

    Returns:
        For each side, a mask of the cells whose outermost pixel is clearly darker than the metal.
    """
    sliver_masks = []
    for border_pixels, border_cells, inner_cells in zip(
        _get_border_lines(image),
        _get_border_lines(cell_means),
        _get_border_lines(cell_means, 1),
        strict=True,
    ):
        outer_pixels = border_pixels[::CELL_PX]
        sliver_masks.append(outer_pixels < 0.9 * inner_cells)
        np.copyto(
            border_cells,
            outer_pixels,
            where=outer_pixels < _MAX_SURROUND_LEVEL_FRACTION * border_cells,
        )
    return sliver_masks


def _extend_surround_along_slivers(
    surround_mask: GrayImage, sliver_masks: list[NDArray[np.bool_]]
) -> None:
    """Extend the surround to the tip of the wedge that a skewed edge leaves at the border.

    A wedge starts where the surround is one cell deep for at least two cells. Without that
    condition, a dark stripe of texture along the border would join the belt at the metal's side.
    """
    for border_line, inner_line, sliver_mask in zip(
        _get_border_lines(surround_mask),
        _get_border_lines(surround_mask, 1),
        sliver_masks,
        strict=False,
    ):
        is_thin = border_line > inner_line
        if (is_wedge := is_thin[:-1] & is_thin[1:]).any():
            wedge_mask = np.zeros_like(border_line)
            wedge_mask[:-1] = is_wedge
            wedge_mask[1:] |= is_wedge
            _propagate_along_sliver(wedge_mask, sliver_mask)
            border_line |= wedge_mask


@jit_compile
def _propagate_along_sliver(border_line: GrayImage, sliver_mask: NDArray[np.bool_]) -> None:
    """Extend the set elements of `border_line` in place, both ways, through `sliver_mask`."""
    for start, stop, step in ((1, len(border_line), 1), (len(border_line) - 2, -1, -1)):
        for i in range(start, stop, step):
            border_line[i] |= border_line[i - step] & sliver_mask[i]


@lru_cache(maxsize=16)
def _get_border_indices(height: int, width: int) -> tuple[NDArray[np.intp], ...]:
    """Return the row and column indices of the outermost elements of a 2D array."""
    border_mask = np.ones((height, width), bool)
    border_mask[1:-1, 1:-1] = False
    return border_mask.nonzero()


def _flood_fill_surround(cell_means: GrayImage, black_level: int, max_level: int) -> GrayImage:
    """Return a mask of the cells up to `max_level` that connect smoothly to the darkest border."""
    ys, xs = _get_border_indices(*cell_means.shape)
    border_levels = cell_means[ys, xs]
    max_seed_level = max(black_level, int(border_levels.min()) + 2 * _FLOOD_FILL_TOLERANCE)
    # Without this limit the fill leaks from the belt into dark metal.
    max_level = min(max_level, int(1.5 * max_seed_level))
    seeds = np.flatnonzero(border_levels <= min(max_level, max_seed_level))
    # np.maximum is much faster with an array than with a scalar.
    clamped_means = np.maximum(cell_means, np.full_like(cell_means, black_level))
    # floodFill stops at nonzero values in this mask, and writes 2 to the cells that it fills.
    fill_mask = cv2.copyMakeBorder(
        (clamped_means > max_level).view(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT
    )
    flags = 4 | cv2.FLOODFILL_MASK_ONLY | 2 << 8
    while seeds.size:
        seed = (int(xs[seeds[0]]), int(ys[seeds[0]]))
        cv2.floodFill(
            clamped_means,
            fill_mask,
            seed,
            (0,),
            (_FLOOD_FILL_TOLERANCE,),
            (_FLOOD_FILL_TOLERANCE,),
            flags,
        )
        seeds = seeds[fill_mask[ys[seeds] + 1, xs[seeds] + 1] == 0]
    return (fill_mask[1:-1, 1:-1] == 2).view(np.uint8)


def _find_dark_metal(
    surround_mask: GrayImage,
    boundary_mask: GrayImage,
    cell_means: GrayImage,
    hull_mask: GrayImage,
    black_level: int,
) -> list[_Contour]:
    """Return the contours in `surround_mask` that enclose dark metal and not belt.

    Each is tested separately: a frame can have belt on one side and dark metal on the other.
    """
    step_edge_mask = cv2.compare(
        cv2.dilate(cell_means, _get_square_kernel(2)),
        cv2.LUT(cell_means, _STEP_EDGE_LUT),
        cv2.CMP_GE,
    )
    metal_contours = []
    for contour in _find_contours(surround_mask):
        x, y, width, height = cv2.boundingRect(contour)
        box = np.s_[y : y + height, x : x + width]
        spans_full_side = width == surround_mask.shape[1] or height == surround_mask.shape[0]
        if max(surround_mask.shape) < _CLOSE_UP_SIZE_CELLS and not spans_full_side:
            metal_contours.append(contour)
            continue
        # The boundary is gradual where the illumination falls off, as near the end of the lamp.
        is_gradual = cv2.mean(step_edge_mask[box], boundary_mask[box])[0] < 128
        hull_overlap = cv2.mean(hull_mask[box], surround_mask[box])[0]
        # A stain or a darker coil extends into the hull.
        intrudes_into_hull = hull_overlap > 0.25 and min(width, height) > _NOTCH_DEPTH_CELLS
        if (
            is_gradual
            or hull_overlap > 0.95
            or (
                intrudes_into_hull
                and cv2.mean(cell_means[box], surround_mask[box])[0] > black_level
            )
        ):
            metal_contours.append(contour)
    return metal_contours


def _compute_hull_mask(
    foreground_mask: GrayImage, cell_means: GrayImage, metal_level: int, *, abreast: bool
) -> GrayImage:
    """Return a mask of the filled convex hull of each piece, ignoring stray bright spots."""
    # The padding keeps the closing from bridging a narrow strip of belt to the frame's border.
    radius = _CRACK_CLOSING_RADIUS_CELLS
    padded_mask = cv2.copyMakeBorder(
        foreground_mask, radius + 1, radius + 1, radius + 1, radius + 1, cv2.BORDER_CONSTANT
    )
    closed_mask = cv2.morphologyEx(padded_mask, cv2.MORPH_CLOSE, _get_square_kernel(radius))
    pieces: list[_Contour] = []
    for contour in _find_contours(
        closed_mask[radius + 1 : -radius - 1, radius + 1 : -radius - 1], cv2.CHAIN_APPROX_SIMPLE
    ):
        x, y, width, height = cv2.boundingRect(contour)
        peak_level = cv2.minMaxLoc(cell_means[y : y + height, x : x + width])[1]
        is_large = width * height >= _MIN_PIECE_AREA_CELLS
        if not (
            (is_large and peak_level >= 0.35 * metal_level)
            or (peak_level >= metal_level and not pieces)
        ):
            continue
        # Unless pieces run abreast, a dark band between two areas of metal in the same rows is a
        # defect or a camera fault, so the areas share one hull.
        aligned_indices = (
            []
            if abreast
            else [i for i, piece in enumerate(pieces) if _has_row_overlap(contour, piece)]
        )
        if aligned_indices:
            pieces[aligned_indices[0]] = np.vstack([pieces[aligned_indices[0]], contour])
        else:
            pieces.append(contour)
    hull_mask = np.zeros_like(foreground_mask)
    for piece in pieces:
        cv2.fillConvexPoly(hull_mask, cv2.convexHull(piece), (1,))
    return hull_mask


def _has_row_overlap(contour: _Contour, other_contour: _Contour) -> bool:
    """Return whether two contours share more than 80% of the rows of the taller one."""
    (_, top, _, height), (_, other_top, _, other_height) = map(
        cv2.boundingRect, (contour, other_contour)
    )
    overlap = min(top + height, other_top + other_height) - max(top, other_top)
    return overlap > 0.8 * max(height, other_height)


def compute_row_extents(mask: GrayImage) -> NDArray[np.int32]:
    """Return the start and exclusive end of the nonzero values in each row of `mask`.

    The result has shape (rows, 2). Both values are 0 for an empty row.
    """
    extents = np.zeros((len(mask), 2), np.int32)
    _fill_row_extents(to_read_only(mask), extents)
    return extents


@jit_compile
def _fill_row_extents(mask: GrayImage, extents: NDArray[np.int32]) -> None:
    """Write each row's nonzero column range, end exclusive, to `extents`. Skip empty rows."""
    for y, row in enumerate(mask):
        left, right = 0, len(row)
        while left < right and not row[left]:
            left += 1
        while left < right and not row[right - 1]:
            right -= 1
        if left < right:
            extents[y, 0], extents[y, 1] = left, right


def _find_contours(mask: NDArray[Any], method: int = cv2.CHAIN_APPROX_NONE) -> list[_Contour]:
    """Return the external contours of `mask`, by descending bounding box perimeter."""
    return sorted(
        cv2.findContours(mask, cv2.RETR_EXTERNAL, method)[0],
        key=_compute_half_perimeter,
        reverse=True,
    )


def _compute_half_perimeter(contour: _Contour) -> int:
    """Return the width plus the height of the contour's axis-aligned bounding box."""
    _, _, width, height = cv2.boundingRect(contour)
    return width + height
