"""The writer of the output directory, with atomic commits of all tables and the resume state.

A commit's files are staged in `.writing`. Renaming that directory to `.committed` is the commit
point. The files then move to their final paths; after a crash, the next writer completes the move.
"""

import json
import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from millscan.config.setup import Setup
from millscan.core.atomic_io import fsync_path, write_file_atomically
from millscan.core.errors import ConfigError, MillscanError, translate_write_errors
from millscan.core.file_names import RUN_MANIFEST_FILE
from millscan.results.directory_exchange import (
    UNSUPPORTED_ERRNOS,
    exchange_directories,
    hardlink_directory_contents,
)
from millscan.results.partitions import (
    EMPTY_PART_FILE,
    UNDATED_PARTITION,
    format_part_file_name,
    list_part_files,
    parse_part_number_range,
    write_part_file,
)
from millscan.results.run_manifest import merge_run_manifests, read_resumable_manifest
from millscan.results.schema import FORMAT, TABLE_SCHEMAS, migrate_rows
from millscan.results.setup_store import store_setups

RESUME_STATE_FILE = ".resume.json"
RowsByTableAndDay = dict[str, dict[str, pa.Table]]
"""Rows by table name, and then by partition day."""

_MERGE_DIRECTORY_NAME = ".merging"
_LOCK_TIMEOUT_S = 5  # the writer of a killed run can outlive it briefly
# The number of small files that triggers a merge, in a day being written and in a past day.
_MERGE_FILE_COUNT_THRESHOLD, _PAST_DAY_MERGE_FILE_COUNT_THRESHOLD = 128, 4
_MAX_SMALL_FILE_BYTES, _MAX_MERGED_FILE_BYTES = 16 << 20, 128 << 20
_MAX_REWRITTEN_FILE_BYTES = 256 << 10


def acquire_output_lock(output_directory: Path, timeout_s: float | None = None) -> FileLock:
    """Acquire and return the writer's exclusive lock, which is released when the process exits.

    Args:
        output_directory: The run's output directory. The lock file is `.lock` within it.
        timeout_s: The maximum wait in seconds. None means 5.

    Raises:
        ConfigError: Another run still holds the lock after `timeout_s`.
    """
    lock = FileLock(output_directory / ".lock", thread_local=False)
    try:
        lock.acquire(timeout=_LOCK_TIMEOUT_S if timeout_s is None else timeout_s)
    except Timeout as error:
        raise ConfigError(f"Another run is writing to {output_directory}.") from error
    return lock


