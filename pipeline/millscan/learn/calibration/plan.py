"""Selection of the calibration method, and validation of its inputs before any slow step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from millscan.config.adaptive import AdaptiveSettings
from millscan.config.recipe import FinderSettings, Recipe
from millscan.core.errors import ConfigError
from millscan.datasets.load import load_dataset
from millscan.finders.ensemble import FinderEnsemble
from millscan.learn.calibration.calibrate import CalibrationResult, calibrate_thresholds
from millscan.learn.calibration.examples import read_labeled_examples
from millscan.learn.calibration.frame_screening import (
    choose_shrink,
    format_mixed_products_warning,
    screen_frames,
)
from millscan.learn.calibration.memory_bank import DEFAULT_ENCODER_WEIGHTS
from millscan.learn.calibration.model_fitting import ModelFittingInputs, calibrate_with_new_model
from millscan.learn.calibration.reference_frames import ReferenceFrameSet
from millscan.learn.training.options import ProgressCallback
from millscan.learn.training.weights import resolve_weights_path
from millscan.models.metadata import ExternalOnnxMetadata

MIN_TRAINING_FRAME_COUNT = 20


@dataclass(frozen=True, slots=True)
class CalibrationOptions:
    """The options of `millscan calibrate`.

    Attributes:
        max_false_alarm_rate: The allowed mean number of false positives per frame.
        learn: Whether to train a model. None means that the recipe and the other options decide.
        quick: Whether to skip the DINOv2 stage.
        weights: The DINOv2 weights, as a safetensors file or a Hugging Face model name. None means
            `DEFAULT_ENCODER_WEIGHTS`.
        examples_directory: A labeled dataset or a reviewed run, with more data to train on.
        seed: The random seed for training.
    """

    max_false_alarm_rate: float = 0.5
    learn: bool | None = None
    quick: bool = False
    weights: str | None = None
    examples_directory: Path | None = None
    seed: int = 0

    @property
    def option_requiring_model(self) -> str | None:
        """The name of the first command-line option that is set and implies training, or None."""
        values = {
            "--examples": self.examples_directory,
            "--weights": self.weights,
            "--quick": self.quick,
            "--learn": self.learn,
        }
        return next((option for option, value in values.items() if value), None)


def calibrate_recipe(
    frames: ReferenceFrameSet,
    base_recipe: Recipe,
    model_directory: Path,
    options: CalibrationOptions,
    report_progress: ProgressCallback = lambda *_: None,
    report_message: Callable[[str], None] = lambda _: None,
) -> CalibrationResult:
    """Calibrate a recipe, either by training a new model or by fitting only its thresholds.

    With fewer than `MIN_TRAINING_FRAME_COUNT` usable frames, only the thresholds are fitted, unless
    an option requires a model.

    Args:
        frames: The defect-free frames. Unusable ones are removed from `frames.usable_pages`.
        base_recipe: The recipe to start from.
        model_directory: The directory to create, if a model is trained.
        options: The false positive rate and the training options.
        report_progress: Called with the name of the current step and its completed fraction.
        report_message: Called with each warning or notice for the user, before training starts.

    Raises:
        ConfigError: The options conflict with each other or with `base_recipe`, there are too few
            usable frames, or the examples or weights cannot be loaded.
    """
    if not _should_train_model(base_recipe, options):
        return calibrate_thresholds(
            frames, base_recipe, options.max_false_alarm_rate, report_progress
        )
    recipe = _build_training_recipe(base_recipe, frames)
    reference_frames = screen_frames(frames, recipe, partial(report_progress, "Reading"))
    if len(reference_frames) < MIN_TRAINING_FRAME_COUNT:
        requirement = (
            f"needs {MIN_TRAINING_FRAME_COUNT} frames that show metal, "
            f"but {frames.directory} has {len(reference_frames)}"
        )
        if options.option_requiring_model:
            raise ConfigError(
                "\n".join(
                    [
                        f"{options.option_requiring_model} {requirement}.",
                        *frames.problems.format_lines(),
                    ]
                )
            )
        report_message(
            f"Training {requirement}. Only thresholds are fitted, which misses far more defects."
        )
        return calibrate_thresholds(
            frames, base_recipe, options.max_false_alarm_rate, report_progress
        )
    if warning := format_mixed_products_warning(reference_frames):
        report_message(warning)
    examples = []
    if options.examples_directory:
        dataset = load_dataset(options.examples_directory)
        examples = read_labeled_examples(dataset, recipe.shrink, frames.bit_depth)
        for line in dataset.problems.format_lines():
            report_message(line)
        defect_count = sum(example.is_defect for example in examples)
        report_message(
            f"Examples: {defect_count:,} defects and "
            f"{len(examples) - defect_count:,} false positives."
        )
    weights_source, weights = options.weights or DEFAULT_ENCODER_WEIGHTS, None
    if not options.quick:
        if is_file := Path(weights_source).is_file():
            report_message(f"The DINOv2 weights are read from {weights_source}.")
        else:
            report_message(
                f"The DINOv2 weights are {weights_source}, "
                "downloaded from Hugging Face unless they are cached."
            )
        weights = resolve_weights_path(weights_source, "or skip the DINOv2 stage with --quick")
        weights_source = Path(weights_source).name if is_file else weights_source
    inputs = ModelFittingInputs(weights, weights_source if weights else "", examples, options.seed)
    return calibrate_with_new_model(
        frames,
        reference_frames,
        recipe,
        options.max_false_alarm_rate,
        model_directory,
        inputs,
        report_progress,
    )


def _should_train_model(base_recipe: Recipe, options: CalibrationOptions) -> bool:
    """Validate `options` against `base_recipe`, and return whether to train a model."""
    model_option, models_metadata = (
        options.option_requiring_model,
        FinderEnsemble(base_recipe).models_metadata,
    )
    if not 0 <= options.max_false_alarm_rate < math.inf:
        raise ConfigError(
            f"--false-alarms must be a finite number of at least 0, "
            f"not {options.max_false_alarm_rate}."
        )
    if any(
        not (metadata.supervised_classes or isinstance(metadata, ExternalOnnxMetadata))
        for metadata in models_metadata
    ):
        raise ConfigError(
            f"The recipe {base_recipe.name} was already trained on reference frames, so its false "
            "positive rate on them would be underestimated. "
            "Start from the recipe that it was derived from, or omit --recipe."
        )
    if model_option and models_metadata:
        raise ConfigError(
            f"{model_option} trains a model, but the recipe {base_recipe.name} already has one."
        )
    if model_option and options.learn is False:
        raise ConfigError(f"{model_option} cannot be combined with --no-learn.")
    if options.quick and options.weights:
        raise ConfigError("--weights applies to the DINOv2 stage, which --quick skips.")
    uses_default_finders = not (
        models_metadata or base_recipe.finders or base_recipe.method == "paper"
    )
    return bool(model_option) or (uses_default_finders and options.learn is None)


def _build_training_recipe(base_recipe: Recipe, frames: ReferenceFrameSet) -> Recipe:
    """Return a recipe in which `learnt` replaces `adaptive` and `paper`. Other finders are kept."""
    inherited_fields = {
        name: getattr(base_recipe, name)
        for name in ("name", "region", "max_regions", "damage", "grading")
    }
    custom_finders = [
        finder
        for finder in base_recipe.finders or ()
        if finder.name not in {"adaptive", "paper", "learnt"}
    ]
    return Recipe(
        **inherited_fields,
        shrink=base_recipe.shrink
        if "shrink" in base_recipe.model_fields_set
        else choose_shrink(frames),
        finders=(FinderSettings(name="learnt"), *custom_finders) if custom_finders else None,
        # The base recipe's settings are kept for a classifier that may be added later.
        adaptive=AdaptiveSettings() if custom_finders else base_recipe.adaptive,
    )
