"""Summarises a scan as the report of `feeder check`.

The field names of these structs are the keys of `feeder check --json`, and must never change.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct, convert
from numpy.typing import NDArray

from feeder._core.arrays import Doubles, Ints
from feeder._core.errors import FeederError
from feeder._corpus.entry import ColumnUse
from feeder._corpus.index.array_reader import ArrayReader
from feeder._corpus.index.index import CorpusIndex
from feeder._sampling.plan import EpochPlan
from feeder._stream.stream import Stream
from feeder._tools.check.deep import DeepScan, mean_and_std, measured_features
from feeder._tools.check.findings import Finding, find_problems
from feeder._tools.check.scan import CheckedCorpus, CheckedStream, ConfigScan
from feeder._tools.lengths import (
    TokenCounts,
    common_unit,
    known_seconds,
    stream_seconds,
    stream_tokens,
)
from feeder._wire.limits import MAX_BATCH_BYTES

_Number = TypeVar("_Number", int, float)

_HISTOGRAM_BINS = 12
_BIN_WIDTHS_SECONDS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 300, 600, 1800, 3600, 7200, 14400)
_BIN_WIDTHS_TOKENS = [each * 10**power for power in range(10) for each in (1, 2, 5)]


class TokenReport(Struct):
    """A number of tokens, frames or characters, and the array or field that it is counted in."""

    count: int
    unit: str
    counted_in: str


class ArrayProblem(Struct):
    """A clip with audio that lacks an array, because its values are unusable."""

    file: str
    line: int
    cause: str


class ArrayReport(Struct):
    """The type, shape and timing of one of a corpus's stored arrays, as `feeder check` reports."""

    clips: int
    dtype: str
    inner_shape: tuple[int, ...]
    min_length: int
    max_length: int
    sample_rate: int | None
    hop_length: int | None


class ColumnReport(Struct):
    """How one column of a manifest was read, with a cell from the first rows."""

    read_as: str
    unit: str | None
    example: str | None


class CorpusReport(Struct):
    """The format and size of one corpus before any filtering, as `feeder check` reports them."""

    path: str
    format: str
    clips: int
    hours: float
    manifest: str | None
    passed_over: list[str]  # text files that were not read as transcripts
    has_audio: bool
    nominal_lengths: bool
    arrays: dict[str, ArrayReport]
    tokens: TokenReport | None
    array_problems: list[ArrayProblem]
    columns: dict[str, ColumnReport]


class HistogramBin(Struct):
    """One bin of the histogram of clip lengths."""

    from_seconds: float
    to_seconds: float
    clips: int


class TokenBin(Struct):
    """One bin of the histogram of the lengths of clips that have no timing."""

    from_tokens: int
    to_tokens: int
    clips: int


class UnknownSymbol(Struct):
    """A symbol that transcripts use but the symbol table lacks, and where it first occurs."""

    symbol: str
    clips: int
    file: str
    line: int


class LargestBatch(Struct):
    """The position and size of the batch that takes the most bytes in a stream's first epoch."""

    step: int
    rank: int
    rows: int
    padded_seconds: float
    bytes: int
    padded_tokens: int | None


class FeatureStats(Struct):
    """The mean and standard deviation of one field's values over a stream, without padding."""

    mean: float
    std: float


class StreamReport(Struct):
    """The size, steps and padding of one stream's first epoch, as `feeder check` reports."""

    clips: int
    hours: float
    steps: int
    padding: float
    filler_rows: int
    largest_batch: LargestBatch
    features: dict[str, FeatureStats] | None
    tokens: TokenReport | None
    fill: float | None  # of packed rows


class FailedStreamReport(Struct):
    """The entry in the report of `feeder check` for a stream that cannot be served."""

    error: str


class ClipReport(Struct, omit_defaults=True):
    """One served clip, as `feeder check --items` lists it."""

    id: str
    path: str
    text: str
    speaker: str | None
    seconds: float | None
    tokens: int | None = None


class CheckReport(Struct):
    """The whole report of `feeder check`. docs/reference/commands.md explains each key."""

    error: str | None
    corpora: dict[str, CorpusReport]
    clips: int
    hours: float
    speakers: dict[str, int]
    similar_speakers: list[list[str]]
    sample_rates: dict[str, int]
    lengths: list[HistogramBin]
    unknown_symbols: list[UnknownSymbol]
    left_out: dict[str, int]
    world_size: int
    streams: dict[str, StreamReport | FailedStreamReport]
    findings: list[Finding] | None
    not_chosen: dict[str, dict[str, int]]
    warnings: list[str]
    tokens: TokenReport | None
    token_lengths: list[TokenBin]


