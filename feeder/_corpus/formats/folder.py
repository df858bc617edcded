"""Any folder of audio. A `.txt` or `.lab` of a file's name is its text; subfolders are speakers."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from feeder._corpus.entry import Entries, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import Folder
from feeder._corpus.parsing.manifests import NO_DOCUMENTATION

_AUDIO = re.compile(r"(?i)audio|clips|data|flac|mp3|recordings|wavs?(_?\d\d+k?(hz)?)?")
_TEXT = re.compile(r"(?i)txts?|texts?|labs?|transcripts?|transcriptions?")
_SPLIT = re.compile(r"(?i)dev|eval|test|train|val|valid|validation")
_SIDECAR = rf"{NO_DOCUMENTATION}.+\.(txt|lab)"


def recognises(source: CorpusFiles) -> bool:
    return source.path.is_dir()


def read(source: CorpusFiles) -> Entries:
    folders = list(source.folders())
    level = _speaker_level([_labels(folder) for folder in folders if folder.audio])
    transcribed = set()
    for folder, transcripts in with_sidecars(folders):
        speaker = "".join(_labels(folder)[level : level + 1])
        for name, transcript in zip(folder.audio, transcripts, strict=True):
            yield folder.entry(name, transcript, source.settings.encoding, speaker=speaker)
        transcribed |= {transcript.parent for transcript in transcripts if transcript}
    if transcribed:
        # Text at the top, away from all clips, is about the corpus.
        yield from _orphans(folders, with_top=source.path in transcribed)


def with_sidecars(folders: Sequence[Folder]) -> Iterator[tuple[Folder, list[Path | None]]]:
    """Each folder, and its clips' transcripts: beside them, or in a parallel folder like `txt`."""
    twins = defaultdict(list)
    for folder in folders:
        if not folder.audio and any(map(_TEXT.fullmatch, folder.parts)):
            twins[_place(folder)].append(folder)
    for folder in folders:
        homes = [folder, *twins[_place(folder)]]
        found = (filter(None, [home.sidecar(name) for home in homes]) for name in folder.audio)
        yield folder, [next(each, None) for each in found]


def _orphans(folders: Sequence[Folder], with_top: bool) -> list[SkippedClip]:
    clips = defaultdict[tuple[str, ...], set[str]](set)
    for folder in folders:
        clips[_place(folder)] |= folder.clips
    searched = folders if with_top else folders[1:]
    return [lost for each in searched for lost in each.orphans(_SIDECAR, clips[_place(each)])]


def _place(folder: Folder) -> tuple[str, ...]:
    """The same for `bo/wavs` and `bo/txt`, or for `wavs/bo` and `txt/bo`."""
    return tuple(
        part for part in folder.parts if not _AUDIO.fullmatch(part) and not _TEXT.fullmatch(part)
    )


def _labels(folder: Folder) -> list[str]:
    """The names on the way to `folder` that could be a speaker's."""
    return [
        part for part in folder.parts if not _AUDIO.fullmatch(part) and not _SPLIT.fullmatch(part)
    ]


def _speaker_level(labels: Sequence[list[str]]) -> int:
    """The first level at which the clips part ways, if each clip has it; or else the top."""
    levels = enumerate(zip(*labels, strict=False))
    return next((level for level, names in levels if len(set(names)) > 1), 0)


FORMAT = CorpusFormat("folder", recognises, read)
