import json
import pickle

import numpy as np
import pytest

from feeder import Loader, SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._wire.messages import InferItem
from tests.support import streams
from tests.support.corpora import write_config
from tests.support.pattern_streams import (
    as_tuple,
    assert_same,
    fits,
    offset_of,
    served,
    windows,
    write_tone,
)
from tests.support.prepared import make_patterns


@pytest.fixture
def golden(shared):
    return shared / "golden/patterns"


@pytest.fixture(scope="module")
def patterns(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ge2e")
    return folder, make_patterns(folder, "speaker-2021", 32, speakers=8, frames=(180, 300))


def stored_mel(file):
    return pickle.loads(file.read_bytes())["Mel"].T


def test_given_upstreams_offsets_the_rows_are_upstreams(golden):
    expected, folder = np.load(golden / "expected/ge2e_batch.npz"), golden / "multispeaker"
    frames, names = int(expected["frame_length"]), expected["files"].tolist()
    stream = served("ge2e", folder, utterances=2, batch_size=6, crop_frames=frames)
    choices = {name: fits(stored_mel(folder / name), frames) for name in names}
    drawn = {}
    for number in range(150):
        (batch,) = streams.epoch(stream, number)
        (mels,) = as_tuple(batch)
        drawn |= {
            (id, offset_of(mel, choices[id])): mel for id, mel in zip(batch.ids, mels, strict=True)
        }
    wanted = zip(names, expected["offsets"].tolist(), strict=True)
    assert_same([drawn[key] for key in wanted], expected["mels"])


def test_inference_windows_are_upstreams_but_centred(golden):
    expected, folder = (
        np.load(golden / "expected/speaker_inference_windows.npz"),
        golden / "tacotron",
    )
    fields = {"mel": {"preset": "tacotron"}, "windows": {"frames": 64, "overlap": 32}}
    names = expected["files"].tolist()
    found = streams.fetch(served("ge2e-inference", folder, fields=fields), *names)["windows"]
    assert_same(found[5:], expected["windows"][5:])
    choices = windows(stored_mel(folder / names[0]))
    assert offset_of(expected["windows"][:5], choices) == expected["offsets"][0]
    assert offset_of(found[:5], choices) == max(choices) // 2


def test_windows_of_any_size_follow_upstreams_rule(golden, tmp_path):
    cases = json.loads((golden / "expected/speaker_windows_reflect.json").read_text())
    for length in {case["length"] for case in cases}:
        frames = np.arange(length, dtype=np.float32)
        np.savez(tmp_path / f"{length}.npz", mel=frames, sample_rate=22050, hop_length=256)
    for case in cases:
        sizes = {"count": case["samples"], "frames": case["frame"], "overlap": case["overlap"]}
        stream = served("ge2e-check", tmp_path, utterances=1, fields={"windows": sizes})
        found = streams.fetch(stream, str(case["length"]))["windows"]
        shift = 0
        if case["offset"] is not None:
            shift = (case["length"] - 1 - np.ptp(case["rows"])) // 2 - case["offset"]
        assert (found - shift).tolist() == case["rows"]


def test_ranks_share_each_steps_length_and_divide_the_speakers(patterns, tmp_path, start):
    folder, stored = patterns
    train = {"recipe": "ge2e", "utterances": 3, "batch_size": 6}
    address = start(write_config(tmp_path, folder, train=train)).address
    lengths = []
    with (
        Loader(address, rank=0, world_size=2, output="numpy") as first,
        Loader(address, rank=1, world_size=2, output="numpy") as second,
    ):
        for _ in range(3):
            visits = []
            for step in zip(first, second, strict=True):
                lengths.append(frames := step[0]["mel"].shape[2])
                for batch in step:
                    (mels,) = batch.as_tuple()
                    assert (mels.dtype, mels.shape) == (np.float32, (6, 80, frames))
                    assert len(set(batch.ids)) == 6
                    for id, mel in zip(batch.ids, mels, strict=True):
                        offset_of(mel, fits(stored[id]["Mel"].T, frames))
                    speakers = [stored[id]["Speaker_ID"] for id in batch.ids]
                    assert speakers == np.repeat(speakers[::3], 3).tolist()
                    visits += speakers[::3]
            assert sorted(visits) == list(range(8))
    assert len(set(lengths)) > 3
    assert 210 <= min(lengths) < max(lengths) <= 270


@pytest.mark.parametrize(
    "variant", ["tacotron-speaker", "speaker-2020", "multispeaker", "speaker-2024"]
)
def test_patterns_of_every_revision_are_served_as_they_are(tmp_path, variant):
    stored = make_patterns(tmp_path, variant, 5, speakers=3)
    stream = served("ge2e", tmp_path, utterances=2, crop_frames=60)
    (batch,) = streams.epoch(stream)
    assert (batch.values["mel"].dtype, len(batch.ids)) == (np.float32, 4)
    for id, found in zip(batch.ids, batch.values["mel"], strict=True):
        mel = stored[id]["Mel"]
        offset_of(found, fits(mel if variant == "speaker-2024" else mel.T, 60))
    assert [
        "fewer clips than `utterances`" in each.cause for each in streams.left_out_clips(stream)
    ] == [True]


def test_the_check_has_windows_and_a_label_for_each_utterance_of_fixed_speakers(patterns):
    folder, stored = patterns
    stream = served("ge2e-check", folder, utterances=2, max_speakers=3)
    (first,), (second,) = (streams.epoch(stream, number) for number in range(2))
    found, labels = as_tuple(first)
    assert len(labels) == 6
    assert labels == [stored[id]["Speaker"] for id in first.ids]
    assert set(labels) == set(second.values["speaker"])
    expected = [windows(stored[id]["Mel"].T, 5, 240, 120)[-1] for id in first.ids]
    assert_same(found, np.vstack(expected))


def test_recordings_give_windows_and_labels_from_a_list_or_through_infer(tmp_path):
    for name, hertz, silence in (("a", 900, 0.1), ("b", 900, 0.1 + 5120 / 22050), ("c", 300, 0.1)):
        write_tone(tmp_path / f"{name}.wav", 22050, hertz, 0.5, silence)
    (tmp_path / "list.txt").write_text("path|speaker\nc.wav|zoe\na.wav|amy\nb.wav|amy\n")
    (batch,) = streams.epoch(stream := served("ge2e-inference", tmp_path / "list.txt"))
    found, labels = as_tuple(batch)
    assert (found.shape, labels) == ((15, 80, 240), ["zoe", "amy", "amy"])
    assert_same(found[5:10], found[10:])
    assert found[0].mean(axis=1).argmax() < found[5].mean(axis=1).argmax()

    item, audio = InferItem("0", None, "a stranger", 0), (tmp_path / "c.wav").read_bytes()
    inferred, labels = as_tuple(stream.infer([item], [audio]).build(Stopwatch()))
    assert_same(inferred, found[:5])
    assert labels == ["a stranger"]


def test_inference_refuses_patterns_whose_mel_its_audio_would_not_get(tmp_path):
    make_patterns(tmp_path, "multispeaker")
    with pytest.raises(SettingsError, match="made with sample_rate = 24000"):
        served("ge2e-inference", tmp_path)
