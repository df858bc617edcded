"""Batches in which the groups (languages or speakers) take turns, a clip each.

The line goes round and round the groups, so any stretch of it is even. The order of the round is
drawn anew wherever a round and a batch end together.
"""

import numpy as np

from feeder._plan.chance import Purpose, keyed_words
from feeder._plan.cutting import cut_greedily, full_batches, spread
from feeder._plan.dealing import deal
from feeder._plan.lines import Line
from feeder._plan.plan import Plan
from feeder._plan.selection import Draws, Integers, occurrences
from feeder._plan.turn import Turn


def plan_evenly(turn: Turn) -> Plan:
    draws = turn.unseen(_in_shuffled_passes(turn, turn.draws()))
    caps = turn.caps(draws.bounds)
    ends = cut_greedily(caps)
    if turn.settings.drop_last:
        ends = full_batches(ends, caps, turn.multiple)
    if len(draws):
        caps = caps[: ends[-1]]
        draws = _in_rounds(turn, draws, spread(ends, caps, turn.multiple), len(caps))
    return deal(turn, [Line(draws, caps, ends)], shuffles_steps=False)


def _in_shuffled_passes(turn: Turn, draws: Draws) -> Draws:
    """No clip comes again before the others of its group have come, under any layout."""
    chance = keyed_words(draws.numbers, turn.seed, turn.epoch, Purpose.EVEN_PASSES) >> np.uint64(32)
    keys = occurrences(draws.clips) << 32 | chance.astype(np.int64)
    return draws[np.argsort(keys, kind="stable")]


def _in_rounds(turn: Turn, draws: Draws, ends: Integers, kept: int) -> Draws:
    groups = turn.selection.keys[draws.clips]
    left = np.bincount(groups)
    width = np.count_nonzero(left)
    rounds = occurrences(groups)
    orders = np.searchsorted(ends[ends % width == 0] // width, rounds, side="right")
    chance = keyed_words(
        orders * len(left) + groups,
        turn.seed,
        turn.epoch,
        Purpose.EVEN_ROUND.format(number=turn.number),
    )
    # After a change of layout some groups are a clip behind. They go first, so none falls further.
    line = np.lexsort((chance, 2 * rounds + (left[groups] < left.max())))[:kept]

    # Inside a batch, each round has an order of its own.
    slots = np.arange(kept)
    starts = np.concatenate([[0], ends])[np.searchsorted(ends, slots, side="right")]
    keys = (slots - (slots - starts) % width) << 32
    keys |= (turn.words(kept, Purpose.EVEN_ROWS) >> np.uint64(32)).astype(np.int64)
    return draws[line[np.argsort(keys, kind="stable")]]
