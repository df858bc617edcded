"""Each side of the throughput benchmark: WAV files -> padded HiFi-GAN mels, on two workers.

A side is a context manager that yields an iterable. Each pass over it is an epoch of
(ids, mels [B, 80, T], lengths), with every clip read and computed anew.
"""

import functools
import itertools
import warnings
from contextlib import contextmanager

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.support import RATE, serving

WORKERS, BATCH_SIZE = 2, 32
N_FFT, HOP, PAD = 1024, 256, 384
FRAMES_AT_ONCE = 128


@functools.cache
def mel_bank():
    import librosa

    return librosa.filters.mel(sr=RATE, n_fft=N_FFT, n_mels=80, fmax=8000)


class Epochs:
    def __init__(self, epoch):
        self._epoch = epoch

    def __iter__(self):
        return iter(self._epoch())


@contextmanager
def feeder(corpus, queue_mb=128):
    from feeder import Loader

    settings = f"""
        server = {{ workers = {WORKERS}, queue_mb = {queue_mb} }}
        corpora.main.path = '{corpus.manifest}'
        streams.train = {{ recipe = "tts", batch_size = {BATCH_SIZE} }}
    """
    with serving(corpus.manifest.parent, settings) as daemon, Loader(daemon.address) as loader:
        yield Epochs(lambda: ((b.ids, b["mel"], b["mel_lengths"]) for b in loader))


# As trainers write it


class UsualClips:
    def __init__(self, paths):
        self.paths = paths
        self.bank, self.window = torch.from_numpy(mel_bank()), torch.hann_window(N_FFT)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, clip):
        from scipy.io import wavfile

        audio = torch.from_numpy(wavfile.read(self.paths[clip])[1].astype(np.float32)) / 32768
        audio = torch.nn.functional.pad(audio[None], (PAD, PAD), mode="reflect")[0]
        stft = torch.stft(audio, N_FFT, HOP, window=self.window, center=False, return_complex=True)
        magnitude = torch.sqrt(torch.view_as_real(stft).pow(2).sum(-1) + 1e-9)
        return self.paths[clip].name, torch.log(torch.clamp(self.bank @ magnitude, min=1e-5))


def usual_collate(items):
    lengths = torch.tensor([mel.shape[1] for _, mel in items])
    mels = torch.zeros(len(items), 80, lengths.max())
    for row, (_, mel) in enumerate(items):
        mels[row, :, : mel.shape[1]] = mel
    return [id for id, _ in items], mels, lengths


@contextmanager
def usual_dataloader(corpus):
    clips = UsualClips(corpus.paths)
    yield DataLoader(clips, BATCH_SIZE, True, num_workers=WORKERS, collate_fn=usual_collate)


# Tuned: what follows is shared by the tuned DataLoader, SPDL and Lhotse


class TunedMel:
    """The fastest of the mixes of NumPy, SciPy and torch that were tried.

    It works in single precision, in blocks that stay in cache, on only the bins that the bank uses.
    """

    def __init__(self):
        used = np.flatnonzero(mel_bank().any(axis=0))[-1] + 1
        self.bank = torch.from_numpy(np.ascontiguousarray(mel_bank()[:, :used]))
        window = torch.hann_window(N_FFT)
        self.windows = {np.int16: window / 32768, np.float32: window}

    def write(self, audio, out):
        padded = np.concatenate([audio[PAD:0:-1], audio, audio[-2 : -PAD - 2 : -1]], dtype="f4")
        frames = torch.from_numpy(padded).unfold(0, N_FFT, HOP)
        mel = torch.from_numpy(out)[:, : len(frames)]
        for start in range(0, len(frames), FRAMES_AT_ONCE):
            block = slice(start, start + FRAMES_AT_ONCE)
            spectrum = torch.fft.rfft(frames[block] * self.windows[audio.dtype.type]).numpy()
            # Leaving out the 1e-9 under the root saves passes, and changes only near-silence.
            magnitude = torch.from_numpy(np.abs(spectrum[:, : self.bank.shape[1]]))
            mel[:, block] = self.bank @ magnitude.T
        mel.clamp_(min=1e-5).log_()


