"""Gives all the ranks that refresh together one snapshot, though the corpus grows between them."""

import time

import msgspec
from filelock import FileLock

from feeder._io.cache_files import write_atomically
from feeder._stream.catalog import StreamCatalog
from feeder._stream.stream import Stream
from feeder._wire.address import STORED_KEYS, StreamVersion
from feeder._wire.messages import RefreshRequest

# A round that some rank never came to must not bind a later run.
_ROUND_SECONDS = 3600


class _Round(msgspec.Struct, rename=STORED_KEYS):
    stream_version: StreamVersion
    began: float
    trainers: dict[int, str]  # by rank
    version: int = 1


def refresh(catalog: StreamCatalog, request: RefreshRequest) -> Stream:
    """The first rank to ask opens a round. It is kept in the cache, for daemons that share one."""
    name = catalog.config.stream(request.stream_version.stream).name
    if request.world_size == 1:
        catalog.rescan(verify=True)
        return catalog.latest[name]

    file = catalog.saved_list_path("refresh", name, request.seed, request.world_size)
    with FileLock(f"{file}.lock"):
        try:
            rounds = msgspec.json.decode(file.read_bytes(), type=dict[int, _Round])
        except (OSError, msgspec.MsgspecError):
            rounds = {}
        rounds = {e: r for e, r in rounds.items() if time.time() - r.began < _ROUND_SECONDS}
        round_ = rounds.get(request.epoch)
        # A rank that comes a second time belongs to a new refresh, or to a new run.
        if round_ is None or round_.trainers.get(request.rank, request.trainer) != request.trainer:
            began = time.time()
            catalog.rescan(verify=True)
            round_ = rounds[request.epoch] = _Round(catalog.latest[name].stream_version, began, {})
        round_.trainers[request.rank] = request.trainer
        write_atomically(file, msgspec.json.encode(rounds))
    if catalog.scanned_at < round_.began:
        catalog.rescan()  # files may have moved, though the edition is the same
    return catalog.restore(round_.stream_version)
