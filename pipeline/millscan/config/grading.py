"""The rules that derive a piece's verdict from its defects. Sizes are in millimeters."""

import math
from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from millscan.config.settings import NameList, SettingsModel

_LowerCase = BeforeValidator(lambda text: text.lower() if isinstance(text, str) else text)
_DEFAULT_PERIOD_TOLERANCE_FRACTION = 0.03  # roll wear and slip change a period by a few percent
Verdict = Annotated[Literal["pass", "rework", "hold", "reject"], _LowerCase]


class GradingRule(SettingsModel):
    """A rule that assigns its verdict when enough defects meet all of its conditions.

    Attributes:
        classes: The defect classes to match. None matches any class.
        faces: The faces of the piece to match. None matches any face.
        min_score: The minimum confidence of a matching defect.
        max_length_mm: The rule neither matches nor allows a longer defect.
        max_width_mm: Likewise for the width.
        max_size_mm: Likewise for the larger of length and width.
        max_area_mm2: Likewise for the area.
        zone: The part of the piece to match. None matches the entire piece.
        min_count: The minimum number of matching defects.
        min_total_area_mm2: The minimum total area of the matching defects.
    """

    name: str = Field(min_length=1)
    verdict: Verdict
    classes: NameList | None = None
    faces: NameList | None = None
    min_score: float = Field(default=0, ge=0, le=1)
    min_length_mm: float = Field(default=0, ge=0, description="The extent along the piece.")
    min_width_mm: float = Field(default=0, ge=0, description="The extent across the piece.")
    min_size_mm: float = Field(default=0, ge=0, description="The larger of length and width.")
    min_area_mm2: float = Field(
        default=0, ge=0, description="The defect's measured area, or else that of its box."
    )
    max_length_mm: float | None = Field(default=None, gt=0)
    max_width_mm: float | None = Field(default=None, gt=0)
    max_size_mm: float | None = Field(default=None, gt=0)
    max_area_mm2: float | None = Field(default=None, gt=0)
    zone: Literal["edge", "centre", "head", "tail"] | None = None
    zone_mm: float = Field(
        default=50, gt=0, description="The depth of the edge, head or tail zone."
    )
    repeating: bool = Field(
        default=False, description="Match only defects that belong to a periodic repeat."
    )
    period_mm: float | None = Field(
        default=None, gt=0, description="Match only the repeats that have this period."
    )
    period_tolerance_mm: float | None = Field(
        default=None, gt=0, description="The maximum deviation from `period_mm`. Default: 3% of it."
    )
    min_count: int = Field(default=1, ge=1)
    min_count_per_m2: float = Field(
        default=0, ge=0, description="The minimum count per inspected square meter."
    )
    min_total_area_mm2: float = Field(default=0, ge=0)
    per_length_mm: float | None = Field(
        default=None,
        gt=0,
        description="Evaluate counts and the total area in a sliding window of this length.",
    )

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        """Reject unsatisfiable size limits, and a period tolerance not below `period_mm`."""
        for min_key, max_key in (
            ("min_length_mm", "max_length_mm"),
            ("min_width_mm", "max_width_mm"),
            ("min_size_mm", "max_size_mm"),
            ("min_area_mm2", "max_area_mm2"),
            ("min_length_mm", "max_size_mm"),
            ("min_width_mm", "max_size_mm"),
        ):
            minimum, maximum = getattr(self, min_key), getattr(self, max_key)
            if maximum is not None and minimum > maximum:
                raise ValueError(f"{min_key} ({minimum:g}) exceeds {max_key} ({maximum:g})")
        max_length, max_width = (
            min(limit or math.inf, self.max_size_mm or math.inf)
            for limit in (self.max_length_mm, self.max_width_mm)
        )
        if self.min_size_mm > max(max_length, max_width):
            raise ValueError(
                f"min_size_mm ({self.min_size_mm:g}) exceeds both max_length_mm and max_width_mm"
            )
        if self.min_area_mm2 > max_length * max_width:
            raise ValueError(
                f"min_area_mm2 ({self.min_area_mm2:g}) exceeds the area of the maximum size, "
                f"{max_length:g} x {max_width:g} mm"
            )
        if self.period_tolerance_mm and self.period_tolerance_mm >= (self.period_mm or 0):
            raise ValueError(
                f"period_tolerance_mm ({self.period_tolerance_mm:g}) requires a larger period_mm"
            )
        return self

    @property
    def has_max_size(self) -> bool:
        """Whether any of the `max_` limits is set."""
        return any((self.max_length_mm, self.max_width_mm, self.max_size_mm, self.max_area_mm2))

    @property
    def requires_repeat(self) -> bool:
        """Whether only periodic defects match, because `repeating` or `period_mm` is set."""
        return self.repeating or self.period_mm is not None

    @property
    def period_range_mm(self) -> tuple[float, float] | None:
        """The shortest and the longest period that match, or None if `period_mm` is not set."""
        if self.period_mm is None:
            return None
        tolerance = self.period_tolerance_mm or _DEFAULT_PERIOD_TOLERANCE_FRACTION * self.period_mm
        return self.period_mm - tolerance, self.period_mm + tolerance

    @property
    def requires_scale(self) -> bool:
        """Whether any condition is in millimeters, and therefore requires `mm_per_px`."""
        sizes = (self.min_length_mm, self.min_width_mm, self.min_size_mm, self.min_area_mm2)
        totals = (self.min_total_area_mm2, self.min_count_per_m2, self.per_length_mm)
        return any((*sizes, *totals, self.has_max_size, self.zone, self.period_mm))


class GradingSettings(SettingsModel):
    """The `grading` section of a recipe or product: the rules, and the fallback verdicts."""

    rules: tuple[GradingRule, ...] = Field(default=(), max_length=1000)
    unknown: Verdict = Field(
        default="hold", description="The verdict for `unknown` and `unclassified` detections."
    )
    unlisted: Verdict = Field(
        default="hold", description="The verdict for a class that no rule covers."
    )
    min_repeats: int = Field(
        default=5, ge=4, description="The minimum number of defects in a periodic repeat."
    )
    crop_head_mm: float = Field(
        default=0, ge=0, description="The length that is cut off the head, and is not graded."
    )
    crop_tail_mm: float = Field(
        default=0, ge=0, description="The length that is cut off the tail, and is not graded."
    )

    @model_validator(mode="after")
    def _validate_unique_names(self) -> Self:
        for name, count in Counter(rule.name for rule in self.rules).most_common(1):
            if count > 1:
                raise ValueError(f"{count} rules are named {name!r}. Rule names must be unique")
        return self
