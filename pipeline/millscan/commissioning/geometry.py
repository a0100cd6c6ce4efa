"""Measurement of a line's camera geometry, and its comparison with the site's settings."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import cast

import cv2
import numpy as np

from millscan.commissioning.findings import DiagnosticCollector
from millscan.commissioning.overlap import measure_overlap
from millscan.commissioning.samples import PieceSample
from millscan.commissioning.target import measure_target
from millscan.config.line import Line
from millscan.core.arrays import GrayImage
from millscan.pieces.geometry import CameraTransform, create_camera_transforms

TargetSize = tuple[float, float | None]
"""A calibration target's width and length in mm. The length is None if it is unknown."""

# Relative differences: from the configured scale, and between cameras that share an encoder.
_SCALE_TOLERANCE, _SHARED_ENCODER_TOLERANCE = 0.005, 0.03
_POSITION_TOLERANCE_MM, _POSITION_TOLERANCE_PX = 1, 2


@dataclass(frozen=True, slots=True)
class MeasuredGeometry:
    """One camera's measured geometry.

    Attributes:
        settings: The values that could be measured, by their key in a site file: `mm_per_px`,
            `mm_per_row`, `offset_mm` and `lag_mm`.
        transform: The configured transform, updated with the measurements.
    """

    settings: dict[str, float]
    transform: CameraTransform


def stack_frames(
    sample: PieceSample, camera_name: str, transform: CameraTransform
) -> GrayImage | None:
    """Stack the frames of `camera_name` in `sample` vertically. Return None if it has none.

    The image is flipped if `transform` is mirrored, so that x on the line increases to the right.
    A frame whose width differs from the first frame's is omitted.
    """
    frames = sample.images_by_camera.get(camera_name)
    if not frames:
        return None
    stacked = np.vstack([image for image in frames if image.shape[1] == frames[0].shape[1]])
    return stacked[:, ::-1] if transform.mirrored else stacked


def rescale_image(
    image: GrayImage, transform: CameraTransform, x_scale: float, y_scale: float
) -> GrayImage:
    """Resample `image` from the pixel size of `transform` to `x_scale` by `y_scale` line units."""
    size = [
        round(side_px * old_scale / new_scale)
        for side_px, old_scale, new_scale in zip(
            image.shape[::-1],
            (transform.x_scale, transform.y_scale),
            (x_scale, y_scale),
            strict=True,
        )
    ]
    return cast(
        GrayImage,
        cv2.resize(image, [max(side_px, 1) for side_px in size], interpolation=cv2.INTER_AREA),
    )


