"""Buckets that wrap around to full steps, batch for batch as in `DistributedBucketSampler`."""

import numpy as np

from feeder._plan.plan import Plan
from feeder._plan.randperm import TorchGenerator
from feeder._plan.selection import Draws, Integers
from feeder._plan.turn import Turn


def plan_wrapped_buckets(turn: Turn) -> Plan:
    world_size, per_step = turn.layout.world_size, turn.layout.world_size * turn.rows
    generator = TorchGenerator(turn.seed + turn.epoch)

    def order(count: int) -> Integers:
        return generator.randperm(count) if turn.settings.shuffle else np.arange(count)

    parts, filler = [], []
    for draws, _ in turn.selection.by_bucket(turn.unseen(turn.draws().in_corpus_order())):
        # Rank r takes places r, r + world_size, ... of the bucket.
        slots = np.arange(len(draws) + -len(draws) % per_step)
        slots = slots.reshape(-1, turn.rows, world_size).transpose(0, 2, 1).ravel()
        parts.append(draws[order(len(draws))[slots % max(len(draws), 1)]])
        filler.append(slots >= len(draws))
    rows = Draws.join(parts)
    places = order(len(rows) // per_step)

    # Upstream has no `step_multiple`. Its first steps come again, as filler.
    again = np.resize(places, -len(places) % turn.settings.step_multiple)
    rows = Draws.join([rows, rows[(again[:, None] * per_step + np.arange(per_step)).ravel()]])
    filler.append(np.ones(len(again) * per_step, dtype=bool))
    places = np.concatenate([places, len(places) + np.arange(len(again))])
    edges = np.arange(0, len(rows) + 1, turn.rows)
    return Plan.of(world_size, rows, np.concatenate(filler), edges, places)
