"""Storage in the output directory of every setup that a run has used, with recipes and models.

Stored files are never modified or deleted, so any verdict can be explained later, and a piece that
is open at a restart can be finished with the setup that it started with.
"""

import hashlib
import os
import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from millscan.config.job import Job
from millscan.config.settings import STORED_SETTINGS_CONTEXT
from millscan.config.setup import HashedRecipe, Setup
from millscan.core.atomic_io import fsync_path, write_file_atomically
from millscan.core.errors import ConfigError, translate_write_errors
from millscan.models.model_directory import list_model_files
from millscan.results.run_manifest import (
    build_run_manifest,
    compute_input_resume_key,
    compute_recipe_resume_key,
    parse_manifest_lines,
    parse_manifest_recipe,
)

SETTINGS_DIRECTORY_NAME = "settings"


def store_setups(output_directory: Path, setups: Sequence[Setup]) -> dict[str, Setup]:
    """Store those of `setups` that `output_directory` lacks, with copies of the files they use.

    Returns:
        All of `setups` by ID, with paths that point to the stored copies.
    """
    settings_directory = output_directory / SETTINGS_DIRECTORY_NAME
    store_files = cache(lambda path: _store_files_by_content(settings_directory, path))
    with translate_write_errors(output_directory):
        for name in ("setups", "recipes", "files"):
            (settings_directory / name).mkdir(parents=True, exist_ok=True)
        for setup in setups:
            if not (setup_path := settings_directory / "setups" / f"{setup.id}.json").exists():
                relative_setup = setup.map_paths(
                    lambda path: Path("..", store_files(path).relative_to(settings_directory))
                )
                write_setup_files(setup_path, relative_setup)
    return {setup.id: read_setup(output_directory, setup.id) for setup in setups}


def write_setup_files(setup_path: Path, setup: Setup) -> None:
    """Write a setup as JSON, and each of its recipes as `../recipes/HASH.yaml`.

    Args:
        setup_path: The JSON file to write.
        setup: A setup whose paths are relative to the directory of `setup_path`.
    """
    for hashed in setup.list_recipes():
        text = yaml.safe_dump(hashed.recipe.model_dump(mode="json"), sort_keys=False)
        write_file_atomically(
            setup_path.parents[1] / "recipes" / f"{hashed.hash}.yaml", text.encode()
        )
    write_file_atomically(setup_path, setup.model_dump_json(indent=1).encode())


def read_setup(output_directory: Path, setup_id: str) -> Setup:
    """Return the setup `setup_id` that is stored in `output_directory`, with absolute paths.

    Raises:
        ConfigError: The setup's file is missing or damaged.
    """
    setup_path = (
        output_directory.absolute() / SETTINGS_DIRECTORY_NAME / "setups" / f"{setup_id}.json"
    )
    try:
        setup = Setup.model_validate_json(setup_path.read_bytes(), context=STORED_SETTINGS_CONTEXT)
    except (OSError, ValidationError) as error:
        raise ConfigError(
            f"{setup_path} is missing or damaged. Restore it from a backup."
        ) from error
    return setup.map_paths(lambda path: Path(os.path.normpath(setup_path.parent / path)))


class StoredSetupReader:
    """A caching reader of the setups that result rows refer to.

    Args:
        output_directory: The run's output directory.
        manifest: Its manifest, which has the settings for rows of formats 1 and 2.
    """

    def __init__(self, output_directory: Path, manifest: dict[str, Any]) -> None:
        self._output_directory, self._legacy_manifest = (
            output_directory,
            manifest.get("before_setups", manifest),
        )
        self._cache: dict[tuple[str, str | None], Setup] = {}

    def get_setup(self, line_name: str, setup_id: str | None) -> Setup:
        """Return the setup of a row.

        Args:
            line_name: The row's `line`. It matters only if there is no `setup_id`.
            setup_id: The row's `setup`. Formats 1 and 2 have none, and get a setup with an empty ID
                and the settings that the run had at the time.

        Raises:
            ConfigError: The setup's file is missing or damaged.
        """
        if (line_name, setup_id) not in self._cache:
            self._cache[line_name, setup_id] = (
                read_setup(self._output_directory, setup_id)
                if setup_id
                else self._build_legacy_setup(line_name)
            )
        return self._cache[line_name, setup_id]

    def _build_legacy_setup(self, line_name: str) -> Setup:
        """Build a line's setup, with an empty ID, from the legacy manifest, without validation."""
        manifest = self._legacy_manifest
        main_recipe = HashedRecipe.model_construct(
            recipe=parse_manifest_recipe(manifest),
            hash=manifest["recipe_hash"],
            model_hash=manifest["model_hash"],
            method_hash=manifest.get("method_hash", ""),
            classes=tuple(manifest["classes"]),
            harmless=tuple(manifest["harmless"]),
        )
        return Setup.model_construct(
            id="",
            line_name=line_name,
            line=parse_manifest_lines(manifest)[line_name],
            main=main_recipe,
        )


def describe_settings_change(job: Job, stored_manifest: dict[str, Any]) -> str | None:
    """Return how `job` differs from `stored_manifest`, the manifest in its output directory.

    Returns:
        "recipe or model", otherwise "input or camera settings", or None if neither has changed.
    """
    if "setups" in stored_manifest:
        stored_setups = [
            read_setup(job.output_directory, setup_id) for setup_id in stored_manifest["setups"]
        ]
    else:
        stored_setups = [
            StoredSetupReader(job.output_directory, stored_manifest).get_setup(line_name, None)
            for line_name in stored_manifest["site"]["lines"]
        ]
    old_recipes, new_recipes = (
        {
            (setup.line_name, setup.product, camera): compute_recipe_resume_key(
                hashed.recipe, hashed.model_hash
            )
            for setup in setups
            for camera in setup.line.cameras
            for hashed in [setup.get_recipe(camera)]
        }
        for setups in (stored_setups, job.get_active_setups())
    )
    if any(old_recipes[key] != new_recipes[key] for key in old_recipes.keys() & new_recipes.keys()):
        return "recipe or model"
    return (
        "input or camera settings"
        if compute_input_resume_key(stored_manifest)
        != compute_input_resume_key(build_run_manifest(job))
        else None
    )


def _store_files_by_content(settings_directory: Path, source: Path) -> Path:
    """Copy a model or flat field into content-addressed storage, and return the copy's path."""
    paths, digest = list_model_files(source), hashlib.sha256()
    for path in paths:
        digest.update(bytes(path.relative_to(source.parent)) + path.read_bytes())
    content_directory = settings_directory / "files" / digest.hexdigest()[:16]
    if not content_directory.exists():
        shutil.rmtree(
            temporary_directory := content_directory.with_name(".copying"), ignore_errors=True
        )
        for path in paths:
            (destination := temporary_directory / path.relative_to(source.parent)).parent.mkdir(
                parents=True, exist_ok=True
            )
            write_file_atomically(destination, path.read_bytes())
        fsync_path(temporary_directory)
        temporary_directory.replace(content_directory)
        fsync_path(content_directory.parent)
    return content_directory / source.name
