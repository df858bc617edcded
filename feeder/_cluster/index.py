"""Indexes the shards of a corpus as Ray tasks. Their results go back to the host that asked."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from feeder._cluster.connection import connected, node_resources
from feeder._core.errors import FeederError
from feeder._corpus.index.shards import ShardResults, ShardTask, try_shard, worker_copy
from feeder._corpus.parsing.files import CorpusFiles
from feeder._io import disk_cache


def run_on_ray(cluster: str, corpus: CorpusFiles, tasks: Sequence[ShardTask]) -> ShardResults:
    """A `ShardRunner`, once `cluster` is given. Ray runs a task again if its worker dies."""
    if not tasks:
        return
    with connected(cluster) as ray:
        shared = ray.put(worker_copy(corpus))
        index, limit = ray.remote(_index_shard), disk_cache.current().limit
        waiting, running = iter(tasks), dict[Any, ShardTask]()
        # Results wait in Ray's memory, so only a few tasks for each core are under way.
        most = 2 * int(sum(node.get("CPU", 0) for node in node_resources(ray))) or 1
        while running := running | {
            index.remote(shared, task, limit): task for task in islice(waiting, most - len(running))
        }:
            (call,), _ = ray.wait(list(running))
            try:
                result = ray.get(call)
            except ray.exceptions.RayError:
                result = None  # this host tries the shard, and so gets any error with its stack
            if isinstance(result, FeederError):
                raise result
            yield running.pop(call), result


def _index_shard(corpus: CorpusFiles, task: ShardTask, limit: int) -> bytes | FeederError | None:
    disk_cache.use(corpus.watcher.cache, limit)
    try:
        return try_shard(corpus, task)
    except FeederError as error:
        return error
