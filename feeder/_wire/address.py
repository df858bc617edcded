"""The parts of a batch's address, which decides everything about the batch's contents.

An address is an `EpochAddress`, a step and a rank. These structs are sent in messages and saved in
loader states, so their keys must never change.
"""

from typing import Annotated

from msgspec import Meta, Struct

from feeder._wire.limits import MAX_BATCH_SIZE, MAX_LAYOUT_CHANGES, MAX_WORLD_SIZE

Name = Annotated[str, Meta(max_length=256)]
Count = Annotated[int, Meta(ge=0, lt=2**32)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
WorldSize = Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)]
BatchSize = Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)]
BatchSeconds = Annotated[float, Meta(gt=0, le=1e6)]
BatchTokens = Annotated[int, Meta(ge=1, le=2**32)]

# Attributes that have another key in messages and saved states. The keys must never change.
STORED_KEYS = {"stream_version": "edition", "next_stream_version": "next_edition"}

BUDGET_SETTINGS = ("batch_size", "batch_seconds", "batch_tokens")


def check_one_budget(settings: object, verb: str) -> None:
    names = [name for name in BUDGET_SETTINGS if getattr(settings, name)]
    if len(names) > 1:
        raise ValueError(
            f"`{names[0]}` and `{names[1]}` are both {verb}; keep only one of them (to limit the "
            "rows of a batch that is sized in seconds or tokens, set the stream's "
            "`max_batch_size`)"
        )


class EpochLayout(Struct, frozen=True, rename={"budget": "batch_seconds"}):
    """How an epoch is divided into batches: the number of ranks, and each rank's batch budget."""

    world_size: WorldSize
    batch_size: BatchSize | None = None
    # In the stream's unit: seconds, or positions of its `budget_field`.
    budget: Annotated[float, Meta(gt=0, le=2**32)] | None = None

    def __post_init__(self) -> None:
        if (self.batch_size is None) == (self.budget is None):
            raise ValueError("give either `batch_size` or `batch_seconds`")


class Fingerprint(Struct, frozen=True):
    """Hashes of a stream's data and settings, in four parts so errors can say which differs."""

    data: Name  # the indexes of the corpora
    tables: Name  # the symbols, speakers and tokens
    sampling: Name  # the settings that choose and order the clips
    fields: Name  # the settings that decide what a batch holds


class DataSnapshot(Struct, frozen=True):
    """Corpus hashes and symbol and speaker counts that identify the data a run trains on.

    The counts are the lengths of saved lists, which only ever grow at their end.
    """

    corpora: tuple[Name, ...]  # the digest of each corpus's index
    symbols: Count
    speakers: Count
    held_out: Count = 0


class StreamVersion(Struct, frozen=True):
    """Identifies one version of a stream, by its name, data snapshot and fingerprint."""

    stream: Name
    snapshot: DataSnapshot
    fingerprint: Fingerprint


# The layouts that an epoch has had before, each with the number of steps taken under it.
LayoutHistory = Annotated[
    tuple[tuple[EpochLayout, Count], ...], Meta(max_length=MAX_LAYOUT_CHANGES)
]


def total_steps(history: LayoutHistory) -> int:
    return sum(steps for _, steps in history)


class EpochAddress(Struct, frozen=True, rename=STORED_KEYS):
    """Identifies one epoch: its stream version, seed, number, world size and batch size."""

    stream_version: StreamVersion
    seed: Seed
    number: Count
    layout: EpochLayout
    earlier: LayoutHistory = ()

    @property
    def steps_before(self) -> int:
        """The number of steps that this epoch has taken under its earlier layouts."""
        return total_steps(self.earlier)
