"""A link's socket, at the moments when its connection comes and goes."""

import time

import pytest
import zmq

from feeder._client.daemon_socket import DaemonSocket
from tests.support.processes import PATIENCE, free_address

PATIENCE_MS = PATIENCE * 1000


@pytest.fixture
def link():
    with zmq.Context() as context:
        link = DaemonSocket(context, free_address(), keys=None)
        yield link
        link.close(linger_ms=0)


def greeted_router(context, link):
    """A daemon's socket at the link's address, and the name under which the link greeted it."""
    router = context.socket(zmq.ROUTER)
    router.linger = 0
    router.bind(link.address)
    while router not in dict(zmq.zmq_poll([(router, zmq.POLLIN), *link.watches()], PATIENCE_MS)):
        assert link.check(time.monotonic(), is_needed=True)
    return router, router.recv_multipart()[0]


def test_a_link_waits_quietly_until_it_has_connected(link):
    assert link.check(time.monotonic(), is_needed=True)
    assert not link.is_starting
    assert link.deadline(is_needed=True) is None
    assert not zmq.zmq_poll(link.watches(), 0)


def test_a_connection_that_drops_while_a_reply_is_read_leaves_it_whole(link):
    # ZeroMQ attends to a lost connection at every hundredth frame, so here in mid-message.
    reply = [b"%d" % number for number in range(300)]
    with zmq.Context() as context:
        router, client = greeted_router(context, link)
        with router:
            router.send_multipart([client, *reply])
            assert link.socket.poll(PATIENCE_MS)
    assert link.monitor.poll(PATIENCE_MS)
    assert list(map(bytes, link.receive(time.monotonic()))) == reply
    assert not link.check(time.monotonic(), is_needed=True)
