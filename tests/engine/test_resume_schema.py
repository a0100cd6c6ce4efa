"""Compatibility and validation of the stored resume state."""

import json
import tarfile
from dataclasses import is_dataclass
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from millscan.core.block_store import BlockStore
from millscan.engine.resume_schema import FORMAT, STORED_KEYS, deserialize_state, serialize_state
from millscan.engine.resume_state import ResumeState


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("resume")
    with tarfile.open(Path(__file__).parents[1] / "stored" / "format-3.tar.xz") as archive:
        archive.extractall(directory, [member for member in archive if "/.resume" in member.name])
    return directory


def select_keys(document, template):
    """Return `document` with only the keys and tuple fields that `template` has, at every depth."""
    if isinstance(template, dict):
        return {key: select_keys(document[key], value) for key, value in template.items()}
    if isinstance(template, list):
        return [select_keys(*pair) for pair in zip(document, template, strict=False)]
    return document


@pytest.mark.parametrize("run_name", ["unfinished", "live"])
def test_released_state_round_trips_without_loss(stored_directory, run_name):
    content = (stored_directory / run_name / ".resume.json").read_bytes()
    block_store = BlockStore(stored_directory / run_name / ".resume")
    state = deserialize_state(content, block_store)
    expected = json.loads(content) | {"format": FORMAT}
    assert select_keys(json.loads(serialize_state(state, block_store)), expected) == expected


@pytest.mark.parametrize(
    "key", ["followers", "ledger", "history", "last_file", "votes", "reached", "inspected_m2"]
)
def test_unknown_key_is_rejected_at_every_depth(stored_directory, key):
    content = (stored_directory / "live/.resume.json").read_text()
    assert f'"{key}":' in content
    modified_content = content.replace(f'"{key}":', f'"unknown": 1, "{key}":', 1)
    with pytest.raises(ValueError, match="unknown"):
        deserialize_state(modified_content.encode(), BlockStore(stored_directory))


def test_newer_format_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="format 99 is newer"):
        deserialize_state(b'{"format": 99}', BlockStore(tmp_path))


def test_every_state_class_has_stored_keys():
    def collect_dataclasses(annotation):
        if isinstance(annotation, type) and is_dataclass(annotation):
            return {annotation}.union(
                *map(collect_dataclasses, get_type_hints(annotation).values())
            )
        return set().union(*map(collect_dataclasses, get_args(annotation)))

    assert collect_dataclasses(ResumeState) == STORED_KEYS.keys()
