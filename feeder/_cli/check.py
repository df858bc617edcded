"""`feeder check` reports which clips are served, left out or suspect."""

import sys
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option

from feeder._cli.configs import is_config, open_config
from feeder._cli.options import (
    DEFAULT_CONFIG,
    AudioRootOption,
    ColumnsOption,
    EncodingOption,
    FormatOption,
    JsonOption,
    SplitOption,
    WorldSizeOption,
)
from feeder._cli.terminal import (
    MAX_EXAMPLES,
    format_count,
    format_duration,
    print_json,
    print_line,
    progress_bar,
    reserving_stdout,
    shorten_list,
)
from feeder._core.errors import DataError, SettingsError

if TYPE_CHECKING:
    from feeder._corpus.entry import SkippedClip
    from feeder._tools.check.findings import Finding
    from feeder._tools.check.report import (
        ArrayReport,
        CheckReport,
        ColumnReport,
        StreamReport,
        TokenReport,
    )
    from feeder._tools.check.scan import ConfigScan

_BAR_COLUMNS = 40
_MAX_EXAMPLE_CHARACTERS = 50
_COLUMN_ROLES = {
    "extra": "extra column",
    "normalized_text": "normalised text",
    "text_file": "transcript file",
}


def check(
    path: Annotated[
        str,
        Argument(
            help="A config file, or a corpus: a folder, a manifest file, a file pattern or a URL."
        ),
    ] = str(DEFAULT_CONFIG),
    deep: Annotated[
        bool,
        Option(
            "--deep",
            help=(
                "Also decode every clip, flag problems such as silence, clipping and duplicates, "
                "and measure the mean and std of the features."
            ),
        ),
    ] = False,
    world_size: WorldSizeOption = 1,
    strict: Annotated[
        bool, Option("--strict", help="Exit with status 1 if any clip is left out or flagged.")
    ] = False,
    as_json: JsonOption = False,
    with_items: Annotated[
        bool, Option("--items", help="List every clip, including the clips that are left out.")
    ] = False,
    exclude_file: Annotated[
        Path | None,
        Option(
            "--write-exclude",
            metavar="FILE",
            help=(
                "Run --deep, and add the ids of the flagged clips to this file. Name the file in a "
                "stream's `exclude` setting to leave those clips out."
            ),
        ),
    ] = None,
    format: FormatOption = None,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    audio_root: AudioRootOption = None,
    split: SplitOption = None,
) -> None:
    """Check a corpus or a config, and report which clips are left out and why.

    Run this command before training, and after you change your data. It reports the clips, hours
    and speakers that it finds. For a config, it also reports the steps, the padding and the largest
    batch of each stream. No daemon has to be running.
    """
    from feeder._tools.check.deep import decode_all
    from feeder._tools.check.exclude import write_exclude
    from feeder._tools.check.report import make_report
    from feeder._tools.corpus_options import expand_user

    exclude_file = exclude_file and expand_user(exclude_file)
    added = None
    with reserving_stdout(as_json):
        if exclude_file and not exclude_file.exists():
            exclude_file.touch()  # the config may name it already
        scan = _scan(path, format, columns, encoding, audio_root, split)
        deep_scans = decode_all(scan, progress_bar) if deep or exclude_file else None
        report = make_report(scan, world_size, deep_scans)
        # If nothing can be decoded, the cause is the disk, and the clips must not be excluded.
        if exclude_file and not report.error:
            added = write_exclude(exclude_file, Path(path), scan, report.findings or ())

    if as_json:
        excluded = {"newly_excluded": added} if exclude_file else {}
        print_json(_as_json_object(scan, report, with_items) | excluded)
    else:
        _print_report(scan, report, with_items)
        if added is not None:
            print_line("")
            print_line(
                f"Added {format_count(added, 'clip')} to {exclude_file}. A stream leaves out the "
                "clips in that file if its `exclude` setting names the file."
            )

    sys.stdout.flush()  # in a log of both stdout and stderr, the error must follow the report
    if report.error:
        raise DataError(report.error)
    if strict and (scan.skipped or report.findings):
        raise DataError(
            f"{path} has {format_count(len(scan.skipped), 'clip')} left out and "
            f"{format_count(len(report.findings or ()), 'finding')}, and --strict allows none. "
            "Fix or remove those clips."
        )


def _scan(
    path: str,
    format: str | None,
    columns: str | None,
    encoding: str | None,
    audio_root: str | None,
    split: str | None,
) -> "ConfigScan":
    from feeder._tools.check.scan import scan_config, scan_corpus
    from feeder._tools.corpus_options import corpus_settings

    if not is_config(Path(path)):
        settings = corpus_settings(path, format, columns, encoding, audio_root, split)
        return scan_corpus(settings, progress_bar)
    config = open_config(Path(path))
    if format or columns or encoding or audio_root or split:
        raise SettingsError(
            "--format, --columns, --encoding, --audio-root and --split are for a corpus without a "
            f"config. Set them under [corpora.NAME] in {path}."
        )
    return scan_config(config, progress_bar)


