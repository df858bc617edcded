"""Every release must understand the messages of earlier ones. Add cases, but change none.

exchange_1.jsonl holds a Loader's requests and its daemon's replies, over the `corpus` fixture.
"""

import base64
import json
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq

from feeder import DataError
from feeder._wire.frames import assemble_fields, decode_arrays, decode_reply
from tests.support.batches import numpy_loader, summary
from tests.support.wire import RawClient

EXCHANGE = list(
    map(json.loads, (Path(__file__).parent / "exchange_1.jsonl").read_text().splitlines())
)
# Within these values, only the keys and types must stay the same.
VARYING_KEYS = ("seconds", "status", "message")


def frames_of(message, **changes):
    return [msgpack.packb(message["header"] | changes), *map(base64.b64decode, message["frames"])]


def assert_extends(now, then, may_vary=False):
    if isinstance(then, dict):
        for key, value in then.items():
            assert_extends(now[key], value, may_vary or key in VARYING_KEYS)
    elif may_vary:
        assert type(now) is type(then)
    else:
        assert now == then


@contextmanager
def recorded_daemon():
    """Run a fake daemon that answers each request that matches a recorded one as recorded."""

    def matches(request, recorded):
        keys = set(recorded) - {"id", "report", "trainer"}
        return all(request.get(key) == recorded[key] for key in keys)

    def serve():
        with router, suppress(zmq.ContextTerminated):
            while True:
                client, header, *_ = router.recv_multipart()
                request = msgpack.unpackb(header)
                for exchange in EXCHANGE:
                    if matches(request, exchange["request"]["header"]):
                        router.send_multipart(
                            [client, *frames_of(exchange["reply"], id=request["id"])]
                        )

    context = zmq.Context()
    router = context.socket(zmq.ROUTER)
    router.linger = 0
    port = router.bind_to_random_port("tcp://127.0.0.1")
    threading.Thread(target=serve, daemon=True).start()
    try:
        yield f"tcp://127.0.0.1:{port}"
    finally:
        context.term()


def test_the_daemon_answers_a_client_of_version_1(daemon):
    with RawClient(daemon.address) as client:
        for exchange in EXCHANGE:
            client.socket.send_multipart(frames_of(exchange["request"]))
            reply, recorded = client.receive(), exchange["reply"]["header"]
            assert_extends(reply, recorded)
            dtypes = [spec[0] for _, spec in recorded.get("fields", ())]
            dtypes += ["bool"] * bool(dtypes)
            pairs = zip(dtypes, reply["frames"], frames_of(exchange["reply"])[1:], strict=True)
            for dtype, *frames in pairs:
                now, then = (np.frombuffer(frame, dtype).astype(float) for frame in frames)
                # Processors round differently, most of all in the quiet bands of a pure tone.
                np.testing.assert_allclose(now, then, atol=1e-2)


def test_the_loader_reads_a_daemon_of_version_1():
    with recorded_daemon() as address, numpy_loader(address, batch_size=1, prefetch=1) as loader:
        assert (len(loader), len(loader.info["speakers"])) == (60, 3)
        assert summary(next(iter(loader))) == (0, 0, ("wavs/050.wav",), "2f4e8bb8f04abb83")
        assert summary(loader.fetch(["wavs/001.wav"]))[3] == "e2d6577d7dadc038"
        item = {"text": "abc", "speaker": "bob", "audio": (np.zeros(1500, np.float32), 22_050)}
        assert summary(loader.infer([item]))[3] == "009884d1d00254e2"
        with pytest.raises(DataError, match="has no clip"):
            loader.fetch(["absent.wav"])
        loader.refresh()
    assert decode_reply(frames_of(EXCHANGE[-1]["reply"])[0]).status.batches_sent == 4


def test_a_batch_with_ragged_rows_an_order_and_a_lease():
    header = {
        "version": 1,
        "type": "built",
        "id": 3,
        "ids": ["a", "b"],
        "seconds": {},
        "fields": [["rows", None], ["text", None], ["half", ["bfloat16", [2]]]],
        "strings": {"text": ["x", "y"]},
        "ragged": {"rows": ["int16", [[1], [2, 1]]]},
        "order": ["half", "", True],
        "loan": {"number": 7, "places": [[64, 6], None, [128, 2]]},
    }
    reply = decode_reply(msgpack.packb(header))
    assert reply.order == ("half", "", True)
    assert (reply.lease.number, reply.lease.spans) == (7, [(64, 6), None, (128, 2)])
    frames = [b"\1\0\2\0\3\0", b"\x80\x3f\x00\xc0", b"\0\1"]
    fields, repeated = assemble_fields(reply, decode_arrays(reply, frames))
    assert [row.tolist() for row in fields["rows"]] == [[1], [[2], [3]]]
    assert (fields["text"], fields["half"].tolist()) == (["x", "y"], [1.0, -2.0])
    assert repeated.tolist() == [False, True]
