"""Parsing of piece attributes from a sidecar file or a plant message."""

import csv
import io
import json
import re
from collections.abc import Iterable
from itertools import dropwhile
from pathlib import Path
from typing import Any

from millscan.config.products import (
    ERROR_ATTRIBUTE_KEY,
    PieceAttributes,
    merge_attributes,
    split_attribute_values,
)
from millscan.config.settings import read_yaml
from millscan.core.csv_reader import read_utf8_text
from millscan.core.errors import ConfigError
from millscan.core.file_names import escape_file_name

_MAX_ATTRIBUTE_COUNT, _MAX_TEXT_LENGTH, _MAX_INPUT_BYTES = 200, 200, 1 << 16
_KEY_VALUE_PATTERN = re.compile(r"([^=:]+)[=:](.*)")
_QUOTED_VALUE_PATTERN = re.compile(r"""\s*(["'“„‘])(.*?)(?:\1|[”“’])[\s,]*(?:(?:[;#]|//).*)?""")  # noqa: RUF001
_INLINE_COMMENT_PATTERN = re.compile(r"(?<=\S)\s+(?:[#;]|//).*|\s+[#;]\s.*|;(?:\s.*)?$")
_SECTION_PATTERN = re.compile(r"^\s*\[[^\]]*\]")
_CSV_DELIMITERS = ",;\t|"
_MISSING_FILE_SUFFIX = " is missing"


def parse_piece_message(text: str) -> tuple[str, PieceAttributes]:
    """Parse a plant message into a piece name and its attributes.

    Args:
        text: A piece name as plain text, or a JSON object with `piece` and any attributes.

    Returns:
        The name, which may be empty, and the attributes. For invalid JSON, the only attribute is
        the error message, under `ERROR_ATTRIBUTE_KEY`.
    """
    if not text.lstrip().startswith("{"):
        return _sanitize_text(text), {}
    try:
        attributes = _parse_json(text[:_MAX_INPUT_BYTES])
        if len(split_attribute_values(attributes.get("piece", ""))) > 1:
            raise ValueError("piece is given twice")
    except (ValueError, RecursionError) as error:
        return "", {ERROR_ATTRIBUTE_KEY: f"the plant's message cannot be read: {error}"}
    return attributes.pop("piece", ""), attributes


def read_sidecar_attributes(
    directories: Iterable[Path], name_template: str, piece: str
) -> PieceAttributes:
    """Read a piece's attributes from its sidecar file in each directory that has one.

    Args:
        directories: The directories to search, in order.
        name_template: The file name, in which `{piece}` is substituted. Upper-case and lower-case
            variants are tried too. The suffix selects YAML, JSON, CSV or else `key=value` lines.
        piece: The piece name. Only the part after its last "/" is substituted.

    Returns:
        The attributes, with case-folded names, combined by `merge_attributes`. If there is no file,
        or one is empty, invalid or larger than 64 KiB, the only attribute is the error message,
        under `ERROR_ATTRIBUTE_KEY`.
    """
    name = name_template.replace("{piece}", piece.rpartition("/")[2])
    stem, _, suffix = name.rpartition(".")
    name_variants = dict.fromkeys([name, f"{stem}.{suffix.upper()}", name.upper(), name.lower()])
    pairs: list[tuple[str, str]] = []
    for path in (directory / variant for directory in directories for variant in name_variants):
        try:
            if path.stat().st_size > _MAX_INPUT_BYTES:
                raise ValueError("it is larger than 64 KiB")
            if not (attributes := _read_attribute_file(path)):
                raise ValueError("it is empty")
            pairs += attributes.items()
        except FileNotFoundError, NotADirectoryError:
            continue
        except (ConfigError, OSError, ValueError, RecursionError, csv.Error) as error:
            cause = str(error).removeprefix(str(path)).lstrip(": ")
            return {ERROR_ATTRIBUTE_KEY: escape_file_name(f"{name} cannot be read: {cause}")}
    return merge_attributes(pairs) or {
        ERROR_ATTRIBUTE_KEY: escape_file_name(name + _MISSING_FILE_SUFFIX)
    }


def is_sidecar_missing(attributes: PieceAttributes) -> bool:
    """Return whether `attributes`, from `read_sidecar_attributes`, report that no file exists."""
    return attributes.get(ERROR_ATTRIBUTE_KEY, "").endswith(_MISSING_FILE_SUFFIX)


