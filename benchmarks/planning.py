"""Measures padding, waiting for the slowest rank, and the time to plan an epoch.

python -m benchmarks.planning
"""

import time

import numpy as np

from feeder._sampling.sampler import plan_epoch
from feeder._sampling.selection import ClipSelector
from feeder._sampling.settings import SamplerSettings
from feeder._wire.address import EpochLayout

RANKS = 8

if __name__ == "__main__":
    print("| Clips | Padding | With waiting | Seconds to plan an epoch |\n|--:|--:|--:|--:|")
    for clips in (50_000, 1_000_000, 10_000_000):
        seconds = np.random.RandomState(0).lognormal(np.log(5), 0.6, clips).clip(0.6, 30)
        selector = ClipSelector(seconds, np.zeros(clips, int), np.array([clips]))
        began = time.perf_counter()
        plan = plan_epoch(selector, SamplerSettings(), 0, 0, EpochLayout(RANKS, budget=200.0))
        elapsed = time.perf_counter() - began
        padded = np.multiply(*plan.shapes(seconds))
        padding = 1 - seconds.sum() / padded.sum()
        waiting = 1 - seconds.sum() / (RANKS * padded.max(axis=1).sum())
        print(f"| {clips:,} | {padding:.1%} | {waiting:.1%} | {elapsed:.2f} |")
