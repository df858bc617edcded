"""A client and a relay that know only what docs/design/protocol.md says."""

import contextlib
import json
import socket
import threading
import time

import msgpack
import zmq

from tests.support.processes import PATIENCE, feeder


class RawClient:
    """A client that sends and receives plain msgpack maps, without using Feeder's code."""

    def __init__(self, address, **options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger = 0
        self.socket.rcvtimeo = PATIENCE * 1000
        for name, value in options.items():
            setattr(self.socket, name, value)
        self.socket.connect(address)
        self._id = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, type, *frames, **keys):
        self._id += 1
        header = {"version": 1, "type": type, "id": self._id} | keys
        self.socket.send_multipart([msgpack.packb(header), *frames])

    def receive(self):
        header, *frames = self.socket.recv_multipart()
        return msgpack.unpackb(header) | {"frames": frames}

    def ask(self, type, *frames, **keys):
        self.send(type, *frames, **keys)
        return self.receive()

    def epoch(self, stream="train", **changes):
        """Opens a stream, and returns the address of its first epoch with the given changes."""
        opened = self.ask("open", stream=stream)
        return {key: opened[key] for key in ("edition", "seed", "layout")} | {"number": 0} | changes


def status(address):
    with RawClient(address) as client:
        return client.ask("inspect")["status"]


def status_command(address, *flags):
    result = feeder("status", address, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["daemons"]


def await_status(address, condition):
    """Asks for the status until `condition` holds. Waiting for each reply paces the loop."""
    deadline = time.monotonic() + PATIENCE
    with RawClient(address) as client:
        while not condition(found := client.ask("inspect")["status"]):
            assert time.monotonic() < deadline, found
    return found


class Relay:
    """A TCP relay whose connections can be cut, silenced or slowed."""

    def __init__(self, target, bytes_per_second=None):
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._rate = bytes_per_second
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._silent = set()
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.seen = bytearray()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.cut()
        for each in self._sockets:
            each.close()

    def cut(self):
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """Makes the open connections discard all data from now on, without ever closing."""
        self._silent.update(self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(self._target)
                except ConnectionRefusedError:
                    near.close()
                    continue
                self._sockets += near, far
                for pair in ((near, far), (far, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65_536):
                self.seen += data
                if self._rate:
                    time.sleep(len(data) / self._rate)
                if source not in self._silent:
                    sink.sendall(data)
            if source not in self._silent:
                sink.shutdown(socket.SHUT_RDWR)
