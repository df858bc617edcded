"""Parses a config file or dict into validated settings with absolute paths.

Settings that belong to one stage, such as sampling or collation, are defined in that package.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from feeder._collate.spec import BatchSettings, BatchSpec
from feeder._config.demo import DEMO_PATH, demo_corpus
from feeder._config.recipes import absolute, read_toml, with_recipe
from feeder._core.cores import usable_cores
from feeder._core.errors import SettingsError
from feeder._core.settings import SettingsTable, parse_settings, suggest
from feeder._core.user_code import is_reference
from feeder._corpus.parsing.path_patterns import split_pattern
from feeder._corpus.settings import CorpusSettings
from feeder._io import disk_cache
from feeder._io.remote import is_url
from feeder._io.urls import parse_url
from feeder._sampling.settings import SamplerSettings, SplitSettings
from feeder._wire.address import (
    BatchSeconds,
    BatchSize,
    BatchTokens,
    EpochLayout,
    Seed,
    check_one_budget,
)

DEFAULT_BATCH_SIZE = 32

_Values = str | int | Annotated[tuple[str | int, ...], Meta(min_length=1)]
_Limit = Annotated[int, Meta(ge=1, le=2**31)]


class ConfigSections(Struct, frozen=True, kw_only=True):
    """The top-level tables of a config file, before their contents are validated."""

    server: dict[str, Any] = {}
    """The settings of the [daemon](#server)."""
    split: dict[str, Any] = {}
    """How clips are divided into a [train and a dev split](#split)."""
    corpora: dict[str, Any] = {}
    """A table for each [corpus](#corpora), written as `[corpora.NAME]`."""
    streams: dict[str, Any] = {}
    """A table for each [stream](#streams), written as `[streams.NAME]`."""


class ServerSettings(Struct, frozen=True, kw_only=True):
    """The daemon's settings, from the `[server]` table."""

    bind: str = "tcp://127.0.0.1:5555"
    """The `tcp://` or `ipc://` address on which the daemon listens. The port `*` selects a free
    port. An address that other hosts can reach needs [`keys`](operations.md#security) or
    `feeder serve --insecure`."""
    workers: Annotated[int, Meta(ge=1, le=4096)] | None = None
    """The number of threads that build batches. By default, there is one for each [core that the
    process may use](#cores). More than 16 workers run in [several
    processes](operations.md#large-hosts)."""
    queue_mb: Annotated[float, Meta(gt=0, le=2**30)] = 1024
    """The memory limit for batches, in MB. It covers the batches of all trainers that are being
    built, being sent, or cached for sharing."""
    cache: str | None = None
    """The folder for corpus indexes, tokenised texts, and the symbol and speaker tables that Feeder
    derives. By default, it is `$FEEDER_CACHE`, or else the user's cache folder."""
    data_cache_mb: Annotated[float, Meta(ge=1, le=2**40)] | None = None
    """Keeps data from [object stores](../guides/bucket.md) in the cache folder, up to this many MB.
    Without this setting, Feeder keeps only data that it must unpack or download whole, up to 50,000
    MB."""
    store: str | None = None
    """The folder of the [feature store](../guides/feature-store.md). By default, it is the
    subfolder `store` of the cache, which all your configs share."""
    keys: str | None = None
    """The folder of keys that `feeder keygen` wrote. It turns on [authentication and
    encryption](operations.md#security)."""
    metrics: int | str | None = None
    """Serves [Prometheus metrics](operations.md#metrics) at this address. Give a port number, which
    listens on the loopback interface, or `"HOST:PORT"`."""
    shared_memory: bool = True
    """Whether trainers on the daemon's host get their batches through [shared
    memory](operations.md#shared-memory), if it is available. With `false`, all batches go through
    the socket."""


class StreamSettings(Struct, frozen=True, kw_only=True):
    """The general settings of a `[streams.NAME]` table: corpora, batch size and length limits."""

    corpora: Annotated[tuple[str, ...], Meta(min_length=1)]
    """The names of the corpora that the stream reads. By default, it reads all corpora except those
    that any stream names in `related`. If two corpora use the same clip id, the id in the later
    corpus becomes `corpus:id`."""
    recipe: str | None = None
    """A ready-made set of fields and settings. Give the name of a [built-in recipe](recipes.md), or
    the path of a `.toml` file with stream settings. The stream's own settings override those of the
    recipe."""
    requires: tuple[str, ...] = ()
    """In a recipe file, this lists the settings that a stream must provide, such as `"symbols"` or
    `"fields.language.ids"`."""
    fields: dict[str, Any] = {}
    """The entries of a batch, with a table of [field settings](#fields) for each. They are merged
    with the recipe's fields, and `NAME = false` removes a field."""
    seed: Seed = 0
    """The random seed for shuffling, crops and augmentation."""
    batch_size: BatchSize | None = None
    """The number of rows in each rank's batch. It is 32 if the stream sets none of `batch_size`,
    `batch_seconds` and `batch_tokens`."""
    batch_seconds: BatchSeconds | None = None
    """Limits each rank's batch by seconds of audio, in place of `batch_size`. The limit applies to
    the number of rows times the duration of the longest clip. A clip that is longer than the limit
    is left out and reported."""
    batch_tokens: BatchTokens | None = None
    """Limits each rank's batch by [tokens](../guides/token-models.md#token-budgets), in place of
    `batch_size`. The limit applies to the number of rows times the padded width of
    `budget_field`."""
    min_seconds: Annotated[float, Meta(ge=0)] | None = None
    """Leaves out the clips that are shorter than this many seconds."""
    max_seconds: Annotated[float, Meta(gt=0)] | None = None
    """Leaves out the clips that are longer than this many seconds."""
    split: Literal["train", "dev"] | None = None
    """Uses only the clips of the [train or the dev split](#split). By default, the stream uses the
    clips of both."""
    symbols: str | None = None
    """The [symbol table](text.md#symbol-and-speaker-tables), which gives each symbol of the text
    its id. Name a JSON list, a JSON or flat YAML map from symbols to ids, a text file with one
    symbol on each line, or a Python object as `"module:name"`. By default, the table comes from the
    corpora."""
    speakers: str | None = None
    """The speaker table, which gives each speaker its id. It has the same formats as `symbols`, and
    by default it comes from the corpora too. A clip without a speaker uses the name of its corpus.
    Equal names are the same speaker in all corpora."""
    text_function: str | None = None
    """A [function](text.md#text-functions), as `"module:name"`, that turns a transcript into a
    string or a list of symbols. If it has a parameter `language` without a default, it gets the
    clip's language there. Without a text function, each character is a symbol."""
    tokenizer: str | None = None
    """A Hugging Face `tokenizer.json` file, or its folder, to use in place of `symbols`. It needs
    the `tokenizers` extra."""
    unreadable: Literal["replace", "raise"] = "replace"
    """What happens when [a clip cannot be read](operations.md#faults) during training. `"replace"`
    serves another clip in its place, and `"raise"` raises an error in the trainer."""

    def __post_init__(self) -> None:
        check_one_budget(self, "set")
        if self.min_seconds and self.max_seconds and self.min_seconds > self.max_seconds:
            raise ValueError(
                "`min_seconds` is above `max_seconds`; lower `min_seconds` or raise `max_seconds`"
            )
        if len(set(self.corpora)) < len(self.corpora):
            raise ValueError(
                "`corpora` names a corpus twice; to sample a corpus more often, use `weights`"
            )

    def layout(self, world_size: int = 1) -> EpochLayout:
        if budget := self.batch_seconds or self.batch_tokens:
            return EpochLayout(world_size, budget=float(budget))
        return EpochLayout(world_size, self.batch_size or DEFAULT_BATCH_SIZE)


class NumberRange(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A range of numbers in `where`. Both ends belong to it."""

    min: float = -math.inf
    """The lowest value that is kept."""
    max: float = math.inf
    """The highest value that is kept."""

    def __post_init__(self) -> None:
        if (self.min, self.max) == (-math.inf, math.inf):
            raise ValueError("A range needs `min`, `max` or both")
        if not self.min <= self.max:
            raise ValueError("`min` must be a number that is not above `max`")


class SubsetSettings(Struct, frozen=True, kw_only=True):
    """The settings by which a stream uses only some of its corpora's clips."""

    exclude: str | None = None
    """A [file with the ids of clips](commands.md#removing-bad-clips) to leave out."""
    where: dict[str, _Values | NumberRange] | None = None
    """Keeps only the clips that have one of the given values in each given column. For example,
    `{ dataset = ["VCTK", "TIMIT"], language = "en" }` keeps the English clips of two datasets, and
    `{ dnsmos = { min = 3.0 } }` keeps a range of numbers. The columns are `id`, `speaker`,
    `language`, `text` and the manifest's extra columns."""
    max_speakers: _Limit | None = None
    """Keeps at most this many speakers. The stream's `seed` chooses them, after all other filters.
    The Loader's seed has no effect, so the subset is fixed."""
    max_per_speaker: _Limit | None = None
    """Keeps at most this many clips of each speaker. They are chosen in the same way as for
    `max_speakers`."""

    def normalized_where(self) -> dict[str, list[str] | NumberRange]:
        """Returns `where` in a normal form: for each column, a range or sorted strings."""
        return {
            column: values
            if isinstance(values, NumberRange)
            else sorted(set(map(str, values if isinstance(values, tuple) else [values])))
            for column, values in sorted((self.where or {}).items())
        }


class StreamConfig(Struct, frozen=True):
    """All validated settings of one stream, with those of its recipe merged in."""

    name: str
    source: str
    """The name of the config file, or of whatever else gave the settings."""
    place: str
    """The file and table of the stream, with which error messages begin."""
    settings: StreamSettings
    sampling: SamplerSettings
    subset: SubsetSettings
    batch_spec: BatchSpec

    @property
    def all_corpora(self) -> tuple[str, ...]:
        """The stream's own corpora, and then those that it draws related clips from."""
        return (*self.settings.corpora, *_related_corpora(self.batch_spec.settings))

    @property
    def budget_setting(self) -> str:
        """The name of the setting that gives a budget in this stream's unit."""
        return "batch_tokens" if self.sampling.budget_field else "batch_seconds"


class Config(Struct, frozen=True):
    """A whole validated config: the server settings, the corpora and the streams."""

    folder: Path
    """The folder of the config file. Relative paths and users' modules start from here."""
    cache: Path
    server: ServerSettings
    split: SplitSettings
    corpora: dict[str, CorpusSettings]
    streams: dict[str, StreamConfig]
    sections: ConfigSections
    """The tables as they were written."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process parses the tables again, as a stream's settings cannot be pickled."""
        source = next(iter(self.streams.values())).source
        return _parse_again, (asdict(self.sections), self.folder, source, self.server, self.cache)

    @property
    def prefetch_bytes(self) -> int:
        """The part of the queue's memory for reading ahead, if a corpus is in an object store."""
        return round(self.server.queue_mb * 2**20 / 4)

    @property
    def workers(self) -> int:
        return self.server.workers or usable_cores()

    @property
    def store(self) -> Path:
        return Path(self.server.store) if self.server.store else self.cache / "store"

    def use_disk_cache(self) -> None:
        """Makes this process keep data in this config's cache, up to its limit."""
        limit = self.server.data_cache_mb
        disk_cache.use(self.cache, round(limit * 2**20) if limit else None)

    def with_server(self, **changes: object) -> "Config":
        return replace(self, server=replace(self.server, **changes))

    def stream(self, name: str) -> StreamConfig:
        if name not in self.streams:
            raise SettingsError(f"There is no stream `{name}`. {suggest(name, self.streams)}")
        return self.streams[name]


def load_config(path: Path) -> Config:
    return parse_config(read_toml(path), path.parent.resolve(), str(path))


def parse_config(values: Mapping[str, Any], folder: Path, source: str) -> Config:
    """Validates a config. Relative paths start from `folder`, and errors name `source`."""
    sections = parse_settings(values, source, ConfigSections)
    server = parse_settings(sections.server, f"{source}, [server]", ServerSettings)
    server = replace(
        server, keys=_absolute(folder, server.keys), store=_absolute(folder, server.store)
    )
    cache = Path(_absolute(folder, server.cache) or disk_cache.default_cache())
    if not sections.corpora or not sections.streams:
        raise SettingsError(
            f"{source} needs a [corpora.NAME] table with a `path`, and a [streams.NAME] table with "
            "a `recipe`. `feeder init PATH` writes such a file."
        )
    corpora = {
        name: _parse_corpus(table, f"{source}, [corpora.{name}]", folder, cache)
        for name, table in sections.corpora.items()
    }
    tables = {
        name: _stream_table(values, _stream_place(source, name), folder)
        for name, values in sections.streams.items()
    }
    # A corpus of noise must not become training data in a stream that names no corpora.
    related = {name for t in tables.values() for name in _related_corpora(t.read(BatchSettings))}
    default = [name for name in corpora if name not in related] or list(corpora)
    streams = {
        name: _parse_stream(name, table, source, folder, list(corpora), default)
        for name, table in tables.items()
    }
    split = parse_settings(sections.split, f"{source}, [split]", SplitSettings)
    return Config(folder, cache, server, split, corpora, streams, sections)


def _parse_again(
    values: dict[str, Any], folder: Path, source: str, server: ServerSettings, cache: Path
) -> Config:
    values = values | {"server": {"cache": str(cache)}}
    return replace(parse_config(values, folder, source), server=server)


def _parse_corpus(values: object, place: str, folder: Path, cache: Path) -> CorpusSettings:
    settings = parse_settings(values, place, CorpusSettings)

    def locate(path: str) -> str:
        try:
            return parse_url(path) or absolute(folder, path)
        except SettingsError as error:
            raise SettingsError(f"{place}: {error}") from None

    path = str(demo_corpus(cache)) if settings.path == DEMO_PATH else locate(settings.path)
    # A store is first asked when the corpus is indexed.
    if not is_url(path) and not split_pattern(path)[0].exists():
        raise SettingsError(
            f"{place}: there is no corpus at {path}. Set `path` to a folder or a manifest. A "
            f"relative path starts from {folder}."
        )
    root, index = (locate(each) if each else None for each in (settings.audio_root, settings.index))
    settings = replace(settings, path=path, audio_root=root, index=index)
    return settings.with_module_folder(folder)


def _stream_place(source: str, name: str) -> str:
    return f"{source}, [streams.{name}]"


def _stream_table(values: object, place: str, folder: Path) -> SettingsTable:
    if isinstance(values, Mapping):
        values = with_recipe(values, folder, place)
    return SettingsTable(
        values, place, StreamSettings, SamplerSettings, SubsetSettings, BatchSettings
    )


def _related_corpora(settings: BatchSettings) -> list[str]:
    related = (settings.related or {}).values()
    return list(dict.fromkeys(name for each in related for name in each.corpora or ()))


def _parse_stream(
    name: str, table: SettingsTable, source: str, folder: Path, known: list[str], default: list[str]
) -> StreamConfig:
    place, batch_settings = _stream_place(source, name), table.read(BatchSettings)
    settings = table.read(StreamSettings, {"corpora": default})
    sampling = table.read(SamplerSettings)
    if missing := [key for key in settings.requires if not _is_set(table.values, key)]:
        raise SettingsError(
            f"{place}: the recipe needs `{missing[0]}`. Add that setting to the stream. `feeder "
            f"recipes {settings.recipe}` explains it."
        )
    related = _related_corpora(batch_settings)
    for corpus in (*settings.corpora, *related):
        if corpus not in known:
            raise SettingsError(f"{place}: unknown corpus `{corpus}`. {suggest(corpus, known)}")
        if corpus in related and corpus in settings.corpora:
            raise SettingsError(
                f"{place}: `related` names `{corpus}`, which is the stream's own corpus. To sample "
                "from the stream's own clips, remove `corpora` from that entry of `related`."
            )
    if sampling.weights is not None and set(sampling.weights) != set(settings.corpora):
        names = ", ".join(settings.corpora)
        raise SettingsError(
            f"{place}: give `weights` one number for each of the stream's corpora: {names}."
        )

    if settings.batch_tokens and not sampling.budget_field:
        raise SettingsError(
            f"{place}: `batch_tokens` needs the name of the field whose tokens it counts. Add "
            'budget_field = "NAME".'
        )
    if settings.batch_seconds and sampling.budget_field:
        raise SettingsError(
            f"{place}: with `budget_field`, the batch limit counts that field's length, not "
            "seconds. Give `batch_tokens` in place of `batch_seconds`, or set `budget_field = "
            "false`."
        )

    tables = {field: table for field, table in settings.fields.items() if table is not False}
    if not tables:
        raise SettingsError(f'{place} has no fields. Add `recipe = "tts"`, or a `fields` table.')
    batch_spec = BatchSpec(tables, batch_settings, folder, place, sampling)
    symbols, speakers = (
        named if named and is_reference(named) else _absolute(folder, named)
        for named in (settings.symbols, settings.speakers)
    )
    tokenizer = _absolute(folder, settings.tokenizer)
    settings = replace(settings, symbols=symbols, speakers=speakers, tokenizer=tokenizer)
    subset = table.read(SubsetSettings)
    subset = replace(subset, exclude=_absolute(folder, subset.exclude))
    return StreamConfig(name, source, place, settings, sampling, subset, batch_spec)


def _is_set(values: object, dotted: str) -> bool:
    for key in dotted.split("."):
        if not isinstance(values, Mapping) or key not in values:
            return values is False  # a field that was removed needs nothing
        values = values[key]
    return True


def _absolute(folder: Path, path: str | None) -> str | None:
    return None if path is None else absolute(folder, path)
