"""Model directories and metadata, and the inference backends that load their networks."""
