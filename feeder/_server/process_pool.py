"""Spreads a daemon's builds over several processes, when its workers are too many for one GIL."""

import asyncio
import contextlib
import itertools
import logging
import math
import pickle
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from msgspec import DecodeError, msgpack

from feeder._core.child_process import ChildProcess
from feeder._core.cores import usable_cores
from feeder._core.errors import DaemonError
from feeder._core.waits import LongWait
from feeder._functions.sources import read_sources
from feeder._server.arena import Block
from feeder._server.build_process import BuildReply, BuildRequest, read_message, with_length
from feeder._server.shared_memory import SharedMemory
from feeder._server.worker_threads import BuildResult, EncodedBatch, WorkerThreads
from feeder._stream.catalog import StreamCatalog
from feeder._stream.stream import BatchJob
from feeder._wire.address import EpochAddress
from feeder._wire.frames import error_from_reply
from feeder._wire.messages import ErrorReply

log = logging.getLogger("feeder")

T = TypeVar("T")
StepAddress = tuple[EpochAddress, int, int]  # the last two are the step and the rank

_MAX_WORKERS_IN_DAEMON = 16
_WORKERS_PER_PROCESS = 8
_EXIT_SECONDS = 1
_START_SECONDS = 60  # after this time, nothing waits for a process that is still starting
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 2, 300
_START_SCRIPT = "from feeder._server.build_process import main; main({}, {})"

_decode_reply = msgpack.Decoder(BuildReply).decode


def count_processes(workers: int) -> int:
    """Returns how many build processes run these workers, or 0 if the daemon runs them itself."""
    count = min(math.ceil(workers / _WORKERS_PER_PROCESS), usable_cores())
    return count if workers > _MAX_WORKERS_IN_DAEMON and count > 1 else 0


@dataclass(slots=True)
class _Build(Generic[T]):
    """A batch that a build process is to build."""

    key: T
    job: BatchJob  # for the daemon's own threads, if it comes to that
    block: Block
    address: StepAddress


@dataclass(eq=False)
class _Connection(Generic[T]):
    """The socket to a build process, and the builds that it has not answered."""

    number: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    builds: dict[int, _Build[T]] = field(default_factory=dict)  # by request id
    hanging: set[int] = field(default_factory=set)  # those of them that hold no worker


