"""Finds the source code that a kernel depends on, by following its module's imports."""

import ast
import functools
from importlib.resources import files

_ROOT = __name__.partition(".")[0]


def imported_sources(*modules: str) -> dict[str, bytes]:
    """Return the source of these modules and of all that they import, directly or not, by name.

    Other libraries are left out. Imports must be absolute, as they are everywhere in Feeder.
    """
    sources: dict[str, bytes] = {}
    pending = list(modules)
    while pending:
        module = pending.pop()
        if module not in sources and (source := _read_source(module)) is not None:
            sources[module] = source
            pending += _find_imports(source)
    return sources


def _read_source(module: str) -> bytes | None:
    """Return None if the name is not that of a module in Feeder."""
    root, *parts = module.split(".")
    if root != _ROOT:
        return None
    for name in ("/".join([*parts, "__init__.py"]), "/".join(parts) + ".py"):
        if (file := files(root).joinpath(name)).is_file():
            return file.read_bytes()
    return None


@functools.cache
def _find_imports(source: bytes) -> tuple[str, ...]:
    modules = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            # In `from a import b`, `b` is either a module or something that `a` defines.
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                modules.append(str(node.module) if _read_source(name) is None else name)
    return tuple(modules)
