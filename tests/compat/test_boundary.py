"""Patches of dependencies stay in postrain/compat, and none comes without a test."""

import ast
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from postrain.compat.patching import patched
from tests.compat import signatures

ROOT = Path(__file__).parents[2]
COMPAT = ROOT / "postrain/compat"
MODULES = sorted((ROOT / "postrain").rglob("*.py"))


def imported_names(tree):
    """Returns the full name of each thing that a module imports from a dependency, by the name that it has there."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                names[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    own = {"postrain", *sys.stdlib_module_names}
    return {local: full for local, full in names.items() if full.partition(".")[0] not in own}


def dependency_names(path, assigned_only):
    """Returns the full names of what a module uses of its dependencies, or of what it assigns to in them."""
    tree = ast.parse(path.read_text())
    imported = imported_names(tree)
    used = [] if assigned_only else list(imported)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (isinstance(node.ctx, ast.Store) or not assigned_only):
            used.append(ast.unparse(node))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "patched"):
            used.append(f"{ast.unparse(node.args[0])}.{ast.unparse(node.args[1]).strip("'")}")
    parts = (name.partition(".") for name in used)
    return {imported[root] + dot + rest for root, dot, rest in parts if root in imported}


def test_no_module_outside_compat_assigns_into_a_dependency_or_uses_the_private_api_of_ray_or_hydra():
    found = []
    for path in MODULES:
        if not path.is_relative_to(COMPAT):
            used = dependency_names(path, assigned_only=False)
            private = {name for name in used if name.startswith(("ray.", "hydra.")) and "._" in name}
            found += [f"{path.name}: {name}" for name in private | dependency_names(path, assigned_only=True)]
    assert not found


def test_each_name_that_compat_assigns_to_is_pinned():
    patches = set().union(*(dependency_names(path, assigned_only=True) for path in COMPAT.rglob("*.py")))
    functions = signatures.RAY | signatures.HYDRA | signatures.MEGATRON | signatures.VLLM
    pinned = {name.replace(":", ".") for name in functions}
    classes = {name.rpartition(".")[0] for name in pinned}
    assert patches >= signatures.VALUES
    assert not patches - pinned - classes - signatures.VALUES


@pytest.mark.parametrize("line", ["from unittest.mock import patch", "from unittest import mock", "import mock"])
def test_the_linter_refuses_a_mock_library_in_the_product_but_not_in_tests(line):
    def refused(path):
        command = [sys.executable, "-m", "ruff", "check", "--stdin-filename", path]
        return "is banned" in subprocess.run(command, input=line, cwd=ROOT, capture_output=True, text=True).stdout

    assert refused("postrain/compat/new.py")
    assert not refused("tests/test_new.py")


def test_a_patch_is_taken_back_after_an_error():
    owner = SimpleNamespace(value="original")
    with pytest.raises(ZeroDivisionError), patched(owner, "value", "replacement"):
        assert owner.value == "replacement"
        raise ZeroDivisionError
    assert owner.value == "original"


def test_a_name_that_has_moved_cannot_be_patched():
    with pytest.raises(KeyError, match="moved"), patched(SimpleNamespace(), "moved", None):
        pass
