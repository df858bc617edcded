"""Compares packed token batches from Parquet with `datasets`, transformers and TRL.

python -m benchmarks.tokens
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.support import print_table, serving
from benchmarks.timing import ONE_THREAD
from feeder._sampling.packing import plan_packed_epoch
from feeder._sampling.selection import ClipSelector
from feeder._sampling.settings import SamplerSettings
from feeder._wire.address import EpochLayout

PACK_LENGTH, ROWS, MEDIAN, SIGMA, SHARDS = 2048, 8, 300, 0.7, 8
SETTINGS = f"""
corpora.main.path = "tokens"

[streams.train]
batch_size = {ROWS}
pack_length = {PACK_LENGTH}
budget_field = "input_ids"
fields.input_ids = {{ kind = "array" }}
fields.labels = {{ kind = "labels" }}
"""


def make_lengths(count, median=MEDIAN, sigma=SIGMA):
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, count)
    return lengths.clip(2, PACK_LENGTH).astype(np.int64)


def make_table(lengths):
    values = np.random.default_rng(1).integers(1, 150_000, lengths.sum(), np.int32)
    return pa.table({"input_ids": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), values)})


def feeder_batches(address):
    from feeder import Loader

    loader = Loader(address, prefetch=16)
    while True:
        yield from ((batch["input_ids_lengths"].sum().item(), batch) for batch in loader)


def peer_batches(folder, workers, format):
    """Unpacked examples, as many as Feeder has in a batch, joined into one row by transformers."""
    import datasets
    from torch.utils.data import DataLoader
    from transformers import DataCollatorWithFlattening

    datasets.disable_progress_bars()
    files = list(map(str, sorted(folder.glob("tokens/*.parquet"))))
    dataset = datasets.Dataset.from_parquet(files, cache_dir=str(folder / "datasets"))
    loader = DataLoader(
        dataset.with_format(format),
        round(ROWS * PACK_LENGTH / make_lengths(len(dataset)).mean()),
        shuffle=True,
        collate_fn=DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True),
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    while True:
        yield from ((batch["input_ids"].numel(), batch) for batch in loader)


def run_side(side, place, seconds):
    """Prints the tokens per second, after a second of warming up."""
    kind, *options = side.split()
    if kind == "Feeder":
        batches = feeder_batches(place)
    else:
        batches = peer_batches(Path(place), int(options[0]), (options[1:] or [None])[0])
    assert {"labels", "position_ids", "seq_idx", "cu_seq_lens_q"} <= next(batches)[1].keys()
    for duration in (1, seconds):
        tokens, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < duration:
            tokens += next(batches)[0]
    print(tokens / elapsed)


def compare_speed(folder, examples, seconds, rounds):
    (folder / "tokens").mkdir()
    for number, lengths in enumerate(np.array_split(make_lengths(examples), SHARDS)):
        pq.write_table(make_table(lengths), folder / f"tokens/train-{number:05}.parquet")
    # The number of workers, and the format in which `datasets` gives rows.
    peers = [f"DataLoader {n} {format}".strip() for n in (0, 1, 2, 3) for format in ("", "numpy")]
    speeds = {side: [] for side in ("Feeder", *peers)}
    began = time.perf_counter()
    with serving(folder, SETTINGS) as daemon:
        print(f"Feeder indexed the corpus and started in {time.perf_counter() - began:.1f} s.")
        for _ in range(rounds):
            for side, own in speeds.items():
                place = daemon.address if side == "Feeder" else folder
                command = [sys.executable, "-m", __spec__.name, "--seconds", str(seconds)]
                command += ["--side", side, place]
                own.append(float(subprocess.check_output(command, env=os.environ | ONE_THREAD)))
    ours = statistics.median(speeds["Feeder"])
    rows = [
        [
            side,
            f"{np.median(own) / 1e6:.1f}",
            f"{min(own) / 1e6:.1f} to {max(own) / 1e6:.1f}",
            f"{ours / np.median(own):.2f}",
        ]
        for side, own in speeds.items()
    ]
    print_table("Speed", ["Loader", "Million tokens a second", "Range", "Feeder over it"], rows)


def plan(lengths):
    """Returns the number of packed rows, and the seconds that planning takes."""
    count, began = len(lengths), time.perf_counter()
    selector = ClipSelector(lengths.astype(float), np.zeros(count, int), np.array([count]))
    planned = plan_packed_epoch(
        selector, PACK_LENGTH, SamplerSettings(), 0, 0, EpochLayout(1, ROWS)
    )
    return int(planned.begins_row.sum()), time.perf_counter() - began


def compare_fill():
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    rows = []
    for median, sigma in ((MEDIAN, SIGMA), (700, 0.3), (100, 1.0), (900, 0.6)):
        lengths = make_lengths(20_000, median, sigma)
        dataset = datasets.Dataset(make_table(lengths))
        # TRL packs 1,000 examples at a time, unless it is told to take all.
        theirs = (
            len(pack_dataset(dataset, PACK_LENGTH, "bfd", map_kwargs={"batch_size": size}))
            for size in (1000, len(lengths))
        )
        fills = (lengths.sum() / (count * PACK_LENGTH) for count in (plan(lengths)[0], *theirs))
        rows.append([f"{median}, {sigma}", *(f"{fill:.3%}" for fill in fills)])
    print_table("Fill", ["Median and sigma", "Feeder", "TRL", "TRL, all at once"], rows)
    rows = [[f"{n:,}", f"{plan(make_lengths(n))[1]:.2f}"] for n in (20_000, 10**6, 10**7)]
    print_table("Planning", ["Examples", "Seconds"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=200_000)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        run_side(*options.side, options.seconds)
    else:
        compare_fill()
        with tempfile.TemporaryDirectory() as temporary:
            (work := Path(temporary, "work")).mkdir()
            compare_speed(work, options.examples, options.seconds, options.rounds)
