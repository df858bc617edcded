"""A track whose values are kept in the feature store."""

import hashlib
import logging
from collections.abc import Collection, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from feeder._batch.items import Clips, Integers, Item, Items, Mask, Use, Words
from feeder._batch.tracks.base import Track
from feeder._batch.tracks.samples import Recording
from feeder._batch.tracks.tokens import Tokens
from feeder._errors import DataError, FeederError, SettingsError
from feeder._settings import digest
from feeder._store.snapshot import DamagedEntry
from feeder._store.store import Store

log = logging.getLogger("feeder")

# Raise it when a correction changes the values that some settings give.
_VALUES_VERSION = 1
# Entries that came after `found` are slower to reach, so it is renewed once they add up.
_CLIPS_PER_SLOW_FIND = 16


@runtime_checkable
class Keyed(Protocol):
    """What the store needs of a table of clips."""

    def keys(self, uses: Collection[Use]) -> Words:
        """128 bits for each clip, as [clips, 2], that change when any of `uses` does."""

    def is_as_keyed(self, clip: int) -> bool:
        """Whether the clip's files are still those that its key stands for."""


class Kept(Track):
    """Missing signal features are made as they are needed, and a model's only when `preparing`."""

    def __init__(
        self, name: str, track: Track, table: Clips, store: Store, is_model: bool, preparing: bool
    ) -> None:
        if any(isinstance(source, Recording) and source.column for source in track.walk()):
            raise SettingsError(
                f"`{name}` cannot be stored: the index does not watch the files of an "
                "`audio_column`, so the store could not tell when one changes. Remove `store`."
            )
        assert isinstance(table, Keyed)
        self._is_as_keyed = table.is_as_keyed
        self.name = name
        self.track = track
        self.inputs = (track,)
        self._take_after(track)
        self.is_model = is_model
        self.key = digest(_VALUES_VERSION, _making(track), *_spelling(track, table))
        self.collection = store.collection(self.key, name)
        self.collection.refresh()
        self.clip_keys = table.keys(track.uses)
        self.found = self.collection.find(self.clip_keys)
        self.is_closed = is_model and not preparing
        """Whether only what the store holds can be served."""
        self._can_write = True
        self._first: NDArray[Any] | None = None
        self._slow_finds = 0
        self._preparing = preparing
        if self.is_closed and self.found.dtype is not None:
            self.dtype, inner_shape = self.found.dtype, self.found.inner_shape
            # A single number must not pass for a series of one.
            self.inner_shape = inner_shape if self.found.has_axes else None

    @property
    def is_sized(self) -> bool:
        return self.is_closed or self.track.is_sized

    @property
    def missing(self) -> Mask:
        """The clips that nobody has tried to make yet."""
        return ~(self.found.present | self.found.failed)

    def values_digest(self, clips: Integers) -> str:
        return hashlib.blake2b(self.found.checksums[clips].tobytes(), digest_size=12).hexdigest()

    def lengths(self, items: Items) -> Integers:
        planned = self.track.lengths(items)
        if not self.is_model:
            # So that an epoch is the same whatever the store holds.
            return planned
        return np.where(self.found.present[items.clips], self.found.lengths[items.clips], planned)

    def make(self, item: Item) -> NDArray[Any]:
        try:
            if (values := self._look_up(item.clip)) is not None:
                return values
        except DamagedEntry as error:
            if self.is_closed:
                raise
            if not self._preparing:
                log.warning("%s Meanwhile `%s` is made again as it is needed.", error, self.name)
        if self.is_closed:
            raise DataError(f"Its `{self.name}` is not in the store. Run `feeder prepare`.")
        values = self.track.whole(item)
        if self.is_model:
            self._check_alike(values)
        # After the reading, or a file's new samples could be kept under its old key.
        if not self._is_as_keyed(item.clip):
            if self._preparing:
                raise DataError("Its file has changed since this run began.")
        elif self._can_write:
            self._put(item.clip, values)
        return values

    def load(self, item: Item, span: tuple[int, int] | None = None) -> None:
        if not self.holds(item.clip) and not self.is_closed:  # `holds` reads what is there
            self.track.load(item)

    def holds(self, clip: int) -> bool:
        """Whether the store has a clip's values by now, and intact."""
        try:
            return self._look_up(clip) is not None
        except DamagedEntry:
            return False

    def find_again(self) -> None:
        """Bring `found` up to what has been flushed since, by any process."""
        self.collection.refresh()
        self.found = self.collection.find(self.clip_keys)

    def warm(self) -> None:
        if not self.is_closed:
            self.track.warm()

    def _look_up(self, clip: int) -> NDArray[Any] | None:
        found = self.found
        try:
            if found.present[clip]:
                return found.read(clip)
        except DamagedEntry:
            if self.is_closed:
                raise
        if self.is_closed:
            return None
        values = self.collection.get(self.clip_keys[clip])
        if not isinstance(values, np.ndarray):
            return None
        self._slow_finds += 1
        if self._slow_finds * _CLIPS_PER_SLOW_FIND > len(self.clip_keys) and not self._preparing:
            self._slow_finds = 0
            self.find_again()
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


def _making(track: Track) -> tuple[object, ...]:
    """All that shapes a track's values. Whether its inputs are kept does not."""
    if isinstance(track, Kept):
        return _making(track.track)
    own = (track.store_tag, track.settings, track.sample_rate, track.version())
    return (*own, *map(_making, track.inputs))


def _spelling(track: Track, table: Clips) -> Sequence[str]:
    """A text's symbols are in its clip's key, but ids from an array mean what the table says."""
    has_ids = any(isinstance(each, Tokens) and not each.is_text for each in track.walk())
    return table.symbols if has_ids else ()
