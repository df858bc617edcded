"""Arrays beside audio are part of a run's identity only if the run uses them."""

import numpy as np
import pytest

from feeder._corpus.formats import folder, webdataset
from feeder._corpus.index import build
from tests.corpus.files import write_clips
from tests.corpus.test_token_corpora import CODES, in_folder, in_tar
from tests.support import streams

MEL = {"mel": {"kind": "mel", "preset": "hifigan", "array": "mel"}}
ARRAY = {"codes": {"kind": "array"}}


def open_stream(corpus, fields):
    return streams.catalog(corpus, train={"fields": fields}).latest["train"]


def test_only_a_stream_that_uses_them_notices_them(tmp_path):
    write_clips(tmp_path, *(f"{name}.wav" for name in CODES))
    before = open_stream(tmp_path, MEL)
    keys, mel = before.table.keys(["audio"]), streams.fetch(before, "a.wav")["mel"]
    seen = []
    for change in (0, 1):
        for name, codes in CODES.items():
            (tmp_path / f"{name}.npy").unlink(missing_ok=True)
            np.save(tmp_path / f"{name}.npy", codes + change)
            np.save(tmp_path / f"{name}.mel.npy", np.zeros((80, codes.shape[1])))
        after, with_codes = open_stream(tmp_path, MEL), open_stream(tmp_path, ARRAY)
        assert after.stream_version == before.stream_version
        np.testing.assert_array_equal(after.table.keys(["audio"]), keys)
        np.testing.assert_array_equal(streams.fetch(after, "a.wav")["mel"], mel)
        seen.append((with_codes.stream_version.fingerprint, with_codes.table.keys(["arrays"])))
    assert seen[0][0].data != seen[1][0].data
    assert (seen[0][1] != seen[1][1]).all()


@pytest.mark.parametrize("make", [in_folder, in_tar])
def test_an_index_of_an_earlier_release_does_not_hide_them(tmp_path, monkeypatch, make):
    make(tmp_path, CODES, audio=True)
    monkeypatch.setattr("feeder._corpus.file_watcher.is_unchanged", lambda _: True)
    with monkeypatch.context() as earlier:
        earlier.setattr(build, "_REVISION", 1)
        earlier.setattr(webdataset, "_REVISION", 1)
        for reader in (folder, webdataset):
            earlier.setattr(reader, "with_arrays", lambda entry, _: entry)
        before = open_stream(tmp_path, MEL)
        assert not before.table.arrays
    after = open_stream(tmp_path, MEL)
    assert (list(after.table.arrays), after.stream_version) == (["codes"], before.stream_version)
