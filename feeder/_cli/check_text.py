"""The report of `feeder check`, as lines to read."""

import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from feeder._cli.terminal import counted, duration, examples
from feeder._corpus.entry import SkippedClip
from feeder._tools.check.findings import Finding
from feeder._tools.check.report import (
    ArrayReport,
    Report,
    StreamFailure,
    StreamReport,
    general_cause,
)
from feeder._tools.corpus_options import NOMINAL_NOTE, passed_over_note

_BAR_COLUMNS = 40


def describe(report: Report, skipped: list[SkippedClip], most: int | None) -> Iterator[str]:
    """`most` limits each list of examples."""
    yield from _overview(report)
    if report.similar_speakers:
        yield from ("", "Speakers that are spelt almost alike, and get an id each")
        groups = [", ".join(map(ascii, names)) for names in report.similar_speakers]
        yield from _examples(groups, most, "  ")
    if report.unknown_symbols:
        yield from ("", "Unknown symbols: append them to the symbol table, or mend the text")
        lines = [
            f"{_spelt(each.symbol)} in {counted(each.clips, 'clip')}, "
            f"first at {_place(each.file, each.line)}"
            for each in report.unknown_symbols
        ]
        yield from _examples(lines, most and 5 * most, "  ")

    yield from ("", f"Left out: {counted(len(skipped), 'clip') if skipped else 'nothing'}")
    yield from _grouped(
        ((general_cause(s.cause), f"{_place(s.file, s.line)}: {s.cause}") for s in skipped), most
    )
    if (found := report.findings) is not None:
        yield from ("", f"Flagged, but still served: {len(found) or 'nothing'}")
        yield from _grouped(((each.kind, _flagged(each)) for each in found), most)
    for name, stream in report.streams.items():
        yield ""
        if isinstance(stream, StreamFailure):
            yield f"Stream `{name}` cannot be served"
        else:
            yield from _stream(name, stream, report.world_size)
        for cause, count in report.not_chosen.get(name, {}).items():
            yield f"  Not asked for: {counted(count, 'clip')} {cause}"
    yield from (f"Warning: {warning}" for warning in report.warnings)


def _overview(report: Report) -> Iterator[str]:
    for name, corpus in report.corpora.items():
        size = f"{counted(corpus.clips, 'clip')}, {duration(corpus.hours * 3600)}"
        path = corpus.manifest or corpus.path
        yield f'Corpus `{name}`: {path}, read as "{corpus.format}": {size}'
        if corpus.passed_over:
            yield f"  {passed_over_note(corpus.passed_over)}"
        for key, array in corpus.arrays.items():
            yield f"  Array `{key}`: {_array(array, corpus.clips)}"
        if not corpus.has_audio:
            yield f"  {NOMINAL_NOTE if corpus.nominal_lengths else 'It has no audio.'}"
    yield ""
    yield f"Usable:    {counted(report.clips, 'clip')}, {duration(report.hours * 3600)}"
    if not report.clips:
        return
    speakers = f"{len(report.speakers):,}: {_shares(report.speakers)}"
    yield f"Speakers:  {speakers if report.speakers else 'none named'}"
    rates = _shares({f"{rate} Hz": clips for rate, clips in report.sample_rates.items()})
    yield f"Rates:     {rates or 'none stated'}"
    yield "Lengths:"
    tallest = max(bar.clips for bar in report.lengths)
    for bar in report.lengths:
        marks = "#" * -(-bar.clips * _BAR_COLUMNS // tallest)
        lengths = f"{bar.from_seconds:g} to {bar.to_seconds:g} s"
        yield f"  {lengths:>16} {bar.clips:>9,}  {marks}".rstrip()


def _array(array: ArrayReport, clips: int) -> str:
    lengths = " to ".join(map(str, sorted({array.min_length, array.max_length})))
    words = f"{array.dtype} [{', '.join([*map(str, array.inner_shape), lengths])}]"
    if array.sample_rate:
        hop = "" if array.hop_length == 1 else f", hop {array.hop_length}"
        words += f"{hop} at {array.sample_rate} Hz"
    return words if array.clips == clips else f"{words}, in only {counted(array.clips, 'clip')}"


def _stream(name: str, stream: StreamReport, world_size: int) -> Iterator[str]:
    batch = stream.largest_batch
    yield f"Stream `{name}`: {counted(stream.clips, 'clip')}, {duration(stream.hours * 3600)}"
    yield (
        f"  {counted(stream.steps, 'step')} an epoch on {counted(world_size, 'rank')}, "
        f"with {stream.padding:.1%} padding"
    )
    if stream.filler_rows:
        yield f"  {counted(stream.filler_rows, 'row')} of filler, so that every rank has a batch"
    yield (
        f"  Largest batch: {counted(batch.rows, 'row')}, {batch.padded_seconds:,.1f} s padded, "
        f"{batch.bytes / 2**20:,.1f} MB (step {batch.step}, rank {batch.rank})"
    )
    for field, feature in (stream.features or {}).items():
        yield f"  `{field}`: mean = {feature.mean:.6g}, std = {feature.std:.6g}"


def _flagged(finding: Finding) -> str:
    place = _place(finding.file, finding.line)
    is_named = Path(place).as_posix().endswith(finding.id)
    return f"{place}: {finding.cause}" if is_named else f"{place}: {finding.id}: {finding.cause}"


def _grouped(entries: Iterable[tuple[str, str]], most: int | None) -> Iterator[str]:
    groups: dict[str, list[str]] = {}
    for heading, line in entries:
        groups.setdefault(heading, []).append(line)
    for heading, lines in sorted(groups.items(), key=lambda group: -len(group[1])):
        yield f"  {heading} ({len(lines):,})"
        yield from _examples(lines, most, "    ")


def _examples(lines: list[str], most: int | None, indent: str) -> list[str]:
    return examples(lines, most, indent, "; --items lists them all")


def _shares(clips: dict[str, int]) -> str:
    shares = [f"{name} ({counted(count, 'clip')})" for name, count in clips.items()]
    return ", ".join(shares if len(shares) <= 6 else [*shares[:3], "...", shares[-1]])


def _spelt(symbol: str) -> str:
    """With its code point, since look-alikes and invisible marks are the usual cause."""
    if len(symbol) != 1:
        return repr(symbol)
    return f"{symbol!r} (U+{ord(symbol):04X} {unicodedata.name(symbol, 'unnamed').lower()})"


def _place(file: str, line: int) -> str:
    return f"{file}:{line}" if line else file
