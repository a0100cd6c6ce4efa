"""The schema of `model.json`, and the file names within a model directory.

A model directory contains the network in ONNX and Keras formats, and `model.json`, which describes
how to use it.

A classifier takes (N, size, size) uint8 grayscale crops. It returns calibrated class probabilities
(N, C), and a novelty score (N, 1) that exceeds 1 for a crop that resembles none of its classes.
`millscan.finders.detector` describes a detector, and `millscan.finders.learnt` describes the model
that a calibration trains.
"""

from typing import Any, Literal, Self, cast

from pydantic import Field, model_validator

from millscan.config.recipe import Recipe
from millscan.config.settings import SettingsModel
from millscan.core.errors import ConfigError
from millscan.core.finds import UNCLASSIFIED_LABEL, UNKNOWN_LABEL
from millscan.images.crops import CropSettings

FORMAT = 1
METADATA_FILE, ONNX_FILE, KERAS_FILE, MODEL_CARD_FILE = (
    "model.json",
    "model.onnx",
    "model.keras",
    "CARD.md",
)
MEMORY_BANK_DIRECTORY, MEMORY_BANK_FILE = "checker", "usual.npz"


class _BaseMetadata(SettingsModel):
    """The fields that all model types share.

    Attributes:
        format: The version of the file format.
        arch: The name of the network architecture.
        classes: The class names, in the order of the network's outputs.
        harmless: The classes whose detections are dismissed.
    """

    format: int = Field(default=FORMAT, ge=1, le=FORMAT)
    arch: str
    classes: tuple[str, ...] = Field(min_length=1)
    harmless: tuple[str, ...] = ()
    card: dict[str, Any] = Field(
        default_factory=dict, description="The training data, seed and metrics."
    )

    @property
    def supervised_classes(self) -> tuple[str, ...]:
        """The model's classes, or an empty tuple if it was trained only on defect-free metal."""
        return () if UNCLASSIFIED_LABEL in self.classes else self.classes

    @property
    def is_for_frames(self) -> bool:
        """Whether the model applies to frames. False for a classifier trained on whole images."""
        return getattr(self, "found_by", True) is not None

    @property
    def fallback_label(self) -> str:
        """The label for a detection that the model cannot assign to any of its classes."""
        return UNKNOWN_LABEL if self.supervised_classes else UNCLASSIFIED_LABEL

    @model_validator(mode="after")
    def _validate_harmless_classes(self) -> Self:
        """Raise `ValueError` if `harmless` is not a subset of `classes`."""
        if unknown_classes := set(self.harmless) - set(self.classes):
            raise ValueError(
                f"harmless lists classes that the model lacks: {sorted(unknown_classes)}"
            )
        return self


class ClassifierThresholds(SettingsModel):
    """Calibrated values for the thresholds of the same names in a recipe's `classify` section."""

    dismiss_above: float = Field(ge=0, le=1)
    unknown_above: float = Field(gt=0)


class ClassifierMetadata(_BaseMetadata):
    """The metadata of a classifier, whose inputs are extracted as specified by `crop`."""

    task: Literal["classify"] = "classify"
    crop: CropSettings
    found_by: Recipe | None = Field(
        default=None,
        description="The recipe that produced its training candidates. None for whole images.",
    )
    thresholds: ClassifierThresholds | None = Field(
        default=None, description="Set by a calibration. They override the recipe's thresholds."
    )


class DetectorMetadata(_BaseMetadata):
    """The metadata of an object detector."""

    task: Literal["detect"] = "detect"
    shrink: int = Field(ge=1, le=16, description="The downscaling factor of its training images.")
    min_score: float = Field(
        gt=0, lt=1, description="The confidence threshold, selected on held-out images."
    )


class ExternalOnnxMetadata(DetectorMetadata):
    """The metadata of an ONNX file from another tool. It is inferred, and never stored."""

    arch: Literal["cells", "rows", "map"] = Field(
        description="The output layout: raw predictions per grid cell, rows of final boxes, "
        "or an anomaly map."
    )
    size_px: tuple[int, ...] = Field(description="The width and height of its input.")
    data_files: tuple[str, ...] = Field(
        description="The external weight files, relative to its directory."
    )


class PeakStatistics(SettingsModel):
    """The distribution of a score map's per-frame maximum on defect-free metal.

    Attributes:
        usual: The typical (median) maximum.
        spread: A robust estimate of its standard deviation.
    """

    usual: float
    spread: float = Field(gt=0)


class LearntMetadata(_BaseMetadata):
    """The metadata of the `learnt` finder's segmentation network.

    Its optional memory bank and patch encoder are a separate model, in `MEMORY_BANK_DIRECTORY`.

    Attributes:
        odds: The peak statistics of the network's logit map.
    """

    task: Literal["learnt"] = "learnt"
    arch: str = "dense"
    classes: tuple[str, ...] = (UNCLASSIFIED_LABEL,)
    shrink: int = Field(ge=1, le=16, description="The downscaling factor of its training images.")
    min_strength: float = Field(
        default=1, gt=0, description="The anomaly score threshold, set by the calibration."
    )
    odds: PeakStatistics
    novelty: PeakStatistics | None = Field(
        default=None,
        description="The peak statistics of the memory bank's distances. None without a bank.",
    )


ModelMetadata = ClassifierMetadata | DetectorMetadata | LearntMetadata


def apply_recipe_classes[Kind: ModelMetadata](metadata: Kind, recipe: Recipe) -> Kind:
    """Return a copy of `metadata` with the harmless classes of `recipe`, if it sets any.

    Raises:
        ConfigError: The recipe's `classify.classes` differ from the model's classes, or its
            `classify.harmless` has a class that the model lacks.
    """
    settings = recipe.classify
    missing_classes = {*(settings.classes or ()), *(settings.harmless or ())} - set(
        metadata.classes
    )
    extra_classes = set(metadata.classes) - set(settings.classes or metadata.classes)
    if missing_classes or extra_classes:
        raise ConfigError(
            f"Recipe {recipe.name} and the model in {recipe.model} disagree on the classes "
            f"{', '.join(sorted(missing_classes | extra_classes))}. "
            f"The model has {', '.join(metadata.classes)}. "
            "Change `classify` in the recipe, or choose another model."
        )
    harmless = metadata.harmless if settings.harmless is None else settings.harmless
    return cast(Kind, metadata.model_copy(update={"harmless": harmless}))
