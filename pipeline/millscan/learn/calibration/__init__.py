"""Calibration of a recipe on defect-free reference frames, and measurement of its sensitivity."""
