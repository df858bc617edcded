"""Compares `sovits-v2` with DataLoaders, on GPT-SoVITS v2 batches of 32 and two workers.

    python -m benchmarks.sovits

The DataLoaders are given the batches of Feeder's first epoch, so all sides pad as much, and some of
their batches are first compared with Feeder's. Then each side runs in a process of its own, and the
sides take turns over several rounds. Files come from the page cache.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch
from scipy.io import wavfile
from torch.utils.data import DataLoader

from benchmarks.peers import BATCH_SIZE, WORKERS
from benchmarks.support import cpu_seconds, memory_mb, serving
from benchmarks.timing import ONE_THREAD, REUSE_MEMORY

RATE, N_FFT, HOP, PAD = 32_000, 2048, 640, 704
FRAMES_AT_ONCE = 64
WARM_STEPS = 12  # enough to fault in the buffers that are reused
SYMBOLS = [f"P{number}" for number in range(732)]
SETTINGS = f"""
server.workers = {WORKERS}
corpora.main.path = "."
streams.train = {{ recipe = "sovits-v2", symbols = "symbols.json", batch_size = {BATCH_SIZE} }}
"""


def make_experiment(folder, count):
    """Writes noise of 2 to 10 s, with features stored as upstream's preparation does on a GPU."""
    rng, lines = np.random.default_rng(0), []
    for name in ("4-cnhubert", "5-wav32k"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        name, samples = f"{number:05}.wav", int(rng.triangular(2, 5, 10) * RATE)
        audio = rng.integers(-4000, 4000, samples, np.int16)
        wavfile.write(folder / "5-wav32k" / name, RATE, audio)
        ssl = torch.randn(1, ((samples + 1) // 2 - 400) // 320 + 1, 768).half()
        torch.save(ssl.transpose(1, 2), folder / "4-cnhubert" / f"{name}.pt")
        lines.append(f"{name}\t{' '.join(rng.choice(SYMBOLS, samples // 2500))}\tNone\twords\n")
    (folder / "2-name2text.txt").write_text("".join(lines))
    (folder / "symbols.json").write_text(json.dumps(SYMBOLS))


def read_texts(folder):
    ids = {symbol: id for id, symbol in enumerate(SYMBOLS)}
    lines = (line.split("\t") for line in (folder / "2-name2text.txt").read_text().splitlines())
    return {name: torch.tensor([ids[p] for p in phones.split()]) for name, phones, *_ in lines}


def planned_batches(folder):
    """Repeats the batches for ever, so that the workers keep prefetching across epochs."""
    return itertools.cycle(json.loads((folder.parent / "batches.json").read_text()))


def even_width(frames):
    return 2 * (frames // 2 + 1)


@contextmanager
def feeder(folder):
    from feeder import Loader

    with serving(folder, SETTINGS) as daemon, Loader(daemon.address) as loader:
        yield (batch.as_tuple() for _ in itertools.count() for batch in loader)


class UsualClips:
    """A dataset like that of GPT-SoVITS, but without its ffmpeg process for each clip."""

    def __init__(self, folder):
        self.folder, self.texts, self.window = folder, read_texts(folder), torch.hann_window(N_FFT)

    def __getitem__(self, name):
        audio = wavfile.read(self.folder / "5-wav32k" / name)[1]
        wav = torch.from_numpy(audio.astype(np.float32))[None] / 32768
        padded = torch.nn.functional.pad(wav, (PAD, PAD), mode="reflect")[0]
        stft = torch.stft(padded, N_FFT, HOP, window=self.window, center=False, return_complex=True)
        spec = torch.sqrt(torch.view_as_real(stft).pow(2).sum(-1) + 1e-8)
        ssl = torch.load(self.folder / "4-cnhubert" / f"{name}.pt", weights_only=True)
        if ssl.shape[-1] != spec.shape[-1]:
            ssl = torch.nn.functional.pad(ssl.float(), (0, 1), mode="replicate").to(ssl.dtype)
        return ssl[0], spec, wav, self.texts[name]


def usual_collate(items):
    items, batch = sorted(items, key=lambda item: -item[1].shape[-1]), []
    for field, rows in enumerate(zip(*items, strict=True)):
        lengths = [row.shape[-1] for row in rows]
        width = even_width(max(lengths)) if field < 2 else max(lengths)
        dtype = torch.int64 if field == 3 else torch.float32
        padded = torch.zeros(len(rows), *rows[0].shape[:-1], width, dtype=dtype)
        for place, row in enumerate(rows):
            padded[place, ..., : row.shape[-1]] = row
        batch += [padded, torch.tensor(lengths)]
    return batch


@contextmanager
def usual_dataloader(folder):
    clips, batches = UsualClips(folder), planned_batches(folder)
    options = {"num_workers": WORKERS, "prefetch_factor": 3, "collate_fn": usual_collate}
    yield iter(DataLoader(clips, batch_sampler=batches, **options))


class TunedBatches:
    """Builds a whole batch in a slot of shared memory, from files read at known offsets.

    The slots are used again and again, since faulting in new ones costs as much as filling them.
    The spectrogram is made in blocks that stay in cache. torch widens and transposes the float16
    features, which it does faster than NumPy.
    """

    def __init__(self, folder, slots):
        self.folder, self.texts, self.window = folder, read_texts(folder), torch.hann_window(N_FFT)
        self.samples = {n: ((folder / "5-wav32k" / n).stat().st_size - 44) // 2 for n in self.texts}
        self.stored = {name: self._locate(name) for name in self.texts}
        size = BATCH_SIZE * (768 + 1025 + HOP) * even_width(max(self.samples.values()) // HOP)
        memory = torch.UntypedStorage._new_shared(4 * slots * size)
        self.slots = torch.empty(0).set_(memory).view(slots, size)

    def __getitem__(self, job):
        """Fills a slot in a worker process, which sends back only the job."""
        ssl, _, spec, _, wav, *_ = self.batch(*job)
        for row, name in enumerate(self._sorted(job[1])):
            self._write(name, ssl[row], spec[row], wav[row, 0].numpy())
        return job

    def batch(self, slot, names):
        names = self._sorted(names)
        samples = torch.tensor([self.samples[name] for name in names])
        frames, rows = samples // HOP, len(names)
        width = even_width(int(frames[0]))
        shapes = (rows, 768, width), (rows, 1025, width), (rows, 1, int(samples.max()))
        sizes = [math.prod(shape) for shape in shapes]
        ssl, spec, wav = map(torch.reshape, self.slots[slot, : sum(sizes)].split(sizes), shapes)
        texts = [self.texts[name] for name in names]
        text = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        return ssl, frames, spec, frames, wav, samples, text, torch.tensor(list(map(len, texts)))

    def _sorted(self, names):
        return sorted(names, key=lambda name: -(self.samples[name] // HOP))

    def _write(self, name, ssl, spec, wav):
        pcm = np.fromfile(self.folder / "5-wav32k" / name, np.int16, offset=44)
        audio = np.multiply(pcm, np.float32(1 / 32768), out=wav[: len(pcm)])
        padded = np.concatenate([audio[PAD:0:-1], audio, audio[-2 : -PAD - 2 : -1]])
        frames = torch.from_numpy(padded).unfold(0, N_FFT, HOP)
        for start in range(0, len(frames), FRAMES_AT_ONCE):
            block = torch.fft.rfft(frames[start : start + FRAMES_AT_ONCE] * self.window)
            squares = torch.view_as_real(block).square_().numpy()
            power = torch.from_numpy(squares[..., 0] + squares[..., 1])
            spec[:, start : start + len(block)] = power.add_(1e-8).sqrt_().T
        path, offset, count = self.stored[name]
        features = torch.from_numpy(np.fromfile(path, np.float16, count * 768, offset=offset))
        ssl[:, :count] = features.view(count, 768).T
        ssl[:, count : len(frames)] = ssl[:, count - 1 : count]
        ssl[:, len(frames) :] = spec[:, len(frames) :] = wav[len(pcm) :] = 0

    def _locate(self, name):
        path = self.folder / "4-cnhubert" / f"{name}.pt"
        ssl = torch.load(path, weights_only=True)
        with path.open("rb") as file:
            return path, file.read(4096).index(ssl[0, :32, 0].numpy().tobytes()), ssl.shape[-1]


@contextmanager
def tuned_dataloader(folder):
    slots = 2 * WORKERS + 2  # those being filled, the trainer's, and the one that it just left
    batches = TunedBatches(folder, slots)
    jobs = zip(itertools.cycle(range(slots)), planned_batches(folder))
    done = DataLoader(batches, None, sampler=jobs, num_workers=WORKERS, collate_fn=tuple)
    yield itertools.starmap(batches.batch, done)


SIDES = {
    "Feeder, `sovits-v2`": feeder,
    "DataLoader as upstream's, less ffmpeg": usual_dataloader,
    "DataLoader, tuned": tuned_dataloader,
}


def plan_and_check(folder):
    """Writes down the batches of Feeder's first epoch, and compares some with the peers'."""
    from feeder import Loader

    usual, tuned, batches = UsualClips(folder), TunedBatches(folder, 1), []
    with serving(folder, SETTINGS) as daemon, Loader(daemon.address) as loader:
        for batch in loader:
            batches.append(batch.ids)
            if batch.step % 4 == 0:
                by_usual = usual_collate([usual[id] for id in batch.ids])
                for theirs in (by_usual, tuned.batch(*tuned[0, batch.ids])):
                    for place, pair in enumerate(zip(batch.as_tuple(), theirs, strict=True)):
                        rtol, atol = (1e-4, 5e-5) if place == 2 else (0, 0)  # `spec` alone rounds
                        torch.testing.assert_close(*pair, rtol=rtol, atol=atol)
    assert sorted(itertools.chain(*batches)) == sorted(usual.texts)
    (folder.parent / "batches.json").write_text(json.dumps(batches))


def measure(side, folder, seconds):
    me = psutil.Process()
    with SIDES[side](folder) as batches:
        for _ in itertools.islice(batches, WARM_STEPS):
            pass
        samples, cpu, began = 0, cpu_seconds(me), time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            samples += sum(int(batch[5].sum()) for batch in itertools.islice(batches, WORKERS))
        cpu = cpu_seconds(me) - cpu
        peak = max(memory_mb(me) for _ in itertools.islice(batches, WORKERS))
    audio = samples / RATE
    return {"speed": audio / elapsed, "cpu": cpu / audio * 3600, "memory": peak}


def compare(options):
    rounds = {side: [] for side in SIDES}
    with tempfile.TemporaryDirectory() as scratch:
        make_experiment(folder := Path(scratch, "experiment"), options.clips)
        plan_and_check(folder)
        print(f"{options.clips:,} clips; the sides give equal batches\n")
        for side in list(rounds) * options.rounds:
            command = [sys.executable, "-m", __spec__.name, "--seconds", str(options.seconds)]
            tuning = ONE_THREAD | (REUSE_MEMORY if SIDES[side] is tuned_dataloader else {})
            printed = subprocess.check_output(
                [*command, "--one", side, folder], env=os.environ | tuning
            )
            rounds[side].append(json.loads(printed))

    def median(side, figure):
        return statistics.median(result[figure] for result in rounds[side])

    fastest_peer = max(median(side, "speed") for side in list(rounds)[1:])
    print("| Loader | Audio s/s | Range | Over the fastest peer | CPU s per audio hour | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for side, results in rounds.items():
        speeds = [result["speed"] for result in results]
        print(
            f"| {side} | {median(side, 'speed'):,.0f} | {min(speeds):,.0f}-{max(speeds):,.0f} "
            f"| {median(side, 'speed') / fastest_peer:.2f}x | {median(side, 'cpu'):.2f} "
            f"| {max(result['memory'] for result in results):,.0f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clips", type=int, default=256, help="100 or more, or they are repeated")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, default=2.5, help="to time each side for, at least"
    )
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        side, folder = options.one
        print(json.dumps(measure(side, Path(folder), options.seconds)))
    else:
        compare(options)


if __name__ == "__main__":
    main()
