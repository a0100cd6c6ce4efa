"""Initialization of the detector's network, and its compilation for training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from millscan.core.arrays import FloatArray
from millscan.learn.training.detector.loss import create_detection_loss
from millscan.learn.training.fit import create_cosine_schedule, select_dtype_policy
from millscan.learn.training.muon import Muon
from millscan.learn.training.networks.fcn import adapt_detector, build_fcn_detector
from millscan.learn.training.options import DETECTOR_WIDTH_MULTIPLIERS
from millscan.models.keras_backend import clone_with_dtype_policy, load_keras_model
from millscan.models.model_directory import read_model_metadata

_WEIGHT_DECAY = 0.1


def create_initial_network(
    classes: Sequence[str], architecture_name: str, pretrained_directory: Path | None, seed: int
) -> Any:
    """Return the Keras model that detector training starts from.

    Args:
        classes: The class names, in output order.
        architecture_name: A key of `DETECTOR_WIDTH_MULTIPLIERS`.
        pretrained_directory: A detector to adapt, no wider than that architecture. None gives
            random weights.
        seed: The global Keras seed, which also seeds the widening.
    """
    keras.utils.set_random_seed(seed)
    if pretrained_directory:
        metadata = read_model_metadata(pretrained_directory)
        network, source_classes, source_width = (
            load_keras_model(pretrained_directory),
            metadata.classes,
            DETECTOR_WIDTH_MULTIPLIERS[metadata.arch],
        )
    else:
        network, source_classes, source_width = build_fcn_detector(len(classes)), tuple(classes), 1
    width_factor = DETECTOR_WIDTH_MULTIPLIERS[architecture_name] // source_width
    return adapt_detector(
        network, source_classes, classes, width_factor, np.random.default_rng(seed)
    )


class DetectorTrainer:
    """A detector and a copy of it for training, in mixed precision where that is faster.

    It implements `DenseNetwork`, for validation between training phases.

    Args:
        network: The result of `create_initial_network`.
        size_px: The side of a training mosaic.
        step_count: The length of the learning rate schedule.
        learning_rate: The peak of that schedule.

    Attributes:
        inference_network: `network` itself. Only `sync_weights` gives it the trained weights.
        training_model: The compiled copy, whose output is all maps flattened and concatenated.
    """

    device = "training"

    def __init__(self, network: Any, size_px: int, step_count: int, learning_rate: float) -> None:
        policy, channel_count = select_dtype_policy(), network.output_shape[0][-1]
        self.inference_network, self._training_network = (
            network,
            clone_with_dtype_policy(network, policy),
        )
        network.compile(jit_compile=False)  # JIT would recompile for each image size
        inputs = keras.Input((size_px, size_px))
        cells = [
            keras.layers.Reshape((-1, channel_count))(level)
            for level in self._training_network(inputs)
        ]
        self.training_model = keras.Model(inputs, keras.layers.Concatenate(1)(cells))
        schedule = create_cosine_schedule(learning_rate, step_count)
        optimizer = Muon(schedule, keras.DTypePolicy(policy).compute_dtype, _WEIGHT_DECAY)
        self.training_model.compile(
            optimizer, create_detection_loss(size_px, channel_count - 4), auto_scale_loss=False
        )

    def sync_weights(self) -> None:
        """Copy the weights of `training_model` to `inference_network`."""
        self.inference_network.set_weights(self._training_network.get_weights())

    def __call__(self, network_input: FloatArray) -> list[FloatArray]:
        """Return the map at each stride from `inference_network`, for an (N, H, W) `network_input`."""
        return [
            np.asarray(level) for level in self.inference_network.predict_on_batch(network_input)
        ]
