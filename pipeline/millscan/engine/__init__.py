"""The pipeline stages, and the inline engine that runs them in one process."""
