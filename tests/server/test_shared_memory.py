"""Sending batches through shared memory, and falling back to the socket."""

import mmap
import os
import socket
import struct
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from feeder._client import session, shared_memory
from feeder._client.devices import BufferPool
from feeder._server.arena import Arena
from feeder._server.shared_memory import SharedMemory
from feeder._server.worker_threads import encode_in_block
from feeder._stream.stream import BuiltBatch
from tests.support.batches import numpy_loader, run, summary, unbroken
from tests.support.corpora import STREAMS, write_config
from tests.support.processes import PATIENCE, Process, patched_daemon
from tests.support.wire import RawClient, Relay, await_status, status

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
LARGE = {"stream": "vits", "batch_size": 30}


@pytest.fixture(scope="module")
def small(tmp_path_factory, corpus):
    """A daemon whose arena is overwritten every few batches.

    While a file named `full` exists, the system refuses it more pages. While `stranger` exists, all
    trainers seem to belong to another user.
    """
    folder = tmp_path_factory.mktemp("small")
    config = write_config(folder, corpus, server={"queue_mb": 16}, **STREAMS)
    patch = f"""
os.chdir({str(folder)!r})
fallocate, geteuid = os.posix_fallocate, os.geteuid
def refuse(*arguments):
    if os.path.exists("full"):
        raise OSError(28, "No space left on device")
    fallocate(*arguments)
os.posix_fallocate = refuse
os.geteuid = lambda: geteuid() + os.path.exists("stranger")
"""
    (folder / "full").touch()
    with patched_daemon(config, patch) as served:
        served.folder = folder
        served.while_full = unbroken(served.address, **LARGE), status(served.address)
        (folder / "full").unlink()
        yield served


@pytest.fixture(scope="module")
def expected(daemon):
    return unbroken(daemon.address, epochs=4, **LARGE)


def connect_to_offer(offer):
    """Opens a lease connection. Returns it, and the descriptors that came over it."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(PATIENCE)
    connection.connect(f"\0feeder-{offer['socket']}")
    try:
        connection.send(offer["ticket"])
        return connection, socket.recv_fds(connection, 1, 1)[1]
    except ConnectionError:
        return connection, []


@contextmanager
def raw_shared_memory_client(address):
    """A client that follows only docs/design/protocol.md, its lease connection, and the memory."""
    with RawClient(address) as client:
        connection, (file,) = connect_to_offer(client.ask("hello", borrow=True)["offer"])
        with connection, os.fdopen(file, "rb") as memory:
            connection.send(struct.pack("<Q", 0))
            yield client, connection, memory


def mappings(pid="self"):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:feeder")


def transports(address):
    return {trainer["transport"] for trainer in status(address)["trainers"]}


def test_batches_are_leased_and_outlive_their_blocks(small, expected):
    before, mapped = status(small.address), mappings()
    with numpy_loader(small.address, **LARGE) as loader:
        batches = [batch for _ in range(4) for batch in loader]
        assert transports(small.address) == {"memory"}
        assert mappings() == mapped + 1
    assert mappings() == mapped
    assert list(map(summary, batches)) == expected
    assert all(array.flags.writeable for array in batches[-1].values())
    assert status(small.address)["batches_lent"] >= before["batches_lent"] + len(expected)


def test_a_python_without_memfd_create_shares_memory_too(config, expected, monkeypatch):
    """conda's Pythons lack that function and the names of the seals."""
    patch = """
import fcntl
for module in os, fcntl:
    for name in [name for name in dir(module) if "SEAL" in name or "memfd" in name]:
        delattr(module, name)
"""
    for name in ("F_GET_SEALS", "F_SEAL_SHRINK"):
        monkeypatch.delattr(f"fcntl.{name}", raising=False)
    with patched_daemon(config, patch) as served:
        assert unbroken(served.address, epochs=4, **LARGE) == expected
        assert status(served.address)["batches_lent"] > 0


def test_trainers_on_both_transports_share_one_build(daemon, request):
    def built():
        return sum(stream["batches_built"] for stream in status(daemon.address)["streams"])

    first = unbroken(daemon.address, seed=4321, epochs=2)[:15]
    before = await_status(daemon.address, lambda status: not status["workers_busy"]), built()
    assert unbroken(daemon.address, seed=4321) == first
    leased = status(daemon.address)["batches_lent"]
    request.getfixturevalue("by_socket")
    assert unbroken(daemon.address, seed=4321) == first
    assert built() == before[1]
    assert status(daemon.address)["batches_lent"] == leased > before[0]["batches_lent"]


