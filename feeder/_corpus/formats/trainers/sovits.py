"""GPT-SoVITS experiment folders: `2-name2text.txt`, and a file for each name in three folders."""

import unicodedata
from collections.abc import Generator
from pathlib import Path

from feeder._codecs import audio
from feeder._codecs.array_refs import ArrayRef, squeezed
from feeder._codecs.pickles import as_unreadable
from feeder._codecs.torch_files import load_torch
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, FrameTiming, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import walk
from feeder._io.source import BadDataError

_TEXT, _SSL, _AUDIO, _EMBEDDINGS = "2-name2text.txt", "4-cnhubert", "5-wav32k", "7-sv_cn"
_SSL_TIMING = FrameTiming(32_000, 640)

_Lines = dict[str, tuple[int, str]]


def recognises(source: CorpusFiles) -> bool:
    if source.settings.columns or source.settings.audio_root:
        return False  # the list is meant as a plain manifest
    return (source.path / _TEXT).is_file() and (source.path / _SSL).is_dir()


def read(source: CorpusFiles) -> Entries:
    folder = source.path if source.path.is_dir() else source.path.parent
    source.watcher.add(folder)
    for needed in (_TEXT, _SSL, _AUDIO):
        if not (folder / needed).exists():
            raise DataError(f"{folder} has no {needed}. Run all of GPT-SoVITS's preparation steps.")
    source.metadata.timing["ssl"] = _SSL_TIMING
    wavs, features, embeddings = (_files(source, folder / n) for n in (_AUDIO, _SSL, _EMBEDDINGS))
    text = folder / _TEXT
    lines = yield from _read_lines(source, text, wavs)

    names = []
    for name, (line, phones) in sorted(lines.items()):
        if not phones:
            yield SkippedClip(str(text), line, f"no phones: {name}")
        elif _key(name) not in wavs:
            yield SkippedClip(str(text), line, f"no audio in {_AUDIO}: {name}")
        elif _key(f"{name}.pt") not in features:
            yield SkippedClip(str(text), line, f"no SSL features in {_SSL}: {name}")
        else:
            names.append(name)

    def tensors(files: dict[str, str], memory: str) -> dict[str, ArrayRef | SkippedClip]:
        paths = {name: path for name in names if (path := files.get(_key(f"{name}.pt")))}
        found = source.scan(list(paths.values()), _tensor, ArrayRef, memory)
        return dict(zip(paths, found, strict=True))

    ssl, sv_emb = tensors(features, "sovits-ssl-1"), tensors(embeddings, "sovits-sv-1")
    paths = [wavs[_key(name)] for name in names]
    lengths = source.scan(paths, _frames, int, "sovits-audio-1")
    for name, path, frames in zip(names, paths, lengths, strict=True):
        entry = ClipEntry(file=path, audio=path, id=name, text=lines[name][1])
        yield _with_arrays(entry, frames, ssl[name], sv_emb.get(name))


def _key(name: str) -> str:
    """macOS spells accents and Hangul in file names otherwise than editors do."""
    return unicodedata.normalize("NFC", name)


def _files(source: CorpusFiles, folder: Path) -> dict[str, str]:
    """Names are looked up here and never joined to a path, so none leads out of the folder."""
    names = next(walk(folder, source.watcher)).files if folder.is_dir() else []
    return {_key(name): str(folder / name) for name in names}


def _read_lines(
    source: CorpusFiles, file: Path, wavs: dict[str, str]
) -> Generator[SkippedClip, None, _Lines]:
    """The number and the phones of each name's last line."""
    lines: _Lines = {}
    unlisted = dict(wavs)
    for number, line in source.lines(file):
        name, *fields = line.split("\t")
        unlisted.pop(_key(name), None)
        if len(fields) != 3:
            cause = f"a line needs 4 fields between tabs, and this has {len(fields) + 1}"
            yield SkippedClip(str(file), number, cause)
            continue
        if name in lines:
            yield SkippedClip(
                str(file), lines[name][0], f"duplicate id: line {number} replaces {name}"
            )
        lines[name] = number, fields[0]
    for path in unlisted.values():
        yield SkippedClip(path, 0, f"audio without a line in {_TEXT}")
    return lines


def _tensor(path: str) -> ArrayRef:
    with as_unreadable():
        value = load_torch(path)
    if not isinstance(value, ArrayRef):
        raise BadDataError("it holds something other than one tensor")
    return squeezed(value, 0)


def _frames(path: str) -> int:
    layout = audio.probe_audio(path)
    return layout.frames * _SSL_TIMING.sample_rate // layout.sample_rate // _SSL_TIMING.hop_length


def _with_arrays(
    entry: ClipEntry,
    frames: int | SkippedClip,
    ssl: ArrayRef | SkippedClip,
    sv_emb: ArrayRef | SkippedClip | None,
) -> ClipEntry | SkippedClip:
    if isinstance(frames, SkippedClip):
        return frames
    for name, ref, axes in (("ssl", ssl, 2), ("sv_emb", sv_emb, 1)):
        if isinstance(ref, SkippedClip):
            return ref
        if ref is not None:
            if len(ref.shape) != axes or 0 in ref.shape:
                return SkippedClip(
                    ref.path, 0, f"a tensor of shape {list(ref.shape)} is no `{name}`"
                )
            entry.arrays[name] = ref
    ssl = entry.arrays["ssl"]
    # HuBERT's window is wider than its hop, which costs a quarter of all clips their last frame.
    if ssl.shape[-1] not in (frames, frames - 1):
        cause = f"{ssl.shape[-1]} SSL frames for {frames} of audio; prepare this clip again"
        return SkippedClip(ssl.path, 0, cause)
    return entry


FORMAT = CorpusFormat("sovits", recognises, read, recipe="sovits-v2")
