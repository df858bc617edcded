"""Runs a daemon: binds its socket, indexes its corpora, and serves requests."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Callable
from pathlib import Path

from feeder._config.config import Config
from feeder._core.child_process import ignore_warning_signals
from feeder._core.cores import yield_to_running_threads
from feeder._server.handler import RequestHandler
from feeder._server.metrics import serve_metrics
from feeder._server.plan_cache import PlanCache
from feeder._server.process_pool import count_processes
from feeder._server.router import Router
from feeder._server.shared_memory import SharedMemoryServer, try_shared_memory
from feeder._server.signals import run_loop
from feeder._server.worker_pool import WorkerPool
from feeder._stream.catalog import ProgressDisplay, StreamCatalog, no_display
from feeder._stream.stream import log_summary

log = logging.getLogger("feeder")


def run_daemon(
    config: Config,
    *,
    insecure: bool = False,
    cache_sent: bool = True,
    may_start_processes: bool = True,
    own_user_only: bool = False,
    display: ProgressDisplay = no_display,
    on_ready: Callable[[str], object] = lambda _: None,
) -> None:
    """Serves until a signal raises KeyboardInterrupt.

    `on_ready` receives the address with its real port, once requests are being answered. With
    `cache_sent` off, no sent batch is cached for other trainers. With `may_start_processes` off,
    all workers are threads of this process, however many they are. `Router` explains
    `insecure` and `own_user_only`.
    """

    async def serve() -> None:
        capacity = round(config.server.queue_mb * 2**20)
        if any(index.is_remote for index in catalog.indexes.values()):
            capacity -= config.prefetch_bytes
        needs_shared = config.server.shared_memory or processes
        shared = try_shared_memory(capacity, processes > 0) if needs_shared else None
        if shared:
            stack.callback(shared.close)
        worker_pool = stack.enter_context(
            contextlib.closing(WorkerPool(config.workers, capacity, cache_sent, shared))
        )
        plan_cache = stack.enter_context(contextlib.closing(PlanCache(catalog)))
        memory_server = SharedMemoryServer()
        if shared and config.server.shared_memory:
            await memory_server.listen(shared)
        handler = RequestHandler(router, plan_cache, worker_pool, memory_server)
        if config.server.metrics is not None:
            stack.enter_context(serve_metrics(config.server.metrics, handler.status))
        if shared and processes:
            log.info("Starting %d processes for the workers", processes)
            await worker_pool.start_processes(processes, catalog, shared)
        router.listen(handler.handle)
        log.info(
            "Listening on %s%s with %d workers and a queue of %g MB",
            *(router.address, " (encrypted)" * bool(keys), config.workers, config.server.queue_mb),
        )
        with contextlib.closing(memory_server):
            on_ready(router.address)
            await asyncio.Future()

    ignore_warning_signals()
    yield_to_running_threads()
    processes = count_processes(config.workers) if may_start_processes else 0
    keys = Path(config.server.keys) if config.server.keys else None
    with contextlib.ExitStack() as stack:
        # Bind first, so that an address that is in use is reported before the slow indexing.
        router = Router(config.server.bind, keys, insecure, processes or 1, own_user_only)
        stack.callback(router.close)
        catalog = StreamCatalog(config, display)
        log_summary(*catalog.latest.values())
        for stream in catalog.latest.values():
            stream.builder.warm_up()
        # Otherwise each full garbage collection would visit all of Numba while the workers wait.
        gc.freeze()
        run_loop(serve())
