import librosa
import numpy as np
import pytest
import soundfile
import torch

from feeder import DataError, SettingsError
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
        if found is None:
            continue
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
@pytest.mark.parametrize("resampler", ["soxr", "ffmpeg", "torchaudio"])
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


def write_mels(folder, clips, extra_frames=0):
    folder.mkdir()
    rng, mels = np.random.default_rng(1), {}
    for name, audio in clips.items():
        mels[name] = rng.normal(size=(80, len(audio) // HOP + extra_frames)).astype(np.float32)
        np.save(folder / name.removesuffix(".wav"), mels[name])
    return mels


def fine_tuning(tmp_path, recipe="vocoder-fine-tuning", corpus=None, **settings):
    fields = {"mel": {"arguments": {"folder": str(tmp_path / "mels")}}}
    return open_stream(corpus or tmp_path, recipe, fields=fields, **settings)


@pytest.mark.parametrize("extra_frames", [0, 1])
def test_fine_tuning_crops_the_saved_mel_with_the_audio(tmp_path, extra_frames):
    clips = write_clips(tmp_path, [30_000, 20_011, CROP, 5000])
    mels = write_mels(tmp_path / "mels", clips, extra_frames)
    np.save(tmp_path / "mels" / "1", mels["1.wav"][None].astype(np.float64))
    (batch,) = epoch(fine_tuning(tmp_path, repeat=4))

    starts = set()
    for name, mel, wav, _, mel_loss in rows(batch):
        audio = clips[name]
        starts.add(start := start_frame(wav, np.pad(audio, (0, max(CROP - len(audio), 0)))))
        whole = np.pad(mels[name][:, : len(audio) // HOP], [(0, 0), (0, 32)])
        np.testing.assert_array_equal(mel, whole[:, start : start + 32], strict=True)
        assert_hifigan_mels(wav, None, mel_loss)
    assert len(starts) > 2


def test_fine_tuning_validates_on_mels_as_long_as_the_target(tmp_path):
    clips = write_clips(tmp_path, [20_011, 5000])
    mels = write_mels(tmp_path / "mels", clips, extra_frames=1)
    batches = epoch(fine_tuning(tmp_path, "vocoder-fine-tuning-whole"))
    assert [batch.ids for batch in batches] == [[name] for name in clips]
    for name, mel, wav, _, mel_loss in rows(*batches):
        np.testing.assert_array_equal(mel, mels[name][:, :-1])
        np.testing.assert_array_equal(wav, clips[name])
        assert mel_loss.shape == mel.shape


@pytest.mark.parametrize("listed", ["wavs/take.1.wav", "take.1"])
def test_a_mel_has_the_name_of_its_recording(tmp_path, listed):
    (tmp_path / "wavs").mkdir()
    (audio,) = write_clips(tmp_path / "wavs", [CROP]).values()
    (tmp_path / "wavs" / "0.wav").rename(tmp_path / "wavs" / "take.1.wav")
    (mel,) = write_mels(tmp_path / "mels", {"take.1.wav": audio}).values()
    (tmp_path / "list.txt").write_text(f"{listed}|Go on.\n")
    (batch,) = epoch(fine_tuning(tmp_path, corpus=tmp_path / "list.txt"))
    np.testing.assert_array_equal(batch.values["mel"][0], mel)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "Cannot read the mel .*0.npy"),
        (lambda path: path.write_bytes(b""), "Cannot read the mel"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "Cannot read the mel"),
        (lambda path: np.save(path, np.array([{}])), "Cannot read the mel"),
        (lambda path: np.save(path, np.zeros((39, 80))), r"shape \[39, 80\]"),
        (lambda path: np.save(path, np.zeros((80, 39), np.int16)), "holds int16"),
        (lambda path: np.save(path, np.zeros((80, 44))), "44"),
        (lambda path: np.save(path, np.full((80, 39), np.nan)), "NaN"),
    ],
)
def test_a_clip_with_a_bad_mel_is_replaced_or_refused(tmp_path, damage, message):
    write_mels(tmp_path / "mels", write_clips(tmp_path, [10_000, 12_000]))
    damage(tmp_path / "mels" / "0.npy")
    (batch,) = epoch(fine_tuning(tmp_path))
    assert batch.ids == ["1.wav", "1.wav"]
    with pytest.raises(DataError, match=message):
        epoch(fine_tuning(tmp_path, unreadable="raise"))


def test_a_missing_folder_of_mels_is_a_wrong_setting(tmp_path):
    write_clips(tmp_path, [10_000])
    with pytest.raises(SettingsError, match=r"no folder .*mels\. Set `fields\.mel\.arguments"):
        epoch(fine_tuning(tmp_path))
