"""The program of a function process: it loads users' functions, and calls them when asked."""

import ctypes
import os
import pickle
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.child_process import open_pipe
from feeder._core.errors import FeederError
from feeder._core.user_code import UserCode
from feeder._functions.channel import SharedMemory, WorkerChannel
from feeder._functions.messages import ClipRequest, Failure, LoadRequest, Query, Reply, RunRequest
from feeder._functions.sources import SourceFinder, read_sources


def main(pipe: int, memory: int) -> None:
    """Both arguments are handles."""
    with suppress(EOFError, ConnectionError):  # the daemon has closed the pipe
        Worker(WorkerChannel(open_pipe(pipe), SharedMemory(memory))).serve()


class Worker:
    """Answers the daemon's requests in a function process."""

    def __init__(self, channel: WorkerChannel) -> None:
        self._channel = channel
        self._functions: dict[int, UserCode] = {}
        self._called: set[int] = set()
        self._finder = SourceFinder()
        sys.meta_path.insert(0, self._finder)

    def serve(self) -> None:
        while True:
            self._channel.send(self._handle(self._channel.receive()), is_idle=True)

    def _handle(self, request: LoadRequest | RunRequest) -> bytes:
        reply = self._load(request) if isinstance(request, LoadRequest) else self._run(request)
        return self._channel.encode(reply)

    def _load(self, request: LoadRequest) -> Reply:
        sys.path += [folder for folder in request.module_path if folder not in sys.path]
        self._finder.add(request.sources)
        had_gpu = _uses_gpu()
        try:
            arguments = pickle.loads(request.arguments)
            code = UserCode(request.reference, arguments, request.folder, request.setting)
            code.target  # noqa: B018
        except Exception as error:
            return Reply(failure=Failure.of(error))
        self._functions[request.function] = code
        return Reply(uses_gpu=_uses_gpu() and not had_gpu)

    def _run(self, request: RunRequest) -> Reply:
        if request.function in self._called:
            return self._call_all(request)
        # The first call may load a model. It runs alone, so that the daemon can allow for that.
        self._called.add(request.function)
        had_gpu = _uses_gpu()
        reply = self._call_all(request._replace(calls=request.calls[:1]))
        return reply._replace(uses_gpu=_uses_gpu() and not had_gpu, sources=read_sources())

    def _call_all(self, request: RunRequest) -> Reply:
        code, results, longest = self._functions[request.function], [], 0.0
        queries: Counter[Query] = Counter()
        # A function may read its clip from several threads.
        lock, is_done = threading.Lock(), False

        def ask(clip_request: ClipRequest) -> object:
            with lock:
                if is_done:
                    raise FeederError(
                        f"{code.reference} read a clip after its call had ended. Keep the values "
                        "that you need instead of the clip object."
                    )
                return self._ask(clip_request)

        try:
            for number, (arguments, answers) in enumerate(request.calls):
                self._channel.memory.call_number = number
                clips = [] if answers is None else [Clip(number, answers, ask, queries)]
                began = time.perf_counter()
                results.append(request.caller(code, *clips, *arguments))
                longest = max(longest, time.perf_counter() - began)
        except Exception as error:
            return Reply(results, Failure.of(error), longest)
        finally:
            with lock:
                is_done = True
        # A part is never sent ahead, because the next call will hardly want the same one.
        usual = [q for q, count in queries.items() if 2 * count > len(results) and q[0] != "part"]
        return Reply(results, None, longest, usual)

    def _ask(self, clip_request: ClipRequest) -> object:
        channel, call_number = self._channel, self._channel.memory.call_number
        channel.send(channel.encode(clip_request))
        while isinstance(answer := channel.receive(), LoadRequest | RunRequest):
            channel.send(self._handle(answer))
        channel.memory.call_number = call_number
        return answer


class Clip:
    """Stands for the daemon's `Clip` in a function process, and has the same public interface.

    `answers` are the values that the daemon has sent ahead. It is asked for all others.
    """

    def __init__(
        self,
        call_number: int,
        answers: dict[Query, object],
        ask: Callable[[ClipRequest], object],
        query_counts: Counter[Query],
    ) -> None:
        self._call_number = call_number
        self._answers = answers
        self._ask = ask
        self._query_counts = query_counts
        self._queries: set[Query] = set()

    @property
    def id(self) -> str:
        return str(self._get("id"))

    @property
    def text(self) -> str:
        return str(self._get("text"))

    @property
    def is_drawn(self) -> bool:
        return bool(self._get("is_drawn"))

    def column(self, name: str) -> str:
        return str(self._get("column", name))

    def audio(self, sample_rate: int) -> NDArray[np.float32]:
        return np.asarray(self._get("audio", sample_rate, keep=False))  # the caller may change it

    def symbols(self, name: str) -> list[str]:
        return list(self._get("symbols", name))

    def __getitem__(self, name: str) -> NDArray[Any]:
        return _read_only(self._get("__getitem__", name))

    def length(self, name: str) -> int:
        return int(self._get("length", name))

    def part(self, name: str, start: int, stop: int) -> NDArray[Any]:
        start, stop, _ = slice(start, stop).indices(self.length(name))
        return _read_only(self._get("part", name, start, stop, keep=False))

    def _get(self, *query: object, keep: bool = True) -> Any:
        if query not in self._queries:
            self._queries.add(query)
            self._query_counts[query] += 1
        answer = self._answers.pop(query, None)
        if answer is None:
            answer = self._ask(ClipRequest(self._call_number, query))
        if isinstance(answer, Failure):
            raise answer.to_error()
        if keep:
            self._answers[query] = answer
        return answer


def _read_only(values: NDArray[Any]) -> NDArray[Any]:
    view = values.view()
    view.flags.writeable = False
    return view


def _uses_gpu() -> bool:
    """Whether PyTorch, or any library on this thread, has a CUDA context."""
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        return True
    context = ctypes.c_void_p()
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # nobody has loaded the driver
            ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuCtxGetCurrent(ctypes.byref(context))
    return bool(context)
