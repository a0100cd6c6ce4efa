"""Environment variables that stop our dependencies from contacting external hosts.

Each is read when its library is first imported, so `millscan/__init__.py` applies them.
"""

import os

_ENVIRONMENT_OVERRIDES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    # Under `uv run`, Ray would otherwise upload the working directory.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def disable_telemetry() -> None:
    """Set the environment variables that stop libraries from sending usage reports."""
    os.environ.update(_ENVIRONMENT_OVERRIDES)
