"""Random access to the detections and frames of a run.

Parquet is fast to scan but slow for point lookups, so rows are copied to a temporary SQLite
database: the detections of the latest days, every detection that was ever labeled, and the frames
and detections of each piece that is opened.
"""

import json
import os
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from millscan.core.errors import MillscanError
from millscan.core.file_names import RUN_MANIFEST_FILE
from millscan.core.finds import UNCLASSIFIED_LABEL, UNKNOWN_LABEL
from millscan.pieces.geometry import create_camera_transforms
from millscan.pieces.piece import parse_first_frame_number
from millscan.results.labels import LabelStore
from millscan.results.partitions import (
    TableSnapshot,
    count_partition_rows,
    create_table_snapshot,
    iter_new_row_batches,
)
from millscan.results.read import read_rows_with_day, read_with_retries
from millscan.results.review_database import REVIEW_SCHEMA_SQL
from millscan.results.run_manifest import read_run_manifest
from millscan.results.schema import TABLE_SCHEMAS
from millscan.results.setup_store import StoredSetupReader
from millscan.results.store import RESUME_STATE_FILE

Row = dict[str, Any]

_FIND_TABLE_NAMES = ("defects", "dismissed")
_MIN_TRACKED_FIND_COUNT = 50_000
_MAX_SNAPSHOT_AGE_S = 2  # applies even without a new commit, since files may have been merged
_EXCLUDED_COLUMNS = {"picture", "joined_ids", "recipe_hash", "format_version"}
_CATALOG_SCHEMA_SQL = """
CREATE TABLE pictures (defect_id TEXT PRIMARY KEY, picture);
CREATE UNIQUE INDEX find_by_id ON finds (defect_id);
CREATE INDEX finds_of_piece ON finds (line, pass_id);
CREATE INDEX finds_of_frame ON finds (line, camera, frame);
CREATE INDEX finds_by_doubt ON finds (certainty, defect_id, day, kind, label, line);
CREATE UNIQUE INDEX frame_by_number ON frames (line, camera, frame);
CREATE INDEX frames_of_piece ON frames (line, pass_id, camera, frame);
CREATE TEMP VIEW reviewed AS
    SELECT finds.*, current.label AS given, who
    FROM finds LEFT JOIN current USING (defect_id) WHERE kind != 'drawn' OR who IS NOT NULL;
"""


