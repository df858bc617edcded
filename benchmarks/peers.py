"""One adapter for each loader, on two workers.

An adapter is a context manager that takes a workload and a corpus, and yields an endless iterator
of batches, with every clip read and computed anew. The peers never drain between epochs.
"""

import collections
import functools
import itertools
import os
import random
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.support import RATE, serving, status
from benchmarks.transforms import TunedFields, UsualClips, read_tuned, unpack, usual_collate
from benchmarks.workloads import FLOOR, HOP, LINEAR_OFFSET, MELS, N_FFT, PAD, Batch, resample

WORKERS, BATCH_SIZE = 2, 32
READERS = 64  # for a slow disk


def feeder_settings(work, corpus, workers=WORKERS):
    return f"""
        server.workers = {workers}
        server.queue_mb = {work.queue_mb}
        server.shared_memory = {str(work.shared_memory).lower()}
        corpora.main.path = '{corpus.manifest}'
        streams.train.recipe = "{work.recipe}"
        streams.train.batch_size = {work.batch_size}
    """


@contextmanager
def feeder(work, corpus, **options):
    with feeder_loader(work, corpus, **options) as batches:
        yield as_batches(work, batches)


def as_batches(work, batches):
    lengths = f"{work.fields[0]}_lengths"
    return (Batch(batch.ids, batch, batch[lengths].numpy()) for batch in batches)


@contextmanager
def feeder_loader(work, corpus, workers=WORKERS, store=False, environment=None):
    """Gives what a trainer gets, epoch after epoch."""
    from feeder import Loader

    settings = feeder_settings(work, corpus, workers)
    with tempfile.TemporaryDirectory() as empty:
        if store:
            settings += f"server.store = '{empty}'\nstreams.train.fields.mel.store = true"
        with serving(corpus.manifest.parent, settings, environment) as daemon:
            # As many batches in flight as the tuned DataLoader has, where they are small.
            with Loader(daemon.address, prefetch=8 if work.crop else 4) as loader:
                yield itertools.chain.from_iterable(itertools.repeat(loader))
                taken = loader.stats()["batches"]
            found = status(daemon.address)
    built, lent = found["streams"][0]["batches_built"], found["batches_lent"]
    assert built >= taken, f"only {built} of {taken} batches were built"
    assert bool(lent) == work.shared_memory, f"{lent} batches went through shared memory"


def endless_batches(work, corpus, by_length=True):
    rng, size = np.random.default_rng(), work.batch_size
    while True:
        order = rng.permutation(len(corpus.paths))
        if by_length and not work.crop:
            order = np.argsort(corpus.samples * rng.uniform(0.98, 1.02, len(order)))
        batches = np.split(order, range(size, len(order), size))
        yield from (batches[batch].tolist() for batch in rng.permutation(len(batches)))


@contextmanager
def usual_dataloader(work, corpus):
    clips, sampler = UsualClips(work, corpus), endless_batches(work, corpus, by_length=False)
    yield iter(
        DataLoader(clips, batch_sampler=sampler, num_workers=WORKERS, collate_fn=usual_collate)
    )


class TunedBatches:
    """Builds a whole batch in one call. With `readers`, that many threads read its clips."""

    def __init__(self, work, corpus, readers=0):
        self.paths, self.fields, self.readers = corpus.paths, TunedFields(work), readers
        self._read = functools.partial(read_tuned, work, corpus)

    def __getitem__(self, clips):
        return self.fields(*self.read(clips))

    def read(self, clips):
        each = _threads(os.getpid(), self.readers).map if self.readers else map
        return [self.paths[clip].name for clip in clips], list(each(self._read, clips))


@functools.cache
def _threads(process, count):
    return ThreadPoolExecutor(count)


def tuned_workers(dataset, sampler, **options):
    tuning = {"num_workers": WORKERS, "persistent_workers": True, "prefetch_factor": 4}
    return DataLoader(dataset, batch_size=None, sampler=sampler, **tuning, **options)


@contextmanager
def tuned_dataloader(work, corpus, readers=0):
    batches, sampler = TunedBatches(work, corpus, readers), endless_batches(work, corpus)
    yield itertools.starmap(unpack, tuned_workers(batches, sampler, collate_fn=tuple))


@contextmanager
def spdl(work, corpus, readers=0):
    from spdl.pipeline import PipelineBuilder

    def pipe(function, **options):
        builder.pipe(function, concurrency=WORKERS, output_order="input", **options)

    batches = TunedBatches(work, corpus, readers)
    builder = PipelineBuilder().add_source(endless_batches(work, corpus))
    if readers:  # in a stage of their own, so that reading overlaps computing
        pipe(batches.read, executor=ThreadPoolExecutor(WORKERS))
        pipe(lambda read: batches.fields(*read))
    else:
        pipe(batches.__getitem__)
    pipeline = builder.add_sink(4).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        yield itertools.starmap(unpack, pipeline)


