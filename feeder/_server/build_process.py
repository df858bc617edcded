"""A build process: a child of a daemon with many workers, which builds batches under its own GIL.

The daemon sends it the address of a batch and a block of the arena, which both have mapped. It has
no clients and no queue.
"""

import asyncio
import faulthandler
import gc
import logging
import os
import pickle
import socket
import time
from collections.abc import Coroutine
from typing import Any

from msgspec import Struct, msgpack

from feeder._config.config import Config
from feeder._core.errors import FeederError, StorageUnavailableError
from feeder._core.waits import LongWait, logging_waits
from feeder._sampling.plan import EpochPlan
from feeder._server.arena import Block
from feeder._server.plan_cache import PlanCache
from feeder._server.shared_memory import MemoryFile
from feeder._server.worker_threads import BuildResult, EncodedBatch, WorkerThreads
from feeder._stream.catalog import StreamCatalog
from feeder._stream.stream import Stream
from feeder._wire.address import EpochAddress, StreamVersion
from feeder._wire.frames import error_reply, escape_surrogates
from feeder._wire.messages import BatchReply, ErrorReply, MemorySpan

log = logging.getLogger("feeder")

_LENGTH_BYTES = 8
# A process whose event loop has not run for this long exits, so that another takes its place.
_FROZEN_SECONDS = 120
# A scan may hang on a file. Once it has taken this long, the daemon builds the batches meanwhile.
_LOAD_SECONDS = 5


class BuildRequest(Struct, array_like=True):
    """Asks a build process to build one step of an epoch, in a block of the arena."""

    id: int
    epoch: EpochAddress
    step: int
    rank: int
    block: MemorySpan
    scans: int  # grows whenever the daemon has scanned its corpora again


class BuildReply(Struct, array_like=True):
    """A build's result. Without a `header`, the daemon must build the batch itself.

    With `hang` it is no result: the build goes on, and is waiting for a file.
    """

    id: int
    header: BatchReply | ErrorReply | None = None
    stage_seconds: dict[str, float] = {}
    spans: list[MemorySpan | None] = []
    outside: list[memoryview] = []  # the frames that did not fit in the block
    hang: LongWait | None = None


_decode_request = msgpack.Decoder(BuildRequest).decode


def with_length(message: bytes) -> bytes:
    return len(message).to_bytes(_LENGTH_BYTES, "little") + message


async def read_message(reader: asyncio.StreamReader) -> bytes:
    """Reads what `with_length` has made. Raises `EOFError` or `OSError` if the peer has ended."""
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES), "little")
    return await reader.readexactly(length)


def main(connection: int, memory_file: int) -> None:
    for descriptor in (connection, memory_file):
        os.set_inheritable(descriptor, False)
    log.setLevel(logging.WARNING)
    log.addFilter(lambda record: record.module != "substitutes")  # the daemon logs those clips
    asyncio.run(_serve(socket.socket(fileno=connection), MemoryFile(memory_file)))


async def _serve(connection: socket.socket, memory: MemoryFile) -> None:
    """Reads the settings, answers with an empty message once it is ready, and then builds."""
    reader, writer = await asyncio.open_connection(sock=connection)
    try:
        config, scans = pickle.loads(await read_message(reader))
        with logging_waits():
            builder = _Builder(config, memory, writer)
        _exit_if_frozen()
        writer.write(with_length(b""))
        while True:
            request = _decode_request(await read_message(reader))
            if request.scans > scans:
                scans = request.scans
                builder.rescan()
            builder.start(request)
    except (asyncio.IncompleteReadError, ConnectionError):
        pass  # the daemon has ended
    except FeederError as error:
        log.error("A build process cannot load the streams: %s", error)
    except BaseException:
        log.exception("A build process has failed")
    os._exit(1)  # without waiting for the workers, which may be stuck on a dead disk


def _exit_if_frozen() -> None:
    """The timer runs in C, so it also fires while a stuck library holds the GIL."""
    faulthandler.dump_traceback_later(_FROZEN_SECONDS, exit=True)
    asyncio.get_running_loop().call_later(_FROZEN_SECONDS / 10, _exit_if_frozen)


class _Load:
    """A task that loads streams, and that builds wait for only during its first seconds."""

    def __init__(self, work: Coroutine[Any, Any, Any]) -> None:
        self.task = asyncio.create_task(work)
        self._deadline = time.monotonic() + _LOAD_SECONDS

    async def ends_soon(self) -> bool:
        await asyncio.wait([self.task], timeout=max(self._deadline - time.monotonic(), 0))
        return self.task.done()


