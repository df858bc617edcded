"""Reads Lhotse Shar: files of cuts, each with a tar of the same number for every field."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache, partial
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from feeder._codecs.array_refs import ArrayRef
from feeder._corpus.entry import ClipEntry, Entries, FrameTiming, SkippedClip
from feeder._corpus.formats.lhotse import UnusableRecordError, convert_records, cut_entries
from feeder._corpus.parsing.files import CorpusFiles, Shard, sharded_format
from feeder._corpus.parsing.folders import CorpusFolder, one_line, stem
from feeder._corpus.parsing.json_records import JsonObject, json_to_text, read_records
from feeder._corpus.parsing.manifests import try_read_opening
from feeder._corpus.parsing.tar import TarMember, scan_tar

log = logging.getLogger("feeder")

_NAME = re.compile(r"(?P<field>[^.]+)(?P<number>\.\d+|)\.(tar|jsonl|jsonl\.gz)")
_CUTS, _RECORDING = "cuts", "recording"
_DESCRIPTIONS, _NO_DATA = (".json", ".nometa"), ".nodata"
_DEFAULT_RATE = 16_000

_Fields = dict[str, Path]
"""The files of one shard, by the name of their field."""
_Members = dict[str, list[TarMember]]
"""The members of one tar, by the id of their cut."""
_Item = TypeVar("_Item")


class _Turn(NamedTuple):
    """Which of the cuts with one id a cut is. Every field of a shard has the order of its cuts."""

    id: str
    number: int
    total: int

    def choose(self, items: list[_Item], place: str) -> _Item:
        if len(items) not in (1, self.total):
            raise UnusableRecordError(
                f"{place} has {len(items)} entries for the {self.total} cut(s) with the id "
                f"{self.id}, so they cannot be paired; write the shard again"
            )
        return items[self.number if len(items) > 1 else 0]


def recognises(corpus: CorpusFiles) -> bool:
    # Cuts that name their own audio files may lie beside any archive.
    return any(
        _CUTS in fields and '"shar"' in try_read_opening(fields[_CUTS], corpus.settings.encoding)
        for fields in _shard_files(corpus)
        if any(map(_is_tar, fields.values()))
    )


def shards(corpus: CorpusFiles) -> Iterator[Shard]:
    for fields in _shard_files(corpus):
        if cuts := fields.pop(_CUTS, None):
            corpus.watcher.add(cuts.parent)  # a field may be added
            if not corpus.metadata.sample_rate:
                _read_metadata(corpus, cuts)
            yield Shard((str(cuts), *map(str, fields.values())), read_shard)
        elif tar := fields.get(_RECORDING):
            yield Shard((str(tar),), report_missing_cuts)


def read_shard(corpus: CorpusFiles, cuts: str, *files: str) -> Entries:
    tars: dict[str, tuple[str, _Members]] = {}
    columns = defaultdict[str, dict[str, list[object]]](dict)
    for file in files:
        field = PurePath(file).name.partition(".")[0]
        if _is_tar(file):
            members, damage = scan_tar(file, probe=partial(_is_audio, field), arrays=True)
            tars[field] = file, {}
            for each in members:
                if not each.name.endswith(_DESCRIPTIONS):
                    tars[field][1].setdefault(stem(each.name), []).append(each)
            yield from filter(None, [damage])
            continue
        for record in read_records(corpus, file):
            if isinstance(record, SkippedClip):
                yield record
            elif field in (values := record[1]):
                own = columns[json_to_text(values.get("cut_id"))]
                own.setdefault(field, []).append(values[field])
    records = list(read_records(corpus, cuts))
    ids = (each[1].get("id") for each in records if not isinstance(each, SkippedClip))
    totals, seen = Counter(map(json_to_text, ids)), Counter[str]()

    def convert(cut: JsonObject) -> list[ClipEntry]:
        seen[id := json_to_text(cut["id"])] += 1
        return _entries(tars, columns.get(id, {}), cut, _Turn(id, seen[id] - 1, totals[id]))

    yield from convert_records(corpus, cuts, iter(records), convert)


def report_missing_cuts(corpus: CorpusFiles, tar: str) -> Entries:
    yield SkippedClip(tar, 0, "a whole shard without texts: its file of cuts is missing")


def _shard_files(corpus: CorpusFiles) -> Iterator[_Fields]:
    """Yields the files of each shard of which the corpus's `path` names at least one."""
    for named in corpus.named_files():
        if numbers := _by_number(named):
            yield from map(_by_number(corpus.folder(named.path)).__getitem__, sorted(numbers))


def _by_number(folder: CorpusFolder) -> dict[str, _Fields]:
    found: dict[str, _Fields] = {}
    for name in filter(None, map(_NAME.fullmatch, folder.files)):
        found.setdefault(name["number"], {}).setdefault(name["field"], folder.path / name[0])
    return found


def _is_tar(file: Path | str) -> bool:
    return str(file).endswith(".tar")


def _is_audio(field: str, name: str) -> bool:
    # The suffix may be "original", for audio that was kept in its own format.
    return field == _RECORDING and not name.endswith((*_DESCRIPTIONS, _NO_DATA))


