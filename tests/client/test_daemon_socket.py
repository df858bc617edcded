"""A DaemonSocket at the moments when its connection is made and lost."""

import time

import pytest
import zmq

from feeder._client.daemon_socket import DaemonSocket
from tests.support.processes import PATIENCE, free_address

PATIENCE_MS = PATIENCE * 1000


@pytest.fixture
def client():
    with zmq.Context() as context:
        client = DaemonSocket(context, free_address(), keys=None)
        yield client
        client.close(linger_ms=0)


def accept_hello(context, client):
    """Bind a daemon's socket and wait for the client's hello. Return it and the client's id."""
    router = context.socket(zmq.ROUTER)
    router.linger = 0
    router.bind(client.address)
    hello = (router, zmq.POLLIN)
    while router not in dict(zmq.zmq_poll([hello, *client.poll_items()], PATIENCE_MS)):
        assert client.keep_alive(time.monotonic(), client_is_waiting=True)
    return router, router.recv_multipart()[0]


def test_a_socket_waits_quietly_until_it_has_connected(client):
    assert client.keep_alive(time.monotonic(), client_is_waiting=True)
    assert not client.is_starting
    assert client.deadline(client_is_waiting=True) is None
    assert not zmq.zmq_poll(client.poll_items(), 0)


def test_a_connection_that_drops_while_a_reply_is_read_leaves_it_whole(client):
    # ZeroMQ checks for a lost connection at every hundredth frame, which here is mid-message.
    reply = [b"%d" % number for number in range(300)]
    with zmq.Context() as context:
        router, client_id = accept_hello(context, client)
        with router:
            router.send_multipart([client_id, *reply])
            assert client.socket.poll(PATIENCE_MS)
    assert client.monitor.poll(PATIENCE_MS)
    assert list(map(bytes, client.receive(time.monotonic()))) == reply
    assert not client.keep_alive(time.monotonic(), client_is_waiting=True)
