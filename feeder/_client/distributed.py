"""Finds this process's rank and world size, and lets the ranks agree on values.

Nothing is cached, because a launcher may set the rank after the Loader has been made.
"""

import os
import sys
from collections import Counter
from typing import Any, NamedTuple, TypeVar

import msgspec

from feeder._core.errors import SettingsError

# Each launcher's variables for the rank, the world size and the number of ranks on this host.
_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    # Only srun sets the step's variables; a batch script alone is one process.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)
# How many Loaders this process has made for each stream, without those for one rank alone.
_loader_counts: Counter[str] = Counter()

T = TypeVar("T")


class RankInfo(NamedTuple):
    """This process's rank and the world size in distributed training."""

    rank: int
    world_size: int


def find_rank(rank: int | None, world_size: int | None) -> RankInfo:
    """Use the arguments if given, else torch.distributed, else the launcher's environment."""
    if group := _process_group():
        found = group.get_rank(), group.get_world_size()
    else:
        names = next(
            (names for names in _LAUNCHER_VARIABLES if names[1] in os.environ),
            _LAUNCHER_VARIABLES[0],
        )
        found = _int_from_environment(names[0]), _int_from_environment(names[1]) or 1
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
    for _, world, local in _LAUNCHER_VARIABLES:
        if world in os.environ and (count := _int_from_environment(local)):
            return count
    # Lightning's launcher sets no such variable. It starts a rank for each GPU, or uses one host.
    group = _process_group()
    world_size = group.get_world_size() if group else _int_from_environment("WORLD_SIZE") or 1
    torch = sys.modules.get("torch")
    return min(world_size, (torch and world_size > 1 and torch.cuda.device_count()) or world_size)


class RankConsensus:
    """Lets all ranks' copies of a Loader agree on a value, through torch.distributed's store.

    The first rank to propose a value wins. Unlike a collective operation, this never waits for
    another rank. The copies are matched by the order in which each rank made its Loaders.
    """

    def __init__(self, stream: str, alone: bool) -> None:
        _loader_counts[stream] += not alone
        self._name = f"{stream}/{_loader_counts[stream]}"
        self._rounds: Counter[str] = Counter()  # by topic

    def is_available(self, rank_info: RankInfo) -> bool:
        """Whether there is a process group that consists of exactly the Loader's ranks."""
        group = _process_group()
        return bool(group) and 1 < rank_info.world_size == group.get_world_size()

    def agree(self, topic: str, value: object, type: type[T]) -> T:
        """Propose `value`, and return the first value that any rank proposed in the same round."""
        self._rounds[topic] += 1
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        key = f"feeder/{restart}/{self._name}/{topic}/{self._rounds[topic]}"
        store = _process_group().distributed_c10d._get_default_store()
        winner = store.compare_set(key, "", msgspec.json.encode(value).decode())
        return msgspec.json.decode(winner, type=type)


def _process_group() -> Any:
    """Return the `torch.distributed` module if it is initialized. This never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    is_up = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if is_up else None


def _int_from_environment(name: str) -> int | None:
    if name not in os.environ:
        return None
    try:
        # Slurm writes counts per node like "8(x4),2".
        return int(os.environ[name].replace("(", ",").split(",")[0])
    except ValueError:
        raise SettingsError(f"{name}={os.environ[name]!r} is not a number. Unset it.") from None
