"""Reads a feature from the feature store, and writes it there."""

import hashlib
import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints, Mask, UInt64s
from feeder._core.errors import DataError, FeederError, SettingsError
from feeder._core.settings import digest
from feeder._features.audio import ClipAudio
from feeder._features.base import Feature
from feeder._features.examples import ClipTable, CropSpans, Dependency, Example, Examples
from feeder._io.os_errors import is_out_of_space, is_passing
from feeder._io.source import Prefetched
from feeder._store.snapshot import DamagedEntryError
from feeder._store.store import FeatureStore

log = logging.getLogger("feeder")

# Raise it when a correction changes the values that some settings give.
_VALUES_VERSION = 1
# Entries that are newer than `lookup` are slower to read, so it is renewed once there are many.
_CLIPS_PER_SLOW_LOOKUP = 16


@runtime_checkable
class KeyedClipTable(Protocol):
    """A clip table that can give each clip a key for the feature store."""

    def keys(self, uses: Collection[Dependency]) -> UInt64s:
        """128 bits for each clip, as [clips, 2], that change when any of `uses` does."""

    def is_as_keyed(self, clip: int) -> bool:
        """Whether the clip's files are still those that its key stands for."""


class StoredFeature(Feature):
    """Wraps a feature so that its values are read from the feature store, or saved there.

    A missing signal feature is computed when it is needed. A model's output is computed only when
    `preparing`.
    """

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
                f"`{name}` cannot be stored, because Feeder cannot tell when the files of an "
                "`audio_column` change. Remove `store`."
            )
        assert isinstance(table, KeyedClipTable)
        self._is_as_keyed = table.is_as_keyed
        self.name = name
        self.feature = feature
        self.inputs = (feature,)
        self._copy_shape_from(feature)
        self.is_model = is_model
        self.key = digest(
            _VALUES_VERSION, computation_key(feature), *_symbol_table_key(feature, table)
        )
        self.collection = store.collection(self.key, name)
        self.collection.refresh()
        self.clip_keys = table.keys(feature.dependencies)
        self.lookup = self.collection.find(self.clip_keys)
        self.is_read_only = is_model and not preparing
        """Whether only what the store holds can be served."""
        self._can_write = True
        self._first: NDArray[Any] | None = None
        self._slow_lookups = 0
        self._preparing = preparing
        if self.is_read_only and self.lookup.dtype is not None:
            self.dtype, inner_shape = self.lookup.dtype, self.lookup.inner_shape
            # A single number must not pass for a series of one.
            self.inner_shape = inner_shape if self.lookup.has_axes else None

    @property
    def has_known_length(self) -> bool:
        return self.is_read_only or self.feature.has_known_length

    @property
    def required_inputs(self) -> tuple[Feature, ...]:
        return ()

    @property
    def missing(self) -> Mask:
        """The clips that nobody has tried to compute yet."""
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
            if (values := self._read(example.clip)) is not None:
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
            self._check_same_shape(values)
        # After the reading, or a file's new samples could be stored under its old key.
        if not self._is_as_keyed(example.clip):
            if self._preparing:
                raise DataError("Its file has changed since this run began.")
        elif self._can_write:
            self._put(example.clip, values)
        return values

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        if not self.contains(example.clip) and not self.is_read_only:  # `contains` reads it
            self.feature.preload(example)

    def prefetch(
        self, examples: Examples, crop: CropSpans | None = None
    ) -> Iterable[Prefetched | None]:
        is_needed = not (self.is_read_only or self.lookup.present[examples.clips].any())
        return self.feature.prefetch(examples) if is_needed else ()

    def contains(self, clip: int) -> bool:
        """Whether the store has a clip's values by now, and intact."""
        try:
            return self._read(clip) is not None
        except DamagedEntryError:
            return False

    def reload(self) -> None:
        """Update `lookup` with what any process has flushed to the store since."""
        self.collection.refresh()
        self.lookup = self.collection.find(self.clip_keys)

    def warm_up(self) -> None:
        if not self.is_read_only:
            self.feature.warm_up()

    def _read(self, clip: int) -> NDArray[Any] | None:
        lookup = self.lookup
        try:
            if lookup.present[clip]:
                return lookup.read(clip)
        except DamagedEntryError:
            if self.is_read_only:
                raise
        if self.is_read_only:
            return None
        values = self.collection.get(self.clip_keys[clip])
        if not isinstance(values, np.ndarray):
            return None
        self._slow_lookups += 1
        if (
            self._slow_lookups * _CLIPS_PER_SLOW_LOOKUP > len(self.clip_keys)
            and not self._preparing
        ):
            self._slow_lookups = 0
            self.reload()
        return values

    def _check_same_shape(self, values: NDArray[Any]) -> None:
        """Fail now, and not after hours of preparing outputs that cannot be batched."""
        first = self._first = values if self._first is None else self._first
        forms = {(each.dtype.name, each.ndim, each.shape[:-1]) for each in (first, values)}
        # Strings differ in type by their length, and the store has its own error for them.
        if len(forms) > 1 and values.dtype.kind != "U":
            raise SettingsError(
                f"The result is {values.dtype} {list(values.shape)}, but for an earlier clip it "
                f"was {first.dtype} {list(first.shape)}. Only the last axis may differ between "
                "clips. Put time on the last axis, and always return the same type."
            )

    def _put(self, clip: int, values: NDArray[Any]) -> None:
        try:
            self.collection.put(self.clip_keys[clip], values)
        except DataError as error:
            if self._preparing:
                raise StoreWriteError(f"`{self.name}`: {error}") from None
            cause = error.__cause__
            if cause and is_passing(cause) and not is_out_of_space(cause):
                return  # what is missing is stored when it is next computed
            could_write, self._can_write = self._can_write, False
            if could_write:
                log.warning(
                    "%s From now on `%s` is computed where it is missing.", error, self.name
                )


class StoreWriteError(FeederError):
    """The feature store cannot be written, so the clip is not to blame."""


def computation_key(feature: Feature) -> tuple[object, ...]:
    """Everything that decides a feature's values. It is the same whether its inputs are stored."""
    if isinstance(feature, StoredFeature):
        return computation_key(feature.feature)
    own = (feature.store_tag, feature.settings, feature.sample_rate, feature.version())
    return (*own, *map(computation_key, feature.inputs))


def _symbol_table_key(feature: Feature, table: ClipTable) -> Sequence[str]:
    """The symbol table, if it gives meaning to ids from an array. A text is in its clip's key."""
    return table.symbols if any(each.has_ids_from_array for each in feature.walk()) else ()
