"""Lets the copies of a Loader in a job's processes agree on their data, without waiting.

The first process to propose a value wins. Under tensor or context parallelism, several processes
share a data rank, so a job can have more processes than the Loader's `world_size`.
"""

import logging
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from feeder._client.arguments import LoaderArguments
from feeder._client.distributed import RankInfo, find_process, process_group, process_start_time
from feeder._client.position import LoaderPosition
from feeder._client.waiting import call_with_deadline
from feeder._core.errors import MismatchError
from feeder._wire.address import EpochLayout, StreamVersion
from feeder._wire.messages import RefreshRequest
from feeder._wire.refresh_rounds import START_EPOCH, make_token

log = logging.getLogger("feeder")

# How many Loaders of each kind this process has made.
_loader_counts: Counter[Hashable] = Counter()
# When this process last took part in each kind of round at a daemon.
_last_rounds: dict[Hashable, float] = {}

T = TypeVar("T")
# Raises `MismatchError` if this process's daemon cannot serve the stream version.
VersionCheck = Callable[[StreamVersion], object]
SendRequest = Callable[[RefreshRequest], StreamVersion]


class RunParameters(NamedTuple):
    """The data version, seed and batch budget, which all ranks must share to stay in step.

    Ranks exchange this as a JSON array, so the order of the fields must not change.
    """

    stream_version: StreamVersion
    seed: int
    budget: EpochLayout  # for one rank, so its `world_size` is not used


class StoreAgreement:
    """Agrees through the store of torch.distributed, if there is a process group.

    The copies of a Loader are matched by the order in which each process made its Loaders.

    If the Loader has one rank for each process, they must all read the same data. If it has fewer,
    the processes may share data ranks, or may each read something else. Then they agree only if
    their seeds and budgets are equal, and their daemons can serve the same snapshot.
    """

    def __init__(self, arguments: LoaderArguments) -> None:
        self._arguments = arguments
        stream, world_size = arguments.stream, arguments.world_size
        # A Loader that only one process makes must not change how the others are matched.
        _loader_counts[stream] += world_size != 1
        self._name = f"{stream}/{_loader_counts[stream]}"
        kind = (stream, world_size, arguments.rank is None, arguments.overrides)
        _loader_counts[kind] += 1
        self._name_by_arguments = f"{kind}/{_loader_counts[kind]}"
        self._rounds: Counter[str] = Counter()  # by topic
        self._has_start = self._has_parameters = False

    def on_start(self, mine: RunParameters, check: VersionCheck | None) -> RunParameters:
        """Return the parameters with the first process's snapshot. Only the first call agrees.

        A Loader whose position is fixed already passes no `check`, and only proposes.
        """
        if self._has_start or not _has_other_processes():
            return mine
        key = f"{self._name_by_arguments}/start/{mine.seed}/{mine.budget}"
        stream_version = self._agree_on_version(key, mine.stream_version, check)
        self._has_start = True
        return mine._replace(stream_version=stream_version)

    def on_parameters(self, mine: RunParameters, rank_info: RankInfo) -> RunParameters:
        """Return the parameters of the first rank that came here with the same arguments."""
        if self._has_parameters or not _is_whole_group(rank_info):
            return mine
        overrides = str(self._arguments.overrides)
        if (first := self._agree(f"{self._name}/arguments/1", overrides, str)) != overrides:
            log.warning(
                "Rank %d has (seed, batch_size, budget) = %s, but another rank has %s. Give all "
                "ranks the same values. Otherwise they will repeat and miss clips, and may hang.",
                *(rank_info.rank, overrides, first),
            )
        parameters = self._agree(f"{self._name}/{overrides}/1", mine, RunParameters)
        self._has_parameters = True
        return parameters

    def on_refresh(
        self,
        position: LoaderPosition,
        mine: StreamVersion,
        rank_info: RankInfo,
        check: VersionCheck,
    ) -> StreamVersion:
        """Return the stream version that the first process got from this refresh."""
        if _is_whole_group(rank_info):
            with self._next_round(f"{self._name}/refresh") as key:
                return self._agree(key, mine, StreamVersion)
        if not _has_other_processes():
            return mine
        topic = f"refresh/{position.seed}/{position.epoch}/{position.stream_version.fingerprint}"
        with self._next_round(f"{self._name_by_arguments}/{topic}") as key:
            return self._agree_on_version(key, mine, check)

    def _agree_on_version(
        self, key: str, mine: StreamVersion, check: VersionCheck | None
    ) -> StreamVersion:
        try:
            first = self._agree(key, mine, StreamVersion)
        except RuntimeError:
            return mine  # the store has ended with rank 0, which this Loader does not depend on
        if first == mine or check is None:
            return mine
        try:
            check(first)
        except MismatchError:
            log.warning(
                "Another process reads the stream `%s` from data or settings that this process's "
                "daemon cannot serve. If both processes should read the same data, give their "
                "daemons the same settings and the same `cache` folder.",
                mine.stream,
            )
            return mine
        return first

    @contextmanager
    def _next_round(self, topic: str) -> Iterator[str]:
        """Give a round's key. After a timeout or Ctrl-C, the next try joins the same round."""
        yield f"{topic}/{self._rounds[topic] + 1}"
        self._rounds[topic] += 1

    def _agree(self, key: str, value: object, type: type[T]) -> T:
        """Propose `value`, and return the first value that any process proposed under `key`."""
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = process_group().distributed_c10d._get_default_store()
        encoded = msgspec.json.encode(value).decode()
        winner = call_with_deadline(
            partial(store.compare_set, f"feeder/{restart}/{key}", "", encoded),
            self._arguments.timeout or math.inf,
            "the store of torch.distributed, through which the ranks agree on their data. Rank 0 "
            "or the launcher runs that store. Check that its host is running and not frozen.",
        )
        return msgspec.json.decode(winner, type=type)


