"""The requests and replies that clients and daemons exchange.

Each is the header of a message: a msgpack map whose `type` is the class's tag. Tags and keys must
never change; `rename` gives the key of an attribute that has another name. Unknown keys are
ignored, so new ones can be added.
"""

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
Measurement = Annotated[float, Meta(ge=0, le=1e12)]
Size = Annotated[int, Meta(ge=0, le=2**62)]
MemorySpan = tuple[Size, Size]  # an offset in the shared memory and a length, in bytes
Shape = Annotated[list[Count], Meta(min_length=1, max_length=MAX_AXES)]
DtypeName = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
]
# The items that `Batch.as_tuple` returns, as field names and constants.
TupleOrder = tuple[str | bool, ...]

IGNORE_INDEX = -100  # the label that the losses of PyTorch and transformers leave out
# The fields that `pack_length` adds to a batch. They have the names that transformers gives them.
PACKING_ARRAYS = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")
PACKING_NUMBERS = ("max_length_q", "max_length_k")
PACKING_FIELDS = PACKING_ARRAYS + PACKING_NUMBERS


class Message(Struct, frozen=True, kw_only=True, tag_field="type", rename=STORED_KEYS):
    """The base class of all requests and replies. A reply carries the `id` of its request."""

    version: int = PROTOCOL_VERSION
    id: RequestId = 0


# Requests


class HelloRequest(Message, frozen=True, tag="hello", rename={"wants_shared_memory": "borrow"}):
    """Asks whether a daemon is there: a client's first message, and later its ping.

    The answer is a `HelloReply`.
    """

    wants_shared_memory: bool = False


class OpenRequest(Message, frozen=True, tag="open"):
    """Asks for a stream's latest version, or whether the given version can be served.

    The answer is an `OpenReply`.
    """

    stream: Name
    stream_version: StreamVersion | None = None
    max_speakers: Count | None = None  # a longer table is left out, for a `SpeakersRequest`


class RefreshRequest(Message, frozen=True, tag="refresh"):
    """Asks the daemon to scan a stream's corpora again, and to return the newest stream version.

    The answer is an `OpenReply`. All ranks that refresh at the same epoch get the same version.
    """

    stream_version: StreamVersion
    seed: Seed
    epoch: Count
    world_size: WorldSize
    rank: Count
    trainer: Name  # a token that is new for each refresh, and stays the same for its retries
    max_speakers: Count | None = None  # as in `OpenRequest`


class SpeakersRequest(Message, frozen=True, tag="speakers"):
    """Asks for a part of a stream's speaker table. The answer is a `SpeakersReply`."""

    stream_version: StreamVersion
    start: Count


class EpochSizeRequest(Message, frozen=True, tag="measure"):
    """Asks how many steps an epoch has. The answer is an `EpochSizeReply`."""

    epoch: EpochAddress


class TrainerStats(Struct, frozen=True):
    """A trainer's recent speed and waiting time, which it reports for `feeder status`."""

    trainer: Name
    batches_per_second: Measurement
    waiting: Measurement  # the share of its time that it waits for data
    cause: Name | None  # the main cause of that waiting


class BatchRequest(Message, frozen=True, tag="want"):
    """Asks for the batch of one rank at one step of an epoch. The answer is a `BatchReply`."""

    epoch: EpochAddress
    step: Count  # counts from 0 under the epoch's current layout
    rank: Count
    report: TrainerStats | None = None


class FetchRequest(Message, frozen=True, tag="fetch"):
    """Asks for a batch of the clips with the given ids. The answer is a `BatchReply`."""

    stream_version: StreamVersion
    ids: Annotated[list[str], Meta(min_length=1, max_length=MAX_BATCH_SIZE)]


class InferItem(Struct, frozen=True):
    """One example that a client supplies for inference: its text, speaker and audio."""

    id: str
    text: str | None = None
    speaker: str | None = None
    audio: Count | None = None  # which of the frames after the header holds the audio file


class InferRequest(Message, frozen=True, tag="infer"):
    """Asks for a batch built from the client's own text and audio. The answer is a `BatchReply`."""

    stream_version: StreamVersion
    items: Annotated[list[InferItem], Meta(min_length=1, max_length=MAX_FRAMES - 1)]


