"""Adapters for the loaders that stream tar shards: WebDataset, `datasets` and Lhotse Shar.

Each gives the undecoded clips of a worker's shards. All three then group those by length, and
share the tuned DataLoader's decoder and transform.
"""

import functools
import gzip
import io
import itertools
import json
import random
import tarfile
from contextlib import contextmanager

from torch.utils.data import DataLoader, IterableDataset

from benchmarks.support import SHARDS, TEXT
from benchmarks.transforms import TunedFields, decode_with_soundfile, unpack

WORKERS = 2
SORTED_CLIPS = 512  # how many clips a worker groups by length at once


def shard_paths(workload, corpus, name, suffix="shards"):
    """Returns local paths, or the URLs of the same files if the workload has a bucket."""
    folder = f"{workload.web_url}/{suffix}" if workload.web_url else f"{corpus.folder}-{suffix}"
    return [f"{folder}/{name.format(number)}" for number in range(SHARDS)]


class WebDatasetClips:
    """WebDataset saves no position, so it resumes by reading past the clips that it has given."""

    def __init__(self, workload, corpus):
        self._shards = [{"url": path} for path in shard_paths(workload, corpus, "{}.tar")]
        self._suffix = corpus.paths[0].suffix[1:]

    def __iter__(self):
        import webdataset as wds

        shards = list(wds.split_by_worker(self._shards))
        for sample in wds.tarfile_to_samples()(random.sample(shards, len(shards))):
            yield sample["__key__"], sample[self._suffix]

    def state_after(self, count):
        return count

    def resume(self, count):
        return itertools.islice(self, count, None)


class DatasetsClips:
    """`datasets` saves the shard and the position in it."""

    def __init__(self, workload, corpus):
        import datasets

        self._suffix = corpus.paths[0].suffix[1:]
        # With stated features it reads no samples to guess them, and needs no decoder of its own.
        strings = dict.fromkeys(["__key__", "__url__", "txt"], datasets.Value("string"))
        features = datasets.Features(strings | {self._suffix: datasets.Value("binary")})
        files = shard_paths(workload, corpus, "{}.tar")
        self._dataset = datasets.load_dataset(
            "webdataset", data_files=files, split="train", streaming=True, features=features
        )

    def __iter__(self):
        return ((sample["__key__"], sample[self._suffix]) for sample in self._dataset)

    def state_after(self, count):
        for _ in itertools.islice(self, count):
            pass
        return self._dataset.state_dict()

    def resume(self, state):
        self._dataset.load_state_dict(state)
        return iter(self)


class SharClips(WebDatasetClips):
    """Lhotse's samplers also resume by reading past the clips that they have given."""

    def __init__(self, workload, corpus):
        names = {"cuts": "cuts.{:06}.jsonl.gz", "recording": "recording.{:06}.tar"}
        self._fields = {
            field: shard_paths(workload, corpus, name, "shar") for field, name in names.items()
        }
        if workload.web_url:
            for field, command in (("cuts", "curl -sf {} | gunzip"), ("recording", "curl -sf {}")):
                self._fields[field] = [f"pipe:{command.format(url)}" for url in self._fields[field]]

    def __iter__(self):
        from lhotse import CutSet

        cuts = CutSet.from_shar(self._fields, split_for_dataloading=True, shuffle_shards=True)
        return ((cut.id, cut.recording.sources[0].source) for cut in cuts)


def make_shar(corpus, rate):
    """Writes the clips of each WebDataset shard, byte for byte, as a shard of Lhotse Shar."""
    (folder := corpus.folder.with_name(f"{corpus.folder.name}-shar")).mkdir(exist_ok=True)
    for number in range(SHARDS):
        with (
            tarfile.open(corpus.shards / f"{number}.tar") as shard,
            tarfile.open(folder / f"recording.{number:06}.tar", "w") as tar,
            gzip.open(folder / f"cuts.{number:06}.jsonl.gz", "wt") as cuts,
        ):
            for member in (each for each in shard if not each.name.endswith(".txt")):
                id = member.name.partition(".")[0]
                samples = int(corpus.samples[int(id)])
                span = {"id": id, "start": 0, "duration": samples / rate, "channel": 0}
                recording = {"id": id, "sampling_rate": rate, "num_samples": samples}
                recording |= {"duration": samples / rate, "channel_ids": [0]}
                recording["sources"] = [{"type": "shar", "channels": [0], "source": ""}]
                said = [span | {"recording_id": id, "text": TEXT}]
                cut = span | {"type": "MonoCut", "supervisions": said, "recording": recording}
                print(json.dumps(cut), file=cuts)
                tar.addfile(member, shard.extractfile(member))
                described = json.dumps(recording).encode()
                (header := tarfile.TarInfo(f"{id}.json")).size = len(described)
                tar.addfile(header, io.BytesIO(described))
    return folder


def batches_of(workload, clips):
    """Groups undecoded clips by their size, which tells their length, and builds the batches."""
    fields = TunedFields(workload)
    while buffer := list(itertools.islice(clips, SORTED_CLIPS)):
        buffer.sort(key=lambda clip: len(clip[1]) * random.uniform(0.98, 1.02))
        starts = range(0, len(buffer), workload.batch_size)
        for start in random.sample(starts, len(starts)):
            ids, files = zip(*buffer[start : start + workload.batch_size], strict=True)
            yield fields(list(ids), [decode_with_soundfile(workload, each, None) for each in files])


class _EndlessBatches(IterableDataset):
    def __init__(self, workload, clips):
        self._workload, self._clips = workload, clips

    def __iter__(self):
        while True:
            yield from batches_of(self._workload, iter(self._clips))


@contextmanager
def _streamed(clips_class, workload, corpus):
    dataset = _EndlessBatches(workload, clips_class(workload, corpus))
    loader = DataLoader(dataset, None, num_workers=WORKERS, prefetch_factor=4, collate_fn=tuple)
    yield itertools.starmap(unpack, loader)


CLIPS = {"webdataset": WebDatasetClips, "datasets": DatasetsClips, "shar": SharClips}
ADAPTERS = {name: functools.partial(_streamed, each) for name, each in CLIPS.items()}
