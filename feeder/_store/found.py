"""What a collection holds for a list of keys."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._errors import DataError
from feeder._store.rows import FAILURE, INLINE_BYTES, Keys, dtype_of
from feeder._store.snapshot import Snapshot


class Found:
    """Entries by the position of their key. Later writes and prunes do not change them.

    `present` marks the keys that have an array, and `failed` those that have a message.
    """

    def __init__(self, snapshot: Snapshot, keys: Keys) -> None:
        self._snapshot = snapshot
        self._numbers = snapshot.locate(keys)
        known = self._numbers >= 0
        self.failed: NDArray[np.bool_] = np.zeros(len(keys), bool)
        self.failed[known] = snapshot.rows["kind"][self._numbers[known]] == FAILURE
        self.present: NDArray[np.bool_] = known & ~self.failed

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The size of each last axis: 1 for a scalar, 0 without an array."""
        return self._spread(self._column("shape")[:, -1].astype(np.int64))

    @cached_property
    def checksums(self) -> NDArray[np.uint64]:
        """A digest of each array's type, shape and values, or 0."""
        return self._spread(self._column("digest"))

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The type that all the arrays share."""
        return dtype_of(self._shared(self._column("kind"), "type")) if self.present.any() else None

    @property
    def inner_shape(self) -> tuple[int, ...] | None:
        """The axes before the last, which all the arrays share."""
        if not self.present.any():
            return None
        rank = self._shared(self._column("rank"), "number of axes")
        return tuple(self._shared(self._column("shape")[:, :-1], "inner shape")[3 - rank :])

    @property
    def has_axes(self) -> bool:
        return bool(self._column("rank").any())

    def read(self, index: int) -> NDArray[Any]:
        """A read-only view of an array. Raises DamagedEntry if its values have changed."""
        if not self.present[index]:
            reason = self.failure(index) or "it has not been made. Run `feeder prepare`."
            raise DataError(f"{self._snapshot.folder} has no array for entry {index}: {reason}")
        return self._snapshot.read(self._numbers.item(index))

    def failure(self, index: int) -> str | None:
        if not self.failed[index]:
            return None
        return self._snapshot.read(self._numbers.item(index)).tobytes().decode()

    def scalars(self) -> NDArray[Any]:
        """The value of every entry, or 0. The arrays must have no axes."""
        if self.has_axes:
            raise DataError(f"{self._snapshot.folder} holds arrays where single numbers are due.")
        if (dtype := self.dtype) is None:
            return np.zeros(len(self.present))
        if dtype.itemsize > INLINE_BYTES:
            return self._spread(np.array([*map(self.read, self.present.nonzero()[0].tolist())]))
        return self._spread(self._column("offset").view(dtype)[:: INLINE_BYTES // dtype.itemsize])

    def damaged(self) -> NDArray[np.bool_]:
        """Check the values of every entry, and mark those that must be put again."""
        intact = self._snapshot.is_intact
        return np.array([n >= 0 and not intact(n) for n in self._numbers.tolist()], bool)

    def _column(self, name: str) -> NDArray[Any]:
        column: NDArray[Any] = self._snapshot.rows[name][self._numbers[self.present]]
        return column

    def _spread(self, values: NDArray[Any]) -> NDArray[Any]:
        spread = np.zeros(len(self.present), values.dtype)
        spread[self.present] = values
        return spread

    def _shared(self, column: NDArray[Any], what: str) -> Any:
        if (column != column[0]).any():
            raise DataError(
                f"The arrays in {self._snapshot.folder} differ in their {what}. "
                "Make the feature alike for every clip, with time on its last axis."
            )
        return column[0].tolist()
