"""Clips that become unreadable after indexing, and their substitutes."""

import shutil

import numpy as np
import pytest

from feeder import DataError
from feeder._core.stopwatch import Stopwatch
from tests.support.corpora import clip_id, make_corpus
from tests.support.streams import epoch, fetch, ids, jobs, stream


@pytest.fixture
def manifest(tmp_path):
    return make_corpus(tmp_path, 40)


@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_similar_clip_is_substituted_and_no_other_row_changes(manifest, caplog, damage):
    built = stream(manifest)
    intact, path = epoch(built), manifest.parent / clip_id(7)
    original, content = fetch(built, clip_id(7)), path.read_bytes()
    path.unlink() if damage == "missing" else path.write_bytes(content[:999])

    damaged = epoch(built)
    assert [batch.ids for batch in epoch(built)] == [batch.ids for batch in damaged]
    assert sum(batch.repeated.sum() for batch in damaged) == 1
    for before, after in zip(intact, damaged, strict=True):
        assert after.repeated.tolist() == [id == clip_id(7) for id in before.ids]
        for name, array in before.values.items():
            np.testing.assert_array_equal(
                after.values[name][~after.repeated], array[~after.repeated]
            )
        for row in np.flatnonzero(after.repeated):
            substitute, length = fetch(built, after.ids[row]), after.values["mel_lengths"][row]
            np.testing.assert_array_equal(
                after.values["mel"][row, :, :length], substitute["mel"][0]
            )
            assert length <= original["mel_lengths"][0]
            assert after.values["speaker"][row] == original["speaker"][0]
    assert len(caplog.records) == 1
    assert clip_id(7) in caplog.text

    path.write_bytes(content)
    assert [batch.ids for batch in epoch(built)] == [batch.ids for batch in intact]
    assert built.unreadable_clips.causes() == {}


def test_the_shortest_clip_gets_the_next_shortest(manifest):
    built = stream(manifest, batch_size=1)
    shortest, second = (ids(built)[clip] for clip in np.argsort(built.seconds)[:2])
    (manifest.parent / shortest).unlink()
    assert [batch.ids for batch in epoch(built) if batch.repeated.any()] == [[second]]


def test_a_read_that_fails_once_is_tried_again(manifest, monkeypatch):
    built = stream(manifest)
    index = built.table.corpora[0].index
    read, failures = index.read, [DataError("stale file handle")]

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return read(*arguments)

    monkeypatch.setattr(index, "locator", None)  # no read is batched
    monkeypatch.setattr(index, "read", flaky)
    assert not jobs(built)[0].build(Stopwatch()).repeated.any()
    assert not failures


def test_a_setting_makes_it_fatal_and_fetch_never_substitutes(manifest):
    strict, lenient = stream(manifest, unreadable="raise"), stream(manifest)
    (manifest.parent / clip_id(7)).unlink()
    for attempt in (lambda: epoch(strict), lambda: fetch(lenient, clip_id(7))):
        with pytest.raises(DataError, match=r"clip 'wavs/007.wav'.*No such file"):
            attempt()


@pytest.mark.parametrize("share", ["all", "half", "one corpus"])
def test_a_vanished_disk_gives_no_batches(manifest, corpus, share):
    built = stream({"gone": manifest, "here": corpus} if share == "one corpus" else manifest)
    if share == "half":
        for number in range(0, 40, 2):
            (manifest.parent / clip_id(number)).unlink()
    else:
        shutil.rmtree(manifest.parent / "wavs")
    cause = "too many to substitute" if share == "half" else "disk is still mounted"
    with pytest.raises(DataError, match=cause):
        epoch(built)