def _read_attribute_file(path: Path) -> PieceAttributes:
    """Parse `path` as YAML, JSON or CSV according to its suffix, and otherwise as INI."""
    suffix = path.suffix.lower()
    if suffix in {".yaml", ".yml"}:
        return _build_attributes(read_yaml(path).items())
    text = read_utf8_text(path)
    if suffix == ".json":
        return _parse_json(text)
    if suffix == ".csv":
        return _build_attributes(_parse_csv_pairs(text))
    return _build_attributes(_parse_ini_pairs(text))


def _parse_ini_pairs(text: str) -> Iterable[tuple[str, str]]:
    """Parse lines of `name = value` or `name: value`, without quotes, comments and sections."""
    for line in text.splitlines():
        if not line.lstrip().startswith(("#", ";", "//")) and (
            match := _KEY_VALUE_PATTERN.fullmatch(_SECTION_PATTERN.sub("", line))
        ):
            quoted = _QUOTED_VALUE_PATTERN.fullmatch(match[2])
            value = quoted[2] if quoted else _INLINE_COMMENT_PATTERN.sub("", match[2])
            yield match[1].strip().strip("\"'"), value


def _parse_json(text: str) -> PieceAttributes:
    """Parse a JSON object, preserving its duplicate keys and the formatting of its numbers."""
    object_pairs = []  # of each object. The outermost one is completed last.

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Append `pairs`, with any duplicate keys, to `object_pairs`, and return a dict."""
        object_pairs.append(pairs)
        return dict(pairs)

    document = json.loads(text, parse_float=str, parse_int=str, object_pairs_hook=build_object)
    if not isinstance(document, dict):
        raise ValueError("expected one JSON object")
    return _build_attributes(object_pairs[-1])


def _parse_csv_pairs(text: str) -> Iterable[tuple[str, str]]:
    """Parse a header row followed by one row of values, or else one name and value per row."""
    lines = [line for line in io.StringIO(text) if not line.lower().startswith("sep=")]
    unquoted_lines = [
        line
        for line in re.sub(r'"[^"]*"', "cell", "".join(lines)).splitlines()
        if line.strip(_CSV_DELIMITERS + " ")
    ]
    delimiter = max(
        reversed(_CSV_DELIMITERS),
        key=lambda candidate: sum(candidate in line for line in unquoted_lines),
    )
    records = list(csv.reader([*lines, "\n"], delimiter=delimiter, skipinitialspace=True))
    if records[-1]:  # the appended empty line became part of a cell
        raise ValueError("a quoted cell is not closed")
    rows = [
        [" ".join(cell.strip().splitlines()) for cell in row]
        for row in records
        if "".join(row).strip(_CSV_DELIMITERS + ' "\n')
    ]
    table = list(dropwhile(lambda row: sum(map(bool, row)) == 1, rows)) or rows  # skip title rows
    pairs = [(row[0], row[1]) for row in table if len(row) > 1 and not any(row[2:])]
    if pairs and pairs[0][1].casefold() == "value":
        return pairs[1:]
    # An attribute name is never a number.
    has_header = len(table) == 2 and not any(map(str.isdecimal, table[0]))
    has_pairs = len(pairs) == len(table) and not any(name.isdecimal() for name, _ in pairs)
    if has_header and has_pairs and table != rows:
        raise ValueError(
            "it is unclear whether its rows or its columns are named. Head them name,value"
        )
    if not (has_header or has_pairs):
        raise ValueError("expected a row of names and one row of values")
    return list(zip(*table, strict=False)) if has_header else pairs


def _build_attributes(pairs: Iterable[tuple[Any, Any]]) -> PieceAttributes:
    """Convert `pairs` to text, omitting empty values and retaining conflicting duplicates."""
    text_pairs = (
        (
            _sanitize_text(str(key)).casefold(),
            _sanitize_text(
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            ),
        )
        for key, value in pairs
        if value is not None
    )
    attributes = merge_attributes(filter(all, text_pairs))
    if len(attributes) > _MAX_ATTRIBUTE_COUNT:
        raise ValueError(f"it has more than {_MAX_ATTRIBUTE_COUNT} attributes")
    return attributes


def _sanitize_text(text: str) -> str:
    """Strip the whitespace or NUL padding that a PLC adds, truncate, and escape invalid Unicode."""
    text = text.replace("\xa0", " ")
    return text.strip(" \t\r\n\0")[:_MAX_TEXT_LENGTH].encode(errors="backslashreplace").decode()
