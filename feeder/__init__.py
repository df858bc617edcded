"""Feeder builds padded batches for training speech models. Start with `Loader`.

The names here and in `feeder.formats`, `feeder.lightning` and `feeder.transformers` are the whole
Python interface. Modules that start with an underscore are private, and change without notice.
"""

import importlib
from typing import TYPE_CHECKING

from feeder._core.errors import DaemonError, DataError, FeederError, MismatchError, SettingsError

if TYPE_CHECKING:
    from feeder._client.batch import Batch
    from feeder._client.loader import Loader

__all__ = [
    "Batch",
    "DaemonError",
    "DataError",
    "FeederError",
    "Loader",
    "MismatchError",
    "SettingsError",
]


def __getattr__(name: str) -> object:
    # These are imported on first use, so the daemon can limit BLAS threads before NumPy loads.
    if name not in ("Batch", "Loader"):
        raise AttributeError(f"module 'feeder' has no attribute {name!r}")
    return getattr(importlib.import_module(f"feeder._client.{name.lower()}"), name)


def __dir__() -> list[str]:
    return __all__
