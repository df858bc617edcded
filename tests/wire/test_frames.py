"""Encoding and decoding messages and batches, including damaged ones."""

import random

import msgpack
import numpy as np
import pytest

from feeder import DaemonError, DataError
from feeder._client.devices import BufferPool
from feeder._wire import limits
from feeder._wire import messages as wire
from feeder._wire.address import DataSnapshot, EpochAddress, EpochLayout, Fingerprint, StreamVersion
from feeder._wire.frames import (
    as_frame,
    assemble_fields,
    decode_arrays,
    decode_reply,
    decode_request,
    encode,
    encode_batch,
    error_from_reply,
    error_reply,
    request_id,
)
from tests.support.damage import damaged

STREAM_VERSION = StreamVersion(
    "train", DataSnapshot(("ab",), 5, 1), Fingerprint("d", "t", "s", "f")
)
EPOCH = EpochAddress(STREAM_VERSION, 1, 2, EpochLayout(8, None, 200.0), ((EpochLayout(2, 32), 7),))
REQUESTS = [
    wire.HelloRequest(),
    wire.OpenRequest("train", STREAM_VERSION, id=1),
    wire.RefreshRequest(STREAM_VERSION, 1, 2, 8, 3, "me", id=2),
    wire.EpochSizeRequest(EPOCH, id=3),
    wire.BatchRequest(EPOCH, 4, 5, wire.TrainerStats("me", 1.0, 0.5, "disk"), id=4),
    wire.FetchRequest(STREAM_VERSION, ["a", "é"], id=5),
    wire.InferRequest(STREAM_VERSION, [wire.InferItem("0", "text", None, 0)], id=6),
    wire.CancelRequest(id=7),
    wire.GoodbyeRequest(),
    wire.StatusRequest(id=8),
]
VALUES = {
    "mel": np.asfortranarray(np.arange(24, dtype=np.float32).reshape(2, 3, 4)),
    "text": ["a", "b"],
    "mel_lengths": np.arange(4)[::2],
    "rows": [np.ones((2, 3), np.int16), np.full((2, 3), 2, np.int16)],
}


def batch_frames():
    reply, arrays = encode_batch(["a", "b"], VALUES, np.array([False, True]), ("mel", True))
    return [encode(reply), *(as_frame(array).tobytes("A") for array in arrays)]


def decode_whole_reply(frames):
    reply = decode_reply(frames[0])
    if not isinstance(reply, wire.BatchReply):
        return reply
    return assemble_fields(reply, BufferPool().ensure_writable(decode_arrays(reply, frames[1:])))


@pytest.mark.parametrize("request_", REQUESTS, ids=lambda request: type(request).__name__)
def test_requests_round_trip_and_tolerate_new_keys(request_):
    assert decode_request([encode(request_)]) == request_
    extended = msgpack.unpackb(encode(request_)) | {"later": [1, {"x": 2}]}
    assert decode_request([msgpack.packb(extended)]) == request_


def test_a_batch_arrives_in_order_aligned_and_writable():
    header, *frames = batch_frames()
    at_odd_addresses = [memoryview(bytearray(b"." + frame))[1:] for frame in frames]
    for received in (frames, at_odd_addresses):
        values, repeated = decode_whole_reply([header, *received])
        assert list(values) == list(VALUES)
        assert repeated.tolist() == [False, True]
        for name, expected in VALUES.items():
            np.testing.assert_array_equal(values[name], expected)
        assert values["mel"].flags.aligned
        assert values["mel"].flags.writeable


@pytest.mark.parametrize("decode", [decode_request, decode_whole_reply])
def test_another_protocol_version_says_so(decode):
    frames = [msgpack.packb({"version": 2, "id": 6, "type": "unheard-of"})]
    with pytest.raises(DaemonError, match=r"protocol version 2.*version 1.*same release"):
        decode(frames)
    assert request_id(frames) == 6


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([], "no header"),
        ([b""] * (limits.MAX_FRAMES + 1), "1,024 frames"),
        ([bytes(limits.MAX_HEADER_BYTES + 1)], "header bytes"),
        ([b"", bytes(limits.MAX_REQUEST_BYTES), b"."], "67,108,864 bytes"),
        ([b"\x81\xa1x" + b"\x91" * 100_000], "Malformed"),
    ],
    ids=["empty", "frames", "header", "bytes", "nesting"],
)
def test_limits(frames, message):
    with pytest.raises(DaemonError, match=message):
        decode_request(frames)


def test_errors_keep_their_class_and_survive_undecodable_file_names():
    error = error_from_reply(
        decode_reply(encode(error_reply(1, DataError("no file caf\udce9.wav"))))
    )
    assert type(error) is DataError
    assert str(error) == "no file caf\\udce9.wav"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("direction", ["request", "reply"])
def test_damaged_messages_are_decoded_or_refused_and_never_crash(direction, seed):
    rng = random.Random(seed)
    replies = [
        wire.HelloReply(["tcp://a:1"]),
        wire.OpenReply(STREAM_VERSION, 1, EpochLayout(1, 4), {"a": [1]}),
    ]
    replies += [wire.EpochSizeReply(3, 0, [(1, 2)]), wire.ErrorReply("data", "no")]
    decode, messages = {
        "request": (decode_request, [[encode(request)] for request in REQUESTS]),
        "reply": (decode_whole_reply, [[encode(r)] for r in replies] + [batch_frames()] * 4),
    }[direction]
    refused = 0
    for _ in range(4000):
        frames = damaged(rng.choice(messages), rng)
        assert request_id(frames) >= 0
        try:
            decode(frames)
        except DaemonError:
            refused += 1
    assert 1000 < refused < 4000
