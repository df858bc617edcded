"""Answers requests. Each carries its whole address, so none depends on an earlier one."""

import asyncio
import logging
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from feeder._daemon.lender import Lender
from feeder._daemon.parcel import Parcel
from feeder._daemon.roster import Roster
from feeder._daemon.router import Router
from feeder._daemon.scheduler import Claim
from feeder._daemon.shelf import Shelf
from feeder._daemon.workshop import Workshop
from feeder._errors import DaemonError, FeederError
from feeder._plan import Plan
from feeder._stream.stream import Job, Stream
from feeder._wire import messages as wire
from feeder._wire.codec import Frame, encode, refusal, sendable
from feeder._wire.limits import MAX_CLIENTS, MAX_OPEN_BYTES, MAX_OPEN_REQUESTS

log = logging.getLogger("feeder")

# Large requests are refused first, so that they cannot crowd out the trainers' small ones.
_SMALL_REQUEST_BYTES = 4096


@dataclass(eq=False)
class _Matter:
    """An open request. It has a task only while it waits for an edition, a plan or a size."""

    client: bytes
    id: int
    size: int
    began: float = field(default_factory=time.monotonic)
    task: asyncio.Task[None] | None = None
    claim: Claim | None = None
    is_leaving: bool = False


class Desk:
    def __init__(self, router: Router, shelf: Shelf, workshop: Workshop, lender: Lender) -> None:
        self._lender = lender
        self._router = router
        self._shelf = shelf
        self._workshop = workshop
        self._roster = Roster()
        self._open: dict[bytes, set[_Matter]] = {}
        self._open_bytes = 0
        self._began = time.monotonic()
        self._batches_sent = self._batches_lent = 0

    def handle(self, client: bytes, request: wire.Request, frames: list[Frame]) -> None:
        match request:
            case wire.Hello():
                offer = self._lender.offer(client) if request.borrow else None
                self._router.reply(client, wire.Welcome(id=request.id, offer=offer))
            case wire.Inspect():
                self._router.reply(client, wire.Inspected(id=request.id, status=self.status()))
            case wire.Cancel():
                self._withdraw(client, request.id)
            case wire.Goodbye():
                self._forget(client)
            case _:
                self._accept(client, request, frames)

    def status(self) -> wire.Status:
        workshop, scheduler = self._workshop, self._workshop.scheduler
        streams = self._shelf.catalog.latest
        uptime = time.monotonic() - self._began
        return wire.Status(
            uptime_seconds=uptime,
            workers=workshop.workers,
            workers_busy=workshop.workers - scheduler.idle_workers,
            worker_load=sum(workshop.stage_seconds.values()) / max(uptime * workshop.workers, 1e-9),
            stage_seconds=dict(workshop.stage_seconds),
            queue_capacity_bytes=scheduler.capacity,
            queue_reserved_bytes=scheduler.reserved,
            queue_kept_bytes=scheduler.kept_bytes,
            batches_sent=self._batches_sent,
            batches_lent=self._batches_lent,
            streams=[
                wire.StreamStatus(
                    name=name,
                    clips=len(stream.membership.clips),
                    left_out=stream.membership.counts(stream.table).total(),
                    hours=stream.total_seconds / 3600,
                    batches_built=workshop.batches_built[name],
                )
                for name, stream in streams.items()
            ],
            trainers=self._roster.trainers(borrowers=self._lender.lifelines),
            bad_clips=[
                wire.BadClip(name, id, sendable(cause))
                for name, stream in streams.items()
                for id, cause in stream.bad_clips.causes().items()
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
            matter = _Matter(client, request.id, size)
            self._open.setdefault(client, matters).add(matter)
            self._open_bytes += size
            self._begin(matter, request, frames[1:])
            return
        self._router.reply(client, refusal(request.id, DaemonError(excess)))

    def _begin(self, matter: _Matter, request: wire.Request, files: list[Frame]) -> None:
        if isinstance(request, wire.Want):
            self._roster.note(matter.client, request)
            if at_hand := self._shelf.at_hand(request.epoch):
                try:
                    self._order_step(matter, request, *at_hand)
                except Exception as error:
                    self._refuse(matter, error)
                return
        matter.task = asyncio.create_task(self._answer_or_refuse(matter, request, files))

    async def _answer_or_refuse(
        self, matter: _Matter, request: wire.Request, files: list[Frame]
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
        self, matter: _Matter, request: wire.Request, files: list[Frame]
    ) -> wire.Reply | None:
        """None where a batch has been ordered."""
        shelf = self._shelf
        match request:
            case wire.Open(edition=None):
                return _opened(request, shelf.catalog.stream(request.stream))
            case wire.Open(edition=edition) if edition:
                return _opened(request, await shelf.stream(edition))
            case wire.Refresh():
                return _opened(request, await shelf.refresh(request))
            case wire.Measure():
                stream = await shelf.stream(request.epoch.edition)
                plan = await shelf.plan(stream, request.epoch)
                return await shelf.on_planner(partial(_measured, request, stream, plan))
            case wire.Want():
                stream = await shelf.stream(request.epoch.edition)
                self._order_step(matter, request, stream, await shelf.plan(stream, request.epoch))
            case wire.Fetch():
                stream = await shelf.stream(request.edition)
                self._order(matter, stream, await shelf.aside(partial(stream.fetch, request.ids)))
            case wire.Infer():
                stream = await shelf.stream(request.edition)
                job = await shelf.aside(partial(stream.infer, request.items, files))
                self._order(matter, stream, job)
        return None

    def _order_step(self, matter: _Matter, want: wire.Want, stream: Stream, plan: Plan) -> None:
        job = self._shelf.forecast.job(stream, want.epoch, plan, want.step, want.rank)
        capacity = self._workshop.scheduler.capacity
        keep = self._roster.is_worth_keeping(matter.client, job.nbytes, capacity)
        self._order(matter, stream, job, (want.epoch, want.step, want.rank), keep)

    def _order(
        self, matter: _Matter, stream: Stream, job: Job, key: Hashable = None, keep: bool = False
    ) -> None:
        deliver = partial(self._deliver, matter, time.monotonic() - matter.began)
        matter.claim = self._workshop.order(
            matter.client, matter.id, stream.config.name, key or object(), job, keep, deliver
        )
        self._workshop.advance()

    def _deliver(
        self,
        matter: _Matter,
        planning: float,
        batch: Parcel | BaseException,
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

    def _send(self, matter: _Matter, parcel: Parcel, seconds: dict[str, float]) -> bool:
        """False where the client is gone. The matter is finished when the batch has left."""
        client, on_left = matter.client, partial(self._finish, matter)
        header = replace(parcel.header, id=matter.id, seconds=seconds)
        lifeline = self._lender.lifelines.get(client)
        if not lifeline or not any(parcel.places):
            return self._router.send_batch(client, encode(header), parcel.frames, on_left)
        loan = wire.Loan(lifeline.lend(parcel, on_left), parcel.places)
        rest = [frame for frame, place in zip(parcel.frames, loan.places, strict=True) if not place]
        is_lent = False
        try:
            is_lent = self._router.reply(client, replace(header, loan=loan), rest)
        finally:
            if not is_lent:
                lifeline.end_loan(loan.number)
        self._batches_lent += is_lent
        return is_lent

    def _refuse(self, matter: _Matter, error: BaseException) -> None:
        if not isinstance(error, FeederError):
            log.error("A request failed", exc_info=error)
            error = DaemonError(f"The daemon failed: {error!r}. See its log.")
        self._router.reply(matter.client, refusal(matter.id, error))
        self._finish(matter)

    def _finish(self, matter: _Matter) -> None:
        self._close(matter)
        self._workshop.advance()

    def _close(self, matter: _Matter) -> None:
        if matter not in (matters := self._open.get(matter.client, set())):
            return
        matters.remove(matter)
        if not matters:
            del self._open[matter.client]
        self._open_bytes -= matter.size
        if matter.claim:
            self._workshop.release(matter.claim)

    def _withdraw(self, client: bytes, only: int | None = None) -> None:
        for matter in list(self._open.get(client, ())):
            # A batch that is on its way keeps its room until it has left.
            if only in (matter.id, None) and not matter.is_leaving:
                if matter.task:
                    matter.task.cancel()
                self._close(matter)
        # Later, so that a trainer's other orders are withdrawn before any is begun.
        asyncio.get_running_loop().call_soon(self._workshop.advance)

    def _forget(self, client: bytes) -> None:
        self._withdraw(client)
        self._roster.forget(client)


def _opened(request: wire.Message, stream: Stream) -> wire.Opened:
    settings = stream.config.settings
    return wire.Opened(
        id=request.id,
        edition=stream.edition,
        seed=settings.seed,
        layout=settings.layout(),
        info=stream.info(),
    )


def _measured(request: wire.Measure, stream: Stream, plan: Plan) -> wire.Measured:
    too_long = len(stream.too_long(request.epoch.layout))
    largest = plan.largest(stream.seconds)
    return wire.Measured(id=request.id, steps=plan.steps, too_long=too_long, largest=largest)
