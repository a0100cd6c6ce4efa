"""The state of one pass of one piece under the cameras, and the computation of its result."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from millscan.config.line import Line, PieceSettings
from millscan.config.products import PieceAttributes
from millscan.pieces.camera_coverage import CameraCoverage, CoverageGap
from millscan.pieces.coverage import PieceCoverage, compute_coverage
from millscan.pieces.defect_table import DefectTable
from millscan.pieces.defects import Defect
from millscan.pieces.extent import (
    PieceExtent,
    compute_crop_boundaries,
    compute_inspected_surfaces,
    compute_uncropped_range,
    is_blocking_gap,
)
from millscan.pieces.grading import (
    EPSILON_MM,
    DefectColumns,
    Grade,
    evaluate_rules,
    select_contributing_defects,
    select_most_severe_grade,
)
from millscan.pieces.outline import OutlineExpectations, OutlineSample
from millscan.pieces.repeats import RepeatSeries, find_repeats
from millscan.pieces.setup_context import SetupContext

NO_METAL_REASON = "no metal inspected"
FULLY_CROPPED_REASON = "no metal remains after cropping"
_SIDE_FACES = {"side", "left", "right", "edge"}
_MIN_MAIN_FACE_FRACTION = 0.9  # of the widest face's `pieces.width_mm`; a narrower face is a side
_MAX_UNPRUNED_DEFECT_COUNT = 64  # above this, `IncrementalGrader` drops those that cannot count


@dataclass(slots=True)
class Piece:
    """The accumulated state of one pass of one piece. Positions are in line units.

    Attributes:
        name: The piece's identifier.
        pass_id: An ID that distinguishes passes with the same name.
        sequence: A counter that increases with each pass on the line.
        is_provisional: Whether neither a file name nor the plant supplied `name`.
        y_origin: The offset that is subtracted from every y in the results.
        end_position: The highest y of its metal, or of lost frames that may have been metal.
        frame_count: The number of its frames, including lost ones.
        inspected_frame_count: The number of its inspected frames that contained metal.
        start_time_us: The earliest frame timestamp, if any frame has one.
        end_time_us: The latest frame timestamp, if any frame has one.
        dismissed_count: The number of its finalized detections that were dismissed as harmless.
        coverage_by_camera: The coverage of each camera that has sent a segment of it.
        open_defects: The defects that may still grow.
        defect_table: The finalized defects, excluding dismissed ones.
        has_timed_out: Whether it was closed only because no more frames arrived.
        continued_pass_id: The pass that held its earlier frames, if it was reopened.
        is_truncated: Whether it was closed by the end of an archive, which may still grow.
        setup: The ID of the setup under which it is inspected.
        attributes: Its attributes, from its files and from the plant.
        doubt: The reason why its setup or its expected size may be wrong, if they may.
        previous_announcement_time_s: `TrackerState.last_announcement_time_s` before it began.
        partition_day: The day partition in which all its rows are stored.
    """

    name: str
    pass_id: str
    sequence: int
    is_provisional: bool = False
    y_origin: float = 0
    end_position: float = 0
    frame_count: int = 0
    inspected_frame_count: int = 0
    start_time_us: int | None = None
    end_time_us: int | None = None
    dismissed_count: int = 0
    coverage_by_camera: dict[str, CameraCoverage] = field(default_factory=dict)
    open_defects: list[Defect] = field(default_factory=list)
    defect_table: DefectTable = field(default_factory=DefectTable)
    has_timed_out: bool = False
    continued_pass_id: str | None = None
    is_truncated: bool = False
    setup: str = ""
    attributes: PieceAttributes = field(default_factory=dict)
    doubt: str | None = None
    previous_announcement_time_s: float = 0
    partition_day: str | None = None


@dataclass(frozen=True, slots=True, eq=False)
class PieceGrade:
    """The result of grading a piece.

    Attributes:
        grade: The most severe grade, which is the piece's verdict.
        defect_columns: The graded defects. None if there are none.
        repeats: The periodic series among the defects.
        rule_grades: The grades of all matching rules, and not only the most severe.
        blocking_gaps: The gaps that prevent a `pass`.
    """

    grade: Grade
    defect_columns: DefectColumns | None
    repeats: list[RepeatSeries]
    rule_grades: list[Grade] = field(default_factory=list)
    blocking_gaps: list[CoverageGap] = field(default_factory=list)


@dataclass(frozen=True, slots=True, eq=False)
class PieceResult:
    """The coverage and the grade of a finished piece."""

    coverage: PieceCoverage
    piece_grade: PieceGrade


def parse_first_frame_number(pass_id: str) -> int:
    """Return the first frame's number from a `pass_id` such as `top/24` or `top/24+100`."""
    return int(pass_id.rpartition("/")[2].partition("+")[0])


