"""Walks the folders of a corpus, and pairs audio files with their transcript files."""

import os
import re
import unicodedata
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from feeder._codecs.audio import is_audio_name
from feeder._core.errors import DataError, StorageUnavailableError
from feeder._corpus.entry import ClipEntry, SkippedClip
from feeder._corpus.file_watcher import FileWatcher
from feeder._io.remote import is_url
from feeder._io.text import MAX_LINE_CHARACTERS, read_document
from feeder._io.urls import list_children

_SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN"})


@dataclass(frozen=True)
class CorpusFolder:
    """One folder of a corpus, with the names of the files in it."""

    path: Path
    parts: tuple[str, ...]
    """The folder's path below the corpus's folder, as a tuple of names."""
    files: list[str]
    """The file names, sorted."""
    unmatched: Sequence[str] = ()
    """The files that a pattern in `path` leaves out. Only `find` sees them."""

    @cached_property
    def audio(self) -> list[str]:
        return [name for name in self.files if is_audio_name(name)]

    @cached_property
    def npy_by_clip(self) -> dict[str, dict[str, str]]:
        """The `.npy` files by the stem of their clip, and then by the name of their array.

        That name is "codes" for `a.codes.npy` beside `a.wav` or `a.lab`, and "" for `a.npy` and
        `a.wav.npy`.
        """
        files = [name for name in sorted(self._names) if name.lower().endswith(".npy")]
        named = (x for x in self._names if is_audio_name(x) or x.lower().endswith((".txt", ".lab")))
        stems = set(map(stem, named)) if files else set()
        matched = set(self.files) if self.unmatched and not self.audio else self._names
        found: dict[str, dict[str, str]] = {}
        for file in filter(matched.__contains__, files):
            clip, array = stem(file), ""
            if clip not in stems and is_audio_name(clip):
                clip = stem(clip)
            elif clip not in stems and stem(clip) in stems:
                clip, _, array = clip.rpartition(".")
            found.setdefault(clip, {}).setdefault(array, file)
        return found

    def path_of(self, name: str) -> str:
        """Like `str(self.path / name)`, which is too slow to call for each clip."""
        return f"{self._prefix}{name}"

    def find(self, *names: str) -> Path | None:
        """Returns the path of the first of `names` that exists here, in any letter case."""
        for name in names:
            if found := self._by_lower_case.get(name.lower()):
                return self.path / (name if name in self._names else found)
        return None

    def sidecar(self, audio: str) -> Path | None:
        """Finds the transcript file that is named after the audio file `audio`."""
        clip = stem(audio)
        return self.find(f"{clip}.normalized.txt", f"{clip}.txt", f"{clip}.lab", f"{audio}.txt")

    @cached_property
    def clips(self) -> set[str]:
        """The stems of the audio files, in lower case."""
        return {stem(name).lower() for name in self.audio}

    def orphan_transcripts(self, transcripts: str, clips: Container[str]) -> Iterator[SkippedClip]:
        """Reports files that match the regex `transcripts` but are named after none of `clips`."""
        for name in filter(re.compile(transcripts, re.IGNORECASE).fullmatch, self.files):
            if not any(name[: dot.start()].lower() in clips for dot in re.finditer(r"\.", name)):
                yield SkippedClip(str(self.path / name), 0, "a transcript without audio")

    def entry(
        self,
        name: str,
        transcript: Path | None,
        encoding: str | None,
        *,
        id: str = "",
        speaker: str = "",
    ) -> ClipEntry | SkippedClip:
        """Makes the entry for the audio file `name`, with the text of the file `transcript`."""
        path = self.path_of(name)
        try:
            text = read_document(transcript, encoding, MAX_LINE_CHARACTERS) if transcript else ""
        except StorageUnavailableError:
            raise
        except DataError as error:
            return SkippedClip(path, 0, str(error))
        id = id or "/".join((*self.parts, name))
        return ClipEntry(file=path, audio=path, id=id, text=one_line(text), speaker=speaker)

    @cached_property
    def _prefix(self) -> str:
        return f"{self.path}{'/' if is_url(self.path) else os.sep}"

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset((*self.unmatched, *self.files))

    @cached_property
    def _by_lower_case(self) -> dict[str, str]:
        return {name.lower(): name for name in sorted(self._names) if not is_audio_name(name)}


def walk(
    root: Path,
    watcher: FileWatcher,
    children_of: Callable[[Path], dict[str, bool]] | None = None,
    at_once: bool = True,
) -> Iterator[CorpusFolder]:
    """Yields each folder before its subfolders. Follows links once, and skips hidden names.

    With `at_once`, a tree in a store is listed as a whole first, which takes far fewer requests.
    """
    visited = {watcher.cache}
    pending: list[tuple[str, ...]] = [()]
    if at_once and is_url(root):
        watcher.add_tree(root)
    while pending:
        parts = pending.pop()
        path = root.joinpath(*parts)
        if (real := path.resolve()) in visited:
            continue
        visited.add(real)
        watcher.add(path)
        children = (children_of or visible_children)(path)
        names = sorted(children)
        yield CorpusFolder(path, parts, [name for name in names if not children[name]])
        pending += [(*parts, name) for name in reversed(names) if children[name]]


def stem(name: str) -> str:
    return name.rpartition(".")[0]


def fold_name(name: str) -> str:
    """Normalises letter case and Unicode form, for comparing names."""
    return unicodedata.normalize("NFC", name).casefold()


def clip_key(name: str) -> str:
    """Returns a key that is equal for a file in any letter case, Unicode form or audio format."""
    return fold_name(stem(name) if is_audio_name(name) else name)


def one_line(text: str) -> str:
    """Trims a transcript, and replaces its line breaks with spaces."""
    text = text.strip()
    return " ".join(filter(None, map(str.strip, text.splitlines()))) if "\n" in text else text


def visible_children(folder: Path) -> dict[str, bool]:
    """Maps each name in `folder` that is not hidden to whether it is a folder."""
    try:
        children = list_children(folder)
    except OSError as error:
        raise DataError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    return {name: is_folder for name, is_folder in children.items() if is_visible(name)}


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS
