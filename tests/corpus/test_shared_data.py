"""Real corpora, and the collected awkward manifests and audio files."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from feeder._codecs.audio import decode_audio
from feeder._core.errors import DataError
from tests.conftest import SHARED
from tests.corpus.files import assert_skips, suggested_columns


def _expectations(path):
    return json.loads(path.read_text("utf-8"))


# Without the folder, one placeholder lets the `shared` fixture say why nothing runs.
MANIFEST_CASES = sorted(path.parent.name for path in SHARED.glob("manifest-cases/*/expected.json"))
MISREAD_CASES = sorted(path.parent.name for path in SHARED.glob("manifest-cases-2/*/expected.json"))
AUDIO_CASES = [
    name for path in SHARED.glob("audio-cases/expected.json") for name in _expectations(path)
]


@pytest.mark.parametrize("case", MANIFEST_CASES or ["absent"])
@pytest.mark.parametrize("by_folder", [False, True])
def test_manifest_case(shared, index_of, case, by_folder):
    folder = shared / "manifest-cases" / case
    expected = _expectations(folder / "expected.json")
    path = folder if by_folder else folder / expected.get("manifest", "list.txt")
    if "error" in expected:
        with pytest.raises(DataError, match=r"list\.txt, line \d+ is not UTF-8.*`encoding`"):
            index_of(path)
        return
    index = index_of(path)
    assert len(set(index.ids)) == len(index) == len(expected["items"])
    for row, item in enumerate(expected["items"]):
        assert Path(index.path(row)).stem == item["id"]
        assert index.texts[row] == item["text"]
        assert index.speakers.name_of(row) == (item["speaker"] or "")
        assert len(index.read(row)) / index.sample_rates[row] == pytest.approx(item["seconds"])
    assert_skips(index, *((each["line"], each["cause"]) for each in expected["skipped"]))


@pytest.mark.parametrize("case", MISREAD_CASES or ["absent"])
@pytest.mark.parametrize("by_folder", [False, True])
def test_case_that_other_loaders_misread(shared, index_of, case, by_folder):
    folder = shared / "manifest-cases-2" / case
    expected = _expectations(folder / "expected.json")
    path = folder if by_folder else folder / expected.get("manifest", "list.txt")
    if "error" in expected:
        with pytest.raises(DataError, match=r"list\.txt.*columns = \[") as error:
            index_of(path, **expected.get("settings", {}))
        assert not index_of(path, columns=suggested_columns(error)[0]).skipped
        return
    index = index_of(path)
    assert len(set(index.ids)) == len(index) == len(expected["items"])
    for row, item in enumerate(expected["items"]):
        is_in_tar = index.path(row).endswith(".tar")
        assert (index.ids[row] if is_in_tar else Path(index.path(row)).stem).startswith(item["id"])
        assert index.texts[row] == item["text"]
        assert index.speakers.name_of(row) == (item["speaker"] or "")
        seconds = len(index.read(row)) / index.sample_rates[row]
        assert seconds == pytest.approx(item["seconds"], abs=item.get("seconds_tolerance", 1e-6))
        assert index.start_and_channel(row)[1] == item.get("channel", -1)
    assert_skips(index, *((each["line"], each["cause"]) for each in expected["skipped"]))


@pytest.mark.parametrize("name", AUDIO_CASES or ["absent"])
def test_audio_case(shared, tmp_path, index_of, capfd, name):
    expected = _expectations(shared / "audio-cases/expected.json")[name]
    path = shared / "audio-cases" / name
    (tmp_path / "list.txt").write_text(f"{path}\n")
    if "reject" in expected:
        with pytest.raises(DataError, match=f"line 1: {expected['reject']}"):
            index_of(tmp_path / "list.txt")
        with pytest.raises(DataError, match=expected["reject"]):
            decode_audio(path.read_bytes())
        return
    index = index_of(tmp_path / "list.txt")
    samples, rate = index.read(0), index.sample_rates[0]
    assert rate in (expected["sample_rate"], expected.get("soundfile", {}).get("sample_rate"))
    frames = len(samples) * expected["sample_rate"] / rate
    assert abs(frames - expected["frames"]) <= expected.get("frames_tolerance", 0)
    scaled = samples / (32768 if samples.dtype == np.int16 else 1.0)
    lossy = any(word in name for word in ("mp3", "ogg", "opus", "aac", "webm", "adpcm"))
    tolerance = {"rel": 0.03} if lossy else {"abs": 1e-5}
    assert np.sqrt(np.mean(scaled**2)) == pytest.approx(expected["rms"], **tolerance)

    start, stop = len(samples) // 2, len(samples) * 3 // 4
    np.testing.assert_array_equal(index.read(0, start, stop), samples[start:stop])
    sent, sent_rate = decode_audio(path.read_bytes())
    np.testing.assert_array_equal(sent, samples)
    assert sent_rate == rate
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("path", "format", "clips", "speakers", "seconds", "first_id"),
    [
        ("ljspeech", "ljspeech", 32, 1, 221.75, "LJ001-0001"),
        ("digits", "list", 300, 6, 129.25, "recordings/0_george_0.wav"),
        ("librispeech", "librispeech", 1, 1, 11.66, "2412-153948-0000"),
        ("lhotse", "lhotse", 4, 3, 5.50, "33ef3990-f39f-4aee-8dd4-f1cbd89c3041"),
        (
            "lhotse/test/fixtures/ami/cuts.json",
            "lhotse",
            2,
            2,
            2.36,
            "ES2011a.Headset-0-40s-46s-0-3",
        ),
    ],
)
def test_real_corpus(shared, index_of, path, format, clips, speakers, seconds, first_id):
    index = index_of(shared / "corpora" / path)
    assert (index.format, len(index), index.skipped) == (format, clips, ())
    assert (len(index.speakers.names), index.ids[0]) == (speakers, first_id)
    assert index.seconds.sum() == pytest.approx(seconds, abs=0.005)


def test_ljspeech_gives_the_normalised_text_and_the_files_samples(shared, index_of):
    folder = shared / "corpora/ljspeech"
    index = index_of(folder)
    for row, line in enumerate((folder / "metadata.csv").read_text("utf-8").splitlines()):
        name, _, text = line.split("|")
        assert (index.ids[row], index.texts[row]) == (name, text)
        expected, _ = soundfile.read(folder / f"wavs/{name}.wav", dtype="int16")
        np.testing.assert_array_equal(index.read(row), expected)


def test_kaldi_paths_start_above_the_directory(shared, index_of):
    index = index_of(shared / "corpora/kaldi/digits")
    assert (index.format, len(index), list(index.speakers.names)) == (
        "kaldi",
        10,
        ["jackson", "theo"],
    )
    assert (index.ids[1], index.texts[1]) == ("jackson-1", "ONE")
    assert Path(index.path(1)) == shared / "corpora/digits/recordings/1_jackson_0.wav"


@pytest.mark.parametrize("path", ["", "lhotse", "lhotse/supervisions.jsonl.gz"])
def test_piped_commands_are_refused(shared, index_of, path):
    with pytest.raises(DataError, match="piped command, and those are never run"):
        index_of(shared / "corpora/kaldi/piped" / path)
