"""What a Loader learns from its daemon, and settles with the other ranks."""

import logging
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from feeder._client.arguments import LoaderArguments
from feeder._client.distributed import RankConsensus, RankInfo, find_placement
from feeder._client.position import Cursor, Position
from feeder._client.prefetch import BatchAddress
from feeder._client.session import Session
from feeder._core.errors import MismatchError
from feeder._wire import messages as wire
from feeder._wire.address import EpochAddress, EpochLayout, StreamVersion

log = logging.getLogger("feeder")


class _Terms(NamedTuple):
    """What a run takes from a daemon. Ranks with different terms would fall out of step."""

    stream_version: StreamVersion
    seed: int
    budget: EpochLayout


class RunState:
    def __init__(self, arguments: LoaderArguments, session: Callable[[], Session]) -> None:
        self._arguments = arguments
        self._session = session
        self._agreements = RankConsensus(arguments.stream, alone=arguments.world_size == 1)
        self._opened: dict[StreamVersion, wire.OpenReply] = {}
        self._steps: dict[object, int] = {}
        self._terms: _Terms | None = None
        self._cursor: Cursor | None = None
        self._first_epoch = 0
        self._has_agreed = False
        # Until a loop or a loaded state fixes it, the position follows the ranks' agreement.
        self.is_fixed = False

    def cursor(self) -> Cursor:
        if self._cursor is None:
            self._terms = self._terms_of(self.open(None))
            self._start_on(self._terms, self._first_epoch)
        assert self._cursor
        return self._cursor

    def set_epoch(self, epoch: int) -> None:
        if self._cursor:
            self._cursor.set_epoch(epoch)
        else:
            self._first_epoch = epoch

    def locate(self) -> tuple[EpochLayout, int]:
        """This process's layout and rank, as they are now."""
        placement = find_placement(self._arguments.rank, self._arguments.world_size)
        self.cursor()
        if not self._has_agreed and self._agreements.are_possible(placement):
            self._agree(placement)
        assert self._terms
        return replace(self._terms.budget, world_size=placement.world_size), placement.rank

    def load(self, saved: Position) -> None:
        stream = self._arguments.stream
        stream_version = replace(saved.stream_version, stream=stream)
        upcoming = saved.next_stream_version and replace(saved.next_stream_version, stream=stream)
        opened = self.open(stream_version)
        terms = self._terms or self._terms_of(opened)
        if terms.seed != saved.seed:
            raise MismatchError(f"Its seed is {saved.seed}, and the Loader's is {terms.seed}.")
        self._cursor = Cursor(
            replace(saved, stream_version=stream_version, next_stream_version=upcoming),
            is_loaded=True,
        )
        self._terms, self.is_fixed = terms, True

    def refresh(self) -> None:
        layout, rank = self.locate()
        now = self.cursor().now
        old = self.open(now.stream_version).info
        token = uuid.uuid4().hex
        request = wire.RefreshRequest(
            now.stream_version, now.seed, now.epoch, layout.world_size, rank, token
        )
        stream_version = self._keep(self._session().ask(request, wire.OpenReply)).stream_version
        if self._agreements.are_possible(RankInfo(rank, layout.world_size)):
            stream_version = self._agreements.settle("refresh", stream_version, StreamVersion)
        new = self.open(stream_version).info
        for table in ("symbols", "speakers"):
            if new[table][: len(old[table])] != old[table]:
                raise MismatchError(
                    f"The refreshed table of {table} renumbers those that the run has, so the run "
                    "keeps its data. Restore the table, and add new entries only at its end."
                )
            if added := len(new[table]) - len(old[table]):
                log.warning("The corpus has %d new %s; the model needs room for them", added, table)
        self.cursor().refresh(stream_version)
        self.is_fixed = True

    def open(self, stream_version: StreamVersion | None) -> wire.OpenReply:
        if stream_version in self._opened:
            return self._opened[stream_version]
        return self._keep(
            self._session().ask(
                wire.OpenRequest(self._arguments.stream, stream_version), wire.OpenReply
            )
        )

    def whole_epoch(self) -> EpochAddress:
        layout, _ = self.locate()
        now = self.cursor().now
        return EpochAddress(now.stream_version, now.seed, now.epoch, layout)

    def steps(self, epoch: EpochAddress) -> int:
        key = epoch if epoch.earlier else (epoch.stream_version, epoch.layout)
        if key not in self._steps:
            measured = self._session().ask(wire.EpochSizeRequest(epoch), wire.EpochSizeReply)
            self._steps[key] = measured.steps
            if measured.too_long and self._arguments.batch_seconds:
                log.warning(
                    "%d clips of the stream `%s` are longer than batch_seconds=%g and are left out",
                    *(measured.too_long, self._arguments.stream, epoch.layout.batch_seconds),
                )
        return self._steps[key]

    def steps_left(self) -> int:
        layout, _ = self.locate()
        epoch, step = self.cursor().now.address(layout)
        return self.steps(epoch) - step

    def after(self, address: BatchAddress) -> Iterator[BatchAddress]:
        """The addresses that follow one, on into the next epochs."""
        epoch, step, rank = address
        while True:
            yield from (
                BatchAddress(epoch, later, rank) for later in range(step + 1, self.steps(epoch))
            )
            epoch, _ = self.cursor().now.top_of(epoch.number + 1).address(epoch.layout)
            step = -1

    def _keep(self, opened: wire.OpenReply) -> wire.OpenReply:
        self._opened = dict([*list(self._opened.items())[-1:], (opened.stream_version, opened)])
        return opened

    def _terms_of(self, opened: wire.OpenReply) -> _Terms:
        seed, rows, seconds = self._overrides
        budget = EpochLayout(1, rows, seconds) if rows or seconds else opened.layout
        return _Terms(opened.stream_version, opened.seed if seed is None else seed, budget)

    @property
    def _overrides(self) -> tuple[int | None, int | None, float | None]:
        return self._arguments.seed, self._arguments.batch_size, self._arguments.batch_seconds

    def _start_on(self, terms: _Terms, epoch: int) -> None:
        self._cursor = Cursor(
            Position(stream_version=terms.stream_version, seed=terms.seed, epoch=epoch)
        )

    def _agree(self, placement: RankInfo) -> None:
        """Take the terms of the first rank to come here with the same arguments."""
        mine = str(self._overrides)
        if (first := self._agreements.settle("arguments", mine, str)) != mine:
            log.warning(
                "Rank %d has (seed, batch_size, batch_seconds) = %s, and another rank %s. Give all "
                "ranks the same, or they will repeat and miss clips, and may hang.",
                *(placement.rank, mine, first),
            )
        self._terms = self._agreements.settle(mine, self._terms, _Terms)
        self._has_agreed = True
        if not self.is_fixed:
            self._start_on(self._terms, self.cursor().now.epoch)
