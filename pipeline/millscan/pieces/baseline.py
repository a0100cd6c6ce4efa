"""A camera's baseline for one product, and detection of the tiles that deviate from it.

A frame is compared with the first frames of its own piece, and with earlier pieces. The earliest
pieces stay in the baseline, so that it cannot drift with a slow fade. A piece with a view fault
never updates the baseline. What is independent of the product is in `sensor_baseline`.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from millscan.core.arrays import FloatArray, StoredArray, jit_compile, to_read_only
from millscan.core.finds import BoolArray
from millscan.core.status import FrameStatus
from millscan.images.spans import RowSpan
from millscan.images.tile_statistics import (
    FEATURE_FINE_DETAIL,
    FEATURE_LEVEL,
    FEATURE_TEXTURE,
    FEATURE_TEXTURE_Y,
    TileStatistics,
    compute_column_features,
    compute_nan_quantile,
)
from millscan.images.view_faults import ViewLimits
from millscan.pieces.darkness import MIN_BELT_LEVEL
from millscan.pieces.sensor_baseline import MIN_SHARPNESS_RATIO, is_below_stable_sharpness

_FIRST_PIECE_COUNT, _RECENT_PIECE_COUNT, _FIRST_FRAME_COUNT, _HASHED_FRAME_COUNT = 9, 16, 3, 3
_UPDATE_INTERVAL_PIECES = 4  # applies once `_RECENT_PIECE_COUNT` pieces have been sampled
_MIN_METAL_TILE_COUNT = 8  # for a frame to be sampled
_MIN_CLEAN_TILE_COUNT = 4  # for a frame's sample to exclude its detections

# The permitted decrease of each tile feature, as a log ratio: within one piece, between pieces that
# have all been similar, and while there are too few pieces to estimate their variation.
_MAX_LOG_DROP_WITHIN_PIECE = np.log([1 / 0.55, 10, 14, 10])
_MAX_LOG_DROP_BETWEEN_PIECES = np.log([1 / 0.6, 7, 10, 7])
_MAX_LOG_DROP_INITIAL = np.log([1 / 0.35, 50, 200, 50])
# Between pieces, this multiple of the piece-to-piece deviation is permitted, if that is larger.
_DEVIATION_FACTOR = 5
# The cap on a baseline variance that is estimated from only one or two pieces.
_MAX_INITIAL_LOG_VARIANCE = math.log(0.05**2)
# The permitted increase of the variance, as a log ratio.
_MAX_LOG_RISE_WITHIN_PIECE, _MAX_LOG_RISE_BETWEEN_PIECES = math.log(8), math.log(3)
_MIN_LEVEL_STEP_RATIO = 1.25  # between tile rows; too large to be lamp drift
_MAX_STABLE_LOG_LEVEL_RANGE = 0.3  # over the recent pieces
_MAX_FOG_TEXTURE = 0.02  # the relative deviation visible through fog that hides the metal's edges
_MIN_INSET_FRACTION, _LARGE_INSET_FRACTION = 0.08, 0.2  # of the frame width, for a metal edge


@dataclass(slots=True)
class BaselineSample:
    """Summary statistics of one frame, which may also represent its piece.

    Attributes:
        column_log_features: (4, columns) log of each feature per tile column. NaN off the metal.
        median_log_features: (4,) median of `column_log_features` over the columns.
        edge_sharpness: As in `TileStatistics`.
        metal_edge_fractions: The metal's left and right edges, as fractions of the frame width.
        belt_levels: As in `RowSpan`.
        is_backlit: As in `TileStatistics`.
    """

    column_log_features: StoredArray
    median_log_features: StoredArray
    edge_sharpness: float
    metal_edge_fractions: tuple[float, float]
    belt_levels: tuple[int, int]
    is_backlit: bool


@dataclass(slots=True)
class BaselineState:
    """The persistent state of a `CameraBaseline`.

    Attributes:
        first_piece_samples: One sample for each of the earliest fault-free pieces.
        recent_piece_samples: A sliding window of samples from fault-free pieces.
        first_frame_samples: Samples of the current piece's first frames.
        fault_free_piece_count: The number of pieces so far without a view fault.
        has_fault: Whether the current piece has a view fault.
        recent_tile_hashes: The tile hashes of the latest frames, to detect a frozen image.
        is_new_piece: Whether the next frame is the first of its piece.
        reference_row_levels: (2, columns) levels of the last two tile rows without a level step.
        shrink: The recipe's `shrink` when the samples were taken. 0 if it is unknown.
    """

    first_piece_samples: list[BaselineSample] = field(default_factory=list)
    recent_piece_samples: list[BaselineSample] = field(default_factory=list)
    first_frame_samples: list[BaselineSample] = field(default_factory=list)
    fault_free_piece_count: int = 0
    has_fault: bool = False
    recent_tile_hashes: list[StoredArray] = field(default_factory=list)
    is_new_piece: bool = True
    reference_row_levels: StoredArray | None = None
    shrink: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class _Thresholds:
    """The lower limits on tile features, and the upper limit on a frame's log variance."""

    limits: ViewLimits
    max_log_variance: float


