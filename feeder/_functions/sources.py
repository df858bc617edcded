"""Copies the source of users' modules, so that a later process runs the same version of them.

Without this, a process that starts after an edit would store new code's results under the old key.
"""

import linecache
import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

# For each module's name, its file and what that held.
Sources = dict[str, tuple[str, bytes]]

_STANDARD_LIBRARY = f"{Path(os.__file__).parent}{os.sep}"


def read_sources(packages: Collection[str] = ()) -> Sources:
    """The source of the imported modules, except of installed ones that are not in `packages`."""
    sources = {}
    for name, module in sys.modules.copy().items():
        spec, package = _spec_of(module), name.partition(".")[0]
        if not spec or spec.name != name or package == "feeder":
            continue
        file = spec.origin or ""
        is_installed = file.startswith(_STANDARD_LIBRARY) or f"-packages{os.sep}" in file
        if file.endswith(".py") and (package in packages or not is_installed):
            with suppress(OSError):
                sources[name] = file, Path(file).read_bytes()
    return sources


class SourceFinder:
    """An import hook that loads modules from copies of their source, and not from their files."""

    def __init__(self) -> None:
        self._sources: Sources = {}

    def add(self, sources: Sources) -> None:
        for name, source in sources.items():
            if self._sources.get(name, source) != source:
                sys.modules.pop(name, None)  # it was edited between the loading of two functions
        self._sources |= sources

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        file, source = self._sources[name]
        return spec_from_file_location(name, file, loader=_CopyLoader(name, file, source))


class _CopyLoader(SourceFileLoader):
    """Loads one module from a copy of its source."""

    def __init__(self, name: str, file: str, source: bytes) -> None:
        super().__init__(name, file)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        # `inspect.getsource` reads this cache, and compilers such as TorchScript use that.
        lines = decode_source(self._source).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._source), None, lines, self.path
        return compile(self._source, self.path, "exec", dont_inherit=True)


def _spec_of(module: object) -> ModuleSpec | None:
    """Unlike `module.__spec__`, this does not make a lazy module load itself."""
    if not issubclass(type(module), ModuleType):
        return None
    spec = object.__getattribute__(module, "__dict__").get("__spec__")
    return spec if isinstance(spec, ModuleSpec) else None
