"""Makes the streams of a config, from the corpora as they are now or as an earlier run saw them."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from feeder._config.config import Config, StreamConfig
from feeder._core.errors import DataError, FeederError, MismatchError, StorageUnavailableError
from feeder._core.parallel import Progress
from feeder._core.settings import digest
from feeder._corpus.index import pruning
from feeder._corpus.index.cache import open_index, open_snapshot, save_again_if_deleted
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.index.shards import ShardRunner
from feeder._features.graph import DataSources
from feeder._io.os_errors import describe, is_passing
from feeder._store.store import FeatureStore
from feeder._stream import saved_lists
from feeder._stream.clip_tables import ClipTableBuilder
from feeder._stream.filter_rules import NotPreparedError
from feeder._stream.prefetch import PlanPrefetcher
from feeder._stream.related import RelatedClips
from feeder._stream.split import Split
from feeder._stream.stream import Stream, Vocabulary
from feeder._stream.substitutes import UnreadableClips
from feeder._stream.tokenizer import PretrainedTokenizer, TokenColumn, Tokenizer
from feeder._stream.tokenizer_file import TokenizerFile
from feeder._wire.address import DataSnapshot, StreamVersion

# Takes the name of a task, and returns a context that shows the task's progress while it is open.
ProgressDisplay = Callable[[str], AbstractContextManager[Progress | None]]

# How error messages describe each part of a fingerprint.
_FINGERPRINT_PARTS = {
    "data": "data (the corpora's clips, lengths or texts)",
    "tables": "tables (symbols, speakers, the tokenizer or the text function's output)",
    "sampling": "sampling (length limits, split, mix, shuffling, `where` or `exclude`)",
    "fields": "fields (the recipe, a field's settings, the crop or a model's prepared output)",
}
_RENUMBERED_WARNING = (
    " Symbols or speakers may now have different ids than the model was trained with. Set "
    "`symbols` and `speakers` to the table files that the run started with."
)


def no_display(task: str) -> AbstractContextManager[None]:
    return nullcontext()


def index_corpus(
    config: Config,
    name: str,
    display: ProgressDisplay,
    run_shards: ShardRunner | None,
    *,
    verify: bool,
    share: bool = False,
) -> CorpusIndex:
    """Call `open_index` for one of a config's corpora, and name the corpus in any error."""
    with display(f"Indexing {name}") as progress:
        try:
            return open_index(
                config.corpora[name],
                config.cache,
                workers=config.workers,
                progress=progress,
                verify=verify,
                run_shards=run_shards,
                share=share,
            )
        except (DataError, OSError) as error:
            may_pass = isinstance(error, StorageUnavailableError) or is_passing(error)
            kind = StorageUnavailableError if may_pass else DataError
            cause = _explain(error) if isinstance(error, OSError) and may_pass else error
            raise kind(f"The corpus `{name}`: {cause}") from None


def _explain(error: OSError) -> str:
    return f"Cannot open {error.filename or 'a file'}: {describe(error)}."


@contextmanager
def _explaining_passing_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_passing(error):
            raise StorageUnavailableError(_explain(error)) from error
        raise