def _as_json_object(
    scan: "ConfigScan", report: "CheckReport", with_items: bool
) -> dict[str, object]:
    from feeder._tools.check.report import clip_reports

    result = msgspec.structs.asdict(report)
    if with_items:
        result |= {
            "items": list(clip_reports(scan)),
            "skipped": [s._asdict() for s in scan.skipped],
        }
    return result


def _print_report(scan: "ConfigScan", report: "CheckReport", with_items: bool) -> None:
    from feeder._tools.check.report import clip_reports

    for clip in clip_reports(scan) if with_items else ():
        unit = report.tokens.unit if report.tokens else ""
        length = f"{clip.seconds:.2f} s" if clip.seconds else f"{clip.tokens:,} {unit}"
        print_line(f"{clip.id}  {length}  {clip.speaker or '-'}  {clip.text}".rstrip())
    for line in _report_lines(report, scan.skipped, None if with_items else MAX_EXAMPLES):
        print_line(line)


def _report_lines(
    report: "CheckReport", skipped: list["SkippedClip"], limit: int | None
) -> Iterator[str]:
    """`limit` is the most examples that each list shows."""
    from feeder._tools.check.report import FailedStreamReport, general_cause

    yield from _overview_lines(report, limit)
    if report.similar_speakers:
        yield from ("", "Speaker names that are almost the same, but get different ids")
        groups = [", ".join(map(ascii, names)) for names in report.similar_speakers]
        yield from _shortened(groups, limit, "  ")
    if report.unknown_symbols:
        yield from ("", "Unknown symbols, which are in the texts but not in the symbol table")
        lines = [
            f"{_format_symbol(each.symbol)} in {format_count(each.clips, 'clip')}, "
            f"first at {_format_place(each.file, each.line)}"
            for each in report.unknown_symbols
        ]
        yield from _shortened(lines, limit and 5 * limit, "  ")
        yield "  Fix the texts, or convert them with a `text_function`, for example to lower case."
        yield "  Or append the symbols to the table, unless it belongs to a pretrained model."

    yield from ("", f"Left out: {format_count(len(skipped), 'clip') if skipped else 'nothing'}")
    yield from _grouped_lines(
        ((general_cause(s.cause), f"{_format_place(s.file, s.line)}: {s.cause}") for s in skipped),
        limit,
    )
    if (findings := report.findings) is not None:
        yield from (
            "",
            f"Possible problems in clips that are still used: {len(findings) or 'none'}",
        )
        yield from _grouped_lines(((each.kind, _format_finding(each)) for each in findings), limit)
    for name, stream in report.streams.items():
        yield ""
        if isinstance(stream, FailedStreamReport):
            yield f"Stream `{name}` cannot be served"
        else:
            yield from _stream_lines(name, stream, report.world_size)
        for cause, count in report.not_chosen.get(name, {}).items():
            yield f"  Not selected: {format_count(count, 'clip')} {cause}"
    yield from (f"Warning: {warning}" for warning in report.warnings)


