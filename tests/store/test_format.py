"""Stores that earlier releases wrote still open. Never regenerate the fixture."""

import shutil
from pathlib import Path

import numpy as np

from feeder._store.store import FeatureStore
from tests.support.stores import NAME, keys_of


def test_a_store_of_format_1_opens_and_grows(tmp_path):
    store = FeatureStore(shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "store"))
    collection = store.collection(NAME, "")
    collection.put(keys_of([4])[0], np.arange(9))
    collection.flush()

    found = collection.find(keys_of(range(6)))
    expected = {
        0: np.arange(24, dtype=np.float32).reshape(4, 6) / 8,
        1: np.arange(-20, 20, dtype=np.int16),
        2: np.array(0.25, np.float32),
        4: np.arange(9),
    }
    assert np.flatnonzero(found.present).tolist() == list(expected)
    for index, values in expected.items():
        assert found.read(index).dtype == values.dtype
        assert np.array_equal(found.read(index), values)
    assert found.failure(3) == "It cannot be aligned."
    # Saved states hold a digest of these.
    assert found.checksums[:3].tolist() == [
        0xD9F361EB00E6F922,
        0xBAC76EE2CEE09452,
        0xDBB2773A5539C080,
    ]
    assert [(usage.description, usage.entries) for usage in store.usage()] == [("example", 5)]
    assert store.users() == [Path("/project/config.toml")]