class CancelRequest(Message, frozen=True, tag="cancel"):
    """Cancels the client's earlier request with the same `id`. It gets no reply."""


class GoodbyeRequest(Message, frozen=True, tag="goodbye"):
    """Tells the daemon that the client is leaving, which cancels its requests. It gets no reply."""


class StatusRequest(Message, frozen=True, tag="inspect"):
    """Asks for the daemon's status, as `feeder status` shows it. The answer is a `StatusReply`."""


Request = (
    HelloRequest
    | OpenRequest
    | RefreshRequest
    | SpeakersRequest
    | EpochSizeRequest
    | BatchRequest
    | FetchRequest
    | InferRequest
    | CancelRequest
    | GoodbyeRequest
    | StatusRequest
)


# Replies


class SharedMemoryOffer(Struct, frozen=True, rename={"token": "ticket"}):
    """The Unix socket and one-time token with which a local client can get the shared memory."""

    socket: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
    token: Annotated[bytes, Meta(max_length=256)]


class HelloReply(Message, frozen=True, tag="welcome"):
    """Answers a `HelloRequest`, and may offer shared memory or list replicas.

    If `replicas` is set, the sender serves nothing itself, and these are the daemons that do.
    """

    replicas: list[Name] | None = None
    offer: SharedMemoryOffer | None = None
    storage_error: str | None = None  # why one of this client's batches waits for the storage
    waiting_for: str | None = None  # what else its oldest request waits for, if that takes long


class OpenReply(Message, frozen=True, tag="opened"):
    """Answers an `OpenRequest` or a `RefreshRequest` with a stream's version and description."""

    stream_version: StreamVersion
    seed: Seed
    layout: EpochLayout  # the batch budget in the stream's settings, with a world size of 1
    info: dict[str, Any]  # becomes `Loader.info`
    budget_field: str | None = None  # the field that a budget counts, if it is not in seconds
    content: Name | None = None  # a digest of some of the data's bytes, by which replicas compare


class SpeakersReply(Message, frozen=True, tag="speakers"):
    """Answers a `SpeakersRequest` with some of the names from its `start` on."""

    names: list[str]


class EpochSizeReply(Message, frozen=True, tag="measured"):
    """Answers an `EpochSizeRequest` with the epoch's number of steps and its largest batches."""

    steps: Count
    too_long: Count  # the number of clips that are left out for exceeding the batch budget
    largest: list[tuple[Count, Count]]  # the step and rank of each


class ArrayHeader(Struct, frozen=True, array_like=True):
    """The dtype and shape of an array in a batch, whose bytes travel in a separate frame."""

    dtype: DtypeName
    shape: Shape


class RaggedHeader(Struct, frozen=True, array_like=True):
    """The dtype and shapes of a field with one unpadded array per row, all sent in one frame."""

    dtype: DtypeName
    shapes: list[Shape]


class Lease(Struct, frozen=True, rename={"spans": "places"}):
    """Where a batch is in shared memory, which is reserved until the client releases it.

    The client ends the lease by sending `number` on its lease connection.
    """

    number: RequestId
    spans: list[MemorySpan | None]  # one for each frame; None if it comes by the socket instead


class BatchReply(Message, frozen=True, tag="built", rename={"lease": "loan"}):
    """Answers a batch, fetch or infer request by describing the batch whose arrays follow it.

    There is one frame for each field that does not hold strings, and then one for `repeated`.
    """

    ids: list[str]
    fields: list[tuple[str, ArrayHeader | None]]  # None for a field in `strings` or `ragged`
    strings: dict[str, list[str]]
    seconds: dict[Name, Measurement]  # the request's time in the daemon, by cause
    ragged: dict[str, RaggedHeader] = {}
    order: TupleOrder | None = None
    lease: Lease | None = None
    numbers: dict[str, int] = {}  # further fields, each of which is one number for the whole batch


