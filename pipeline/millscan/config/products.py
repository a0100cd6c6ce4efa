"""The sources of a piece's attributes, and the products that those attributes select."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import AfterValidator, Field

from millscan.config.grading import GradingSettings
from millscan.config.recipe import RecipePath
from millscan.config.settings import Name, NameList, SettingsModel
from millscan.core.file_names import get_suffix

PieceAttributes = dict[str, str]
"""A piece's metadata, such as its order and alloy, by lower-case attribute name."""

ERROR_ATTRIBUTE_KEY = "attributes_problem"
"""The key under which an error message is stored if the attributes could not be read."""

_CONFLICT_SEPARATOR = " != "  # joins the different values that were provided for one attribute
_MAX_CONFLICTING_VALUE_COUNT = 8
_ZERO_FRACTION_PATTERN = re.compile(r"^(\d+)[.,]00?$")  # a spreadsheet may export 8011 as 8011.0

_SizeMm = Annotated[float, Field(gt=0)]
FaceWidths = _SizeMm | dict[Name, _SizeMm]  # one width for all faces, or a width by face name
_AttributeName = Annotated[Name, AfterValidator(str.casefold)]
_ATTRIBUTE_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".csv", ".txt", ".ini")


def split_attribute_values(text: str) -> list[str]:
    """Return the values in an attribute's `text`. There are several if its sources conflict."""
    return text.split(_CONFLICT_SEPARATOR)


def merge_attributes(pairs: Iterable[tuple[str, str]]) -> PieceAttributes:
    """Combine (name, text) `pairs` of equal precedence, retaining each name's different values.

    Values that differ only in case are equal. Of more than 8, the first and the latest remain.
    """
    attributes: PieceAttributes = {}
    for name, text in pairs:
        if attributes.setdefault(name, text) != text:
            values = split_attribute_values(attributes[name])
            for value in split_attribute_values(text):
                if value.casefold() not in map(str.casefold, values):
                    values.append(value)
            del values[1 : 1 - _MAX_CONFLICTING_VALUE_COUNT]
            attributes[name] = _CONFLICT_SEPARATOR.join(values)
    return attributes


def get_named_groups(pattern: str) -> Mapping[str, int]:
    """Return the group numbers of the regular expression `pattern`, by group name.

    Raises:
        ValueError: `pattern` is not a valid regular expression.
    """
    try:
        return re.compile(pattern).groupindex
    except re.error as error:
        raise ValueError(f"not a valid regular expression: {error}") from error


def _validate_attribute_pattern(pattern: str) -> str:
    """Return `pattern`, or raise `ValueError` if it has no named group."""
    if not get_named_groups(pattern):
        raise ValueError("must contain a named group, such as (?P<alloy>...)")
    return pattern


def _validate_attribute_file(file_name: str) -> str:
    """Return `file_name`, or raise `ValueError` if its suffix is unsupported."""
    if get_suffix(file_name) not in _ATTRIBUTE_FILE_SUFFIXES:
        raise ValueError(f"must end in one of {' '.join(_ATTRIBUTE_FILE_SUFFIXES)}")
    return file_name


class AttributeSettings(SettingsModel):
    """The `attributes` section of a line: the sources of a piece's attributes and dimensions."""

    pattern: Annotated[str, AfterValidator(_validate_attribute_pattern)] | None = Field(
        default=None,
        description="A regular expression that is searched for in the piece's name. Each named "
        "group becomes an attribute.",
    )
    file: Annotated[str, AfterValidator(_validate_attribute_file)] | None = Field(
        default=None,
        description="A sidecar file of the piece's frames. {piece} is replaced by its name.",
    )
    width_from: _AttributeName | None = Field(
        default=None, description="The attribute that provides `width_mm`."
    )
    length_from: _AttributeName | None = Field(
        default=None, description="The attribute that provides `length_mm`."
    )


class Product(SettingsModel):
    """A set of overrides for the pieces whose attributes match `when`.

    Attributes:
        recipe: Overrides the line's recipe.
        width_mm: Overrides the line's `pieces.width_mm`.
        length_mm: Overrides the line's `pieces.length_mm`.
    """

    when: dict[_AttributeName, NameList] | None = Field(
        default=None,
        description="The accepted values by attribute name. By default, the attribute `product` "
        "must match this product's name.",
    )
    recipe: RecipePath | None = None
    cameras: dict[Name, RecipePath] = Field(
        default_factory=dict, description="Recipes by camera name."
    )
    grading: GradingSettings | None = Field(
        default=None, description="Overrides the recipes' `grading`."
    )
    width_mm: FaceWidths | None = None
    length_mm: _SizeMm | None = None

    def get_conditions(self, product_name: str) -> dict[str, tuple[str, ...]]:
        """Return the accepted value patterns by attribute name.

        Args:
            product_name: This product's name. Without `when`, it is the pattern for `product`.
        """
        return {"product": (product_name,)} if self.when is None else self.when

    def matches_attributes(self, product_name: str, attributes: PieceAttributes) -> bool:
        """Return whether a piece's `attributes` meet all of `get_conditions(product_name)`.

        Matching is case-insensitive. In a pattern, `*` matches any text and `?` any one character.
        Of an attribute's conflicting values, one must match.
        """
        return self.list_missing_attributes(product_name, attributes) == []

    def list_missing_attributes(
        self, product_name: str, attributes: PieceAttributes
    ) -> list[str] | None:
        """Return the names that `attributes` lack for a match, or None if a value rules it out."""
        conditions = self.get_conditions(product_name)
        is_possible = all(
            any(
                fnmatchcase(spelling.casefold(), pattern.casefold().replace("[", "[[]"))
                for pattern in patterns
                for value in split_attribute_values(attributes[key])
                for spelling in (value, _ZERO_FRACTION_PATTERN.sub(r"\1", value))
            )
            for key, patterns in conditions.items()
            if key in attributes
        )
        return [key for key in conditions if key not in attributes] if is_possible else None
