"""Indexes shards in processes on this host. Threads would not do, as it is Python work."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import islice
from multiprocessing import connection
from queue import SimpleQueue
from typing import Any

from feeder._core.child_process import ChildProcess, open_pipe
from feeder._core.errors import DataError, FeederError
from feeder._core.waits import logging_waits
from feeder._corpus.index.shards import ShardResults, ShardTask, try_shard, worker_copy
from feeder._corpus.parsing.files import CorpusFiles
from feeder._io import disk_cache
from feeder._io.remote import is_url

# Starting a process takes about as long as indexing this much, or this many small shards.
BYTES_PER_PROCESS = 64 << 20
SHARDS_PER_PROCESS = 200
REMOTE_THREADS = 8
"""For each core. A thread that reads from an object store mostly waits."""

_Worker = Callable[[ShardTask], bytes | None]


def run_locally(cores: int, corpus: CorpusFiles, tasks: Sequence[ShardTask]) -> ShardResults:
    """A `ShardRunner`, once `cores` is given."""
    threads = REMOTE_THREADS if tasks and is_url(tasks[0].shard.files[0]) else 1
    size = sum(stamp[0] for task in tasks for stamp in task.stamps.values() if stamp)
    processes = min(cores, len(tasks), size // BYTES_PER_PROCESS + len(tasks) // SHARDS_PER_PROCESS)
    corpus = worker_copy(corpus)
    # The processes are stopped first, which frees the threads that wait for them.
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(max(processes, 1) * threads, "feeder-index")
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        workers: list[_Worker] = [partial(try_shard, corpus)] * threads
        if processes > 1:
            started = [_start_process(corpus, threads, stack) for _ in range(processes)]
            workers = [worker for each in zip(*started, strict=True) for worker in each]
        idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in workers:
            idle.put(worker)

        def run(task: ShardTask) -> tuple[ShardTask, bytes | None]:
            worker = idle.get()
            try:
                return task, worker(task)
            finally:
                idle.put(worker)

        waiting = iter(tasks)
        running: set[Future[tuple[ShardTask, bytes | None]]] = set()
        while running := running | {
            pool.submit(run, task) for task in islice(waiting, 2 * len(workers) - len(running))
        }:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            # Results come before an error, so that they are kept.
            yield from (each.result() for each in sorted(done, key=lambda f: bool(f.exception())))


def _start_process(corpus: CorpusFiles, threads: int, stack: ExitStack) -> list[_Worker]:
    pipes = [connection.Pipe() for _ in range(threads)]
    handles = [theirs.fileno() for _, theirs in pipes]
    limit = disk_cache.current().limit
    process = ChildProcess(f"from {__name__} import serve\nserve({handles}, {limit})", handles)
    for ours, theirs in pipes:
        theirs.close()
        stack.enter_context(closing(ours))
    stack.callback(process.stop)

    def call(pipe: Any, task: ShardTask) -> bytes | None:
        try:
            pipe.send((corpus, task))
            result: bytes | Exception | None = pipe.recv()
        except (EOFError, OSError):
            process.popen.wait()
            raise DataError(
                f"Indexing {task.shard.files[0]} {process.describe_exit()}. The shards that are "
                "indexed are kept, and the next run continues from there."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    return [partial(call, ours) for ours, _ in pipes]


def serve(handles: list[int], cache_limit: int) -> None:
    """The main function of a worker process: a thread answers on each of the pipes."""

    def answer(pipe: Any) -> None:
        with closing(pipe), suppress(EOFError), logging_waits():
            while True:
                corpus, task = pipe.recv()
                disk_cache.use(corpus.watcher.cache, cache_limit)
                try:
                    pipe.send(try_shard(corpus, task))
                except FeederError as error:
                    pipe.send(error)
                except Exception:
                    pipe.send(None)  # the parent tries it, and so gets the error with its stack

    for handle in handles:
        threading.Thread(target=answer, args=(open_pipe(handle),)).start()
