"""The differences between two runs' recipes."""

from millscan.comparison.runs import Row, RunResults
from millscan.config.settings import iter_differences
from millscan.config.setup import HashedRecipe
from millscan.results.setup_store import StoredSetupReader


def diff_recipe_settings(old_run: RunResults, new_run: RunResults) -> list[Row]:
    """Return a `key`, `old` and `new` row per recipe setting that differs between the two runs.

    Recipes are compared for each line, product and camera that `old_run` and `new_run` both have,
    and duplicate rows are omitted. Grading rules are matched by name.
    """
    old_recipes, new_recipes = _read_recipes(old_run), _read_recipes(new_run)
    changes = []
    for key in (key for key in old_recipes if key in new_recipes):
        for path, old_value, new_value in iter_differences(
            _to_comparable_settings(old_recipes[key]), _to_comparable_settings(new_recipes[key])
        ):
            change = {"key": path, "old": old_value, "new": new_value}
            changes += [change] * (change not in changes)
    return changes


def _read_recipes(run: RunResults) -> dict[tuple[str | None, ...], HashedRecipe]:
    """Return the stored recipes of `run` by (line, product, camera)."""
    reader, manifest = StoredSetupReader(run.output_directory, run.manifest), run.manifest
    setup_keys = [("", setup_id) for setup_id in manifest.get("setups", ())] or [
        (line_name, None) for line_name in manifest["site"]["lines"]
    ]
    setups = (reader.get_setup(*key) for key in setup_keys)
    return {
        (setup.line_name, setup.product, camera_name): setup.get_recipe(camera_name)
        for setup in setups
        for camera_name in setup.line.cameras
    }


def _to_comparable_settings(hashed_recipe: HashedRecipe) -> Row:
    """Dump a recipe without its name, with the model hash for model paths and rules by name."""
    excluded_fields: Row = {
        "name": True,
        "model": True,
        "grading": {"rules"},
        "finders": {"__all__": {"model"}},
    }
    settings = hashed_recipe.recipe.model_dump(mode="json", exclude=excluded_fields) | {
        "model": hashed_recipe.model_hash or None
    }
    for rule in hashed_recipe.recipe.grading.rules:
        settings[f"rule {rule.name!r}"] = rule.model_dump(
            mode="json", exclude={"name"}, exclude_defaults=True
        )
    return settings
