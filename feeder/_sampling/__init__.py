"""Decides which clips are in the batch of each step and rank. It does no I/O.

An epoch is planned in two stages:

1. `selection.py` draws the epoch's clips. A *draw* is one use of a clip, so a clip that is
   repeated has several draws.
2. A sampler puts the draws in order, cuts them into batches and assigns the batches to ranks.
   The result is an `EpochPlan` (`plan.py`).

`sampler.py` is the entry point, and chooses the sampler. The samplers are in `length.py`,
`simple.py`, `even.py`, `endless.py`, `vits.py` and `utterances.py`. Each gets a `SamplerContext`
(`context.py`), and `batching.py` holds the code that they share. `summed.py` makes the batches of
the default sampler when the budget is a sum of lengths. `packing.py` puts several draws into each
row, and then batches those rows.

An epoch may have tens of millions of draws. So a sampler keeps few arrays of that length at a time,
and sorts with `sorting.py`. `benchmarks/scale.py` measures the memory.
"""
