"""Turns columns of numbers in lists, such as token ids or embeddings, into arrays of the index."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feeder._codecs.array_refs import ArrayRef
from feeder._corpus.parsing.clip_arrays import is_time_first


def is_array(kind: Any) -> bool:
    """Tells whether a type is a list of numbers, or a list of such lists."""
    if not _is_list(kind):
        return False
    item = kind.value_type.value_type if _is_list(kind.value_type) else kind.value_type
    return bool(pa.types.is_integer(item) or pa.types.is_floating(item) or item == pa.bool_())


class ListReader:
    """Reads one column of lists. With two axes, time is the one whose length varies."""

    def __init__(self, sample: Any) -> None:
        self._is_time_first = False
        self._empty_shape: tuple[int, ...] = (0,)
        if _is_list(sample.type.value_type):
            counts, lists = _unnest(sample)
            widths, _ = _unnest(lists)
            self._is_time_first = is_time_first(counts, widths)
            sizes = widths if self._is_time_first else counts
            self._empty_shape = (int(sizes.max(initial=0)), 0)

    def refs(self, column: Any) -> list[ArrayRef | str | None]:
        """Gives each row's array, or what is wrong with it, or None for a null."""
        counts, items = _unnest(column)
        edges = item_edges = _edges(counts)
        widths = None
        if _is_list(items.type):
            widths, items = _unnest(items)
            edges = _edges(widths)[edges]
        is_null = items.is_null().to_numpy(zero_copy_only=False) if items.null_count else None
        values = items.to_numpy(zero_copy_only=False) if is_null is None else _filled(items)
        refs: list[ArrayRef | str | None] = []
        for row, (start, stop) in enumerate(pairwise(edges.tolist())):
            own = values[start:stop]
            if counts[row] < 0:
                refs.append(None)
            elif is_null is not None and is_null[start:stop].any():
                refs.append("holds a null")
            elif widths is None:
                refs.append(ArrayRef.inline(own))
            else:
                refs.append(self._matrix(own, widths[item_edges[row] : item_edges[row + 1]]))
        return refs

    def _matrix(self, values: NDArray[Any], widths: NDArray[Any]) -> ArrayRef | str:
        if not len(values):
            return ArrayRef.inline(values.reshape(self._empty_shape))
        if widths.min() != widths.max():
            return "has lists of different lengths"
        matrix = values.reshape(len(widths), -1)
        return ArrayRef.inline(matrix.T if self._is_time_first else matrix)


def _is_list(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _unnest(column: Any) -> tuple[NDArray[Any], Any]:
    """The length of each list, or -1 for a null, and all their items."""
    column = column.cast(pa.large_list(column.type.value_type))
    return column.value_lengths().fill_null(-1).to_numpy(), column.flatten()


def _edges(counts: NDArray[Any]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.maximum(counts, 0).cumsum()])


def _filled(items: Any) -> NDArray[Any]:
    zero = np.zeros(1, items.type.to_pandas_dtype())
    values: NDArray[Any] = items.fill_null(pa.array(zero)[0]).to_numpy(zero_copy_only=False)
    return values
