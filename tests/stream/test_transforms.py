"""Transforms of the recording, and SpecAugment."""

import librosa
import numpy as np
import pytest
import scipy.signal
import soundfile

from feeder import SettingsError
from tests.support.streams import epoch, fetch

RATE = 16_000
WAV = {"kind": "waveform", "sample_rate": RATE}
BOTH = {"wav": WAV, "clean": WAV | {"transforms": []}}


@pytest.fixture(scope="module")
def tone(tmp_path_factory):
    """Half a second at 400 Hz, between silences."""
    folder = tmp_path_factory.mktemp("tone")
    samples = np.pad(0.25 * np.sin(2 * np.pi * 400 * np.arange(RATE // 2) / RATE), 4000)
    soundfile.write(folder / "tone.wav", samples, RATE)
    return folder


def draws(stream):
    for batch in epoch(stream):
        yield {name: values[0] for name, values in batch.values.items()}


def test_trim_gain_and_preemphasis_run_in_order_and_the_mel_follows(make, tone):
    transforms = [
        {"kind": "trim", "top_db": 15, "frame_length": 512, "hop_length": 128},
        {"kind": "gain", "peak": 1, "scale": 0.95},
        {"kind": "preemphasis"},
    ]
    mel = {"kind": "mel", "preset": "tacotron"}
    batch = fetch(make(tone, BOTH | {"mel": mel}, transforms=transforms), "tone.wav")
    trimmed, _ = librosa.effects.trim(
        batch["clean"][0], top_db=15, frame_length=512, hop_length=128
    )
    expected = scipy.signal.lfilter([1, -0.97], [1], 0.95 * trimmed / np.abs(trimmed).max())
    np.testing.assert_allclose(batch["wav"][0], expected, atol=1e-6)
    assert batch["mel"].shape[-1] == batch["mel_lengths"].item() == 1 + len(trimmed) // 200


def test_noise_has_its_snr(make, tone):
    stream = make(tone, BOTH, transforms=[{"kind": "noise", "snr_db": 12}])
    (row,) = draws(stream)
    ratio = np.linalg.norm(row["clean"]) / np.linalg.norm(row["wav"] - row["clean"])
    assert 20 * np.log10(ratio) == pytest.approx(12, abs=1e-3)


def test_gain_is_drawn_from_its_range_with_its_probability(make, tone):
    gain = {"kind": "gain", "db": [-12, -6], "probability": 0.5}
    stream = make(tone, BOTH, transforms=[gain], batch_size=1, repeat=200)
    gains = np.array([20 * np.log10(r["wav"].max() / r["clean"].max()) for r in draws(stream)])
    changed = gains[gains != 0]
    assert 75 < len(changed) < 125
    assert -12.001 < changed.min() < -11.5
    assert -6.5 < changed.max() < -5.999


def test_speed_changes_length_and_pitch_alike_at_every_rate(make, tone):
    fields = {"wav": WAV, "low": WAV | {"sample_rate": 8000}}
    stream = make(tone, fields, transforms=[{"kind": "speed"}], batch_size=1, repeat=5)
    factors = set()
    for row in draws(stream):
        factor = RATE / len(row["wav"])
        peak = np.abs(np.fft.rfft(row["wav"], 8 * RATE)).argmax() / 8
        assert 0.899 < factor < 1.101
        assert peak == pytest.approx(400 * factor, abs=0.5)
        assert len(row["low"]) == -(-len(row["wav"]) // 2)
        factors.add(factor)
    assert len(factors) == 5


def test_masks_cover_whole_bands_and_frames_within_their_limits(make, corpus):
    masks = {"time": 1, "time_width": 10, "frequency": 1, "frequency_width": 6, "value": 99}
    stream = make(corpus, {"mel": {"kind": "mel", "masks": masks}, "clean": {"kind": "mel"}})
    widths = []
    for batch in epoch(stream):
        values = batch.values
        for mel, clean, n in zip(
            values["mel"], values["clean"], values["mel_lengths"], strict=True
        ):
            masked = mel != clean
            bands, frames = masked[:, :n].all(axis=1), masked.all(axis=0)
            assert (mel[masked] == 99).all()
            assert not masked[:, n:].any()
            assert (masked[:, :n] == bands[:, None] | frames[:n]).all()
            assert frames.sum() <= 0.2 * n
            widths.append((bands.sum(), frames.sum()))
    assert (np.max(widths, axis=0) <= (6, 10)).all()
    assert (np.max(widths, axis=0) >= (4, 5)).all()


def test_augmentation_repeats_by_epoch_and_spares_fetch(make, tone):
    transforms = [{"kind": "noise", "snr_db": [0, 9]}, {"kind": "speed"}]
    fields = BOTH | {"mel": {"kind": "mel", "masks": {"value": 99}}}
    stream = make(tone, fields, transforms=transforms)
    first, again, second = (epoch(stream, n)[0].values["wav"].tobytes() for n in (0, 0, 1))
    assert first == again != second
    batch = fetch(stream, "tone.wav")
    np.testing.assert_allclose(batch["wav"][0, 100:-100], batch["clean"][0, 100:-100], atol=2e-2)
    assert batch["mel"].max() < 99


def test_a_function_as_a_transform(make, tone):
    code = "def echo(samples, rate, generator, times):\n    return np.tile(samples, times)"
    transform = {"kind": "function", "function": "mine:echo", "arguments": {"times": 2}}
    batch = fetch(make(tone, BOTH, code, transforms=[transform]), "tone.wav")
    np.testing.assert_array_equal(batch["wav"], np.tile(batch["clean"], 2))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ({"kind": "gian"}, "transform 1: `kind = 'gian'` is not valid. Expected one of 'trim'"),
        ({"kind": "gain", "bd": 1}, "unknown setting `bd`"),
        ({"kind": "noise"}, "`snr_db` is missing"),
        ({"kind": "speed", "factor": [0.9, 1, 1.1]}, "`factor = .*` is not valid"),
        ("trim", "must be a table"),
    ],
)
def test_a_bad_transform_is_refused(make, tone, transform, message):
    with pytest.raises(SettingsError, match=message):
        make(tone, BOTH, transforms=[transform])
