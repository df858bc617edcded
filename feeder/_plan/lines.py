"""The orders in which draws line up to be cut into batches."""

from typing import NamedTuple

import numpy as np

from feeder._plan.chance import Purpose
from feeder._plan.cutting import cut_greedily
from feeder._plan.selection import Draws, Integers, Seconds, occurrences
from feeder._plan.turn import Turn

CLASS_WIDTH = 1.03
# A class is widened until it fills this many batches, or a small corpus's batches would never mix.
BATCHES_PER_CLASS = 2


class Line(NamedTuple):
    draws: Draws  # in batch order
    caps: Integers  # the most rows beside each
    ends: Integers  # the cut


def line_up(turn: Turn, draws: Draws, clips: int) -> Line:
    """Those of `draws`, which come from `clips` clips, that are not seen yet."""
    sampler, keys = turn.settings.sampler, turn.selection.keys
    if sampler == "length" and turn.settings.shuffle:
        line = _in_length_classes(turn, draws, clips)
        if not len(turn.seen):
            return line
        # The rest of an epoch must not take more steps than a whole one: len(loader) says so.
        return _in_length_classes(turn, turn.unseen(draws), clips, most_batches=len(line.ends))

    draws = turn.unseen(draws)
    if sampler in ("sorted", "speaker"):
        draws = draws[np.lexsort((draws.clips, keys[draws.clips], occurrences(draws.clips)))]
    elif turn.settings.shuffle:
        draws = draws[turn.order(len(draws), Purpose.DRAW_ORDER)]
    else:
        draws = draws.in_corpus_order()
    caps = turn.caps(draws.bounds)
    return Line(draws, caps, cut_greedily(caps))


def _in_length_classes(turn: Turn, draws: Draws, clips: int, most_batches: float = np.inf) -> Line:
    """Shuffled inside narrow classes, and cut by the classes' ceilings, which no shuffle moves."""
    draws = draws[np.argsort(-draws.bounds, kind="stable")]
    exact = turn.caps(draws.bounds)
    ceilings = _class_ceilings(draws.bounds, exact, copies=max(1, len(draws) // clips))
    caps, ends = exact[ceilings], cut_greedily(exact[ceilings])
    needs_filler = len(draws) < len(ends) + -len(ends) % turn.multiple
    if needs_filler or len(ends) > most_batches:
        ceilings = np.searchsorted(exact, exact)  # as tight as classes can be
        caps, ends = exact, cut_greedily(exact)
    places = (turn.words(len(draws), Purpose.LENGTH_CLASS_ORDER) >> np.uint64(32)).astype(np.int64)
    # The k-th of a clip's n draws goes into the k-th n-th of its class, away from the others.
    if (copies := np.bincount(draws.clips)).max(initial=0) > 1:
        places = ((occurrences(draws.clips) << 32) + places) // copies[draws.clips]
    keys = ceilings << 32 | places
    return Line(draws[np.argsort(keys, kind="stable")], caps, ends)


def _class_ceilings(descending: Seconds, caps: Integers, copies: int) -> Integers:
    """For each draw, the position of the longest one in its class."""
    ascending = -descending
    ceilings = np.empty(len(descending), dtype=np.int64)
    start = 0
    while start < len(descending):
        narrow = int(np.searchsorted(ascending, ascending[start] / CLASS_WIDTH, side="right"))
        end = max(narrow, start + BATCHES_PER_CLASS * int(caps[start]) * copies)
        ceilings[start:end] = start
        start = end
    return ceilings