def make_report(
    scan: ConfigScan, world_size: int, deep_scans: dict[str, DeepScan] | None
) -> CheckReport:
    corpora = list(scan.corpora.values())
    seconds = np.concatenate([corpus.seconds[corpus.served] for corpus in corpora])
    untimed = [
        each.tokens._replace(values=each.tokens.values[each.served])
        for each in corpora
        if each.tokens and each.index.has_nominal_lengths
    ]
    tokens = np.concatenate([np.zeros(0, np.int64), *(each.values for each in untimed)])
    names = ", ".join(dict.fromkeys(each.name for each in untimed))
    rates = np.concatenate(
        [
            each.index.sample_rates[each.served & (not each.index.has_nominal_lengths)]
            for each in corpora
        ]
    )
    streams = {
        name: FailedStreamReport(checked)
        if isinstance(checked, str)
        else _stream_report(checked, world_size, deep_scans)
        for name, checked in scan.streams.items()
    }
    causes = Counter(general_cause(clip.cause) for clip in scan.skipped)
    speakers = sum(map(_clips_per_speaker, corpora), Counter[str]())
    filter_results = {
        name: checked.stream.filter_result for name, checked in scan.served_streams.items()
    }
    return CheckReport(
        error=_error_message(streams, deep_scans),
        corpora={each.name: _corpus_report(each) for each in corpora},
        clips=len(seconds),
        hours=_hours(seconds.sum()),
        speakers=dict(speakers.most_common()),
        similar_speakers=_similar_names(speakers),
        sample_rates={str(rate): count for rate, count in Counter(rates.tolist()).most_common()},
        lengths=[HistogramBin(*x) for x in _histogram(seconds[seconds > 0], _BIN_WIDTHS_SECONDS)],
        tokens=TokenReport(int(tokens.sum()), common_unit(untimed), names) if untimed else None,
        token_lengths=[TokenBin(*each) for each in _histogram(tokens, _BIN_WIDTHS_TOKENS)],
        unknown_symbols=_unknown_symbols(corpora),
        left_out=dict(causes.most_common()),
        world_size=world_size,
        streams=streams,
        findings=find_problems(scan, deep_scans) if deep_scans else None,
        not_chosen={
            name: {cause: len(clips) for cause, clips in filter_result.not_chosen.items()}
            for name, filter_result in filter_results.items()
            if filter_result.not_chosen
        },
        warnings=list(dict.fromkeys(w for each in filter_results.values() for w in each.warnings)),
    )


def clip_reports(scan: ConfigScan) -> Iterator[ClipReport]:
    for corpus, row in scan.served_clips():
        index = corpus.index
        speaker = index.speakers.name_of(row) or None
        seconds = corpus.seconds.item(row) or None
        tokens = corpus.tokens.values.item(row) if corpus.tokens else None
        yield ClipReport(
            index.ids[row], index.path(row), index.texts[row], speaker, seconds, tokens
        )


def general_cause(cause: str) -> str:
    """Removes the details of one clip from a cause, so that similar causes count together."""
    general = re.sub(r" \(.*", "", cause.partition(": ")[0])
    return re.sub(r'"[^"]*"|(?<= )-?\d[\d.,]*\b(?!-[a-z])', "...", general)


def _corpus_report(corpus: CheckedCorpus) -> CorpusReport:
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
        arrays={name: _array_report(array) for name, array in index.arrays.items()},
        tokens=_token_report(corpus.tokens),
        array_problems=[ArrayProblem(*each) for each in index.metadata.get("array_problems", ())],
        columns=column_reports(index),
    )


def column_reports(index: CorpusIndex) -> dict[str, ColumnReport]:
    """In formats whose columns have fixed meanings, only the extra columns are reported."""
    uses = convert(index.metadata.get("columns", {}), dict[str, ColumnUse])
    uses = uses or {name: ColumnUse("extra", example=x[0]) for name, x in index.extras.items()}
    return {
        name: ColumnReport(
            "array" if name in index.arrays else use.role, use.unit or None, use.example or None
        )
        for name, use in uses.items()
    }


def _token_report(
    tokens: TokenCounts | None, rows: Ints | slice = slice(None)
) -> TokenReport | None:
    return tokens and TokenReport(int(tokens.values[rows].sum()), tokens.unit, tokens.name)


def _array_report(array: ArrayReader) -> ArrayReport:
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