def test_where_the_system_refuses_pages_batches_go_by_the_socket(small, expected):
    batches, found = small.while_full
    assert batches == expected[:2]
    assert found["batches_lent"] == 0
    assert len(small.expect("Shared memory ran out at 0 MB")) == 1


@pytest.mark.parametrize("obstacle", ["another host", "another user's daemon", "no address space"])
def test_a_trainer_that_cannot_map_the_memory_uses_the_socket(
    small, expected, monkeypatch, obstacle
):
    def refuse(*_, **__):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(
        *{
            "another host": (
                shared_memory,
                "socket_address",
                lambda name: f"\0feeder-{name}-absent",
            ),
            "another user's daemon": (os, "geteuid", lambda: os.getuid() + 1),
            "no address space": (mmap, "mmap", refuse),
        }[obstacle]
    )
    with numpy_loader(small.address, **LARGE) as loader:
        assert run(loader) == expected[:2]
        assert transports(small.address) == {"socket"}


def test_only_the_daemons_user_with_an_unused_token_gets_the_memory(small):
    def gets_memory(offer):
        connection, files = connect_to_offer(offer)
        connection.close()
        return bool([os.close(file) for file in files])

    with RawClient(small.address) as client:
        assert client.ask("hello")["offer"] is None
        offer = client.ask("hello", borrow=True)["offer"]
    assert not gets_memory(offer | {"ticket": bytes(16)})
    (small.folder / "stranger").touch()
    try:
        assert not gets_memory(offer)
    finally:
        (small.folder / "stranger").unlink()
    assert gets_memory(offer)
    assert not gets_memory(offer)


def test_a_trainer_can_neither_write_nor_resize_the_memory(small):
    with raw_shared_memory_client(small.address) as (_, _, memory):
        file = memory.fileno()
        assert os.fstat(file).st_mode & 0o777 == 0
        for change in (
            lambda: os.write(file, b"x"),
            lambda: os.ftruncate(file, 0),
            lambda: mmap.mmap(file, 0),
        ):
            with pytest.raises(OSError, match=r"Bad file|Invalid|denied"):
                change()


def test_a_stalled_readers_blocks_are_not_reused_until_it_ends(small, expected):
    with raw_shared_memory_client(small.address) as (client, _, file):
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        epoch = client.epoch("vits", layout={"world_size": 1, "batch_size": 30}, seed=9)
        before = status(small.address)["batches_sent"]
        for number in range(100):
            client.send("want", epoch=epoch | {"number": number}, step=0, rank=0)
        reply = client.receive()
        assert reply["frames"] == []
        leased = [memory[start : start + size] for start, size in reply["loan"]["places"]]
        assert unbroken(small.address, epochs=4, **LARGE) == expected
        assert leased == [memory[start : start + size] for start, size in reply["loan"]["places"]]
        assert status(small.address)["batches_sent"] < before + len(expected) + 12
        memory.close()
        client.send("goodbye")
    before = await_status(small.address, lambda status: status["queue_reserved_bytes"] == 0)
    assert unbroken(small.address, epochs=4, **LARGE) == expected
    assert status(small.address)["batches_lent"] >= before["batches_lent"] + len(expected)


def test_a_copy_made_after_the_lease_has_ended_is_dropped(small, expected, monkeypatch):
    unpack, torn = session._unpack, []

    def unpack_too_late(*arguments):
        *others, built, frames = arguments
        if built.lease and not torn:
            torn.append(built.ids)
            for each in shared_memory._all_clients:
                if each._memory is not None and each._memory.obj is frames[0].obj:
                    each._lease_connection.shutdown(socket.SHUT_RDWR)
            frames = [bytes(len(frame)) for frame in frames]
        return unpack(*others, built, frames)

    monkeypatch.setattr(session, "_unpack", unpack_too_late)
    assert unbroken(small.address, epochs=4, **LARGE) == expected
    assert torn


