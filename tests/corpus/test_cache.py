"""Snapshots: what their digest covers, and when they are reused, renewed and found again."""

import hashlib
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from feeder._codecs import audio
from feeder._core.errors import DataError
from feeder._corpus import file_watcher
from feeder._corpus.index.cache import open_index, open_snapshot
from feeder._corpus.settings import CorpusSettings
from tests.corpus.files import assert_holds, encoded, noise, write, write_clips

TABLE = "id,path,speaker,language,start,mood,text\nx,a.wav,bo,en,0,calm,Go.\ny,b.wav,al,en,0,,No.\n"


@pytest.fixture
def manifest(tmp_path):
    write_clips(tmp_path / "corpus", "a.wav", "b.wav", "c.wav")
    return write(tmp_path / "corpus/list.csv", TABLE)


@pytest.fixture
def probed(monkeypatch):
    """The names of the files that are opened for indexing."""
    names, probe = [], audio.probe_audio

    def spy(path, *member):
        names.append(os.path.split(path)[1])
        return probe(path, *member)

    monkeypatch.setattr(audio, "probe_audio", spy)
    return names


@pytest.fixture
def settled(monkeypatch):
    """Treats even files that were just written as old enough to trust their times."""
    monkeypatch.setattr(file_watcher, "TICK_NS", 0)


def test_columns(manifest, index_of):
    index = index_of(manifest)
    hashes = [hashlib.blake2b(name, digest_size=8).digest() for name in (b"x", b"y")]
    for column, values, dtype in [
        (index.id_hashes, [int.from_bytes(each, "little") for each in hashes], np.uint64),
        (index.frames, [1600, 1600], np.int64),
        (index.speakers.codes, [1, 0], np.int32),
        (index.texts.data, list(b"Go.No."), np.uint8),
        (index.texts.offsets, [0, 3, 6], np.int64),
    ]:
        np.testing.assert_array_equal(column, np.array(values, dtype), strict=True)
        assert not column.flags.writeable
    assert list(index.speakers.names) == ["al", "bo"]
    assert index.path(1) == str(manifest.parent / "b.wav")


def test_the_digest_is_pinned(manifest, index_of):
    """Checkpoints hold it, so a change here stops every run from resuming."""
    assert index_of(manifest).digest == "721b71bf7a5f48f2f4404d33d1854483"


@pytest.mark.parametrize(
    ("old", "new"),
    [("x,", "z,"), ("Go.", "Go!"), ("bo", "bi"), (",en,0,c", ",de,0,c"), ("calm", "sad"),
     ("mood", "tone"), ("0,calm", "0.05,calm"), ("y,b.wav,al,en,0,,No.\n", "")],
)  # fmt: skip
def test_the_digest_covers_the_manifest(manifest, index_of, old, new):
    before = index_of(manifest).digest
    assert index_of(write(manifest, TABLE.replace(old, new))).digest != before


@pytest.mark.parametrize(("frames", "rate"), [(1601, 16000), (1600, 8000)])
def test_verifying_finds_a_file_rewritten_in_place(manifest, index_of, frames, rate):
    before = index_of(manifest)
    path = manifest.parent / "a.wav"
    status = path.stat()
    write(path, encoded(noise("new", frames), rate=rate))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert index_of(manifest).digest == before.digest
    index = index_of(manifest, verify=True)
    assert (index.digest != before.digest, index.sample_rates[0]) == (True, rate)
    assert_holds(index, noise("new", frames), "b")
    assert index_of(manifest).digest == index.digest


def test_a_copy_elsewhere_has_the_same_digest(tmp_path, manifest, index_of):
    copy = shutil.copytree(manifest.parent, tmp_path / "copy")
    table = TABLE.replace("a.wav", str(copy / "a.wav")).replace(
        "\ny", "\n\nz,lost.wav,cy,de,0,,X\ny"
    )
    index = index_of(write(copy / "other.csv", table))
    assert len(index.skipped) == 1
    assert index.digest == index_of(manifest).digest


def test_a_renewal_with_the_same_digest_keeps_its_folder_but_updates_file_details(
    manifest, index_of
):
    before = index_of(manifest)
    write(before.folder / "tokens", b"derived")
    write(manifest.parent / "a.wav", encoded(noise("a"), "FLAC"))
    index = index_of(write(manifest, "\n" + TABLE))
    assert (index.digest, index.origin(0)[1]) == (before.digest, 3)
    assert (index.folder / "tokens").read_bytes() == b"derived"
    assert_holds(index, "a", "b")
    assert (list(before.ids), before.origin(0)[1]) == (["x", "y"], 2)


