"""What the loaders are asked to make, and the corpora that they make it from."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr

from benchmarks.support import RATE, make_corpus, make_shards, read_corpus
from benchmarks.user_function import steps_for

N_FFT, HOP, PAD = 1024, 256, 384
MEL_OFFSET, LINEAR_OFFSET, FLOOR = 1e-9, 1e-6, 1e-5
# Besides these mels, given by their highest frequency, a field is "spec" or "wav".
MELS = {"mel": 8000, "mel_loss": RATE / 2}
GAIN_DB, SNR_DB = (-12, -3), (10, 30)
MASKS, MASK_FRAMES, MASK_SHARE, MASK_BANDS = 2, 40, 0.2, 15  # two masks on each axis


class Workload(NamedTuple):
    """A task for the loaders: the corpus to read, and the fields and batch size to deliver."""

    title: str
    recipe: str = "tts"
    fields: tuple[str, ...] = ("mel",)
    batch_size: int = 32
    crop: int = 0
    augments: bool = False  # gain, noise and masks, with time as the first axis of a row
    function_seconds: float = 0  # of pure Python for each clip
    function_steps: int = 0  # the work that takes so long, which `chosen_workloads` measures
    encoding: str = "wav"
    rate: int = RATE
    clips: int = 2048
    in_shards: bool = False  # Feeder and WebDataset read tar shards, and the others use soundfile
    shared_memory: bool = True
    queue_mb: int = 128
    can_store: bool = False
    bucket_url: str = ""  # where Feeder reads the shards, if not on disk
    web_url: str = ""  # the same bucket, for loaders that read it as a web server


_sharded = functools.partial(Workload, in_shards=True, clips=512)
WORKLOADS = {
    "tts": Workload("WAV to mel, daemon on TCP", shared_memory=False),
    "vits": Workload("WAV to spectrogram and wave", "vits", ("spec", "wav"), queue_mb=512),
    "crops": Workload("Vocoder crops", "vocoder", ("mel", "mel_loss", "wav"), 16, crop=8192),
    "flac": Workload(
        "FLAC, resampled, to mel", encoding="flac", rate=24_000, clips=512, can_store=True
    ),
    "stereo": _sharded("48 kHz 24-bit stereo WAV", encoding="stereo24", rate=48_000, clips=256),
    "augment": _sharded("Gain, noise and masks", augments=True),
    "opus": _sharded("Opus at 24 kHz", encoding="opus", rate=24_000, clips=256),
    "mp3": _sharded("MP3 at 24 kHz", encoding="mp3", rate=24_000),
    "function": _sharded("A Python function, 2 ms a clip", function_seconds=0.002),
}


class BenchBatch(NamedTuple):
    """A batch from any of the compared loaders, in a common form."""

    ids: list[str]  # file names, with or without their suffix
    fields: dict  # of padded tensors
    frames: np.ndarray  # in each row

    @property
    def seconds(self):
        return int(self.frames.sum()) * HOP / RATE

    @property
    def clips(self):
        """Returns each row's place in the corpus."""
        return [int(name.partition(".")[0]) for name in self.ids]


def add_common_options(parser):
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--recordings", type=Path, help="a folder of WAV files; else noise")
    parser.add_argument("--clips", type=int, help="in place of each workload's own number")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the corpora between runs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="of each turn, at least")
    parser.add_argument("--json", type=Path, help="where to write the results")


@contextlib.contextmanager
def chosen_workloads(options):
    """Yields each chosen workload's name, settings and corpus. Missing corpora are generated."""

    def prepare(name):
        workload = WORKLOADS[name]
        if workload.function_seconds:
            workload = workload._replace(function_steps=steps_for(workload.function_seconds))
        clips = options.clips or workload.clips
        source = options.recordings.resolve().name if options.recordings else "noise"
        folder = Path(options.keep or scratch).resolve() / f"{source}-{clips}-{workload.encoding}"
        if not (folder / "samples.npy").exists():
            folder.mkdir(parents=True, exist_ok=True)
            make_corpus(folder, clips, options.recordings, workload.encoding, workload.rate)
        corpus = read_corpus(folder)
        if workload.in_shards and not corpus.shards.exists():
            make_shards(corpus)
        return name, workload, corpus

    with tempfile.TemporaryDirectory() as scratch:
        yield [prepare(name) for name in options.workloads]


@functools.cache
def mel_bank(field):
    """Returns Slaney's 80 filters. librosa would add Numba to the peers' memory."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(MELS[field] / 1000) / step, 82)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    bins = np.fft.rfftfreq(N_FFT, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(bins, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def resample(audio, rate):
    """Resamples with soxr's HQ filter, to the length that librosa would give."""
    if rate == RATE:
        return audio
    resampled = soxr.resample(audio, rate, RATE, "HQ")
    missing = -(-len(audio) * RATE // rate) - len(resampled)
    return np.concatenate([resampled, np.zeros(missing, audio.dtype)]) if missing else resampled
