"""Indexes each shard of a corpus by itself, and caches the result until the shard changes.

    <cache>/shards-v1/<key of the shard and the settings>

Such a file has a line of JSON with the stamps of the files that were read, a CRC-32 of the whole
rest, and a `_ShardIndex` in MessagePack.
"""

import copy
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from feeder._codecs import ffmpeg
from feeder._core.errors import StorageUnavailableError
from feeder._core.parallel import Progress
from feeder._corpus import file_watcher
from feeder._corpus.entry import CorpusMetadata, SkippedClip
from feeder._corpus.file_scanner import FileScanner
from feeder._corpus.file_watcher import Stamps
from feeder._corpus.index.failed_reads import is_failed_read
from feeder._corpus.index.parts import Part, pack_entries
from feeder._corpus.parsing.files import CorpusFiles, Shard
from feeder._io.cache_files import write_pieces
from feeder._io.os_errors import describe, is_passing
from feeder._io.remote import is_url
from feeder._io.source import stat_file

VERSION = 1
"""Raise this when the files of older releases can no longer be decoded."""
_REVISION = 2
"""Part of every key. Raise it when readers give other entries for the same shard."""

_CHECKSUM_BYTES = 4


class ShardTask(NamedTuple):
    """A shard, and the stamps that its files had when they were listed."""

    shard: Shard
    stamps: Stamps


ShardResults = Generator[tuple[ShardTask, bytes | None], None, None]
ShardRunner = Callable[[CorpusFiles, Sequence[ShardTask]], ShardResults]
"""Yields each task with what `try_shard` returns for it, in any order."""


class _ShardIndex(msgspec.Struct):
    parts: list[Part]
    metadata: bytes
    """What the reader has set in `CorpusMetadata`, as JSON."""


_DECODER = msgspec.msgpack.Decoder(_ShardIndex)


def shard_parts(
    shards: Sequence[Shard], corpus: CorpusFiles, run: ShardRunner, progress: Progress | None
) -> Iterator[Part]:
    """Index the shards that the cache lacks, and then yield the parts of all shards in order."""
    cache, watcher = _ShardCache(corpus), corpus.watcher
    for shard in shards:
        for file in shard.files:
            watcher.add(file)
    tasks = [ShardTask(s, {file: watcher.stamps[file] for file in s.files}) for s in shards]
    to_do = [task for task in tasks if not cache.is_fresh(task.shard)]
    with closing(run(corpus, to_do)) as results:
        for done, (task, data) in enumerate(results, len(tasks) - len(to_do) + 1):
            if data:
                cache.save(task.shard, data)
            if progress:
                progress(done, len(tasks))

    pristine = worker_copy(corpus)
    for task in tasks:
        data = cache.load(task)
        if data is None or _has_failed_reads(index := _decode(data)):
            try:
                index = _decode(data := _index_shard(pristine, task))
                if not _has_failed_reads(index):
                    cache.save(task.shard, data)
            except OSError as error:
                if isinstance(error, PermissionError):
                    watcher.add_refused(error.filename or task.shard.files[0])
                cause = f"cannot read the file ({error.strerror})"
                skipped = SkippedClip(error.filename or task.shard.files[0], 0, cause)
                yield from pack_entries(iter([skipped]), corpus)
                continue
        for path, stamp in json.loads(data[: data.index(b"\n")]).items():
            watcher.stamps.setdefault(path, stamp)
        _update_metadata(corpus.metadata, index.metadata)
        for part in index.parts:
            part.is_from_tar = any(file.lower().endswith(".tar") for file in task.shard.files)
            yield part


def result_names(shards: Sequence[Shard], corpus: CorpusFiles) -> list[str]:
    """The names of the shards' cache files."""
    cache = _ShardCache(corpus)
    return [cache.path(shard).name for shard in shards]


def try_shard(corpus: CorpusFiles, task: ShardTask) -> bytes | None:
    """Return the content of the shard's cache file, in any process or on any node.

    Returns None if the files are unreadable here, or are not those that were listed. The process
    that merges the shards then tries it.
    """
    with suppress(OSError):
        if all(list(stat_file(file).stamp) == stamp[:2] for file, stamp in task.stamps.items()):
            return _index_shard(corpus, task)
    return None


