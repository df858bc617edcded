"""A cache of version 1, whose corpora are gone, must open in every later release."""

import shutil
from pathlib import Path

import pytest

from feeder._corpus.index.cache import open_snapshot
from feeder._corpus.settings import CorpusSettings
from feeder._stream.tokenizer import Tokenizer


@pytest.fixture
def cache(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "index1", tmp_path / "cache"))


def test_recordings_and_their_tokens(cache, monkeypatch):
    settings = CorpusSettings(path="/tmp/corpus/list.txt")
    index = open_snapshot(settings, cache, "c79dbde54b75ff59a9fcf649dc5e8959")
    assert list(index.ids) == ["wavs/000.wav", "wavs/001.wav", "wavs/002.wav"]
    assert list(index.texts) == ["ahbdg", "agbg", "heeff"]
    assert [index.speakers.name_of(row) for row in range(3)] == ["ann", "bob", "cy"]
    assert (index.frames.tolist(), index.sample_rates.tolist()) == ([7142, 4645, 6985], [22050] * 3)
    assert index.path(1) == "/tmp/corpus/wavs/001.wav"
    assert index.audio_info(1)[:5] == (b"<i2", 22050, 1, 4645, 44)

    monkeypatch.delattr(Tokenizer, "_tokenise")
    tokens = Tokenizer(None, cache).column(index, None)
    assert "".join(tokens.vocabulary[code] for code in tokens.of(2)) == "heeff"


def test_stored_arrays(cache):
    settings = CorpusSettings(path="/tmp/arrays")
    index = open_snapshot(settings, cache, "0010f3d088e99ba116ce65df6e443dee")
    mel = index.arrays["mel"]
    assert (list(index.ids), index.frames.tolist()) == (["c0", "c1"], [800, 1200])
    assert (mel.dtype.name, mel.inner_shape, mel.lengths.tolist()) == ("float32", (3,), [4, 6])
    assert (mel.sample_rate, mel.hop_length) == (16_000, 200)
    assert mel.describe_location(1).startswith("/tmp/arrays/c1.npz, at offset ")
