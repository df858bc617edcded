"""Chooses each stream's symbols and speakers, and builds its table of clips with them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from feeder._config.config import Config, StreamConfig
from feeder._corpus.index.index import CorpusIndex
from feeder._stream import saved_lists
from feeder._stream.clips import StreamCorpus
from feeder._stream.id_tables import PAD_SYMBOL, choose_symbol_table, load_table
from feeder._stream.store_keys import KeyedStreamClipTable
from feeder._stream.tokenizer import TokenColumn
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
    tokenise: Callable[[str | None, str, CorpusIndex], TokenColumn]  # function, corpus, its index
    saved_list_path: Callable[..., Path]
    _tables: dict[object, KeyedStreamClipTable] = field(default_factory=dict)
    _speakers_by_source: dict[str | None, list[str]] = field(default_factory=dict)

    def build(self, stream: StreamConfig) -> KeyedStreamClipTable:
        settings, has_tokens = stream.settings, stream.batch_spec.has("tokens")
        symbols = self._symbols(stream) if has_tokens else []
        source = _table_source("speakers", [stream, *self.config.streams.values()])
        key = *settings.corpora, has_tokens, settings.text_function, tuple(symbols), source
        if key not in self._tables:
            speakers = self._speakers(source)
            if self.snapshot:
                symbols = symbols[: self.snapshot.symbols]
                speakers = speakers[: self.snapshot.speakers]
            corpora = [
                StreamCorpus(
                    name, self.indexes[name], self._tokens(stream, name) if has_tokens else None
                )
                for name in settings.corpora
            ]
            self._tables[key] = KeyedStreamClipTable(
                corpora, symbols, speakers, self.latest_indexes
            )
        return self._tables[key]

    def _tokens(self, stream: StreamConfig, corpus: str) -> TokenColumn:
        return self.tokenise(stream.settings.text_function, corpus, self.indexes[corpus])

    def _symbols(self, stream: StreamConfig) -> list[str]:
        """Return the user's table, or else a corpus's own, or else one derived from the texts.

        Streams with the same text function share the table.
        """
        function = stream.settings.text_function
        peers = [
            peer
            for peer in self.config.streams.values()
            if peer.batch_spec.has("tokens") and peer.settings.text_function == function
        ]
        names = dict.fromkeys(name for peer in peers for name in peer.settings.corpora)
        source = _table_source("symbols", [stream, *peers])
        table = load_table(source, self.config.folder, "symbols") if source else None
        corpus_tables = {name: own for name in names if (own := self.indexes[name].symbols)}
        if (table := choose_symbol_table(table, corpus_tables, stream.place)) is not None:
            return table
        symbols = chain(
            *(self._tokens(stream, name).vocabulary for name in names),
            *(peer.batch_spec.special_symbols for peer in peers),
        )
        path = self.saved_list_path(saved_lists.SYMBOLS, function)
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


def _table_source(setting: str, streams: Iterable[StreamConfig]) -> str | None:
    """Return the first table that one of the streams names."""
    return next(filter(None, (getattr(stream.settings, setting) for stream in streams)), None)
