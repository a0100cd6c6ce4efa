"""Parsing of the files that list a dataset's classes."""

from dataclasses import dataclass, field
from pathlib import Path

from millscan.config.settings import read_yaml
from millscan.core.csv_reader import read_utf8_text
from millscan.core.errors import ConfigError

_CLASS_LIST_FILE_NAMES = frozenset(
    {"classes.txt", "classes.names", "class_names.txt", "obj.names", "labels.txt", "labelmap.txt"}
)
YAML_SUFFIXES = frozenset({".yaml", ".yml"})


@dataclass(frozen=True, slots=True)
class ClassList:
    """The class names that one file declares.

    Attributes:
        names: The names, in order of class index.
        names_by_color: The names by mask color, packed as 0xRRGGBB.
        has_keypoints: Whether the file is a YOLO data file that declares `kpt_shape`.
    """

    names: list[str] = field(default_factory=list)
    names_by_color: dict[int, str] = field(default_factory=dict)
    has_keypoints: bool = False


def is_class_list(path: Path) -> bool:
    """Return whether the file name of `path` is that of a class list. The file is not read."""
    return path.name.lower() in _CLASS_LIST_FILE_NAMES or path.suffix.lower() in {
        *YAML_SUFFIXES,
        ".labels",
    }


def read_class_list(path: Path) -> ClassList:
    """Parse a class list.

    Args:
        path: A YOLO data file, CVAT's `labelmap.txt` with `name:red,green,blue` on each line, or a
            text file with one name per line.

    Raises:
        ConfigError: The file is unreadable or malformed.
    """
    try:
        if path.suffix.lower() in YAML_SUFFIXES:
            content = read_yaml(path)
            names = content.get("names") or []
            if isinstance(names, dict):
                names = [names.get(str(i), str(i)) for i in range(max(map(int, names)) + 1)]
            return ClassList(list(names), has_keypoints="kpt_shape" in content)
        lines = list(filter(None, map(str.strip, read_utf8_text(path).splitlines())))
        if path.name.lower() != "labelmap.txt":
            return ClassList([line for line in lines if line != "__ignore__"])
        rows = [line.split(":") for line in lines if not line.startswith("#")]
        names_by_color = {
            int.from_bytes(map(int, row[1].split(","))): row[0] for row in rows if row[1:]
        }
        return ClassList([row[0] for row in rows], names_by_color)
    except ValueError as error:
        raise ConfigError(f"The class list {path} cannot be parsed: {error}") from error
