"""The trainer's end of Feeder."""

import copy
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feeder._client.arguments import (
    OnMismatch,
    Output,
    SourceArgument,
    check_arguments,
    pack_items,
    parse_source,
)
from feeder._client.batch import Batch
from feeder._client.devices import choose_device
from feeder._client.position import Position
from feeder._client.prefetch import BatchAddress
from feeder._client.run_state import RunState
from feeder._client.session import Session, Sessions
from feeder._client.stats import WaitStats
from feeder._core.errors import DataError, MismatchError, SettingsError
from feeder._core.keys import client_keys
from feeder._wire import messages as wire

log = logging.getLogger("feeder")


class _Sampler(NamedTuple):
    set_epoch: Callable[[int], None]


class Loader:
    """One stream's batches for this rank, an epoch to each `for` loop.

    Nothing connects or starts until the Loader is first used.

    Args:
        source: a daemon's address, a list of replicas' addresses, or settings (a config file or
            a dict), which start a private daemon that ends with this process.
        stream: a stream in the daemon's settings.
        device: where tensors go: "cpu" (the default), "cuda", "cuda:1", "mps" or "auto".
        rank, world_size: by default from torch.distributed, or else the launcher's environment.
        seed, batch_size, batch_seconds: override the stream's. The budget is for one rank.
        output: `Batch`es of "torch" tensors or "numpy" arrays, or a plain "tuple" of tensors.
        prefetch: how many batches to have on order, or waiting on the device.
        timeout: seconds to wait for a batch or for a daemon; None waits for ever.
        keys: this client's secret file from `feeder keygen`.
        on_mismatch: "restart_epoch" makes a saved state from other data or settings go on from
            the start of its epoch, with a warning, where it would "raise".
    """

    def __init__(
        self,
        source: SourceArgument,
        stream: str = "train",
        *,
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        batch_seconds: float | None = None,
        output: Output = "torch",
        prefetch: int = 4,
        timeout: float | None = 300,
        keys: str | os.PathLike[str] | None = None,
        on_mismatch: OnMismatch = "raise",
    ) -> None:
        self._arguments = check_arguments(
            stream=stream,
            rank=rank,
            world_size=world_size,
            seed=seed,
            batch_size=batch_size,
            batch_seconds=batch_seconds,
            output=output,
            prefetch=prefetch,
            timeout=timeout,
            on_mismatch=on_mismatch,
        )
        secret = None if keys is None else client_keys(Path(keys))
        self._waiting = WaitStats()
        where = parse_source(source), secret, timeout or math.inf, choose_device(device, output)
        self._sessions = Sessions(
            partial(Session, *where, self._arguments.prefetch, self._waiting.report)
        )
        self._run = RunState(self._arguments, self._sessions.current)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The steps in a whole epoch. It is the same on every rank and in every epoch."""
        return self._run.steps(self._run.whole_epoch())

    def __iter__(self) -> Iterator[Any]:
        """The current epoch from the top, or from a loaded state's place in it."""
        run = self._run
        layout, rank = run.locate()
        run.is_fixed, cursor = True, run.cursor()
        if cursor.skips_this_loop():
            return
        with cursor.loop() as loop:
            epoch, first = loop.start.address(layout)
            steps = run.steps(epoch)
            if first >= steps:
                cursor.advance(loop, epoch, first, steps)
            for step in range(first, steps):
                # In a list, so that its memory does not outlast the trainer's use of it.
                held = [self._take(BatchAddress(epoch, step, rank), amid_loop=step > first)]
                cursor.advance(loop, epoch, step + 1, steps)
                yield held.pop()

    @property
    def info(self) -> dict[str, Any]:
        """What a model needs to size itself: `fields`, `sample_rates`, `symbols`, `speakers`."""
        return copy.deepcopy(self._run.open(self._run.cursor().now.stream_version).info)

    @property
    def sampler(self) -> _Sampler:
        """For code that calls `loader.sampler.set_epoch`, as Lightning does."""
        return _Sampler(self.set_epoch)

    batch_sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. Naming the current one changes nothing."""
        if not isinstance(epoch, int | np.integer) or not 0 <= epoch < 2**31:
            raise SettingsError(f"set_epoch({epoch!r}) is not valid. Epochs count from 0.")
        self._run.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, in plain values that suit any rank."""
        return self._run.cursor().now.to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place, under any world size or batch budget."""
        saved = Position.from_state(state)
        try:
            self._run.load(saved)
        except MismatchError as error:
            if self._arguments.on_mismatch == "raise":
                raise MismatchError(
                    f"The saved state does not fit. {error} To go on from the start of its epoch "
                    'with things as they are, give the Loader on_mismatch="restart_epoch".'
                ) from None
            log.warning("Epoch %d starts again, as its state does not fit. %s", saved.epoch, error)
            self._run.set_epoch(saved.epoch)

    def refresh(self) -> None:
        """From the next epoch on, use the corpus as it is now. Call it on every rank."""
        self._run.refresh()
        self._sessions.current().orders.forget_plan()

    def fetch(self, ids: Iterable[str]) -> Any:
        """One batch of the named clips, in that order."""
        names = [ids] if isinstance(ids, str) else list(ids)
        if not names or not all(isinstance(name, str) for name in names):
            raise DataError(f"fetch({names!r}) is not valid. Give strings, as in `batch.ids`.")
        return self._ask(
            wire.FetchRequest(self._run.cursor().now.stream_version, list(map(str, names)))
        )

    def infer(self, items: Iterable[str | Mapping[str, Any]]) -> Any:
        """One batch of the fields that can be made from the caller's own items.

        An item is a text, or a dict with any of `text`, `speaker`, `id` and `audio`: a path on
        this host, the bytes of a file, or `(samples, sample_rate)`.
        """
        packed, files = pack_items(items)
        return self._ask(wire.InferRequest(self._run.cursor().now.stream_version, packed), *files)

    def largest(self) -> Iterator[Any]:
        """The epoch's batches with the most padded audio, the longest clip and the most rows.

        Every rank gets the same ones, and the run does not move. A trial step on each shows at
        once whether the GPU's memory will do.
        """
        epoch = self._run.whole_epoch()
        for step, rank in (
            self._sessions.current().ask(wire.EpochSizeRequest(epoch), wire.EpochSizeReply).largest
        ):
            yield self._ask(wire.BatchRequest(epoch, step, rank))

    def stats(self) -> dict[str, Any]:
        """How long the trainer has waited for data, on what, and a `verdict` in plain words."""
        return self._waiting.stats()

    def close(self) -> None:
        """Stop the thread and any private daemon. `state_dict` and `stats` still work."""
        self._sessions.close()

    def _take(self, address: BatchAddress, amid_loop: bool) -> Any:
        asked = time.perf_counter()
        answer = self._sessions.current(amid_loop).orders.take(address, self._run.after)
        batch = answer.value()
        self._waiting.add(asked, time.perf_counter(), answer.seconds)
        return self._present(batch)

    def _ask(self, request: wire.Request, *files: bytes) -> Any:
        return self._present(self._sessions.current().ask_for_batch(request, files))

    def _present(self, batch: Batch) -> Any:
        return batch.as_tuple() if self._arguments.output == "tuple" else batch
