import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option

from feeder._cli.options import AudioRoot, Columns, Encoding, Format, WorldSize
from feeder._cli.terminal import counted, progress_bar, say
from feeder._errors import DataError, FeederError, SettingsError

if TYPE_CHECKING:
    from feeder._review.survey import Survey

_EXAMPLES = 10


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
    from feeder._cli.check_exclude import write_exclude
    from feeder._cli.check_text import describe
    from feeder._review.bare import expanded
    from feeder._review.deep import listen_to_all
    from feeder._review.report import items, make_report

    exclude_file = exclude_file and expanded(exclude_file)
    added = None
    try:
        if exclude_file and not exclude_file.exists():
            exclude_file.touch()  # the config may name it already
        with redirect_stdout(sys.stderr):  # a user's text function may print
            survey = _survey(path, format, columns, encoding, audio_root)
            hearings = listen_to_all(survey, progress_bar) if deep or exclude_file else None
            report = make_report(survey, world_size, hearings)
        # Where nothing can be decoded, the disk is at fault and not the clips.
        if exclude_file and not report.error:
            added = write_exclude(exclude_file, path, survey, report.findings or ())
    except (FeederError, OSError) as error:
        if as_json:
            _print_json({"error": str(error)})
        raise

    skipped = [clip for corpus in survey.corpora.values() for clip in corpus.skipped()]
    memberships = {name: use.stream.membership for name, use in survey.uses.items()}
    not_chosen = {
        name: {cause: len(clips) for cause, clips in membership.not_chosen.items()}
        for name, membership in memberships.items()
        if membership.not_chosen
    }
    warnings = list(dict.fromkeys(w for each in memberships.values() for w in each.warnings))
    if as_json:
        result = msgspec.structs.asdict(report)
        result |= {"not_chosen": not_chosen, "warnings": warnings}
        if exclude_file:
            result |= {"newly_excluded": added}
        if with_items:
            result |= {"items": list(items(survey)), "skipped": [s._asdict() for s in skipped]}
        _print_json(result)
    else:
        for item in items(survey) if with_items else ():
            say(f"{item.id}  {item.seconds:.2f} s  {item.speaker or '-'}  {item.text}".rstrip())
        for line in describe(report, skipped, not_chosen, None if with_items else _EXAMPLES):
            say(line)
        for warning in warnings:
            say(f"Warning: {warning}")
        if added is not None:
            say("")
            say(
                f"Added {counted(added, 'clip')} to {exclude_file}. Streams that name it in "
                "`exclude` do without them."
            )

    sys.stdout.flush()  # or the verdict would come first where both go to one log
    if report.error:
        raise DataError(report.error)
    if strict and (skipped or report.findings):
        raise DataError(
            f"{path} has {counted(len(skipped), 'clip')} left out and "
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
