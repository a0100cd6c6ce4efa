"""Measurement of each detection's extent and area from the defect's own pixels.

A finder's box is padded, or aligned to cells. The measured box bounds the pixels that have at least
half of the local peak contrast, in either polarity. The finder's box remains the size of a defect
that cannot be separated from the texture, so that a large, faint defect is never measured by its
strongest speck.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import BoxArray, FloatArray, GrayImage
from millscan.core.boxes import compute_box_gaps
from millscan.core.finds import BoolArray, Finds
from millscan.core.parameters import declare_parameter
from millscan.finders.postprocessing.background import (
    MAX_SAMPLE_COUNT,
    estimate_noise,
    sample_indices,
    subtract_background,
)
from millscan.images.cells import CELL_PX
from millscan.images.quickselect import select_median
from millscan.images.region import Region

# The width of the ring around a box from which the background is estimated, in working pixels.
_RING_WIDTH_PX = declare_parameter("measurement.ring_width_px", 10)
_MIN_RING_SAMPLES = declare_parameter("measurement.min_ring_samples", 40)
# Each threshold is the larger of a multiple of the noise and a fraction of the peak contrast. A
# component needs one seed pixel in the box. It grows within the box, and is traced beyond it.
_SEED_THRESHOLD = declare_parameter("measurement.seed_threshold", (6, 0.25))
_GROWTH_THRESHOLD = declare_parameter("measurement.growth_threshold", (3.5, 0.15))
_TRACING_THRESHOLD = declare_parameter("measurement.tracing_threshold", (4, 0.35))
# The blur of an edge extends this far, in working pixels.
_BLUR_RADIUS_PX = declare_parameter("measurement.blur_radius_px", 3)
# A thin structure's full contrast is the peak within this radius, in working pixels.
_PEAK_RADIUS_PX = declare_parameter("measurement.peak_radius_px", 7)
# If the defect covers more of the ring than this, the ring is not background.
_MAX_RING_DEFECT_FRACTION = declare_parameter("measurement.max_ring_defect_fraction", 0.2)
# The number of windows in which a defect is traced. The ring's width doubles each time.
_MAX_WINDOW_COUNT = declare_parameter("measurement.max_window_count", 7)
# Weaker detections keep their box. Only a threshold sweep produces them, by the hundred.
_MIN_MEASURED_SCORE = declare_parameter("measurement.min_measured_score", 0.1)
# A window is enlarged this many times if its level differs from the frame's by this multiple of the
# noise between adjacent pixels, and by this fraction.
_MAX_ABNORMAL_RETRIES = declare_parameter("measurement.max_abnormal_retries", 4)
_ABNORMAL_THRESHOLD = declare_parameter("measurement.abnormal_threshold", (6, 0.2))
# A box that covers the whole frame is replaced only if the defect covers this fraction of it.
_MIN_FULL_FRAME_FRACTION = declare_parameter("measurement.min_full_frame_fraction", 0.1)
# By how much the padding of a finder's box may differ between its sides: in working pixels, or as a
# fraction of the defect's extent if that is more.
_MAX_PADDING_SPREAD_FRACTION = declare_parameter("measurement.max_padding_spread_fraction", 0.15)
_MAX_PADDING_SPREAD_PX = declare_parameter("measurement.max_padding_spread_px", 8)
# The maximum padding on any side, in working pixels per unit of signal-to-noise ratio.
_MAX_PADDING_PER_SNR = declare_parameter("measurement.max_padding_per_snr", 1)
# The rest of a box holds a fainter defect if this fraction of it, and at least this many pixels,
# exceed this multiple of the noise after smoothing.
_FAINT_FRACTION = declare_parameter("measurement.faint_fraction", 0.1)
_FAINT_PIXEL_COUNT = declare_parameter("measurement.faint_pixel_count", 16)
_FAINT_NOISE_FACTOR = declare_parameter("measurement.faint_noise_factor", 4)
# It is rougher than the ring if its mean contrast exceeds this multiple of the noise.
_ROUGH_NOISE_FACTOR = declare_parameter("measurement.rough_noise_factor", 1.5)
# The area of its specks that are too faint for a seed, as a fraction of the segmented area.
_MAX_MISSED_SPECK_FRACTION = declare_parameter("measurement.max_missed_speck_fraction", 0.5)

_Box = tuple[int, int, int, int]


class _Segmentation(NamedTuple):
    """The defect's pixels in one window of the working image. Arrays have the window's shape.

    Attributes:
        window: The window's box in the image.
        box: The bounding box of `mask` in the image.
        mask: 1 on the defect.
        residual: The gray levels minus the background.
        ring_mask: The pixels from which the background was estimated.
        noise: The robust standard deviation of `residual` in the ring.
        peak: The maximum absolute `residual` in the detection's box.
    """

    window: _Box
    box: _Box
    mask: GrayImage
    residual: FloatArray
    ring_mask: BoolArray
    noise: float
    peak: float


def measure_finds(finds: Finds, image: GrayImage, region: Region) -> None:
    """Set `measured_xyxy`, `area_px` and `component_ids` of `finds` in place.

    A detection that cannot be measured keeps its `xyxy` and any outline's area as its size, both
    extended by any part of the defect that was traced beyond it.

    Args:
        finds: One frame's detections.
        image: The (H, W) uint8 working image.
        region: Its ROI.
    """
    finds.measured_xyxy = finds.xyxy.copy()
    boxes = finds.xyxy.clip(0, image.shape[::-1] * 2)
    segmentation_by_index = {}
    for index in np.flatnonzero(finds.scores >= _MIN_MEASURED_SCORE).tolist():
        box = tuple(boxes[index].tolist())
        if (segmentation := _trace_defect(image, region, box, boxes)) is None:
            continue
        segmentation_by_index[index] = segmentation
        if _is_padding_plausible(segmentation, box, image.shape) and not _has_faint_remainder(
            segmentation, box
        ):
            finds.measured_xyxy[index] = segmentation.box
            finds.area_px[index] = _compute_area(segmentation)
        else:
            finds.measured_xyxy[index] = _unite_boxes(box, segmentation.box)
            if finds.area_px[index] > 0:  # an outline may miss the traced part
                finds.area_px[index] = max(finds.area_px[index], _compute_area(segmentation))
    finds.component_ids[:] = _label_shared_components(finds.measured_xyxy, segmentation_by_index)


def _label_shared_components(
    measured_boxes: BoxArray, segmentation_by_index: dict[int, _Segmentation]
) -> NDArray[np.intp]:
    """Return (N,) IDs that are equal for detections whose largest connected components touch."""
    component_ids = np.arange(len(measured_boxes))
    if len(segmentation_by_index) < 2:
        return component_ids
    get_component = cache(lambda i: _select_largest_component(segmentation_by_index[i].mask))
    for i, j in np.argwhere(np.triu(compute_box_gaps(measured_boxes) <= 0, 1)).tolist():
        if i not in segmentation_by_index or j not in segmentation_by_index:
            continue
        a, b = segmentation_by_index[i], segmentation_by_index[j]
        mask_a = _dilate(get_component(i), 1)[_to_slices(b.window, a.window)]
        if (mask_a & get_component(j)[_to_slices(a.window, b.window)]).any():
            component_ids[component_ids == component_ids[j]] = component_ids[i]
    return component_ids


def _select_largest_component(mask: GrayImage) -> GrayImage:
    """Return a 0/1 mask of the largest 8-connected component. `mask` must not be empty."""
    _, label_map, stats, _ = cv2.connectedComponentsWithStats(mask)
    return np.asarray(label_map == 1 + stats[1:, cv2.CC_STAT_AREA].argmax(), np.uint8)


def _trace_defect(
    image: GrayImage, region: Region, box: _Box, all_boxes: BoxArray
) -> _Segmentation | None:
    """Segment the defect in `box`, and enlarge the window until it contains the whole defect."""
    segmentation, inner_box = None, box
    if box == (0, 0, *image.shape[::-1]):  # the frame's border serves as the ring
        inner_box = _pad_box(box, -_RING_WIDTH_PX, image.shape)
    for window_index in range(_MAX_WINDOW_COUNT):
        window = _pad_box(inner_box, _RING_WIDTH_PX << window_index, image.shape)
        if (result := _segment_window(image, region, box, inner_box, window, all_boxes)) is None:
            # A box on a much larger defect has that defect in its ring.
            if window_index < _MAX_ABNORMAL_RETRIES and _is_level_abnormal(image, region, window):
                continue
            break
        inner_box = _unite_boxes(box, result.box)
        ring_defect_count = np.count_nonzero(result.mask & result.ring_mask)
        if ring_defect_count <= _MAX_RING_DEFECT_FRACTION * np.count_nonzero(result.ring_mask):
            segmentation = result
            if _unite_boxes(_pad_box(result.box, 1, image.shape), window) == window:
                break
    return segmentation


def _is_level_abnormal(image: GrayImage, region: Region, window: _Box) -> bool:
    """Return whether a quarter of the metal in `window` is far from the frame's median level."""
    x0, y0, x1, y1 = window
    levels = image[y0:y1, x0:x1][_crop_roi_mask(region, window)].astype(np.float32)
    if len(levels) < _MIN_RING_SAMPLES:
        return False
    cell_step = max(1, math.isqrt(region.cell_mask.size // MAX_SAMPLE_COUNT))
    is_metal = region.cell_mask[::cell_step, ::cell_step] > 0
    if not is_metal.any():
        return False
    median = select_median(
        image[:: cell_step * CELL_PX, :: cell_step * CELL_PX][is_metal].astype(np.float32)
    )
    min_difference = _compute_threshold(
        _ABNORMAL_THRESHOLD, estimate_noise(np.diff(levels)), median
    )
    return bool(4 * np.count_nonzero(np.abs(levels - median) > min_difference) >= len(levels))


def _segment_window(
    image: GrayImage, region: Region, box: _Box, inner_box: _Box, window: _Box, all_boxes: BoxArray
) -> _Segmentation | None:
    """Return the defect's pixels, or None if they cannot be separated from the background.

    Args:
        image: The working image.
        region: Its ROI.
        box: The detection's box.
        inner_box: The known extent of the defect. The rest of `window` is the ring.
        window: The area to examine.
        all_boxes: The frame's detections. The defect is not traced into another one's box, unless
            that contains `box`.
    """
    x0, y0, x1, y1 = window
    in_box, roi_mask = _to_slices(box, window), _crop_roi_mask(region, window)
    ring_mask = roi_mask.copy()
    ring_mask[_to_slices(inner_box, window)] = False
    if np.count_nonzero(ring_mask) < _MIN_RING_SAMPLES or not roi_mask[in_box].any():
        return None
    residual, noise = subtract_background(image[y0:y1, x0:x1].copy(), ring_mask)
    contrast = np.abs(residual)
    peak = float(contrast[in_box].max())
    seed_level, growth_level, tracing_level = (
        _compute_threshold(factors, noise, peak)
        for factors in (_SEED_THRESHOLD, _GROWTH_THRESHOLD, _TRACING_THRESHOLD)
    )
    if peak < seed_level:
        return None
    candidate_mask = (contrast >= tracing_level) & roi_mask
    overlaps_window = ((all_boxes[:, :2] < (x1, y1)) & (all_boxes[:, 2:] > (x0, y0))).all(axis=1)
    for other_box in map(tuple, all_boxes[overlaps_window].tolist()):
        if _unite_boxes(box, other_box) != other_box:
            candidate_mask[_to_slices(other_box, window)] = False
    candidate_mask[in_box] = contrast[in_box] >= growth_level
    label_count, components = cv2.connectedComponents(candidate_mask.view(np.uint8))
    label_map, has_seed = np.asarray(components, np.int32), np.zeros(label_count, bool)
    has_seed[label_map[in_box][contrast[in_box] >= seed_level]] = True
    component_mask = has_seed.take(label_map)
    # A notch in the metal's edge has the level of the surround, and so has no boundary there.
    if (component_mask > roi_mask).any():
        return None
    local_peak = _dilate(contrast * component_mask, _BLUR_RADIUS_PX)
    mask = (component_mask & (2 * contrast >= local_peak)).view(np.uint8)
    x, y, width, height = cv2.boundingRect(mask)
    # The closing restores the pixels between a strong core and a fainter part around it.
    mask = _erode(_dilate(mask, _BLUR_RADIUS_PX), _BLUR_RADIUS_PX) & component_mask
    measured_box = (x0 + x, y0 + y, x0 + x + width, y0 + y + height)
    return _Segmentation(window, measured_box, mask, residual, ring_mask, noise, peak)


def _is_padding_plausible(
    segmentation: _Segmentation, box: _Box, image_shape: tuple[int, ...]
) -> bool:
    """Return whether `box` exceeds the measured box by no more than a finder's padding.

    Otherwise the finder has detected something that the segmentation missed, such as a faint line.
    """
    paddings = np.subtract(segmentation.box, box) * (1, 1, -1, -1)
    if not (is_unclipped := np.not_equal(box, (0, 0, *image_shape[::-1]))).any():
        return bool(segmentation.mask.mean() >= _MIN_FULL_FRAME_FRACTION)
    min_padding = max(paddings[is_unclipped].min(), 0)
    max_padding = _MAX_PADDING_PER_SNR * segmentation.peak / segmentation.noise
    x0, y0, x1, y1 = segmentation.box
    max_spreads = np.maximum(
        _MAX_PADDING_SPREAD_FRACTION * np.array([x1 - x0, y1 - y0] * 2), _MAX_PADDING_SPREAD_PX
    )
    return bool((paddings <= np.minimum(min_padding + max_spreads, max_padding)).all())


def _has_faint_remainder(segmentation: _Segmentation, box: _Box) -> bool:
    """Return whether the rest of `box` differs from the ring in level, roughness or faint specks."""
    in_box = _to_slices(box, segmentation.window)
    is_remainder = _dilate(segmentation.mask, _BLUR_RADIUS_PX) == 0
    if (remainder_count := np.count_nonzero(is_remainder[in_box])) < _FAINT_PIXEL_COUNT:
        return False
    residual, noise = segmentation.residual * is_remainder, segmentation.noise
    mean_contrast = np.abs(residual[in_box]).sum() / remainder_count
    smoothed = cv2.blur(residual, (2 * _BLUR_RADIUS_PX - 1,) * 2)
    smoothed_noise = estimate_noise(smoothed.take(sample_indices(segmentation.ring_mask)))
    faint_count = np.count_nonzero(np.abs(smoothed[in_box]) > _FAINT_NOISE_FACTOR * smoothed_noise)
    is_speck = np.abs(residual) >= _compute_threshold(_GROWTH_THRESHOLD, noise, segmentation.peak)
    excess_speck_count = (
        np.count_nonzero(is_speck[in_box])
        - is_speck[segmentation.ring_mask].mean() * remainder_count
    )
    max_speck_count = _MAX_MISSED_SPECK_FRACTION * cv2.countNonZero(segmentation.mask)
    return bool(
        excess_speck_count >= max(_FAINT_PIXEL_COUNT, max_speck_count)
        or mean_contrast > _ROUGH_NOISE_FACTOR * noise
        or faint_count >= max(_FAINT_PIXEL_COUNT, _FAINT_FRACTION * remainder_count)
    )


def _compute_area(segmentation: _Segmentation) -> float:
    """Return the defect's area in working pixels, including any holes.

    A pixel on either side of its boundary counts by its fraction of the local peak contrast, so a
    structure thinner than a few pixels has a subpixel width.
    """
    mask = segmentation.mask.copy()
    cv2.fillPoly(mask, cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0], (1,))
    interior_mask, contrast = _erode(mask, 1), np.abs(segmentation.residual)
    boundary_indices = np.flatnonzero(_dilate(mask, 1) > interior_mask)
    # Noise is subtracted, because it raises both a maximum and the mean of an absolute value.
    noise = segmentation.noise
    signal = np.sqrt(np.maximum(contrast.take(boundary_indices) ** 2 - noise**2, 0))
    peaks = _dilate(contrast * mask, _PEAK_RADIUS_PX).take(boundary_indices) - noise
    area = cv2.countNonZero(interior_mask) + float((signal / peaks).clip(max=1).sum())
    x0, y0, x1, y1 = segmentation.box
    return min(area, (x1 - x0) * (y1 - y0))


def _crop_roi_mask(region: Region, window: _Box) -> BoolArray:
    """Return the region's cell mask at pixel resolution, cropped to the xyxy `window`."""
    x0, y0, x1, y1 = window
    cells = region.cell_mask[y0 // CELL_PX : -(-y1 // CELL_PX), x0 // CELL_PX : -(-x1 // CELL_PX)]
    pixel_mask = (cells > 0).repeat(CELL_PX, axis=1).repeat(CELL_PX, axis=0)
    return pixel_mask[y0 % CELL_PX :, x0 % CELL_PX :][: y1 - y0, : x1 - x0]


def _compute_threshold(factors: tuple[float, float], noise: float, level: float) -> float:
    """Return the larger of `factors[0] * noise` and `factors[1] * level`."""
    return max(factors[0] * noise, factors[1] * level)


def _dilate(array: NDArray[Any], radius: int) -> NDArray[Any]:
    """Dilate with a square kernel of side `2 * radius + 1`."""
    return cv2.dilate(array, np.ones((2 * radius + 1,) * 2, np.uint8))


def _erode(array: NDArray[Any], radius: int) -> NDArray[Any]:
    """Erode with a square kernel of side `2 * radius + 1`."""
    return cv2.erode(array, np.ones((2 * radius + 1,) * 2, np.uint8))


def _to_slices(box: _Box, window: _Box) -> tuple[slice, slice]:
    """Return the rows and columns of `box` in an array that covers `window`."""
    x, y = window[:2]
    return (
        slice(max(box[1] - y, 0), max(box[3] - y, 0)),
        slice(max(box[0] - x, 0), max(box[2] - x, 0)),
    )


def _pad_box(box: _Box, padding: int, image_shape: tuple[int, ...]) -> _Box:
    """Expand the xyxy `box` by `padding` pixels on each side, clipped to the image."""
    return (
        max(box[0] - padding, 0),
        max(box[1] - padding, 0),
        min(box[2] + padding, image_shape[1]),
        min(box[3] + padding, image_shape[0]),
    )


def _unite_boxes(a: _Box, b: _Box) -> _Box:
    """Return the smallest box that encloses both `a` and `b`."""
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])
