"""The only access to private Keras APIs: the state of the Adam optimizer."""

from typing import Any


def get_variable_index(optimizer: Any, variable: Any) -> int:
    """Return the index of `variable` among those that `optimizer` was built with."""
    return int(optimizer._get_variable_index(variable))


def get_momentum(optimizer: Any, variable: Any) -> Any:
    """Return the variable in which an Adam `optimizer` stores the first moment for `variable`."""
    return optimizer._momentums[get_variable_index(optimizer, variable)]
