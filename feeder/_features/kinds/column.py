"""The `column` kind of field."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from feeder._core.errors import DataError, SettingsError
from feeder._core.settings import SettingsTable
from feeder._corpus.numbers import with_decimal_point
from feeder._features.base import ValueField
from feeder._features.examples import Examples
from feeder._features.spec import FieldSpec, FingerprintRule, ValueSpec


class ColumnSettings(Struct, frozen=True, kw_only=True):
    """The settings that choose a manifest's column, and turn its values into numbers."""

    column: str
    """The column to return: `id`, `text`, `speaker`, `language` or an extra column of the corpus.
    By default, it is the field's name."""
    dtype: Literal["string", "int32", "int64", "float32"] = "string"
    """`"string"` returns a list of strings. The other types return numbers with the shape `[B]`."""
    ids: dict[str, int] | str | None = None
    """Maps each value of the column to an integer. Give a table, or the path of a JSON file."""
    channel_axis: bool = False
    """Returns numbers with the shape `[B, 1]`."""


class ColumnSpec(ValueSpec):
    """A `column` field holds each clip's value in a column of the manifest."""

    kind = "column"
    groups = (ColumnSettings,)
    fingerprint = FingerprintRule("Column", (ColumnSettings,))

    def __init__(
        self, name: str, values: object, place: str, folder: Path, others: Mapping[str, FieldSpec]
    ) -> None:
        super().__init__(name, values, place, folder, others)
        # The fingerprint must cover the file's content, and not its name.
        if isinstance(file := self[ColumnSettings].ids, str):
            ids = self._read_ids(folder / file)
            self._settings[ColumnSettings] = replace(self[ColumnSettings], ids=ids)

    def make_field(self) -> ValueField:
        return ColumnField(self[ColumnSettings])

    def _defaults(self, table: SettingsTable, others: Mapping[str, FieldSpec]) -> Mapping[str, Any]:
        return {"column": self.name}

    def _read_ids(self, path: Path) -> dict[str, int]:
        try:
            return msgspec.convert(json.loads(path.read_bytes()), dict[str, int])
        except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
            raise SettingsError(
                f"{self.place}: cannot read `ids` from {path}: {error}. Name a JSON file that "
                "maps each value to a whole number."
            ) from None


class ColumnField(ValueField):
    """Gives each clip's value in a manifest column, or its `text`, `speaker` or `language`."""

    def __init__(self, settings: ColumnSettings) -> None:
        self.column = settings.column
        self.ids = settings.ids if isinstance(settings.ids, dict) else None
        name = "int64" if self.ids is not None and settings.dtype == "string" else settings.dtype
        self.dtype = None if name == "string" else np.dtype(name)
        self.inner_shape = (1,) if settings.channel_axis else ()

    def accepts(self, cell: str) -> bool:
        try:
            self._number(cell)
        except ValueError:
            return False
        return True

    def _number(self, cell: str) -> int | float:
        if self.ids is not None:
            if cell not in self.ids:
                raise ValueError(f"the field's `ids` lack {cell!r}")
            return self.ids[cell]
        cell = with_decimal_point(cell)
        value = float(cell) if self.dtype == np.float32 else int(cell)
        if not abs(value) < (2**31 if self.dtype == np.int32 else 2**63):
            raise ValueError(cell)
        return value

    def values(self, examples: Examples) -> NDArray[Any] | list[str]:
        cells = examples.table.cells(examples.clips, self.column)
        if self.dtype is None:
            return cells
        try:
            numbers = np.array([self._number(cell) for cell in cells], self.dtype)
        except ValueError as error:
            raise DataError(f"The column `{self.column}` must hold numbers: {error}.") from None
        return numbers.reshape(-1, *self.inner_shape)
