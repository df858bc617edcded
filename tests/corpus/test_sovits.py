"""GPT-SoVITS experiment folders."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch

from feeder._core.errors import DataError
from tests.support.prepared import make_sovits


def test_an_experiment_is_read_in_the_order_of_its_names(tmp_path, index_of):
    stored = make_sovits(tmp_path, 4)
    (tmp_path / "7-sv_cn/clip 00002.wav.pt").unlink()
    index = index_of(tmp_path)
    assert (index.format, list(index.ids), index.skipped) == ("sovits", sorted(stored), ())
    ssl, sv_emb = index.arrays["ssl"], index.arrays["sv_emb"]
    assert (ssl.sample_rate, ssl.hop_length, ssl.dtype) == (32000, 640, np.float32)
    assert (index.frames // 640 - ssl.lengths).tolist() == [0, 1, 0, 0]
    assert sv_emb.lengths.tolist() == [20480, 20480, -1, 20480]
    for row, clip in enumerate(stored.values()):
        assert index.texts[row] == clip["phones"]
        np.testing.assert_array_equal(index.read(row), clip["wav"])
        np.testing.assert_array_equal(ssl.read(row), clip["ssl"])
        if row != 2:
            np.testing.assert_array_equal(sv_emb.read(row), clip["sv_emb"])


def test_what_is_left_out_is_reported(tmp_path, index_of):
    names = list(make_sovits(tmp_path, 9))
    features = [tmp_path / "4-cnhubert" / f"{name}.pt" for name in names]
    lines = [f"{name}\tB AA1\tNone\tba" for name in names[:8]]
    lines[1] = f"{names[1]}\tB AA1"
    lines += [f"{names[0]}\tK  IY0\tNone\tkey", f"../5-wav32k/{names[0]}\tB\tNone\tb"]
    (tmp_path / "2-name2text.txt").write_text("\r\n".join(lines))
    (tmp_path / "5-wav32k" / names[2]).unlink()
    features[3].unlink()
    torch.save(torch.load(features[4])[..., 1:], features[4])  # which was one short already
    torch.save(torch.zeros(1, 768, torch.load(features[5]).shape[2] + 1), features[5])
    features[6].write_bytes(features[6].read_bytes()[:5000])
    torch.save({"ssl": 1}, features[7])
    index = index_of(tmp_path)
    assert (list(index.ids), list(index.texts)) == (names[:1], ["K  IY0"])
    expected = [
        ("2-name2text.txt", 2, "this line has 2"),
        ("2-name2text.txt", 1, "line 9 replaces"),
        (names[8], 0, "without a line"),
        ("2-name2text.txt", 10, "no audio"),
        ("2-name2text.txt", 3, "no audio"),
        ("2-name2text.txt", 4, "no SSL"),
        (features[4].name, 0, "SSL frames"),
        (features[5].name, 0, "SSL frames"),
        (features[6].name, 0, "at offset 5,000"),
        (features[7].name, 0, "other than one tensor"),
    ]
    for found, (file, line, cause) in zip(index.skipped, expected, strict=True):
        assert found.file.endswith(file)
        assert found.line == line
        assert cause in found.cause


def test_a_name_needs_no_audio_suffix_nor_the_file_systems_spelling(tmp_path, index_of):
    (name,) = make_sovits(tmp_path, 1)
    shutil.rmtree(tmp_path / "7-sv_cn")
    for file in list(tmp_path.glob("*/*")):
        file.rename(file.with_name(file.name.replace(name, "cafe\u0301.mkv")))
    (tmp_path / "2-name2text.txt").write_text("café.mkv\tK\tNone\tk\n", "utf-8")
    index = index_of(tmp_path)
    assert (list(index.ids), list(index.arrays)) == (["café.mkv"], ["ssl"])


def test_an_unfinished_experiment_is_refused(tmp_path, index_of):
    make_sovits(tmp_path, 1)
    shutil.rmtree(tmp_path / "5-wav32k")
    with pytest.raises(DataError, match="has no 5-wav32k"):
        index_of(tmp_path)


def test_a_real_experiment(shared, index_of):
    folder = shared / "golden/sovits/exp"
    clips = json.loads((folder.parent / "manifest.json").read_text("utf-8"))["clips"]
    index = index_of(folder)
    assert list(index.ids) == sorted(clips.keys() - {"threefields.wav", "nossl.wav"})
    assert [each.line for each in index.skipped] == [11, 12]
    for row, name in enumerate(index.ids):
        wav, _ = soundfile.read(folder / "5-wav32k" / name, dtype="int16")
        np.testing.assert_array_equal(index.read(row), wav)
        for array, place in (("ssl", "4-cnhubert"), ("sv_emb", "7-sv_cn")):
            if (file := folder / place / f"{name}.pt").exists():
                expected = torch.load(file).detach()[0]
                np.testing.assert_array_equal(index.arrays[array].read(row), expected)
            else:
                assert index.arrays[array].lengths[row] == -1
