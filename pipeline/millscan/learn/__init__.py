"""Model training, evaluation and calibration."""
