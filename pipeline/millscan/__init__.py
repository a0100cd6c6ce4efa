"""Streaming surface inspection for metal lines."""

import importlib
from typing import TYPE_CHECKING, Any

from millscan.core.errors import ConfigError, MillscanError, UnreadableError
from millscan.core.telemetry import disable_telemetry

if TYPE_CHECKING:
    from millscan.api import Summary, run
    from millscan.comparison.changes import compare
    from millscan.config.site import load_site
    from millscan.core.finds import Finds
    from millscan.engine.inspection import Find, Inspection
    from millscan.engine.inspector import Answer, Classifier, Inspector, inspect
    from millscan.finders.base import Finder
    from millscan.finders.recipes import load_recipe
    from millscan.ingest.stream import Grab
    from millscan.results.regrade import regrade

__all__ = [
    "Answer",
    "Classifier",
    "ConfigError",
    "Find",
    "Finder",
    "Finds",
    "Grab",
    "Inspection",
    "Inspector",
    "MillscanError",
    "Summary",
    "UnreadableError",
    "compare",
    "inspect",
    "load_recipe",
    "load_site",
    "regrade",
    "run",
]
_MODULE_BY_EXPORT = {
    "Summary": "millscan.api",
    "run": "millscan.api",
    "load_site": "millscan.config.site",
    "Finds": "millscan.core.finds",
    "Find": "millscan.engine.inspection",
    "Inspection": "millscan.engine.inspection",
    "Answer": "millscan.engine.inspector",
    "Classifier": "millscan.engine.inspector",
    "Inspector": "millscan.engine.inspector",
    "inspect": "millscan.engine.inspector",
    "Finder": "millscan.finders.base",
    "load_recipe": "millscan.finders.recipes",
    "Grab": "millscan.ingest.stream",
    "regrade": "millscan.results.regrade",
    "compare": "millscan.comparison.changes",
}

disable_telemetry()


def __getattr__(name: str) -> Any:
    """Import the public object `name` on first access, so that `millscan --help` starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'millscan' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_EXPORT[name]), name)
