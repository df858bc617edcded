import numpy as np
import pytest
import soundfile

from tests.support import streams
from tests.support.spectra import bank, power


def log_mel(audio, n_mels=80):
    mel = bank(16000, 400, n_mels) @ power(audio, 400, 160, 200)[:, :-1]
    logs = np.log10(np.maximum(mel, 1e-10))
    return (np.maximum(logs, logs.max() - 8) + 4) / 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("whisper"), np.random.default_rng(0)
    clips = {"loud": (9000, 20_000), "quiet": (23_456, 200), "full": (480_000, 3000)}
    for name, (size, peak) in (clips | {"long": (480_001, 1)}).items():
        soundfile.write(folder / f"{name}.wav", rng.integers(-peak, peak, size, np.int16), 16000)
        with (folder / "list.txt").open("a", encoding="utf-8") as manifest:
            manifest.write(f"{name}.wav|Très {name}, 東京.\n")
    return folder


@pytest.mark.parametrize(("preset", "n_mels"), [("whisper", 80), ("whisper-128", 128)])
def test_clips_are_lengthened_to_30_seconds_before_the_mel(folder, preset, n_mels):
    fields = {"mel": {"preset": preset}}
    (batch,) = streams.epoch(streams.stream(folder / "list.txt", recipe="whisper", fields=fields))
    assert sorted(batch.ids) == ["full.wav", "loud.wav", "quiet.wav"]
    mels, texts = (batch.values[name] for name in batch.order)
    assert (mels.dtype, mels.shape) == (np.float32, (3, n_mels, 3000))
    for id, mel, text in zip(batch.ids, mels, texts, strict=True):
        audio = soundfile.read(folder / id)[0]
        expected = log_mel(np.pad(audio, (0, 480_000 - len(audio))), n_mels)
        np.testing.assert_allclose(mel, expected, 0, 1e-3)
        assert text == f"Très {id.removesuffix('.wav')}, 東京."


def test_clips_can_keep_their_own_length(folder):
    served = streams.stream(folder / "list.txt", recipe="whisper", short_clips="keep")
    values = streams.fetch(served, "quiet.wav", "loud.wav")
    assert values["mel_lengths"].tolist() == [146, 56]
    expected = log_mel(soundfile.read(folder / "quiet.wav")[0])
    np.testing.assert_allclose(values["mel"][0], expected, 0, 1e-3)


def test_any_rate_is_resampled(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 1000 * np.arange(rate) / rate) * np.hanning(rate)

    soundfile.write(tmp_path / "tone.wav", tone(44100), 44100, "FLOAT")
    (tmp_path / "list.txt").write_text("tone.wav|A tone.\n")
    (batch,) = streams.epoch(streams.stream(tmp_path / "list.txt", recipe="whisper"))
    expected = log_mel(np.pad(tone(16000), (0, 464_000)))
    np.testing.assert_allclose(batch.values["mel"][0], expected, 0, 5e-3)
