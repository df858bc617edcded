"""Finding and calling what a setting names as "module:name"."""

import hashlib
import importlib
import inspect
import operator
import re
import sys
import threading
import traceback
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from numpy.random import Generator

from feeder._core.errors import FeederError, SettingsError

# Libraries such as transformers import lazily and change globals as they load a model.
loading = threading.RLock()


def is_reference(text: str) -> bool:
    return re.fullmatch(r"[\w.]{2,}:[\w.]+", text) is not None


def load_reference(reference: str, folder: Path, setting: str) -> Any:
    """Modules beside the config file are found too."""
    module, _, name = reference.partition(":")
    if not module or not name or module == "__main__":
        raise SettingsError(
            f'`{setting} = "{reference}"` must be "module:name", in a module that the daemon can '
            "import: one beside the config file, or an installed one."
        )
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except Exception as error:
        if found := getattr(sys.modules.get(module), "__file__", None):
            raise SettingsError(
                f'`{setting} = "{reference}"`: {found} has no `{name}`. Correct the name, or '
                "rename your module if that is another one."
            ) from error
        raise SettingsError(
            f'Cannot load `{setting} = "{reference}"`: {error!r}. The module must lie in {folder} '
            "or be installed where the daemon runs."
        ) from error


def version_of(reference: str, function: object) -> str:
    """A hash of the modules that name and define the function, with any `version` of its own."""
    modules = sys.modules[reference.partition(":")[0]], inspect.getmodule(function)
    files = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    source = b"".join(file.read_bytes() for file in files if file.is_file())
    return f"{reference} {getattr(function, 'version', '')} {hashlib.blake2b(source).hexdigest()}"


class UserCode:
    """A function that is given `arguments` too; or a class, made from them once per thread."""

    def __init__(
        self, reference: str, arguments: Mapping[str, Any] | None, folder: Path, setting: str
    ) -> None:
        self.reference = reference
        self._arguments = arguments or {}
        self._folder = folder
        self._setting = setting
        self._of_thread = threading.local()

    @cached_property
    def target(self) -> Any:
        target = load_reference(self.reference, self._folder, self._setting)
        if not callable(target):
            raise SettingsError(
                f'`{self._setting} = "{self.reference}"` must name a function or a class.'
            )
        return target

    @cached_property
    def source_version(self) -> str:
        if self.reference.startswith("feeder."):
            # A new release must not make stored values stale by rewording its recipes' code.
            return f"{self.reference} {self.stated_version}"
        return version_of(self.reference, self.target)

    @property
    def stated_version(self) -> str:
        return str(getattr(self.target, "version", ""))

    @property
    def function(self) -> Any:
        if not isinstance(self.target, type):
            return partial(self.target, **self._arguments)
        if not hasattr(self._of_thread, "instance"):
            try:
                with loading:
                    self._of_thread.instance = self.target(**self._arguments)
            except Exception as error:
                raise SettingsError(f"Cannot set up {self.reference}: {error!r}") from error
        return self._of_thread.instance

    def call(self, *values: object) -> object:
        try:
            return self.function(*values)
        except FeederError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            if not frames and isinstance(error, TypeError):
                last = ", the last a generator" if isinstance(values[-1], Generator) else ""
                raise SettingsError(
                    f"Cannot call {self.reference}: {error}. It is given {len(values)} values"
                    f"{last}, and then any `arguments` by name."
                ) from error
            # The user's own line says more than one deep in a library.
            own = [frame for frame in frames if frame.filename == frames[0].filename]
            where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
            raise FeederError(f"{self.reference} raised {error!r}{where}.") from error
