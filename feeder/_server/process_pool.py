"""Spreads a daemon's builds over several processes, when its workers are too many for one GIL."""

import asyncio
import contextlib
import itertools
import logging
import math
import pickle
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from msgspec import msgpack

from feeder._core.cores import usable_cores
from feeder._core.errors import DaemonError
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
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 2, 300
_START_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[3:]; from feeder._server.build_process import main; "
    "main(*map(int, sys.argv[1:3]))"
)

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
class _ReadyProcess(Generic[T]):
    """The connection to a build process that has loaded the streams, and its unfinished builds."""

    number: int
    writer: asyncio.StreamWriter
    builds: dict[int, _Build[T]] = field(default_factory=dict)  # by request id


class ProcessPool(Generic[T]):
    """Keeps `count` build processes running, and gives each build to one of them.

    It runs on the event loop, and reports to `on_done` as `WorkerThreads` does. What the processes
    cannot build goes to `threads`.

    The builds of a process that has died are tried once more, one at a time. So a batch that kills
    its process gets an error, and the batches that were built beside it do not.
    """

    def __init__(
        self,
        count: int,
        catalog: StreamCatalog,
        memory: SharedMemory,
        threads: WorkerThreads[T],
        on_done: Callable[[list[tuple[T, BuildResult]]], None],
    ) -> None:
        self._count = count
        self._workers_each = math.ceil(catalog.config.workers / count)
        self._catalog = catalog
        self._memory = memory
        self._threads = threads
        self._on_done = on_done
        self._tasks: list[asyncio.Task[None]] = []
        self._ready: list[_ReadyProcess[T]] = []
        self._last_start_failed = False
        self._ids = itertools.count()
        self._waiting: deque[_Build[T]] = deque()  # while no process is ready
        self._to_retry: deque[_Build[T]] = deque()
        self._retrying: _Build[T] | None = None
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
        if self._ready and self._to_retry and not self._retrying:
            self._retrying = self._to_retry.popleft()
            self._send(self._retrying)
        while self._ready and self._waiting:
            self._send(self._waiting.popleft())
        if not self._ready and self._last_start_failed:
            for builds in (self._to_retry, self._waiting):
                while builds:
                    self._build_in_daemon(builds.popleft())

    def _send(self, build: _Build[T]) -> None:
        epoch, step, rank = build.address

        def preference(process: _ReadyProcess[T]) -> tuple[int, int]:
            # A rank stays with one process while that has a free worker, as it has planned ahead.
            return len(process.builds) // self._workers_each, (process.number - rank) % self._count

        process = min(self._ready, key=preference)
        process.builds[id := next(self._ids)] = build
        span = build.block.offset, len(build.block.memory)
        request = BuildRequest(id, epoch, step, rank, span, self._count_scans())
        if not process.writer.is_closing():
            process.writer.write(with_length(msgpack.encode(request)))

    def _count_scans(self) -> int:
        if self._catalog.latest is not self._scanned_streams:
            self._scanned_streams, self._scans = self._catalog.latest, self._scans + 1
        return self._scans

    def _build_in_daemon(self, build: _Build[T]) -> None:
        self._threads.submit(build.key, build.job, build.block)

    async def _keep_running(self, number: int, has_tried: asyncio.Event) -> None:
        delay = _FIRST_RETRY_SECONDS
        while True:
            try:
                await self._run_process(number, has_tried)
                delay = _FIRST_RETRY_SECONDS
            except (OSError, EOFError) as error:
                cause = error if isinstance(error, OSError) else "it has ended"
                log.warning("A build process cannot start: %s. Trying again in %d s", cause, delay)
                self._last_start_failed = True
                has_tried.set()
                self._dispatch()
                await asyncio.sleep(delay)
                delay = min(2 * delay, _MAX_RETRY_SECONDS)

    async def _run_process(self, number: int, has_tried: asyncio.Event) -> None:
        """Starts a process, and takes its replies until it dies. Raises if it never gets ready."""
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours)
            descriptors = theirs.fileno(), self._memory.file
            command = [sys.executable, "-c", _START_SCRIPT, *map(str, (*descriptors, *sys.path))]
            # In a session of its own, it gets no Ctrl-C, and is stopped only by the daemon.
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True
            )
        process: _ReadyProcess[T] = _ReadyProcess(number, writer)
        try:
            config = self._catalog.config.with_server(workers=self._workers_each)
            writer.write(with_length(pickle.dumps((config, self._count_scans()))))
            await read_message(reader)
            has_tried.set()
            await self._receive(process, reader)
        finally:
            child.kill()
            writer.close()
        # Its blocks must not be used again while it may still write to them.
        status = await asyncio.to_thread(child.wait)
        log.warning(
            "Build process %d has ended with status %d; starting another", child.pid, status
        )
        self._retry_or_fail(process.builds, status)

    async def _receive(self, process: _ReadyProcess[T], reader: asyncio.StreamReader) -> None:
        self._ready.append(process)
        self._last_start_failed = False
        self._dispatch()
        with contextlib.suppress(OSError, EOFError):
            while True:
                self._handle_reply(process, _decode_reply(await read_message(reader)))
        self._ready.remove(process)

    def _handle_reply(self, process: _ReadyProcess[T], reply: BuildReply) -> None:
        build, header = process.builds.pop(reply.id), reply.header
        if build is self._retrying:
            self._retrying = None
            self._dispatch()
        batch: EncodedBatch | BaseException
        if header is None:
            self._build_in_daemon(build)
            return
        if isinstance(header, ErrorReply):
            batch = error_from_reply(header)
        else:
            stream = self._catalog.latest[build.address[0].stream_version.stream]
            stream.unreadable_clips.discard(header.ids)
            outside = [np.frombuffer(frame, np.uint8) for frame in reply.outside]
            batch = EncodedBatch(header, build.block, reply.spans, outside, is_shareable=True)
        finished = [(build.key, BuildResult(batch, reply.stage_seconds))]
        del build, batch  # so that the block is freed at once if nobody waits for the batch
        self._on_done(finished)

    def _retry_or_fail(self, builds: dict[int, _Build[T]], status: int) -> None:
        self._to_retry += (build for build in builds.values() if build is not self._retrying)
        if failed := next((each for each in builds.values() if each is self._retrying), None):
            self._retrying = None
            epoch, step, rank = failed.address
            error = DaemonError(
                f"Two build processes ended while building step {step} for rank {rank} of the "
                f"stream `{epoch.stream_version.stream}`, the last with status {status}. If the "
                "system killed them (-9), lower `workers` or `queue_mb` under [server]. Otherwise "
                "look for a damaged file with `feeder check --deep`."
            )
            self._on_done([(failed.key, BuildResult(error, {}))])
        self._dispatch()
