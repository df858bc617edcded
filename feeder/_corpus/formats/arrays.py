"""A folder of `.npy` or `.npz` files, one for each clip, with time as each array's first axis."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence

from feeder._corpus.audio import Unreadable
from feeder._corpus.audio.layout import MAX_SAMPLE_RATE
from feeder._corpus.entry import Entries, Entry, Skipped
from feeder._corpus.formats.source import Format, Source
from feeder._corpus.formats.tree import one_line, stem
from feeder._corpus.stored.numpy_files import Contents, look_into
from feeder._corpus.stored.refs import AUDIO, MEL, Timing
from feeder._errors import DataError

_SUFFIXES = (".npy", ".npz")
_SOLE_NAMES = {1: "values", 2: MEL}
"""For the array of an `.npy` file, by its number of axes."""
_SLACK_FRAMES = 2
_UNSCALED = ("b1", "i8", "u2", "u4", "u8")
"""No audio format uses these, so their full scale would be a guess."""


def recognises(source: Source) -> bool:
    folders = source.folders() if source.path.is_dir() else ()
    return any(_is_array_name(name) for folder in folders for name in folder.files)


def read(source: Source) -> Entries:
    ids = {
        f"{folder.path}{os.sep}{name}": "/".join((*folder.parts, stem(name)))
        for folder in source.folders()
        for name in filter(_is_array_name, folder.files)
    }
    found = source.examine(list(ids), look_into, Contents, "numpy-1")
    clips = [_clip(path, id, each) for (path, id), each in zip(ids.items(), found, strict=True)]
    usable = [clip for clip in clips if not isinstance(clip, Skipped)]
    entries = [entry for entry, _ in usable]
    _refuse_time_last(entries, source)

    facts = source.facts
    rates = Counter(entry.sample_rate for entry in entries if entry.sample_rate)
    hops = Counter(hop for _, hop in usable if hop)
    facts.sample_rate = max(rates, key=rates.__getitem__, default=None)
    timing = None
    if facts.sample_rate and hops:
        timing = Timing(facts.sample_rate, max(hops, key=hops.__getitem__))
        facts.timing = dict.fromkeys(_timed_names(entries, timing.hop_length), timing)
        facts.made_with[MEL] = dict(timing._asdict())
    for clip in clips:
        yield clip if isinstance(clip, Skipped) else _in_step(*clip, timing)


def _is_array_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _clip(path: str, id: str, found: Contents | Skipped) -> tuple[Entry, int | None] | Skipped:
    """A file's entry, and the hop length that it states."""
    if isinstance(found, Skipped):
        return found
    if not found.arrays:
        return Skipped(path, 0, "it holds no array")
    for ref in found.arrays.values():
        if len(ref.shape) > 2:
            return Skipped(path, 0, f"an array has more than two axes: {list(ref.shape)}")
    columns = dict(found.scalars)
    try:
        rate, hop = (_count(columns, name) for name in Timing._fields)
    except Unreadable as error:
        return Skipped(path, 0, str(error))
    if rate and AUDIO in found.arrays and found.arrays[AUDIO].dtype[1:] in _UNSCALED:
        return Skipped(path, 0, f"`{AUDIO}` has no known full scale; save it as float32 or int16")
    entry = Entry(
        file=path,
        id=id,
        text=one_line(columns.pop("text", "")),
        speaker=columns.pop("speaker", ""),
        language=columns.pop("language", ""),
        extras=columns,
        arrays={
            name or _SOLE_NAMES[len(ref.shape)]: ref.transposed()
            for name, ref in found.arrays.items()
        },
        sample_rate=rate,
    )
    return entry, hop


def _count(columns: dict[str, str], name: str) -> int | None:
    if (cell := columns.pop(name, None)) is None:
        return None
    digits = cell.removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 10 and 0 < int(digits) <= MAX_SAMPLE_RATE):
        raise Unreadable(f"`{name}` is no whole number from 1 to {MAX_SAMPLE_RATE:,}: {cell[:40]}")
    return int(digits)


def _in_step(entry: Entry, hop: int | None, usual: Timing | None) -> Entry | Skipped:
    if usual is None:
        return entry
    own = Timing(entry.sample_rate or usual.sample_rate, hop or usual.hop_length)
    if own == usual:
        return entry
    return Skipped(
        entry.file,
        0,
        f"another timing than most clips: a hop of {own.hop_length} at {own.sample_rate:,} Hz, "
        f"not {usual.hop_length} at {usual.sample_rate:,} Hz",
    )


def _timed_names(entries: Sequence[Entry], hop: int) -> list[str]:
    """The arrays that have a frame for each hop in most clips, unlike tokens or an embedding."""
    votes = Counter[str]()
    for entry in entries:
        lengths = {name: ref.shape[-1] for name, ref in entry.arrays.items()}
        if (samples := lengths.pop(AUDIO, None)) is not None:
            frames = samples // hop
        else:
            matrices = [ref.shape[-1] for ref in entry.arrays.values() if len(ref.shape) == 2]
            frames = max(matrices or lengths.values())
        frames = lengths.get(MEL, frames)
        for name, length in lengths.items():
            votes[name] += 1 if abs(length - frames) <= _SLACK_FRAMES else -1
    return sorted(name for name, balance in votes.items() if balance > 0)


def _refuse_time_last(entries: Sequence[Entry], source: Source) -> None:
    """Mels saved as [D, T] would leave only the few clips that share one length."""
    shapes = defaultdict[str, Counter[tuple[int, ...]]](Counter)
    for entry in entries:
        for name, ref in entry.arrays.items():
            if len(ref.shape) == 2:
                shapes[name][ref.shape] += 1
    for name, counts in shapes.items():
        (size, *others) = {shape[-1] for shape in counts}
        if not others and 2 * max(counts.values()) <= counts.total():
            raise DataError(
                f"The arrays `{name}` in {source.path} all have {size} rows and differ in their "
                f"columns, so time seems to be their last axis. Save them as [frames, {size}]."
            )


FORMAT = Format("arrays", recognises, read)
