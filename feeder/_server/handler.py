"""Answers requests. Each carries its whole address, so none depends on an earlier one."""

import asyncio
import logging
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from feeder._core.errors import DaemonError, FeederError
from feeder._sampling.plan import EpochPlan
from feeder._server.clients import ClientRegistry
from feeder._server.plan_cache import PlanCache
from feeder._server.router import Router
from feeder._server.scheduler import Claim
from feeder._server.shared_memory import SharedMemoryServer
from feeder._server.worker_pool import EncodedBatch, WorkerPool
from feeder._stream.stream import BatchJob, Stream
from feeder._wire import messages as wire
from feeder._wire.frames import Frame, encode, error_reply, sendable
from feeder._wire.limits import MAX_CLIENTS, MAX_OPEN_BYTES, MAX_OPEN_REQUESTS

log = logging.getLogger("feeder")

# Large requests are refused first, so that they cannot crowd out the trainers' small ones.
_SMALL_REQUEST_BYTES = 4096


@dataclass(eq=False)
class _OpenRequest:
    """An open request. It has a task only while it waits for an edition, a plan or a size."""

    client: bytes
    id: int
    size: int
    began: float = field(default_factory=time.monotonic)
    task: asyncio.Task[None] | None = None
    claim: Claim | None = None
    is_leaving: bool = False