def stitch_camera_images(
    sample: PieceSample, transforms: dict[str, CameraTransform], x_scale: float, y_scale: float
) -> GrayImage | None:
    """Stitch several cameras' frames into one image, averaging them where they overlap.

    Args:
        sample: The frames of one piece.
        transforms: The cameras to include, by name, with the transforms that position them.
        x_scale: Line units per output column.
        y_scale: Line units per output row.

    Returns:
        The image, or None if none of those cameras has a frame in `sample`.
    """
    placements = [
        (
            rescale_image(image, transform, x_scale, y_scale),
            round(transform.x_offset / x_scale),
            round(-transform.y_lag / y_scale),
        )
        for camera_name, transform in transforms.items()
        if (image := stack_frames(sample, camera_name, transform)) is not None
    ]
    if not placements:
        return None
    x0, y0 = (min(placement[i] for placement in placements) for i in (1, 2))
    x1, y1 = (
        max(placement[i] + placement[0].shape[2 - i] for placement in placements) for i in (1, 2)
    )
    pixel_sums, image_counts = np.zeros((2, y1 - y0, x1 - x0), np.uint16)
    for image, x, y in placements:
        window = np.s_[y - y0 : y - y0 + image.shape[0], x - x0 : x - x0 + image.shape[1]]
        pixel_sums[window] += image
        image_counts[window] += 1
    return (pixel_sums // image_counts.clip(1)).astype(np.uint8)


def group_transforms_by_face(
    transforms: dict[str, CameraTransform],
) -> dict[str, dict[str, CameraTransform]]:
    """Group `transforms` by face and then by camera name, in ascending order of `x_offset`."""
    transforms_by_face: dict[str, dict[str, CameraTransform]] = {}
    for camera_name, transform in sorted(transforms.items(), key=lambda item: item[1].x_offset):
        transforms_by_face.setdefault(transform.face, {})[camera_name] = transform
    return transforms_by_face


def measure_line_geometry(
    line: Line,
    samples: list[PieceSample],
    target_size_mm: TargetSize | None,
    collector: DiagnosticCollector,
    *,
    is_backlit: bool,
) -> dict[str, MeasuredGeometry]:
    """Measure each camera's scale, offset and lag, and return them by camera name.

    Args:
        line: The configured line, whose settings are compared with the measurements.
        samples: The sampled pieces. Offsets and lags are measured where their images overlap.
        target_size_mm: The size of the first piece that has both sides in view. If it is None, the
            scale is not measured.
        collector: Receives a diagnostic for each measurement, and for each that failed.
        is_backlit: Whether the target is darker than its background.
    """
    configured = create_camera_transforms(line)
    transforms, measured_keys = dict(configured), {name: set[str]() for name in configured}
    for camera_name, transform in configured.items() if target_size_mm else ():
        images = (stack_frames(sample, camera_name, transform) for sample in samples)
        if target_size_mm and (scale := _measure_scale(images, target_size_mm, is_backlit)):
            transforms[camera_name] = replace(
                transform,
                x_scale=scale[0],
                y_scale=scale[1] or transform.y_scale * scale[0] / transform.x_scale,
            )
            measured_keys[camera_name] = {"mm_per_px", "mm_per_row"} if scale[1] else {"mm_per_px"}
    for face_transforms in group_transforms_by_face(transforms).values():
        if line.pieces.by != "frame":
            _align_cameras(
                face_transforms,
                samples,
                measured_keys,
                collector,
                line.has_scale or all(measured_keys[name] for name in face_transforms),
            )
        if target_size_mm and not all(
            "mm_per_px" in measured_keys[name] for name in face_transforms
        ):
            _apply_stitched_scale(
                face_transforms, samples, target_size_mm, measured_keys, collector, is_backlit
            )
        transforms |= face_transforms
    _unify_row_scales(transforms, configured, measured_keys)
    measurements = {}
    for camera_name, transform in transforms.items():
        has_scale = line.has_scale or "mm_per_px" in measured_keys[camera_name]
        settings = {
            key: value
            for key, value in _to_site_settings(transform).items()
            if key in measured_keys[camera_name] and has_scale
        }
        measurements[camera_name] = MeasuredGeometry(settings, transform)
        _compare_settings(
            camera_name,
            settings,
            _to_site_settings(configured[camera_name]) if line.has_scale else {},
            line,
            collector,
        )
    return measurements


def _unify_row_scales(
    transforms: dict[str, CameraTransform],
    configured: dict[str, CameraTransform],
    measured_keys: dict[str, set[str]],
) -> None:
    """Give cameras that share an encoder their mean measured `mm_per_row`, in place.

    Any difference between them would accumulate along a belt. Cameras are assumed to share an
    encoder if their configured values are equal and their measured values are close.
    """
    for y_scale in {transform.y_scale for transform in configured.values()}:
        group = [name for name, transform in configured.items() if transform.y_scale == y_scale]
        scales = [transforms[name].y_scale for name in group if "mm_per_row" in measured_keys[name]]
        if scales and max(scales) < (1 + _SHARED_ENCODER_TOLERANCE) * min(scales):
            for name in group:
                transforms[name] = replace(transforms[name], y_scale=sum(scales) / len(scales))
                measured_keys[name].add("mm_per_row")


def _to_site_settings(transform: CameraTransform) -> dict[str, float]:
    """Return `transform` as rounded site settings. Adding 0 converts -0.0 to 0.0."""
    scales = {
        "mm_per_px": float(f"{transform.x_scale:.4g}"),
        "mm_per_row": float(f"{transform.y_scale:.4g}"),
    }
    return scales | {
        "offset_mm": round(transform.x_offset, 1) + 0,
        "lag_mm": round(transform.y_lag, 1) + 0,
    }


def _measure_scale(
    images: Iterable[GrayImage | None], target_size_mm: TargetSize, is_backlit: bool
) -> TargetSize | None:
    """Return the mm per column and per row in the first image with a measurable target, or None.

    The mm per row is None unless the target's length is both known and in view.
    """
    sizes_px = (
        measure_target(np.ascontiguousarray(image), is_backlit=is_backlit)
        for image in images
        if image is not None
    )
    if (size_px := next(filter(None, sizes_px), None)) is None:
        return None
    return (
        target_size_mm[0] / size_px[0],
        target_size_mm[1] / size_px[1] if target_size_mm[1] and size_px[1] else None,
    )


def _align_cameras(
    face_transforms: dict[str, CameraTransform],
    samples: list[PieceSample],
    measured_keys: dict[str, set[str]],
    collector: DiagnosticCollector,
    has_scale: bool,
) -> None:
    """Set each camera's offset and lag from its overlap with its left neighbor.

    `face_transforms` and `measured_keys` are updated in place.
    """
    initial = dict(face_transforms)
    for left_name, right_name in pairwise(initial):
        left, right = face_transforms[left_name], initial[right_name]
        stacked_pairs = (
            (stack_frames(sample, left_name, left), stack_frames(sample, right_name, right))
            for sample in samples
        )
        image_pairs = [
            (left_image, rescale_image(right_image, right, left.x_scale, left.y_scale))
            for left_image, right_image in stacked_pairs
            if left_image is not None and right_image is not None
        ]
        offset, lag = (
            right.x_offset - initial[left_name].x_offset,
            right.y_lag - initial[left_name].y_lag,
        )
        tolerance_px = max(
            _POSITION_TOLERANCE_MM / left.x_scale * has_scale, _POSITION_TOLERANCE_PX
        )
        overlap = (
            measure_overlap(
                image_pairs, expected_lag_rows=round(lag / left.y_scale), tolerance_px=tolerance_px
            )
            if image_pairs
            else None
        )
        if overlap and overlap.offset_px is not None:
            offset = overlap.offset_px * left.x_scale
            measured_keys[right_name].add("offset_mm")
            if not has_scale:
                collector.add_info(
                    right_name,
                    f"The camera is offset by {overlap.offset_px:.0f} pixels from {left_name}. "
                    "Pass --target to measure it in mm.",
                )
        elif image_pairs:
            collector.add_warning(
                right_name,
                f"The offset from {left_name} could not be measured. The fields of view must "
                "overlap by 16 to 1,000 pixels: check `mirrored`, and sample a piece with a mark "
                "in the overlap.",
            )
        if overlap and overlap.lag_rows is not None:
            lag = overlap.lag_rows * left.y_scale
            measured_keys[right_name].add("lag_mm")
        face_transforms[right_name] = replace(
            right, x_offset=left.x_offset + offset, y_lag=left.y_lag + lag
        )


def _apply_stitched_scale(
    face_transforms: dict[str, CameraTransform],
    samples: list[PieceSample],
    target_size_mm: TargetSize,
    measured_keys: dict[str, set[str]],
    collector: DiagnosticCollector,
    is_backlit: bool,
) -> None:
    """Measure the scale in the stitched image, for a target wider than one field of view.

    `face_transforms` and `measured_keys` are updated in place. The ratios between the cameras'
    scales are preserved.
    """
    (camera_name, first), *other_cameras = face_transforms.items()
    is_aligned = other_cameras and all(
        "offset_mm" in measured_keys[name] for name, _ in other_cameras
    )
    images = (
        stitch_camera_images(sample, face_transforms, first.x_scale, first.y_scale)
        for sample in samples
        if is_aligned
    )
    if (scale := _measure_scale(images, target_size_mm, is_backlit)) is None:
        collector.add_warning(
            camera_name,
            "The scale could not be measured: no piece has both sides visible against the belt.",
        )
        return
    x_factor = scale[0] / first.x_scale
    y_factor = scale[1] / first.y_scale if scale[1] else x_factor
    for camera_name, transform in face_transforms.items():
        offset, lag = (
            (transform.x_offset - first.x_offset) * x_factor,
            (transform.y_lag - first.y_lag) * y_factor,
        )
        face_transforms[camera_name] = replace(
            transform,
            x_scale=transform.x_scale * x_factor,
            y_scale=transform.y_scale * y_factor,
            x_offset=first.x_offset + offset,
            y_lag=first.y_lag + lag,
        )
        measured_keys[camera_name] |= {"mm_per_px", "mm_per_row"} if scale[1] else {"mm_per_px"}


def _compare_settings(
    camera_name: str,
    measured: dict[str, float],
    configured: dict[str, float],
    line: Line,
    collector: DiagnosticCollector,
) -> None:
    """Add a diagnostic per measured setting: a warning if its configured value is too far off."""
    for key, value in measured.items():
        is_scale = key.startswith("mm_per")
        if key not in configured:
            collector.add_info(camera_name, f"Set {key}: {value:g}.")
        elif abs(value - configured[key]) > (
            _SCALE_TOLERANCE * value
            if is_scale
            else max(line.pieces.join_mm / 2, _POSITION_TOLERANCE_MM)
        ):
            consequence = (
                "Sizes will be wrong"
                if is_scale
                else "Defects in the overlap will be counted twice"
            )
            collector.add_warning(
                camera_name,
                f"{key} is {configured[key]:g} in the site file, but measures {value:g}. "
                f"{consequence}.",
            )
        else:
            collector.add_info(
                camera_name, f"{key} measures {value:g}, which matches the site file."
            )
