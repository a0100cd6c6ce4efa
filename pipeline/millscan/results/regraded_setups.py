"""The setups of a regraded copy: the stored ones, with the rules of a recipe or a site."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from millscan.config.grading import GradingSettings
from millscan.config.products import Product
from millscan.config.recipe import Recipe
from millscan.config.settings import read_yaml
from millscan.config.setup import HashedRecipe, Setup
from millscan.config.site import Site, load_site
from millscan.core.errors import ConfigError
from millscan.core.finds import UNCLASSIFIED_LABEL, UNKNOWN_LABEL
from millscan.finders.ensemble import check_rule_classes
from millscan.finders.hashing import compute_models_hash
from millscan.finders.recipes import check_rule_faces, load_recipe
from millscan.finders.setups import assign_setup_id, replace_grading
from millscan.results.read import open_table
from millscan.results.setup_store import SETTINGS_DIRECTORY_NAME, StoredSetupReader

SetupsByOldId = dict[tuple[str, str | None], Setup]
"""Setups by a stored row's `line` and `setup`."""


@dataclass(frozen=True, slots=True)
class RegradedSetups:
    """The result of applying new rules to a run's setups.

    Attributes:
        setups: The new setups.
        notes: One sentence for each line or product that keeps its stored rules.
    """

    setups: SetupsByOldId
    notes: list[str]


def create_regraded_setups(
    output_directory: Path, manifest: dict[str, Any], rules: Recipe | Site | str | Path
) -> RegradedSetups:
    """Return every stored setup, with the grading of `rules` where that applies.

    Args:
        output_directory: The run's output directory.
        manifest: Its manifest.
        rules: As `recipe` of `regrade`.

    Raises:
        ConfigError: `rules` changes more than grading, names an unknown class or face, or is a
            site that has none of the run's lines or assigns a piece to another product.
    """
    stored_setups = _read_stored_setups(output_directory, manifest)
    if isinstance(rules, Site) or (not isinstance(rules, Recipe) and _is_site_file(Path(rules))):
        site = load_site(rules)
        _check_piece_products(output_directory, site)
        setups, notes = _apply_site(stored_setups, manifest, site)
    else:
        setups, notes = _apply_recipe(stored_setups, manifest, load_recipe(rules))
    return RegradedSetups(
        {key: assign_setup_id(setup) if setup.id else setup for key, setup in setups.items()},
        sorted(notes),
    )


def _is_site_file(path: Path) -> bool:
    """Return whether `path` is an existing YAML file with a top-level `lines` key."""
    return path.expanduser().is_file() and "lines" in read_yaml(path.expanduser())


def _read_stored_setups(output_directory: Path, manifest: dict[str, Any]) -> SetupsByOldId:
    """Return all stored setups by `(line, setup ID)`. A legacy manifest's have the ID None."""
    legacy_manifest = manifest.get("before_setups") or (
        manifest if "setups" not in manifest else None
    )
    setup_reader = StoredSetupReader(output_directory, manifest)
    stored_setups: SetupsByOldId = {
        (line_name, None): setup_reader.get_setup(line_name, None)
        for line_name in (legacy_manifest["site"]["lines"] if legacy_manifest else ())
    }
    for setup in (
        setup_reader.get_setup("", path.stem)
        for path in (output_directory / SETTINGS_DIRECTORY_NAME).glob("setups/*.json")
    ):
        stored_setups[setup.line_name, setup.id] = setup
    return stored_setups


def _apply_recipe(
    stored_setups: SetupsByOldId, manifest: dict[str, Any], new_recipe: Recipe
) -> tuple[SetupsByOldId, set[str]]:
    """Return the setups with the grading of `new_recipe` in each compatible recipe, and notes."""
    models_hash = compute_models_hash(new_recipe)
    stored_recipes = (stored for setup in stored_setups.values() for stored in setup.list_recipes())
    _check_no_changed_keys(
        new_recipe,
        min(
            (_list_changed_keys(new_recipe, models_hash, stored) for stored in stored_recipes),
            key=len,
        ),
    )
    _check_rules(new_recipe, manifest, stored_setups.values())

    def apply_new_grading(stored: HashedRecipe) -> HashedRecipe:
        """Return `stored` with the new rules, or unchanged if its other settings differ."""
        if _list_changed_keys(new_recipe, models_hash, stored):
            return stored
        return _replace_rules(stored, new_recipe)

    recipe_gradings = {
        stored.recipe.grading
        for setup in stored_setups.values()
        if setup.product is None
        for stored in setup.list_recipes()
    }
    setups, notes = {}, set()
    for key, setup in stored_setups.items():
        if _has_product_rules(setup, manifest, recipe_gradings):
            setups[key] = setup
            notes.add(
                f"Product {setup.product} keeps its own `grading`. Pass a site file to change it."
            )
        else:
            setups[key] = setup.map_recipes(apply_new_grading)
    return setups, notes


def _has_product_rules(
    setup: Setup, manifest: dict[str, Any], recipe_gradings: set[GradingSettings]
) -> bool:
    """Return whether the rules of `setup` came from its product's `grading`.

    The manifest has only the latest site. A product that has since been removed counts as having
    its own rules if they are not among `recipe_gradings`, those of the setups without a product.
    """
    if setup.product is None:
        return False
    if product := manifest["site"].get("products", {}).get(setup.product):
        return product.get("grading") is not None
    return setup.main.recipe.grading not in recipe_gradings


