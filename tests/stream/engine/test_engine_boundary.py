"""Source outside stream/engine/ uses only the engine's public interface."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from nextapp.stream import engine as engine_package
from nextapp.stream.engine import Engine
from nextapp.stream.settings import EngineSettings
from support.commands import REPOSITORY_ROOT

ENGINE_PACKAGE = engine_package.__name__
PUBLIC_NAMES = {name for names in engine_package.PUBLIC_NAMES_BY_MODULE.values() for name in names}


def iter_outside_modules():
    """Yield the relative path, the package name and the syntax tree of each source module outside the engine."""
    for path in sorted([*REPOSITORY_ROOT.glob("stream/**/*.py"), *REPOSITORY_ROOT.glob("models/**/*.py")]):
        relative_path = path.relative_to(REPOSITORY_ROOT)
        if not relative_path.is_relative_to("stream/engine"):
            yield relative_path, ".".join(["nextapp", *relative_path.parent.parts]), ast.parse(path.read_text())


def find_private_imports(tree, package):
    imported_names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imported_names += [f"{module}.{alias.name}" for alias in node.names]
    allowed_names = {f"{ENGINE_PACKAGE}.{name}" for name in PUBLIC_NAMES}
    return [
        name for name in imported_names if f"{name}.".startswith(f"{ENGINE_PACKAGE}.") and name not in allowed_names
    ]


def find_private_accesses(tree, engine):
    """Return each use of a private attribute of `engine`, and each non-public attribute of a variable named engine."""
    attributes = {name for name in dir(engine) if not name.startswith("__")}
    private_attributes = {name for name in attributes if name.startswith("_")}
    accesses = []
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute):
            continue
        owner = ast.unparse(node.value)
        is_private = node.attr in private_attributes and owner != "self"
        is_undeclared = owner.rpartition(".")[2].lstrip("_") == "engine" and node.attr not in attributes
        if is_private or is_undeclared:
            accesses.append(ast.unparse(node))
    return accesses


@pytest.fixture(scope="module")
def engine():
    return Engine(EngineSettings(models=("recent",)))


def test_outside_modules_import_only_public_names():
    violations = {
        str(path): names
        for path, package, tree in iter_outside_modules()
        if (names := find_private_imports(tree, package))
    }
    assert violations == {}


def test_outside_modules_use_only_public_engine_attributes(engine):
    violations = {
        str(path): names for path, _, tree in iter_outside_modules() if (names := find_private_accesses(tree, engine))
    }
    assert violations == {}


@pytest.mark.parametrize(
    "source",
    [
        "from ..engine._state import PartitionState",
        "from ..engine.engine import Engine",
        "from ..engine import state",
        "from .. import engine",
        "import nextapp.stream.engine.users.cache",
    ],
)
def test_private_import_is_detected(source):
    assert find_private_imports(ast.parse(source), "nextapp.stream.serving")


@pytest.mark.parametrize(
    "source", ["engines[0]._state.items", "self.status.engine._user_cache", "self._engine._user_cache"]
)
def test_private_access_is_detected(source, engine):
    assert find_private_accesses(ast.parse(source), engine)


def test_public_names_match_the_imports_for_type_checkers():
    tree = ast.parse(Path(engine_package.__file__).read_text())
    imported_names = {
        node.module: sorted(alias.name for alias in node.names)
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.level
    }
    assert imported_names == {module: sorted(names) for module, names in engine_package.PUBLIC_NAMES_BY_MODULE.items()}
    assert all(hasattr(engine_package, name) for name in PUBLIC_NAMES)


def test_importing_the_package_loads_no_submodule():
    script = (
        f"import sys, {ENGINE_PACKAGE}; print([name for name in sys.modules if name.startswith('{ENGINE_PACKAGE}.')])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
