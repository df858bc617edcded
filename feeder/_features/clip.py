"""The `clip` argument of users' functions. Its methods and properties are public."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.errors import SettingsError
from feeder._dsp.arrays import to_float
from feeder._features.audio import ClipAudio
from feeder._features.base import Feature
from feeder._features.examples import Example, Examples


class Clip:
    """One clip, as a user's function gets it. `clip["name"]` is a field among its `inputs`.

    Such a field is whole, unpadded and read-only, with time on its last axis.
    """

    def __init__(self, example: Example, inputs: Mapping[str, Feature], per_draw: bool) -> None:
        self._per_draw = per_draw
        self._example = example
        self._inputs = inputs

    @property
    def id(self) -> str:
        """The id. It has no corpus prefix if the result may be stored, as streams share that."""
        return self._example.table.id(self._example.clip) if self._per_draw else self.column("id")

    @property
    def text(self) -> str:
        return self.column("text")

    @property
    def is_drawn(self) -> bool:
        """Whether it belongs to an epoch, and not to `fetch`, `infer` or the store."""
        return self._example.in_epoch and self._per_draw

    def column(self, name: str) -> str:
        """The value of `speaker`, `language`, or a column of the corpus."""
        try:
            return self._example.table.cell(self._example.clip, name)
        except KeyError:
            raise SettingsError(f"The clip {self.id!r} has no column `{name}`.") from None

    def audio(self, sample_rate: int) -> NDArray[np.float32]:
        """A copy of the whole recording, in mono and before any transform."""
        return to_float(ClipAudio(sample_rate, "soxr", None).compute(self._example))

    def symbols(self, name: str) -> list[str]:
        """The symbols of a `tokens` field among the inputs."""
        return [self._example.table.symbols[id] for id in self[name].tolist()]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return _read_only(self._input(name).get(self._example))

    def length(self, name: str) -> int:
        """The length of an input. It comes from the index, where that knows it."""
        feature, example = self._input(name), self._example
        if not feature.has_known_length:
            return feature.exact_length(example)
        return int(feature.lengths(Examples(example.table, np.array([example.clip])))[0])

    def part(self, name: str, start: int, stop: int) -> NDArray[Any]:
        """`clip[name][..., start:stop]`, reading no more than that."""
        start, stop, _ = slice(start, stop).indices(self.length(name))
        return _read_only(self._input(name).get_slice(self._example, start, max(start, stop)))

    def _input(self, name: str) -> Feature:
        if name not in self._inputs:
            raise SettingsError(
                f"A function asks for the field `{name}`. Add that field to the function's "
                "`inputs`."
            )
        return self._inputs[name]


def _read_only(values: NDArray[Any]) -> NDArray[Any]:
    view = values.view()
    view.flags.writeable = False
    return view
