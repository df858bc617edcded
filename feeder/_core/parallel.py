"""Runs a function on many files in parallel threads, and reports its progress."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Progress = Callable[[int, int], None]  # receives the number done and the total

_Input = TypeVar("_Input")
_Result = TypeVar("_Result")

_MAX_FILES_PER_TASK = 256


def parallel_map(
    work: Callable[[_Input], _Result],
    items: Sequence[_Input],
    workers: int,
    progress: Progress | None,
) -> Iterator[_Result]:
    """Yields `work(item)` for each item, in order. `progress` is called on the calling thread."""
    chunk_size = min(_MAX_FILES_PER_TASK, len(items) // (8 * workers) + 1)
    tasks = (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))
    pool = ThreadPoolExecutor(workers, thread_name_prefix="feeder-index")
    should_wait = True
    try:
        done = 0
        for results in pool.map(lambda task: list(map(work, task)), tasks):
            done += len(results)
            if progress:
                progress(done, len(items))
            yield from results
    except KeyboardInterrupt:
        should_wait = False  # a thread may hang on a dead disk
        raise
    finally:
        pool.shutdown(should_wait, cancel_futures=True)
