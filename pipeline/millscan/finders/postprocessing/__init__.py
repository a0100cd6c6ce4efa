"""Post-processing of detections: novelty scoring, classification and the applicability domain."""
