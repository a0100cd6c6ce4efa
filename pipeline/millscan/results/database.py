"""Exactly-once export of pieces, defects and decisions to a plant's SQL database.

Each batch of rows is inserted in the same transaction that updates its day's exported row count.
The exporter only reads the results, so a database outage does not block inspection.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError

from millscan.core.errors import ConfigError, MillscanError
from millscan.results.decisions import DecisionStore
from millscan.results.partitions import create_table_snapshot, iter_new_row_batches
from millscan.results.read import open_table, read_with_retries
from millscan.results.run_manifest import read_run_manifest
from millscan.results.schema import DECISIONS_SCHEMA, TABLE_SCHEMAS

FORMAT = 1
# In export order, so that a verdict never appears before its defects.
_EXPORTED_TABLE_NAMES = ("defects", "pieces")
_POLL_INTERVAL_S, _RETRY_INTERVAL_S, _CONNECT_TIMEOUT_S = 1.0, 2.0, 10
_SQL_TYPES = (
    (pa.types.is_boolean, sql.Boolean),
    (pa.types.is_integer, sql.BigInteger),
    (pa.types.is_floating, sql.Double),
    (pa.types.is_timestamp, sql.DateTime(timezone=True)),
    (pa.types.is_list, sql.JSON),
    (pa.types.is_string, sql.Text),
)

_metadata = sql.MetaData()
_progress_table = sql.Table(
    "millscan_progress",
    _metadata,
    sql.Column("run", sql.Text, primary_key=True),
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("day", sql.Text, primary_key=True),
    sql.Column("rows", sql.BigInteger, nullable=False),
    sql.Column("regraded_by", sql.Text, nullable=False),
    sql.Column("format", sql.Integer, nullable=False),
)


def _define_sql_table(table_name: str, schema: pa.Schema) -> sql.Table:
    """Register `millscan_{table_name}` in `_metadata`, with primary key (run, day, number).

    It has the columns of `schema` except `picture`, and indexes by pass and by piece.
    """
    data_columns = [
        sql.Column(
            field.name, next(sql_type for has_type, sql_type in _SQL_TYPES if has_type(field.type))
        )
        for field in schema
        if field.name not in {"picture", "number"}
    ]
    return sql.Table(
        f"millscan_{table_name}",
        _metadata,
        *data_columns,
        sql.Column("day", sql.Text),
        sql.Column("number", sql.BigInteger),
        sql.PrimaryKeyConstraint("run", "day", "number"),
        sql.Index(f"millscan_{table_name}_by_pass", "pass_id", "line", "run"),
        sql.Index(f"millscan_{table_name}_by_piece", "piece"),
    )


_sql_tables = {
    name: _define_sql_table(name, TABLE_SCHEMAS[name]) for name in _EXPORTED_TABLE_NAMES
} | {"decisions": _define_sql_table("decisions", DECISIONS_SCHEMA)}


class DatabaseExporter:
    """An incremental exporter of one run's results to PostgreSQL or SQLite.

    Args:
        output_directory: The run's output directory.
        url: `postgresql://USER@HOST/NAME` or `sqlite:///FILE`.

    Attributes:
        redacted_url: The URL without its password and query, for messages.

    Raises:
        ConfigError: `output_directory` holds no results, or `url` is not supported.
    """

    def __init__(self, output_directory: Path, url: str) -> None:
        manifest = read_run_manifest(output_directory)
        self._output_directory, self._run_id = output_directory, manifest["run"]
        self._regraded_by = manifest["recipe_hash"] if "regraded_from" in manifest else ""
        self._engine = _create_engine(url)
        self.redacted_url = self._engine.url.set(query={}).render_as_string(hide_password=True)
        self._has_tables = False

    def export_new_rows(self) -> Counter[str]:
        """Export the rows that the database lacks, and return their counts by table name.

        Raises:
            ConfigError: The directory now holds another run, or the database was written by a
                newer millscan or holds this run under other grading rules.
            MillscanError: A database operation failed, or a part file is missing or damaged.
        """
        try:
            return self._export_tables()
        except DBAPIError as error:
            self._has_tables = False
            self._engine.dispose()
            cause = str(error.orig).strip().partition("\n")[0]
            raise MillscanError(f"{self.redacted_url}: {cause}") from error

    def export_continuously(self, report_status: Callable[[str], None]) -> None:
        """Poll for new rows and export them until interrupted, retrying through any outage.

        Args:
            report_status: Receives a message after the first export, on each new error, and on
                recovery.

        Raises:
            ConfigError: As in `export_new_rows`. It is not retried.
        """
        last_error_message: str | None = ""
        while True:
            try:
                self.export_new_rows()
                if last_error_message is not None:
                    report_status(f"{self.redacted_url} is up to date. Waiting for new rows.")
                last_error_message = None
            except ConfigError:
                raise
            except MillscanError as error:
                if str(error) != last_error_message:
                    report_status(f"{error}\nRetrying every {_RETRY_INTERVAL_S:g} s.")
                last_error_message = str(error)
            time.sleep(_POLL_INTERVAL_S if last_error_message is None else _RETRY_INTERVAL_S)

    def _export_tables(self) -> Counter[str]:
        """Insert the rows that are not yet exported, and return their count by table name.

        Creates the SQL tables on first use. Raises `ConfigError` if the output directory now holds
        another run.
        """
        if read_run_manifest(self._output_directory)["run"] != self._run_id:
            raise ConfigError(
                f"{self._output_directory} now holds another run. Restart the export."
            )
        if not self._has_tables:
            _metadata.create_all(self._engine)
            self._has_tables = True
        exported_counts, new_counts = self._read_exported_row_counts(), Counter[str]()
        decision_count = exported_counts["decisions"].get("", 0)
        decisions = DecisionStore(self._output_directory).read_decisions(
            self._run_id, decision_count
        )
        snapshots = {
            name: create_table_snapshot(self._output_directory / name)
            for name in reversed(_EXPORTED_TABLE_NAMES)
        }
        for name in _EXPORTED_TABLE_NAMES:
            for day, row_offset, batch in iter_new_row_batches(
                snapshots[name], exported_counts[name], self._run_id, ["picture"]
            ):
                self._insert_batch(name, day, row_offset, batch)
                new_counts[name] += len(batch)
        if len(decisions):
            self._insert_batch("decisions", "", decision_count, decisions)
            new_counts["decisions"] = len(decisions)
        # A snapshot silently omits a day with a missing file. Opening the table reports it.
        for name in _EXPORTED_TABLE_NAMES:
            read_with_retries(
                partial(open_table, self._output_directory, name), self._output_directory
            )
        return new_counts

    def _read_exported_row_counts(self) -> dict[str, dict[str, int]]:
        """Return the number of this run's rows in the database, by table name and then by day."""
        row_counts: dict[str, dict[str, int]] = {name: {} for name in _sql_tables}
        with self._engine.connect() as connection:
            for row in connection.execute(
                _progress_table.select().where(_progress_table.c.run == self._run_id)
            ):
                if row.format > FORMAT:
                    raise ConfigError(f"{self.redacted_url} was written by a newer millscan.")
                if row.regraded_by != self._regraded_by:
                    raise ConfigError(
                        f"{self.redacted_url} holds this run under other rules. "
                        "Export a regraded copy to a separate database."
                    )
                row_counts[row.name][row.day] = row.rows
        return row_counts

    def _insert_batch(
        self, table_name: str, day: str, row_offset: int, batch: pa.Table | pa.RecordBatch
    ) -> None:
        """Insert `batch`, numbered from `row_offset + 1`, and update the day's exported count.

        The primary key rejects rows that a concurrent exporter has already inserted.
        """
        table, progress_key = (
            _sql_tables[table_name],
            {"run": self._run_id, "name": table_name, "day": day},
        )
        columns = {
            name: _to_sql_values(batch[name])
            for name in batch.column_names
            if name in table.columns
        }
        rows = [
            dict(zip(columns, values, strict=True), run=self._run_id, day=day, number=number)
            for number, values in enumerate(zip(*columns.values(), strict=True), row_offset + 1)
        ]
        progress = {
            "rows": row_offset + len(rows),
            "regraded_by": self._regraded_by,
            "format": FORMAT,
        }
        with self._engine.begin() as connection:
            connection.execute(table.insert(), rows)
            connection.execute(_progress_table.delete().filter_by(**progress_key))
            connection.execute(_progress_table.insert().values(progress_key | progress))


