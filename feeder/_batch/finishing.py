"""The last steps of a batch: stacking, ordering its rows, and a user's function over it all."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._batch.fields import StackedField
from feeder._batch.items import Integers, Items
from feeder._batch.user_code import UserCode
from feeder._errors import SettingsError
from feeder._plan.chance import Purpose
from feeder._wire.arrays import DTYPE_NAMES

Value = NDArray[Any] | list[str] | list[NDArray[Any]]
Values = dict[str, Value]


def rows_of(values: NDArray[Any] | list[str], order: Integers) -> Value:
    return [values[row] for row in order.tolist()] if isinstance(values, list) else values[order]


def stack(field: StackedField, rows: list[NDArray[Any]], items: Items) -> NDArray[Any] | list[str]:
    if all(row.dtype.kind == "U" and not row.ndim for row in rows):
        return [str(row) for row in rows]
    for clip, row in zip(items.clips.tolist(), rows, strict=True):
        if row.shape != rows[0].shape or row.dtype.kind == "U":
            raise SettingsError(
                f"With `padded = false`, `{field.name}` needs one string for each clip, or numbers "
                f"of one shape; the clip {items.table.id(clip)!r} gives {row.dtype} "
                f"{list(row.shape)}, and the first {rows[0].dtype} {list(rows[0].shape)}."
            )
    stacked = np.stack(rows)[:, None] if field.form.channel_axis else np.stack(rows)
    if field.form.time_first and stacked.ndim > 2:
        stacked = stacked.swapaxes(-1, -2)
    return np.ascontiguousarray(stacked, field.dtype)


def finish(code: UserCode, values: Values, items: Items) -> Values:
    seed = int(items.chance.of_rows(Purpose.BATCH_FUNCTION)[0]) if items.chance else 0
    result = code.call(values, np.random.default_rng(seed))
    result = values if result is None else result
    if not isinstance(result, Mapping):
        raise SettingsError(f"{code.reference} must change the batch, or return a dict of fields.")
    for name, value in result.items():
        if not isinstance(name, str) or not _can_be_sent(value):
            raise SettingsError(
                f"{code.reference} left {value!r:.60} in `{name}`. A field is a NumPy array of "
                "numbers with at least one axis, a list of such arrays, or a list of strings."
            )
    return dict(result)


def _can_be_sent(value: object) -> bool:
    def is_array(each: object) -> bool:
        return isinstance(each, np.ndarray) and each.ndim > 0 and each.dtype.name in DTYPE_NAMES

    if isinstance(value, list):
        return all(isinstance(each, str) for each in value) or all(map(is_array, value))
    return is_array(value)
