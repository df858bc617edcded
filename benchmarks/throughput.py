"""WAV files to padded mel batches of 32 on two workers: Feeder beside its peers, in one run.

    python -m benchmarks.throughput [--recordings LJSpeech-1.1/wavs]

Each side runs in a process of its own, and the sides take turns over several rounds. The first
epoch is not timed: it checks that every clip comes once, with the right mel. Memory is sampled
in a further epoch, since sampling it takes time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import soundfile

from benchmarks import peers
from benchmarks.support import RATE, cpu_seconds, make_corpus, memory_mb, read_corpus

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# Without this, glibc makes the peers' workers fault in their scratch arrays again and again.
REUSE_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
TUNED = list(peers.SIDES)[2:]


def reference_mel(path):
    padded = np.pad(soundfile.read(path)[0], peers.PAD, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, peers.N_FFT)[:: peers.HOP]
    spectrum = np.fft.rfft(frames * np.hanning(peers.N_FFT + 1)[:-1])
    return np.log(np.maximum(peers.mel_bank() @ np.sqrt(np.abs(spectrum) ** 2 + 1e-9).T, 1e-5))


def check_epoch(epochs, corpus):
    """Returns the mean error of one row from each batch."""
    seen, errors = [], []
    for ids, mels, lengths in epochs:
        seen += ids
        expected = reference_mel(corpus.manifest.parent / ids[0])
        errors.append(np.abs(mels[0, :, : lengths[0]].numpy() - expected).mean())
    assert sorted(seen) == [path.name for path in corpus.paths]
    assert max(errors) < 2e-3
    return float(np.mean(errors))


def measure(side, corpus, seconds):
    me = psutil.Process()
    with peers.SIDES[side](corpus) as epochs:
        error = check_epoch(epochs, corpus)
        frames, cpu, began = 0, cpu_seconds(me), time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            frames += sum(int(lengths.sum()) for _, _, lengths in epochs)
        cpu = cpu_seconds(me) - cpu
        peak = max([memory_mb(me) for step, _ in enumerate(epochs) if step % 4 == 0])
    audio = frames * peers.HOP / RATE
    return {"speed": audio / elapsed, "cpu": cpu / audio * 3600, "memory": peak, "error": error}


def compare(options):
    rounds = {side: [] for side in peers.SIDES}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "corpus")).mkdir()
        corpus = make_corpus(folder, options.clips, options.recordings)
        print(f"{options.clips:,} clips, {corpus.samples.sum() / RATE / 3600:.1f} hours\n")
        for side in list(rounds) * options.rounds:
            command = [sys.executable, "-m", __spec__.name, "--seconds", str(options.seconds)]
            command += ["--one", side, folder]
            tuning = ONE_THREAD | (REUSE_MEMORY if side in TUNED else {})
            printed = subprocess.check_output(command, env=os.environ | tuning)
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
    print("\nMean error:", ", ".join(f"{side} {median(side, 'error'):.1e}" for side in rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recordings", type=Path, help="a folder of WAV files; else noise")
    parser.add_argument("--clips", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="to time each side for, at least")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        side, folder = options.one
        print(json.dumps(measure(side, read_corpus(Path(folder)), options.seconds)))
    else:
        compare(options)


if __name__ == "__main__":
    main()
