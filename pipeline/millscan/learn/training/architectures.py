"""Classifier architectures and their default hyperparameters."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from numpy.random import Generator

from millscan.core.arrays import GrayImage
from millscan.learn.training import augment

LossName = Literal["focal", "cross-entropy"]


@dataclass(frozen=True, slots=True)
class ClassifierArchitecture:
    """A classifier backbone and its default training hyperparameters.

    Attributes:
        builder_path: The backbone builder, as `module:function` within
            `millscan.learn.training.networks`. It is a string because those modules import Keras.
        size_px: The default side of the square input.
        batch_size: Crops per training step.
        learning_rate: The peak of the cosine schedule, or the start of the inverse-time one.
        epoch_count: The number of epochs, which determines the default step count.
        augment_crop: The random augmentation of one training crop.
        builder_kwargs: Keyword arguments for the builder.
        min_size_px: The smallest input side that the backbone accepts.
        candidate_size_px: The default input side for candidate crops. None means `size_px`.
        weights: Pretrained weights: a Hugging Face model name or a file path. None or "none"
            trains from scratch.
        optimizer: The optimizer. "sgd" uses a momentum of 0.9.
        learning_rate_schedule: Cosine decay after a warm-up, or inverse-time decay.
        loss: The classification loss.
        label_smoothing: The fraction of each one-hot target that is spread over all classes.
        balance: Class rebalancing, from 0 (original frequencies) to 1 (uniform).
        step_count_range: The minimum and maximum of the default step count.
    """

    builder_path: str
    size_px: int
    batch_size: int
    learning_rate: float
    epoch_count: int
    augment_crop: Callable[[GrayImage, Generator], GrayImage]
    builder_kwargs: dict[str, Any] = field(default_factory=dict)
    min_size_px: int = 32
    candidate_size_px: int | None = None
    weights: str | None = None
    optimizer: Literal["sgd", "adam", "adamw"] = "adam"
    learning_rate_schedule: Literal["cosine", "inverse-time"] = "cosine"
    loss: LossName = "cross-entropy"
    label_smoothing: float = 0
    balance: float = 0
    step_count_range: tuple[int, int] = (1, 1 << 30)


_VGG16 = ClassifierArchitecture(
    "vgg:build_vgg16_backbone",
    size_px=128,
    batch_size=20,
    learning_rate=1e-6,
    epoch_count=250,
    augment_crop=augment.apply_no_augmentation,
    weights="timm/vgg16.tv_in1k",
    optimizer="sgd",
    learning_rate_schedule="inverse-time",
)
_VGG16_A = replace(_VGG16, optimizer="adam", epoch_count=40)

CLASSIFIER_ARCHITECTURES = {
    "compact": ClassifierArchitecture(
        "compact:build_compact_backbone",
        size_px=128,
        candidate_size_px=64,
        batch_size=32,
        learning_rate=3e-3,
        epoch_count=30,
        step_count_range=(3600, 12_000),
        augment_crop=augment.apply_strong_augmentation,
        optimizer="adamw",
        label_smoothing=0.05,
        balance=0.5,
    ),
    "inception-v3": ClassifierArchitecture(
        "inception:build_inception_v3_backbone",
        size_px=299,
        min_size_px=75,
        batch_size=32,
        learning_rate=3e-4,
        epoch_count=15,
        augment_crop=augment.apply_paper_augmentation,
        weights="timm/inception_v3.tv_in1k",
        loss="focal",
    ),
    "vgg16": _VGG16,
    "vgg16-a": _VGG16_A,
    "vgg16-ad": replace(_VGG16_A, builder_kwargs={"dense_units": (512,)}),
    "vgg16-adb": replace(_VGG16_A, builder_kwargs={"dense_units": (512,), "use_batch_norm": True}),
}
