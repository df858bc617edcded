"""Names that users' configs and other programs hold. Add to these lists; change nothing."""

import pkgutil
import re
from contextlib import contextmanager
from pathlib import Path

import msgpack
import pytest
import zmq

import feeder
from tests.released import cases, corpora
from tests.released.observe import serve, write_config

# Copies of built-in recipes name these, and fingerprints and store keys hold them as text.
FUNCTIONS = [
    "feeder.recipes._glow_tts:pitch",
    "feeder.recipes._glow_tts:upper",
    "feeder.recipes._matcha:cleaned_text",
    "feeder.recipes._matcha:number_speakers",
    "feeder.recipes._pwgan:npy_name",
    "feeder.recipes._pwgan:opening",
    "feeder.recipes._singing:add_filler",
    "feeder.recipes._singing:add_filler_and_rows",
    "feeder.recipes._singing:symbols",
    "feeder.recipes._singing_conversion:centre",
    "feeder.recipes._singing_conversion:choose",
    "feeder.recipes._singing_conversion:mel",
    "feeder.recipes._singing_conversion:mix",
    "feeder.recipes._sovits_s1:rename_lengths",
    "feeder.recipes._sovits:first_third",
    "feeder.recipes._sovits:phones",
    "feeder.recipes._sovits:slice_clip",
    "feeder.recipes._tacotron:add_empty_mel",
    "feeder.recipes._tacotron:filtered",
    "feeder.recipes._tacotron:upper",
    "feeder.recipes._toucan:check",
    "feeder.recipes._toucan:frames",
    "feeder.recipes._toucan:trim",
    "feeder.recipes._vocoder:mel_from_file",
]
SYMBOL_TABLE = "feeder.recipes._tacotron:SYMBOLS"

# Each message's tag, and its keys besides `type`, `version` and `id`.
REQUESTS = {
    "hello": "borrow",
    "open": "stream edition",
    "refresh": "edition seed epoch world_size rank trainer",
    "measure": "epoch",
    "want": "epoch step rank report",
    "fetch": "edition ids",
    "infer": "edition items",
    "cancel": "",
    "goodbye": "",
    "inspect": "",
}
REPLIES = {
    "welcome": "replicas offer",
    "opened": "edition seed layout info",
    "measured": "steps too_long largest",
    "built": "ids fields strings seconds ragged order loan",
    "inspected": "status",
    "refusal": "kind message",
}
STATUS = (
    "uptime_seconds workers workers_busy worker_load stage_seconds queue_capacity_bytes "
    "queue_reserved_bytes queue_kept_bytes batches_sent streams trainers bad_clips batches_lent"
)
STATUS_LISTS = {
    "streams": "name clips left_out hours batches_built",
    "trainers": "name stream rank world_size epoch step batches_per_second waiting cause verdict "
    "silent_seconds transport",
    "bad_clips": "stream id cause",
}


@pytest.mark.parametrize("path", FUNCTIONS)
def test_a_function_path_resolves(path):
    assert callable(pkgutil.resolve_name(path))


def test_the_symbol_table_resolves():
    assert list(pkgutil.resolve_name(SYMBOL_TABLE)) == corpora.TACOTRON_SYMBOLS


def test_every_path_that_a_recipe_names_is_listed():
    texts = (
        file.read_text("utf-8") for file in Path(feeder.__file__).parent.glob("recipes/*.toml")
    )
    assert set(re.findall(r"feeder\.[\w.]+:\w+", "".join(texts))) == {*FUNCTIONS, SYMBOL_TABLE}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """A daemon with one unreadable clip."""
    root = tmp_path_factory.mktemp("wire")
    corpora.recordings(root / "short", 4, 2000, 3000)
    streams = {"train": cases.stream({"wav": cases.WAV, "tokens": cases.TOKENS})}
    with serve(root, write_config(root, "wire", streams)) as address:
        (root / "short" / "00.wav").unlink()
        yield address


@contextmanager
def connect(address):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 120_000
        socket.connect(address)
        yield socket


def send(socket, tag, keys):
    socket.send(msgpack.packb({"type": tag, "version": 1, "id": 1} | keys))


def ask(socket, tag, keys):
    send(socket, tag, keys)
    return msgpack.unpackb(socket.recv_multipart()[0])


@pytest.fixture(scope="module")
def requests(address):
    """Requests that use every key, also in the maps that they hold."""
    with connect(address) as socket:
        edition = ask(socket, "open", {"stream": "train"})["edition"]
    layout = {"world_size": 1, "batch_size": 4, "batch_seconds": None}
    epoch = {"edition": edition, "seed": 0, "number": 0, "layout": layout, "earlier": []}
    report = {"trainer": "t", "batches_per_second": 1.0, "waiting": 0.0, "cause": None}
    values = {
        "borrow": True,
        "stream": "train",
        "edition": edition,
        "seed": 0,
        "epoch": epoch,
        "world_size": 1,
        "rank": 0,
        "trainer": "t",
        "step": 0,
        "report": report,
        "ids": ["01.wav"],
        "items": [{"id": "a", "text": "E", "speaker": None, "audio": None}],
    }
    requests = {tag: {key: values[key] for key in keys.split()} for tag, keys in REQUESTS.items()}
    requests["refresh"]["epoch"] = 0
    return requests


def with_one_wrong_value(value):
    """For each key at any depth: its name, and a copy in which its value has a wrong type."""
    if isinstance(value, list) and value:
        yield from ((name, [wrong]) for name, wrong in with_one_wrong_value(value[0]))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key, value | {key: msgpack.ExtType(1, b"")}
            yield from ((name, value | {key: wrong}) for name, wrong in with_one_wrong_value(item))


@pytest.mark.parametrize("tag", [tag for tag, keys in REQUESTS.items() if keys])
def test_the_daemon_knows_each_key_of_a_request(tag, address, requests):
    """It ignores unknown keys, so it can refuse a value only if it knows the key."""
    with connect(address) as socket:
        for name, request in with_one_wrong_value(requests[tag]):
            reply = ask(socket, tag, request)
            assert reply["type"] == "refusal", name
            assert f".{name}`" in reply["message"]


@pytest.mark.parametrize("tag", ["cancel", "goodbye"])
def test_a_request_without_a_reply_is_not_refused(tag, address):
    with connect(address) as socket:
        send(socket, tag, {})
        assert ask(socket, "hello", {})["type"] == "welcome"


def test_each_reply_has_its_tag_and_keys(address, requests):
    tags = {
        "hello": "welcome",
        "open": "opened",
        "measure": "measured",
        "want": "built",
        "fetch": "built",
        "infer": "built",
        "inspect": "inspected",
        "unknown": "refusal",
    }
    with connect(address) as socket:
        replies = {tag: ask(socket, tag, requests.get(tag, {})) for tag in tags}
    for tag, reply in replies.items():
        assert reply["type"] == tags[tag], reply
        assert reply.keys() >= {"version", "id", *REPLIES[reply["type"]].split()}
    status = replies["inspect"]["status"]
    assert status.keys() >= set(STATUS.split())
    for name, keys in STATUS_LISTS.items():
        assert status[name][0].keys() >= set(keys.split())
    if offer := replies["hello"]["offer"]:  # Only a daemon on Linux makes one.
        assert offer.keys() >= {"socket", "ticket"}
