"""The array references that a format's reader may give, and the source hashes of clips."""

import json
import os
import shutil
import zlib

import numpy as np
import pytest
import soundfile

from feeder._codecs.array_refs import ArrayRef, EncodedSpan
from feeder._core.errors import DataError
from feeder._corpus import detect
from feeder._corpus.entry import ClipEntry, FrameTiming
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.parsing.files import CorpusFormat
from feeder._corpus.settings import CorpusSettings
from feeder._io.cache_files import load_arrays

VALUES = np.arange(-12, 12, dtype="<f4").reshape(2, 3, 4)
SAMPLES = np.arange(800, dtype=np.int16)


@pytest.fixture
def index_by(tmp_path, index_of, monkeypatch):
    def index_by(read, **settings):
        monkeypatch.setattr(detect, "FORMATS", [CorpusFormat("own", lambda _: True, read)])
        return index_of(tmp_path, verify=True, **settings)

    return index_by


def clips(*refs):
    return lambda _: (
        ClipEntry(file="list", line=line, id=str(line), arrays={"x": ref})
        for line, ref in enumerate(refs, 1)
    )


def test_every_way_to_store_values(tmp_path, index_by):
    def stored(name, data):
        (tmp_path / name).write_bytes(b"abc" + data)
        return str(tmp_path / name)

    text = (b"." + VALUES.tobytes()).decode("latin-1").encode()
    halves = (VALUES.view("<u4") >> 16).astype("<u2").tobytes()
    index = index_by(
        clips(
            ArrayRef(stored("plain", VALUES.tobytes()), "<f4", (2, 3, 4), 3),
            ArrayRef(stored("transposed", VALUES.T.tobytes()), "<f4", (4, 3, 2), 3).transposed(),
            ArrayRef(stored("halves", halves), "bfloat16", (2, 3, 4), 3),
            ArrayRef(
                stored("text", text), "<f4", (2, 3, 4), 1, None, EncodedSpan("latin1", 3, len(text))
            ),
            ArrayRef.inline(VALUES.astype(np.int8)),
            ArrayRef.inline(VALUES),
        )
    )
    assert (len(index), index.arrays["x"].dtype) == (6, np.float32)
    for row in range(6):
        assert index.arrays["x"].read(row).flags.aligned
        np.testing.assert_array_equal(index.arrays["x"].read(row, 1, 3), VALUES[..., 1:3])


def test_invalid_array_references_are_skipped(tmp_path, index_by):
    (file := tmp_path / "data").write_bytes(bytes(16))
    path = str(file)
    invalid = {
        "ends at offset 20, but data ends at 16": ArrayRef(path, "<f4", (4,), 4),
        "ends at offset 17": ArrayRef(path, "<f4", (4,), packed=EncodedSpan("deflate", 1, 16)),
        "is damaged": ArrayRef(path, "<f4", (4,), 12, (-4,)),
        "larger than 4 GiB": ArrayRef(path, "<f4", (1 << 40,), 0, (0,)),
        "not plain numbers": ArrayRef(path, "<c8", (2,)),
        "has 0 axes": ArrayRef(path, "<f4", ()),
        "cannot be read": ArrayRef(f"{path}.lost", "<f4", (4,)),
    }
    index = index_by(
        clips(*invalid.values(), ArrayRef(path, "<f4", (4,), 0, None, EncodedSpan("deflate", 2, 9)))
    )
    for line, (cause, skipped) in enumerate(zip(invalid, index.skipped, strict=True), 1):
        assert (skipped.line, cause in skipped.cause) == (line, True)
    with pytest.raises(DataError, match="data, at offset 2: damaged"):
        index.arrays["x"].read(0)


def test_arrays_beside_an_audio_file(tmp_path, index_by):
    soundfile.write(path := str(tmp_path / "a.wav"), SAMPLES, 8000)

    def read(source):
        source.metadata.timing["x"] = FrameTiming(4000, 50)
        source.metadata.symbols = ["a", "b"]
        yield ClipEntry(file=path, audio=path, arrays={"x": ArrayRef.inline(np.arange(8))})

    index = index_by(read, start_sample=200, stop_sample=500)
    assert (index.has_audio, index.symbols) == (True, ["a", "b"])
    np.testing.assert_array_equal(index.read(0), SAMPLES[200:500])
    assert index.arrays["x"].read(0).tolist() == [2, 3, 4]


def test_a_shard_is_unpacked_into_the_cache(tmp_path, cache, index_by):
    (shard := tmp_path / "shard").write_bytes(zlib.compress(VALUES.tobytes()))

    def read(source):
        copy = source.unpack(str(shard), [zlib.decompress(shard.read_bytes())])
        assert copy.startswith(str(cache))
        yield from clips(ArrayRef(copy, "<f4", VALUES.shape))(source)

    first, second = index_by(read), index_by(read)
    np.testing.assert_array_equal(first.arrays["x"].read(0), VALUES)
    np.testing.assert_array_equal(first.source_hashes, second.source_hashes)


def test_source_hashes_follow_the_audio_files(tmp_path, index_of):
    def hashes(folder, **settings):
        return list(map(tuple, index_of(folder, verify=True, **settings).source_hashes.tolist()))

    for speaker in ("ann", "bo"):
        (tmp_path / "old" / speaker).mkdir(parents=True)
        soundfile.write(tmp_path / "old" / speaker / "a.wav", SAMPLES, 8000)
        os.utime(tmp_path / "old" / speaker / "a.wav", (1, 1))
    ann, bo = hashes(tmp_path / "old")
    assert len({ann, bo, *hashes(tmp_path / "old", start_sample=1)}) == 4

    new = shutil.copytree(tmp_path / "old", tmp_path / "new")
    soundfile.write(new / "ann" / "a.wav", SAMPLES[::-1], 8000)
    changed, same = hashes(new)
    assert (changed != ann, same) == (True, bo)
    (new / "bo" / "a.txt").write_text("Go on.")
    assert hashes(new) == [bo]


def test_an_index_from_before_stored_arrays_opens(tmp_path, index_of):
    soundfile.write(tmp_path / "a.wav", SAMPLES, 8000)
    index = index_of(tmp_path)
    arrays = load_arrays(next(index.folder.glob("index-*")))
    old = ("format", "manifest", "passed_over", "digest", "extras", "codecs", "settled", "stamps")
    notes = json.dumps({key: index.metadata[key] for key in old})
    arrays["notes"] = np.frombuffer(notes.encode(), np.uint8)
    opened = CorpusIndex(arrays, index.folder, CorpusSettings(path=str(tmp_path)))
    assert (opened.has_audio, opened.arrays, opened.symbols) == (True, {}, None)
    np.testing.assert_array_equal(opened.read(0), SAMPLES)
    np.testing.assert_array_equal(opened.source_hashes, index.source_hashes)
