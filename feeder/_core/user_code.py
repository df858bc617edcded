"""Imports and calls the functions and classes that settings name as "module:name"."""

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

# Libraries such as transformers import lazily and change globals as they load a model,
# so only one thread at a time may load one.
model_load_lock = threading.RLock()


class UserCode:
    """A user's function or class, named in a setting as "module:name" and imported on first use.

    A function gets `arguments` as keywords in every call. A class is constructed from them once per
    thread, and its instance is called.
    """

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
        """A string that changes when the function's code or its `version` attribute changes."""
        if self.reference.startswith("feeder."):
            # Stored features must stay valid when a release only rewords its recipes' code.
            return f"{self.reference} {self.stated_version}"
        return function_version(self.reference, self.target)

    @property
    def stated_version(self) -> str:
        return str(getattr(self.target, "version", ""))

    @property
    def function(self) -> Any:
        if not isinstance(self.target, type):
            return partial(self.target, **self._arguments)
        if not hasattr(self._of_thread, "instance"):
            try:
                with model_load_lock:
                    self._of_thread.instance = self.target(**self._arguments)
            except (Exception, SystemExit) as error:
                raise SettingsError(f"Cannot set up {self.reference}: {error!r}") from error
        return self._of_thread.instance

    def call(self, *values: object) -> object:
        """Calls the function. What it raises becomes an error that names the user's line."""
        try:
            return self.function(*values)
        except FeederError:
            raise
        except (Exception, SystemExit) as error:
            location = error_location(error)
            if not location and isinstance(error, TypeError):
                last = (
                    ", of which the last is a random number generator"
                    if isinstance(values[-1], Generator)
                    else ""
                )
                raise SettingsError(
                    f"Cannot call {self.reference}: {error}. It is given {len(values)} values"
                    f"{last}, and then any `arguments` by name."
                ) from error
            raise FeederError(f"{self.reference} raised {error!r}{location}.") from error


def is_reference(text: str) -> bool:
    return re.fullmatch(r"[\w.]{2,}:[\w.]+", text) is not None


def load_reference(reference: str, folder: Path, setting: str) -> Any:
    """Imports "module:name" from an installed module, or from one in `folder`."""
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
        if isinstance(error, SyntaxError):
            raise SettingsError(
                f'Cannot load `{setting} = "{reference}"`: {error.filename}, line {error.lineno}: '
                f"{error.msg}. Correct that line."
            ) from error
        if found := getattr(sys.modules.get(module), "__file__", None):
            raise SettingsError(
                f'`{setting} = "{reference}"`: {found} has no `{name}`. Correct the name, or '
                "rename your module if Python imported another module with the same name."
            ) from error
        raise SettingsError(
            f'Cannot load `{setting} = "{reference}"`: {error!r}. The module must be in {folder} '
            "or be installed where the daemon runs."
        ) from error


def function_version(reference: str, function: object) -> str:
    """Hashes the modules that name and define `function`, and adds its `version` attribute."""
    modules = sys.modules[reference.partition(":")[0]], inspect.getmodule(function)
    files = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    source = b"".join(file.read_bytes() for file in files if file.is_file())
    return f"{reference} {getattr(function, 'version', '')} {hashlib.blake2b(source).hexdigest()}"


def error_location(error: BaseException) -> str:
    """Returns " at FILE:LINE" for an error that was caught just outside a user's function.

    The result is empty if the call itself failed, so that the function never ran.
    """
    frames = traceback.extract_tb(error.__traceback__)[1:]
    # The user's own line is more helpful than a line deep inside a library.
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
