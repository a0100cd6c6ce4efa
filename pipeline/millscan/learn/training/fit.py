"""Classifier construction, and the training loop and optimizers that the networks share."""

import pkgutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from millscan.core.arrays import GrayImage
from millscan.core.errors import MillscanError
from millscan.learn.training.architectures import ClassifierArchitecture
from millscan.learn.training.augment import sample_batch_indices
from millscan.models.keras_backend import FULL_PRECISION_PREFIX, clone_with_dtype_policy

_FOCAL_GAMMA = 2.0
_LEARNING_RATE_DECAY_PER_STEP = 1e-7  # from the strip paper


def build_classifier(architecture: ClassifierArchitecture, size_px: int, class_count: int) -> Any:
    """Return a Keras model from (N, size_px, size_px) uint8 crops to (N, class_count) logits.

    The input of its last layer is the embedding from the backbone of `architecture`.
    """
    crops = keras.Input((size_px, size_px), dtype="uint8", name="crops")
    images = keras.ops.expand_dims(keras.ops.cast(crops, "float32"), -1)
    build_backbone = pkgutil.resolve_name(
        f"millscan.learn.training.networks.{architecture.builder_path}"
    )
    embedding = build_backbone(images, **architecture.builder_kwargs)
    logits = keras.layers.Dense(class_count, name=f"{FULL_PRECISION_PREFIX}logits")(embedding)
    return keras.Model(crops, logits)


def freeze_layers(model: Any, fraction: float) -> None:
    """Freeze a pretrained `model`'s layers through the first `fraction` of its convolutions."""
    conv_indices = [
        i for i, layer in enumerate(model.layers) if isinstance(layer, keras.layers.Conv2D)
    ]
    pretrained_indices = [i for i, layer in enumerate(model.layers) if "." in layer.name]
    end_index = [*conv_indices, pretrained_indices[-1] + 1][round(fraction * len(conv_indices))]
    for layer in model.layers[:end_index]:
        layer.trainable = False


def select_dtype_policy() -> str:
    """Return the Keras dtype policy "mixed_bfloat16" if the CPU has AVX-512 BF16, else "float32".

    bfloat16 is 1.5 times as fast on a CPU that supports it, and many times slower on others.
    """
    cpuinfo_path = Path("/proc/cpuinfo")
    return (
        "mixed_bfloat16"
        if cpuinfo_path.exists() and "avx512_bf16" in cpuinfo_path.read_text()
        else "float32"
    )


def compile_training_copy(model: Any, architecture: ClassifierArchitecture, step_count: int) -> Any:
    """Return a copy of a classifier, compiled for training.

    Args:
        model: The result of `build_classifier`.
        architecture: Selects the optimizer and the loss. If its `weights` is set, the copy uses
            mixed precision where the CPU supports it.
        step_count: The length of the learning rate schedule.
    """
    training_model = clone_with_dtype_policy(
        model, select_dtype_policy() if architecture.weights else "float32"
    )
    training_model.compile(
        _create_optimizer(architecture, step_count),
        _create_loss(architecture),
        auto_scale_loss=False,
    )
    return training_model


def generate_classifier_batches(
    architecture: ClassifierArchitecture,
    crops: GrayImage,
    labels: NDArray[np.intp],
    class_count: int,
    seed: int,
    first_step: int,
) -> Iterator[tuple[GrayImage, Any]]:
    """Yield batches of (augmented crops, one-hot labels) indefinitely.

    Args:
        architecture: Sets the batch size, class balance and augmentation.
        crops: (N, size, size) uint8 training crops.
        labels: (N,) class indices.
        class_count: The length of a one-hot label.
        seed: Determines each batch together with its step, so that training can resume exactly.
        first_step: The zero-based step of the first batch.
    """
    one_hot = np.eye(class_count, dtype=np.float32)
    index_batches = sample_batch_indices(
        labels, architecture.batch_size, architecture.balance, np.random.default_rng([seed, 1])
    )
    for step, indices in islice(enumerate(index_batches), first_step, None):
        rng = np.random.default_rng([seed, 2, step])
        yield (
            np.stack([architecture.augment_crop(crop, rng) for crop in crops[indices]]),
            one_hot[labels[indices]],
        )


def run_training_steps(
    model: Any, batches: Iterator[Any], steps: range, on_step: Callable[[int, float], None]
) -> None:
    """Train on one batch per step, prefetching the next batch in a background thread.

    Args:
        model: A compiled Keras model.
        batches: (inputs, targets) pairs. It must yield at least `len(steps) + 1`.
        steps: The zero-based step numbers.
        on_step: Called after each step with the one-based step number and the running mean loss,
            which is reset every 50 steps.

    Raises:
        MillscanError: The loss is not finite.
    """
    with ThreadPoolExecutor(1) as executor:
        next_batch = executor.submit(next, batches)
        for step in steps:
            batch, next_batch = next_batch.result(), executor.submit(next, batches)
            loss = float(model.train_on_batch(*batch))
            if not np.isfinite(loss):
                raise MillscanError(f"Training diverged at step {step + 1}. Lower --learning-rate.")
            on_step(step + 1, loss)
            if step % 50 == 49:
                model.reset_metrics()


def _create_loss(architecture: ClassifierArchitecture) -> Any:
    """Return focal or plain categorical cross-entropy on logits, with label smoothing."""
    if architecture.loss == "focal":  # the ingot paper's equation 12, which has no class weights
        return keras.losses.CategoricalFocalCrossentropy(
            alpha=1.0,
            gamma=_FOCAL_GAMMA,
            from_logits=True,
            label_smoothing=architecture.label_smoothing,
        )
    return keras.losses.CategoricalCrossentropy(
        from_logits=True, label_smoothing=architecture.label_smoothing
    )


def _create_optimizer(architecture: ClassifierArchitecture, step_count: int) -> Any:
    """Return SGD with momentum, Adam or AdamW, with a cosine or inverse time decay schedule."""
    if architecture.learning_rate_schedule == "cosine":
        schedule = create_cosine_schedule(architecture.learning_rate, step_count)
    else:
        schedule = keras.optimizers.schedules.InverseTimeDecay(
            architecture.learning_rate, 1, _LEARNING_RATE_DECAY_PER_STEP
        )
    if architecture.optimizer == "sgd":
        return keras.optimizers.SGD(schedule, momentum=0.9)
    return (
        keras.optimizers.Adam(schedule)
        if architecture.optimizer == "adam"
        else create_adamw_optimizer(schedule)
    )


def create_cosine_schedule(peak_rate: float, step_count: int) -> Any:
    """Return a schedule that warms up to `peak_rate` over 5% of `step_count`, then decays to 0."""
    warmup_steps = step_count // 20
    return keras.optimizers.schedules.CosineDecay(
        0.0, step_count - warmup_steps, warmup_target=peak_rate, warmup_steps=warmup_steps
    )


def create_adamw_optimizer(learning_rate: Any, **options: Any) -> Any:
    """Return an AdamW optimizer with no weight decay on biases and normalization parameters.

    Args:
        learning_rate: A constant or a Keras schedule.
        **options: Passed to `keras.optimizers.AdamW`.
    """
    optimizer = keras.optimizers.AdamW(learning_rate, weight_decay=0.05, **options)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return optimizer
