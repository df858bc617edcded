"""Writes the files that are needed to serve a corpus: either all of them, or none."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from feeder._config.config import Config, parse_config
from feeder._config.recipes import read_toml
from feeder._core.errors import DataError, SettingsError
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.settings import CorpusSettings
from feeder._io.remote import is_url
from feeder._stream.catalog import ProgressDisplay, StreamCatalog
from feeder._stream.id_tables import table_to_json
from feeder._stream.stream import Vocabulary
from feeder._tools.corpus_options import (
    corpus_name,
    open_corpus,
    pin_corpus,
    unread_files_note,
)
from feeder._tools.init.config_template import (
    MAX_SECONDS,
    SPEAKERS_FILE,
    SYMBOLS_FILE,
    ConfigTemplate,
    too_long,
)
from feeder._tools.init.segments import MANIFEST_FILE, cut_at_silences

CONFIG_FILE = "config.toml"
# Maps the train recipe to the dev recipe, for formats that have their own dev clips.
_DEV_RECIPES = {"waveglow": "waveglow-eval"}


@dataclass(frozen=True)
class InitResult:
    """What `feeder init` did: the corpus that it read, the files it wrote, and notes to print."""

    index: CorpusIndex
    """The index of the original corpus, before any cutting."""
    files: list[Path]
    notes: list[str]


def init_project(
    settings: CorpusSettings, folder: Path, segment: bool, relative: bool, display: ProgressDisplay
) -> InitResult:
    """With `relative`, paths outside `folder` are also written relative to it."""
    names = [CONFIG_FILE, SYMBOLS_FILE, SPEAKERS_FILE, *([MANIFEST_FILE] if segment else [])]
    if existing := [name for name in names if os.path.lexists(folder / name)]:
        raise SettingsError(
            f"{folder} already has {', '.join(existing)}, and `feeder init` never overwrites a "
            "file. Run it in another folder, or move the existing files."
        )

    def format_path(path: str) -> str:
        return _format_path(path, folder, relative)

    name, notes = corpus_name(settings), []
    settings = pin_corpus(settings)
    index = original_index = open_corpus(settings, display)
    if index.unread_text_files:
        notes.append(unread_files_note(index.unread_text_files))
    if segment and (index.own_arrays or not index.has_audio):
        raise DataError(
            f"--segment cuts audio files, but {settings.path} holds stored arrays. Remove "
            "--segment."
        )
    is_segmented = segment and bool(too_long(index).any())
    if segment and not is_segmented:
        notes.append(f"No clip is longer than {MAX_SECONDS} s, so --segment cut nothing.")

    with _all_or_nothing() as files:
        if is_segmented:
            manifest = cut_at_silences(index, display)
            files.create(folder / MANIFEST_FILE, manifest.lines(format_path))
            notes += manifest.notes()
            settings = CorpusSettings(path=str(folder / MANIFEST_FILE), format="nemo")
            index = open_corpus(settings, display)
        template = ConfigTemplate(name, _corpus_table(settings, format_path), index, is_segmented)
        try:
            template, vocabulary = _choose_dev_stream(
                replace(template, recipe=index.recipe), folder, display
            )
        except (DataError, SettingsError) as error:
            if not index.recipe:
                raise
            notes.append(
                f'The recipe "{index.recipe}" suits this format, but cannot be used as it is. '
                f"{error}"
            )
            template, vocabulary = _choose_dev_stream(template, folder, display)
        if template.has_text:
            files.create(folder / SYMBOLS_FILE, [table_to_json(vocabulary.symbols)])
        if template.has_speakers:
            files.create(folder / SPEAKERS_FILE, [table_to_json(vocabulary.speakers)])
        files.create(folder / CONFIG_FILE, [template.render(with_id_tables=True)])
    return InitResult(original_index, files.paths[::-1], [*notes, *template.notes()])


class _DryRunCatalog(StreamCatalog):
    """A `StreamCatalog` for testing a config without changing saved symbol or speaker lists.

    It works on copies of those lists, so symbols and speakers get the ids that a daemon would give.
    """

    def __init__(self, config: Config, scratch: Path, display: ProgressDisplay) -> None:
        self._scratch = scratch
        super().__init__(config, display)

    def saved_list_path(self, what: str, *key: object) -> Path:
        real = super().saved_list_path(what, *key)
        copy = self._scratch / real.name
        if real.exists() and not copy.exists():
            shutil.copyfile(real, copy)
        return copy


def _choose_dev_stream(
    template: ConfigTemplate, folder: Path, display: ProgressDisplay
) -> tuple[ConfigTemplate, Vocabulary]:
    """Takes the first dev stream that can be served: the corpus's own, a split, or none at all."""
    dev_recipe = _DEV_RECIPES.get(template.recipe or "")
    candidates = [replace(template, dev_recipe=dev_recipe)] if dev_recipe else []
    for candidate in [*candidates, template]:
        with suppress(DataError):
            return candidate, _dry_run(candidate, folder, display)
    template = replace(template, has_dev=False)
    return template, _dry_run(template, folder, display)


def _dry_run(template: ConfigTemplate, folder: Path, display: ProgressDisplay) -> Vocabulary:
    """Returns the symbols and speakers. Raises unless every stream has clips to serve."""
    with TemporaryDirectory() as scratch:
        file = Path(scratch, CONFIG_FILE)
        file.write_text(template.render(with_id_tables=False), encoding="utf-8")
        config = parse_config(read_toml(file), folder, f"The config for `{template.name}`")
        return _DryRunCatalog(config, Path(scratch), display).latest["train"].vocabulary


def _corpus_table(settings: CorpusSettings, format_path: Callable[[str], str]) -> dict[str, object]:
    table = {
        "path": format_path(settings.path),
        "format": settings.format,
        "columns": settings.columns,
        "split": settings.split,
        "encoding": settings.encoding,
        "audio_root": settings.audio_root and format_path(settings.audio_root),
    }
    return {key: value for key, value in table.items() if value}


def _format_path(path: str, folder: Path, relative: bool) -> str:
    if is_url(path):
        return path
    result = Path(path)
    same_drive = result.anchor == folder.anchor
    if result.is_relative_to(folder) or (relative and same_drive):
        result = Path(os.path.relpath(path, folder))
    # A leading tilde would be read as a home folder.
    return (Path(path) if str(result).startswith("~") else result).as_posix()


class _NewFiles:
    """Creates files and remembers their paths, so that they can be removed after an error."""

    def __init__(self) -> None:
        self.paths: list[Path] = []

    def create(self, path: Path, lines: Iterable[str]) -> None:
        with path.open("x", encoding="utf-8", newline="\n") as file:
            self.paths.append(path)
            file.writelines(lines)


@contextmanager
def _all_or_nothing() -> Iterator[_NewFiles]:
    files = _NewFiles()
    try:
        yield files
    except BaseException as error:
        for path in files.paths:
            path.unlink(missing_ok=True)
        if isinstance(error, UnicodeEncodeError):
            line = error.object[: error.end].rpartition("\n")[2]
            raise DataError(f"A name is not UTF-8: {line}. Rename that file or folder.") from None
        raise
