"""What a Loader hands out."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Origin(NamedTuple):
    ids: list[str]
    epoch: int | None
    step: int | None
    repeated: Any


class _Name(str):
    """A field's name that knows its batch's origin.

    Frameworks that cast or move a mapping rebuild it as `type(batch)({name: new_value})`, and the
    names are all that they pass on.
    """

    origin: Origin


class Batch(Mapping[str, Any]):
    """Field name -> tensor, with `<field>_lengths` beside each padded field.

    Attributes:
        ids: the clip in each row.
        epoch, step: the batch's place, from 0; None for `fetch` and `infer`.
        repeated: a bool for each row, true where it is filler or stands in for an unreadable
            clip. Evaluation should leave such rows out.
    """

    def __init__(self, fields: Mapping[str, Any], _origin: Origin | None = None) -> None:
        self._fields = {str(name): value for name, value in fields.items()}
        carried = (name.origin for name in fields if isinstance(name, _Name))
        origin = _origin or next(carried, Origin([], None, None, None))
        self.ids, self.epoch, self.step, self.repeated = origin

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

    def items(self) -> Any:
        named = {_Name(name): value for name, value in self._fields.items()}
        for name in named:
            name.origin = Origin(self.ids, self.epoch, self.step, self.repeated)
        return named.items()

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
        return Batch(moved, Origin(self.ids, self.epoch, self.step, move(self.repeated)))
