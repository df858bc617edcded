"""Reads TFRecord shards of `wav`, `mel`, `sid` and `txt`, as waveglow-vqvae writes them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from itertools import count
from pathlib import Path
from statistics import mode as most_common
from typing import BinaryIO

import msgspec
import numpy as np

from feeder._codecs import tfrecord
from feeder._codecs.array_refs import AUDIO, ArrayRef
from feeder._codecs.tfrecord import (
    DamagedRecord,
    DecompressionError,
    ExampleFeature,
    MalformedExampleError,
    Record,
    parse_example,
)
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, FrameTiming, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import walk
from feeder._io.source import BadDataError, open_file

# Shards store no settings, so these defaults of their writer are assumed.
_SAMPLE_RATE = 22_050
_HOP_LENGTH = 256
_CHANNELS = 80

_SUFFIXES = (".tfrecord", ".tfrecords")
_SHARD_NAME = re.compile(
    r"(?P<prefix>.+)_(?P<mode>train|eval)_(?P<index>[0-9]{4,9})_of_(?P<count>[0-9]{4,9})\.tfrecord"
)


class TfrecordClip(msgspec.Struct, array_like=True):
    """One record of a TFRecord shard: where its audio and mel are, its tokens and its labels."""

    number: int
    offset: int
    wav: ArrayRef
    mel: ArrayRef | None
    """The mel as a flat array, because a record does not store its shape."""
    txt: list[int]
    scalars: dict[str, int]


class TfrecordShard(msgspec.Struct, array_like=True):
    """The result of scanning one TFRecord file: its clips and its damaged records."""

    plain_path: str
    """The file itself, or its decompressed copy in the cache."""
    clips: list[TfrecordClip] = []
    damage: list[DamagedRecord] = []
    decompression_errors: list[str] = []


def recognises(corpus: CorpusFiles) -> bool:
    if not corpus.path.is_dir():
        return _is_shard(corpus.path.name)
    return any(map(_is_shard, next(corpus.folders()).files))


def read(corpus: CorpusFiles) -> Entries:
    modes, unmatched = _find_shards(corpus)
    for path in unmatched:
        yield SkippedClip(str(path), 0, "not named like ljs_train_0000_of_0004.tfrecord")
    shards = _scan_shards(corpus, list(modes))
    clips = [clip for shard in shards if isinstance(shard, TfrecordShard) for clip in shard.clips]
    hop, channels = _frame_sizes(clips)
    corpus.metadata.sample_rate = _SAMPLE_RATE
    corpus.metadata.timing["mel"] = FrameTiming(_SAMPLE_RATE, hop)
    has_speakers = any(clip.scalars["sid"] for clip in clips)
    for (path, mode), shard in zip(modes.items(), shards, strict=True):
        if isinstance(shard, SkippedClip):
            yield shard
            continue
        damage = list(shard.damage)
        for clip in shard.clips:
            if cause := _find_mismatch(clip, hop, channels):
                damage.append(DamagedRecord(clip.number, clip.offset, cause))
                continue
            yield ClipEntry(
                file=str(path),
                id=f"{path.name}:{clip.number}",
                speaker=str(clip.scalars["sid"]) if has_speakers else "",
                extras={name: str(value) for name, value in clip.scalars.items()} | {"mode": mode},
                arrays=_arrays(clip, channels),
            )
        within = "" if shard.plain_path == str(path) else " of the unpacked file"
        for number, offset, cause in sorted(damage):
            yield SkippedClip(
                str(path), 0, f"record {number}, at offset {offset:,}{within}: {cause}"
            )
        yield from (SkippedClip(str(path), 0, cause) for cause in shard.decompression_errors)


def _find_shards(corpus: CorpusFiles) -> tuple[dict[Path, str], list[Path]]:
    """Returns the shards in order, each with its mode, and the files that belong to no set.

    The file names tell which shards make up a set, and whether one is missing.
    """
    is_folder = corpus.path.is_dir()
    named = None if is_folder else _SHARD_NAME.fullmatch(corpus.path.name)
    if not is_folder and not named:
        return {corpus.path: "train"}, []
    folder = next(walk(corpus.path if is_folder else corpus.path.parent, corpus.watcher))
    sets: dict[str, list[re.Match[str]]] = defaultdict(list)
    unmatched = []
    for name in filter(_is_shard, folder.files):
        if match := _SHARD_NAME.fullmatch(name):
            sets[match["prefix"]].append(match)
        elif is_folder:
            unmatched.append(folder.path / name)
    if not named and len(sets) > 1:
        raise DataError(
            f"{folder.path} holds the shards of several sets: {', '.join(sets)}. Set the corpus's "
            "`path` to one shard. Feeder then reads all shards with the same prefix."
        )
    shards = sets[named["prefix"] if named else min(sets, default="")]
    for mode in sorted({each["mode"] for each in shards}):
        _check_complete([each for each in shards if each["mode"] == mode], folder.path)
    return {folder.path / each.string: each["mode"] for each in shards}, unmatched


def _check_complete(shards: list[re.Match[str]], folder: Path) -> None:
    first = shards[0]
    total = int(first["count"])
    present = set()
    for each in shards:
        index = int(each["index"])
        if int(each["count"]) != total or index >= total or index in present:
            raise DataError(
                f"{folder / each.string} does not fit a set of {total} shards, numbered from 0. "
                "Remove the shards of other runs, or write the set again."
            )
        present.add(index)
    if len(present) < total:
        missing = next(index for index in count() if index not in present)
        raise DataError(
            f"{folder} has only {len(present)} of {total} shards, and lacks "
            f"{first['prefix']}_{first['mode']}_{missing:04}_of_{total:04}.tfrecord. Copy all "
            "shards, including the empty ones."
        )


def _is_shard(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _scan_shards(corpus: CorpusFiles, paths: list[Path]) -> list[TfrecordShard | SkippedClip]:
    names = list(map(str, paths))
    for name in names:
        corpus.watcher.add(name)
    scan_shard = partial(_scan_shard, corpus)
    shards = list(corpus.scan(names, scan_shard, TfrecordShard, "tfrecord-1"))
    for at, shard in enumerate(shards):
        # The decompressed copy may have been deleted to free space.
        if isinstance(shard, TfrecordShard) and not Path(shard.plain_path).exists():
            shards[at] = scan_shard(names[at])
    for shard in shards:
        if isinstance(shard, TfrecordShard):
            corpus.watcher.add(Path(shard.plain_path).parent)
    return shards


def _scan_shard(corpus: CorpusFiles, path: str) -> TfrecordShard:
    """Finds where each record's audio and mel lie in a shard, and which records are damaged."""
    shard = TfrecordShard(path)
    with open_file(path) as file:
        if tfrecord.is_compressed(file):
            shard.plain_path = corpus.unpack(path, _decompress_intact_part(file, shard))
    with open_file(shard.plain_path) as file:
        for record in tfrecord.read_records(file):
            if isinstance(record, DamagedRecord):
                shard.damage.append(record)
                continue
            try:
                shard.clips.append(_clip(record, shard.plain_path))
            except (MalformedExampleError, BadDataError) as error:
                cause = (
                    f"not an Example: {error}"
                    if isinstance(error, MalformedExampleError)
                    else str(error)
                )
                shard.damage.append(DamagedRecord(record.number, record.offset, cause))
    return shard


