"""Prepares Mimi's codes one clip at a time and in batches, and compares CPU time and codes.

    python -m benchmarks.codec LJSpeech-1.1

The time is that of the codec's calls on one thread, without the loading of the model.
"""

import argparse
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from docs.examples.token_lm.codec import Mimi
from feeder._config.config import parse_config
from feeder._features.batched_call import BatchedCall, BatchedCallSettings
from feeder._prepare.job import PrepareJob
from feeder._prepare.workers import ThreadWorkers
from feeder._stream.catalog import StreamCatalog, no_display

RATE, HOP = 24_000, 1920
OUTPUTS = ("codes", "cpu", "samples", "width")


class MeasuredMimi(Mimi):
    """Keeps the last, incomplete frame, and returns its measurements as further outputs."""

    def __call__(self, batch):
        self.torch.set_num_threads(1)
        began = time.process_time()
        codes, _ = super().__call__(batch)
        lengths, (rows, width) = batch["audio_lengths"], batch["audio"].shape
        cpu = [(time.process_time() - began) / rows] * rows
        values = (codes, -(-lengths // HOP)), cpu, lengths, [width] * rows
        return dict(zip(OUTPUTS, values, strict=True))


def prepare(corpus, limit):
    """Returns each output's values for all the clips."""
    function = {"kind": "function", "function": "benchmarks.codec:MeasuredMimi", "store": True}
    function |= {"inputs": ["audio"], "arguments": {"model": "kyutai/mimi", "codebooks": 8}}
    fields = {name: function | limit | {"output": name} for name in OUTPUTS}
    fields["audio"] = {"kind": "waveform", "sample_rate": RATE}
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "server": {"cache": folder},
            "corpora": {"speech": {"path": str(corpus.resolve())}},
            "streams": {"train": {"fields": fields}},
        }
        config = parse_config(settings, Path(folder), "the benchmark")
        job = PrepareJob(StreamCatalog(config, preparing=True))
        job.run(lambda job: ThreadWorkers(job.streams, 1, ["cpu"]), no_display)
        (stream,) = job.streams
        return {
            stored.name: [stored.lookup.read(clip).copy() for clip in stream.filter_result.clips]
            for stored in stream.builder.stored
        }


def compare_batches(corpus):
    print("| Limit | Audio s per CPU s | Padding | Other codes: whole frames | Last frame |")
    alone = None
    for limit in ({"batch_size": 1}, {"batch_seconds": 20}, {"batch_seconds": 60}):
        made = prepare(corpus, limit)
        alone = alone or made["codes"]
        differs = [a != b for a, b in zip(alone, made["codes"], strict=True)]
        whole = np.concatenate([each[:, :-1] for each in differs], axis=1)
        last = np.array([each[:, -1] for each in differs])
        samples = np.sum(made["samples"])
        print(
            f"| {limit} | {samples / RATE / np.sum(made['cpu']):.1f} "
            f"| {1 - samples / np.sum(made['width']):.1%} "
            f"| {whole.sum()} of {whole.size:,} | {last.sum()} of {last.size} |"
        )


def print_padding(clips=20_000, batch_seconds=200):
    """Log-normal lengths with a median of 6 s, which need no audio."""
    frames = (RATE * np.random.default_rng(0).lognormal(np.log(6), 0.6, clips)).astype(np.int64)
    table = SimpleNamespace(frames=frames, sample_rates=np.full(clips, RATE))
    audio = SimpleNamespace(lengths=lambda examples: frames[examples.clips])
    call = BatchedCall("", None, {"audio": audio}, BatchedCallSettings(batch_seconds=batch_seconds))
    batches = call.cut_into_batches(table, np.arange(clips))
    padded = sum(len(rows) * frames[rows].max() for rows in batches)
    print(f"Padding of {clips:,} clips at {batch_seconds} s: {1 - frames.sum() / padded:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus = parser.parse_args().corpus
    print_padding()
    compare_batches(corpus)
