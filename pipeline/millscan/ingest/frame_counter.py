"""Detection of missing frames from file names. A counter can reveal a gap; a timestamp cannot."""

import re
from typing import NamedTuple

_TIMESTAMP_PATTERN = re.compile(
    r"""(?<!\d)(?:
        (?:(?:19|20)\d\d\D?[01]\d\D?[0-3]\d | [0-3]\d\D[01]\d\D(?:19|20)\d\d)
        # Four digits alone after a date are a counter, and so may six be that begin with 00.
        (?:(?!\D\d{4}$|\D00\d{4}$)\D{0,3}[0-2]\d\D?[0-5]\d(?:\D?[0-6]\d(?:\d{3})?)?)?
      | \d\d[01]\d[0-3]\d\D?[0-2]\d[0-5]\d[0-5]\d
      | [0-2]\d(?P<mark>[-_.:])[0-5]\d(?P=mark)[0-5]\d
      | [12]\d{9}(?:\d{3}){0,3}
    )(?!\d)""",
    re.VERBOSE,
)
_NUMBER_PATTERN = re.compile(r"(?P<after_time>@\D?)?(\d+)")
# A name with a suffix that avoids a collision, such as "name (2)" or "name_1".
_DUPLICATE_NAME_PATTERN = re.compile(
    r"(?P<base>.+?)(?: ?\((?P<bracketed>\d{1,3})\)|[ _-](?P<bare>\d{1,2}))"
)
_TOKEN_PATTERN = re.compile(r"[^\W_]+")
# Of HHMMSS: into the next minute, the next hour, and the start and end of daylight saving time.
_CLOCK_ROLLOVER_INCREMENTS = {41, 4041, 14041, -5959}
_MAX_CONFIDENCE = 5
# A higher first value, in steps, indicates a continuous counter and not missing head frames.
_MAX_START_STEPS = 99
WRAP_TOLERANCE_STEPS = 16
"""The maximum distance from a counter's limit, in steps, at which a jump can be a wraparound."""

_NumericFields = list[tuple[str, str]]


class FrameFileName(NamedTuple):
    """The name of a frame file, with methods to parse its numbers and timestamps.

    Attributes:
        stem: The file name without its directory and suffix.
        counter_digits: The counter, if `pieces.pattern` or the piece's other names identify it.
    """

    stem: str
    counter_digits: str | None = None

    def parse_numbers(self) -> _NumericFields:
        """Return (prefix, digits) for each number that is not part of a timestamp.

        The prefix is non-empty if the number directly follows a timestamp. If `counter_digits` is
        set, it is the only number.
        """
        return (
            [("", self.counter_digits)]
            if self.counter_digits
            else _NUMBER_PATTERN.findall(_TIMESTAMP_PATTERN.sub("@", self.stem))
        )

    def parse_tokens(self) -> list[tuple[str, str]]:
        """Return (prefix, trailing digits) for each alphanumeric token outside the timestamps."""
        tokens = _TOKEN_PATTERN.findall(_TIMESTAMP_PATTERN.sub("@", self.stem))
        return [(prefix := token.rstrip("0123456789"), token[len(prefix) :]) for token in tokens]

    def compute_template(self) -> str:
        """Return the stem with "@" for timestamps and "#" for numbers, which its series shares."""
        return _NUMBER_PATTERN.sub(r"\1#", _TIMESTAMP_PATTERN.sub("@", self.stem))

    def parse_timestamps(self) -> tuple[str, ...]:
        """Return the substrings of the stem that are dates or times."""
        return tuple(match[0] for match in _TIMESTAMP_PATTERN.finditer(self.stem))