class ResultCatalog:
    """A thread-safe SQL cache of a run's results.

    Queries can use `frames`, the tables of `review.sqlite`, and:

    - `finds`: the detections, whose `kind` is `defects`, `dismissed` or `drawn`.
    - `reviewed`: `finds` with the current reviewer label as `given` and its reviewer as `who`,
      without the drawn boxes that have no label.

    Args:
        output_directory: The run's output directory, which may be read-only.
        track_latest: Load every detection of the latest days (enough days for 50,000 detections),
            and the new ones at each `refresh`.

    Attributes:
        manifest: The run manifest, as of the last `refresh`.
        label_store: The store for changing reviewer labels.
        setup_store: The reader of the setups that rows refer to.
        predicted_labels: The predicted labels of the loaded detections.
        max_find_end_row: The largest `y1` of any loaded detection, in pixels from the top of the
            frame in which it starts.
        version: A counter that increases whenever the results change.
        first_tracked_day: Every detection from this day on is loaded. "" means all days, and
            "never", which sorts after any date, means none.

    Raises:
        ConfigError: `output_directory` holds no results, or results in a newer format.
    """

    def __init__(self, output_directory: Path, *, track_latest: bool = True) -> None:
        self.output_directory, self.manifest = output_directory, read_run_manifest(output_directory)
        self.label_store, self.setup_store = (
            LabelStore(output_directory),
            StoredSetupReader(output_directory, self.manifest),
        )
        self.predicted_labels: set[str] = set()
        self.max_find_end_row = 0
        self.version = 0
        self._snapshots: dict[str, TableSnapshot] = {}
        self._snapshot_signature_and_time: tuple[object, float] = None, 0
        self._loaded_row_counts: dict[str, Counter[str]] = {
            kind: Counter() for kind in _FIND_TABLE_NAMES
        }
        self._extra_tracked_days: set[str] = set()
        # For each loaded (day, line, pass ID), that day's `frames` files at the time.
        self._loaded_frame_files: dict[tuple[str, str | None, str | None], object] = {}
        self._lock = threading.RLock()
        self._connection = connection = sqlite3.connect("", timeout=30, check_same_thread=False)
        if os.access(output_directory, os.W_OK):
            self.label_store.ensure_schema()
            connection.execute("ATTACH ? AS review", (os.fsencode(self.label_store.path),))
        else:  # a read-only directory is served from a copy of its review database
            if self.label_store.path.exists():
                with closing(sqlite3.connect(self.label_store.path)) as review_connection:
                    review_connection.backup(connection)
            connection.executescript(REVIEW_SCHEMA_SQL)
        connection.row_factory = _to_row_dict
        connection.execute(
            f"CREATE TABLE finds ({_format_sql_columns('defects')}, day TEXT, kind, certainty)"
        )
        connection.execute(f"CREATE TABLE frames ({_format_sql_columns('frames')}, day TEXT)")
        connection.executescript(_CATALOG_SCHEMA_SQL)
        self._update_snapshots()
        self.first_tracked_day = self._compute_first_tracked_day() if track_latest else "never"
        self._load_tracked_finds()
        self.load_finds_by_id(
            [row["defect_id"] for row in self.query_rows("SELECT DISTINCT defect_id FROM labels")]
        )

    def refresh(self) -> None:
        """Load the detections that the run has added, and evict rows that retention has deleted.

        Raises:
            MillscanError: The output directory now holds another run.
        """
        with self._lock:
            if self._update_snapshots():
                self._load_tracked_finds()

    def query_rows(self, query: str, *parameters: Any) -> list[Row]:
        """Return the rows of the SQL `query`, with `parameters` bound to its `?` placeholders."""
        with self._lock:
            return self._connection.execute(query, parameters).fetchall()

    def query_first_row(self, query: str, *parameters: Any) -> Row | None:
        """Return the first row of the SQL `query` with `parameters` bound, or None."""
        return next(iter(self.query_rows(query, *parameters)), None)

    def list_days(self) -> list[str]:
        """Return the sorted partition days that have detections."""
        return sorted(
            {
                day
                for kind in _FIND_TABLE_NAMES
                for day, files in self._snapshots[kind].items()
                if day or count_partition_rows(files)
            }
        )

    def attach_thumbnails(self, finds: list[Row]) -> list[Row]:
        """Add the JPEG `picture` to each loaded row in `finds`, in place, and return `finds`."""
        for find in finds:
            find |= self.query_rows(
                "SELECT picture FROM pictures WHERE defect_id = ?", find["defect_id"]
            )[0]
        return finds

    def load_finds_by_id(self, defect_ids: Iterable[str], day: str | None = None) -> dict[str, Row]:
        """Load detections, and return their rows by ID, with `given` and `who`.

        Args:
            defect_ids: The IDs to look up. Unknown ones are omitted.
            day: The only partition to search for those not yet loaded. None searches all.
        """
        query = """SELECT finds.*, current.label AS given, who FROM finds LEFT JOIN current USING (defect_id)
            WHERE defect_id IN (SELECT value FROM json_each(?))"""
        ids_json = json.dumps(defect_ids := list(defect_ids))
        with self._lock:
            finds = self.query_rows(query, ids_json)
            if missing_ids := set(defect_ids) - {find["defect_id"] for find in finds}:
                self._load_missing_finds(missing_ids, None if day is None else [day])
                finds = self.query_rows(query, ids_json)
        return {find["defect_id"]: find for find in finds}

    def get_frame(
        self, line: str, camera: str, frame_number: int, day_hint: str | None
    ) -> Row | None:
        """Return a frame's row or None, and load its piece's frames and detections.

        Args:
            line: The line's name.
            camera: The camera's name.
            frame_number: The value of the `frame` column.
            day_hint: Only this partition and the two adjacent ones are searched. None searches all.
        """
        query = "SELECT * FROM frames WHERE line = ? AND camera = ? AND frame = ?"
        with self._lock:
            if (
                frame := self.query_first_row(query, line, camera, frame_number)
            ) is None and frame_number >= 0:
                row_filter = (
                    (pc.field("line") == line)
                    & (pc.field("camera") == camera)
                    & (pc.field("frame") == frame_number)
                )
                rows = self._read_rows(
                    "frames",
                    row_filter,
                    None if day_hint is None else self._list_neighboring_days(day_hint),
                )
                self._insert_rows("frames", rows)
                frame = self.query_first_row(query, line, camera, frame_number)
            if frame and frame["pass_id"]:
                self.load_frames_and_finds(frame["day"], line, frame["pass_id"])
            return frame

    def load_frames_and_finds(
        self, day: str, line: str | None = None, pass_id: str | None = None
    ) -> None:
        """Load the frames and detections of `day`: those of `line` and `pass_id`, or else all."""
        with self._lock:
            frame_files = self._snapshots["frames"].get(day)
            if frame_files in (
                self._loaded_frame_files.get((day, line, pass_id)),
                self._loaded_frame_files.get((day, None, None)),
            ):
                return
            row_filter = (
                (pc.field("line") == line) & (pc.field("pass_id") == pass_id) if line else None
            )
            self._insert_rows("frames", self._read_rows("frames", row_filter, [day]))
            for kind in (
                _FIND_TABLE_NAMES
                if day < self.first_tracked_day and day not in self._extra_tracked_days
                else ()
            ):
                self._insert_finds(self._read_rows(kind, row_filter, [day]), kind)
            self._loaded_frame_files[day, line, pass_id] = frame_files

    def track_day(self, day: str) -> None:
        """Load every detection of a `day` before `first_tracked_day`, now and at each `refresh`."""
        with self._lock:
            self._extra_tracked_days.add(day)
            self._load_tracked_finds()

    def _update_snapshots(self) -> bool:
        """List the part files again, evict expired rows, and return whether anything changed."""
        paths = (self.output_directory / name for name in (RESUME_STATE_FILE, RUN_MANIFEST_FILE))
        signature = [
            (stat.st_ino, stat.st_mtime_ns)
            for path in paths
            if path.exists() and (stat := path.stat())
        ]
        if (
            signature == self._snapshot_signature_and_time[0]
            and time.monotonic() < self._snapshot_signature_and_time[1] + _MAX_SNAPSHOT_AGE_S
        ):
            return False
        manifest = read_run_manifest(self.output_directory)
        if manifest["run"] != self.manifest["run"]:
            raise MillscanError(
                f"{self.output_directory} now holds another run. Restart the server."
            )
        snapshots = {
            name: create_table_snapshot(self.output_directory / name)
            for name in ("pieces", "frames", *_FIND_TABLE_NAMES)
        }
        is_changed = (snapshots, manifest) != (self._snapshots, self.manifest)
        if manifest.get("kept_from") != self.manifest.get("kept_from"):
            with self._connection:
                cutoff_day = manifest.get("kept_from", {}).get("rows", "")
                where_expired = "WHERE day != '' AND day < ?"
                where_find_expired = (
                    f"WHERE defect_id IN (SELECT defect_id FROM finds {where_expired})"
                )
                for target in (
                    f"pictures {where_find_expired}",
                    f"finds {where_expired}",
                    f"frames {where_expired}",
                ):
                    self._connection.execute(f"DELETE FROM {target}", (cutoff_day,))
        self.manifest, self._snapshots, self._snapshot_signature_and_time = (
            manifest,
            snapshots,
            (signature, time.monotonic()),
        )
        self.version += is_changed
        return is_changed

    def _compute_first_tracked_day(self) -> str:
        """Return the latest day from which there are enough detections, or "" for all days."""
        find_count, days = 0, self.list_days()
        for day in reversed(days):
            find_count += sum(
                count_partition_rows(self._snapshots[kind].get(day, []))
                for kind in _FIND_TABLE_NAMES
            )
            if find_count >= _MIN_TRACKED_FIND_COUNT and day != days[0]:
                return day
        return ""

    def _load_tracked_finds(self) -> None:
        """Insert the tracked days' rows that are not yet loaded, and update the row counts."""
        for kind, row_counts in self._loaded_row_counts.items():
            tracked_snapshot = {
                day: files
                for day, files in self._snapshots[kind].items()
                if day >= self.first_tracked_day or day in self._extra_tracked_days
            }
            for day, _, batch in iter_new_row_batches(
                tracked_snapshot, row_counts, self.manifest["run"]
            ):
                self._insert_finds(
                    pa.table(batch).append_column("day", pa.repeat(day, len(batch))), kind
                )
                row_counts[day] += len(batch)

    def _read_rows(
        self,
        table_name: str,
        row_filter: Any,
        days: Collection[str] | None,
        columns: list[str] | None = None,
    ) -> pa.Table:
        """Read the matching rows with their `day` column, retrying a failed read."""
        return read_with_retries(
            partial(
                read_rows_with_day, self.output_directory, table_name, row_filter, days, columns
            ),
            self.output_directory,
        )

    def _load_missing_finds(self, defect_ids: set[str], days: Collection[str] | None) -> None:
        """Load drawn boxes from the review database, and other detections from Parquet."""
        query = "SELECT * FROM drawn WHERE defect_id IN (SELECT value FROM json_each(?))"
        if drawn_boxes := self.query_rows(query, json.dumps(list(defect_ids))):
            frame_filter = pc.field("frame").isin([box["frame"] for box in drawn_boxes])
            frames = {
                (frame["line"], frame["camera"], frame["frame"]): frame
                for frame in self._read_rows("frames", frame_filter, days).to_pylist()
            }
            drawn_rows = [
                frame
                | box
                | {
                    "label": "missed",
                    "row": None if frame["row"] is None else frame["row"] + box["y0"],
                }
                for box in drawn_boxes
                if (frame := frames.get((box["line"], box["camera"], box["frame"])))
            ]
            drawn_rows = [row | self._find_piece_on_belt(row) for row in drawn_rows]
            self._insert_finds(
                pa.Table.from_pylist(
                    drawn_rows, TABLE_SCHEMAS["defects"].append(pa.field("day", pa.string()))
                ),
                "drawn",
            )
        defect_ids = defect_ids - {box["defect_id"] for box in drawn_boxes}
        for kind in _FIND_TABLE_NAMES:
            if defect_ids:
                rows = self._read_rows(kind, pc.field("defect_id").isin(list(defect_ids)), days)
                self._insert_finds(rows, kind)
                defect_ids -= set(rows["defect_id"].to_pylist())

    def _find_piece_on_belt(self, box: Row) -> Row:
        """Return the `piece`, `pass_id` and `day` of the piece under a drawn box, or {}.

        Only on a belt can a frame show two pieces, so the result is {} on any other line.
        """
        line = self.setup_store.get_setup(box["line"], box["setup"]).line
        if line.pieces.by != "belt":
            return {}
        transform, days = (
            create_camera_transforms(line)[box["camera"]],
            self._list_neighboring_days(box["day"]),
        )
        columns = ["piece", "pass_id", "continues", "outlines"]
        nearest = line.pieces.min_gap_mm / 2, Row()
        for piece in self._read_rows(
            "pieces", pc.field("line") == box["line"], days, columns
        ).to_pylist():
            if outline := json.loads(piece["outlines"] or "{}").get(transform.surface_id):
                frame_offset = box["frame"] - parse_first_frame_number(
                    piece["continues"] or piece["pass_id"]
                )
                y = transform.to_line_y(frame_offset * box["height"] + (box["y0"] + box["y1"]) / 2)
                if (distance := max(outline[1] - y, y - outline[3])) <= nearest[0]:
                    nearest = (
                        distance,
                        {"piece": piece["piece"], "pass_id": piece["pass_id"], "day": piece["day"]},
                    )
        return nearest[1]

    def _list_neighboring_days(self, day: str) -> list[str]:
        """Return `day` with the nearest earlier and later days that have frames."""
        days = sorted({*self._snapshots["frames"], day})
        return days[max(days.index(day) - 1, 0) : days.index(day) + 2]

    def _insert_finds(self, rows: pa.Table, kind: str) -> None:
        """Insert `rows` into `pictures`, and with `kind` and `certainty` columns, into `finds`.

        Also updates `max_find_end_row` and, unless `kind` is "drawn", `predicted_labels`.
        """
        if not len(rows):
            return
        # Unclassified and unknown detections sort as least confident, the highest score first.
        has_no_class = pc.is_in(rows["label"], pa.array([UNKNOWN_LABEL, UNCLASSIFIED_LABEL]))
        confidence = pc.if_else(has_no_class, pc.negate(rows["score"]), rows["score"])
        self._insert_rows("pictures", rows.select(["defect_id", "picture"]), ())
        self._insert_rows(
            "finds",
            rows.append_column("kind", pa.repeat(kind, len(rows))).append_column(
                "certainty", confidence
            ),
        )
        self.max_find_end_row = max(self.max_find_end_row, pc.max(rows["y1"]).as_py())
        self.predicted_labels = self.predicted_labels | set(
            rows["label"].unique().to_pylist() if kind != "drawn" else ()
        )

    def _insert_rows(
        self, table_name: str, rows: pa.Table, excluded_columns: Collection[str] = _EXCLUDED_COLUMNS
    ) -> None:
        """Insert `rows` in one transaction, ignoring conflicts. Timestamps become integers."""
        columns = [
            (column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column).to_pylist()
            for name, column in zip(rows.column_names, rows.columns, strict=True)
            if name not in excluded_columns
        ]
        with self._connection:
            query = f"INSERT OR IGNORE INTO {table_name} VALUES ({','.join('?' * len(columns))})"
            self._connection.executemany(query, zip(*columns, strict=True))


def _format_sql_columns(table_name: str) -> str:
    """Return SQL column definitions with types, without which SQLite uses no index in a join."""

    def iter_definitions() -> Iterator[str]:
        """Yield an SQL column definition, NUMERIC or TEXT, per field that is not excluded."""
        for field in TABLE_SCHEMAS[table_name]:
            if field.name not in _EXCLUDED_COLUMNS:
                is_numeric = pa.types.is_primitive(field.type)
                yield f'"{field.name}" {"NUMERIC" if is_numeric else "TEXT"}'

    return ", ".join(iter_definitions())


def _to_row_dict(cursor: sqlite3.Cursor, values: tuple[Any, ...]) -> Row:
    """Return the row by column name, with `time` converted from microseconds to a UTC datetime."""
    row = dict(zip((column[0] for column in cursor.description), values, strict=True))
    if row.get("time") is not None:
        row["time"] = datetime.fromtimestamp(row["time"] / 1e6, UTC)
    return row
