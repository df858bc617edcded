"""TFRecord shards as a corpus."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from feeder._core.errors import DataError
from feeder._corpus import file_watcher
from tests.corpus.files import write, write_clips
from tests.support.tfrecords import COMPRESSIONS, clip, example, framed, write_shards


def causes(index):
    return [each.cause for each in index.skipped]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_records_become_clips_in_file_order(tmp_path, index_of, compression):
    records = [clip(0, 5), clip(1, 3) | {"sid": [300], "txt": [7, -1], "style": [2]}, clip(2, 4)]
    write_shards(tmp_path, [records[1:], []], compression=compression)
    write_shards(tmp_path, [records[:1]], mode="eval", compression=compression)
    index = index_of(tmp_path)

    assert list(index.ids) == [
        "ljs_eval_0000_of_0001.tfrecord:0",
        "ljs_train_0000_of_0002.tfrecord:0",
        "ljs_train_0000_of_0002.tfrecord:1",
    ]
    assert {name: list(column) for name, column in index.extras.items()} == {
        "mode": ["eval", "train", "train"],
        "sid": ["0", "300", "0"],
        "style": ["", "2", ""],
    }
    assert [index.arrays["txt"].read(row).tolist() for row in range(3)] == [[0], [7, -1], [0]]
    mel = index.arrays["mel"]
    assert (mel.sample_rate, mel.hop_length, set(index.sample_rates)) == (22050, 256, {22050})
    for row, record in enumerate(records):
        assert_array_equal(index.read(row, 256, 700), record["wav"][256:700])
        assert_array_equal(mel.read(row), record["mel"].T)
        assert_array_equal(mel.read(row, 1, 3), record["mel"][1:3].T)
    assert not index.skipped


def test_the_digest_follows_the_values_but_not_the_compression(tmp_path, index_of):
    def digest(seed, compression):
        folder = tmp_path / f"{seed}{compression}"
        write_shards(folder, [[clip(seed, 2)]], compression=compression)
        return index_of(folder).digest

    assert digest(0, "plain") == digest(0, "gzip") != digest(1, "plain")


@pytest.mark.parametrize(
    ("hop", "channels", "frames"),
    [(256, 80, [4]), (512, 80, [2, 4]), (256, 128, [2, 6]), (256, 100, [3]), (240, 64, [2, 3])],
)
def test_hop_and_channels_follow_from_the_sizes(tmp_path, index_of, hop, channels, frames):
    write_shards(tmp_path, [[clip(0, count, hop=hop, channels=channels) for count in frames]])
    mel = index_of(tmp_path).arrays["mel"]
    assert (mel.hop_length, mel.inner_shape, list(mel.lengths)) == (hop, (channels,), frames)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (clip(0, 2, channels=64), "`wav` has 512 samples and `mel` 128 values"),
        (clip(0, 2) | {"wav": bytes(4 * 513)}, "`wav` has 513 samples and `mel` 160 values"),
        ({"audio": b"1234"}, "no feature `wav`; it has audio"),
        ({"wav": b"12345"}, "`wav` has 5 bytes"),
        ({"wav": [1]}, "`wav` is not one byte string"),
        (clip(0, 1) | {"mel": np.full(80, np.nan, "<f4")}, "`mel` holds NaN"),
        (clip(0, 1) | {"sid": [1, 2]}, "`sid` is not one integer"),
        (clip(0, 1) | {"txt": b"words"}, "`txt` is not a list of integers"),
        (None, "not an Example"),
    ],
)
def test_a_bad_record_is_named_and_renumbers_no_other(tmp_path, index_of, record, cause):
    good = example(**clip(1, 1))
    shard = write(
        tmp_path / "any.tfrecord", framed(good, example(**record) if record else b"\x0f", good)
    )
    index = index_of(shard)
    assert list(index.ids) == ["any.tfrecord:0", "any.tfrecord:2"]
    ((file, _, found),) = index.skipped
    assert file == str(shard)
    assert found.startswith(f"record 1, at offset {len(good) + 16:,}: {cause}")


def test_a_cut_compressed_shard_keeps_its_whole_records_until_it_is_fixed(tmp_path, index_of):
    (shard,) = write_shards(tmp_path, [[clip(0, 2), clip(1, 2)]], compression="gzip")
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-500])
    index = index_of(tmp_path)
    assert len(index) == 1
    in_record, in_stream = causes(index)
    assert in_record.startswith("record 1, at offset 2,7")
    assert "of the unpacked file: truncated" in in_record
    assert in_stream.endswith(f"breaks off at byte {len(whole) - 500:,}")
    shard.write_bytes(whole)
    assert len(index_of(tmp_path)) == 2


def test_a_shard_is_unpacked_once_and_again_if_its_copy_goes(
    tmp_path, cache, index_of, monkeypatch
):
    monkeypatch.setattr(file_watcher, "TICK_NS", -(10**9))  # as if the files were old
    record = clip(0, 2)
    write_shards(tmp_path, [[record]], compression="zlib")
    index_of(tmp_path)
    (copy,) = cache.glob("*/unpacked/*")
    written = copy.stat().st_ino
    index_of(tmp_path, verify=True)
    assert copy.stat().st_ino == written
    shutil.rmtree(copy.parent)
    assert_array_equal(index_of(tmp_path).read(0), record["wav"])


def test_a_shard_stands_for_the_set_with_exactly_its_prefix(tmp_path, index_of):
    first, _ = write_shards(tmp_path, [[], [clip(0, 1)]], prefix="a")
    write_shards(tmp_path, [[clip(1, 1)]], prefix="a", mode="eval")
    write_shards(tmp_path, [[clip(2, 1)]], prefix="a_train_b")
    assert list(index_of(first).extras["mode"]) == ["eval", "train"]
    with pytest.raises(DataError, match=r"several sets: a, a_train_b\. Set the corpus's `path`"):
        index_of(tmp_path)


def test_a_set_must_be_complete_and_of_one_run(tmp_path, index_of):
    _, empty, _ = write_shards(tmp_path, [[clip(0, 1)], [], []])
    write(tmp_path / "ljs_train_0000_of_0003 copy.tfrecord", b"")
    assert causes(index_of(tmp_path)) == ["not named like ljs_train_0000_of_0004.tfrecord"]
    empty.unlink()
    with pytest.raises(DataError, match="only 2 of 3 shards, and lacks ljs_train_0001_of_0003"):
        index_of(tmp_path)
    write(tmp_path / "ljs_train_0001_of_0004.tfrecord", b"")
    with pytest.raises(DataError, match=r"0001_of_0004\.tfrecord does not fit a set of 3 shards"):
        index_of(tmp_path)


def test_a_set_without_records_is_refused(tmp_path, index_of):
    write_shards(tmp_path, [[], []])
    with pytest.raises(DataError, match="holds no clips"):
        index_of(tmp_path)


def test_shards_do_not_take_the_place_of_the_audio_beside_them(tmp_path, index_of):
    write_shards(tmp_path, [[{"wav": bytes(400)}]])
    write_clips(tmp_path, "wavs/a.wav")
    assert list(index_of(tmp_path).ids) == ["wavs/a.wav"]
    index = index_of(tmp_path, format="tfrecord")
    assert (list(index.frames), "mel" in index.arrays) == ([100], False)


@pytest.mark.parametrize("name", ["plain", "gzip"])
def test_real_shards_give_what_tensorflow_decodes(shared, index_of, name):
    folder = shared / "golden/tfrecord"
    arrays = np.load(folder / "expected/records.npz")
    expected = {
        f"{shard}:{number}": record
        for shard, records in json.loads((folder / "expected/index.json").read_text()).items()
        for number, record in enumerate(records)
    }
    index = index_of(folder / name)
    assert (list(index.ids), causes(index)) == (sorted(expected), [])
    for row, record in enumerate(map(expected.get, index.ids)):
        key = record["key"]
        assert_array_equal(index.read(row), arrays[f"{key}_wav"][:, 0])
        assert_array_equal(index.arrays["mel"].read(row), arrays[f"{key}_mel"].T)
        assert_array_equal(index.arrays["txt"].read(row), arrays[f"{key}_txt"])
        assert index.extras["sid"][row] == str(record["sid"])


def test_real_short_records_are_kept(shared, index_of):
    index = index_of(shared / "golden/tfrecord/short")
    assert (index.frames[0], index.arrays["mel"].lengths[2]) == (16384, 69)
    assert index.extras["sid"][1] == "0"
