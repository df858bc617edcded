"""Corpora of token ids."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

VOCABULARY = 97


def log_normal_lengths(count, median=300, sigma=0.7, longest=2048):
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, count)
    return lengths.clip(2, longest).astype(np.int64)


def make_tokens(folder, lengths, **columns):
    """Write a Parquet file of `input_ids`, none of them 0. Return them by id."""
    rng = np.random.default_rng(1)
    rows = {f"t{n}": rng.integers(1, VOCABULARY, length) for n, length in enumerate(lengths)}
    folder.mkdir(parents=True, exist_ok=True)
    table = pa.table({"id": list(rows), "input_ids": list(rows.values()), **columns})
    pq.write_table(table, folder / "train.parquet")
    return rows