def test_an_unchanged_corpus_is_not_scanned_again(manifest, index_of):
    calls = []
    index_of(manifest, progress=lambda *counts: calls.append(counts))
    assert calls == [(1, 2), (2, 2)]
    index_of(manifest, progress=lambda *counts: calls.append(counts))
    assert len(calls) == 2


def test_growth_probes_only_what_is_new_and_keeps_the_old_snapshot(
    manifest, index_of, cache, probed, settled
):
    before = index_of(manifest)
    probed.clear()
    index = index_of(write(manifest, TABLE + "z,c.wav,al,en,0,,Yes.\n"))
    assert probed == ["c.wav"]
    assert_holds(index, "a", "b", "c")
    assert_holds(open_snapshot(CorpusSettings(path=str(manifest)), cache, before.digest), "a", "b")


def test_changes_are_noticed_when_file_times_stand_still(manifest, index_of, monkeypatch):
    stamp = [0, 2**62, 2**62]
    monkeypatch.setattr(file_watcher, "_size_and_times", lambda path: list(stamp))
    index_of(manifest)
    assert index_of(write(manifest, TABLE.replace("Go.", "So."))).texts[0] == "So."
    index_of(manifest.parent, format="folder")
    write_clips(manifest.parent, "d.wav")
    assert len(index_of(manifest.parent, format="folder")) == 4


def test_audio_that_arrives_or_is_fixed_is_noticed(manifest, index_of):
    write(manifest, "a.wav\nb.wav\nnew/d.wav")
    write(manifest.parent / "b.wav", b"")
    assert_holds(index_of(manifest), "a")
    write_clips(manifest.parent, "b.wav")
    assert_holds(index_of(manifest), "a", "b")
    write_clips(manifest.parent, "new/d.wav")
    assert_holds(index_of(manifest), "a", "b", "d")
    (manifest.parent / "a.wav").unlink()
    assert_holds(index_of(manifest), "b", "d")


def test_the_cache_may_lie_inside_the_corpus(tmp_path, probed):
    write_clips(tmp_path, "a.wav")
    for _ in range(2):
        open_index(CorpusSettings(path=str(tmp_path)), tmp_path / "cache", workers=1)
    assert probed == ["a.wav"]


def test_only_the_corpus_settings_key_the_cache(manifest, index_of, cache):
    class Wider(CorpusSettings, frozen=True, kw_only=True):
        weight: float = 1.0

    digest = index_of(manifest).digest
    assert open_snapshot(Wider(path=str(manifest), weight=2), cache, digest).digest == digest
    assert open_snapshot(Wider(path=str(manifest), speaker="bo"), cache, digest) is None


def test_a_digest_is_never_a_path(manifest, index_of, cache):
    index = index_of(manifest)
    settings = CorpusSettings(path=str(manifest))
    for digest in ("", "*", "lock", "\0", f"./{index.digest}", str(index.folder), "0" * 32):
        assert open_snapshot(settings, cache, digest) is None


@pytest.mark.parametrize("pattern", ["*.arrays", "current"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"\xff"],
    ids=["emptied", "cut", "altered"],
)
def test_a_damaged_cache_is_rebuilt(manifest, index_of, cache, probed, pattern, damage):
    digest = index_of(manifest).digest
    (path,) = cache.rglob(pattern)
    write(path, damage(path.read_bytes()))
    assert index_of(manifest).digest == index_of(manifest).digest == digest
    assert sorted(probed) == ["a.wav", "a.wav", "b.wav", "b.wav"]


def test_an_unusable_cache_folder_is_named(manifest):
    with pytest.raises(DataError, match=r"Cannot write .*list\.csv.*writable folder"):
        open_index(CorpusSettings(path=str(manifest)), manifest / "cache", workers=1)


OPENER = """
import os, sys
from pathlib import Path
from feeder._corpus.index.cache import open_index
from feeder._corpus.settings import CorpusSettings

def progress(done, total):
    if sys.argv[3] == "die":
        os._exit(9)
    print("built" * (done == total))

print(flush=True)
sys.stdin.read()
settings = CorpusSettings(path=sys.argv[1])
print(open_index(settings, Path(sys.argv[2]), workers=2, progress=progress).digest)
"""


def open_at_once(manifest, cache, *modes):
    """Open the index in several processes at the same moment, and return the words they print."""
    commands = [[sys.executable, "-c", OPENER, manifest, cache, mode] for mode in modes]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **pipes) for command in commands]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    words = []
    for process in processes:
        with process:
            words += process.stdout.read().split()
    return words


def test_of_eight_processes_one_builds_even_after_a_builder_died(manifest, index_of, cache):
    assert open_at_once(manifest, cache, "die") == []
    words = open_at_once(manifest, cache, *["live"] * 8)
    assert sorted(words) == sorted(["built", *[index_of(manifest).digest] * 8])
