"""The `calibrate` command."""

import signal
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from millscan.cli.run import BitDepthOption, ModelOption, RecipeOption
from millscan.cli.terminal import print_message, show_progress

if TYPE_CHECKING:
    from millscan.learn.calibration.calibrate import CalibrationResult
    from millscan.learn.calibration.files import CalibrationFiles

_MAX_LISTED_SUSPECTS = 3


def run_calibration(
    reference_directory: Annotated[
        Path,
        Argument(
            metavar="CLEAN_DIR",
            help="A directory of defect-free frames. 100 or more are recommended.",
        ),
    ],
    recipe_path: Annotated[
        Path, Option("--out", metavar="RECIPE", help="The recipe to write: a new YAML file.")
    ],
    max_false_alarm_rate: Annotated[
        float,
        Option(
            "--false-alarms",
            min=0,
            max=100,
            help="The maximum mean number of false positives per frame.",
        ),
    ] = 0.5,
    examples_directory: Annotated[
        Path | None,
        Option(
            "--examples",
            metavar="DATA",
            help="Also train on a few real defects: a dataset with boxes or masks, or reviewed "
            "results.",
        ),
    ] = None,
    quick: Annotated[
        bool,
        Option("--quick", help="Skip the DINOv2 stage. This is faster, and needs no download."),
    ] = False,
    weights: Annotated[
        str | None,
        Option(
            "--weights",
            help="The DINOv2-small weights: a .safetensors file or a Hugging Face model name.",
        ),
    ] = None,
    recipe: RecipeOption = None,
    model: ModelOption = None,
    mm_per_px: Annotated[
        float | None,
        Option("--mm-per-px", min=1e-4, help="The pixel size in mm, for the sensitivity chart."),
    ] = None,
    flat_field_path: Annotated[
        Path | None,
        Option("--flat-field", help="The camera's flat-field image, if the site file sets one."),
    ] = None,
    bit_depth: BitDepthOption = None,
    learn: Annotated[
        bool | None,
        Option(
            "--learn/--no-learn",
            help="Train an anomaly model (default), or only fit the recipe's thresholds.",
        ),
    ] = None,
    seed: Annotated[int, Option("--seed", min=0, max=2**31, help="The random seed.")] = 0,
) -> None:
    """Fit a recipe to defect-free frames.

    No labels are needed. Also writes a chart of the new recipe's recall by defect size and
    contrast.
    """
    from millscan.finders.recipes import load_recipe
    from millscan.learn.calibration.files import CalibrationFiles
    from millscan.learn.calibration.plan import CalibrationOptions, calibrate_recipe
    from millscan.learn.calibration.reference_frames import ReferenceFrameSet

    options = CalibrationOptions(
        max_false_alarm_rate, learn, quick, weights, examples_directory, seed
    )
    base_recipe, frames = (
        load_recipe(recipe, model),
        ReferenceFrameSet(reference_directory, bit_depth, flat_field_path),
    )
    files = CalibrationFiles(recipe_path)
    # SIGTERM raises KeyboardInterrupt, so that the staged files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with files.stage_files() as staged_files, show_progress("Reading") as report_progress:
        print_notice = partial(print_message, to_stderr=True)
        result = calibrate_recipe(
            frames,
            base_recipe,
            staged_files.model_directory,
            options,
            report_progress,
            print_notice,
        )
        staged_files.write_result(result, frames, mm_per_px)
    for line in frames.problems.format_lines():
        print_message(line, to_stderr=True)
    for line in _format_calibration_lines(result, files, max_false_alarm_rate):
        print_message(line)


def _format_calibration_lines(
    result: CalibrationResult, files: CalibrationFiles, max_false_alarm_rate: float
) -> Iterator[str]:
    """Yield the console summary: false positives, recall, suspects, speed and output files."""
    from millscan.learn.calibration.defect_injection import (
        MIN_ACCEPTABLE_RECALL,
        MIN_SCORED_CONTRAST,
        compute_injection_recall,
    )
    from millscan.learn.calibration.thresholds import CONFIDENCE_LEVEL

    fit = result.threshold_fit
    yield f"Measured     {result.false_alarm_summary}"
    if fit.rate_upper_bound is not None:
        yield (
            f"Expected     {fit.expected_rate:.2f} on similar unseen frames, "
            f"and with {CONFIDENCE_LEVEL:.0%} confidence at most {fit.rate_upper_bound:.2f}"
        )
    if fit.rate_upper_bound is None or fit.rate_upper_bound > max_false_alarm_rate:
        yield (
            f"There are too few frames to confirm --false-alarms {max_false_alarm_rate:g}. "
            "Calibrate on more frames."
        )
    if (recall := compute_injection_recall(result.sensitivity)) is not None:
        yield (
            f"Recall       {recall:.0%} of the synthetic defects with a contrast of "
            f"{MIN_SCORED_CONTRAST:.0%} or more"
        )
        if recall < MIN_ACCEPTABLE_RECALL:
            yield (
                "The defect-free frames have marks as strong as defects, so the recipe will miss "
                "many real defects."
            )
            yield "Calibrate each product separately, raise --false-alarms, or add --examples."
    if result.suspected_defects:
        frame_names = ", ".join(
            suspect.frame_name for suspect in result.suspected_defects[:_MAX_LISTED_SUSPECTS]
        )
        yield f"Suspects     The strongest detections on the good frames are in {frame_names}"
        yield (
            f"Review {files.suspects_chart_path}. Remove any frame with a real defect, "
            "and calibrate again."
        )
    if result.excluded_frame_count:
        yield (
            f"The first {result.excluded_frame_count:,} suspects were treated as real defects, and "
            "not counted as false positives. If they are defect-free, add more frames like them."
        )
    yield (
        f"Speed        {result.frames_per_second:,.1f} frames a second on this machine, "
        "in one process on the CPU"
    )
    if files.model_directory.exists():
        yield f"Model        {files.model_directory.name}. Keep it in the recipe's directory"
    yield f"Sensitivity  {files.sensitivity_chart_path}"
    yield f"Use it with: millscan run INPUT --out DIR --recipe {files.recipe_path}"
