"""The provenance hashes, which identify the settings, models and constants behind a result."""

import hashlib
import inspect
import json
import pkgutil
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from millscan.config.recipe import Recipe
from millscan.config.setup import Setup
from millscan.core import resources
from millscan.core.parameters import get_parameters
from millscan.finders.ensemble import FinderEnsemble
from millscan.finders.postprocessing.applicability_domain import APPLICABILITY_DOMAIN_FILE

# Importing these modules declares their parameters, and not every finder imports them.
from millscan.images import flat_field, health, masks, spans, tiling, view_faults  # noqa: F401
from millscan.models.metadata import ONNX_FILE
from millscan.models.model_directory import list_inference_files, read_model_metadata

_SHARED_PARAMETER_GROUPS = ("images", "ensemble", "domain", "measurement")

# Camera keys that only locate a source or a file. Recipes and flat fields are hashed separately.
_EXCLUDED_CAMERA_KEYS = {
    "source",
    "watch",
    "rtsp",
    "genicam",
    "plugin",
    "files",
    "node",
    "recipe",
    "flat_field",
}
# Keys of a line's `pieces` that only describe how the source's files are named and numbered.
_EXCLUDED_PIECE_KEYS = {"pattern", "counter", "counter_step", "counter_wraps", "end_marker"}


def compute_recipe_hash(recipe: Recipe, models_hash: str, method_hash: str) -> str:
    """Return the hash of everything that determines a recipe's results.

    Args:
        recipe: Only the settings in `serialize_non_default_settings` are covered.
        models_hash: The result of `compute_models_hash`.
        method_hash: The result of `compute_method_hash`.
    """
    return _compute_digest(serialize_non_default_settings(recipe), models_hash, method_hash)


def compute_setup_hash(setup: Setup) -> str:
    """Return the hash of everything in `setup` that affects a piece's result rows.

    Frame sources and recipe names are excluded. A flat field is hashed by its content, or by its
    path if its camera has a `node`.
    """
    camera_settings = {
        name: camera.model_dump(mode="json", exclude=_EXCLUDED_CAMERA_KEYS, exclude_defaults=True)
        for name, camera in setup.line.cameras.items()
    }
    line_settings = setup.line.model_dump(
        mode="json",
        exclude={"cameras": True, "recipe": True, "products": True, "pieces": _EXCLUDED_PIECE_KEYS},
        exclude_defaults=True,
    )
    recipe_hashes = [recipe.hash for recipe in map(setup.get_recipe, [None, *camera_settings])]
    flat_fields = (
        str(camera.flat_field) if camera.node else camera.flat_field.read_bytes()
        for camera in setup.line.cameras.values()
        if camera.flat_field
    )
    settings = [
        setup.line_name,
        setup.product,
        camera_settings,
        line_settings.pop("pieces", {}),
        line_settings,
        recipe_hashes,
    ]
    return _compute_digest(json.dumps(settings, sort_keys=True), *flat_fields)


def serialize_non_default_settings(recipe: Recipe) -> str:
    """Return the non-default settings of `recipe` as JSON, without its name, format or model paths.

    Because defaults are omitted, a release that adds a setting does not change the result.
    """
    excluded_fields: dict[str, Any] = {
        "name": True,
        "model": True,
        "format": True,
        "finders": {"__all__": {"model"}},
    }
    return json.dumps(
        recipe.model_dump(mode="json", exclude=excluded_fields, exclude_defaults=True),
        sort_keys=True,
    )


def compute_models_hash(recipe: Recipe) -> str:
    """Return the hashes of the models of `recipe`, joined by "+". Empty if it has no model.

    Each covers a model's metadata and inference files, but not its name or model card.
    """
    return "+".join(
        _compute_digest(
            metadata.model_dump_json(exclude={"card", "found_by"}),
            *(path.read_bytes() for path in list_inference_files(model_path, metadata)),
        )
        for model_path, metadata in (
            (model_path, read_model_metadata(model_path))
            for model_path in _list_model_paths(recipe)
        )
    )


def compute_method_hash(recipe: Recipe) -> str:
    """Return the hash of the inputs, other than settings and models, that determine detections.

    These are the constants of the finders of `recipe`, its models' applicability domains, and the
    bundled segmentation network if `adaptive.second_opinion` is enabled.
    """
    parameters = get_parameters(_SHARED_PARAMETER_GROUPS)
    plugin_constants = []
    for finder in FinderEnsemble(recipe).finders:
        if finder.parameter_groups:
            parameters |= get_parameters(finder.parameter_groups)
        else:
            plugin_constants += _scan_plugin_constants(import_module(type(finder).__module__))
    paths = [model_path / APPLICABILITY_DOMAIN_FILE for model_path in _list_model_paths(recipe)]
    if recipe.adaptive.second_opinion:
        paths.append(resources.SURFACE_MODEL_DIRECTORY / ONNX_FILE)
    return _compute_digest(
        json.dumps(parameters, sort_keys=True),
        *plugin_constants,
        *(path.read_bytes() for path in paths if path.exists()),
    )


def _scan_plugin_constants(module: ModuleType) -> list[str]:
    """Return `NAME=value` for the upper-case numeric constants of `module` and its submodules."""
    submodules = pkgutil.iter_modules(getattr(module, "__path__", []), f"{module.__name__}.")
    return [
        f"{name}={value!r}"
        for scanned in (module, *(import_module(submodule.name) for submodule in submodules))
        for name, value in inspect.getmembers(scanned)
        if name.isupper() and _is_numeric(value)
    ]


def _is_numeric(value: object) -> bool:
    """Return whether `value` is a number, or nested tuples and dicts of numbers."""
    if isinstance(value, dict | tuple):
        return all(map(_is_numeric, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float)


def _list_model_paths(recipe: Recipe) -> list[Path]:
    return [
        path for path in (recipe.model, *(entry.model for entry in recipe.finders or ())) if path
    ]


def _compute_digest(*chunks: str | bytes) -> str:
    """Return the first 16 hex digits of the SHA-256 of the concatenated `chunks`."""
    content = b"".join(chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks)
    return hashlib.sha256(content).hexdigest()[:16]
