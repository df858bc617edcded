"""Which rank this process is. Asked late, since launchers say so late."""

import os
import sys
from collections import Counter
from typing import Any, NamedTuple, TypeVar

import msgspec

from feeder._core.errors import SettingsError

# Rank, world size and ranks on this host, as each launcher names them.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    # Only srun sets the step's variables; a batch script alone is one process.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)
_loaders: Counter[str] = Counter()  # by stream

T = TypeVar("T")


class RankInfo(NamedTuple):
    rank: int
    world_size: int


def find_placement(rank: int | None, world_size: int | None) -> RankInfo:
    """The arguments go first, then torch.distributed, then the launcher's environment."""
    if group := _process_group():
        found = group.get_rank(), group.get_world_size()
    else:
        names = next((names for names in _LAUNCHERS if names[1] in os.environ), _LAUNCHERS[0])
        found = _number(names[0]), _number(names[1]) or 1
    world_size = found[1] if world_size is None else world_size
    if rank is None:
        rank = 0 if world_size == 1 else found[0]
    if rank is None:
        raise SettingsError(
            f"There are {world_size} ranks, but nothing says which one this is. Use the Loader "
            "after torch.distributed.init_process_group, set RANK, or pass `rank`."
        )
    if not 0 <= rank < world_size:
        raise SettingsError(
            f"rank={rank} is outside world_size={world_size}. Ranks count from 0; pass both."
        )
    return RankInfo(rank, world_size)


def ranks_on_host() -> int:
    for _, world, local in _LAUNCHERS:
        if world in os.environ and (count := _number(local)):
            return count
    # Lightning's launcher does not say. It starts a rank for each GPU, or keeps to one host.
    group = _process_group()
    world_size = group.get_world_size() if group else _number("WORLD_SIZE") or 1
    torch = sys.modules.get("torch")
    return min(world_size, (torch and world_size > 1 and torch.cuda.device_count()) or world_size)


class RankConsensus:
    """Lets the ranks' copies of one Loader settle on values, through the process group's store.

    The first rank to come wins. Unlike a collective, this never waits for another rank.
    """

    def __init__(self, stream: str, alone: bool) -> None:
        _loaders[stream] += not alone
        self._name = f"{stream}/{_loaders[stream]}"
        self._counts: Counter[str] = Counter()

    def are_possible(self, placement: RankInfo) -> bool:
        group = _process_group()
        return bool(group) and 1 < placement.world_size == group.get_world_size()

    def settle(self, topic: str, value: object, type: type[T]) -> T:
        self._counts[topic] += 1
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        key = f"feeder/{restart}/{self._name}/{topic}/{self._counts[topic]}"
        store = _process_group().distributed_c10d._get_default_store()
        winner = store.compare_set(key, "", msgspec.json.encode(value).decode())
        return msgspec.json.decode(winner, type=type)


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    is_up = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if is_up else None


def _number(name: str) -> int | None:
    if name not in os.environ:
        return None
    try:
        # Slurm writes counts per node like "8(x4),2".
        return int(os.environ[name].replace("(", ",").split(",")[0])
    except ValueError:
        raise SettingsError(f"{name}={os.environ[name]!r} is not a number. Unset it.") from None
