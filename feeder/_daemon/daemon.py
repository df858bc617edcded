"""Puts a daemon together: bind, index, serve."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Callable
from pathlib import Path

from feeder._daemon.desk import Desk
from feeder._daemon.lender import Lender
from feeder._daemon.lifecycle import run_loop
from feeder._daemon.metrics import serve_metrics
from feeder._daemon.router import Router
from feeder._daemon.shared_memory import try_shared_memory
from feeder._daemon.shelf import Shelf
from feeder._daemon.workshop import Workshop
from feeder._stream.catalog import Catalog, Display, no_display
from feeder._stream.config import Config
from feeder._stream.summary import log_summary

log = logging.getLogger("feeder")


def run_daemon(
    config: Config,
    *,
    insecure: bool = False,
    keep_sent: bool = True,
    display: Display = no_display,
    on_ready: Callable[[str], object] = lambda _: None,
) -> None:
    """Serve until a signal raises KeyboardInterrupt. `on_ready` is given the real address."""

    async def serve() -> None:
        capacity = round(config.server.queue_mb * 2**20)
        if shared := try_shared_memory(capacity) if config.server.shared_memory else None:
            stack.callback(shared.close)
        workshop = stack.enter_context(
            contextlib.closing(Workshop(config.workers, capacity, keep_sent, shared))
        )
        shelf = stack.enter_context(contextlib.closing(Shelf(catalog)))
        lender = Lender()
        if shared:
            await lender.listen(shared)
        desk = Desk(router, shelf, workshop, lender)
        if config.server.metrics is not None:
            stack.enter_context(serve_metrics(config.server.metrics, desk.status))
        router.listen(desk.handle)
        log.info(
            "Listening on %s%s with %d workers and a queue of %g MB",
            *(router.address, " (encrypted)" * bool(keys), config.workers, config.server.queue_mb),
        )
        with contextlib.closing(lender):
            on_ready(router.address)
            await asyncio.Future()

    keys = Path(config.server.keys) if config.server.keys else None
    with contextlib.ExitStack() as stack:
        # The address is claimed first, so that a clash shows before a long indexing.
        router = stack.enter_context(contextlib.closing(Router(config.server.bind, keys, insecure)))
        catalog = Catalog(config, display)
        for stream in catalog.latest.values():
            log_summary(stream)
            stream.builder.warm()
        gc.freeze()  # or each full collection would walk all of Numba while workers wait
        run_loop(serve())
