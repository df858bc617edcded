"""The headers of requests and replies. Unknown keys are ignored, so fields can be added."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from feeder._wire.address import Count, Edition, Epoch, Layout, Name, Seed, WorldSize
from feeder._wire.limits import MAX_AXES, MAX_BATCH_SIZE, MAX_FRAMES

PROTOCOL_VERSION = 1

RequestId = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Figure = Annotated[float, Meta(ge=0, le=1e12)]


class Message(Struct, frozen=True, kw_only=True, tag_field="type"):
    """A reply carries the `id` of its request."""

    version: int = PROTOCOL_VERSION
    id: RequestId = 0


# Requests


class Hello(Message, frozen=True, tag="hello"):
    """Greets a daemon, and later asks whether it is still there."""

    borrow: bool = False  # asks for an `Offer`


class Open(Message, frozen=True, tag="open"):
    """Asks for a stream's latest edition, or whether the given one can be served."""

    stream: Name
    edition: Edition | None = None


class Refresh(Message, frozen=True, tag="refresh"):
    """Asks for the corpus as it is now. Ranks that leave one epoch get one answer."""

    edition: Edition
    seed: Seed
    epoch: Count
    world_size: WorldSize
    rank: Count
    trainer: Name


class Measure(Message, frozen=True, tag="measure"):
    epoch: Epoch


class Report(Struct, frozen=True):
    """How a trainer has fared lately, for `feeder status`."""

    trainer: Name
    batches_per_second: Figure
    waiting: Figure
    cause: Name | None


class Want(Message, frozen=True, tag="want"):
    epoch: Epoch
    step: Count
    rank: Count
    report: Report | None = None


class Fetch(Message, frozen=True, tag="fetch"):
    edition: Edition
    ids: Annotated[list[str], Meta(min_length=1, max_length=MAX_BATCH_SIZE)]


class InferItem(Struct, frozen=True):
    id: str
    text: str | None = None
    speaker: str | None = None
    audio: Count | None = None  # which of the frames after the header holds the audio file


class Infer(Message, frozen=True, tag="infer"):
    edition: Edition
    items: Annotated[list[InferItem], Meta(min_length=1, max_length=MAX_FRAMES - 1)]


class Cancel(Message, frozen=True, tag="cancel"):
    """Withdraws the request with this `id`. It gets no reply."""


class Goodbye(Message, frozen=True, tag="goodbye"):
    """Withdraws all of a client's requests. It gets no reply."""


class Inspect(Message, frozen=True, tag="inspect"):
    pass


Request = Hello | Open | Refresh | Measure | Want | Fetch | Infer | Cancel | Goodbye | Inspect


# Replies


class Offer(Struct, frozen=True):
    """Where a client on the daemon's host gets its shared memory."""

    socket: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
    ticket: Annotated[bytes, Meta(max_length=256)]


class Welcome(Message, frozen=True, tag="welcome"):
    """With `replicas`, the sender serves nothing itself, and names the daemons that do."""

    replicas: list[Name] | None = None
    offer: Offer | None = None


class Opened(Message, frozen=True, tag="opened"):
    edition: Edition
    seed: Seed
    layout: Layout  # the stream's own budget, for one rank
    info: dict[str, Any]


class Measured(Message, frozen=True, tag="measured"):
    steps: Count
    too_long: Count
    largest: list[tuple[Count, Count]]


DtypeName = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
]
Shape = Annotated[list[Count], Meta(min_length=1, max_length=MAX_AXES)]
# What `Batch.as_tuple` gives: fields by name, and constants.
Order = tuple[str | bool, ...]


class Array(Struct, frozen=True, array_like=True):
    dtype: DtypeName
    shape: Shape


class Ragged(Struct, frozen=True, array_like=True):
    """An unpadded array for each row. They travel end to end, in one frame."""

    dtype: DtypeName
    shapes: list[Shape]


Size = Annotated[int, Meta(ge=0, le=2**62)]
Place = tuple[Size, Size]  # an offset in the shared memory, and a length


class Loan(Struct, frozen=True):
    """Where each of a batch's frames lies; None for one that follows the header all the same."""

    number: RequestId
    places: list[Place | None]


class Built(Message, frozen=True, tag="built"):
    """A batch. One frame follows for each field but the strings, then one for `repeated`."""

    ids: list[str]
    fields: list[tuple[str, Array | None]]
    strings: dict[str, list[str]]
    seconds: dict[Name, Figure]  # the request's time in the daemon, by cause
    ragged: dict[str, Ragged] = {}
    order: Order | None = None
    loan: Loan | None = None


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


class BadClip(Struct, frozen=True):
    stream: str
    id: str
    cause: str


class Status(Struct, frozen=True):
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
    bad_clips: list[BadClip]
    batches_lent: int = 0  # of those sent, the ones that went through shared memory


class Inspected(Message, frozen=True, tag="inspected"):
    status: Status


class Refusal(Message, frozen=True, tag="refusal"):
    kind: str  # "settings", "data", "mismatch" or "daemon"
    message: str


Reply = Welcome | Opened | Measured | Built | Inspected | Refusal
