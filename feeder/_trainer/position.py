"""Where a run stands. This is all of a checkpoint, and it is the same on every rank."""

from collections.abc import Mapping
from typing import Any

import msgspec

from feeder._errors import MismatchError
from feeder._wire.address import Count, Edition, Epoch, History, Layout, Seed

STATE_VERSION = 1


class Position(msgspec.Struct, frozen=True, kw_only=True):
    edition: Edition
    seed: Seed
    epoch: Count
    # The layouts that this epoch has had, each with the batches handed out under it.
    done: History = ()
    next_edition: Edition | None = None

    def address(self, layout: Layout) -> tuple[Epoch, int]:
        """The plan to go on with under `layout`, and the step to go on from."""
        earlier, step = self.done, 0
        if earlier and earlier[-1][0] == layout:
            earlier, step = earlier[:-1], earlier[-1][1]
        return Epoch(self.edition, self.seed, self.epoch, layout, earlier), step

    def top_of(self, epoch: int) -> "Position":
        """Any other epoch than this one takes up a refreshed edition."""
        return Position(edition=self.next_edition or self.edition, seed=self.seed, epoch=epoch)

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
