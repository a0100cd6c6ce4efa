"""Training and evaluation of classifiers, detectors and the segmentation network."""
