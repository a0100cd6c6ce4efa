"""A trained classifier's inference heads: calibrated probabilities and a novelty score.

Both are built from standard layers, so that the saved network runs without any millscan code.
"""

from typing import Any

import keras
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from millscan.core.arrays import FloatArray, GrayImage
from millscan.learn.training.architectures import ClassifierArchitecture
from millscan.learn.training.augment import sample_batch_indices
from millscan.models.keras_backend import FULL_PRECISION_PREFIX

LabeledCrops = tuple[GrayImage, NDArray[np.intp]]
"""(N, size, size) uint8 crops and their (N,) class indices."""

_PCA_COMPONENT_COUNT = 192
_COVARIANCE_SHRINKAGE = 0.02  # the fraction of the mean variance that is added along each axis
_IN_DISTRIBUTION_QUANTILE = 0.99
_NOVELTY_MARGIN_FACTOR = 1.5  # novelty is 1 at this multiple of that quantile of squared distance


def add_inference_heads(
    model: Any,
    architecture: ClassifierArchitecture,
    training: LabeledCrops,
    validation: LabeledCrops,
    rng: Generator,
) -> tuple[Any, float]:
    """Extend a classifier with temperature-scaled probabilities and a novelty score.

    Novelty is the squared Mahalanobis distance from a crop's embedding to the nearest class mean,
    normalized so that an out-of-distribution crop scores above 1.

    Args:
        model: A trained model from `build_classifier`.
        architecture: Sets the batch size and the augmentation.
        training: A class-balanced, augmented sample of these gives the means and the covariance.
        validation: Used to fit the temperature, and may raise the novelty threshold. If it is
            empty, the temperature is 1.
        rng: Used to sample and augment `training`.

    Returns:
        A model that outputs (N, C) probabilities and (N, 1) novelty, and the temperature.
    """
    embedding = model.layers[-1].input
    feature_model = keras.Model(model.input, [model.output, embedding])

    def predict_logits_and_features(crops: GrayImage) -> list[FloatArray]:
        return list(feature_model.predict(crops, batch_size=architecture.batch_size, verbose=0))

    crops, labels = training
    indices = next(sample_batch_indices(labels, min(4 * len(crops), 6000), 1, rng))
    if architecture.weights:  # a large network: the full sample would take as long as training
        indices = indices[: min(len(crops), 5 * _PCA_COMPONENT_COUNT)]
    _, features = predict_logits_and_features(
        np.stack([architecture.augment_crop(crop, rng) for crop in crops[indices]])
    )
    origin, projection, centers = _fit_whitening_transform(features, labels[indices])

    def compute_squared_distances(points: FloatArray) -> FloatArray:
        """Return each point's squared distance to the nearest center, after the projection."""
        offsets = ((points - origin) @ projection)[:, None] - centers
        return np.square(offsets).sum(axis=2).min(axis=1)

    threshold, temperature = (
        float(np.quantile(compute_squared_distances(features), _IN_DISTRIBUTION_QUANTILE)),
        1.0,
    )
    if len(validation[0]):
        logits, validation_features = predict_logits_and_features(validation[0])
        threshold = max(
            threshold,
            float(
                np.quantile(
                    compute_squared_distances(validation_features), _IN_DISTRIBUTION_QUANTILE
                )
            ),
        )
        temperature = fit_temperature(logits, validation[1])

    scaled_logits = keras.layers.Rescaling(
        1 / temperature, name=f"{FULL_PRECISION_PREFIX}temperature"
    )(model.output)
    probabilities = keras.layers.Softmax(name=f"{FULL_PRECISION_PREFIX}probabilities")(
        scaled_logits
    )
    scale = np.sqrt(_NOVELTY_MARGIN_FACTOR * max(threshold, 1e-6))
    whitened = _apply_linear_layer(
        embedding, "whiten", projection / scale, -origin @ projection / scale
    )
    centers = centers / scale
    # |x - c|^2 = |x|^2 + (|c|^2 - 2 x.c), and the term in parentheses is a dense layer.
    center_terms = _apply_linear_layer(
        whitened, "centres", -2 * centers.T, (centers**2).sum(axis=1)
    )
    squared_norm = keras.ops.sum(keras.ops.square(whitened), axis=1, keepdims=True)
    novelty = squared_norm + keras.ops.min(center_terms, axis=1, keepdims=True)
    return keras.Model(model.input, [probabilities, novelty]), temperature


def fit_temperature(logits: FloatArray, labels: NDArray[np.intp]) -> float:
    """Return the softmax temperature, from 0.1 to 10, that minimizes the validation cross-entropy.

    As in Platt scaling, the targets are smoothed by 1 / (N + 2). Otherwise a small validation set
    with no errors would drive every confidence to 1.

    Args:
        logits: (N, C) logits of the validation crops.
        labels: (N,) true class indices.
    """
    sample_count, class_count = logits.shape
    smoothing = 1 / (sample_count + 2)
    targets = np.full(logits.shape, smoothing / (class_count - 1))
    targets[np.arange(sample_count), labels] = 1 - smoothing

    def compute_loss(temperature: float) -> float:
        """Return the summed cross-entropy of `logits / temperature` against `targets`."""
        scaled = logits / temperature
        return -float((targets * (scaled - np.logaddexp.reduce(scaled, 1, keepdims=True))).sum())

    return min(np.geomspace(0.1, 10, 161).tolist(), key=compute_loss)


def _fit_whitening_transform(
    features: FloatArray, labels: NDArray[np.intp]
) -> tuple[Any, Any, Any]:
    """Return the origin, the projection matrix and the projected class means.

    After `(features - origin) @ projection`, Euclidean distance is Mahalanobis distance.
    """
    origin = features.mean(axis=0, dtype=np.float64)
    _, _, components = np.linalg.svd(features - origin, full_matrices=False)
    basis = components[:_PCA_COMPONENT_COUNT].T
    points = (features - origin) @ basis
    unique_labels, class_indices = np.unique(labels, return_inverse=True)
    means = np.stack([points[labels == label].mean(axis=0) for label in unique_labels])
    residuals = points - means[class_indices]
    variance, rotation = np.linalg.eigh(residuals.T @ residuals / len(points))
    whitening = rotation / np.sqrt(
        variance.clip(0) + _COVARIANCE_SHRINKAGE * variance.mean() + 1e-9
    )
    return origin, basis @ whitening, means @ whitening


def _apply_linear_layer(x: Any, name: str, kernel: NDArray[Any], bias: NDArray[Any]) -> Any:
    """Apply a new dense layer with `kernel` and `bias`, named so that it stays in float32."""
    layer = keras.layers.Dense(len(bias), name=f"{FULL_PRECISION_PREFIX}{name}")
    output = layer(x)
    layer.set_weights([kernel, bias])
    return output
