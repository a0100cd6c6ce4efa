"""Tests for label assignment and for the classifier's input crops."""

import numpy as np

from millscan.config.recipe import ClassifySettings
from millscan.finders.postprocessing.label_assignment import assign_labels
from millscan.images.crops import CropSettings, extract_crops
from millscan.models.metadata import ClassifierMetadata
from tests.helpers import draw_surface

CLASSIFIER_METADATA = ClassifierMetadata(
    arch="compact",
    classes=("crack", "grain", "moth"),
    harmless=("grain", "moth"),
    crop=CropSettings(size_px=64),
)


def test_only_in_distribution_crops_with_high_harmless_probability_are_dismissed():
    probabilities = np.array(
        [[0.1, 0.5, 0.4], [0.3, 0.6, 0.1], [0, 1, 0], [0, 1, 0], [np.nan] * 3], np.float32
    )
    assignments = assign_labels(
        probabilities,
        np.array([0, 0, 0, 2, np.nan], np.float32),
        CLASSIFIER_METADATA,
        ClassifySettings(),
    )
    assert list(assignments.labels) == ["grain", "crack", "grain", "unknown", "unknown"]
    assert assignments.is_dismissed.tolist() == [True, False, True, False, False]


def test_crop_covers_full_length_of_long_thin_scratch():
    image = draw_surface(1000, 500)
    image[100:900, 250:252] = 0
    image[100:130, 240:260] = image[870:900, 240:260] = 255
    settings = CropSettings(size_px=64, context=0.1)
    (crop,) = extract_crops(image, np.array([[240, 100, 260, 900]], np.int32), settings)
    assert crop[:12].max() > 220
    assert crop[-12:].max() > 220
    assert (crop[12:-12].min(axis=1) < 130).all()
