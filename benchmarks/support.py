"""A corpus to measure on, daemons, and what a tree of processes uses."""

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

RATE = 22_050


class Corpus(NamedTuple):
    manifest: Path
    paths: list[Path]
    samples: np.ndarray


def make_corpus(folder, count, recordings=None):
    """Copies of the 22,050 Hz WAV files in `recordings`, or else noise of 1 to 10 s."""
    chance = np.random.RandomState(0)
    originals = sorted(recordings.rglob("*.wav")) if recordings else []
    paths = [folder / f"{number:05}.wav" for number in range(count)]
    for number, path in enumerate(paths):
        if originals:
            audio, rate = soundfile.read(originals[number % len(originals)], dtype="int16")
            assert (rate, audio.ndim) == (RATE, 1), "the recordings must be mono, at 22,050 Hz"
        else:
            seconds = chance.triangular(1, 9, 10)
            audio = chance.randint(-4000, 4000, int(seconds * RATE), dtype=np.int16)
        soundfile.write(path, audio, RATE)
    text = "a sentence of about the length that a clip of read speech has, give or take a few words"
    (folder / "list.txt").write_text("".join(f"{path.name}|{text}\n" for path in paths))
    return read_corpus(folder)


def read_corpus(folder):
    paths = sorted(folder.glob("*.wav"))
    samples = np.array([(path.stat().st_size - 44) // 2 for path in paths])
    return Corpus(folder / "list.txt", paths, samples)


class Daemon:
    def __init__(self, folder, settings, bind="tcp://127.0.0.1:*"):
        (folder / "config.toml").write_text(settings)
        command = [sys.executable, "-m", "feeder", "serve", folder / "config.toml", "--bind", bind]
        environment = os.environ | {"FEEDER_CACHE": str(folder.parent / f"{folder.name}-cache")}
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
def serving(folder, settings):
    daemon = Daemon(folder, settings)
    try:
        yield daemon
    finally:
        daemon.kill()


def status(address):
    printed = subprocess.check_output([sys.executable, "-m", "feeder", "status", address, "--json"])
    return json.loads(printed)["daemons"][0]


def cpu_seconds(process):
    """Of a process and its descendants, those that have ended included."""
    return sum(_over_tree(process, lambda each: sum(each.cpu_times()[:4])))


def memory_mb(process):
    """PSS where the system has it, so that shared pages count once."""

    def size(each):
        info = each.memory_full_info()
        return getattr(info, "pss", info.rss) / 2**20

    return sum(_over_tree(process, size))


def _over_tree(process, measure):
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            yield measure(each)
