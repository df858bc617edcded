"""Reads GPT-SoVITS experiment folders: `2-name2text.txt`, with audio and feature folders."""

import unicodedata
from collections.abc import Generator
from pathlib import Path

from feeder._codecs import audio
from feeder._codecs.array_refs import ArrayRef, squeezed
from feeder._codecs.pickles import as_bad_data
from feeder._codecs.torch_files import load_torch
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, FrameTiming, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import walk
from feeder._io.source import BadDataError

_TEXT, _SSL, _AUDIO, _EMBEDDINGS = "2-name2text.txt", "4-cnhubert", "5-wav32k", "7-sv_cn"
_SSL_TIMING = FrameTiming(32_000, 640)

_Lines = dict[str, tuple[int, str]]


def recognises(corpus: CorpusFiles) -> bool:
    if corpus.settings.columns or corpus.settings.audio_root:
        return False  # the list is meant as a plain manifest
    return (corpus.path / _TEXT).is_file() and (corpus.path / _SSL).is_dir()


def read(corpus: CorpusFiles) -> Entries:
    folder = corpus.path if corpus.path.is_dir() else corpus.path.parent
    corpus.watcher.add(folder)
    for needed in (_TEXT, _SSL, _AUDIO):
        if not (folder / needed).exists():
            raise DataError(f"{folder} has no {needed}. Run all of GPT-SoVITS's preparation steps.")
    corpus.metadata.timing["ssl"] = _SSL_TIMING
    wavs, features, embeddings = (_files(corpus, folder / n) for n in (_AUDIO, _SSL, _EMBEDDINGS))
    text = folder / _TEXT
    lines = yield from _read_lines(corpus, text, wavs)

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

    def tensors(files: dict[str, str], cache_name: str) -> dict[str, ArrayRef | SkippedClip]:
        paths = {name: path for name in names if (path := files.get(_key(f"{name}.pt")))}
        found = corpus.scan(list(paths.values()), _load_tensor, ArrayRef, cache_name)
        return dict(zip(paths, found, strict=True))

    ssl, sv_emb = tensors(features, "sovits-ssl-1"), tensors(embeddings, "sovits-sv-1")
    paths = [wavs[_key(name)] for name in names]
    lengths = corpus.scan(paths, _count_ssl_frames, int, "sovits-audio-1")
    for name, path, frames in zip(names, paths, lengths, strict=True):
        entry = ClipEntry(file=path, audio=path, id=name, text=lines[name][1])
        yield _with_arrays(entry, frames, ssl[name], sv_emb.get(name))


def _key(name: str) -> str:
    """Normalises a name, since macOS encodes accents and Hangul differently from editors."""
    return unicodedata.normalize("NFC", name)


def _files(corpus: CorpusFiles, folder: Path) -> dict[str, str]:
    """Lists a folder. Names are looked up here, never joined to a path, so none can escape it."""
    names = next(walk(folder, corpus.watcher)).files if folder.is_dir() else []
    return {_key(name): str(folder / name) for name in names}


def _read_lines(
    corpus: CorpusFiles, file: Path, wavs: dict[str, str]
) -> Generator[SkippedClip, None, _Lines]:
    """Returns the line number and phones of each name's last line, and yields skipped clips."""
    lines: _Lines = {}
    unlisted = dict(wavs)
    for number, line in corpus.lines(file):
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


def _load_tensor(path: str) -> ArrayRef:
    with as_bad_data():
        value = load_torch(path)
    if not isinstance(value, ArrayRef):
        raise BadDataError("it holds something other than one tensor")
    return squeezed(value, 0)


def _count_ssl_frames(path: str) -> int:
    info = audio.probe_audio(path)
    return info.frames * _SSL_TIMING.sample_rate // info.sample_rate // _SSL_TIMING.hop_length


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
