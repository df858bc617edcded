"""How many cores a process and a rank get, on copies of Linux's files for a host of 128 cores."""

import os
import subprocess
import sys

import pytest

from feeder._client.distributed import find_host_ranks
from feeder._core import cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and affinity need Linux")

V2 = "30 24 0:26 {root} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "33 25 0:29 {root} {folder}/cpu rw,nosuid - cgroup cgroup rw,cpu,cpuacct\n"
    "34 25 0:30 {root} {folder}/cpuset rw,nosuid master:9 - cgroup cgroup rw,cpuset\n"
    "35 25 0:31 / {folder}/unified rw - cgroup2 cgroup2 rw\n"
)
IN_V1 = "4:cpu,cpuacct:{0}\n3:cpuset:{0}\n1:name=systemd:/other\n0::/\n".format


def v1_quota(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100_000}


@pytest.fixture
def host(tmp_path, monkeypatch):
    def set_up(files, cgroup="0::/", mounts=V2, root="/", affinity=128, parent_affinity=128):
        folder = tmp_path / "c group"
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{text}\n")
        mounts = mounts.format(root=root, folder=str(folder).replace(" ", r"\040"))
        (tmp_path / "mountinfo").write_text("22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts)
        (tmp_path / "cgroup").write_text(cgroup)
        monkeypatch.setattr(cores, "_PROC", tmp_path)
        monkeypatch.setattr(os, "cpu_count", lambda: 128)
        monkeypatch.setattr(
            os, "sched_getaffinity", lambda pid: range(parent_affinity if pid else affinity)
        )

    return set_up


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({}, {}, 128),
        ({}, {"mounts": "", "affinity": 6}, 6),
        ({"cpu.max": ""}, {}, 128),
        ({"cpu.max": "250000 100000"}, {}, 3),
        ({"cpu.max": "10000 100000"}, {}, 1),
        ({"cpu.max": "800000 100000"}, {"affinity": 4}, 4),
        ({"a/cpu.max": "200000 50000", "a/b/cpu.max": "max 100000"}, {"cgroup": "0::/a/b/c"}, 4),
        ({"a/cpu.max": "900000 100000", "a/b/cpu.max": "500000 100000"}, {"cgroup": "0::/a/b"}, 5),
        ({"other/cpu.max": "100000 100000"}, {"cgroup": "0::/a"}, 128),
        ({"cpu.max": "100000 100000"}, {"cgroup": "0::/../outside"}, 128),
        ({"b/cpu.max": "700000 100000"}, {"cgroup": "0::/pod:1/b", "root": "/pod:1"}, 7),
        (v1_quota(".", -1), {"cgroup": IN_V1("/"), "mounts": V1}, 128),
        (v1_quota("a", 600_000) | v1_quota("a/b", -1), {"cgroup": IN_V1("/a/b"), "mounts": V1}, 6),
        (v1_quota(".", 200_000), {"cgroup": IN_V1("/lxc/1"), "mounts": V1, "root": "/lxc/1"}, 2),
    ],
)
def test_a_process_gets_the_lowest_of_its_limits(host, files, options, expected):
    host(files, **options)
    assert cores.usable_cores() == expected


def srun(tasks, per_node, cpus):
    return (
        f"SLURM_STEP_NUM_TASKS={tasks} SLURM_STEP_TASKS_PER_NODE={per_node} "
        f"SLURM_CPUS_ON_NODE={cpus} "
    )


TORCHRUN = "WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 TORCHELASTIC_RUN_ID=1"
MPIRUN = "OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=8"
CPUSET = "0-15,64-78,100"


@pytest.mark.parametrize(
    ("variables", "files", "options", "expected"),
    [
        (TORCHRUN, {}, {}, 16),
        (TORCHRUN, {"cpu.max": "3200000 100000"}, {}, 4),
        (TORCHRUN, {"cpu.max": "200000 100000"}, {}, 1),
        (TORCHRUN, {}, {"affinity": 32, "parent_affinity": 32}, 4),
        (TORCHRUN, {}, {"affinity": 16}, 16),
        (srun(2, "1(x2)", 64) + TORCHRUN, {}, {"affinity": 64, "parent_affinity": 64}, 8),
        (srun(2, "2", 128) + TORCHRUN, {}, {"affinity": 64, "parent_affinity": 64}, 8),
        (srun(1, "1", 16) + "WORLD_SIZE=8", {}, {"affinity": 16}, 2),
        (srun(2, "1(x2)", 64) + "WORLD_SIZE=16", {}, {"affinity": 64}, 8),
        (srun(8, "8", 64), {"cpuset.cpus.effective": "0-7"}, {"affinity": 8}, 8),
        (srun(8, "8", 64) + "WORLD_SIZE=8 LOCAL_WORLD_SIZE=8", {}, {"affinity": 8}, 8),
        (srun(8, "8", 16), {}, {"affinity": 16}, 2),
        (srun(1, "1", 16), {}, {}, 16),
        (MPIRUN, {}, {"affinity": 64}, 16),
        (MPIRUN, {}, {"affinity": 4}, 4),
        (MPIRUN, {"cpu.max": "1600000 100000"}, {}, 2),
        (MPIRUN, {"cpuset.cpus.effective": CPUSET}, {"affinity": 32}, 4),
        (MPIRUN, {"cpuset/cpuset.effective_cpus": CPUSET}, {"cgroup": IN_V1("/"), "mounts": V1}, 4),
    ],
)
def test_a_rank_gets_its_share(host, monkeypatch, variables, files, options, expected):
    host(files, **options)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert cores.cores_per_rank(*find_host_ranks()) == expected


def test_a_real_process_that_is_bound_to_one_core_counts_one():
    script = """
import os
from feeder._core.cores import usable_cores
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(usable_cores())
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"1\n"
