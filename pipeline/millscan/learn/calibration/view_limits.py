"""Fitting of the image quality limits and the gross damage threshold to defect-free frames."""

from collections.abc import Callable
from contextlib import suppress

import cv2
import numpy as np

from millscan.config.recipe import DamageSettings, Recipe, ViewSettings
from millscan.core.arrays import FloatArray
from millscan.core.errors import UnreadableError
from millscan.core.finds import Finds
from millscan.finders.damage import find_damage
from millscan.images.region import find_region
from millscan.images.scale import shrink_image
from millscan.images.tile_statistics import TileStatistics, measure_tiles
from millscan.learn.calibration.reference_frames import ReferenceFrameSet
from millscan.learn.calibration.thresholds import (
    FalseAlarmTable,
    ThresholdFit,
    fit_thresholds,
    round_threshold_up,
)

_DAMAGE_RATE_FRACTION = 0.1  # of the allowed false positive rate
_DAMAGE_MARGIN_FACTOR = 1.3  # times the highest damage strength on the reference frames
# Each tile feature's limit is at most these fractions of its median and of its minimum.
_MEDIAN_FRACTIONS = np.array([0.6, 1 / 7, 1 / 10, 1 / 7])
_MINIMUM_FRACTIONS = np.array([0.8, 0.5, 0.5, 0.5])
_OUTLIER_FRAME_FRACTION = 0.01  # of the reference frames, which may themselves have a view fault
# A texture limit is at least this many frame-to-frame deviations below the median, on a log scale.
_DEVIATION_FACTOR = 5


def fit_view_and_damage_limits(
    frames: ReferenceFrameSet,
    base_recipe: Recipe,
    max_false_alarm_rate: float,
    report_progress: Callable[[float], None],
    *,
    has_learnt_finder: bool = False,
) -> tuple[Recipe, ThresholdFit]:
    """Fit a recipe's `view` and `damage` settings.

    Args:
        frames: The defect-free frames.
        base_recipe: The recipe to update.
        max_false_alarm_rate: The allowed mean number of false positives per frame for the whole
            recipe, of which damage detection is given a fraction.
        report_progress: Called with the completed fraction.
        has_learnt_finder: Whether the recipe uses the `learnt` finder. If so, damage detection also
            covers the metal's outline, and its threshold is set well above the reference frames,
            which leaves the false positive budget to the more accurate finder.

    Returns:
        The updated recipe, and the damage threshold with its false positive rates.
    """
    unfitted_recipe = base_recipe.model_copy(
        update={"damage": DamageSettings(enabled=base_recipe.damage.enabled)}
    )
    median_features, min_features, frame_strengths = [], [], []
    for frame_number, page in enumerate(frames.usable_pages, 1):
        with suppress(UnreadableError):  # `collect_false_alarms` or `screen_frames` reports it
            image = shrink_image(frames.read_frame(page), base_recipe.shrink)
            region = find_region(image, base_recipe.region)
            tiles = measure_tiles(image, region, base_recipe.region)
            if region.metal_fraction and not tiles.fault_masks:
                damage_finds = find_damage(
                    image, region, tiles, unfitted_recipe, Finds.of([]).xyxy, has_learnt_finder
                )
                frame_strengths.append((damage_finds or Finds.of([])).strength[:, None])
            if tiles.metal_mask.any() and not tiles.fault_masks:
                median_features.append(np.median(tiles.features[:, tiles.metal_mask], axis=1))
                min_features.append(_compute_min_features(tiles))
        report_progress(frame_number / len(frames.usable_pages))
    recipe_updates: dict[str, object] = {"view": None}
    if median_features:
        feature_limits = np.minimum(
            _MEDIAN_FRACTIONS * np.median(median_features, axis=0),
            _MINIMUM_FRACTIONS
            * np.quantile(min_features, _OUTLIER_FRAME_FRACTION, axis=0, method="lower"),
        )
        feature_limits[1:] = np.minimum(feature_limits, _compute_variation_limits(min_features))[1:]
        view_limits = [
            round(feature_limits[0], 1),
            *np.sqrt(feature_limits[1:]).clip(max=1).round(5),
        ]
        recipe_updates["view"] = ViewSettings(
            **dict(zip(ViewSettings.model_fields, view_limits, strict=True))
        )
    damage_fit = ThresholdFit({}, 0, 0, 0)
    if frame_strengths:
        false_alarms = FalseAlarmTable.from_frame_strengths(
            {"damage": 1}, [strengths.astype(float) for strengths in frame_strengths]
        )
        damage_fit = (
            _fit_threshold_with_margin(false_alarms)
            if has_learnt_finder
            else fit_thresholds(false_alarms, _DAMAGE_RATE_FRACTION * max_false_alarm_rate)
        )
        min_strength = round_threshold_up(damage_fit.thresholds["damage"])
        recipe_updates["damage"] = DamageSettings(
            enabled=base_recipe.damage.enabled, min_strength=min_strength
        )
    return base_recipe.model_copy(update=recipe_updates), damage_fit


def _fit_threshold_with_margin(false_alarms: FalseAlarmTable) -> ThresholdFit:
    """Return a damage threshold with a margin above every false positive.

    The expected rate is a leave-one-out estimate: it counts the worst frame, if that would reach
    the threshold fitted to the other frames.
    """
    strengths = false_alarms.strengths[:, 0]
    worst_frame_index = false_alarms.frame_indices[strengths.argmax()] if len(strengths) else -1
    leave_one_out_threshold = max(
        _DAMAGE_MARGIN_FACTOR
        * strengths[false_alarms.frame_indices != worst_frame_index].max(initial=0),
        1,
    )
    expected_rate = float((strengths >= leave_one_out_threshold).any()) / (
        false_alarms.frame_count + 1
    )
    return ThresholdFit(
        {"damage": max(_DAMAGE_MARGIN_FACTOR * strengths.max(initial=0), 1)},
        0,
        expected_rate,
        expected_rate,
    )


def _compute_variation_limits(min_features: list[FloatArray]) -> FloatArray:
    """Return the (4,) lowest features to expect, given how the frames' `min_features` vary.

    If the reference surfaces differ widely, later good ones will be smoother than any of them. The
    deviation is estimated from the deciles, so a few frames with a view fault do not affect it.
    """
    low, median, high = np.quantile(np.log(np.add(min_features, 1e-7)), [0.1, 0.5, 0.9], axis=0)
    return np.asarray(np.exp(median - _DEVIATION_FACTOR * (high - low) / 2.56), np.float32)


def _compute_min_features(tiles: TileStatistics) -> FloatArray:
    """Return each feature's minimum over adjacent tile pairs: one tile is never a view fault."""
    features = np.where(tiles.metal_mask, tiles.features, np.inf).astype(np.float32)
    pair_minima = [
        np.min([cv2.dilate(feature, np.ones(shape, np.uint8)) for shape in ((1, 2), (2, 1))])
        for feature in features
    ]
    return np.where(np.isinf(pair_minima), features.min(axis=(1, 2)), pair_minima)
