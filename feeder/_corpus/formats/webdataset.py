"""Reads WebDataset: uncompressed tar shards, in which the members with one key make a clip."""

import json
import logging
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from feeder._codecs.audio import is_audio_name
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.guess_columns import find_flag_columns
from feeder._corpus.parsing.json_records import JsonObject, entry_from_json, json_to_text
from feeder._corpus.parsing.schema import IGNORED, ColumnSchema, parse_columns_setting, role_of
from feeder._io.source import open_file, stat_file
from feeder._io.text import MAX_LINE_CHARACTERS

log = logging.getLogger("feeder")

_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
# In a clip's metadata, these often describe the original file that the clip was cut from.
_IGNORED_ROLES = frozenset({"audio", "id", "start", "end", "duration"})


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


def read(corpus: CorpusFiles) -> Entries:
    names, renames = parse_columns_setting(corpus.settings.columns)
    if names:
        log.warning(
            "The keys in %s have no order, so `columns` is ignored. Give it pairs, such as %s.",
            corpus.path,
            '["text=caption"]',
        )
    for shard in _shards(corpus):
        if shard.name.lower().endswith(_COMPRESSED):
            raise DataError(f"{shard} is compressed, so it cannot be read by offset. Unpack it.")
        corpus.watcher.add(shard)
        try:
            with open_file(shard) as file, tarfile.open(fileobj=file, mode="r:") as archive:
                for members in _group_by_key(_intact_members(archive, stat_file(shard).size)):
                    yield _clip(corpus, shard, archive, members, renames)
                if not _has_end_marker(file, archive.offset):
                    raise tarfile.ReadError("no end marker")
        except (tarfile.TarError, OSError) as error:
            yield SkippedClip(
                str(shard), 0, f"truncated or damaged archive, from here on ({error})"
            )


def _shards(corpus: CorpusFiles) -> Iterator[Path]:
    if not corpus.path.is_dir():
        yield corpus.path
        return
    for folder in corpus.folders():
        yield from (folder.path / name for name in folder.files if _is_archive(name))


def _is_archive(name: str) -> bool:
    return name.lower().endswith((".tar", *_COMPRESSED))


def _intact_members(archive: tarfile.TarFile, size: int) -> Iterator[tarfile.TarInfo]:
    """Yields the members before any damage. `_has_end_marker` tells whether those are all."""
    with suppress(tarfile.ReadError):
        for member in archive:
            if _is_content(member) and member.offset_data + member.size <= size:
                yield member


def _group_by_key(members: Iterable[tarfile.TarInfo]) -> list[list[tarfile.TarInfo]]:
    """Groups each clip's members, in any order. A repeated name begins another clip."""
    clips = []
    latest: dict[str, list[tarfile.TarInfo]] = {}
    for member in members:
        clip = latest.get(key := _key(member))
        if clip is None or any(each.name == member.name for each in clip):
            clip = latest[key] = []
            clips.append(clip)
        clip.append(member)
    return clips


def _is_content(member: tarfile.TarInfo) -> bool:
    return member.isfile() and not member.name.rpartition("/")[2].startswith(".")


def _key(member: tarfile.TarInfo) -> str:
    folder, slash, name = member.name.removeprefix("./").rpartition("/")
    return folder + slash + name.partition(".")[0]


def _has_end_marker(file: BinaryIO, offset: int) -> bool:
    """Checks the archive's end, since `tarfile` takes a truncated or damaged header for it."""
    file.seek(offset)
    return file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)


def _clip(
    corpus: CorpusFiles,
    shard: Path,
    archive: tarfile.TarFile,
    members: list[tarfile.TarInfo],
    renames: dict[str, str],
) -> ClipEntry | SkippedClip:
    key = _key(members[0])
    audio = [member for member in members if is_audio_name(member.name)]
    if len(audio) != 1:
        return SkippedClip(str(shard), 0, f"{len(audio)} audio files, not one, have the key {key}")
    values: JsonObject = {}
    try:
        for member in members:
            values |= _read_columns(archive, member, corpus.settings.encoding or "utf-8-sig")
    except (ValueError, RecursionError) as error:
        return SkippedClip(str(shard), 0, f"unreadable text or JSON ({error}): {key}")
    names = [IGNORED if role_of(name) in _IGNORED_ROLES else name for name in values]
    flags = find_flag_columns({name: [json_to_text(value)] for name, value in values.items()})
    schema = ColumnSchema(["audio", "id", *names], renames, flags)
    entry = entry_from_json(schema, [str(shard), key, *values.values()], str(shard), 0)
    if isinstance(entry, SkippedClip):
        return entry._replace(cause=f"{entry.cause}: {key}")
    entry.member = (audio[0].offset_data, audio[0].size)
    return entry


def _read_columns(archive: tarfile.TarFile, member: tarfile.TarInfo, encoding: str) -> JsonObject:
    suffix = member.name.rpartition(".")[2].lower()
    file = archive.extractfile(member) if suffix in ("txt", "json") else None
    if file is None:
        return {}
    if member.size > MAX_LINE_CHARACTERS:
        raise ValueError(f"over {MAX_LINE_CHARACTERS:,} bytes")
    text = file.read().decode(encoding)
    if suffix == "txt":
        kind = member.name.rpartition("/")[2].partition(".")[2][: -len(".txt")]
        return {kind or "text": text}
    record = json.loads(text)
    if not isinstance(record, dict):
        raise ValueError("not an object")
    return record


FORMAT = CorpusFormat("webdataset", recognises, read, ("columns",))
