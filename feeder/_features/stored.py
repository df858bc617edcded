"""A track whose values are kept in the feature store."""

import hashlib
import logging
from collections.abc import Collection, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints, Mask, UInt64s
from feeder._core.errors import DataError, FeederError, SettingsError
from feeder._core.settings import digest
from feeder._features.audio import ClipAudio
from feeder._features.base import Feature
from feeder._features.examples import ClipTable, Dependency, Example, Examples
from feeder._features.kinds.tokens import TokensFeature
from feeder._store.snapshot import DamagedEntryError
from feeder._store.store import FeatureStore

log = logging.getLogger("feeder")

# Raise it when a correction changes the values that some settings give.
_VALUES_VERSION = 1
# Entries that came after `found` are slower to reach, so it is renewed once they add up.
_CLIPS_PER_SLOW_FIND = 16


@runtime_checkable
class Keyed(Protocol):
    """What the store needs of a table of clips."""

    def keys(self, uses: Collection[Dependency]) -> UInt64s:
        """128 bits for each clip, as [clips, 2], that change when any of `uses` does."""

    def is_as_keyed(self, clip: int) -> bool:
        """Whether the clip's files are still those that its key stands for."""


class StoredFeature(Feature):
    """Missing signal features are made as they are needed, and a model's only when `preparing`."""

    def __init__(
        self,
        name: str,
        feature: Feature,
        table: ClipTable,
        store: FeatureStore,
        is_model: bool,
        preparing: bool,
    ) -> None:
        if any(isinstance(source, ClipAudio) and source.column for source in feature.walk()):
            raise SettingsError(
                f"`{name}` cannot be stored: the index does not watch the files of an "
                "`audio_column`, so the store could not tell when one changes. Remove `store`."
            )
        assert isinstance(table, Keyed)
        self._is_as_keyed = table.is_as_keyed
        self.name = name
        self.feature = feature
        self.inputs = (feature,)
        self._take_after(feature)
        self.is_model = is_model
        self.key = digest(_VALUES_VERSION, _making(feature), *_spelling(feature, table))
        self.collection = store.collection(self.key, name)
        self.collection.refresh()
        self.clip_keys = table.keys(feature.dependencies)
        self.lookup = self.collection.find(self.clip_keys)
        self.is_read_only = is_model and not preparing
        """Whether only what the store holds can be served."""
        self._can_write = True
        self._first: NDArray[Any] | None = None
        self._slow_finds = 0
        self._preparing = preparing
        if self.is_read_only and self.lookup.dtype is not None:
            self.dtype, inner_shape = self.lookup.dtype, self.lookup.inner_shape
            # A single number must not pass for a series of one.
            self.inner_shape = inner_shape if self.lookup.has_axes else None

    @property
    def has_known_length(self) -> bool:
        return self.is_read_only or self.feature.has_known_length

    @property
    def missing(self) -> Mask:
        """The clips that nobody has tried to make yet."""
        return ~(self.lookup.present | self.lookup.failed)

    def values_digest(self, clips: Ints) -> str:
        return hashlib.blake2b(self.lookup.checksums[clips].tobytes(), digest_size=12).hexdigest()

    def lengths(self, examples: Examples) -> Ints:
        planned = self.feature.lengths(examples)
        if not self.is_model:
            # So that an epoch is the same whatever the store holds.
            return planned
        return np.where(
            self.lookup.present[examples.clips], self.lookup.lengths[examples.clips], planned
        )

    def compute(self, example: Example) -> NDArray[Any]:
        try:
            if (values := self._look_up(example.clip)) is not None:
                return values
        except DamagedEntryError as error:
            if self.is_read_only:
                raise
            if not self._preparing:
                log.warning("%s Meanwhile `%s` is made again as it is needed.", error, self.name)
        if self.is_read_only:
            raise DataError(f"Its `{self.name}` is not in the store. Run `feeder prepare`.")
        values = self.feature.get(example)
        if self.is_model:
            self._check_alike(values)
        # After the reading, or a file's new samples could be kept under its old key.
        if not self._is_as_keyed(example.clip):
            if self._preparing:
                raise DataError("Its file has changed since this run began.")
        elif self._can_write:
            self._put(example.clip, values)
        return values

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        if not self.contains(example.clip) and not self.is_read_only:  # `holds` reads what is there
            self.feature.preload(example)

    def contains(self, clip: int) -> bool:
        """Whether the store has a clip's values by now, and intact."""
        try:
            return self._look_up(clip) is not None
        except DamagedEntryError:
            return False

    def reload(self) -> None:
        """Bring `found` up to what has been flushed since, by any process."""
        self.collection.refresh()
        self.lookup = self.collection.find(self.clip_keys)

    def warm_up(self) -> None:
        if not self.is_read_only:
            self.feature.warm_up()

    def _look_up(self, clip: int) -> NDArray[Any] | None:
        found = self.lookup
        try:
            if found.present[clip]:
                return found.read(clip)
        except DamagedEntryError:
            if self.is_read_only:
                raise
        if self.is_read_only:
            return None
        values = self.collection.get(self.clip_keys[clip])
        if not isinstance(values, np.ndarray):
            return None
        self._slow_finds += 1
        if self._slow_finds * _CLIPS_PER_SLOW_FIND > len(self.clip_keys) and not self._preparing:
            self._slow_finds = 0
            self.reload()
        return values

    def _check_alike(self, values: NDArray[Any]) -> None:
        """Now, and not when hours of outputs turn out to be of no use."""
        first = self._first = values if self._first is None else self._first
        forms = {(each.dtype.name, each.ndim, each.shape[:-1]) for each in (first, values)}
        # Strings differ in type by their length, and the store has its own words for them.
        if len(forms) > 1 and values.dtype.kind != "U":
            raise SettingsError(
                f"It is {values.dtype} {list(values.shape)}, and for an earlier clip "
                f"{first.dtype} {list(first.shape)}. Only the last axis may differ: put time "
                "there, and return one type."
            )

    def _put(self, clip: int, values: NDArray[Any]) -> None:
        try:
            self.collection.put(self.clip_keys[clip], values)
        except DataError as error:
            if self._preparing:
                raise StoreError(f"`{self.name}`: {error}") from None
            could_write, self._can_write = self._can_write, False
            if could_write:
                log.warning(
                    "%s From now on `%s` is computed where it is missing.", error, self.name
                )


class StoreError(FeederError):
    """The store cannot be written, which is no fault of the clip."""


def _making(feature: Feature) -> tuple[object, ...]:
    """All that shapes a track's values. Whether its inputs are kept does not."""
    if isinstance(feature, StoredFeature):
        return _making(feature.feature)
    own = (feature.store_tag, feature.settings, feature.sample_rate, feature.version())
    return (*own, *map(_making, feature.inputs))


def _spelling(feature: Feature, table: ClipTable) -> Sequence[str]:
    """A text's symbols are in its clip's key, but ids from an array mean what the table says."""
    has_ids = any(isinstance(each, TokensFeature) and not each.is_text for each in feature.walk())
    return table.symbols if has_ids else ()