def _read_metadata(corpus: CorpusFiles, cuts: Path) -> None:
    """Takes the arrays' timing from the first cuts."""
    metadata = corpus.metadata
    metadata.sample_rate = _DEFAULT_RATE
    for record in islice(read_records(corpus, cuts), 100):
        # A record that is no cut is reported when its shard is read.
        with suppress(AttributeError, KeyError, TypeError, ValueError, OverflowError):
            cut: JsonObject = {} if isinstance(record, SkippedClip) else record[1]
            rate = _sample_rate(cut)
            for name, stored in _stored_fields(cut).items():
                if seconds := Fraction(stored.get("frame_shift", 0)).limit_denominator(100_000):
                    own_rate = rate if (seconds * rate).denominator == 1 else seconds.denominator
                    timing = FrameTiming(own_rate, int(seconds * own_rate))
                    metadata.timing.setdefault(name, timing)


def _sample_rate(cut: JsonObject) -> int:
    described = cut.get(_RECORDING) or cut.get("features") or {}
    return int(described.get("sampling_rate") or _DEFAULT_RATE)


def _stored_fields(cut: JsonObject) -> dict[str, JsonObject]:
    """The descriptions of the cut's arrays that are in tars."""
    values = {"features": cut.get("features")} | (cut.get("custom") or {})
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, dict) and value.get("array", value).get("storage_type") == "shar"
    }


def _entries(
    tars: dict[str, tuple[str, _Members]],
    columns: dict[str, list[object]],
    cut: JsonObject,
    turn: _Turn,
) -> list[ClipEntry]:
    rate, stored = _sample_rate(cut), _stored_fields(cut)
    added = {name: turn.choose(values, f"the field `{name}`") for name, values in columns.items()}
    custom = (cut.get("custom") or {}) | added
    cut["custom"] = {name: value for name, value in custom.items() if name not in stored}
    recording = cut.get(_RECORDING) or {}
    tar, audio = "", None
    if _RECORDING in tars or any(each["type"] == "shar" for each in recording.get("sources", ())):
        tar, audio = _member(tars, _RECORDING, turn)
    # Lhotse resets a cut's start when it writes Shar, so audio outside the tars cannot be trusted.
    channel = cut.get("channel", 0)
    channels = channel if isinstance(channel, list) else [channel]
    cut[_RECORDING] = {"sources": [{"type": "file", "channels": channels, "source": tar}]}
    arrays = {name: _array(tars, name, turn, description) for name, description in stored.items()}
    entries = cut_entries(cut)
    for entry in entries:
        entry.text = entry.text or one_line(entry.extras.pop("text", ""))
        start, seconds = entry.start or 0.0, entry.duration or 0.0
        entry.arrays = {
            name: _span(ref, stored[name], start, seconds) if seconds < cut["duration"] else ref
            for name, ref in arrays.items()
            if ref
        }
        if audio:
            entry.member, entry.header = (audio.offset, audio.size), audio.header
        else:
            entry.start = entry.duration = None
            entry.channel, entry.samples, entry.sample_rate = -1, round(seconds * rate), rate
    return entries


def _member(
    tars: dict[str, tuple[str, _Members]], field: str, turn: _Turn
) -> tuple[str, TarMember]:
    if field not in tars:
        raise UnusableRecordError(f"the tar of its field `{field}` is missing")
    path, members = tars[field]
    member = turn.choose(members[turn.id], path) if turn.id in members else None
    if member is None or member.name.endswith(_NO_DATA):
        raise UnusableRecordError(f"{path} has no data for the cut {turn.id}")
    return path, member


def _array(
    tars: dict[str, tuple[str, _Members]], field: str, turn: _Turn, description: JsonObject
) -> ArrayRef | None:
    """Returns a field's array with time as its last axis, or None if it cannot be served."""
    if field not in tars:  # people download only the fields that they need
        return None
    path, member = _member(tars, field, turn)
    if member.array is None:
        _warn_of_lilcom(field)
        return None
    if isinstance(member.array, str):
        raise UnusableRecordError(f"its array in {path} is {member.array}")
    if "frame_shift" not in description:
        return member.array
    ref, axes = member.array, list(range(len(member.array.shape)))
    axes.append(axes.pop(description.get("temporal_dim", 0)))
    shape, strides = (tuple(each[axis] for axis in axes) for each in (ref.shape, ref.byte_strides))
    return replace(ref, shape=shape, strides=strides)


def _span(ref: ArrayRef, description: JsonObject, start: float, seconds: float) -> ArrayRef:
    """Cuts an array to the frames of one supervision, unless it has no time axis."""
    if not (shift := description.get("frame_shift")):
        return ref
    first, stop = (
        min(max(round(time / shift), 0), ref.shape[-1]) for time in (start, start + seconds)
    )
    offset = ref.offset + first * ref.byte_strides[-1]
    return replace(ref, shape=(*ref.shape[:-1], stop - first), offset=offset)


@cache
def _warn_of_lilcom(field: str) -> None:
    log.warning(
        'The Shar field `%s` is compressed with lilcom, and is left out. Write it as "numpy".',
        field,
    )


FORMAT = sharded_format("shar", recognises, shards, ("columns",))
