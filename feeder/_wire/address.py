"""The parts of a batch's address. A batch is a pure function of them."""

from typing import Annotated

from msgspec import Meta, Struct

from feeder._wire.limits import MAX_BATCH_SIZE, MAX_LAYOUT_CHANGES, MAX_WORLD_SIZE

Name = Annotated[str, Meta(max_length=256)]
Count = Annotated[int, Meta(ge=0, lt=2**32)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
WorldSize = Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)]
BatchSize = Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)]
BatchSeconds = Annotated[float, Meta(gt=0, le=1e6)]

# The keys that messages and saved states have for these attributes. They must never change.
STORED_KEYS = {"stream_version": "edition", "next_stream_version": "next_edition"}


class EpochLayout(Struct, frozen=True):
    """How an epoch is dealt out: the number of ranks, and each rank's batch budget."""

    world_size: WorldSize
    batch_size: BatchSize | None = None
    batch_seconds: BatchSeconds | None = None

    def __post_init__(self) -> None:
        if (self.batch_size is None) == (self.batch_seconds is None):
            raise ValueError("give either `batch_size` or `batch_seconds`")


class Fingerprint(Struct, frozen=True):
    data: Name
    tables: Name
    sampling: Name
    fields: Name


class DataSnapshot(Struct, frozen=True):
    """What a daemon needs to find a run's data again after the corpus has grown.

    The counts are of lists that only append.
    """

    corpora: tuple[Name, ...]
    symbols: Count
    speakers: Count
    held_out: Count = 0


class StreamVersion(Struct, frozen=True):
    """A stream as one run sees it."""

    stream: Name
    snapshot: DataSnapshot
    fingerprint: Fingerprint


LayoutHistory = Annotated[
    tuple[tuple[EpochLayout, Count], ...], Meta(max_length=MAX_LAYOUT_CHANGES)
]


def steps_in(history: LayoutHistory) -> int:
    return sum(steps for _, steps in history)


class EpochAddress(Struct, frozen=True, rename=STORED_KEYS):
    """Everything that decides a plan. `earlier` holds the epoch's past layouts and their steps."""

    stream_version: StreamVersion
    seed: Seed
    number: Count
    layout: EpochLayout
    earlier: LayoutHistory = ()

    @property
    def steps_before(self) -> int:
        return steps_in(self.earlier)
