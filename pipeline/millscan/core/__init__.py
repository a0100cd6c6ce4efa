"""Types and utilities that all other packages share: arrays, boxes, detections, files, errors."""
