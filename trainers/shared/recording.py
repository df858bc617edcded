"""Records each step of a run, and repeats its clips in another. It runs inside the trainer."""

import json
import os
import random
import signal
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from trainers.shared.comparison import Record, read_records

_counts = Counter()  # of this process's records, by kind
_own_batches = {}  # by kind: what the trainer's own sampler chose for the current loop


def begin_step(step: int) -> None:
    """Call it before each training step. In the run that is stopped, it waits to be killed."""
    if str(step) == os.environ.get("CHECK_STOP_AT"):
        (Path(os.environ["CHECK_RECORDS"]) / f"stopped-{_rank()}").touch()
        while True:
            signal.pause()
    seed(step)


def seed(number: int) -> None:
    """Seed the model's noise and dropout. Trainers do not save their generators in checkpoints."""
    for seed_generator in (torch.manual_seed, np.random.seed, random.seed):
        seed_generator(1000 * number + _rank())


def record(kind: str, loop: int, step: int, clips: Iterable, details=None, **values) -> None:
    """Record one batch.

    Args:
        kind: "train" or "validation".
        loop: a number for this pass over the loader, such as the epoch.
        step: the trainer's own count of training steps.
        clips: for each row, a string or a number that identifies its clip.
        details: anything else that `replay` needs to repeat the batch, as plain values.
        values: the numbers to compare, such as losses and the learning rate.
    """
    numbers = {name: torch.as_tensor(each, dtype=float).item() for name, each in values.items()}
    entry = Record(kind, loop, step, list(clips), details, numbers, _own_batches.get(kind))
    with (Path(os.environ["CHECK_RECORDS"]) / f"{_rank()}.jsonl").open("a") as file:
        file.write(json.dumps(entry._asdict()) + "\n")
    _counts[kind] += 1


def replay(
    kind: str, dataset, clips: Sequence, before_batch: Callable[[Record], None] | None = None
) -> None:
    """Make every DataLoader of `dataset` serve the clips that Feeder served, in the same batches.

    The dataset, the collate function and the length stay the trainer's own. Its sampler still
    runs, and what it chose is recorded. `clips` identifies the dataset's items, as in `record`.
    """
    own_sampler, own_iter = DataLoader._index_sampler.fget, DataLoader.__iter__

    def index_sampler(loader):
        sampler = own_sampler(loader)
        if loader.dataset is not dataset:
            return sampler
        return _ReplaySampler(kind, sampler, list(clips), before_batch)

    def iterate_without_workers(loader):
        vars(loader).update(num_workers=0, persistent_workers=False, pin_memory=False)
        return own_iter(loader)

    DataLoader._index_sampler = property(index_sampler)
    DataLoader.__iter__ = iterate_without_workers


class _ReplaySampler:
    def __init__(self, kind, sampler, clips, before_batch):
        self._kind = kind
        self._sampler = sampler
        self._clips = clips
        self._before_batch = before_batch

    def __len__(self):
        return len(self._sampler)

    def __iter__(self):
        own = list(self._sampler)
        _own_batches[self._kind] = [[self._clips[index] for index in batch] for batch in own]
        records = read_records(Path(os.environ["CHECK_REPLAY"]), _rank())
        left = [each for each in records if each.kind == self._kind][_counts[self._kind] :]
        if not left:  # A trainer may look at a batch after its last loop, to plot it.
            yield from own
        for each in left:
            if each.loop != left[0].loop:
                break
            if unknown := [clip for clip in each.clips if clip not in self._clips]:
                raise LookupError(f"The trainer's own {self._kind} set does not have {unknown}.")
            if self._before_batch:
                self._before_batch(each)
            yield [self._clips.index(clip) for clip in each.clips]


def _rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