class ProcessPool(Generic[T]):
    """Keeps `count` build processes running, and gives each build to one of them.

    It runs on the event loop, and reports to `on_done` and `on_hang` as `WorkerThreads` does. What
    the processes cannot build goes to `threads`.

    When a process dies, its replacement first retries the lost builds, one at a time. So a batch
    that kills its process gets an error, and the batches that were built beside it do not.
    """

    def __init__(
        self,
        count: int,
        catalog: StreamCatalog,
        memory: SharedMemory,
        threads: WorkerThreads[T],
        on_done: Callable[[list[tuple[T, BuildResult]]], None],
        on_hang: Callable[[T, LongWait], None],
    ) -> None:
        self._count = count
        self._workers_each = math.ceil(catalog.config.workers / count)
        self._catalog = catalog
        self._memory = memory
        self._threads = threads
        self._on_done = on_done
        self._on_hang = on_hang
        self._sources = read_sources()
        self._tasks: list[asyncio.Task[None]] = []
        self._ready: list[_Connection[T]] = []
        self._last_start_failed = False
        self._ids = itertools.count()
        self._waiting: deque[_Build[T]] = deque()  # while no process is ready
        self._finished: list[tuple[T, BuildResult]] = []
        self._scanned_streams, self._scans = catalog.latest, 0

    async def start(self) -> None:
        """Returns when each process is ready or has failed. Cancelling its tasks ends them all."""
        attempts = [asyncio.Event() for _ in range(self._count)]
        self._tasks = [
            asyncio.create_task(self._keep_running(*each)) for each in enumerate(attempts)
        ]
        for has_tried in attempts:
            await has_tried.wait()

    def submit(self, key: T, job: BatchJob, block: Block, address: StepAddress) -> None:
        self._waiting.append(_Build(key, job, block, address))
        self._dispatch()

    def _dispatch(self) -> None:
        while self._waiting and self._ready:
            build = self._waiting.popleft()
            self._send(self._choose(rank=build.address[2]), build)
        while self._waiting and self._last_start_failed:
            self._build_in_daemon(self._waiting.popleft())

    def _choose(self, rank: int) -> _Connection[T]:
        def preference(process: _Connection[T]) -> tuple[int, int]:
            # A rank stays with one process while that has a free worker, as it has planned ahead.
            busy = len(process.builds) - len(process.hanging)
            return busy // self._workers_each, (process.number - rank) % self._count

        return min(self._ready, key=preference)

    def _send(self, process: _Connection[T], build: _Build[T]) -> None:
        process.builds[id := next(self._ids)] = build
        span = build.block.offset, len(build.block.memory)
        request = BuildRequest(id, *build.address, span, self._count_scans())
        if not process.writer.is_closing():
            process.writer.write(with_length(msgpack.encode(request)))

    def _count_scans(self) -> int:
        if self._catalog.latest is not self._scanned_streams:
            self._scanned_streams, self._scans = self._catalog.latest, self._scans + 1
        return self._scans

    def _build_in_daemon(self, build: _Build[T]) -> None:
        self._threads.submit(build.key, build.job, build.block)

    # The life of a process

    async def _keep_running(self, number: int, has_tried: asyncio.Event) -> None:
        delay = _FIRST_RETRY_SECONDS
        lost: deque[_Build[T]] = deque()
        while True:
            try:
                await self._run_process(number, lost, has_tried)
                delay = _FIRST_RETRY_SECONDS
            except Exception as error:
                cause = "it has ended" if isinstance(error, EOFError) else error
                log.warning("A build process cannot start: %s. Trying again in %d s", cause, delay)
                self._go_on_without(lost, has_tried)
                await asyncio.sleep(delay)
                delay = min(2 * delay, _MAX_RETRY_SECONDS)

    def _go_on_without(self, lost: deque[_Build[T]], has_tried: asyncio.Event) -> None:
        self._last_start_failed = True
        has_tried.set()
        self._waiting += lost
        lost.clear()
        self._dispatch()

    def _on_slow_start(self, lost: deque[_Build[T]], has_tried: asyncio.Event) -> None:
        log.warning(
            "A build process is not ready after %d s. The daemon continues without it",
            _START_SECONDS,
        )
        self._go_on_without(lost, has_tried)

    async def _run_process(
        self, number: int, lost: deque[_Build[T]], has_tried: asyncio.Event
    ) -> None:
        """Starts a process, and takes its replies until it dies. Raises if it never gets ready."""
        self._check_sources()
        queue_mb = self._catalog.config.server.queue_mb / self._count  # for reading ahead
        config = self._catalog.config.with_server(workers=self._workers_each, queue_mb=queue_mb)
        settings = pickle.dumps((config, self._count_scans()))
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), self._memory.file
            child = ChildProcess(_START_SCRIPT.format(*descriptors), descriptors)
        process: _Connection[T] = _Connection(number, *await asyncio.open_connection(sock=ours))
        is_retrying = True
        loop = asyncio.get_running_loop()
        start_timer = loop.call_later(_START_SECONDS, self._on_slow_start, lost, has_tried)
        try:
            process.writer.write(with_length(settings))
            await read_message(process.reader)
            start_timer.cancel()
            has_tried.set()
            self._last_start_failed = False
            with contextlib.suppress(OSError, EOFError, DecodeError):
                while lost:
                    self._send(process, lost.popleft())
                    while len(process.builds) > len(process.hanging):
                        await self._receive(process)
                is_retrying = False
                self._ready.append(process)
                self._dispatch()
                while True:
                    await self._receive(process)
        finally:
            start_timer.cancel()
            if not is_retrying:
                self._ready.remove(process)
            process.writer.close()
            # Its blocks must not be used again while it may still write to them.
            await asyncio.to_thread(child.stop, _EXIT_SECONDS)
        log.warning("A worker %s. Starting another build process", child.describe_exit())
        if is_retrying:
            self._fail(process.builds.popitem()[1], child.describe_exit())
        lost += process.builds.values()

    def _check_sources(self) -> None:
        """A process that imported other code than the daemon did could build other batches."""
        sources = read_sources()
        for name, (file, source) in self._sources.items():
            if sources.get(name) != (file, source):
                raise DaemonError(
                    f"{file} has changed since the daemon started. Undo the change, or restart "
                    "the daemon"
                )

    # Replies

    async def _receive(self, process: _Connection[T]) -> None:
        reply = _decode_reply(await read_message(process.reader))
        if reply.hang:
            process.hanging.add(reply.id)
            self._on_hang(process.builds[reply.id].key, reply.hang)
            return
        process.hanging.discard(reply.id)
        build, header = process.builds.pop(reply.id), reply.header
        if header is None:
            self._build_in_daemon(build)
        elif isinstance(header, ErrorReply):
            self._finish(build, BuildResult(error_from_reply(header), reply.stage_seconds))
        else:
            stream = self._catalog.latest[build.address[0].stream_version.stream]
            stream.unreadable_clips.discard(header.ids)
            outside = [np.frombuffer(frame, np.uint8) for frame in reply.outside]
            batch = EncodedBatch(header, build.block, reply.spans, outside, is_shareable=True)
            self._finish(build, BuildResult(batch, reply.stage_seconds))

    def _fail(self, build: _Build[T], what_it_did: str) -> None:
        epoch, step, rank = build.address
        error = DaemonError(
            f"Building step {step} for rank {rank} of the stream `{epoch.stream_version.stream}` "
            f"failed twice, and the second time {what_it_did}. The daemon's log may show where "
            "this happened. If memory ran out, lower `workers` or `queue_mb` under [server]. "
            "Otherwise look for a damaged file with `feeder check --deep`."
        )
        self._finish(build, BuildResult(error, {}))

    def _finish(self, build: _Build[T], result: BuildResult) -> None:
        """Reports a build together with all others whose replies have already arrived."""
        if not self._finished:
            asyncio.get_running_loop().call_soon(self._hand_over)
        self._finished.append((build.key, result))

    def _hand_over(self) -> None:
        finished, self._finished = self._finished, []
        self._on_done(finished)