def worker_copy(corpus: CorpusFiles) -> CorpusFiles:
    """A copy of `corpus` that can be pickled, and in which reading a shard changes nothing else."""
    own = copy.copy(corpus)
    own.watcher = copy.copy(corpus.watcher)
    own.watcher.stamps = {}
    own.scanner = FileScanner(own.watcher)
    own.metadata = copy.deepcopy(corpus.metadata)
    return own


def _index_shard(corpus: CorpusFiles, task: ShardTask) -> bytes:
    """Raises `OSError` if a local file is missing or forbidden, or else `DataError`."""
    own, (shard, stamps) = worker_copy(corpus), task
    own.watcher.stamps |= stamps
    try:
        entries = shard.read(own, *shard.files, *shard.arguments)
        parts = list(pack_entries(entries, own, {file for file in stamps if stamps[file]}))
    except OSError as error:
        if not is_passing(error) and not is_url(shard.files[0]):
            raise
        raise StorageUnavailableError(
            f"Cannot read {error.filename or shard.files[0]}: {describe(error)}. The shards that "
            "are indexed are kept, and the next run continues from there."
        ) from error
    for part in parts:
        for path in part.arrays.paths:
            own.watcher.add(os.fsdecode(path))
    before = vars(corpus.metadata) | {"path_root": own.metadata.path_root}
    changes = {name: value for name, value in vars(own.metadata).items() if value != before[name]}
    line = json.dumps(own.watcher.stamps).encode() + b"\n"
    body = msgspec.msgpack.encode(_ShardIndex(parts, msgspec.json.encode(changes)))
    return b"".join((line, _checksum(line, body), body))


def _decode(data: bytes) -> _ShardIndex:
    return _DECODER.decode(memoryview(data)[data.index(b"\n") + 1 + _CHECKSUM_BYTES :])


def _has_failed_reads(index: _ShardIndex) -> bool:
    return any(is_failed_read(clip.cause) for part in index.parts for _, clip in part.skipped)


def _update_metadata(metadata: CorpusMetadata, encoded: bytes) -> None:
    if changes := json.loads(encoded):
        changed = msgspec.convert(changes, CorpusMetadata)
        for name in changes:
            old, new = getattr(metadata, name), getattr(changed, name)
            setattr(metadata, name, old | new if isinstance(new, dict) else new)


def _checksum(line: bytes, body: bytes | memoryview) -> bytes:
    return zlib.crc32(body, zlib.crc32(line)).to_bytes(_CHECKSUM_BYTES, "little")


class _ShardCache:
    """The cache files of one corpus's shards.

    The key has the corpus's folder but not its `path`, so a wider range of shards reuses them.
    """

    def __init__(self, corpus: CorpusFiles) -> None:
        settings = corpus.settings
        self._folder = corpus.watcher.cache / f"shards-v{VERSION}"
        self._key = [
            *(str(corpus.path), settings.columns, settings.audio_root, settings.encoding),
            *(settings.speaker, settings.language, ffmpeg.is_installed()),
        ]
        self._fresh: dict[int, Path] = {}  # by the `id` of the shard

    def is_fresh(self, shard: Shard) -> bool:
        path = self.path(shard)
        with suppress(OSError, ValueError), path.open("rb") as file:
            if file_watcher.is_unchanged(json.loads(file.readline())):
                self._fresh[id(shard)] = path
        return id(shard) in self._fresh

    def save(self, shard: Shard, data: bytes) -> None:
        path = self._fresh[id(shard)] = self.path(shard)
        write_pieces(path, [data])

    def load(self, task: ShardTask) -> bytes | None:
        """Returns None if the file is absent or damaged, or was replaced by another process."""
        with suppress(KeyError, OSError, ValueError):
            data = self._fresh[id(task.shard)].read_bytes()
            end = data.index(b"\n") + 1
            body = memoryview(data)[end + _CHECKSUM_BYTES :]
            if data[end : end + _CHECKSUM_BYTES] == _checksum(data[:end], body):
                saved = json.loads(data[:end])
                if all(saved[file][:3] == stamp[:3] for file, stamp in task.stamps.items()):
                    return data
        return None

    def path(self, shard: Shard) -> Path:
        reader = f"{shard.read.__module__}.{shard.read.__qualname__}"
        key = json.dumps([_REVISION, self._key, reader, shard.files, shard.arguments])
        return self._folder / hashlib.blake2b(key.encode(), digest_size=16).hexdigest()
