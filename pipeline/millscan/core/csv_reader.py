"""Reading UTF-8 text files, and CSV files in the dialects that spreadsheets export."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from millscan.core.errors import ConfigError

_MAX_FILE_BYTES = 256 << 20
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE_NUMBER = 100  # title lines may precede the header


def read_utf8_text(path: Path) -> str:
    """Return the text of the file at `path`, without any byte order mark.

    Raises:
        ConfigError: The file cannot be read, is larger than 256 MiB, or is not UTF-8.
    """
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ConfigError(f"{path}: such a file may hold 256 MiB at most.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8, or 'CSV UTF-8'.") from error


def read_csv_rows(path: Path, *headers: set[str]) -> Iterator[tuple[int, dict[str, str]]] | None:
    """Find the header line of a CSV file, and return an iterator over the rows below it.

    Args:
        path: A UTF-8 file that is delimited by commas, semicolons, tabs or vertical bars.
        *headers: Alternative sets of required column names, in lower case. The header is the first
            line that contains all the names of one set.

    Returns:
        Each row's 1-based line number and its cells by lower-case column name, or None if the first
        100 lines contain no header. Empty rows and repeated headers are skipped.

    Raises:
        ConfigError: The file cannot be read or, during iteration, a row is malformed.
    """
    lines = read_utf8_text(path).split("\n")
    for line_number, line in enumerate(lines[:_MAX_HEADER_LINE_NUMBER], 1):
        columns = [name.strip(" \"'").lower() for name in re.split(f"[{_DELIMITERS}]", line)]
        if any(header <= set(columns) for header in headers):
            return _iter_rows(path, lines, line_number, columns)
    return None


def _iter_rows(
    path: Path, lines: list[str], header_line_number: int, columns: list[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield (1-based line number, stripped cells by column) for each row after the header.

    The delimiter is inferred from the header. Blank rows and repeated headers are skipped, and
    missing cells are empty. Raises `ConfigError` for malformed CSV. Also sets the process-wide
    `csv.field_size_limit`.
    """
    csv.field_size_limit(_MAX_FILE_BYTES)  # a run-length encoded mask is a single cell
    delimiter = max(_DELIMITERS, key=lines[header_line_number - 1].count)
    reader = csv.reader(lines[header_line_number:], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if any(cells) and [cell.lower() for cell in cells] != columns:
                row = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
                yield header_line_number + reader.line_num, row
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {header_line_number + reader.line_num}: {error}"
        ) from error
