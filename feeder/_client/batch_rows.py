"""Finds which rows of a batch are in a new batch that was built from its fields."""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

import numpy as np

_SCATTER_MODULE = "torch.nn.parallel.scatter_gather"
_MAX_CALL_DEPTH = 6  # from `find_rows` to the caller of `Batch`


def has_rows(fields: Mapping[str, Any], source: Any, count: int) -> bool:
    """Whether the fields still have the rows of `count` clips, which the batch `source` has.

    A transposed field does not change that, nor does one with several rows for each clip.
    """
    arrays = _arrays(fields)
    lengths = [*map(len, arrays.values())]
    lengths = lengths or [len(value) for value in fields.values() if isinstance(value, list)]
    if not lengths or count in lengths:
        return True
    before = {name: len(array) for name, array in _arrays(source or {}).items()}
    return bool(arrays) and all(before.get(name) == len(array) for name, array in arrays.items())


def find_rows(fields: Mapping[str, Any], source: Any, count: int) -> slice | None:
    """Return the rows of the batch `source` that `fields` has, or None if that cannot be known."""
    arrays = _arrays(fields)
    if _is_called_by_scatter():
        return _next_scattered_rows(arrays, source, count)
    found = {_viewed_rows(array, source.get(name), count) for name, array in arrays.items()}
    rows = found.pop() if len(found) == 1 else None
    return None if rows is None else slice(rows.start, rows.stop, rows.step)


def _arrays(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arrays and tensors that have rows. A traced tensor's symbolic size is left out."""
    return {
        name: value
        for name, value in fields.items()
        if getattr(value, "ndim", 0) and type(value.shape[0]) is int
    }


def _viewed_rows(part: Any, whole: Any, count: int) -> range | None:
    """Return the rows of `whole` that `part` is a view of, as after `whole[2:4]` or `chunk`."""
    (start, stride), (origin, row_bytes) = _address_and_stride(part), _address_and_stride(whole)
    if not (stride > 0 and row_bytes > 0 and stride % row_bytes == 0 and len(whole) == count):
        return None
    first, step = (start - origin) // row_bytes, stride // row_bytes
    rows = range(first, first + step * len(part), step)
    return rows if rows and rows[0] >= 0 and rows[-1] < count and part.ndim == whole.ndim else None


def _address_and_stride(array: Any) -> tuple[int, int]:
    """Return where an array starts in memory, and the bytes from one row to the next."""
    torch = sys.modules.get("torch")
    if isinstance(array, np.ndarray) and array.ndim:
        return array.ctypes.data, array.strides[0]
    if torch and type(array) is torch.Tensor and array.ndim and not array.is_meta:
        try:
            return array.data_ptr(), array.stride(0) * array.element_size()
        except RuntimeError:  # it has no plain memory, as inside `vmap`
            pass
    return 0, 0


def _is_called_by_scatter() -> bool:
    frame: FrameType | None = sys._getframe()
    for _ in range(_MAX_CALL_DEPTH):
        frame = frame and frame.f_back
        if frame and frame.f_globals.get("__name__") == _SCATTER_MODULE:
            return frame.f_code.co_name in ("scatter_map", "<listcomp>")
    return False


def _next_scattered_rows(arrays: dict[str, Any], source: Any, count: int) -> slice | None:
    """Return the rows of the next part that DataParallel makes.

    The parts are copies on other GPUs, so only the order in which they are made tells their rows.
    """
    # DataParallel may drop parts if it has to cut anything but whole rows.
    for value in source.values():
        is_strings = isinstance(value, list) and all(isinstance(row, str) for row in value)
        if not (is_strings or getattr(value, "shape", ())[:1] == (count,)):
            return None
    if not arrays:
        return None
    first = getattr(source, "_scattered_rows", 0)
    end = first + len(next(iter(arrays.values())))
    source._scattered_rows = end % count
    return slice(first, end)
