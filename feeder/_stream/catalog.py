"""A config's streams: as the corpora are now, and as earlier runs saw them."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path

from feeder._config.config import Config, StreamConfig
from feeder._core.errors import DataError, FeederError, MismatchError
from feeder._core.parallel import Progress
from feeder._core.settings import digest
from feeder._corpus.index.cache import open_index, open_snapshot
from feeder._corpus.index.index import CorpusIndex
from feeder._features.graph import DataSources
from feeder._store.store import FeatureStore
from feeder._stream.clips import KeyedClips, StreamCorpus
from feeder._stream.filter_rules import NotPreparedError
from feeder._stream.id_tables import PAD_SYMBOL, agreed_table, load_table
from feeder._stream.saved_lists import inherit, memory_folder, remember
from feeder._stream.split import Split
from feeder._stream.stream import Stream, Vocabulary
from feeder._stream.substitutes import UnreadableClips
from feeder._stream.tokenizer import Tokenizer
from feeder._wire.address import DataSnapshot, StreamVersion

# Given a task's name, shows its progress for as long as the context lasts.
Display = Callable[[str], AbstractContextManager[Progress | None]]

_PARTS = {
    "data": "data (the corpora's clips, lengths or texts)",
    "tables": "tables (symbols, speakers or the text function's output)",
    "sampling": "sampling (length limits, split, mix, shuffling, `where` or `exclude`)",
    "fields": "fields (the recipe, a field's settings, the crop or a model's prepared output)",
}
_RENUMBERED = (
    " Symbols or speakers may have other ids than its model learnt: name the run's own tables in "
    "`symbols` and `speakers`."
)


def no_display(task: str) -> AbstractContextManager[None]:
    return nullcontext()


class StreamCatalog:
    """`latest` may be read from any thread; the methods are for one thread at a time.

    With `verify` it looks at every file. With `lenient`, a stream that cannot be served goes to
    `failures` and does not stop the others. When `preparing`, streams need no model's output yet.
    `is_surveyed` says that another process has just looked at the files, for the store's sake.
    """

    def __init__(
        self,
        config: Config,
        display: Display = no_display,
        *,
        verify: bool = False,
        lenient: bool = False,
        preparing: bool = False,
        is_surveyed: bool = False,
    ) -> None:
        self.store = FeatureStore(config.store)
        self._preparing = preparing
        self._is_surveyed = is_surveyed
        self.failures: dict[str, FeederError] = {}
        self.config = config
        self.latest: dict[str, Stream] = {}
        self.indexes: dict[str, CorpusIndex] = {}
        self._display = display
        self._memory = memory_folder(config.cache, (c.path for c in config.corpora.values()))
        self._unreadable_clips = {name: UnreadableClips(name) for name in config.streams}
        self._tokenizers = {
            stream.settings.text_function: Tokenizer(stream.settings.text_function, config.folder)
            for stream in config.streams.values()
            if stream.batch_spec.has("tokens")
        }
        self.rescan(verify, lenient)
        if any(stream.batch_spec.uses_store for stream in config.streams.values()):
            self.store.note_user(self.user)

    @property
    def user(self) -> Path:
        """How the store knows these settings: by their file, or else by their folder."""
        source = next(iter(self.config.streams.values())).source
        file = self.config.folder / Path(source).name
        return file if file.is_file() else self.config.folder

    def rescan(self, verify: bool = False, lenient: bool = False) -> None:
        """Bring `latest` up to the corpora and the table files as they are now."""
        self.scanned_at = time.time()
        streams = self.config.streams.values()
        used = dict.fromkeys(name for stream in streams for name in stream.settings.corpora)
        # The store must never answer for a file that was rewritten, so each of those is looked at.
        stored = {name for s in streams if s.batch_spec.uses_store for name in s.settings.corpora}
        stored = set() if self._is_surveyed else stored
        indexes = {name: self._index(name, verify or name in stored) for name in used}
        inherit(self._memory, {self.config.corpora[n].path: i.digest for n, i in indexes.items()})
        built = {}
        # Dev streams come first, since one may claim a clip that training must then do without.
        for config in sorted(streams, key=lambda config: config.settings.split != "dev"):
            try:
                built[config.name] = self._assemble(config, indexes)
            except FeederError as error:
                if not lenient:
                    raise
                self.failures[config.name] = error
        self.indexes = indexes
        self.latest = {name: built[name] for name in self.config.streams if name in built}
        # A clip that has left its corpus is never read again, and would count as bad for ever.
        for stream in built.values():
            bad = stream.unreadable_clips
            bad.were_read([id for id in bad.causes() if stream.table.find(id) is None])

    def stream(self, name: str) -> Stream:
        if name in self.failures:
            raise self.failures[name]
        return self.latest[self.config.stream(name).name]

    def rebuild(self, name: str, *, preparing: bool) -> Stream:
        """A stream of the corpora as surveyed, and of the store as it is now."""
        return self._assemble(self.config.stream(name), self.indexes, preparing=preparing)

    def restore(self, stream_version: StreamVersion) -> Stream:
        """The stream that a run began with, or a `MismatchError` that says what differs."""
        if stream_version.stream not in self.latest:
            raise MismatchError(
                f"The daemon has no stream `{stream_version.stream}`, only {', '.join(self.latest)}."
            )
        if self.latest[stream_version.stream].stream_version == stream_version:
            return self.latest[stream_version.stream]
        config = self.config.stream(stream_version.stream)
        found = self._find_snapshots(config, stream_version.snapshot)
        if len(found) < len(stream_version.snapshot.corpora):
            self.rescan()  # another daemon may have seen the corpus grow
            found = self._find_snapshots(config, stream_version.snapshot)
        try:
            stream = self._assemble(config, self.indexes | found, stream_version.snapshot)
        except FeederError as error:
            is_older = any(index is not self.indexes[name] for name, index in found.items())
            if isinstance(error, NotPreparedError) and is_older:
                raise MismatchError(
                    f"The run began on an earlier state of its corpora, in which {error.lack}. "
                    "Serve the run's own settings. If the store was pruned or replaced, put the "
                    "corpora back as they were and run `feeder prepare`."
                ) from None
            # The run's tables or data do not suit these settings at all.
            stream = self.latest[stream_version.stream]
        if stream.stream_version == stream_version:
            return stream
        raise _mismatch(stream.stream_version, stream_version)

    def saved_list_path(self, what: str, *key: object) -> Path:
        """Where the cache keeps what these corpora must remember from run to run."""
        return self._memory / f"{what}-{digest(*key)}.json"

    def _index(self, name: str, verify: bool) -> CorpusIndex:
        config = self.config
        with self._display(f"Indexing {name}") as progress:
            try:
                return open_index(
                    config.corpora[name],
                    config.cache,
                    workers=config.workers,
                    progress=progress,
                    verify=verify,
                )
            except (DataError, OSError) as error:
                raise DataError(f"The corpus `{name}`: {error}") from None

    def _find_snapshots(
        self, config: StreamConfig, snapshot: DataSnapshot
    ) -> dict[str, CorpusIndex]:
        found = {}
        for name, wanted in zip(config.settings.corpora, snapshot.corpora, strict=False):
            index: CorpusIndex | None = self.indexes[name]
            if self.indexes[name].digest != wanted:
                index = open_snapshot(self.config.corpora[name], self.config.cache, wanted)
            if index is not None:
                found[name] = index
        return found

    def _assemble(
        self,
        config: StreamConfig,
        indexes: Mapping[str, CorpusIndex],
        snapshot: DataSnapshot | None = None,
        preparing: bool | None = None,
    ) -> Stream:
        function = config.settings.text_function
        tokenizer = self._tokenizers[function] if config.batch_spec.has("tokens") else None
        symbols = self._symbols(config, indexes) if tokenizer else []
        speakers = self._speakers(config, indexes)
        if snapshot:
            symbols, speakers = symbols[: snapshot.symbols], speakers[: snapshot.speakers]
        vocabulary = Vocabulary(tokenizer, symbols, speakers)
        sources = [self._source(name, indexes, tokenizer) for name in config.settings.corpora]

        held_out = self.saved_list_path("held-out", self.config.split)
        split = Split(self.config.split, held_out, snapshot.held_out if snapshot else None)
        table = KeyedClips(sources, symbols, speakers, self.indexes if snapshot else indexes)
        preparing = self._preparing if preparing is None else preparing
        builder = config.batch_spec.builder(
            DataSources(table, self.store, preparing, has_corpora=True)
        )
        unreadable_clips = self._unreadable_clips[config.name]
        return Stream(config, table, builder, vocabulary, split, unreadable_clips)

    def _source(
        self, name: str, indexes: Mapping[str, CorpusIndex], by: Tokenizer | None
    ) -> StreamCorpus:
        if by is None:
            return StreamCorpus(name, indexes[name])
        with self._display(f"Tokenising {name}") as progress:
            return StreamCorpus(name, indexes[name], by.column(indexes[name], progress))

    def _symbols(self, config: StreamConfig, indexes: Mapping[str, CorpusIndex]) -> list[str]:
        function = config.settings.text_function
        peers = [
            stream
            for stream in self.config.streams.values()
            if stream.batch_spec.has("tokens") and stream.settings.text_function == function
        ]
        names = dict.fromkeys(name for peer in peers for name in peer.settings.corpora)
        table = self._users_table("symbols", config, peers)
        brought = {name: own for name in names if (own := indexes[name].symbols)}
        if (table := agreed_table(table, brought, config.place)) is not None:
            return table
        columns = (self._source(name, indexes, self._tokenizers[function]).tokens for name in names)
        seen: Iterable[str] = (
            symbol for column in columns if column for symbol in column.vocabulary
        )
        seen = chain(seen, *(peer.batch_spec.special_symbols for peer in peers))
        return remember(self.saved_list_path("symbols", function), seen, first=[PAD_SYMBOL])

    def _speakers(self, config: StreamConfig, indexes: Mapping[str, CorpusIndex]) -> list[str]:
        peers = list(self.config.streams.values())
        if (table := self._users_table("speakers", config, peers)) is not None:
            return table
        seen = (
            speaker for pair in indexes.items() for speaker in StreamCorpus(*pair).speaker_names
        )
        return remember(self.saved_list_path("speakers"), seen)

    def _users_table(
        self, setting: str, config: StreamConfig, peers: list[StreamConfig]
    ) -> list[str] | None:
        """The table that the stream names, or else the first one that a peer names."""
        for stream in (config, *peers):
            if source := getattr(stream.settings, setting):
                return load_table(source, self.config.folder, setting)
        return None


def _mismatch(ours: StreamVersion, theirs: StreamVersion) -> MismatchError:
    parts = [p for p in _PARTS if getattr(ours.fingerprint, p) != getattr(theirs.fingerprint, p)]
    warning = _RENUMBERED if "tables" in parts else ""
    return MismatchError(
        f"The run and the daemon's stream `{theirs.stream}` differ in "
        f"{' and '.join(_PARTS[part] for part in parts or ['data'])}. Serve the run's own corpus "
        f"and settings, with the cache folder that holds its snapshot.{warning}"
    )
