"""TFRecord shards of `wav`, `mel`, `sid` and `txt`, as waveglow-vqvae writes them."""

import math
from fractions import Fraction
from functools import partial
from pathlib import Path
from statistics import mode as most_common

import msgspec
import numpy as np

from feeder._corpus.entry import Entries, Entry, Skipped
from feeder._corpus.formats.shard_records import Clip, Shard, look_through
from feeder._corpus.formats.shard_sets import find_shards, is_shard
from feeder._corpus.formats.source import Format, Source
from feeder._corpus.stored.refs import AUDIO, ArrayRef, Timing
from feeder._corpus.stored.tfrecord import Damage

# The writer's defaults. Shards store no settings.
_SAMPLE_RATE = 22_050
_HOP_LENGTH = 256
_CHANNELS = 80


def recognises(source: Source) -> bool:
    if not source.path.is_dir():
        return is_shard(source.path.name)
    return any(map(is_shard, next(source.folders()).files))


def read(source: Source) -> Entries:
    modes, strays = find_shards(source)
    for path in strays:
        yield Skipped(str(path), 0, "not named like ljs_train_0000_of_0004.tfrecord")
    shards = _examine(source, list(modes))
    clips = [clip for shard in shards if isinstance(shard, Shard) for clip in shard.clips]
    hop, channels = _frame_sizes(clips)
    source.facts.sample_rate = _SAMPLE_RATE
    source.facts.timing["mel"] = Timing(_SAMPLE_RATE, hop)
    has_speakers = any(clip.scalars["sid"] for clip in clips)
    for (path, mode), shard in zip(modes.items(), shards, strict=True):
        if isinstance(shard, Skipped):
            yield shard
            continue
        damage = list(shard.damage)
        for clip in shard.clips:
            if fault := _disagreement(clip, hop, channels):
                damage.append(Damage(clip.number, clip.offset, fault))
                continue
            yield Entry(
                file=str(path),
                id=f"{path.name}:{clip.number}",
                speaker=str(clip.scalars["sid"]) if has_speakers else "",
                extras={name: str(value) for name, value in clip.scalars.items()} | {"mode": mode},
                arrays=_arrays(clip, channels),
            )
        within = "" if shard.plain == str(path) else " of the unpacked file"
        for number, offset, cause in sorted(damage):
            yield Skipped(str(path), 0, f"record {number}, at offset {offset:,}{within}: {cause}")
        yield from (Skipped(str(path), 0, fault) for fault in shard.stream_faults)


def _examine(source: Source, paths: list[Path]) -> list[Shard | Skipped]:
    names = list(map(str, paths))
    for name in names:
        source.watch.add(name)
    look = partial(look_through, source)
    shards = list(source.examine(names, look, Shard, "tfrecord-1"))
    for at, shard in enumerate(shards):
        if isinstance(shard, Shard) and not Path(shard.plain).exists():  # removed to free space
            shards[at] = look(names[at])
    for shard in shards:
        if isinstance(shard, Shard):
            source.watch.add(Path(shard.plain).parent)
    return shards


def _frame_sizes(clips: list[Clip]) -> tuple[int, int]:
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


def _disagreement(clip: Clip, hop: int, channels: int) -> str | None:
    frames, rest = divmod(clip.wav.shape[0], hop)
    if clip.mel is None or (not rest and clip.mel.shape[0] == frames * channels):
        return None
    return (
        f"`wav` has {clip.wav.shape[0]:,} samples and `mel` {clip.mel.shape[0]:,} values, "
        f"which are not the same number of frames of {hop} samples and {channels} channels"
    )


def _arrays(clip: Clip, channels: int) -> dict[str, ArrayRef]:
    arrays = {AUDIO: clip.wav, "txt": ArrayRef.inline(np.array(clip.txt, np.int64))}
    if clip.mel:
        shape = (clip.mel.shape[0] // channels, channels)
        arrays["mel"] = msgspec.structs.replace(clip.mel, shape=shape).transposed()
    return arrays


FORMAT = Format("tfrecord", recognises, read, recipe="waveglow")
