"""Typed settings models, validated once at load: recipes (inspection) and sites (cameras)."""
