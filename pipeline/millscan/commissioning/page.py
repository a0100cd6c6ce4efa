"""The commissioning check of a site, and its HTML report."""

from pathlib import Path
from typing import Any

from millscan.commissioning.camera import (
    CameraAssessment,
    SampleInspector,
    encode_jpeg,
    evaluate_camera,
    save_flat_field,
)
from millscan.commissioning.findings import Diagnostic, DiagnosticCollector
from millscan.commissioning.geometry import (
    TargetSize,
    group_transforms_by_face,
    measure_line_geometry,
    stitch_camera_images,
)
from millscan.commissioning.links import check_plant_connections
from millscan.commissioning.samples import PieceSample, collect_samples
from millscan.config.job import Job
from millscan.config.products import ERROR_ATTRIBUTE_KEY
from millscan.config.setup import Setup
from millscan.core.file_names import sanitize_file_name
from millscan.pieces.camera_coverage import CameraCoverage
from millscan.pieces.geometry import CameraTransform, FrameLocation, create_camera_transforms
from millscan.pieces.masked import compute_masked_gaps, is_allowed_gap
from millscan.pieces.setup_context import SetupContext
from millscan.reports.render import create_template_environment, write_page

_STITCHED_WIDTH_PX, _MAX_STITCHED_ROWS = 2200, 1200


def check_site(
    job: Job,
    report_path: Path,
    *,
    target_size_mm: TargetSize | None,
    flat_field_directory: Path | None,
    timeout_s: float,
) -> list[Diagnostic]:
    """Check a site's recipes, connections, cameras and geometry without starting a run.

    Args:
        job: The site and its loaded setups.
        report_path: The HTML report to write.
        target_size_mm: The width and optional length of the sampled piece, to measure the scale.
        flat_field_directory: Where to save a flat-field image per camera. None saves none.
        timeout_s: The maximum wait for each plant connection and for each camera's stream.

    Returns:
        The diagnostics: faults first, then warnings, then passed checks.

    Raises:
        ConfigError: `report_path` is a directory.
    """
    collector, inspector = DiagnosticCollector(), SampleInspector(job)
    for recipe_name in dict.fromkeys(
        loaded_recipe.recipe.name
        for setup in job.get_active_setups()
        for loaded_recipe in setup.list_recipes()
    ):
        collector.add_info(
            f"Recipe {recipe_name}", "The recipe loads, and its rules match its classes."
        )
    check_plant_connections(job.site, timeout_s, collector)
    lines = {
        line_name: _check_line(
            job,
            line_name,
            inspector,
            DiagnosticCollector(line_name, collector.diagnostics),
            target_size_mm,
            flat_field_directory,
            timeout_s,
        )
        for line_name in job.site.get_selected_lines()
    }
    diagnostics = sorted(
        collector.diagnostics,
        key=lambda diagnostic: ("fault", "warning", "ok").index(diagnostic.level),
    )
    write_page(
        report_path,
        create_template_environment().get_template("check.html"),
        diagnostics=diagnostics,
        lines=lines,
    )
    return diagnostics


