"""A piece's expected outline, and the parts of it in which the cameras saw no metal.

The expected outline comes from the settings and attributes, from the piece's other faces and visible
edges, and from the line's earlier pieces.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from millscan.config.line import PieceSettings
from millscan.pieces.camera_coverage import CameraCoverage, CoverageGap
from millscan.pieces.faces import FaceExtent
from millscan.pieces.geometry import LineBox

OUTLINE_SAMPLE_COUNT = 9
"""The number of earlier pieces whose outlines a line remembers."""

_WIDTH_TOLERANCE_FRACTION = 0.02  # of `pieces.width_mm`
_FACE_WIDTH_TOLERANCE_FRACTION = 0.05  # between two faces, for a bevel or an inexact scale
_FACE_LENGTH_TOLERANCE_FRACTION = 0.02
# How far a skewed or curved end may lie from square, as a fraction of the width: between the extents
# of two faces, and between those of two cameras on one face.
_FACE_SKEW_FRACTION, _CAMERA_SKEW_FRACTION = 0.05, 0.1
_OPPOSITE_FACES = ({"top", "bottom"}, {"left", "right"})
_MIN_EQUAL_WIDTH_SAMPLE_COUNT = 3  # before any other two faces are expected to be equally wide

_MISSING_FILES_SUFFIX = ", and files may be missing there"
_TIMEOUT_REASON = "missing: the frames stopped before the tail"
_NO_MARKER_REASON = "missing: the end marker never came, so frames may be missing from the tail"
_OUTSIDE_VIEW_REASON = "outside: the metal runs past the side of the field of view"


@dataclass(slots=True)
class OutlineSample:
    """The outline of one earlier piece that had no gap.

    Attributes:
        widths: By surface, in line units.
        visible_edges: By surface, whether the near and the far edge were in view.
    """

    widths: dict[str, float]
    visible_edges: dict[str, tuple[bool, bool]]


class OutlineExpectations(NamedTuple):
    """What is known about a piece's outline besides its own frames.

    Attributes:
        settings: The line's piece settings, with the size from the piece's attributes.
        samples: The outlines of the line's latest pieces.
        tolerance: The maximum offset between two observations of a point, in line units.
        has_scale: Whether line units are millimeters, so that faces can be compared in width.
        requires_visible_ends: Whether the head and the tail must be in view.
        has_timed_out: Whether the piece was closed only because no more frames came.
    """

    settings: PieceSettings
    samples: list[OutlineSample]
    tolerance: float
    has_scale: bool
    requires_visible_ends: bool
    has_timed_out: bool


def create_outline_sample(faces: list[FaceExtent]) -> OutlineSample:
    """Return the summary of a finished piece's `faces` that later pieces are compared with."""
    return OutlineSample(
        {face.surface_id: face.width for face in faces},
        {face.surface_id: (face.has_visible_edge(0), face.has_visible_edge(1)) for face in faces},
    )


def find_missing_ends(
    face: FaceExtent, faces: list[FaceExtent], piece_box: LineBox, expectations: OutlineExpectations
) -> Iterator[CoverageGap]:
    """Yield the ranges at the head and the tail of `face` that one of its cameras did not see.

    Args:
        face: The face to check.
        faces: All of the piece's faces, including `face`.
        piece_box: The bounds of the metal on all faces.
        expectations: What else is known about the outline.
    """
    all_coverages = [coverage for other in faces for coverage in other.coverages]
    has_end_signal = any(coverage.has_end_signal for coverage in all_coverages)
    has_gaps = False
    for coverage in face.coverages:
        if coverage.metal_box:
            gaps = _find_missing_camera_ends(
                coverage, face, piece_box, expectations, has_end_signal
            )
            has_gaps |= bool(gaps)
            yield from gaps
    # Lengths are compared and not positions, so an inexact `lag_mm` does not matter here.
    longest = max(faces, key=lambda other: other.length)
    max_difference = (
        expectations.tolerance
        + _FACE_LENGTH_TOLERANCE_FRACTION * longest.length
        + _FACE_SKEW_FRACTION * max(other.width for other in faces)
    )
    if (
        not has_gaps
        and face.coverages
        and (difference := longest.length - face.length) > max_difference
    ):
        _, start, _, end = face.metal_box
        is_head_short = start - longest.metal_box[1] > longest.metal_box[3] - end
        y_range = (start - difference, start) if is_head_short else (end, end + difference)
        yield CoverageGap(
            face.coverages[0].camera, *y_range, "missing: another camera saw a longer piece"
        )


