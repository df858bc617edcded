"""Converts a Loader's position to the dict that checkpoints hold, and back.

`torch.distributed.checkpoint` gives a key to each value in nested dicts, and restores only the keys
that a new Loader's state has. In version 1, `done` and `next_edition` hold dicts once they are not
empty, so their keys are never restored. Version 2 differs only in these two values:

- In `done`, a layout is the list `[world_size, batch_size, batch_seconds]`.
- `next_edition` is JSON text.

So every state has the keys of a version 1 state from the start of an epoch. Do not add a key,
because that package refuses to load a checkpoint that lacks one.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from feeder._client.position import LoaderPosition
from feeder._core.errors import MismatchError

_LAYOUT_KEYS = ("world_size", "batch_size", "batch_seconds")


def encode_state(position: LoaderPosition) -> dict[str, Any]:
    state = msgspec.json.decode(msgspec.json.encode(position))
    done, upcoming = state["done"], state["next_edition"]
    if not done and not upcoming:
        return {"version": 1, **state}  # both versions are alike here, and all releases read 1
    state["done"] = [[[layout[key] for key in _LAYOUT_KEYS], steps] for layout, steps in done]
    state["next_edition"] = upcoming and json.dumps(upcoming)
    return {"version": 2, **state}


def decode_state(state: Mapping[str, Any]) -> LoaderPosition:
    version = state.get("version") if isinstance(state, Mapping) else None
    if version not in (1, 2):
        raise MismatchError(
            f"This is not a Loader's state of version 1 or 2 (its version is {version!r}). Pass "
            "the dict that `state_dict()` returned, or upgrade Feeder."
        )
    try:
        return msgspec.convert(
            dict(state) if version == 1 else _to_version_1(state), LoaderPosition
        )
    except (msgspec.ValidationError, ValueError) as error:
        raise MismatchError(
            f"The Loader's state is damaged: {error}. Pass the dict that `state_dict()` returned."
        ) from None


class _Version2(msgspec.Struct):
    """The values in which version 2 differs from version 1."""

    done: list[tuple[tuple[Any, Any, Any], Any]]
    next_edition: str | None


def _to_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    flat = msgspec.convert(dict(state), _Version2)
    done = [(dict(zip(_LAYOUT_KEYS, layout, strict=True)), steps) for layout, steps in flat.done]
    upcoming = None if flat.next_edition is None else json.loads(flat.next_edition)
    return {**state, "done": done, "next_edition": upcoming}
