"""Counts the CPU cores that a process or a rank may use, and sets how threads compete for them.

`os.process_cpu_count`, psutil and joblib all miss the quotas of a process's parent cgroups.
"""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")


def usable_cores() -> int:
    """Counts the cores that this process may use, under its affinity and all limits on its job."""
    return cores_per_rank(ranks_on_host=1, ranks_per_task=1)


def cores_per_rank(ranks_on_host: int, ranks_per_task: int) -> int:
    """Returns this rank's share of the cores, which is at least 1.

    A task is a process that srun or mpirun has started, or else the whole job on this host. It may
    be bound to cores of its own, which only the ranks that it has spawned share.
    """
    own = task = _affinity(0)
    if "TORCHELASTIC_RUN_ID" in os.environ:  # the task is torchrun, which may bind each rank
        task = max(own, _affinity(os.getppid()))
    return max(min(own, task // ranks_per_task, _cores_of_job() // ranks_on_host), 1)


def yield_to_running_threads() -> None:
    """Stops this thread, and those that it starts, from taking a busy core whenever it wakes.

    It keeps its share of CPU time, and gets an idle core at once. While all cores are busy, it
    handles several messages in one turn, which is far cheaper than a turn for each.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _affinity(pid: int) -> int:
    if sys.platform == "linux":
        with suppress(OSError):
            return len(os.sched_getaffinity(pid))
    return os.cpu_count() or 1


def _cores_of_job() -> int:
    """Counts the cores that all the job's processes on this host may use together."""
    cgroups = list(_cgroup_folders())
    allocated = os.environ.get("SLURM_CPUS_ON_NODE", "")
    # Under Slurm, a cpuset may belong to one task, and not to the whole job.
    cores = [int(allocated)] if allocated.isdecimal() else map(_cpuset_size, cgroups)
    return min(filter(None, (os.cpu_count() or 1, *cores, *map(_quota, cgroups))))


def _cgroup_folders() -> Iterator[Path]:
    """Yields the folders of this process's cgroups and their visible ancestors, in v1 and v2."""
    try:
        memberships, mounts = (
            os.fsdecode((_PROC / name).read_bytes()) for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    # In v2, the only hierarchy has no controllers in its name.
    paths = {
        controller: PurePosixPath(path)
        for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", memberships, re.MULTILINE)
        for controller in controllers.split(",")
    }
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S* (\S+)$"
    for root, mount_point, is_v2, options in re.findall(pattern, mounts, re.MULTILINE):
        controllers = {""} if is_v2 else {"cpu", "cpuset"}.intersection(options.split(","))
        for path in (paths[controller] for controller in controllers & paths.keys()):
            # A container often mounts only its own part of the hierarchy.
            if path.is_relative_to(_unescape(root)) and ".." not in path.parts:
                below = path.relative_to(_unescape(root))
                yield from (Path(_unescape(mount_point), each) for each in (below, *below.parents))


def _unescape(mount_path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), mount_path)


def _quota(cgroup: Path) -> int | None:
    """Returns a cgroup's limit on CPU time in cores, rounded up, or None if it has none."""
    match _read(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us").split():
        case [quota, period] if quota.isdecimal():  # not "max" or -1
            return math.ceil(int(quota) / int(period))
    return None


def _cpuset_size(cgroup: Path) -> int:
    """Counts the cores in a list such as "0-3,8". Returns 0 if the cgroup has no such list."""
    cores = _read(cgroup, "cpuset.cpus.effective") or _read(cgroup, "cpuset.effective_cpus")
    ranges = re.findall(r"(\d+)(?:-(\d+))?", cores)
    return sum(int(last or first) - int(first) + 1 for first, last in ranges)


def _read(folder: Path, *names: str) -> str:
    """Returns the text of those files that exist, with spaces between them."""
    texts = []
    for name in names:
        with suppress(OSError):
            texts.append((folder / name).read_text())
    return " ".join(texts)
