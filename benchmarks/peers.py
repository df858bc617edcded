"""Adapters that run Feeder and the loaders that it is compared with, each on two workers.

A "side" is one loader in a comparison, and a "peer" is any side other than Feeder.

An adapter is a context manager that takes a workload and a corpus, and yields an endless iterator
of batches, with every clip read and computed anew. The peers keep prefetching across epochs.
"""

import collections
import functools
import itertools
import os
import random
import shutil
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import streaming, user_function
from benchmarks.support import RATE, serving, status
from benchmarks.transforms import (
    TunedFields,
    UsualClips,
    decode_with_numpy,
    decode_with_soundfile,
    decode_with_sphn,
    read_tuned,
    unpack,
    usual_collate,
)
from benchmarks.workloads import (
    FLOOR,
    GAIN_DB,
    HOP,
    LINEAR_OFFSET,
    MASK_BANDS,
    MASK_FRAMES,
    MASK_SHARE,
    MASKS,
    MELS,
    N_FFT,
    PAD,
    SNR_DB,
    BenchBatch,
    resample,
)

WORKERS, BATCH_SIZE = 2, 32
READERS = 64  # for a slow disk

AUGMENTATION = f"""
    streams.train.transforms = [
        {{ kind = "gain", db = {list(GAIN_DB)} }},
        {{ kind = "noise", snr_db = {list(SNR_DB)} }},
    ]
    streams.train.fields.mel.time_first = true
    streams.train.fields.mel.masks.time = {MASKS}
    streams.train.fields.mel.masks.time_width = {MASK_FRAMES}
    streams.train.fields.mel.masks.time_share = {MASK_SHARE}
    streams.train.fields.mel.masks.frequency = {MASKS}
    streams.train.fields.mel.masks.frequency_width = {MASK_BANDS}
"""


def feeder_settings(workload, corpus, workers=WORKERS):
    """Returns the text of a config for the corpus's folder, and puts any module it names there."""
    shards = f"{workload.bucket_url}/shards" if workload.bucket_url else corpus.shards
    settings = f"""
        server.workers = {workers}
        server.queue_mb = {workload.queue_mb}
        server.shared_memory = {str(workload.shared_memory).lower()}
        corpora.main.path = '{shards if workload.in_shards else corpus.manifest}'
        streams.train.recipe = "{workload.recipe}"
        streams.train.batch_size = {workload.batch_size}
    """
    if workload.augments:
        settings += AUGMENTATION
    if workload.function_steps:
        shutil.copy(user_function.__file__, corpus.manifest.parent)
        settings += f"""
            streams.train.fields.checksum.kind = "function"
            streams.train.fields.checksum.function = "user_function:field"
            streams.train.fields.checksum.arguments.steps = {workload.function_steps}
            streams.train.fields.checksum.padded = false
        """
    return settings


@contextmanager
def feeder(workload, corpus, **options):
    with feeder_loader(workload, corpus, **options) as batches:
        yield as_batches(workload, batches)


def feeder_on_cores(workload, corpus, cores):
    """Runs a worker for each of `cores` cores, and keeps the trainer and the daemon on those."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    return feeder(workload, corpus, workers=cores)


def as_batches(workload, batches):
    lengths = f"{workload.fields[0]}_lengths"
    return (BenchBatch(batch.ids, batch, batch[lengths].numpy()) for batch in batches)


@contextmanager
def feeder_loader(workload, corpus, workers=WORKERS, store=False, environment=None):
    """Yields an endless iterator of Feeder's batches, as a trainer gets them."""
    from feeder import Loader

    settings = feeder_settings(workload, corpus, workers)
    with tempfile.TemporaryDirectory() as empty:
        if store:
            settings += f"server.store = '{empty}'\nstreams.train.fields.mel.store = true"
        with serving(corpus.manifest.parent, settings, environment) as daemon:
            # As many batches in flight as the tuned DataLoader has, where they are small.
            with Loader(daemon.address, prefetch=8 if workload.crop else 4) as loader:
                yield itertools.chain.from_iterable(itertools.repeat(loader))
                taken = loader.stats()["batches"]
            final_status = status(daemon.address)
    built, leased = final_status["streams"][0]["batches_built"], final_status["batches_lent"]
    assert built >= taken, f"only {built} of {taken} batches were built"
    assert bool(leased) == workload.shared_memory, f"{leased} batches went through shared memory"


