"""Turns a Loader's batches into the arguments of a model's `forward`."""

import inspect
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from msgspec.structs import replace

from feeder._client.batch import Batch
from feeder._client.loader import Loader
from feeder._client.session import BatchAddress
from feeder._core.errors import SettingsError
from feeder._wire.messages import IGNORE_INDEX, PACKING_FIELDS

log = logging.getLogger("feeder")


class LoaderInputs:
    """Takes the place of the DataLoader that a Trainer would build around a dataset.

    Iterating over it gives the first epoch and does not move the Loader. So every evaluation sees
    the same batches, and a Loader can be evaluated while it is being trained on.

    Args:
        columns: the fields to keep, or None for all.
        collator: the user's `data_collator`, if there is one.
        forward: the method of the model that gets the inputs.
    """

    def __init__(
        self,
        loader: Loader,
        columns: Collection[str] | None,
        collator: Callable[[list[dict[str, Any]]], Any] | None,
        forward: Callable[..., Any],
    ) -> None:
        self.loader = loader
        self._stream = loader._arguments.stream
        self._columns = columns
        self._collator = collator
        self._fields = loader._brief_info()["fields"]
        self._has_checked_labels = False
        self.is_packed = self._fields.keys() >= set(PACKING_FIELDS)
        self._constants: dict[str, Any] = {}
        if self.is_packed:
            self._set_up_packing(inspect.signature(forward).parameters)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return map(self.convert, self.batches())

    def batches(self) -> Iterator[Batch]:
        """Yield this rank's batches of the first epoch, as the Loader gives them."""
        loader = self.loader
        _, rank = loader._layout_and_rank()
        epoch = replace(loader._whole_epoch(), number=0)
        for step in range(len(loader)):
            yield loader._take_batch(BatchAddress(epoch, step, rank), mid_loop=step > 0)

    def convert(self, batch: Batch) -> Any:
        """Drop the fields that the model does not take, and apply any collator."""
        names = [name for name in batch if self._columns is None or name in self._columns]
        if not names:
            raise SettingsError(
                f"The model takes none of the fields of the stream `{self._stream}` "
                f"({', '.join(batch)}). Name the fields after the arguments of its `forward` "
                f"({', '.join(self._columns or ())}), or set remove_unused_columns=False."
            )
        if self._collator is None:
            self._check_label_padding(batch)
            inputs = batch.copy()
            for name in batch.keys() - names:
                del inputs[name]
            inputs.update(self._constants)
            return inputs
        columns = [self._unpadded_rows(batch, name) for name in names]
        rows = zip(*columns, strict=True)
        return self._collator([dict(zip(names, row, strict=True)) for row in rows])

    def _set_up_packing(self, parameters: Mapping[str, inspect.Parameter]) -> None:
        """Make sure that the model learns where examples begin, or they would see each other."""
        if self._collator:
            raise SettingsError(
                f"The stream `{self._stream}` is packed, so its rows are not single examples. "
                "Remove the `data_collator`, or the stream's `pack_length`."
            )
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if self._columns is not None and takes_any:
            self._columns = {*self._columns, *PACKING_FIELDS}
        if self._columns is not None and not set(PACKING_FIELDS).intersection(self._columns):
            raise SettingsError(
                f"The stream `{self._stream}` is packed, but the model's `forward` takes no "
                "`position_ids`, so it cannot tell the examples apart. Remove `pack_length`."
            )
        if "use_cache" in parameters:  # With a cache, transformers ignores the packing.
            self._constants["use_cache"] = False

    def _unpadded_rows(self, batch: Batch, name: str) -> list[Any]:
        """Split a field into one value for each clip."""
        value, lengths = batch[name], batch.get(f"{name}_lengths")
        if isinstance(value, list):
            return value
        if len(value) != len(batch.ids):  # several windows for each clip
            return list(value.chunk(len(batch.ids)))
        if lengths is None:
            return list(value)
        lengths = lengths.tolist()
        described = self._fields.get(name, {})
        axis = _time_axis(described.get("shape"), value.shape, max(lengths))
        width, is_left = value.shape[axis], described.get("pad_side") == "left"
        return [
            row.narrow(axis, max(width - length, 0) * is_left, min(length, width))
            for row, length in zip(value, lengths, strict=True)
        ]

    def _check_label_padding(self, batch: Batch) -> None:
        """Look at the first padded labels, and warn if the loss would count their padding."""
        labels, lengths = batch.get("labels"), batch.get("labels_lengths")
        if self._has_checked_labels or lengths is None or not isinstance(labels, torch.Tensor):
            return
        if labels.ndim != 2 or labels.is_floating_point() or self.is_packed:
            return
        is_left = self._fields.get("labels", {}).get("pad_side") == "left"
        padding = labels[lengths < labels.shape[1], 0 if is_left else -1]
        self._has_checked_labels = len(padding) > 0
        if self._has_checked_labels and padding[0] != IGNORE_INDEX:
            log.warning(
                "The stream `%s` pads `labels` with %d, which most models would learn to predict. "
                "Give that field pad_value = -100.",
                *(self._stream, padding[0].item()),
            )


def select_rows(batch: Batch, rows: Sequence[int]) -> Batch:
    """Return a batch that has only these rows."""
    count = len(batch.ids)

    def select(value: Any) -> Any:
        per_clip, rest = divmod(len(value), count)
        if rest:
            return value  # a batch function's field that has no rows
        index = [row * per_clip + part for row in rows for part in range(per_clip)]
        return [value[each] for each in index] if isinstance(value, list) else value[index]

    selected = batch.copy()
    selected.update({name: select(value) for name, value in batch.items()})
    selected.ids, selected.repeated = select(batch.ids), select(batch.repeated)
    return selected


def without_repeated_labels(batch: Batch) -> Batch:
    """Return a packed batch whose repeated examples are not in its `ids`, and have no labels."""
    kept = batch.copy()
    if "labels" in batch:
        # Padding has the `seq_idx` -1, and no labels either way.
        kept["labels"] = batch["labels"].masked_fill(batch.repeated[batch["seq_idx"]], IGNORE_INDEX)
    kept.ids = list(compress(batch.ids, (~batch.repeated).tolist()))
    return kept


def _time_axis(declared: list[int | None] | None, shape: Sequence[int], longest: int) -> int:
    """Return the padded axis of a field: -1, or -2 under `time_first`."""
    if len(shape) < 3:
        return -1
    if declared:
        return -1 if declared[-1] is None else -2
    # A user's function declares no shape, so take the axis that fits the longest row most closely.
    return min((-1, -2), key=lambda axis: (shape[axis] < longest, abs(shape[axis] - longest)))
