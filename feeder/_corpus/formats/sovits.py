"""GPT-SoVITS experiment folders: `2-name2text.txt`, and a file for each name in three folders."""

import unicodedata
from collections.abc import Generator
from pathlib import Path

from feeder._corpus import audio
from feeder._corpus.audio import Unreadable
from feeder._corpus.entry import Entries, Entry, Skipped
from feeder._corpus.formats.source import Format, Source
from feeder._corpus.formats.tree import walk
from feeder._corpus.stored.pickles import as_unreadable
from feeder._corpus.stored.refs import ArrayRef, Timing
from feeder._corpus.stored.torch_files import load_torch
from feeder._corpus.stored.views import squeezed
from feeder._errors import DataError

_TEXT, _SSL, _AUDIO, _EMBEDDINGS = "2-name2text.txt", "4-cnhubert", "5-wav32k", "7-sv_cn"
_SSL_TIMING = Timing(32_000, 640)

_Lines = dict[str, tuple[int, str]]


def recognises(source: Source) -> bool:
    if source.settings.columns or source.settings.audio_root:
        return False  # the list is meant as a plain manifest
    return (source.path / _TEXT).is_file() and (source.path / _SSL).is_dir()


def read(source: Source) -> Entries:
    folder = source.path if source.path.is_dir() else source.path.parent
    source.watch.add(folder)
    for needed in (_TEXT, _SSL, _AUDIO):
        if not (folder / needed).exists():
            raise DataError(f"{folder} has no {needed}. Run all of GPT-SoVITS's preparation steps.")
    source.facts.timing["ssl"] = _SSL_TIMING
    wavs, features, embeddings = (_files(source, folder / n) for n in (_AUDIO, _SSL, _EMBEDDINGS))
    text = folder / _TEXT
    lines = yield from _read_lines(source, text, wavs)

    names = []
    for name, (line, phones) in sorted(lines.items()):
        if not phones:
            yield Skipped(str(text), line, f"no phones: {name}")
        elif _key(name) not in wavs:
            yield Skipped(str(text), line, f"no audio in {_AUDIO}: {name}")
        elif _key(f"{name}.pt") not in features:
            yield Skipped(str(text), line, f"no SSL features in {_SSL}: {name}")
        else:
            names.append(name)

    def tensors(files: dict[str, str], memory: str) -> dict[str, ArrayRef | Skipped]:
        paths = {name: path for name in names if (path := files.get(_key(f"{name}.pt")))}
        found = source.examine(list(paths.values()), _tensor, ArrayRef, memory)
        return dict(zip(paths, found, strict=True))

    ssl, sv_emb = tensors(features, "sovits-ssl-1"), tensors(embeddings, "sovits-sv-1")
    paths = [wavs[_key(name)] for name in names]
    lengths = source.examine(paths, _frames, int, "sovits-audio-1")
    for name, path, frames in zip(names, paths, lengths, strict=True):
        entry = Entry(file=path, audio=path, id=name, text=lines[name][1])
        yield _with_arrays(entry, frames, ssl[name], sv_emb.get(name))


def _key(name: str) -> str:
    """macOS spells accents and Hangul in file names otherwise than editors do."""
    return unicodedata.normalize("NFC", name)


def _files(source: Source, folder: Path) -> dict[str, str]:
    """Names are looked up here and never joined to a path, so none leads out of the folder."""
    names = next(walk(folder, source.watch)).files if folder.is_dir() else []
    return {_key(name): str(folder / name) for name in names}


def _read_lines(
    source: Source, file: Path, wavs: dict[str, str]
) -> Generator[Skipped, None, _Lines]:
    """The number and the phones of each name's last line."""
    lines: _Lines = {}
    unlisted = dict(wavs)
    for number, line in source.lines(file):
        name, *fields = line.split("\t")
        unlisted.pop(_key(name), None)
        if len(fields) != 3:
            cause = f"a line needs 4 fields between tabs, and this has {len(fields) + 1}"
            yield Skipped(str(file), number, cause)
            continue
        if name in lines:
            yield Skipped(str(file), lines[name][0], f"duplicate id: line {number} replaces {name}")
        lines[name] = number, fields[0]
    for path in unlisted.values():
        yield Skipped(path, 0, f"audio without a line in {_TEXT}")
    return lines


def _tensor(path: str) -> ArrayRef:
    with as_unreadable():
        value = load_torch(path)
    if not isinstance(value, ArrayRef):
        raise Unreadable("it holds something other than one tensor")
    return squeezed(value, 0)


def _frames(path: str) -> int:
    layout = audio.probe(path)
    return layout.frames * _SSL_TIMING.sample_rate // layout.sample_rate // _SSL_TIMING.hop_length


def _with_arrays(
    entry: Entry, frames: int | Skipped, ssl: ArrayRef | Skipped, sv_emb: ArrayRef | Skipped | None
) -> Entry | Skipped:
    if isinstance(frames, Skipped):
        return frames
    for name, ref, axes in (("ssl", ssl, 2), ("sv_emb", sv_emb, 1)):
        if isinstance(ref, Skipped):
            return ref
        if ref is not None:
            if len(ref.shape) != axes or 0 in ref.shape:
                return Skipped(ref.path, 0, f"a tensor of shape {list(ref.shape)} is no `{name}`")
            entry.arrays[name] = ref
    ssl = entry.arrays["ssl"]
    # HuBERT's window is wider than its hop, which costs a quarter of all clips their last frame.
    if ssl.shape[-1] not in (frames, frames - 1):
        cause = f"{ssl.shape[-1]} SSL frames for {frames} of audio; prepare this clip again"
        return Skipped(ssl.path, 0, cause)
    return entry


FORMAT = Format("sovits", recognises, read, recipe="sovits-v2")
