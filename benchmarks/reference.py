"""Checks what a loader delivers against a slow, obvious computation in float64."""

import numpy as np
import soundfile

from benchmarks.user_function import checksum
from benchmarks.workloads import (
    FLOOR,
    GAIN_DB,
    HOP,
    LINEAR_OFFSET,
    MASK_BANDS,
    MASK_FRAMES,
    MASKS,
    MEL_OFFSET,
    N_FFT,
    PAD,
    SNR_DB,
    mel_bank,
    resample,
)

MAX_MEAN_ERROR = {"mel": 2e-3, "mel_loss": 2e-3, "spec": 1e-5, "wav": 0}
WINDOW = np.hanning(N_FFT + 1)[:-1]
# How well the gain and the noise can be estimated from one clip's mel.
GAIN_SLACK_DB, SNR_SLACK_DB = 1, 2
AUGMENTED_ROWS = 6
_SFC_SET_ORIGINAL_SAMPLERATE = 0x1500


def check_batch(workload, corpus, batch):
    """Compares the shortest row, which has the most padding. Returns its worst mean error.

    Augmented rows are random, so they have no error, and the result is None.
    """
    row = int(batch.frames.argmin())
    if workload.function_steps:
        expected = checksum(f"{batch.clips[row]:05}", workload.function_steps)
        assert batch.fields["checksum"][row] == expected, "the function's result is wrong"
    if workload.augments:
        return _check_augmented(corpus, batch)
    decoded = _decodings(corpus.paths[batch.clips[row]])
    errors = min((_errors(workload, batch, row, audio) for audio in decoded), key=max)
    for field, error in zip(workload.fields, errors, strict=True):
        assert error <= MAX_MEAN_ERROR[field], f"`{field}` is off by {error}"
    return max(errors)


def reference(field, audio):
    if field == "wav":
        return audio
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(audio, PAD, "reflect"), N_FFT)[::HOP]
    power = np.abs(np.fft.rfft(frames * WINDOW)).T ** 2
    if field == "spec":
        return np.sqrt(power + LINEAR_OFFSET)
    return np.log(np.maximum(mel_bank(field) @ np.sqrt(power + MEL_OFFSET), FLOOR))


def _decodings(path):
    """Yields a file's mono samples at `RATE`. Opus may be decoded at its own rate or at 48 kHz."""
    audio, rate = soundfile.read(path, always_2d=True)
    yield resample(audio.mean(axis=1), rate)
    if path.suffix == ".opus":
        audio, ffi, library = np.empty(len(audio) * 48_000 // rate), soundfile._ffi, soundfile._snd
        with soundfile.SoundFile(path) as file:  # soundfile has no method for this command
            library.sf_command(file._file, _SFC_SET_ORIGINAL_SAMPLERATE, ffi.new("int*", 48_000), 4)
            library.sf_readf_double(file._file, ffi.from_buffer("double[]", audio), len(audio))
        yield resample(audio, 48_000)


def _errors(workload, batch, row, audio):
    if workload.crop:
        start = audio.astype("f4").tobytes().find(batch.fields["wav"][row].numpy().tobytes())
        assert start >= 0, f"the crop is no part of {batch.ids[row]}"
        audio = audio[start // 4 :][: workload.crop]
    assert batch.frames[row] == len(audio) // HOP, f"{batch.ids[row]} has the wrong length"
    errors = []
    for field in workload.fields:
        expected = reference(field, audio)
        found = _unpadded(field, batch.fields[field][row].numpy(), expected.shape[-1])
        errors.append(float(np.abs(found - expected).mean()))
    return errors


def _unpadded(field, values, length):
    values, padding = np.split(values, [length], axis=-1)
    assert values.dtype == np.float32, f"`{field}` is {values.dtype}"
    assert not padding.any(), f"the padding of `{field}` is not zero"
    return values


def _check_augmented(corpus, batch):
    """Recovers the masks, the gain and the noise of a few rows, and checks their ranges."""
    assert batch.fields["mel"].is_contiguous(), "`mel` is only a transposed view"
    drawn = []
    for row, clip in enumerate(batch.clips[:AUGMENTED_ROWS]):
        (audio,) = _decodings(corpus.paths[clip])
        assert batch.frames[row] == len(audio) // HOP, f"{batch.ids[row]} has the wrong length"
        mel = _unpadded("mel", batch.fields["mel"][row].numpy().T, len(audio) // HOP)
        frames, bands = np.ptp(mel, axis=0) == 0, np.ptp(mel, axis=1) == 0
        assert frames.sum() <= MASKS * MASK_FRAMES, f"{frames.sum()} frames are masked"
        assert bands.sum() <= MASKS * MASK_BANDS, f"{bands.sum()} bands are masked"
        gain, snr = _estimate_gain_and_snr(audio, mel, ~bands[:, None] & ~frames)
        assert _is_within(gain, GAIN_DB, GAIN_SLACK_DB), f"the gain is {gain:.1f} dB"
        assert _is_within(snr, SNR_DB, SNR_SLACK_DB), f"the noise is at {snr:.1f} dB SNR"
        drawn.append((frames.sum(), bands.sum(), gain, snr))
    frames, bands, gains, snrs = np.transpose(drawn)
    assert frames.any(), "no frames are masked"
    assert bands.any(), "no bands are masked"
    if len(drawn) == AUGMENTED_ROWS:
        assert np.ptp(gains) > 0.3, "all rows have the same gain"
        assert np.ptp(snrs) > 0.6, "all rows have the same noise level"


def _estimate_gain_and_snr(audio, mel, unmasked):
    """The cells where the clean clip is loudest show the gain, and the quietest show the noise."""
    # The mean mel of white noise with a variance of 1, whose magnitudes are Rayleigh distributed.
    white = mel_bank("mel").sum(axis=1, keepdims=True) * np.sqrt(np.sum(WINDOW**2) * np.pi / 4)
    clean, found = ((np.exp(each) / white)[unmasked] for each in (reference("mel", audio), mel))
    quiet, loud = np.quantile(clean, [0.03, 0.98])
    gain = np.median((found / clean)[clean >= loud])
    noise_power = np.mean(found[clean <= quiet] / gain) ** 2 - np.mean(clean[clean <= quiet]) ** 2
    return 20 * np.log10(gain), 10 * np.log10(np.mean(audio**2) / max(noise_power, 1e-20))


def _is_within(value, bounds, slack):
    return bounds[0] - slack <= value <= bounds[1] + slack
