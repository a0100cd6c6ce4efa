"""Loaders for labeled image datasets in the common annotation formats and directory layouts."""
