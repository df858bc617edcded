"""Runs a pickle's opcodes, of protocols 2 to 5, building only plain data.

`pickle.Unpickler` will not do even with a `find_class`: it cannot tell where an array's bytes lie
or skip them, it allocates whatever a length or a memo index asks for, and nested keys can hang it.
Here nothing is imported, and no opcode copies a value, so memory grows only with the file's length.
"""

import pickle
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

_MAX_NAME_BYTES = 200
_MAX_KEY_PARTS = 16
_MAX_INTEGER_BYTES = 9
_SCALARS = (str, int, float, type(None))


class PickleError(Exception):
    """What is wrong with a pickle. Whoever knows the file makes this a `DataError`."""


@dataclass(frozen=True, slots=True)
class Blob:
    """Bytes that were left in the file."""

    offset: int
    size: int
    stored: int
    """Over `size` where protocol 2 has spelt the bytes as text."""
    checksum: int = 0


@dataclass(frozen=True)
class Maker:
    """Stands in for a function or a class that a pickle may name."""

    make: Callable[..., Any]


@dataclass
class Unfinished:
    """A value whose state is yet to come."""

    finish: Callable[[Any], Any]
    memo_slot: int | None = None


class Machine:
    """Reads one pickle, which lies between the file's position and `end`."""

    def __init__(
        self,
        file: BinaryIO,
        end: int,
        names: Mapping[str, Any],
        resolve: Callable[[Any], Any] | None = None,
    ) -> None:
        self.offset = self._at = file.tell()
        """Where the latest opcode begins."""
        self._file = file
        self._end = end
        self._resolve = resolve
        self._encode = Maker(self._text_as_bytes)
        self._names = {
            **names,
            "_codecs.encode": self._encode,
            "__builtin__.bytes": Maker(lambda: Blob(0, 0, 0)),
            "collections.OrderedDict": Maker(lambda: {}),  # noqa: PIE807 (no copying arguments)
        }
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: list[Any] = []
        self._letters: dict[str, Blob] = {}

    def run(self) -> Any:
        """The pickle's value. Raises `Damage`."""
        head = self._take(2)
        if head[:1] != pickle.PROTO or not 2 <= head[1] <= 5:
            raise PickleError("not a pickle of protocol 2 to 5")
        try:
            while True:
                self.offset = self._at
                if (code := self._take(1)) == pickle.STOP:
                    (value,) = self._stack
                    return value
                if (step := _STEPS.get(code)) is None:
                    raise PickleError(f"opcode 0x{code.hex()} is not one that builds plain data")
                step(self)
        except UnicodeError:
            raise PickleError("text that is not UTF-8") from None
        except (IndexError, TypeError, ValueError):
            raise PickleError("values that do not fit their opcode") from None

    def _take(self, count: int) -> bytes:
        self._at += count
        if self._at > self._end or len(data := self._file.read(count)) < count:
            raise PickleError("it ends in the middle of a value")
        return data

    def _unsigned(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _push_integer(self, width: int) -> None:
        if width > _MAX_INTEGER_BYTES:
            raise PickleError(f"an integer of {width} bytes")
        self._push(int.from_bytes(self._take(width), "little", signed=True))

    def _push_blob(self, width: int) -> None:
        size = self._unsigned(width)
        self._push(Blob(self._at, size, size))
        self._at += size
        if self._at > self._end:
            raise PickleError("it ends in the middle of a value")
        self._file.seek(self._at)

    def _push_text(self, width: int) -> None:
        stored = self._unsigned(width)
        offset = self._at
        text = self._take(stored).decode(errors="surrogatepass")
        if len(text) == 1:  # Python shares these, so one may serve as text and as bytes
            self._letters[text] = Blob(offset, 1, stored)
        elif self._stack and self._stack[-1] is self._encode:
            self._push(Blob(offset, len(text.encode("latin1")), stored))
            return
        self._push(text)

    def _text_as_bytes(self, text: Any, encoding: Any) -> Blob:
        if isinstance(text, str) and text <= "\xff":
            text = self._letters.get(text)
        if not isinstance(text, Blob) or encoding != "latin1":
            raise PickleError("bytes that are not spelt as Latin-1")
        return text

    def _mark(self) -> None:
        self._marked.append(self._stack)
        self._stack = []

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._marked.pop()
        return items

    def _last(self, count: int) -> list[Any]:
        if len(items := self._stack[-count:]) < count:
            raise IndexError
        del self._stack[-count:]
        return items

    def _extend(self, items: list[Any]) -> None:
        list.extend(self._stack[-1], items)

    def _update(self, items: list[Any]) -> None:
        for key, value in zip(items[::2], items[1::2], strict=True):
            parts = key if isinstance(key, tuple) and len(key) <= _MAX_KEY_PARTS else (key,)
            if not all(isinstance(part, _SCALARS) for part in parts):
                raise PickleError("a key that is neither a plain value nor a short tuple of them")
            dict.__setitem__(self._stack[-1], key, value)

    def _remember(self, slot: int) -> None:
        value = self._stack[-1]
        if slot != len(self._memo):
            raise PickleError("a memo entry out of turn")
        if isinstance(value, Unfinished):
            value.memo_slot = slot
        self._memo.append(value)

    def _line(self) -> str:
        line = self._file.readline(min(_MAX_NAME_BYTES, self._end - self._at))
        self._at += len(line)
        if not line.endswith(b"\n"):
            raise PickleError("it ends in the middle of a name")
        return line[:-1].decode()

    def _push_named(self, module: Any, name: Any) -> None:
        full = ".".join((module, name))
        if full not in self._names:
            raise PickleError(
                f"it asks for {full[:_MAX_NAME_BYTES]!r}, but only plain data is loaded"
            )
        self._push(self._names[full])

    def _call(self) -> None:
        maker, arguments = self._last(2)
        if not isinstance(maker, Maker) or not isinstance(arguments, tuple):
            raise TypeError
        self._push(maker.make(*arguments))

    def _build(self) -> None:
        unfinished, state = self._last(2)
        if not isinstance(unfinished, Unfinished):
            raise TypeError
        self._push(unfinished.finish(state))
        if unfinished.memo_slot is not None:
            self._memo[unfinished.memo_slot] = self._stack[-1]

    def _push_external(self) -> None:
        if self._resolve is None:
            raise PickleError("it refers to data outside itself")
        self._push(self._resolve(self._stack.pop()))


_STEPS: dict[bytes, Callable[[Machine], object]] = {
    pickle.FRAME: lambda m: m._take(8),
    pickle.MARK: Machine._mark,
    pickle.NONE: lambda m: m._push(None),
    pickle.NEWTRUE: lambda m: m._push(True),
    pickle.NEWFALSE: lambda m: m._push(False),
    pickle.BININT1: lambda m: m._push(m._unsigned(1)),
    pickle.BININT2: lambda m: m._push(m._unsigned(2)),
    pickle.BININT: lambda m: m._push_integer(4),
    pickle.LONG1: lambda m: m._push_integer(m._unsigned(1)),
    pickle.BINFLOAT: lambda m: m._push(*struct.unpack(">d", m._take(8))),
    pickle.SHORT_BINUNICODE: lambda m: m._push_text(1),
    pickle.BINUNICODE: lambda m: m._push_text(4),
    pickle.BINUNICODE8: lambda m: m._push_text(8),
    pickle.SHORT_BINBYTES: lambda m: m._push_blob(1),
    pickle.BINBYTES: lambda m: m._push_blob(4),
    pickle.BINBYTES8: lambda m: m._push_blob(8),
    pickle.BYTEARRAY8: lambda m: m._push_blob(8),
    pickle.EMPTY_TUPLE: lambda m: m._push(()),
    pickle.TUPLE1: lambda m: m._push(tuple(m._last(1))),
    pickle.TUPLE2: lambda m: m._push(tuple(m._last(2))),
    pickle.TUPLE3: lambda m: m._push(tuple(m._last(3))),
    pickle.TUPLE: lambda m: m._push(tuple(m._since_mark())),
    pickle.EMPTY_LIST: lambda m: m._push([]),
    pickle.APPEND: lambda m: m._extend(m._last(1)),
    pickle.APPENDS: lambda m: m._extend(m._since_mark()),
    pickle.EMPTY_DICT: lambda m: m._push({}),
    pickle.SETITEM: lambda m: m._update(m._last(2)),
    pickle.SETITEMS: lambda m: m._update(m._since_mark()),
    pickle.MEMOIZE: lambda m: m._remember(len(m._memo)),
    pickle.BINPUT: lambda m: m._remember(m._unsigned(1)),
    pickle.LONG_BINPUT: lambda m: m._remember(m._unsigned(4)),
    pickle.BINGET: lambda m: m._push(m._memo[m._unsigned(1)]),
    pickle.LONG_BINGET: lambda m: m._push(m._memo[m._unsigned(4)]),
    pickle.GLOBAL: lambda m: m._push_named(m._line(), m._line()),
    pickle.STACK_GLOBAL: lambda m: m._push_named(*m._last(2)),
    pickle.REDUCE: Machine._call,
    pickle.BUILD: Machine._build,
    pickle.BINPERSID: Machine._push_external,
}
