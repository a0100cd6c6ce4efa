"""Reviewers' decisions on pieces. They are append-only and never replace the automatic verdict."""

import sqlite3
import time
from typing import Any, Literal

import pyarrow as pa

from millscan.core.errors import translate_write_errors
from millscan.results.partitions import write_part_file
from millscan.results.review_database import ReviewDatabase, StaleUpdateError, validate_text_field
from millscan.results.schema import DECISIONS_SCHEMA

PieceDecision = Literal["release", "rework", "reject"]
MAX_REASON_LENGTH = 500
_STORED_COLUMNS = DECISIONS_SCHEMA.names[:-1]  # all but `run`


class DecisionStore(ReviewDatabase):
    """The `decisions` table of the review database."""

    def record_decision(
        self,
        piece_row: dict[str, Any],
        decision: PieceDecision,
        reviewer: str,
        reason: str,
        *,
        expected_latest_number: int,
    ) -> None:
        """Append a decision on one pass of a piece.

        Args:
            piece_row: The pass's row in the `pieces` table.
            decision: What is to be done with the piece.
            reviewer: The reviewer's name.
            reason: One line of at most `MAX_REASON_LENGTH` characters.
            expected_latest_number: The `number` of the pass's latest decision that the reviewer
                saw, or 0 if there was none.

        Raises:
            ConfigError: `reviewer` or `reason` is empty, too long or not printable.
            StaleUpdateError: The pass's latest decision is not `expected_latest_number`.
        """
        text_fields = (
            validate_text_field(reviewer, "Your name"),
            validate_text_field(reason, "The reason", MAX_REASON_LENGTH),
        )
        pass_key = piece_row["line"], piece_row["pass_id"]
        with self._open_write_transaction() as connection:
            query = (
                "SELECT max(number), who, decision FROM decisions WHERE line = ? AND pass_id = ?"
            )
            latest_number, latest_reviewer, latest_decision = connection.execute(
                query, pass_key
            ).fetchone()
            if (latest_number or 0) != expected_latest_number:
                raise StaleUpdateError(
                    f"{latest_reviewer} has decided meanwhile: {latest_decision}. "
                    "Nothing was changed."
                )
            row = (
                pass_key[0],
                piece_row["piece"],
                pass_key[1],
                piece_row["verdict"],
                decision,
                *text_fields,
                time.time_ns() // 1000,
            )
            connection.execute("INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def read_decisions(self, run_id: str, after_number: int = 0, timeout_s: float = 30) -> pa.Table:
        """Return the decisions, oldest first, as a table of `DECISIONS_SCHEMA`.

        Args:
            run_id: The value for the `run` column. It does not filter the rows.
            after_number: Only decisions with a higher `number` are returned.
            timeout_s: The maximum wait for a locked database.

        Raises:
            MillscanError: The database is damaged, in a newer format, or still locked.
        """
        if not self.path.exists():
            return DECISIONS_SCHEMA.empty_table()
        with self._open_connection(timeout_s) as connection:
            return self._query_decisions(connection, run_id, after_number)

    def publish_parquet_table(self, run_id: str) -> None:
        """Write all decisions to the Parquet table `decisions`, with `run_id` as their `run`."""
        table_directory = self.path.with_name("decisions")
        # The write lock stops a concurrent caller from replacing this file with an older copy.
        with self._open_write_transaction() as connection, translate_write_errors(table_directory):
            table_directory.mkdir(exist_ok=True)
            write_part_file(
                temporary_path := table_directory / ".writing",
                self._query_decisions(connection, run_id, 0),
            )
            temporary_path.replace(table_directory / "decisions.parquet")

    def _query_decisions(
        self, connection: sqlite3.Connection, run_id: str, after_number: int
    ) -> pa.Table:
        """Return the decisions after `after_number` in order, with `run` set to `run_id`.

        `run_id` is not a filter. A database in format 1 or earlier gives no rows.
        """
        query = "SELECT * FROM decisions WHERE number > ? ORDER BY number"
        rows = (
            connection.execute(query, (after_number,)).fetchall()
            if self._read_format_version(connection) > 1
            else []
        )
        return pa.Table.from_pylist(
            [dict(zip(_STORED_COLUMNS, row, strict=True), run=run_id) for row in rows],
            DECISIONS_SCHEMA,
        )
