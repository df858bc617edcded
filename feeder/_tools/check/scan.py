"""Finds which clips a config, or a corpus without a config, serves, and which it leaves out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from feeder._config.config import Config
from feeder._core.arrays import Ints, Mask
from feeder._core.cores import usable_cores
from feeder._corpus.entry import SkippedClip
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.settings import CorpusSettings
from feeder._stream.catalog import ProgressDisplay, StreamCatalog
from feeder._stream.clips import StreamClipTable
from feeder._stream.filter_rules import NotPreparedError
from feeder._stream.filtering import LeftOutClips, NoClipsError
from feeder._stream.stream import Stream
from feeder._tools.corpus_options import corpus_name, open_corpus
from feeder._tools.lengths import TokenCounts, corpus_tokens, known_seconds


@dataclass(eq=False)
class CheckedCorpus:
    """A corpus in `feeder check`, with which of its clips are served and why others are not."""

    name: str
    path: str
    index: CorpusIndex
    served: Mask
    """True for the rows that at least one stream serves. Without a config, all rows are served."""
    left_out: dict[int, tuple[str, str]] = field(default_factory=dict)
    """Maps a row to the first stream that leaves it out, and the cause."""
    unknown_symbols: dict[int, list[str]] = field(default_factory=dict)
    """Maps a row to the symbols of its text that are missing from a symbol table."""

    @cached_property
    def seconds(self) -> NDArray[np.float64]:
        return known_seconds(self.index)

    @cached_property
    def tokens(self) -> TokenCounts | None:
        return corpus_tokens(self.index)

    def served_rows(self) -> list[int]:
        rows: list[int] = np.flatnonzero(self.served).tolist()
        return rows

    def skipped(self) -> list[SkippedClip]:
        """Lists each clip that the index or a stream leaves out, once."""
        by_streams = [
            SkippedClip(
                *self.index.origin(row), f"{cause} (in `{stream}`)" if self.served[row] else cause
            )
            for row, (stream, cause) in sorted(self.left_out.items())
        ]
        everything = [*self.index.skipped, *by_streams]
        return sorted(everything, key=lambda clip: clip[:2]) if by_streams else everything


@dataclass(frozen=True)
class CheckedStream:
    """A stream in `feeder check`, with the rows that it serves from each of its corpora."""

    stream: Stream
    rows: dict[str, Ints]


@dataclass(frozen=True)
class ConfigScan:
    """The corpora and streams of a config in `feeder check`, with the clips that they serve."""

    corpora: dict[str, CheckedCorpus]
    workers: int
    streams: dict[str, CheckedStream | str] = field(default_factory=dict)
    """A stream that cannot be served has its error message here."""

    @property
    def served_streams(self) -> dict[str, CheckedStream]:
        return {name: s for name, s in self.streams.items() if isinstance(s, CheckedStream)}

    @cached_property
    def skipped(self) -> list[SkippedClip]:
        return [clip for corpus in self.corpora.values() for clip in corpus.skipped()]

    def served_clips(self) -> Iterator[tuple[CheckedCorpus, int]]:
        """Yields the corpus and the row of each served clip, in manifest order."""
        return ((corpus, row) for corpus in self.corpora.values() for row in corpus.served_rows())


def scan_corpus(settings: CorpusSettings, display: ProgressDisplay) -> ConfigScan:
    """Scans a corpus that has no config, and therefore no streams."""
    name, index = corpus_name(settings), open_corpus(settings, display)
    corpus = CheckedCorpus(name, settings.path, index, served=np.ones(len(index), dtype=bool))
    return ConfigScan({name: corpus}, usable_cores())


def scan_config(config: Config, display: ProgressDisplay) -> ConfigScan:
    catalog = StreamCatalog(config, display, verify=True, lenient=True)
    corpora = {
        name: CheckedCorpus(name, config.corpora[name].path, index, np.zeros(len(index), bool))
        for name, index in catalog.indexes.items()
    }
    streams: dict[str, CheckedStream | str] = {}
    for name in config.streams:
        if failure := catalog.failures.get(name):
            streams[name] = str(failure)
            if isinstance(failure, NoClipsError):
                _record_left_out(corpora, name, failure.table, failure.left_out)
            elif isinstance(failure, NotPreparedError):
                # Preparing takes hours, so users should be able to check the clips before that.
                _record_stream(corpora, catalog.rebuild(name, preparing=True))
        else:
            streams[name] = _record_stream(corpora, catalog.stream(name))
    return ConfigScan(corpora, config.workers, streams)


def _record_stream(corpora: dict[str, CheckedCorpus], stream: Stream) -> CheckedStream:
    """Marks in `corpora` the clips that the stream serves, and those that it leaves out."""
    table = stream.table

    def length(clip: int) -> str:
        if budget := stream.filter_result.budget_lengths:
            return f"{budget.values[clip]:,} in `{budget.name}`"
        return f"{table.frames[clip] / table.sample_rates[clip]:.3g} s"

    too_long = LeftOutClips(
        f"longer than {stream.config.budget_setting}",
        stream.too_long(stream.config.settings.layout()),
        length,
    )
    left_out = [*stream.filter_result.left_out, too_long]
    not_chosen = stream.filter_result.not_chosen.values()
    _record_left_out(corpora, stream.config.name, table, left_out, not_chosen)

    clips = np.setdiff1d(stream.filter_result.clips, too_long.clips)
    rows, first = {}, 0
    for corpus in table.corpora:
        end = first + len(corpus.index)
        rows[corpus.name] = clips[(first <= clips) & (clips < end)] - first
        corpora[corpus.name].served[rows[corpus.name]] = True
        first = end
    return CheckedStream(stream, rows)


def _record_left_out(
    corpora: dict[str, CheckedCorpus],
    stream: str,
    table: StreamClipTable,
    left_out: list[LeftOutClips],
    not_chosen: Iterable[Ints] = (),
) -> None:
    """Also records unknown symbols, except in the clips that the stream does not ask for."""
    for group in left_out:
        for clip, skipped in zip(group.clips.tolist(), group.report(table), strict=True):
            corpus, row = table.locate(clip)
            corpora[corpus.name].left_out.setdefault(row, (stream, skipped.cause))
    has_unknown = table.with_unknown_symbols()
    for clips in not_chosen:
        has_unknown[clips] = False
    for clip in np.flatnonzero(has_unknown).tolist():
        corpus, row = table.locate(clip)
        recorded = corpora[corpus.name].unknown_symbols.setdefault(row, [])
        recorded += [symbol for symbol in table.unknown_symbols(clip) if symbol not in recorded]
