"""The SQLite database in the output directory that holds reviewers' labels and decisions.

Every table except `current` is append-only, so no input is ever lost, even by an undo.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from millscan.core.errors import ConfigError, MillscanError

FORMAT = 2
REVIEW_DATABASE_FILE = "review.sqlite"
MAX_NAME_LENGTH = 60

# Format 1 lacks the last two tables.
REVIEW_SCHEMA_SQL = """
CREATE TABLE IF NOT EXISTS actions (
    action INTEGER PRIMARY KEY, who TEXT NOT NULL, time_us INTEGER NOT NULL, undoes INTEGER UNIQUE
);
CREATE TABLE IF NOT EXISTS labels (
    defect_id TEXT, action INTEGER, label TEXT NOT NULL, PRIMARY KEY (defect_id, action)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS labels_by_action ON labels (action);
CREATE TABLE IF NOT EXISTS drawn (
    defect_id TEXT UNIQUE, line TEXT, camera TEXT, frame INTEGER,
    x0 INTEGER, y0 INTEGER, x1 INTEGER, y1 INTEGER, picture BLOB
);
CREATE TABLE IF NOT EXISTS current (
    defect_id TEXT PRIMARY KEY, label TEXT NOT NULL, who TEXT NOT NULL, time_us INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS current_by_label ON current (label);
CREATE TABLE IF NOT EXISTS retired (label TEXT NOT NULL, action INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS decisions (
    number INTEGER PRIMARY KEY, line TEXT NOT NULL, piece TEXT NOT NULL, pass_id TEXT NOT NULL,
    verdict TEXT NOT NULL, decision TEXT NOT NULL, who TEXT NOT NULL, reason TEXT NOT NULL,
    time_us INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS decisions_of_piece ON decisions (line, pass_id);
"""


class StaleUpdateError(ConfigError):
    """An update was based on state that has changed since the reviewer loaded the page."""


class ReviewDatabase:
    """The base class for access to `review.sqlite`, safe across threads and processes.

    Each change is on disk when its call returns. SQLite errors are raised as `MillscanError`.

    Args:
        output_directory: The run's output directory.

    Attributes:
        path: The database file, which may not exist yet.
    """

    def __init__(self, output_directory: Path) -> None:
        self.path = output_directory / REVIEW_DATABASE_FILE

    def ensure_schema(self) -> None:
        """Create the database, or add the tables that an older format lacks.

        Raises:
            MillscanError: The file is damaged or in a newer format.
        """
        with self._open_connection() as connection:
            if self._read_format_version(connection) < FORMAT:
                connection.executescript(
                    f"BEGIN IMMEDIATE; {REVIEW_SCHEMA_SQL} PRAGMA user_version = {FORMAT}; COMMIT;"
                )

    def copy_to_directory(self, output_directory: Path) -> None:
        """Write a consistent copy of the database into another `output_directory`."""
        with (
            self._open_connection() as connection,
            closing(sqlite3.connect(output_directory / REVIEW_DATABASE_FILE)) as destination,
        ):
            connection.backup(destination)

    def _read_format_version(self, connection: sqlite3.Connection) -> int:
        """Return SQLite's `user_version`, or raise `ConfigError` if it is newer than `FORMAT`."""
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise ConfigError(f"{self.path} was written by a newer millscan, in format {version}.")
        return int(version)

    @contextmanager
    def _open_connection(self, timeout_s: float = 30) -> Iterator[sqlite3.Connection]:
        """Yield an autocommit connection and close it. SQLite errors become `MillscanError`."""
        try:
            # The rollback journal, unlike the write-ahead log, also works on a network share.
            with closing(
                sqlite3.connect(self.path, timeout=timeout_s, isolation_level=None)
            ) as connection:
                connection.execute("PRAGMA synchronous = EXTRA")
                yield connection
        except sqlite3.Error as error:
            raise MillscanError(
                f"{self.path} cannot be used: {error}. Nothing was changed."
            ) from error

    @contextmanager
    def _open_write_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that holds the write lock. Commit on exit, unless the body raises."""
        with self._open_connection() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection
            connection.execute("COMMIT")


def validate_text_field(text: str, field_name: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Return user input with no-break spaces replaced and surrounding whitespace stripped.

    Args:
        text: The input.
        field_name: The subject of the error message, such as "Your name".
        max_length: The maximum number of characters in the result.

    Raises:
        ConfigError: The result is empty, too long, or has a line break or unprintable character.
    """
    normalized = text.replace("\N{NO-BREAK SPACE}", " ").strip()
    if not 0 < len(normalized) <= max_length or not normalized.isprintable():
        raise ConfigError(f"{field_name} must be one line of 1 to {max_length} characters.")
    return normalized
