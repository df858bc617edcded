import pickle
from collections import Counter
from itertools import groupby

import numpy as np
import pytest
import soundfile

from feeder import SettingsError
from tests.support import streams
from tests.support.pattern_streams import (
    as_tuple,
    assert_same,
    offset_of,
    padded,
    served,
    windows,
    write_tone,
)
from tests.support.prepared import MULTISPEAKER_SYMBOLS, make_patterns


@pytest.fixture
def golden(shared):
    return shared / "golden/patterns"


@pytest.fixture(scope="module")
def patterns(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glow")
    return folder, make_patterns(folder, "multispeaker", 20, speakers=4, frames=(20, 260))


def test_patterns_give_upstreams_batch(golden):
    expected = np.load(golden / "expected/tts_batch.npz")
    fields = {
        name: {
            f"{end}_length": int(expected[f"{key}_length_{end}"]) + marks for end in ("min", "max")
        }
        for name, key, marks in (("mel", "mel", 0), ("tokens", "text", 2))
    }
    (batch,) = streams.epoch(
        served("glow-tts", golden / "multispeaker", shuffle=False, fields=fields)
    )
    assert batch.ids == expected["files"].tolist()
    keys = ("tokens", "token_lengths", "mels", "mel_lengths", "speakers", "ge2e_mels", "pitches")
    for value, key in zip(as_tuple(batch), keys, strict=True):
        assert_same(value, expected[key])


def test_the_prosody_check_gives_upstreams_batch(golden):
    expected = np.load(golden / "expected/prosody_batch.npz")
    stream = served("glow-tts-prosody", golden / "multispeaker", fields={"mel": {"min_length": 1}})
    values = streams.fetch(stream, *expected["files"].tolist())
    for name, key in zip(stream.builder.order, ("mels", "mel_lengths", "labels"), strict=True):
        assert_same(values[name], expected[key])


def test_a_list_gives_the_mels_and_pitch_that_upstream_made_of_its_recordings(golden, tmp_path):
    folder = golden / "multispeaker"
    stored = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*/*/*.PICKLE"))]
    for number, pattern in enumerate(stored):
        soundfile.write(tmp_path / f"{number}.wav", pattern["Audio"] / 2, 24000, "FLOAT")
    (tmp_path / "list.txt").write_text(
        "a\tthe end\t1\t0\t0.wav\t1.wav\t2.wav\nb\tthe\t1\t0\t3.wav\t4.wav\t5.wav\n"
    )
    # Stored audio is trimmed already, and a second trim could take more.
    settings = {"symbols": str(golden / "Token.yaml"), "transforms": [{"kind": "gain", "peak": 1}]}
    (batch,) = streams.epoch(
        served("glow-tts-inference", tmp_path / "list.txt", "glow-list", **settings)
    )
    mels = [pattern["Mel"].T for pattern in stored]
    assert_same(batch.values["windows"], np.vstack([windows(mel)[-1] for mel in mels[::3]]), 1e-3)
    assert_same(batch.values["mel"], padded(mels[1::3], -4), 1e-3)
    assert_same(batch.values["pitch"], padded([each["Pitch"] for each in stored[2::3]], 0), 1e-6)


def test_batches_hold_the_patterns_within_the_limits_once_for_each_accumulated_epoch(patterns):
    folder, stored = patterns
    stream = served(
        "glow-tts", folder, repeat=3, batch_size=8, fields={"tokens": {"max_length": 62}}
    )
    long_enough = {name: p for name, p in stored.items() if len(p["Mel"]) >= 50}
    wanted = [name for name, p in long_enough.items() if 10 <= len(p["Text"]) <= 60]
    assert len(wanted) < len(long_enough) < len(stored)
    batches, offsets = streams.epoch(stream), set()
    assert Counter(id for batch in batches for id in batch.ids) == dict.fromkeys(wanted, 3)
    for batch in batches:
        tokens, token_lengths, mel, mel_lengths, speakers, found, pitch = as_tuple(batch)
        rows = [stored[id] for id in batch.ids]
        marked = [[0, *map(MULTISPEAKER_SYMBOLS.index, row["Text"]), 1] for row in rows]
        even = [row["Mel"][: len(row["Mel"]) // 2 * 2].T for row in rows]
        assert_same(tokens, padded(marked, 1))
        assert_same(token_lengths, [len(each) for each in marked])
        assert_same(mel, padded(even, -4))
        assert_same(mel_lengths, [each.shape[1] for each in even])
        assert_same(speakers, [row["Speaker_ID"] for row in rows])
        assert_same(pitch, padded([row["Pitch"] for row in rows], 0))
        for id, each in zip(batch.ids, found.reshape(-1, 5, 80, 64), strict=True):
            offsets.add((id, offset_of(each, windows(stored[id]["Mel"].T))))
    assert len(offsets) > len(wanted)  # a long clip's windows move from draw to draw


def test_the_prosody_check_is_one_fixed_subset_in_order_of_speaker(patterns):
    folder, stored = patterns
    stream = served("glow-tts-prosody", folder, max_speakers=3, max_per_speaker=2, batch_size=4)
    first, second = (streams.epoch(stream, number) for number in range(2))
    assert [batch.ids for batch in first] == [batch.ids for batch in second]
    labels = [label for batch in first for label in batch.values["speaker"]]
    assert [len(list(group)) for _, group in groupby(labels)] == [2, 2, 2]
    for batch in first:
        mel, lengths, speakers = as_tuple(batch)
        assert_same(mel, padded([stored[id]["Mel"].T for id in batch.ids], -4))
        assert lengths.min() >= 50
        assert speakers == [stored[id]["Speaker"] for id in batch.ids]


def test_each_recording_of_a_list_goes_to_its_own_field(patterns, tmp_path):
    for name, hertz, seconds in (("s", 3000, 0.3), ("p", 300, 0.6), ("f", 200, 0.9)):
        write_tone(tmp_path / f"{name}.wav", 24000, hertz, seconds, silence=0.256)
    (path := tmp_path / "list.txt").write_text(
        "Label\tText\tScale\tSpeaker\tA\tB\tC\n"
        "one\tA (bad) cab.\t1.5\t7\ts.wav\tp.wav\tf.wav\n"
        "two\tAdd\t0.5\t3\tp.wav\ts.wav\tp.wav\n"
    )
    with pytest.raises(SettingsError, match="needs `symbols`"):
        served("glow-tts-inference", path, "glow-list")
    table = str(patterns[0] / "Token.yaml")
    (batch,) = streams.epoch(served("glow-tts-inference", path, "glow-list", symbols=table))
    tokens, token_lengths, mel, mel_lengths, speakers, found, pitch, *rest = as_tuple(batch)
    pitch_lengths, scales, labels, texts = rest
    assert (labels, texts) == (["one", "two"], ["A BAD CAB.", "ADD"])
    assert_same(tokens, padded([[0, *map(MULTISPEAKER_SYMBOLS.index, t), 1] for t in texts], 1))
    assert_same(token_lengths, [12, 5])
    assert_same(speakers, [7, 3])
    assert_same(scales, np.float32([1.5, 0.5]))
    # Without their silences, the tones last 28, 56 and 84 frames, and a few more at the edges.
    assert_same(mel_lengths, [59, 31])
    assert_same(pitch_lengths, [87, 59])
    assert (pitch.dtype, pitch.shape) == (np.float32, (2, 87))
    assert (mel[1, :, 31:] == -4).all()
    assert_same(found, np.vstack([windows(mel[1, :, :31])[-1], windows(mel[0])[-1]]))


def test_one_config_serves_trainers_with_different_tables(patterns, tmp_path):
    make_patterns(tmp_path, "tacotron")
    catalog = streams.catalog(
        {"glow": patterns[0], "other": tmp_path},
        train={"recipe": "glow-tts", "corpora": ["glow"]},
        other={"recipe": "tacotron-inference", "corpora": ["other"]},
    )
    assert catalog.latest["train"].info()["symbols"] == MULTISPEAKER_SYMBOLS
    assert len(catalog.latest["other"].info()["symbols"]) == 42


@pytest.mark.parametrize(
    ("text", "message"),
    [("<S>: 0\n<E> 1\n", "line 2 is not like"), ("<S>: 0\n<E>: 2\n", "each id from 0 to 1")],
)
def test_a_faulty_token_yaml_is_refused(patterns, tmp_path, text, message):
    (tmp_path / "Token.yaml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        served("glow-tts", patterns[0], symbols=str(tmp_path / "Token.yaml"))
