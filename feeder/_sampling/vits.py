"""The "vits" sampler: exactly the batches of VITS's `DistributedBucketSampler`.

Each bucket is shuffled, and then repeats its first clips until it fills a whole number of steps.
"""

import numpy as np

from feeder._core.arrays import Ints, Mask
from feeder._sampling.context import SamplerContext
from feeder._sampling.plan import EpochPlan
from feeder._sampling.selection import Draws, PlannedDraws


def plan_vits(context: SamplerContext) -> EpochPlan:
    world_size, batch_size = context.layout.world_size, context.batch_size
    step_size = world_size * batch_size
    generator = TorchGenerator(context.seed + context.epoch)

    def permutation(count: int) -> Ints:
        return generator.randperm(count) if context.settings.shuffle else np.arange(count)

    def fill_steps(draws: Draws) -> tuple[PlannedDraws, Mask]:
        # Rank r takes the positions r, r + world_size, ... of the bucket.
        positions = np.arange(len(draws) + -len(draws) % step_size, dtype=np.int32)
        positions = positions.reshape(-1, batch_size, world_size).transpose(0, 2, 1).ravel()
        order = permutation(len(draws))[positions % max(len(draws), 1)]
        return PlannedDraws(draws.numbers, draws.clips)[order], positions >= len(draws)

    buckets = context.selector.by_bucket(context.without_served(context.draws().in_corpus_order()))
    parts, filler = map(list, zip(*(fill_steps(draws) for draws, _ in buckets), strict=True))
    del buckets
    rows = PlannedDraws.join(parts)
    step_order = permutation(len(rows) // step_size)

    # VITS has no `step_multiple`. To reach one, the first steps are repeated as filler.
    repeated = np.resize(step_order, -len(step_order) % context.settings.step_multiple)
    again = rows[(repeated[:, None] * step_size + np.arange(step_size)).ravel()]
    rows = PlannedDraws.join([rows, again])
    filler.append(np.ones(len(repeated) * step_size, dtype=bool))
    step_order = np.concatenate([step_order, len(step_order) + np.arange(len(repeated))])
    edges = np.arange(0, len(rows) + 1, batch_size)
    return EpochPlan.from_rows(world_size, rows, np.concatenate(filler), edges, step_order)


class TorchGenerator:
    """Gives the same permutations as `torch.randperm` on the CPU, without importing torch."""

    def __init__(self, seed: int) -> None:
        # This is torch's MT19937, seeded in the same way. NumPy has frozen its output.
        self._twister = np.random.RandomState(seed % 2**32)

    def randperm(self, count: int) -> Ints:
        """Run all the swaps of torch's Fisher-Yates shuffle at once.

        Swap i exchanges the position i with its target, `i + random % (count - i)`.
        """
        swaps = np.arange(count)
        targets = swaps.copy()
        random = self._twister.randint(2**32, size=max(count - 1, 0), dtype=np.uint32)
        targets[:-1] += random % (count - swaps[:-1])

        # Among swaps with the same target, each takes the value that the previous one left there.
        targets, swaps = np.divmod(np.sort(targets * count + swaps), max(count, 1))
        has_previous = np.diff(targets, prepend=-1) == 0
        is_last = np.diff(targets, append=-1) != 0

        # Swap i leaves the value that was at position i. That value came from the last swap whose
        # target was i, so the loop follows those links back to the start.
        left = np.arange(count)
        left[targets[is_last]] = swaps[is_last]
        while not np.array_equal(further := left[left], left):
            left = further

        result = np.empty(count, dtype=np.int64)
        result[swaps] = np.where(has_previous, left[np.roll(swaps, 1)], targets)
        return result