class ResultStore:
    """The exclusive writer of an output directory.

    Construction acquires the lock, completes an interrupted commit and migrates an older format.

    Args:
        output_directory: The directory to write to. It is created if necessary.
        manifest: The starting run's manifest, which is merged into any stored one.
        setups: The setups that `manifest` names.

    Attributes:
        manifest: The merged manifest, as it is on disk.
        setups: The stored copies of `setups`, by ID.
        part_files: The sorted part file names, by table name and then by day.

    Raises:
        ConfigError: Another run holds the lock, or the directory cannot be used for a run.
        MillscanError: A write failed.
    """

    def __init__(
        self, output_directory: Path, manifest: dict[str, Any], setups: Sequence[Setup] = ()
    ) -> None:
        self.output_directory, self._supports_exchange = output_directory, True
        with translate_write_errors(output_directory):
            output_directory.mkdir(parents=True, exist_ok=True)
            self._lock = acquire_output_lock(output_directory)
            try:
                self.manifest = merge_run_manifests(
                    read_resumable_manifest(output_directory) or _create_initial_manifest(),
                    manifest,
                )
                self.setups = store_setups(output_directory, setups)
            except MillscanError:
                self.close()
                raise
            self.update_manifest(state="running")
            shutil.rmtree(output_directory / ".writing", ignore_errors=True)
            for name in TABLE_SCHEMAS:
                (output_directory / name).mkdir(exist_ok=True)
            self._publish_commit()
            self.part_files = {
                name: list_part_files(output_directory / name) for name in TABLE_SCHEMAS
            }
            if self.manifest["format"] < FORMAT:
                self._migrate_part_files()
            if not (output_directory / RESUME_STATE_FILE).exists() and not any(
                map(self._has_rows, TABLE_SCHEMAS)
            ):
                write_file_atomically(output_directory / RESUME_STATE_FILE, b"")
            for name in (
                name for name in TABLE_SCHEMAS if UNDATED_PARTITION not in self.part_files[name]
            ):
                self.replace_part_file(name, EMPTY_PART_FILE, TABLE_SCHEMAS[name].empty_table())
                self.part_files[name] = list_part_files(output_directory / name)
        self._unmerged_days = {
            name: set(days) - {UNDATED_PARTITION} for name, days in self.part_files.items()
        }

    def read_resume_state(self) -> bytes:
        """Return the serialized resume state of the last commit, which is empty for a new run."""
        return (self.output_directory / RESUME_STATE_FILE).read_bytes()

    def commit(self, rows: RowsByTableAndDay, resume_state: bytes) -> None:
        """Append `rows` and replace the stored state with `resume_state`, as one atomic commit.

        Small part files may be merged afterward.

        Raises:
            MillscanError: A write failed. The commit is then either complete or absent on resume.
        """
        staging_directory = self.output_directory / ".writing"
        with translate_write_errors(self.output_directory):
            try:
                staging_directory.mkdir()
                staged_files = [
                    file
                    for name, partitions in rows.items()
                    for file in self._stage_part_files(name, partitions)
                ]
                write_file_atomically(staging_directory / RESUME_STATE_FILE, resume_state)
                staging_directory.replace(self.output_directory / ".committed")
            except OSError:
                shutil.rmtree(staging_directory, ignore_errors=True)
                raise
            fsync_path(self.output_directory)
            self._publish_commit()
            for name, day, file_name in staged_files:
                if file_name not in (day_files := self.part_files[name].setdefault(day, []))[-1:]:
                    day_files.append(file_name)
            # Deferred from the previous commit, since a reader may have been listing a directory
            # when it was exchanged.
            shutil.rmtree(self.output_directory / _MERGE_DIRECTORY_NAME, ignore_errors=True)
            for name, partitions in rows.items():
                self._merge_small_files(name, set(partitions))

    def update_manifest(self, **fields: Any) -> None:
        """Set `fields` in the manifest, and write it atomically."""
        self.manifest |= fields
        with translate_write_errors(self.output_directory):
            write_file_atomically(
                self.output_directory / RUN_MANIFEST_FILE,
                json.dumps(self.manifest, indent=1).encode() + b"\n",
            )

    def replace_part_file(self, table_name: str, file_name: str, rows: pa.Table) -> None:
        """Atomically create or replace the part file `file_name` of `table_name` with `rows`."""
        write_part_file(temporary_path := self.output_directory / ".replacing", rows)
        temporary_path.replace(self.output_directory / table_name / file_name)
        fsync_path(self.output_directory / table_name)

    def drop_partition(self, table_name: str, day: str) -> None:
        """Delete the rows of `day` from `table_name`, atomically if the file system allows."""
        file_names = [
            name for name in self.part_files[table_name].get(day, ()) if name != EMPTY_PART_FILE
        ]
        shutil.rmtree(
            self.output_directory / _MERGE_DIRECTORY_NAME / table_name, ignore_errors=True
        )
        if len(file_names) < 2 or not self._exchange_part_files(table_name, file_names, {}):
            for file_name in reversed(file_names):
                (self.output_directory / table_name / file_name).unlink()
        self.part_files[table_name] = list_part_files(self.output_directory / table_name)

    def close(self) -> None:
        """Delete the files left over from merges, and release the output lock."""
        if self._lock.is_locked:
            shutil.rmtree(self.output_directory / _MERGE_DIRECTORY_NAME, ignore_errors=True)
        self._lock.release()

    def _has_rows(self, table_name: str) -> bool:
        """Return whether any partition of the table lists anything but `EMPTY_PART_FILE`."""
        return any(files != [EMPTY_PART_FILE] for files in self.part_files[table_name].values())

    def _migrate_part_files(self) -> None:
        """Rewrite undated files in the current schema: other programs expect one per table."""
        for name, files_by_day in self.part_files.items():
            for file_name in files_by_day.get(UNDATED_PARTITION, ()):
                rows = pq.ParquetFile(self.output_directory / name / file_name).read()
                self.replace_part_file(
                    name, file_name, migrate_rows(rows, name, self.manifest["run"])
                )
        self.update_manifest(format=FORMAT, upgraded_us=time.time_ns() // 1000)

    def _stage_part_files(
        self, table_name: str, partitions: dict[str, pa.Table]
    ) -> list[tuple[str, str, str]]:
        """Write one file per day under `.writing`, and return each one's table, day and name.

        Without directory exchange, files cannot be merged later, so a day's last file is instead
        rewritten with the new rows for as long as it is small.
        """
        staging_directory, staged_files = self.output_directory / ".writing" / table_name, []
        staging_directory.mkdir()
        for day, table in partitions.items():
            day_files = self.part_files[table_name].get(day, [])
            file_name = format_part_file_name(
                day, parse_part_number_range(day_files[-1])[1] + 1 if day_files else 0
            )
            last_path = (
                self.output_directory / table_name / day_files[-1]
                if day_files and not self._supports_exchange
                else None
            )
            if last_path and last_path.stat().st_size < _MAX_REWRITTEN_FILE_BYTES:
                file_name, table = (
                    last_path.name,
                    pa.concat_tables([pq.ParquetFile(last_path).read(), table]),
                )
            write_part_file(staging_directory / file_name, table)
            staged_files.append((table_name, day, file_name))
        fsync_path(staging_directory)
        return staged_files

    def _merge_small_files(self, table_name: str, written_days: set[str]) -> None:
        """Merge the small files of at most one day that has many or is no longer being written.

        The merged file takes the name of the first of them, so that a reader that has just listed
        the old names gets either every row or an error.
        """
        files_by_day, unmerged_days = self.part_files[table_name], self._unmerged_days[table_name]
        past_days = {day for day in unmerged_days if day < max(written_days)} - written_days
        past_days = set(
            [
                day
                for day in sorted(past_days)
                if len(files_by_day.get(day, ())) >= _PAST_DAY_MERGE_FILE_COUNT_THRESHOLD
            ][:1]
        )
        self._unmerged_days[table_name] = {
            day for day in unmerged_days - past_days if len(files_by_day.get(day, ())) > 1
        } | written_days
        for day in sorted(written_days | past_days) if self._supports_exchange else ():
            min_file_count = (
                _PAST_DAY_MERGE_FILE_COUNT_THRESHOLD
                if day in past_days
                else _MERGE_FILE_COUNT_THRESHOLD
            )
            if small_files := _select_files_to_merge(
                self.output_directory / table_name, files_by_day[day], min_file_count
            ):
                merged = pa.concat_tables(
                    pq.ParquetFile(self.output_directory / table_name / file_name).read()
                    for file_name in small_files
                )
                if self._exchange_part_files(table_name, small_files, {small_files[0]: merged}):
                    del files_by_day[day][1 - len(small_files) :]
                return

    def _exchange_part_files(
        self, table_name: str, old_files: list[str], new_files: dict[str, pa.Table]
    ) -> bool:
        """Replace `old_files` with `new_files`, or return False if the file system cannot.

        The whole table directory is exchanged, so that no row is ever missing or duplicated.
        """
        table_directory, temporary_directory = (
            self.output_directory / table_name,
            self.output_directory / _MERGE_DIRECTORY_NAME / table_name,
        )
        temporary_directory.parent.mkdir(exist_ok=True)
        temporary_directory.mkdir()
        for file_name, table in new_files.items():
            write_part_file(temporary_directory / file_name, table)
        try:
            hardlink_directory_contents(table_directory, temporary_directory, set(old_files))
            fsync_path(temporary_directory)
            exchange_directories(temporary_directory, table_directory)
        except OSError as error:
            if error.errno not in UNSUPPORTED_ERRNOS:
                raise
            self._supports_exchange = False
        fsync_path(self.output_directory)
        return self._supports_exchange

    def _publish_commit(self) -> None:
        """Move any files in `.committed` to their final paths. Safe to repeat after a crash."""
        committed_directory = self.output_directory / ".committed"
        if not committed_directory.is_dir():
            return
        for name in TABLE_SCHEMAS:
            for path in sorted((committed_directory / name).glob("*")):
                first_number, last_number = parse_part_number_range(path.name)
                # An interrupted commit of format 1 may hold a merged file, which supersedes others.
                for file_name in (
                    list_part_files(self.output_directory / name).get(UNDATED_PARTITION, ())
                    if first_number < last_number
                    else ()
                ):
                    if first_number <= parse_part_number_range(file_name)[0] < last_number:
                        (self.output_directory / name / file_name).unlink()
                path.replace(self.output_directory / name / path.name)
            if (committed_directory / name).exists():
                fsync_path(self.output_directory / name)
        if (committed_directory / RESUME_STATE_FILE).exists():
            (committed_directory / RESUME_STATE_FILE).replace(
                self.output_directory / RESUME_STATE_FILE
            )
            fsync_path(self.output_directory)
        shutil.rmtree(committed_directory)


def _create_initial_manifest() -> dict[str, Any]:
    """Return `format`, a random `run` ID and `started_us`, the Unix time in microseconds."""
    return {"format": FORMAT, "run": secrets.token_hex(4), "started_us": time.time_ns() // 1000}


def _select_files_to_merge(
    table_directory: Path, file_names: list[str], min_file_count: int
) -> list[str]:
    """Return a day's trailing small files, or [] if there are too few to be worth merging."""
    if len(file_names) < min_file_count:
        return []
    total_bytes, file_count = 0, 0
    for file_name in reversed(file_names):
        size = (table_directory / file_name).stat().st_size
        if size > _MAX_SMALL_FILE_BYTES or total_bytes + size > _MAX_MERGED_FILE_BYTES:
            break
        total_bytes, file_count = total_bytes + size, file_count + 1
    return (
        file_names[-file_count:]
        if file_count >= min_file_count
        or (file_count > 2 and total_bytes > 2 * _MAX_SMALL_FILE_BYTES)
        else []
    )
