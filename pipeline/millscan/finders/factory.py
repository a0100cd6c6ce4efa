"""Instantiation of the finders that a recipe lists or implies."""

from importlib import import_module
from importlib.util import find_spec

from millscan.config.recipe import (
    FinderSettings,
    Recipe,
)
from millscan.core.errors import ConfigError
from millscan.core.plugins import load_plugin
from millscan.finders.base import Finder, NetworkFinder
from millscan.models.metadata import ModelMetadata

_FINDER_NAME_BY_TASK = {"detect": "detector", "learnt": "learnt"}

_BUILT_IN_FINDER_NAMES = ("adaptive", "damage", "detector", "learnt", "paper")


def create_finders(recipe: Recipe, model_metadata: ModelMetadata | None) -> list[Finder]:
    """Instantiate the finders of a recipe, in the order in which they run.

    Args:
        recipe: Its `finders` are used, or else those that its `model`, `method` and `detect.beside`
            imply. `damage` is appended if it is enabled and not listed.
        model_metadata: The metadata of the recipe's `model`, if it has one.

    Raises:
        ConfigError: A finder is unknown or invalid, its entry has an unsupported key, or no finder
            runs the recipe's `model`.
    """
    model_finder_name = _FINDER_NAME_BY_TASK.get(model_metadata.task) if model_metadata else None
    implied_names = [model_finder_name] if model_finder_name else []
    implied_names += [recipe.method] * (not model_finder_name or recipe.detect.beside)
    entries = list(recipe.finders or (FinderSettings(name=name) for name in implied_names))
    if model_finder_name and not any(
        entry.name == model_finder_name and not entry.model for entry in entries
    ):
        raise ConfigError(
            f"Recipe {recipe.name}: no finder runs its `model`, so list `{model_finder_name}` in "
            "`finders`."
        )
    finder_classes = [_load_finder_class(entry.name) for entry in entries]
    for entry, finder_class in zip(entries, finder_classes, strict=True):
        if (entry.model and not issubclass(finder_class, NetworkFinder)) or (
            entry.settings and entry.name in _BUILT_IN_FINDER_NAMES
        ):
            raise ConfigError(
                f"Recipe {recipe.name}: the entry for finder {entry.name} has an unsupported key. "
                "Only `detector` and `learnt` accept `model`, and only plugins accept `settings`."
            )
    is_damage_enabled = recipe.damage.enabled
    if is_damage_enabled is None:
        is_damage_enabled = any(finder_class.needs_damage_search for finder_class in finder_classes)
    if is_damage_enabled and (damage_class := _load_finder_class("damage")) not in finder_classes:
        is_outline_inspected = any(finder_class.inspects_outline for finder_class in finder_classes)
        settings = {} if is_outline_inspected else {"outline": "yes"}
        entries.append(FinderSettings(name="damage", settings=settings))
        finder_classes.append(damage_class)
    return [
        finder_class(recipe, entry)
        for finder_class, entry in zip(finder_classes, entries, strict=True)
    ]


def _load_finder_class(name: str) -> type[Finder]:
    """Import and validate the built-in or plugin finder `name`. Unused ones are never imported."""
    module_name, finder_class = f"millscan.finders.{name}", None
    if name.isidentifier() and find_spec(module_name):
        finder_class = getattr(import_module(module_name), "FINDER", None)
    if finder_class is None:  # A helper module must not shadow a plugin of the same name.
        finder_class = load_plugin("millscan.finders", name, built_in_names=_BUILT_IN_FINDER_NAMES)
    if not (isinstance(finder_class, type) and issubclass(finder_class, Finder)):
        raise ConfigError(
            f"The finder {name} must be a subclass of millscan.Finder, "
            "referenced by an entry point or by `FINDER` in its module."
        )
    method_names = ("find", "extract_candidates", "extract_batch")
    if isinstance(finder_class.classes, str) or all(
        getattr(finder_class, method_name) is getattr(Finder, method_name)
        for method_name in method_names
    ):
        raise ConfigError(
            f"The finder {name} must implement `find`, and its `classes`, if set, must be a tuple."
        )
    return finder_class