class TunedBatches:
    """Builds a whole batch in one call, from files read at a known offset."""

    def __init__(self, corpus):
        self.corpus, self.mel = corpus, TunedMel()

    def __getitem__(self, clips):
        lengths = self.corpus.samples[clips] // HOP
        mels = self._allocate((len(clips), 80, int(lengths.max())))
        for row, clip, length in zip(mels.numpy(), clips, lengths, strict=True):
            self.mel.write(np.fromfile(self.corpus.paths[clip], np.int16, offset=44), row)
            row[:, length:] = 0
        return [self.corpus.paths[clip].name for clip in clips], mels, torch.from_numpy(lengths)

    def _allocate(self, shape):
        if torch.utils.data.get_worker_info() is None:
            return torch.empty(shape)
        # Straight in shared memory, as torch's own collate function does.
        storage = torch.UntypedStorage._new_shared(4 * int(np.prod(shape)))
        return torch.empty(0).set_(storage).view(shape)


def batches_by_length(corpus):
    def epoch():
        chance = np.random.default_rng()
        order = np.argsort(corpus.samples * chance.uniform(0.98, 1.02, len(corpus.samples)))
        batches = np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE))
        return [batches[batch] for batch in chance.permutation(len(batches))]

    return Epochs(epoch)


def tuned_workers(dataset, sampler, **options):
    tuning = {"num_workers": WORKERS, "persistent_workers": True, "prefetch_factor": 4}
    return DataLoader(dataset, batch_size=None, sampler=sampler, **tuning, **options)


@contextmanager
def tuned_dataloader(corpus):
    yield tuned_workers(TunedBatches(corpus), batches_by_length(corpus), collate_fn=tuple)


@contextmanager
def spdl(corpus):
    from spdl.pipeline import PipelineBuilder

    sampler = batches_by_length(corpus)
    steps = len(list(sampler))
    # One endless pipeline, so that it never drains between epochs.
    pipeline = (
        PipelineBuilder()
        .add_source(batch for _ in itertools.count() for batch in sampler)
        .pipe(TunedBatches(corpus).__getitem__, concurrency=WORKERS, output_order="input")
        .add_sink(4)
        .build(num_threads=WORKERS)
    )
    with pipeline.auto_stop():
        batches = iter(pipeline)
        yield Epochs(lambda: itertools.islice(batches, steps))


class LhotseBatches:
    """Lhotse's cuts and audio loading, with the tuned mel in place of its slower extractors."""

    def __init__(self):
        self.mel = TunedMel()

    def __getitem__(self, cuts):
        lengths = [cut.num_samples // HOP for cut in cuts]
        mels = np.zeros((len(cuts), 80, max(lengths)), np.float32)
        for row, cut in zip(mels, cuts, strict=True):
            self.mel.write(cut.load_audio()[0], row)
        return [cut.id for cut in cuts], torch.from_numpy(mels), torch.tensor(lengths)


@contextmanager
def lhotse(corpus):
    from lhotse import CutSet, Recording
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet([Recording.from_file(path, path.name).to_cut() for path in corpus.paths])
    warnings.filterwarnings("ignore", ".*eagerly read CutSet")  # lazy reading would be slower
    sampler = DynamicBucketingSampler(cuts, max_cuts=BATCH_SIZE, num_buckets=8, shuffle=True)
    yield tuned_workers(LhotseBatches(), sampler, collate_fn=tuple)


SIDES = {
    "Feeder, daemon on TCP": feeder,
    "DataLoader as usually written": usual_dataloader,
    "DataLoader, tuned": tuned_dataloader,
    "SPDL": spdl,
    "Lhotse": lhotse,
}
