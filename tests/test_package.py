"""The package's layers, what importing it costs, and its documented examples."""

import ast
import doctest
import inspect
from pathlib import Path

import pytest
from support.processes import run_python

import dnnjit as dj

ROOT = Path(dj.__file__).parent
LAYERS = ["core", "expr", "forms", "ops", "jit", "isa", "cpu", "gpu", "runtime", "compiler", "api", "interop", "bench"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_package_has_a_place_among_the_layers():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS[:-1])  # the last one may import anything
def test_a_layer_imports_only_those_before_it(layer):
    allowed = tuple(f"dnnjit.{name}." for name in LAYERS[: LAYERS.index(layer) + 1])
    found = [(path.name, name) for path in (ROOT / layer).rglob("*.py") for name in imports(path)]
    if layer == "interop":  # a front end is a table onto the public names, which are those of the layers before it
        found = [item for item in found if item[1] not in ("dnnjit", "dnnjit.formulas", "dnnjit.formulas.X")]
    assert [item for item in found if item[1].startswith("dnnjit") and not f"{item[1]}.".startswith(allowed)] == []


def test_import_compiles_nothing_and_loads_no_optional_package():
    code = "print(dj.cache_info().compiles + dj.cache_info().disk_hits, *sys.modules)"
    kernels, *modules = run_python(code).split()
    assert kernels == "0"
    assert not {"torch", "scipy", "rich", "matplotlib", "dnnjit.bench", "dnnjit.backends.gpu"} & set(modules)


@pytest.mark.parametrize("name", [name for name in dj.__all__ if inspect.isfunction(getattr(dj, name))])
def test_every_public_function_has_an_example(name):
    assert ">>>" in getattr(dj, name).__doc__


@pytest.mark.parametrize("name", [name for name in dj.__all__ if ">>>" in (getattr(dj, name).__doc__ or "")])
def test_the_examples_in_docstrings_are_right(name):
    test = doctest.DocTestParser().get_doctest(getattr(dj, name).__doc__, {}, name, None, 0)
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0
