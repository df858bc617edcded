"""The "endless" sampler: every batch is full.

The clips form one endless sequence of shuffled passes, and each epoch is the next slice of it.
"""

import numpy as np

from feeder._sampling.context import SamplerContext
from feeder._sampling.plan import EpochPlan
from feeder._sampling.rng import RngPurpose, permutation
from feeder._sampling.selection import PlannedDraws
from feeder._wire.address import EpochLayout


def plan_endless(context: SamplerContext) -> EpochPlan:
    pass_size, served, seed = len(context.selector), len(context.served), context.seed
    # If the layout changes during an epoch, that epoch continues in the sequence that it began in.
    epoch_size = _round_up_to_steps(context, pass_size, context.first_layout)
    first_pass, skipped = divmod(context.epoch * epoch_size + served, pass_size)
    count = _round_up_to_steps(context, max(pass_size - served, 0), context.layout)

    passes = []
    for number in range(first_pass, first_pass + (skipped + max(count, 1) - 1) // pass_size + 1):
        # Each epoch size has its own sequence. Otherwise a change of the size could move a run
        # backwards in the sequence, and it would get the same batches again.
        order = permutation(pass_size, seed, RngPurpose.ENDLESS_PASS, number % 2**32, epoch_size)
        passes.append(context.selector.draw(seed, number, np.inf).clips[order])
    clips = np.concatenate(passes)[skipped : skipped + count].copy()
    draws = PlannedDraws(np.arange(served, served + count, dtype=np.int32), clips)
    world_size, batch_size = context.layout.world_size, context.batch_size
    edges = np.arange(0, count + 1, batch_size)
    return EpochPlan(world_size, draws, count, edges, np.arange(count // (batch_size * world_size)))


def _round_up_to_steps(context: SamplerContext, count: int, layout: EpochLayout) -> int:
    settings = context.settings
    multiple = settings.batch_size(layout) * layout.world_size * settings.step_multiple
    return count + -count % multiple