class StreamCatalog:
    """Indexes the corpora of a config, and builds and holds all its streams.

    `latest` has the streams as of the last scan, and may be read from any thread. The methods are
    for one thread at a time.

    - `verify`: check every file of every corpus for changes.
    - `lenient`: put a stream's error in `failures` and go on with the other streams.
    - `preparing`: allow streams whose model outputs are not in the feature store yet.
    - `already_scanned`: another process has just checked every file, so the feature store does
      not need that again.
    - `run_shards`: index shards elsewhere than on this host.
    """

    def __init__(
        self,
        config: Config,
        display: ProgressDisplay = no_display,
        *,
        verify: bool = False,
        lenient: bool = False,
        preparing: bool = False,
        already_scanned: bool = False,
        run_shards: ShardRunner | None = None,
    ) -> None:
        self.config = config
        config.use_disk_cache()
        self.store = FeatureStore(config.store)
        self.latest: dict[str, Stream] = {}
        self.failures: dict[str, FeederError] = {}
        self.indexes: dict[str, CorpusIndex] = {}
        self._prefetcher = PlanPrefetcher(config.prefetch_bytes)
        self._display = display
        self._run_shards = run_shards
        self._preparing = preparing
        self._already_scanned = already_scanned
        self._may_serve = not (lenient or preparing)  # those are for commands
        self._saved_lists: dict[Path, list[str]] = {}
        corpus_paths = (corpus.path for corpus in config.corpora.values())
        self._lists_folder = saved_lists.folder_for(config.cache, corpus_paths)
        self._unreadable_clips = {name: UnreadableClips(name) for name in config.streams}
        self._tokenizers = _load_tokenizers(config)
        self.rescan(verify, lenient)
        if any(stream.batch_spec.uses_store for stream in config.streams.values()):
            self.store.add_user(self.user)

    @property
    def user(self) -> Path:
        """The path by which the feature store knows this config: its file, or else its folder."""
        source = next(iter(self.config.streams.values())).source
        file = self.config.folder / Path(source).name
        return file if file.is_file() else self.config.folder

    @_explaining_passing_errors()
    def rescan(self, verify: bool = False, lenient: bool = False) -> None:
        """Update `latest` from the corpora and the table files as they are now."""
        began = time.time()
        if renumbered := self._save_again_if_deleted():
            raise DataError(
                f"{renumbered[0]} was deleted and created again with its entries in another "
                "order, so a new scan would change the ids that running jobs use. Restore the "
                "file, or restart the daemon."
            )
        configs = self.config.streams.values()
        used = dict.fromkeys(name for config in configs for name in config.all_corpora)
        # The store must never answer for a file that was rewritten, so every file is checked in
        # the corpora that have stored features.
        to_verify = {
            name
            for config in configs
            if config.batch_spec.uses_store and not self._already_scanned
            for name in config.settings.corpora
        }
        indexes = {name: self._open_index(name, verify or name in to_verify) for name in used}
        digests = {self.config.corpora[name].path: index.digest for name, index in indexes.items()}
        saved_lists.set_up_folder(self._lists_folder, digests)

        streams, failures, tables = {}, {}, self._tables(indexes)
        # Dev streams come first, because an empty dev set takes a clip from the training set.
        for config in sorted(configs, key=lambda config: config.settings.split != "dev"):
            try:
                streams[config.name] = self._build_stream(config, tables)
            except FeederError as error:
                if not lenient:
                    raise
                failures[config.name] = error
        self._saved_lists = saved_lists.read_all(self._lists_folder)
        self._keep(indexes)
        if self._may_serve and not self._already_scanned:
            pruning.prune_daily(self.config.cache)
        self.indexes, self.failures, self.scanned_at = indexes, failures, began
        self.latest = {name: streams[name] for name in self.config.streams if name in streams}
        # A clip that has left its corpus is never read again, so it would stay unreadable for ever.
        for stream in streams.values():
            unreadable = stream.unreadable_clips
            unreadable.discard([id for id in unreadable.causes() if stream.table.find(id) is None])

    def stream(self, name: str) -> Stream:
        if name in self.failures:
            raise self.failures[name]
        return self.latest[self.config.stream(name).name]

    def rebuild(self, name: str, *, preparing: bool) -> Stream:
        """Build a stream again, from the last scan and the feature store as it is now."""
        return self._build_stream(self.config.stream(name), self._tables(self.indexes), preparing)

    @_explaining_passing_errors()
    def restore(self, version: StreamVersion) -> Stream:
        """Return the stream that a run began with, or raise a `MismatchError` that says why not."""
        if version.stream not in self.latest:
            raise MismatchError(
                f"The daemon has no stream `{version.stream}`. Its streams are: "
                f"{', '.join(self.latest)}."
            )
        if self.latest[version.stream].stream_version == version:
            return self.latest[version.stream]
        config = self.config.stream(version.stream)
        self._save_again_if_deleted()
        found = self._find_snapshots(config, version.snapshot)
        if len(found) < len(version.snapshot.corpora):
            self.rescan()  # another daemon may have seen the corpus grow
            found = self._find_snapshots(config, version.snapshot)
        try:
            stream = self._build_stream(
                config, self._tables(self.indexes | found, version.snapshot)
            )
        except StorageUnavailableError:
            raise
        except FeederError as error:
            is_older = any(index is not self.indexes[name] for name, index in found.items())
            if isinstance(error, NotPreparedError) and is_older:
                raise MismatchError(
                    f"The run began on an earlier state of its corpora, in which {error.reason}. "
                    "Use the settings that the run started with. If the feature store was pruned "
                    "or replaced, put the corpora back as they were and run `feeder prepare`."
                ) from None
            # These settings do not work with the run's tables or data, so report what differs.
            stream = self.latest[version.stream]
        if stream.stream_version == version:
            self._keep(found)
            return stream
        raise _mismatch_error(stream.stream_version, version)

    def saved_list_path(self, name: str, *key: object) -> Path:
        """Return the path of a file that the cache keeps for these corpora from run to run.

        `name` and `key` make up the file's name. If a caller changes them, the old file is lost.
        """
        return self._lists_folder / f"{name}-{digest(*key)}.json"

    def _keep(self, indexes: Mapping[str, CorpusIndex]) -> None:
        for index in indexes.values() if self._may_serve else ():
            pruning.keep_snapshot(index.folder)

    def _save_again_if_deleted(self) -> list[Path]:
        """Put back what running jobs need from the cache. Returns the lists that differ now."""
        for index in self.indexes.values():
            save_again_if_deleted(index)
        return saved_lists.save_again_if_deleted(self._saved_lists)

    def _open_index(self, name: str, verify: bool) -> CorpusIndex:
        return index_corpus(self.config, name, self._display, self._run_shards, verify=verify)

    def _find_snapshots(
        self, config: StreamConfig, snapshot: DataSnapshot
    ) -> dict[str, CorpusIndex]:
        """Return those of the snapshot's corpus indexes that the cache still has."""
        found = {}
        for name, wanted in zip(config.all_corpora, snapshot.corpora, strict=False):
            index: CorpusIndex | None = self.indexes[name]
            if self.indexes[name].digest != wanted:
                index = open_snapshot(self.config.corpora[name], self.config.cache, wanted)
            if index is not None:
                found[name] = index
        return found

    def _tables(
        self, indexes: Mapping[str, CorpusIndex], snapshot: DataSnapshot | None = None
    ) -> ClipTableBuilder:
        latest = self.indexes if snapshot else indexes
        return ClipTableBuilder(
            self.config,
            indexes,
            latest,
            snapshot,
            self._tokenizers,
            self._tokenise,
            self.saved_list_path,
        )

    def _tokenise(self, tokenizer: Tokenizer, name: str, index: CorpusIndex) -> TokenColumn:
        with self._display(f"Tokenising {name}") as progress:
            return tokenizer.column(index, progress)

    def _build_stream(
        self, config: StreamConfig, tables: ClipTableBuilder, preparing: bool | None = None
    ) -> Stream:
        tokenizer = self._tokenizers.get(config.name)
        table = tables.build(config, config.settings.corpora)
        relations = {
            name: RelatedClips(
                name, config, tables.build(config, each.corpora) if each.corpora else table
            )
            for name, each in config.batch_spec.related.items()
        }
        vocabulary = Vocabulary(tokenizer, table.symbols, table.speaker_names)

        held_out_file = self.saved_list_path(saved_lists.HELD_OUT, self.config.split)
        held_out_count = tables.snapshot.held_out if tables.snapshot else None
        split = Split(self.config.split, held_out_file, held_out_count)
        preparing = self._preparing if preparing is None else preparing
        builder = config.batch_spec.builder(
            DataSources(table, self.store, preparing, has_corpora=True, relations=relations)
        )
        unreadable_clips = self._unreadable_clips[config.name]
        return Stream(
            config, table, relations, builder, vocabulary, split, unreadable_clips, self._prefetcher
        )


