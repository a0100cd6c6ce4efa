"""The part files of a table, partitioned by day. Rows are only ever appended to a partition."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from millscan.core.atomic_io import fsync_path
from millscan.core.errors import MillscanError
from millscan.results.schema import migrate_rows

UNDATED_PARTITION = ""
"""The partition key of the rows that were stored in formats 1 and 2."""
EMPTY_PART_FILE = "part-000000000-000000000.parquet"
"""An empty part file in each table, so that a table with no rows can still be opened."""


def format_part_file_name(day: str, part_number: int) -> str:
    """Return the name of part `part_number`, counted from 0, of the ISO date `day`.

    These names sort after those of undated files.
    """
    return f"part-{day}-{part_number:06}.parquet"


def parse_part_number_range(file_name: str) -> tuple[int, int]:
    """Return the first and last part number in `file_name`, inclusive.

    They differ only for a merged, undated file.
    """
    fields = file_name.removesuffix(".parquet").split("-")
    return int(fields[1 if len(fields) == 3 else -1]), int(fields[-1])


def group_part_files_by_day(file_names: Iterable[str]) -> dict[str, list[str]]:
    """Return the part files among `file_names` by day, with both days and names sorted."""
    files_by_day: dict[str, list[str]] = {}
    for name in sorted(file_names):
        if name.startswith("part-") and name.endswith(".parquet"):
            files_by_day.setdefault(
                name[5:15] if name[9:10] == "-" else UNDATED_PARTITION, []
            ).append(name)
    return files_by_day


def list_part_files(table_directory: Path) -> dict[str, list[str]]:
    """Return the sorted part file names in `table_directory` by day, or {} if it does not exist."""
    return group_part_files_by_day(os.listdir(table_directory) if table_directory.is_dir() else ())  # noqa: PTH208


def are_parts_contiguous(file_names: list[str]) -> bool:
    """Return whether one day's sorted `file_names` are numbered from 0 without a gap."""
    number_ranges = [parse_part_number_range(name) for name in file_names]
    return [first for first, _ in number_ranges] == [0, *(last + 1 for _, last in number_ranges)][
        : len(file_names)
    ]


def write_part_file(path: Path, table: pa.Table) -> None:
    """Write `table` to the Parquet file `path` and fsync it. The write is not atomic."""
    column_paths = (
        f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name
        for field in table.schema
    )
    compression = {column: "none" if column == "picture" else "zstd" for column in column_paths}
    with path.open("wb") as file:
        pq.write_table(table, file, compression=compression, row_group_size=16_384)
    fsync_path(path)


TableSnapshot = dict[str, list[tuple[Path, tuple[int, ...]]]]
"""Each day's part files, each with a signature (inode, size, mtime) that detects replacement."""


def create_table_snapshot(table_directory: Path) -> TableSnapshot:
    """List the part files in `table_directory`, which a writer may be modifying.

    A day is omitted if its files are being merged or one is missing.
    """
    snapshot: TableSnapshot = {}
    for day, file_names in list_part_files(table_directory).items():
        with suppress(FileNotFoundError):
            files = [
                (path := table_directory / name, _get_file_signature(path.stat()))
                for name in file_names
            ]
            is_stable = len(files) == 1 or files[0][1] == _get_file_signature(files[0][0].stat())
            snapshot |= {day: files} if is_stable and are_parts_contiguous(file_names) else {}
    return snapshot


def iter_new_row_batches(
    snapshot: TableSnapshot,
    consumed_row_counts: Mapping[str, int],
    run_id: str,
    excluded_columns: Iterable[str] = (),
) -> Iterator[tuple[str, int, pa.RecordBatch]]:
    """Yield the rows of a table that the caller has not consumed yet, in the current schema.

    A day ends early if its files were merged after the snapshot. The next snapshot has the rest.

    Args:
        snapshot: The part files to read.
        consumed_row_counts: The number of leading rows to skip, by day.
        run_id: The `run` value for rows of format 1.
        excluded_columns: The columns not to read. They are null in the batches.

    Yields:
        The day, the index within that day of the batch's first row, and the batch.

    Raises:
        MillscanError: A part file is damaged.
    """
    for day, files in snapshot.items():
        row_offset, skip_count = 0, consumed_row_counts.get(day, 0)
        for path, signature in files:
            try:
                unread_count = _count_file_rows(path, signature)
                for batch in (
                    _iter_file_batches(path, signature, excluded_columns)
                    if row_offset + unread_count > skip_count
                    else ()
                ):
                    start = max(skip_count - row_offset, 0)
                    if start < len(batch):
                        yield (
                            day,
                            row_offset + start,
                            migrate_rows(batch[start:], path.parent.name, run_id),
                        )
                    row_offset, unread_count = row_offset + len(batch), unread_count - len(batch)
                row_offset += unread_count
            except FileNotFoundError:
                break
            except pa.ArrowInvalid as error:
                raise MillscanError(f"{path} is damaged: {error}") from error


def count_partition_rows(files: list[tuple[Path, tuple[int, ...]]]) -> int:
    """Return the row count of one day's snapshot `files`, or 0 if one is replaced or damaged."""
    with suppress(FileNotFoundError, pa.ArrowInvalid):
        return sum(_count_file_rows(*file) for file in files)
    return 0


def _get_file_signature(stat: os.stat_result) -> tuple[int, ...]:
    """Return (inode, size in bytes, mtime in nanoseconds)."""
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _open_part_file(path: Path, signature: tuple[int, ...]) -> pq.ParquetFile:
    """Open `path`, or raise `FileNotFoundError` if it no longer has `signature`."""
    file = pa.OSFile(str(path))
    if _get_file_signature(os.fstat(file.fileno())) != signature:
        raise FileNotFoundError(path)
    return pq.ParquetFile(file)


@lru_cache(maxsize=1 << 16)
def _count_file_rows(path: Path, signature: tuple[int, ...]) -> int:
    """Return the Parquet row count, cached. Raise `FileNotFoundError` if `signature` is stale."""
    return int(_open_part_file(path, signature).metadata.num_rows)


def _iter_file_batches(
    path: Path, signature: tuple[int, ...], excluded_columns: Iterable[str]
) -> Iterator[pa.RecordBatch]:
    """Return batches of up to 8,192 rows. Raise `FileNotFoundError` if `signature` is stale."""
    file = _open_part_file(path, signature)
    return file.iter_batches(
        8192, columns=[name for name in file.schema_arrow.names if name not in excluded_columns]
    )
