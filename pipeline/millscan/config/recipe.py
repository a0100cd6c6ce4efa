"""Recipes: the settings for detecting, classifying and grading defects.

Sizes whose names end in `_px` are in working pixels: source pixels divided by `shrink`.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from millscan.config.adaptive import AdaptiveSettings
from millscan.config.grading import GradingSettings
from millscan.config.settings import (
    STORED_SETTINGS_CONTEXT,
    NameList,
    SettingsModel,
    resolve_relative_path,
)
from millscan.core import resources
from millscan.core.errors import ConfigError

FORMAT = 1
MODEL_FINDER_NAMES = ("detector", "learnt")
"""The names of the finders that require a model."""


def _require_odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError(f"must be odd, not {size}")
    return size


_WindowSizePx = Annotated[int, Field(ge=15, le=201), AfterValidator(_require_odd)]
_TileSizePx = Annotated[int, Field(ge=32)]


class RegionSettings(SettingsModel):
    """The `region` section of a recipe: how the metal (the ROI) is separated from the surround."""

    surround: bool | Literal["bright"] = Field(
        default=True,
        description="Whether a background surrounds the metal: false if metal fills every frame, "
        "or `bright` for a backlight.",
    )
    abreast: bool = Field(default=False, description="Whether pieces run side by side.")
    min_metal_level: int = Field(
        default=24,
        ge=0,
        le=255,
        description="A frame that is entirely below this gray level contains no metal.",
    )
    max_surround_level: int = Field(
        default=60, ge=0, le=254, description="The maximum gray level of the surround."
    )
    margin_px: int = Field(
        default=8, ge=4, le=400, description="The margin that is excluded along the metal's edges."
    )


class ExtractSettings(SettingsModel):
    """The `extract` section of a recipe: the `paper` finder's MGRTS and DoG segmentation.

    The symbols in the descriptions are those of the ingot paper.

    Attributes:
        mgrts: Whether to threshold the horizontal gradient with MGRTS.
        dog: Whether to threshold the difference of Gaussians (DoG).
        dog_window_px: The window size of the DoG's Gaussian blur.
        dilate_px: The size of the dilation that joins thresholded pixels into regions.
    """

    mgrts: bool = True
    dog: bool = True
    sigmas: float = Field(
        default=5,
        gt=0,
        description="lambda: the threshold, in standard deviations above the local mean.",
    )
    max_iterations: int = Field(default=5, ge=1, le=50, description="N: the MGRTS iteration limit.")
    stop_change: float = Field(
        default=6,
        ge=0,
        description="delta: stop when the threshold decreases by at most this much.",
    )
    gradient_window_px: _WindowSizePx = Field(
        default=25, description="m: the gradient's window size."
    )
    dog_window_px: _WindowSizePx = 45
    dog_threshold: float = Field(
        default=26, gt=0, description="The threshold, in gray levels below the blurred image."
    )
    dilate_px: Annotated[int, Field(ge=1, le=101), AfterValidator(_require_odd)] = 5
    min_marked_px: int = Field(
        default=6, ge=1, description="Regions with fewer thresholded pixels are discarded as noise."
    )


class MergeSettings(SettingsModel):
    """The `merge` section of a recipe: the `paper` finder's limits for merging similar regions."""

    max_distance_px: float = Field(
        default=150, ge=0, description="delta_s: the maximum distance between box centers."
    )
    max_difference: float = Field(
        default=0.082,
        ge=0,
        description="delta_v: the maximum descriptor distance, with gray levels scaled to [0, 1].",
    )


class ClassifySettings(SettingsModel):
    """The `classify` section of a recipe: the expected classes and the decision thresholds."""

    classes: NameList | None = Field(
        default=None, description="If set, a model with different classes is rejected."
    )
    harmless: NameList | None = Field(
        default=None, description="The classes to dismiss. Default: the model's harmless classes."
    )
    dismiss_above: float = Field(
        default=0.8,
        ge=0.5,
        le=1,
        description="The probability of being harmless at which a detection is dismissed.",
    )
    unknown_above: float = Field(
        default=1, gt=0, description="The novelty score above which a detection is `unknown`."
    )


