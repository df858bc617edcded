"""Compares stored mels with computed ones, and measures the speed of preparing each feature.

    python -m benchmarks.store [--recordings LJSpeech-1.1/wavs]

Each side is a daemon of two workers that serves batches of 32, and the sides take turns. The first
epoch is not timed: it checks that all sides give the same bytes. Preparation is the `feeder
prepare` job on one worker, and its CPU time includes reading, checksums and writing.
"""

import argparse
import contextlib
import hashlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.support import RATE, cpu_seconds, make_corpus, print_table, serving
from feeder import Loader
from feeder._config.config import parse_config
from feeder._prepare.job import PrepareJob
from feeder._prepare.workers import ThreadWorkers
from feeder._stream.catalog import StreamCatalog, no_display

HOP = 256
BASELINE = "computed from WAV"
SIDES = {
    BASELINE: ("wav", False),
    "computed from FLAC": ("flac", False),
    "stored from FLAC": ("flac", True),
}
FEATURES = {
    "mel, from WAV": ("wav", "mel"),
    "mel, from FLAC": ("flac", "mel"),
    "waveform, from FLAC": ("flac", "waveform"),
    "energy, from WAV": ("wav", "energy"),
    "pitch, from WAV": ("wav", "pitch"),
}


def start(stack, folder, corpus, is_stored):
    settings = f"""
        server = {{ workers = 2, queue_mb = 128, store = "store" }}
        corpora.main.path = '{corpus.manifest}'
        [streams.train]
        recipe = "tts"
        batch_size = 32
        fields.mel.store = {str(is_stored).lower()}
    """
    folder.mkdir()
    if is_stored:
        (config := folder / "config.toml").write_text(settings)
        command = [sys.executable, "-m", "feeder", "prepare", config]
        subprocess.run(command, check=True, capture_output=True)
    daemon = stack.enter_context(serving(folder, settings))
    return stack.enter_context(Loader(daemon.address, output="numpy"))


def digests(loader):
    return {
        Path(id).stem: hashlib.sha256(mel[:, :length].tobytes()).digest()
        for batch in loader
        for id, mel, length in zip(batch.ids, batch["mel"], batch["mel_lengths"], strict=True)
    }


def time_round(loader, seconds):
    """Returns audio seconds a second, and CPU seconds for an hour of audio."""
    me = psutil.Process()
    frames, cpu, began = 0, cpu_seconds(me), time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        frames += sum(int(batch["mel_lengths"].sum()) for batch in loader)
    audio = frames * HOP / RATE
    return audio / elapsed, (cpu_seconds(me) - cpu) / audio * 3600


def compare_serving(scratch, corpora, options):
    rounds = {side: [] for side in SIDES}
    with contextlib.ExitStack() as stack:
        loaders = {
            side: start(stack, scratch / side, corpora[suffix], is_stored)
            for side, (suffix, is_stored) in SIDES.items()
        }
        first, *others = map(digests, loaders.values())
        assert len(first) == options.clips
        assert all(other == first for other in others), "the sides' mels differ"
        for side in list(SIDES) * options.rounds:
            rounds[side].append(time_round(loaders[side], options.seconds))

    def median(side, column):
        return statistics.median(result[column] for result in rounds[side])

    rows = [
        [
            side,
            f"{median(side, 0):,.0f}",
            f"{min(rounds[side])[0]:,.0f}-{max(rounds[side])[0]:,.0f}",
            f"{median(side, 0) / median(BASELINE, 0):.2f}x",
            f"{median(side, 1):.2f}",
        ]
        for side in SIDES
    ]
    print_table("Serving", ["Mels", "Audio s/s", "Range", "Ratio", "CPU s per audio hour"], rows)


def time_preparing(folder, corpus, field):
    """Returns audio seconds a CPU second, and MB for an hour of audio."""
    fields = {"mel": {"kind": "mel"}, "feature": field}
    settings = {
        "server": {"store": "store"},
        "corpora": {"main": {"path": str(corpus.manifest)}},
        "streams": {"train": {"fields": fields}},
    }
    job = PrepareJob(StreamCatalog(parse_config(settings, folder, "the benchmark"), preparing=True))
    pool = ThreadWorkers(job.streams, 1)  # this compiles the kernels, before the timing
    began = time.process_time()
    job.run(lambda _: pool, no_display)
    (progress,) = job.totals.features
    audio = progress.audio_made
    return audio / (time.process_time() - began), progress.nbytes / audio * 3600 / 1e6


def compare_preparing(scratch, corpora):
    results = {
        name: time_preparing(scratch / name, corpora[suffix], {"kind": kind, "store": True})
        for name, (suffix, kind) in FEATURES.items()
    }
    first = next(iter(results.values()))[0]
    rows = [
        [name, f"{speed:,.0f}", f"{speed / first:.2f}x", f"{size:,.1f}"]
        for name, (speed, size) in results.items()
    ]
    print_table("Preparing", ["Feature", "Audio s per CPU s", "Ratio", "MB per audio hour"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recordings", type=Path, help="a folder of WAV files; else noise")
    parser.add_argument("--clips", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each turn, at least")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, corpora = Path(name), {}
        os.environ["FEEDER_CACHE"] = str(scratch / "cache")
        for suffix in ("wav", "flac"):
            (scratch / suffix).mkdir()
            corpora[suffix] = make_corpus(
                scratch / suffix, options.clips, options.recordings, suffix
            )
        print(f"{options.clips:,} clips, {corpora['wav'].samples.sum() / RATE / 3600:.1f} hours")
        compare_serving(scratch, corpora, options)
        compare_preparing(scratch, corpora)


if __name__ == "__main__":
    main()