class _Builder:
    """Builds the batches that the daemon asks for, from this process's own copy of the streams."""

    def __init__(self, config: Config, memory: MemoryFile, writer: asyncio.StreamWriter) -> None:
        catalog = StreamCatalog(config, already_scanned=True)
        for stream in catalog.latest.values():
            stream.builder.warm_up()
        gc.freeze()
        self._plan_cache = PlanCache(catalog)
        self._threads = WorkerThreads(config.workers, self._reply, self._report_hang)
        self._memory = memory
        self._writer = writer
        self._planning: set[asyncio.Task[None]] = set()
        self._missing: set[StreamVersion] = set()  # the versions that it has failed to load
        self._scan: _Load | None = None  # the last one, until it ends
        self._restores: dict[StreamVersion, _Load] = {}  # until a build has their result

    def rescan(self) -> None:
        if self._scan:
            self._scan.task.cancel()
        self._scan = _Load(self._rescan())

    async def _rescan(self) -> None:
        try:
            with logging_waits():
                await self._plan_cache.rescan()
        except Exception as error:
            log.error("A build process cannot load the streams: %s", error)
            os._exit(1)
        self._missing.clear()
        self._restores.clear()
        self._scan = None

    def start(self, request: BuildRequest) -> None:
        if not self._scan and (stream_and_plan := self._plan_cache.get_if_ready(request.epoch)):
            self._submit(request, *stream_and_plan)
        else:
            task = asyncio.create_task(self._plan_and_submit(request))
            self._planning.add(task)
            task.add_done_callback(self._planning.discard)

    async def _plan_and_submit(self, request: BuildRequest) -> None:
        version = request.epoch.stream_version
        try:
            if stream := await self._get_stream(version):
                plan = await self._plan_cache.get_plan(stream, request.epoch)
                self._submit(request, stream, plan)
                return
        except Exception as error:
            if version not in self._missing:
                self._missing.add(version)
                log.warning(
                    "A build process cannot load the stream `%s` with the same data and settings "
                    "as the daemon, so the daemon builds those batches itself, which may be "
                    "slower. %s",
                    *(version.stream, error),
                )
        self._send(BuildReply(request.id))

    async def _get_stream(self, version: StreamVersion) -> Stream | None:
        """Returns None if the version cannot be loaded, or not soon."""
        while self._scan:
            if not await self._scan.ends_soon():
                return None
        if version in self._missing:
            return None
        if not (load := self._restores.get(version)):
            load = self._restores[version] = _Load(self._plan_cache.get_stream(version))
        if not await load.ends_soon():
            return None
        self._restores.pop(version, None)
        stream: Stream = load.task.result()
        return stream

    def _submit(self, request: BuildRequest, stream: Stream, plan: EpochPlan) -> None:
        lookahead = self._plan_cache.lookahead
        job = lookahead.job(stream, request.epoch, plan, request.step, request.rank)
        block = Block.at(self._memory.view, request.block, self._memory)
        self._threads.submit((request.id, stream), job, block)

    def _reply(self, builds: list[tuple[tuple[int, Stream], BuildResult]]) -> None:
        self._send(*(_reply_for(id, stream, result) for (id, stream), result in builds))

    def _report_hang(self, key: tuple[int, Stream], wait: LongWait) -> None:
        self._send(BuildReply(key[0], hang=wait._replace(path=escape_surrogates(wait.path))))

    def _send(self, *replies: BuildReply) -> None:
        self._writer.write(b"".join(with_length(_encode(reply)) for reply in replies))


def _reply_for(id: int, stream: Stream, result: BuildResult) -> BuildReply:
    """Leaves a batch with an unreadable clip to the daemon, which counts and reports such clips."""
    batch, seconds = result.batch, result.stage_seconds
    if isinstance(batch, EncodedBatch) and batch.is_shareable:
        outside = [frame.data for frame in batch.outside]
        return BuildReply(id, batch.header, seconds, batch.spans, outside)
    is_about_a_clip = stream.unreadable_clips.causes() or isinstance(batch, StorageUnavailableError)
    if isinstance(batch, FeederError) and not is_about_a_clip:
        return BuildReply(id, error_reply(0, batch), seconds)
    return BuildReply(id)


def _encode(reply: BuildReply) -> bytes:
    try:
        return msgpack.encode(reply)
    except (TypeError, ValueError):  # the daemon gets the same error, and reports it
        return msgpack.encode(BuildReply(reply.id))
