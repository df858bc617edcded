"""Epochs as stretches of one endless line of shuffled passes, so that every batch is full."""

import numpy as np

from feeder._plan.chance import Purpose, permutation
from feeder._plan.plan import Plan
from feeder._plan.selection import Draws
from feeder._plan.turn import Turn
from feeder._wire.address import Layout


def plan_endlessly(turn: Turn) -> Plan:
    size, seen, world_size = len(turn.selection), len(turn.seen), turn.layout.world_size
    # A later layout goes on along the line that the epoch began on.
    stride = _in_whole_steps(turn, size, turn.opening)
    first, skipped = divmod(turn.epoch * stride + seen, size)
    count = _in_whole_steps(turn, max(size - seen, 0), turn.layout)

    passes = []
    for number in range(first, first + (skipped + max(count, 1) - 1) // size + 1):
        draws = turn.selection.draw(turn.seed, number, np.inf)
        # Each stride has its own line, or a change of stride could step back and replay batches.
        passes.append(
            draws[permutation(size, turn.seed, Purpose.ENDLESS_PASS, number % 2**32, stride)]
        )
    line = Draws.join(passes)[skipped : skipped + count]
    line = Draws(seen + np.arange(count), line.clips, line.bounds)
    steps = count // (turn.rows * world_size)
    return Plan(world_size, line, count, np.arange(0, count + 1, turn.rows), np.arange(steps))


def _in_whole_steps(turn: Turn, draws: int, layout: Layout) -> int:
    settings = turn.settings
    return draws + -draws % (settings.rows(layout) * layout.world_size * settings.step_multiple)
