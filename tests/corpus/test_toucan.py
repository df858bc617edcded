"""IMS-Toucan's two caches."""

import json

import numpy as np
import pytest
import torch

from feeder._core.errors import DataError
from tests.support.corpora import make_corpus
from tests.support.prepared import make_toucan, write_toucan

ALIGNER_ARRAYS = {"text", "codes", "speaker_embedding"}
TTS_ARRAYS = ALIGNER_ARRAYS | {"durations", "energy", "pitch"}


def assert_holds(index, stored, arrays):
    assert (index.format, list(index.ids), index.skipped) == ("toucan", list(stored), ())
    assert (set(index.arrays), index.has_audio) == (arrays, False)
    for row, clip in enumerate(stored.values()):
        assert (index.frames[row], index.sample_rates[row]) == (320 * clip["codes"].shape[1], 16000)
        assert index.extras["frames"][row] == str(clip["frames"])
        for name in arrays:
            values, expected = index.arrays[name].read(row), clip[name]
            np.testing.assert_array_equal(values, expected.T if name == "text" else expected)
            assert values.dtype == expected.dtype


def test_both_caches_are_read_even_where_the_codes_are_square(tmp_path, index_of):
    stored = make_toucan(tmp_path)
    index = index_of(tmp_path, language="deu")
    assert_holds(index, stored, TTS_ARRAYS)
    assert index.languages.name_of(0) == "deu"
    assert_holds(index_of(tmp_path / "aligner_train_cache.pt"), stored, ALIGNER_ARRAYS)
    (tmp_path / "tts_train_cache.pt").unlink()
    assert_holds(index_of(tmp_path, language="deu"), stored, ALIGNER_ARRAYS)


def test_clips_that_would_spoil_training_are_reported(tmp_path, index_of):
    stored = make_toucan(tmp_path, 7)
    clips, paths = list(stored.values()), list(stored)
    clips[1]["pitch"][:] = np.nan
    clips[2]["energy"][-1] = np.inf
    clips[3]["durations"][0] += 1
    clips[4]["frames"] -= 1
    clips[5]["pitch"] = clips[5]["pitch"][1:]
    clips[6]["durations"][:2] += -1000, 1000
    write_toucan(tmp_path, stored)
    index = index_of(tmp_path)
    assert list(index.ids) == paths[:1]
    causes = ["`pitch` holds NaN", "`energy` holds NaN", "add up to", "speech length", "values for"]
    for number, (found, cause) in enumerate(zip(index.skipped, [*causes, "negative"], strict=True)):
        assert (found.file, found.line) == (str(tmp_path / "tts_train_cache.pt"), number + 2)
        assert cause in found.cause
        assert paths[number + 1] in found.cause


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"model": torch.ones(2)}, "not a cache of IMS-Toucan"),
        (([1, 2], None, [1], ["a"]), "2 clips, 1 speaker embeddings"),
        (([1], None, [1], ["a"]), "not a pair"),
        ([torch.ones(2)], "not a clip"),
        ([[None] * 8 + ["a"]], "not a tensor"),
    ],
)
def test_other_torch_files_are_refused(tmp_path, index_of, value, cause):
    torch.save(value, tmp_path / "other.pt")
    with pytest.raises(DataError, match=cause):
        index_of(tmp_path / "other.pt")


def test_a_cut_cache_is_refused_with_the_offset(tmp_path, index_of):
    make_toucan(tmp_path, 1)
    file = tmp_path / "tts_train_cache.pt"
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(DataError, match=r"tts_train_cache\.pt: at offset 900"):
        index_of(tmp_path)


def test_a_cache_does_not_take_over_a_corpus_of_recordings(tmp_path, index_of):
    make_corpus(tmp_path, 3)
    make_toucan(tmp_path, 2)
    assert (len(index_of(tmp_path)), len(index_of(tmp_path, format="toucan"))) == (3, 2)


def test_real_caches(shared, index_of):
    folder = shared / "golden/toucan/cache"
    items = json.loads((folder.parent / "manifest.json").read_text("utf-8"))["items"]
    stored = {}
    for item, row in zip(items, torch.load(folder / "tts_train_cache.pt"), strict=True):
        text, _, codes, _, durations, energy, pitch, embedding = (each.numpy() for each in row[:8])
        stored[item["path"]] = {
            "text": text,
            "codes": codes,
            "frames": item["mel_frames"],
            "durations": durations,
            "energy": energy[:, 0],
            "pitch": pitch[:, 0],
            "speaker_embedding": embedding,
        }
    assert_holds(index_of(folder), stored, TTS_ARRAYS)
    assert_holds(index_of(folder / "aligner_train_cache.pt"), stored, ALIGNER_ARRAYS)
