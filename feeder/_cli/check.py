import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option

from feeder._cli.configs import is_config, open_config
from feeder._cli.options import CONFIG, AsJson, AudioRoot, Columns, Encoding, Format, WorldSize
from feeder._cli.terminal import EXAMPLES, counted, progress_bar, say, say_json, working
from feeder._core.errors import DataError, SettingsError

if TYPE_CHECKING:
    from feeder._tools.check.report import Report
    from feeder._tools.check.usage import Survey


def check(
    path: Annotated[Path, Argument(help="A config, or a corpus's folder or manifest.")] = CONFIG,
    deep: Annotated[
        bool, Option("--deep", help="Decode every clip, flag suspect ones, and measure features.")
    ] = False,
    world_size: WorldSize = 1,
    strict: Annotated[
        bool, Option("--strict", help="Fail if any clip is left out or flagged.")
    ] = False,
    as_json: AsJson = False,
    with_items: Annotated[
        bool, Option("--items", help="List every clip, served or left out.")
    ] = False,
    exclude_file: Annotated[
        Path | None,
        Option(
            "--write-exclude",
            metavar="FILE",
            help="Check deeply, and add the flagged clips' ids to this file.",
        ),
    ] = None,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    audio_root: AudioRoot = None,
) -> None:
    """Report what a config or a corpus serves, and what it leaves out and why."""
    from feeder._tools.check.deep import listen_to_all
    from feeder._tools.check.findings import write_exclude
    from feeder._tools.check.report import make_report
    from feeder._tools.corpus_options import expanded

    exclude_file = exclude_file and expanded(exclude_file)
    added = None
    with working(as_json):
        if exclude_file and not exclude_file.exists():
            exclude_file.touch()  # the config may name it already
        survey = _survey(path, format, columns, encoding, audio_root)
        hearings = listen_to_all(survey, progress_bar) if deep or exclude_file else None
        report = make_report(survey, world_size, hearings)
        # Where nothing can be decoded, the disk is at fault and not the clips.
        if exclude_file and not report.error:
            added = write_exclude(exclude_file, path, survey, report.findings or ())

    if as_json:
        excluded = {"newly_excluded": added} if exclude_file else {}
        say_json(_as_object(survey, report, with_items) | excluded)
    else:
        _say_report(survey, report, with_items)
        if added is not None:
            say("")
            say(
                f"Added {counted(added, 'clip')} to {exclude_file}. Streams that name it in "
                "`exclude` do without them."
            )

    sys.stdout.flush()  # or the verdict would come first where both go to one log
    if report.error:
        raise DataError(report.error)
    if strict and (survey.skipped or report.findings):
        raise DataError(
            f"{path} has {counted(len(survey.skipped), 'clip')} left out and "
            f"{counted(len(report.findings or ()), 'finding')}, and --strict allows none. "
            "Mend or remove those clips."
        )


def _survey(
    path: Path,
    format: str | None,
    columns: str | None,
    encoding: str | None,
    audio_root: Path | None,
) -> "Survey":
    from feeder._tools.check.usage import survey_config, survey_corpus
    from feeder._tools.corpus_options import corpus_settings

    if not is_config(path):
        settings = corpus_settings(path, format, columns, encoding, audio_root)
        return survey_corpus(settings, progress_bar)
    config = open_config(path)
    if format or columns or encoding or audio_root:
        raise SettingsError(
            "--format, --columns, --encoding and --audio-root are for a corpus without a config. "
            f"Set them under [corpora.NAME] in {path}."
        )
    return survey_config(config, progress_bar)


def _as_object(survey: "Survey", report: "Report", with_items: bool) -> dict[str, object]:
    from feeder._tools.check.report import items

    result = msgspec.structs.asdict(report)
    if with_items:
        result |= {"items": list(items(survey)), "skipped": [s._asdict() for s in survey.skipped]}
    return result


def _say_report(survey: "Survey", report: "Report", with_items: bool) -> None:
    from feeder._cli.check_text import describe
    from feeder._tools.check.report import items

    for item in items(survey) if with_items else ():
        say(f"{item.id}  {item.seconds:.2f} s  {item.speaker or '-'}  {item.text}".rstrip())
    for line in describe(report, survey.skipped, None if with_items else EXAMPLES):
        say(line)
