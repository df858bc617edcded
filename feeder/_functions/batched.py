"""Calls a user's function on a padded batch, and splits what it returns into rows.

This runs where the function does.
"""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from feeder._core.errors import SettingsError
from feeder._core.user_code import UserCode
from feeder._functions.calls import Outputs, as_array, checked_array, select_output

# PyTorch, CUDA's libraries, JAX and ONNX Runtime each have their own class and words for it.
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|RESOURCE_EXHAUSTED|ALLOC_FAILED|(can't|failed to) allocate", re.I
)


def call_batched_function(
    code: UserCode, batch: dict[str, NDArray[Any]], outputs: Mapping[str | None, bool]
) -> list[Outputs]:
    """Returns each row's results. `outputs` says for each `output` whether its field is padded.

    Running out of memory on any device raises `MemoryError`.
    """
    count = len(next(iter(batch.values())))
    try:
        result = code.call(batch)
        rows = {
            output: _split(select_output(result, output, code.reference), count, is_padded, code)
            for output, is_padded in outputs.items()
        }
        return [
            {output: checked_array(each[row], code.reference) for output, each in rows.items()}
            for row in range(count)
        ]
    except Exception as error:
        if isinstance(error, SettingsError):
            _check_takes_device(code)
        elif is_out_of_memory(error):
            raise MemoryError(str(error)) from None
        raise


def is_out_of_memory(error: BaseException | None) -> bool:
    """It looks at the causes too, since a function may turn every error into a `DataError`."""
    if error is None:
        return False
    is_own = _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}") is not None
    return is_own or is_out_of_memory(error.__context__ or error.__cause__)


def _check_takes_device(code: UserCode) -> None:
    try:
        inspect.signature(code.target).bind_partial(device=None)
    except TypeError:
        raise SettingsError(
            f"{code.reference} must take a `device`. With `batch_seconds` or `batch_size`, a "
            "function is called as `function(batch, device=...)`. A class is created as "
            "`Class(device=...)`, and called as `instance(batch)`."
        ) from None


def _split(result: object, count: int, is_padded: bool, code: UserCode) -> Sequence[object]:
    def refusal(what: str) -> SettingsError:
        return SettingsError(
            f"{code.reference} returned {what} for a batch of {count}. It must return a list with "
            "a result for each row, or a tuple of padded values [rows, ..., time] and their "
            "lengths [rows], or a dict of those from which `output` picks one."
        )

    if isinstance(result, list):
        if len(result) != count:
            raise refusal(f"a list of {len(result)}")
        return result
    if isinstance(result, tuple):
        if len(result) != 2:
            raise refusal(f"a tuple of {len(result)}")
        values, lengths = (as_array(each, code.reference) for each in result)
        if values.ndim < 2 or len(values) != count or lengths.shape != (count,):
            raise refusal(f"values {list(values.shape)} and lengths {list(lengths.shape)}")
        if lengths.dtype.kind not in "iu":
            raise refusal(f"lengths of type {lengths.dtype}, not integers,")
        if lengths.min() < 0 or lengths.max() > values.shape[-1]:
            span = f"{lengths.min():,} to {lengths.max():,}"
            raise refusal(f"values {list(values.shape)} and lengths of {span}")
        return [row[..., :length] for row, length in zip(values, lengths, strict=True)]
    if not hasattr(result, "shape"):
        raise refusal(f"a {type(result).__name__}")
    values = as_array(result, code.reference)
    if values.shape[:1] != (count,):
        raise refusal(f"values {list(values.shape)}")
    if is_padded and values.ndim > 1:
        raise SettingsError(
            f"{code.reference} returned values {list(values.shape)} without lengths, so their "
            "padding would be treated as data. Return `(values, lengths)`. If all clips have the "
            "same shape, as embeddings do, give the field `padded = false`."
        )
    return list(values)
