"""From draws and a layout to the batch of every step and rank.

Draws go into narrow length classes and are shuffled inside each. The line is cut into batches by
the classes' ceilings, which no shuffle changes; neighbouring batches form a step, so ranks wait
little for each other; and the steps are shuffled.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._plan.chance import permutation, random_words
from feeder._plan.cutting import cut_greedily, spread
from feeder._plan.selection import Draws, Integers, Seconds, Selection
from feeder._plan.settings import PlanSettings
from feeder._wire.address import Layout

CLASS_WIDTH = 1.03
# A class is widened until it fills this many batches, or a small corpus's batches would never mix.
BATCHES_PER_CLASS = 2


class Rows(NamedTuple):
    clips: Integers
    draws: Integers
    filler: NDArray[np.bool_]


@dataclass(frozen=True)
class Plan:
    world_size: int
    line: Draws  # batch after batch; filler comes last
    filler_from: int
    edges: Integers  # batch b is line[edges[b]:edges[b + 1]]
    places: Integers  # step s holds the batches from places[s] * world_size on

    @property
    def steps(self) -> int:
        return len(self.places)

    @property
    def nbytes(self) -> int:
        return 3 * self.line.clips.nbytes + self.edges.nbytes + self.places.nbytes

    def rows(self, step: int, rank: int) -> Rows:
        batch = self.places[step] * self.world_size + rank
        start, end = self.edges[batch : batch + 2]
        filler = np.arange(start, end) >= self.filler_from
        return Rows(self.line.clips[start:end], self.line.numbers[start:end], filler)

    def draws_before(self, step: int) -> Integers:
        """The draws that some rank has had once `step` steps are done."""
        done = np.zeros(self.steps, dtype=bool)
        done[self.places[:step]] = True
        had: NDArray[np.bool_] = np.repeat(done, np.diff(self.edges[:: self.world_size]))
        return self.line.numbers[: self.filler_from][had[: self.filler_from]]

    def shapes(self, seconds: Seconds) -> tuple[Integers, Seconds]:
        """The rows and the longest clip of every batch, each as [steps, world_size]."""
        longest = np.maximum.reduceat(seconds[self.line.clips], self.edges[:-1])
        batches = self.places[:, None] * self.world_size + np.arange(self.world_size)
        return np.diff(self.edges)[batches], longest[batches]

    def largest(self, seconds: Seconds) -> list[tuple[int, int]]:
        """(step, rank) of the batches with the most padded audio, longest clip and most rows."""
        if not self.steps:
            return []
        rows, longest = (array.ravel() for array in self.shapes(seconds))
        padded = rows * longest
        found = (int(np.lexsort((padded, size))[-1]) for size in (padded, longest, rows))
        return [divmod(batch, self.world_size) for batch in dict.fromkeys(found)]


def plan_epoch(
    selection: Selection,
    settings: PlanSettings,
    seed: int,
    epoch: int,
    layout: Layout,
    earlier: Sequence[tuple[Layout, int]] = (),
) -> Plan:
    """Plan what is left of an epoch after `earlier` layouts, each with the steps that it took."""
    seen = np.empty(0, dtype=np.int64)
    for turn, (past, steps) in enumerate(earlier):
        plan = _Planner(selection, settings, past, seed, epoch, turn).plan(seen)
        seen = np.concatenate([seen, plan.draws_before(steps)])
    return _Planner(selection, settings, layout, seed, epoch, len(earlier)).plan(seen)


@dataclass(frozen=True)
class _Planner:
    selection: Selection
    settings: PlanSettings
    layout: Layout
    seed: int
    epoch: int
    turn: int  # how many layouts came before this one in the epoch

    @property
    def _multiple(self) -> int:
        return self.layout.world_size * self.settings.step_multiple

    def plan(self, seen: Integers) -> Plan:
        draws = self.selection.draw(self.seed, self.epoch, self.layout.batch_seconds or np.inf)
        line, caps, ends = self._line_up(draws)
        if len(seen):
            # The rest of an epoch must not take more steps than a whole one: len(loader) says so.
            rest = draws[~np.isin(draws.numbers, seen)]
            line, caps, ends = self._line_up(rest, most_batches=len(ends))
        if self.settings.drop_last:
            line, caps, ends = self._drop_last(line, caps, ends)

        filler_from = len(line)
        if len(line):
            ends = spread(ends, caps, self._multiple)
        if len(line) and ends[-1] > len(line):
            line = line[np.arange(ends[-1]) % len(line)]
        steps = len(ends) // self.layout.world_size
        places = self._permutation(steps, "steps") if self.settings.shuffle else np.arange(steps)
        return Plan(self.layout.world_size, line, filler_from, np.concatenate([[0], ends]), places)

    def _line_up(
        self, draws: Draws, most_batches: float = np.inf
    ) -> tuple[Draws, Integers, Integers]:
        """The draws in batch order, the row cap of each, and the greedy cut."""
        if not self.settings.shuffle:
            line = _in_corpus_order(draws)
            caps = self._caps(line.bounds)
            return line, caps, cut_greedily(caps)

        draws = draws[np.argsort(-draws.bounds, kind="stable")]
        exact = self._caps(draws.bounds)
        ceilings = self._class_ceilings(draws.bounds, exact)
        caps, ends = exact[ceilings], cut_greedily(exact[ceilings])
        needs_filler = len(draws) < len(ends) + -len(ends) % self._multiple
        if needs_filler or len(ends) > most_batches:
            ceilings = np.searchsorted(exact, exact)  # as tight as classes can be
            caps, ends = exact, cut_greedily(exact)
        chance = random_words(len(draws), self.seed, "classes", self.epoch, self.turn)
        places = (chance >> np.uint64(32)).astype(np.int64)
        # The k-th of a clip's n draws goes into the k-th n-th of its class, away from the others.
        if (copies := np.bincount(draws.clips)).max(initial=0) > 1:
            places = ((_occurrences(draws.clips) << 32) + places) // copies[draws.clips]
        keys = ceilings << 32 | places
        return draws[np.argsort(keys, kind="stable")], caps, ends

    def _caps(self, seconds: Seconds) -> Integers:
        """The most rows that a batch can have beside a clip of each length."""
        budget, settings = self.layout.batch_seconds, self.settings
        if budget is None:
            rows = np.full(len(seconds), float(self.layout.batch_size or 1))
        else:
            rows = budget // (seconds + seconds * seconds / (settings.quadratic_seconds or np.inf))
        return np.array(rows.clip(1, settings.max_batch_size), dtype=np.int64)

    def _class_ceilings(self, descending: Seconds, caps: Integers) -> Integers:
        """For each draw, the position of the longest one in its class."""
        copies = max(1, len(descending) // len(self.selection.seconds))
        ascending = -descending
        ceilings = np.empty(len(descending), dtype=np.int64)
        start = 0
        while start < len(descending):
            narrow = int(np.searchsorted(ascending, ascending[start] / CLASS_WIDTH, side="right"))
            end = max(narrow, start + BATCHES_PER_CLASS * int(caps[start]) * copies)
            ceilings[start:end] = start
            start = end
        return ceilings

    def _drop_last(
        self, line: Draws, caps: Integers, ends: Integers
    ) -> tuple[Draws, Integers, Integers]:
        """Keep the steps whose batches are all full; or everything, if there is no such step."""
        if len(ends) < self._multiple:
            return line, caps, ends
        last = ends[-2] if len(ends) > 1 else 0
        full = len(ends) - int(len(line) - last < caps[last:].min())
        if full < self._multiple:
            return line, caps, ends
        ends = ends[: full - full % self._multiple]
        # Any draws may go: those behind them are no longer, so they fit the places that open.
        kept = (
            self._permutation(len(line), "drop") if self.settings.shuffle else np.arange(len(line))
        )
        return line[np.sort(kept[: ends[-1]])], caps[: ends[-1]], ends

    def _permutation(self, count: int, purpose: str) -> Integers:
        return permutation(count, self.seed, purpose, self.epoch, self.turn)


def _in_corpus_order(draws: Draws) -> Draws:
    """Every clip's first draw, then every clip's second, and so on."""
    return draws[np.lexsort((draws.clips, _occurrences(draws.clips)))]


def _occurrences(clips: Integers) -> Integers:
    """For each entry, how often its clip has come before."""
    order = np.argsort(clips, kind="stable")
    counts = np.empty_like(clips)
    counts[order] = np.arange(len(clips)) - np.searchsorted(clips[order], clips[order])
    return counts
