"""Helpers for store tests: entries whose values follow from their keys, and a child process."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from feeder._store.store import FeatureStore

NAME = "c0ffee"


def keys_of(numbers):
    return np.array([(number % 3, number) for number in numbers], np.uint64).reshape(-1, 2)


def value_of(number, author=0):
    values = np.random.default_rng(number).random((4, 5 + number % 60), np.float32)
    values[0, 0] = author
    return values


def reopen(folder):
    return FeatureStore(Path(folder)).collection(NAME, "mel of 4 bands")


def fill(folder, numbers, author=0):
    collection = reopen(folder)
    for number, key in zip(numbers, keys_of(numbers), strict=True):
        collection.put(key, value_of(number, author))
    collection.flush()
    return collection


def assert_holds(collection, numbers):
    found = collection.find(keys_of(numbers))
    assert found.present.all()
    for index, number in enumerate(numbers):
        assert np.array_equal(found.read(index), value_of(number))


@contextmanager
def child(code, *arguments):
    """Run `code` in a process that has this module's names, and kill it when the context ends."""
    command = [sys.executable, "-uc", f"from tests.support.stores import *\n{code}"]
    with subprocess.Popen(
        [*command, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
