"""Training options and their validation."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from millscan.config.line import BitDepth
from millscan.config.settings import SettingsModel
from millscan.core import resources
from millscan.core.errors import ConfigError
from millscan.core.finds import RESERVED_LABELS
from millscan.datasets.dataset import Dataset
from millscan.finders.detector import read_detector_metadata
from millscan.finders.recipes import load_recipe
from millscan.learn.training.architectures import (
    CLASSIFIER_ARCHITECTURES,
    ClassifierArchitecture,
    LossName,
)

ProgressCallback = Callable[[str, float], None]
"""Called with a status message and the fraction completed, from 0 to 1."""
DETECTOR_WIDTH_MULTIPLIERS = {"fcn": 1, "fcn-large": 2}
"""Each detector architecture's channel count, as a multiple of the smallest's."""


class TrainingOptions(SettingsModel):
    """The options of `millscan train`. None selects the default for the architecture and data.

    Attributes:
        task: Whether to train a classifier or a detector.
        arch: A key of `CLASSIFIER_ARCHITECTURES` or `DETECTOR_WIDTH_MULTIPLIERS`.
        seed: Seeds the initialization, the validation split and the batches.
        steps: The number of training steps.
        learning_rate: The peak learning rate.
        weights: The initial weights: a Hugging Face model name or a file for a classifier, a model
            name or directory for a detector, or "none" to train from scratch.
        harmless: Classes to treat as harmless, in addition to the dataset's.
        credit: An attribution of the data, for the model card.
        bit_depth: The significant bits per pixel, as for `Dataset.read_samples`.
        size: Classifier only. The side of the input in pixels.
        loss: Classifier only. The loss function.
        balance: Classifier only. Class rebalancing, from 0 (none) to 1 (uniform).
        freeze: Classifier only. The fraction of the pretrained convolutions to freeze.
        shrink: Detector only. The downscaling factor of the images.
    """

    task: Literal["classify", "detect"] = "classify"
    arch: str | None = None
    seed: int = Field(default=0, ge=0, lt=1 << 32)
    steps: int | None = Field(default=None, ge=1)
    learning_rate: float | None = Field(default=None, gt=0)
    weights: str | None = None
    harmless: tuple[str, ...] = ()
    credit: str | None = None
    bit_depth: BitDepth | None = None
    size: int | None = Field(default=None, ge=32, le=1024)
    loss: LossName | None = None
    balance: float | None = Field(default=None, ge=0, le=1)
    freeze: float | None = Field(default=None, ge=0, le=1)
    shrink: int | None = Field(default=None, ge=1, le=16)

    @field_validator("arch")
    @classmethod
    def _normalize_arch(cls, arch: str | None) -> str | None:
        """Convert `arch` to lowercase, and its underscores to hyphens."""
        return arch and arch.lower().replace("_", "-")

    @model_validator(mode="after")
    def _validate_task_options(self) -> Self:
        """Raise `ValueError` if `arch` or another option that is set does not apply to `task`."""
        valid_names = list(
            DETECTOR_WIDTH_MULTIPLIERS if self.task == "detect" else CLASSIFIER_ARCHITECTURES
        )
        if self.arch not in {None, *valid_names}:
            raise ValueError(f"arch: {self.arch!r} is not one of {', '.join(valid_names)}")
        for name in ("size", "loss", "balance", "freeze") if self.task == "detect" else ("shrink",):
            if getattr(self, name) is not None:
                raise ValueError(f"--{name} does not go with --task {self.task}")
        return self

    @property
    def architecture_name(self) -> str:
        """The name of the classifier's architecture: `arch`, or "compact" by default."""
        return self.arch or "compact"

    def resolve_initial_detector(self) -> tuple[Path | None, str]:
        """Return the directory of the detector to fine-tune, and the architecture to train.

        The directory defaults to the bundled detector, and is None if `weights` is "none".

        Raises:
            ConfigError: `weights` is not a millscan detector, or is wider than `arch`.
        """
        if self.weights == "none":
            return None, self.arch or "fcn"
        model_directory = (
            load_recipe(model=self.weights).model
            if self.weights
            else resources.PRETRAINED_DETECTOR_DIRECTORY
        )
        if not (
            (metadata := read_detector_metadata(model_directory))
            and metadata.arch in DETECTOR_WIDTH_MULTIPLIERS
        ):
            raise ConfigError(f"--weights: {self.weights} is not a detector that millscan trained.")
        if (
            DETECTOR_WIDTH_MULTIPLIERS[arch := self.arch or metadata.arch]
            < DETECTOR_WIDTH_MULTIPLIERS[metadata.arch]
        ):
            raise ConfigError(
                f"--weights: {self.weights} has the architecture {metadata.arch}, "
                f"which is too large for --arch {arch}."
            )
        return model_directory, arch

    def resolve_architecture(self) -> ClassifierArchitecture:
        """Return the classifier's architecture, with its defaults overridden by these options.

        Raises:
            ConfigError: `size`, `weights` or `freeze` is invalid for the architecture.
        """
        defaults = CLASSIFIER_ARCHITECTURES[self.architecture_name]
        overrides = self.model_dump(
            include={"learning_rate", "loss", "balance", "weights"}, exclude_none=True
        )
        if self.size and self.size < defaults.min_size_px:
            raise ConfigError(
                f"--size: {self.architecture_name} needs at least {defaults.min_size_px} pixels."
            )
        if self.weights not in {None, "none"} and not defaults.weights:
            raise ConfigError(f"--weights: {self.architecture_name} is trained from scratch.")
        if self.freeze and (self.weights == "none" or not defaults.weights):
            raise ConfigError(
                "--freeze requires pretrained weights, but this network is trained from scratch."
            )
        return replace(defaults, **overrides)


def resolve_harmless_classes(
    dataset: Dataset, classes: tuple[str, ...], options: TrainingOptions
) -> tuple[str, ...]:
    """Return those of `classes` that `dataset` or `options` declares harmless or background.

    Raises:
        ConfigError: A class has a reserved name, or `options.harmless` names an unknown class.
    """
    if reserved := RESERVED_LABELS.intersection(classes):
        raise ConfigError(
            f"The class name {min(reserved)} is reserved by millscan. Rename that class."
        )
    if unknown_classes := set(options.harmless) - set(classes):
        raise ConfigError(
            f"--harmless: no class {unknown_classes.pop()} among {', '.join(classes)}."
        )
    harmless_classes = {*dataset.harmless_classes, *options.harmless, dataset.background_class}
    return tuple(name for name in classes if name in harmless_classes)
