"""Setups: all the settings that determine how one piece is inspected and graded."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

from millscan.config.line import Line
from millscan.config.recipe import Recipe
from millscan.config.settings import SettingsModel


class HashedRecipe(SettingsModel):
    """A recipe, with the derived values that can be computed only while its models are available.

    Attributes:
        recipe: The recipe's settings.
        hash: The hash of the recipe's non-default settings, `model_hash` and `method_hash`.
        model_hash: The hash of the recipe's models. It is empty if there are none.
        method_hash: The hash of the finders' constants and the models' applicability domains.
        classes: The class names of the recipe's models and finders.
        harmless: The classes whose detections are dismissed.
        labels: All the labels that a detection can have.
        gap_px: The maximum gap across which fragments of a defect in adjacent frames are joined, in
            working pixels. It is the value of `FinderEnsemble.gap_px`.
    """

    recipe: Recipe
    hash: str
    model_hash: str
    method_hash: str
    classes: tuple[str, ...]
    harmless: tuple[str, ...]
    labels: tuple[str, ...] = ()
    gap_px: float = 0


class Setup(SettingsModel):
    """One line's settings and recipes for one product. A piece uses one setup from head to tail.

    Attributes:
        id: The identifier under which the setup is stored.
        line_name: The name of the line in the site.
        product: The name of the product, or None for the line's default setup.
        line: The line's settings.
        main: The piece's recipe, which the cameras use by default.
        own: By camera name, the recipes of the cameras that do not use `main`.
    """

    id: str
    line_name: str
    product: str | None = None
    line: Line
    main: HashedRecipe
    own: dict[str, HashedRecipe] = {}  # noqa: RUF012

    def get_recipe(self, camera_name: str | None) -> HashedRecipe:
        """Return the recipe that detects and grades defects for `camera_name`; `main` for None."""
        return self.own.get(camera_name or "", self.main)

    def list_recipes(self) -> list[HashedRecipe]:
        """Return the main recipe, followed by the camera-specific recipes."""
        return [self.main, *self.own.values()]

    def map_recipes(self, transform: Callable[[HashedRecipe], HashedRecipe]) -> Self:
        """Return a copy with `transform` applied to each recipe."""
        own = {name: transform(recipe) for name, recipe in self.own.items()}
        return self.model_copy(update={"main": transform(self.main), "own": own})

    def map_paths(self, transform: Callable[[Path], Path]) -> Self:
        """Return a copy with `transform` applied to each model path and flat-field path.

        The flat-field path of a camera that has a `node` refers to that node, and is unchanged.
        """

        def map_model_paths(hashed_recipe: HashedRecipe) -> HashedRecipe:
            """Return a copy with `transform` applied to every model path. The hash is unchanged."""
            recipe = hashed_recipe.recipe
            finders = recipe.finders and tuple(
                finder.model_copy(update={"model": finder.model and transform(finder.model)})
                for finder in recipe.finders
            )
            updates = {"model": recipe.model and transform(recipe.model), "finders": finders}
            return hashed_recipe.model_copy(update={"recipe": recipe.model_copy(update=updates)})

        cameras = {
            name: camera.model_copy(update={"flat_field": transform(camera.flat_field)})
            if camera.flat_field and not camera.node
            else camera
            for name, camera in self.line.cameras.items()
        }
        line = self.line.model_copy(update={"cameras": cameras})
        return self.map_recipes(map_model_paths).model_copy(update={"line": line})
