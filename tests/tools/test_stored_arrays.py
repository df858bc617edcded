"""`feeder check` and `feeder init` on a corpus without audio."""

import numpy as np
import pytest

from feeder._corpus import detect
from feeder._corpus.formats import arrays
from tests.support.batches import numpy_loader, real_ids
from tests.support.tfrecords import clip, write_shards


@pytest.fixture
def mels(tmp_path):
    (folder := tmp_path / "mels").mkdir()
    rng = np.random.default_rng(0)
    for number in range(12):
        mel = rng.normal(size=(20 + number, 3)).astype(np.float32)
        text = "a" * (90 + number)
        np.savez(folder / f"{number:02}", mel=mel, pitch=mel[:, 0], text=text, speaker="bo")
    return folder


def test_deep_reads_every_array(feeder, mels):
    clean = feeder("check", mels, "--deep", "--json", "--strict")
    assert (clean.code, clean.json["clips"], clean.json["findings"]) == (0, 12, [])

    members = dict(np.load(mels / "03.npz"))
    np.savez(mels / "copy", **members)
    members["mel"][7, 2] = np.inf
    np.savez(mels / "with_inf", **members)
    damaged, copy = feeder("check", mels, "--deep", "--json").json["findings"]
    assert (damaged["kind"], damaged["id"]) == ("unreadable", "with_inf")
    assert "`mel` holds NaN or infinity, first in frame 7" in damaged["cause"]
    assert (copy["id"], copy["cause"]) == ("copy", "the same arrays as '03' of `mels`")


def test_check_lists_the_arrays_and_makes_up_no_rate(feeder, mels):
    text, report = feeder("check", mels).out, feeder("check", mels, "--json").json
    assert "Array `mel`: float32 [3, 20 to 31]\n" in text
    assert ("no timing" in text, "Hz" in text, report["sample_rates"]) == (True, False, {})

    members = dict(np.load(mels / "03.npz")) | {"codes": np.arange(4, dtype=np.int16)}
    np.savez(mels / "03", **members, sample_rate=8000, hop_length=80)
    text, report = feeder("check", mels).out, feeder("check", mels, "--json").json
    assert "Array `mel`: float32 [3, 20 to 31], hop 80 at 8000 Hz\n" in text
    assert "Array `codes`: int16 [4], in only 1 clip\n" in text
    assert ("no timing" in text, report["sample_rates"]) == (False, {"8000": 12})
    assert report["corpora"]["mels"]["arrays"]["mel"]["inner_shape"] == [3]


def test_init_serves_the_arrays(feeder, here, mels):
    assert feeder("init", mels, "--segment").failed_with("holds stored arrays")
    result = feeder("init", mels)
    assert "stored arrays: mel, pitch" in result.out, result.err
    assert feeder("check", "--deep", "--strict").code == 0
    with numpy_loader(here / "config.toml", "train") as loader:
        batch = next(iter(loader))
    saved = np.load(mels / f"{real_ids([batch])[0]}.npz")["mel"]
    np.testing.assert_array_equal(batch["mel"][0, :, : len(saved)], saved.T)


@pytest.mark.parametrize("fits", [True, False])
def test_init_takes_the_recipe_of_the_format_if_it_can(feeder, here, mels, monkeypatch, fits):
    kind = "speaker" if fits else "column"
    (here / "own.toml").write_text(f'batch_size = 2\nfields.x.kind = "{kind}"')
    monkeypatch.setattr(detect, "FORMATS", [arrays.FORMAT._replace(recipe="own.toml")])
    result = feeder("init", mels)
    assert (result.code, "cannot be used as it is" in result.out) == (0, not fits), result.err
    config = (here / "config.toml").read_text()
    assert ('recipe = "own.toml"' in config, "batch_tokens" in config) == (fits, not fits)


@pytest.mark.parametrize("held_out", [2, 0])
def test_init_takes_dev_from_the_eval_shards_if_there_are_any(feeder, here, tmp_path, held_out):
    write_shards(tmp_path / "shards", [[clip(seed, 65 + seed) for seed in range(6)]])
    if held_out:
        write_shards(tmp_path / "shards", [[clip(8, 71), clip(9, 20)]], mode="eval")
    assert feeder("init", tmp_path / "shards").code == 0
    streams = feeder("check", "--deep", "--strict", "--json").json["streams"]
    assert streams["train"]["clips"] + streams["dev"]["clips"] == 6 + held_out
    with numpy_loader(here / "config.toml", "dev") as loader:
        shards = {id.partition("_0")[0] for id in real_ids(loader)}
    assert shards == {"ljs_eval" if held_out else "ljs_train"}
