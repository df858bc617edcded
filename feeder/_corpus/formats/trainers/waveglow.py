"""TFRecord shards of `wav`, `mel`, `sid` and `txt`, as waveglow-vqvae writes them."""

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
from feeder._io.source import BadDataError

# The writer's defaults. Shards store no settings.
_SAMPLE_RATE = 22_050
_HOP_LENGTH = 256
_CHANNELS = 80


class ShardClip(msgspec.Struct, array_like=True):
    number: int
    offset: int
    wav: ArrayRef
    mel: ArrayRef | None
    """Flat, as a record does not store its shape."""
    txt: list[int]
    scalars: dict[str, int]


class Shard(msgspec.Struct, array_like=True):
    plain: str
    """The file itself, or its unpacked copy."""
    clips: list[ShardClip] = []
    damage: list[DamagedRecord] = []
    stream_faults: list[str] = []


def recognises(source: CorpusFiles) -> bool:
    if not source.path.is_dir():
        return is_shard(source.path.name)
    return any(map(is_shard, next(source.folders()).files))


def read(source: CorpusFiles) -> Entries:
    modes, strays = find_shards(source)
    for path in strays:
        yield SkippedClip(str(path), 0, "not named like ljs_train_0000_of_0004.tfrecord")
    shards = _examine(source, list(modes))
    clips = [clip for shard in shards if isinstance(shard, Shard) for clip in shard.clips]
    hop, channels = _frame_sizes(clips)
    source.metadata.sample_rate = _SAMPLE_RATE
    source.metadata.timing["mel"] = FrameTiming(_SAMPLE_RATE, hop)
    has_speakers = any(clip.scalars["sid"] for clip in clips)
    for (path, mode), shard in zip(modes.items(), shards, strict=True):
        if isinstance(shard, SkippedClip):
            yield shard
            continue
        damage = list(shard.damage)
        for clip in shard.clips:
            if fault := _disagreement(clip, hop, channels):
                damage.append(DamagedRecord(clip.number, clip.offset, fault))
                continue
            yield ClipEntry(
                file=str(path),
                id=f"{path.name}:{clip.number}",
                speaker=str(clip.scalars["sid"]) if has_speakers else "",
                extras={name: str(value) for name, value in clip.scalars.items()} | {"mode": mode},
                arrays=_arrays(clip, channels),
            )
        within = "" if shard.plain == str(path) else " of the unpacked file"
        for number, offset, cause in sorted(damage):
            yield SkippedClip(
                str(path), 0, f"record {number}, at offset {offset:,}{within}: {cause}"
            )
        yield from (SkippedClip(str(path), 0, fault) for fault in shard.stream_faults)


def _examine(source: CorpusFiles, paths: list[Path]) -> list[Shard | SkippedClip]:
    names = list(map(str, paths))
    for name in names:
        source.watcher.add(name)
    look = partial(look_through, source)
    shards = list(source.scan(names, look, Shard, "tfrecord-1"))
    for at, shard in enumerate(shards):
        if isinstance(shard, Shard) and not Path(shard.plain).exists():  # removed to free space
            shards[at] = look(names[at])
    for shard in shards:
        if isinstance(shard, Shard):
            source.watcher.add(Path(shard.plain).parent)
    return shards


