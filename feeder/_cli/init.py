"""`feeder init` writes a first config for a corpus."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
    path: Annotated[str, Argument(help="A corpus: its folder, manifest, pattern or URL.")],
    segment: Annotated[
        bool, Option("--segment", help="Cut long recordings at silences, in a manifest to edit.")
    ] = False,
    format: FormatOption = None,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    audio_root: AudioRootOption = None,
    split: SplitOption = None,
) -> None:
    """Write config.toml and the symbol and speaker tables for a corpus, in the current folder."""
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
    if index.skipped:
        clips = format_count(len(index.skipped), "more clip")
        print_line(
            f"Left out: {clips}. `feeder check` on the corpus gives each one's line and cause."
        )
    for note in result.notes:
        print_line(note)
    print_line(f"Wrote {', '.join(file.name for file in result.files)}.")
    print_line("")
    print_line("Next:")
    print_line("  feeder check                      # what is served, and what is left out")
    listen = " and listen to" * index.has_audio
    print_line(f"  feeder show                       # a batch to look at{listen}")
    print_line(
        '  Loader("config.toml", "train")    # in your trainer, after `from feeder import Loader`'
    )
