"""Runs batch jobs on threads, encodes the batches, and hands them back to the event loop."""

import asyncio
import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from feeder._core import waits
from feeder._core.arrays import Bytes
from feeder._core.stopwatch import Stopwatch
from feeder._server.arena import Block, BlockAllocator
from feeder._stream.stream import BatchJob, BuiltBatch
from feeder._wire.frames import as_frame, encode_batch
from feeder._wire.messages import BatchReply, MemorySpan

T = TypeVar("T")

# A finished batch waits for others no longer than this, even if their builds are stuck.
_MAX_HOLD_SECONDS = 0.01


@dataclass(slots=True)
class EncodedBatch:
    """A batch that is ready to send: its reply header, and where the bytes of its arrays are."""

    header: BatchReply  # without `id`, `seconds` and `lease`, which differ between requests
    block: Block | None
    spans: list[MemorySpan | None]  # where each frame is in the arena; None if it is outside
    outside: list[Bytes]  # the frames that have no span
    is_shareable: bool

    def frames(self) -> list[Bytes]:
        block, outside = self.block, iter(self.outside)
        return [block.view(span) if block and span else next(outside) for span in self.spans]


@dataclass(slots=True)
class BuildResult:
    """What a worker returns: the batch or the error, and the time spent in each stage."""

    batch: EncodedBatch | BaseException
    stage_seconds: dict[str, float]


class WorkerThreads(Generic[T]):
    """Builds batches on up to `count` threads, which start as they are needed.

    Call it only from the event loop. There, `on_done` gets the list of the builds that have
    finished, each with the key that it was submitted under.

    Waking a thread costs about as much as the Python for a small batch, here and in the trainer.
    So while builds are queued, finished ones are held until they are as many as those.

    While a build hangs on a file, `on_hang` gets its key again and again. One more thread may then
    run until that build ends, so the caller must limit how many such builds it submits.
    """

    def __init__(
        self,
        count: int,
        on_done: Callable[[list[tuple[T, BuildResult]]], None],
        on_hang: Callable[[T, waits.LongWait], None] = lambda *_: None,
    ) -> None:
        self._count = count
        self._on_done = on_done
        self._on_hang = on_hang
        self._loop = asyncio.get_running_loop()
        self._tasks: queue.SimpleQueue[tuple[T, BatchJob, Block | None] | None]
        self._tasks = queue.SimpleQueue()
        self._finished: deque[tuple[T, BuildResult]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._hang_timer: asyncio.TimerHandle | None = None
        self._unfinished = self._thread_count = 0
        self._building: dict[int, T] = {}  # by thread
        self._hanging: set[T] = set()

    def submit(self, key: T, job: BatchJob, block: Block | None) -> None:
        self._tasks.put((key, job, block))
        self._unfinished += 1
        self._start_thread_if_needed()
        self._start_timer()
        if not self._hang_timer:
            self._hang_timer = self._loop.call_later(waits.CHECK_SECONDS, self._check_for_hangs)

    def close(self) -> None:
        for _ in range(self._thread_count):
            self._tasks.put(None)

    def _start_thread_if_needed(self) -> None:
        if self._thread_count < min(self._unfinished, self._count + len(self._hanging)):
            threading.Thread(target=self._work, name=f"feeder-worker_{self._thread_count}").start()
            self._thread_count += 1

    def _check_for_hangs(self) -> None:
        self._hang_timer = None
        if self._unfinished:
            self._hang_timer = self._loop.call_later(waits.CHECK_SECONDS, self._check_for_hangs)
        # The copy comes first, so a long wait cannot be from an earlier build of its thread.
        building = self._building.copy()
        for wait in waits.long_waits(building):
            self._hanging.add(key := building[wait.thread])
            self._start_thread_if_needed()
            self._on_hang(key, wait)

    def _work(self) -> None:
        thread = threading.get_ident()
        while task := self._tasks.get():
            self._building[thread] = task[0]
            # This thread must hold no view of the block once the event loop can see the batch.
            done = [(task[0], _build(*task[1:]))]
            del task, self._building[thread]
            self._finished.append(done.pop())
            if len(self._finished) >= self._tasks.qsize() or not self._timer:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._hand_over)

    def _hand_over(self) -> None:
        if count := len(self._finished):
            self._unfinished -= count
            finished = [self._finished.popleft() for _ in range(count)]
            if self._hanging:
                self._hanging.difference_update(key for key, _ in finished)
                while self._thread_count > self._count + len(self._hanging):
                    self._thread_count -= 1
                    self._tasks.put(None)
            self._on_done(finished)

    def _start_timer(self) -> None:
        if not self._timer and self._unfinished > self._count + len(self._hanging):
            self._timer = self._loop.call_later(_MAX_HOLD_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._hand_over()
        self._start_timer()


def encode_in_block(
    batch: BuiltBatch, block: Block | None, allocator: BlockAllocator
) -> EncodedBatch:
    """Encodes a batch once for all its clients, with its arrays in the block where they fit."""
    values = {**batch.values, **batch.numbers}
    header, arrays = encode_batch(batch.ids, values, batch.repeated, batch.order, allocator)
    spans = list(map(allocator.place, arrays))
    outside = [as_frame(array) for array, span in zip(arrays, spans, strict=True) if not span]
    return EncodedBatch(header, block, spans, outside, not batch.has_substitutes)


def _build(job: BatchJob, block: Block | None) -> BuildResult:
    allocator = block.allocator() if block else BlockAllocator(None)
    stopwatch = Stopwatch()
    try:
        batch = encode_in_block(job.build(stopwatch, allocator), block, allocator)
        return BuildResult(batch, stopwatch.seconds)
    except BaseException as error:  # a user's function may call sys.exit
        return BuildResult(error, stopwatch.seconds)
