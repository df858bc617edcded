"""The named mel conventions of presets.toml."""

import sys
from collections.abc import Mapping
from importlib.resources import files
from types import MappingProxyType
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def _read_presets() -> Mapping[str, Mapping[str, Any]]:
    text = files("feeder._dsp").joinpath("presets.toml").read_text(encoding="utf-8")
    presets: dict[str, Mapping[str, Any]] = {}
    for name, values in tomllib.loads(text).items():
        inherited = presets[values.pop("like")] if "like" in values else {}
        presets[name] = MappingProxyType({**inherited, **values})
    return MappingProxyType(presets)


PRESETS = _read_presets()
