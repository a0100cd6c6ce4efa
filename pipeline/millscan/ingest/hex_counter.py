"""Recognition of a hexadecimal frame counter in file names."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

from millscan.ingest.file_order import is_counter_sequence

_FIELD_PATTERN = re.compile(r"(?i)(?:(?<=([g-z]))|)([0-9a-f]+)")  # (preceding letter, digits)
_CONTEXT_NAME_COUNT = 3  # earlier names that are compared with each batch
_MIN_DECIMAL_DECADE_COUNT = 3  # a hexadecimal counter cannot span this many without a letter


class HexField(NamedTuple):
    """The location of a hexadecimal counter in a name.

    Attributes:
        run_index: The negative index among the name's runs of hexadecimal digits.
        prefix: The letters that start the run but are not digits, such as the "e" of "frame00A".
    """

    run_index: int
    prefix: str


class HexCounterDetector:
    """A detector of whether one camera counts in hexadecimal.

    The result persists, because the names of a short piece may contain no letter.

    Args:
        step: The counter's increment per frame.

    Attributes:
        field: The counter's location, or None if the counter is not known to be hexadecimal.
    """

    def __init__(self, step: int) -> None:
        self._step = step
        self._recent_names: list[str] = []
        self.field: HexField | None = None

    def observe_names(self, names: Sequence[str]) -> None:
        """Update `field` from the next `names` of one piece, which may be in any order."""
        if self.field:
            column = [_extract_digits(name, self.field) for name in names]
            decade_count = len({digits[:-1] for digits in column})
            if all(map(str.isdecimal, column)) and decade_count >= _MIN_DECIMAL_DECADE_COUNT:
                self.field = None
        else:
            self.field = self._find_field(names, len(names)) or self._find_field(
                [*self._recent_names, *names], len(names)
            )
        self._recent_names = [*self._recent_names, *names][-_CONTEXT_NAME_COUNT:]

    def _find_field(self, names: Sequence[str], min_value_count: int) -> HexField | None:
        """Return a field that counts through both digits and letters, unless a decimal one counts."""
        rows = [_FIELD_PATTERN.findall(name)[::-1] for name in names]
        columns = [[digits for _, digits in fields] for fields in zip(*rows, strict=False)]
        for index, column in enumerate(columns):
            if (
                len({digits[-1].isdecimal() for digits in column}) > 1
                and len(values := set(column)) >= min_value_count
                and is_counter_sequence([int(digits, 16) for digits in values], self._step)
                and not any(map(self._is_decimal_counter, columns))
            ):
                prefix = re.split(r"\d", commonprefix(column))[0]  # noqa: RUF071
                is_word_ending = rows[0][index][0] or len(column[0]) % 2
                return HexField(-index - 1, prefix if is_word_ending else "")
        return None

    def _is_decimal_counter(self, column: list[str]) -> bool:
        """Return whether `column`, without leading hex letters, is a decimal counter sequence."""
        numbers = [digits.lstrip("abcdefABCDEF") for digits in column]
        return all(map(str.isdecimal, numbers)) and is_counter_sequence(
            list(map(int, numbers)), self._step
        )


def decode_hex_counter(name: str, field: HexField) -> str | None:
    """Return the counter at `field` of `name` in decimal digits, or None if it has no such field."""
    return str(int(digits, 16)) if (digits := _extract_digits(name, field)) else None


def _extract_digits(name: str, field: HexField) -> str:
    """Return the text of `field` without its prefix, or "" if `name` has too few fields."""
    fields: list[tuple[str, str]] = _FIELD_PATTERN.findall(name)
    return (
        fields[field.run_index][1].removeprefix(field.prefix)
        if len(fields) >= -field.run_index
        else ""
    )
