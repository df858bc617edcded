"""Calls a user's function that takes a padded batch of clips."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._features.base import Feature
from feeder._features.examples import ClipTable, Example, Examples
from feeder._functions.batched import call_batched_function
from feeder._functions.calls import Outputs
from feeder._functions.function import Call, UserFunction


class BatchedCallSettings(Struct, frozen=True, kw_only=True):
    """The limits of a function's batches. They are in no store key and no fingerprint."""

    batch_seconds: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    """Calls the function on [padded batches](../guides/making-tokens.md), and limits their size in
    `feeder prepare`. The limit applies to the number of rows times the duration of the longest
    clip. A clip that is longer than the limit forms a batch by itself."""
    batch_size: Annotated[int, Meta(ge=1)] | None = None
    """Calls the function on padded batches of at most this many rows. Use it together with
    `batch_seconds`, or alone for examples without audio, which have no real duration."""

    @property
    def names(self) -> str:
        """The settings that are in use, for messages. It is empty if the function takes clips."""
        used = (name for name in self.__struct_fields__ if getattr(self, name))
        return " or ".join(f"`{name}`" for name in used)


class BatchedCall:
    """Calls a batched function once for each example, however many fields use its result.

    `feeder prepare` fills the examples' caches with `run`. Everywhere else a batch has one row,
    so that a clip's values do not depend on the clips that it is served with.
    """

    per_draw = False

    def __init__(
        self,
        model_key: str,
        code: UserFunction,
        inputs: Mapping[str, Feature],
        settings: BatchedCallSettings,
    ) -> None:
        """Calls with the same `model_key` can share an instance of the user's class."""
        self.model_key = model_key
        self.code = code
        self.inputs = inputs
        self.settings = settings
        self.outputs: dict[str | None, bool] = {}  # whether the field of each `output` is padded

    def result(self, example: Example, whole_chunk: bool) -> Outputs:
        if self not in example.cache:
            (example.cache[self],) = self.run(self.code, self.collate([example]))
        return example.cache[self]  # type: ignore[no-any-return]

    def run(self, code: UserFunction, batch: dict[str, NDArray[Any]]) -> list[Outputs]:
        return code.run(call_batched_function, [Call((batch, self.outputs))])[0]

    def collate(self, examples: Sequence[Example]) -> dict[str, NDArray[Any]]:
        """The input fields' own padding and layout do not apply, since no store key covers them."""
        batch: dict[str, NDArray[Any]] = {}
        for name, feature in self.inputs.items():
            rows = [np.atleast_1d(feature.get(example)) for example in examples]
            if len(shapes := {row.shape[:-1] for row in rows}) > 1:
                raise SettingsError(
                    f"`{name}` cannot be padded for {self.code.reference}: its frames have the "
                    f"shapes {sorted(map(list, shapes))}. Only the last axis may differ."
                )
            lengths = np.array([row.shape[-1] for row in rows], np.int64)
            dtype = np.result_type(*{row.dtype for row in rows})
            values = np.zeros((len(rows), *shapes.pop(), lengths.max()), dtype)
            for padded, row in zip(values, rows, strict=True):
                padded[..., : row.shape[-1]] = row
            batch |= {name: values, f"{name}_lengths": lengths}
        return batch

    def cut_into_batches(self, table: ClipTable, clips: Ints) -> Iterator[Ints]:
        """Yields positions in `clips`, from the longest clip down. No batch is empty."""
        budget, max_rows = self.settings.batch_seconds, self.settings.batch_size or len(clips)
        seconds = table.frames[clips] / table.sample_rates[clips]
        lengths = next(iter(self.inputs.values())).lengths(Examples(table, clips))
        order = np.lexsort((-lengths, -seconds) if budget else (-lengths,))
        start = 0
        while start < len(order):
            rows, longest = max_rows, seconds[order[start]]
            if budget and longest > 0:
                rows = min(rows, max(1, int(budget / longest)))
            yield order[start : start + rows]
            start += rows
