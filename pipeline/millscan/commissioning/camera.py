"""Assessment of one camera's image quality, using the same stages as a run."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from millscan.commissioning.findings import DiagnosticCollector
from millscan.commissioning.focus import MIN_TEXTURE_SHARPNESS, measure_texture_sharpness
from millscan.config.job import Job
from millscan.config.setup import Setup
from millscan.core.arrays import GrayImage
from millscan.core.errors import ConfigError, UnreadableError
from millscan.core.page import ImagePage
from millscan.core.status import FrameStatus
from millscan.engine.source import FrameSource
from millscan.engine.stage_router import StageRouter
from millscan.engine.stages import STAGE_NAMES
from millscan.images.cells import CELL_PX
from millscan.images.frames import Frame
from millscan.images.health import ImageHealth
from millscan.images.scale import shrink_image
from millscan.images.tile_statistics import compute_nan_quantile
from millscan.images.view_faults import collect_fault_masks, find_view_faults

_MIN_BRIGHTNESS_LEVEL, _MAX_SATURATED_FRACTION, _MIN_EDGE_SHARPNESS = 60, 0.005, 0.2
_MIN_SHRUNK_EDGE_SHARPNESS = 0.35  # the same blur as `_MIN_EDGE_SHARPNESS`, at half the resolution
_MIN_FIXTURE_CONTRAST, _FIXTURE_MARGIN_PX = 0.2, 32
_PREVIEW_WIDTH_PX, _MAX_PREVIEW_ROWS = 1000, 700
_ROI_BGR, _DETECTION_BGR, _MASK_BGR = (90, 200, 60), (40, 40, 230), (0, 170, 255)


@dataclass(frozen=True, slots=True, eq=False)
class InspectedFrame:
    """One sampled frame that has passed through the inspection stages.

    Attributes:
        source_image: The (H, W) image at the camera's resolution, before any correction.
        frame: The frame's status, image quality metrics and detections.
        metal_cells: The ROI, as a mask of the inspected cells. None if no ROI was computed.
        shrink: The downscaling factor from the source image to the working image.
    """

    source_image: GrayImage
    frame: Frame
    metal_cells: GrayImage | None
    shrink: int


@dataclass(frozen=True, slots=True)
class CameraAssessment:
    """One camera's measurements, for the commissioning report.

    Attributes:
        preview_jpeg: One piece's frames, annotated with the ROI, masks and detections.
        frame_size_px: The width and height of a frame.
        metal_range_px: The left and right limits of the metal. None if no metal was detected.
        health: The median image quality metrics. None if no metal was detected.
        edge_sharpness: The median sharpness of the metal's side edges, where 1 is a perfect step.
            None if no edge is in view.
        illumination_profile: The metal's brightness, from 0 to 1, at 200 positions across the field
            of view. It is 0 outside the metal, and empty if no metal was detected.
    """

    preview_jpeg: bytes
    frame_size_px: tuple[int, int]
    metal_range_px: tuple[int, int] | None
    health: ImageHealth | None
    edge_sharpness: float | None
    illumination_profile: list[float]


class SampleInspector:
    """An in-process pipeline of the inspection stages, for sampled frames.

    Args:
        job: The site and its setups. Every active recipe is loaded, which also validates it.
    """

    def __init__(self, job: Job) -> None:
        self._source, self._stage_routers = (
            FrameSource(job.site),
            [StageRouter(stage_name) for stage_name in STAGE_NAMES],
        )
        self._source.load_setups(job.get_active_setups())
        for router in self._stage_routers:
            router.load_setups(job.get_active_setups(), None)

    def inspect_frame(
        self, setup: Setup, camera_name: str, source_image: GrayImage
    ) -> InspectedFrame:
        """Inspect `source_image` with the recipe of `camera_name` in `setup`, and no baseline."""
        frame = Frame((setup.line_name, camera_name), 0, 0, ImagePage(""), setup_id=setup.id)
        recipe, metal_cells = setup.get_recipe(camera_name).recipe, None
        try:
            working_image = self._source.create_working_image(frame, source_image)
        except UnreadableError as error:
            frame.record_loss(FrameStatus.UNREADABLE, str(error))
            return InspectedFrame(source_image, frame, None, recipe.shrink)
        for router in self._stage_routers:
            router.process_frames([frame], [working_image])
            metal_cells = frame.region.cell_mask if frame.region else metal_cells
        if frame.tiles and frame.status is FrameStatus.INSPECTED:
            fault_masks = collect_fault_masks(frame.tiles, recipe, is_width_known=False)
            frame.record_view_faults(find_view_faults(frame.tiles, frame.finds, fault_masks))
        return InspectedFrame(source_image, frame, metal_cells, recipe.shrink)


def evaluate_camera(
    camera_name: str,
    setup: Setup,
    frames_by_piece: list[list[InspectedFrame]],
    collector: DiagnosticCollector,
) -> CameraAssessment:
    """Check a camera's exposure, focus, masks and fixtures, and return its measurements.

    Args:
        camera_name: A camera of `setup.line`.
        setup: The line's setup, which has the camera's masks.
        frames_by_piece: The camera's frames for each sampled piece. There must be at least one.
        collector: Receives the diagnostics.
    """
    all_frames = [inspected for piece_frames in frames_by_piece for inspected in piece_frames]
    metal_frames = [inspected for inspected in all_frames if inspected.frame.health]
    height, width = all_frames[0].source_image.shape
    loss_counts = Counter(
        f"{inspected.frame.status}: {inspected.frame.detail}"
        for inspected in all_frames
        if inspected.frame.status.is_loss
    )
    for loss, count in loss_counts.most_common(1):
        collector.add_warning(
            camera_name,
            f"{loss_counts.total()} of {len(all_frames)} frames would not count as inspected. "
            f"{count} are {loss}.",
        )
    for mask in setup.line.cameras[camera_name].masks:
        if mask.left_px >= width:
            collector.add_warning(
                camera_name, f"The mask {mask.name} is outside the frame's {width} columns."
            )
    preview_jpeg = _render_preview_jpeg(
        max(
            frames_by_piece,
            key=lambda frames: sum(bool(inspected.frame.health) for inspected in frames),
        )
    )
    if not metal_frames:
        collector.add_warning(
            camera_name,
            "No metal was detected. If a piece was in view, check the lighting and the exposure.",
        )
        return CameraAssessment(preview_jpeg, (width, height), None, None, None, [])
    health = ImageHealth(
        *np.median([inspected.frame.health or () for inspected in metal_frames], axis=0).tolist()
    )
    sharpness_values = [
        inspected.frame.tiles.edge_sharpness
        for inspected in metal_frames
        if inspected.frame.tiles and inspected.frame.tiles.edge_sharpness
    ]
    edge_sharpness = float(np.median(sharpness_values)) if sharpness_values else None
    if focus_warning := _diagnose_focus(metal_frames, edge_sharpness):
        collector.add_warning(camera_name, focus_warning)
    if health.saturation > _MAX_SATURATED_FRACTION:
        collector.add_warning(
            camera_name, f"{health.saturation:.1%} of the metal is saturated. Shorten the exposure."
        )
    elif health.brightness < _MIN_BRIGHTNESS_LEVEL:
        collector.add_warning(
            camera_name,
            f"The metal is underexposed, at gray level {health.brightness:.0f} of 255. "
            "Increase the illumination.",
        )
    elif not focus_warning:
        collector.add_info(
            camera_name,
            f"{len(metal_frames)} of {len(all_frames)} frames contain metal, "
            f"at gray level {health.brightness:.0f} of 255.",
        )
    for left, right in _find_fixture_columns(metal_frames):
        collector.add_warning(
            camera_name,
            "A vertical band appears in most frames. If it is a fixture, add "
            f"masks: [{{left_px: {left}, right_px: {right}}}].",
        )
    spans = [span for inspected in metal_frames for span in inspected.frame.spans if span.is_metal]
    metal_range = min(span.left for span in spans), max(span.right for span in spans)
    profile = (
        cv2.resize(
            compute_illumination_profile(metal_frames)[None], (200, 1), interpolation=cv2.INTER_AREA
        )[0]
        / 255
    )
    profile[: metal_range[0] * 200 // width] = profile[-(-metal_range[1] * 200 // width) :] = 0
    return CameraAssessment(
        preview_jpeg, (width, height), metal_range, health, edge_sharpness, profile.tolist()
    )


def _diagnose_focus(metal_frames: list[InspectedFrame], edge_sharpness: float | None) -> str | None:
    """Return a warning unless `edge_sharpness` or the texture shows that the image is sharp.

    Soft edges alone prove nothing, because they may be rounded or in shadow. The texture is
    measured at up to twice the working resolution, because blur lowers the contrast of small
    defects before it spans several working pixels.
    """
    shrink = metal_frames[0].shrink
    min_edge_sharpness = _MIN_EDGE_SHARPNESS if shrink == 1 else _MIN_SHRUNK_EDGE_SHARPNESS
    if edge_sharpness and edge_sharpness >= min_edge_sharpness:
        return None
    texture_sharpness = 0.0
    for inspected in metal_frames:
        image = shrink_image(inspected.source_image, -(-shrink // 2))
        texture_sharpness = max(texture_sharpness, measure_texture_sharpness(image))
        if texture_sharpness >= MIN_TEXTURE_SHARPNESS:
            return None
    if edge_sharpness:
        return "The metal's edges are blurred. Check the focus."
    if texture_sharpness:
        return "The metal's texture has no fine detail. Check the focus."
    return (
        "No edge or fine texture is in view, so the camera may be out of focus. Check the focus, "
        "and sample a piece with an edge or a sharp mark in view."
    )


def compute_illumination_profile(metal_frames: list[InspectedFrame]) -> NDArray[np.float32]:
    """Return the (W,) median gray level of each source column within the ROIs of `metal_frames`.

    A column without metal is interpolated from its neighbors. A frame whose width differs from the
    first frame's is ignored.
    """
    width, sampled_rows = metal_frames[0].source_image.shape[1], []
    for inspected in metal_frames:
        if inspected.metal_cells is not None and inspected.source_image.shape[1] == width:
            cell_size_px = CELL_PX * inspected.shrink
            is_metal = inspected.metal_cells.repeat(cell_size_px, axis=1)[:, :width]
            sampled_rows.append(
                np.where(is_metal, inspected.source_image[::cell_size_px], np.float32(np.nan))
            )
    medians = compute_nan_quantile(np.vstack(sampled_rows), 0.5)
    metal_columns = np.flatnonzero(~np.isnan(medians))
    return np.interp(np.arange(width), metal_columns, medians[metal_columns]).astype(np.float32)


def save_flat_field(metal_frames: list[InspectedFrame], path: Path) -> None:
    """Save a camera's illumination profile as a 16-row flat-field image.

    Args:
        metal_frames: Frames of uniform, defect-free metal.
        path: The PNG file to create. Missing parent directories are created.

    Raises:
        ConfigError: `path` exists.
    """
    if path.exists():
        raise ConfigError(f"{path} exists. Choose another --flat-field directory.")
    path.parent.mkdir(parents=True, exist_ok=True)
    image = np.tile(compute_illumination_profile(metal_frames).round().astype(np.uint8), (16, 1))
    path.write_bytes(cv2.imencode(".png", image)[1].tobytes())


def _find_fixture_columns(metal_frames: list[InspectedFrame]) -> list[tuple[int, int]]:
    """Return the source column ranges that are persistently darker or brighter than the metal.

    Ranges near the metal's edges, and those that a mask already covers, are excluded.
    """
    frame_spans = [
        (inspected, span)
        for inspected in metal_frames
        for span in inspected.frame.spans
        if span.is_metal
    ]
    width = metal_frames[0].source_image.shape[1]
    sampled_rows = [
        inspected.source_image[span.top : span.bottom : 4]
        for inspected, span in frame_spans
        if inspected.source_image.shape[1] == width
    ]
    column_levels = np.median(np.vstack(sampled_rows), axis=0).astype(np.uint8)
    metal_left, metal_right = map(
        int, np.median([(span.left, span.right) for _, span in frame_spans], axis=0)
    )
    metal_levels = column_levels[None, metal_left:metal_right]
    baseline = cv2.medianBlur(metal_levels, min(width // 4, 254) | 1)
    is_outlier = (np.abs(metal_levels / baseline.clip(1) - 1) > _MIN_FIXTURE_CONTRAST).view(
        np.uint8
    )
    is_outlier = cv2.dilate(is_outlier, np.ones((1, 7), np.uint8))[0]
    outlier_ranges = (
        (metal_left + np.flatnonzero(np.diff(is_outlier, prepend=0, append=0)))
        .reshape(-1, 2)
        .tolist()
    )
    masked_ranges = [
        (start * metal_frames[0].shrink, end * metal_frames[0].shrink)
        for start, end in metal_frames[0].frame.masked_columns
    ]
    return [
        (left, right)
        for left, right in outlier_ranges
        if metal_left + _FIXTURE_MARGIN_PX < left < right < metal_right - _FIXTURE_MARGIN_PX
        and not any(start <= left and right <= end for start, end in masked_ranges)
    ]


def _render_preview_jpeg(piece_frames: list[InspectedFrame]) -> bytes:
    """Return the stacked source images, annotated with the ROI boundary, masks and detections."""
    source_scale, previews = (
        _PREVIEW_WIDTH_PX / piece_frames[0].source_image.shape[1],
        list[NDArray[Any]](),
    )
    for inspected in piece_frames:
        size = _PREVIEW_WIDTH_PX, max(round(len(inspected.source_image) * source_scale), 1)
        resized = cv2.resize(inspected.source_image, size, interpolation=cv2.INTER_AREA)
        preview, working_scale = (
            cv2.cvtColor(resized, cv2.COLOR_GRAY2BGR),
            source_scale * inspected.shrink,
        )
        for left, right in inspected.frame.masked_columns:
            masked_pixels = preview[:, round(left * working_scale) : round(right * working_scale)]
            masked_pixels[:] = masked_pixels // 2 + np.array(_MASK_BGR, np.uint8) // 2
        if inspected.metal_cells is not None:
            roi_mask = cv2.resize(inspected.metal_cells, size, interpolation=cv2.INTER_NEAREST)
            preview[cv2.dilate(roi_mask, np.ones((5, 5), np.uint8)) > roi_mask] = _ROI_BGR
        finds = inspected.frame.finds
        for box in (
            (finds.xyxy[~finds.dismissed] * working_scale).astype(int).tolist() if finds else ()
        ):
            cv2.rectangle(preview, box[:2], box[2:], _DETECTION_BGR, 1)
        previews.append(preview)
    return encode_jpeg(np.vstack(previews)[:_MAX_PREVIEW_ROWS])


def encode_jpeg(image: NDArray[Any]) -> bytes:
    """Encode a uint8 grayscale or BGR `image` as a JPEG for the commissioning report."""
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 88])[1].tobytes()
