"""The Batch that a Loader yields: a dict of tensors, with its clip ids, epoch and step."""

import importlib
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from feeder._client.batch_rows import find_rows, has_rows
from feeder._wire.messages import TupleOrder


class BatchMetadata(NamedTuple):
    """Everything in a batch besides its fields: clip ids, epoch, step and filler rows."""

    ids: list[str]
    epoch: int | None
    step: int | None
    repeated: Any
    order: TupleOrder | None = None


@dataclass(slots=True)
class _Origin:
    """A batch's clip ids and position, and its recipe's order. Copies of the batch share it.

    `torch.compile` passes such an object along unread. It would read a tuple or a list, and then
    compile again for the ids of every batch.
    """

    ids: list[str]
    epoch: int | None = None
    step: int | None = None
    order: TupleOrder | None = None


def _origin_property(name: str) -> Any:
    """Return a property for one value of a batch's origin. Setting it affects no other batch."""

    def get(batch: "Batch") -> Any:
        return getattr(batch._origin, name)

    def assign(batch: "Batch", value: Any) -> None:
        batch._origin = replace(batch._origin, **{name: value})

    return property(get, assign)


# Frameworks that move or cast a dict build a new one of the same type, and only the names reach it
# unchanged. Each batch therefore has its own name objects, and the new batch finds the old one,
# and its attributes, by their `id()`.
_batches_by_name_id: "dict[int, weakref.ref[Batch]]" = {}


# FSDP's cast keeps the type of an OrderedDict, but turns any other dict into a plain one.
class Batch(OrderedDict[str, Any]):
    """A dict from field name to tensor, with `<field>_lengths` beside each padded field.

    A field of strings is a list. A ragged field is a list with one unpadded tensor for each row.

    Attributes:
        ids: the id of the clip in each row.
        epoch, step: the batch's position, counted from 0; None for `fetch` and `infer`.
        repeated: a bool for each row, true if the row is filler or replaces an unreadable clip.
            Leave these rows out of evaluation.
    """

    ids: list[str] = _origin_property("ids")
    epoch: int | None = _origin_property("epoch")
    step: int | None = _origin_property("step")
    repeated: Any
    _origin: _Origin
    _is_blank = False  # made by `Batch()`, so its first field will decide its attributes

    def __init__(
        self,
        fields: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        _metadata: BatchMetadata | None = None,
        **more: Any,
    ) -> None:
        if _metadata is None:
            self._fill(dict(fields, **more), None, None)
        else:
            ids, epoch, step, repeated, order = _metadata
            self._fill(dict(fields, **more), _Origin(ids, epoch, step, order), repeated)

    def __setitem__(self, name: str, value: Any) -> None:
        if self._is_blank:
            self._fill({name: value}, None, None)
        else:
            super().__setitem__(name, value)

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"The batch has no {name!r}. Its fields are: {', '.join(map(str, self))}")

    def __eq__(self, other: object) -> bool:
        """Compare as a plain dict does, which ignores the order of the fields."""
        return dict(self) == dict(other) if isinstance(other, Mapping) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (dict(self), self._metadata)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={_describe(value)}" for name, value in self.items())
        return f"Batch(epoch={self.epoch}, step={self.step}, {shapes})"

    def copy(self) -> "Batch":
        """Return a new batch with the same tensors and the same attributes."""
        return _make_batch(dict(self.items()), self._origin, self.repeated)

    def as_tuple(self) -> tuple[Any, ...]:
        """Return the values in the recipe's order, with None for a field that this batch lacks.

        If the recipe defines no order, return every field, each followed by its lengths.
        """
        if (order := self._origin.order) is None:
            return tuple(self.values())
        return tuple(
            entry if isinstance(entry, bool) else self.get(entry) if entry else None
            for entry in order
        )

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """Return this batch with its tensors on `device`. Strings stay as they are."""

        def move(value: Any) -> Any:
            if value is None or isinstance(value, str | int):
                return value
            if isinstance(value, list):
                return [move(row) if hasattr(row, "shape") else row for row in value]
            if isinstance(value, dict):
                return {name: move(inner) for name, inner in value.items()}
            return as_tensor(value).to(device=device, non_blocking=non_blocking)

        moved = {name: move(value) for name, value in self.items()}
        return _make_batch(moved, self._origin, move(self.repeated))

    @property
    def _metadata(self) -> BatchMetadata:
        return BatchMetadata(self.ids, self.epoch, self.step, self.repeated, self._origin.order)

    def _fill(self, fields: dict[str, Any], origin: _Origin | None, repeated: Any) -> None:
        """Set the fields and attributes. Without `origin`, take those of the fields' source."""
        if not _is_compiling():
            if not _is_pytree and sys.modules.get("torch"):
                _register_pytree()
            if origin is None:
                self._is_blank = not fields
                origin, repeated = _inherit(fields, _Origin([]), None)
            fields = dict(zip(_new_names(fields, self), fields.values(), strict=True))
        elif origin is None:
            # The compiler cannot follow the ids of names, so it must leave this call to Python.
            sys.modules["torch"].compiler.disable(Batch._fill)(self, fields, None, None)
            return
        self._origin, self.repeated = origin, repeated
        for name, value in fields.items():
            OrderedDict.__setitem__(self, name, value)


