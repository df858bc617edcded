"""Runs a training script unchanged, and records the batches that each rank gets.

Usage: python record_batches.py SCRIPT [ARGUMENT ...]
RECORD_TO names the folder for the records. DIE_AT, as "epoch:step", kills the run at that batch.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from feeder import Loader

iterate = Loader.__iter__


def record(loader):
    for batch in iterate(loader):
        if os.environ.get("DIE_AT") == f"{batch.epoch}:{batch.step}":
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        rank = dist.get_rank() if dist.is_initialized() else 0
        ids = [id for id, filler in zip(batch.ids, batch.repeated, strict=True) if not filler]
        with (Path(os.environ["RECORD_TO"]) / f"rank{rank}.jsonl").open("a") as file:
            print(json.dumps([batch.epoch, batch.step, ids]), file=file)
        yield batch


Loader.__iter__ = record
# Lightning starts its other ranks with this process's arguments.
script = os.environ.setdefault("RECORDED_SCRIPT", sys.argv[1])
sys.argv = [sys.argv[0], *(argument for argument in sys.argv[1:] if argument != script)]
exec(compile(Path(script).read_text(), script, "exec"))
