"""Measures the time and memory to build, open and renew the index of a large corpus.

    python -m benchmarks.index [--clips 100000 1000000] [--shards 1000] [--folder DIR]

Loose clips are hard links to a few short WAV files, and 1,000 tar shards take 4 GB. All are in the
page cache, so this measures Feeder's own work and not a disk's. Each measurement has a process of
its own. It needs Linux.
"""

import argparse
import io
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import soundfile

from benchmarks.support import print_table
from feeder._corpus.file_watcher import TICK_NS
from feeder._corpus.index.cache import open_index
from feeder._corpus.settings import CorpusSettings
from tests.support.corpora import write_tar

CLIPS_PER_SPEAKER, CLIPS_PER_SHARD = 1000, 100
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
    return manifest


def add_clip(manifest: Path) -> None:
    soundfile.write(manifest.with_name("new.wav"), np.zeros(1600, np.int16), 16000)
    with manifest.open("a") as lines:
        lines.write(f"new.wav|s00000|{TEXT}.\n")


def add_shards(folder: Path, numbers: range) -> None:
    """Writes shards like Emilia's: an MP3 file of six seconds and a JSON file for each clip."""
    noise, mp3 = np.random.default_rng(0).uniform(-0.1, 0.1, 6 * 24000), io.BytesIO()
    soundfile.write(mp3, noise, 24000, format="MP3")
    for number in numbers:
        members = {}
        for clip in range(number * CLIPS_PER_SHARD, (number + 1) * CLIPS_PER_SHARD):
            columns = {"text": f"{TEXT} {clip}.", "speaker": f"s{clip // 16}", "duration": 6.0}
            members[f"{clip:08}.mp3"] = mp3.getvalue()
            members[f"{clip:08}.json"] = json.dumps(columns | {"dnsmos": 3.2}).encode()
        write_tar(folder / f"{number:06}.tar", members)


def open_corpus(path: Path, cache: Path, workers: int) -> list[str]:
    """Returns the seconds, the peak memory, and the bytes read and stored."""
    # These counters take in the worker processes once they have ended.
    began, read_before = time.perf_counter(), psutil.Process().io_counters().read_chars
    index = open_index(CorpusSettings(path=str(path)), cache, workers=workers)
    seconds = time.perf_counter() - began
    read = psutil.Process().io_counters().read_chars - read_before
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    stored = sum(file.stat().st_size for file in index.folder.iterdir())
    per_clip = (stored - index.texts.data.nbytes) / len(index)
    return [f"{seconds:.2f}", f"{peak / 1e6:,.0f}", f"{read / 1e6:,.0f}", f"{per_clip:.0f}"]


def measure(title: str, path: Path, grow: Callable[[], None], workers: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory(dir=path.parent.parent) as cache:
        for step in ("Build", "Open", "Add one, and renew"):
            if step.startswith("Add"):
                grow()
            # A corpus that was written this very moment is checked more closely than others are.
            time.sleep(TICK_NS / 1e9)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                cells = process.submit(open_corpus, path, Path(cache), workers).result()
            rows.append([step, *cells])
    print_table(title, ["Step", "Seconds", "Peak MB", "MB read", "Bytes a clip beyond text"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clips", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--shards", type=int, nargs="*", default=[1000])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--folder", help="where to make the temporary corpus")
    options = parser.parse_args()

    for clips in options.clips:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            (corpus := Path(folder, "corpus")).mkdir()
            manifest = make_corpus(corpus, clips)
            measure(f"{clips:,} files", manifest, partial(add_clip, manifest), options.workers)
    for count in options.shards:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            add_shards(corpus := Path(folder, "corpus"), range(count))
            size = sum(shard.stat().st_size for shard in corpus.iterdir())
            grow = partial(add_shards, corpus, range(count, count + 1))
            measure(
                f"{count:,} shards, {size / 1e6:,.0f} MB", corpus / "*.tar", grow, options.workers
            )


if __name__ == "__main__":
    main()
