"""Naming the clip that an error belongs to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from feeder._batch.items import Item
from feeder._errors import DataError, FeederError


class UnreadableClipError(DataError):
    def __init__(self, row: int, id: str, cause: str) -> None:
        super().__init__(f"Cannot read the clip {id!r}: {cause}")
        self.row = row
        self.cause = cause


@contextmanager
def blaming(current: Callable[[], Item]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        item = current()
        id = item.table.id(item.clip)
        if isinstance(error, DataError):
            raise UnreadableClipError(item.row, id, str(error)) from None
        if isinstance(error, FeederError):
            raise type(error)(f"Building the clip {id!r} failed: {error}") from error
        raise FeederError(f"Building the clip {id!r} failed: {error!r}") from error
