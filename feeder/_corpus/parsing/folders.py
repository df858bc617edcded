"""The tree walker that the formats share."""

import os
import re
import unicodedata
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from feeder._codecs.audio import is_audio_name
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, SkippedClip
from feeder._corpus.file_watcher import FileWatcher
from feeder._io.text import MAX_LINE_CHARACTERS, read_document

_CLUTTER = frozenset({"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN"})


@dataclass(frozen=True)
class Folder:
    path: Path
    parts: tuple[str, ...]
    """The names that lead here from the corpus's folder."""
    files: list[str]
    """Sorted names."""

    @cached_property
    def audio(self) -> list[str]:
        return [name for name in self.files if is_audio_name(name)]

    def find(self, *names: str) -> Path | None:
        """The first of `names` that is here, in any letter case."""
        for name in names:
            if found := self._by_lower_case.get(name.lower()):
                return self.path / (name if name in self._names else found)
        return None

    def sidecar(self, audio: str) -> Path | None:
        """The transcript that is named after the audio file `audio`."""
        clip = stem(audio)
        return self.find(f"{clip}.normalized.txt", f"{clip}.txt", f"{clip}.lab", f"{audio}.txt")

    @cached_property
    def clips(self) -> set[str]:
        """The stems of the audio files, in lower case."""
        return {stem(name).lower() for name in self.audio}

    def orphans(self, transcripts: str, clips: Container[str]) -> Iterator[SkippedClip]:
        """The files that match the pattern `transcripts`, and are named after none of `clips`."""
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
        """The clip in the file `name`, whose text is all of the file `transcript`."""
        path = f"{self.path}{os.sep}{name}"
        try:
            text = read_document(transcript, encoding, MAX_LINE_CHARACTERS) if transcript else ""
        except DataError as error:
            return SkippedClip(path, 0, str(error))
        id = id or "/".join((*self.parts, name))
        return ClipEntry(file=path, audio=path, id=id, text=one_line(text), speaker=speaker)

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.files)

    @cached_property
    def _by_lower_case(self) -> dict[str, str]:
        return {name.lower(): name for name in self.files if not is_audio_name(name)}


def walk(root: Path, watch: FileWatcher) -> Iterator[Folder]:
    """Each folder before those inside it. Links are followed once; hidden names are passed over."""
    visited = {watch.cache}
    pending: list[tuple[str, ...]] = [()]
    while pending:
        parts = pending.pop()
        path = root.joinpath(*parts)
        if (real := path.resolve()) in visited:
            continue
        visited.add(real)
        watch.add(path)
        folders, files = _list(path)
        yield Folder(path, parts, sorted(files))
        pending += [(*parts, name) for name in sorted(folders, reverse=True)]


def stem(name: str) -> str:
    return name.rpartition(".")[0]


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def clip_name(name: str) -> str:
    """The same for a file in any letter case, Unicode form or audio format."""
    return folded(stem(name) if is_audio_name(name) else name)


def one_line(text: str) -> str:
    text = text.strip()
    return " ".join(filter(None, map(str.strip, text.splitlines()))) if "\n" in text else text


def _list(path: Path) -> tuple[list[str], list[str]]:
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(path) as children:
            for child in children:
                if not child.name.startswith(".") and child.name not in _CLUTTER:
                    (folders if _is_folder(child) else files).append(child.name)
    except OSError as error:
        raise DataError(f"Cannot list the folder {path}: {error.strerror}.") from error
    return folders, files


def _is_folder(child: os.DirEntry[str]) -> bool:
    try:
        return child.is_dir()
    except OSError:  # such as a link that leads to itself
        return False
