"""Every kind of field arrives in the trainer's batch as the daemon encoded it."""

import pickle

import numpy as np
import pytest
import torch

from feeder import Batch, DataError
from feeder._client.devices import make_copier
from feeder._client.session import _unpack
from feeder._wire.frames import (
    DTYPE_NAMES,
    as_frame,
    decode_reply,
    dtype_named,
    encode,
    encode_batch,
)

DEVICES = [
    None,
    "cpu",
    pytest.param(
        "cuda",
        marks=[
            pytest.mark.cuda,
            pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
        ],
    ),
]


def received(values, device=None, order=None):
    """Encode values as a daemon does, and return the batch that a Loader makes of them."""
    reply, arrays = encode_batch(["a", "b"], values, np.array([False, True]), order)
    frames = [as_frame(array).tobytes() for array in arrays]
    copier = make_copier(device and torch.device(device))
    return _unpack(copier, 0, 0, decode_reply(encode(reply)), frames)()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_padded_and_ragged_fields_of_each_dtype(dtype, device):
    whole = (np.arange(24).reshape(2, 3, 4) % 5).astype(dtype_named(dtype))
    sent = [whole.transpose(0, 2, 1), whole[:, :0], whole[0, :, :0], whole[1, :, 1:]]
    batch = received(
        {"padded": sent[0], "text": ["x", "y"], "empty": sent[1], "rows": sent[2:]}, device
    )
    moved = batch.to(device or "cpu")
    for each, expected_dtype in (
        (batch, getattr(torch, dtype) if device else whole.dtype),
        (moved, getattr(torch, dtype)),
    ):
        assert each["text"] == ["x", "y"]
        for got, expected in zip([each["padded"], each["empty"], *each["rows"]], sent, strict=True):
            assert (got.dtype, got.shape) == (expected_dtype, expected.shape)
            assert got.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros(2, np.complex64), "`odd` holds complex64.*one of: bool"),
        ([np.zeros(1, np.int8), np.zeros(1, np.int16)], "int16 and int8"),
        (np.zeros(()), "0 axes"),
    ],
)
def test_a_value_that_cannot_be_sent_is_named_in_the_error(value, message):
    with pytest.raises(DataError, match=message):
        received({"odd": value})


@pytest.mark.parametrize("names", [("mel", "y"), ("x", "y")])
@pytest.mark.parametrize(
    "transform",
    [
        lambda batch: batch,
        lambda batch: batch.to("cpu"),
        lambda batch: pickle.loads(pickle.dumps(batch)),
        lambda batch: Batch({name: value + 0 for name, value in batch.items()}),
    ],
    ids=["as is", "moved", "pickled", "rebuilt"],
)
def test_the_order_decides_the_tuple(names, transform):
    values = dict(zip(names, np.arange(4).reshape(2, 2), strict=True))
    batch = received(values, order=(names[1], "", True, "absent", names[0], False))
    y, nothing, yes, absent, x, no = transform(batch).as_tuple()
    assert (x.tolist(), y.tolist()) == ([0, 1], [2, 3])
    assert nothing is absent is None
    assert yes is True
    assert no is False
    assert [v.tolist() for v in transform(received(values)).as_tuple()] == [[0, 1], [2, 3]]
