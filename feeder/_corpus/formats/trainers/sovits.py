"""Reads GPT-SoVITS experiment folders: `2-name2text.txt`, with audio and feature folders."""

from feeder._codecs import audio
from feeder._codecs.array_refs import ArrayRef
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, FrameTiming, SkippedClip
from feeder._corpus.formats.trainers.sovits_files import (
    PHONES_FILE,
    file_key,
    list_files,
    read_phones,
    scan_tensors,
)
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat

_SSL, _AUDIO, _EMBEDDINGS = "4-cnhubert", "5-wav32k", "7-sv_cn"
_SSL_TIMING = FrameTiming(32_000, 640)


def recognises(corpus: CorpusFiles) -> bool:
    if corpus.settings.columns or corpus.settings.audio_root:
        return False  # the list is meant as a plain manifest
    return (corpus.path / PHONES_FILE).is_file() and (corpus.path / _SSL).is_dir()


def read(corpus: CorpusFiles) -> Entries:
    folder = corpus.path if corpus.path.is_dir() else corpus.path.parent
    corpus.watcher.add(folder)
    for needed in (PHONES_FILE, _SSL, _AUDIO):
        if not (folder / needed).exists():
            raise DataError(f"{folder} has no {needed}. Run all of GPT-SoVITS's preparation steps.")
    corpus.metadata.timing["ssl"] = _SSL_TIMING
    wavs, features, embeddings = (
        list_files(corpus, folder / name) for name in (_AUDIO, _SSL, _EMBEDDINGS)
    )
    text = folder / PHONES_FILE
    lines, listed = yield from read_phones(corpus, text)
    listed_keys = set(map(file_key, listed))
    for key, path in wavs.items():
        if key not in listed_keys:
            yield SkippedClip(path, 0, f"audio without a line in {PHONES_FILE}")

    names = []
    for name, (line, phones) in sorted(lines.items()):
        if not phones:
            yield SkippedClip(str(text), line, f"no phones: {name}")
        elif file_key(name) not in wavs:
            yield SkippedClip(str(text), line, f"no audio in {_AUDIO}: {name}")
        elif file_key(f"{name}.pt") not in features:
            yield SkippedClip(str(text), line, f"no SSL features in {_SSL}: {name}")
        else:
            names.append(name)

    ssl = scan_tensors(corpus, names, features, "sovits-ssl-1")
    sv_emb = scan_tensors(corpus, names, embeddings, "sovits-sv-1")
    paths = [wavs[file_key(name)] for name in names]
    lengths = corpus.scan(paths, _count_ssl_frames, int, "sovits-audio-1")
    for name, path, frames in zip(names, paths, lengths, strict=True):
        entry = ClipEntry(file=path, audio=path, id=name, text=lines[name][1])
        yield _with_arrays(entry, frames, ssl[name], sv_emb.get(name))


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
                    ref.path, 0, f"a tensor of shape {list(ref.shape)} is not a valid `{name}`"
                )
            entry.arrays[name] = ref
    ssl = entry.arrays["ssl"]
    # HuBERT's window is wider than its hop, which costs a quarter of all clips their last frame.
    if ssl.shape[-1] not in (frames, frames - 1):
        cause = f"{ssl.shape[-1]} SSL frames for {frames} frames of audio; prepare this clip again"
        return SkippedClip(ssl.path, 0, cause)
    return entry


FORMAT = CorpusFormat("sovits", recognises, read, recipe="sovits-v2")
