"""What the loaders are asked to make, and the float64 check of what they deliver."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from benchmarks.support import RATE, make_corpus, read_corpus

N_FFT, HOP, PAD = 1024, 256, 384
MEL_OFFSET, LINEAR_OFFSET, FLOOR = 1e-9, 1e-6, 1e-5
# Besides these mels, given by their highest frequency, a field is "spec" or "wav".
MELS = {"mel": 8000, "mel_loss": RATE / 2}
MAX_MEAN_ERROR = {"mel": 2e-3, "mel_loss": 2e-3, "spec": 1e-5, "wav": 0}


class Workload(NamedTuple):
    """A task for the loaders: the corpus to read, and the fields and batch size to deliver."""

    title: str
    recipe: str
    fields: tuple[str, ...]
    batch_size: int = 32
    crop: int = 0
    suffix: str = "wav"
    rate: int = RATE
    clips: int = 2048
    shared_memory: bool = True
    queue_mb: int = 128
    can_store: bool = False


WORKLOADS = {
    "tts": Workload("WAV to mel, daemon on TCP", "tts", ("mel",), shared_memory=False),
    "vits": Workload("WAV to spectrogram and wave", "vits", ("spec", "wav"), queue_mb=512),
    "crops": Workload("Vocoder crops", "vocoder", ("mel", "mel_loss", "wav"), 16, crop=8192),
    "flac": Workload(
        "FLAC, resampled, to mel",
        "tts",
        ("mel",),
        suffix="flac",
        rate=24_000,
        clips=512,
        can_store=True,
    ),
}


class BenchBatch(NamedTuple):
    """A batch from any of the compared loaders, in a common form."""

    ids: list[str]
    fields: dict  # of padded tensors
    frames: np.ndarray  # in each row

    @property
    def seconds(self):
        return int(self.frames.sum()) * HOP / RATE


def add_corpus_options(parser):
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--recordings", type=Path, help="a folder of WAV files; else noise")
    parser.add_argument("--clips", type=int, help="in place of each workload's own number")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the corpora between runs")


@contextlib.contextmanager
def corpora(options):
    """Yields a function that returns a workload's corpus, and generates it on first use."""

    def corpus_for(workload):
        clips = options.clips or workload.clips
        source = options.recordings.resolve().name if options.recordings else "noise"
        folder = Path(options.keep or scratch).resolve() / f"{source}-{clips}-{workload.suffix}"
        if (folder / "samples.npy").exists():
            return read_corpus(folder)
        folder.mkdir(parents=True, exist_ok=True)
        return make_corpus(folder, clips, options.recordings, workload.suffix, workload.rate)

    with tempfile.TemporaryDirectory() as scratch:
        yield corpus_for


@functools.cache
def mel_bank(field):
    """Returns Slaney's 80 filters. librosa would add Numba to the peers' memory."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(MELS[field] / 1000) / step, 82)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    bins = np.fft.rfftfreq(N_FFT, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(bins, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def reference(field, audio):
    if field == "wav":
        return audio
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(audio, PAD, "reflect"), N_FFT)[::HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(N_FFT + 1)[:-1])).T ** 2
    if field == "spec":
        return np.sqrt(power + LINEAR_OFFSET)
    return np.log(np.maximum(mel_bank(field) @ np.sqrt(power + MEL_OFFSET), FLOOR))


def check_batch(workload, corpus, batch):
    """Compares the shortest row, which has the most padding. Returns its worst mean error."""
    row = int(batch.frames.argmin())
    audio = soundfile.read(corpus.manifest.parent / batch.ids[row])[0]
    if workload.rate != RATE:
        audio = resample(audio, workload.rate)
    if workload.crop:
        start = audio.astype("f4").tobytes().find(batch.fields["wav"][row].numpy().tobytes())
        assert start >= 0, f"the crop is no part of {batch.ids[row]}"
        audio = audio[start // 4 :][: workload.crop]
    assert batch.frames[row] == len(audio) // HOP, f"{batch.ids[row]} has the wrong length"
    errors = []
    for field in workload.fields:
        expected, found = reference(field, audio), batch.fields[field][row].numpy()
        found, padding = np.split(found, [expected.shape[-1]], axis=-1)
        errors.append(float(np.abs(found - expected).mean()))
        assert errors[-1] <= MAX_MEAN_ERROR[field], f"`{field}` is off by {errors[-1]}"
        assert found.dtype == np.float32, f"`{field}` is {found.dtype}"
        assert not padding.any(), f"the padding of `{field}` is not zero"
    return max(errors)


def resample(audio, rate):
    """Resamples with soxr's HQ filter, to the length that librosa would give."""
    resampled = soxr.resample(audio, rate, RATE, "HQ")
    missing = -(-len(audio) * RATE // rate) - len(resampled)
    return np.concatenate([resampled, np.zeros(missing, audio.dtype)]) if missing else resampled