def _create_engine(url: str) -> sql.Engine:
    """Return an engine with timeouts for a SQLite or PostgreSQL `url`, or raise `ConfigError`."""
    usage = "--to takes postgresql://USER@HOST/NAME or sqlite:///FILE."
    try:
        parsed_url = sql.make_url(url)
    except (ArgumentError, ValueError) as error:
        raise ConfigError(usage) from error
    backend = parsed_url.get_backend_name()
    json_options = {"json_serializer": lambda value: json.dumps(value, ensure_ascii=False)}
    if backend == "sqlite" and parsed_url.database and not parsed_url.host:
        return sql.create_engine(
            parsed_url.set(drivername=backend), connect_args={"timeout": 30}, **json_options
        )
    if backend not in {"postgresql", "postgres"}:
        raise ConfigError(usage)
    # Without these timeouts, an unreachable server blocks a call for hours.
    timeouts = {
        "connect_timeout": _CONNECT_TIMEOUT_S,
        "keepalives_idle": 30,
        "tcp_user_timeout": 60_000,
    }
    connect_args = {key: value for key, value in timeouts.items() if key not in parsed_url.query}
    return sql.create_engine(
        parsed_url.set(drivername="postgresql+psycopg"), connect_args=connect_args, **json_options
    )


def _to_sql_values(column: pa.Array) -> list[Any]:
    """Return the values of `column`, replacing NUL characters, which PostgreSQL text rejects."""
    is_text = pa.types.is_string(column.type)
    return (pc.replace_substring(column, "\0", "\ufffd") if is_text else column).to_pylist()
