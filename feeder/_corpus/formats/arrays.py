"""Reads a folder with one `.npy` or `.npz` file for each clip. Time is each array's first axis."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from feeder._codecs.array_refs import AUDIO, MEL
from feeder._codecs.audio_info import MAX_SAMPLE_RATE
from feeder._codecs.numpy_files import NumpyFileContents, scan_numpy_file
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, FrameTiming, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import one_line, stem
from feeder._io.source import BadDataError

_SUFFIXES = (".npy", ".npz")
_NPY_ARRAY_NAMES = {1: "values", 2: MEL}
"""The name that the array of an `.npy` file gets, by its number of axes."""
_SLACK_FRAMES = 2
_DTYPES_WITHOUT_SCALE = ("b1", "i8", "u2", "u4", "u8")
"""No audio format uses these types, so their full scale would be a guess."""


def recognises(corpus: CorpusFiles) -> bool:
    folders = corpus.folders() if corpus.path.is_dir() else ()
    return any(_is_array_name(name) for folder in folders for name in folder.files)


def read(corpus: CorpusFiles) -> Entries:
    ids = {
        folder.path_of(name): "/".join((*folder.parts, stem(name)))
        for folder in corpus.folders()
        for name in filter(_is_array_name, folder.files)
    }
    found = corpus.scan(list(ids), scan_numpy_file, NumpyFileContents, "numpy-1")
    clips = [_clip(path, id, each) for (path, id), each in zip(ids.items(), found, strict=True)]
    usable = [clip for clip in clips if not isinstance(clip, SkippedClip)]
    entries = [entry for entry, _ in usable]
    _check_time_is_first(entries, corpus)

    metadata = corpus.metadata
    rates = Counter(entry.sample_rate for entry in entries if entry.sample_rate)
    hops = Counter(hop for _, hop in usable if hop)
    metadata.sample_rate = max(rates, key=rates.__getitem__, default=None)
    timing = None
    if metadata.sample_rate and hops:
        timing = FrameTiming(metadata.sample_rate, max(hops, key=hops.__getitem__))
        metadata.timing = dict.fromkeys(_timed_names(entries, timing.hop_length), timing)
        metadata.made_with[MEL] = dict(timing._asdict())
    for clip in clips:
        yield clip if isinstance(clip, SkippedClip) else _check_timing(*clip, timing)


def _is_array_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _clip(
    path: str, id: str, found: NumpyFileContents | SkippedClip
) -> tuple[ClipEntry, int | None] | SkippedClip:
    """Returns a file's entry, and the hop length that the file states."""
    if isinstance(found, SkippedClip):
        return found
    if not found.arrays:
        return SkippedClip(path, 0, "it holds no array")
    for ref in found.arrays.values():
        if len(ref.shape) > 2:
            return SkippedClip(path, 0, f"an array has more than two axes: {list(ref.shape)}")
    columns = dict(found.scalars)
    try:
        rate, hop = (_pop_positive_int(columns, name) for name in FrameTiming._fields)
    except BadDataError as error:
        return SkippedClip(path, 0, str(error))
    if rate and AUDIO in found.arrays and found.arrays[AUDIO].dtype[1:] in _DTYPES_WITHOUT_SCALE:
        return SkippedClip(
            path,
            0,
            f"`{AUDIO}` has a type whose amplitude range is unknown; save it as float32 or int16",
        )
    entry = ClipEntry(
        file=path,
        id=id,
        text=one_line(columns.pop("text", "")),
        speaker=columns.pop("speaker", ""),
        language=columns.pop("language", ""),
        extras=columns,
        arrays={
            name or _NPY_ARRAY_NAMES[len(ref.shape)]: ref.transposed()
            for name, ref in found.arrays.items()
        },
        sample_rate=rate,
    )
    return entry, hop


def _pop_positive_int(columns: dict[str, str], name: str) -> int | None:
    if (cell := columns.pop(name, None)) is None:
        return None
    digits = cell.removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 10 and 0 < int(digits) <= MAX_SAMPLE_RATE):
        raise BadDataError(
            f"`{name}` is not a whole number from 1 to {MAX_SAMPLE_RATE:,}: {cell[:40]}"
        )
    return int(digits)


def _check_timing(
    entry: ClipEntry, hop: int | None, usual: FrameTiming | None
) -> ClipEntry | SkippedClip:
    if usual is None:
        return entry
    own = FrameTiming(entry.sample_rate or usual.sample_rate, hop or usual.hop_length)
    if own == usual:
        return entry
    return SkippedClip(
        entry.file,
        0,
        f"a different hop length or sample rate than most clips: a hop of {own.hop_length} at "
        f"{own.sample_rate:,} Hz, not {usual.hop_length} at {usual.sample_rate:,} Hz",
    )


def _timed_names(entries: Sequence[ClipEntry], hop: int) -> list[str]:
    """Names the arrays that have one frame per hop in most clips, unlike tokens or embeddings."""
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


def _check_time_is_first(entries: Sequence[ClipEntry], corpus: CorpusFiles) -> None:
    """Raises for mels saved as [D, T], of which only the few with one length would be usable."""
    shapes = defaultdict[str, Counter[tuple[int, ...]]](Counter)
    for entry in entries:
        for name, ref in entry.arrays.items():
            if len(ref.shape) == 2:
                shapes[name][ref.shape] += 1
    for name, counts in shapes.items():
        (size, *others) = {shape[-1] for shape in counts}
        if not others and 2 * max(counts.values()) <= counts.total():
            raise DataError(
                f"The arrays `{name}` in {corpus.path} all have {size} rows and differ in their "
                f"columns, so time seems to be their last axis. Save them as [frames, {size}]."
            )


FORMAT = CorpusFormat("arrays", recognises, read)
