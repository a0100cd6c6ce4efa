"""The segmentation network's architecture, loss and trainer."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from millscan.core.arrays import FloatArray
from millscan.learn.training.detector.export import save_detector
from millscan.learn.training.fit import (
    create_adamw_optimizer,
    create_cosine_schedule,
    run_training_steps,
    select_dtype_policy,
)
from millscan.models.keras_backend import (
    FULL_PRECISION_PREFIX,
    clone_with_dtype_policy,
    load_keras_model,
)

_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE = 4e-3, 2e-3
_CELL_LOSS_WEIGHT, _HARD_NEGATIVE_LOSS_WEIGHT, _PEAK_POSITIVE_LOSS_WEIGHT = 4, 1, 0.5
_MASKED_LOGIT_OFFSET = 30  # subtracted from the logits of the cells that a maximum must ignore
_QUANTIZATION_BATCH_COUNT = 4


def build_segmentation_network() -> Any:
    """Return an untrained Keras model from (N, H, W) inputs to (N, H / 8, W / 8, 4) defect logits.

    `millscan.finders.segmentation.inference` describes the input and the output.
    """

    def apply_conv_block(
        x: Any, channels: int, kernel_size: int = 3, stride: int = 1, residual: Any = None
    ) -> Any:
        """Apply convolution, batch normalization, the addition of any `residual`, and ReLU."""
        x = layers.Conv2D(channels, kernel_size, stride, "same", use_bias=False)(x)
        x = layers.BatchNormalization(momentum=0.9)(x)
        return layers.ReLU()(x if residual is None else layers.Add()([x, residual]))

    x = inputs = keras.Input((None, None), name="views")
    x = ops.expand_dims(x, -1)
    for channels in (16, 32, 64):
        x = apply_conv_block(x, channels, stride=2)
    skip_features = apply_conv_block(x, 64, residual=x)
    x = apply_conv_block(skip_features, 96, stride=2)
    for _ in range(2):
        x = apply_conv_block(x, 96, residual=x)
    x = layers.Conv2D(64, 1)(x)
    x = apply_conv_block(
        skip_features, 64, 1, residual=layers.UpSampling2D(interpolation="bilinear")(x)
    )
    head = layers.Conv2D(
        4, 1, bias_initializer=keras.initializers.Constant(-3), name=f"{FULL_PRECISION_PREFIX}map_4"
    )
    return keras.Model(inputs, [head(apply_conv_block(x, 64, residual=x))])


class SegmentationTrainer:
    """A segmentation network that can be trained repeatedly from the same initial state.

    It implements `DenseNetwork` with the weights of the latest fit.

    Args:
        step_count: The number of training steps in each fit.
        pretrained_directory: The model to fine-tune. None trains from scratch.
        seed: The global Keras seed.
    """

    device = "training"

    def __init__(
        self, step_count: int, pretrained_directory: Path | None = None, seed: int = 0
    ) -> None:
        keras.utils.set_random_seed(seed)
        self._step_count, self._inference_model = step_count, build_segmentation_network()
        self._training_model = clone_with_dtype_policy(self._inference_model, select_dtype_policy())
        if pretrained_directory:
            self._training_model.set_weights(load_keras_model(pretrained_directory).get_weights())
        optimizer = create_adamw_optimizer(
            create_cosine_schedule(
                _FINE_TUNING_LEARNING_RATE if pretrained_directory else _LEARNING_RATE, step_count
            )
        )
        self._training_model.compile(
            optimizer, _compute_loss, jit_compile=False, auto_scale_loss=False
        )
        self._inference_model.compile(jit_compile=False)  # JIT would recompile for each frame size
        optimizer.build(self._training_model.trainable_variables)
        self._initial_state = [
            (variable, variable.numpy())
            for variable in (*self._training_model.weights, *optimizer.variables)
        ]

    def reset_and_fit(
        self, batches: Iterator[tuple[FloatArray, FloatArray]], on_progress: Callable[[float], None]
    ) -> None:
        """Reset the weights and optimizer state, then train on `batches`.

        Args:
            batches: From `generate_segmentation_batches`. A few more are read after training, to
                calibrate quantization in `save_model`.
            on_progress: Called with the fraction of steps completed.

        Raises:
            MillscanError: Training diverged.
        """
        for variable, value in self._initial_state:
            variable.assign(value)
        step_count = self._step_count
        run_training_steps(
            self._training_model,
            batches,
            range(step_count),
            lambda step, _: on_progress(step / step_count),
        )
        self._inference_model.set_weights(self._training_model.get_weights())
        self._calibration_inputs = np.vstack(
            [next(batches)[0] for _ in range(_QUANTIZATION_BATCH_COUNT)]
        )

    def __call__(self, network_input: FloatArray) -> list[FloatArray]:
        """Return a list that holds the logit map of the (N, H, W) `network_input`."""
        return list(keras.tree.flatten(self._inference_model.predict_on_batch(network_input)))

    def save_model(self, model_directory: Path) -> int:
        """Export the latest fit to `model_directory`, and return the parameter count."""
        export_model = build_segmentation_network()
        export_model.set_weights(self._inference_model.get_weights())
        save_detector(export_model, model_directory, self._calibration_inputs)
        return int(export_model.count_params())


def _compute_loss(targets: Any, logits: Any) -> Any:
    """Return the weighted per-cell cross-entropy, plus terms for each window's peak logits.

    A frame is scored by its maximum logit, so the highest logit among a window's certain negatives
    and the highest among its positives each have a term of their own.
    """
    labels, weights = targets[..., :4], targets[..., 4:]
    cell_loss = ops.mean(weights * ops.binary_crossentropy(labels, logits, from_logits=True))

    def compute_masked_max(mask: Any) -> Any:
        """Return each image's maximum logit where `mask` is 1, or a very low value if nowhere."""
        return ops.max(logits - _MASKED_LOGIT_OFFSET * (1 - mask), axis=(1, 2, 3))

    negative_mask = (1 - labels) * ops.cast(weights == 1, "float32")
    peak_positive_loss = ops.max(labels, axis=(1, 2, 3)) * ops.softplus(-compute_masked_max(labels))
    return (
        _CELL_LOSS_WEIGHT * cell_loss
        + _HARD_NEGATIVE_LOSS_WEIGHT * ops.mean(ops.softplus(compute_masked_max(negative_mask)))
        + _PEAK_POSITIVE_LOSS_WEIGHT * ops.mean(peak_positive_loss)
    )
