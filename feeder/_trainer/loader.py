"""The trainer's end of Feeder."""

import copy
import itertools
import logging
import math
import os
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from feeder._errors import DaemonError, DataError, MismatchError, SettingsError
from feeder._keys import client_keys
from feeder._settings import digest, parse
from feeder._trainer.batch import Batch
from feeder._trainer.devices import choose_device
from feeder._trainer.placement import Placement, agree, find_placement
from feeder._trainer.position import Position
from feeder._trainer.session import Address, Session
from feeder._trainer.source import SourceArgument, parse_source
from feeder._trainer.supplied import pack_items
from feeder._trainer.waiting import Waiting
from feeder._wire import address as types
from feeder._wire import messages as wire
from feeder._wire.address import Edition, Epoch, Layout
from feeder._wire.limits import MAX_PREFETCH

log = logging.getLogger("feeder")


class _Arguments(msgspec.Struct, frozen=True):
    stream: types.Name
    rank: types.Count | None
    world_size: types.WorldSize | None
    seed: types.Seed | None
    batch_size: types.BatchSize | None
    batch_seconds: types.BatchSeconds | None
    output: Literal["torch", "numpy", "tuple"]
    prefetch: Annotated[int, msgspec.Meta(ge=1, le=MAX_PREFETCH)]
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None

    def __post_init__(self) -> None:
        if self.batch_size and self.batch_seconds:
            raise ValueError("`batch_size` and `batch_seconds` are both given; keep one")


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
        output: Literal["torch", "numpy", "tuple"] = "torch",
        prefetch: int = 4,
        timeout: float | None = 300,
        keys: str | os.PathLike[str] | None = None,
    ) -> None:
        given = stream, rank, world_size, seed, batch_size, batch_seconds, output, prefetch, timeout
        values = (value.item() if isinstance(value, np.generic) else value for value in given)
        named = dict(zip(_Arguments.__struct_fields__, values, strict=True))
        self._arguments = parse(named, "Loader", _Arguments)
        self._source = parse_source(source)
        self._device = choose_device(device, output)
        self._keys = None if keys is None else client_keys(Path(keys))
        self._waiting = Waiting()
        self._is_closed = False
        self._running: Session | None = None
        self._opened: dict[Edition, wire.Opened] = {}
        self._steps: dict[object, int] = {}

        self._first_epoch = 0
        # Where the run stands, once it is known, and where in this epoch `iter()` starts.
        self._now: Position | None = None
        self._start: Position | None = None
        self._is_agreed = False

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_running": None}

    def __len__(self) -> int:
        """The steps in a whole epoch. It is the same on every rank and in every epoch."""
        position, layout, _ = self._locate()
        return self._count(Epoch(position.edition, position.seed, position.epoch, layout))

    def __iter__(self) -> Iterator[Any]:
        """The current epoch from the top, or from a loaded state's place in it."""
        _, layout, rank = self._locate()
        self._is_agreed = True
        start = self._start
        assert start is not None
        epoch, first = start.address(layout)
        steps = self._count(epoch)
        if first >= steps:
            self._begin(self._position.top_of(epoch.number + 1))
        asked = handed_out = time.perf_counter()
        for step in range(first, steps):
            session = self._session
            address = Address(epoch, step, rank)
            ahead = itertools.islice(self._after(address, steps), self._arguments.prefetch)
            batch, journey = session.take(address, ahead, self._waiting.report(session.name))
            # A loop that `set_epoch` or a loaded state has overtaken no longer moves the run.
            if self._start is start and step + 1 < steps:
                self._now = self._position.after(epoch, step)
            elif self._start is start:
                self._begin(self._position.top_of(epoch.number + 1))
            worked, handed_out = asked - handed_out, time.perf_counter()
            self._waiting.add(worked, handed_out - asked, journey)
            yield self._present(batch)
            del batch
            asked = time.perf_counter()

    @property
    def info(self) -> dict[str, Any]:
        """What a model needs to size itself: `fields`, `sample_rates`, `symbols`, `speakers`."""
        return copy.deepcopy(self._open(self._position.edition).info)

    @property
    def sampler(self) -> _Sampler:
        """For code that calls `loader.sampler.set_epoch`, as Lightning does."""
        return _Sampler(self.set_epoch)

    batch_sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. Naming the current one changes nothing."""
        if not isinstance(epoch, int | np.integer) or not 0 <= epoch < 2**31:
            raise SettingsError(f"set_epoch({epoch!r}) is not valid. Epochs count from 0.")
        if self._now is None:
            self._first_epoch = int(epoch)
        elif epoch != self._now.epoch:
            self._begin(self._now.top_of(int(epoch)))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, in plain values that suit any rank."""
        return self._position.to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place, under any world size or batch budget."""
        saved = Position.from_state(state)
        stream = self._arguments.stream
        position = replace(
            saved,
            edition=replace(saved.edition, stream=stream),
            next_edition=saved.next_edition and replace(saved.next_edition, stream=stream),
        )
        try:
            if (seed := self._seed(self._open(position.edition))) != saved.seed:
                raise MismatchError(f"Its seed is {saved.seed}, and the Loader's is {seed}.")
        except MismatchError as error:
            raise MismatchError(
                f"The saved state does not fit. {error} To go on from the start of its epoch with "
                f"things as they are, call `loader.set_epoch({saved.epoch})` instead of loading it."
            ) from None
        self._begin(position)
        self._is_agreed = True

    def refresh(self) -> None:
        """From the next epoch on, use the corpus as it is now. Call it on every rank."""
        position, layout, rank = self._locate()
        request = wire.Refresh(
            position.edition,
            position.seed,
            position.epoch,
            layout.world_size,
            rank,
            uuid.uuid4().hex,
        )
        edition = self._agreed(self._remember(self._session.ask(request, wire.Opened)).edition)
        old, new = position.edition.snapshot, edition.snapshot
        if new.symbols > old.symbols or new.speakers > old.speakers:
            log.warning(
                "The refreshed corpus has %d new symbols and %d new speakers; the model's "
                "embeddings must have room for them",
                *(new.symbols - old.symbols, new.speakers - old.speakers),
            )
        self._now = replace(position, next_edition=edition)
        if not position.done:
            self._begin(self._now.top_of(position.epoch))
        self._is_agreed = True

    def fetch(self, ids: Iterable[str]) -> Any:
        """One batch of the named clips, in that order."""
        names = [ids] if isinstance(ids, str) else list(ids)
        if not names or not all(isinstance(name, str) for name in names):
            raise DataError(f"fetch({names!r}) is not valid. Give strings, as in `batch.ids`.")
        request = wire.Fetch(self._position.edition, [str(name) for name in names])
        return self._present(self._session.ask_for_batch(request))

    def infer(self, items: Iterable[str | Mapping[str, Any]]) -> Any:
        """One batch of the fields that can be made from the caller's own items.

        An item is a text, or a dict with any of `text`, `speaker`, `id` and `audio`: a path on
        this host, the bytes of a file, or `(samples, sample_rate)`.
        """
        packed, files = pack_items(items)
        request = wire.Infer(self._position.edition, packed)
        return self._present(self._session.ask_for_batch(request, files))

    def largest(self) -> Iterator[Any]:
        """The epoch's batches with the most padded audio, the longest clip and the most rows.

        Every rank gets the same ones, and the run does not move. A trial step on each shows at
        once whether the GPU's memory will do.
        """
        position, layout, _ = self._locate()
        epoch = Epoch(position.edition, position.seed, position.epoch, layout)
        for step, rank in self._session.ask(wire.Measure(epoch), wire.Measured).largest:
            yield self._present(self._session.ask_for_batch(wire.Want(epoch, step, rank)))

    def stats(self) -> dict[str, Any]:
        """How long the trainer has waited for data, on what, and a `verdict` in plain words."""
        return self._waiting.stats()

    def close(self) -> None:
        """Stop the thread and any private daemon. `state_dict` and `stats` still work."""
        self._is_closed = True
        self._end_session()

    @property
    def _session(self) -> Session:
        if self._is_closed:
            raise DaemonError("The Loader is closed. Make a new one.")
        if self._running is None or not self._running.is_ours:
            timeout = self._arguments.timeout or math.inf
            self._running = Session(self._source, self._keys, timeout, self._device)
            weakref.finalize(self, self._running.close)
        return self._running

    def _end_session(self) -> None:
        if self._running:
            self._running.close()
            self._running = None

    @property
    def _position(self) -> Position:
        if self._now is None:
            opened = self._open(None)
            seed = self._seed(opened)
            self._now = self._start = Position(
                edition=opened.edition, seed=seed, epoch=self._first_epoch
            )
        return self._now

    def _begin(self, position: Position) -> None:
        self._now = self._start = position

    def _open(self, edition: Edition | None) -> wire.Opened:
        if edition in self._opened:
            return self._opened[edition]
        request = wire.Open(self._arguments.stream, edition)
        return self._remember(self._session.ask(request, wire.Opened))

    def _remember(self, opened: wire.Opened) -> wire.Opened:
        recent = list(self._opened.items())[-1:]
        self._opened = dict([*recent, (opened.edition, opened)])
        return opened

    def _seed(self, opened: wire.Opened) -> int:
        return opened.seed if self._arguments.seed is None else self._arguments.seed

    def _placement(self) -> Placement:
        return find_placement(self._arguments.rank, self._arguments.world_size)

    def _locate(self) -> tuple[Position, Layout, int]:
        """The run's position, with this process's layout and rank as they are now."""
        rank, world_size = self._placement()
        if self._running and not self._running.has_right_share:
            self._end_session()
        if not self._is_agreed:
            edition = self._agreed(self._position.edition)
            self._begin(replace(self._position, edition=edition))
        arguments = self._arguments
        if arguments.batch_size or arguments.batch_seconds:
            layout = Layout(world_size, arguments.batch_size, arguments.batch_seconds)
        else:
            layout = replace(self._open(self._position.edition).layout, world_size=world_size)
        return self._position, layout, rank

    def _agreed(self, edition: Edition) -> Edition:
        """The edition that the first rank got. Ranks with different data would hang DDP."""
        topic = digest(self._arguments.stream, self._position.seed)
        winner = agree(topic, msgspec.json.encode(edition).decode(), self._placement())
        if winner is None:
            return edition
        self._is_agreed = True
        return self._open(msgspec.json.decode(winner, type=Edition)).edition

    def _count(self, epoch: Epoch) -> int:
        key = epoch if epoch.earlier else (epoch.edition, epoch.layout)
        if key not in self._steps:
            measured = self._session.ask(wire.Measure(epoch), wire.Measured)
            self._steps[key] = measured.steps
            if measured.too_long and self._arguments.batch_seconds:
                log.warning(
                    "%d clips of the stream `%s` are longer than batch_seconds=%g and are left out",
                    *(measured.too_long, self._arguments.stream, epoch.layout.batch_seconds),
                )
        return self._steps[key]

    def _steps_left(self) -> int:
        position, layout, _ = self._locate()
        epoch, step = position.address(layout)
        return self._count(epoch) - step

    def _after(self, address: Address, steps: int) -> Iterator[Address]:
        """The addresses that follow one, on into the next epochs."""
        epoch, step, rank = address
        while True:
            yield from (Address(epoch, later, rank) for later in range(step + 1, steps))
            epoch, _ = self._position.top_of(epoch.number + 1).address(epoch.layout)
            step, steps = -1, self._count(epoch)

    def _present(self, batch: Batch) -> Any:
        return batch.as_tuple() if self._arguments.output == "tuple" else batch
