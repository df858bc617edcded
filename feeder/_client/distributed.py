"""Finds this process's rank and world size, from torch.distributed or the launcher.

Nothing is cached, because a launcher may set the rank after the Loader has been made.
"""

import math
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from feeder._core.errors import SettingsError

# Each launcher's variables for the rank, the world size and the number of ranks on this host.
_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    # MPICH and Intel MPI, then Cray's launcher. They come before Slurm, because inside a Slurm job
    # they may use srun to start one helper process on each node.
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE"),
    # Only srun sets the step's variables; a batch script alone is one process.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)
_IMPORTED_AT = time.time()


class RankInfo(NamedTuple):
    """This process's rank and the world size in distributed training."""

    rank: int
    world_size: int


class HostRanks(NamedTuple):
    """How many of the job's ranks run on this host, and so share its cores and memory."""

    total: int
    per_task: int  # in one task of srun or mpirun; without those launchers, all of them


def find_process() -> tuple[int | None, int]:
    """Return this process's rank, if it is known, and the number of processes in the job."""
    if group := process_group():
        return group.get_rank(), group.get_world_size()
    names = next(
        (names for names in _LAUNCHER_VARIABLES if names[1] in os.environ), _LAUNCHER_VARIABLES[0]
    )
    return _int_from_environment(names[0]), _int_from_environment(names[1]) or 1


def find_rank(rank: int | None, world_size: int | None) -> RankInfo:
    """Use the arguments if given, else torch.distributed, else the launcher's environment."""
    found = find_process()
    world_size = found[1] if world_size is None else world_size
    if rank is None:
        rank = 0 if world_size == 1 else found[0]
    if rank is None:
        raise SettingsError(
            f"There are {world_size} ranks, but the rank of this process is unknown. Use the "
            "Loader after torch.distributed.init_process_group, set RANK, or pass `rank`."
        )
    if not 0 <= rank < world_size:
        raise SettingsError(
            f"rank={rank} is outside world_size={world_size}. Ranks count from 0. Pass both "
            "`rank` and `world_size`."
        )
    return RankInfo(rank, world_size)


def find_host_ranks() -> HostRanks:
    world_size = find_process()[1]
    torchrun, *task_launchers = map(_launcher_counts, _LAUNCHER_VARIABLES)
    local_world_size = torchrun and torchrun[1]
    if counts := next(filter(None, task_launchers), None):
        tasks, tasks_on_host = counts
        if world_size == tasks:
            ranks = local_world_size or tasks_on_host
        else:  # each task has spawned ranks of its own
            ranks = tasks_on_host * (local_world_size or math.ceil(world_size / tasks))
        return HostRanks(ranks, max(ranks // tasks_on_host, 1))
    # Lightning's launcher sets no such variable. It starts a rank for each GPU, or uses one host.
    torch = sys.modules.get("torch")
    gpus = torch and world_size > 1 and not local_world_size and torch.cuda.device_count()
    ranks = local_world_size or min(world_size, gpus or world_size)
    return HostRanks(ranks, ranks)


def process_start_time() -> float:
    """Return the Unix time at which this process started, or else when it imported this module."""
    if sys.platform == "linux":
        with suppress(OSError):
            # The start is field 22, in clock ticks since boot. Some sandboxes leave it at 0.
            if ticks := int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19]):
                age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
                return min(time.time() - age, _IMPORTED_AT)
    return _IMPORTED_AT


def process_group() -> Any:
    """Return the `torch.distributed` module if it is initialized. This never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    is_up = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if is_up else None


def _launcher_counts(names: tuple[str, str, str]) -> tuple[int, int] | None:
    """Return how many processes a launcher has started in all and on this host, if it says both."""
    total = _int_from_environment(names[1])
    on_host = total and _int_from_environment(names[2])
    return (total, on_host) if total and on_host else None


def _int_from_environment(name: str) -> int | None:
    if name not in os.environ:
        return None
    try:
        # Slurm writes counts per node like "8(x4),2".
        return int(os.environ[name].replace("(", ",").split(",")[0])
    except ValueError:
        raise SettingsError(f"{name}={os.environ[name]!r} is not a number. Unset it.") from None
