"""Compares Feeder with streaming loaders on MP3 tar shards, on disk and in an S3 server.

    python -m benchmarks.buckets [--recordings LJSpeech-1.1/wavs] [--rounds 5] [--keep DIR]

It needs `minio` (conda-forge's minio-server) and `curl` on PATH. The server and the proxy that
delays its requests run on this host, so they take their CPU time from the loaders.
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import streaming
from benchmarks.peers import SIDES, feeder_settings
from benchmarks.support import RATE, make_corpus, make_shards, print_table, read_corpus, write_json
from benchmarks.timing import installed_sides, start_sides
from benchmarks.workloads import WORKLOADS
from feeder import Loader
from feeder._config.recipes import tomllib
from tests.support import s3

DELAY_SECONDS = 0.03
DISTINCT_CLIPS = 256  # the MP3 encoder is slow, so the other clips are copies


def write_corpus(folder, clips, recordings, workload):
    """Cuts clips of log-normal length from the recordings, so that padding can be compared."""
    rng = np.random.default_rng(0)
    sound = rng.uniform(-0.12, 0.12, 60 * RATE)
    if recordings:
        sound = np.concatenate(
            [soundfile.read(each)[0] for each in sorted(recordings.glob("*.wav"))]
        )
    with tempfile.TemporaryDirectory() as cuts:
        for number, seconds in enumerate(rng.lognormal(np.log(6), 0.5, DISTINCT_CLIPS).clip(1, 30)):
            start = rng.integers(len(sound) - 30 * RATE)
            soundfile.write(f"{cuts}/{number:03}.wav", sound[start:][: int(seconds * RATE)], RATE)
        folder.mkdir(parents=True)
        make_shards(make_corpus(folder, clips, Path(cuts), workload.encoding, workload.rate))


def private_loader(workload, corpus):
    settings = tomllib.loads(feeder_settings(workload, corpus))
    settings["server"]["cache"] = f"{corpus.folder}-cache"
    return Loader(settings)


def feeder_epoch(workload, corpus, proxy):
    """Returns the frames of each batch's rows, the seconds to resume, and the bytes fetched."""
    frames = []
    with private_loader(workload, corpus) as loader:
        middle = len(loader) // 2
        proxy.reset_counts()
        for batch in loader:
            frames.append(batch["mel_lengths"].numpy().copy())
            if batch.step == middle - 1:
                state = loader.state_dict()
        fetched = proxy.bytes
    began = time.perf_counter()
    with private_loader(workload, corpus) as loader:
        loader.load_state_dict(state)
        assert next(iter(loader)).step == middle
        return frames, time.perf_counter() - began, fetched


def peer_epoch(side, workload, corpus):
    """Like `feeder_epoch`, in this process. It resumes a half of the shards, as a worker would."""
    clips = streaming.CLIPS[side]
    batches = streaming.batches_of(workload, iter(clips(workload, corpus)))
    frames = [streaming.unpack(*batch).frames for batch in itertools.islice(batches, 32)]
    # Not at a shard's edge, where a loader that saves its shard would have nothing to skip.
    position = len(corpus.paths) * (streaming.SHARDS + 1) // (2 * streaming.SHARDS)
    state = clips(workload, corpus).state_after(position // streaming.WORKERS)
    began = time.perf_counter()
    next(streaming.batches_of(workload, clips(workload, corpus).resume(state)))
    return frames, time.perf_counter() - began, None


def measure(workload, corpus, sides, proxy, options):
    with start_sides(workload, corpus, sides) as run_rounds:
        results = run_rounds(options.rounds, options.seconds)
    used = sum(path.stat().st_size for path in corpus.paths)
    for side, result in results.items():
        frames, result["resume"], fetched = (
            feeder_epoch(workload, corpus, proxy)
            if side == "feeder"
            else peer_epoch(side, workload, corpus)
        )
        padded = sum(len(each) * each.max() for each in frames)
        result["padding"] = float(1 - sum(map(sum, frames)) / padded)
        result["fetched"] = fetched and fetched / used
    return results


def cost_of_delay(workload, corpus, proxy, options):
    """Feeder's speed with the delay over that without. One daemon has both, in turns."""
    speeds = {0: [], DELAY_SECONDS: []}
    with private_loader(workload, corpus) as loader:
        for proxy.delay in [0, *list(speeds) * options.rounds]:
            began = time.perf_counter()
            frames = sum(int(batch["mel_lengths"].sum()) for batch in loader)
            speeds[proxy.delay].append(frames / (time.perf_counter() - began))
    return float(np.median(np.divide(speeds[DELAY_SECONDS], speeds[0][1:])))


def print_results(title, results):
    fastest = max((each["speed"] for each in results.values() if each["is_peer"]), default=np.nan)
    header = ["Loader", "Audio s/s", "Over the fastest peer", "CPU s per audio hour"]
    header += ["Seconds to resume", "Padding", "Bytes fetched over those used"]
    rows = [
        [
            *(each["title"], f"{each['speed']:,.0f}", f"{each['speed'] / fastest:.2f}x"),
            *(f"{each['cpu']:.2f}", f"{each['resume']:.1f}", f"{each['padding']:.1%}"),
            f"{each['fetched']:.2f}x" if each["fetched"] else "",
        ]
        for each in results.values()
    ]
    print_table(title, header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recordings", type=Path, help="a folder of WAV files; else noise")
    parser.add_argument("--clips", type=int, default=2048, help="a multiple of 256")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=["feeder", *streaming.CLIPS])
    parser.add_argument("--keep", type=Path, help="a folder that keeps the corpus between runs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of each turn, at least")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    sides, local = list(installed_sides(options.sides)), WORKLOADS["mp3"]

    with tempfile.TemporaryDirectory() as scratch, s3.s3_server(minio=True) as port:
        folder = Path(options.keep or scratch).resolve() / f"buckets-{options.clips}"
        if not folder.exists():
            write_corpus(folder, options.clips, options.recordings, local)
        corpus, bucket = read_corpus(folder), s3.Bucket(port, "bench")
        bucket.upload(streaming.make_shar(corpus, local.rate), "shar")
        bucket.upload(corpus.shards, "shards")
        bucket.make_public()
        os.environ.update(bucket.environment, HF_HUB_OFFLINE="1", HF_HOME=scratch)
        remote = local._replace(bucket_url=bucket.url, web_url=f"{bucket.proxy.url}/bench")

        results = {}
        for title, workload, bucket.proxy.delay in (
            ("Local shards", local, 0),
            ("In a bucket, with 30 ms added to each request", remote, DELAY_SECONDS),
        ):
            results[title] = measure(workload, corpus, sides, bucket.proxy, options)
            print_results(f"{title}:", results[title])
        results["delay"] = cost_of_delay(remote, corpus, bucket.proxy, options)
        print(f"\nFeeder's speed with the delay, over that without: {results['delay']:.2f}x")
        write_json(options.json, results)


if __name__ == "__main__":
    main()
