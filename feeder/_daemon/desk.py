"""Answers requests. Each carries its whole address, so none depends on an earlier one."""

import asyncio
import logging
import time
from collections.abc import Hashable
from functools import partial

from msgspec.structs import replace

from feeder._daemon.lender import Lender
from feeder._daemon.parcel import Parcel
from feeder._daemon.roster import Roster
from feeder._daemon.router import Router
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


class Desk:
    def __init__(self, router: Router, shelf: Shelf, workshop: Workshop, lender: Lender) -> None:
        self._lender = lender
        self._router = router
        self._shelf = shelf
        self._workshop = workshop
        self._roster = Roster()
        self._open: dict[bytes, dict[asyncio.Task[None], int]] = {}  # to request ids
        self._sending: set[asyncio.Task[object] | None] = set()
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
        tasks = self._open.get(client, {})
        size = sum(map(len, frames))
        if len(tasks) >= MAX_OPEN_REQUESTS:
            excess = f"A client may have {MAX_OPEN_REQUESTS} requests open. Lower `prefetch`."
        elif not tasks and len(self._open) >= MAX_CLIENTS:
            excess = f"The daemon serves {MAX_CLIENTS:,} clients at once. Add a replica."
        elif size > _SMALL_REQUEST_BYTES and self._open_bytes + size > MAX_OPEN_BYTES:
            excess = f"The daemon holds {MAX_OPEN_BYTES >> 20} MB of requests already. Ask later."
        else:
            task = asyncio.create_task(self._answer_or_refuse(client, request, frames[1:]))
            self._open.setdefault(client, tasks)[task] = request.id
            self._open_bytes += size
            task.add_done_callback(partial(self._close, client, size))
            return
        self._router.reply(client, refusal(request.id, DaemonError(excess)))

    def _close(self, client: bytes, size: int, task: asyncio.Task[None]) -> None:
        self._sending.discard(task)
        self._open_bytes -= size
        del self._open[client][task]
        if not self._open[client]:
            del self._open[client]

    def _withdraw(self, client: bytes, only: int | None = None) -> None:
        for task, id in self._open.get(client, {}).items():
            # A batch that is on its way keeps its room until it has left.
            if only in (id, None) and task not in self._sending:
                task.cancel()

    def _forget(self, client: bytes) -> None:
        self._withdraw(client)
        self._roster.forget(client)

    async def _answer_or_refuse(
        self, client: bytes, request: wire.Request, files: list[Frame]
    ) -> None:
        try:
            reply = await self._answer(client, request, files)
        except FeederError as error:
            reply = refusal(request.id, error)
        except Exception as error:
            log.exception("A request failed")
            reply = refusal(request.id, DaemonError(f"The daemon failed: {error!r}. See its log."))
        if reply:
            self._router.reply(client, reply)

    async def _answer(
        self, client: bytes, request: wire.Request, files: list[Frame]
    ) -> wire.Reply | None:
        shelf, began = self._shelf, time.monotonic()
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
            case wire.Want(epoch=epoch, step=step, rank=rank):
                self._roster.note(client, request)
                stream = await shelf.stream(epoch.edition)
                job = stream.job(epoch, await shelf.plan(stream, epoch), step, rank)
                await self._deliver(client, request.id, stream, (epoch, step, rank), job, began)
            case wire.Fetch():
                stream = await shelf.stream(request.edition)
                job = await shelf.aside(partial(stream.fetch, request.ids))
                await self._deliver(client, request.id, stream, object(), job, began)
            case wire.Infer():
                stream = await shelf.stream(request.edition)
                job = await shelf.aside(partial(stream.infer, request.items, files))
                await self._deliver(client, request.id, stream, object(), job, began)
        return None

    async def _deliver(
        self, client: bytes, id: int, stream: Stream, key: Hashable, job: Job, began: float
    ) -> None:
        planning = time.monotonic() - began
        order = self._workshop.order(client, id, stream.config.name, key, job)
        async with order as (parcel, seconds):
            seconds["planning"] = planning
            self._sending.add(asyncio.current_task())
            if left := self._send(client, replace(parcel.header, id=id, seconds=seconds), parcel):
                self._batches_sent += 1
                await left
            else:
                self._forget(client)

    def _send(
        self, client: bytes, header: wire.Built, parcel: Parcel
    ) -> asyncio.Future[None] | None:
        """The future is done when the batch has left. None where the client is gone."""
        lifeline = self._lender.lifelines.get(client)
        if not lifeline or not any(parcel.places):
            return self._router.send_batch(client, encode(header), parcel.frames)
        number, returned = lifeline.lend(parcel)
        loan = wire.Loan(number, parcel.places)
        rest = [frame for frame, place in zip(parcel.frames, loan.places, strict=True) if not place]
        if not self._router.reply(client, replace(header, loan=loan), rest):
            lifeline.end_loan(number)
            return None
        self._batches_lent += 1
        return returned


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