def _decompress_intact_part(file: BinaryIO, shard: TfrecordShard) -> Iterator[bytes]:
    """Yields the bytes before any damage. The records' own checksums then validate them."""
    try:
        yield from tfrecord.unpack(file)
    except DecompressionError as error:
        shard.decompression_errors.append(str(error))


def _clip(record: Record, path: str) -> TfrecordClip:
    features = parse_example(record.payload)
    if "wav" not in features:
        raise BadDataError(f"no feature `wav`; it has {', '.join(features)[:200] or 'none'}")
    txt, sid = (features.pop(key, ExampleFeature()) for key in ("txt", "sid"))
    if txt.strings or txt.floats:
        raise BadDataError("`txt` is not a list of integers")
    if sid.strings or sid.floats or len(sid.integers) > 1:
        raise BadDataError("`sid` is not one integer")
    wav = _floats("wav", features["wav"], record, path)
    mel = _floats("mel", features["mel"], record, path) if "mel" in features else None
    scalars = {key: each.integers[0] for key, each in features.items() if len(each.integers) == 1}
    # The writer leaves out speaker 0, and its reader takes a missing text for [0].
    scalars["sid"] = sid.integers[0] if sid.integers else 0
    return TfrecordClip(record.number, record.offset, wav, mel, txt.integers or [0], scalars)


def _floats(key: str, feature: ExampleFeature, record: Record, path: str) -> ArrayRef:
    if len(feature.strings) != 1:
        raise BadDataError(f"`{key}` is not one byte string")
    (span,) = feature.strings
    size = span.stop - span.start
    if not size or size % 4:
        raise BadDataError(
            f"`{key}` has {size:,} bytes, which is not a whole number of float32 values"
        )
    values = np.frombuffer(record.payload, "<f4", size // 4, span.start)
    if not np.isfinite(values).all():
        raise BadDataError(f"`{key}` holds NaN or infinity")
    offset = record.payload_offset + span.start
    return ArrayRef(path, "<f4", values.shape, offset, checksum=record.checksum)


def _frame_sizes(clips: list[TfrecordClip]) -> tuple[int, int]:
    """Infers the hop length and the number of mel channels from the records' sizes.

    A record of T frames has T * hop samples and T * channels values. That is ambiguous only if all
    T share a factor, and then the writer's defaults decide.
    """
    sizes = [(clip.wav.shape[0], clip.mel.shape[0]) for clip in clips if clip.mel]
    ratios = [Fraction(*size) for size in sizes]
    usual = most_common(ratios) if ratios else None
    if usual is None or 2 * ratios.count(usual) <= len(ratios):
        return _HOP_LENGTH, _CHANNELS
    samples = math.gcd(*(n for (n, _), ratio in zip(sizes, ratios, strict=True) if ratio == usual))
    for hop in (_CHANNELS * usual, Fraction(_HOP_LENGTH)):
        if hop % usual.numerator == 0 and samples % hop == 0:
            return int(hop), int(hop / usual)
    return samples, int(samples / usual)


def _find_mismatch(clip: TfrecordClip, hop: int, channels: int) -> str | None:
    frames, rest = divmod(clip.wav.shape[0], hop)
    if clip.mel is None or (not rest and clip.mel.shape[0] == frames * channels):
        return None
    return (
        f"`wav` has {clip.wav.shape[0]:,} samples and `mel` {clip.mel.shape[0]:,} values, "
        f"which are not the same number of frames of {hop} samples and {channels} channels"
    )


def _arrays(clip: TfrecordClip, channels: int) -> dict[str, ArrayRef]:
    arrays = {AUDIO: clip.wav, "txt": ArrayRef.inline(np.array(clip.txt, np.int64))}
    if clip.mel:
        shape = (clip.mel.shape[0] // channels, channels)
        arrays["mel"] = msgspec.structs.replace(clip.mel, shape=shape).transposed()
    return arrays


FORMAT = CorpusFormat("tfrecord", recognises, read, recipe="waveglow")
