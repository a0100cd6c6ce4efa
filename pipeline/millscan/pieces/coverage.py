"""The coverage of a finished piece: the part of its expected outline that some camera saw well."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from millscan.pieces.camera_coverage import CameraCoverage, CoverageGap
from millscan.pieces.faces import FaceExtent, is_camera_beside_piece, measure_faces
from millscan.pieces.geometry import LineBox, compute_enclosing_box
from millscan.pieces.masked import compute_mask_ranges, compute_masked_gaps
from millscan.pieces.outline import (
    OutlineExpectations,
    OutlineSample,
    create_outline_sample,
    find_blind_lanes,
    find_metal_outside_view,
    find_missing_ends,
    find_missing_width,
)
from millscan.pieces.setup_context import SetupContext


@dataclass(frozen=True, slots=True)
class PieceCoverage:
    """The combined coverage of one piece by all its cameras.

    Attributes:
        metal_box: The bounds of the metal that was seen, or None if there was none.
        gaps: The areas of the expected outline that no camera saw well.
        inspected_fraction: The fraction of the expected outline's area that was inspected.
        outline: The observed outline, for comparison with later pieces. None without metal.
    """

    metal_box: LineBox | None
    gaps: list[CoverageGap]
    inspected_fraction: float
    outline: OutlineSample | None = None


def compute_coverage(
    coverages: dict[str, CameraCoverage], context: SetupContext, expectations: OutlineExpectations
) -> PieceCoverage:
    """Compare what the cameras saw of a finished piece with its expected outline.

    Args:
        coverages: By camera name, for the cameras that sent frames of the piece.
        context: The piece's setup.
        expectations: What is known about the outline besides the piece's own frames.
    """
    transforms = context.transforms
    recorded_gaps = [gap for coverage in coverages.values() for gap in coverage.gaps]
    if not (faces := measure_faces(coverages, transforms, context.tolerance)):
        return PieceCoverage(None, recorded_gaps, 0)
    piece_box = reduce(compute_enclosing_box, (face.metal_box for face in faces))
    is_single_frame = expectations.settings.by == "frame"
    # Continuous strip shows neither end. A piece that shows one end must show the other.
    if any(
        (coverage.is_head_in_view or coverage.is_tail_in_view)
        and coverage.metal_box
        and not coverage.gaps
        for coverage in coverages.values()
    ):
        expectations = expectations._replace(requires_visible_ends=True)

    gaps, missing_area = [], 0.0
    mean_camera_area = sum(face.width * face.length for face in faces) / sum(
        bool(coverage.metal_box) for coverage in coverages.values()
    )
    for camera in transforms:
        coverage = coverages.get(camera)
        if is_camera_beside_piece(camera, coverages, transforms, context.tolerance):
            # Its losses alongside the piece hide no metal. Elsewhere they could hide another piece.
            gaps += [gap for gap in coverages[camera].gaps if not _is_alongside(gap, piece_box)]
        elif coverage and coverage.metal_box:
            gaps += coverage.gaps
        else:
            reason = (
                "dark: the camera saw no metal"
                if coverage
                else "missing: the camera sent no frame of this piece"
            )
            gaps += [
                *(coverage.gaps if coverage else ()),
                CoverageGap(camera, *piece_box[1::2], reason),
            ]
            missing_area += mean_camera_area

    masked_gaps, _ = compute_masked_gaps(coverages, context)
    expected_area = inspected_area = 0.0
    for face in faces:
        if not is_single_frame:
            gaps += find_missing_ends(face, faces, piece_box, expectations)
            gaps += find_metal_outside_view(face, faces, expectations)
        gaps += find_blind_lanes(face, expectations.settings.join_mm)
        cameras = {coverage.camera for coverage in face.coverages if coverage.metal_box}
        grid = _CoverageGrid(
            face, [gap for gap in gaps + masked_gaps if gap.camera in cameras], context
        )
        gaps = [
            gap for gap in gaps if not (gap.camera in cameras and grid.is_seen_by_neighbor(gap))
        ]
        expected_area, inspected_area = (
            expected_area + grid.expected_area,
            inspected_area + grid.inspected_area,
        )
        if cameras and (missing_width := find_missing_width(face, faces, expectations)):
            gaps.append(CoverageGap(min(cameras), *piece_box[1::2], missing_width[1]))
            missing_area += max(missing_width[0] * face.length - grid.expected_area, 0)
    gaps.sort(key=lambda gap: (gap.start_position, gap.camera))
    inspected_fraction = inspected_area / (expected_area + missing_area)
    return PieceCoverage(
        piece_box, gaps + masked_gaps, inspected_fraction, create_outline_sample(faces)
    )


def _is_alongside(gap: CoverageGap, piece_box: LineBox) -> bool:
    """Return whether `gap` lies wholly within the y range of `piece_box`."""
    return piece_box[1] <= gap.start_position and gap.end_position <= piece_box[3]


class _CoverageGrid:
    """One face's outline, cut into rectangles at the sides of every field of view, mask and gap.

    Args:
        face: The observed extent. The outline also covers all of `gaps`.
        gaps: Those of the face's cameras.
        context: The piece's setup.
    """

    def __init__(self, face: FaceExtent, gaps: list[CoverageGap], context: SetupContext) -> None:
        self.expected_area = self.inspected_area = face.width * face.length
        if not gaps:
            return
        views = [
            (coverage, field, [x_range for _, x_range in compute_mask_ranges(coverage, context)])
            for coverage in face.coverages
            if coverage.metal_box and (field := coverage.field_x_range)
        ]
        outline_xs = [*face.metal_box[::2], *(x for gap in gaps for x in gap.x_range or ())]
        view_xs = [x for _, field, masks in views for x_range in (field, *masks) for x in x_range]
        self._xs = np.unique(np.clip(outline_xs + view_xs, min(outline_xs), max(outline_xs)))
        self._ys = np.unique([*face.metal_box[1::2], *(y for gap in gaps for y in gap[1:3])])
        self._is_seen = np.zeros((len(self._ys) - 1, len(self._xs) - 1), bool)
        # Cameras may be this far out of line without a lane between them.
        margin = context.line.pieces.join_mm / 2 * (len(views) > 1)
        for coverage, (left, right), masks in views:
            is_seen = np.zeros_like(self._is_seen)
            is_seen[:, self._select_cells(self._xs, (left - margin, right + margin))] = True
            for x_range in masks:
                is_seen[:, self._select_cells(self._xs, x_range)] = False
            for gap in (gap for gap in gaps if gap.camera == coverage.camera):
                is_seen[self._select_gap_cells(gap)] = False
            self._is_seen |= is_seen
        heights, widths = np.diff(self._ys), np.diff(self._xs)
        self.expected_area = float(heights.sum() * widths.sum())
        self.inspected_area = min(float(heights @ self._is_seen @ widths), self.expected_area)

    def is_seen_by_neighbor(self, gap: CoverageGap) -> bool:
        """Return whether other cameras saw all of `gap`. False if it spans its camera's full view."""
        is_seen = self._is_seen[self._select_gap_cells(gap)]
        return gap.x_range is not None and is_seen.size > 0 and bool(is_seen.all())

    def _select_gap_cells(self, gap: CoverageGap) -> tuple[slice, slice]:
        """Return the row and column slices in `gap`, with all columns if it has no `x_range`."""
        columns = self._select_cells(self._xs, gap.x_range) if gap.x_range else slice(None)
        return self._select_cells(self._ys, (gap.start_position, gap.end_position)), columns

    @staticmethod
    def _select_cells(boundaries: NDArray[np.float64], extent: tuple[float, float]) -> slice:
        """Return the cells between the sorted `boundaries` that lie wholly within `extent`."""
        start = int(np.searchsorted(boundaries, extent[0]))
        return slice(start, max(int(np.searchsorted(boundaries, extent[1], "right")) - 1, start))
