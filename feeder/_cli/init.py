"""`feeder init` writes a first config for a corpus."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from feeder._cli.check import column_lines
from feeder._cli.configs import is_config
from feeder._cli.options import (
    AudioRootOption,
    ColumnsOption,
    EncodingOption,
    FormatOption,
    SplitOption,
)
from feeder._cli.terminal import format_count, format_duration, print_line, progress_bar
from feeder._core.errors import SettingsError


def init(
    path: Annotated[
        str, Argument(help="The corpus: a folder, a manifest file, a file pattern or a URL.")
    ],
    segment: Annotated[
        bool,
        Option(
            "--segment",
            help=(
                "Split long recordings at silences, and list the segments in segments.jsonl. The "
                "audio files are not changed."
            ),
        ),
    ] = False,
    format: FormatOption = None,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    audio_root: AudioRootOption = None,
    split: SplitOption = None,
) -> None:
    """Write a first config.toml for a corpus.

    Use this command to start with your own data. It reads the corpus and detects its format. Then
    it writes config.toml, a symbol table and a speaker table into the current folder. It never
    overwrites a file. Run `feeder check` next.
    """
    from feeder._tools.check.report import column_reports
    from feeder._tools.corpus_options import corpus_settings, expand_user
    from feeder._tools.init.project import init_project
    from feeder._tools.lengths import corpus_tokens

    if is_config(Path(path)):
        raise SettingsError(
            f"{path} is a config. Give `feeder init` a corpus's folder or manifest."
        )
    settings = corpus_settings(path, format, columns, encoding, audio_root, split)
    relative = not expand_user(Path(path)).is_absolute()
    result = init_project(settings, Path.cwd(), segment, relative, progress_bar)

    index = result.index
    size = format_duration(float(index.seconds.sum()))
    if index.has_nominal_lengths and (tokens := corpus_tokens(index)):
        size = f"{tokens.values.sum():,} {tokens.unit}"
    named = sum(map(bool, index.speakers.names))
    speakers = format_count(named, "speaker") if named else "no speaker names"
    print_line(
        f'Read {index.manifest or path} as "{index.format}": {format_count(len(index), "clip")}, '
        f"{size}, {speakers}."
    )
    for line in column_lines(column_reports(index)):
        print_line(line)
    if index.skipped:
        clips = format_count(len(index.skipped), "more clip")
        print_line(
            f"Left out: {clips}. Run `feeder check` on the corpus to see the line and the cause "
            "for each clip."
        )
    for note in result.notes:
        print_line(note)
    print_line(f"Wrote {', '.join(file.name for file in result.files)}.")
    print_line("")
    print_line("Next:")
    print_line("  feeder check                      # see which clips are used or left out")
    listen = " and listen to" * index.has_audio
    print_line(f"  feeder show                       # look at{listen} one batch")
    print_line(
        '  Loader("config.toml", "train")    # in your trainer, after `from feeder import Loader`'
    )