class RequestHandler:
    def __init__(
        self,
        router: Router,
        plan_cache: PlanCache,
        worker_pool: WorkerPool,
        lender: SharedMemoryServer,
    ) -> None:
        self._lender = lender
        self._router = router
        self._plan_cache = plan_cache
        self._worker_pool = worker_pool
        self._clients = ClientRegistry()
        self._open: dict[bytes, set[_OpenRequest]] = {}
        self._open_bytes = 0
        self._began = time.monotonic()
        self._batches_sent = self._batches_lent = 0

    def handle(self, client: bytes, request: wire.Request, frames: list[Frame]) -> None:
        match request:
            case wire.HelloRequest():
                offer = self._lender.offer(client) if request.borrow else None
                self._router.reply(client, wire.HelloReply(id=request.id, offer=offer))
            case wire.StatusRequest():
                self._router.reply(client, wire.StatusReply(id=request.id, status=self.status()))
            case wire.CancelRequest():
                self._withdraw(client, request.id)
            case wire.GoodbyeRequest():
                self._forget(client)
            case _:
                self._accept(client, request, frames)

    def status(self) -> wire.DaemonStatus:
        worker_pool, scheduler = self._worker_pool, self._worker_pool.scheduler
        streams = self._plan_cache.catalog.latest
        uptime = time.monotonic() - self._began
        return wire.DaemonStatus(
            uptime_seconds=uptime,
            workers=worker_pool.workers,
            workers_busy=worker_pool.workers - scheduler.idle_workers,
            worker_load=sum(worker_pool.stage_seconds.values())
            / max(uptime * worker_pool.workers, 1e-9),
            stage_seconds=dict(worker_pool.stage_seconds),
            queue_capacity_bytes=scheduler.capacity,
            queue_reserved_bytes=scheduler.reserved,
            queue_kept_bytes=scheduler.kept_bytes,
            batches_sent=self._batches_sent,
            batches_lent=self._batches_lent,
            streams=[
                wire.StreamStatus(
                    name=name,
                    clips=len(stream.filter_result.clips),
                    left_out=stream.filter_result.counts(stream.table).total(),
                    hours=stream.total_seconds / 3600,
                    batches_built=worker_pool.batches_built[name],
                )
                for name, stream in streams.items()
            ],
            trainers=self._clients.trainers(borrowers=self._lender.lifelines),
            bad_clips=[
                wire.UnreadableClipStatus(name, id, sendable(cause))
                for name, stream in streams.items()
                for id, cause in stream.unreadable_clips.causes().items()
            ],
        )

    def _accept(self, client: bytes, request: wire.Request, frames: list[Frame]) -> None:
        matters = self._open.get(client, set())
        size = sum(map(len, frames))
        if len(matters) >= MAX_OPEN_REQUESTS:
            excess = f"A client may have {MAX_OPEN_REQUESTS} requests open. Lower `prefetch`."
        elif not matters and len(self._open) >= MAX_CLIENTS:
            excess = f"The daemon serves {MAX_CLIENTS:,} clients at once. Add a replica."
        elif size > _SMALL_REQUEST_BYTES and self._open_bytes + size > MAX_OPEN_BYTES:
            excess = f"The daemon holds {MAX_OPEN_BYTES >> 20} MB of requests already. Ask later."
        else:
            matter = _OpenRequest(client, request.id, size)
            self._open.setdefault(client, matters).add(matter)
            self._open_bytes += size
            self._begin(matter, request, frames[1:])
            return
        self._router.reply(client, error_reply(request.id, DaemonError(excess)))

    def _begin(self, matter: _OpenRequest, request: wire.Request, files: list[Frame]) -> None:
        if isinstance(request, wire.BatchRequest):
            self._clients.note(matter.client, request)
            if at_hand := self._plan_cache.at_hand(request.epoch):
                try:
                    self._order_step(matter, request, *at_hand)
                except Exception as error:
                    self._refuse(matter, error)
                return
        matter.task = asyncio.create_task(self._answer_or_refuse(matter, request, files))

    async def _answer_or_refuse(
        self, matter: _OpenRequest, request: wire.Request, files: list[Frame]
    ) -> None:
        try:
            if reply := await self._answer(matter, request, files):
                self._router.reply(matter.client, reply)
                self._finish(matter)
        except Exception as error:
            self._refuse(matter, error)
        finally:
            matter.task = None

    async def _answer(
        self, matter: _OpenRequest, request: wire.Request, files: list[Frame]
    ) -> wire.Reply | None:
        """None where a batch has been ordered."""
        plan_cache = self._plan_cache
        match request:
            case wire.OpenRequest(stream_version=None):
                return _opened(request, plan_cache.catalog.stream(request.stream))
            case wire.OpenRequest(stream_version=stream_version) if stream_version:
                return _opened(request, await plan_cache.stream(stream_version))
            case wire.RefreshRequest():
                return _opened(request, await plan_cache.refresh(request))
            case wire.EpochSizeRequest():
                stream = await plan_cache.stream(request.epoch.stream_version)
                plan = await plan_cache.plan(stream, request.epoch)
                return await plan_cache.on_planner(partial(_measured, request, stream, plan))
            case wire.BatchRequest():
                stream = await plan_cache.stream(request.epoch.stream_version)
                self._order_step(
                    matter, request, stream, await plan_cache.plan(stream, request.epoch)
                )
            case wire.FetchRequest():
                stream = await plan_cache.stream(request.stream_version)
                self._order(
                    matter, stream, await plan_cache.aside(partial(stream.fetch, request.ids))
                )
            case wire.InferRequest():
                stream = await plan_cache.stream(request.stream_version)
                job = await plan_cache.aside(partial(stream.infer, request.items, files))
                self._order(matter, stream, job)
        return None

    def _order_step(
        self, matter: _OpenRequest, want: wire.BatchRequest, stream: Stream, plan: EpochPlan
    ) -> None:
        job = self._plan_cache.lookahead.job(stream, want.epoch, plan, want.step, want.rank)
        capacity = self._worker_pool.scheduler.capacity
        keep = self._clients.is_worth_keeping(matter.client, job.nbytes, capacity)
        self._order(matter, stream, job, (want.epoch, want.step, want.rank), keep)

    def _order(
        self,
        matter: _OpenRequest,
        stream: Stream,
        job: BatchJob,
        key: Hashable = None,
        keep: bool = False,
    ) -> None:
        deliver = partial(self._deliver, matter, time.monotonic() - matter.began)
        matter.claim = self._worker_pool.order(
            matter.client, matter.id, stream.config.name, key or object(), job, keep, deliver
        )
        self._worker_pool.advance()

    def _deliver(
        self,
        matter: _OpenRequest,
        planning: float,
        batch: EncodedBatch | BaseException,
        seconds: dict[str, float],
    ) -> None:
        if isinstance(batch, BaseException):
            self._refuse(matter, batch)
            return
        seconds["planning"] = planning
        matter.is_leaving = True
        try:
            is_sent = self._send(matter, batch, seconds)
        except Exception as error:
            self._refuse(matter, error)
            return
        self._batches_sent += is_sent
        if not is_sent:
            self._forget(matter.client)

    def _send(self, matter: _OpenRequest, parcel: EncodedBatch, seconds: dict[str, float]) -> bool:
        """False where the client is gone. The matter is finished when the batch has left."""
        client, on_left = matter.client, partial(self._finish, matter)
        header = replace(parcel.header, id=matter.id, seconds=seconds)
        lifeline = self._lender.lifelines.get(client)
        if not lifeline or not any(parcel.places):
            return self._router.send_batch(client, encode(header), parcel.frames, on_left)
        loan = wire.Lease(lifeline.lend(parcel, on_left), parcel.places)
        rest = [frame for frame, place in zip(parcel.frames, loan.places, strict=True) if not place]
        is_lent = False
        try:
            is_lent = self._router.reply(client, replace(header, loan=loan), rest)
        finally:
            if not is_lent:
                lifeline.end_loan(loan.number)
        self._batches_lent += is_lent
        return is_lent

    def _refuse(self, matter: _OpenRequest, error: BaseException) -> None:
        if not isinstance(error, FeederError):
            log.error("A request failed", exc_info=error)
            error = DaemonError(f"The daemon failed: {error!r}. See its log.")
        self._router.reply(matter.client, error_reply(matter.id, error))
        self._finish(matter)

    def _finish(self, matter: _OpenRequest) -> None:
        self._close(matter)
        self._worker_pool.advance()

    def _close(self, matter: _OpenRequest) -> None:
        if matter not in (matters := self._open.get(matter.client, set())):
            return
        matters.remove(matter)
        if not matters:
            del self._open[matter.client]
        self._open_bytes -= matter.size
        if matter.claim:
            self._worker_pool.release(matter.claim)

    def _withdraw(self, client: bytes, only: int | None = None) -> None:
        for matter in list(self._open.get(client, ())):
            # A batch that is on its way keeps its room until it has left.
            if only in (matter.id, None) and not matter.is_leaving:
                if matter.task:
                    matter.task.cancel()
                self._close(matter)
        # Later, so that a trainer's other orders are withdrawn before any is begun.
        asyncio.get_running_loop().call_soon(self._worker_pool.advance)

    def _forget(self, client: bytes) -> None:
        self._withdraw(client)
        self._clients.forget(client)


def _opened(request: wire.Message, stream: Stream) -> wire.OpenReply:
    settings = stream.config.settings
    return wire.OpenReply(
        id=request.id,
        stream_version=stream.stream_version,
        seed=settings.seed,
        layout=settings.layout(),
        info=stream.info(),
    )


def _measured(
    request: wire.EpochSizeRequest, stream: Stream, plan: EpochPlan
) -> wire.EpochSizeReply:
    too_long = len(stream.too_long(request.epoch.layout))
    largest = plan.largest(stream.seconds)
    return wire.EpochSizeReply(id=request.id, steps=plan.steps, too_long=too_long, largest=largest)
