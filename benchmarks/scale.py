"""Measures a daemon's start and memory on synthetic corpora of millions of clips. It needs Linux.

python -m benchmarks.scale [--clips 1 3 10] [--speakers 3] [--workers 2] [--folder DIR]

Memory is what the daemon and its build processes allocate, with the memory files that they share.
Mapped files are not counted, as the system can drop their pages. In each epoch a trainer takes a
few batches and then skips to the next. Ten million clips take about 4 GB in the folder.
"""

import argparse
import contextlib
import itertools
import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import soundfile

from benchmarks.support import RATE, TEXT, cpu_seconds, print_table, serving, write_json
from feeder import Loader
from feeder._corpus.columns import CategoryColumn, StringColumn
from feeder._corpus.index.cache import open_index
from feeder._corpus.settings import CorpusSettings
from feeder._io.cache_files import load_arrays, save_arrays

SETTINGS = """
server.workers = {workers}
corpora.main.path = "corpus/list.txt"
streams.train = {{ recipe = "tts", batch_seconds = 200, split = "train", {more} }}
streams.dev = {{ recipe = "tts", batch_seconds = 200, split = "dev" }}
"""
CLIPS_PER_SPEAKER = 50 / 3
MAX_SECONDS = 30
EPOCHS, STEPS, RANKS = 10, 20, 8
SAMPLING_SECONDS = 0.005


def write_corpus(folder, clips, speakers):
    """Indexes one real clip, and then replaces that index with one of many parts of its audio."""
    (corpus := folder / "corpus").mkdir(parents=True)
    rng = np.random.default_rng(0)
    soundfile.write(corpus / "a.wav", rng.uniform(-0.1, 0.1, MAX_SECONDS * RATE), RATE)
    (corpus / "list.txt").write_text(f"a.wav|{TEXT}\n")
    settings = CorpusSettings(path=str(corpus / "list.txt"))
    snapshot = open_index(settings, Path(f"{folder}-cache"), workers=1).folder
    (file,) = snapshot.glob("index-*.arrays")
    arrays = load_arrays(file)
    for name in ("starts", "sample_rates", "channels", "layouts", "lines"):
        arrays[name] = arrays[name].repeat(clips, axis=0)
    for name in ("languages", "folders", "manifests"):
        arrays[f"{name}.codes"] = np.zeros(clips, np.int32)
    seconds = rng.lognormal(np.log(5), 0.6, clips).clip(0.6, MAX_SECONDS)
    codes = rng.permutation(np.arange(clips, dtype=np.int32) % speakers)
    names = numbered("recording_########_speaker", speakers)
    arrays |= {
        "frames": (seconds * RATE).astype(np.int64),
        "id_hashes": rng.integers(2**64, size=clips, dtype=np.uint64),
        **numbered("clip_########", clips).to_arrays("ids"),
        **numbered(TEXT, clips).to_arrays("texts"),
        **numbered("a.wav", clips).to_arrays("names"),
        **CategoryColumn(codes, names).to_arrays("speakers"),
    }
    save_arrays(file, arrays)


def numbered(pattern, count):
    """Returns `count` copies of `pattern`, in which the run of # is each copy's number."""
    rows = np.tile(np.frombuffer(pattern.encode(), np.uint8), (count, 1))
    for power, found in enumerate(reversed(list(re.finditer("#", pattern)))):
        rows[:, found.start()] = np.arange(count) // 10**power % 10 + ord("0")
    return StringColumn(rows.ravel(), np.arange(count + 1) * len(pattern))


def allocated_bytes():
    """Returns the anonymous memory of this process's descendants, and their shared memory."""
    anonymous, shared = 0, {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError, TypeError):  # it has just ended
            status = Path(f"/proc/{process.pid}/status").read_text()
            anonymous += int(re.search(r"RssAnon:\s+(\d+)", status)[1]) * 1024
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                if str(descriptor.readlink()).startswith("/memfd:"):
                    found = descriptor.stat()
                    shared[found.st_ino] = found.st_blocks * 512
    return anonymous + sum(shared.values())


@contextlib.contextmanager
def watching_memory():
    """Gives a list, to which a thread appends the allocated bytes many times a second."""

    def watch():
        while not is_over.wait(SAMPLING_SECONDS):
            samples.append(allocated_bytes())

    samples, is_over = [], threading.Event()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        is_over.set()
        thread.join()


def measure(folder, settings, epochs):
    """Starts a daemon, and returns its time to the first batch and its memory."""
    after_epochs, began = [], time.perf_counter()
    with (
        watching_memory() as samples,
        serving(folder, settings) as daemon,
        Loader(daemon.address, output="numpy", rank=0, world_size=RANKS) as loader,
    ):
        next(iter(loader))
        result = {"seconds": time.perf_counter() - began, "cpu": cpu_seconds(daemon.process)}
        for epoch in range(epochs):
            loader.set_epoch(epoch)
            assert len(list(itertools.islice(loader, STEPS))) == min(STEPS, len(loader))
            after_epochs.append(allocated_bytes())
        result["speakers"] = len(loader.info["speakers"])
    return result | {"peak": max(samples), "after_epochs": after_epochs}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clips", type=float, nargs="*", default=[1, 3, 10], help="in millions")
    parser.add_argument(
        "--speakers", type=float, default=3, help="millions, in one more run of the largest size"
    )
    parser.add_argument("--workers", type=int, default=2, help="over 16 start build processes")
    parser.add_argument("--stream", default="shuffle = true", help="more settings of the stream")
    parser.add_argument("--folder", type=Path, help="keeps the corpora for the next run")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    settings = SETTINGS.format(workers=options.workers, more=options.stream)
    sizes = [(clips, clips / CLIPS_PER_SPEAKER) for clips in options.clips]
    sizes += [(max(options.clips), options.speakers)] if options.speakers else []

    results, rows = [], []
    for clips, speakers in np.rint(np.multiply(sizes, 1e6)).astype(int).tolist():
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.folder or Path(scratch)).absolute() / f"{clips}-{speakers}"
            first = None
            if not folder.exists():
                write_corpus(folder, clips, speakers)
                first = measure(folder, settings, 0)
            later = measure(folder, settings, EPOCHS)
        assert later["speakers"] == min(speakers, clips)
        results.append({"clips": clips, "first_start": first, **later})
        rows.append(
            [
                f"{clips:,}",
                f"{later['speakers']:,}",
                f"{later['seconds']:.1f} s ({later['cpu']:.1f} s of CPU)",
                f"{later['peak'] / 2**20:,.0f} MB",
                f"{later['peak'] / clips:.0f}",
                ", ".join(f"{later['after_epochs'][at] / 2**20:,.0f}" for at in (0, 2, 5, -1)),
                f"{first['seconds']:.1f} s, {first['peak'] / 2**20:,.0f} MB" if first else "",
            ]
        )
    header = ["Clips", "Speakers", "First batch", "Peak memory", "Bytes a clip"]
    header += ["MB after 1, 3, 6 and 10 epochs", "First start, which also tokenises"]
    print_table("A daemon with a built index", header, rows)
    write_json(options.json, results)


if __name__ == "__main__":
    main()
