"""Parsing of YAML files into typed models, with errors that name the file and the key."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationError,
    ValidationInfo,
)

from millscan.core.errors import ConfigError

MAX_SETTINGS_FILE_BYTES = 1 << 20
STORED_SETTINGS_CONTEXT = {"base_directory": Path()}
"""The validation context for a run's stored settings, whose paths are not resolved or checked."""


class SettingsModel(BaseModel):
    """The base class of all settings models: immutable, with no unknown keys, NaN or infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    """Expand `~` in `path`, and make it absolute relative to the settings file's directory.

    Args:
        path: The value of a path setting.
        info: Its context provides that directory. With no context, the working directory is used.
            With `STORED_SETTINGS_CONTEXT`, `path` is returned unchanged.
    """
    if info.context is STORED_SETTINGS_CONTEXT:
        return path
    base_directory: Path = info.context["base_directory"] if info.context else Path()
    return (base_directory / path.expanduser()).absolute()


RelativePath = Annotated[Path, AfterValidator(resolve_relative_path)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
NameList = Annotated[
    tuple[str, ...], BeforeValidator(lambda names: (names,) if isinstance(names, str) else names)
]
"""A tuple of names, which also accepts a single string."""


class _TextLoader(yaml.BaseLoader):
    """A YAML loader that rejects duplicate keys, and loads each non-null scalar as a string.

    Type conversion is left to pydantic, so that names such as `007` and `no` remain strings.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Construct a mapping, and raise `MarkedYAMLError` on a duplicate key."""
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        """Return the scalar's text, or None for an unquoted empty value, `~` or `null`."""
        is_unquoted = isinstance(node, yaml.ScalarNode) and node.style is None
        return None if is_unquoted and node.value in {"", "~", "null"} else node.value


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the top-level mapping of the YAML file at `path`, with scalars as strings or None.

    Raises:
        ConfigError: The file cannot be read, is larger than 1 MiB, is not valid YAML, has a
            duplicate key, or does not contain a mapping.
    """
    try:
        if path.stat().st_size > MAX_SETTINGS_FILE_BYTES:
            raise ConfigError(f"{path}: a settings file may hold 1 MiB at most.")
        with path.open("rb") as stream:
            content = yaml.load(stream, _TextLoader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path}: not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path}: expected lines of `key: value` at the top.")
    return content


def parse_settings[Model: BaseModel](
    model_class: type[Model], content: object, origin: Path | str
) -> Model:
    """Validate `content`, and return it as an instance of `model_class`.

    Args:
        model_class: The pydantic model to validate against.
        content: The raw settings, such as the result of `read_yaml`.
        origin: The file that `content` was read from, against whose directory relative paths are
            resolved, or a description of its source. It prefixes each error message.

    Raises:
        ConfigError: `content` is invalid. The message has a line for each of the first 20 errors.
    """
    context = {"base_directory": origin.parent} if isinstance(origin, Path) else None
    try:
        return model_class.model_validate(content, context=context)
    except ValidationError as error:
        messages = (f"{origin}: {_format_error(dict(details))}" for details in error.errors()[:20])
        raise ConfigError("\n".join(messages)) from error


def _format_error(details: dict[str, Any]) -> str:
    """Format one pydantic error as `dotted.key: message`, with the input value if it is safe."""
    key = ".".join(str(part) for part in details["loc"])
    if details["type"] == "extra_forbidden":
        return f"{key}: no such setting"
    message = details["msg"].removeprefix("Value error, ")
    # A string that fails its pattern may be a URL that contains a password.
    may_contain_secret = details["type"] == "string_pattern_mismatch"
    should_show_input = details["type"] != "value_error" and not may_contain_secret
    if should_show_input and isinstance(details["input"], str | int | float):
        message += f", not {details['input']!r}"
    return f"{key}: {message}" if key else message


def iter_differences(old: Any, new: Any, key_path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield `(dotted key, old value, new value)` for each difference between two nested dicts.

    Args:
        old: The original value. In both values, a missing key is treated as None.
        new: The value to compare it with.
        key_path: The dotted key of `old` and `new` themselves, which prefixes the yielded keys.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        for key in dict.fromkeys([*old, *new]):
            yield from iter_differences(
                old.get(key), new.get(key), f"{key_path}.{key}".removeprefix(".")
            )
    elif old != new:
        yield key_path, old, new
