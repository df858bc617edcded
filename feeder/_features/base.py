"""The base classes of everything that a field can compute for a clip."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Ints
from feeder._core.errors import DataError, SettingsError
from feeder._dsp.arrays import NO_SCRATCH, PackedClips, Scratch, pack_clip
from feeder._dsp.waveform import reflect_positions
from feeder._features.examples import Chunk, ClipTable, CropSpans, Dependency, Example, Examples
from feeder._io.source import Prefetched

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
    # Whether it holds labels, in which the field's `pad_value` marks what does not count.
    is_labels = False
    # Whether every row of a batch needs its values, so that a whole chunk can be computed at once.
    is_always_needed = False

    @property
    def has_known_length(self) -> bool:
        """Whether `lengths` is exact, and not an estimate."""
        return all(feature.has_known_length for feature in self.inputs)

    @property
    def dependencies(self) -> set[Dependency]:
        return {each for feature in self.walk() for each in feature.own_dependencies}

    @property
    def required_inputs(self) -> tuple["Feature", ...]:
        """The inputs whose values `compute` reads for every clip."""
        return self.inputs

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
                "`of` and `length_of` need values along time, but a function returned only "
                f"{values}. Return an array with time on its last axis."
            )
        return values

    def get_joined(self, chunk: Chunk) -> NDArray[Any]:
        """A whole chunk's values, concatenated on their last axis. Do not change them."""
        values = chunk.cache.get(key := (self, "joined"))
        if values is None:
            values = chunk.cache[key] = self.compute_joined(chunk)
        return values

    def compute_joined(self, chunk: Chunk) -> NDArray[Any]:
        return np.concatenate(chunk.map(self.get_series), axis=-1)

    @property
    def is_vectorised(self) -> bool:
        """Whether `compute_joined` needs no Python for each clip, so that writers prefer it."""
        return False

    def get_slice(self, example: Example, start: int, stop: int) -> NDArray[Any]:
        return self.get(example)[..., start:stop]

    def get_padded_slice(
        self,
        example: Example,
        span: tuple[int, int],
        length: int,
        fill: float | None,
        dtype: np.dtype[Any] | None = None,
    ) -> NDArray[Any]:
        """Positions [start, stop) of values of this `length`, which may lie outside them.

        Outside, the values are `fill`, or reflected if that is None. `dtype` is for a `fill` that
        the feature's own type may not hold.
        """
        start, stop = span
        if start >= 0 and stop <= length:
            return self.get_slice(example, start, stop)
        whole = self.get(example)
        if fill is None:
            return whole[..., reflect_positions(np.arange(start, stop), length)]
        values = np.full(
            (*whole.shape[:-1], stop - start), fill, whole.dtype if dtype is None else dtype
        )
        first, last = max(start, 0), min(stop, length)
        values[..., first - start : last - start] = whole[..., first:last]
        return values

    def get_clips(self, chunk: Chunk, crop: CropSpans | None = None) -> list[PackedClips]:
        """The values of a whole chunk as audio samples, computed once. Do not change them."""
        clips = chunk.cache.get(key := (self, crop))
        if clips is None:
            clips = self.crop_clips(chunk, crop) if crop else self.compute_clips(chunk)
            chunk.cache[key] = clips
        return clips

    def compute_clips(self, chunk: Chunk) -> list[PackedClips]:
        return chunk.map(lambda example: pack_clip(_as_audio(self.get(example)), example.row))

    def crop_clips(self, chunk: Chunk, crop: CropSpans) -> list[PackedClips]:
        def cut(example: Example) -> PackedClips:
            span, length = crop.of(example)
            values = self.get_padded_slice(example, span, length, None if crop.reflects else 0)
            return pack_clip(_as_audio(values), example.row)

        return chunk.map(cut)

    def scratch_bytes(self, examples: Examples, crop: CropSpans | None = None) -> Ints:
        """About how much memory `get_clips` takes for each of a group's examples."""
        return 4 * (crop.stops - crop.starts if crop else self.lengths(examples))

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        """Read, but do not compute, what `get_slice` of this span (or else `get`) will need."""
        for feature in self.required_inputs:
            feature.preload(example)

    def preload_crop(self, example: Example, crop: CropSpans) -> None:
        """Like `preload`, for `get_clips` of the example's chunk."""
        (start, stop), length = crop.of(example)
        self.preload(example, (start, stop) if start >= 0 and stop <= length else None)

    def prefetch(
        self, examples: Examples, crop: CropSpans | None = None
    ) -> Iterable[Prefetched | None]:
        """Start to fetch, from an object store, what a later batch of these examples will read."""
        for feature in self.required_inputs:
            yield from feature.prefetch(examples)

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
    def fill_rows(self, clips: PackedClips, output: Output, scratch: Scratch) -> None:
        """Write each clip's values to the start of its row, and the padding after them."""

    def from_audio(self, audio: Audio) -> NDArray[np.float32]:
        values = np.empty((*self.inner_shape, self._count_frames(len(audio))), np.float32)
        if values.size:
            self.fill_rows(pack_clip(audio), (values[None], 0), NO_SCRATCH)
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

    @property
    def required_inputs(self) -> tuple[Feature, ...]:
        return self.inputs[:1]

    def lengths(self, examples: Examples) -> Ints:
        own, wanted = (feature.lengths(examples) for feature in self.inputs)
        return np.where(own > 0, wanted, own)

    def compute(self, example: Example) -> NDArray[Any]:
        values, wanted = self.inputs[0].get_series(example), self.inputs[1].exact_length(example)
        length = values.shape[-1]
        if abs(length - wanted) > _MAX_LENGTH_DIFFERENCE or not length:
            raise DataError(
                f"It has {length:,} frames, but the field in `length_of` has {wanted:,}. They may "
                f"differ by at most {_MAX_LENGTH_DIFFERENCE}. Check that both fields were made "
                "from the same audio."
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


def _as_audio(values: NDArray[Any]) -> Audio:
    if values.ndim != 1 or not (values.dtype.kind == "f" or values.dtype == np.int16):
        raise SettingsError(
            f"The field that `of` names is {values.dtype} {list(values.shape)}. It must be "
            "samples in one dimension, as floats or int16."
        )
    return values if values.dtype == np.int16 else np.ascontiguousarray(values, np.float32)
