"""The files of GPT-SoVITS's first stage."""

import shutil

import numpy as np
import pytest
import torch

from feeder import DataError
from tests.support.prepared import make_sovits
from tests.support.sovits_s1 import PHONES_FILE, TOKENS_FILE, make_first_stage


@pytest.mark.parametrize("name", [TOKENS_FILE, "renamed.tsv", ""])
def test_clips_are_read_in_the_order_of_the_tokens_without_audio(tmp_path, index_of, name):
    stored = make_first_stage(tmp_path, [(5, 20), (9, 31), (20, 50)])
    (tmp_path / TOKENS_FILE).rename(tmp_path / (name or TOKENS_FILE))
    index = index_of(tmp_path / name, format=None if name else "sovits-semantic")
    assert (index.format, list(index.ids), index.skipped) == ("sovits-semantic", list(stored), ())
    assert (index.frames / index.sample_rates).tolist() == [0.8, 1.24, 2]
    for row, clip in enumerate(stored.values()):
        assert index.texts[row].split(" ") == clip["phones"]
        np.testing.assert_array_equal(index.arrays["semantic"].read(row), clip["tokens"])
        np.testing.assert_array_equal(index.arrays["bert"].read(row), clip["bert"])


def test_the_folder_still_stands_for_the_second_stage(tmp_path, index_of):
    make_sovits(tmp_path / "both", 2)
    before = index_of(tmp_path / "both").digest
    make_first_stage(tmp_path / "first", [(5, 20), (9, 31)])
    shutil.copy(tmp_path / "first" / TOKENS_FILE, tmp_path / "both")
    shutil.move(tmp_path / "first/3-bert", tmp_path / "both")
    index = index_of(tmp_path / "both")
    assert (index.format, index.digest) == ("sovits", before)


def test_bert_features_that_come_later_are_noticed(tmp_path, index_of):
    stored = make_first_stage(tmp_path / "voice", [(5, 20), (9, 31)])
    (tmp_path / "voice/3-bert").rename(tmp_path / "aside")
    assert not index_of(tmp_path / "voice" / TOKENS_FILE).arrays["bert"].read(1).any()
    (tmp_path / "aside").rename(tmp_path / "voice/3-bert")
    found = index_of(tmp_path / "voice" / TOKENS_FILE).arrays["bert"].read(1)
    np.testing.assert_array_equal(found, stored["clip 98.wav"]["bert"])


def test_what_is_left_out_is_reported(tmp_path, index_of):
    make_first_stage(tmp_path, [])
    second = " ".join(["7"] * 25)
    tokens = dict.fromkeys("abcdefghijklmn", second)
    tokens |= {"b": "1 x 3", "c": "1 1024", "d": "", "e": "1\t2", "o": "-1"}
    phones = dict.fromkeys("abcdefghijklmnop", "B K N")
    phones |= {"f": "B K", "g": " ".join("B" * 26), "h": " ".join("B" * 25), "i": "", "j": "B\t"}
    del phones["k"]
    # Without a header, as in the file that each GPU writes.
    lines = [f"{name}\t{text}" for name, text in [*tokens.items(), ("a", "1023 " * 25)]]
    (tmp_path / TOKENS_FILE).write_text("\r\n".join(lines))
    (tmp_path / PHONES_FILE).write_text("".join(f"{n}\t{p}\tNone\tx\n" for n, p in phones.items()))
    torch.save(torch.zeros(1024, 4), tmp_path / "3-bert/l.pt")
    torch.save(torch.zeros(768, 3), tmp_path / "3-bert/m.pt")
    (tmp_path / "3-bert/n.pt").write_bytes(b"")

    index = index_of(tmp_path / TOKENS_FILE)
    assert list(index.ids) == ["a", "h"]
    assert index.arrays["semantic"].read(0).tolist() == [1023] * 25
    expected = [
        (PHONES_FILE, 10, "this line has 5"),
        (TOKENS_FILE, 2, 'the token "x" is not a whole number from 0 to 1023'),
        (TOKENS_FILE, 3, 'the token "1024"'),
        (TOKENS_FILE, 4, "no semantic tokens"),
        (TOKENS_FILE, 5, "this line has 3"),
        (TOKENS_FILE, 15, 'the token "-1"'),
        (TOKENS_FILE, 1, "line 16 replaces a"),
        (PHONES_FILE, 15, f"no line in {TOKENS_FILE}: p"),
        (PHONES_FILE, 6, "not 3 to 25 phones a second: 2 in 1 s"),
        (PHONES_FILE, 7, "26 in 1 s"),
        (PHONES_FILE, 9, "no phones: i"),
        (TOKENS_FILE, 10, f"no phones in {PHONES_FILE}: j"),
        (TOKENS_FILE, 11, f"no phones in {PHONES_FILE}: k"),
        ("l.pt", 0, "[1024, 4], not [1024, 3] as for the phones on line 11"),
        ("m.pt", 0, "[768, 3], not [1024, 3]"),
        ("n.pt", 0, ""),
    ]
    for found, (file, line, cause) in zip(index.skipped, expected, strict=True):
        assert (found.file.endswith(file), found.line, cause in found.cause) == (True, line, True)


def test_a_missing_step_of_the_preparation_is_named(tmp_path, index_of):
    make_first_stage(tmp_path, [(5, 20)])
    (tmp_path / PHONES_FILE).unlink()
    with pytest.raises(DataError, match=f"has no {PHONES_FILE}. Run all"):
        index_of(tmp_path / TOKENS_FILE)
