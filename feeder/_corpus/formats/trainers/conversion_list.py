"""Reads singing conversion's inference list: frame ranges of patterns, and target singers."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from feeder._codecs.array_refs import AUDIO, ArrayRef
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, FrameTiming, SkippedClip
from feeder._corpus.formats.trainers.pattern_files import Pattern, load_metadata, load_pattern
from feeder._corpus.formats.trainers.tsv import ColumnParsers, listed_file, read_rows, whole_number
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._io.urls import as_path

_DEFAULT_TIMING = FrameTiming(24_000, 256)
_FRAME_ARRAYS = ("mel", "pitch")
_ROW = re.compile(r'^[^\t\n]*\t[^\t\n]*\.pickle[ "]*\t', re.IGNORECASE | re.MULTILINE)


def recognises(corpus: CorpusFiles) -> bool:
    return corpus.path.is_file() and _ROW.search(corpus.opening) is not None


def read(corpus: CorpusFiles) -> Entries:
    columns: ColumnParsers = {
        "source_label": str,
        "pattern": partial(_pattern_path, corpus),
        "target_label": str,
        "speaker_id": whole_number,
        "start": whole_number,
        "end": whole_number,
    }
    rows = list(read_rows(corpus, corpus.path, columns))
    paths = sorted({row[1]["pattern"] for row in rows if not isinstance(row, SkippedClip)})
    found = corpus.scan(paths, load_pattern, Pattern, "conversion-1")
    patterns = dict(zip(paths, found, strict=True))
    timing = _timing(corpus, {as_path(path).parent for path in paths})
    corpus.metadata.sample_rate = timing.sample_rate
    corpus.metadata.timing |= dict.fromkeys(_FRAME_ARRAYS, timing)
    for row in rows:
        if isinstance(row, SkippedClip):
            yield row
            continue
        line, values = row
        try:
            arrays = _arrays(patterns[values["pattern"]], values, timing.hop_length)
        except ValueError as error:
            yield SkippedClip(str(corpus.path), line, f"{error}: {values['pattern']}")
            continue
        extras = {
            name: str(values[name]) for name in ("source_label", "target_label", "speaker_id")
        }
        id = f"{corpus.path.name}:{line}"
        yield ClipEntry(file=str(corpus.path), line=line, id=id, arrays=arrays, extras=extras)


def _pattern_path(corpus: CorpusFiles, cell: str) -> str:
    path = corpus.path.parent / listed_file(corpus, cell)
    corpus.watcher.add(path)
    return str(path)


def _timing(corpus: CorpusFiles, folders: Iterable[Path]) -> FrameTiming:
    """Reads the timing from the `METADATA.PICKLE` beside the patterns, which state none."""
    files = {}
    for file in sorted(folder / "METADATA.PICKLE" for folder in folders):
        corpus.watcher.add(file)
        if file.is_file():
            metadata = load_metadata(file)
            files[FrameTiming(metadata.sample_rate, metadata.hop_length)] = str(file)
    if len(files) > 1:
        raise DataError(
            f"{corpus.path} names patterns of several sample rates or hop lengths: see "
            f"{' and '.join(files.values())}. Make a separate list for each."
        )
    return next(iter(files), _DEFAULT_TIMING)


def _arrays(
    pattern: Pattern | SkippedClip, values: dict[str, Any], hop: int
) -> dict[str, ArrayRef]:
    if isinstance(pattern, SkippedClip):
        raise ValueError(pattern.cause)
    if missing := {AUDIO, *_FRAME_ARRAYS} - pattern.arrays.keys():
        raise ValueError(f"it has no {min(missing)}")
    framed = {name: pattern.arrays[name].transposed() for name in _FRAME_ARRAYS}
    audio = pattern.arrays[AUDIO]
    frames = min(ref.shape[-1] for ref in framed.values())
    if abs(frames - audio.shape[0] // hop) > 1:
        raise ValueError(f"its {audio.shape[0]:,} samples are not {frames:,} frames of {hop}")
    start, end = values["start"], values["end"]
    if not start < end <= frames or start * hop >= audio.shape[0]:
        raise ValueError(f"frames {start} to {end} are outside its {frames} frames")
    arrays = {name: _slice_frames(ref, start, end) for name, ref in framed.items()}
    return arrays | {AUDIO: _slice_frames(audio, start * hop, min(end * hop, audio.shape[0]))}


def _slice_frames(ref: ArrayRef, start: int, stop: int) -> ArrayRef:
    return replace(
        ref,
        shape=(*ref.shape[:-1], stop - start),
        strides=ref.byte_strides,
        offset=ref.offset + start * ref.byte_strides[-1],
        checksum=ref.checksum ^ start,  # so that another range has another digest
    )


FORMAT = CorpusFormat("conversion-list", recognises, read)