def as_tensor(value: Any) -> Any:
    """Return a tensor that shares its memory with `value`."""
    torch = sys.modules.get("torch") or importlib.import_module("torch")
    if not isinstance(value, np.ndarray):
        return torch.as_tensor(value)
    # Torch does not know the bfloat16 that ml_dtypes gives NumPy.
    if value.dtype.kind == "V" and value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)


def _make_batch(fields: dict[str, Any], origin: _Origin, repeated: Any) -> Batch:
    batch = Batch.__new__(Batch)
    batch._fill(fields, origin, repeated)
    return batch


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return str(list(value.shape))
    return str([len(value)]) if isinstance(value, list) else repr(value)


# The attributes of a rebuilt batch


def _new_names(names: Iterable[str], owner: Batch) -> list[str]:
    """Return equal names that are new objects, by which `owner` can be found while it lives."""
    new_names: list[str] = []
    # The callback holds the names, so no other object gets their ids if a field is deleted.
    reference = weakref.ref(owner, partial(_forget_names, _batches_by_name_id, new_names))
    for name in names:
        if isinstance(name, str) and name:
            # Unlike slicing or `+`, this makes a new object.
            new_names.append("".join((_interned(name), "")))
            _batches_by_name_id[id(new_names[-1])] = reference
        else:
            new_names.append(name)
    return new_names


def _forget_names(batches: dict[int, Any], names: list[str], _: object) -> None:
    for name in names:
        batches.pop(id(name), None)


@lru_cache(1024)
def _interned(name: str) -> str:
    """Keep an interned copy of a name, so that Python never shares a batch's own copy instead."""
    return sys.intern("".join((name, "")))


def _inherit(fields: dict[str, Any], origin: _Origin, repeated: Any) -> tuple[_Origin, Any]:
    """Return the origin and `repeated` of the batch whose names `fields` has, or those given.

    If `fields` has only some rows, both are cut to those rows, and so are its lists of strings.
    """
    sources = (found() for name in fields if (found := _batches_by_name_id.get(id(name))))
    source = next((batch for batch in sources if batch is not None), None)
    if source is not None:
        origin, repeated = source._origin, source.repeated
    count = len(origin.ids)
    if count and not has_rows(fields, source, count):
        rows = None if source is None else find_rows(fields, source, count)
        if rows is None:
            return replace(origin, ids=[]), None
        for name, value in fields.items():
            if isinstance(value, list) and len(value) == count:
                fields[name] = value[rows]
        origin = replace(origin, ids=origin.ids[rows])
        repeated = None if repeated is None else repeated[rows]
    return origin, _move_beside(repeated, fields)


def _move_beside(repeated: Any, fields: dict[str, Any]) -> Any:
    """Return `repeated` on the device of the fields' tensors, if they are all on one."""
    torch = sys.modules.get("torch")
    if not torch or type(repeated) is not torch.Tensor or repeated.is_meta:
        return repeated
    devices = {value.device for value in fields.values() if type(value) is torch.Tensor}
    if len(devices) != 1:
        return repeated
    (device,) = devices
    return repeated.to(device, non_blocking=device.type == "cuda")


# PyTorch's pytrees

_is_pytree = False
_registration_lock = threading.Lock()


def _is_compiling() -> bool:
    """Whether `torch.compile` is tracing this call. Registration puts in PyTorch's function."""
    return False


class _TreeContext(list[str]):
    """A flattened batch's names. It compares by them alone, so all batches have one structure."""

    attributes: tuple[_Origin, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _flatten(batch: Batch) -> tuple[list[Any], list[str]]:
    context = _TreeContext(batch.keys())
    context.attributes = batch._origin, batch.repeated
    return list(batch.values()), context


def _unflatten(values: Iterable[Any], context: list[str]) -> Batch:
    fields = dict(zip(context, values, strict=True))
    attributes = getattr(context, "attributes", None) or (_Origin([]), None)
    if not _is_compiling():
        attributes = _inherit(fields, *attributes)
    return _make_batch(fields, *attributes)


def _register_pytree() -> None:
    """Tell PyTorch how to look inside a Batch. This waits until the program has imported it."""
    global _is_pytree, _is_compiling
    import torch
    from torch.utils import _pytree as pytree

    def flatten_with_keys(batch: Batch) -> tuple[list[tuple[Any, Any]], list[str]]:
        return [(pytree.MappingKey(name), v) for name, v in batch.items()], _flatten(batch)[1]

    with _registration_lock:
        if _is_pytree:
            return
        if hasattr(pytree, "MappingKey"):
            pytree.register_pytree_node(
                Batch,
                _flatten,
                _unflatten,
                serialized_type_name="feeder.Batch",
                flatten_with_keys_fn=flatten_with_keys,
            )
            _is_compiling = torch.compiler.is_dynamo_compiling
        else:  # before PyTorch 2.3
            pytree._register_pytree_node(Batch, _flatten, _unflatten)
        _is_pytree = True


if sys.modules.get("torch"):
    _register_pytree()