def _find_missing_camera_ends(
    coverage: CameraCoverage,
    face: FaceExtent,
    piece_box: LineBox,
    expectations: OutlineExpectations,
    has_end_signal: bool,
) -> list[CoverageGap]:
    """Return gaps for the head and tail of the piece that the camera did not image.

    A gap results from a required end that was not seen, a timeout, a missing end marker, metal that
    another camera saw beyond this one's, or a length below `pieces.length_mm`.
    """
    assert coverage.metal_box is not None
    settings, tolerance, camera = expectations.settings, expectations.tolerance, coverage.camera
    start = min([coverage.metal_box[1], *(gap.start_position for gap in coverage.gaps)])
    end = max([coverage.metal_box[3], *(gap.end_position for gap in coverage.gaps)])
    missing_length = max((settings.length_mm or 0) - (end - start), 0)
    # A camera that saw an end must agree with its neighbors. One whose frames begin or end on metal
    # must have imaged all the metal that any camera saw.
    skew_tolerance = tolerance + _CAMERA_SKEW_FRACTION * face.width
    gaps = []

    # On continuous strip divided by the plant's end signals, inspection joins the first piece late.
    has_started_mid_piece = (
        settings.by == "belt" and coverage.has_end_signal and not coverage.is_after_end_signal
    )
    is_head_required = (
        expectations.requires_visible_ends or has_started_mid_piece or coverage.missing_head_count
    )
    expected_start, max_offset = (
        (face.metal_box[1], skew_tolerance)
        if coverage.is_head_in_view
        else (piece_box[1], tolerance)
    )
    if is_head_required and not coverage.is_head_in_view:
        length = missing_length or coverage.frame_length * (coverage.missing_head_count or 1)
        suffix = _MISSING_FILES_SUFFIX * bool(coverage.missing_head_count)
        gaps.append(
            CoverageGap(camera, start - length, start, f"missing: the head was not seen{suffix}")
        )
    elif start > expected_start + max_offset:
        reason = "missing: another camera saw metal earlier"
        gaps.append(CoverageGap(camera, expected_start, start, reason))

    is_length_unconfirmed = bool(missing_length or not settings.length_mm)
    has_markers = settings.end_marker and settings.by in {"folder", "pattern"}
    tail_reason = None
    if expectations.has_timed_out and not coverage.has_end_signal and is_length_unconfirmed:
        tail_reason = _TIMEOUT_REASON
    elif expectations.requires_visible_ends or coverage.missing_tail_count:
        suffix = _MISSING_FILES_SUFFIX * bool(coverage.missing_tail_count)
        tail_reason = f"missing: the tail was not seen{suffix}"
    elif has_markers and not has_end_signal:
        tail_reason = _NO_MARKER_REASON
    expected_end, max_offset = (
        (face.metal_box[3], skew_tolerance)
        if coverage.is_tail_in_view
        else (piece_box[3], tolerance)
    )
    if tail_reason and not coverage.is_tail_in_view:
        length = missing_length or coverage.frame_length * (coverage.missing_tail_count or 1)
        gaps.append(CoverageGap(camera, end, end + length, tail_reason))
    elif end < expected_end - max_offset:
        reason = "missing: another camera saw a longer piece"
        gaps.append(CoverageGap(camera, end, expected_end, reason))
    elif not gaps and missing_length:
        reason = "missing: shorter than pieces.length_mm"
        gaps.append(CoverageGap(camera, end, end + missing_length, reason))
    return gaps


