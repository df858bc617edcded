"""Runs the daemon's slow work other than builds on threads, and says what is running."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundThreads:
    """An executor for the event loop, whose callers wait for a free thread before they submit.

    So a cancelled request leaves nothing in a queue, however long the threads are stuck.
    """

    def __init__(self, count: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(count, name)
        self._free = asyncio.Semaphore(count)
        self._running: dict[Future[Any], tuple[str, float]] = {}

    async def run(self, description: str, work: Callable[[], T]) -> T:
        """`description` names the work for those who wait, as in "the plan of epoch 3"."""
        loop = asyncio.get_running_loop()

        def release(future: Future[T]) -> None:
            del self._running[future]
            self._free.release()

        def on_done(future: Future[T]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(release, future)

        await self._free.acquire()
        try:
            future = self._executor.submit(work)
        except BaseException:
            self._free.release()
            raise
        self._running[future] = description, time.monotonic()
        future.add_done_callback(on_done)
        return await asyncio.wrap_future(future)

    def running(self) -> Iterator[str]:
        for description, since in self._running.values():
            yield f"{description}, which began {time.monotonic() - since:,.0f} s ago"

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
