"""The Loader, which a trainer iterates over in place of a PyTorch DataLoader."""

import copy
import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from feeder._client.agreement import DaemonAgreement, RunParameters, StoreAgreement
from feeder._client.arguments import (
    OnMismatch,
    Output,
    SourceArgument,
    check_arguments,
    encode_infer_items,
    parse_source,
)
from feeder._client.batch import Batch
from feeder._client.devices import choose_device
from feeder._client.distributed import RankInfo, find_rank
from feeder._client.position import LoaderPosition, PositionTracker
from feeder._client.saved_state import decode_state, encode_state
from feeder._client.session import BatchAddress, Session
from feeder._client.stats import WaitStats
from feeder._core.errors import DaemonError, DataError, FeederError, MismatchError, SettingsError
from feeder._core.keys import client_keys
from feeder._wire import messages as wire
from feeder._wire.address import EpochAddress, EpochLayout, StreamVersion
from feeder._wire.limits import SPEAKERS_PER_REPLY

log = logging.getLogger("feeder")


class _SamplerProxy(NamedTuple):
    """Takes the place of a DataLoader's sampler, for code that calls `sampler.set_epoch`."""

    set_epoch: Callable[[int], None]


class Loader:
    """Iterates over one stream's batches for this rank. Each `for` loop is one epoch.

    Nothing connects or starts until the Loader is first used.

    Args:
        source: a daemon's address, a list of replicas' addresses, or settings (a config file or
            a dict), which start a private daemon that stops with this process.
        stream: the name of a stream in the daemon's settings.
        device: the device of the tensors: "cpu" (the default), "cuda", "cuda:1", "mps" or "auto".
        rank, world_size: by default, these come from torch.distributed, or else from the launcher's
            environment variables. Processes with the same rank get the same batches.
        seed, batch_size, batch_seconds, batch_tokens: override the stream's settings. The batch
            size or budget is for one rank.
        output: "torch" for a `Batch` of tensors, "numpy" for a `Batch` of arrays, or "tuple" for
            a plain tuple of tensors.
        prefetch: how many batches to request ahead, including batches already on the device.
        timeout: seconds to wait for a batch or for a daemon; None means no limit.
        keys: this client's secret file from `feeder keygen`, or a folder with `trainer.secret`.
        on_mismatch: what to do with a saved state from other data or settings. "raise" raises a
            `MismatchError`. "restart_epoch" logs a warning and starts the saved epoch again.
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
        batch_tokens: int | None = None,
        output: Output = "torch",
        prefetch: int = 4,
        timeout: float | None = 300,
        keys: str | os.PathLike[str] | None = None,
        on_mismatch: OnMismatch = "raise",
    ) -> None:
        self._arguments = arguments = check_arguments(
            stream=stream,
            rank=rank,
            world_size=world_size,
            seed=seed,
            batch_size=batch_size,
            batch_seconds=batch_seconds,
            batch_tokens=batch_tokens,
            output=output,
            prefetch=prefetch,
            timeout=timeout,
            on_mismatch=on_mismatch,
        )
        secret = None if keys is None else client_keys(Path(keys))
        parsed_source = parse_source(source)
        self._has_private_daemon = parsed_source.settings is not None
        self._wait_stats = WaitStats()

        # A session must hold no reference to the Loader, or a dropped Loader would never close.
        self._start_session = partial(
            Session,
            source=parsed_source,
            keys=secret,
            timeout=timeout or math.inf,
            device=choose_device(device, output),
            prefetch=arguments.prefetch,
            report=self._wait_stats.report,
        )
        self._session: Session | None = None
        self._is_closed = False

        # The parameters and the tracker need a daemon's reply, so they are made on first use.
        self._parameters: RunParameters | None = None
        self._tracker: PositionTracker | None = None
        self._first_epoch = 0  # from a `set_epoch` call before there is a tracker
        self._store_agreement = StoreAgreement(arguments)
        self._daemon_agreement = DaemonAgreement(arguments)
        # Until a loop, a loaded state or a refresh pins the position, it follows what the ranks
        # agree on.
        self._is_position_pinned = False

        # Cached replies of the daemon.
        self._open_replies: dict[StreamVersion, wire.OpenReply] = {}
        self._epoch_steps: dict[object, int] = {}

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A pickled copy starts a session of its own."""
        return self.__dict__ | {"_session": None}

    def __copy__(self) -> "Loader":
        """A shallow copy shares the position and the session, so it is this same Loader."""
        return self

    def __len__(self) -> int:
        """The number of steps in a whole epoch. It is the same on every rank and in every epoch."""
        return self._count_steps(self._whole_epoch())

    def __iter__(self) -> Iterator[Any]:
        """Yield the current epoch from its start, or from the position of a loaded state."""
        layout, rank = self._layout_and_rank()
        tracker = self._get_tracker()
        self._is_position_pinned = True
        if tracker.take_empty_loop():
            return
        with tracker.loop() as loop:
            epoch, first = loop.start.next_step(layout)
            steps = self._count_steps(epoch)
            if first >= steps:
                tracker.advance(loop, epoch, first, steps)
            for step in range(first, steps):
                # A local variable would keep the batch's memory after the trainer has dropped it.
                held = [self._take_batch(BatchAddress(epoch, step, rank), mid_loop=step > first)]
                tracker.advance(loop, epoch, step + 1, steps)
                yield held.pop()
                tracker.mark_as_used(loop)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0. After loading a state, resume from this epoch."""
        return self._tracker.position.epoch if self._tracker else self._first_epoch

    @property
    def step(self) -> int:
        """The step of the next batch in its epoch, from 0. A new world size does not reset it."""
        return self._tracker.step if self._tracker else 0

    @property
    def info(self) -> dict[str, Any]:
        """The stream's `fields`, `sample_rates`, `symbols`, `speakers`, `clips` and `seconds`."""
        info = self._whole_info(self._position().stream_version)
        # A deep copy of millions of names would take seconds.
        return copy.deepcopy(info | {"speakers": None}) | {"speakers": list(info["speakers"])}

    @property
    def sampler(self) -> _SamplerProxy:
        """An object with `set_epoch`, for code that calls `loader.sampler.set_epoch`."""
        return _SamplerProxy(self.set_epoch)

    batch_sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. Passing the current epoch changes nothing.

        Passing another epoch discards a position that was just restored, and logs a warning.
        """
        if not isinstance(epoch, int | np.integer) or not 0 <= epoch < 2**31:
            raise SettingsError(f"set_epoch({epoch!r}) is not valid. Epochs count from 0.")
        if self._tracker:
            self._tracker.set_epoch(int(epoch))
        else:
            self._first_epoch = int(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch, as plain values. It is equal on all ranks."""
        return encode_state(self._position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved position. The batch size and the number of ranks may have changed."""
        saved = decode_state(state)
        try:
            self._restore(saved)
        except MismatchError as error:
            if self._arguments.on_mismatch == "raise":
                raise MismatchError(
                    f"The saved state does not match the current data or settings. {error} To "
                    "restart the saved epoch with the current data and settings, give the Loader "
                    'on_mismatch="restart_epoch".'
                ) from None
            log.warning(
                "Epoch %d starts again, because the saved state does not match. %s",
                saved.epoch,
                error,
            )
            self._get_tracker().restore(self._position().start_of(saved.epoch))
        else:
            self._warn_if_outdated()

    def refresh(self) -> None:
        """From the next epoch on, use the corpus's current clips. Call this on every rank."""
        layout, rank = self._layout_and_rank()
        rank_info = RankInfo(rank, layout.world_size)
        position = self._position()
        old_info = self._whole_info(position.stream_version)
        mine = self._daemon_agreement.on_refresh(position, rank_info, self._request_version)
        stream_version = self._store_agreement.on_refresh(
            position, mine, rank_info, self._open_stream
        )
        _check_tables_only_grew(old_info, self._whole_info(stream_version))
        self._get_tracker().refresh(stream_version)
        self._is_position_pinned = True
        self._get_session().prefetcher.forget_upcoming()

    def fetch(self, ids: Iterable[str]) -> Any:
        """Return one batch of the clips with these ids, in that order."""
        names = [ids] if isinstance(ids, str) else list(ids)
        if not names or not all(isinstance(name, str) for name in names):
            raise DataError(
                f"fetch({names!r}) is not valid. Give clip ids as strings, like those in "
                "`batch.ids`."
            )
        request = wire.FetchRequest(self._position().stream_version, list(map(str, names)))
        return self._request_batch(request)

    def infer(self, items: Iterable[str | Mapping[str, Any]]) -> Any:
        """Return one batch of the fields that can be computed from the caller's own items.

        An item is a text, or a dict with any of `text`, `speaker`, `id` and `audio`. The audio is
        a path on this host, the bytes of a file, or `(samples, sample_rate)`.
        """
        encoded, files = encode_infer_items(items)
        request = wire.InferRequest(self._position().stream_version, encoded)
        return self._request_batch(request, *files)

    def largest(self) -> Iterator[Any]:
        """Yield the epoch's batches with the most padded audio, the longest clip and the most rows.

        Every rank gets the same batches, and the Loader's position does not change. Run a training
        step on each batch to check that the GPU has enough memory.
        """
        epoch = self._whole_epoch()
        size = self._get_session().request(wire.EpochSizeRequest(epoch), wire.EpochSizeReply)
        for step, rank in size.largest:
            yield self._request_batch(wire.BatchRequest(epoch, step, rank))

    def stats(self) -> dict[str, Any]:
        """Return how long the trainer has waited for data, why, and a `verdict` in plain words."""
        return self._wait_stats.stats()

    def close(self) -> None:
        """Stop prefetching and any private daemon. `state_dict` and `stats` still work."""
        self._is_closed = True
        self._close_session()

    # Getting batches

    def _take_batch(self, address: BatchAddress, mid_loop: bool) -> Any:
        """Wait for a loop's next batch, which has usually been prefetched."""
        asked_at = time.perf_counter()
        response = self._get_session(mid_loop).prefetcher.take(address, self._addresses_after)
        batch = response.value()
        self._wait_stats.add(asked_at, time.perf_counter(), response.seconds)
        return self._to_output(batch)

    def _request_batch(self, request: wire.Request, *files: bytes) -> Any:
        """Request a batch that is not part of a loop, and wait for it."""
        return self._to_output(self._get_session().request_batch(request, files))

    def _to_output(self, batch: Batch) -> Any:
        return batch.as_tuple() if self._arguments.output == "tuple" else batch

    def _addresses_after(self, address: BatchAddress) -> Iterator[BatchAddress]:
        """Yield the addresses that follow `address`, through all later epochs."""
        epoch, step, rank = address
        while True:
            for later in range(step + 1, self._count_steps(epoch)):
                yield BatchAddress(epoch, later, rank)
            epoch, _ = self._position().start_of(epoch.number + 1).next_step(epoch.layout)
            step = -1

    # The session

    def _get_session(self, mid_loop: bool = False) -> Session:
        """Return this process's session. Start one on first use, and whenever it is out of date.

        Reading the launcher's environment is slow, so it is skipped in the middle of a loop. The
        launcher has set its variables by then.
        """
        if self._is_closed:
            raise DaemonError("The Loader is closed. Create a new Loader.")
        session = self._session
        if not (session and session.is_usable) or (not mid_loop and session.has_wrong_host_share):
            self._close_session()
            session = self._session = self._start_session()
            weakref.finalize(self, session.close)
        return session

    def _close_session(self) -> None:
        if self._session:
            self._session.close()
            self._session = None

    # The position

    def _position(self) -> LoaderPosition:
        return self._get_tracker().position

    def _get_tracker(self) -> PositionTracker:
        """Return the tracker. On first use, start on the daemon's latest version of the stream."""
        if self._tracker is None:
            parameters = self._parameters_from(self._open_stream(None))
            if self._has_private_daemon:
                parameters = self._daemon_agreement.on_start(parameters, self._request_version)
            stream_version, seed, _ = self._parameters = parameters
            self._tracker = PositionTracker(
                LoaderPosition(stream_version=stream_version, seed=seed, epoch=self._first_epoch)
            )
            self._agree_on_start()  # already now, so that `info` is the same in every process
        return self._tracker

    def _restore(self, saved: LoaderPosition) -> None:
        """Move to a saved position, or raise `MismatchError` if its data or seed differ."""
        # The stream may have been renamed since the state was saved.
        stream = self._arguments.stream
        current = replace(saved.stream_version, stream=stream)
        upcoming = saved.next_stream_version and replace(saved.next_stream_version, stream=stream)
        reply = self._open_stream(current)
        parameters = self._parameters or self._parameters_from(reply)
        if parameters.seed != saved.seed:
            raise MismatchError(
                f"The saved seed is {saved.seed}, and the Loader's is {parameters.seed}."
            )
        position = replace(saved, stream_version=current, next_stream_version=upcoming)
        self._tracker = self._tracker or PositionTracker(position)
        self._tracker.restore(position)
        self._parameters, self._is_position_pinned = parameters, True

    def _warn_if_outdated(self) -> None:
        position = self._position()
        version = position.next_stream_version or position.stream_version
        try:
            latest = self._open_stream(None).stream_version
        except FeederError:
            return  # the saved version can be served, and that is all that the run needs
        if version.snapshot.corpora != latest.snapshot.corpora:
            log.warning(
                "The corpus of `%s` has changed since the state was saved. This run continues with "
                "the clips and texts that it had then. To use the changes from the next epoch on, "
                "call loader.refresh() on every rank.",
                version.stream,
            )

    def _whole_epoch(self) -> EpochAddress:
        """Return the current epoch's address as if none of its batches had been yielded yet."""
        layout, _ = self._layout_and_rank()
        position = self._position()
        return EpochAddress(position.stream_version, position.seed, position.epoch, layout)

    def _steps_left(self) -> int:
        """Count the steps that remain in the current epoch. `feeder.lightning` uses this."""
        layout, _ = self._layout_and_rank()
        epoch, step = self._position().next_step(layout)
        return self._count_steps(epoch) - step

    # What the ranks share

    def _layout_and_rank(self) -> tuple[EpochLayout, int]:
        """Look up the rank and world size, which a launcher may set after the Loader is made."""
        rank_info = find_rank(self._arguments.rank, self._arguments.world_size)
        self._get_tracker()  # also sets the parameters
        self._agree_on_start()
        assert self._parameters
        self._adopt(self._store_agreement.on_parameters(self._parameters, rank_info))
        return replace(self._parameters.budget, world_size=rank_info.world_size), rank_info.rank

    def _agree_on_start(self) -> None:
        assert self._parameters
        check = None if self._is_position_pinned else self._open_stream
        self._adopt(self._store_agreement.on_start(self._parameters, check))

    def _adopt(self, parameters: RunParameters) -> None:
        if parameters != self._parameters and not self._is_position_pinned:
            self._get_tracker().start_on(parameters.stream_version, parameters.seed)
        self._parameters = parameters

    def _request_version(self, request: wire.RefreshRequest) -> StreamVersion:
        request = replace(request, max_speakers=SPEAKERS_PER_REPLY)
        reply = self._get_session().request(request, wire.OpenReply)
        return self._cache_open_reply(reply).stream_version

    def _parameters_from(self, reply: wire.OpenReply) -> RunParameters:
        """Apply the Loader's arguments on top of the stream's own seed and batch budget."""
        self._arguments.check_unit(reply.budget_field)
        seed, batch_size, budget = self._arguments.overrides
        layout = EpochLayout(1, batch_size, budget) if batch_size or budget else reply.layout
        return RunParameters(reply.stream_version, reply.seed if seed is None else seed, layout)

    def _describe_budget(self, layout: EpochLayout) -> str:
        """Return the batch size or budget as an argument, such as "batch_seconds=200"."""
        if layout.batch_size:
            return f"batch_size={layout.batch_size}"
        counts_tokens = self._open_stream(self._position().stream_version).budget_field
        return f"batch_{'tokens' if counts_tokens else 'seconds'}={layout.budget:.10g}"

    # Cached questions to the daemon

    def _open_stream(self, stream_version: StreamVersion | None) -> wire.OpenReply:
        """Return the daemon's description of a stream version. None asks for the latest."""
        if stream_version in self._open_replies:
            return self._open_replies[stream_version]
        request = wire.OpenRequest(self._arguments.stream, stream_version, SPEAKERS_PER_REPLY)
        return self._cache_open_reply(self._get_session().request(request, wire.OpenReply))

    def _brief_info(self) -> dict[str, Any]:
        """`info`, not copied, and perhaps without its speakers."""
        return self._open_stream(self._position().stream_version).info

    def _whole_info(self, stream_version: StreamVersion) -> dict[str, Any]:
        """A long speaker table is fetched only here, since most trainers never look at it."""
        info = self._open_stream(stream_version).info
        if info["speakers"] is None:
            names: list[str] = []
            while len(names) < stream_version.snapshot.speakers:
                request = wire.SpeakersRequest(stream_version, len(names))
                if not (more := self._get_session().request(request, wire.SpeakersReply).names):
                    raise DaemonError("Malformed reply: the speaker table ends early.")
                names += more
            info["speakers"] = names
        return info

    def _cache_open_reply(self, reply: wire.OpenReply) -> wire.OpenReply:
        """Cache this reply, and drop all earlier ones but the last."""
        last = list(self._open_replies.items())[-1:]
        self._open_replies = dict([*last, (reply.stream_version, reply)])
        return reply

    def _count_steps(self, epoch: EpochAddress) -> int:
        # All epochs have the same length, except one whose layout changed in the middle.
        key = epoch if epoch.earlier else (epoch.stream_version, epoch.layout)
        if key not in self._epoch_steps:
            size = self._get_session().request(wire.EpochSizeRequest(epoch), wire.EpochSizeReply)
            self._epoch_steps[key] = size.steps
            if size.too_long and (self._arguments.batch_seconds or self._arguments.batch_tokens):
                log.warning(
                    "%d clips of the stream `%s` are longer than %s and are left out",
                    *(size.too_long, self._arguments.stream, self._describe_budget(epoch.layout)),
                )
        return self._epoch_steps[key]


def _check_tables_only_grew(old_info: dict[str, Any], new_info: dict[str, Any]) -> None:
    """Refuse a refresh that would change the ids of the symbols or speakers that a model knows."""
    for table in ("symbols", "speakers"):
        old, new = old_info[table], new_info[table]
        if new[: len(old)] != old:
            raise MismatchError(
                f"The refreshed table of {table} changes ids that this run already uses, so the "
                "run keeps its previous data. Restore the table, and add new entries only at its "
                "end."
            )
        if added := len(new) - len(old):
            log.warning(
                "The corpus has %d new %s; check that the model's embedding table is large enough",
                added,
                table,
            )