class DaemonAgreement:
    """Agrees through the rounds that daemons keep in their cache, which needs no process group.

    A daemon must tell the ranks of one run from a later run. A request can say since when its
    sender has been running: a round that began after that time belongs to the sender's run.
    """

    def __init__(self, arguments: LoaderArguments) -> None:
        self._arguments = arguments
        self._made_or_refreshed_at = time.time()

    def on_start(self, mine: RunParameters, send: SendRequest) -> RunParameters:
        """Return the parameters with the snapshot of the first private daemon of the run."""
        process_rank, processes = find_process()
        world_size = self._arguments.world_size or processes
        if process_group() or max(world_size, processes) == 1:
            return mine
        kind = ("start", self._arguments.stream, world_size, process_rank)
        token = make_token(self._since(kind))
        request = RefreshRequest(mine.stream_version, mine.seed, START_EPOCH, world_size, 0, token)
        stream_version = send(request)
        _last_rounds[kind] = time.time()
        return mine._replace(stream_version=stream_version)

    def on_refresh(
        self, position: LoaderPosition, rank_info: RankInfo, send: SendRequest
    ) -> StreamVersion:
        """Have the daemon scan the corpus, unless it has done so for another process of the run."""
        rank, world_size = rank_info
        process_rank, processes = find_process()
        kind = ("refresh", self._arguments.stream, world_size)
        since = None
        if process_rank is not None and processes > world_size:
            rank = process_rank  # unlike a data rank, it is unique
            # With one data rank, the daemon keeps a round only if it is given a time. Without
            # `rank`, such a Loader is usually for one process alone.
            if world_size == 1 and self._arguments.rank is not None:
                since = self._since(kind)
        elif world_size > 1 and (process_rank is None or processes == 1):
            since = self._since(kind)  # no launcher says whether the data rank is shared
        request = RefreshRequest(
            position.stream_version,
            position.seed,
            position.epoch,
            world_size,
            rank,
            make_token(since),
        )
        stream_version = send(request)
        self._made_or_refreshed_at = _last_rounds[kind] = time.time()
        return stream_version

    def _since(self, kind: Hashable) -> float:
        """Return a time such that all rounds of this kind that began later belong to this run."""
        return min(self._made_or_refreshed_at, _last_rounds.get(kind, process_start_time()))


def _has_other_processes() -> bool:
    group = process_group()
    return bool(group) and group.get_world_size() > 1


def _is_whole_group(rank_info: RankInfo) -> bool:
    """Whether there is a process group that consists of exactly the Loader's ranks."""
    return _has_other_processes() and rank_info.world_size == process_group().get_world_size()
