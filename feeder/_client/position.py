"""A Loader's position in its stream, and the rules that move it. Nothing here does I/O."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from feeder._core.errors import MismatchError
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

STATE_VERSION = 1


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

    def to_state(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, **msgspec.json.decode(msgspec.json.encode(self))}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "LoaderPosition":
        version = state.get("version") if isinstance(state, Mapping) else None
        if version != STATE_VERSION:
            raise MismatchError(
                f"This is not a Loader's state of version {STATE_VERSION} (its version is "
                f"{version!r}). Pass what `state_dict()` gave, or upgrade Feeder."
            )
        try:
            return msgspec.convert(dict(state), cls)
        except msgspec.ValidationError as error:
            raise MismatchError(
                f"The Loader's state is damaged: {error}. Pass what `state_dict()` gave."
            ) from None


@dataclass(eq=False)
class ActiveLoop:
    """The progress of one running `for` loop over a Loader."""

    start: LoaderPosition
    done: LayoutHistory


class PositionTracker:
    """Updates a Loader's position as batches are yielded, and on `set_epoch` and `refresh`.

    Several loops can run at once, because a trainer may peek at a batch with `next(iter(loader))`
    from inside its main loop.
    """

    def __init__(self, position: LoaderPosition, is_restored: bool = False) -> None:
        self.position = position  # after the last batch yielded
        self._loop_start = position  # where the next loop begins
        self._loops: list[ActiveLoop] = []
        self._is_restored = is_restored  # from a saved state, and not used or moved since
        self._next_loop_is_empty = False

    def set_epoch(self, epoch: int) -> None:
        # A state saved after an epoch's last step points to the start of the next epoch. If the
        # trainer resumes by naming the old epoch, no batches are left in it.
        self._next_loop_is_empty = (
            self._is_restored and not self.position.done and epoch == self.position.epoch - 1
        )
        if epoch != self.position.epoch and not self._next_loop_is_empty:
            self._begin_epoch(self.position.start_of(epoch))

    def refresh(self, stream_version: StreamVersion) -> None:
        """Use `stream_version` from the next epoch on, or at once if this one had only a peek."""
        yielded = total_steps(self.position.done)
        self.position = replace(self.position, next_stream_version=stream_version)
        if not self._loop_start.done and not self._loops and yielded <= 1:
            self._begin_epoch(self.position.start_of(self.position.epoch))

    def take_empty_loop(self) -> bool:
        """Return whether the loop that starts now must be empty, and clear that flag."""
        is_empty, self._next_loop_is_empty = self._next_loop_is_empty, False
        return is_empty

    @contextmanager
    def loop(self) -> Iterator[ActiveLoop]:
        """Register a loop for as long as it runs."""
        loop = ActiveLoop(self._loop_start, self._loop_start.done)
        self._loops.append(loop)
        self._is_restored = False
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
            return  # `set_epoch` or another loop has ended its epoch
        if done < steps:
            loop.done = (*epoch.earlier, (epoch.layout, done))
            self.position = replace(self.position, done=loop.done)
        else:
            self._begin_epoch(self.position.start_of(epoch.number + 1))

    def _begin_epoch(self, position: LoaderPosition) -> None:
        self.position = self._loop_start = position
        self._loops = []
        self._is_restored = False
