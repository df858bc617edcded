"""The headers of requests and replies. Unknown keys are ignored, so fields can be added."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from feeder._wire.address import (
    STORED_KEYS,
    Count,
    EpochAddress,
    EpochLayout,
    Name,
    Seed,
    StreamVersion,
    WorldSize,
)
from feeder._wire.limits import MAX_AXES, MAX_BATCH_SIZE, MAX_FRAMES

PROTOCOL_VERSION = 1

RequestId = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Figure = Annotated[float, Meta(ge=0, le=1e12)]


class Message(Struct, frozen=True, kw_only=True, tag_field="type", rename=STORED_KEYS):
    """A reply carries the `id` of its request."""

    version: int = PROTOCOL_VERSION
    id: RequestId = 0


# Requests


class HelloRequest(Message, frozen=True, tag="hello"):
    """Greets a daemon, and later asks whether it is still there."""

    borrow: bool = False  # asks for an `Offer`


class OpenRequest(Message, frozen=True, tag="open"):
    """Asks for a stream's latest edition, or whether the given one can be served."""

    stream: Name
    stream_version: StreamVersion | None = None


class RefreshRequest(Message, frozen=True, tag="refresh"):
    """Asks for the corpus as it is now. Ranks that leave one epoch get one answer."""

    stream_version: StreamVersion
    seed: Seed
    epoch: Count
    world_size: WorldSize
    rank: Count
    trainer: Name


class EpochSizeRequest(Message, frozen=True, tag="measure"):
    epoch: EpochAddress


class TrainerStats(Struct, frozen=True):
    """How a trainer has fared lately, for `feeder status`."""

    trainer: Name
    batches_per_second: Figure
    waiting: Figure
    cause: Name | None


class BatchRequest(Message, frozen=True, tag="want"):
    epoch: EpochAddress
    step: Count
    rank: Count
    report: TrainerStats | None = None


class FetchRequest(Message, frozen=True, tag="fetch"):
    stream_version: StreamVersion
    ids: Annotated[list[str], Meta(min_length=1, max_length=MAX_BATCH_SIZE)]


class InferItem(Struct, frozen=True):
    id: str
    text: str | None = None
    speaker: str | None = None
    audio: Count | None = None  # which of the frames after the header holds the audio file


class InferRequest(Message, frozen=True, tag="infer"):
    stream_version: StreamVersion
    items: Annotated[list[InferItem], Meta(min_length=1, max_length=MAX_FRAMES - 1)]


class CancelRequest(Message, frozen=True, tag="cancel"):
    """Withdraws the request with this `id`. It gets no reply."""


class GoodbyeRequest(Message, frozen=True, tag="goodbye"):
    """Withdraws all of a client's requests. It gets no reply."""


class StatusRequest(Message, frozen=True, tag="inspect"):
    pass


Request = (
    HelloRequest
    | OpenRequest
    | RefreshRequest
    | EpochSizeRequest
    | BatchRequest
    | FetchRequest
    | InferRequest
    | CancelRequest
    | GoodbyeRequest
    | StatusRequest
)


# Replies


class SharedMemoryOffer(Struct, frozen=True):
    """Where a client on the daemon's host gets its shared memory."""

    socket: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
    ticket: Annotated[bytes, Meta(max_length=256)]


class HelloReply(Message, frozen=True, tag="welcome"):
    """With `replicas`, the sender serves nothing itself, and names the daemons that do."""

    replicas: list[Name] | None = None
    offer: SharedMemoryOffer | None = None


class OpenReply(Message, frozen=True, tag="opened"):
    stream_version: StreamVersion
    seed: Seed
    layout: EpochLayout  # the stream's own budget, for one rank
    info: dict[str, Any]


class EpochSizeReply(Message, frozen=True, tag="measured"):
    steps: Count
    too_long: Count
    largest: list[tuple[Count, Count]]


DtypeName = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
]
Shape = Annotated[list[Count], Meta(min_length=1, max_length=MAX_AXES)]
# What `Batch.as_tuple` gives: fields by name, and constants.
TupleOrder = tuple[str | bool, ...]


