import json
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option

from feeder._cli.terminal import output, plain, progress_bar
from feeder._errors import DataError, FeederError, SettingsError
from feeder._wire.limits import MAX_WORLD_SIZE

if TYPE_CHECKING:
    from feeder._corpus import Skipped
    from feeder._review.findings import Finding
    from feeder._review.report import Report, StreamReport
    from feeder._review.survey import Survey

Format = Annotated[
    str | None, Option(metavar="NAME", help="The corpus's format, where detection is wrong.")
]
Columns = Annotated[
    str | None, Option(metavar="NAME,NAME", help="Such as audio,speaker,text or text=caption.")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of manifests that are not Unicode, such as gbk.")
]
AudioRoot = Annotated[
    Path | None, Option(metavar="FOLDER", help="Where the manifest's paths start.")
]
WorldSize = Annotated[int, Option(min=1, max=MAX_WORLD_SIZE, help="The number of ranks.")]

_EXAMPLES = 10
_BAR_COLUMNS = 40


def check(
    path: Annotated[Path, Argument(help="A config, or a corpus's folder or manifest.")] = Path(
        "config.toml"
    ),
    deep: Annotated[
        bool, Option("--deep", help="Decode every clip, flag suspect ones, and measure features.")
    ] = False,
    world_size: WorldSize = 1,
    strict: Annotated[
        bool, Option("--strict", help="Fail if any clip is left out or flagged.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    with_items: Annotated[
        bool, Option("--items", help="List every clip, served or left out.")
    ] = False,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    audio_root: AudioRoot = None,
) -> None:
    """Report what a config or a corpus serves, and what it leaves out and why."""
    from feeder._review.deep import listen_to_all
    from feeder._review.report import items, make_report

    try:
        with redirect_stdout(sys.stderr):  # a user's text function may print
            survey = _survey(path, format, columns, encoding, audio_root)
            hearings = listen_to_all(survey, progress_bar) if deep else None
            report = make_report(survey, world_size, hearings)
    except (FeederError, OSError) as error:
        if as_json:
            _print_json({"error": str(error)})
        raise

    skipped = [clip for corpus in survey.corpora.values() for clip in corpus.skipped()]
    if as_json:
        result = msgspec.structs.asdict(report)
        if with_items:
            result |= {"items": list(items(survey)), "skipped": [s._asdict() for s in skipped]}
        _print_json(result)
    else:
        for item in items(survey) if with_items else ():
            say(f"{item.id}  {item.seconds:.2f} s  {item.speaker or '-'}  {item.text}".rstrip())
        for line in _describe(report, skipped, None if with_items else _EXAMPLES):
            say(line)

    sys.stdout.flush()  # or the verdict would come first where both go to one log
    if report.error:
        raise DataError(report.error)
    if strict and (skipped or report.findings):
        raise DataError(
            f"{path} has {counted(len(skipped), 'clip')} left out and "
            f"{counted(len(report.findings or ()), 'finding')}, and --strict allows none. "
            "Mend or remove those clips."
        )


def say(line: str) -> None:
    """Print one line as it is, whatever a corpus put in it and whatever the terminal encodes."""
    line = plain(line).replace("\n", "\\n")
    encoding = output.encoding
    sys.stdout.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 360:
        return f"{seconds:.1f} s"
    return f"{seconds / 3600:,.2f} hours"


def _survey(
    path: Path,
    format: str | None,
    columns: str | None,
    encoding: str | None,
    audio_root: Path | None,
) -> "Survey":
    from feeder._review.bare import corpus_settings, is_config
    from feeder._review.survey import survey_config, survey_corpus
    from feeder._stream.config import load_config

    if not is_config(path):
        settings = corpus_settings(path, format, columns, encoding, audio_root)
        return survey_corpus(settings, progress_bar)
    if not path.exists():
        raise SettingsError(
            f"There is no file {path}. Name a config or a corpus, or run `feeder init CORPUS`."
        )
    if format or columns or encoding or audio_root:
        raise SettingsError(
            "--format, --columns, --encoding and --audio-root are for a corpus without a config. "
            f"Set them under [corpora.NAME] in {path}."
        )
    return survey_config(load_config(path), progress_bar)


def _print_json(result: object) -> None:
    # ASCII, which every console and pipe carries unharmed.
    sys.stdout.write(json.dumps(msgspec.to_builtins(result)) + "\n")


def _describe(report: "Report", skipped: "list[Skipped]", most: int | None) -> Iterator[str]:
    """`most` limits each list of examples."""
    from feeder._review.report import StreamFailure, general_cause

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


def _overview(report: "Report") -> Iterator[str]:
    for name, corpus in report.corpora.items():
        size = f"{counted(corpus.clips, 'clip')}, {duration(corpus.hours * 3600)}"
        yield f'Corpus `{name}`: {corpus.path}, read as "{corpus.format}": {size}'
    yield ""
    yield f"Usable:    {counted(report.clips, 'clip')}, {duration(report.hours * 3600)}"
    if not report.clips:
        return
    speakers = f"{len(report.speakers):,}: {_shares(report.speakers)}"
    yield f"Speakers:  {speakers if report.speakers else 'none named'}"
    yield f"Rates:     {_shares({f'{rate} Hz': n for rate, n in report.sample_rates.items()})}"
    yield "Lengths:"
    tallest = max(bar.clips for bar in report.lengths)
    for bar in report.lengths:
        marks = "#" * -(-bar.clips * _BAR_COLUMNS // tallest)
        lengths = f"{bar.from_seconds:g} to {bar.to_seconds:g} s"
        yield f"  {lengths:>16} {bar.clips:>9,}  {marks}".rstrip()


def _stream(name: str, stream: "StreamReport", world_size: int) -> Iterator[str]:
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


def _flagged(finding: "Finding") -> str:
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


def _examples(lines: list[str], most: int | None, indent: str) -> Iterator[str]:
    yield from (indent + line for line in lines[:most])
    if most and len(lines) > most:
        yield f"{indent}... and {len(lines) - most:,} more; --items lists them all"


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
