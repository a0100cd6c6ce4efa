"""Loading of plugins, which a recipe or a site references by entry point name."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

from millscan.core.errors import ConfigError


@cache
def load_plugin(group: str, name: str, built_in_names: tuple[str, ...] = ()) -> Any:
    """Import and return the object that an installed package registers as an entry point.

    Args:
        group: The entry point group, such as `millscan.finders`.
        name: The name of the entry point.
        built_in_names: Built-in alternatives, which are only listed in the error message.

    Raises:
        ConfigError: No such entry point is installed, or loading it raised an exception.
    """
    plugins = entry_points(group=group)
    if name not in plugins.names:
        available_names = ", ".join(sorted({*plugins.names, *built_in_names})) or "none"
        raise ConfigError(
            f"{name} is neither built in nor installed in {group}. "
            f"Available names: {available_names}."
        )
    try:
        return plugins[name].load()
    except Exception as error:  # third-party code may raise any exception
        raise ConfigError(f"{name} in {group} cannot be loaded: {error!r}") from error
