"""Reading of a run's tables, and their export as CSV."""

import codecs
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from numpy.typing import NDArray

from millscan.core.errors import ConfigError, MillscanError
from millscan.pieces.defect_table import DEFECT_RECORD_DTYPE
from millscan.results.decisions import DecisionStore
from millscan.results.partitions import (
    are_parts_contiguous,
    group_part_files_by_day,
    list_part_files,
)
from millscan.results.run_manifest import read_run_manifest
from millscan.results.schema import TABLE_SCHEMAS

_MAX_READ_RETRIES = 2
_FORMULA_PREFIX_PATTERN = r"^([=+\-@\t\r])"


def open_table(
    output_directory: Path, table_name: str, days: Container[str] | None = None
) -> ds.Dataset:
    """Open one result table as a dataset in the current schema.

    Args:
        output_directory: The run's output directory.
        table_name: A key of `TABLE_SCHEMAS`.
        days: The partitions to include. None means all.

    Raises:
        MillscanError: A day's part numbers have a gap, which a concurrent merge can also cause.
    """
    files_by_day = {
        day: file_names
        for day, file_names in list_part_files(output_directory / table_name).items()
        if days is None or day in days
    }
    if not all(map(are_parts_contiguous, files_by_day.values())):
        raise MillscanError(
            f"A file is missing from {output_directory / table_name}. "
            "If the run is in progress, try again."
        )
    return ds.dataset(
        [
            str(output_directory / table_name / file_name)
            for file_names in files_by_day.values()
            for file_name in file_names
        ],
        TABLE_SCHEMAS[table_name],
    )


def read_rows_with_day(
    output_directory: Path,
    table_name: str,
    row_filter: pc.Expression | None = None,
    days: Container[str] | None = None,
    columns: list[str] | None = None,
) -> pa.Table:
    """Return a table's rows, with their partition key in an added `day` column.

    Args:
        output_directory: The run's output directory.
        table_name: A key of `TABLE_SCHEMAS`.
        row_filter: The condition that a row must meet. None means every row.
        days: The partitions to read. None means all.
        columns: The columns to read. None means all.
    """
    empty_table = (
        TABLE_SCHEMAS[table_name].empty_table().select(columns or TABLE_SCHEMAS[table_name].names)
    )
    tables = [empty_table.append_column("day", pa.array([], pa.string()))]
    for batch, fragment in (
        open_table(output_directory, table_name, days)
        .scanner(columns, filter=row_filter)
        .scan_batches()
    ):
        if len(batch):
            (day,) = group_part_files_by_day([Path(fragment.path).name])
            tables.append(pa.table(batch).append_column("day", pa.repeat(day, len(batch))))
    return pa.concat_tables(tables)


def read_with_retries[Result](read_results: Callable[[], Result], output_directory: Path) -> Result:
    """Return `read_results()`, retrying on failure because a writer may have merged part files.

    Raises:
        MillscanError: The last attempt failed, and a file in `output_directory` is missing or
            damaged.
    """
    for _ in range(_MAX_READ_RETRIES):
        with suppress(pa.ArrowException, OSError, MillscanError):
            return read_results()
    with translate_read_errors(output_directory):
        return read_results()


@contextmanager
def translate_read_errors(*output_directories: Path) -> Iterator[None]:
    """Convert a read error into a `MillscanError` that names the damaged part file.

    The original error propagates if every part file in `output_directories` is readable.
    """
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        for path in (
            path
            for directory in output_directories
            for path in sorted(directory.glob("*/part-*.parquet"))
        ):
            try:
                deque(pq.ParquetFile(path).iter_batches(), 0)
            except pa.ArrowException, OSError:
                raise MillscanError(f"{path} is damaged. Restore it from a backup.") from error
        raise


def get_earlier_passes(pieces: pa.Table) -> dict[tuple[str, str], list[str]]:
    """Map each (line, pass ID) that continues other passes to their IDs, earliest first.

    Args:
        pieces: Rows of the `pieces` table, in stored order.
    """
    earlier_passes: dict[tuple[str, str], list[str]] = {}
    continuations = pieces.select(["line", "pass_id", "continues"]).drop_null()
    for line, pass_id, previous_id in zip(*continuations.to_pydict().values(), strict=True):
        earlier_passes[line, pass_id] = [*earlier_passes.get((line, previous_id), ()), previous_id]
    return earlier_passes


