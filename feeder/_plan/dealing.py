"""The usual planner: a line of draws for each bucket, cut into batches and dealt to the ranks.

Neighbouring batches form a step, so ranks wait little for each other, and the steps are shuffled.
"""

import numpy as np

from feeder._plan.chance import Purpose
from feeder._plan.cutting import full_batches, spread
from feeder._plan.lines import Line, line_up
from feeder._plan.plan import Plan
from feeder._plan.selection import Draws, Integers
from feeder._plan.turn import Turn


def plan_lines(turn: Turn) -> Plan:
    settings, buckets = turn.settings, turn.selection.by_bucket(turn.draws())
    lines = [line_up(turn, draws, clips) for draws, clips in buckets]
    if settings.drop_last:
        multiple = turn.layout.world_size if settings.buckets else turn.multiple
        lines = [_drop_last(turn, line, multiple) for line in lines]
    return deal(turn, lines, shuffles_steps=settings.sampler != "random" or len(lines) > 1)


def deal(turn: Turn, lines: list[Line], *, shuffles_steps: bool) -> Plan:
    """Give every rank a batch of the same line at each step."""
    world_size, settings = turn.layout.world_size, turn.settings
    steps = np.array([-(-len(line.ends) // world_size) for line in lines])
    total = int(steps.sum())
    if settings.drop_last and total >= settings.step_multiple:
        total -= total % settings.step_multiple
    elif missing := -total % settings.step_multiple:
        # The line with most draws to spare makes up the count, so filler is least likely.
        spare = np.array([len(line.draws) or -np.inf for line in lines]) - steps * world_size
        steps[spare.argmax()] += missing
        total += missing

    parts, filler, sizes = [], [], []
    for line, count in zip(lines, (steps * world_size).tolist(), strict=True):
        ends = spread(line.ends, line.caps, turn.multiple, count)
        slots = np.arange(max(count, len(line.draws)))
        parts.append(line.draws[slots % len(line.draws)] if count > len(line.draws) else line.draws)
        filler.append(slots >= len(line.draws))
        sizes.append(np.diff(ends, prepend=0))
    rows, is_filler, batch_sizes = Draws.join(parts), np.concatenate(filler), np.concatenate(sizes)

    places = (
        turn.order(steps.sum(), Purpose.STEP_ORDER) if shuffles_steps else np.arange(steps.sum())
    )
    if total < len(places):
        kept = np.repeat(np.isin(np.arange(len(places)), places[:total]), world_size)
        stay = np.repeat(kept, batch_sizes)
        rows, is_filler, batch_sizes = rows[stay], is_filler[stay], batch_sizes[kept]
        places = np.argsort(np.argsort(places[:total]))
    edges: Integers = np.concatenate([[0], np.cumsum(batch_sizes)])
    return Plan.of(world_size, rows, is_filler, edges, places)


def _drop_last(turn: Turn, line: Line, multiple: int) -> Line:
    ends = full_batches(line.ends, line.caps, multiple)
    if len(ends) == len(line.ends):
        return line
    # Any draws may go: in length classes those behind them are no longer, so they fit the places
    # that open, and other lines have one cap or lose their end.
    kept = np.sort(turn.order(len(line.draws), Purpose.DROP_LAST)[: ends[-1]])
    return Line(line.draws[kept], line.caps[: ends[-1]], ends)