class FrameCounterTracker:
    """A tracker that counts missing frames, given one camera's file names in order.

    It infers which numeric field of the names is the frame counter, and the counter's start value.

    Args:
        step: The counter's increment per frame.
    """

    def __init__(self, step: int) -> None:
        self.step = step
        self._last_fields: _NumericFields = []
        self._last_stem, self._duplicate_index = "", 0  # the index is 0 until the stem repeats
        self._first_duplicate_index = 2  # until a lower index has been observed
        # For a counter that restarts in each block: its start value and its last two end values.
        self._block_start = step
        self._block_ends: tuple[int | None, int | None] = (None, None)
        self._confidence = 0  # increases while the increment is exactly one step
        self._counter_field: tuple[int, int] | None = None  # (field index, field count)
        self._start_value: int | None = None
        self._wrap_value: int | None = None  # the highest value observed before a wraparound
        self._restart_score = 0  # +1 for each piece that restarts the counter, -1 for each other
        self._pending_head_fields: _NumericFields = []  # until the counter field is identified

    @property
    def is_continuous(self) -> bool:
        """Whether the counter continues from one piece to the next."""
        return self._restart_score < 0

    @property
    def is_consistently_continuous(self) -> bool:
        """Whether the counter has continued across at least two piece boundaries."""
        return self._restart_score < -1

    def parse_counter_value(self, name: FrameFileName) -> int | None:
        """Return the counter's value in `name`, or None if its field is not yet identified."""
        return (
            int(name.counter_digits)
            if name.counter_digits
            else self._get_counter_value(name.parse_numbers())
        )

    def has_initial_value(self, name: FrameFileName) -> bool:
        """Return whether the counter in `name` is at a start value, that is, at most `step`."""
        return (value := self.parse_counter_value(name)) is not None and value <= self.step

    def may_wrap_after(self, value: int) -> bool:
        """Return whether `value` could be the counter's last before a wraparound."""
        return self._count_steps_until_wrap(value) == 0

    def replace_last_name(self, name: FrameFileName) -> None:
        """Replace the last file's name with `name`, in which the counter has been identified."""
        if name.counter_digits:
            self._last_fields, self._counter_field = name.parse_numbers(), (0, 1)
            self._pending_head_fields = []

    def begin_piece(self, name: FrameFileName) -> tuple[int, int]:
        """Advance to `name`, the first file of a piece.

        Returns:
            The number of frames that may be missing from this piece's head, and from the previous
            piece's tail. A counter jump between the pieces is ambiguous, so it counts toward both.
        """
        self._counter_field = (0, 1) if name.counter_digits else self._counter_field
        fields, previous_value = name.parse_numbers(), self._get_counter_value(self._last_fields)
        self._last_fields, self._pending_head_fields = fields, fields
        self._last_stem, self._duplicate_index = name.stem, 0
        if (value := self._get_counter_value(fields)) is None or previous_value is None:
            return self.consume_missing_head_count(), 0
        self._pending_head_fields = []
        has_wrapped = (
            self.is_continuous
            and value < previous_value / 2
            and self._count_steps_until_wrap(previous_value) <= WRAP_TOLERANCE_STEPS
        )
        was_per_piece, has_restarted = (
            self._restart_score > 0,
            value <= previous_value and not has_wrapped,
        )
        self._restart_score = min(max(self._restart_score + (1 if has_restarted else -1), -2), 2)
        if has_restarted or was_per_piece:
            return self._count_missing_head(value), 0
        missing_count = self._count_missing_between(previous_value, value)
        return missing_count, missing_count

    def consume_missing_head_count(self) -> int:
        """Return the missing head frames of a piece that began before the counter was identified.

        The count is returned once, as soon as the counter is identified. Other calls return 0.
        """
        if (first_value := self._get_counter_value(self._pending_head_fields)) is None:
            return 0
        self._pending_head_fields = []
        return self._count_missing_head(first_value)

    def advance_and_count_missing(self, name: FrameFileName) -> int:
        """Advance to `name`, a piece's next file, and count the frames missing just before it."""
        match = None if name.counter_digits else _DUPLICATE_NAME_PATTERN.fullmatch(name.stem)
        template = FrameFileName(self._last_stem).compute_template() if match else ""
        if (
            not match
            or name.compute_template() == template
            or FrameFileName(match["base"]).compute_template() != template
        ):
            return self._advance_counter(name)
        has_same_base = match["base"] == self._last_stem
        # A duplicate whose base name has not arrived shows that the base file is missing.
        missing_count = (
            0 if has_same_base else self._advance_counter(FrameFileName(match["base"])) + 1
        )
        duplicate_index = int(match["bracketed"] or match["bare"])
        self._first_duplicate_index = min(self._first_duplicate_index, duplicate_index)
        previous_index, self._duplicate_index = (
            self._duplicate_index or self._first_duplicate_index - 1,
            duplicate_index,
        )
        return missing_count + max(duplicate_index - previous_index - 1, 0)

    def _advance_counter(self, name: FrameFileName) -> int:
        """Select the changed field that is most likely the counter, and count skipped frames."""
        fields = name.parse_numbers()
        previous_fields, self._last_fields, self._last_stem, self._duplicate_index = (
            self._last_fields,
            fields,
            name.stem,
            0,
        )
        field_pairs = enumerate(zip(previous_fields, fields, strict=False))
        # Each change is (previous digits, timestamp prefix, digits, field index).
        changes = [(old[1], *new, i) for i, (old, new) in field_pairs if old != new]
        # A number directly after a timestamp may be fractional seconds, so others take priority.
        candidates = [change for change in changes if not change[1]]
        if len(previous_fields) != len(fields) or not changes:
            return 0
        # Of several increasing fields, the counter increases least; others are positions or times.
        increments = {change: int(change[2]) - int(change[0]) for change in candidates}
        counter_changes = [
            change for change in candidates if self._counter_field == (change[3], len(fields))
        ]
        increases = sorted(
            (change for change in candidates if increments[change] >= self.step),
            key=increments.__getitem__,
        )
        are_all_increasing = len(increases) == len(candidates)
        previous_digits, _, digits, field_index = (
            counter_changes or increases * are_all_increasing or (candidates or changes)[::-1]
        )[0]
        increment, is_counter_field = (
            int(digits) - int(previous_digits),
            self._counter_field == (field_index, len(fields)),
        )
        # Six digits may be microseconds, and three may be milliseconds.
        is_counter_like = len(digits) != 6 and (len(digits) != 3 or int(digits) < 100)
        may_be_fraction = not candidates and not (
            is_counter_like and 0 < increment <= 5 * self.step
        )
        may_be_time_of_day = int(digits) >= 10_000 and len(digits) > 5
        is_ambiguous = (
            may_be_fraction
            or (len(candidates) > 1 and not are_all_increasing and increment != self.step)
            or may_be_time_of_day
        )
        is_reliable = name.counter_digits or not is_ambiguous or self._confidence > 0
        self._confidence = (
            min(self._confidence + 1, _MAX_CONFIDENCE)
            if increment == self.step
            else max(self._confidence - 2, 0)
        )
        if not is_reliable or (
            not name.counter_digits
            and is_ambiguous
            and len(digits) == 6
            and increment in _CLOCK_ROLLOVER_INCREMENTS
        ):
            return 0
        if increment == self.step:
            self._counter_field = (field_index, len(fields))
            self._block_start = min(self._block_start, int(previous_digits))
        if (
            increment < 0
            and is_counter_field
            and len(candidates) == 2
            and increases
            and increases[0][3] < field_index
        ):
            return self._count_missing_across_blocks(
                int(previous_digits), int(digits), increments[increases[0]]
            )
        if increment < 0 and not (
            name.counter_digits or (is_counter_field and len(candidates) <= 1)
        ):
            return 0
        return self._count_missing_between(int(previous_digits), int(digits))

    def _count_missing_across_blocks(
        self, previous_value: int, value: int, block_increment: int
    ) -> int:
        """Count missing frames where the counter restarts as a preceding block field increases.

        Blocks may differ in length, so a missing tail counts only after two blocks of equal length.
        """
        missing_count = max(value - self._block_start, 0) // self.step
        expected_end, latest_end = self._block_ends
        if expected_end is None or expected_end != latest_end or previous_value > expected_end:
            self._block_ends = (latest_end, previous_value)
            return missing_count
        block_length = (expected_end - self._block_start) // self.step + 1
        return (
            missing_count
            + (expected_end - previous_value) // self.step
            + (block_increment - 1) * block_length
        )

    def _get_counter_value(self, fields: _NumericFields) -> int | None:
        """Return the counter field's value, or None if unknown or the field count differs."""
        has_counter = self._counter_field and self._counter_field[1] == len(fields)
        return (
            int(fields[self._counter_field[0]][1]) if has_counter and self._counter_field else None
        )

    def _count_missing_head(self, first_value: int) -> int:
        """Update the counter's start value, and count the steps from it to `first_value`."""
        start_value = self._start_value
        if start_value is None:
            start_value = self.step if first_value <= _MAX_START_STEPS * self.step else first_value
        self._start_value = min(start_value, first_value)
        return (first_value - self._start_value) // self.step

    def _count_missing_between(self, previous_value: int, value: int) -> int:
        """Count the frames missing between the counter values of two consecutive files.

        A decrease to less than half is a wraparound. A smaller decrease means that the order is
        broken, and counts as one lost frame.
        """
        if value >= previous_value:
            return max(round((value - previous_value) / self.step) - 1, 0)
        if value >= previous_value / 2:
            return 1
        start_value = (
            self._start_value
            if self._start_value is not None and self._start_value <= self.step
            else 0
        )
        missing_count = (
            self._count_steps_until_wrap(previous_value) + max(value - start_value, 0) // self.step
        )
        self._wrap_value = max(self._wrap_value or 0, previous_value)
        if value <= self.step:
            self._start_value = (
                value if self._start_value is None else min(value, self._start_value)
            )
        return missing_count

    def _count_steps_until_wrap(self, value: int) -> int:
        """Count the steps to the observed wraparound, or the next round number or power of 2."""
        if self._wrap_value is not None and value <= self._wrap_value:
            return (self._wrap_value - value) // self.step
        count = value + (0 if self._start_value == self.step and value % 10 == 0 else self.step)
        magnitude = 10 ** max(len(str(count)) - 1, 1)
        wrap_limit = min(-(-count // magnitude) * magnitude, max(1 << (count - 1).bit_length(), 16))
        return int(wrap_limit - count) // self.step