def test_a_killed_trainers_forked_child_holds_nothing(small):
    script = f"""
import os, sys, threading, feeder
from feeder._client.shared_memory import SharedMemoryClient
loader = feeder.Loader({small.address!r}, output="numpy", seed=8, prefetch=2)
list(loader)
held = threading.Event()
SharedMemoryClient.release = lambda *_: held.set() or True
next(iter(loader))
held.wait()
if not os.fork():
    print("child", os.getpid(), flush=True)
sys.stdin.read()
os._exit(0)
"""
    with Process([sys.executable, "-c", script], stdin=-1) as trainer, trainer.popen.stdin:
        (child,) = trainer.expect(r"child (\d+)")
        assert (mappings(trainer.pid), mappings(child)) == (1, 0)
        assert status(small.address)["queue_reserved_bytes"]
        trainer.kill()
        await_status(small.address, lambda status: status["queue_reserved_bytes"] == 0)


def test_outside_arrays_move_into_the_block_where_there_is_room():
    shared = SharedMemory(4096)
    arena = Arena(4096, shared)
    first, block = arena.allocate(64), arena.allocate(512)
    allocator = block.allocator()
    in_block = allocator((2, 4), np.dtype(np.int32))
    in_block[:] = 7
    rows = [np.arange(3, dtype=np.int8), np.arange(2, dtype=np.int8)]
    values = {"in_block": in_block, "large": np.ones((2, 99)), "small": np.ones(2), "rows": rows}
    encoded = encode_in_block(
        BuiltBatch(["a", "b"], values, np.array([True, False])), block, allocator
    )
    assert encoded.spans[:2] == [(len(first.memory), 32), None]
    leased = [bytes(shared.view[start:][:size]) for start, size in filter(None, encoded.spans)]
    assert leased == [in_block.tobytes(), np.ones(2).tobytes(), b"\0\1\2\0\1", b"\1\0"]
    shared.close()


@pytest.mark.parametrize(
    ("take", "is_copied"),
    [
        (lambda array: array.reshape(-1), False),
        (lambda array: array[1:], False),
        (lambda array: array.T, True),
        (lambda array: array[:, :0], False),
        (lambda array: array.view(">i4"), True),
    ],
)
def test_a_view_of_the_block_is_copied_unless_it_has_a_frames_layout(take, is_copied):
    block = Arena(4096).allocate(512)
    allocator = block.allocator()
    array = allocator((2, 4), np.dtype(np.int32))
    array.flat = range(8)
    frame = block.view(allocator.place(take(array)))
    assert frame.tobytes() == take(array).astype("<i4").tobytes()
    assert (frame.size > 0 and not np.shares_memory(frame, array)) == is_copied


def test_a_trainers_buffer_is_reused_only_when_its_last_view_is_gone():
    buffers = BufferPool()

    def receive(value):
        return buffers.ensure_writable([np.frombuffer(bytes([value]) * 2**21, np.int16)])[0]

    view = receive(1)[:4]
    address, second = view.ctypes.data, receive(2)
    assert (view.tobytes(), second[:4].tobytes()) == (b"\1" * 8, b"\2" * 8)
    del view
    assert receive(3).ctypes.data == address


def test_the_blocks_of_failed_builds_are_freed_without_a_garbage_collection(tmp_path, corpus):
    config = write_config(tmp_path, corpus, server={"queue_mb": 16}, **STREAMS)
    patch = """
import gc
gc.disable()
build, errors = BatchBuilder.build, [SystemExit, *[ValueError] * 7]
def fail_at_first(*arguments):
    if errors:
        raise errors.pop()
    return build(*arguments)
BatchBuilder.build = fail_at_first
"""
    with (
        patched_daemon(config, patch) as served,
        raw_shared_memory_client(served.address) as (client, _, _),
    ):
        epoch = client.epoch("vits", layout={"world_size": 1, "batch_size": 30})
        *failed, reply = (client.ask("want", epoch=epoch, step=0, rank=0) for _ in range(9))
    assert {reply["type"] for reply in failed} == {"refusal"}
    assert reply["loan"]


def test_reconnecting_leaves_no_descriptor_or_mapping_behind(small, expected):
    def held():
        files = [os.path.realpath(file) for file in Path("/proc/self/fd").iterdir()]
        names = Path("/proc/net/unix").read_text().count(f"@feeder-{name}")
        return mappings(), sum("memfd:feeder" in file for file in files), names

    with RawClient(small.address) as client:
        name = client.ask("hello", borrow=True)["offer"]["socket"]
    before = held()
    with Relay(small.address) as relay, numpy_loader(relay.address, **LARGE) as loader:
        for _ in range(4):
            loader.set_epoch(0)
            relay.cut()
            assert run(loader, 4) == expected
    await_status(small.address, lambda s: held() == before and not s["queue_reserved_bytes"])