def read_thumbnails(
    output_directory: Path, defect_ids: list[str], days: Container[str] | None = None
) -> dict[str, bytes | None]:
    """Return JPEG thumbnails by defect ID, with None for a row that has none.

    Args:
        output_directory: The run's output directory.
        defect_ids: IDs of defects or dismissed detections. Unknown IDs are omitted.
        days: The partitions to search. None means all.
    """
    thumbnails: dict[str, bytes | None] = {}
    for table_name in ("defects", "dismissed"):
        if missing_ids := set(defect_ids) - set(thumbnails):
            row_filter = pc.field("defect_id").isin(list(missing_ids))
            rows = open_table(output_directory, table_name, days).to_table(
                ["defect_id", "picture"], filter=row_filter
            )
            thumbnails.update(zip(*rows.to_pydict().values(), strict=True))
    return thumbnails


def compute_boxes_on_piece(finds: pa.Table, in_pixels: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return a (4, N) array of each detection's x0, y0, x1 and y1 on its piece.

    Args:
        finds: N rows of `defects` or `dismissed`.
        in_pixels: (N,) mask. True gives the box in its camera's pixels, with y counted from the
            top of the piece's first frame. False gives it in millimeters.
    """
    column_names = ("x0", "y0", "x1", "y1", "row", "x_mm", "y_mm", "width_mm", "length_mm")
    x0, y0, x1, y1, row, x, y, width, length = (
        finds[name].to_numpy().astype(float) for name in column_names
    )
    return np.where(
        in_pixels,
        [x0, row, x1, row + y1 - y0],
        [x - width / 2, y - length / 2, x + width / 2, y + length / 2],
    )


def export_csv(output_directory: Path, csv_directory: Path, *, raw: bool = False) -> list[Path]:
    """Write each table and the decisions as a CSV file without thumbnails, and return the paths.

    Args:
        output_directory: The run's output directory.
        csv_directory: The destination. It is created if necessary.
        raw: Omit the byte order mark, and the apostrophe that otherwise precedes text that a
            spreadsheet would evaluate as a formula.

    Raises:
        ConfigError: `output_directory` holds no results, or one of the CSV files exists.
    """
    run_id = read_run_manifest(output_directory)["run"]
    paths = [csv_directory / f"{name}.csv" for name in (*TABLE_SCHEMAS, "decisions")]
    if existing_paths := [path for path in paths if path.exists()]:
        raise ConfigError(f"{existing_paths[0]} exists. Choose another --out directory.")
    csv_directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        dataset = (
            open_table(output_directory, path.stem)
            if path.stem in TABLE_SCHEMAS
            else ds.dataset(DecisionStore(output_directory).read_decisions(run_id))
        )
        columns = [column for column in dataset.schema.names if column != "picture"]
        empty_table = _to_csv_table(dataset.schema.empty_table().select(columns), raw)
        with path.open("wb") as file:
            file.write(b"" if raw else codecs.BOM_UTF8)  # otherwise Excel assumes a local code page
            with pyarrow.csv.CSVWriter(file, empty_table.schema) as writer:
                for batch in dataset.to_batches(columns):
                    run_ids = batch["run"].fill_null(run_id)  # format 1 has no `run` column
                    filled_batch = batch.set_column(columns.index("run"), "run", run_ids)
                    writer.write(_to_csv_table(pa.table(filled_batch), raw))
    return paths


def _to_csv_table(table: pa.Table, raw: bool) -> pa.Table:
    """Join list columns into text and, unless `raw`, escape spreadsheet formulas."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        values = pc.binary_join(column, "; ") if pa.types.is_list(column.type) else column
        should_escape = pa.types.is_string(values.type) and not raw
        columns[name] = (
            pc.replace_substring_regex(values, _FORMULA_PREFIX_PATTERN, r"'\1")
            if should_escape
            else values
        )
    return pa.table(columns)


def to_defect_records(defects: pa.Table) -> NDArray[Any]:
    """Convert the boxes, edge distances and scores of `defects` to `DEFECT_RECORD_DTYPE` records.

    The fields `frame`, `index`, `camera` and `label` are left at 0.
    """
    records = np.zeros(len(defects), DEFECT_RECORD_DTYPE)
    records["x0"], records["y0"], records["x1"], records["y1"] = compute_boxes_on_piece(
        defects, defects["x_mm"].is_null().to_numpy()
    )
    records["edge"], records["score"] = (
        defects["edge_mm"].fill_null(np.inf).to_numpy(),
        defects["score"].to_numpy(),
    )
    return records
