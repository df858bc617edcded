"""Epochs as stretches of one endless line of shuffled passes, so that every batch is full."""

import numpy as np

from feeder._sampling.plan import EpochPlan, SamplerContext
from feeder._sampling.rng import Purpose, permutation
from feeder._sampling.selection import Draws
from feeder._wire.address import EpochLayout


def plan_endlessly(context: SamplerContext) -> EpochPlan:
    size, seen, world_size = len(context.selection), len(context.seen), context.layout.world_size
    # A later layout goes on along the line that the epoch began on.
    stride = _in_whole_steps(context, size, context.opening)
    first, skipped = divmod(context.epoch * stride + seen, size)
    count = _in_whole_steps(context, max(size - seen, 0), context.layout)

    passes = []
    for number in range(first, first + (skipped + max(count, 1) - 1) // size + 1):
        draws = context.selection.draw(context.seed, number, np.inf)
        # Each stride has its own line, or a change of stride could step back and replay batches.
        passes.append(
            draws[permutation(size, context.seed, Purpose.ENDLESS_PASS, number % 2**32, stride)]
        )
    line = Draws.join(passes)[skipped : skipped + count]
    line = Draws(seen + np.arange(count), line.clips, line.bounds)
    steps = count // (context.rows * world_size)
    return EpochPlan(
        world_size, line, count, np.arange(0, count + 1, context.rows), np.arange(steps)
    )


def _in_whole_steps(context: SamplerContext, draws: int, layout: EpochLayout) -> int:
    settings = context.settings
    return draws + -draws % (settings.rows(layout) * layout.world_size * settings.step_multiple)
