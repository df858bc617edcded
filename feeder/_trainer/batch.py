"""What a Loader hands out."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Origin(NamedTuple):
    ids: list[str]
    epoch: int | None
    step: int | None
    repeated: Any


# Frameworks that cast a mapping rebuild it as `type(batch)({name: new_value})`, and the names are
# all that they pass on. So each batch has name objects of its own, by which it can be found.
_owners: "weakref.WeakValueDictionary[int, Batch]" = weakref.WeakValueDictionary()


class Batch(Mapping[str, Any]):
    """Field name -> tensor, with `<field>_lengths` beside each padded field.

    Attributes:
        ids: the clip in each row.
        epoch, step: the batch's place, from 0; None for `fetch` and `infer`.
        repeated: a bool for each row, true where it is filler or stands in for an unreadable
            clip. Evaluation should leave such rows out.
    """

    def __init__(self, fields: Mapping[str, Any], _origin: Origin | None = None) -> None:
        sources = (owner._origin for name in fields if (owner := _owners.get(id(name))))
        origin = _origin or next(sources, Origin([], None, None, None))
        self.ids, self.epoch, self.step, self.repeated = origin
        self._fields = {name.encode().decode(): value for name, value in fields.items()}
        # Python keeps one object for each string of a single character.
        _owners.update({id(name): self for name in self._fields if len(name) > 1})

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._fields, self._origin)

    @property
    def _origin(self) -> Origin:
        return Origin(self.ids, self.epoch, self.step, self.repeated)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._fields[name]
        except KeyError:
            raise KeyError(f"The batch has no {name!r}, only {', '.join(self._fields)}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        shapes = (
            f"{name}={list(getattr(v, 'shape', [len(v)]))}" for name, v in self._fields.items()
        )
        return f"Batch(epoch={self.epoch}, step={self.step}, {', '.join(shapes)})"

    def as_tuple(self) -> tuple[Any, ...]:
        """The fields in the recipe's order, each followed by its lengths."""
        return tuple(self._fields.values())

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """A batch of tensors on `device`. Strings stay as they are."""
        import torch

        def move(value: Any) -> Any:
            if value is None or isinstance(value, list):
                return value
            return torch.as_tensor(value).to(device=device, non_blocking=non_blocking)

        moved = {name: move(value) for name, value in self._fields.items()}
        return Batch(moved, self._origin._replace(repeated=move(self.repeated)))
