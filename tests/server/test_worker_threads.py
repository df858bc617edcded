"""When the worker threads hand finished batches to the event loop."""

import asyncio
import threading

import numpy as np

from feeder._server import worker_threads
from feeder._server.worker_threads import WorkerThreads
from feeder._stream.stream import BatchJob, BuiltBatch
from tests.support.processes import PATIENCE


def job(may_finish):
    def build(*_):
        assert may_finish.wait(PATIENCE)
        return BuiltBatch(["a"], {}, np.zeros(1, bool))

    return BatchJob(1, build)


def first_handover(count, stuck):
    """Queues builds on one thread. Returns the numbers of those that are handed over first."""

    async def run():
        handovers, queued, unstuck = asyncio.Queue(), threading.Event(), threading.Event()
        threads = WorkerThreads(1, handovers.put_nowait)
        for number in range(count):
            threads.submit(number, job(unstuck if number == stuck else queued), None)
        queued.set()
        try:
            return [number for number, _ in await asyncio.wait_for(handovers.get(), PATIENCE)]
        finally:
            unstuck.set()
            threads.close()

    return asyncio.run(run())


def test_batches_are_held_only_until_they_are_as_many_as_the_queued_builds(monkeypatch):
    monkeypatch.setattr(worker_threads, "_MAX_HOLD_SECONDS", 2 * PATIENCE)
    assert first_handover(1, stuck=None) == [0]
    assert first_handover(6, stuck=3) == [0, 1, 2]


def test_a_stuck_build_does_not_hold_back_a_finished_one():
    assert first_handover(6, stuck=1) == [0]
