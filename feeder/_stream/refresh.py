"""Gives all ranks one snapshot of a growing corpus, at their start and at `loader.refresh()`."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import msgspec

from feeder._core.errors import MismatchError
from feeder._io.cache_files import UnwritableError, locked, write_atomically
from feeder._io.os_errors import raising_if_passing
from feeder._stream.catalog import StreamCatalog
from feeder._stream.stream import Stream
from feeder._wire.address import STORED_KEYS, StreamVersion
from feeder._wire.messages import RefreshRequest
from feeder._wire.refresh_rounds import START_EPOCH, time_in_token

log = logging.getLogger("feeder")

# A round expires, so that a round that some rank never joined does not affect a later run.
_ROUND_SECONDS = 3600
# These are parts of file names that daemons share through the cache, so they must not change.
_ROUNDS_FILE = "refresh"
_START_FILE = "start"


class _RefreshRound(msgspec.Struct, rename=STORED_KEYS):
    """The stream version chosen by one `refresh()`, and the ranks that have asked for it."""

    stream_version: StreamVersion
    began: float
    trainers: dict[int, str]  # the id of the trainer that has asked, by rank
    version: int = 1


def refresh(catalog: StreamCatalog, request: RefreshRequest) -> Stream:
    """Return the latest stream, in the same version for all the ranks of a run.

    The first rank to ask scans the corpora and opens a round, and the other ranks get that round's
    version. Rounds are saved in the cache, so daemons that share a cache agree too.
    """
    name = catalog.config.stream(request.stream_version.stream).name
    if request.epoch == START_EPOCH:
        return _start(catalog, request, name)
    if request.world_size > 1:
        return _join_refresh(catalog, request, name)
    if time_in_token(request.trainer) is not None:  # other processes may share the only data rank
        # They may also read a stream of this name with other settings.
        with suppress(MismatchError):
            return _join_refresh(catalog, request, name)
    catalog.rescan(verify=True)
    return catalog.latest[name]


def _start(catalog: StreamCatalog, request: RefreshRequest, name: str) -> Stream:
    """Return the version on which the run's first rank started. This daemon has just scanned."""
    with _saved_rounds(catalog, _START_FILE, name, request) as rounds:
        round_ = rounds.get(request.epoch)
        if round_ is None or not _began_during_run(round_, request):
            round_ = rounds[request.epoch] = _RefreshRound(request.stream_version, time.time(), {})
    with suppress(MismatchError):  # from a run with other settings
        return catalog.restore(round_.stream_version)
    return catalog.latest[name]


def _join_refresh(catalog: StreamCatalog, request: RefreshRequest, name: str) -> Stream:
    with _saved_rounds(catalog, _ROUNDS_FILE, name, request) as rounds:
        round_ = rounds.get(request.epoch)
        if round_ is None or not _may_join(round_, request):
            began = time.time()
            catalog.rescan(verify=True)
            stream_version = catalog.latest[name].stream_version
            round_ = rounds[request.epoch] = _RefreshRound(stream_version, began, {})
        round_.trainers[request.rank] = request.trainer
    if catalog.scanned_at < round_.began:
        catalog.rescan()  # files may have moved, even if the stream version is the same
    return catalog.restore(round_.stream_version)


def _may_join(round_: _RefreshRound, request: RefreshRequest) -> bool:
    is_rank_free = round_.trainers.get(request.rank, request.trainer) == request.trainer
    if request.world_size == 1:  # an earlier run may have used its Loader in one process only
        return is_rank_free and _began_during_run(round_, request)
    # If another trainer has already asked as this rank, either the two share that data rank, or
    # this is a new refresh or a new run.
    return is_rank_free or _began_during_run(round_, request)


def _began_during_run(round_: _RefreshRound, request: RefreshRequest) -> bool:
    since = time_in_token(request.trainer)
    return since is not None and since < round_.began


@contextmanager
def _saved_rounds(
    catalog: StreamCatalog, kind: str, name: str, request: RefreshRequest
) -> Iterator[dict[int, _RefreshRound]]:
    """Lock a run's file, give its recent rounds by epoch, and save the changes to them."""
    file = catalog.saved_list_path(kind, name, request.seed, request.world_size)
    with ExitStack() as stack:
        with suppress(UnwritableError):  # the rounds of other daemons can still be read
            stack.enter_context(locked(file.parent, "agree on a snapshot", f"{file.name}.lock"))
        try:
            with raising_if_passing(file):
                rounds = msgspec.json.decode(file.read_bytes(), type=dict[int, _RefreshRound])
        except (OSError, msgspec.MsgspecError):
            rounds = {}
        rounds = {
            epoch: round_
            for epoch, round_ in rounds.items()
            if time.time() - round_.began < _ROUND_SECONDS
        }
        yield rounds
        try:
            write_atomically(file, msgspec.json.encode(rounds))
        except UnwritableError as error:
            log.warning(
                "%s Until this is fixed, each rank takes the newest snapshot by itself, so ranks "
                "may get different snapshots.",
                error,
            )
