"""Where a run stands. This is all of a checkpoint, and it is the same on every rank."""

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
    steps_in,
)

STATE_VERSION = 1


class Position(msgspec.Struct, frozen=True, kw_only=True, rename=STORED_KEYS):
    stream_version: StreamVersion
    seed: Seed
    epoch: Count
    # The layouts that this epoch has had, each with the batches handed out under it.
    done: LayoutHistory = ()
    next_stream_version: StreamVersion | None = None

    def address(self, layout: EpochLayout) -> tuple[EpochAddress, int]:
        """The plan to go on with under `layout`, and the step to go on from."""
        earlier, step = self.done, 0
        if earlier and earlier[-1][0] == layout:
            earlier, step = earlier[:-1], earlier[-1][1]
        return EpochAddress(self.stream_version, self.seed, self.epoch, layout, earlier), step

    def top_of(self, epoch: int) -> "Position":
        """Any other epoch than this one takes up a refreshed edition."""
        return Position(
            stream_version=self.next_stream_version or self.stream_version,
            seed=self.seed,
            epoch=epoch,
        )

    def to_state(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, **msgspec.json.decode(msgspec.json.encode(self))}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Position":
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


# MERGED: A run's place as loops, `set_epoch`, loaded states and refreshes move it. No I/O.


@dataclass(eq=False)
class Loop:
    start: Position
    done: LayoutHistory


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

    def refresh(self, stream_version: StreamVersion) -> None:
        """Use `edition` from the next epoch on; or from this one, if it has only had a peek."""
        handed_out = steps_in(self.now.done)
        self.now = replace(self.now, next_stream_version=stream_version)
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

    def advance(self, loop: Loop, epoch: EpochAddress, done: int, steps: int) -> None:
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
