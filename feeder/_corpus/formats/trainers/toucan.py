"""Reads IMS-Toucan's caches: one `torch.save` file with codec codes and tokens, but no audio."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from feeder._codecs.array_refs import ArrayRef, read_values, squeezed
from feeder._codecs.torch_files import load_torch
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, FrameTiming, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._io.source import BadDataError

_CACHES = ("tts_train_cache.pt", "aligner_train_cache.pt")
_CODEC = FrameTiming(16_000, 320)
_CODEBOOKS = 24
_MEL_HOP = 256
_MAX_PATH_CHARACTERS = 4096

_Arrays = dict[str, ArrayRef]


def recognises(corpus: CorpusFiles) -> bool:
    if not corpus.path.is_dir():
        return corpus.path.suffix.lower() == ".pt"
    return _cache_in(corpus.path) is not None


def read(corpus: CorpusFiles) -> Entries:
    file = _cache_in(corpus.path) if corpus.path.is_dir() else corpus.path
    if file is None:
        raise DataError(
            f"{corpus.path} has no {_CACHES[0]}. Set the corpus's `path` to a cache of IMS-Toucan."
        )
    corpus.watcher.add(file)
    corpus.metadata.sample_rate = _CODEC.sample_rate
    corpus.metadata.timing["codes"] = _CODEC
    for found in corpus.scan([str(file)], _clips, list[ClipEntry | SkippedClip], "toucan-1"):
        yield from [found] if isinstance(found, SkippedClip) else found


def _cache_in(folder: Path) -> Path | None:
    return next((folder / name for name in _CACHES if (folder / name).is_file()), None)


def _clips(file: str) -> list[ClipEntry | SkippedClip]:
    """Reads all clips. Each one's position in the cache, from 1, is reported as its line."""
    rows, arrays_of = _rows(file)
    clips: list[ClipEntry | SkippedClip] = []
    first: dict[str, int] = {}
    for number, row in enumerate(rows, 1):
        path = row[-1] if isinstance(row, list | tuple) and row else None
        if not isinstance(path, str) or not 0 < len(path) <= _MAX_PATH_CHARACTERS:
            clips.append(SkippedClip(file, number, "not a clip that ends with its source's path"))
        elif (earlier := first.setdefault(path, number)) != number:
            clips.append(
                SkippedClip(file, number, f"duplicate id: clip {earlier} has the same path")
            )
        else:
            try:
                clips.append(_entry(file, number, path, arrays_of(row)))
            except BadDataError as error:
                clips.append(SkippedClip(file, number, f"{error}: {path}"))
    return clips


def _rows(file: str) -> tuple[Iterator[Any], Callable[[Any], _Arrays]]:
    match load_torch(file):
        case [list(pairs), None, list(embeddings), list(paths)]:
            if not len(pairs) == len(embeddings) == len(paths):
                raise DataError(
                    f"{file} has {len(pairs):,} clips, {len(embeddings):,} speaker embeddings and "
                    f"{len(paths):,} paths. Build the cache again."
                )
            return zip(pairs, embeddings, paths, strict=True), _aligner_arrays
        case list(rows):
            return iter(rows), _tts_arrays
    raise DataError(f"{file} is not a cache of IMS-Toucan. Set `path` to a {_CACHES[0]} file.")


def _entry(file: str, number: int, path: str, arrays: _Arrays) -> ClipEntry:
    codes = arrays["codes"]
    return ClipEntry(
        file=file,
        line=number,
        id=path,
        arrays=arrays,
        samples=_CODEC.hop_length * codes.shape[1],
        extras={"frames": str(_mel_frames(codes))},
    )


def _mel_frames(codes: ArrayRef) -> int:
    return 1 + _CODEC.hop_length * codes.shape[1] // _MEL_HOP


def _aligner_arrays(row: Any) -> _Arrays:
    pair, embedding, _ = row
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise BadDataError("not a pair of text and codes")
    return _common_arrays(pair[0], _tensor("codes", pair[1], 2).transposed(), embedding)


def _tts_arrays(row: Any) -> _Arrays:
    if len(row) != 9:
        raise BadDataError(f"{len(row)} fields, not 9")
    text, text_length, codes, speech_length, durations, energy, pitch, embedding, _ = row
    arrays = _common_arrays(text, _tensor("codes", codes, 2), embedding)
    tokens, frames = arrays["text"].shape[1], _mel_frames(arrays["codes"])
    for name, value in (("durations", durations), ("energy", energy), ("pitch", pitch)):
        ref = arrays[name] = _finite(name, _tensor(name, value, 1))
        if ref.shape != (tokens,):
            raise BadDataError(f"`{name}` has {ref.shape[0]} values for {tokens} tokens")
    durations = read_values(arrays["durations"])
    if durations.min() < 0:
        raise BadDataError("a duration is negative")
    if durations.sum() != frames:
        raise BadDataError(f"its durations add up to {durations.sum()}, not to its {frames} frames")
    for name, value, actual in (("text", text_length, tokens), ("speech", speech_length, frames)):
        if (stated := read_values(_tensor(f"{name} length", value, 1))[0]) != actual:
            raise BadDataError(f"its {name} length is stated as {stated}, but is {actual}")
    return arrays


def _common_arrays(text: Any, codes: ArrayRef, embedding: Any) -> _Arrays:
    # The caller knows the axis order. The shape cannot show it for a clip of 24 frames.
    if codes.shape[0] != _CODEBOOKS:
        raise BadDataError(f"its codes have {codes.shape[0]} codebooks, not {_CODEBOOKS}")
    name = "speaker_embedding"
    return {
        "text": _tensor("text", text, 2).transposed(),
        "codes": codes,
        name: _finite(name, _tensor(name, embedding, 1)),
    }


def _tensor(name: str, value: Any, axes: int) -> ArrayRef:
    if not isinstance(value, ArrayRef):
        raise BadDataError(f"`{name}` is not a tensor")
    ref = squeezed(value, 1) if axes == 1 else value
    if len(ref.shape) != axes or 0 in ref.shape:
        raise BadDataError(f"`{name}` has the shape {list(value.shape)}")
    return ref


def _finite(name: str, ref: ArrayRef) -> ArrayRef:
    if not np.isfinite(read_values(ref)).all():
        raise BadDataError(f"`{name}` holds NaN or infinity")
    return ref


FORMAT = CorpusFormat("toucan", recognises, read, recipe="toucan")
