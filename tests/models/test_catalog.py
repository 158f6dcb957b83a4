"""The builders need PyTorch and run only for a missing model, so their source is checked here."""

import ast
from pathlib import Path

from tests.models.catalog import CATALOG


def test_every_recipe_names_a_builder_that_exists():
    builders = {
        f"{path.stem}.{node.name}"
        for path in (Path(__file__).parent / "builders").glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef)
    }
    assert {recipe.builder for recipe in CATALOG.values()} - builders == set()
