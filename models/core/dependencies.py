"""The transitive imports of a module, found by static analysis.

Nothing is imported, so the result is the same whatever a process has loaded so far.
"""

import ast
import contextlib
import functools
import importlib.util
import itertools
import pkgutil
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

_IMPORT_KEYWORD = re.compile(rb"import\b(?<!\wimport)")
_TOP_LEVEL_LINE = re.compile(rb"\n(?=[\w@])")


@functools.cache
def _find_spec(name: str) -> ModuleSpec | None:
    """None if `name` is not a module."""
    if module := sys.modules.get(name):
        return module.__spec__ or importlib.util.spec_from_file_location(name, getattr(module, "__file__", ""))
    parent_name = name.rpartition(".")[0]
    if not parent_name:
        return importlib.util.find_spec(name)
    parent = _find_spec(parent_name)
    if parent is None or parent.submodule_search_locations is None:
        return None
    if parent_name in sys.modules:
        return importlib.util.find_spec(name)  # It consults the finders of editable installs, but imports the parent.
    finders = filter(None, map(pkgutil.get_importer, parent.submodule_search_locations))
    return next(filter(None, (finder.find_spec(name) for finder in finders)), None)


@functools.cache
def _read_source(name: str) -> bytes:
    """Empty for a namespace package."""
    spec = _find_spec(name)
    return Path(spec.origin).read_bytes() if spec and spec.has_location and spec.origin else b""


def _parse_imports(source: bytes) -> Iterator[ast.Import | ast.ImportFrom]:
    """Every import statement, at any depth. For speed, parsing stops after the last `import` keyword if it can."""
    keywords = list(_IMPORT_KEYWORD.finditer(source))
    if not keywords:
        return
    next_statement = _TOP_LEVEL_LINE.search(source, keywords[-1].end())
    try:
        tree = ast.parse(source[: next_statement.start()] if next_statement else source)
    except SyntaxError:  # The prefix ends inside a statement.
        tree = ast.parse(source)
    yield from (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))


@functools.cache
def _list_imported_names(name: str) -> list[str]:
    """The absolute names that module `name` imports. Some are attributes rather than modules."""
    spec = _find_spec(name)
    if spec is None or not (spec.origin or "").endswith(".py"):
        return []
    names: list[str] = []
    for statement in _parse_imports(_read_source(name)):
        if isinstance(statement, ast.Import):
            for alias in statement.names:  # `import a.b` also makes the attributes of `a` reachable.
                names += itertools.accumulate(alias.name.split("."), "{}.{}".format)
            continue
        with contextlib.suppress(ImportError):  # A relative import that leaves the top-level package binds nothing.
            origin = importlib.util.resolve_name("." * statement.level + (statement.module or ""), spec.parent)
            names += origin, *(f"{origin}.{alias.name}" for alias in statement.names)
    return names


def collect_sources(name: str) -> dict[str, bytes]:
    """The source of module `name` and of its transitive imports, within its top-level package and this one."""
    top_level_names = {name.partition(".")[0], __name__.partition(".")[0]}
    sources: dict[str, bytes] = {}
    pending = [name]
    while pending:
        current = pending.pop()
        if current not in sources and current.partition(".")[0] in top_level_names and _find_spec(current):
            sources[current] = _read_source(current)
            pending += _list_imported_names(current)
    return sources
