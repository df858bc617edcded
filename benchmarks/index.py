"""Measures the time and memory to build, open and renew the index of a large corpus.

    python -m benchmarks.index [--clips 100000 1000000] [--workers 2] [--folder DIR]

The clips are hard links to a few short WAV files in the page cache, so this measures Feeder's own
work and not a disk's. Each measurement has a process of its own. Runs on Linux and macOS.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.support import serving
from feeder import Loader
from feeder._corpus.file_watcher import TICK_NS
from feeder._corpus.index.cache import open_index
from feeder._corpus.settings import CorpusSettings

CLIPS_PER_SPEAKER = 1000
TEXT = "The quick brown fox jumps over the lazy dog, and then it does so once more, as take"


def make_corpus(folder: Path, clips: int) -> Path:
    manifest = folder / "list.txt"
    with manifest.open("w") as lines:
        for clip in range(clips):
            speaker = f"s{clip // CLIPS_PER_SPEAKER:05}"
            name = f"{speaker}/{clip:08}.wav"
            if clip % CLIPS_PER_SPEAKER == 0:
                original = folder / name
                original.parent.mkdir()
                soundfile.write(original, np.zeros(1600, np.int16), 16000)
            else:
                os.link(original, folder / name)
            lines.write(f"{name}|{speaker}|{TEXT} {clip}.\n")
    # A corpus that was written this very moment is checked more closely than others are.
    time.sleep(TICK_NS / 1e9)
    return manifest


def measure(manifest: Path, cache: Path, workers: int) -> tuple[float, float, float]:
    """Returns seconds until a clip is read, peak MB, and cached bytes per clip beyond its text."""
    began = time.perf_counter()
    index = open_index(CorpusSettings(path=str(manifest)), cache, workers=workers)
    index.read(len(index) - 1)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    stored = sum(path.stat().st_size for path in index.folder.iterdir())
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return seconds, megabytes, (stored - index.texts.data.nbytes) / len(index)


def report(step: str, clips: int, manifest: Path, cache: Path, workers: int) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        seconds, megabytes, per_clip = process.submit(measure, manifest, cache, workers).result()
    print(f"| {clips:,} | {step} | {seconds:.2f} | {megabytes:.0f} | {per_clip:.0f} |", flush=True)


def report_serving(clips: int, corpus: Path) -> None:
    """Times a daemon from its start to the first batch, with index and tokens cached."""
    settings = "corpora.main.path = 'list.txt'\nstreams.train.recipe = 'tts'"
    with serving(corpus, settings):
        pass
    began = time.perf_counter()
    with serving(corpus, settings) as daemon, Loader(daemon.address, output="numpy") as loader:
        next(iter(loader))
        seconds, megabytes = time.perf_counter() - began, daemon.process.memory_info().rss / 1e6
    print(f"| {clips:,} | serve the first batch | {seconds:.2f} | {megabytes:.0f} | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clips", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--folder", help="where to make the temporary corpus")
    options = parser.parse_args()

    print("| Clips | Step | Seconds | Peak MB | Bytes per clip beyond text |")
    print("|---:|---|---:|---:|---:|")
    for clips in options.clips:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            corpus, cache = Path(folder, "corpus"), Path(folder, "cache")
            corpus.mkdir()
            manifest = make_corpus(corpus, clips)
            report("build", clips, manifest, cache, options.workers)
            report("open", clips, manifest, cache, options.workers)
            report_serving(clips, corpus)
            soundfile.write(corpus / "new.wav", np.zeros(1600, np.int16), 16000)
            with manifest.open("a") as lines:
                lines.write(f"new.wav|s00000|{TEXT}.\n")
            report("renew with one more clip", clips, manifest, cache, options.workers)


if __name__ == "__main__":
    main()
