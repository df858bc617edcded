"""Files and states that a release stored must open in every later one.

Add cases, but change none.
"""

import json
import pickle

import pytest

from feeder._core.keys import client_keys
from feeder._stream.saved_lists import extend_list
from tests.support.batches import numpy_loader

STATE_1 = """
{"version": 1, "edition": {"stream": "train", "snapshot": {"corpora":
["4e80a5e56ebb0e6eda90e8e025f22c14"], "symbols": 9, "speakers": 3, "held_out": 0},
"fingerprint": {"data":
"22787fdb6a1f5e678ef91fe3", "tables": "8f916ef6f089b81bec54bfd1", "sampling":
"50a35c004e7062f082246324", "fields": "bb7bff0f80068afac0e98165"}}, "seed": 1, "epoch": 3,
"done": [[{"world_size": 2, "batch_size": 4, "batch_seconds": null}, 1], [{"world_size": 1,
"batch_size": 12, "batch_seconds": null}, 2]], "next_edition": null}
"""
STATE_2 = """
{"version": 2, "edition": {"stream": "train", "snapshot": {"corpora":
["4e80a5e56ebb0e6eda90e8e025f22c14"], "symbols": 9, "speakers": 3, "held_out": 0},
"fingerprint": {"data":
"22787fdb6a1f5e678ef91fe3", "tables": "8f916ef6f089b81bec54bfd1", "sampling":
"50a35c004e7062f082246324", "fields": "bb7bff0f80068afac0e98165"}}, "seed": 1, "epoch": 3,
"done": [[[2, 4, null], 1], [[1, 12, null], 2]], "next_edition": null}
"""
REST_1 = [
    (3, 3, [28, 15, 47, 59, 16, 58, 25, 35, 26, 5, 45, 29]),
    (3, 4, [22, 21, 43, 14, 40, 32, 48, 17, 31, 52, 24, 42]),
    (3, 5, [38, 51, 34, 11, 20, 7, 4, 46, 50, 44, 12, 19]),
]


def test_a_state_of_version_1(daemon):
    """Saved after one step on two ranks, then two steps of 12 rows on one."""
    with numpy_loader(daemon.address, batch_size=12) as loader:
        loader.load_state_dict(json.loads(STATE_1))
        assert [(b.epoch, b.step, [int(id[5:8]) for id in b.ids]) for b in loader] == REST_1


@pytest.mark.parametrize("has_refreshed", [False, True])
def test_a_state_of_version_1_becomes_one_of_version_2(daemon, has_refreshed):
    old, new = json.loads(STATE_1), json.loads(STATE_2)
    if has_refreshed:
        old["next_edition"], new["next_edition"] = old["edition"], json.dumps(old["edition"])
    for state in (old, new):
        with numpy_loader(daemon.address, batch_size=12) as loader:
            loader.load_state_dict(state)
            assert loader.state_dict() == new
            assert [(b.epoch, b.step, [int(id[5:8]) for id in b.ids]) for b in loader] == REST_1


def test_a_derived_table_of_version_1(tmp_path):
    (tmp_path / "symbols.json").write_text('{"version": 1, "list": ["<pad>", "z"]}')
    assert extend_list(tmp_path / "symbols.json", "az") == ["<pad>", "z", "a"]


def test_a_key_file_of_version_1(tmp_path):
    keys = {"public": "p" * 40, "secret": "s" * 40, "daemon": "d" * 40}
    (tmp_path / "trainer.secret").write_text(json.dumps({"version": 1} | keys))
    assert {name: getattr(client_keys(tmp_path), name) for name in keys} == keys


def test_a_batch_that_the_release_pickled():
    batch = pickle.loads(
        b"cfeeder._trainer.batch\nBatch\n((dVtext\n(lVGo.\naVNo.\nasccopy_reg\n_reconstr"
        b"uctor\n(cfeeder._trainer.batch\nOrigin\nc__builtin__\ntuple\n((lVa\naVb\naI3\nI7"
        b"\n(lI00\naI01\na(Vtext\ntttRtR."
    )
    assert (batch.ids, batch.epoch, batch.step, batch.repeated) == (["a", "b"], 3, 7, [False, True])
    assert batch.as_tuple() == (batch["text"],) == (["Go.", "No."],)
