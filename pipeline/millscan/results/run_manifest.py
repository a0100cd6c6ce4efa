"""The run manifest, which determines whether an output directory can be written to or resumed."""

import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from millscan.config.job import Job
from millscan.config.line import Line
from millscan.config.recipe import Recipe
from millscan.config.settings import STORED_SETTINGS_CONTEXT
from millscan.config.site import ReplaySettings
from millscan.core.errors import ConfigError
from millscan.core.file_names import RUN_MANIFEST_FILE
from millscan.finders.hashing import serialize_non_default_settings
from millscan.results.schema import FORMAT, TABLE_SCHEMAS

_RECIPE_KEYS = ("recipe", "recipe_hash", "model_hash", "method_hash", "classes", "harmless")
_LINE_RECIPE_FIELDS: dict[str, Any] = {"recipe": True, "cameras": {"__all__": {"recipe"}}}


def build_run_manifest(job: Job) -> dict[str, Any]:
    """Return the manifest for `job` as plain JSON values. Its `recipe` is the first line's."""
    site, main = job.site, job.get_active_setups()[0].main
    recipes = [hashed for setup in job.get_active_setups() for hashed in setup.list_recipes()]
    input_settings = {
        "lines": {name: line.model_dump() for name, line in site.get_selected_lines().items()},
        "replay": site.replay.model_dump(exclude={"pace"}),
    }
    manifest = {
        "millscan": version("millscan"),
        "recipe_hash": main.hash,
        "model_hash": main.model_hash,
        "method_hash": main.method_hash,
        "classes": list(dict.fromkeys(name for hashed in recipes for name in hashed.classes)),
        "harmless": list(dict.fromkeys(name for hashed in recipes for name in hashed.harmless)),
        "recipe": main.recipe.model_dump(mode="json"),
        "setups": list(job.active_setup_ids.values()),
        "site": input_settings
        | site.model_dump(mode="json", include={"products", "time_zone", "shifts"}),
    }
    return json.loads(json.dumps(manifest, default=str))


def merge_run_manifests(
    stored_manifest: dict[str, Any], new_manifest: dict[str, Any]
) -> dict[str, Any]:
    """Return `stored_manifest` updated by `new_manifest`, which may have other settings or version.

    `classes` and `harmless` are the union of both. A replaced recipe hash is appended to `earlier`,
    and the settings of a run in format 1 or 2 are preserved under `before_setups`.
    """
    merged = stored_manifest | new_manifest
    for key in ("classes", "harmless"):
        merged[key] = list(dict.fromkeys([*stored_manifest.get(key, ()), *new_manifest[key]]))
    if (
        stored_manifest.get("recipe_hash", new_manifest["recipe_hash"])
        != new_manifest["recipe_hash"]
    ):
        previous = {key: stored_manifest.get(key) for key in ("millscan", "recipe_hash")}
        merged["earlier"] = [
            *(entry for entry in stored_manifest.get("earlier", ()) if entry != previous),
            previous,
        ]
    if "setups" not in stored_manifest and "site" in stored_manifest:
        merged["before_setups"] = {
            key: stored_manifest.get(key, "") for key in (*_RECIPE_KEYS, "site")
        }
    return merged


def read_run_manifest(output_directory: Path) -> dict[str, Any]:
    """Return the manifest of the run in `output_directory`.

    Raises:
        ConfigError: The manifest is missing, damaged or in a newer format.
    """
    try:
        manifest: dict[str, Any] = json.loads((output_directory / RUN_MANIFEST_FILE).read_bytes())
        format_version = manifest["format"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(
            f"{output_directory} holds no results: {RUN_MANIFEST_FILE} is missing or damaged."
        ) from error
    if format_version > FORMAT:
        raise ConfigError(
            f"{output_directory} was written by a newer millscan, in format {format_version}."
        )
    return manifest


def parse_manifest_recipe(manifest: dict[str, Any]) -> Recipe:
    """Return the recipe in `manifest`, without requiring its model to exist."""
    return Recipe.model_validate(manifest["recipe"], context=STORED_SETTINGS_CONTEXT)


def parse_manifest_lines(manifest: dict[str, Any]) -> dict[str, Line]:
    """Return the lines in `manifest` by name, without requiring their files to exist."""
    lines = manifest["site"]["lines"].items()
    return {
        name: Line.model_validate(line, context=STORED_SETTINGS_CONTEXT) for name, line in lines
    }


def parse_manifest_time_zone(manifest: dict[str, Any]) -> ZoneInfo | None:
    """Return the plant's time zone from `manifest`, or None for this machine's."""
    return ZoneInfo(name) if (name := manifest["site"].get("time_zone")) else None


def read_resumable_manifest(output_directory: Path) -> dict[str, Any] | None:
    """Return the manifest in `output_directory`, or None if a new run can start there.

    Raises:
        ConfigError: The manifest is unreadable or that of a regraded copy. Or there is none, and
            the directory is not writable or has an entry with the name of a table or `drawn`.
    """
    if not (output_directory / RUN_MANIFEST_FILE).exists():
        for name in (*TABLE_SCHEMAS, "drawn"):
            if (output_directory / name).exists():
                raise ConfigError(
                    f"{output_directory} already has `{name}` in it. "
                    "Choose another --out directory."
                )
        nearest_existing = next(
            path for path in (output_directory, *output_directory.parents) if path.exists()
        )
        if not nearest_existing.is_dir() or not os.access(nearest_existing, os.W_OK):
            raise ConfigError(f"--out: {nearest_existing} is not a writable directory.")
        return None
    manifest = read_run_manifest(output_directory)
    if "regraded_from" in manifest:
        raise ConfigError(
            f"{output_directory} is a regraded copy, which cannot be resumed. "
            "Choose another --out directory."
        )
    return manifest


def compute_recipe_resume_key(recipe: Recipe, model_hash: str) -> tuple[str, str]:
    """Return the key of `recipe` and `model_hash` that must be unchanged for a replay to resume.

    Settings at their defaults are omitted, so a release that adds a setting keeps the key. So is
    `adaptive.second_opinion`: the built-in recipe `default` enables it, so it counts as part of
    the method, like the method's constants.
    """
    adaptive = recipe.adaptive.model_copy(update={"second_opinion": False})
    return serialize_non_default_settings(
        recipe.model_copy(update={"adaptive": adaptive})
    ), model_hash


def compute_input_resume_key(manifest: dict[str, Any]) -> tuple[Any, ...]:
    """Return the input and camera settings in `manifest` that must be unchanged to resume."""
    lines = {
        name: line.model_dump(exclude=_LINE_RECIPE_FIELDS)
        for name, line in parse_manifest_lines(manifest).items()
    }
    products = {
        name: [product[key] for key in ("when", "width_mm", "length_mm")]
        for name, product in manifest["site"].get("products", {}).items()
    }
    return lines, products, ReplaySettings.model_validate(manifest["site"]["replay"])
