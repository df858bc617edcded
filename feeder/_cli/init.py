from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from feeder._cli.configs import is_config
from feeder._cli.options import AudioRoot, Columns, Encoding, Format
from feeder._cli.terminal import counted, duration, progress_bar, say
from feeder._core.errors import SettingsError


def init(
    path: Annotated[Path, Argument(help="A corpus: its folder, or its manifest.")],
    segment: Annotated[
        bool, Option("--segment", help="Cut long recordings at silences, in a manifest to edit.")
    ] = False,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    audio_root: AudioRoot = None,
) -> None:
    """Write config.toml and the symbol and speaker tables for a corpus, in the current folder."""
    from feeder._tools.corpus_options import corpus_settings, expanded
    from feeder._tools.init.project import start_project

    if is_config(path):
        raise SettingsError(
            f"{path} is a config. Give `feeder init` a corpus's folder or manifest."
        )
    settings = corpus_settings(path, format, columns, encoding, audio_root)
    relative = not expanded(path).is_absolute()
    started = start_project(settings, Path.cwd(), segment, relative, progress_bar)

    index = started.index
    seconds = float(index.seconds.sum())
    named = sum(map(bool, index.speakers.names))
    say(
        f'Read {index.manifest or path} as "{index.format}": {counted(len(index), "clip")}, '
        f"{duration(seconds)}, {counted(named, 'speaker') if named else 'no speaker names'}."
    )
    if index.skipped:
        clips = counted(len(index.skipped), "more clip")
        say(f"Left out: {clips}. `feeder check` on the corpus gives each one's line and cause.")
    for note in started.notes:
        say(note)
    say(f"Wrote {', '.join(file.name for file in started.files)}.")
    say("")
    say("Next:")
    say("  feeder check                      # what is served, and what is left out")
    say("  feeder show                       # a batch to look at and listen to")
    say('  Loader("config.toml", "train")    # in your trainer, after `from feeder import Loader`')
