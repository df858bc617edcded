"""What every track is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from feeder._batch.items import Audio, Integers, Item, Items, Use
from feeder._dsp import Packed
from feeder._errors import SettingsError

LACKING = -1

# A batch's array with time last, and what to pad it with.
Output = tuple[NDArray[np.float32], float]


class Track(ABC):
    """One array for each clip, with time (or tokens) on its last axis. Threads share a track."""

    # Part of the keys in the feature store, so it must never change.
    store_tag: ClassVar[str]
    # None where only the values themselves can tell.
    dtype: np.dtype[Any] | None = np.dtype(np.float32)
    inner_shape: tuple[int, ...] | None = ()
    # Where it runs along the audio: the rate, and the samples from one position to the next.
    sample_rate: int | None = None
    hop_length: int = 1

    inputs: tuple["Track", ...] = ()
    # Beside its inputs: what it reads of a clip, and the settings that shape its values.
    own_uses: tuple[Use, ...] = ()
    settings: object = None
    is_random = False

    @property
    def is_sized(self) -> bool:
        """Whether `lengths` is exact."""
        return all(track.is_sized for track in self.inputs)

    @property
    def uses(self) -> set[Use]:
        return {use for track in self.walk() for use in track.own_uses}

    @abstractmethod
    def lengths(self, items: Items) -> Integers:
        """Each clip's length, or an estimate, from the index alone; LACKING where it has none."""

    @abstractmethod
    def make(self, item: Item) -> NDArray[Any]: ...

    def whole(self, item: Item) -> NDArray[Any]:
        """Other tracks get the same array, so nobody may write to it."""
        values = item.made.get(self)
        if values is None:
            values = item.made[self] = self.make(item)
        return values

    def series(self, item: Item) -> NDArray[Any]:
        """`whole`, for those that need a time axis, which a function may not give."""
        values = self.whole(item)
        if not values.ndim:
            raise SettingsError(
                f"`of` and `length_of` need values along time, and a function gave only {values}. "
                "Return an array with time on its last axis."
            )
        return values

    def part(self, item: Item, start: int, stop: int) -> NDArray[Any]:
        return self.whole(item)[..., start:stop]

    def load(self, item: Item, span: tuple[int, int] | None = None) -> None:
        """Do only the reading that `part` of this span, or else `whole`, will need."""
        for track in self.inputs:
            track.load(item)

    def measure(self, item: Item) -> int:
        return int(self.series(item).shape[-1])

    def version(self) -> str:
        """Of the code or the model that makes the values, for the store."""
        return ""

    def warm(self) -> None:  # noqa: B027
        """Get slow first-time work done before serving."""

    def walk(self) -> Iterator["Track"]:
        yield self
        for track in self.inputs:
            yield from track.walk()

    def _take_after(self, other: "Track") -> None:
        self.dtype, self.inner_shape = other.dtype, other.inner_shape
        self.sample_rate, self.hop_length = other.sample_rate, other.hop_length


class FromSamples(Track):
    """A track that can be computed from any stretch of samples, straight into a batch's row."""

    inner_shape: tuple[int, ...]

    def __init__(self, samples: Track) -> None:
        self.samples = samples
        self.inputs = (samples,)
        self.sample_rate = samples.sample_rate

    @abstractmethod
    def frames(self, samples: Integers) -> Integers: ...

    @abstractmethod
    def fill(self, audio: Audio, row: NDArray[np.float32], pad: float) -> None:
        """Write the values to the start of `row`, and `pad` after them."""

    def fill_rows(self, packed: Packed, output: Output) -> None:
        rows, pad = output
        for audio, row in packed.clips():
            self.fill(audio, rows[row], pad)

    def compute(self, audio: Audio) -> NDArray[np.float32]:
        values = np.empty((*self.inner_shape, self._frames_of(len(audio))), np.float32)
        if values.size:
            self.fill(audio, values, 0)
        return values

    def lengths(self, items: Items) -> Integers:
        samples = self.samples.lengths(items)
        return np.where(samples == LACKING, LACKING, self.frames(samples))

    def make(self, item: Item) -> NDArray[np.float32]:
        return self.compute(self.samples.whole(item))

    def measure(self, item: Item) -> int:
        return self._frames_of(self.samples.measure(item))

    def _frames_of(self, samples: int) -> int:
        return int(self.frames(np.array([samples]))[0])


class Blank(Track):
    """Stands for an array where there is no corpus to hold it."""

    store_tag = "Blank"
    own_uses: tuple[Use, ...] = ("arrays",)

    def lengths(self, items: Items) -> Integers:
        return np.ones(len(items), np.int64)

    def make(self, item: Item) -> NDArray[np.float32]:
        return np.zeros(1, np.float32)


class Noise(Blank):
    """Has no length of its own: its field fills a width that it takes from another."""

    store_tag = "Noise"
    own_uses = ()
