import librosa
import numpy as np
import pytest
import soundfile
import torch

from tests.support.streams import epoch
from tests.support.vocoders import HOP, as_tuple, bytes_read, open_stream, rows, start_frame

RATE, CROP = 22050, 8192


def write_clips(folder, lengths, suffix="wav", rate=RATE):
    rng, clips = np.random.default_rng(0), {}
    for number, length in enumerate(lengths):
        samples = rng.integers(-9000, 9000, length, np.int16)
        soundfile.write(folder / f"{number}.{suffix}", samples, rate)
        clips[f"{number}.{suffix}"] = samples / np.float32(32768)
    return clips


def assert_hifigan_mels(audio, mel, mel_loss):
    """By HiFi-GAN's steps, with torch's STFT and librosa's filters."""
    padded = torch.from_numpy(np.pad(audio, 384, "reflect"))
    window = torch.hann_window(1024)
    spectrum = torch.stft(padded, 1024, HOP, window=window, center=False, return_complex=True)
    magnitudes = np.sqrt(spectrum.abs().numpy() ** 2 + 1e-9)
    for found, fmax in ((mel, 8000), (mel_loss, None)):
        bank = librosa.filters.mel(sr=RATE, n_fft=1024, n_mels=80, fmax=fmax)
        np.testing.assert_allclose(found, np.log(np.maximum(bank @ magnitudes, 1e-5)), atol=1e-4)


@pytest.mark.parametrize("peak", [None, 0.95])
def test_crops_are_those_of_hifigan(tmp_path, peak):
    clips = write_clips(tmp_path, [30_000, 20_011, CROP, 5000])
    transforms = [{"kind": "gain", "peak": peak}] if peak else []
    (batch,) = epoch(open_stream(tmp_path, "vocoder", transforms=transforms))

    mels, wavs, names, mels_loss = as_tuple(batch)
    assert (mels.shape, wavs.shape, mels_loss.shape) == ((4, 80, 32), (4, CROP), (4, 80, 32))
    assert {mels.dtype, wavs.dtype, mels_loss.dtype} == {np.dtype(np.float32)}
    assert sorted(names) == sorted(clips)
    for _, mel, wav, name, mel_loss in rows(batch):
        audio = clips[name]
        if peak:
            audio = audio / np.abs(audio).max() * np.float32(peak)
        start_frame(wav, np.pad(audio, (0, max(CROP - len(audio), 0))))
        assert_hifigan_mels(wav, mel, mel_loss)


@pytest.mark.parametrize(("suffix", "most"), [("wav", 2 * CROP + 512), ("flac", 150_000)])
def test_only_the_crop_is_read(tmp_path, suffix, most):
    write_clips(tmp_path, [120 * RATE] * 2, suffix)  # 5 MB each; FLAC is fetched with a margin
    stream = open_stream(tmp_path, "vocoder")
    assert 2 * CROP <= bytes_read(lambda: epoch(stream)) / 2 <= most


@pytest.mark.parametrize("rate", [8000, 24_000, 48_000, 96_000])
@pytest.mark.parametrize("resampler", ["soxr", "ffmpeg"])
def test_only_the_crop_is_resampled(tmp_path, rate, resampler):
    write_clips(tmp_path, [8 * rate, rate // 2 + 1, rate * 3 // 8], rate=rate)
    fields = {name: {"resampler": resampler} for name in ("mel", "wav", "mel_loss")}
    parts, whole = (
        open_stream(tmp_path, "vocoder", fields=fields, resample_crops=option, repeat=5)
        for option in (True, False)
    )
    (expected,), (batch,) = epoch(whole), epoch(parts)
    np.testing.assert_allclose(batch.values["wav"], expected.values["wav"], atol=1e-6, rtol=0)
    assert bytes_read(lambda: epoch(parts)) / 15 < 1.3 * 2 * CROP * rate / RATE


def test_another_model_takes_its_presets_and_any_rate(tmp_path):
    write_clips(tmp_path, [20_000] * 3, rate=16000)
    fields = {name: {"preset": "bigvgan-24k"} for name in ("mel", "mel_loss")}
    (batch,) = epoch(open_stream(tmp_path, "vocoder", fields=fields, crop_frames=40))
    assert [np.shape(each) for each in as_tuple(batch)] == [
        *((3, 100, 40), (3, 40 * HOP), (3,), (3, 100, 40))
    ]


def test_whole_clips_come_one_by_one_in_order(tmp_path):
    clips = write_clips(tmp_path, [20_011, 5000, 9000])
    batches = epoch(open_stream(tmp_path, "vocoder-whole"))
    assert [batch.ids for batch in batches] == [[name] for name in clips]
    for _, mel, wav, name, mel_loss in rows(*batches):
        np.testing.assert_array_equal(wav, clips[name])
        assert_hifigan_mels(wav, mel, mel_loss)
