"""A Loader's position in its stream, and the rules that move it. Nothing here does I/O."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from feeder._wire.address import (
    STORED_KEYS,
    Count,
    EpochAddress,
    EpochLayout,
    LayoutHistory,
    Seed,
    StreamVersion,
    total_steps,
)

log = logging.getLogger("feeder")


class LoaderPosition(msgspec.Struct, frozen=True, kw_only=True, rename=STORED_KEYS):
    """How far a Loader has come in its stream, which is all that `state_dict()` saves.

    It is the same on every rank. The field names are keys in users' checkpoints.
    """

    stream_version: StreamVersion
    seed: Seed
    epoch: Count
    # The layouts that this epoch has had, each with the number of batches yielded under it.
    done: LayoutHistory = ()
    # After a refresh, the version that the next epoch will use.
    next_stream_version: StreamVersion | None = None

    @property
    def step(self) -> int:
        """The number of steps taken in this epoch, under all its layouts."""
        return total_steps(self.done)

    def is_at(self, other: "LoaderPosition") -> bool:
        """Whether both are at the same batch of the same epoch."""
        return (self.epoch, self.done) == (other.epoch, other.done)

    def next_step(self, layout: EpochLayout) -> tuple[EpochAddress, int]:
        """Return the epoch address and the step from which to continue under `layout`."""
        earlier, step = self.done, 0
        if earlier and earlier[-1][0] == layout:
            earlier, step = earlier[:-1], earlier[-1][1]
        return EpochAddress(self.stream_version, self.seed, self.epoch, layout, earlier), step

    def start_of(self, epoch: int) -> "LoaderPosition":
        """Return the start of an epoch, on the refreshed stream version if there is one."""
        return LoaderPosition(
            stream_version=self.next_stream_version or self.stream_version,
            seed=self.seed,
            epoch=epoch,
        )


@dataclass(eq=False)
class ActiveLoop:
    """The progress of one running `for` loop over a Loader."""

    start: LoaderPosition
    done: LayoutHistory


class PositionTracker:
    """Updates a Loader's position as batches are yielded, and on `set_epoch` and `refresh`.

    Several loops can run at once, because a trainer may peek at a batch with `next(iter(loader))`
    from inside its main loop. A peek is a loop that is dropped after one batch.
    """

    def __init__(self, position: LoaderPosition) -> None:
        self.position = position  # after the last batch yielded
        self._loop_start = position  # where the next loop begins
        self._loops: list[ActiveLoop] = []
        # From a loaded state, until the trainer has gone on from it. A peek does not use it up.
        self._restored: LoaderPosition | None = None
        self._next_loop_is_empty = False

    @property
    def step(self) -> int:
        """The `step` of the next batch. A peek does not count, since the next loop repeats it."""
        return self._loop_start.step if self._has_only_peeked else self.position.step

    def start_on(self, stream_version: StreamVersion, seed: int) -> None:
        """Before the first loop, change to the data and the seed that the ranks have agreed on."""
        self._move_to(replace(self.position, stream_version=stream_version, seed=seed))
        self._restored = self._restored and self.position

    def restore(self, position: LoaderPosition) -> None:
        if position not in (self._restored, self.position):
            self._discard_restored(
                "load_state_dict()", position, "Load only the state that the run should resume."
            )
        self._move_to(position)
        self._restored, self._next_loop_is_empty = position, False

    def set_epoch(self, epoch: int) -> None:
        restored = self._restored
        # A state saved after an epoch's last step points to the start of the next epoch. If the
        # trainer resumes by naming the old epoch, no batches are left in it.
        self._next_loop_is_empty = bool(
            restored and not restored.done and epoch == restored.epoch - 1
        )
        if restored and (epoch == restored.epoch or self._next_loop_is_empty):
            if self.position.epoch != restored.epoch:  # a peek took the epoch's last batch
                self._move_to(restored)
        elif epoch != self.position.epoch:
            start = self.position.start_of(epoch)
            remedy = (
                "To resume, start the loop over epochs at `loader.epoch`. Do not compute the epoch "
                "from a count of steps, because that is wrong after a change of world size."
            )
            if self.position.done and epoch == self.position.epoch + 1:
                remedy += " If the trainer ends its epochs early on purpose, nothing is wrong."
            self._discard_restored(f"set_epoch({epoch})", start, remedy)
            self._move_to(start)

    def refresh(self, stream_version: StreamVersion) -> None:
        """Use `stream_version` from the next epoch on, or at once if this one had only a peek."""
        self.position = replace(self.position, next_stream_version=stream_version)
        if not self._loop_start.done and self._has_only_peeked:
            self._move_to(self.position.start_of(self.position.epoch))
        if self._restored:
            restored = replace(self._restored, next_stream_version=stream_version)
            self._restored = restored if restored.done else restored.start_of(restored.epoch)

    def take_empty_loop(self) -> bool:
        """Return whether the loop that starts now must be empty, and clear that flag."""
        is_empty, self._next_loop_is_empty = self._next_loop_is_empty, False
        return is_empty

    @contextmanager
    def loop(self) -> Iterator[ActiveLoop]:
        """Register a loop for as long as it runs."""
        loop = ActiveLoop(self._loop_start, self._loop_start.done)
        self._loops.append(loop)
        if self._restored and self._restored.epoch != loop.start.epoch:
            self._restored = None
        try:
            yield loop
        finally:
            if loop in self._loops:
                # A peek from inside another loop must not move the position backwards.
                furthest = max(self._loops, key=lambda each: total_steps(each.done))
                self.position = replace(self.position, done=furthest.done)
                self._loops.remove(loop)

    def advance(self, loop: ActiveLoop, epoch: EpochAddress, done: int, steps: int) -> None:
        """Record that `loop` has yielded `done` of the `steps` of `epoch` under its layout."""
        if loop not in self._loops:
            return  # `set_epoch`, a loaded state or another loop has ended its epoch
        if done < steps:
            loop.done = (*epoch.earlier, (epoch.layout, done))
            self.position = replace(self.position, done=loop.done)
        else:
            self._move_to(self.position.start_of(epoch.number + 1))

    def mark_as_used(self, loop: ActiveLoop) -> None:
        """Record that the trainer has come back to `loop` after a batch, so it is not a peek."""
        if self._restored and self._restored.is_at(loop.start):
            self._restored = None

    def end_epoch_early(self) -> None:
        """Record that the trainer leaves this epoch on purpose, so no restored position is lost."""
        if self._restored and self._restored.done:
            self._restored = None

    @property
    def _has_only_peeked(self) -> bool:
        return not self._loops and self.position.step <= self._loop_start.step + 1

    def _move_to(self, position: LoaderPosition) -> None:
        self.position = self._loop_start = position
        self._loops = []

    def _discard_restored(self, call: str, new: LoaderPosition, remedy: str) -> None:
        lost, self._restored = self._restored, None
        if lost and (lost.epoch or lost.step):
            is_backwards = (new.epoch, new.step) <= (lost.epoch, lost.step)
            log.warning(
                "%s discards the restored position, epoch %d, step %d. The Loader continues from "
                "epoch %d, step %d, so it %s. %s",
                *(call, lost.epoch, lost.step, new.epoch, new.step),
                "may repeat data" if is_backwards else "skips the data in between",
                remedy,
            )