def _overview_lines(report: "CheckReport", limit: int | None) -> Iterator[str]:
    from feeder._tools.corpus_options import unread_files_note

    for name, corpus in report.corpora.items():
        size = _format_size(corpus.clips, corpus.hours, corpus.tokens)
        path = corpus.manifest or corpus.path
        yield f'Corpus `{name}`: {path}, read as "{corpus.format}": {size}'
        if corpus.passed_over:
            yield f"  {unread_files_note(corpus.passed_over)}"
        yield from column_lines(corpus.columns)
        for key, array in corpus.arrays.items():
            yield f"  Array `{key}`: {_format_array(array, corpus.clips)}"
        problems = [f"{_format_place(x.file, x.line)}: {x.cause}" for x in corpus.array_problems]
        yield from _shortened(problems, limit, "    ")
        if not corpus.has_audio:
            yield f"  It has no audio{', and states no timing' * corpus.nominal_lengths}."
    yield ""
    yield f"Usable:    {_format_size(report.clips, report.hours, report.tokens)}"
    if not report.clips:
        return
    speakers = f"{len(report.speakers):,}: {_format_clip_counts(report.speakers)}"
    yield f"Speakers:  {speakers if report.speakers else 'none named'}"
    rates = _format_clip_counts(
        {f"{rate} Hz": clips for rate, clips in report.sample_rates.items()}
    )
    yield f"Rates:     {rates or 'none stated'}"
    yield "Lengths:"
    unit = report.tokens.unit if report.tokens else ""
    bars = {f"{x.from_seconds:g} to {x.to_seconds:g} s": x.clips for x in report.lengths}
    bars |= {f"{x.from_tokens:,} to {x.to_tokens:,} {unit}": x.clips for x in report.token_lengths}
    tallest, width = max(bars.values()), max(16, *map(len, bars))
    for lengths, clips in bars.items():
        hashes = "#" * -(-clips * _BAR_COLUMNS // tallest)
        yield f"  {lengths:>{width}} {clips:>9,}  {hashes}".rstrip()


def column_lines(columns: dict[str, "ColumnReport"]) -> Iterator[str]:
    rows = [("Column", "Read as", "Example")] if columns else []
    for name, column in columns.items():
        role = _COLUMN_ROLES.get(column.read_as, column.read_as)
        example = " ".join((column.example or "").split())[:_MAX_EXAMPLE_CHARACTERS]
        rows.append((name, f"{role} ({column.unit})" if column.unit else role, example))
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _format_size(clips: int, hours: float, tokens: "TokenReport | None") -> str:
    sizes = [format_count(clips, "clip")]
    if hours or not tokens:
        sizes.append(format_duration(hours * 3600))
    if tokens:
        sizes.append(f"{tokens.count:,} {tokens.unit} in `{tokens.counted_in}`")
    return ", ".join(sizes)


def _format_array(array: "ArrayReport", clips: int) -> str:
    lengths = " to ".join(map(str, sorted({array.min_length, array.max_length})))
    text = f"{array.dtype} [{', '.join([*map(str, array.inner_shape), lengths])}]"
    if array.sample_rate:
        hop = "" if array.hop_length == 1 else f", hop {array.hop_length}"
        text += f"{hop} at {array.sample_rate} Hz"
    return text if array.clips == clips else f"{text}, in only {format_count(array.clips, 'clip')}"


def _stream_lines(name: str, stream: "StreamReport", world_size: int) -> Iterator[str]:
    batch = stream.largest_batch
    yield f"Stream `{name}`: {_format_size(stream.clips, stream.hours, stream.tokens)}"
    padding = f"with {stream.padding:.1%} padding"
    if stream.fill is not None:
        padding = f"in packed rows that are {stream.fill:.1%} full"
    yield (
        f"  {format_count(stream.steps, 'step')} per epoch on {format_count(world_size, 'rank')}, "
        f"{padding}"
    )
    if stream.filler_rows:
        filler = format_count(stream.filler_rows, "row" if stream.fill is None else "example")
        yield f"  {filler} repeated as filler, so that every rank has a batch"
    size = f"{batch.padded_seconds:,.1f} s"
    if stream.tokens:
        size = f"{batch.padded_tokens:,} {stream.tokens.unit}"
    yield (
        f"  Largest batch: {format_count(batch.rows, 'row')}, "
        f"{size} padded, "
        f"{batch.bytes / 2**20:,.1f} MB (step {batch.step}, rank {batch.rank})"
    )
    for field, feature in (stream.features or {}).items():
        yield f"  `{field}`: mean = {feature.mean:.6g}, std = {feature.std:.6g}"


def _format_finding(finding: "Finding") -> str:
    location = _format_place(finding.file, finding.line)
    is_named = Path(location).as_posix().endswith(finding.id)
    return (
        f"{location}: {finding.cause}" if is_named else f"{location}: {finding.id}: {finding.cause}"
    )


def _grouped_lines(entries: Iterable[tuple[str, str]], limit: int | None) -> Iterator[str]:
    """Groups (heading, line) pairs under their headings, with the largest group first."""
    groups: dict[str, list[str]] = {}
    for heading, line in entries:
        groups.setdefault(heading, []).append(line)
    for heading, lines in sorted(groups.items(), key=lambda group: -len(group[1])):
        yield f"  {heading} ({len(lines):,})"
        yield from _shortened(lines, limit, "    ")


def _shortened(lines: list[str], limit: int | None, indent: str) -> list[str]:
    return shorten_list(lines, limit, indent, "; --items lists them all")


def _format_clip_counts(clips: dict[str, int]) -> str:
    parts = [f"{name} ({format_count(count, 'clip')})" for name, count in clips.items()]
    return ", ".join(parts if len(parts) <= 6 else [*parts[:3], "...", parts[-1]])


def _format_symbol(symbol: str) -> str:
    """Adds the code point, since look-alikes and invisible marks are the usual cause."""
    if len(symbol) != 1:
        return repr(symbol)
    return f"{symbol!r} (U+{ord(symbol):04X} {unicodedata.name(symbol, 'unnamed').lower()})"


def _format_place(file: str, line: int) -> str:
    return f"{file}:{line}" if line else file
