"""Helpers that generate a corpus, start daemons, and measure the CPU and memory of processes."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import soundfile
import soxr

RATE = 22_050


class BenchCorpus(NamedTuple):
    """A generated corpus: its manifest, its audio files, and each file's length in samples."""

    manifest: Path
    paths: list[Path]
    samples: np.ndarray


def make_corpus(folder, count, recordings=None, suffix="wav", rate=RATE):
    """Writes copies of the mono WAV files in `recordings`, or else noise of 1 to 10 s."""
    rng = np.random.RandomState(0)
    originals = sorted(recordings.rglob("*.wav")) if recordings else []
    if recordings and not originals:
        raise SystemExit(f"There are no WAV files in {recordings}.")
    paths = [folder / f"{number:05}.{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        if not originals:
            seconds = rng.triangular(1, 9, 10)
            audio = rng.randint(-4000, 4000, int(seconds * rate), dtype=np.int16)
            soundfile.write(path, audio, rate)
        elif number < len(originals):
            audio, its_rate = soundfile.read(originals[number], dtype="int16")
            audio = audio if its_rate == rate else soxr.resample(audio, its_rate, rate)
            soundfile.write(path, audio, rate)
        else:
            shutil.copyfile(paths[number % len(originals)], path)
    text = "a sentence of about the length that a clip of read speech has, give or take a few words"
    (folder / "list.txt").write_text("".join(f"{path.name}|{text}\n" for path in paths))
    np.save(folder / "samples.npy", [soundfile.info(path).frames for path in paths])
    return read_corpus(folder)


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


def _over_tree(process, measure):
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            yield measure(each)


def print_table(title, header, rows):
    rule = "|---|" + "--:|" * (len(header) - 1)
    first, *others = ("| " + " | ".join(row) + " |" for row in (header, *rows))
    print(f"\n{title}\n", first, rule, *others, sep="\n", flush=True)
