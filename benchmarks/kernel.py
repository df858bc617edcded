"""Compares the spectrogram kernel on one core with librosa and torch.stft.

    python -m benchmarks.kernel [FOLDER_OF_WAVS]

Every side turns int16 clips in memory into rows of a padded batch. They take turns and are timed
in thread CPU time, so the ratios hold on a busy machine better than the speeds do.
"""

import argparse
import statistics
import time
from pathlib import Path

import librosa
import msgspec
import numpy as np
import soundfile
import torch
from threadpoolctl import threadpool_limits

from feeder._dsp.spectrogram import Spectrogram
from feeder._dsp.spectrogram.settings import PRESETS, MelSettings, SpectrumSettings

CLIPS = 32

# The peers below know these presets' convention only: "same" framing, magnitudes, natural log.
CASES = [("hifigan", MelSettings), ("gpt-sovits", MelSettings), ("vits", SpectrumSettings)]


def mel_bank(settings):
    if not isinstance(settings, MelSettings):
        return None
    return librosa.filters.mel(
        sr=settings.sample_rate, n_fft=settings.n_fft, n_mels=settings.n_mels, fmax=settings.fmax
    )


def librosa_writer(settings):
    bank = mel_bank(settings)

    def write(audio, out):
        signal = np.pad(audio / np.float32(32768), settings.edge_samples, mode="reflect")
        stft = librosa.stft(
            signal, n_fft=settings.n_fft, hop_length=settings.hop_length, center=False
        )
        values = np.sqrt(stft.real**2 + stft.imag**2 + settings.power_offset)
        if bank is not None:
            values = np.log(np.maximum(bank @ values, settings.log_floor))
        fill_row(out, values)

    return write


def torch_writer(settings):
    bank, window = mel_bank(settings), torch.hann_window(settings.n_fft)

    def write(audio, out):
        signal = torch.from_numpy(audio)[None] / 32768
        signal = torch.nn.functional.pad(signal, [settings.edge_samples] * 2, mode="reflect")[0]
        stft = torch.stft(
            signal,
            settings.n_fft,
            settings.hop_length,
            window=window,
            center=False,
            return_complex=True,
        )
        values = (stft.real.square() + stft.imag.square()).add_(settings.power_offset).sqrt_()
        if bank is not None:
            values = (torch.from_numpy(bank) @ values).clamp_(min=settings.log_floor).log_()
        fill_row(out, values.numpy())

    return write


def fill_row(out, values):
    out[:, : values.shape[1]] = values
    out[:, values.shape[1] :] = 0


def read_clips(folder):
    """Returns the folder's first clips, or noise of similar lengths. Rates do not matter here."""
    if folder is None:
        random = np.random.default_rng(0)
        lengths = random.integers(140_000, 150_000, CLIPS)
        return [random.integers(-9000, 9000, length, dtype=np.int16) for length in lengths]
    paths = sorted(folder.rglob("*.wav"))[:CLIPS]
    if not paths:
        raise SystemExit(f"{folder} holds no .wav files")
    return [soundfile.read(path, dtype="int16", always_2d=True)[0][:, 0].copy() for path in paths]


def measure(settings: SpectrumSettings, clips, rounds):
    """Returns each side's speed, in seconds of audio per second."""
    spectrogram = Spectrogram(settings)
    writers = {
        "feeder": spectrogram.write,
        "librosa": librosa_writer(settings),
        "torch.stft": torch_writer(settings),
    }
    shape = len(clips), spectrogram.bins, spectrogram.frames(max(map(len, clips)))
    batches = {name: np.empty(shape, np.float32) for name in writers}
    seconds = {name: [] for name in writers}
    for _ in range(1 + rounds):
        for name, write in writers.items():
            start = time.thread_time()
            for clip, row in zip(clips, batches[name], strict=True):
                write(clip, row)
            seconds[name].append(time.thread_time() - start)
    for batch in batches.values():
        np.testing.assert_allclose(batch, batches["feeder"], atol=4e-3)
    audio_seconds = sum(map(len, clips)) / settings.sample_rate
    # The first round compiles and faults pages in.
    return {name: audio_seconds / statistics.median(times[1:]) for name, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="WAV files; default: generated noise")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    clips = read_clips(arguments.folder)
    torch.set_num_threads(1)

    print(f"{'':20}{'side':12}{'audio s/s':>10}{'feeder is':>11}")
    for preset, kind in CASES:
        values = {k: v for k, v in PRESETS[preset].items() if k in kind.__struct_fields__}
        with threadpool_limits(1):  # thread CPU time would miss the work of BLAS's own threads
            speeds = measure(msgspec.convert(values, kind), clips, arguments.rounds)
        case = f"{preset} {'mel' if kind is MelSettings else 'linear'}"
        for name, speed in speeds.items():
            print(f"{case:20}{name:12}{speed:10,.0f}{speeds['feeder'] / speed:10.1f}x")


if __name__ == "__main__":
    main()
