"""Looks through one TFRecord shard: where each record's audio and mel lie, and what is damaged."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from feeder._corpus.audio import Unreadable
from feeder._corpus.formats.source import Source
from feeder._corpus.stored import tfrecord
from feeder._corpus.stored.example import Feature, Malformed, parse_example
from feeder._corpus.stored.refs import ArrayRef
from feeder._corpus.stored.tfrecord import BrokenStream, Damage, Record


class Clip(msgspec.Struct, array_like=True):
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
    clips: list[Clip] = []
    damage: list[Damage] = []
    stream_faults: list[str] = []


def look_through(source: Source, path: str) -> Shard:
    shard = Shard(path)
    with Path(path).open("rb") as file:
        if tfrecord.is_compressed(file):
            shard.plain = source.unpack(path, _sound_part(file, shard))
    with Path(shard.plain).open("rb") as file:
        for record in tfrecord.read_records(file):
            if isinstance(record, Damage):
                shard.damage.append(record)
                continue
            try:
                shard.clips.append(_clip(record, shard.plain))
            except (Malformed, Unreadable) as error:
                cause = f"not an Example: {error}" if isinstance(error, Malformed) else str(error)
                shard.damage.append(Damage(record.number, record.offset, cause))
    return shard


def _sound_part(file: BinaryIO, shard: Shard) -> Iterator[bytes]:
    """The records before a break are as good as their own checksums say."""
    try:
        yield from tfrecord.unpack(file)
    except BrokenStream as error:
        shard.stream_faults.append(str(error))


def _clip(record: Record, path: str) -> Clip:
    features = parse_example(record.payload)
    if "wav" not in features:
        raise Unreadable(f"no feature `wav`; it has {', '.join(features)[:200] or 'none'}")
    txt, sid = (features.pop(key, Feature()) for key in ("txt", "sid"))
    if txt.strings or txt.floats:
        raise Unreadable("`txt` is not a list of integers")
    if sid.strings or sid.floats or len(sid.integers) > 1:
        raise Unreadable("`sid` is not one integer")
    wav = _floats("wav", features["wav"], record, path)
    mel = _floats("mel", features["mel"], record, path) if "mel" in features else None
    scalars = {key: each.integers[0] for key, each in features.items() if len(each.integers) == 1}
    # The writer leaves out speaker 0, and its reader takes a missing text for [0].
    scalars["sid"] = sid.integers[0] if sid.integers else 0
    return Clip(record.number, record.offset, wav, mel, txt.integers or [0], scalars)


def _floats(key: str, feature: Feature, record: Record, path: str) -> ArrayRef:
    if len(feature.strings) != 1:
        raise Unreadable(f"`{key}` is not one byte string")
    (place,) = feature.strings
    size = place.stop - place.start
    if not size or size % 4:
        raise Unreadable(f"`{key}` has {size:,} bytes, which are no float32 values")
    values = np.frombuffer(record.payload, "<f4", size // 4, place.start)
    if not np.isfinite(values).all():
        raise Unreadable(f"`{key}` holds NaN or infinity")
    offset = record.payload_offset + place.start
    return ArrayRef(path, "<f4", values.shape, offset, checksum=record.checksum)
