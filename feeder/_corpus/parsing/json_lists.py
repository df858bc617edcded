"""Turns JSON lists of numbers, such as token ids or codec codes, into arrays of the index."""

from collections.abc import Iterable, Mapping
from itertools import chain

import numpy as np

from feeder._codecs.array_refs import ArrayRef
from feeder._corpus.parsing.clip_arrays import FoundArray, has_time_first

_NOT_NUMBERS = "holds something other than numbers"


def is_number_list(value: object) -> bool:
    """Tells whether a value is a list of numbers, or a list of such lists, even a faulty one."""
    if not isinstance(value, list) or not value:
        return False
    first = value[0][0] if isinstance(value[0], list) and value[0] else value[0]
    # An alignment such as [[0.1, 0.5, "word"]] begins with a number too.
    return isinstance(first, int | float) and list_to_array(value) != _NOT_NUMBERS


def list_to_array(value: object) -> FoundArray:
    """Gives a list as int64, float32 or bool, with its axes as they were written."""
    if value is None:
        return None
    if not isinstance(value, list):
        return "is not a list"
    kinds = set(map(type, value))
    if kinds == {list}:
        if len(set(map(len, value))) > 1:
            return "has lists of different lengths"
        kinds = set(map(type, chain.from_iterable(value)))
    if type(None) in kinds:
        return "holds a null"
    if list in kinds:
        return "has more than two axes, or mixes numbers and lists"
    if not kinds <= {int, float} and kinds != {bool}:
        return _NOT_NUMBERS
    dtype = np.float32 if float in kinds else bool if bool in kinds else np.int64
    try:
        with np.errstate(over="raise"):
            return ArrayRef.inline(np.array(value, dtype))
    except (OverflowError, FloatingPointError):
        return "holds a number that is too large"


class JsonLists:
    """Reads the lists of one file's records. A `sample` of them tells each key's time axis."""

    def __init__(self, sample: Iterable[Mapping[str, object]]) -> None:
        self.keys: dict[str, _ListColumn] = {}
        self._learn(list(sample))

    def arrays(self, values: Mapping[str, object]) -> dict[str, FoundArray]:
        """Gives something for every key that has held numbers in a list so far."""
        if any(key not in self.keys and is_number_list(value) for key, value in values.items()):
            self._learn([values])
        return {key: column.array(values.get(key)) for key, column in self.keys.items()}

    def _learn(self, sample: list[Mapping[str, object]]) -> None:
        for values in sample:
            for key, value in values.items():
                if key not in self.keys and is_number_list(value):
                    self.keys[key] = _ListColumn([list_to_array(each.get(key)) for each in sample])


class _ListColumn:
    def __init__(self, sample: list[FoundArray]) -> None:
        refs = [each for each in sample if isinstance(each, ArrayRef) and 0 not in each.shape]
        self._is_time_first = has_time_first(refs)
        self._is_float = any(ref.dtype[1] == "f" for ref in refs)
        shape = self._time_last(refs[0]).shape if refs else ()
        self._empty = ArrayRef("", refs[0].dtype if refs else "<i8", (*shape[:-1], 0))

    def array(self, value: object) -> FoundArray:
        ref = list_to_array(value)
        if not isinstance(ref, ArrayRef):
            return ref
        if 0 in ref.shape:
            return self._empty
        if self._is_float and ref.is_integer:  # some writers give 1.0 as 1
            ref = ArrayRef.inline(np.array(value, np.float32))
        return self._time_last(ref)

    def _time_last(self, ref: ArrayRef) -> ArrayRef:
        return ref.transposed() if self._is_time_first else ref