def _load_tokenizers(config: Config) -> dict[str, Tokenizer]:
    """Return the tokenizer of each stream that has tokens. Equal settings share one."""
    shared: dict[object, Tokenizer] = {}
    tokenizers = {}
    for name, stream in config.streams.items():
        if not stream.batch_spec.has("tokens"):
            continue
        key = function, path = stream.settings.text_function, stream.settings.tokenizer
        if key not in shared and path:
            file = TokenizerFile(Path(path), stream.place)
            shared[key] = PretrainedTokenizer(function, config.folder, file)
        elif key not in shared:
            shared[key] = Tokenizer(function, config.folder)
        tokenizers[name] = shared[key]
    return tokenizers


def _mismatch_error(ours: StreamVersion, theirs: StreamVersion) -> MismatchError:
    parts = [
        part
        for part in _FINGERPRINT_PARTS
        if getattr(ours.fingerprint, part) != getattr(theirs.fingerprint, part)
    ]
    differences = " and ".join(_FINGERPRINT_PARTS[part] for part in parts or ["data"])
    warning = _RENUMBERED_WARNING if "tables" in parts else ""
    return MismatchError(
        f"The run and the daemon's stream `{theirs.stream}` differ in {differences}. Start the "
        "daemon with the corpus and settings that the run started with, and with the cache folder "
        f"that holds the run's index snapshot.{warning}"
    )