def endless_batches(workload, corpus, by_length=True):
    rng, size = np.random.default_rng(), workload.batch_size
    while True:
        order = rng.permutation(len(corpus.paths))
        if by_length and not workload.crop:
            order = np.argsort(corpus.samples * rng.uniform(0.98, 1.02, len(order)))
        batches = np.split(order, range(size, len(order), size))
        yield from (batches[batch].tolist() for batch in rng.permutation(len(batches)))


@contextmanager
def usual_dataloader(workload, corpus):
    clips, sampler = (
        UsualClips(workload, corpus),
        endless_batches(workload, corpus, by_length=False),
    )
    yield iter(
        DataLoader(clips, batch_sampler=sampler, num_workers=WORKERS, collate_fn=usual_collate)
    )


class TunedBatches:
    """A dataset that builds a whole batch in one call, reading clips on `readers` threads."""

    def __init__(self, workload, corpus, readers=0, decode=decode_with_soundfile):
        self.paths, self.fields, self.readers = corpus.paths, TunedFields(workload), readers
        self._read = functools.partial(read_tuned, workload, corpus, decode)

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
def tuned_dataloader(workload, corpus, **options):
    batches, sampler = TunedBatches(workload, corpus, **options), endless_batches(workload, corpus)
    yield itertools.starmap(unpack, tuned_workers(batches, sampler, collate_fn=tuple))


@contextmanager
def spdl(workload, corpus, readers=0, **options):
    from spdl.pipeline import PipelineBuilder

    def pipe(function, **options):
        builder.pipe(function, concurrency=WORKERS, output_order="input", **options)

    batches = TunedBatches(workload, corpus, readers, **options)
    builder = PipelineBuilder().add_source(endless_batches(workload, corpus))
    if readers:  # in a stage of their own, so that reading overlaps computing
        pipe(batches.read, executor=ThreadPoolExecutor(WORKERS))
        pipe(lambda read: batches.fields(*read))
    else:
        pipe(batches.__getitem__)
    pipeline = builder.add_sink(4).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        yield itertools.starmap(unpack, pipeline)


class LhotseBatches:
    """A dataset that loads audio with Lhotse, and replaces its extractors by the tuned ones."""

    def __init__(self, workload):
        self.workload, self.fields = workload, TunedFields(workload)

    def __getitem__(self, cuts):
        return self.fields([cut.id for cut in cuts], [self._load(cut) for cut in cuts])

    def _load(self, cut):
        if crop := self.workload.crop:
            start = random.randint(0, cut.num_samples - crop)
            return cut.recording.load_audio(offset=start / RATE, duration=crop / RATE)[0]
        audio = cut.load_audio()[0]
        return resample(audio, cut.sampling_rate)


@contextmanager
def lhotse(workload, corpus):
    from lhotse import CutSet, Recording
    from lhotse.dataset import DynamicBucketingSampler, SimpleCutSampler

    def endless():
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from sampler

    cuts = CutSet([Recording.from_file(path, path.name).to_cut() for path in corpus.paths])
    warnings.filterwarnings("ignore", ".*eagerly read CutSet")  # lazy reading would be slower
    if workload.crop:
        sampler = SimpleCutSampler(cuts, max_cuts=workload.batch_size, shuffle=True)
    else:
        sampler = DynamicBucketingSampler(
            cuts, max_cuts=workload.batch_size, num_buckets=8, shuffle=True
        )
    yield itertools.starmap(
        unpack, tuned_workers(LhotseBatches(workload), endless(), collate_fn=tuple)
    )


