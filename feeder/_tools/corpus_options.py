"""Opens a corpus that is named on the command line, without a config."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from feeder._core.cores import usable_cores
from feeder._core.errors import DataError, FeederError
from feeder._corpus.index.cache import open_index, with_explicit_format
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.parsing.path_patterns import split_pattern
from feeder._corpus.settings import CorpusSettings
from feeder._io.disk_cache import default_cache
from feeder._io.remote import is_url
from feeder._io.urls import parse_url
from feeder._stream.catalog import ProgressDisplay

_SETTING = re.compile(r"`(format|columns|encoding|audio_root|split)`|(format|columns) = ")
_COLUMNS = re.compile(r"columns = \[(.*?)\]")


def expand_user(path: Path) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, it leaves `~data` alone if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def corpus_settings(
    path: str,
    format: str | None,
    columns: str | None,
    encoding: str | None,
    audio_root: str | None,
    split: str | None = None,
) -> CorpusSettings:
    """Builds the settings that a config would give, so that the daemon reuses the same index."""
    location = _absolute(path)
    if not is_url(location) and not split_pattern(location)[0].exists():
        raise DataError(
            f"There is no file or folder at {path}. Give a corpus's folder or its manifest."
        )
    return CorpusSettings(
        path=location,
        format=format,
        columns=tuple(name.strip() for name in columns.split(",")) if columns else None,
        split=tuple(name.strip() for name in split.split(",")) if split else None,
        encoding=encoding,
        audio_root=_absolute(audio_root) if audio_root else None,
    ).with_module_folder(Path.cwd())


def corpus_name(settings: CorpusSettings) -> str:
    """Derives a name for the corpus's table in a config from the name of its folder."""
    path, _ = split_pattern(settings.path)
    folder = path if path.is_dir() else path.parent
    return "-".join(re.findall(r"[a-z0-9_]+", folder.name.lower())) or "main"


def open_corpus(settings: CorpusSettings, display: ProgressDisplay) -> CorpusIndex:
    """Returns the corpus's index, after checking every file for changes."""
    with _mention_options_in_errors(), display(f"Indexing {corpus_name(settings)}") as progress:
        cache, workers = default_cache(), usable_cores()
        return open_index(settings, cache, workers=workers, progress=progress, verify=True)


def pin_corpus(settings: CorpusSettings) -> CorpusSettings:
    """Fills in the detected format and manifest, for writing them into a config."""
    with _mention_options_in_errors():
        return with_explicit_format(settings, default_cache())


def unread_files_note(files: list[str]) -> str:
    return (
        f"Found no transcripts, and did not read {', '.join(files)}. If one of these files lists "
        "the clips, give its path instead of the folder's path. A file with the text of one clip "
        "must be next to the audio file, and have the same name apart from its extension."
    )


@contextmanager
def _mention_options_in_errors() -> Iterator[None]:
    """Adds the matching command-line option to an error that tells the user to change a setting."""
    try:
        yield
    except FeederError as error:
        named = dict.fromkeys("".join(groups) for groups in _SETTING.findall(str(error)))
        if options := [f"`{name}` is --{name.replace('_', '-')}" for name in named]:
            note = f"On the command line, {' and '.join(options)}"
            if names := _COLUMNS.search(str(error)):
                value = shlex.quote(",".join(re.findall('"(.*?)"', names[1])))
                note += f", as in: --columns {value}"
            raise type(error)(f"{error} {note}{'' if names else '.'}") from None
        raise


def _absolute(path: str) -> str:
    return parse_url(str(path)) or os.path.normpath(expand_user(Path(path)).absolute())
