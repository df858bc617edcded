"""Fields of one number or string for each clip, which the index alone can give."""

from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from feeder._core.errors import DataError
from feeder._features.base import ValueField
from feeder._features.examples import Examples


class ColumnSettings(Struct, frozen=True, kw_only=True):
    column: str
    dtype: Literal["string", "int32", "int64", "float32"] = "string"
    ids: dict[str, int] | str | None = None
    channel_axis: bool = False


class ColumnField(ValueField):
    """A manifest's column, or a clip's `text`, `speaker` or `language`."""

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
                raise ValueError(f"its `ids` lack {cell!r}")
            return self.ids[cell]
        # Spreadsheets write decimal commas. Three digits after one might be thousands instead.
        whole, comma, decimals = cell.rpartition(",")
        if comma and len(decimals) != 3:
            cell = f"{whole}.{decimals}"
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
