import json
import re
from collections import Counter

import numpy as np
import pytest
import soundfile

from feeder import SettingsError
from tests.support.streams import epoch, left_out_clips
from tests.support.tfrecords import COMPRESSIONS, clip, write_shards
from tests.support.vocoders import HOP, as_tuple, open_stream, rows, start_frame

FEATURES = {"sid": {"kind": "column", "dtype": "int64"}, "txt": {"kind": "array"}}
SILENCE = np.float32(np.log(1e-5))


@pytest.mark.parametrize("folder", ["plain", "gzip"])
def test_golden_batches(shared, folder):
    golden = shared / "golden/tfrecord"
    expected = np.load(golden / "expected/train_batch.npz")
    index = json.loads((golden / "expected/index.json").read_text())
    ids = {r["key"]: f"{shard}:{n}" for shard in index for n, r in enumerate(index[shard])}
    order = ["wav", "mel", "sid", "txt"]
    stream = open_stream(golden / folder, "waveglow", fields=FEATURES, order=order, repeat=120)
    drawn = rows(*epoch(stream))
    for row, record in enumerate(expected["records"]):
        # Upstream's offset is among so many draws.
        wanted = [expected[name][row] for name in order]
        own = (values for id, *values in drawn if id == ids[f"train_{record}"])
        found = next(values for values in own if np.array_equal(values[0], wanted[0]))
        for value, upstream in zip(found, wanted, strict=True):
            np.testing.assert_array_equal(value, upstream, strict=True)

    records = np.load(golden / "expected/records.npz")
    first, second = epoch(open_stream(golden / folder, "waveglow-eval"))
    for batch, key in ((first, "eval_0"), (second, "eval_1")):
        for value, name in zip(as_tuple(batch), ("wav", "mel"), strict=True):
            np.testing.assert_array_equal(value, records[f"{key}_{name}"][None], strict=True)


def test_golden_short_clips(shared):
    stream = open_stream(shared / "golden/tfrecord/short", "waveglow", repeat=60)
    records = np.load(shared / "golden/tfrecord/expected/records.npz")
    starts = {
        (id[-1], start_frame(wav[:, 0], records[f"short_{id[-1]}_wav"][:, 0]))
        for id, wav, _ in rows(*epoch(stream))
    }
    assert starts == {("0", 0), *(("2", start) for start in range(6))}


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_training_is_endless_aligned_crops_of_the_train_shards(tmp_path, compression):
    clips = [clip(seed, frames, channels=8) for seed, frames in enumerate([4, 6, 9, 7, 3])]
    paths = write_shards(tmp_path, [clips, []], compression=compression)
    write_shards(tmp_path, [[clip(9, 9, channels=8)]], mode="eval", compression=compression)
    stream = open_stream(tmp_path, "waveglow", crop_frames=4, fields={"mel": {"n_mels": 8}})
    cause = next(left_out_clips(stream)).cause
    assert re.fullmatch(r"shorter than the crop: .* \(the clip '.*:\d+'\)", cause)

    batches = [batch for number in range(4) for batch in epoch(stream, number)]
    assert {tuple(each.shape for each in as_tuple(batch)) for batch in batches} == {
        ((6, 4 * HOP, 1), (6, 4, 8))
    }
    drawn = rows(*batches)
    assert Counter(id for id, *_ in drawn) == {f"{paths[0].name}:{n}": 6 for n in range(4)}
    for id, wav, mel in drawn:
        record = clips[int(id[-1])]
        start = start_frame(wav[:, 0], record["wav"])
        np.testing.assert_array_equal(mel, record["mel"][start : start + 4])


def test_a_short_clip_can_be_padded_with_silence(tmp_path):
    write_shards(tmp_path, [[record := clip(0, 3)]])
    _, wav, mel = rows(*epoch(open_stream(tmp_path, "waveglow", short_clips="pad")))[0]
    np.testing.assert_array_equal(wav[:, 0], np.pad(record["wav"], (0, 61 * HOP)))
    padded = np.pad(record["mel"], ((0, 61), (0, 0)), constant_values=SILENCE)
    np.testing.assert_array_equal(mel, padded)


def test_eval_is_one_padded_pass_in_file_order(tmp_path):
    clips = [clip(0, 5) | {"sid": [7], "txt": [4, 5]}, clip(1, 2), clip(2, 3)]
    write_shards(tmp_path, [[clip(9, 2)]])
    write_shards(tmp_path, [clips], mode="eval")
    first, last = epoch(open_stream(tmp_path, "waveglow-eval", batch_size=2, fields=FEATURES))
    assert [id[-10:] for id in first.ids + last.ids] == [f"tfrecord:{n}" for n in range(3)]
    wavs, mels = as_tuple(first)
    np.testing.assert_array_equal(wavs[1, :, 0], np.pad(clips[1]["wav"], (0, 3 * HOP)))
    np.testing.assert_array_equal(mels[0], clips[0]["mel"])
    assert (mels[1, 2:] == SILENCE).all()
    assert [first.values[name].tolist() for name in ("mel_lengths", "sid", "txt")] == [
        *([5, 2], [7, 0], [[4, 5], [0, 0]])
    ]


def test_shards_of_another_hop_are_refused(tmp_path):
    write_shards(tmp_path, [[clip(0, 5, hop=200), clip(1, 7, hop=200)]])
    with pytest.raises(SettingsError, match="hop_length = 200"):
        open_stream(tmp_path, "waveglow")


def test_audio_files_serve_too(tmp_path):
    soundfile.write(tmp_path / "a.wav", clip(0, 70)["wav"][:-9], 22050)
    (batch,) = epoch(open_stream(tmp_path, "waveglow", where=False))
    assert [each.shape for each in as_tuple(batch)] == [(6, 16384, 1), (6, 64, 80)]