def find_metal_outside_view(
    face: FaceExtent, faces: list[FaceExtent], expectations: OutlineExpectations
) -> Iterator[CoverageGap]:
    """Yield the areas beside the combined field of view of `face` into which its metal ran.

    Metal that reaches the side of the view is a gap if that edge is expected in view: it was in view
    elsewhere on this piece, on most earlier pieces, or on a face of equal width. On a line that never
    shows the edge, the field of view is all that is to be inspected.

    Args:
        face: The face to check.
        faces: All of the piece's faces, including `face`.
        expectations: What else is known about the outline.
    """
    samples = [sample for sample in expectations.samples if face.surface_id in sample.widths]
    full_widths = [
        other.width
        for other in _list_equally_wide_faces(face, faces, expectations)
        if other.has_visible_edge(0) and other.has_visible_edge(1)
    ]
    is_narrower_than_full = any(
        face.width < width - expectations.tolerance for width in full_widths
    )
    earlier_widths = [sample.widths[face.surface_id] for sample in samples]
    expected_width = max(full_widths or [median(earlier_widths or [0])])
    for side, coverage in enumerate(face.outer_coverages):
        if coverage is None or coverage.field_x_range is None:
            continue
        visible_count = sum(sample.visible_edges[face.surface_id][side] for sample in samples)
        if face.has_visible_edge(side) or 2 * visible_count > len(samples) or is_narrower_than_full:
            border = coverage.field_x_range[side]
            depth = max(expected_width - face.width, expectations.tolerance)
            x_range = (border, border + depth) if side else (border - depth, border)
            for contact_side, start, end in coverage.border_contacts:
                if contact_side == side:
                    yield CoverageGap(coverage.camera, start, end, _OUTSIDE_VIEW_REASON, x_range)


def find_missing_width(
    face: FaceExtent, faces: list[FaceExtent], expectations: OutlineExpectations
) -> tuple[float, str] | None:
    """Return the expected width of `face` and the gap's reason, if it showed too little metal.

    Args:
        face: The face to check.
        faces: All of the piece's faces, including `face`.
        expectations: What else is known about the outline.
    """
    tolerance, prefix = expectations.tolerance, f"narrow: {face.width:.0f} mm of metal showed, and"
    min_width = expectations.settings.get_min_width_mm(face.surface_id)
    if min_width and face.width < min_width * (1 - _WIDTH_TOLERANCE_FRACTION) - tolerance:
        return min_width, f"{prefix} pieces.width_mm is {min_width:g}"
    # A face with an edge outside the view shows less than its width, which is a gap of its own.
    if face.has_visible_edge(0) and face.has_visible_edge(1):
        for other in _list_equally_wide_faces(face, faces, expectations):
            if other.width > face.width and not _are_widths_equal(
                face.width, other.width, tolerance
            ):
                return other.width, f"{prefix} {other.width:.0f} mm on the face {other.surface_id}"
    return None


def find_blind_lanes(face: FaceExtent, join_mm: float) -> Iterator[CoverageGap]:
    """Yield the bands of `face` between two cameras' fields of view that are wider than `join_mm`."""
    views = [
        (coverage.field_x_range, coverage.metal_box, coverage.camera)
        for coverage in face.coverages
        if coverage.field_x_range
    ]
    for (near_field, near_box, _), (far_field, far_box, camera) in pairwise(views):
        width = far_field[0] - near_field[1]
        has_metal = (near_box and near_box[2] >= near_field[1] - join_mm) or (
            far_box and far_box[0] <= far_field[0] + join_mm
        )
        if width > join_mm and has_metal:
            reason = f"blind: no camera sees a lane {width:.0f} mm wide"
            yield CoverageGap(camera, *face.metal_box[1::2], reason, (near_field[1], far_field[0]))


def _list_equally_wide_faces(
    face: FaceExtent, faces: list[FaceExtent], expectations: OutlineExpectations
) -> list[FaceExtent]:
    """Return the other faces that should be as wide as `face`: by name, or on all earlier pieces."""
    name, settings, samples = face.surface_id, expectations.settings, expectations.samples

    def is_equally_wide(other_name: str) -> bool:
        """Return whether face `other_name` is expected to be as wide as face `name`.

        Their minimum widths must match, and they must be opposite faces or have had equal widths in
        all samples, given enough samples.
        """
        if settings.get_min_width_mm(name) != settings.get_min_width_mm(other_name):
            return False
        widths = [
            (sample.widths[name], sample.widths[other_name])
            for sample in samples
            if {name, other_name} <= sample.widths.keys()
        ]
        return {name.casefold(), other_name.casefold()} in _OPPOSITE_FACES or (
            len(widths) >= _MIN_EQUAL_WIDTH_SAMPLE_COUNT
            and all(_are_widths_equal(*pair, expectations.tolerance) for pair in widths)
        )

    return [
        other
        for other in faces
        if expectations.has_scale and other is not face and is_equally_wide(other.surface_id)
    ]


def _are_widths_equal(first: float, second: float, tolerance: float) -> bool:
    """Return whether the widths differ by at most `tolerance` plus a fraction of the larger."""
    return abs(first - second) <= tolerance + _FACE_WIDTH_TOLERANCE_FRACTION * max(first, second)
