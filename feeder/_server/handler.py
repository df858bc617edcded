"""Answers the requests of clients.

Each request carries its whole address, so none depends on an earlier one.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from feeder._core import waits
from feeder._core.errors import DaemonError, FeederError, StorageUnavailableError
from feeder._sampling.plan import EpochPlan
from feeder._server.clients import ClientRegistry
from feeder._server.plan_cache import PlanCache
from feeder._server.process_pool import StepAddress
from feeder._server.router import Router
from feeder._server.scheduler import ScheduledRequest
from feeder._server.shared_memory import SharedMemoryServer
from feeder._server.wait_report import WaitReport
from feeder._server.worker_pool import WorkerPool
from feeder._server.worker_threads import EncodedBatch
from feeder._stream.stream import BatchJob, Stream
from feeder._wire import messages as wire
from feeder._wire.frames import Frame, encode, error_reply, escape_surrogates
from feeder._wire.limits import MAX_CLIENTS, MAX_OPEN_BYTES, MAX_OPEN_REQUESTS, SPEAKERS_PER_REPLY

log = logging.getLogger("feeder")

# Only requests above this size are refused for lack of memory, so that large ones cannot crowd out
# the small ones that trainers send.
_SMALL_REQUEST_BYTES = 4096
# A trainer's own timeout ends its wait for the storage. This limit is for trainers that have died.
_MAX_OUTAGE_SECONDS = 24 * 3600
_MAX_RETRY_SECONDS, _WARNING_SECONDS = 1, 30


@dataclass(eq=False, slots=True)
class _RequestState:
    """The handler's record of a request that it has accepted and not yet finished."""

    client: bytes
    id: int
    request: wire.Request
    nbytes: int  # the size of the request's own frames
    received_at: float = field(default_factory=time.monotonic)
    # Set while the request waits for a stream version, a plan, its batch's size or another try.
    task: asyncio.Task[None] | None = None
    scheduled: ScheduledRequest | None = None  # set once the worker pool has been asked for a batch
    is_sending: bool = False
    # Set once a build has failed because the storage was unavailable.
    storage_error: str | None = None
    failed_builds: int = 0