def compute_piece_result(
    piece: Piece,
    context: SetupContext,
    outline_samples: list[OutlineSample],
    *,
    requires_visible_ends: bool,
) -> PieceResult:
    """Compute the coverage and the grade of a finished piece.

    Args:
        piece: Its `doubt` is set if an attribute for its expected size is missing or invalid.
        context: The context of the piece's setup.
        outline_samples: The outlines of the line's latest pieces.
        requires_visible_ends: Whether a head or tail that was not in view is a coverage gap.
    """
    expectations = OutlineExpectations(
        _resolve_piece_settings(piece, context),
        outline_samples,
        context.tolerance,
        context.line.has_scale,
        requires_visible_ends,
        piece.has_timed_out,
    )
    coverage = compute_coverage(piece.coverage_by_camera, context, expectations)
    extent = PieceExtent(
        coverage.metal_box[1::2] if coverage.metal_box else None,
        [
            (context.transforms[camera].face, camera_coverage.metal_box)
            for camera, camera_coverage in piece.coverage_by_camera.items()
            if camera_coverage.metal_box
        ],
        coverage.gaps,
        has_inspected_metal=piece.inspected_frame_count > 0,
    )
    return PieceResult(coverage, grade_piece(piece, context, extent))


def _resolve_piece_settings(piece: Piece, context: SetupContext) -> PieceSettings:
    """Return the line's piece settings, with the expected size from the piece's attributes.

    A configured size attribute that is missing or invalid sets `piece.doubt`.
    """
    attribute_settings, settings = context.line.attributes, context.line.pieces
    for key, name in (
        ("width_mm", attribute_settings.width_from),
        ("length_mm", attribute_settings.length_from),
    ):
        if name is None:
            continue
        value = piece.attributes.get(name)
        if size_mm := _parse_millimeters(value or ""):
            size = _assign_face_widths(context.line, size_mm) if key == "width_mm" else size_mm
            settings = settings.model_copy(update={key: size})
        elif not piece.doubt:
            reason = f"{name} is {value}, which is no plain number" if value else f"no {name}"
            piece.doubt = f"unknown size: {reason}"
    return settings


def _assign_face_widths(line: Line, width_mm: float) -> dict[str, float]:
    """Return `width_mm` for the piece's widest faces. A side keeps its own `pieces.width_mm`."""
    faces = {camera.face for camera in line.cameras.values()}
    declared_widths = {face: line.pieces.get_min_width_mm(face) for face in faces}
    max_width = max(width or math.inf for width in declared_widths.values())
    widths = {}
    for face, declared_width in declared_widths.items():
        is_narrow = bool(declared_width and declared_width < _MIN_MAIN_FACE_FRACTION * max_width)
        is_side = is_narrow or face.casefold() in _SIDE_FACES
        if face.casefold() in {"top", "bottom"} or not is_side or len(faces) == 1:
            widths[face] = width_mm
        elif declared_width:
            widths[face] = declared_width
    return widths


def _parse_millimeters(text: str) -> float | None:
    """Return the length in `text`, or None if it is invalid or locale-dependent (1,250, 1.250)."""
    number = text.lower().removesuffix("mm").strip().replace(",", ".")
    integer_digits, _, fraction_digits = number.partition(".")
    is_decimal = integer_digits.isdecimal() and (not fraction_digits or fraction_digits.isdecimal())
    is_ambiguous = len(fraction_digits) == 3 and len(integer_digits) <= 3
    return (
        float(number) if is_decimal and not is_ambiguous and math.isfinite(float(number)) else None
    )


