"""Constants that determine inspection results, declared under keys that `recipe_hash` covers.

A key is `GROUP.NAME`, and does not depend on the constant's identifier or module. A constant can
therefore be renamed or moved without changing any hash. Each finder lists the groups that it uses.
"""

from collections.abc import Collection

import numpy as np

_PARAMETERS: dict[str, object] = {}


def declare_parameter[Value](key: str, value: Value) -> Value:
    """Register a constant under `key`, and return `value` unchanged.

    Args:
        key: `GROUP.NAME`. Changing it changes the hash of every recipe that uses the group.
        value: A number, an array, or any other value that can be written as JSON.

    Raises:
        ValueError: `key` is already declared with another value.
    """
    stored_value = value.tolist() if isinstance(value, np.ndarray) else value
    if _PARAMETERS.setdefault(key, stored_value) != stored_value:
        raise ValueError(f"The parameter {key} is declared twice, with different values.")
    return value


def get_parameters(groups: Collection[str]) -> dict[str, object]:
    """Return the values of the parameters in `groups` by key. Their modules must be imported."""
    return {key: value for key, value in _PARAMETERS.items() if key.partition(".")[0] in groups}