def _frame_sizes(clips: list[ShardClip]) -> tuple[int, int]:
    """The hop and the channels: a record of T frames has T * hop samples and T * channels values.

    That leaves a choice only where all T share a factor. The writer's defaults then settle it.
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


def _disagreement(clip: ShardClip, hop: int, channels: int) -> str | None:
    frames, rest = divmod(clip.wav.shape[0], hop)
    if clip.mel is None or (not rest and clip.mel.shape[0] == frames * channels):
        return None
    return (
        f"`wav` has {clip.wav.shape[0]:,} samples and `mel` {clip.mel.shape[0]:,} values, "
        f"which are not the same number of frames of {hop} samples and {channels} channels"
    )


def _arrays(clip: ShardClip, channels: int) -> dict[str, ArrayRef]:
    arrays = {AUDIO: clip.wav, "txt": ArrayRef.inline(np.array(clip.txt, np.int64))}
    if clip.mel:
        shape = (clip.mel.shape[0] // channels, channels)
        arrays["mel"] = msgspec.structs.replace(clip.mel, shape=shape).transposed()
    return arrays


FORMAT = CorpusFormat("tfrecord", recognises, read, recipe="waveglow")


# MERGED: Looks through one TFRecord shard: where each record's audio and mel lie, and what is damaged.


def look_through(source: CorpusFiles, path: str) -> Shard:
    shard = Shard(path)
    with Path(path).open("rb") as file:
        if tfrecord.is_compressed(file):
            shard.plain = source.unpack(path, _sound_part(file, shard))
    with Path(shard.plain).open("rb") as file:
        for record in tfrecord.read_records(file):
            if isinstance(record, DamagedRecord):
                shard.damage.append(record)
                continue
            try:
                shard.clips.append(_clip(record, shard.plain))
            except (MalformedExampleError, BadDataError) as error:
                cause = (
                    f"not an Example: {error}"
                    if isinstance(error, MalformedExampleError)
                    else str(error)
                )
                shard.damage.append(DamagedRecord(record.number, record.offset, cause))
    return shard


def _sound_part(file: BinaryIO, shard: Shard) -> Iterator[bytes]:
    """The records before a break are as good as their own checksums say."""
    try:
        yield from tfrecord.unpack(file)
    except DecompressionError as error:
        shard.stream_faults.append(str(error))


def _clip(record: Record, path: str) -> ShardClip:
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
    return ShardClip(record.number, record.offset, wav, mel, txt.integers or [0], scalars)


def _floats(key: str, feature: ExampleFeature, record: Record, path: str) -> ArrayRef:
    if len(feature.strings) != 1:
        raise BadDataError(f"`{key}` is not one byte string")
    (place,) = feature.strings
    size = place.stop - place.start
    if not size or size % 4:
        raise BadDataError(f"`{key}` has {size:,} bytes, which are no float32 values")
    values = np.frombuffer(record.payload, "<f4", size // 4, place.start)
    if not np.isfinite(values).all():
        raise BadDataError(f"`{key}` holds NaN or infinity")
    offset = record.payload_offset + place.start
    return ArrayRef(path, "<f4", values.shape, offset, checksum=record.checksum)


# MERGED: Which TFRecord files make up a corpus. Their names say so, and whether one is missing.


SUFFIXES = (".tfrecord", ".tfrecords")

_NAME = re.compile(
    r"(?P<prefix>.+)_(?P<mode>train|eval)_(?P<index>[0-9]{4,9})_of_(?P<count>[0-9]{4,9})\.tfrecord"
)


def is_shard(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def find_shards(source: CorpusFiles) -> tuple[dict[Path, str], list[Path]]:
    """The corpus's shards in order, each with its mode; and those that belong to no set."""
    is_folder = source.path.is_dir()
    named = None if is_folder else _NAME.fullmatch(source.path.name)
    if not is_folder and not named:
        return {source.path: "train"}, []
    folder = next(walk(source.path if is_folder else source.path.parent, source.watcher))
    sets: dict[str, list[re.Match[str]]] = defaultdict(list)
    strays = []
    for name in filter(is_shard, folder.files):
        if match := _NAME.fullmatch(name):
            sets[match["prefix"]].append(match)
        elif is_folder:
            strays.append(folder.path / name)
    if not named and len(sets) > 1:
        raise DataError(
            f"{folder.path} holds the shards of several sets: {', '.join(sets)}. "
            "Let the corpus's `path` name one shard, which stands for all with its prefix."
        )
    shards = sets[named["prefix"] if named else min(sets, default="")]
    for mode in sorted({each["mode"] for each in shards}):
        _check_complete([each for each in shards if each["mode"] == mode], folder.path)
    return {folder.path / each.string: each["mode"] for each in shards}, strays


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
            f"{folder} has only {len(present)} of {total} shards, and lacks {first['prefix']}_"
            f"{first['mode']}_{missing:04}_of_{total:04}.tfrecord. Copy all, also empty ones."
        )
