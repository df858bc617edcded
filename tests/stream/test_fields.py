import librosa
import numpy as np
import pytest
import soundfile
import soxr

from feeder import DataError
from tests.support.corpora import RATE, clip_id
from tests.support.streams import epoch, fetch, ids, left_out_clips, stream


def magnitude(audio, epsilon):
    padded = np.pad(audio.astype(np.float64), 384, "reflect")
    spectrum = librosa.stft(padded, n_fft=1024, hop_length=256, center=False)
    return np.sqrt(np.abs(spectrum) ** 2 + epsilon)


def hifigan_mel(audio):
    bank = librosa.filters.mel(sr=RATE, n_fft=1024, n_mels=80, fmax=8000, dtype=np.float64)
    return np.log(np.maximum(bank @ magnitude(audio, 1e-9), 1e-5))


def assert_row(values, name, row, expected, tolerance=0.0):
    length = values[f"{name}_lengths"][row]
    assert length == np.shape(expected)[-1]
    np.testing.assert_allclose(values[name][row][..., :length], expected, atol=tolerance, rtol=0)
    assert not values[name][row][..., length:].any()


def lines(manifest):
    rows = (line.split("|") for line in manifest.read_text(encoding="utf-8").splitlines())
    return {row[0]: row[1:] for row in rows}


def test_tts_batches(corpus):
    tts, listed = stream(corpus), lines(corpus)
    symbols, speakers = tts.info()["symbols"], tts.info()["speakers"]
    assert (symbols, speakers) == (["<pad>", *"abcdefgh"], ["ann", "bob", "cy"])
    for batch in epoch(tts):
        values = batch.values
        assert {name: (a.dtype.name, a.ndim) for name, a in values.items()} == {
            "tokens": ("int64", 2),
            "tokens_lengths": ("int64", 1),
            "mel": ("float32", 3),
            "mel_lengths": ("int64", 1),
            "speaker": ("int64", 1),
        }
        assert values["mel"].shape[1:] == (80, values["mel_lengths"].max())
        for row, id in enumerate(batch.ids):
            speaker, text = listed[id]
            assert speakers[values["speaker"][row]] == speaker
            assert_row(values, "tokens", row, [symbols.index(letter) for letter in text])
            assert_row(values, "mel", row, hifigan_mel(soundfile.read(corpus.parent / id)[0]), 2e-3)


def test_tts_on_ljspeech(shared):
    folder = shared / "corpora/ljspeech"
    tts, listed = stream(folder, batch_size=8), lines(folder / "metadata.csv")
    batches = epoch(tts)
    assert sorted(id for batch in batches for id in batch.ids) == sorted(listed)
    for batch in batches:
        for row, id in enumerate(batch.ids):
            audio = soundfile.read(folder / f"wavs/{id}.wav")[0]
            assert_row(batch.values, "mel", row, hifigan_mel(audio), 2e-3)
            tokens = [tts.vocabulary.symbols.index(letter) for letter in listed[id][1]]
            assert_row(batch.values, "tokens", row, tokens)


def test_vits_batches_with_blanks(corpus):
    vits = stream(corpus, recipe="vits", fields={"tokens": {"blanks": True}})
    values = fetch(vits, clip_id(0), clip_id(1))
    padded = ["tokens", "tokens_lengths", "spec", "spec_lengths", "wav", "wav_lengths"]
    assert list(values) == [*padded, "speaker"]
    for row in range(2):
        audio = soundfile.read(corpus.parent / clip_id(row))[0]
        tokens = [" abcdefgh".index(letter) for letter in " ".join(lines(corpus)[clip_id(row)][1])]
        assert_row(values, "tokens", row, [0, *tokens, 0])
        assert_row(values, "wav", row, audio[None])
        assert_row(values, "spec", row, magnitude(audio, 1e-6), 1e-4)


