"""Finding what a setting names as "module:name"."""

import hashlib
import importlib
import inspect
import operator
import re
import sys
from pathlib import Path
from typing import Any

from feeder._errors import SettingsError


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
