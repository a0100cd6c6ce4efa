"""Conversion of one line's frames, defects and pieces to table rows and counter updates."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import tzinfo
from typing import Any

import numpy as np
import pyarrow as pa

from millscan.config.setup import Setup
from millscan.core.status import FrameStatus
from millscan.pieces.defects import Defect
from millscan.pieces.geometry import (
    FrameLocation,
    LineBox,
    compute_enclosing_box,
    create_camera_transforms,
)
from millscan.pieces.piece import Piece, PieceGrade, PieceResult
from millscan.pieces.segments import FrameSegment
from millscan.pieces.setup_context import SetupContext
from millscan.results.counters import (
    DEFECT_LANE_COUNT,
    MAX_LOSS_MESSAGES,
    CameraCounters,
    LineCounters,
    RunCounters,
)
from millscan.results.retention import to_local_date
from millscan.results.schema import FORMAT, TABLE_SCHEMAS

MAX_DEFECT_IDS_PER_ROW = 10_000


class RowBuffer:
    """Rows that are buffered until the next commit.

    Args:
        run_id: The value of every row's `run` column.
    """

    def __init__(self, run_id: str) -> None:
        self._common_columns = {"run": run_id, "format_version": FORMAT}
        self._rows_by_table: dict[str, dict[str, list[dict[str, Any]]]] = {
            name: {} for name in TABLE_SCHEMAS
        }
        self._row_count = 0

    def __len__(self) -> int:
        return self._row_count

    def add_row(
        self, table_name: str, day: str, setup: Setup, piece: Piece | None, /, **values: Any
    ) -> None:
        """Buffer one row.

        Args:
            table_name: A key of `TABLE_SCHEMAS`.
            day: The row's partition key.
            setup: The source of `line`, `setup` and `recipe_hash`.
            piece: The source of `piece` and `pass_id`. None makes both empty strings.
            **values: The table's other columns. Omitted columns are null.
        """
        name, pass_id = (piece.name, piece.pass_id) if piece else ("", "")
        recipe_hash = setup.get_recipe(values.get("camera")).hash
        values.update(self._common_columns, line=setup.line_name, piece=name, pass_id=pass_id)
        values.update(setup=setup.id, recipe_hash=recipe_hash)
        self._rows_by_table[table_name].setdefault(day, []).append(values)
        self._row_count += 1

    def drain_tables(
        self, get_partition_day: Callable[[str], str] = str
    ) -> dict[str, dict[str, pa.Table]]:
        """Empty the buffer, and return its rows by table name and then by day.

        Rows are sorted by line, and by camera and frame where the table has a `frame` column.

        Args:
            get_partition_day: Maps a row's day to the day under which it is stored.
        """
        tables: dict[str, dict[str, pa.Table]] = {}
        for name, buffered_days in self._rows_by_table.items():
            rows_by_day: dict[str, list[dict[str, Any]]] = {}
            for day, rows in buffered_days.items():
                rows_by_day.setdefault(get_partition_day(day), []).extend(rows)
            for day, rows in rows_by_day.items():
                sort_keys = ("line", "camera", "frame") if "frame" in rows[0] else ("line",)
                table = pa.Table.from_struct_array(pa.array(rows, pa.struct(TABLE_SCHEMAS[name])))
                tables.setdefault(name, {})[day] = table.cast(TABLE_SCHEMAS[name]).sort_by(
                    [(key, "ascending") for key in sort_keys]
                )
            buffered_days.clear()
        self._row_count = 0
        return tables


def format_defect_id(line_name: str, defect_key: tuple[str, int, int]) -> str:
    """Return the ID `line/camera/frame/index` from `line_name` and the three in `defect_key`."""
    return "/".join(map(str, (line_name, *defect_key)))


class LineRowSink:
    """The `RowSink` of one line, which buffers its rows and updates its counters.

    Args:
        line_name: The line's name.
        setups: The setups by ID. The attribute `setups` must hold each one that a piece uses.
        row_buffer: Receives the rows.
        counters: The run's totals, which are updated in place.
        time_zone: The plant's time zone, which defines the partition days. None means this
            machine's.
    """

    def __init__(
        self,
        line_name: str,
        setups: Mapping[str, Setup],
        row_buffer: RowBuffer,
        counters: RunCounters,
        time_zone: tzinfo | None,
    ) -> None:
        self._line_name, self._row_buffer, self._loss_messages, self._time_zone = (
            line_name,
            row_buffer,
            counters.loss_messages,
            time_zone,
        )
        self._line_counters = counters.lines.setdefault(line_name, LineCounters())
        self._last_frame_time_us: int | None = None
        self.setups = setups
        self._setup: Setup | None = None

    def _select_setup(self, setup_id: str) -> None:
        """Use the setup `setup_id` and its camera geometry for the rows that follow."""
        if self._setup is None or self._setup.id != setup_id:
            self._setup = self.setups[setup_id]
            self._line = line = self._setup.line
            self._transforms, self._has_scale = create_camera_transforms(line), line.has_scale
            for camera in line.cameras:
                self._line_counters.cameras.setdefault(camera, CameraCounters())

    def _add_row(self, table_name: str, piece: Piece | None, /, **values: Any) -> None:
        """Buffer a row. All rows of a piece are stored under the day on which it started."""
        assert self._setup is not None
        day = (
            piece.partition_day
            if piece and piece.partition_day is not None
            else to_local_date(self._last_frame_time_us, self._time_zone)
        )
        if piece:
            piece.partition_day = day
        self._row_buffer.add_row(table_name, day, self._setup, piece, **values)

    def write_frame(self, segment: FrameSegment, piece: Piece | None) -> None:
        """Buffer and count the row of one frame.

        Args:
            segment: The frame's segment that carries its `frame_record`.
            piece: The frame's piece, or None for an empty belt between pieces.
        """
        frame_record, location = segment.frame_record, segment.location
        assert frame_record is not None
        self._select_setup(segment.setup)
        self._last_frame_time_us = location.time_us or self._last_frame_time_us
        self._add_row(
            "frames",
            piece,
            **_build_location_columns(location),
            status=frame_record.status,
            detail=frame_record.detail,
            width=frame_record.width,
            height=frame_record.height,
            bit_depth=frame_record.bit_depth,
            metal_share=frame_record.metal_share,
            span=frame_record.span,
            checksum=frame_record.checksum,
            row=piece
            and location.top_row
            - round(piece.y_origin / self._transforms[location.camera].y_scale),
        )
        counters, transform = (
            self._line_counters.cameras[location.camera],
            self._transforms[location.camera],
        )
        counters.frames_by_status[frame_record.status] += frame_record.span
        if (
            self._has_scale
            and FrameStatus(frame_record.status).was_searched
            and frame_record.metal_share
        ):
            pixel_count = location.width * location.height * frame_record.metal_share
            counters.inspected_area_m2 += pixel_count * transform.x_scale * transform.y_scale / 1e6
        if frame_record.is_depth_inferred and frame_record.bit_depth:
            counters.inferred_bit_depths.add(frame_record.bit_depth)
        counters.unfamiliar_frame_count += frame_record.is_unfamiliar
        loss_reason = (
            f"{frame_record.status}: {frame_record.detail}"
            if FrameStatus(frame_record.status).is_loss
            else segment.loss_reason
        )
        if loss_reason and len(self._loss_messages) < MAX_LOSS_MESSAGES:
            source = (
                location.source
                or f"{self._line_name}, {location.camera}, frame {location.frame_number}"
            )
            self._loss_messages.append(
                f"{source}{f', page {location.page_index}' * bool(location.page_index)}: "
                f"{loss_reason}"
            )

    def report_open_defects(
        self, defects: list[Defect], piece: Piece, context: SetupContext
    ) -> None:
        """Do nothing: a defect gets its row only once it is finalized."""

    def write_defect(self, defect: Defect, piece: Piece) -> None:
        """Buffer and count a finalized `defect` of `piece`, in `defects` or in `dismissed`."""
        location, label = defect.start_location, defect.label
        self._select_setup(piece.setup)
        transform = self._transforms[location.camera]
        left, top, right, bottom = transform.to_pixel_box(location, defect.box)
        self._add_row(
            "dismissed" if defect.is_dismissed else "defects",
            piece,
            defect_id=format_defect_id(self._line_name, defect.key),
            **_build_location_columns(location),
            x0=left,
            y0=top,
            x1=right,
            y1=bottom,
            row=self._to_pixel_row(location.camera, defect.box[1], piece),
            label=label,
            score=defect.score,
            strength=defect.strength,
            doubt=defect.doubt,
            face=transform.face,
            **self.build_position_columns(defect, piece),
            **self._build_mm_columns(
                edge_mm=defect.edge_distance, area_mm2=defect.outline_area or math.inf
            ),
            joined_ids=[format_defect_id(self._line_name, key) for key in defect.joined_keys],
            picture=defect.thumbnail or None,
        )
        counters = self._line_counters.cameras[location.camera]
        (counters.dismissed_by_label if defect.is_dismissed else counters.defects_by_label)[
            label
        ] += 1
        if not defect.is_dismissed:
            lane = (left + right) * DEFECT_LANE_COUNT // (2 * location.width)
            counters.defects_by_lane[min(max(lane, 0), DEFECT_LANE_COUNT - 1)] += 1

    def write_piece(self, piece: Piece, result: PieceResult) -> None:
        """Buffer and count a finished `piece`, with the verdict, gaps and repeats of `result`."""
        coverage, piece_grade, y_origin = result.coverage, result.piece_grade, piece.y_origin
        self._select_setup(piece.setup)
        for camera, start, end, reason, x_range in coverage.gaps:
            self._add_row(
                "gaps",
                piece,
                camera=camera,
                reason=reason,
                start_row=self._to_pixel_row(camera, start, piece),
                end_row=self._to_pixel_row(camera, end, piece),
                **self._build_mm_columns(start_mm=start - y_origin, end_mm=end - y_origin),
                **self._build_gap_x_columns(piece, camera, x_range) if x_range else {},
            )
        self.write_repeats(piece, piece_grade)
        x0, y0, x1, y1 = coverage.metal_box or (math.inf,) * 4
        self._add_row(
            "pieces",
            piece,
            provisional=piece.is_provisional,
            continues=piece.continued_pass_id,
            **self.build_verdict_columns(piece, piece_grade),
            coverage=coverage.inspected_fraction,
            frames=piece.frame_count,
            product=self.setups[piece.setup].product,
            doubt=piece.doubt,
            attributes=json.dumps(piece.attributes, ensure_ascii=False, sort_keys=True),
            outlines=json.dumps(self._compute_outlines(piece), ensure_ascii=False),
            defects=len(piece.defect_table),
            time=piece.start_time_us,
            end_time=piece.end_time_us,
            **self._build_mm_columns(
                left_mm=x0, start_mm=y0 - y_origin, right_mm=x1, end_mm=y1 - y_origin
            ),
        )
        self._line_counters.pieces_by_verdict[piece_grade.grade.verdict] += 1
        self._line_counters.coverage_sum += coverage.inspected_fraction
        # A single frame of empty belt is no gap, but a multi-frame piece with no metal may be one.
        is_metal_missing = coverage.metal_box is None and self._line.pieces.by != "frame"
        self._line_counters.pieces_with_gaps_count += is_metal_missing or bool(
            piece_grade.blocking_gaps
        )

    def build_verdict_columns(self, piece: Piece, piece_grade: PieceGrade) -> dict[str, Any]:
        """Return the columns `verdict`, `rule` and `defect_ids` for `piece_grade` of `piece`."""
        grade, defect_columns = piece_grade.grade, piece_grade.defect_columns
        defect_ids = (
            self._format_defect_ids(piece, defect_columns.defect_records[grade.defect_indices])
            if defect_columns
            else []
        )
        return {"verdict": grade.verdict, "rule": grade.rule, "defect_ids": defect_ids}

    def build_position_columns(self, defect: Defect, piece: Piece) -> dict[str, float | None]:
        """Return the center and size of `defect` on `piece` in mm, or None values if unscaled."""
        self._select_setup(piece.setup)
        x0, y0, x1, y1 = defect.graded_box
        x, y = (x0 + x1) / 2, (y0 + y1) / 2 - piece.y_origin
        return self._build_mm_columns(x_mm=x, y_mm=y, width_mm=x1 - x0, length_mm=y1 - y0)

    def write_repeats(self, piece: Piece, piece_grade: PieceGrade) -> None:
        """Buffer a `repeats` row for each periodic defect series in `piece_grade` of `piece`."""
        self._select_setup(piece.setup)
        for repeat in piece_grade.repeats:
            assert piece_grade.defect_columns is not None
            records = piece_grade.defect_columns.defect_records[repeat.member_indices]
            camera = piece.defect_table.camera_names[records["camera"][0]]
            transform = self._transforms[camera]
            label = Counter(
                piece_grade.defect_columns.labels[repeat.member_indices].tolist()
            ).most_common(1)[0][0]
            x = float(np.median(records["x0"] + records["x1"])) / 2
            start, end = (float(y) - piece.y_origin for y in (records["y0"][0], records["y1"][-1]))
            self._add_row(
                "repeats",
                piece,
                camera=camera,
                face=transform.face,
                label=label,
                count=len(records),
                missed=repeat.missed_count,
                period_rows=repeat.period / transform.y_scale,
                **self._build_mm_columns(
                    period_mm=repeat.period, x_mm=x, start_mm=start, end_mm=end
                ),
                defect_ids=self._format_defect_ids(piece, records),
            )

    def _compute_outlines(self, piece: Piece) -> dict[str, list[float]]:
        """Return the metal's bounding box by face in mm, or by camera in pixels if unscaled."""
        boxes: dict[str, LineBox] = {}
        for camera, coverage in sorted(piece.coverage_by_camera.items()):
            if coverage.metal_box:
                (x0, y0, x1, y1), transform = coverage.metal_box, self._transforms[camera]
                if not self._has_scale and transform.mirrored and coverage.field_x_range:
                    x0, x1 = coverage.field_x_range[1] - x1, coverage.field_x_range[1] - x0
                box = x0, y0 - piece.y_origin, x1, y1 - piece.y_origin
                boxes[transform.surface_id] = compute_enclosing_box(
                    boxes.get(transform.surface_id, box), box
                )
        return {surface: [round(float(side), 3) for side in box] for surface, box in boxes.items()}

    def _format_defect_ids(self, piece: Piece, defect_records: Any) -> list[str]:
        """Return the IDs of the first `MAX_DEFECT_IDS_PER_ROW` records, in defect key order."""
        keys = sorted(piece.defect_table.get_defect_keys(defect_records))[:MAX_DEFECT_IDS_PER_ROW]
        return [format_defect_id(self._line_name, key) for key in keys]

    def _build_gap_x_columns(
        self, piece: Piece, camera: str, x_range: tuple[float, float]
    ) -> dict[str, Any]:
        """Return a gap's left and right bounds, both in its camera's pixels and in mm."""
        transform, (field_start, field_end) = (
            self._transforms[camera],
            piece.coverage_by_camera[camera].field_x_range or x_range,
        )
        left, right = sorted(
            round((field_end - x if transform.mirrored else x - field_start) / transform.x_scale)
            for x in x_range
        )
        return {"left_px": left, "right_px": right} | self._build_mm_columns(
            left_mm=x_range[0], right_mm=x_range[1]
        )

    def _to_pixel_row(self, camera: str, y: float, piece: Piece) -> int:
        """Convert line position `y` to a row, counted from the top of the piece's first frame."""
        transform = self._transforms[camera]
        return round((y - piece.y_origin + transform.y_lag) / transform.y_scale)

    def _build_mm_columns(self, **values: float) -> dict[str, Any]:
        """Round `values` to 3 decimals. Each is None if it is infinite or the line is unscaled."""
        return {
            name: round(value, 3) if self._has_scale and value < math.inf else None
            for name, value in values.items()
        }


def _build_location_columns(location: FrameLocation) -> dict[str, Any]:
    """Return `camera`, `frame`, `source`, `page` (index) and `time` (Unix microseconds)."""
    return {
        "camera": location.camera,
        "frame": location.frame_number,
        "source": location.source,
        "page": location.page_index,
        "time": location.time_us,
    }