def _stream_report(
    checked: CheckedStream, world_size: int, deep_scans: dict[str, DeepScan] | None
) -> StreamReport | FailedStreamReport:
    stream = checked.stream
    epoch = stream.epoch(0, world_size)
    try:
        plan = stream.plan(epoch)
    except FeederError as error:
        return FailedStreamReport(str(error))
    tokens, is_packed = stream_tokens(stream), stream.builder.packer is not None
    # `taken` includes what a field's own settings pad, as `pad_multiple` does.
    real = taken = stream.seconds
    if tokens:
        real = tokens.values.astype(np.float64)
        taken = stream.lengths if stream.filter_result.budget_lengths else real
    rows, longest = plan.shapes(taken)
    padded = rows * longest
    padded_seconds = 0.0 * rows if is_packed else rows * plan.shapes(stream_seconds(stream))[1]
    widths = longest if is_packed else _served_widths(stream, plan, real, longest)
    padding = max(0.0, 1 - float(real[plan.draws.clips].sum() / (rows * widths).sum()))
    batches = [
        LargestBatch(
            *at,
            rows.item(at),
            padded_seconds.item(at),
            stream.job(epoch, plan, *at).nbytes,
            round(padded.item(at)) if tokens else None,
        )
        for at in plan.largest(taken)
    ]
    largest = max(batches, key=lambda batch: batch.bytes)
    if largest.bytes > MAX_BATCH_BYTES:
        return FailedStreamReport(
            f"{stream.config.place}: its largest batch takes {largest.bytes / 2**30:.1f} GiB, and "
            f"the limit is {MAX_BATCH_BYTES // 2**30}. Make the batches smaller, or lower "
            "`max_seconds`."
        )
    fits = ~np.isin(stream.filter_result.clips, stream.too_long(epoch.layout))
    return StreamReport(
        clips=sum(map(len, checked.rows.values())),
        hours=_hours(_served_seconds(checked)),
        steps=plan.steps,
        padding=padding,
        filler_rows=len(plan.draws) - plan.first_filler,
        largest_batch=largest,
        features=_feature_stats(checked, deep_scans) if deep_scans else None,
        tokens=_token_report(tokens, np.flatnonzero(fits)),
        fill=1 - padding if is_packed else None,
    )


def _served_widths(stream: Stream, plan: EpochPlan, real: Doubles, planned: Doubles) -> Doubles:
    """A batch is planned for the longest related clips, but is padded to those that it draws."""
    field = stream.builder.padded.get(stream.config.sampling.budget_field or "")
    if field is None or "related" not in field.feature.dependencies:
        return planned
    return plan.shapes(field.padding.width(real.astype(np.int64)).astype(np.float64))[1]


def _served_seconds(checked: CheckedStream) -> float:
    corpora = checked.stream.table.corpora
    return sum(float(known_seconds(each.index)[checked.rows[each.name]].sum()) for each in corpora)


def _feature_stats(
    checked: CheckedStream, deep_scans: dict[str, DeepScan]
) -> dict[str, FeatureStats]:
    stats = {}
    for name, feature in measured_features(checked.stream).items():
        moments = np.sum(
            [deep_scans[corpus].moments(feature, checked) for corpus in checked.rows], axis=0
        )
        if moments.any():
            stats[name] = FeatureStats(*mean_and_std(moments))
    return stats


def _error_message(
    streams: dict[str, StreamReport | FailedStreamReport], deep_scans: dict[str, DeepScan] | None
) -> str | None:
    # Streams that share a table file fail with the same message.
    errors = dict.fromkeys(s.error for s in streams.values() if isinstance(s, FailedStreamReport))
    for name, deep in (deep_scans or {}).items():
        if deep.errors and not deep.decoded.any():
            error = deep.errors[min(deep.errors)]
            errors[f"No clip of `{name}` can be decoded. {error} Restore the audio files."] = None
    return "\n".join(errors) or None


def _clips_per_speaker(corpus: CheckedCorpus) -> Counter[str]:
    codes, names = corpus.index.speakers
    counts = np.bincount(codes[corpus.served], minlength=len(names)).tolist()
    return Counter({name: count for name, count in zip(names, counts, strict=True) if name})


def _similar_names(names: Iterable[str]) -> list[list[str]]:
    """Groups names such as "Ann" and "ann.", which get an id each but are probably one person."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names):
        key = "".join(unicodedata.normalize("NFKC", name).casefold().split()).strip(".,;")
        groups.setdefault(key, []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def _histogram(
    lengths: NDArray[Any], widths: Sequence[_Number]
) -> list[tuple[_Number, _Number, int]]:
    """Bins have a round width. Outliers share the last bin, so that the others stay narrow."""
    if not len(lengths):
        return []
    percentile_99 = np.percentile(lengths, 99, method="nearest")
    width = next(each for each in widths if percentile_99 < each * _HISTOGRAM_BINS)
    bins = np.floor(lengths / width + 1e-9).astype(np.int64)
    counts: list[int] = np.bincount(np.minimum(bins, _HISTOGRAM_BINS)).tolist()
    edges = [round(width * number, 1) for number in [*range(len(counts)), int(bins.max()) + 1]]
    used = range(bins.min(), len(counts))
    return [(edges[number], edges[number + 1], counts[number]) for number in used]


def _unknown_symbols(corpora: list[CheckedCorpus]) -> list[UnknownSymbol]:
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
