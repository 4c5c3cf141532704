"""Imports between the top-level packages of stream/ go one way, and models/ imports nothing from stream/."""

import ast
import graphlib

from support.commands import REPOSITORY_ROOT

LAYERS = [
    {"wire", "settings", "options", "config", "errors"},
    {"engine"},
    {"state", "datasets", "metrics"},
    {"evaluation", "training"},
    {"serving", "reports", "monitoring"},
    {"kafka", "studies"},
    {"predictor", "evaluation_api", "river"},
    {"cli", "__init__", "__main__"},
]
LAYER_BY_PACKAGE = {package: index for index, packages in enumerate(LAYERS) for package in packages}


def iterate_relative_imports(directory):
    """Yield the path components of each module under `directory` with each of its relative imports."""
    for path in directory.rglob("*.py"):
        components = path.relative_to(directory).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                yield components, node


def find_package_dependencies():
    """Return the other top-level packages of stream/ that each one imports."""
    dependencies = {package: set() for package in LAYER_BY_PACKAGE}
    for components, node in iterate_relative_imports(REPOSITORY_ROOT / "stream"):
        imported_package = (node.module or node.names[0].name).partition(".")[0]
        if node.level == len(components) and imported_package != components[0]:
            dependencies[components[0]].add(imported_package)
    return dependencies


def test_no_package_imports_a_higher_layer():
    upward_imports = [
        f"{package} imports {dependency}"
        for package, dependencies in find_package_dependencies().items()
        for dependency in dependencies
        if LAYER_BY_PACKAGE[dependency] > LAYER_BY_PACKAGE[package]
    ]
    assert upward_imports == []


def test_packages_have_no_import_cycle():
    dependencies = find_package_dependencies()
    dependencies["settings"].remove("wire")  # It imports only wire/times.py, which imports nothing of the project.
    sorted_packages = graphlib.TopologicalSorter(dependencies).static_order()  # Raises on a cycle.
    assert set(sorted_packages) == set(LAYER_BY_PACKAGE)


def test_models_import_nothing_outside_their_package():
    imports = iterate_relative_imports(REPOSITORY_ROOT / "models")
    assert [components for components, node in imports if node.level > len(components)] == []
