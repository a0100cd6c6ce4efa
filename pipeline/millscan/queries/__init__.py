"""Queries over results, reviewer labels and decisions, independent of any web framework."""
