"""Construction of a site's setups: one per line and product, with loaded and hashed recipes."""

import secrets
from functools import cache
from pathlib import Path

from millscan.config.grading import GradingSettings
from millscan.config.job import Job
from millscan.config.line import Line
from millscan.config.products import Product
from millscan.config.recipe import Recipe
from millscan.config.settings import parse_settings
from millscan.config.setup import HashedRecipe, Setup
from millscan.config.site import Site
from millscan.finders.ensemble import FinderEnsemble, check_rule_classes
from millscan.finders.hashing import (
    compute_method_hash,
    compute_models_hash,
    compute_recipe_hash,
    compute_setup_hash,
)
from millscan.finders.recipes import check_rule_faces, load_recipe


def create_job(
    site: Site,
    output_directory: Path,
    recipe: Recipe | str | Path | None = None,
    model: str | Path | None = None,
    *,
    draw: bool = False,
    append: bool = False,
) -> Job:
    """Return the job for one run, with a setup for each line and product, and a new launch ID.

    Args:
        site: The site. Each of its selected lines also gets a setup for pieces without a product.
        output_directory: The results directory.
        recipe: If given, replaces every recipe that the site specifies.
        model: If given, replaces the model of every recipe.
        draw: Whether the run saves annotated frames.
        append: Whether the run appends to existing results.

    Raises:
        ConfigError: A recipe, a model or a product's settings are missing or invalid.
    """
    lines, load_hashed_recipe = (
        site.get_selected_lines(),
        cache(lambda path: create_hashed_recipe(load_recipe(recipe or path, model))),
    )

    def select_recipe(line_name: str, product: Product, camera_name: str | None) -> HashedRecipe:
        """Load the recipe of a camera, or the main one, with any grading rules of `product`."""
        path = site.get_recipe_path(line_name, product, camera_name)
        selected = load_hashed_recipe(None if recipe else path)
        selected = replace_grading(selected, product.grading) if product.grading else selected
        check_rule_faces(selected.recipe, lines.values())
        return selected

    setups = []
    for line_name, line in lines.items():
        products: dict[str | None, Product] = {None: Product()}
        products.update(site.get_line_products(line_name).items())
        for product_name, product in products.items():
            main_recipe = select_recipe(line_name, product, None)
            camera_recipes = {
                camera_name: camera_recipe
                for camera_name in line.cameras
                if (camera_recipe := select_recipe(line_name, product, camera_name)) != main_recipe
            }
            product_line = _apply_product_dimensions(
                line, product, f"Product {product_name} on {line_name}"
            )
            setup = Setup.model_construct(
                id="",
                line_name=line_name,
                product=product_name,
                line=product_line,
                main=main_recipe,
                own=camera_recipes,
            )
            setups.append(assign_setup_id(setup))
    active_setup_ids = {(setup.line_name, setup.product): setup.id for setup in setups}
    setups_by_id = {setup.id: setup for setup in setups}
    return Job(
        site,
        setups_by_id,
        active_setup_ids,
        output_directory.absolute(),
        draw,
        append,
        secrets.token_hex(4),
    )


def create_hashed_recipe(recipe: Recipe) -> HashedRecipe:
    """Return `recipe` with its hashes, and the classes, labels and merge gap of its ensemble.

    Raises:
        ConfigError: The recipe's finders, models and grading rules are incompatible.
    """
    ensemble, models_hash, method_hash = (
        FinderEnsemble(recipe),
        compute_models_hash(recipe),
        compute_method_hash(recipe),
    )
    return HashedRecipe.model_construct(
        recipe=recipe,
        hash=compute_recipe_hash(recipe, models_hash, method_hash),
        model_hash=models_hash,
        method_hash=method_hash,
        classes=tuple(ensemble.classes),
        harmless=tuple(ensemble.harmless_classes),
        labels=tuple(ensemble.labels),
        gap_px=ensemble.gap_px,
    )


def replace_grading(
    hashed_recipe: HashedRecipe, grading: GradingSettings, *, should_check_rules: bool = True
) -> HashedRecipe:
    """Return a copy of `hashed_recipe` with the grading settings `grading` and an updated hash.

    Raises:
        ConfigError: `should_check_rules` is true, and a rule refers to a class that is not in
            `hashed_recipe.labels`.
    """
    recipe = hashed_recipe.recipe.model_copy(update={"grading": grading})
    if should_check_rules:
        check_rule_classes(recipe, hashed_recipe.labels)
    recipe_hash = compute_recipe_hash(recipe, hashed_recipe.model_hash, hashed_recipe.method_hash)
    return hashed_recipe.model_copy(update={"recipe": recipe, "hash": recipe_hash})


def assign_setup_id(setup: Setup) -> Setup:
    """Return a copy of `setup` whose `id` is the hash of its content."""
    return setup.model_copy(update={"id": compute_setup_hash(setup)})


def _apply_product_dimensions(line: Line, product: Product, error_context: str) -> Line:
    """Return `line` with the piece dimensions of `product`. `error_context` prefixes any error."""
    if not (dimensions := product.model_dump(include={"width_mm", "length_mm"}, exclude_none=True)):
        return line
    settings = line.model_dump()
    return parse_settings(
        Line, settings | {"pieces": settings["pieces"] | dimensions}, error_context
    )