def _apply_site(
    stored_setups: SetupsByOldId, manifest: dict[str, Any], site: Site
) -> tuple[SetupsByOldId, set[str]]:
    """Return the setups with the rules of their line, cameras and product in `site`, and notes."""
    if not site.lines.keys() & (line_names := {line_name for line_name, _ in stored_setups}):
        raise ConfigError(
            f"The site has none of the results' lines: {', '.join(sorted(line_names))}."
        )
    load_cached_recipe, compute_cached_hash = cache(load_recipe), cache(compute_models_hash)

    def apply_site_rules(setup: Setup, product: Product, camera: str | None) -> HashedRecipe:
        """Return the stored recipe with the site's rules, or the product's if it has any.

        Raises `ConfigError` if the rules are invalid for the run, or if `setup` is active and the
        site's recipe also changes other settings.
        """
        stored = setup.get_recipe(camera)
        path = site.get_recipe_path(setup.line_name, product, camera)
        recipe = load_cached_recipe(path)
        # Setups from before a reload are expected to differ from the site in other settings.
        if setup.id in manifest.get("setups", [setup.id]):
            compared = recipe
            if setup.id and stored.recipe.model and not recipe.model:  # a run with --model
                compared = load_cached_recipe(path, stored.recipe.model)
            _check_no_changed_keys(
                recipe, _list_changed_keys(compared, compute_cached_hash(compared), stored)
            )
        if product.grading:
            recipe = recipe.model_copy(update={"grading": product.grading})
        _check_rules(recipe, manifest, stored_setups.values())
        return _replace_rules(stored, recipe)

    setups, notes = dict(stored_setups), set()
    for key, setup in stored_setups.items():
        if setup.line_name not in site.lines:
            notes.add(f"Line {setup.line_name} is not in the site, and keeps its rules.")
            continue
        products = site.get_line_products(setup.line_name)
        if setup.product is not None and setup.product not in products:
            notes.add(f"Product {setup.product} is not in the site, and keeps its rules.")
            continue
        product = products.get(setup.product or "", Product())
        main = apply_site_rules(setup, product, None)
        own = {
            camera: hashed
            for camera in setup.line.cameras
            if (hashed := apply_site_rules(setup, product, camera)) != main
        }
        setups[key] = setup.model_copy(update={"main": main, "own": own})
    return setups, notes


def _check_piece_products(output_directory: Path, site: Site) -> None:
    """Raise `ConfigError` if `site` assigns a piece without a doubt to another product."""
    columns = ["line", "piece", "product", "attributes", "doubt"]
    pieces = open_table(output_directory, "pieces").to_table(columns) if site.products else None
    for row in pieces.to_pylist() if pieces else ():
        if row["doubt"] or row["line"] not in site.lines:
            continue
        product = site.select_product(row["line"], json.loads(row["attributes"] or "{}"))
        if product not in {None, row["product"]}:
            raise ConfigError(
                f"The site assigns piece {row['piece']} to product {product}, but it was inspected "
                f"as {row['product'] or 'no product'}. Use `millscan run` to change its product."
            )


def _replace_rules(stored: HashedRecipe, new_recipe: Recipe) -> HashedRecipe:
    """Return `stored` with the name and the grading of `new_recipe`."""
    renamed = stored.model_copy(
        update={"recipe": stored.recipe.model_copy(update={"name": new_recipe.name})}
    )
    return replace_grading(renamed, new_recipe.grading, should_check_rules=False)


def _check_rules(recipe: Recipe, manifest: dict[str, Any], setups: Iterable[Setup]) -> None:
    """Check that the rules name only classes of the run and faces of the setups' lines."""
    check_rule_classes(recipe, [*manifest["classes"], UNKNOWN_LABEL, UNCLASSIFIED_LABEL])
    check_rule_faces(recipe, (setup.line for setup in setups))


def _check_no_changed_keys(recipe: Recipe, changed_keys: list[str]) -> None:
    """Raise `ConfigError` if there are `changed_keys`, since those require a new run."""
    if changed_keys:
        raise ConfigError(
            f"Recipe {recipe.name} also changes {', '.join(changed_keys)}, so "
            "the frames must be read again. Use `millscan run`, "
            "or pass a file that contains only `grading`."
        )


def _list_changed_keys(new_recipe: Recipe, models_hash: str, stored: HashedRecipe) -> list[str]:
    """Return the keys, other than `name` and `grading`, in which `new_recipe` changes `stored`."""
    # A file with any other key is a full recipe, so its default values are compared too.
    is_full_recipe = new_recipe.model_fields_set - {"format", "name", "grading"}
    compared_keys = set(Recipe.model_fields) - {"name", "grading", "model"}
    changed_keys = [
        key
        for key in sorted(compared_keys if is_full_recipe else ())
        if _dump_setting(new_recipe, key) != _dump_setting(stored.recipe, key)
    ]
    return changed_keys + ["model"] * bool(new_recipe.model and models_hash != stored.model_hash)


def _dump_setting(recipe: Recipe, key: str) -> Any:
    """Dump one setting without model paths, which differ because the results store copies."""
    return recipe.model_dump(include={key}, exclude={"finders": {"__all__": {"model"}}})
