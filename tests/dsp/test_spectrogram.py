"""Tests spectrograms and energy for every FFT size, framing and layout of arrays."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feeder._dsp.arrays import PackedClips
from feeder._dsp.spectrogram import Energy, Spectrogram
from feeder._dsp.spectrogram.settings import MelSettings, SpectrumSettings
from feeder._dsp.spectrogram.tables import supports_fft_size
from feeder._dsp.waveform import write_waveforms
from tests.dsp import reference
from tests.dsp.helpers import (
    UNTOUCHED,
    assert_close,
    assert_same_spectrum,
    compute_spectrogram,
    guarded_array,
    mel_settings,
    noise,
)

KERNEL_SIZES = sorted(
    size
    for twos in range(1, 14)
    for threes in range(8)
    for fives in range(6)
    if (size := 2**twos * 3**threes * 5**fives) <= 8192
)

either_fft = pytest.mark.parametrize("n_fft", [1024, 1022], ids=["kernel", "scipy"])


def expected_spectrum(audio, settings):
    definition = replace(
        reference.HIFIGAN,
        n_fft=settings.n_fft,
        hop=settings.hop_length,
        win=settings.win_length or settings.n_fft,
        centre=settings.framing == "center",
        from_start=settings.framing == "start",
        pad_mode=settings.pad_mode,
        emphasis=settings.preemphasis,
        subtraction=settings.spectral_subtraction,
        zeros=settings.silence_samples,
        spectrum=np.sqrt,
    )
    return reference.spectrum(audio, definition)


def check(settings, audio, spare=0):
    assert_same_spectrum(
        compute_spectrogram(settings, audio, spare), expected_spectrum(audio, settings)
    )


def test_the_kernel_takes_every_even_size_made_of_2_3_and_5():
    assert [size for size in range(2, 8193) if supports_fft_size(size)] == KERNEL_SIZES


@pytest.mark.parametrize("n_fft", [*KERNEL_SIZES, 65536, 3, 14, 375, 401, 1102])
def test_fft_size(n_fft):
    check(SpectrumSettings(n_fft=n_fft, hop_length=max(1, n_fft // 4)), noise(5 * n_fft + 40))


@either_fft
@pytest.mark.parametrize("pad_mode", ["reflect", "constant"])
@pytest.mark.parametrize("samples", [1, 2, 3, 100, 511, 512, 513])
def test_edges_of_short_clips_are_padded_as_numpy_does(n_fft, pad_mode, samples):
    check(SpectrumSettings(n_fft=n_fft, framing="center", pad_mode=pad_mode), noise(samples))


@pytest.mark.parametrize("spare", [0, 1, 15, 16, 40])
def test_every_frame_count_and_row_width(spare):
    linear = SpectrumSettings(n_fft=64, hop_length=16)
    mel = mel_settings("hifigan", n_fft=64, hop_length=16, n_mels=9)
    definition = replace(reference.HIFIGAN, n_fft=64, win=64, hop=16, mels=9)
    for frames in (*range(1, 35), 63, 64, 65, 127, 128, 129, 257):
        audio = noise(16 * frames + 5)
        check(linear, audio, spare)
        assert_close(compute_spectrogram(mel, audio, spare), reference.mel(audio, definition), 1e-4)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.data())
def test_any_framing(data):
    n_fft = data.draw(st.sampled_from([6, 16, 50, 77, 120, 256]))
    framing = SpectrumSettings(
        n_fft=n_fft,
        hop_length=data.draw(st.integers(1, n_fft)),
        win_length=data.draw(st.integers(2, n_fft)),
        framing=data.draw(st.sampled_from(["same", "center", "start"])),
        preemphasis=data.draw(st.sampled_from([0, 0.5])),
        pad_mode=data.draw(st.sampled_from(["reflect", "constant"])),
        silence_samples=data.draw(st.sampled_from([0, 1, 7, 300])),
    )
    audio = noise(data.draw(st.integers(1, 150 * framing.hop_length)))
    check(framing, audio, data.draw(st.integers(0, 20)))


@either_fft
@pytest.mark.parametrize("name", ["hifigan", "vocos", "whisper", "nemo-hifigan", "styletts2"])
def test_an_empty_clip_is_all_padding(name, n_fft):
    settings = mel_settings(name, n_fft=n_fft, win_length=n_fft)
    for spare in (0, 5):
        assert compute_spectrogram(settings, noise(0), spare).size == 0


@pytest.mark.parametrize("name", ["hifigan", "vocos", "whisper", "nemo-hifigan", "styletts2"])
def test_frames_of_ints_and_arrays(name):
    spectrogram, lengths = Spectrogram(mel_settings(name)), [1, 159, 160, 255, 256, 512, 1999]
    expected = [reference.spectrum(noise(n), reference.DEFINITIONS[name]).shape[1] for n in lengths]
    counts = [spectrogram.frames(n) for n in lengths]
    assert counts == expected
    assert {type(count) for count in counts} == {int}
    column = spectrogram.frames(np.array([0, *lengths], np.int64))
    assert column.dtype == np.int64
    assert column.tolist() == [0, *expected]


@either_fft
@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_read_only_unaligned_and_strided_audio(n_fft, dtype):
    spectrogram = Spectrogram(mel_settings("hifigan", n_fft=n_fft))
    audio = noise(20_000).astype(dtype)
    unaligned = np.frombuffer(b"?" + audio.tobytes(), dtype, offset=1)
    for view in (unaligned, np.repeat(audio, 2)[::2], audio[::-1].copy()[::-1]):
        np.testing.assert_array_equal(
            compute_spectrogram(spectrogram, view), compute_spectrogram(spectrogram, audio)
        )


@either_fft
def test_int16_equals_its_float32(n_fft):
    settings, audio = mel_settings("vocos", n_fft=n_fft), noise(20_000)
    as_float = (audio / 32768).astype(np.float32)
    np.testing.assert_array_equal(
        compute_spectrogram(settings, audio), compute_spectrogram(settings, as_float)
    )


@pytest.mark.parametrize("name", ["hifigan", "coqui"])
def test_nan_shows_in_its_own_frames_and_no_others(name):
    spectrogram, audio = Spectrogram(mel_settings(name)), (noise(9000) / 32768).astype(np.float32)
    before = compute_spectrogram(spectrogram, audio[:3000])
    audio[4000] = np.nan
    corrupted = np.isnan(reference.mel(audio, reference.DEFINITIONS[name]))
    assert 0 < corrupted.sum() < corrupted.size
    np.testing.assert_array_equal(np.isnan(compute_spectrogram(spectrogram, audio)), corrupted)
    np.testing.assert_array_equal(compute_spectrogram(spectrogram, audio[:3000]), before)


@either_fft
def test_threads_share_one_spectrogram(n_fft):
    spectrogram = Spectrogram(mel_settings("whisper", n_fft=n_fft))
    clips = [noise(200_000 + 999 * seed, seed) >> seed for seed in range(8)]
    alone = [compute_spectrogram(spectrogram, clip) for clip in clips]
    with ThreadPoolExecutor(4) as pool:
        together = pool.map(lambda clip: compute_spectrogram(spectrogram, clip), clips * 8)
    for actual, expected in zip(together, alone * 8, strict=True):
        np.testing.assert_array_equal(actual, expected)


@either_fft
@pytest.mark.parametrize(
    "out",
    [
        np.full((80, 9), UNTOUCHED),
        np.full((79, 10), UNTOUCHED),
        np.full((81, 10), UNTOUCHED),
        np.full(800, UNTOUCHED),
        np.full((1, 80, 10), UNTOUCHED),
        np.full((80, 10), UNTOUCHED, np.int32),
        np.full((80, 10), UNTOUCHED, order="F"),
        np.full((80, 20), UNTOUCHED)[:, :10],
        np.frombuffer(UNTOUCHED.tobytes() * 800, np.float32).reshape(80, 10),
    ],
)
def test_an_invalid_row_is_rejected_untouched(n_fft, out):
    with pytest.raises(ValueError, match="out="):
        Spectrogram(mel_settings("hifigan", n_fft=n_fft)).write(noise(2560), out)
    assert (out == UNTOUCHED).all()


@either_fft
@pytest.mark.parametrize(
    "audio",
    [np.zeros(999), np.zeros(999, np.int32), np.zeros(999, ">i2"), np.zeros((2, 999), "f4")],
)
def test_invalid_audio_is_rejected(n_fft, audio):
    with pytest.raises(ValueError, match="audio="):
        Spectrogram(mel_settings("hifigan", n_fft=n_fft)).write(audio, np.empty((80, 10), "f4"))


def test_a_linear_spectrogram_takes_spectral_subtraction():
    check(SpectrumSettings(spectral_subtraction=0.5), noise(9000), 3)


@either_fft
@pytest.mark.parametrize("samples", [1, 300, 40_000])
def test_energy_is_the_root_of_the_summed_power(n_fft, samples):
    settings = SpectrumSettings(n_fft=n_fft, framing="center")
    energy, audio = Energy(settings), noise(samples)
    audio[10_000:20_000] = 0
    expected = np.sqrt((expected_spectrum(audio, settings) ** 2).sum(axis=0).clip(min=1e-10))
    out, check_surroundings = guarded_array(energy.frames(samples) + 3)
    energy.write(audio, out, pad=-1)
    check_surroundings()
    np.testing.assert_allclose(out, [*expected, -1, -1, -1], rtol=1e-5)
    with pytest.raises(ValueError, match="out="):
        energy.write(audio, out[4:])


def packed_clips(dtype=np.int16):
    """Return clips of many lengths in row order, and the same clips packed in reverse order."""
    lengths = [2048, 2047, 700, 0, 1, 70_000, 2048]
    clips = [noise(samples, seed) >> seed for seed, samples in enumerate(lengths)]
    clips = clips if dtype == np.int16 else [clip / np.float32(32768) for clip in clips]
    edges, rows = np.cumsum([0, *lengths]), np.arange(len(clips))[::-1]
    return clips[::-1], PackedClips(
        np.concatenate(clips), np.stack([edges[:-1], edges[1:], rows], 1)
    )


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
@pytest.mark.parametrize(
    "settings", [SpectrumSettings(), *map(mel_settings, ["hifigan", "whisper", "tacotron"])]
)
def test_rows_written_together_equal_rows_written_alone(settings, dtype):
    spectrogram, (clips, packed) = Spectrogram(settings), packed_clips(dtype)
    out, check_surroundings = guarded_array(
        len(clips), spectrogram.bins, spectrogram.frames(70_000)
    )
    spectrogram.write_rows(packed, out, pad=-3)
    check_surroundings()
    for clip, row in zip(clips, out, strict=True):
        frames = spectrogram.frames(len(clip))
        np.testing.assert_array_equal(row[:, :frames], compute_spectrogram(spectrogram, clip))
        assert (row[:, frames:] == -3).all()


@pytest.mark.parametrize(
    "pair",
    [
        (mel_settings("hifigan"), mel_settings("hifigan-loss")),
        (MelSettings(n_mels=20, fmax=900), MelSettings(n_mels=100, dynamic_range=3)),
        (SpectrumSettings(), MelSettings(fmax=4000)),
        (MelSettings(), SpectrumSettings()),
    ],
)
def test_sharing_an_fft_changes_no_bit(pair):
    spectrograms, (clips, packed) = [*map(Spectrogram, pair)], packed_clips()
    guards = [guarded_array(len(clips), s.bins, 280 + 9 * n) for n, s in enumerate(spectrograms)]
    outputs = [(out, -n) for n, (out, _) in enumerate(guards)]
    Spectrogram.paired_with(*spectrograms).write_rows(packed, *outputs)
    for spectrogram, (out, pad), (_, check) in zip(spectrograms, outputs, guards, strict=True):
        check()
        spectrogram.write_rows(packed, expected := np.empty_like(out), pad=pad)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "change", [{"power": 2}, {"power_offset": 1e-9}, {"win_length": 800}, {"preemphasis": 0.9}]
)
def test_spectrograms_that_differ_before_the_mel_bank_share_nothing(change):
    plain, changed = Spectrogram(MelSettings()), Spectrogram(MelSettings(**change))
    assert plain.paired_with(changed) is changed.paired_with(plain) is None


def test_waveforms_written_together():
    clips, packed = packed_clips()
    out, check_surroundings = guarded_array(len(clips), 70_000)
    write_waveforms(packed, out, -3)
    check_surroundings()
    for clip, row in zip(clips, out, strict=True):
        np.testing.assert_array_equal(row[: len(clip)], reference.emphasised(clip, 0))
        assert (row[len(clip) :] == -3).all()


@pytest.mark.parametrize(
    ("samples", "span", "message"),
    [
        (noise(1280), [512, 1280, 1], "spans="),
        (noise(1024), [512, 1024, 2], "spans="),
        (noise(1024), [512, 1024, -1], "spans="),
        (noise(1000), [512, 1024, 1], "spans="),
        (noise(1024), [-1, 511, 1], "spans="),
        (noise(1024), [1024, 512, 1], "spans="),
        (np.zeros(1024), [512, 1024, 1], "audio="),
    ],
)
def test_invalid_batches_are_rejected(samples, span, message):
    clips = PackedClips(samples, np.array([[0, 512, 0], span]))
    with pytest.raises(ValueError, match=message):
        Spectrogram(SpectrumSettings()).write_rows(clips, np.empty((2, 513, 2), np.float32))
    with pytest.raises(ValueError, match=message):
        write_waveforms(clips, np.empty((2, 512), np.float32))
