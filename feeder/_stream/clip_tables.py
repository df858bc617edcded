"""Chooses each stream's symbols and speakers, and builds its table of clips with them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from feeder._config.config import Config, StreamConfig
from feeder._core.errors import SettingsError
from feeder._corpus.index.index import CorpusIndex
from feeder._features.examples import SpecialIds
from feeder._stream import saved_lists
from feeder._stream.clips import StreamCorpus
from feeder._stream.id_tables import PAD_SYMBOL, choose_symbol_table, load_table
from feeder._stream.store_keys import KeyedStreamClipTable
from feeder._stream.tokenizer import PretrainedTokenizer, TokenColumn, Tokenizer
from feeder._wire.address import DataSnapshot


@dataclass
class ClipTableBuilder:
    """Builds the clip tables of a config's streams from one set of corpus indexes.

    Streams that would have equal tables share one, as a training and a dev stream usually do.
    With millions of clips or speakers, that saves seconds and gigabytes.
    """

    config: Config
    indexes: Mapping[str, CorpusIndex]
    latest_indexes: Mapping[str, CorpusIndex]
    snapshot: DataSnapshot | None  # of an earlier run, which had fewer symbols and speakers
    tokenizers: Mapping[str, Tokenizer]  # of each stream that has tokens
    tokenise: Callable[[Tokenizer, str, CorpusIndex], TokenColumn]  # with a corpus and its index
    saved_list_path: Callable[..., Path]
    _tables: dict[object, KeyedStreamClipTable] = field(default_factory=dict)
    _speakers_by_source: dict[str | None, list[str]] = field(default_factory=dict)

    def build(self, stream: StreamConfig, names: Sequence[str]) -> KeyedStreamClipTable:
        """Return the table of the corpora with these names, with the stream's symbols."""
        tokenizer = self.tokenizers.get(stream.name)
        symbols = self._symbols(stream) if tokenizer else []
        source = _table_source("speakers", [stream, *self.config.streams.values()])
        key = *names, tokenizer, tuple(symbols), source
        if key not in self._tables:
            speakers = self._speakers(source)
            if self.snapshot:
                symbols = symbols[: self.snapshot.symbols]
                speakers = speakers[: self.snapshot.speakers]
            corpora = [
                StreamCorpus(
                    name, self.indexes[name], self._tokens(stream, name) if tokenizer else None
                )
                for name in names
            ]
            special_ids = tokenizer.special_ids if tokenizer else SpecialIds()
            self._tables[key] = KeyedStreamClipTable(
                corpora, symbols, speakers, self.latest_indexes, special_ids
            )
        return self._tables[key]

    def _tokens(self, stream: StreamConfig, corpus: str) -> TokenColumn:
        return self.tokenise(self.tokenizers[stream.name], corpus, self.indexes[corpus])

    def _symbols(self, stream: StreamConfig) -> list[str]:
        """Return the user's table, or else a corpus's own, or else one derived from the texts.

        Streams with the same text function share the table. A `tokenizer` has its own.
        """
        tokenizer = self.tokenizers[stream.name]
        peers = [
            self.config.streams[name] for name, own in self.tokenizers.items() if own is tokenizer
        ]
        names = dict.fromkeys(name for peer in peers for name in peer.settings.corpora)
        table = None
        if isinstance(tokenizer, PretrainedTokenizer):
            table = _pretrained_symbols(tokenizer, stream)
        elif source := _table_source("symbols", [stream, *peers]):
            table = load_table(source, self.config.folder, "symbols")
        corpus_tables = {name: own for name in names if (own := self.indexes[name].symbols)}
        if (table := choose_symbol_table(table, corpus_tables, stream.place)) is not None:
            return table
        symbols = chain(
            *(self._tokens(stream, name).vocabulary for name in names),
            *(peer.batch_spec.special_symbols for peer in peers),
        )
        path = self.saved_list_path(saved_lists.SYMBOLS, stream.settings.text_function)
        return saved_lists.extend_list(path, symbols, initial=[PAD_SYMBOL])

    def _speakers(self, source: str | None) -> list[str]:
        """Return the user's table, or else one derived from all the corpora."""
        if source not in self._speakers_by_source:
            if source:
                speakers = load_table(source, self.config.folder, "speakers")
            else:
                names = chain(*(StreamCorpus(*each).speaker_names for each in self.indexes.items()))
                speakers = saved_lists.extend_list(
                    self.saved_list_path(saved_lists.SPEAKERS), names
                )
            self._speakers_by_source[source] = speakers
        return self._speakers_by_source[source]


def _pretrained_symbols(tokenizer: PretrainedTokenizer, stream: StreamConfig) -> list[str]:
    """Return the tokenizer's vocabulary. Raise if the stream's settings do not fit it."""
    if stream.settings.symbols:
        raise SettingsError(
            f"{stream.place}: `symbols` and `tokenizer` are both set, here or in the recipe. "
            "A tokenizer has its own table of symbols, so keep only one of them."
        )
    for symbol in stream.batch_spec.special_symbols:
        if symbol not in tokenizer.file.symbols:
            raise SettingsError(
                f"{stream.place}: a field uses the token {symbol!r}, which is not in "
                f"{tokenizer.file.path}. Name one of its tokens in `start`, `end` and `pad_value`."
            )
    return tokenizer.file.symbols


def _table_source(setting: str, streams: Iterable[StreamConfig]) -> str | None:
    """Return the first table that one of the streams names."""
    return next(filter(None, (getattr(stream.settings, setting) for stream in streams)), None)