class LhotseBatches:
    """Lhotse's cuts and audio loading, with the tuned fields in place of its slower extractors."""

    def __init__(self, work):
        self.work, self.fields = work, TunedFields(work)

    def __getitem__(self, cuts):
        return self.fields([cut.id for cut in cuts], [self._load(cut) for cut in cuts])

    def _load(self, cut):
        if crop := self.work.crop:
            start = random.randint(0, cut.num_samples - crop)
            return cut.recording.load_audio(offset=start / RATE, duration=crop / RATE)[0]
        audio = cut.load_audio()[0]
        return audio if cut.sampling_rate == RATE else resample(audio, cut.sampling_rate)


@contextmanager
def lhotse(work, corpus):
    from lhotse import CutSet, Recording
    from lhotse.dataset import DynamicBucketingSampler, SimpleCutSampler

    def endless():
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from sampler

    cuts = CutSet([Recording.from_file(path, path.name).to_cut() for path in corpus.paths])
    warnings.filterwarnings("ignore", ".*eagerly read CutSet")  # lazy reading would be slower
    if work.crop:
        sampler = SimpleCutSampler(cuts, max_cuts=work.batch_size, shuffle=True)
    else:
        sampler = DynamicBucketingSampler(
            cuts, max_cuts=work.batch_size, num_buckets=8, shuffle=True
        )
    yield itertools.starmap(unpack, tuned_workers(LhotseBatches(work), endless(), collate_fn=tuple))


@contextmanager
def dali(work, corpus):
    """DALI's operators, fed by the tuned reader: its own reads no part of a WAV and has no soxr."""
    from nvidia.dali import Pipeline, fn, math, types

    def source():
        for clips in endless_batches(work, corpus):
            ids, audio = reader.read(clips)
            under_way.append((ids, np.array([len(clip) // HOP for clip in audio])))
            yield audio

    def batches():
        while True:
            outputs = [torch.from_dlpack(output.as_tensor()) for output in pipeline.run()]
            ids, frames = under_way.popleft()
            yield Batch(ids, dict(zip(work.fields, outputs, strict=True)), frames)

    def make(field):
        if field == "wav":
            return audio
        if field == "spec":
            return math.sqrt(spectrum + LINEAR_OFFSET)
        mel = fn.mel_filter_bank(spectrum, nfilter=80, sample_rate=RATE, freq_high=MELS[field])
        return math.log(math.max(mel, FLOOR))

    is_wav, under_way = work.suffix == "wav", collections.deque()
    reader = TunedBatches(work, corpus, readers=0 if is_wav else WORKERS)
    with Pipeline(work.batch_size, WORKERS, device_id=None, prefetch_queue_depth=4) as pipeline:
        audio = fn.external_source(source())
        if is_wav:
            audio = fn.cast(audio, dtype=types.FLOAT) * (1 / 32768)
        spectrum = fn.spectrogram(
            fn.cat(audio[PAD:0:-1], audio, audio[-2 : -PAD - 2 : -1]),
            window_length=N_FFT,
            window_step=HOP,
            window_fn=torch.hann_window(N_FFT).tolist(),
            center_windows=False,
            power=2 if "spec" in work.fields else 1,
        )
        pipeline.set_outputs(*(make(f) if work.crop else fn.pad(make(f)) for f in work.fields))
    yield batches()


# Each side's title, adapter, and the package that it needs.
Side = collections.namedtuple("Side", "title open needs", defaults=["torch"])
SIDES = {
    "feeder": Side("Feeder", feeder),
    "store": Side("Feeder, from the store", functools.partial(feeder, store=True)),
    "usual": Side("DataLoader as usually written", usual_dataloader),
    "tuned": Side("DataLoader, tuned", tuned_dataloader),
    "spdl": Side("SPDL", spdl, "spdl"),
    "lhotse": Side("Lhotse", lhotse, "lhotse"),
    "dali": Side("DALI on the CPU", dali, "nvidia.dali"),
    "tuned-readers": Side(
        f"DataLoader, tuned, {READERS} reading threads",
        functools.partial(tuned_dataloader, readers=READERS // WORKERS),
    ),
    "spdl-readers": Side(
        f"SPDL, {READERS} reading threads", functools.partial(spdl, readers=READERS), "spdl"
    ),
}
OURS = ("feeder", "store")
