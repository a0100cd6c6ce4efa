"""An in-memory index of all pieces of a run, with the class and lane of each defect.

It filters and counts a year of pieces at interactive speed. Only changed days are read again.
"""

import json
import unicodedata
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from millscan.results.partitions import create_table_snapshot
from millscan.results.read import read_rows_with_day, read_with_retries
from millscan.results.retention import is_day_expired
from millscan.results.run_manifest import parse_manifest_time_zone
from millscan.results.setup_store import StoredSetupReader

LANE_COUNT = 10
"""The number of equal-width lanes across a piece, counted from its edge at the lowest x.

The extra lane index `LANE_COUNT` holds the defects whose position is unknown.
"""
DEFAULT_SHIFTS = {"06:00 to 14:00": "06:00", "14:00 to 22:00": "14:00", "22:00 to 06:00": "22:00"}

_DISPLAYED_COLUMNS = [
    "line",
    "piece",
    "pass_id",
    "provisional",
    "verdict",
    "rule",
    "defects",
    "coverage",
    "time",
    "product",
]
_PIECE_COLUMNS = [
    *_DISPLAYED_COLUMNS,
    "setup",
    "continues",
    "attributes",
    "outlines",
    "left_mm",
    "right_mm",
]
_DEFECT_COLUMNS = ["line", "pass_id", "camera", "face", "label", "x0", "x1", "x_mm"]
_QUARTER_HOUR_US, _DAY_US = 900_000_000, 86_400_000_000
_INDEXED_DEFECT_DTYPE = np.dtype([("piece", np.int32), ("label", np.int16), ("lane", np.int8)])


@dataclass(frozen=True, slots=True, eq=False)
class PieceIndexSnapshot:
    """An immutable snapshot of the piece index.

    Attributes:
        table: One row for each pass that no later pass continues. It has the displayed columns of
            `pieces`, and `day` (the partition), `key` (the pass key), `when` (the start time in
            Unix microseconds), `date` (the local ISO date), `shift`, `recipe` (the name and short
            hash) and `search` (the normalized name and attribute values).
        defect_records: One record for each defect: `piece` (a row index into `table`), `label` (an
            index into `labels`) and `lane` (counted from 0).
        labels: The class names.
        final_pass_keys: For the key of each pass that was continued, the key of the final pass.
    """

    table: pa.Table
    defect_records: NDArray[Any]
    labels: list[str]
    final_pass_keys: dict[str, str]


def normalize_search_text(text: str) -> str:
    """Return `text` NFKC-normalized, case-folded and stripped, for comparison in a search."""
    return unicodedata.normalize("NFKC", text).casefold().strip()


