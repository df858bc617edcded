"""Helpers that generate a corpus, start daemons, and measure the CPU and memory of processes."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import soundfile
import soxr

RATE = 22_050
TEXT = "a sentence of about the length that a clip of read speech has, give or take a few words"
SHARDS = 8
SHARED_MEMORY = ("/memfd:", "/dev/shm/")
NOISE_CLIPS_TO_ENCODE = 32  # lossy encoders are slow, so the other clips are copies


class Encoding(NamedTuple):
    """How a corpus's audio is stored, in soundfile's terms."""

    suffix: str
    container: str
    subtype: str
    channels: int = 1


ENCODINGS = {
    "wav": Encoding("wav", "WAV", "PCM_16"),
    "flac": Encoding("flac", "FLAC", "PCM_16"),
    "stereo24": Encoding("wav", "WAV", "PCM_24", channels=2),
    "opus": Encoding("opus", "OGG", "OPUS"),
    "mp3": Encoding("mp3", "MP3", "MPEG_LAYER_III"),
}


class BenchCorpus(NamedTuple):
    """A generated corpus: its manifest, its audio files, and each file's length in samples."""

    manifest: Path
    paths: list[Path]
    samples: np.ndarray

    @property
    def folder(self):
        return self.manifest.parent

    @property
    def shards(self):
        """Returns the folder for the same clips as tar shards."""
        return Path(f"{self.folder}-shards")


def make_corpus(folder, count, recordings=None, encoding="wav", rate=RATE):
    """Writes copies of the mono WAV files in `recordings`, or else noise of 1 to 10 s."""
    suffix, container, subtype, channels = ENCODINGS[encoding]
    rng = np.random.RandomState(0)
    originals = sorted(recordings.rglob("*.wav")) if recordings else []
    if recordings and not originals:
        raise SystemExit(f"There are no WAV files in {recordings}.")
    distinct = len(originals) or (count if "PCM" in subtype else NOISE_CLIPS_TO_ENCODE)
    paths = [folder / f"{number:05}.{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        if number >= distinct:
            shutil.copyfile(paths[number % distinct], path)
            continue
        if originals:
            audio, its_rate = soundfile.read(originals[number])
            audio = audio if its_rate == rate else soxr.resample(audio, its_rate, rate)
        else:
            audio = rng.uniform(-0.12, 0.12, int(rng.triangular(1, 9, 10) * rate))
            audio[: len(audio) // 5] /= 100  # a pause, in which added noise can be measured
        if channels == 2:  # they differ, so that a loader cannot take just one of them
            audio = np.stack([audio, np.roll(audio, 7) / 2], axis=1)
        soundfile.write(path, audio, rate, subtype, format=container)
    (folder / "list.txt").write_text("".join(f"{path.name}|{TEXT}\n" for path in paths))
    np.save(folder / "samples.npy", [soundfile.info(path).frames for path in paths])
    return read_corpus(folder)


def make_shards(corpus):
    """Writes a corpus's clips in a random order into WebDataset shards."""
    (partial := Path(f"{corpus.shards}.partial")).mkdir(exist_ok=True)
    order = np.random.RandomState(0).permutation(len(corpus.paths))
    for number in range(SHARDS):
        with tarfile.open(partial / f"{number}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
            for path in (corpus.paths[clip] for clip in order[number::SHARDS]):
                members = {path.name: path.read_bytes(), f"{path.stem}.txt": TEXT.encode()}
                for name, data in members.items():
                    (member := tarfile.TarInfo(name)).size = len(data)
                    shard.addfile(member, io.BytesIO(data))
    partial.rename(corpus.shards)


def read_corpus(folder):
    manifest = folder / "list.txt"
    paths = [folder / line.partition("|")[0] for line in manifest.read_text().splitlines()]
    return BenchCorpus(manifest, paths, np.load(folder / "samples.npy"))


class DaemonProcess:
    """Runs `feeder serve` in a subprocess, and waits until it listens."""

    def __init__(self, folder, settings, bind="tcp://127.0.0.1:*", environment=None):
        (folder / "config.toml").write_text(settings)
        command = [sys.executable, "-m", "feeder", "serve", folder / "config.toml", "--bind", bind]
        cache = {"FEEDER_CACHE": str(folder.parent / f"{folder.name}-cache")}
        environment = os.environ | cache | (environment or {})
        self.process = psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
        log = ""
        for line in self.process.stderr:
            log += line
            if found := re.search(r"Listening on (\S+)", line):
                self.address = found[1]
                copy = self.process.stderr, sys.stderr
                threading.Thread(target=shutil.copyfileobj, args=copy, daemon=True).start()
                return
        raise RuntimeError(log)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def serving(folder, settings, environment=None):
    daemon = DaemonProcess(folder, settings, environment=environment)
    try:
        yield daemon
    finally:
        daemon.kill()


def status(address):
    printed = subprocess.check_output([sys.executable, "-m", "feeder", "status", address, "--json"])
    return json.loads(printed)["daemons"][0]


def cpu_seconds(process):
    """Sums over a process and its descendants, including those that have ended."""
    return sum(_over_tree(process, lambda each: sum(each.cpu_times()[:4])))


def memory_mb(process):
    """Uses PSS where the system has it, so that shared pages count once."""

    def size(each):
        info = each.memory_full_info()
        return getattr(info, "pss", info.rss) / 2**20

    return sum(_over_tree(process, size))


def memory_alone_mb(process):
    """Returns the PSS that a process tree would have alone, and the part that is shared memory.

    Plain PSS falls when other programs map the same libraries, and misses batches that wait in
    shared memory which no process has mapped. This counts each once and in full. It needs Linux.
    """
    anonymous, files, shared = 0, {}, {}
    opened = {}  # each name's sizes by inode, since several memfds may have one name

    def raise_to(sizes, path, size):
        path = path.removesuffix(" (deleted)")
        sizes[path] = max(sizes.get(path, 0), size)

    def add(each):
        nonlocal anonymous
        for mapped in each.memory_maps():
            if mapped.path.startswith(SHARED_MEMORY):
                raise_to(shared, mapped.path, mapped.rss)
            elif mapped.path.startswith("/"):
                raise_to(files, mapped.path, mapped.rss - mapped.anonymous)
        rollup = Path(f"/proc/{each.pid}/smaps_rollup").read_text()
        anonymous += int(re.search(r"Pss_Anon: +(\d+)", rollup)[1]) * 1024
        for descriptor in Path(f"/proc/{each.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if (path := str(descriptor.readlink())).startswith(SHARED_MEMORY):
                    found = descriptor.stat()
                    opened.setdefault(path, {})[found.st_ino] = found.st_blocks * 512

    list(_over_tree(process, add))
    for path, sizes in opened.items():
        raise_to(shared, path, sum(sizes.values()))
    in_shared = sum(shared.values())
    return (anonymous + sum(files.values()) + in_shared) / 2**20, in_shared / 2**20


def _over_tree(process, measure):
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error, FileNotFoundError, ProcessLookupError):
            yield measure(each)


def write_json(path, results):
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")


def print_table(title, header, rows):
    rule = "|---|" + "--:|" * (len(header) - 1)
    first, *others = ("| " + " | ".join(row) + " |" for row in (header, *rows))
    print(f"\n{title}\n", first, rule, *others, sep="\n", flush=True)
