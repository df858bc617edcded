"""What a Loader hands out."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from feeder._wire.messages import TupleOrder


class BatchMetadata(NamedTuple):
    ids: list[str]
    epoch: int | None
    step: int | None
    repeated: Any
    order: TupleOrder | None = None


class _Letter(str):
    """A name of one character as an object of its own; Python keeps one `str` for each."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


# Frameworks that cast a mapping rebuild it as `type(batch)({name: new_value})`, and the names are
# all that they pass on. So each batch has name objects of its own, by which it can be found.
_owners: "weakref.WeakValueDictionary[int, Batch]" = weakref.WeakValueDictionary()


class Batch(Mapping[str, Any]):
    """Field name -> tensor, with `<field>_lengths` beside each padded field.

    A field of strings is a list, and so is a ragged one: an unpadded tensor for each row.

    Attributes:
        ids: the clip in each row.
        epoch, step: the batch's place, from 0; None for `fetch` and `infer`.
        repeated: a bool for each row, true where it is filler or stands in for an unreadable
            clip. Evaluation should leave such rows out.
    """

    def __init__(self, fields: Mapping[str, Any], _origin: BatchMetadata | None = None) -> None:
        sources = (owner._origin for name in fields if (owner := _owners.get(id(name))))
        origin = _origin or next(sources, BatchMetadata([], None, None, None))
        self.ids, self.epoch, self.step, self.repeated, self._order = origin
        self._fields = {name.encode().decode(): value for name, value in fields.items()}
        if all(len(name) == 1 for name in fields):
            self._fields = {_Letter(name): value for name, value in fields.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._fields, self._origin)

    @property
    def _origin(self) -> BatchMetadata:
        return BatchMetadata(self.ids, self.epoch, self.step, self.repeated, self._order)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._fields[name]
        except KeyError:
            raise KeyError(f"The batch has no {name!r}, only {', '.join(self._fields)}") from None

    def __iter__(self) -> Iterator[str]:
        # Only here do the names get out.
        own = (name for name in self._fields if len(name) > 1 or isinstance(name, _Letter))
        _owners.update({id(name): self for name in own})
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        shapes = (
            f"{name}={list(getattr(v, 'shape', [len(v)]))}" for name, v in self._fields.items()
        )
        return f"Batch(epoch={self.epoch}, step={self.step}, {', '.join(shapes)})"

    def as_tuple(self) -> tuple[Any, ...]:
        """What the recipe's order names, with None for a field that this batch lacks.

        Where the recipe gives no order: every field, each followed by its lengths.
        """
        if self._order is None:
            return tuple(self._fields.values())
        return tuple(
            entry if isinstance(entry, bool) else self._fields.get(entry) if entry else None
            for entry in self._order
        )

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """A batch of tensors on `device`. Strings stay as they are."""

        def move(value: Any) -> Any:
            if value is None:
                return None
            if isinstance(value, list):
                return [move(row) if hasattr(row, "shape") else row for row in value]
            return as_tensor(value).to(device=device, non_blocking=non_blocking)

        moved = {name: move(value) for name, value in self._fields.items()}
        return Batch(moved, self._origin._replace(repeated=move(self.repeated)))


# MERGED: Arrays -> tensors over the same memory.


def as_tensor(value: Any) -> Any:
    import torch

    if not isinstance(value, np.ndarray):
        return torch.as_tensor(value)
    # Torch does not know the bfloat16 that ml_dtypes gives NumPy.
    if value.dtype.kind == "V" and value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)
