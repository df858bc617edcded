"""Serves `loader.refresh()`, so that all ranks get the same snapshot of a growing corpus."""

import time

import msgspec
from filelock import FileLock

from feeder._io.cache_files import write_atomically
from feeder._stream.catalog import StreamCatalog
from feeder._stream.stream import Stream
from feeder._wire.address import STORED_KEYS, StreamVersion
from feeder._wire.messages import RefreshRequest

# A round expires, so that a round that some rank never joined does not affect a later run.
_ROUND_SECONDS = 3600
# This is part of a file name that daemons share through the cache, so it must not change.
_ROUNDS_FILE = "refresh"


class _RefreshRound(msgspec.Struct, rename=STORED_KEYS):
    """The stream version that all ranks get from one `refresh()`, and who has asked for it."""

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
    if request.world_size == 1:
        catalog.rescan(verify=True)
        return catalog.latest[name]

    file = catalog.saved_list_path(_ROUNDS_FILE, name, request.seed, request.world_size)
    with FileLock(f"{file}.lock"):
        try:
            rounds = msgspec.json.decode(file.read_bytes(), type=dict[int, _RefreshRound])
        except (OSError, msgspec.MsgspecError):
            rounds = {}
        rounds = {
            epoch: round_
            for epoch, round_ in rounds.items()
            if time.time() - round_.began < _ROUND_SECONDS
        }
        round_ = rounds.get(request.epoch)
        # If another trainer has already asked as this rank, this is a new refresh or a new run.
        if round_ is None or round_.trainers.get(request.rank, request.trainer) != request.trainer:
            began = time.time()
            catalog.rescan(verify=True)
            stream_version = catalog.latest[name].stream_version
            round_ = rounds[request.epoch] = _RefreshRound(stream_version, began, {})
        round_.trainers[request.rank] = request.trainer
        write_atomically(file, msgspec.json.encode(rounds))
    if catalog.scanned_at < round_.began:
        catalog.rescan()  # files may have moved, even if the stream version is the same
    return catalog.restore(round_.stream_version)