class ArrayHeader(Struct, frozen=True, array_like=True):
    dtype: DtypeName
    shape: Shape


class RaggedHeader(Struct, frozen=True, array_like=True):
    """An unpadded array for each row. They travel end to end, in one frame."""

    dtype: DtypeName
    shapes: list[Shape]


Size = Annotated[int, Meta(ge=0, le=2**62)]
MemorySpan = tuple[Size, Size]  # an offset in the shared memory, and a length


class Lease(Struct, frozen=True):
    """Where each of a batch's frames lies; None for one that follows the header all the same."""

    number: RequestId
    places: list[MemorySpan | None]


class BatchReply(Message, frozen=True, tag="built"):
    """A batch. One frame follows for each field but the strings, then one for `repeated`."""

    ids: list[str]
    fields: list[tuple[str, ArrayHeader | None]]
    strings: dict[str, list[str]]
    seconds: dict[Name, Figure]  # the request's time in the daemon, by cause
    ragged: dict[str, RaggedHeader] = {}
    order: TupleOrder | None = None
    loan: Lease | None = None


class StreamStatus(Struct, frozen=True):
    name: str
    clips: int
    left_out: int
    hours: float
    batches_built: int


class TrainerStatus(Struct, frozen=True):
    name: str
    stream: str
    rank: int
    world_size: int
    epoch: int
    step: int
    batches_per_second: float
    waiting: float
    cause: str | None
    verdict: str
    silent_seconds: float
    transport: str = "socket"  # or "memory"


class UnreadableClipStatus(Struct, frozen=True):
    stream: str
    id: str
    cause: str


class DaemonStatus(Struct, frozen=True):
    uptime_seconds: float
    workers: int
    workers_busy: int
    worker_load: float
    stage_seconds: dict[str, float]
    queue_capacity_bytes: int
    queue_reserved_bytes: int
    queue_kept_bytes: int
    batches_sent: int
    streams: list[StreamStatus]
    trainers: list[TrainerStatus]
    bad_clips: list[UnreadableClipStatus]
    batches_lent: int = 0  # of those sent, the ones that went through shared memory


class StatusReply(Message, frozen=True, tag="inspected"):
    status: DaemonStatus


class ErrorReply(Message, frozen=True, tag="refusal"):
    kind: str  # "settings", "data", "mismatch" or "daemon"
    message: str


Reply = HelloReply | OpenReply | EpochSizeReply | BatchReply | StatusReply | ErrorReply


# MERGED: A trainer's waiting, in plain words. `loader.stats()` and `feeder status` say the same.

NOTABLE_WAITING = 0.05

_MORE_WORKERS = "raise `workers` under [server], with `prefetch` at least as high, or add a replica"
_ADVICE = {
    "disk": ("the disk", f"Move the corpus to a faster disk, or {_MORE_WORKERS}."),
    "decoding": ("decoding audio", f"Keep it as WAV at the stream's rate, or {_MORE_WORKERS}."),
    "features": ("computing features", f"To build more at once, {_MORE_WORKERS}."),
    "queue": ("room in the daemon's queue", "Raise `queue_mb` under [server]."),
    "planning": ("the plans of new epochs", "Raise `prefetch`, or lengthen epochs with `repeat`."),
    "network": ("the network", "Raise `prefetch`, or run a daemon nearer to the trainer."),
    "copy": ("the copy to the device", "Raise `prefetch`, or remove `fields` that go unused."),
    "outage": ("a daemon that was away", "Give the Loader a second replica's address."),
}


def verdict(waiting: float, cause: str | None) -> str:
    """`waiting` is the share of its time that the trainer waits, mostly on `cause`."""
    if round(waiting, 3) < NOTABLE_WAITING:
        return f"The trainer is not held up by data: it waits {waiting:.1%} of its time."
    what, advice = _ADVICE.get(cause or "", ("the daemon", "See `feeder status`."))
    return f"The trainer waits {waiting:.0%} of its time, mostly on {what}. {advice}"