class CameraBaseline:
    """A detector of view faults that compares one camera's frames with its earlier ones.

    Args:
        state: The persistent state, which is updated in place.
        shrink: The recipe's `shrink`. Samples that were taken at another one are discarded.
        is_calibrated: Whether the recipe's level and texture limits replace those derived from
            earlier pieces.
        is_width_known: Whether an expected piece width is configured. If so, a narrow piece on a
            black background is not reported as a lamp failure.
    """

    def __init__(
        self, state: BaselineState, shrink: int, *, is_calibrated: bool, is_width_known: bool
    ) -> None:
        self._shrink = shrink
        self._state, self._is_calibrated, self._is_width_known = (
            state,
            is_calibrated,
            is_width_known,
        )
        self._piece_thresholds = self._compute_piece_thresholds()
        self._frame_thresholds: _Thresholds | None = None
        self._frame_sample_count = 0  # the number of frames behind `_frame_thresholds`

    def reset_baseline(self) -> None:
        """Discard all samples, so that the following frames define a new baseline."""
        state = self._state
        state.first_piece_samples, state.recent_piece_samples, state.first_frame_samples = (
            [], [], [],
        )  # fmt: skip
        (
            state.reference_row_levels, state.has_fault,
            self._piece_thresholds, self._frame_thresholds,
        ) = None, False, None, None  # fmt: skip

    def discard_piece(self) -> None:
        """Discard the current piece's samples and hashes, before its frames are reinspected."""
        self.record_fault()
        self.finalize_piece()
        self._state.recent_tile_hashes = []

    def finalize_piece(self) -> None:
        """End the current piece, and add it to the baseline unless it had a view fault.

        Once the window of recent pieces is full, only every fourth fault-free piece is added.
        """
        state = self._state
        is_fault_free = bool(state.first_frame_samples) and not state.has_fault
        state.fault_free_piece_count += is_fault_free
        if is_fault_free and (
            len(state.recent_piece_samples) < _RECENT_PIECE_COUNT
            or state.fault_free_piece_count % _UPDATE_INTERVAL_PIECES == 0
        ):
            sorted_samples = sorted(
                state.first_frame_samples,
                key=lambda sample: sample.median_log_features[FEATURE_TEXTURE],
            )
            sample = sorted_samples[(len(sorted_samples) - 1) // 2]
            state.first_piece_samples = [*state.first_piece_samples, sample][:_FIRST_PIECE_COUNT]
            state.recent_piece_samples = [*state.recent_piece_samples, sample][
                -_RECENT_PIECE_COUNT:
            ]
            self._piece_thresholds = self._compute_piece_thresholds()
        state.first_frame_samples, state.reference_row_levels, self._frame_thresholds = (
            [], None, None,
        )  # fmt: skip
        state.has_fault, state.is_new_piece, state.recent_tile_hashes = (
            False,
            True,
            state.recent_tile_hashes[-1:],
        )

    def detect_suspect_tiles(
        self, tiles: TileStatistics, defect_mask: BoolArray, metal_span: RowSpan, frame_width: int
    ) -> list[dict[FrameStatus, BoolArray]]:
        """Compare the camera's next frame with the baseline, and update the state with it.

        The caller must call `record_fault` if any suspect tile is confirmed as a view fault.

        Args:
            tiles: The frame's tile statistics. Frames must be passed in order.
            defect_mask: (rows, columns) mask of the tiles that contain detections.
            metal_span: The frame's longest span of metal.
            frame_width: In source pixels.

        Returns:
            For each check, (rows, columns) masks of the suspect tiles by frame status.
        """
        state = self._state
        if state.shrink not in {0, self._shrink}:
            self.reset_baseline()  # the texture is not comparable at another resolution
        state.shrink = self._shrink
        self._set_column_count(tiles.metal_mask.shape[1])
        suspect_masks = [
            {
                FrameStatus.FROZEN: self._detect_frozen_tiles(tiles),
                FrameStatus.CHANGED: self._detect_level_steps(tiles, defect_mask),
            }
        ]
        has_enough_metal = np.count_nonzero(tiles.metal_mask) >= _MIN_METAL_TILE_COUNT
        needs_sample = len(state.first_frame_samples) < _FIRST_FRAME_COUNT
        sample = (
            _create_sample(tiles, defect_mask, metal_span, frame_width)
            if has_enough_metal and needs_sample
            else None
        )
        if len(state.first_frame_samples) > self._frame_sample_count or (
            sample and not self._frame_thresholds
        ):
            self._frame_thresholds = _compute_frame_thresholds(
                state.first_frame_samples or ([sample] if sample else [])
            )
            self._frame_sample_count = max(len(state.first_frame_samples), 1)
        suspect_masks += self.compare_with_earlier_pieces(tiles, metal_span, frame_width)
        if self._frame_thresholds:
            suspect_masks.append(self._frame_thresholds.limits.compute_fault_masks(tiles))
        if (
            len(state.first_frame_samples) > 1
            and tiles.edge_sharpness
            and _has_blurred_edges(tiles, state.first_frame_samples)
        ):
            suspect_masks.append({FrameStatus.BLURRED: tiles.metal_mask})
        if sample:
            state.first_frame_samples.append(sample)
        return suspect_masks

    def compare_with_earlier_pieces(
        self, tiles: TileStatistics, metal_span: RowSpan, frame_width: int
    ) -> list[dict[FrameStatus, BoolArray]]:
        """Compare a frame with earlier pieces only, without updating the state.

        Args:
            tiles: The tile statistics of the frame, which may have arrived out of order.
            metal_span: The frame's longest span of metal.
            frame_width: In source pixels.

        Returns:
            Masks as from `detect_suspect_tiles`. Empty without a baseline for this resolution.
        """
        piece_samples = self._state.recent_piece_samples
        if not self._piece_thresholds or self._state.shrink not in {0, self._shrink}:
            return []
        limits = self._piece_thresholds.limits
        if limits.min_features.shape[1] != tiles.metal_mask.shape[1]:
            limits = ViewLimits(limits.min_features.min(axis=1, keepdims=True))
        suspect_masks = [] if self._is_calibrated else [limits.compute_fault_masks(tiles)]
        if _has_blurred_edges(tiles, self._state.first_piece_samples):
            suspect_masks.append({FrameStatus.BLURRED: tiles.metal_mask})
        if metal_span.left or metal_span.right < frame_width:
            suspect_masks += _detect_obscured_sides(
                tiles, metal_span, frame_width, piece_samples, is_width_known=self._is_width_known
            )
        return suspect_masks

    def has_excess_variance(self, tiles: TileStatistics) -> bool:
        """Return whether the median variance of `tiles` exceeds the baseline's upper limit.

        This detects a frame-filling pattern such as chatter, which a finder treats as texture.
        """
        variance = (
            tiles.median_features[FEATURE_FINE_DETAIL] + tiles.median_features[FEATURE_TEXTURE]
        )
        return any(
            thresholds and variance > math.exp(thresholds.max_log_variance)
            for thresholds in (self._piece_thresholds, self._frame_thresholds)
        )

    def record_fault(self) -> None:
        """Exclude the current piece from the baseline."""
        self._state.has_fault = True

    def _set_column_count(self, column_count: int) -> None:
        """Adapt the samples to a new frame width. Only their column profiles are lost."""
        state = self._state
        row_levels = state.reference_row_levels
        if row_levels is not None and row_levels.shape[1] != column_count:
            state.reference_row_levels = None
        samples = state.first_frame_samples or state.first_piece_samples
        if samples and samples[0].column_log_features.shape[1] != column_count:
            state.first_piece_samples, state.recent_piece_samples, state.first_frame_samples = (
                [_flatten_column_profile(sample, column_count) for sample in old_samples]
                for old_samples in (
                    state.first_piece_samples,
                    state.recent_piece_samples,
                    state.first_frame_samples,
                )
            )
            self._piece_thresholds = self._compute_piece_thresholds()
            self._frame_thresholds, self._frame_sample_count = None, 0

    def _detect_frozen_tiles(self, tiles: TileStatistics) -> BoolArray:
        """Return the mask of metal tiles identical to a recent frame's, and store the hashes."""
        state, frozen_mask = self._state, np.zeros_like(tiles.metal_mask)
        for previous_hashes in state.recent_tile_hashes:
            if previous_hashes.shape == frozen_mask.shape:
                frozen_mask |= previous_hashes == tiles.hashes
        frozen_mask &= tiles.metal_mask & (tiles.hashes != 0)
        # Between pieces, a still-image camera may repeat part of the scene, but not all of it.
        if state.is_new_piece:
            frozen_mask &= np.count_nonzero(frozen_mask) > 0.9 * np.count_nonzero(tiles.metal_mask)
            state.recent_tile_hashes, state.is_new_piece = [], False
        state.recent_tile_hashes = [*state.recent_tile_hashes, tiles.hashes][-_HASHED_FRAME_COUNT:]
        return frozen_mask

    def _detect_level_steps(self, tiles: TileStatistics, defect_mask: BoolArray) -> BoolArray:
        """Return the mask of tile rows from a level step across the metal until its reversal."""
        state, step_mask = self._state, np.zeros_like(tiles.metal_mask)
        if state.reference_row_levels is None:
            state.reference_row_levels = np.zeros((2, tiles.metal_mask.shape[1]), np.float32)
        clean_mask = to_read_only(tiles.metal_mask & ~defect_mask)
        _fill_step_mask(
            to_read_only(tiles.features[FEATURE_LEVEL]),
            clean_mask,
            tiles.metal_mask.sum(axis=1),
            state.reference_row_levels,
            step_mask,
        )
        return step_mask

    def _compute_piece_thresholds(self) -> _Thresholds | None:
        """Return the thresholds derived from earlier pieces, or None if there are none."""
        first_samples, recent_samples = (
            self._state.first_piece_samples,
            self._state.recent_piece_samples,
        )
        if not first_samples:
            return None
        first_features, recent_features = (
            np.array([sample.median_log_features for sample in samples])
            for samples in (first_samples, recent_samples)
        )
        baseline = np.maximum(
            compute_nan_quantile(first_features, 0.5), compute_nan_quantile(recent_features, 0.25)
        )
        if len(recent_samples) < 3:
            baseline[FEATURE_FINE_DETAIL:] = np.minimum(
                baseline[FEATURE_FINE_DETAIL:], _MAX_INITIAL_LOG_VARIANCE
            )
            return _compute_thresholds(
                recent_samples, baseline, _MAX_LOG_DROP_INITIAL, max_log_rise=math.inf
            )
        # Successive differences keep drift out of the deviation. One outlier piece produces two
        # large differences, to which the median is robust.
        differences = np.abs(
            np.vstack([np.diff(first_features, axis=0), np.diff(recent_features, axis=0)])
        )
        deviation = np.minimum(
            np.sqrt(np.mean(differences**2, axis=0) / 2), 2 * np.median(differences, axis=0)
        )
        tolerance = (_DEVIATION_FACTOR + 30 / len(recent_samples) ** 1.5) * deviation
        max_log_drop = np.maximum(_MAX_LOG_DROP_BETWEEN_PIECES, tolerance)
        max_log_drop[FEATURE_LEVEL] = min(
            max_log_drop[FEATURE_LEVEL],
            max(_MAX_LOG_DROP_INITIAL[FEATURE_LEVEL], 4 * deviation[FEATURE_LEVEL]),
        )
        return _compute_thresholds(
            recent_samples,
            baseline,
            max_log_drop,
            max_log_rise=max(
                _MAX_LOG_RISE_BETWEEN_PIECES,
                1.2 * max(tolerance[FEATURE_FINE_DETAIL], tolerance[FEATURE_TEXTURE]),
            ),
        )


def _create_sample(
    tiles: TileStatistics, defect_mask: BoolArray, metal_span: RowSpan, frame_width: int
) -> BaselineSample:
    """Summarize a frame. The tiles in `defect_mask` do not raise its texture.

    A large defect is far rougher than good metal, which would otherwise appear blurred beside it.
    """
    column_features, clean_mask = compute_column_features(tiles), tiles.metal_mask & ~defect_mask
    if defect_mask.any() and np.count_nonzero(clean_mask) >= _MIN_CLEAN_TILE_COUNT:
        clean_features = compute_column_features(replace(tiles, metal_mask=clean_mask))
        max_features = np.where(
            np.isnan(clean_features),
            np.fmax.reduce(clean_features, axis=1, keepdims=True),
            clean_features,
        )
        column_features[FEATURE_FINE_DETAIL:] = np.minimum(column_features, max_features)[
            FEATURE_FINE_DETAIL:
        ]
    column_log_features = np.log(column_features + np.float32(1e-7))
    edge_fractions = (metal_span.left / frame_width, metal_span.right / frame_width)
    median_log_features = compute_nan_quantile(column_log_features.T, 0.5)
    return BaselineSample(
        column_log_features,
        median_log_features,
        tiles.edge_sharpness,
        edge_fractions,
        metal_span.belt_levels,
        tiles.is_backlit,
    )


def _flatten_column_profile(sample: BaselineSample, column_count: int) -> BaselineSample:
    """Return `sample` with `column_count` columns, which all have its lowest features."""
    minima = np.fmin.reduce(sample.column_log_features, axis=1, keepdims=True)
    return replace(sample, column_log_features=minima.repeat(column_count, axis=1))


def _compute_frame_thresholds(samples: list[BaselineSample]) -> _Thresholds:
    """Return the thresholds derived from `samples` of the current piece's first frames."""
    baseline = np.sort([sample.median_log_features for sample in samples], axis=0)[
        (len(samples) - 1) // 2
    ]
    return _compute_thresholds(
        samples, baseline, _MAX_LOG_DROP_WITHIN_PIECE, max_log_rise=_MAX_LOG_RISE_WITHIN_PIECE
    )


def _compute_thresholds(
    samples: list[BaselineSample],
    baseline: FloatArray,
    max_log_drop: FloatArray,
    *,
    max_log_rise: float,
) -> _Thresholds:
    """Return per-column thresholds around the (4,) log features in `baseline`.

    A tile column that is darker or smoother than the rest in `samples` gets lower limits.
    """
    profiles = [
        sample.column_log_features - sample.median_log_features[:, None] for sample in samples
    ]
    profile = compute_nan_quantile(np.array(profiles), 0.15) if len(samples) > 1 else profiles[0]
    profile_minimum = np.fmin.reduce(profile, axis=1, keepdims=True)
    profile = np.minimum(np.where(np.isnan(profile), profile_minimum, profile), 0)
    min_features = np.exp((baseline - max_log_drop)[:, None] + profile).astype(np.float32)
    return _Thresholds(
        ViewLimits(min_features),
        float(np.logaddexp(baseline[FEATURE_FINE_DETAIL], baseline[FEATURE_TEXTURE]))
        + max_log_rise,
    )


@jit_compile
def _fill_step_mask(
    levels: FloatArray,
    clean_mask: BoolArray,
    metal_tile_counts: Any,
    reference_levels: FloatArray,
    step_mask: BoolArray,
) -> None:
    """Flag each tile row in which three quarters of the columns stepped up, or stepped down.

    Args:
        levels: (rows, columns) mean gray level of each tile.
        clean_mask: (rows, columns) mask of the metal tiles without detections.
        metal_tile_counts: (rows,) number of metal tiles, including those with detections.
        reference_levels: (2, columns) levels of the last two rows without a step, 0 off the metal.
            Updated in place. It has two rows because a step inside a tile spreads over two.
        step_mask: (rows, columns) output array.
    """
    for row in range(len(levels)):
        column_count = rise_count = drop_count = 0
        for column in range(levels.shape[1]):
            if clean_mask[row, column] and reference_levels[0, column]:
                ratio = (levels[row, column] + 1) / reference_levels[0, column]
                column_count, rise_count, drop_count = (
                    column_count + 1,
                    rise_count + (ratio > _MIN_LEVEL_STEP_RATIO),
                    drop_count + (ratio < 1 / _MIN_LEVEL_STEP_RATIO),
                )
        is_step = max(rise_count, drop_count) >= max(
            0.75 * column_count, 0.5 * metal_tile_counts[row], 3
        )
        for column in range(levels.shape[1]):
            step_mask[row, column] = is_step and clean_mask[row, column]
            if not is_step:
                level = (levels[row, column] + 1) * clean_mask[row, column]
                reference_levels[0, column], reference_levels[1, column] = (
                    reference_levels[1, column] or level,
                    level or reference_levels[1, column],
                )


def warm_up() -> None:
    """Load the JIT-compiled code, so that a line's first frame is not delayed by it."""
    levels, mask = np.zeros((2, 2), np.float32), np.zeros((2, 2), bool)
    _fill_step_mask(to_read_only(levels), to_read_only(mask), mask.sum(axis=1), levels, mask)


def _has_blurred_edges(tiles: TileStatistics, samples: list[BaselineSample]) -> bool:
    """Return whether the metal's edges are blurred relative to `samples`.

    Unless the samples' sharpness is stable and the drop is large, the texture must be lower too.
    Smooth metal still has sharp edges, whereas fog and defocus remove both texture and edges.
    """
    sharpness_values = sorted(sample.edge_sharpness for sample in samples)
    if is_below_stable_sharpness(tiles.edge_sharpness, sharpness_values):
        return True
    if (
        not tiles.edge_sharpness
        < MIN_SHARPNESS_RATIO * sharpness_values[len(sharpness_values) // 4]
    ):
        return False
    if not tiles.edge_sharpness and tiles.median_features[FEATURE_TEXTURE] > _MAX_FOG_TEXTURE**2:
        return False  # the metal is wider than the field of view
    baseline = np.exp(
        compute_nan_quantile(np.array([sample.median_log_features for sample in samples]), 0.5)
    )
    min_texture_ratio = 1 if tiles.edge_sharpness else 0.25
    return bool(
        (
            tiles.median_features[FEATURE_TEXTURE_Y : FEATURE_TEXTURE + 1]
            < min_texture_ratio * baseline[FEATURE_TEXTURE_Y:]
        ).all()
    )


def _detect_obscured_sides(
    tiles: TileStatistics,
    metal_span: RowSpan,
    frame_width: int,
    piece_samples: list[BaselineSample],
    *,
    is_width_known: bool,
) -> list[dict[FrameStatus, BoolArray]]:
    """Return masks of the columns that are normally metal, and now show an abnormal background.

    Against a black background, a partial lamp failure is indistinguishable from a narrower piece.
    If the line's level is stable, a piece much narrower on one side only is reported as unlit.
    """
    is_glare = tiles.has_white_sides and not any(sample.is_backlit for sample in piece_samples)
    edges = (metal_span.left / frame_width, metal_span.right / frame_width)
    previous_edges = [
        sorted(sample.metal_edge_fractions[side] for sample in piece_samples) for side in (0, 1)
    ]
    min_insets = (edges[0] - previous_edges[0][-1], previous_edges[1][0] - edges[1])
    log_levels = [float(sample.median_log_features[FEATURE_LEVEL]) for sample in piece_samples]
    is_stable = (
        len(piece_samples) >= 2 and max(log_levels) - min(log_levels) < _MAX_STABLE_LOG_LEVEL_RANGE
    )
    belt_level = min(max(sample.belt_levels) for sample in piece_samples)
    suspect_masks, column_count = [], tiles.metal_mask.shape[1]
    for side in (0, 1):
        median_edge = previous_edges[side][len(piece_samples) // 2]
        inset = median_edge - edges[side] if side else edges[side] - median_edge
        if belt_level >= MIN_BELT_LEVEL:
            is_unlit = metal_span.belt_levels[side] < belt_level / 3 and inset > _MIN_INSET_FRACTION
        else:
            is_one_sided = (
                min_insets[side] > _LARGE_INSET_FRACTION
                and min_insets[1 - side] < _MIN_INSET_FRACTION / 2
            )
            is_unlit = is_stable and is_one_sided and not (is_width_known or tiles.is_backlit)
        if (is_glare and inset > 0) or is_unlit:
            start, end = sorted((median_edge * column_count, edges[side] * column_count))
            mask = np.zeros_like(tiles.metal_mask)
            mask[tiles.metal_mask.any(axis=1), int(start) : math.ceil(end)] = True
            suspect_masks.append({FrameStatus.CLIPPED if is_glare else FrameStatus.UNLIT: mask})
    return suspect_masks
