"""The output files of a calibration: the recipe, and the model and charts in the same directory."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from millscan.core import resources
from millscan.core.errors import ConfigError
from millscan.learn.calibration.calibrate import CalibrationResult
from millscan.learn.calibration.chart import plot_sensitivity, plot_suspected_defects
from millscan.learn.calibration.reference_frames import ReferenceFrameSet


class CalibrationFiles:
    """The output paths of one calibration, and the writer of its recipe and charts.

    Args:
        recipe_path: The YAML file to create. The other paths are derived from its stem.

    Attributes:
        model_directory: `STEM-usual`, which exists only if a model is trained.
        sensitivity_chart_path: `STEM-sensitivity.png`.
        suspects_chart_path: `STEM-suspects.png`, which exists only if there are suspected defects.

    Raises:
        ConfigError: `recipe_path` has no file name.
    """

    def __init__(self, recipe_path: Path) -> None:
        if not recipe_path.name:
            raise ConfigError(f"--out must be a new YAML file, but {recipe_path} is a directory.")
        self.recipe_path = recipe_path
        self.model_directory, self.sensitivity_chart_path, self.suspects_chart_path = (
            recipe_path.with_name(f"{recipe_path.stem}-{suffix}")
            for suffix in ("usual", "sensitivity.png", "suspects.png")
        )
        self._all_paths = (
            self.model_directory,
            self.sensitivity_chart_path,
            self.suspects_chart_path,
            recipe_path,
        )

    @contextmanager
    def stage_files(self) -> Iterator[CalibrationFiles]:
        """Yield the same paths in a temporary directory, and move the files to these on success.

        Raises:
            ConfigError: An output path exists, or the output directory is not writable.
        """
        if existing_paths := [path for path in reversed(self._all_paths) if path.exists()]:
            raise ConfigError(f"{existing_paths[0]} exists. Choose another --out file.")
        output_directory = self.recipe_path.absolute().parent
        with ExitStack() as stack:
            try:
                output_directory.mkdir(parents=True, exist_ok=True)
                staging_directory = tempfile.TemporaryDirectory(
                    prefix=f".{self.recipe_path.name}-", dir=output_directory
                )
            except OSError as error:
                raise ConfigError(
                    f"Cannot write to {output_directory}: {error.strerror}."
                ) from error
            yield (
                staged_files := CalibrationFiles(
                    Path(stack.enter_context(staging_directory), self.recipe_path.name)
                )
            )
            for staged_path, final_path in zip(
                staged_files._all_paths, self._all_paths, strict=True
            ):
                if staged_path.exists():
                    staged_path.rename(final_path)

    def write_result(
        self, result: CalibrationResult, frames: ReferenceFrameSet, mm_per_px: float | None
    ) -> None:
        """Write the recipe and the charts. The model has already been saved by the calibration.

        Args:
            result: The calibration's result.
            frames: The reference frames, from which the suspected defects are cropped.
            mm_per_px: The scale for the sensitivity chart. None means that it shows pixels.
        """
        plot_sensitivity(
            result.sensitivity, self.sensitivity_chart_path, result.false_alarm_summary, mm_per_px
        )
        if result.suspected_defects:
            plot_suspected_defects(result.suspected_defects, frames, self.suspects_chart_path)
        self.recipe_path.write_text(self._serialize_recipe(result), "utf-8")

    def _serialize_recipe(self, result: CalibrationResult) -> str:
        """Return YAML without defaults. The model path is relative, so both can be moved."""
        recipe = result.recipe
        content = recipe.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
        if recipe.model and (
            recipe.model.parent == resources.MODELS_DIRECTORY
            or recipe.model == self.model_directory
        ):
            content["model"] = recipe.model.name
        content = {"format": recipe.format, "shrink": recipe.shrink} | content
        header = (
            f"# Calibrated on {result.frame_count:,} frames of good metal, where it raises "
            f"{result.threshold_fit.observed_rate:.2f} false alarms a frame.\n"
        )
        return header + yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
