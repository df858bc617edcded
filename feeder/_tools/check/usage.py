"""Which clips a config or a bare corpus serves, and which it leaves out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from feeder._config.config import Config, usable_cores
from feeder._core.arrays import Ints, Mask
from feeder._corpus.entry import SkippedClip
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.settings import CorpusSettings
from feeder._stream.catalog import Display, StreamCatalog
from feeder._stream.clips import StreamClipTable
from feeder._stream.filter_rules import NotPreparedError
from feeder._stream.filtering import LeftOut, NoClipsError
from feeder._stream.stream import Stream
from feeder._tools.corpus_options import corpus_name, open_corpus


@dataclass(eq=False)
class Corpus:
    name: str
    path: str
    index: CorpusIndex
    served: Mask
    """The rows that some stream serves; for a bare corpus, all."""
    refused: dict[int, tuple[str, str]] = field(default_factory=dict)
    """Row -> the first stream that leaves it out, and why."""
    unknown_symbols: dict[int, list[str]] = field(default_factory=dict)

    @cached_property
    def seconds(self) -> NDArray[np.float64]:
        return self.index.seconds

    def served_rows(self) -> list[int]:
        rows: list[int] = np.flatnonzero(self.served).tolist()
        return rows

    def skipped(self) -> list[SkippedClip]:
        """What the index or a stream leaves out, each clip once."""
        refused = [
            SkippedClip(
                *self.index.origin(row), f"{cause} (in `{stream}`)" if self.served[row] else cause
            )
            for row, (stream, cause) in sorted(self.refused.items())
        ]
        everything = [*self.index.skipped, *refused]
        return sorted(everything, key=lambda clip: clip[:2]) if refused else everything


@dataclass(frozen=True)
class Use:
    """A stream, and the rows that it serves of each of its corpora."""

    stream: Stream
    rows: dict[str, Ints]


@dataclass(frozen=True)
class Survey:
    corpora: dict[str, Corpus]
    workers: int
    streams: dict[str, Use | str] = field(default_factory=dict)
    """A string says why the stream cannot be served."""

    @property
    def uses(self) -> dict[str, Use]:
        return {name: use for name, use in self.streams.items() if isinstance(use, Use)}

    @cached_property
    def skipped(self) -> list[SkippedClip]:
        return [clip for corpus in self.corpora.values() for clip in corpus.skipped()]

    def clips(self) -> Iterator[tuple[Corpus, int]]:
        """What is served, in manifest order."""
        return ((corpus, row) for corpus in self.corpora.values() for row in corpus.served_rows())


def survey_corpus(settings: CorpusSettings, display: Display) -> Survey:
    name, index = corpus_name(settings), open_corpus(settings, display)
    corpus = Corpus(name, settings.path, index, served=np.ones(len(index), dtype=bool))
    return Survey({name: corpus}, usable_cores())


def survey_config(config: Config, display: Display) -> Survey:
    catalog = StreamCatalog(config, display, verify=True, lenient=True)
    corpora = {
        name: Corpus(name, config.corpora[name].path, index, np.zeros(len(index), dtype=bool))
        for name, index in catalog.indexes.items()
    }
    streams: dict[str, Use | str] = {}
    for name in config.streams:
        if failure := catalog.failures.get(name):
            streams[name] = str(failure)
            if isinstance(failure, NoClipsError):
                _note_refusals(corpora, name, failure.table, failure.left_out)
            elif isinstance(failure, NotPreparedError):
                # The time to check a corpus is before the hours that preparing takes.
                _note_use(corpora, catalog.rebuild(name, preparing=True))
        else:
            streams[name] = _note_use(corpora, catalog.stream(name))
    return Survey(corpora, config.workers, streams)


def _note_use(corpora: dict[str, Corpus], stream: Stream) -> Use:
    table = stream.table
    too_long = LeftOut(
        "longer than batch_seconds",
        stream.too_long(stream.config.settings.layout()),
        lambda clip: f"{table.frames[clip] / table.sample_rates[clip]:.3g} s",
    )
    rules = [*stream.filter_result.left_out, too_long]
    passed_over = stream.filter_result.not_chosen.values()
    _note_refusals(corpora, stream.config.name, table, rules, passed_over)

    clips = np.setdiff1d(stream.filter_result.clips, too_long.clips)
    rows, first = {}, 0
    for source in table.corpora:
        end = first + len(source.index)
        rows[source.name] = clips[(first <= clips) & (clips < end)] - first
        corpora[source.name].served[rows[source.name]] = True
        first = end
    return Use(stream, rows)


def _note_refusals(
    corpora: dict[str, Corpus],
    stream: str,
    table: StreamClipTable,
    rules: list[LeftOut],
    passed_over: Iterable[Ints] = (),
) -> None:
    for rule in rules:
        for clip, skipped in zip(rule.clips.tolist(), rule.report(table), strict=True):
            source, row = table.locate(clip)
            corpora[source.name].refused.setdefault(row, (stream, skipped.cause))
    unknown = table.with_unknown_symbols()
    for clips in passed_over:
        unknown[clips] = False
    for clip in np.flatnonzero(unknown).tolist():
        source, row = table.locate(clip)
        known = corpora[source.name].unknown_symbols.setdefault(row, [])
        known += [symbol for symbol in table.unknown_symbols(clip) if symbol not in known]
