"""The messages between the daemon and a function process.

The daemon sends a `LoadRequest` or a `RunRequest`, and gets a `Reply`. Until then the process may
send a `ClipRequest` whenever the function reads something from its clip, and gets the value or a
`Failure`. If that value is another function's result, the daemon first sends further requests.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from feeder._core.errors import FeederError
from feeder._functions.sources import Sources

# The name of an attribute of `Clip`, and the arguments if it is a method.
Query = tuple[Any, ...]

_ORIGINAL = "_feeder_original"


class LoadRequest(NamedTuple):
    """Tells a process to import a function, which later requests name by its number."""

    function: int
    reference: str
    arguments: bytes  # pickled apart, so that the process can report a failure to load them
    folder: Path
    setting: str
    module_path: list[str]
    sources: Sources


class RunRequest(NamedTuple):
    """Tells a process to make some calls, each as `caller(code, [clip,] *arguments)`."""

    function: int
    caller: Callable[..., object]
    # Each call's arguments and, if it has a clip, the answers that it will probably need.
    calls: list[tuple[tuple[object, ...], dict[Query, object] | None]]


class ClipRequest(NamedTuple):
    """Asks the daemon for something from the clip of one call."""

    call_number: int
    query: Query


class Failure(NamedTuple):
    """An error, in a form that the other process can load without the module that defines it."""

    error: BaseException
    cause: BaseException | None
    original: int | None  # if the daemon raised it first: its number there

    @classmethod
    def of(cls, error: BaseException, original: int | None = None) -> "Failure":
        cause = error.__cause__ and _plain(error.__cause__)
        return cls(_plain(error), cause, vars(error).get(_ORIGINAL, original))

    def to_error(self) -> BaseException:
        """A new error each time. One that is kept would form a cycle with its traceback."""
        error = _plain(self.error)
        error.__cause__ = self.cause
        if self.original is not None:
            vars(error)[_ORIGINAL] = self.original
        return error


class Reply(NamedTuple):
    """The results of the first calls of a request. A failure belongs to the call after them."""

    results: Sequence[object] = ()
    failure: Failure | None = None
    longest_seconds: float = 0  # of one call
    usual_queries: Sequence[Query] = ()  # what most of the calls read from their clips
    # These two are set only after a function's first call in a process.
    uses_gpu: bool = False
    sources: Sources | None = None


def _plain(error: BaseException) -> BaseException:
    """A copy of an error, of the nearest class that Python or Feeder's public interface has."""
    has_plain_arguments = all(type(each) in (str, bytes, int) for each in error.args)
    for kind in type(error).__mro__:
        if kind.__module__ in ("builtins", FeederError.__module__):
            is_exact = kind is type(error) and has_plain_arguments
            with suppress(TypeError):  # the class needs more than a message
                copy: BaseException = kind(*(error.args if is_exact else [str(error)]))
                return copy
    raise AssertionError("every error is a BaseException")
