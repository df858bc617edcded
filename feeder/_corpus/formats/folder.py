"""Reads any folder of audio files, of `.npy` files such as codec codes, or of both.

A `.txt` or `.lab` file of the same name holds a clip's text, and subfolders name the speakers.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from feeder._codecs.array_refs import ArrayRef
from feeder._codecs.numpy_files import NumpyFileContents, scan_numpy_file
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.parsing.clip_arrays import (
    FoundArray,
    has_time_first,
    name_npy_arrays,
    with_arrays,
    with_time_last,
)
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import CorpusFolder, stem
from feeder._corpus.parsing.manifests import NOT_DOCUMENTATION
from feeder._io.source import BadDataError

_AUDIO = re.compile(r"(?i)audio|clips|data|flac|mp3|recordings|wavs?(_?\d\d+k?(hz)?)?")
_TEXT = re.compile(r"(?i)txts?|texts?|labs?|transcripts?|transcriptions?")
_SPLIT = re.compile(r"(?i)dev|eval|test|train|val|valid|validation")
_SAMPLE_CLIPS = 32
_SIDECAR = rf"{NOT_DOCUMENTATION}.+\.(txt|lab)"


def recognises(corpus: CorpusFiles) -> bool:
    return corpus.path.is_dir()


def holds_codes(corpus: CorpusFiles) -> bool:
    """Tells whether a folder without audio has integers that the `arrays` format would misread.

    That format reads no transcripts, and takes the first axis for time.
    """
    folders = _npy_folders(list(corpus.folders()))
    if any(name.lower().endswith(".npz") for folder in folders for name in folder.files):
        return False
    clips = (
        (_main_file(folder, clip), transcript)
        for folder, transcripts in with_sidecars(folders)
        for clip, transcript in zip(folder.audio, transcripts, strict=True)
    )
    refs: list[ArrayRef] = []
    has_text = False
    for path, transcript in islice(clips, _SAMPLE_CLIPS):
        with suppress(BadDataError, FileNotFoundError, PermissionError):
            refs += scan_numpy_file(path).arrays.values()
        has_text |= transcript is not None
    if 2 * sum(ref.is_integer for ref in refs) <= len(refs):
        return False
    is_time_last = len({ref.shape for ref in refs}) > 1 and not has_time_first(refs)
    return has_text or is_time_last or all(len(ref.shape) > 2 for ref in refs)


def read(corpus: CorpusFiles) -> Entries:
    folders = list(corpus.folders())
    has_audio = any(folder.audio for folder in folders)
    if not has_audio:
        folders = _npy_folders(folders)
    arrays = _find_arrays(corpus, folders)
    speakers = folder_speakers([folder.parts for folder in folders if folder.audio])
    transcribed = set()
    for folder, transcripts in with_sidecars(folders):
        speaker = speakers.get(folder.parts, "")
        for name, transcript in zip(folder.audio, transcripts, strict=True):
            entry = folder.entry(name, transcript, corpus.settings.encoding, speaker=speaker)
            if isinstance(entry, ClipEntry) and (found := arrays.get(entry.file)):
                if not has_audio:
                    entry.audio, entry.id = "", stem(entry.id)
                    entry.file = _main_file(folder, name)
                entry = with_arrays(entry, found)
            yield entry
        transcribed |= {transcript.parent for transcript in transcripts if transcript}
    if transcribed:
        # Text files in the top folder describe the corpus, unless clips have transcripts there.
        yield from _orphan_transcripts(folders, with_top=corpus.path in transcribed)


class _NpyFolder(CorpusFolder):
    """A folder without audio, in which the `.npy` files with one stem make a clip."""

    @cached_property
    def audio(self) -> list[str]:
        """Names each clip like `a.npy`, also if its files are `a.wav.npy` or `a.codes.npy`."""
        return [f"{clip}.npy" for clip in self.npy_by_clip]


def _npy_folders(folders: Sequence[CorpusFolder]) -> list[CorpusFolder]:
    return [_NpyFolder(each.path, each.parts, each.files, each.unmatched) for each in folders]


def _main_file(folder: CorpusFolder, clip: str) -> str:
    """Returns the path of a clip's array without a name, or else of its first."""
    return folder.path_of(min(folder.npy_by_clip[stem(clip)].items())[1])


def _find_arrays(
    corpus: CorpusFiles, folders: Sequence[CorpusFolder]
) -> dict[str, dict[str, FoundArray]]:
    """Returns the arrays of each clip that has some, by the clip's path."""
    files = [
        (folder.path_of(clip), name, folder.path_of(file))
        for folder in folders
        if folder.npy_by_clip
        for clip in folder.audio
        for name, file in folder.npy_by_clip.get(stem(clip), {}).items()
    ]
    found = corpus.scan([path for *_, path in files], scan_numpy_file, NumpyFileContents, "numpy-1")
    arrays = defaultdict[str, dict[str, FoundArray]](dict)
    for (clip, name, _), each in zip(files, found, strict=True):
        if isinstance(each, SkippedClip):
            arrays[clip][name] = f"is unusable ({each.cause})"
        else:
            arrays[clip][name] = each.arrays.get("", "is a single value, or an `.npz` file")
    name_npy_arrays(clips := list(arrays.values()))
    with_time_last(clips)
    return arrays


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


def folder_speakers(folders: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Names each folder's speaker: the first part of the paths that differs, else the first."""
    labels = [
        [part for part in parts if not _AUDIO.fullmatch(part) and not _SPLIT.fullmatch(part)]
        for parts in folders
    ]
    levels = enumerate(zip(*labels, strict=False))
    level = next((level for level, names in levels if len(set(names)) > 1), 0)
    return {parts: "".join(x[level : level + 1]) for parts, x in zip(folders, labels, strict=True)}


FORMAT = CorpusFormat("folder", recognises, read)
