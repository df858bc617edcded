"""What every track is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Ints
from feeder._core.errors import DataError, SettingsError
from feeder._dsp.arrays import PackedClips
from feeder._features.examples import Dependency, Example, Examples

MISSING = -1

# A batch's array with time last, and what to pad it with.
Output = tuple[NDArray[np.float32], float]


class Feature(ABC):
    """One array for each clip, with time (or tokens) on its last axis. Threads share a track."""

    # Part of the keys in the feature store, so it must never change.
    store_tag: ClassVar[str]
    # None where only the values themselves can tell.
    dtype: np.dtype[Any] | None = np.dtype(np.float32)
    inner_shape: tuple[int, ...] | None = ()
    # Where it runs along the audio: the rate, and the samples from one position to the next.
    sample_rate: int | None = None
    hop_length: int = 1

    inputs: tuple["Feature", ...] = ()
    # Beside its inputs: what it reads of a clip, and the settings that shape its values.
    own_dependencies: tuple[Dependency, ...] = ()
    settings: object = None
    is_random = False

    @property
    def has_known_length(self) -> bool:
        """Whether `lengths` is exact."""
        return all(feature.has_known_length for feature in self.inputs)

    @property
    def dependencies(self) -> set[Dependency]:
        return {use for feature in self.walk() for use in feature.own_dependencies}

    @abstractmethod
    def lengths(self, examples: Examples) -> Ints:
        """Each clip's length, or an estimate, from the index alone; LACKING where it has none."""

    @abstractmethod
    def compute(self, example: Example) -> NDArray[Any]: ...

    def get(self, example: Example) -> NDArray[Any]:
        """Other tracks get the same array, so nobody may write to it."""
        values = example.cache.get(self)
        if values is None:
            values = example.cache[self] = self.compute(example)
        return values

    def get_series(self, example: Example) -> NDArray[Any]:
        """`whole`, for those that need a time axis, which a function may not give."""
        values = self.get(example)
        if not values.ndim:
            raise SettingsError(
                f"`of` and `length_of` need values along time, and a function gave only {values}. "
                "Return an array with time on its last axis."
            )
        return values

    def get_slice(self, example: Example, start: int, stop: int) -> NDArray[Any]:
        return self.get(example)[..., start:stop]

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        """Do only the reading that `part` of this span, or else `whole`, will need."""
        for feature in self.inputs:
            feature.preload(example)

    def exact_length(self, example: Example) -> int:
        return int(self.get_series(example).shape[-1])

    def version(self) -> str:
        """Of the code or the model that makes the values, for the store."""
        return ""

    def warm_up(self) -> None:  # noqa: B027
        """Get slow first-time work done before serving."""

    def walk(self) -> Iterator["Feature"]:
        yield self
        for feature in self.inputs:
            yield from feature.walk()

    def _take_after(self, other: "Feature") -> None:
        self.dtype, self.inner_shape = other.dtype, other.inner_shape
        self.sample_rate, self.hop_length = other.sample_rate, other.hop_length


class SignalFeature(Feature):
    """A track that can be computed from any stretch of samples, straight into a batch's row."""

    inner_shape: tuple[int, ...]

    def __init__(self, samples: Feature) -> None:
        self.samples = samples
        self.inputs = (samples,)
        self.sample_rate = samples.sample_rate

    @abstractmethod
    def frames(self, samples: Ints) -> Ints: ...

    @abstractmethod
    def fill(self, audio: Audio, row: NDArray[np.float32], pad: float) -> None:
        """Write the values to the start of `row`, and `pad` after them."""

    def fill_rows(self, packed: PackedClips, output: Output) -> None:
        rows, pad = output
        for audio, row in packed.clips():
            self.fill(audio, rows[row], pad)

    def from_audio(self, audio: Audio) -> NDArray[np.float32]:
        values = np.empty((*self.inner_shape, self._frames_of(len(audio))), np.float32)
        if values.size:
            self.fill(audio, values, 0)
        return values

    def lengths(self, examples: Examples) -> Ints:
        samples = self.samples.lengths(examples)
        return np.where(samples == MISSING, MISSING, self.frames(samples))

    def compute(self, example: Example) -> NDArray[np.float32]:
        return self.from_audio(self.samples.get(example))

    def exact_length(self, example: Example) -> int:
        return self._frames_of(self.samples.exact_length(example))

    def _frames_of(self, samples: int) -> int:
        return int(self.frames(np.array([samples]))[0])


# Models and STFTs treat the ends of a clip differently, by this many frames at most.
MAX_REPAIR = 4


class LengthMatched(Feature):
    """As long as another track: cut short, or with its last frame repeated."""

    store_tag = "Fitted"

    def __init__(self, feature: Feature, like: Feature) -> None:
        self.inputs = (feature, like)
        self._take_after(feature)

    @property
    def has_known_length(self) -> bool:
        return self.inputs[1].has_known_length

    def lengths(self, examples: Examples) -> Ints:
        own, wanted = (feature.lengths(examples) for feature in self.inputs)
        return np.where(own > 0, wanted, own)

    def compute(self, example: Example) -> NDArray[Any]:
        values, wanted = self.inputs[0].get_series(example), self.inputs[1].exact_length(example)
        length = values.shape[-1]
        if abs(length - wanted) > MAX_REPAIR or not length:
            raise DataError(
                f"It has {length:,} frames where `length_of` gives {wanted:,}, and only "
                f"{MAX_REPAIR} can be made up or cut. Were both made from the same audio?"
            )
        if length >= wanted:
            return values[..., :wanted]
        # Frame after frame, as such arrays mostly lie in memory.
        frames = values.T
        return np.concatenate([frames, *[frames[-1:]] * (wanted - length)]).T


class ValueField(ABC):
    dtype: np.dtype[Any] | None = np.dtype(np.int64)  # None for strings
    inner_shape: tuple[int, ...] = ()

    @abstractmethod
    def values(self, examples: Examples) -> NDArray[Any] | list[str]: ...
