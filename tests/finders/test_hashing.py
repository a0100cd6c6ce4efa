"""Tests for what the recipe hash covers."""

import ast
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import millscan
from millscan.config.recipe import Recipe
from millscan.core import parameters
from millscan.finders.setups import create_hashed_recipe

SOURCE_DIRECTORY = Path(millscan.__file__).parent


def import_all_modules():
    for package in ("finders", "images"):
        for module in pkgutil.walk_packages([SOURCE_DIRECTORY / package], f"millscan.{package}."):
            import_module(module.name)


def test_hash_ignores_name_and_default_valued_settings():
    class LaterRecipe(Recipe):
        added_in_a_later_release: int = 1

    expected_hash = create_hashed_recipe(Recipe()).hash
    assert (
        create_hashed_recipe(LaterRecipe()).hash
        == create_hashed_recipe(Recipe(name="other", shrink=2)).hash
        == expected_hash
    )
    assert create_hashed_recipe(Recipe(shrink=3)).hash != expected_hash


@pytest.mark.parametrize(
    ("recipe_name", "group", "is_covered"),
    [
        *(("default", group, True) for group in ("images", "damage", "segmentation", "fusion")),
        ("default", "tuning-general", True),
        ("default", "tuning-milled", False),
        ("ingot", "domain", True),
        ("ingot", "segmentation", False),
        ("paper", "paper", True),
        ("strip", "detector", True),
    ],
)
def test_hash_covers_exactly_the_parameter_groups_in_use(
    monkeypatch, recipe_name, group, is_covered
):
    import_all_modules()
    recipe = millscan.load_recipe(recipe_name)
    original_hash = create_hashed_recipe(recipe).hash
    monkeypatch.setitem(parameters._PARAMETERS, min(parameters.get_parameters([group])), "changed")
    assert (create_hashed_recipe(recipe).hash != original_hash) == is_covered


@pytest.mark.slow
@pytest.mark.parametrize("recipe_name", ["default", "ingot", "paper", "strip"])
def test_hash_does_not_depend_on_which_modules_are_imported(recipe_name):
    script = (
        f"import millscan; from {create_hashed_recipe.__module__} "
        f"import {create_hashed_recipe.__name__} as hash_recipe;"
        f"print(hash_recipe(millscan.load_recipe({recipe_name!r})).hash)"
    )
    import_all_modules()
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == create_hashed_recipe(millscan.load_recipe(recipe_name)).hash


def test_every_numeric_constant_of_the_finders_is_a_declared_parameter():
    undeclared = [
        f"{path.name}: {ast.unparse(statement)}"
        for path in (SOURCE_DIRECTORY / "finders").rglob("*.py")
        for statement in ast.parse(path.read_text()).body
        if isinstance(statement, ast.Assign)
        and path.name != "columns.py"  # array indices
        and ast.unparse(statement.targets[0]) != "FORMAT"
        and all(
            isinstance(
                node, ast.Tuple | ast.UnaryOp | ast.BinOp | ast.operator | ast.unaryop | ast.Load
            )
            or (isinstance(node, ast.Constant) and isinstance(node.value, int | float))
            for node in ast.walk(statement.value)
        )
    ]
    assert undeclared == []