@pytest.mark.parametrize("suffix", ["wav", "flac"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22_050, 2), (48_000, 3)])
def test_any_rate_and_channel_count(tmp_path, suffix, rate, channels):
    samples = np.random.RandomState(0).randint(-9000, 9000, (rate // 2, channels), dtype=np.int16)
    soundfile.write(tmp_path / f"a.{suffix}", samples, rate)
    (tmp_path / "list.txt").write_text(f"a.{suffix}|hello\n")
    (batch,) = epoch(stream(tmp_path / "list.txt", recipe="vits"))
    expected = soxr.resample(samples.mean(axis=1) / 32768, rate, RATE)
    assert_row(batch.values, "wav", 0, expected[None], 1e-5)


def test_padding_to_a_multiple_with_a_value(corpus):
    fields = {"mel": {"pad_multiple": 32, "pad_value": -11.5}, "tokens": {"pad_value": -1}}
    batches = [batch.values for batch in epoch(stream(corpus, fields=fields))]
    assert {values["mel"].shape[2] for values in batches} == {32, 64, 96}
    for values in batches:
        for name, pad in (("mel", -11.5), ("tokens", -1)):
            for row, length in zip(values[name], values[f"{name}_lengths"], strict=True):
                assert (row[..., length:] == pad).all()
                assert (row[..., :length] != pad).all()


def test_fields_can_be_removed_added_and_given_another_preset(corpus):
    fields = {
        "speaker": False,
        "mel": {"preset": "vocos"},
        "wav": {"kind": "waveform"},
        "text": {"kind": "column"},
    }
    changed = stream(corpus, fields=fields)
    values = fetch(changed, clip_id(3))
    assert "speaker" not in values
    assert values["text"] == [lines(corpus)[clip_id(3)][1]]
    assert values["mel"].shape == (1, 100, values["wav"].shape[1] // 256 + 1)
    assert changed.info()["sample_rates"] == {"mel": 24_000, "wav": 24_000}


def test_a_column_of_numbers_leaves_out_the_clips_that_have_none(tmp_path, corpus):
    scores = ["1.5", '"2,25"', "high", '"1,234"']
    rows = [f"{corpus.parent / clip_id(n)},abc,{score}\n" for n, score in enumerate(scores)]
    (tmp_path / "metadata.csv").write_text("file_name,text,score\n" + "".join(rows))
    field = {"kind": "column", "column": "score", "dtype": "float32"}
    scored = stream(tmp_path / "metadata.csv", fields={"quality": field})
    assert fetch(scored, *ids(scored))["quality"].tolist() == [1.5, 2.25]
    assert [(clip.line, clip.cause[-7:]) for clip in left_out_clips(scored)] == [
        (4, " 'high'"),
        (5, "'1,234'"),
    ]


@pytest.mark.parametrize("rate", [RATE, 16_000])
def test_crops_are_windows_of_the_clip_on_the_hop_grid(corpus, rate):
    options = {"recipe": "vits", "fields": {"spec": {"sample_rate": rate}}}
    whole, cropped = stream(corpus, **options), stream(corpus, crop_samples=5120, **options)

    def starts(number):
        found = {}
        for batch in epoch(cropped, number):
            for row, id in enumerate(batch.ids):
                clip = fetch(whole, id)["wav"][0, 0]
                crop = batch.values["wav"][row, 0, : batch.values["wav_lengths"][row]]
                assert len(crop) == min(len(clip), 5120)
                assert_row(batch.values, "spec", row, magnitude(crop, 1e-6), 1e-4)
                places = range(0, len(clip), 256)
                (found[id],) = (s for s in places if np.array_equal(clip[s : s + 5120], crop))
        return found

    first, second = starts(0), starts(1)
    assert sum(first[id] != second[id] for id in first) > 40


def test_clips_that_give_no_frame_or_are_outside_the_limits_are_left_out(tmp_path):
    for name, samples in {"tiny": 200, "short": 300, "fine": 9000, "long": 30_000}.items():
        soundfile.write(tmp_path / f"{name}.wav", np.full(samples, 0.1), RATE)
        with (tmp_path / "list.txt").open("a") as manifest:
            manifest.write(f"{name}.wav|text\n")
    limited = stream(tmp_path / "list.txt", max_seconds=1)
    assert sorted(epoch(limited)[0].ids) == ["fine.wav", "short.wav"]
    assert {clip.line: clip.cause for clip in left_out_clips(limited)} == {
        1: "too short for one frame of `mel`: 0.00907 s",
        4: "longer than max_seconds: 1.36 s",
    }
    with pytest.raises(DataError, match=r"no clip 'long.wav'.*longer than max_seconds"):
        fetch(limited, "long.wav")
    with pytest.raises(DataError, match=r"no clips to serve.*4 shorter than min_seconds"):
        stream(tmp_path / "list.txt", min_seconds=5)
