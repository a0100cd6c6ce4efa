"""The extent of a piece that is graded: its cropped ends, blocking gaps and inspected area."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from millscan.config.grading import GradingSettings
from millscan.pieces.camera_coverage import CoverageGap
from millscan.pieces.geometry import LineBox
from millscan.pieces.grading import EPSILON_MM, InspectedSurface
from millscan.pieces.masked import is_allowed_gap
from millscan.pieces.setup_context import SetupContext

Interval = tuple[float, float]


@dataclass(frozen=True, slots=True, eq=False)
class PieceExtent:
    """The geometry that grading needs, from a run or from stored rows, in line units.

    Attributes:
        metal_y_range: The y of the metal's head and tail. None if no metal was detected.
        metal_boxes: A face name and a bounding box of metal. A face may have several.
        gaps: All coverage gaps, whether or not they block a `pass`.
        has_inspected_metal: Whether any inspected frame contained metal.
    """

    metal_y_range: Interval | None
    metal_boxes: Sequence[tuple[str, LineBox]]
    gaps: Sequence[CoverageGap]
    has_inspected_metal: bool


def is_blocking_gap(
    gap: CoverageGap, metal_y_range: Interval | None, context: SetupContext
) -> bool:
    """Return whether `gap` prevents a `pass`: it is neither an allowed mask nor in a cropped end.

    A gap beyond the metal's end always blocks, because the true end is then unknown.

    Args:
        gap: A gap of the piece. The `grading` of its camera's recipe defines the cropped ends.
        metal_y_range: The y of the metal's head and tail, or None if no metal was detected.
        context: The piece's setup.
    """
    if is_allowed_gap(gap.reason):
        return False
    if metal_y_range is None or not context.line.has_scale:
        return True
    (head, tail), start, end = metal_y_range, gap.start_position, gap.end_position
    # The center test catches a gap beyond the end that is shorter than the tolerance.
    if not head < (start + end) / 2 < tail or max(head - start, end - tail) > context.tolerance:
        return True
    grading = context.setup.get_recipe(gap.camera).recipe.grading
    head_line, tail_line = compute_crop_boundaries(metal_y_range, grading, context)
    return end > head_line + EPSILON_MM and start < tail_line - EPSILON_MM


def compute_crop_boundaries(
    y_range: Interval, grading: GradingSettings, context: SetupContext
) -> Interval:
    """Return the y at which the cropped head ends, and the y at which the cropped tail starts.

    Args:
        y_range: The y of the piece's head and tail.
        grading: The source of the crop lengths. An end without one gives -inf or inf.
        context: The piece's setup. On a line with no scale, nothing is cropped.
    """
    has_scale = context.line.has_scale
    return (
        y_range[0] + grading.crop_head_mm if has_scale and grading.crop_head_mm else -math.inf,
        y_range[1] - grading.crop_tail_mm if has_scale and grading.crop_tail_mm else math.inf,
    )


def compute_uncropped_range(metal_y_range: Interval, context: SetupContext) -> Interval:
    """Return the part of `metal_y_range` that no rule set of `context` crops. It may be empty."""
    ranges = [metal_y_range]
    ranges += (
        compute_crop_boundaries(metal_y_range, grading, context)
        for grading in context.cameras_by_grading
    )
    return max(start for start, _ in ranges), min(end for _, end in ranges)


def compute_inspected_surfaces(
    extent: PieceExtent, cameras: Iterable[str], crop_boundaries: Interval, context: SetupContext
) -> list[InspectedSurface]:
    """Return the metal that each of `cameras` inspected between `crop_boundaries`.

    Stored rows have one outline per face, so a face's cameras get equal fractions of its width.

    Args:
        extent: The piece's outlines and gaps.
        cameras: Camera names. One whose face showed no metal is omitted.
        crop_boundaries: The result of `compute_crop_boundaries`.
        context: The piece's setup.
    """
    surfaces, faces = [], [transform.face for transform in context.transforms.values()]
    for camera in cameras:
        face = context.transforms[camera].face
        if not (boxes := [box for box_face, box in extent.metal_boxes if box_face == face]):
            continue
        lefts, starts, rights, ends = zip(*boxes, strict=True)
        start, end = max(min(starts), crop_boundaries[0]), min(max(ends), crop_boundaries[1])
        if end <= start:
            continue
        width, full_width_gaps = (max(rights) - min(lefts)) / faces.count(face), []
        for gap in (gap for gap in extent.gaps if gap.camera == camera):
            if gap.x_range:
                gap_length = min(gap.end_position, end) - max(gap.start_position, start)
                gap_width = min(gap.x_range[1], max(rights)) - max(gap.x_range[0], min(lefts))
                width -= max(gap_width, 0) * max(gap_length, 0) / (end - start)
            else:
                full_width_gaps.append((gap.start_position, gap.end_position))
        length = sum(y1 - y0 for y0, y1 in subtract_intervals((start, end), full_width_gaps))
        surfaces.append(InspectedSurface(face, width, length))
    return surfaces


def subtract_intervals(interval: Interval, cuts: Iterable[Interval]) -> list[Interval]:
    """Return the non-empty parts of `interval` that are outside all `cuts`, in ascending order."""
    (start, end), parts = interval, []
    for cut_start, cut_end in [*sorted(cuts), (end, end)]:
        parts.append((start, min(cut_start, end)))
        start = max(start, cut_end)
    return [(y0, y1) for y0, y1 in parts if y1 > y0]
