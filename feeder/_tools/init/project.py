"""Writes the files that a corpus needs to be served: all of them, or none."""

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
from feeder._stream.catalog import Display, StreamCatalog
from feeder._stream.id_tables import table_text
from feeder._stream.stream import Vocabulary
from feeder._tools.corpus_options import (
    NOMINAL_NOTE,
    corpus_name,
    open_corpus,
    passed_over_note,
    pin_corpus,
)
from feeder._tools.init.config_template import MAX_SECONDS, SPEAKERS, SYMBOLS, Draft, too_long
from feeder._tools.init.segments import MANIFEST, cut_at_silences

CONFIG = "config.toml"
# For formats that hold clips out themselves: the train stream's recipe, and the dev stream's.
_DEV_RECIPES = {"waveglow": "waveglow-eval"}


@dataclass(frozen=True)
class Started:
    index: CorpusIndex
    """Of the corpus as it was given."""
    files: list[Path]
    notes: list[str]


def start_project(
    settings: CorpusSettings, folder: Path, segment: bool, relative: bool, display: Display
) -> Started:
    """`relative` spells paths outside `folder` from there too, and not in full."""
    names = [CONFIG, SYMBOLS, SPEAKERS, *([MANIFEST] if segment else [])]
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise SettingsError(
            f"{folder} already has {', '.join(taken)}, and `feeder init` overwrites nothing. "
            "Run it in another folder, or move what is there."
        )

    def spell(path: str) -> str:
        return _spelling(path, folder, relative)

    name, notes = corpus_name(settings), []
    settings = pin_corpus(settings)
    index = given = open_corpus(settings, display)
    if index.unread_text_files:
        notes.append(passed_over_note(index.unread_text_files))
    if index.has_nominal_lengths:
        notes.append(NOMINAL_NOTE)
    if segment and (index.arrays or not index.has_audio):
        raise DataError(
            f"--segment cuts audio files, but {settings.path} holds stored arrays. Leave it out."
        )
    segmented = segment and bool(too_long(index).any())
    if segment and not segmented:
        notes.append(f"No clip is longer than {MAX_SECONDS} s, so --segment cut nothing.")

    with _all_or_nothing() as files:
        if segmented:
            segments = cut_at_silences(index, display)
            files.create(folder / MANIFEST, segments.lines(spell))
            notes += segments.notes()
            settings = CorpusSettings(path=str(folder / MANIFEST), format="nemo")
            index = open_corpus(settings, display)
        draft = Draft(name, _corpus_table(settings, spell), index, segmented)
        try:
            draft, vocabulary = _settle(replace(draft, recipe=index.recipe), folder, display)
        except (DataError, SettingsError) as error:
            if not index.recipe:
                raise
            notes.append(f'The recipe "{index.recipe}" suits this format, but needs more. {error}')
            draft, vocabulary = _settle(draft, folder, display)
        if draft.has_text:
            files.create(folder / SYMBOLS, [table_text(vocabulary.symbols)])
        files.create(folder / SPEAKERS, [table_text(vocabulary.speakers)])
        files.create(folder / CONFIG, [draft.text(with_tables=True)])
    return Started(given, files.paths[::-1], [*notes, *draft.notes()])


class _Rehearsal(StreamCatalog):
    """Numbers entries as the daemon would, and leaves what the daemon remembers as it was."""

    def __init__(self, config: Config, scratch: Path, display: Display) -> None:
        self._scratch = scratch
        super().__init__(config, display)

    def saved_list_path(self, what: str, *key: object) -> Path:
        real = super().saved_list_path(what, *key)
        copy = self._scratch / real.name
        if real.exists() and not copy.exists():
            shutil.copyfile(real, copy)
        return copy


def _settle(draft: Draft, folder: Path, display: Display) -> tuple[Draft, Vocabulary]:
    """The draft with the best dev stream that can be served: the corpus's own, a split, or none."""
    own = _DEV_RECIPES.get(draft.recipe or "")
    for choice in [replace(draft, dev_recipe=own), draft] if own else [draft]:
        with suppress(DataError):
            return choice, _rehearse(choice, folder, display)
    draft = replace(draft, has_dev=False)
    return draft, _rehearse(draft, folder, display)


def _rehearse(draft: Draft, folder: Path, display: Display) -> Vocabulary:
    """Raises unless every stream of the draft has clips to serve."""
    with TemporaryDirectory() as scratch:
        file = Path(scratch, CONFIG)
        file.write_text(draft.text(with_tables=False), encoding="utf-8")
        config = parse_config(read_toml(file), folder, f"The config for `{draft.name}`")
        return _Rehearsal(config, Path(scratch), display).latest["train"].vocabulary


def _corpus_table(settings: CorpusSettings, spell: Callable[[str], str]) -> dict[str, object]:
    table = {
        "path": spell(settings.path),
        "format": settings.format,
        "columns": settings.columns,
        "encoding": settings.encoding,
        "audio_root": settings.audio_root and spell(settings.audio_root),
    }
    return {key: value for key, value in table.items() if value}


def _spelling(path: str, folder: Path, relative: bool) -> str:
    spelt = Path(path)
    same_drive = spelt.anchor == folder.anchor
    if spelt.is_relative_to(folder) or (relative and same_drive):
        spelt = Path(os.path.relpath(path, folder))
    # A leading tilde would be read as a home folder.
    return (Path(path) if str(spelt).startswith("~") else spelt).as_posix()


class _NewFiles:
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
