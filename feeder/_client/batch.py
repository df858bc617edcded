"""The Batch that a Loader yields: a mapping of tensors that also knows its clips and step."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from feeder._wire.messages import TupleOrder


class BatchMetadata(NamedTuple):
    """Everything in a batch besides its fields: clip ids, epoch, step and filler rows."""

    ids: list[str]
    epoch: int | None
    step: int | None
    repeated: Any
    order: TupleOrder | None = None


class _SingleCharName(str):
    """A one-character field name with its own `id()`, which Python's shared `str` would lack."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


# Frameworks that cast a mapping rebuild it as `type(batch)({name: new_value})`, so only the names
# reach the new batch. Each batch therefore has its own name objects, and the new batch finds the
# old one, and its metadata, by their `id()`.
_batches_by_name_id: "weakref.WeakValueDictionary[int, Batch]" = weakref.WeakValueDictionary()


class Batch(Mapping[str, Any]):
    """A mapping from field name to tensor, with `<field>_lengths` beside each padded field.

    A field of strings is a list, and so is a ragged field: an unpadded tensor for each row.

    Attributes:
        ids: the id of the clip in each row.
        epoch, step: the batch's position, counted from 0; None for `fetch` and `infer`.
        repeated: a bool for each row, true where it is filler or a substitute for an unreadable
            clip. Evaluation should leave such rows out.
    """

    def __init__(self, fields: Mapping[str, Any], _metadata: BatchMetadata | None = None) -> None:
        inherited = (
            owner._metadata for name in fields if (owner := _batches_by_name_id.get(id(name)))
        )
        metadata = _metadata or next(inherited, BatchMetadata([], None, None, None))
        self.ids, self.epoch, self.step, self.repeated, self._order = metadata
        # Encoding and decoding makes a new `str` object, unless the name has one character.
        self._fields = {name.encode().decode(): value for name, value in fields.items()}
        if all(len(name) == 1 for name in fields):
            self._fields = {_SingleCharName(name): value for name, value in fields.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._fields, self._metadata)

    @property
    def _metadata(self) -> BatchMetadata:
        return BatchMetadata(self.ids, self.epoch, self.step, self.repeated, self._order)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._fields[name]
        except KeyError:
            raise KeyError(f"The batch has no {name!r}, only {', '.join(self._fields)}") from None

    def __iter__(self) -> Iterator[str]:
        # Callers can get the name objects only from here, so this is where they are registered.
        own = (name for name in self._fields if len(name) > 1 or isinstance(name, _SingleCharName))
        _batches_by_name_id.update({id(name): self for name in own})
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        shapes = (
            f"{name}={list(getattr(v, 'shape', [len(v)]))}" for name, v in self._fields.items()
        )
        return f"Batch(epoch={self.epoch}, step={self.step}, {', '.join(shapes)})"

    def as_tuple(self) -> tuple[Any, ...]:
        """Return the values in the recipe's order, with None for a field that this batch lacks.

        If the recipe gives no order, return every field, each followed by its lengths.
        """
        if self._order is None:
            return tuple(self._fields.values())
        return tuple(
            entry if isinstance(entry, bool) else self._fields.get(entry) if entry else None
            for entry in self._order
        )

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """Return this batch with its tensors on `device`. Strings stay as they are."""

        def move(value: Any) -> Any:
            if value is None:
                return None
            if isinstance(value, list):
                return [move(row) if hasattr(row, "shape") else row for row in value]
            return as_tensor(value).to(device=device, non_blocking=non_blocking)

        moved = {name: move(value) for name, value in self._fields.items()}
        return Batch(moved, self._metadata._replace(repeated=move(self.repeated)))


def as_tensor(value: Any) -> Any:
    """Return a tensor that shares its memory with `value`."""
    import torch

    if not isinstance(value, np.ndarray):
        return torch.as_tensor(value)
    # Torch does not know the bfloat16 that ml_dtypes gives NumPy.
    if value.dtype.kind == "V" and value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)
