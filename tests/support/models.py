"""Stand-ins for a user's models, and a project that uses them."""

import secrets
import sys
import textwrap
from pathlib import Path

from feeder._config.config import load_config
from feeder._prepare.job import PrepareJob
from feeder._prepare.workers import ThreadWorkers
from feeder._stream.catalog import StreamCatalog, no_display
from tests.support.corpora import make_corpus, write_config

MODULE = '''
import os, sys, threading
from pathlib import Path
import numpy as np
import feeder

HERE = Path(__file__).parent

def note(what):
    with (HERE / "calls").open("a") as file:
        file.write(f"{what}\\n")

def aligner(audio, sample_rate, symbols):
    """Hears the symbols evenly spread, except that it never hears a z."""
    note("aligner")
    if "q" in symbols:
        raise ValueError("a q cannot be heard")
    classes = np.array([1 + ord(symbol) % 26 for symbol in symbols])
    logits = np.zeros((4 * len(symbols), 27), np.float32)
    logits[:, 0] = 6 + abs(audio[0])
    logits[np.arange(len(symbols)) * 4 + 1, classes] = [12 * (s != "z") for s in symbols]
    return logits, classes, 0

class Codec:
    def __init__(self, gate_at=0):
        note(f"loaded {os.getpid()} {threading.get_ident()}")
        self.calls, self.gate_at = 0, gate_at

    def __call__(self, clip, generator):
        self.calls += 1
        if self.calls == self.gate_at and os.environ.get("GATED"):
            print("at the gate", flush=True)
            sys.stdin.readline()
        if (HERE / "fatal").exists() and clip.id == (HERE / "fatal").read_text():
            (HERE / "fatal").unlink()
            assert "feeder._functions.worker" in sys.modules
            os.kill(os.getppid(), 9)  # the command or the Ray actor that started this process
            os._exit(1)
        note(clip.id)
        if (HERE / "refused").exists() and clip.id in (HERE / "refused").read_text():
            raise feeder.DataError("not today")
        bias = int((HERE / "bias").read_text()) if (HERE / "bias").exists() else 0
        return (clip.audio(22050)[::8] * 1000).astype(np.int32)[None] + bias

class BatchedCodec:
    """Gives what `Codec` does. A file named after an error holds the length that raises it."""

    def __init__(self, device):
        note(f"batched on {device} in {os.getpid()}")
        self.calls = 0

    def __call__(self, batch):
        audio, lengths = batch["wave"], batch["wave_lengths"]
        self.calls += 1
        if (HERE / "kill_at").exists() and self.calls == int((HERE / "kill_at").read_text()):
            (HERE / "kill_at").unlink()
            os.kill(os.getppid(), 9)
            os._exit(1)
        for error in (ValueError, RuntimeError):
            if (file := HERE / error.__name__).exists() and int(file.read_text()) in lengths:
                raise error("not this one")
        assert audio.shape == (len(lengths), lengths.max())
        assert not any(row[length:].any() for row, length in zip(audio, lengths))
        note(f"batch {' '.join(map(str, lengths))}")
        return (audio[:, None, ::8] * 1000).astype(np.int32), -(-lengths // 8)

def mistyped(clip, generator):
    note(clip.id)
    return clip.audoi(16000)

def misshapen(clip, generator):
    note(clip.id)
    return np.ones(3) + np.ones(4)

def overflowing(clip, generator):
    return np.float16([np.inf if "3" in clip.id else 1])

def wordy(clip, generator):
    return clip.text
'''


class Project:
    """A corpus, a config, a store and a module, all in one folder."""

    def __init__(self, folder, clips=12):
        self.folder = Path(folder)
        self.corpus = make_corpus(self.folder / "corpus", clips)
        self.store = self.folder / "store"
        self.module = f"models_{secrets.token_hex(4)}"  # tests share `sys.modules`
        (self.folder / f"{self.module}.py").write_text(MODULE)

    def function(self, name="Codec", **settings):
        return {"kind": "function", "function": f"{self.module}:{name}", "store": True} | settings

    def batched(self, name="BatchedCodec", field="batched", **settings):
        """The fields of a batched function and of its input."""
        wave = {"kind": "waveform", "sample_rate": 22050, "hidden": True, "pad_value": 1}
        limit = {} if "batch_seconds" in settings else {"batch_size": 4}
        return {"wave": wave, field: self.function(name, **{"inputs": ["wave"]} | limit | settings)}

    def define(self, source):
        with (self.folder / f"{self.module}.py").open("a") as module:
            module.write(textwrap.dedent(source) + "\n")

    def fastspeech(self, **durations):
        durations = {"aligner": f"{self.module}:aligner"} | durations
        return {"recipe": "fastspeech", "batch_size": 4, "fields": {"durations": durations}}

    def configure(self, name="config.toml", workers=2, **streams):
        """A stream that names no recipe is its fields, on top of `tts`."""
        streams = {
            key: table if "recipe" in table else {"recipe": "tts", "batch_size": 4, "fields": table}
            for key, table in streams.items()
        }
        server = {"store": str(self.store), "workers": workers}
        self.config = write_config(self.folder, self.corpus, name, server=server, **streams)
        return self.config

    def prepare(self, *streams, verify=False, devices=("cpu",)):
        """In this process. Returns (made, stored, failed) by field."""
        job = PrepareJob(StreamCatalog(load_config(self.config), preparing=True), streams, verify)
        workers = job.catalog.config.workers
        job.run(lambda job: ThreadWorkers(job.streams, workers, devices), no_display)
        return {a.name: (a.made, a.stored, len(a.failures)) for a in job.totals.features}

    def stream(self, name="train"):
        return StreamCatalog(load_config(self.config)).latest[name]

    def calls(self):
        """What the models have noted since this was last asked."""
        file = self.folder / "calls"
        calls = file.read_text().splitlines() if file.exists() else []
        file.unlink(missing_ok=True)
        return calls

    def set_text(self, number, text):
        lines = self.corpus.read_text().splitlines()
        lines[number] = f"{lines[number].rpartition('|')[0]}|{text}"
        self.corpus.write_text("\n".join(lines) + "\n")

    def command(self, *flags):
        return [sys.executable, "-m", "feeder", "prepare", self.config, *flags]


def contents(batches):
    """Equal for two epochs only where every byte is."""

    def exactly(value):
        return value if isinstance(value, list) else (value.dtype.str, value.shape, value.tobytes())

    return [(batch.ids, {k: exactly(v) for k, v in batch.values.items()}) for batch in batches]
