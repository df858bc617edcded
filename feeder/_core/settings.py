"""TOML tables -> typed settings, with errors that name the table and the key."""

import difflib
import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from feeder._core.errors import SettingsError

S = TypeVar("S", bound=msgspec.Struct)
T = TypeVar("T")
# Not tuple[T, T]: msgspec 0.23 crashes on that in a union with a bounded number.
Pair = Annotated[tuple[T, ...], msgspec.Meta(min_length=2, max_length=2)]

_TOML_WORDS = {" | null": "", "`object`": "a table", "`array`": "a list", "`str`": "a string"}


class SettingsTable:
    """One table, whose keys are shared out among the blocks that own them."""

    def __init__(self, values: object, place: str, *blocks: type[msgspec.Struct]) -> None:
        if not isinstance(values, Mapping):
            raise SettingsError(f"{place} must be a table of settings, not {values!r}.")
        self._values: Mapping[str, Any] = values
        self._place = place
        known = [key for block in blocks for key in block.__struct_fields__]
        for key in values:
            if key not in known:
                raise SettingsError(f"{place}: unknown setting `{key}`. {suggest(key, known)}")

    def read(self, block: type[S], defaults: Mapping[str, Any] | None = None) -> S:
        values = {**(defaults or {}), **self._values}
        own = {key: value for key, value in values.items() if key in block.__struct_fields__}
        try:
            return msgspec.convert(own, block)
        except msgspec.ValidationError as error:
            raise SettingsError(f"{self._place}: {_explain(error, block, own)}.") from None


def parse(values: object, place: str, block: type[S]) -> S:
    return SettingsTable(values, place, block).read(block)


def only(values: object, key: str) -> object:
    """A table cut down to the one key that decides which others it may have."""
    return {k: v for k, v in values.items() if k == key} if isinstance(values, Mapping) else values


def is_default(block: msgspec.Struct) -> bool:
    return not _without_defaults(block)


def suggest(name: object, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X"."""
    names = list(known)
    if close := difflib.get_close_matches(str(name).lower(), names, n=1):
        return f"Did you mean `{close[0]}`?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."


def digest(*values: object) -> str:
    """A hash of settings and plain values. Defaults stay out, so a new setting changes no hash."""
    encoded = msgspec.msgpack.encode(_without_defaults(values), order="sorted")
    return hashlib.blake2b(encoded, digest_size=12).hexdigest()


def _without_defaults(value: object) -> object:
    if isinstance(value, msgspec.Struct):
        return {
            field.name: _without_defaults(getattr(value, field.name))
            for field in msgspec.structs.fields(value)
            if getattr(value, field.name) != field.default
        }
    if isinstance(value, tuple):
        return [_without_defaults(item) for item in value]
    return value


def _explain(error: Exception, block: type[msgspec.Struct], values: Mapping[str, Any]) -> str:
    cause, _, path = str(error).partition(" - at `$.")
    if missing := re.fullmatch(r"Object missing required field (`\w+`)", cause):
        return f"the setting {missing[1]} is missing; add it"
    if not (key := re.match(r"\w+", path)):
        return cause
    if cause.startswith("Invalid enum value"):
        field = next(field for field in msgspec.structs.fields(block) if field.name == key[0])
        cause = "Expected one of " + ", ".join(re.findall(r"'[^']*'", str(field.type)))
    for jargon, words in _TOML_WORDS.items():
        cause = cause.replace(jargon, words)
    return f"`{key[0]} = {values[key[0]]!r}` is not valid. {cause}"