def build_pass_keys(table: pa.Table, *extra_columns: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return each row's pass key: `line`, `pass_id` and any `extra_columns`, joined by newlines."""
    return pc.binary_join_element_wise(table["line"], table["pass_id"], *extra_columns, "\n")


def get_shifts(manifest: dict[str, Any]) -> dict[str, str]:
    """Return each shift's local start time by name, from `manifest` or else `DEFAULT_SHIFTS`."""
    return manifest["site"].get("shifts") or DEFAULT_SHIFTS


def _drop_continued_passes(
    table: pa.Table, defect_records: NDArray[Any], final_pass_keys: dict[str, str]
) -> pa.Table:
    """Return `table` without the passes that are continued in another partition.

    That happens once a piece's partition has begun to expire. `defect_records` and
    `final_pass_keys` are updated in place to refer to the final passes.
    """
    for key in reversed(final_pass_keys):
        final_pass_keys[key] = final_pass_keys.get(final_pass_keys[key], final_pass_keys[key])
    map_indices = pc.index_in(table["key"], pa.array([*final_pass_keys]))
    final_keys = pc.coalesce(pa.array([*final_pass_keys.values()]).take(map_indices), table["key"])
    table = table.filter(map_indices.is_null())
    row_indices = pc.index_in(final_keys, table["key"].combine_chunks()).to_numpy()
    defect_records["piece"] = row_indices[defect_records["piece"]]
    return table


class PieceIndex:
    """An in-memory index of a run's pieces, cached by day.

    Args:
        output_directory: The run's output directory.
        setup_reader: The reader of its stored setups.

    Attributes:
        snapshot: The current contents. It is undefined until the first `refresh`.
    """

    def __init__(self, output_directory: Path, setup_reader: StoredSetupReader) -> None:
        self._output_directory, self._setup_reader = output_directory, setup_reader
        # For each day: its cache key, followed by the result of `_read_day`.
        self._day_cache: dict[str, tuple[object, pa.Table, NDArray[Any], dict[str, str]]] = {}
        self._label_codes: dict[str, int] = {}
        self.snapshot: PieceIndexSnapshot

    def refresh(self, manifest: dict[str, Any]) -> bool:
        """Read the days that have changed, and return whether `snapshot` was replaced.

        Args:
            manifest: The current run manifest, for the shifts, time zone and retention cutoffs.
        """
        files_by_day, is_changed = create_table_snapshot(self._output_directory / "pieces"), False
        for day in [
            day for day in self._day_cache if is_day_expired(manifest, "verdicts", day) and day
        ]:
            del self._day_cache[day]
            is_changed = True
        for day, files in files_by_day.items():
            cache_key = (
                files,
                get_shifts(manifest),
                parse_manifest_time_zone(manifest),
                is_day_expired(manifest, "rows", day),
            )
            is_expired = day and is_day_expired(manifest, "verdicts", day)
            if not is_expired and (
                day not in self._day_cache or self._day_cache[day][0] != cache_key
            ):
                self._day_cache[day] = (
                    cache_key,
                    *read_with_retries(
                        partial(self._read_day, day, manifest), self._output_directory
                    ),
                )
                is_changed = True
        if is_changed:
            days = sorted(self._day_cache)
            tables, day_records = (
                [self._day_cache[day][1] for day in days],
                [self._day_cache[day][2] for day in days],
            )
            final_pass_keys = {
                key: final_key for day in days for key, final_key in self._day_cache[day][3].items()
            }
            row_offsets = np.cumsum([0, *map(len, tables)])[:-1]
            records = np.concatenate(day_records)
            records["piece"] += np.repeat(row_offsets, list(map(len, day_records))).astype(np.int32)
            table = pa.concat_tables(tables).combine_chunks()
            if manifest.get("kept_from") and final_pass_keys:
                table = _drop_continued_passes(table, records, final_pass_keys)
            self.snapshot = PieceIndexSnapshot(
                table, records, [*self._label_codes], final_pass_keys
            )
        return is_changed

    def _read_day(
        self, day: str, manifest: dict[str, Any]
    ) -> tuple[pa.Table, NDArray[Any], dict[str, str]]:
        """Return one day's part of a snapshot's `table`, `defect_records` and `final_pass_keys`."""
        rows = read_rows_with_day(
            self._output_directory, "pieces", None, [day], _PIECE_COLUMNS
        ).combine_chunks()
        passes = list(
            zip(*(rows[name].to_pylist() for name in ("line", "pass_id", "continues")), strict=True)
        )
        final_index_by_pass: dict[tuple[str, str], int] = {}
        for i, (line, pass_id, previous_id) in reversed(list(enumerate(passes))):
            final_index_by_pass[line, previous_id] = final_index_by_pass.setdefault(
                (line, pass_id), i
            )
        final_indices = np.array(
            [final_index_by_pass[line, pass_id] for line, pass_id, _ in passes], np.intp
        )
        is_final = final_indices == np.arange(len(final_indices))
        records = self._read_defect_records(day, rows, final_indices)
        records["piece"] = (np.cumsum(is_final) - 1)[records["piece"]]
        keys = build_pass_keys(rows)
        final_pass_keys = {
            f"{line}\n{previous_id}": keys[final_indices[i]].as_py()
            for i, (line, _, previous_id) in enumerate(passes)
            if previous_id is not None
        }
        return (
            self._build_index_table(rows.filter(is_final), day, manifest),
            records,
            final_pass_keys,
        )

    def _build_index_table(self, rows: pa.Table, day: str, manifest: dict[str, Any]) -> pa.Table:
        """Return the displayed columns and `day` of the piece `rows`, plus derived columns.

        These are `key` (the pass key), `when` (Unix microseconds), `date` and `shift` (in the run's
        time zone), `recipe` (name and short hash), and `search` (normalized piece name and
        attribute values).
        """
        time_zone = parse_manifest_time_zone(manifest)
        # A piece whose frames were all lost has no time. Use noon, or the run's start if undated.
        default_time_us = (
            datetime.combine(date.fromisoformat(day), time(12), time_zone).timestamp() * 1e6
            if day
            else manifest["started_us"]
        )
        times_us = rows["time"].cast(pa.int64()).fill_null(int(default_time_us)).to_numpy()
        quarter_hours, quarter_hour_indices = np.unique(
            times_us.clip(0, 2 * 10**17) // _QUARTER_HOUR_US, return_inverse=True
        )
        utc_offsets = [
            datetime.fromtimestamp(900 * quarter_hour, UTC).astimezone(time_zone).utcoffset()
            for quarter_hour in quarter_hours.tolist()
        ]
        local_times_us = (
            times_us + np.array(utc_offsets, "m8[us]").astype(np.int64)[quarter_hour_indices]
        )
        shifts = sorted(
            (time.fromisoformat(start), name) for name, start in get_shifts(manifest).items()
        )
        shift_indices = (
            np.searchsorted(
                [(start.hour * 60 + start.minute) * 60e6 for start, _ in shifts],
                local_times_us % _DAY_US,
                "right",
            )
            - 1
        )
        setup_keys = zip(rows["line"].to_pylist(), rows["setup"].to_pylist(), strict=True)
        main_recipes = [self._setup_reader.get_setup(*key).main for key in setup_keys]
        search_fields = zip(
            rows["piece"].to_pylist(), rows["attributes"].fill_null("{}").to_pylist(), strict=True
        )
        derived_columns = {
            "key": build_pass_keys(rows),
            "when": pa.array(times_us),
            "date": pa.array((local_times_us // _DAY_US).astype(np.int32), pa.date32()).cast(
                pa.string()
            ),
            "shift": pa.array([name for _, name in shifts]).take(shift_indices % len(shifts)),
            "recipe": pa.array(
                [f"{hashed.recipe.name} {hashed.hash[:6]}" for hashed in main_recipes], pa.string()
            ),
            "search": pa.array(
                [
                    normalize_search_text("\n".join([name, *json.loads(attributes).values()]))
                    for name, attributes in search_fields
                ],
                pa.string(),
            ),
        }
        return pa.table(
            {name: rows[name] for name in (*_DISPLAYED_COLUMNS, "day")} | derived_columns
        )

    def _read_defect_records(
        self, day: str, rows: pa.Table, final_indices: NDArray[np.intp]
    ) -> NDArray[Any]:
        """Return a day's defect records, whose `piece` is the index in `rows` of the final pass."""
        defects = read_rows_with_day(
            self._output_directory, "defects", None, [day], _DEFECT_COLUMNS
        )
        pass_indices = pc.index_in(build_pass_keys(defects), build_pass_keys(rows).combine_chunks())
        defects, piece_indices = (
            defects.filter(pass_indices.is_valid()),
            final_indices[pass_indices.drop_null().to_numpy()],
        )
        records = np.zeros(len(defects), _INDEXED_DEFECT_DTYPE)
        labels = defects["label"].combine_chunks().dictionary_encode()
        label_codes = [
            self._label_codes.setdefault(name, len(self._label_codes))
            for name in labels.dictionary.to_pylist()
        ]
        records["piece"], records["label"] = (
            piece_indices,
            np.array(label_codes, np.int16)[labels.indices.to_numpy()],
        )

        in_pixels = defects["x_mm"].is_null()
        surfaces = (
            pc.if_else(in_pixels, defects["camera"], defects["face"])
            .combine_chunks()
            .dictionary_encode()
        )
        x_ranges = np.empty((len(rows), len(surfaces.dictionary), 2))
        x_ranges[..., 0], x_ranges[..., 1] = (
            rows[name].to_numpy()[:, None] for name in ("left_mm", "right_mm")
        )
        surface_codes = {name: i for i, name in enumerate(surfaces.dictionary.to_pylist())}
        for i, outlines in enumerate(rows["outlines"].fill_null("{}").to_pylist()):
            for surface, box in json.loads(outlines).items():
                if surface in surface_codes:
                    x_ranges[i, surface_codes[surface]] = box[::2]
        left, right = x_ranges[piece_indices, surfaces.indices.to_numpy()].T
        x_center_px = pc.divide(pc.add(defects["x0"], defects["x1"]), 2.0)
        x_fraction = (
            pc.if_else(in_pixels, x_center_px, defects["x_mm"]).to_numpy() - left
        ) / np.maximum(right - left, 1e-9)
        records["lane"] = np.nan_to_num(
            (x_fraction * LANE_COUNT).clip(0, LANE_COUNT - 1), nan=LANE_COUNT
        )
        return records
