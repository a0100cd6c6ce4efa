"""The Jinja environment, class palette and file output that all HTML pages share."""

import base64
import math
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import simplejpeg

from millscan.core.errors import ConfigError
from millscan.core.finds import BACKGROUND_LABEL
from millscan.images.crops import read_thumbnail_box
from millscan.pieces.masked import is_allowed_gap

# Six colors from Okabe and Ito's colorblind-safe palette, and three more.
_CLASS_COLORS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9",
    "#5d3a9b", "#7f6000", "#333333",
)  # fmt: skip


def create_palette(classes: Iterable[str]) -> Callable[[str], str]:
    """Return a function that maps a class name to a CSS color.

    Args:
        classes: The names that get one of nine colors, cycling in sorted order. Others are gray.
    """
    colors = {name: _CLASS_COLORS[i % len(_CLASS_COLORS)] for i, name in enumerate(sorted(classes))}
    return lambda name: colors.get(name, "#8c959f")


def create_template_environment(*packages: str) -> jinja2.Environment:
    """Create an autoescaping Jinja environment with the shared filters, globals and tests.

    Args:
        *packages: Packages whose templates are searched before those of `millscan.reports`.
    """
    loaders = [jinja2.PackageLoader(package) for package in (*packages, "millscan.reports")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["encode_base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["format_number"] = lambda value, decimals=0: f"{value:,.{decimals}f}"
    # Rounds down, so that a piece with any gap never displays 100% coverage.
    environment.filters["format_percent"] = lambda fraction: f"{int(fraction * 1000) / 10:g}%"
    # Rounds down, so that a defect just under a rule's limit is never displayed at that limit.
    environment.filters["format_size"] = lambda size_mm: (
        f"{math.floor(size_mm * 10 + 0.02) / 10:,.1f}".removesuffix(".0")
    )
    environment.filters["format_class_name"] = lambda name: (
        "not a defect" if name == BACKGROUND_LABEL else name or ""
    )
    environment.globals |= {
        "read_thumbnail_box": read_thumbnail_box,
        "read_aspect_ratio": _read_aspect_ratio,
        "get_current_time": partial(datetime.now, UTC),
    }
    environment.tests["allowed_gap"] = is_allowed_gap
    return environment


def _read_aspect_ratio(jpeg: bytes) -> float:
    """Return width / height from the JPEG header, rounded to 3 decimals."""
    height, width, *_ = simplejpeg.decode_jpeg_header(jpeg)
    return round(float(width / height), 3)


def write_page(path: Path, template: jinja2.Template, **template_context: Any) -> None:
    """Render `template` with `template_context` to `path` atomically, creating parent directories.

    Raises:
        ConfigError: `path` is a directory.
    """
    if path.is_dir():
        raise ConfigError(f"--out: {path} is a directory. Specify a file, such as {template.name}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}")
    temporary_path.write_text(template.render(template_context), "utf-8")
    temporary_path.replace(path)