class RequestHandler:
    """Answers clients' requests, and passes those that need a batch to the worker pool.

    It runs on the event loop. A client is known by the routing id that ZeroMQ gave it.
    """

    def __init__(
        self,
        router: Router,
        plan_cache: PlanCache,
        worker_pool: WorkerPool,
        memory_server: SharedMemoryServer,
    ) -> None:
        self._router = router
        self._plan_cache = plan_cache
        self._worker_pool = worker_pool
        self._memory_server = memory_server
        self._clients = ClientRegistry()
        self._open_requests: dict[bytes, set[_RequestState]] = {}  # by client
        self._open_bytes = 0
        self._started_at, self._warned_at = time.monotonic(), -math.inf
        self._wait_timer: asyncio.TimerHandle | None = None
        self._waits_logged_at = -math.inf
        self._batches_sent = self._batches_leased = 0

    def handle(self, client: bytes, request: wire.Request, frames: list[Frame]) -> None:
        """Answers a request now, or starts the work for it. `frames` includes its header."""
        match request:
            case wire.BatchRequest():  # first, as it is nearly every request
                self._accept(client, request, frames)
            case wire.HelloRequest():
                offer = self._memory_server.offer(client) if request.wants_shared_memory else None
                report = self._wait_report()
                reply = wire.HelloReply(
                    id=request.id,
                    offer=offer,
                    storage_error=report.storage_error(client),
                    waiting_for=next(iter(report.other_waits([client], waits.LONG_SECONDS)), None),
                )
                self._router.reply(client, reply)
            case wire.StatusRequest():
                self._router.reply(client, wire.StatusReply(id=request.id, status=self.status()))
            case wire.CancelRequest():
                self._cancel(client, request.id)
            case wire.GoodbyeRequest():
                self._remove_client(client)
            case _:
                self._accept(client, request, frames)

    def status(self) -> wire.DaemonStatus:
        pool, scheduler = self._worker_pool, self._worker_pool.scheduler
        streams = self._plan_cache.catalog.latest
        uptime, report = time.monotonic() - self._started_at, self._wait_report()
        return wire.DaemonStatus(
            uptime_seconds=uptime,
            workers=pool.workers,
            workers_busy=pool.workers - scheduler.idle_workers,
            worker_load=sum(pool.stage_seconds.values()) / max(uptime * pool.workers, 1e-9),
            stage_seconds=dict(pool.stage_seconds),
            queue_capacity_bytes=scheduler.capacity,
            queue_reserved_bytes=scheduler.reserved_bytes,
            queue_kept_bytes=scheduler.cached_bytes,
            batches_sent=self._batches_sent,
            batches_lent=self._batches_leased,
            streams=[
                wire.StreamStatus(
                    name=name,
                    clips=len(stream.filter_result.clips),
                    left_out=stream.filter_result.counts(stream.table).total(),
                    hours=stream.total_seconds / 3600,
                    batches_built=pool.batches_built[name],
                )
                for name, stream in streams.items()
            ],
            trainers=self._clients.statuses(using_shared_memory=self._memory_server.connections),
            storage_errors=report.storage_errors(),
            waiting_for=report.other_waits(self._open_requests, waits.LONG_SECONDS),
            bad_clips=[
                wire.UnreadableClipStatus(name, id, escape_surrogates(cause))
                for name, stream in streams.items()
                for id, cause in stream.unreadable_clips.causes().items()
            ],
        )

    def _wait_report(self) -> WaitReport:
        return WaitReport(self._open_requests, self._plan_cache, self._worker_pool)

    def _watch_waits(self) -> None:
        loop = asyncio.get_running_loop()
        self._wait_timer = loop.call_later(waits.CHECK_SECONDS, self._log_waits)

    def _log_waits(self) -> None:
        """Runs only while there is work, so that an idle daemon never wakes."""
        self._wait_timer, report = None, self._wait_report()
        if self._open_requests or self._plan_cache.running() or self._worker_pool.is_building:
            self._watch_waits()
        waits.log_waits(report.hangs())
        if time.monotonic() > self._waits_logged_at + _WARNING_SECONDS:
            for message in report.other_waits(self._open_requests, _WARNING_SECONDS):
                self._waits_logged_at = time.monotonic()
                log.warning("%s", message)

    def _accept(self, client: bytes, request: wire.Request, frames: list[Frame]) -> None:
        """Starts on a request, unless that would exceed one of the daemon's limits."""
        open_requests = self._open_requests.get(client, set())
        nbytes = sum(map(len, frames))
        if len(open_requests) >= MAX_OPEN_REQUESTS:
            reason = (
                f"A client may have at most {MAX_OPEN_REQUESTS} requests open. Lower `prefetch`."
            )
        elif not open_requests and not self._make_room(client, self._has_room_for_client):
            reason = f"The daemon can serve at most {MAX_CLIENTS:,} clients at once. Add a replica."
        elif nbytes > _SMALL_REQUEST_BYTES and not self._make_room(
            client, lambda: self._open_bytes + nbytes <= MAX_OPEN_BYTES
        ):
            reason = (
                f"The daemon holds {MAX_OPEN_BYTES >> 20} MB of requests already. Try again later."
            )
        else:
            state = _RequestState(client, request.id, request, nbytes)
            self._open_requests.setdefault(client, open_requests).add(state)
            self._open_bytes += nbytes
            if not self._wait_timer:
                self._watch_waits()
            self._start(state, request, frames[1:])
            return
        self._router.reply(client, error_reply(request.id, DaemonError(reason)))

    def _has_room_for_client(self) -> bool:
        return len(self._open_requests) < MAX_CLIENTS

    def _make_room(self, client: bytes, has_room: Callable[[], bool]) -> bool:
        """Fails other clients' requests that wait for the storage, oldest first, to make room.

        Their trainers may be dead, which the daemon notices only when it has a batch to send.
        """
        if has_room():
            return True
        report = self._wait_report()
        for other in list(self._open_requests):
            if other != client and (cause := report.storage_error(other)):
                error = StorageUnavailableError(
                    f"{cause} Too many requests are waiting for the storage."
                )
                for state in self._open_requests[other]:
                    if not state.is_sending:
                        self._router.reply(other, error_reply(state.id, error))
                self._cancel(other)
                if has_room():
                    return True
        return False

    def _start(self, state: _RequestState, request: wire.Request, files: list[Frame]) -> None:
        if isinstance(request, wire.BatchRequest):
            self._clients.record(state.client, request)
            # Nearly all requests are for an epoch that is already planned, and need no task.
            if stream_and_plan := self._plan_cache.get_if_ready(request.epoch):
                try:
                    self._submit_step(state, request, *stream_and_plan)
                except Exception as error:
                    self._fail(state, error)
                return
        state.task = asyncio.create_task(self._answer_or_fail(state, request, files))

    async def _answer_or_fail(
        self, state: _RequestState, request: wire.Request, files: list[Frame]
    ) -> None:
        try:
            if reply := await self._answer(state, request, files):
                self._router.reply(state.client, reply)
                self._finish(state)
        except Exception as error:
            self._fail(state, error)
        finally:
            state.task = None

    async def _answer(
        self, state: _RequestState, request: wire.Request, files: list[Frame]
    ) -> wire.Reply | None:
        """Returns the reply, or None if the reply is a batch that the worker pool will build."""
        cache = self._plan_cache
        match request:
            case wire.OpenRequest(stream_version=None):
                return _open_reply(request, cache.catalog.stream(request.stream))
            case wire.OpenRequest(stream_version=stream_version) if stream_version:
                return _open_reply(request, await cache.get_stream(stream_version))
            case wire.RefreshRequest():
                return _open_reply(request, await cache.refresh(request))
            case wire.SpeakersRequest(start=start):
                speakers = (await cache.get_stream(request.stream_version)).vocabulary.speakers
                return wire.SpeakersReply(
                    list(speakers[start : start + SPEAKERS_PER_REPLY]), id=request.id
                )
            case wire.EpochSizeRequest():
                stream = await cache.get_stream(request.epoch.stream_version)
                plan = await cache.get_plan(stream, request.epoch)
                measure = partial(_epoch_size_reply, request, stream, plan)
                return await cache.run_on_planner(request.epoch, measure)
            case wire.BatchRequest():
                stream = await cache.get_stream(request.epoch.stream_version)
                plan = await cache.get_plan(stream, request.epoch)
                self._submit_step(state, request, stream, plan)
            case wire.FetchRequest():
                stream = await cache.get_stream(request.stream_version)
                job = await cache.run_ad_hoc(stream, partial(stream.fetch, request.ids))
                self._submit(state, stream, job)
            case wire.InferRequest():
                stream = await cache.get_stream(request.stream_version)
                job = await cache.run_ad_hoc(stream, partial(stream.infer, request.items, files))
                self._submit(state, stream, job)
        return None

    def _submit_step(
        self, state: _RequestState, request: wire.BatchRequest, stream: Stream, plan: EpochPlan
    ) -> None:
        """Submits one step of an epoch. Requests for the same step and rank share one build."""
        epoch, step, rank = request.epoch, request.step, request.rank
        job = self._plan_cache.lookahead.job(stream, epoch, plan, step, rank)
        capacity = self._worker_pool.scheduler.capacity
        should_cache = self._clients.should_cache(state.client, job.nbytes, capacity)
        self._submit(state, stream, job, (epoch, step, rank), should_cache)

    def _submit(
        self,
        state: _RequestState,
        stream: Stream,
        job: BatchJob,
        address: StepAddress | None = None,
        should_cache: bool = False,
    ) -> None:
        """Asks the worker pool for a batch. Without an `address`, no other request can share it."""
        waited = time.monotonic() - state.received_at

        def on_done(batch: EncodedBatch | BaseException, seconds: dict[str, float]) -> None:
            if isinstance(batch, StorageUnavailableError) and waited < _MAX_OUTAGE_SECONDS:
                again = partial(self._submit, state, stream, job, address, should_cache)
                self._retry_later(state, batch, again)
            elif isinstance(batch, BaseException):
                self._fail(state, batch)
            else:
                seconds["storage" if state.failed_builds else "planning"] = waited
                if stream.table.is_remote:
                    seconds["storage"] = seconds.get("storage", 0) + seconds.pop("disk")
                self._on_batch_done(state, batch, seconds)

        state.scheduled = self._worker_pool.submit(
            state.client, state.id, stream.config.name, address, job, should_cache, on_done
        )
        self._worker_pool.dispatch()

    def _retry_later(
        self, state: _RequestState, error: FeederError, submit: Callable[[], None]
    ) -> None:
        """Keeps a request open through an outage. Meanwhile it holds no worker and no memory."""

        async def retry() -> None:
            await asyncio.sleep(min(0.05 * 2 ** min(state.failed_builds, 10), _MAX_RETRY_SECONDS))
            state.task = None
            submit()

        if time.monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("Waiting for storage, and trying again. %s", error)
        assert state.scheduled is not None
        self._worker_pool.release(state.scheduled)
        state.scheduled, state.storage_error = None, escape_surrogates(str(error))
        state.failed_builds += 1
        state.task = asyncio.create_task(retry())

    def _on_batch_done(
        self, state: _RequestState, batch: EncodedBatch, seconds: dict[str, float]
    ) -> None:
        state.is_sending, state.storage_error = True, None
        try:
            is_sent = self._send_batch(state, batch, seconds)
        except Exception as error:
            self._fail(state, error)
            return
        self._batches_sent += is_sent
        if not is_sent:
            self._remove_client(state.client)

    def _send_batch(
        self, state: _RequestState, batch: EncodedBatch, seconds: dict[str, float]
    ) -> bool:
        """Sends a batch by the socket or shared memory. Returns False if the client is gone.

        The request finishes later, when ZeroMQ has freed the batch or its lease has ended.
        """
        client, on_freed = state.client, partial(self._finish, state)
        connection = self._memory_server.connections.get(client)
        if not connection or not any(batch.spans):
            header = replace(batch.header, id=state.id, seconds=seconds)
            return self._router.send_batch(client, encode(header), batch.frames(), on_freed)
        lease = wire.Lease(connection.start_lease(batch, on_freed), batch.spans)
        header = replace(batch.header, id=state.id, seconds=seconds, lease=lease)
        is_sent = False
        try:
            is_sent = self._router.reply(client, header, batch.outside)
        finally:
            if not is_sent:
                connection.end_lease(lease.number)
        self._batches_leased += is_sent
        return is_sent

    def _fail(self, state: _RequestState, error: BaseException) -> None:
        """Answers a request with an error reply."""
        if not isinstance(error, FeederError):
            log.error("A request failed", exc_info=error)
            error = DaemonError(f"The daemon failed: {error!r}. See its log.")
        self._router.reply(state.client, error_reply(state.id, error))
        self._finish(state)

    def _finish(self, state: _RequestState) -> None:
        self._release(state)
        self._worker_pool.dispatch()

    def _release(self, state: _RequestState) -> None:
        """Forgets a request and frees what it holds. A second call does nothing."""
        if state not in (open_requests := self._open_requests.get(state.client, set())):
            return
        open_requests.remove(state)
        if not open_requests:
            del self._open_requests[state.client]
        self._open_bytes -= state.nbytes
        if state.scheduled:
            self._worker_pool.release(state.scheduled)

    def _cancel(self, client: bytes, request_id: int | None = None) -> None:
        """Cancels one request of a client, or all of them if no id is given."""
        for state in list(self._open_requests.get(client, ())):
            # A batch that is being sent stays reserved until it has left the process.
            if request_id in (state.id, None) and not state.is_sending:
                if state.task:
                    state.task.cancel()
                self._release(state)
        # Dispatch later, so that no build starts for a request that the trainer cancels next.
        asyncio.get_running_loop().call_soon(self._worker_pool.dispatch)

    def _remove_client(self, client: bytes) -> None:
        self._cancel(client)
        self._clients.remove(client)


def _open_reply(request: wire.OpenRequest | wire.RefreshRequest, stream: Stream) -> wire.OpenReply:
    settings, info = stream.config.settings, stream.info()
    if request.max_speakers is not None and len(info["speakers"]) > request.max_speakers:
        info["speakers"] = None
    # Only a Loader that compares replicas asks with a version, so no other causes these reads.
    is_compared = isinstance(request, wire.OpenRequest) and request.stream_version
    return wire.OpenReply(
        id=request.id,
        stream_version=stream.stream_version,
        seed=settings.seed,
        layout=settings.layout(),
        info=info,
        budget_field=stream.config.sampling.budget_field,
        content=stream.content_digest if is_compared else None,
    )


def _epoch_size_reply(
    request: wire.EpochSizeRequest, stream: Stream, plan: EpochPlan
) -> wire.EpochSizeReply:
    too_long = len(stream.too_long(request.epoch.layout))
    largest = plan.largest(stream.lengths)
    return wire.EpochSizeReply(id=request.id, steps=plan.steps, too_long=too_long, largest=largest)