class StreamStatus(Struct, frozen=True):
    """The size of one stream and the number of its batches built, for `feeder status`."""

    name: str
    clips: int
    left_out: int
    hours: float
    batches_built: int


class TrainerStatus(Struct, frozen=True):
    """The position, speed and waiting time of one trainer, for `feeder status`."""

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
    silent_seconds: float  # since its last batch request
    transport: str = "socket"  # or "memory"


class UnreadableClipStatus(Struct, frozen=True):
    """A clip that the daemon has failed to read, and why, for `feeder status`."""

    stream: str
    id: str
    cause: str


class DaemonStatus(Struct, frozen=True):
    """The state of a daemon's workers, queue, streams and trainers, for `feeder status`.

    The attribute names are also the keys of its JSON output.
    """

    uptime_seconds: float
    workers: int
    workers_busy: int
    worker_load: float  # the share of the workers' time spent building, since the start
    stage_seconds: dict[str, float]
    queue_capacity_bytes: int
    queue_reserved_bytes: int  # batches that are being built or sent
    queue_kept_bytes: int  # sent batches that are cached for other trainers
    batches_sent: int
    streams: list[StreamStatus]
    trainers: list[TrainerStatus]
    bad_clips: list[UnreadableClipStatus]
    batches_lent: int = 0  # how many of those sent went through shared memory
    storage_errors: list[str] = []  # why requests wait for the storage now
    waiting_for: list[str] = []  # what else the oldest requests wait for, if that takes long


class StatusReply(Message, frozen=True, tag="inspected"):
    """Answers a `StatusRequest` with the daemon's status."""

    status: DaemonStatus


class ErrorReply(Message, frozen=True, tag="refusal"):
    """Answers a request that has failed, with the kind and text of the error."""

    kind: str  # "settings", "data", "mismatch" or "daemon"
    message: str


Reply = (
    HelloReply | OpenReply | SpeakersReply | EpochSizeReply | BatchReply | StatusReply | ErrorReply
)


# The text of `TrainerStatus.verdict`. `Loader.stats()` reports the same sentence.

_NOTABLE_WAITING = 0.05
_MORE_WORKERS = "raise `workers` under [server], with `prefetch` at least as high, or add a replica"
# For each cause of waiting: its description, and what helps.
_ADVICE = {
    "disk": ("the disk", f"Move the corpus to a faster disk, or {_MORE_WORKERS}."),
    "storage": (
        "the corpus's storage",
        "Look for storage errors in the daemon's log. If there are none, set `data_cache_mb` under "
        "[server] to keep the clips on a local disk. To read further ahead, raise `queue_mb` under "
        "[server] and the Loader's `prefetch`. Or run the daemon closer to the object store.",
    ),
    "decoding": (
        "decoding audio",
        "Set `store = true` on the fields that are computed from the audio, and run `feeder "
        f"prepare`. Or convert the audio to WAV at the stream's sample rate, or {_MORE_WORKERS}.",
    ),
    "features": (
        "computing features",
        f"To build more batches in parallel, {_MORE_WORKERS}. If no core is free, set `store = "
        "true` on the slow fields that are not random, and run `feeder prepare`.",
    ),
    "queue": ("free space in the daemon's queue", "Raise `queue_mb` under [server]."),
    "planning": (
        "the planning of new epochs",
        "Raise `prefetch`, or make the epochs longer with `repeat`.",
    ),
    "network": ("the network", "Raise `prefetch`, or run a daemon closer to the trainer."),
    "copy": (
        "the copy to the device",
        "Raise `prefetch`, or remove `fields` that the trainer does not use.",
    ),
    "outage": ("a daemon that was unreachable", "Give the Loader the address of a second replica."),
}


def verdict(waiting: float, cause: str | None) -> str:
    """Says in words whether a trainer waits for data. `waiting` is a share of its time."""
    if round(waiting, 3) < _NOTABLE_WAITING:
        return f"The trainer is not held up by data: it waits {waiting:.1%} of its time."
    what, advice = _ADVICE.get(cause or "", ("the daemon", "See the daemon's log for details."))
    return f"The trainer waits {waiting:.0%} of its time, mostly on {what}. {advice}"
