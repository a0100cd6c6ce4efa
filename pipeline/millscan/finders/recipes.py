"""Loading of a recipe by name or path, with the settings that its model requires."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from millscan.config.line import Line
from millscan.config.recipe import FinderSettings, LearntSettings, Recipe, resolve_recipe_path
from millscan.config.settings import parse_settings, read_yaml
from millscan.core.errors import ConfigError
from millscan.models.metadata import ClassifierMetadata, DetectorMetadata, LearntMetadata
from millscan.models.model_directory import read_model_metadata


def load_recipe(
    recipe: Recipe | str | Path | None = None, model: str | Path | None = None
) -> Recipe:
    """Load a recipe, and optionally replace its model.

    A model that takes full frames (a detector or a `learnt` model) also sets `shrink` to its
    training value, unless the recipe that names the model sets `shrink` explicitly.

    Args:
        recipe: A `Recipe`, the name of a bundled recipe, or the path of a YAML file. None means
            "default", except that a classifier uses the recipe that proposed its training data.
        model: The name of a bundled model, a model directory or an ONNX file. If it differs from
            the recipe's model, `detect.min_score` and `learnt.min_strength` are reset. A
            classifier does not replace a calibration's model: it labels that model's detections.

    Raises:
        ConfigError: The recipe or a model is missing or invalid.
    """
    loaded_recipe = recipe
    if not isinstance(loaded_recipe, Recipe):
        path = resolve_recipe_path(str(recipe or "default"), Path())
        loaded_recipe = parse_settings(Recipe, {"name": path.stem} | read_yaml(path), path)
    if model is not None:
        # A local directory, probably just trained, takes precedence over a bundled model's name.
        model = Path(model).absolute() if (Path(model) / "model.json").is_file() else model
        model_path = parse_settings(Recipe, {"model": model}, "--model").model
        assert model_path is not None
        loaded_recipe = _replace_model(loaded_recipe, model_path)
    main_metadata = loaded_recipe.model and read_model_metadata(loaded_recipe.model)
    finder_metadata = (
        read_model_metadata(entry.model) for entry in loaded_recipe.finders or () if entry.model
    )
    if dense_metadata := next(
        (
            metadata
            for metadata in (main_metadata, *finder_metadata)
            if isinstance(metadata, DetectorMetadata | LearntMetadata)
        ),
        None,
    ):
        has_explicit_shrink = "shrink" in loaded_recipe.model_fields_set and (
            model is None or dense_metadata is not main_metadata
        )
        return (
            loaded_recipe
            if has_explicit_shrink
            else loaded_recipe.model_copy(update={"shrink": dense_metadata.shrink})
        )
    if recipe is None and isinstance(main_metadata, ClassifierMetadata) and main_metadata.found_by:
        return main_metadata.found_by.model_copy(update={"model": loaded_recipe.model})
    return loaded_recipe


def _replace_model(recipe: Recipe, model_path: Path) -> Recipe:
    """Return `recipe` with `model_path` as its `model`, and only the thresholds that still apply."""
    updates: dict[str, Any] = {"model": model_path}
    if not recipe.model or recipe.model.resolve() == model_path.resolve():
        return recipe.model_copy(update=updates)
    is_classifier = isinstance(read_model_metadata(model_path), ClassifierMetadata)
    old_metadata = read_model_metadata(recipe.model) if is_classifier else None
    if isinstance(old_metadata, LearntMetadata):
        recipe = _move_model_to_learnt_finder(recipe)
    elif not isinstance(old_metadata, ClassifierMetadata):
        # Scores are not comparable between models, so thresholds do not transfer.
        updates["detect"] = recipe.detect.model_copy(update={"min_score": None})
        updates["learnt"] = LearntSettings()
    return recipe.model_copy(update=updates)


def _move_model_to_learnt_finder(recipe: Recipe) -> Recipe:
    """Return a recipe that lists the finders of `recipe`, with its `model` in the entry `learnt`."""
    implied_names = ["learnt", recipe.method] if recipe.detect.beside else ["learnt"]
    entries = recipe.finders or [FinderSettings(name=name) for name in implied_names]
    updates: dict[str, Any] = {
        "finders": tuple(
            entry.model_copy(update={"model": entry.model or recipe.model})
            if entry.name == "learnt"
            else entry
            for entry in entries
        ),
        "detect": recipe.detect.model_copy(update={"beside": False}),
    }
    if all(entry.name != "paper" for entry in entries):  # unused sections would fail validation
        updates |= {name: Recipe.model_fields[name].default for name in ("extract", "merge")}
    return recipe.model_copy(update=updates)


def check_rule_faces(recipe: Recipe, lines: Iterable[Line]) -> None:
    """Raise `ConfigError` if no camera of `lines` covers any face of a grading rule of `recipe`."""
    faces = {camera.face for line in lines for camera in line.cameras.values()}
    for rule in recipe.grading.rules:
        if rule.faces and not faces.intersection(rule.faces):
            raise ConfigError(
                f"Recipe {recipe.name}, grading.rules: {rule.name!r} is for "
                f"{', '.join(rule.faces)}, but the cameras see only {', '.join(sorted(faces))}. "
                "Change the rule's `faces` or a camera's `face`."
            )
