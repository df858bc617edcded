"""Buckets that wrap around to full steps, batch for batch as in `DistributedBucketSampler`."""

import numpy as np

from feeder._core.arrays import Ints
from feeder._sampling.plan import EpochPlan, SamplerContext
from feeder._sampling.selection import Draws


def plan_wrapped_buckets(context: SamplerContext) -> EpochPlan:
    world_size, per_step = context.layout.world_size, context.layout.world_size * context.rows
    generator = TorchGenerator(context.seed + context.epoch)

    def order(count: int) -> Ints:
        return generator.randperm(count) if context.settings.shuffle else np.arange(count)

    parts, filler = [], []
    for draws, _ in context.selection.by_bucket(context.unseen(context.draws().in_corpus_order())):
        # Rank r takes places r, r + world_size, ... of the bucket.
        slots = np.arange(len(draws) + -len(draws) % per_step)
        slots = slots.reshape(-1, context.rows, world_size).transpose(0, 2, 1).ravel()
        parts.append(draws[order(len(draws))[slots % max(len(draws), 1)]])
        filler.append(slots >= len(draws))
    rows = Draws.join(parts)
    places = order(len(rows) // per_step)

    # Upstream has no `step_multiple`. Its first steps come again, as filler.
    again = np.resize(places, -len(places) % context.settings.step_multiple)
    rows = Draws.join([rows, rows[(again[:, None] * per_step + np.arange(per_step)).ravel()]])
    filler.append(np.ones(len(again) * per_step, dtype=bool))
    places = np.concatenate([places, len(places) + np.arange(len(again))])
    edges = np.arange(0, len(rows) + 1, context.rows)
    return EpochPlan.of(world_size, rows, np.concatenate(filler), edges, places)


# MERGED: `torch.randperm` on the CPU, without torch.


class TorchGenerator:
    def __init__(self, seed: int) -> None:
        # The same MT19937, seeded the same way. NumPy has frozen this class's output.
        self._twister = np.random.RandomState(seed % 2**32)

    def randperm(self, count: int) -> Ints:
        """Step i swaps the places i and i + word % (count - i). Here all steps go at once."""
        steps = np.arange(count)
        targets = steps.copy()
        words = self._twister.randint(2**32, size=max(count - 1, 0), dtype=np.uint32)
        targets[:-1] += words % (count - steps[:-1])

        # Ordered by target, each step takes what the one before it left there.
        targets, steps = np.divmod(np.sort(targets * count + steps), max(count, 1))
        follows = np.diff(targets, prepend=-1) == 0
        is_last = np.diff(targets, append=-1) != 0

        # A step leaves what stood at its own place, which the last step to aim there brought.
        left = np.arange(count)
        left[targets[is_last]] = steps[is_last]
        while not np.array_equal(further := left[left], left):
            left = further

        result = np.empty(count, dtype=np.int64)
        result[steps] = np.where(follows, left[np.roll(steps, 1)], targets)
        return result
