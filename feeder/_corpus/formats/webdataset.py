"""Reads WebDataset: uncompressed tar shards, in which the members with one key make a clip."""

import json
import logging
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from feeder._codecs.audio import is_audio_name
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.parsing.clip_arrays import (
    FoundArray,
    name_npy_arrays,
    with_arrays,
    with_time_last,
)
from feeder._corpus.parsing.files import CorpusFiles, Shard, sharded_format
from feeder._corpus.parsing.folders import stem
from feeder._corpus.parsing.guess_columns import find_flag_columns
from feeder._corpus.parsing.json_lists import JsonLists
from feeder._corpus.parsing.json_records import JsonObject, entry_from_json, json_to_text
from feeder._corpus.parsing.schema import IGNORED, ColumnSchema, parse_columns_setting, role_of
from feeder._corpus.parsing.tar import TarMember, scan_tar
from feeder._corpus.parsing.tar_keys import TarClip, group_members, holds_columns
from feeder._io.text import MAX_LINE_CHARACTERS

log = logging.getLogger("feeder")

_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
# In a clip's metadata, these often describe the original file that the clip was cut from.
_IGNORED_ROLES = frozenset({"audio", "id", "start", "end", "duration"})
_REVISION = 3
"""Part of each shard's key in the cache. Raise it when a shard gives other entries."""
_EACH_AUDIO = "*"
_SAMPLE_CLIPS = 200

_Renames = tuple[tuple[str, str], ...]


def recognises(corpus: CorpusFiles) -> bool:
    if not corpus.path.is_dir():
        return _is_archive(corpus.path.name)
    # An archive beside audio files is probably the download that they were unpacked from.
    has_shards = False
    for folder in corpus.folders():
        if folder.audio or folder.find("metadata.csv"):
            return False
        has_shards |= any(map(_is_archive, folder.files))
    return has_shards


def shards(corpus: CorpusFiles) -> Iterator[Shard]:
    names, _ = parse_columns_setting(corpus.settings.columns)
    if names:
        log.warning(
            "The keys in %s have no order, so `columns` is ignored. Give it pairs, such as %s.",
            corpus.path,
            '["text=caption"]',
        )
    for file in _archives(corpus):
        if file.name.lower().endswith(_COMPRESSED):
            raise DataError(f"{file} is compressed, so it cannot be read by offset. Unpack it.")
        yield Shard((str(file),), read_shard, (_REVISION,))


def read_shard(corpus: CorpusFiles, shard: str, _revision: int) -> Entries:
    _, renames = parse_columns_setting(corpus.settings.columns)
    wanted = [old for old, new in renames.items() if role_of(new) == "audio"]
    renames = {old: new for old, new in renames.items() if old not in wanted}
    members, damage = scan_tar(shard, read=holds_columns, arrays=True)
    # In a shard without arrays, a member of an unknown kind may be audio that cannot be read.
    has_audio = any(is_audio_name(each.name) for each in members) or not (
        any(each.array for each in members) or all(holds_columns(each.name) for each in members)
    )
    endings = tuple(each.lstrip("*.") for each in wanted if each != _EACH_AUDIO)
    groups = group_members(members, {*renames, *map(stem, endings)}, _EACH_AUDIO in wanted)
    clips = [
        _clip(corpus, shard, each, tuple(renames.items()), endings if has_audio else None)
        for each in groups
    ]
    lists = JsonLists(values for _, values in clips[:_SAMPLE_CLIPS])
    for group, (entry, values), arrays in zip(
        groups, clips, _npy_arrays(groups, renames), strict=True
    ):
        if isinstance(entry, ClipEntry):
            arrays = lists.arrays(values) | arrays
            if not has_audio:
                entry.extras = {name: x for name, x in entry.extras.items() if name not in arrays}
            entry = with_arrays(entry, arrays)
            if isinstance(entry, SkippedClip):
                entry = entry._replace(cause=f"{entry.cause}: {group.key}")
        yield entry
    if damage:
        yield damage


def _archives(corpus: CorpusFiles) -> Iterator[Path]:
    if not corpus.path.is_dir():
        yield corpus.path
        return
    for folder in corpus.folders():
        yield from (folder.path / name for name in folder.files if _is_archive(name))


def _is_archive(name: str) -> bool:
    return name.lower().endswith((".tar", *_COMPRESSED))