class DetectSettings(SettingsModel):
    """The `detect` section of a recipe: the settings of the `detector` finder."""

    beside: bool = Field(
        default=False,
        description="Also run `method`, to detect defect types that the detector was not trained "
        "on.",
    )
    min_score: float | None = Field(
        default=None, ge=0.001, lt=1, description="The confidence threshold. Default: the model's."
    )
    tile_px: tuple[_TileSizePx, _TileSizePx] | None = Field(
        default=None,
        description="For an external ONNX model, the width and height of its training images.",
    )


class LearntSettings(SettingsModel):
    """The `learnt` section of a recipe: the settings of the `learnt` finder."""

    min_strength: float | None = Field(
        default=None, gt=0, description="The anomaly score threshold. Default: the model's."
    )


class DamageSettings(SettingsModel):
    """The `damage` section of a recipe: the settings of the finder for gross damage."""

    enabled: bool | None = Field(default=None, description="Default: true, except with `paper`.")
    min_strength: float = Field(
        default=1, ge=1, description="The anomaly score threshold, set by `millscan calibrate`."
    )


class ViewSettings(SettingsModel):
    """The `view` section of a recipe: the minimum image quality of a tile of metal.

    All but `min_level` are standard deviations, as a fraction of the tile's mean gray level.

    Attributes:
        min_level: The minimum mean gray level.
        min_fine_detail: The minimum pixel-to-pixel variation.
        min_texture_along: The minimum texture in the direction of travel.
        min_texture: The minimum texture in both directions combined.
    """

    min_level: float = Field(ge=0, le=255)
    min_fine_detail: float = Field(ge=0, le=1)
    min_texture_along: float = Field(ge=0, le=1)
    min_texture: float = Field(ge=0, le=1)


def _resolve_model_path(model: Path, info: ValidationInfo) -> Path:
    """Resolve `model` as a bundled model's name, or else as a model directory or an ONNX file."""
    if info.context is STORED_SETTINGS_CONTEXT:
        return model
    bundled_names, model_path = (
        sorted(path.name for path in resources.MODELS_DIRECTORY.iterdir()),
        resolve_relative_path(model, info),
    )
    if str(model) in bundled_names:
        return resources.MODELS_DIRECTORY / model
    if not (model_path.is_dir() or (model_path.is_file() and model_path.suffix.lower() == ".onnx")):
        raise ValueError(
            f"{model_path} is not a directory or an .onnx file. "
            f"Bundled models: {', '.join(bundled_names)}"
        )
    return model_path


_ModelPath = Annotated[Path, AfterValidator(_resolve_model_path)]


class FinderSettings(SettingsModel):
    """An entry of a recipe's `finders`. In YAML, a string is shorthand for `{name: ...}`."""

    name: str = Field(
        pattern=r"^[\w.-]+$",
        description="The name of a built-in finder or an installed entry point.",
    )
    model: _ModelPath | None = Field(
        default=None, description="The model for `detector` or `learnt`. Default: the recipe's."
    )
    settings: dict[str, str] = Field(
        default_factory=dict, description="The settings of a finder plugin."
    )


