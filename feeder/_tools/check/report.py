"""A survey in figures. The field names are the keys of `feeder check --json`, and never change."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from feeder._core.errors import FeederError
from feeder._corpus.index.array_reader import ArrayReader
from feeder._tools.check.deep import Hearing
from feeder._tools.check.feature_stats import audio_fields, mean_and_std
from feeder._tools.check.findings import Finding, find_all
from feeder._tools.check.usage import Corpus, Survey, Use
from feeder._wire.limits import MAX_BATCH_BYTES

_HISTOGRAM_BARS = 12
_BAR_SECONDS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 300, 600, 1800, 3600, 7200, 14400)


class ArrayReport(Struct):
    clips: int
    dtype: str
    inner_shape: tuple[int, ...]
    min_length: int
    max_length: int
    sample_rate: int | None
    hop_length: int | None


class CorpusReport(Struct):
    path: str
    format: str
    clips: int
    hours: float
    manifest: str | None
    passed_over: list[str]
    has_audio: bool
    nominal_lengths: bool
    arrays: dict[str, ArrayReport]


class LengthBar(Struct):
    from_seconds: float
    to_seconds: float
    clips: int


class UnknownSymbol(Struct):
    symbol: str
    clips: int
    file: str
    line: int


class LargestBatch(Struct):
    step: int
    rank: int
    rows: int
    padded_seconds: float
    bytes: int


class FeatureStats(Struct):
    mean: float
    std: float


class StreamReport(Struct):
    clips: int
    hours: float
    steps: int
    padding: float
    filler_rows: int
    largest_batch: LargestBatch
    features: dict[str, FeatureStats] | None


class StreamFailure(Struct):
    error: str


class ClipReport(Struct):
    id: str
    path: str
    text: str
    speaker: str | None
    seconds: float


class Report(Struct):
    error: str | None
    corpora: dict[str, CorpusReport]
    clips: int
    hours: float
    speakers: dict[str, int]
    similar_speakers: list[list[str]]
    sample_rates: dict[str, int]
    lengths: list[LengthBar]
    unknown_symbols: list[UnknownSymbol]
    left_out: dict[str, int]
    world_size: int
    streams: dict[str, StreamReport | StreamFailure]
    findings: list[Finding] | None
    not_chosen: dict[str, dict[str, int]]
    warnings: list[str]


def make_report(survey: Survey, world_size: int, hearings: dict[str, Hearing] | None) -> Report:
    corpora = list(survey.corpora.values())
    seconds = np.concatenate([corpus.seconds[corpus.served] for corpus in corpora])
    rates = np.concatenate(
        [
            each.index.sample_rates[each.served & (not each.index.has_nominal_lengths)]
            for each in corpora
        ]
    )
    streams = {
        name: StreamFailure(use) if isinstance(use, str) else _stream(use, world_size, hearings)
        for name, use in survey.streams.items()
    }
    causes = Counter(general_cause(clip.cause) for clip in survey.skipped)
    speakers = sum(map(_speakers, corpora), Counter[str]())
    memberships = {name: use.stream.filter_result for name, use in survey.uses.items()}
    return Report(
        error=_error(streams, hearings),
        corpora={each.name: _corpus(each) for each in corpora},
        clips=len(seconds),
        hours=_hours(seconds.sum()),
        speakers=dict(speakers.most_common()),
        similar_speakers=_spelt_alike(speakers),
        sample_rates={str(rate): count for rate, count in Counter(rates.tolist()).most_common()},
        lengths=_histogram(seconds),
        unknown_symbols=_unknown_symbols(corpora),
        left_out=dict(causes.most_common()),
        world_size=world_size,
        streams=streams,
        findings=find_all(survey, hearings) if hearings else None,
        not_chosen={
            name: {cause: len(clips) for cause, clips in filter_result.not_chosen.items()}
            for name, filter_result in memberships.items()
            if filter_result.not_chosen
        },
        warnings=list(dict.fromkeys(w for each in memberships.values() for w in each.warnings)),
    )


def items(survey: Survey) -> Iterator[ClipReport]:
    for corpus, row in survey.clips():
        index = corpus.index
        speaker = index.speakers.name_of(row) or None
        seconds = corpus.seconds.item(row)
        yield ClipReport(index.ids[row], index.path(row), index.texts[row], speaker, seconds)


def general_cause(cause: str) -> str:
    """A cause without what is particular to one clip, so that like causes count together."""
    general = re.sub(r" \(.*", "", cause.partition(": ")[0])
    return re.sub(r'"[^"]*"|(?<= )-?\d[\d.,]*\b(?!-[a-z])', "...", general)


def _corpus(corpus: Corpus) -> CorpusReport:
    index = corpus.index
    return CorpusReport(
        path=corpus.path,
        format=index.format,
        clips=len(index),
        hours=_hours(corpus.seconds.sum()),
        manifest=index.manifest,
        passed_over=index.unread_text_files,
        has_audio=index.has_audio,
        nominal_lengths=index.has_nominal_lengths,
        arrays={name: _array(array) for name, array in index.arrays.items()},
    )


def _array(array: ArrayReader) -> ArrayReport:
    lengths = array.lengths[array.lengths >= 0]
    return ArrayReport(
        clips=len(lengths),
        dtype=array.dtype.name,
        inner_shape=array.inner_shape,
        min_length=int(lengths.min()),
        max_length=int(lengths.max()),
        sample_rate=array.sample_rate,
        hop_length=array.hop_length,
    )


def _stream(
    use: Use, world_size: int, hearings: dict[str, Hearing] | None
) -> StreamReport | StreamFailure:
    stream = use.stream
    epoch = stream.epoch(0, world_size)
    try:
        plan = stream.plan(epoch)
    except FeederError as error:
        return StreamFailure(str(error))
    rows, longest = plan.shapes(stream.seconds)
    padded = rows * longest
    batches = [
        LargestBatch(*at, rows.item(at), padded.item(at), stream.job(epoch, plan, *at).nbytes)
        for at in plan.largest(stream.seconds)
    ]
    largest = max(batches, key=lambda batch: batch.bytes)
    if largest.bytes > MAX_BATCH_BYTES:
        return StreamFailure(
            f"{stream.config.place}: its largest batch takes {largest.bytes / 2**30:.1f} GiB, and "
            f"the limit is {MAX_BATCH_BYTES // 2**30}. Lower its batch budget or `max_seconds`."
        )
    return StreamReport(
        clips=sum(map(len, use.rows.values())),
        hours=_hours(_served_seconds(use)),
        steps=plan.steps,
        padding=max(0.0, 1 - float(stream.seconds[plan.draws.clips].sum() / padded.sum())),
        filler_rows=len(plan.draws) - plan.filler_from,
        largest_batch=largest,
        features=_features(use, hearings) if hearings else None,
    )


def _served_seconds(use: Use) -> float:
    sources = use.stream.table.corpora
    return sum(float(each.index.seconds[use.rows[each.name]].sum()) for each in sources)


def _features(use: Use, hearings: dict[str, Hearing]) -> dict[str, FeatureStats]:
    features = {}
    for name, field in audio_fields(use.stream).items():
        sums = np.sum([hearings[corpus].moments(field, use) for corpus in use.rows], axis=0)
        if sums.any():
            features[name] = FeatureStats(*mean_and_std(sums))
    return features


def _error(
    streams: dict[str, StreamReport | StreamFailure], hearings: dict[str, Hearing] | None
) -> str | None:
    # Streams that share a table file fail with the same words.
    errors = dict.fromkeys(s.error for s in streams.values() if isinstance(s, StreamFailure))
    for name, hearing in (hearings or {}).items():
        if hearing.faults and not hearing.heard.any():
            fault = hearing.faults[min(hearing.faults)]
            errors[f"No clip of `{name}` can be decoded. {fault} Restore the audio files."] = None
    return "\n".join(errors) or None


def _speakers(corpus: Corpus) -> Counter[str]:
    codes, names = corpus.index.speakers
    counts = np.bincount(codes[corpus.served], minlength=len(names)).tolist()
    return Counter({name: count for name, count in zip(names, counts, strict=True) if name})


def _spelt_alike(names: Iterable[str]) -> list[list[str]]:
    """Groups such as "Ann" and "ann.", which get an id each but are probably one person."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names):
        key = "".join(unicodedata.normalize("NFKC", name).casefold().split()).strip(".,;")
        groups.setdefault(key, []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def _histogram(seconds: NDArray[np.float64]) -> list[LengthBar]:
    """Bars of a round width. A few very long clips share the last, or they would flatten all."""
    if not len(seconds):
        return []
    most = np.percentile(seconds, 99, method="nearest")
    width = next(each for each in _BAR_SECONDS if most < each * _HISTOGRAM_BARS)
    bars = np.floor(seconds / width + 1e-9).astype(np.int64)
    counts = np.bincount(np.minimum(bars, _HISTOGRAM_BARS)).tolist()
    edges = [round(width * bar, 1) for bar in [*range(len(counts)), int(bars.max()) + 1]]
    used = range(bars.min(), len(counts))
    return [LengthBar(edges[bar], edges[bar + 1], counts[bar]) for bar in used]


def _unknown_symbols(corpora: list[Corpus]) -> list[UnknownSymbol]:
    found: dict[str, UnknownSymbol] = {}
    for corpus in corpora:
        for row, symbols in sorted(corpus.unknown_symbols.items()):
            for symbol in symbols:
                if symbol not in found:
                    found[symbol] = UnknownSymbol(symbol, 0, *corpus.index.origin(row))
                found[symbol].clips += 1
    return sorted(found.values(), key=lambda symbol: -symbol.clips)


def _hours(seconds: float) -> float:
    return float(seconds) / 3600
