"""Training and threshold calibration of the `learnt` finder's model on defect-free frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from millscan.config.recipe import LearntSettings, Recipe
from millscan.core import resources
from millscan.core.arrays import FloatArray, GrayImage
from millscan.core.finds import Finds
from millscan.finders.learnt import MIN_CALIBRATED_STRENGTH, compute_margin_cells
from millscan.finders.postprocessing.memory_bank import (
    PATCH_SIZE_CELLS,
    extract_input_crops,
    project_tokens,
    select_crop_origins,
    stitch_distance_maps,
)
from millscan.finders.segmentation import mask_logits
from millscan.finders.segmentation.inference import predict_defect_logits
from millscan.finders.segmentation.outlines import (
    ScoreMaps,
    compute_strength_map,
    extract_outlined_finds,
)
from millscan.images.cells import CELL_PX
from millscan.images.scale import shrink_image
from millscan.learn.calibration import memory_bank
from millscan.learn.calibration.calibrate import (
    CalibrationResult,
    SuspectedDefect,
    evaluate_calibrated_recipe,
)
from millscan.learn.calibration.frame_screening import ReferenceFrame
from millscan.learn.calibration.frame_similarity import assign_folds
from millscan.learn.calibration.reference_frames import ReferenceFrameSet
from millscan.learn.calibration.thresholds import (
    FalseAlarmTable,
    ThresholdFit,
    fit_thresholds,
    round_threshold_up,
)
from millscan.learn.calibration.view_limits import fit_view_and_damage_limits
from millscan.learn.training.card import write_model_card
from millscan.learn.training.dense.batches import (
    BATCH_SIZE,
    WINDOW_SIZE_PX,
    SegmentationExample,
    generate_segmentation_batches,
)
from millscan.learn.training.options import ProgressCallback
from millscan.models.keras_backend import import_keras
from millscan.models.metadata import (
    MEMORY_BANK_DIRECTORY,
    MEMORY_BANK_FILE,
    LearntMetadata,
    PeakStatistics,
)

_NETWORK_FOLD_COUNT, _BANK_FOLD_COUNT = 4, 10
_MAX_STEP_COUNT, _MIN_STEP_COUNT = 400, 40  # longer training overfitted and did not improve recall
_EXAMPLES_STEP_MULTIPLIER = 1.5  # applies if there are labeled examples
_EPOCH_COUNT = 15  # passes over each ROI pixel, before the step count is clipped
_MAX_TRAINING_PIXEL_COUNT = 200_000_000  # held in memory
_MAX_PCA_FRAME_COUNT = 40  # frames on which the memory bank's projection is fitted
# On a uniform surface the peaks are noise. These bounds keep normalization from amplifying them
# into detections. The novelty bound is a fraction of the median peak.
_MIN_MEDIAN_LOGIT, _MIN_LOGIT_SPREAD, _MIN_RELATIVE_NOVELTY_SPREAD = -1.5, 0.4, 0.05
# The strength that an outlier frame exceeds, and the fraction of the frames that may be defective.
_OUTLIER_STRENGTH, _MAX_OUTLIER_FRACTION = 3.0, 0.05
_MAX_SUSPECT_COUNT = 12
_MEMORY_BANK_TRIAL_COUNT = 6  # per synthetic defect: the DINOv2 stage makes each trial slow


@dataclass(frozen=True, slots=True)
class ModelFittingInputs:
    """The training inputs other than the reference frames.

    Attributes:
        encoder_weights_path: The weights of the patch encoder. None skips the DINOv2 stage.
        encoder_weights_name: The name of those weights, for the model card.
        examples: Labeled defects and false positives.
        seed: The random seed.
    """

    encoder_weights_path: Path | None = None
    encoder_weights_name: str = ""
    examples: Sequence[SegmentationExample] = ()
    seed: int = 0


def calibrate_with_new_model(
    frames: ReferenceFrameSet,
    reference_frames: list[ReferenceFrame],
    base_recipe: Recipe,
    max_false_alarm_rate: float,
    model_directory: Path,
    inputs: ModelFittingInputs,
    report_progress: ProgressCallback,
) -> CalibrationResult:
    """Train a model on defect-free frames, and fit its threshold to a false positive rate.

    Args:
        frames: Provides the pixels of `reference_frames`.
        reference_frames: The result of `screen_frames`.
        base_recipe: The recipe to which the model and the thresholds are added.
        max_false_alarm_rate: The allowed mean number of false positives per frame.
        model_directory: The directory to create for the model.
        inputs: The encoder weights, labeled examples and seed.
        report_progress: Called with the name of the current step and its completed fraction.

    Raises:
        ConfigError: The encoder weights are invalid.
    """
    import_keras()  # suppresses its start-up messages, so it must precede any other import of Keras
    model_directory.mkdir()
    trainer = _ModelTrainer(
        frames, reference_frames, base_recipe, model_directory, inputs, report_progress
    )
    if inputs.encoder_weights_path:  # first, so that an invalid file fails before training
        trainer.prepare_patch_encoder(inputs.encoder_weights_path)
    recipe, damage_fit = fit_view_and_damage_limits(
        frames,
        base_recipe,
        max_false_alarm_rate,
        partial(report_progress, "Measuring image quality"),
        has_learnt_finder=True,
    )
    metadata, score_maps = trainer.fit_model()
    finds = [
        extract_outlined_finds(
            frame_maps,
            metadata,
            MIN_CALIBRATED_STRENGTH,
            base_recipe.adaptive.gap_px,
            tuple(cell_count * CELL_PX for cell_count in frame_maps.logits.shape),
        )
        for frame_maps in score_maps
    ]
    model_fit, excluded_frame_count = _fit_strength_threshold(
        finds,
        np.array([frame.surface_id for frame in reference_frames]),
        max(max_false_alarm_rate - (damage_fit.expected_rate or 0), 0),
    )
    min_strength = round_threshold_up(model_fit.thresholds["learnt"])
    write_model_card(
        model_directory,
        model_directory.name,
        metadata.model_copy(update={"min_strength": min_strength}),
    )
    recipe_updates = {"model": model_directory, "learnt": LearntSettings(min_strength=min_strength)}
    trial_kwargs = {"trial_count": _MEMORY_BANK_TRIAL_COUNT} if inputs.encoder_weights_path else {}
    result = evaluate_calibrated_recipe(
        frames,
        recipe.model_copy(update=recipe_updates),
        damage_fit + model_fit,
        report_progress,
        **trial_kwargs,
    )
    return replace(
        result,
        suspected_defects=_select_suspected_defects(
            reference_frames, finds, min_strength, base_recipe.shrink
        ),
        excluded_frame_count=excluded_frame_count,
    )


class _ModelTrainer:
    """The trainer of the segmentation network and the memory bank, with cross-validation."""

    def __init__(
        self,
        frames: ReferenceFrameSet,
        reference_frames: list[ReferenceFrame],
        recipe: Recipe,
        model_directory: Path,
        inputs: ModelFittingInputs,
        report_progress: ProgressCallback,
    ) -> None:
        self._frames, self._reference_frames, self._recipe, self._model_directory = (
            frames,
            reference_frames,
            recipe,
            model_directory,
        )
        self._inputs, self._report_progress = inputs, report_progress
        self._rng = np.random.default_rng(inputs.seed)
        self._surface_ids = np.array([frame.surface_id for frame in reference_frames])
        self._folds = assign_folds(self._surface_ids, _NETWORK_FOLD_COUNT)

    def _read_working_image(self, frame: ReferenceFrame) -> GrayImage:
        """Read `frame`, downscaled by the recipe's `shrink`."""
        return shrink_image(self._frames.read_frame(frame.page), self._recipe.shrink)

    def prepare_patch_encoder(self, weights_path: Path) -> None:
        """Export the encoder from `weights_path`, and fit its projection on sampled frames."""
        self._report_progress("Preparing the DINOv2 encoder", 0)
        sampled_frames = self._reference_frames[
            :: len(self._reference_frames) // _MAX_PCA_FRAME_COUNT + 1
        ]
        origins_by_frame = (
            select_crop_origins(
                frame.region.cell_mask * self._rng.random(frame.region.cell_mask.shape, np.float32)
            )
            for frame in sampled_frames
        )
        crops = np.vstack(
            [
                extract_input_crops(self._read_working_image(frame), origins)
                for frame, origins in zip(sampled_frames, origins_by_frame, strict=True)
            ]
        )
        self._encoder = memory_bank.export_patch_encoder(
            weights_path, self._model_directory / MEMORY_BANK_DIRECTORY, crops[:2]
        )
        self._projection = memory_bank.fit_pca_projection(self._encoder(crops))

    def fit_model(self) -> tuple[LearntMetadata, list[ScoreMaps]]:
        """Train and save the segmentation network and the memory bank.

        A network scores its own training frames far lower than unseen ones, so each fold is scored
        by a network and a memory bank that were built without it. That network has less training
        data than the final one and makes more errors, so the logits of a network that was trained
        on the fold are mixed in with a small weight.

        Returns:
            The model's metadata, and the cross-validated score maps of each reference frame.
        """
        from millscan.learn.training.dense.network import SegmentationTrainer

        reference_frames, inputs = self._reference_frames, self._inputs
        pixel_count = (
            sum(np.count_nonzero(frame.region.cell_mask) for frame in reference_frames) * CELL_PX**2
        )
        step_count = np.clip(
            _EPOCH_COUNT * pixel_count / BATCH_SIZE / WINDOW_SIZE_PX**2,
            _MIN_STEP_COUNT,
            _MAX_STEP_COUNT,
        )
        step_count = int(step_count * (_EXAMPLES_STEP_MULTIPLIER if inputs.examples else 1))
        network = SegmentationTrainer(step_count, resources.SURFACE_MODEL_DIRECTORY, inputs.seed)

        def train_network(frame_mask: NDArray[np.bool_], run_index: int) -> int:
            """Retrain on the frames in `frame_mask`, and return how many of them were used."""
            training_frames = list(compress(reference_frames, frame_mask))[
                :: math.ceil(pixel_count / _MAX_TRAINING_PIXEL_COUNT)
            ]
            network.reset_and_fit(
                generate_segmentation_batches(
                    [
                        frame.crop_to_metal(self._read_working_image(frame))
                        for frame in training_frames
                    ],
                    inputs.examples,
                    self._rng,
                ),
                lambda fraction: self._report_progress(
                    "Training", (run_index + fraction) / (_NETWORK_FOLD_COUNT + 1)
                ),
            )
            return len(training_frames)

        logit_maps = [
            np.zeros(frame.region.cell_mask.shape, np.float32) for frame in reference_frames
        ]
        for fold in range(_NETWORK_FOLD_COUNT):
            train_network(self._folds != fold, fold)
            for scored_fold, weight in (
                (fold, 1 - 1 / _NETWORK_FOLD_COUNT),
                ((fold + 1) % _NETWORK_FOLD_COUNT, 1 / _NETWORK_FOLD_COUNT),
            ):
                for frame, logits in compress(
                    zip(reference_frames, logit_maps, strict=True), self._folds == scored_fold
                ):
                    [unmasked_logits] = predict_defect_logits(
                        [self._read_working_image(frame)], network
                    )
                    logits += weight * mask_logits(
                        unmasked_logits, frame.region, compute_margin_cells(self._recipe)
                    )
        metadata, score_maps = self._fit_bank_and_statistics(logit_maps)
        card = {
            "data": self._frames.directory.absolute().name,
            # This trains the final network, which `save_model` then saves.
            "images": train_network(
                ~_find_outlier_frames(score_maps, metadata), _NETWORK_FOLD_COUNT
            ),
            "steps": step_count,
            "examples": len(inputs.examples),
            "seed": inputs.seed,
            "parameters": network.save_model(self._model_directory),
            "pretrained": resources.SURFACE_MODEL_DIRECTORY.name,
            "checker": inputs.encoder_weights_name,
        }
        return metadata.model_copy(update={"card": card}), score_maps

    def _fit_bank_and_statistics(
        self, logit_maps: list[FloatArray]
    ) -> tuple[LearntMetadata, list[ScoreMaps]]:
        """Return metadata with the peak statistics of each kind of score, and each frame's maps.

        If there is a patch encoder, also compute out-of-fold novelty maps and save the memory bank.
        """
        usual, spread = _compute_peak_statistics(logit_maps)
        logit_statistics = PeakStatistics(
            usual=max(usual, _MIN_MEDIAN_LOGIT), spread=max(spread, _MIN_LOGIT_SPREAD)
        )
        metadata = LearntMetadata(shrink=self._recipe.shrink, odds=logit_statistics)
        if not self._inputs.encoder_weights_path:
            return metadata, list(map(ScoreMaps, logit_maps))
        origins_by_frame, is_inlier = (
            list(map(select_crop_origins, logit_maps)),
            np.ones(len(logit_maps), bool),
        )
        embeddings: list[FloatArray] = []
        for frame, origins in zip(self._reference_frames, origins_by_frame, strict=True):
            self._report_progress("Building the memory bank", len(embeddings) / len(logit_maps))
            embeddings.append(self._compute_embeddings(self._read_working_image(frame), origins))
        for _ in range(2):  # the second pass excludes any outlier frames from the memory banks
            distances = memory_bank.compute_out_of_fold_distances(
                embeddings, assign_folds(self._surface_ids, _BANK_FOLD_COUNT), is_inlier, self._rng
            )
            novelty_maps = list(
                map(
                    stitch_distance_maps,
                    distances,
                    origins_by_frame,
                    (logits.shape for logits in logit_maps),
                    strict=True,
                )
            )
            usual, spread = _compute_peak_statistics(novelty_maps)
            novelty_statistics = PeakStatistics(
                usual=usual,
                spread=max(spread, _MIN_RELATIVE_NOVELTY_SPREAD * usual, 1e-3),
            )
            metadata = metadata.model_copy(update={"novelty": novelty_statistics})
            score_maps = list(map(ScoreMaps, logit_maps, novelty_maps, strict=True))
            if (is_inlier := ~_find_outlier_frames(score_maps, metadata)).all():
                break
        coreset = memory_bank.select_coreset(list(compress(embeddings, is_inlier)), self._rng)
        harmless_embeddings = [
            self._compute_example_embeddings(example)
            for example in self._inputs.examples
            if not example.is_defect
        ]
        np.savez(
            self._model_directory / MEMORY_BANK_DIRECTORY / MEMORY_BANK_FILE,
            projection=self._projection,
            bank=np.vstack([coreset, *harmless_embeddings], dtype=np.float32),
        )
        return metadata, score_maps

    def _compute_embeddings(self, image: GrayImage, origins: list[tuple[int, int]]) -> FloatArray:
        """Return the float16 (crops, rows, columns, K) embeddings of the crops at `origins`."""
        return project_tokens(
            self._encoder(extract_input_crops(image, origins)), self._projection
        ).astype(np.float16)

    def _compute_example_embeddings(self, example: SegmentationExample) -> FloatArray:
        """Return the (N, K) embeddings of only the patches that contain the labeled pixels."""
        cell_mask = np.zeros([-(-side // CELL_PX) for side in example.image.shape], np.float32)
        cell_mask[tuple((example.pixel_coordinates // CELL_PX).T)] = 1
        origins = select_crop_origins(cell_mask)[:2]
        embeddings = self._compute_embeddings(example.image, origins)
        patch_coordinates = (
            example.pixel_coordinates // CELL_PX - np.array(origins)[:, None]
        ) // PATCH_SIZE_CELLS
        is_in_crop = ((patch_coordinates >= 0) & (patch_coordinates < embeddings.shape[1:3])).all(
            axis=2
        )
        patch_indices = np.unique(
            np.c_[np.nonzero(is_in_crop)[0], patch_coordinates[is_in_crop]], axis=0
        )
        return np.asarray(embeddings[tuple(patch_indices.T)])


def _compute_peak_statistics(maps: Sequence[FloatArray]) -> tuple[float, float]:
    """Return the median and the standard deviation of the maxima of `maps`, robust to outliers."""
    lower_decile, median, upper_decile = np.quantile(
        [float(np.nanmax(values)) for values in maps], [0.1, 0.5, 0.9]
    )
    # The interdecile range of a normal distribution is 2.56 standard deviations.
    return float(median), float(upper_decile - lower_decile) / 2.56


def _find_outlier_frames(
    score_maps: list[ScoreMaps], metadata: LearntMetadata
) -> NDArray[np.bool_]:
    """Return a mask with True for each frame whose peak strength is an outlier."""
    return _find_outlier_peaks(
        np.array([compute_strength_map(frame_maps, metadata).max() for frame_maps in score_maps])
    )


def _find_outlier_peaks(peak_strengths: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Return a mask of the few frames whose peak is so high that they probably contain a defect."""
    return np.asarray(
        peak_strengths
        > max(_OUTLIER_STRENGTH, float(np.quantile(peak_strengths, 1 - _MAX_OUTLIER_FRACTION)))
    )


def _fit_strength_threshold(
    finds: list[Finds], surface_ids: NDArray[np.intp], max_false_alarm_rate: float
) -> tuple[ThresholdFit, int]:
    """Return the fit for the `learnt` finder, and the number of frames excluded from it.

    Outlier frames are excluded only if the threshold exceeds `_OUTLIER_STRENGTH` with them, since
    a few real defects would otherwise make the recipe insensitive.
    """
    frame_strengths = [frame_finds.strength[:, None].astype(float) for frame_finds in finds]
    fit = fit_thresholds(
        FalseAlarmTable.from_frame_strengths(
            {"learnt": MIN_CALIBRATED_STRENGTH}, frame_strengths, surface_ids
        ),
        max_false_alarm_rate,
    )
    is_outlier = _find_outlier_peaks(
        np.array([strengths.max(initial=0) for strengths in frame_strengths])
    )
    if fit.thresholds["learnt"] <= _OUTLIER_STRENGTH or not is_outlier.any():
        return fit, 0
    inlier_strengths = [frame_strengths[i] for i in np.flatnonzero(~is_outlier)]
    return fit_thresholds(
        FalseAlarmTable.from_frame_strengths(
            {"learnt": _OUTLIER_STRENGTH}, inlier_strengths, surface_ids[~is_outlier]
        ),
        max_false_alarm_rate,
    ), int(is_outlier.sum())


def _select_suspected_defects(
    reference_frames: list[ReferenceFrame], finds: list[Finds], min_strength: float, shrink: int
) -> list[SuspectedDefect]:
    """Return the top detection of each frame that reaches `min_strength`, strongest first."""
    suspects = [
        SuspectedDefect(
            frame.page,
            tuple((frame_finds.xyxy[frame_finds.strength.argmax()] * shrink).tolist()),
            strength,
        )
        for frame, frame_finds in zip(reference_frames, finds, strict=True)
        if (strength := float(frame_finds.strength.max(initial=0))) >= min_strength
    ]
    return sorted(suspects, key=lambda suspect: -suspect.strength)[:_MAX_SUSPECT_COUNT]
