"""Names that appear in users' files and scripts, which renaming an identifier must not change.

`stored/public_names.txt` lists them. Add a key or option to that file deliberately: a new field of
a model's metadata changes `model_hash`, and a new field of `TrainingOptions` changes the hash that
identifies a checkpoint.
"""

from dataclasses import fields
from pathlib import Path
from typing import get_args

import typer
from pydantic import BaseModel

import millscan
from millscan.cli import app
from millscan.config.recipe import Recipe
from millscan.config.setup import Setup
from millscan.config.site import Site
from millscan.finders.postprocessing.applicability_domain import ApplicabilityDomain
from millscan.learn.training.options import TrainingOptions
from millscan.models.metadata import (
    ClassifierMetadata,
    DetectorMetadata,
    ExternalOnnxMetadata,
    LearntMetadata,
)
from millscan.simulation.ingot_defects import GENERATORS_BY_CLASS

SERIALIZED_MODELS = {
    "recipe": Recipe,
    "site": Site,
    "setup": Setup,
    "classifier model.json": ClassifierMetadata,
    "detector model.json": DetectorMetadata,
    "learnt model.json": LearntMetadata,
    "external model": ExternalOnnxMetadata,
    "experience.json": ApplicabilityDomain,
    "checkpoint": TrainingOptions,
}


def list_keys(annotation, visited):
    """Return the dotted keys of the models within `annotation` that are not yet in `visited`."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [key for argument in get_args(annotation) for key in list_keys(argument, visited)]
    if annotation in visited:
        return []
    visited.add(annotation)
    return [
        key
        for name, field in annotation.model_fields.items()
        for key in [f"{name}.{child}" for child in list_keys(field.annotation, visited)] or [name]
    ]


def list_public_names():
    """Return the current names, as lines in the format of `stored/public_names.txt`."""
    visited = set()
    groups = {name: list_keys(model, visited) for name, model in SERIALIZED_MODELS.items()}
    for name, command in typer.main.get_command(app).commands.items():
        options = (option for option in command.params if option.param_type_name == "option")
        groups[f"millscan {name}"] = [
            flag for option in options for flag in (*option.opts, *option.secondary_opts)
        ]
    groups["Find"] = [field.name for field in fields(millscan.Find)]
    groups["simulated classes"] = list(GENERATORS_BY_CLASS)
    return [f"{group}: {name}" for group, names in groups.items() for name in names]


def test_serialized_keys_and_command_options_match_stored_list():
    expected = (Path(__file__).parent / "stored" / "public_names.txt").read_text().splitlines()
    assert list_public_names() == expected


def test_all_exported_names_are_importable():
    assert [getattr(millscan, name).__name__ for name in millscan.__all__] == millscan.__all__