_FinderEntry = Annotated[
    FinderSettings,
    BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value),
]
_FinderList = Annotated[
    tuple[_FinderEntry, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Recipe(SettingsModel):
    """The settings for detecting, classifying and grading the defects on one type of surface."""

    format: int = Field(default=FORMAT, ge=1, le=FORMAT)
    name: str = "default"
    shrink: int = Field(
        default=2,
        ge=1,
        le=16,
        description="The downscaling factor: source pixels per working pixel.",
    )
    model: _ModelPath | None = Field(
        default=None, description="A bundled model's name, a model directory or an ONNX file."
    )
    finders: _FinderList | None = Field(
        default=None,
        description="The finders to run, in order. Replaces `method` and `detect.beside`.",
    )
    region: RegionSettings = RegionSettings()
    method: Literal["adaptive", "paper"] = Field(
        default="adaptive", description="The candidate detection method. `paper` is MGRTS and DoG."
    )
    max_regions: int = Field(
        default=2000, ge=1, le=20_000, description="A frame with more candidates is `overloaded`."
    )
    adaptive: AdaptiveSettings = AdaptiveSettings()
    extract: ExtractSettings = ExtractSettings()
    merge: MergeSettings = MergeSettings()
    classify: ClassifySettings = ClassifySettings()
    detect: DetectSettings = DetectSettings()
    learnt: LearntSettings = LearntSettings()
    damage: DamageSettings = DamageSettings()
    view: ViewSettings | None = Field(
        default=None, description="The image quality limits, set by `millscan calibrate`."
    )
    grading: GradingSettings = GradingSettings()

    @model_validator(mode="before")
    @classmethod
    def _infer_method(cls, content: Any) -> Any:
        """Default `method` to `paper` if `content` has an `extract` or `merge` section."""
        has_paper_settings = isinstance(content, dict) and content.keys() & {"extract", "merge"}
        return {"method": "paper"} | content if has_paper_settings else content

    @model_validator(mode="after")
    def _reject_unused_settings(self) -> Self:
        """Reject non-default sections that no finder uses, and `finders` with `detect.beside`."""
        finder_names = [finder.name for finder in self.finders] if self.finders else [self.method]
        finders_by_section = {
            "adaptive": {"adaptive", "learnt"},
            "extract": {"paper"},
            "merge": {"paper"},
        }
        for section, section_finders in finders_by_section.items():
            if (
                section_finders.isdisjoint(finder_names)
                and getattr(self, section) != type(self).model_fields[section].default
            ):
                raise ValueError(
                    f"`{section}` is not used by the method `{', '.join(finder_names)}`. "
                    "Remove one of them"
                )
        if self.finders and self.detect.beside:
            raise ValueError(
                "`finders` and `detect.beside` are mutually exclusive. Remove one of them"
            )
        return self

    def to_candidate_recipe(self) -> Self:
        """Return a copy with only the settings that determine the candidates for a classifier."""
        field_names = (
            "name",
            "shrink",
            "region",
            "method",
            "max_regions",
            "adaptive",
            "extract",
            "merge",
        )
        finders = (
            tuple(finder for finder in self.finders or () if finder.name not in MODEL_FINDER_NAMES)
            or None
        )
        return type(self)(**{name: getattr(self, name) for name in field_names}, finders=finders)


def resolve_recipe_path(name: str, base_directory: Path) -> Path:
    """Return the path of a recipe file.

    Args:
        name: The name of a built-in recipe, which takes precedence, or a file path.
        base_directory: The directory against which a relative path is resolved.

    Raises:
        ConfigError: `name` is neither a built-in recipe nor an existing file.
    """
    built_in_paths = {
        path.stem: path for path in sorted(resources.RECIPES_DIRECTORY.glob("*.yaml"))
    }
    path = built_in_paths.get(name, base_directory / Path(name).expanduser())
    if not path.is_file():
        raise ConfigError(f"No recipe file {path}. Built-in recipes: {', '.join(built_in_paths)}.")
    return path


def _validate_recipe_path(recipe: Path, info: ValidationInfo) -> Path:
    """Resolve `recipe` to an absolute path, using the context's `base_directory`.

    A path in stored settings is returned unchanged. Raises `ValueError` if resolution fails.
    """
    if info.context is STORED_SETTINGS_CONTEXT:
        return recipe
    try:
        base_directory = info.context["base_directory"] if info.context else Path()
        return resolve_recipe_path(str(recipe), base_directory).absolute()
    except ConfigError as error:
        raise ValueError(str(error)) from error


RecipePath = Annotated[Path, AfterValidator(_validate_recipe_path)]
"""A site's reference to a recipe, by built-in name or file path, resolved to an absolute path."""
