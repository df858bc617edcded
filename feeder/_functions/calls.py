"""Calls each kind of user's function, and turns what it returns into plain arrays.

These run where the function does, so a result never has to be pickled as the user made it.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Floats
from feeder._core.errors import DataError, FeederError, SettingsError
from feeder._core.user_code import UserCode

# For each `output` of a function, its values or what is wrong with them.
Outputs = dict[str | None, NDArray[Any] | FeederError]


def call_field_function(
    code: UserCode, clip: object, seed: int, outputs: Collection[str | None]
) -> Outputs:
    result = code.call(clip, np.random.default_rng(seed))
    return {output: _pick_output(result, output, code.reference) for output in outputs}


def call_transform(code: UserCode, samples: Floats, sample_rate: int, seed: int) -> Floats:
    """It copies both arrays, since the function may keep them, and their memory is reused."""
    generator = np.random.default_rng(seed)
    generator.random()  # the first number has decided that the transform is applied
    result = np.asarray(code.call(samples.copy(), sample_rate, generator))
    if result.ndim != 1 or result.dtype.kind != "f":
        raise SettingsError(
            f"{code.reference} returned {result.dtype} {list(result.shape)}. "
            "A transform must return float samples in one dimension."
        )
    if not np.isfinite(result).all():
        raise DataError(f"{code.reference} returned samples that are not finite.")
    return np.array(result, np.float32)


def call_batch_function(
    code: UserCode, batch: dict[str, Any], seed: int, dtype_names: Collection[str]
) -> dict[str, Any]:
    """`dtype_names` are the types that a batch can carry."""

    def is_array(value: object) -> bool:
        return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.name in dtype_names

    def to_field(name: object, value: object) -> object:
        if isinstance(name, str):
            if is_array(value):
                return np.asarray(value)
            if isinstance(value, list) and all(isinstance(each, str) for each in value):
                return list(map(str.__str__, value))
            if isinstance(value, list) and all(map(is_array, value)):
                return list(map(np.asarray, value))
        raise SettingsError(
            f"{code.reference} left {value!r:.60} in `{name}`. A field is a NumPy array of "
            "numbers with at least one axis, a list of such arrays, or a list of strings."
        )

    result = code.call(batch, np.random.default_rng(seed))
    result = batch if result is None else result
    if not isinstance(result, Mapping):
        raise SettingsError(f"{code.reference} must change the batch, or return a dict of fields.")
    fields = {name: to_field(name, value) for name, value in result.items()}
    return {str.__str__(name): value for name, value in fields.items()}


def as_array(result: object, reference: str) -> NDArray[Any]:
    """Tensors become arrays, and float64 becomes float32."""
    if hasattr(result, "detach"):
        tensor = result.detach().cpu()
        result = tensor.float() if "bfloat16" in str(tensor.dtype) else tensor
    try:
        values = np.asarray(result)
    except ValueError:
        values = np.empty(0, object)
    if values.dtype.kind not in "biufU":
        raise SettingsError(
            f"{reference} returned {result!r:.80}. It must return an array, a number or a string, "
            "or a dict of them from which `output` picks one."
        )
    return values.astype(np.float32) if values.dtype == np.float64 else values


def select_output(result: object, output: str | None, reference: str) -> object:
    if output is None:
        return result
    if not isinstance(result, Mapping) or output not in result:
        raise SettingsError(f"{reference} must return a dict that has {output!r}.")
    return result[output]


def _pick_output(result: object, output: str | None, reference: str) -> NDArray[Any] | FeederError:
    try:
        return checked_array(select_output(result, output, reference), reference)
    except SettingsError as error:
        return error.with_traceback(None)


def checked_array(result: object, reference: str) -> NDArray[Any] | FeederError:
    """An error is returned, and not raised, because it matters only if this output is used."""
    try:
        values = as_array(result, reference)
    except SettingsError as error:
        return error.with_traceback(None)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return DataError(
            f"{reference} returned NaN or infinity, which would corrupt a model's weights. To "
            "mark a gap, such as an unvoiced frame, return a finite number instead."
        )
    return values
