"""The byte sources, and that corpus data is read only through them."""

import json
import os
import pickle
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from feeder._io import source as source_module
from feeder._io.source import BadDataError, MemorySource, open_file, open_source, stat_file
from tests.corpus.files import assert_holds, chirp, encoded, noise, write

DATA = bytes(range(200))


@pytest.fixture(params=["file", "file slice", "memory", "memory slice"])
def source(request, tmp_path):
    """Each kind of source, holding `DATA`."""
    is_slice = "slice" in request.param
    data = b"before" + DATA + b"after" if is_slice else DATA
    in_file = "file" in request.param
    whole = open_source(str(write(tmp_path / "a", data))) if in_file else MemorySource(data)
    with closing(whole):
        yield whole.slice(len(b"before"), len(DATA)) if is_slice else whole


def test_ranges_stop_at_the_end(source):
    assert source.size == len(DATA)
    for offset, count in [(0, 10), (3, 4), (5, 20), (190, 50), (200, 1), (300, 1), (0, 999)]:
        assert source.read(offset, count) == DATA[offset : offset + count]


def test_an_array_is_filled_completely_or_the_data_is_bad(source):
    array = np.empty(4, np.int16)
    source.read_into(array, 191)
    assert array.tobytes() == DATA[191:199]
    with pytest.raises(BadDataError, match="truncated"):
        source.read_into(array, 193)


def test_the_local_path_holds_exactly_the_bytes(source):
    with source.local_path() as path:
        assert Path(path).read_bytes() == DATA


def test_a_whole_file_is_not_copied_and_its_stamp_follows_changes(tmp_path):
    path = write(tmp_path / "a", DATA)
    with closing(open_source(str(path))) as source:
        with source.slice(0, len(DATA)).local_path() as local:
            assert local == str(path)
        os.utime(write(path, b"new"), ns=(1, 2 * 10**9))
        assert source.stamp() == stat_file(path).stamp == (3, 2 * 10**9)


@pytest.mark.parametrize("function", [open_source, open_file, stat_file])
def test_a_missing_file_is_a_failed_read_and_not_bad_data(tmp_path, function):
    with pytest.raises(FileNotFoundError):
        function(str(tmp_path / "missing"))


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with closing(open_source(str(pipe))) as source:
        assert not source.is_regular
    with pytest.raises(BadDataError, match="a pipe"):
        open_file(pipe, regular_only=True)


def test_audio_can_come_from_a_source_that_is_not_the_file(tmp_path, index_of, monkeypatch):
    """The files on disk are empty, so a native decoder that opened one would fail too."""
    contents = {
        "a.wav": encoded(noise("a")),
        "b.flac": encoded(noise("b"), "FLAC"),
        "c.aiff": encoded(noise("c"), "AIFF"),
    }
    for name in contents:
        write(tmp_path / name, b"")
    monkeypatch.setattr(
        source_module, "FileSource", lambda path: MemorySource(contents[Path(path).name])
    )
    index = index_of(tmp_path)
    assert_holds(index, "a", "b", "c")
    np.testing.assert_array_equal(index.read(1, 5, 900), noise("b")[5:900])


RECORD_OPENS = """
import json, os, sys
from pathlib import Path

from feeder._codecs.array_refs import read_values
from feeder._codecs.pickles import load_pickle
from feeder._corpus.index.cache import open_index
from feeder._corpus.settings import CorpusSettings

root, cache = map(Path, sys.argv[1:])
openers = {}

def record(event, arguments):
    if event == "open" and not isinstance(arguments[0], int):
        path, frame = Path(os.fsdecode(arguments[0])), sys._getframe()
        if root in path.parents:
            while not frame.f_globals["__name__"].startswith("feeder."):
                frame = frame.f_back
            openers.setdefault(path.name, set()).add(frame.f_globals["__name__"])

sys.addaudithook(record)
for folder in ("audio", "arrays"):
    index = open_index(CorpusSettings(path=str(root / folder)), cache, workers=2)
    assert not index.skipped
    index.source_hashes
    for row in range(len(index)):
        for reader in index.arrays.values() or [index]:
            reader.read(row, 1, 3)
read_values(load_pickle(root / "f.pickle"))
print(json.dumps({name: sorted(modules) for name, modules in openers.items()}))
"""


def test_only_the_byte_source_opens_audio_and_arrays(tmp_path, cache):
    write(tmp_path / "audio/a.wav", encoded(noise("a")))
    write(tmp_path / "audio/b.flac", encoded(noise("b"), "FLAC"))
    write(tmp_path / "audio/c.mp3", encoded(chirp(0.5), "MP3"))
    (tmp_path / "arrays").mkdir()
    mel = np.ones((80, 9), np.float32)
    np.savez(tmp_path / "arrays/d.npz", mel=mel)
    np.savez_compressed(tmp_path / "arrays/e.npz", mel=mel)
    write(tmp_path / "f.pickle", pickle.dumps(mel))

    output = subprocess.check_output([sys.executable, "-c", RECORD_OPENS, tmp_path, cache])
    names = ["a.wav", "b.flac", "c.mp3", "d.npz", "e.npz", "f.pickle"]
    assert json.loads(output) == {name: ["feeder._io.source"] for name in names}