def _check_line(
    job: Job,
    line_name: str,
    inspector: SampleInspector,
    collector: DiagnosticCollector,
    target_size_mm: TargetSize | None,
    flat_field_directory: Path | None,
    timeout_s: float,
) -> dict[str, Any]:
    """Check one line's cameras, geometry and masks, and return its template context."""
    line, setup = job.site.lines[line_name], job.get_active_setup(line_name, None)
    samples, faults = collect_samples(job, line_name, timeout_s)
    sample_setups = [_select_sample_setup(job, line_name, sample, collector) for sample in samples]
    assessments: dict[str, CameraAssessment] = {}
    for camera_name, camera in line.cameras.items():
        if camera_name in faults:
            collector.add_fault(camera_name, f"{faults[camera_name].rstrip('.')}.")
        if camera.node:
            collector.add_warning(
                camera_name,
                f"The camera was not checked. Run this command on {camera.node}, without the "
                "camera's `node` setting.",
            )
        frames_by_piece = [
            [
                inspector.inspect_frame(sample_setup, camera_name, image)
                for image in sample.images_by_camera[camera_name]
            ]
            for sample, sample_setup in zip(samples, sample_setups, strict=True)
            if sample.images_by_camera.get(camera_name)
        ]
        if frames_by_piece:
            assessments[camera_name] = evaluate_camera(
                camera_name, setup, frames_by_piece, collector
            )
        if flat_field_directory and (
            metal_frames := [
                inspected
                for piece_frames in frames_by_piece
                for inspected in piece_frames
                if inspected.frame.health
            ]
        ):
            save_flat_field(
                metal_frames,
                path := flat_field_directory
                / f"{sanitize_file_name(line_name)}-{sanitize_file_name(camera_name)}.png",
            )
            collector.add_info(
                camera_name, f"The flat field was saved. Set flat_field: {path.absolute()}"
            )
    is_backlit = setup.main.recipe.region.surround == "bright"
    measurements = measure_line_geometry(
        line, samples, target_size_mm, collector, is_backlit=is_backlit
    )
    _check_masks(setup, assessments, collector)
    transforms_by_title = {
        "as measured": {
            camera_name: measurement.transform for camera_name, measurement in measurements.items()
        }
    }
    if line.has_scale and any(measurement.settings for measurement in measurements.values()):
        transforms_by_title = {
            "as configured": create_camera_transforms(line)
        } | transforms_by_title
    elif line.has_scale:
        transforms_by_title = {"as configured": create_camera_transforms(line)}
    best_sample = max(samples, key=lambda sample: len(sample.images_by_camera), default=None)
    return {
        "line": line,
        "assessments": assessments,
        "measurements": measurements,
        "stitched_images": [
            (face, title, jpeg)
            for face, face_cameras in group_transforms_by_face(
                create_camera_transforms(line)
            ).items()
            for title, transforms in transforms_by_title.items()
            if best_sample
            and len(face_cameras) > 1
            and line.pieces.by != "frame"
            and (
                jpeg := _render_stitched_jpeg(
                    best_sample, {name: transforms[name] for name in face_cameras}, assessments
                )
            )
        ],
    }


def _select_sample_setup(
    job: Job, line_name: str, sample: PieceSample, collector: DiagnosticCollector
) -> Setup:
    """Return the setup for `sample`, and report its attributes or why they select no product."""
    setup, attributes, doubt = job.select_setup(line_name, sample.piece_name, sample.attributes)
    if sample.piece_name and (error_message := doubt or attributes.get(ERROR_ATTRIBUTE_KEY)):
        hint = " This is expected if the plant sends the piece's attributes." * bool(
            job.site.alarms.configured_protocols
        )
        collector.add_warning(sample.piece_name, f"{error_message}.{hint}")
    elif sample.piece_name and attributes:
        attribute_text = ", ".join(f"{key} {value}" for key, value in attributes.items())
        collector.add_info(
            sample.piece_name,
            f"{attribute_text}{f': product {setup.product}' if setup.product else ''}.",
        )
    return setup


def _check_masks(
    setup: Setup, assessments: dict[str, CameraAssessment], collector: DiagnosticCollector
) -> None:
    """Add a warning if masks hide more of the metal than `pieces.max_masked_share` allows."""
    setup_context, coverages = SetupContext(setup), {}
    for camera_name, assessment in assessments.items():
        transform, location = (
            setup_context.transforms[camera_name],
            FrameLocation(camera_name, 0, None, 0, None, 0, *assessment.frame_size_px),
        )
        coverages[camera_name] = coverage = CameraCoverage(camera_name, 0)
        coverage.field_x_range = transform.to_line_box(location, (0, 0, *assessment.frame_size_px))[
            ::2
        ]
        coverage.metal_box = assessment.metal_range_px and transform.to_line_box(
            location, (assessment.metal_range_px[0], 0, assessment.metal_range_px[1], 1)
        )
    gaps, masked_fraction = compute_masked_gaps(coverages, setup_context)
    if not all(is_allowed_gap(gap.reason) for gap in gaps):
        collector.add_warning(
            "",
            f"Masks hide {masked_fraction:.1%} of the metal, so no piece can pass. Move the "
            "fixture, cover that lane with another camera, or raise pieces.max_masked_share.",
        )


def _render_stitched_jpeg(
    sample: PieceSample,
    transforms: dict[str, CameraTransform],
    assessments: dict[str, CameraAssessment],
) -> bytes | None:
    """Return a JPEG of the cameras' images stitched with `transforms`, or None if there is none."""
    x_ranges = [
        (
            transform.x_offset,
            transform.x_offset + assessments[camera_name].frame_size_px[0] * transform.x_scale,
        )
        for camera_name, transform in transforms.items()
        if camera_name in assessments
    ]
    pixel_size = (
        (max(end for _, end in x_ranges) - min(start for start, _ in x_ranges)) / _STITCHED_WIDTH_PX
        if x_ranges
        else 1
    )
    image = stitch_camera_images(sample, transforms, pixel_size, pixel_size)
    return None if image is None else encode_jpeg(image[:_MAX_STITCHED_ROWS])
