"""The multi-scale searches for spots, lines, patches and edge notches."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

import cv2
import numpy as np

from millscan.core.arrays import FloatArray, GrayImage, to_read_only
from millscan.core.parameters import declare_parameter
from millscan.finders.adaptive import region_growing, texture
from millscan.finders.adaptive.edges import ILLUMINATION_CELL_PX, find_edge_notches
from millscan.finders.adaptive.region_growing import ComponentPoints
from millscan.finders.adaptive.tuning import SearchParameters
from millscan.finders.columns import KIND_EDGE, KIND_PATCH, KIND_SPOT, MEAN_RESPONSE, X0, X1, Y0, Y1
from millscan.images.cells import CELL_PX
from millscan.images.region import Region, compute_row_extents
from millscan.images.scale import shrink_image

# Sizes of the blocks in which the noise level is estimated, in pixels of the search's scale.
_SPOT_BLOCK_PX = declare_parameter("adaptive.spot_block_px", 32)
_LINE_BLOCK_SHAPE = declare_parameter("adaptive.line_block_shape", (4, 64))  # bands, pixels
_PATCH_BLOCK_PX = declare_parameter("adaptive.patch_block_px", 8)
# A patch search is skipped if the image at its scale has fewer pixels than this number squared.
_MIN_PATCH_IMAGE_SIDE_PX = declare_parameter("adaptive.min_patch_image_side_px", 12)
# The noise level where the texture was not sampled. It exceeds every search's upper limit.
_UNMEASURED_NOISE = declare_parameter("adaptive.unmeasured_noise", 10_000)
_TRANSPOSED_BOX_COLUMNS = [Y0, X0, Y1, X1]

TracedComponents = tuple[FloatArray, ComponentPoints]
"""An unscored (N, COLUMN_COUNT) component table, and the points of those components."""


class SearchPyramid:
    """An image pyramid that runs the searches. Each level and its transpose is computed on demand.

    Args:
        image: (H, W) working image.
        region: The ROI.
        margin_px: The distance between the metal's edge and the ROI.

    Attributes:
        illumination: The metal's local median gray level plus 4, one value per
            `ILLUMINATION_CELL_PX` square. Outside the ROI, it is filled from the nearest metal.
    """

    def __init__(self, image: GrayImage, region: Region, margin_px: int) -> None:
        self._margin_px, self._is_backlit, cell_mask = (
            margin_px,
            region.is_backlit,
            region.cell_mask,
        )
        self._images = {(1, False): to_read_only(image)}
        if region.cell_levels is not None:
            self._images[CELL_PX, False] = region.cell_levels[1]
        self._cell_masks = {
            False: to_read_only(cell_mask),
            True: to_read_only(_transpose_image(cell_mask)),
        }
        self._spans = {
            is_transposed: compute_row_extents(mask)
            for is_transposed, mask in self._cell_masks.items()
        }
        filled_image = self._get_image(CELL_PX).astype(np.float32)
        texture.fill_from_nearest(filled_image, cell_mask.copy())
        self._filled_images: dict[int, Any] = {CELL_PX: filled_image}
        self.illumination: FloatArray = cv2.medianBlur(
            self._get_filled_image(ILLUMINATION_CELL_PX), 5
        ) + np.float32(4)

    def run_search(self, search: SearchParameters) -> Iterator[TracedComponents]:
        """Run `search`, and yield unscored components and their points, in pixels of its scale.

        Line and edge searches run on the image and on its transpose, and can yield a result for
        each. Both are in the orientation of the original image.
        """
        if search.kind == KIND_SPOT:
            yield from self._find_spots(search)
        elif search.kind == KIND_PATCH:
            yield from self._find_patches(search)
        else:
            for is_transposed in (False, True):
                find_components = (
                    self._find_notches if search.kind == KIND_EDGE else self._find_lines
                )
                for components, points in find_components(search, is_transposed):
                    if is_transposed:
                        components[:, :4], points = (
                            components[:, _TRANSPOSED_BOX_COLUMNS],
                            points[:, (0, 2, 1)],
                        )
                    yield components, points

    def _find_spots(self, search: SearchParameters) -> Iterator[TracedComponents]:
        """Yield one set of components: spots, measured along each block's least noisy direction."""
        image = self._get_image(search.scale)
        padded = _pad_image(
            image,
            texture.NEIGHBOR_DISTANCE_PX,
            texture.NEIGHBOR_DISTANCE_PX,
            extra_bottom_rows=max(texture.BAND_HEIGHT_PX - len(image), 0),
        )
        band_count = max(len(image) // texture.BAND_HEIGHT_PX, 1)
        samples = np.empty((len(texture.NEIGHBOR_OFFSETS), band_count, image.shape[1]), np.int16)
        texture.sample_directional_responses(padded, samples)
        spans = self._get_row_spans(search.scale, band_count, texture.BAND_HEIGHT_PX)
        _, texture_noise = _estimate_block_noise(
            samples, spans, _SPOT_BLOCK_PX // texture.BAND_HEIGHT_PX, _SPOT_BLOCK_PX, search
        )
        response = np.empty(image.shape, np.int16)
        texture.compute_spot_responses(
            padded, texture_noise.argmin(axis=0), _SPOT_BLOCK_PX, response
        )
        noise_levels = _compute_noise_levels(
            texture_noise.min(axis=0), self.illumination, search, 1
        )
        yield self._segment_response(response, noise_levels, _SPOT_BLOCK_PX, search)

    def _find_lines(
        self, search: SearchParameters, is_transposed: bool
    ) -> Iterator[TracedComponents]:
        """Yield one set of linked ridge components, or nothing for an image of under 3 bands."""
        image = self._get_image(search.scale, is_transposed)
        if (band_count := len(image) // texture.BAND_HEIGHT_PX) < 3:
            return
        responses = np.empty((texture.SLOPE_COUNT, band_count, image.shape[1]), np.int16)
        texture.compute_line_responses(_pad_image(image, 0, texture.LINE_PADDING_PX), responses)
        spans = self._get_row_spans(search.scale, band_count, texture.BAND_HEIGHT_PX, is_transposed)
        peaks, texture_noise = _estimate_block_noise(responses, spans, *_LINE_BLOCK_SHAPE, search)
        noise_levels = _compute_noise_levels(
            texture_noise,
            _transpose_image(self.illumination) if is_transposed else self.illumination,
            search,
            texture.BAND_HEIGHT_PX,
        )
        yield region_growing.link_ridge_points(
            responses,
            peaks,
            noise_levels,
            *_LINE_BLOCK_SHAPE,
            self._cell_masks[is_transposed],
            search.scale,
            float(search.growth_threshold),
        )

    def _find_patches(self, search: SearchParameters) -> Iterator[TracedComponents]:
        """Yield one set of components that differ from the median-filtered background.

        Yields nothing if the scaled image is too small.
        """
        image = self._get_filled_image(search.scale)
        if image.size < _MIN_PATCH_IMAGE_SIDE_PX**2:
            return
        smoothed = cv2.GaussianBlur(image, (3, 3), 0)
        # A median filter removes a patch, but keeps illumination falloff and a step between coils.
        coarse_image = self._get_filled_image(search.median_window_px // 5)
        # Reflection keeps a patch on the frame's border out of the background estimate.
        if search.has_reflected_border:
            coarse_image = cv2.copyMakeBorder(coarse_image, 2, 2, 2, 2, cv2.BORDER_REFLECT_101)
        background = cv2.medianBlur(coarse_image, 5)[
            (slice(2, -2) if search.has_reflected_border else slice(None),) * 2
        ]
        upscale_factor = search.median_window_px // 5 // search.scale
        background = cv2.resize(background, None, fx=upscale_factor, fy=upscale_factor)[
            : image.shape[0], : image.shape[1]
        ]
        response = cast(
            texture.ResponseArray, cv2.addWeighted(smoothed, 8, background, -8, 0, dtype=cv2.CV_16S)
        )
        spans = self._get_row_spans(search.scale, len(image), 1)
        _, texture_noise = _estimate_block_noise(
            response[None], spans, _PATCH_BLOCK_PX, _PATCH_BLOCK_PX, search
        )
        yield self._segment_response(
            response,
            _compute_noise_levels(texture_noise[0], self.illumination, search, 8),
            _PATCH_BLOCK_PX,
            search,
            8,
        )

    def _find_notches(
        self, search: SearchParameters, is_transposed: bool
    ) -> Iterator[TracedComponents]:
        """Yield the edge notches and their (component index, x, y) points, or nothing if none."""
        image, illumination = self._get_image(1), self.illumination
        if self._is_backlit:  # a backlit notch is bright, so invert the levels
            image, illumination = to_read_only(~image), 263 - illumination
        components = find_edge_notches(
            image,
            illumination,
            self._spans[is_transposed],
            self._margin_px,
            is_transposed=is_transposed,
        )
        if len(components):
            components[:, MEAN_RESPONSE] = self.illumination.mean() / 2
            boxes = components[:, :4].astype(int).tolist()
            points = [
                (i, x, y)
                for i, (x0, y0, x1, y1) in enumerate(boxes)
                for y in range(y0, y1, CELL_PX)
                for x in range(x0, x1, CELL_PX)
            ]
            yield components, np.array(points, np.int32).reshape(-1, 3)

    def _segment_response(
        self,
        response: texture.ResponseArray,
        noise_levels: FloatArray,
        block_px: int,
        search: SearchParameters,
        gain: int = 1,
    ) -> TracedComponents:
        """Grow components from the peaks of `response`, which has `gain` units per gray level."""
        seeds = region_growing.find_seed_indices(
            response, noise_levels * np.float32(search.seed_threshold), block_px
        )
        seeds = seeds[np.argsort(-np.abs(response.ravel()[seeds]), kind="stable")]
        components, points = region_growing.grow_components(
            response,
            seeds,
            noise_levels,
            block_px,
            self._cell_masks[False],
            search.scale,
            float(search.growth_threshold),
            float(search.peak_fraction),
        )
        components[:, MEAN_RESPONSE] /= gain
        return components, points

    def _get_image(self, scale: int, is_transposed: bool = False) -> GrayImage:
        """Return the image downscaled by `scale`, a power of 2, and cache it."""
        if (scale, is_transposed) not in self._images:
            image = (
                _transpose_image(self._get_image(scale))
                if is_transposed
                else shrink_image(self._get_image(scale // 2), 2)
            )
            self._images[scale, is_transposed] = image
        return self._images[scale, is_transposed]

    def _get_filled_image(self, scale: int) -> Any:
        """Return a float32 level. From `CELL_PX` up, its surround is filled from the metal."""
        if scale < CELL_PX:
            return self._get_image(scale).astype(np.float32)
        if scale not in self._filled_images:
            self._filled_images[scale] = shrink_image(self._get_filled_image(scale // 2), 2)
        return self._filled_images[scale]

    def _get_row_spans(
        self, scale: int, row_count: int, row_step: int, is_transposed: bool = False
    ) -> texture.RowSpans:
        """Return the ROI's extent at the middle of each group of `row_step` rows, at `scale`."""
        spans = self._spans[is_transposed]
        return (
            spans.take(_compute_cell_rows(scale, row_count, row_step), axis=0, mode="clip")
            * CELL_PX
            // scale
        )


@lru_cache(maxsize=64)
def _compute_cell_rows(scale: int, row_count: int, row_step: int) -> Any:
    """Return the cell row of the center of each of `row_count` bands of `row_step` scaled rows."""
    return np.arange(row_step // 2, row_count * row_step, row_step) * scale // CELL_PX


def _transpose_image(image: Any) -> Any:
    return cv2.transpose(image)


def _pad_image(
    image: GrayImage, y_padding: int, x_padding: int, extra_bottom_rows: int = 0
) -> GrayImage:
    """Pad both sides of each axis by replicating the border pixels."""
    return cast(
        GrayImage,
        cv2.copyMakeBorder(
            image,
            y_padding,
            y_padding + extra_bottom_rows,
            x_padding,
            x_padding,
            cv2.BORDER_REPLICATE,
        ),
    )


def _estimate_block_noise(
    responses: texture.ResponseArray,
    spans: texture.RowSpans,
    block_height: int,
    block_width: int,
    search: SearchParameters,
) -> tuple[FloatArray, FloatArray]:
    """Return each block's peak absolute response, and the typical peak of its neighborhood."""
    peaks, has_metal = texture.compute_block_peaks(responses, spans, block_height, block_width)
    if not has_metal.any():  # a short head or tail covers less than half of every block
        has_metal = peaks.any(axis=(0, 1)).view(np.uint8)
        if not spans[:, 1].any():  # and at this scale it misses every sampled row
            return peaks[0], np.full_like(peaks[0], _UNMEASURED_NOISE)
    return np.maximum(*peaks), texture.estimate_texture_noise(
        peaks, has_metal, float(search.dominant_polarity_weight)
    )


def _compute_noise_levels(
    texture_noise: FloatArray, illumination: FloatArray, search: SearchParameters, gain: int
) -> FloatArray:
    """Apply the noise floor and limit to `texture_noise`, of `gain` units per gray level."""
    block_illumination = np.asarray(
        cv2.resize(illumination, texture_noise.shape[:-3:-1]), np.float32
    )
    noise_levels = np.sqrt(
        texture_noise * texture_noise
        + np.square(block_illumination * (gain * search.min_noise_fraction))
    )
    return (
        np.minimum(noise_levels, block_illumination * (gain * search.max_noise_fraction))
        + 0.5 * gain**0.5
    )
