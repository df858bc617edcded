"""Compares the records of runs. Each function raises `CheckError` at the first difference."""

import json
import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from trainers.shared.errors import CheckError

# Relative to the value. Two float32 spectrograms of one clip differ by about 1e-5.
LOADER_TOLERANCE = 1e-4
# A resumed run does the same arithmetic on the same batches.
RESUME_TOLERANCE = 0.0


class Record(NamedTuple):
    """One batch on one rank. `recording.record` describes the fields."""

    kind: str
    loop: int
    step: int
    clips: list
    details: Any
    values: dict[str, float]
    own_batches: list[list] | None  # what the trainer's own sampler chose for this loop and rank


Records = list[list[Record]]  # for each rank


class ValuesDifferError(CheckError):
    """Two runs had the same clips, and different losses."""


def read_records(folder: Path, rank: int) -> list[Record]:
    file = folder / f"{rank}.jsonl"
    lines = file.read_text().splitlines() if file.exists() else []
    return [Record(**json.loads(line)) for line in lines]


def compare(found: Records, expected: Records, tolerance: float, what: str) -> float:
    """Require the same batches and values. Return the largest relative difference."""
    largest = 0.0
    for rank, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if not ours or len(ours) != len(theirs):
            raise CheckError(f"{what}: rank {rank} had {len(ours)} batches, not {len(theirs)}.")
        for one, other in zip(ours, theirs, strict=True):
            place = f"{what}: rank {rank}, {one.kind} at step {one.step}"
            if one[:4] != other[:4]:
                raise CheckError(f"{place}: the batch is {one[:4]}, not {other[:4]}.")
            if not one.values or one.values.keys() != other.values.keys():
                raise CheckError(f"{place}: the values are {one.values}, not {other.values}.")
            for name, value in one.values.items():
                wanted = other.values[name]
                difference = abs(value - wanted) / (max(abs(value), abs(wanted)) or 1)
                if not math.isfinite(difference) or difference > tolerance:
                    raise ValuesDifferError(f"{place}: `{name}` is {value:.8g}, not {wanted:.8g}.")
                largest = max(largest, difference)
    return largest


def compare_resumed(stopped: Records, resumed: Records, unbroken: Records, step: int) -> None:
    """Require the start of the unbroken run, and then all of it from training step `step` on."""
    starts = [whole[: len(part)] for part, whole in zip(stopped, unbroken, strict=True)]
    compare(stopped, starts, RESUME_TOLERANCE, "Before the stop")
    ends = []
    for whole in unbroken:
        places = [at for at, each in enumerate(whole) if (each.kind, each.step) == ("train", step)]
        if not places:
            raise CheckError(f"The unbroken run has no step {step}.")
        ends.append(whole[places[0] :])
    compare(resumed, ends, RESUME_TOLERANCE, "After resuming")


def compare_loops(replayed: Records, same_steps: bool) -> None:
    """Require that each loop, over all ranks, had the clips that the trainer's sampler chose."""
    loops = defaultdict(lambda: defaultdict(list))
    for rank, records in enumerate(replayed):
        for each in records:
            loops[each.kind, each.loop][rank].append(each)
    for (kind, loop), ranks in loops.items():
        served, chosen = Counter(), Counter()
        for rank, records in ranks.items():
            own = records[0].own_batches
            if own is None:
                raise CheckError(f"The {kind} set was not given to `recording.replay`.")
            if same_steps and len(records) != len(own):
                raise CheckError(
                    f"Rank {rank} had {len(records)} batches in {kind} loop {loop}. "
                    f"The trainer's own loader has {len(own)}."
                )
            served.update(clip for each in records for clip in each.clips)
            chosen.update(clip for batch in own for clip in batch)
        if served != chosen:
            raise CheckError(
                f"Beside the trainer's own loader, {kind} loop {loop} lacks "
                f"{dict(chosen - served)} and adds {dict(served - chosen)}."
            )


def require_new_order(records: Records) -> None:
    """Require at least two epochs, each in an order of its own."""
    epochs = defaultdict(list)
    for each in records[0]:
        if each.kind == "train":
            epochs[each.loop].append(each.clips)
    if len(set(map(str, epochs.values()))) < max(len(epochs), 2):
        raise CheckError(f"Expected two or more epochs in different orders, not {dict(epochs)}.")
