"""What every field is. The kinds are in `kinds.py`."""

from abc import ABC, abstractmethod
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._batch.items import Integers, Item, Items


class Padding(Struct, frozen=True, kw_only=True):
    pad_value: float = 0
    pad_multiple: Annotated[int, Meta(ge=1, le=2**24)] = 1


class PaddedField(ABC):
    """A sequence per clip, padded along its last axis and served with `<name>_lengths`."""

    dtype: np.dtype[Any] = np.dtype(np.float32)
    # The axes between the rows and the padded one.
    inner_shape: tuple[int, ...] = ()
    # For fields made from audio: its rate, and the samples from one position to the next.
    sample_rate: int | None = None
    hop_length: int = 1

    def __init__(self, padding: Padding, settings: Struct) -> None:
        self.padding = padding
        self.identity = (type(self).__name__, padding, settings)

    @abstractmethod
    def lengths(self, items: Items) -> Integers:
        """Each row's length, from the index alone."""

    @abstractmethod
    def write(self, item: Item, row: NDArray[Any]) -> None:
        """Fill `row`, padding included. It arrives uninitialised."""

    def warm(self) -> None:  # noqa: B027
        """Get slow first-time work done before serving."""


class ValueField(ABC):
    """One number or string per clip."""

    dtype: np.dtype[Any] | None  # None for strings
    identity: tuple[object, ...]

    @abstractmethod
    def values(self, items: Items) -> NDArray[Any] | list[str]: ...


Field = PaddedField | ValueField
