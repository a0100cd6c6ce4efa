"""A literal OpenCV implementation of the ingot paper's extraction and merge.

It is the reference for the optimized code and the baseline for speed. The paper has no method for
finding the ingot's ROI, so both implementations use ours.
"""

import cv2
import numpy as np

from millscan.config.recipe import Recipe
from millscan.images.region import find_region

SENSITIVE_RECIPE = Recipe(
    name="sensitive",
    model="ingot",
    region={"min_metal_level": 45},
    extract={"sigmas": 4, "dog_threshold": 22, "dilate_px": 3, "min_marked_px": 5},
    merge={"max_distance_px": 60, "max_difference": 0.12},
)
"""The published method, tuned for recall on simulated ingots, with the `ingot` model."""


def threshold_pixels(image, roi_mask, settings):
    """Return the MGRTS and DoG candidate mask, and the absolute horizontal gradient."""
    float_image = image.astype(np.float32)
    gradient = np.abs(cv2.Sobel(float_image, cv2.CV_32F, 1, 0))
    candidate_mask = np.zeros(image.shape, bool)
    if settings.mgrts:
        masked_gradient = gradient * roi_mask
        mean, deviation = (value.item() for value in cv2.meanStdDev(masked_gradient, mask=roi_mask))
        for _ in range(settings.max_iterations):
            # equation 1
            local_mean = cv2.GaussianBlur(masked_gradient, (settings.gradient_window_px,) * 2, 0)
            is_outlier = masked_gradient > local_mean + settings.sigmas * deviation  # equation 2
            candidate_mask |= is_outlier
            masked_gradient[is_outlier] = 0
            previous_statistic = mean + settings.sigmas * deviation  # equation 3
            mean, deviation = (
                value.item() for value in cv2.meanStdDev(masked_gradient, mask=roi_mask)
            )
            # equations 4, 5
            if previous_statistic - (mean + settings.sigmas * deviation) <= settings.stop_change:
                break
    if settings.dog:
        blurred = cv2.GaussianBlur(float_image, (settings.dog_window_px,) * 2, 0)  # equation 6
        candidate_mask |= blurred - float_image > settings.dog_threshold  # equations 7, 8
    return candidate_mask.view(np.uint8) & roi_mask, gradient


def find_region_boxes(candidate_mask, settings):
    """Return the boxes of the dilated mask's components that have enough candidate pixels."""
    dilated_mask = cv2.dilate(candidate_mask, np.ones((settings.dilate_px,) * 2, np.uint8))
    contours, hierarchy = cv2.findContours(dilated_mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    outer_contours = (contour for i, contour in enumerate(contours) if hierarchy[0, i, 3] < 0)
    return [
        (x, y, x + w, y + h)
        for x, y, w, h in map(cv2.boundingRect, outer_contours)
        if cv2.countNonZero(candidate_mask[y : y + h, x : x + w]) >= settings.min_marked_px
    ]


def merge_similar_boxes(image, gradient, boxes, settings):
    """Return one enclosing box for each connected group of nearby, similar boxes."""
    if not boxes:
        return []
    descriptors = (
        np.array(
            [
                np.ravel([cv2.meanStdDev(channel[y0:y1, x0:x1]) for channel in (image, gradient)])
                for x0, y0, x1, y1 in boxes
            ]
        )
        / 255
    )
    boxes = np.array(boxes)
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    labels = np.arange(len(boxes))
    for i, box in enumerate(boxes):
        has_overlap = (boxes[:, :2] < box[2:]).all(1) & (box[:2] < boxes[:, 2:]).all(1)
        # equation 9
        is_nearby = np.linalg.norm(centers - centers[i], axis=1) < settings.max_distance_px
        # equation 10
        is_similar = np.linalg.norm(descriptors - descriptors[i], axis=1) < settings.max_difference
        for linked_label in set(labels[(has_overlap | is_nearby) & is_similar]):
            labels[labels == linked_label] = labels[i]
    return [
        (*boxes[labels == label, :2].min(0), *boxes[labels == label, 2:].max(0))
        for label in set(labels)
    ]


def find_reference_candidates(frame, recipe):
    """Return the working image of `frame`, and the (N, 4) boxes of its candidates."""
    scale = 1 / recipe.shrink
    image = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    region = find_region(image, recipe.region)
    boxes = []
    if region.metal_fraction:
        candidate_mask, gradient = threshold_pixels(image, region.mask(image.shape), recipe.extract)
        boxes = merge_similar_boxes(
            image, gradient, find_region_boxes(candidate_mask, recipe.extract), recipe.merge
        )
    return image, np.array(boxes, np.int32).reshape(-1, 4)
