"""Reads TOML files of settings, and merges a stream's settings with those of its recipe."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feeder._core.errors import FeederError, SettingsError
from feeder._core.settings import suggest
from feeder._core.user_code import is_reference
from feeder._io.text import read_text
from feeder._wire.address import BUDGET_SETTINGS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

RECIPES = Path(__file__).parents[1] / "recipes"
# A stream that sets one setting of a group does not inherit the others from its recipe.
_ALTERNATIVES = (BUDGET_SETTINGS, ("crop_samples", "crop_frames"))
_CORPUS_HINT = "If it lists a corpus, `feeder init` writes a config file for it."


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise SettingsError(f"There is no file {path}. Give the path of a TOML file of settings.")
    try:
        text = read_text(path)
        return tomllib.loads(text)
    except FeederError as error:
        raise SettingsError(str(error)) from None
    except tomllib.TOMLDecodeError as error:
        hint = _toml_hint(text) if path.suffix == ".toml" else _CORPUS_HINT
        raise SettingsError(f"{path} is not valid TOML: {error}. {hint}") from None


def absolute(folder: Path, path: str) -> str:
    """Makes a path absolute that was written in a file of settings in `folder`."""
    if "\0" in path:
        raise SettingsError(f"{path!r} is not a path. Remove the NUL character from it.")
    # Backslashes separate folders in a file that was written on Windows.
    if not os.path.lexists(folder / path):
        path = re.sub(r"\\+", "/", path)
    # Unlike Path.expanduser, this leaves an unknown ~name alone.
    return os.path.normpath(folder / os.path.expanduser(path))  # noqa: PTH111


def built_in_recipes() -> dict[str, Path]:
    """Maps each recipe's name to its file. Names are sorted, so variants follow their recipe."""
    return dict(sorted((path.stem, path) for path in RECIPES.glob("*.toml")))


def with_recipe(
    values: Mapping[str, Any], folder: Path, place: str, chain: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """Merges `values` over the settings of the recipe that they name, which may name another.

    `chain` holds the recipes that led here, to detect a cycle.
    """
    name = values.get("recipe")
    if not isinstance(name, str):
        return dict(values)
    if name.lower().endswith(".toml"):
        path = Path(absolute(folder, name)).resolve()
    elif name in (known := built_in_recipes()):
        path = known[name]
    else:
        raise SettingsError(f"{place}: unknown recipe `{name}`. {suggest(name, list(known))}")
    if path in chain:
        raise SettingsError(f"{place}: the recipe {path} builds on itself. Remove its `recipe`.")
    base = with_recipe(read_toml(path), path.parent, str(path), (*chain, path))
    for key in ("symbols", "speakers", "exclude", "tokenizer"):
        if isinstance(table := base.get(key), str) and not is_reference(table):
            base[key] = absolute(path.parent, table)
    for group in _ALTERNATIVES:
        if any(key in values for key in group):
            base = {key: value for key, value in base.items() if key not in group or key in values}
    return _merge(base, values)


def _merge(
    base: Mapping[str, Any], overrides: Mapping[str, Any], table: str = ""
) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        inherited = merged.get(key)
        # TOML has no null, so `false` unsets a setting. A removed field keeps its place.
        if value is False and not isinstance(inherited, bool | None) and table != "fields":
            del merged[key]
            continue
        if isinstance(inherited, Mapping) and isinstance(value, Mapping):
            # A field that changes its kind keeps none of the old kind's settings.
            same_kind = value.get("kind", inherited.get("kind")) == inherited.get("kind")
            value = _merge(inherited, value, key) if same_kind else value
        merged[key] = value
    return merged


def _toml_hint(text: str) -> str:
    if any(quote in text for quote in "\u201c\u201d"):
        return 'Replace curly quotes with straight ones (").'
    if "\\" in text:
        return "Write Windows paths with forward slashes, or in single quotes."
    return "Put strings in quotes, and write decimals with a point and `true` in lower case."