def grade_piece(piece: Piece, context: SetupContext, extent: PieceExtent) -> PieceGrade:
    """Find the periodic series among a piece's defects, and evaluate its gaps and the rules.

    Args:
        piece: Only its `doubt` and the defects in its `defect_table` are graded.
        context: The setup whose rules apply.
        extent: The piece's metal and gaps.
    """
    gaps = [gap for gap in extent.gaps if is_blocking_gap(gap, extent.metal_y_range, context)]
    incomplete_reason = (
        "gap in coverage" if gaps else None if extent.has_inspected_metal else NO_METAL_REASON
    )
    rule_grades, columns, repeats = [], None, []
    if extent.metal_y_range:
        start, end = compute_uncropped_range(extent.metal_y_range, context)
        if end - start <= EPSILON_MM and (start, end) != extent.metal_y_range:
            rule_grades.append(Grade("hold", FULLY_CROPPED_REASON))
    if piece.defect_table:
        head, tail = extent.metal_y_range or (0, 0)
        columns = _build_defect_columns(piece.defect_table, context, (head, tail))
        # An end that was not seen may lie anywhere in its gap, so the crop starts beyond the gap.
        outer_range = (
            min([head, *(gap.start_position for gap in gaps)]),
            max([tail, *(gap.end_position for gap in gaps)]),
        )
        rule_sets = []
        for grading, cameras in context.cameras_by_grading.items():
            crop_boundaries = compute_crop_boundaries(
                outer_range if extent.metal_y_range else (-math.inf, math.inf), grading, context
            )
            surfaces = (
                compute_inspected_surfaces(extent, cameras, crop_boundaries, context)
                if any(rule.min_count_per_m2 for rule in grading.rules)
                else None
            )
            rule_sets.append(
                (grading, columns.compute_scope_mask(cameras, crop_boundaries), surfaces)
            )
        is_graded = np.logical_or.reduce([scope_mask for _, scope_mask, _ in rule_sets])
        repeats = _find_piece_repeats(columns, np.flatnonzero(is_graded), context)
        periods = np.full(len(piece.defect_table), np.nan)
        for series in repeats:
            periods[series.member_indices] = series.period
        columns = replace(columns, is_repeating=~np.isnan(periods), repeat_periods=periods)
        for rule_set in rule_sets:
            rule_grades += evaluate_rules(columns, *rule_set)
    grade = select_most_severe_grade(
        rule_grades, incomplete_reason=incomplete_reason, doubt=piece.doubt
    )
    return PieceGrade(grade, columns, repeats, rule_grades, gaps)


def _find_piece_repeats(
    columns: DefectColumns, graded_indices: NDArray[np.intp], context: SetupContext
) -> list[RepeatSeries]:
    """Return the periodic series on each surface, among the defects at `graded_indices`."""
    min_repeats = min(grading.min_repeats for grading in context.cameras_by_grading)
    if len(graded_indices) < min_repeats:
        return []
    records, repeats = columns.defect_records, []
    surface_ids = np.array([context.transforms[name].surface_id for name in columns.camera_names])[
        records["camera"][graded_indices]
    ]
    x, y = (records["x0"] + records["x1"]) / 2, (records["y0"] + records["y1"]) / 2
    rules = (rule for grading in context.cameras_by_grading for rule in grading.rules)
    known_periods = sorted(
        {period for rule in rules if context.line.has_scale and (period := rule.period_range_mm)}
    )
    for surface_id in np.unique(surface_ids):
        indices = graded_indices[surface_ids == surface_id]
        repeats += [
            RepeatSeries(indices[series.member_indices], series.period, series.missed_count)
            for series in find_repeats(
                x[indices],
                y[indices],
                tolerance=context.tolerance,
                min_count=min_repeats,
                known_periods=known_periods,
            )
        ]
    return repeats


