"""Calibration of a recipe's thresholds on defect-free frames, and evaluation of the result."""

import math
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

from millscan.config.recipe import DamageSettings, Recipe
from millscan.core.errors import UnreadableError
from millscan.core.finds import Finds
from millscan.core.page import ImagePage
from millscan.core.status import FrameStatus
from millscan.engine.inspector import Inspector
from millscan.finders.base import Finder
from millscan.finders.ensemble import FinderEnsemble
from millscan.learn.calibration.defect_injection import (
    DEFAULT_TRIAL_COUNT,
    SensitivityTrials,
    measure_sensitivity,
)
from millscan.learn.calibration.reference_frames import ReferenceFrameSet
from millscan.learn.calibration.thresholds import (
    FalseAlarmTable,
    ThresholdFit,
    fit_thresholds,
    round_threshold_up,
)
from millscan.learn.calibration.view_limits import fit_view_and_damage_limits

_MAX_INJECTION_FRAME_COUNT, _MAX_TIMED_FRAME_COUNT = 100, 10


@dataclass(frozen=True, slots=True)
class SuspectedDefect:
    """A detection on a frame that was supplied as defect-free.

    Attributes:
        page: The frame.
        box: (x0, y0, x1, y1) in source pixels.
        strength: The detection's anomaly score.
    """

    page: ImagePage
    box: tuple[int, ...]
    strength: float

    @property
    def frame_name(self) -> str:
        """The frame's file name, followed by its page index unless that is 0."""
        return Path(self.page.path).name + f", page {self.page.index}" * bool(self.page.index)


@dataclass(frozen=True, slots=True)
class CalibrationResult:
    """A calibrated recipe, with its measurements on the reference frames.

    Attributes:
        recipe: The calibrated recipe.
        threshold_fit: The thresholds and their false positive rates.
        frame_count: The number of usable reference frames.
        sensitivity: The outcomes of the synthetic defect trials.
        frames_per_second: The inspection throughput in this process.
        suspected_defects: The strongest detections on the reference frames, strongest first.
        excluded_frame_count: The number of leading `suspected_defects` that were treated as real
            defects, and whose frames were excluded from `threshold_fit`.
    """

    recipe: Recipe
    threshold_fit: ThresholdFit
    frame_count: int
    sensitivity: SensitivityTrials
    frames_per_second: float
    suspected_defects: Sequence[SuspectedDefect] = ()
    excluded_frame_count: int = 0

    @property
    def false_alarm_summary(self) -> str:
        """The observed false positive rate and the frame count, formatted for display."""
        return (
            f"{self.threshold_fit.observed_rate:.2f} false positives per frame "
            f"on {self.frame_count:,} frames"
        )


def calibrate_thresholds(
    frames: ReferenceFrameSet,
    base_recipe: Recipe,
    max_false_alarm_rate: float,
    report_progress: Callable[[str, float], None] = lambda *_: None,
) -> CalibrationResult:
    """Fit a recipe's thresholds to a false positive rate, without training a model.

    Args:
        frames: The defect-free frames. Unusable ones are removed from `frames.usable_pages`.
        base_recipe: The recipe whose thresholds are replaced.
        max_false_alarm_rate: The allowed mean number of false positives per frame.
        report_progress: Called with the name of the current step and its completed fraction.

    Raises:
        ConfigError: No frame is usable, or the recipe's method has fixed thresholds.
    """
    tunable_finders = [
        finder for finder in FinderEnsemble(base_recipe).finders if finder.get_min_thresholds()
    ]
    recipe, damage_fit = fit_view_and_damage_limits(
        frames,
        base_recipe,
        max_false_alarm_rate,
        partial(report_progress, "Measuring image quality"),
    )
    fits, max_false_alarm_rate = (
        [damage_fit],
        max(max_false_alarm_rate - (damage_fit.rate_upper_bound or 0), 0),
    )
    # Fit in ensemble order, because each finder reports only what the preceding ones did not.
    for finder in tunable_finders:
        false_alarms = collect_false_alarms(
            frames, recipe, finder, partial(report_progress, "Reading")
        )
        fits.append(fit_thresholds(false_alarms, max_false_alarm_rate / len(tunable_finders)))
        thresholds = {
            name: round_threshold_up(value) for name, value in fits[-1].thresholds.items()
        }
        recipe = finder.apply_thresholds(recipe, thresholds)
    return evaluate_calibrated_recipe(frames, recipe, reduce(operator.add, fits), report_progress)


def evaluate_calibrated_recipe(
    frames: ReferenceFrameSet,
    recipe: Recipe,
    threshold_fit: ThresholdFit,
    report_progress: Callable[[str, float], None],
    trial_count: int = DEFAULT_TRIAL_COUNT,
) -> CalibrationResult:
    """Measure a calibrated recipe's sensitivity and throughput.

    Args:
        frames: The frames that the recipe was calibrated on.
        recipe: The calibrated recipe.
        threshold_fit: The recipe's fit, which is copied to the result.
        report_progress: Called with the name of the current step and its completed fraction.
        trial_count: The number of trials for each synthetic defect.
    """
    pages, inspector = frames.usable_pages, Inspector(recipe)
    frame_loaders = [
        partial(frames.read_frame, page)
        for page in pages[:: math.ceil(len(pages) / _MAX_INJECTION_FRAME_COUNT)]
    ]
    sensitivity = measure_sensitivity(
        inspector,
        frame_loaders,
        partial(report_progress, "Injecting synthetic defects"),
        trial_count,
    )
    start_time, timed_loaders = (
        time.perf_counter(),
        frame_loaders[:: math.ceil(len(frame_loaders) / _MAX_TIMED_FRAME_COUNT)],
    )
    for load_frame in timed_loaders:
        inspector.inspect(load_frame())
    return CalibrationResult(
        recipe,
        threshold_fit,
        len(pages),
        sensitivity,
        len(timed_loaders) / (time.perf_counter() - start_time),
    )


def collect_false_alarms(
    frames: ReferenceFrameSet,
    base_recipe: Recipe,
    finder: Finder,
    report_progress: Callable[[float], None],
) -> FalseAlarmTable:
    """Run a finder at its minimum thresholds, and return the strengths of its false positives.

    Args:
        frames: The defect-free frames. Unusable ones are removed from `frames.usable_pages`.
        base_recipe: The recipe that contains `finder`.
        finder: The finder whose thresholds are being calibrated.
        report_progress: Called with the completed fraction.

    Raises:
        ConfigError: No frame is usable.
    """
    overrides = {"view": None, "damage": DamageSettings(enabled=False)}  # both are already fitted
    min_thresholds, strengths_by_page = finder.get_min_thresholds(), {}
    inspector = Inspector(
        finder.apply_thresholds(base_recipe, min_thresholds).model_copy(update=overrides)
    )
    for frame_number, page in enumerate(frames.usable_pages, 1):
        try:
            frame = inspector.inspect_to_frame(frames.read_frame(page))
        except UnreadableError as error:
            frames.problems.add("Unreadable images, excluded", f"{Path(page.path).name} ({error})")
            continue
        if frame.status is FrameStatus.INSPECTED:
            finds = frame.finds or Finds.of([])
            strengths_by_page[page] = finder.get_threshold_scores(finds)[~finds.dismissed].astype(
                float
            )
        else:
            frames.problems.add(
                f"Frames with status {frame.status}, excluded", Path(page.path).name
            )
        report_progress(frame_number / len(frames.usable_pages))
    frames.set_usable_pages(list(strengths_by_page))
    return FalseAlarmTable.from_frame_strengths(min_thresholds, list(strengths_by_page.values()))
