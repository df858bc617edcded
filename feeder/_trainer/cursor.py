"""A run's place as loops, `set_epoch`, loaded states and refreshes move it. No I/O."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from feeder._trainer.position import Position
from feeder._wire.address import Edition, Epoch, History, steps_in


@dataclass(eq=False)
class Loop:
    start: Position
    done: History


class Cursor:
    def __init__(self, position: Position, is_loaded: bool = False) -> None:
        self.now = position  # after the last batch handed out
        self._start = position  # where the next loop begins
        self._loops: list[Loop] = []
        self._is_loaded = is_loaded
        self._skips_a_loop = False

    def set_epoch(self, epoch: int) -> None:
        # A checkpoint from an epoch's last step stands at the top of the next. A trainer that
        # resumes by naming the old epoch has nothing left of it.
        self._skips_a_loop = self._is_loaded and not self.now.done and epoch == self.now.epoch - 1
        if epoch != self.now.epoch and not self._skips_a_loop:
            self._begin(self.now.top_of(epoch))

    def refresh(self, edition: Edition) -> None:
        """Use `edition` from the next epoch on; or from this one, if it has only had a peek."""
        handed_out = steps_in(self.now.done)
        self.now = replace(self.now, next_edition=edition)
        if not self._start.done and not self._loops and handed_out <= 1:
            self._begin(self.now.top_of(self.now.epoch))

    def skips_this_loop(self) -> bool:
        skips, self._skips_a_loop = self._skips_a_loop, False
        return skips

    @contextmanager
    def loop(self) -> Iterator[Loop]:
        loop = Loop(self._start, self._start.done)
        self._loops.append(loop)
        self._is_loaded = False
        try:
            yield loop
        finally:
            if loop in self._loops:
                # A peek from inside another loop must not set that one back.
                furthest = max(self._loops, key=lambda each: steps_in(each.done))
                self.now = replace(self.now, done=furthest.done)
                self._loops.remove(loop)

    def advance(self, loop: Loop, epoch: Epoch, done: int, steps: int) -> None:
        """`loop` has handed out `done` of the `steps` that `epoch` has under its layout."""
        if loop not in self._loops:
            return  # `set_epoch` or another loop has ended its epoch
        if done < steps:
            loop.done = (*epoch.earlier, (epoch.layout, done))
            self.now = replace(self.now, done=loop.done)
        else:
            self._begin(self.now.top_of(epoch.number + 1))

    def _begin(self, position: Position) -> None:
        self.now = self._start = position
        self._loops = []
        self._is_loaded = False
