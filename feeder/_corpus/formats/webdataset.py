"""WebDataset: uncompressed tar shards, in which the members with one key make a clip."""

import json
import logging
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from feeder._codecs.audio import is_audio_name
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.guess_columns import find_flags
from feeder._corpus.parsing.json_records import Record, as_text, entry_of
from feeder._corpus.parsing.schema import IGNORED, Schema, role_of, split_setting
from feeder._io.text import MAX_LINE_CHARACTERS

log = logging.getLogger("feeder")

_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
# A clip's metadata often still tells where in some other file it was cut from.
_DESCRIBE_THE_ORIGINAL = frozenset({"audio", "id", "start", "end", "duration"})


def recognises(source: CorpusFiles) -> bool:
    if not source.path.is_dir():
        return _is_archive(source.path.name)
    # A download may still lie beside what was unpacked from it.
    has_shards = False
    for folder in source.folders():
        if folder.audio or folder.find("metadata.csv"):
            return False
        has_shards |= any(map(_is_archive, folder.files))
    return has_shards


def read(source: CorpusFiles) -> Entries:
    names, renames = split_setting(source.settings.columns)
    if names:
        log.warning(
            "The keys in %s have no order, so `columns` is ignored. Give it pairs, such as %s.",
            source.path,
            '["text=caption"]',
        )
    for shard in _shards(source):
        if shard.name.lower().endswith(_COMPRESSED):
            raise DataError(f"{shard} is compressed, so it cannot be read by offset. Unpack it.")
        source.watcher.add(shard)
        try:
            with tarfile.open(shard, "r:") as archive:
                for members in _by_key(_whole_members(archive, shard.stat().st_size)):
                    yield _clip(source, shard, archive, members, renames)
                if not _ends_properly(shard, archive.offset):
                    raise tarfile.ReadError("no end marker")
        except (tarfile.TarError, OSError) as error:
            yield SkippedClip(
                str(shard), 0, f"truncated or damaged archive, from here on ({error})"
            )


def _shards(source: CorpusFiles) -> Iterator[Path]:
    if not source.path.is_dir():
        yield source.path
        return
    for folder in source.folders():
        yield from (folder.path / name for name in folder.files if _is_archive(name))


def _is_archive(name: str) -> bool:
    return name.lower().endswith((".tar", *_COMPRESSED))


def _whole_members(archive: tarfile.TarFile, size: int) -> Iterator[tarfile.TarInfo]:
    """As far as the archive is sound. `_ends_properly` tells whether that is all of it."""
    with suppress(tarfile.ReadError):
        for member in archive:
            if _is_content(member) and member.offset_data + member.size <= size:
                yield member


def _by_key(members: Iterable[tarfile.TarInfo]) -> list[list[tarfile.TarInfo]]:
    """Each clip's members, wherever they lie. A name that comes again begins another clip."""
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


def _ends_properly(shard: Path, offset: int) -> bool:
    """`tarfile` takes a cut or a damaged header for the end."""
    with shard.open("rb") as file:
        file.seek(offset)
        return file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)


def _clip(
    source: CorpusFiles,
    shard: Path,
    archive: tarfile.TarFile,
    members: list[tarfile.TarInfo],
    renames: dict[str, str],
) -> ClipEntry | SkippedClip:
    key = _key(members[0])
    audio = [member for member in members if is_audio_name(member.name)]
    if len(audio) != 1:
        return SkippedClip(str(shard), 0, f"{len(audio)} audio files, not one, have the key {key}")
    values: Record = {}
    try:
        for member in members:
            values |= _values(archive, member, source.settings.encoding or "utf-8-sig")
    except (ValueError, RecursionError) as error:
        return SkippedClip(str(shard), 0, f"unreadable text or JSON ({error}): {key}")
    names = [IGNORED if role_of(name) in _DESCRIBE_THE_ORIGINAL else name for name in values]
    flags = find_flags({name: [as_text(value)] for name, value in values.items()})
    schema = Schema(["audio", "id", *names], renames, flags)
    entry = entry_of(schema, [str(shard), key, *values.values()], str(shard), 0)
    if isinstance(entry, SkippedClip):
        return entry._replace(cause=f"{entry.cause}: {key}")
    entry.member = (audio[0].offset_data, audio[0].size)
    return entry


def _values(archive: tarfile.TarFile, member: tarfile.TarInfo, encoding: str) -> Record:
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
