"""Reads any folder of audio files.

A `.txt` or `.lab` file of the same name holds a clip's text, and subfolders name the speakers.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from feeder._corpus.entry import Entries, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import CorpusFolder
from feeder._corpus.parsing.manifests import NOT_DOCUMENTATION

_AUDIO = re.compile(r"(?i)audio|clips|data|flac|mp3|recordings|wavs?(_?\d\d+k?(hz)?)?")
_TEXT = re.compile(r"(?i)txts?|texts?|labs?|transcripts?|transcriptions?")
_SPLIT = re.compile(r"(?i)dev|eval|test|train|val|valid|validation")
_SIDECAR = rf"{NOT_DOCUMENTATION}.+\.(txt|lab)"


def recognises(corpus: CorpusFiles) -> bool:
    return corpus.path.is_dir()


def read(corpus: CorpusFiles) -> Entries:
    folders = list(corpus.folders())
    level = _speaker_level([_speaker_names(folder) for folder in folders if folder.audio])
    transcribed = set()
    for folder, transcripts in with_sidecars(folders):
        speaker = "".join(_speaker_names(folder)[level : level + 1])
        for name, transcript in zip(folder.audio, transcripts, strict=True):
            yield folder.entry(name, transcript, corpus.settings.encoding, speaker=speaker)
        transcribed |= {transcript.parent for transcript in transcripts if transcript}
    if transcribed:
        # Text files in the top folder describe the corpus, unless clips have transcripts there.
        yield from _orphan_transcripts(folders, with_top=corpus.path in transcribed)


def with_sidecars(
    folders: Sequence[CorpusFolder],
) -> Iterator[tuple[CorpusFolder, list[Path | None]]]:
    """Yields each folder with its clips' transcripts, found there or in a folder like `txt`."""
    text_folders = defaultdict(list)
    for folder in folders:
        if not folder.audio and any(map(_TEXT.fullmatch, folder.parts)):
            text_folders[_pairing_key(folder)].append(folder)
    for folder in folders:
        searched = [folder, *text_folders[_pairing_key(folder)]]
        found = (filter(None, [each.sidecar(name) for each in searched]) for name in folder.audio)
        yield folder, [next(paths, None) for paths in found]


def _orphan_transcripts(folders: Sequence[CorpusFolder], with_top: bool) -> list[SkippedClip]:
    clips = defaultdict[tuple[str, ...], set[str]](set)
    for folder in folders:
        clips[_pairing_key(folder)] |= folder.clips
    searched = folders if with_top else folders[1:]
    return [
        orphan
        for each in searched
        for orphan in each.orphan_transcripts(_SIDECAR, clips[_pairing_key(each)])
    ]


def _pairing_key(folder: CorpusFolder) -> tuple[str, ...]:
    """Returns a key that is equal for `bo/wavs` and `bo/txt`, or for `wavs/bo` and `txt/bo`."""
    return tuple(
        part for part in folder.parts if not _AUDIO.fullmatch(part) and not _TEXT.fullmatch(part)
    )


def _speaker_names(folder: CorpusFolder) -> list[str]:
    """Returns the parts of the folder's path that could name a speaker."""
    return [
        part for part in folder.parts if not _AUDIO.fullmatch(part) and not _SPLIT.fullmatch(part)
    ]


def _speaker_level(labels: Sequence[list[str]]) -> int:
    """Returns the first level that all clips have and at which their folders differ, or 0."""
    levels = enumerate(zip(*labels, strict=False))
    return next((level for level, names in levels if len(set(names)) > 1), 0)


FORMAT = CorpusFormat("folder", recognises, read)