class IncrementalGrader:
    """A grader for an open piece, whose cost per frame does not grow with the piece's length.

    Args:
        piece: The open piece. Each call reads the rows added to its `defect_table` since the last.
        context: The setup whose rules apply.
    """

    def __init__(self, piece: Piece, context: SetupContext) -> None:
        self.piece, self._context = piece, context
        # The finalized defects that may still count toward a rule.
        self._contributing_indices: list[int] = []
        self._processed_row_count = 0
        # With `context.defers_alarms`: the last call's open defects by key, and a heap of the
        # finalized ones that may yet prove to be in the cropped tail, by the tail y that rules
        # it out. The `Defect` is None if it was finalized before this grader was created.
        self._previous_open_defects: dict[tuple[str, int, int], Defect] = {}
        self._deferred_rows: list[tuple[float, int, Defect | None]] = []

    def grade_open_defects(self, open_defects: list[Defect]) -> Iterator[tuple[Defect, Grade]]:
        """Yield each of `open_defects` with every grade that it is already certain to cause.

        Repeats, densities and the tail zone are not known before the piece ends, so they match
        nothing here. With `context.defers_alarms`, a defect is graded once more when it is both
        finalized and clear of the cropped tail.
        """
        piece, context = self.piece, self._context
        boxes = [
            coverage.metal_box
            for coverage in piece.coverage_by_camera.values()
            if coverage.metal_box
        ]
        # Later frames can only extend this range, and so only shrink the cropped set.
        y_range = (
            min((box[1] for box in boxes), default=0),
            max((box[3] for box in boxes), default=0),
        )
        released_defects = self._consume_finalized_rows(open_defects, y_range[1])
        if not open_defects and not released_defects:
            return
        rule_sets = [
            (grading, cameras, compute_crop_boundaries(y_range, grading, context))
            for grading, cameras in context.cameras_by_grading.items()
        ]
        indices = self._contributing_indices
        defect_table = piece.defect_table.select_rows(indices)
        for defect in open_defects:
            defect_table.add_defect(defect)
        columns = replace(
            _build_defect_columns(defect_table, context, (y_range[0], np.inf)),
            first_open_index=len(indices),
            has_pending_edges=len(context.transforms) > 1,
        )
        defects = [*map(released_defects.get, indices), *open_defects]
        grades, keep_mask = list[Grade](), np.zeros(len(defects), bool)
        should_prune = len(indices) > _MAX_UNPRUNED_DEFECT_COUNT
        for grading, cameras, crop_boundaries in rule_sets:
            scope_mask = columns.compute_scope_mask(cameras, crop_boundaries)
            grades += evaluate_rules(columns, grading, scope_mask)
            if should_prune:
                is_finalized = np.arange(len(defects)) < len(indices)
                keep_mask |= select_contributing_defects(
                    columns, grading, scope_mask & is_finalized
                )
        if should_prune:
            self._contributing_indices = np.array(indices)[keep_mask[: len(indices)]].tolist()
        for grade in grades:
            for index in grade.defect_indices.tolist():
                if (graded_defect := defects[index]) is not None:
                    yield graded_defect, grade

    def _consume_finalized_rows(
        self, open_defects: list[Defect], tail_y: float
    ) -> dict[int, Defect]:
        """Extend `_contributing_indices`, and return the deferred defects now due, by row index.

        Args:
            open_defects: The defects that a later call may find finalized.
            tail_y: The highest y of the metal so far.
        """
        defect_table, context = self.piece.defect_table, self._context
        new_indices = range(self._processed_row_count, len(defect_table))
        self._processed_row_count = len(defect_table)
        if not context.defers_alarms:
            self._contributing_indices += new_indices
            return {}
        records = defect_table.select_rows(list(new_indices)).to_defect_records()
        keys = defect_table.get_defect_keys(records)
        for index, key, y0 in zip(new_indices, keys, records["y0"].tolist(), strict=True):
            crop_mm = context.recipes[key[0]].grading.crop_tail_mm * context.line.has_scale
            defect = self._previous_open_defects.get(key)
            heapq.heappush(self._deferred_rows, (y0 + crop_mm + EPSILON_MM, index, defect))
        self._previous_open_defects = {defect.key: defect for defect in open_defects}
        released_defects = {}
        while self._deferred_rows and self._deferred_rows[0][0] < tail_y:
            _, index, defect = heapq.heappop(self._deferred_rows)
            self._contributing_indices.append(index)
            if defect is not None:
                released_defects[index] = defect
        return released_defects


def _build_defect_columns(
    defect_table: DefectTable, context: SetupContext, metal_y_range: tuple[float, float]
) -> DefectColumns:
    """Return the columns of `defect_table`, with no defect marked as repeating."""
    defect_records = defect_table.to_defect_records()
    return DefectColumns(
        defect_records,
        labels=np.array(defect_table.label_names)[defect_records["label"]],
        faces=np.array([context.transforms[camera].face for camera in defect_table.camera_names])[
            defect_records["camera"]
        ],
        is_repeating=np.zeros(len(defect_records), bool),
        metal_y_range=metal_y_range,
        has_scale=context.line.has_scale,
        doubted_indices=defect_table.doubted_indices,
        outline_areas=defect_table.outline_areas,
        camera_names=defect_table.camera_names,
    )