@contextmanager
def dali(workload, corpus):
    """Uses the tuned reader, since DALI's own cannot read part of a WAV file and has no soxr."""
    from nvidia.dali import Pipeline, fn, math, types

    def source():
        for clips in endless_batches(workload, corpus):
            ids, audio = reader.read(clips)
            in_flight.append((ids, np.array([len(clip) // HOP for clip in audio])))
            yield audio

    def batches():
        while True:
            outputs = [torch.from_dlpack(output.as_tensor()) for output in pipeline.run()]
            ids, frames = in_flight.popleft()
            yield BenchBatch(ids, dict(zip(workload.fields, outputs, strict=True)), frames)

    def make(field):
        if field == "wav":
            return audio
        if field == "spec":
            return math.sqrt(spectrum + LINEAR_OFFSET)
        mel = fn.mel_filter_bank(spectrum, nfilter=80, sample_rate=RATE, freq_high=MELS[field])
        return math.log(math.max(mel, FLOOR))

    is_wav, in_flight = workload.encoding == "wav", collections.deque()
    reader = TunedBatches(workload, corpus, readers=0 if is_wav else WORKERS)
    with Pipeline(workload.batch_size, WORKERS, device_id=None, prefetch_queue_depth=4) as pipeline:
        audio = fn.external_source(source())
        if is_wav:
            audio = fn.cast(audio, dtype=types.FLOAT) * (1 / 32768)
        spectrum = fn.spectrogram(
            fn.cat(audio[PAD:0:-1], audio, audio[-2 : -PAD - 2 : -1]),
            window_length=N_FFT,
            window_step=HOP,
            window_fn=torch.hann_window(N_FFT).tolist(),
            center_windows=False,
            power=2 if "spec" in workload.fields else 1,
        )
        pipeline.set_outputs(
            *(make(f) if workload.crop else fn.pad(make(f)) for f in workload.fields)
        )
    yield batches()


class LoaderSpec(NamedTuple):
    """A loader that can be benchmarked: its adapter, the package it needs, and its workloads."""

    title: str
    open: Callable
    requires: str = "torch"
    runs: Callable = lambda workload: True
    faster_decoder: bool = False  # than soundfile


def _on_loose_files(workload):
    return not workload.in_shards


def _streaming(name, title, requires):
    return LoaderSpec(title, streaming.ADAPTERS[name], requires, lambda each: each.in_shards)


def _with_decoder(adapter, title, requires, decode, encoding):
    adapter = functools.partial(adapter, decode=decode)
    return LoaderSpec(title, adapter, requires, lambda each: each.encoding == encoding, True)


SIDES = {
    "feeder": LoaderSpec("Feeder", feeder),
    "feeder-1": LoaderSpec("Feeder, on one worker", functools.partial(feeder, workers=1)),
    "1-core": LoaderSpec("Feeder, on one core", functools.partial(feeder_on_cores, cores=1)),
    "2-cores": LoaderSpec("Feeder, on two cores", functools.partial(feeder_on_cores, cores=2)),
    "store": LoaderSpec(
        "Feeder, from the store",
        functools.partial(feeder, store=True),
        runs=lambda workload: workload.can_store,
    ),
    "usual": LoaderSpec("DataLoader as usually written", usual_dataloader, runs=_on_loose_files),
    "tuned": LoaderSpec("DataLoader, tuned", tuned_dataloader),
    "spdl": LoaderSpec("SPDL", spdl, "spdl"),
    "webdataset": _streaming("webdataset", "WebDataset", "webdataset"),
    "datasets": _streaming("datasets", "datasets, streaming", "datasets"),
    "shar": _streaming("shar", "Lhotse Shar", "lhotse"),
    "lhotse": LoaderSpec("Lhotse", lhotse, "lhotse", _on_loose_files),
    "dali": LoaderSpec("DALI on the CPU", dali, "nvidia.dali", _on_loose_files),
    "tuned-sphn": _with_decoder(
        tuned_dataloader, "DataLoader, tuned, with sphn", "sphn", decode_with_sphn, "opus"
    ),
    "spdl-sphn": _with_decoder(spdl, "SPDL, with sphn", "sphn", decode_with_sphn, "opus"),
    "tuned-numpy": _with_decoder(
        tuned_dataloader, "DataLoader, tuned, NumPy decoder", "torch", decode_with_numpy, "stereo24"
    ),
    "spdl-numpy": _with_decoder(spdl, "SPDL, NumPy decoder", "spdl", decode_with_numpy, "stereo24"),
    "tuned-readers": LoaderSpec(
        f"DataLoader, tuned, {READERS} reading threads",
        functools.partial(tuned_dataloader, readers=READERS // WORKERS),
    ),
    "spdl-readers": LoaderSpec(
        f"SPDL, {READERS} reading threads", functools.partial(spdl, readers=READERS), "spdl"
    ),
}
OURS = ("feeder", "feeder-1", "1-core", "2-cores", "store")
