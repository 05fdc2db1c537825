"""The package's imports follow docs/architecture.md. Lazy, local and TYPE_CHECKING imports count like any other."""

import ast
import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = "lightning_mcdu"
LIGHTNING_PACKAGES = {"lightning", "lightning_fabric", "pytorch_lightning"}


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def get_layer_name(module):
    """Return the top-level module or subpackage that contains ``module``; empty for the package's ``__init__``."""
    return module.removeprefix(PACKAGE).removeprefix(".").partition(".")[0]


def find_imports(path):
    """Yield the dotted name of everything that the file imports: ``a.b`` for ``from a import b``."""
    parent_package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), parent_package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def find_dependencies(module):
    """Return the package's modules that ``module`` imports, or imports a name from."""
    names = (name for name in IMPORTS[module] if name.partition(".")[0] == PACKAGE)
    return {name if name in PATHS else name.rpartition(".")[0] for name in names}


PATHS = {get_module_name(path): path for path in (ROOT / PACKAGE).rglob("*.py")}
IMPORTS = {module: set(find_imports(path)) for module, path in PATHS.items()}


def test_modules_import_only_from_lower_layers():
    table = (ROOT / "docs/architecture.md").read_text().split("### Layers")[1].split("##")[0]
    rows = [re.findall(r"`(\w+)", line.split("|")[1]) for line in table.splitlines() if line.startswith("| `")]
    depths = {name: depth for depth, names in enumerate([[""], *rows]) for name in names}
    assert depths.keys() == set(map(get_layer_name, PATHS))
    violations = []
    for module in PATHS:
        layer = get_layer_name(module)
        imported_layers = set(map(get_layer_name, find_dependencies(module))) - {layer}
        violations += [(module, imported) for imported in imported_layers if depths[imported] <= depths[layer]]
    assert violations == []


def test_there_is_no_import_cycle():
    try:
        TopologicalSorter({module: find_dependencies(module) for module in PATHS}).prepare()
    except CycleError as error:
        pytest.fail(f"Import cycle: {' imports '.join(reversed(error.args[1]))}")


def test_only_the_callback_and_the_trainer_package_import_lightning():
    importers = [
        module for module, names in IMPORTS.items() if LIGHTNING_PACKAGES & {name.partition(".")[0] for name in names}
    ]
    assert importers
    assert [module for module in importers if get_layer_name(module) not in ("callback", "trainer")] == []


def test_the_package_does_not_use_unittest():
    importers = [module for module, names in IMPORTS.items() if any(name.startswith("unittest") for name in names)]
    assert importers == []


def test_the_package_does_not_call_locals():
    callers = [
        module
        for module, path in PATHS.items()
        if any(isinstance(node, ast.Name) and node.id == "locals" for node in ast.walk(ast.parse(path.read_text())))
    ]
    assert callers == []


LAZY_IMPORT_SCRIPT = """
import pickle
import sys

import lightning_mcdu

assert set(lightning_mcdu.__all__) <= set(dir(lightning_mcdu))
assert not hasattr(lightning_mcdu, "undefined_name")
assert issubclass(lightning_mcdu.MCDropoutError, ValueError)
assert not {"torch", "numpy", "lightning", "pytorch_lightning"} & sys.modules.keys()

from lightning_mcdu import MCDropoutUncertainty, functional, load_result

assert functional is sys.modules["lightning_mcdu.functional"]
assert pickle.loads(pickle.dumps(load_result)) is load_result
assert type(pickle.loads(pickle.dumps(MCDropoutUncertainty()))) is MCDropoutUncertainty
assert not {"lightning", "pytorch_lightning"} & sys.modules.keys()
"""


def test_torch_and_lightning_are_imported_only_when_a_name_needs_them():
    subprocess.run([sys.executable, "-c", LAZY_IMPORT_SCRIPT], cwd=ROOT, check=True)
