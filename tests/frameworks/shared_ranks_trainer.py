"""One of four processes for test_model_parallel.py, started as an MPI launcher would.

Usage: python shared_ranks_trainer.py FOLDER ADDRESS
The daemon at ADDRESS serves FOLDER/shared. Each process prints what it has seen as JSON.
"""

import itertools
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests.support.batches import numpy_loader, run
from tests.support.corpora import make_corpus

folder, address = Path(sys.argv[1]), sys.argv[2]
me, processes = int(os.environ["PMI_RANK"]), 4
store = dist.FileStore(str(folder / "store"))
turns = itertools.count()
seen = {}


def in_turn(action):
    """Call `action` in one process after the other, the last first. No process group is needed."""
    for process in reversed(range(processes)):
        key = str(next(turns))
        if process == me:
            action()
            store.set(key, "done")
        store.wait([key])


def grow(name):
    clips = len(list((folder / name).glob("wavs/*")))
    make_corpus(folder / name, 1, first=clips, speakers=[f"speaker{clips}"])


def train_while_growing(name, world_size):
    """The corpus gets a clip and a speaker before each process starts, and before it refreshes."""
    source = address if name == "shared" else folder / name / "config.toml"
    found = {"states": []}

    def start():
        grow(name)
        if name == "shared" and dist.is_initialized():
            with numpy_loader(address, world_size=1, seed=100 + me) as another_job:
                another_job.refresh()
        found["speakers"] = loader.info["speakers"]

    def refresh():
        grow(name)
        if dist.is_initialized():  # the group must be enough, without the daemons' rounds
            for file in (folder / "cache").rglob("refresh-*.json"):
                file.unlink()
        loader.refresh()
        found["states"].append(loader.state_dict())

    rank = me * world_size // processes
    with numpy_loader(source, rank=rank, world_size=world_size) as loader:
        in_turn(start)
        found["epochs"] = [run(loader)]
        for _ in range(2):  # twice in one epoch
            in_turn(refresh)
        found["epochs"].append(run(loader))
    return found


def validate_alone():
    """The other processes wait meanwhile, so a Loader that waited for them would hang."""
    if me == 0:
        with numpy_loader(address, world_size=1) as loader:
            for _ in range(2):
                grow("shared")
                loader.refresh()
                assert loader.info["clips"] == len(list(folder.glob("shared/wavs/*")))


def read_another_corpus():
    """These two Loaders have equal arguments, but must each keep their own corpus."""
    source = folder / "other" / "config.toml" if me else address
    with numpy_loader(source, rank=0, world_size=1, seed=5) as loader:
        seen["own corpus"] = loader.info["clips"]
        loader.refresh()
        seen["own corpus, refreshed"] = loader.info["clips"]


def join_group(name):
    group_store = dist.FileStore(str(folder / name))
    dist.init_process_group("gloo", store=group_store, rank=me, world_size=processes)


in_turn(validate_alone)
seen["launcher, private, 2"] = train_while_growing("private", 2)
seen["launcher, shared, 2"] = train_while_growing("shared", 2)
seen["launcher, shared, 1"] = train_while_growing("shared", 1)

join_group("four")
in_turn(validate_alone)
seen["group, private, 2"] = train_while_growing("private", 2)
seen["group, shared, 2"] = train_while_growing("shared", 2)

with numpy_loader(address, rank=me // 2, world_size=2) as loader:
    seen["before the checkpoint"] = [batch.ids for batch in itertools.islice(loader, 2)]
    seen["clips at the checkpoint"] = loader.info["clips"]
    dcp.async_save({"loader": loader}, checkpoint_id=folder / "checkpoint").result()
with numpy_loader(address) as loader:
    dcp.load({"loader": loader}, checkpoint_id=folder / "checkpoint")
    seen["after the checkpoint"] = [batch.ids for batch in loader]
dist.barrier()
dist.destroy_process_group()

if me < (processes := 2):
    join_group("two")
    in_turn(validate_alone)
    seen["group, shared, 1"] = train_while_growing("shared", 1)
    in_turn(read_another_corpus)
    dist.destroy_process_group()
print("report", json.dumps(seen))
