"""The `>>>` examples in docstrings give what they show."""

import doctest
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in (ROOT / "postrain").rglob("*.py")
    if " >>> " in path.read_text()
)


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_examples_give_what_they_show(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed
