"""Comparison of two runs on the same archive."""
