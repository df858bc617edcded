"""Lays out several examples in each row of a batch, for `pack_length`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._collate.fields import PaddedField
from feeder._core.arrays import Ints, Mask
from feeder._core.errors import SettingsError
from feeder._features.audio import TransformedAudio
from feeder._features.examples import Examples
from feeder._features.settings import PaddingSettings
from feeder._wire.messages import IGNORE_INDEX, PACKING_ARRAYS, PACKING_FIELDS, PACKING_NUMBERS

BYTES_PER_POSITION = 12  # of `position_ids` and `seq_idx`


class PackedRows(NamedTuple):
    """Where the examples of one batch lie in its packed rows."""

    rows: Ints  # for each example, in ascending order
    columns: Ints
    lengths: Ints

    @classmethod
    def of(cls, begins_row: Mask, lengths: Ints) -> "PackedRows":
        rows, before = begins_row.cumsum() - 1, lengths.cumsum() - lengths
        return cls(rows, before - before[begins_row][rows], lengths)

    @property
    def row_count(self) -> int:
        return self.rows.item(-1) + 1

    def outside(self, width: int) -> Mask:
        """The examples that do not end within a row of this width."""
        return self.columns + self.lengths > width


class Packer:
    """Knows which of a stream's fields are packed, and makes the fields that packing adds.

    Every padded field is packed, unless it is ragged. All must be as long as `budget_field`.
    """

    def __init__(
        self, width: int, budget_field: str, padded: Mapping[str, PaddedField], place: str
    ) -> None:
        self.width = width
        self.budget_field = budget_field
        self.fields = {
            name: field
            for name, field in padded.items()
            if name == budget_field or not (field.output.ragged or field.output.hidden)
        }
        for field in self.fields.values():
            _check_field(field, place)

    def position_fields(self, packed: PackedRows) -> dict[str, NDArray[Any]]:
        """The arrays that tell a model where each example begins."""
        width, count = self.width, len(packed.rows)
        starts, size = packed.rows * width + packed.columns, packed.row_count * width
        # Each example is followed by a gap, which is empty except at the end of a row.
        edges = np.empty(2 * count + 1, np.int64)
        edges[:-1:2], edges[1::2], edges[-1] = starts, starts + packed.lengths, size
        sizes = np.diff(edges)
        examples = np.full(2 * count, -1, np.int32)
        examples[::2] = np.arange(count)
        examples = examples.repeat(sizes)
        positions = np.arange(size) - edges[:-1].repeat(sizes)
        positions[examples < 0] = 0
        # Attention kernels visit every position, so a row's padding is a sequence of its own.
        edges = np.append(0, edges[1:][sizes > 0]).astype(np.int32)
        arrays = positions.reshape(-1, width), examples.reshape(-1, width), edges, edges
        return dict(zip(PACKING_ARRAYS, arrays, strict=True))

    def numbers(self, values: Mapping[str, Any]) -> dict[str, int]:
        """A batch's longest sequence, as plain numbers: reading a tensor would stall a GPU."""
        if (edges := values.get("cu_seq_lens_q")) is None:  # a batch function has removed it
            return {}
        return dict.fromkeys(PACKING_NUMBERS, int(np.diff(edges).max(initial=0)))

    def describe(self) -> dict[str, dict[str, Any]]:
        """The types and shapes of the fields that packing adds, for `loader.info`."""
        by_row, edges = [None, self.width], [None]
        forms = [("int64", by_row), ("int32", by_row), *[("int32", edges)] * 2, *[("int", [])] * 2]
        return {
            name: {"dtype": dtype, "shape": shape}
            for name, (dtype, shape) in zip(PACKING_FIELDS, forms, strict=True)
        }

    def check_lengths(
        self, packed: PackedRows, lengths_of: Callable[[str], Ints], examples: Examples
    ) -> None:
        """Refuse lengths that a function or a transform has changed since the epoch was planned."""
        if (is_outside := packed.outside(self.width)).any():
            id = examples.table.id(examples.clips.item(is_outside.argmax()))
            raise SettingsError(
                f"The row with the clip {id!r} does not fit `pack_length`, since "
                f"`{self.budget_field}` is longer than when the epoch was planned. The length of "
                "a packed field must not be random."
            )
        for name in self.fields:
            if (differs := lengths_of(name) != packed.lengths).any():
                at = int(differs.argmax())
                id = examples.table.id(examples.clips.item(at))
                raise SettingsError(
                    f"`{name}` has {lengths_of(name)[at]:,} positions for the clip {id!r}, and "
                    f"`{self.budget_field}` has {packed.lengths[at]:,}. Packed fields must be "
                    f"equally long; set `ragged = true` to leave `{name}` unpacked."
                )


def ignore_index(field: PaddedField, dtype: np.dtype[Any]) -> float | None:
    """The value that does not count in the loss, or None if the field holds no labels."""
    if field.feature.is_labels:
        return field.pad
    if field.name != "labels":
        # For floats, -100 may as well be silence in decibels.
        return IGNORE_INDEX if field.pad == IGNORE_INDEX and dtype.kind == "i" else None
    if dtype.kind in "bu":
        raise SettingsError(
            f'`labels` is {dtype}, which cannot hold {IGNORE_INDEX}. Set its `dtype` to "int64".'
        )
    return field.pad if field.pad < 0 else IGNORE_INDEX


def _check_field(field: PaddedField, place: str) -> None:
    name, plain = field.name, PaddingSettings(pad_value=field.padding.pad_value)
    settings = [
        key for key in plain.__struct_fields__ if getattr(field.padding, key) != getattr(plain, key)
    ]
    settings += [key for key in ("masks", "ragged") if getattr(field.output, key)]
    if settings:
        raise SettingsError(
            f"{place}: `{name}` is packed, so it cannot have `{settings[0]}`. Remove that "
            "setting, or remove `pack_length`."
        )
    if field.is_noise or field.spreads_rows:
        raise SettingsError(
            f"{place}: `{name}` is of a kind that cannot be packed. Remove that field, or remove "
            "`pack_length`."
        )
    audio = (each for each in field.feature.walk() if isinstance(each, TransformedAudio))
    if not field.feature.has_known_length and any(each.can_slow_down for each in audio):
        raise SettingsError(
            f"{place}: a `speed` transform makes `{name}` longer than planned, so it cannot be "
            "packed. Remove that transform, or remove `pack_length`."
        )
    if name == "attention_mask":
        raise SettingsError(
            f"{place}: given an `attention_mask`, a model lets the examples of a packed row "
            "attend to each other. Remove that field; `position_ids` takes its place."
        )
