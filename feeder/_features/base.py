"""The base classes of everything that a field can compute for a clip."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Ints
from feeder._core.errors import DataError, SettingsError
from feeder._dsp.arrays import PackedClips
from feeder._features.examples import ClipTable, Dependency, Example, Examples

# The length of a feature for a clip that lacks the audio or the array that it needs.
MISSING = -1
# Models and STFTs treat the ends of a clip differently, by this many frames at most.
_MAX_LENGTH_DIFFERENCE = 4

# A batch's array with time last, and what to pad it with.
Output = tuple[NDArray[np.float32], float]


class Feature(ABC):
    """Computes one array for each clip, with time (or tokens) on its last axis.

    A feature may read other features, its `inputs`. All worker threads share it.
    """

    # Part of the keys in the feature store, so it must never change.
    store_tag: ClassVar[str]
    # These are None where they are known only from the values, as for a user's function.
    dtype: np.dtype[Any] | None = np.dtype(np.float32)
    inner_shape: tuple[int, ...] | None = ()
    # If it is aligned with the audio: the rate, and the samples from one position to the next.
    sample_rate: int | None = None
    hop_length: int = 1

    inputs: tuple["Feature", ...] = ()
    # Beside its inputs: what it reads of a clip, and the settings that shape its values.
    own_dependencies: tuple[Dependency, ...] = ()
    settings: object = None
    is_random = False
    # Whether the first inner axis becomes rows of the batch, so that one clip has several.
    spreads_rows = False
    # Whether its values are symbol ids that the corpus holds, and not those of a clip's text.
    has_ids_from_array = False

    @property
    def has_known_length(self) -> bool:
        """Whether `lengths` is exact, and not an estimate."""
        return all(feature.has_known_length for feature in self.inputs)

    @property
    def dependencies(self) -> set[Dependency]:
        return {each for feature in self.walk() for each in feature.own_dependencies}

    @abstractmethod
    def lengths(self, examples: Examples) -> Ints:
        """Each clip's length or an estimate of it, from the index alone. It may be MISSING."""

    @abstractmethod
    def compute(self, example: Example) -> NDArray[Any]: ...

    def get(self, example: Example) -> NDArray[Any]:
        """The values, computed once for each example. They are shared, so do not change them."""
        values = example.cache.get(self)
        if values is None:
            values = example.cache[self] = self.compute(example)
        return values

    def get_series(self, example: Example) -> NDArray[Any]:
        """Like `get`, but refuses a single number, which a user's function may return."""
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
        """Read, but do not compute, what `get_slice` of this span (or else `get`) will need."""
        for feature in self.inputs:
            feature.preload(example)

    def exact_length(self, example: Example) -> int:
        return int(self.get_series(example).shape[-1])

    def version(self) -> str:
        """The version of the code or model that computes the values, for the store's keys."""
        return ""

    def warm_up(self) -> None:  # noqa: B027
        """Do slow first-time work, such as compiling, before serving begins."""

    def as_samples(self) -> "Feature":
        """The feature to read when another field takes this one as its audio."""
        return self

    def check_integer_dtype(  # noqa: B027
        self, dtype: np.dtype[Any], table: ClipTable | None, place: str
    ) -> None:
        """Raise SettingsError if the values would be lost in this integer type."""

    def walk(self) -> Iterator["Feature"]:
        """This feature, and all that it is computed from."""
        yield self
        for feature in self.inputs:
            yield from feature.walk()

    def _copy_shape_from(self, other: "Feature") -> None:
        self.dtype, self.inner_shape = other.dtype, other.inner_shape
        self.sample_rate, self.hop_length = other.sample_rate, other.hop_length


class SignalFeature(Feature):
    """A feature that can be computed from any span of audio, directly into a batch's row."""

    inner_shape: tuple[int, ...]

    def __init__(self, samples: Feature) -> None:
        self.samples = samples
        self.inputs = (samples,)
        self.sample_rate = samples.sample_rate

    @abstractmethod
    def frames(self, samples: Ints) -> Ints:
        """The length of the values for each number of samples."""

    @abstractmethod
    def fill(self, audio: Audio, row: NDArray[np.float32], pad: float) -> None:
        """Write the values to the start of `row`, and `pad` after them."""

    def fill_rows(self, packed: PackedClips, output: Output) -> None:
        rows, pad = output
        for audio, row in packed.clips():
            self.fill(audio, rows[row], pad)

    def from_audio(self, audio: Audio) -> NDArray[np.float32]:
        values = np.empty((*self.inner_shape, self._count_frames(len(audio))), np.float32)
        if values.size:
            self.fill(audio, values, 0)
        return values

    def lengths(self, examples: Examples) -> Ints:
        samples = self.samples.lengths(examples)
        return np.where(samples == MISSING, MISSING, self.frames(samples))

    def compute(self, example: Example) -> NDArray[np.float32]:
        return self.from_audio(self.samples.get(example))

    def exact_length(self, example: Example) -> int:
        return self._count_frames(self.samples.exact_length(example))

    def _count_frames(self, samples: int) -> int:
        return int(self.frames(np.array([samples]))[0])


class LengthMatchedFeature(Feature):
    """Trims a feature, or repeats its last frame, to match another feature's length."""

    store_tag = "Fitted"

    def __init__(self, feature: Feature, like: Feature) -> None:
        self.inputs = (feature, like)
        self._copy_shape_from(feature)

    @property
    def has_known_length(self) -> bool:
        return self.inputs[1].has_known_length

    def lengths(self, examples: Examples) -> Ints:
        own, wanted = (feature.lengths(examples) for feature in self.inputs)
        return np.where(own > 0, wanted, own)

    def compute(self, example: Example) -> NDArray[Any]:
        values, wanted = self.inputs[0].get_series(example), self.inputs[1].exact_length(example)
        length = values.shape[-1]
        if abs(length - wanted) > _MAX_LENGTH_DIFFERENCE or not length:
            raise DataError(
                f"It has {length:,} frames where `length_of` gives {wanted:,}, and only "
                f"{_MAX_LENGTH_DIFFERENCE} can be made up or cut. Were both made from the same "
                "audio?"
            )
        if length >= wanted:
            return values[..., :wanted]
        # Transposed, because most such arrays lie in memory frame after frame.
        frames = values.T
        return np.concatenate([frames, *[frames[-1:]] * (wanted - length)]).T


class ValueField(ABC):
    """A field with one number or string for each clip, which comes from the index."""

    dtype: np.dtype[Any] | None = np.dtype(np.int64)  # None for strings
    inner_shape: tuple[int, ...] = ()

    @abstractmethod
    def values(self, examples: Examples) -> NDArray[Any] | list[str]: ...
