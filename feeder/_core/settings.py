"""Converts TOML tables to typed settings, with errors that name the table and the key."""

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

# Replaces msgspec's names for types with the words that a TOML user knows.
_TOML_WORDS = {" | null": "", "`object`": "a table", "`array`": "a list", "`str`": "a string"}


class SettingsTable:
    """A table of a config file, from which one or more structs of settings are read and validated.

    Every key must belong to one of `struct_types`. `place` names the table in error messages.
    """

    def __init__(self, values: object, place: str, *struct_types: type[msgspec.Struct]) -> None:
        if not isinstance(values, Mapping):
            raise SettingsError(f"{place} must be a table of settings, not {values!r}.")
        self.values: Mapping[str, Any] = values
        self._place = place
        known = [
            key for struct_type in struct_types for key in struct_type.__struct_encode_fields__
        ]
        for key in values:
            if key not in known:
                raise SettingsError(f"{place}: unknown setting `{key}`. {suggest(key, known)}")

    def read(self, struct_type: type[S], defaults: Mapping[str, Any] | None = None) -> S:
        """Converts the keys that belong to this struct, and ignores the others."""
        values = {**(defaults or {}), **self.values}
        own = {key: values[key] for key in values if key in struct_type.__struct_encode_fields__}
        try:
            return msgspec.convert(own, struct_type)
        except msgspec.ValidationError as error:
            raise SettingsError(f"{self._place}: {_explain(error, struct_type, own)}.") from None


def parse_settings(values: object, place: str, struct_type: type[S]) -> S:
    """Converts a table whose keys all belong to one struct."""
    return SettingsTable(values, place, struct_type).read(struct_type)


def only_key(values: object, key: str) -> object:
    """Reduces a table to one key, such as `kind`, that decides which other keys are valid."""
    return {k: v for k, v in values.items() if k == key} if isinstance(values, Mapping) else values


def is_default(settings: msgspec.Struct) -> bool:
    return not _without_defaults(settings)


def suggest(name: object, known: Iterable[str]) -> str:
    """Returns a hint for an unknown name: the closest known name, or a list of them all."""
    names = list(known)
    if close := difflib.get_close_matches(str(name).lower(), names, n=1):
        return f"Did you mean `{close[0]}`?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."


def digest(*values: object) -> str:
    """Hashes settings and plain values. Defaults are left out, so a new setting changes no hash.

    It hashes the Python names of a struct's fields, whatever the struct's `rename` says.
    """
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


def _explain(error: Exception, struct_type: type[msgspec.Struct], values: Mapping[str, Any]) -> str:
    """Rewords a msgspec validation error for the person who wrote the config."""
    cause, _, path = str(error).partition(" - at `$.")
    if missing := re.fullmatch(r"Object missing required field (`\w+`)", cause):
        return f"the setting {missing[1]} is missing; add it"
    if not (key := re.match(r"\w+", path)):
        return cause
    if cause.startswith("Invalid enum value"):
        field = next(field for field in msgspec.structs.fields(struct_type) if field.name == key[0])
        cause = "Expected one of " + ", ".join(re.findall(r"'[^']*'", str(field.type)))
    for jargon, words in _TOML_WORDS.items():
        cause = cause.replace(jargon, words)
    return f"`{key[0]} = {values[key[0]]!r}` is not valid. {cause}"
