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

from msgspec import Struct, msgpack

from feeder._config.config import Config
from feeder._core.errors import FeederError, StorageUnavailableError
from feeder._sampling.plan import EpochPlan
from feeder._server.arena import Block
from feeder._server.plan_cache import PlanCache
from feeder._server.shared_memory import MemoryFile
from feeder._server.worker_threads import BuildResult, EncodedBatch, WorkerThreads
from feeder._stream.catalog import StreamCatalog
from feeder._stream.stream import Stream
from feeder._wire.address import EpochAddress, StreamVersion
from feeder._wire.frames import error_reply
from feeder._wire.messages import BatchReply, ErrorReply, MemorySpan

log = logging.getLogger("feeder")

_LENGTH_BYTES = 8
# A process whose event loop has not run for this long exits, so that another takes its place.
_FROZEN_SECONDS = 120


class BuildRequest(Struct, array_like=True):
    """Asks a build process to build one step of an epoch, in a block of the arena."""

    id: int
    epoch: EpochAddress
    step: int
    rank: int
    block: MemorySpan
    scans: int  # grows whenever the daemon has scanned its corpora again


class BuildReply(Struct, array_like=True):
    """A build's result. Without a `header`, the daemon must build the batch itself."""

    id: int
    header: BatchReply | ErrorReply | None = None
    stage_seconds: dict[str, float] = {}
    spans: list[MemorySpan | None] = []
    outside: list[memoryview] = []  # the frames that did not fit in the block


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
        builder = _Builder(config, memory, writer)
        _exit_if_frozen()
        writer.write(with_length(b""))
        while True:
            request = _decode_request(await read_message(reader))
            if request.scans > scans:
                scans = request.scans
                await builder.rescan()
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


class _Builder:
    """Builds the batches that the daemon asks for, from this process's own copy of the streams."""

    def __init__(self, config: Config, memory: MemoryFile, writer: asyncio.StreamWriter) -> None:
        catalog = StreamCatalog(config, already_scanned=True)
        for stream in catalog.latest.values():
            stream.builder.warm_up()
        gc.freeze()
        self._plan_cache = PlanCache(catalog)
        self._threads = WorkerThreads(config.workers, self._reply)
        self._memory = memory
        self._writer = writer
        self._planning: set[asyncio.Task[None]] = set()
        self._missing: set[StreamVersion] = set()  # the versions that it has failed to load

    async def rescan(self) -> None:
        await self._plan_cache.rescan()
        self._missing.clear()

    def start(self, request: BuildRequest) -> None:
        if request.epoch.stream_version in self._missing:
            self._send(BuildReply(request.id))
        elif stream_and_plan := self._plan_cache.get_if_ready(request.epoch):
            self._submit(request, *stream_and_plan)
        else:
            task = asyncio.create_task(self._plan_and_submit(request))
            self._planning.add(task)
            task.add_done_callback(self._planning.discard)

    async def _plan_and_submit(self, request: BuildRequest) -> None:
        version = request.epoch.stream_version
        try:
            stream = await self._plan_cache.get_stream(version)
            self._submit(request, stream, await self._plan_cache.get_plan(stream, request.epoch))
        except Exception as error:
            if version not in self._missing:
                self._missing.add(version)
                log.warning(
                    "A build process cannot load the stream `%s` as the daemon has it, so the "
                    "daemon builds those batches itself, which may be slower. %s",
                    *(version.stream, error),
                )
            self._send(BuildReply(request.id))

    def _submit(self, request: BuildRequest, stream: Stream, plan: EpochPlan) -> None:
        lookahead = self._plan_cache.lookahead
        job = lookahead.job(stream, request.epoch, plan, request.step, request.rank)
        block = Block.at(self._memory.view, request.block, self._memory)
        self._threads.submit((request.id, stream), job, block)

    def _reply(self, builds: list[tuple[tuple[int, Stream], BuildResult]]) -> None:
        self._send(*(_reply_for(id, stream, result) for (id, stream), result in builds))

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