def _npy_arrays(groups: list[TarClip], renames: dict[str, str]) -> list[dict[str, FoundArray]]:
    """Returns each clip's `.npy` members. If others have one that it lacks, that is None."""
    clips: list[dict[str, FoundArray]] = [
        {
            "" if is_audio_name(f".{group.field(each)}") else group.field(each): (
                f"is unusable ({each.array})" if isinstance(each.array, str) else each.array
            )
            for each in group.members
            if each.array
        }
        for group in groups
    ]
    name_npy_arrays(clips)
    with_time_last(clips)
    names = {old: renames.get(old.lower(), old) for clip in clips for old in clip}
    return [{new: clip.get(old) for old, new in names.items() if new != IGNORED} for clip in clips]


def _clip(
    corpus: CorpusFiles,
    shard: str,
    clip: TarClip,
    renames: _Renames,
    endings: tuple[str, ...] | None,
) -> tuple[ClipEntry | SkippedClip, JsonObject]:
    """Returns the clip without its arrays, and the JSON lists among its extra columns.

    `endings` are those of the audio that `columns` asks for. It is None in a shard without audio.
    """
    key, has_audio = clip.key, endings is not None
    found = [member for member in clip.members if is_audio_name(member.name)]
    audio = [member for member in found if not endings or clip.ending(member).lower() in endings]
    if has_audio and len(audio) != 1:
        cause = f"{len(audio)} audio files, not one, have the key {key}"
        return SkippedClip(shard, 0, cause + _audio_remedy(list(map(clip.ending, found)))), {}
    values: JsonObject = {}
    try:
        for member in clip.members:
            field = clip.field(member)
            values |= _read_columns(member, field, corpus.settings.encoding or "utf-8-sig")
    except (ValueError, RecursionError) as error:
        return SkippedClip(shard, 0, f"unreadable text or JSON ({error}): {key}"), {}
    if endings and (own := clip.field(audio[0])) in values and "text" not in values:
        values["text"] = values[own]  # such as `0001.s1.txt` for the chosen `0001.s1.wav`
    flags = frozenset(
        find_flag_columns({name: [json_to_text(value)] for name, value in values.items()})
        if "normalized_text" in map(role_of, values)
        else ()
    )
    schema, cells = _schema(tuple(values), renames, flags), [shard, key, *values.values()]
    if not values.keys() <= corpus.metadata.columns.keys():
        corpus.metadata.columns |= schema.uses(["", "", *values])
    entry = entry_from_json(schema, cells, shard, 0)
    if isinstance(entry, SkippedClip):
        return entry._replace(cause=f"{entry.cause}: {key}"), {}
    if has_audio:
        entry.member, entry.header = (audio[0].offset, audio[0].size), audio[0].header
    else:
        entry.audio = ""
        if "duration" in values:  # it gives no sample rate, but `where` can use it
            entry.extras["duration"] = json_to_text(values["duration"])
    return entry, {
        name: cells[at] for name, at in schema.extras.items() if isinstance(cells[at], list)
    }


def _audio_remedy(endings: list[str]) -> str:
    if not endings:
        return ""
    remedy = f'; of {", ".join(endings[:8])}, choose one with columns = ["audio={endings[0]}"]'
    are_named = len(set(map(stem, endings))) > 1
    return f'{remedy}, or make each a clip with ["audio={_EACH_AUDIO}"]' if are_named else remedy


@lru_cache(maxsize=64)
def _schema(keys: tuple[str, ...], renames: _Renames, flags: frozenset[str]) -> ColumnSchema:
    names = [IGNORED if role_of(key) in _IGNORED_ROLES else key for key in keys]
    return ColumnSchema(["audio", "id", *names], dict(renames), flags)


def _read_columns(member: TarMember, field: str, encoding: str) -> JsonObject:
    if not holds_columns(member.name):
        return {}
    if member.data is None:
        raise ValueError(f"over {MAX_LINE_CHARACTERS:,} bytes")
    text = member.data.decode(encoding)
    if member.name.lower().endswith("txt"):
        return {"text" if not field or is_audio_name(f"a.{field}") else field: text}  # a.wav.txt
    record = json.loads(text)
    if not isinstance(record, dict):
        raise ValueError("not an object")
    return record


FORMAT = sharded_format("webdataset", recognises, shards, ("columns",))
