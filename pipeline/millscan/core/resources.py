"""The locations of the bundled recipes, tunings, dashboards, models and example sites."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the resources inside the package. A checkout has them at the repository root.
RESOURCE_DIRECTORY = (
    _PACKAGE_DIRECTORY / "_shipped"
    if (_PACKAGE_DIRECTORY / "_shipped").is_dir()
    else _PACKAGE_DIRECTORY.parents[1]
)

RECIPES_DIRECTORY = RESOURCE_DIRECTORY / "configs" / "recipes"
TUNINGS_DIRECTORY = RESOURCE_DIRECTORY / "configs" / "tunings"
DASHBOARDS_DIRECTORY = RESOURCE_DIRECTORY / "dashboards"
MODELS_DIRECTORY = RESOURCE_DIRECTORY / "configs" / "models"
SURFACE_MODEL_DIRECTORY = MODELS_DIRECTORY / "surface"
PRETRAINED_DETECTOR_DIRECTORY = MODELS_DIRECTORY / "flaws"
