"""The conversion of a classifier's outputs to labels, scores and dismissal decisions."""

from typing import NamedTuple

import numpy as np

from millscan.config.recipe import ClassifySettings
from millscan.core.arrays import FloatArray
from millscan.core.finds import BoolArray, ObjectArray
from millscan.models.metadata import ClassifierMetadata


class LabelAssignments(NamedTuple):
    """The classification of N crops.

    Attributes:
        labels: (N,) class names, or the model's fallback label for an out-of-distribution crop.
        scores: (N,) probabilities of those classes. For the fallback label, the probability of not
            being harmless.
        is_dismissed: (N,) mask of the crops that are not defects.
    """

    labels: ObjectArray
    scores: FloatArray
    is_dismissed: BoolArray


def assign_labels(
    probabilities: FloatArray,
    novelty: FloatArray,
    metadata: ClassifierMetadata,
    settings: ClassifySettings,
) -> LabelAssignments:
    """Label each crop, and dismiss it only if it is in-distribution and very probably harmless.

    A dismissed crop gets its most probable harmless class. Any other is a defect, and gets its most
    probable defect class, or the fallback label if its novelty exceeds `unknown_above` or is NaN.

    Args:
        probabilities: (N, C) class probabilities, in the order of `metadata.classes`.
        novelty: (N,) out-of-distribution scores.
        metadata: The classifier's classes, harmless classes and any calibrated thresholds.
        settings: The thresholds `dismiss_above` and `unknown_above`, if the model has none.
    """
    thresholds = metadata.thresholds or settings
    harmless = np.isin(metadata.classes, metadata.harmless)
    harmless_probability = probabilities[:, harmless].sum(axis=1)
    is_unknown = ~(novelty <= thresholds.unknown_above)  # Negated so that NaN is unknown too.
    is_dismissed = (harmless_probability >= thresholds.dismiss_above) & ~is_unknown
    eligible_scores = np.where(harmless == is_dismissed[:, None], probabilities, -1)
    scores = np.where(is_unknown, 1 - harmless_probability, eligible_scores.max(axis=1))
    labels = np.array(metadata.classes, object)[eligible_scores.argmax(axis=1)]
    labels[is_unknown] = metadata.fallback_label
    return LabelAssignments(
        labels, np.nan_to_num(scores).clip(0, 1).astype(np.float32), is_dismissed
    )
