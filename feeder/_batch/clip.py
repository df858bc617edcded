"""What a user's function is given."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._batch.items import Item
from feeder._batch.tracks.base import Track
from feeder._batch.tracks.samples import Recording
from feeder._dsp import to_float
from feeder._errors import SettingsError


class Clip:
    """One clip. `clip["name"]` is a field among the function's `inputs`.

    Such a field is whole, unpadded and read-only, with time on its last axis.
    """

    def __init__(self, item: Item, inputs: Mapping[str, Track]) -> None:
        self._item = item
        self._inputs = inputs

    @property
    def id(self) -> str:
        return self._item.table.id(self._item.clip)

    @property
    def text(self) -> str:
        return self.column("text")

    def column(self, name: str) -> str:
        """`speaker`, `language`, or a column of the corpus."""
        try:
            return self._item.table.cell(self._item.clip, name)
        except KeyError:
            raise SettingsError(f"The clip {self.id!r} has no column `{name}`.") from None

    def audio(self, sample_rate: int) -> NDArray[np.float32]:
        """A copy of the whole recording, in mono and before any transform."""
        return np.array(to_float(Recording(sample_rate, "soxr", None).make(self._item)))

    def symbols(self, name: str) -> list[str]:
        """The symbols of a `tokens` field among the inputs."""
        return [self._item.table.symbols[id] for id in self[name].tolist()]

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._inputs:
            raise SettingsError(f"A function asks for the field `{name}`. Add it to its `inputs`.")
        values = self._inputs[name].whole(self._item).view()
        values.flags.writeable = False
        return values
