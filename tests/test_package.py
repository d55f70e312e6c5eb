"""The package's layers, what importing it costs, and its documented examples."""

import ast
import doctest
import graphlib
import inspect
from pathlib import Path

import pytest
from support.processes import run_python

import dnnjit as dj

ROOT = Path(dj.__file__).parent
# Each package or module imports only those before it.
LAYERS = [
    "core",
    "expr",
    "formulas",
    "ir",
    "ops",
    "backward",
    "jit",
    "machine",
    "backends",
    "runtime",
    "compiler",
    "storage",
    "frontends",
]
LAYERS += ["ukernel", "onnx", "torch", "bench", "cli", "__main__"]
MODULES = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
MODULES = {name.removesuffix(".__init__"): path for name, path in MODULES.items()}


def imports(path):
    """The library's modules that a file imports anywhere, but for those that only its annotations name."""
    tree = ast.parse(path.read_text())
    tree.body = [n for n in tree.body if not (isinstance(n, ast.If) and ast.unparse(n.test) == "TYPE_CHECKING")]
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            found |= {own if (own := f"{node.module}.{x.name}") in MODULES else node.module for x in node.names}
    return found & MODULES.keys()


def test_a_layer_imports_only_those_before_it():
    def place(module):
        return LAYERS.index(module.split(".")[1] if "." in module else "frontends")  # the public names come with those

    pairs = [(module, other) for module, path in MODULES.items() for other in imports(path)]
    assert [(module, other) for module, other in pairs if place(other) > place(module)] == []


def test_there_is_no_circle_of_imports():
    graphlib.TopologicalSorter({module: imports(path) for module, path in MODULES.items()}).prepare()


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
