"""An unpickler for protocols 2 to 5 that builds only plain data.

`pickle.Unpickler` is not enough, even with a `find_class`. It cannot locate or skip an array's
bytes, it allocates whatever a length or a memo index asks for, and nested keys can hang it.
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
    """A pickle is damaged or holds more than plain data. The caller adds the file's name."""


@dataclass(frozen=True, slots=True)
class ByteRange:
    """The position of a pickled `bytes` value, which is left in the file and not loaded."""

    offset: int
    size: int
    stored_size: int
    """The bytes that it takes in the file: more than `size` if protocol 2 wrote it as text."""
    checksum: int = 0


@dataclass(frozen=True)
class AllowedCallable:
    """A safe replacement for a function or class that a pickle is allowed to call."""

    function: Callable[..., Any]


@dataclass
class PendingObject:
    """An object in a pickle that is not complete until a later BUILD opcode gives its state."""

    finish: Callable[[Any], Any]
    memo_slot: int | None = None


class RestrictedUnpickler:
    """Loads one pickle without importing anything, and leaves its `bytes` values in the file.

    The pickle lies between the file's position and `end`. `names` gives a value for each
    "module.name" that it may use, and `resolve` loads a persistent id, such as a tensor's storage.
    """

    def __init__(
        self,
        file: BinaryIO,
        end: int,
        names: Mapping[str, Any],
        resolve: Callable[[Any], Any] | None = None,
    ) -> None:
        self.offset = self._position = file.tell()
        """The offset of the current opcode, for error messages."""
        self._file = file
        self._end = end
        self._resolve = resolve
        self._encode = AllowedCallable(self._text_as_bytes)
        self._names = {
            **names,
            "_codecs.encode": self._encode,
            "__builtin__.bytes": AllowedCallable(lambda: ByteRange(0, 0, 0)),
            # `dict` itself would accept an argument, and copy it.
            "collections.OrderedDict": AllowedCallable(lambda: {}),  # noqa: PIE807
        }
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: list[Any] = []
        self._single_characters: dict[str, ByteRange] = {}

    def load(self) -> Any:
        """Load the pickle's value. Raises `PickleError`."""
        head = self._read(2)
        if head[:1] != pickle.PROTO or not 2 <= head[1] <= 5:
            raise PickleError("not a pickle of protocol 2 to 5")
        try:
            while True:
                self.offset = self._position
                if (code := self._read(1)) == pickle.STOP:
                    (value,) = self._stack
                    return value
                if (handler := _OPCODE_HANDLERS.get(code)) is None:
                    raise PickleError(f"opcode 0x{code.hex()} is not one that builds plain data")
                handler(self)
        except UnicodeError:
            raise PickleError("text that is not UTF-8") from None
        except (IndexError, TypeError, ValueError):
            raise PickleError("values that do not fit their opcode") from None

    def _read(self, count: int) -> bytes:
        self._position += count
        if self._position > self._end or len(data := self._file.read(count)) < count:
            raise PickleError("it ends in the middle of a value")
        return data

    def _read_unsigned(self, width: int) -> int:
        return int.from_bytes(self._read(width), "little")

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _push_integer(self, width: int) -> None:
        if width > _MAX_INTEGER_BYTES:
            raise PickleError(f"an integer of {width} bytes")
        self._push(int.from_bytes(self._read(width), "little", signed=True))

    def _push_bytes(self, width: int) -> None:
        size = self._read_unsigned(width)
        self._push(ByteRange(self._position, size, size))
        self._position += size
        if self._position > self._end:
            raise PickleError("it ends in the middle of a value")
        self._file.seek(self._position)

    def _push_text(self, width: int) -> None:
        stored_size = self._read_unsigned(width)
        offset = self._position
        text = self._read(stored_size).decode(errors="surrogatepass")
        if len(text) == 1:  # Python shares such strings, so one may be used as text and as bytes
            self._single_characters[text] = ByteRange(offset, 1, stored_size)
        elif self._stack and self._stack[-1] is self._encode:
            self._push(ByteRange(offset, len(text.encode("latin1")), stored_size))
            return
        self._push(text)

    def _text_as_bytes(self, text: Any, encoding: Any) -> ByteRange:
        if isinstance(text, str) and text <= "\xff":
            text = self._single_characters.get(text)
        if not isinstance(text, ByteRange) or encoding != "latin1":
            raise PickleError("bytes that are not spelt as Latin-1")
        return text

    def _mark(self) -> None:
        self._outer_stacks.append(self._stack)
        self._stack = []

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer_stacks.pop()
        return items

    def _pop(self, count: int) -> list[Any]:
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

    def _memoize(self, slot: int) -> None:
        value = self._stack[-1]
        if slot != len(self._memo):
            raise PickleError("a memo entry in the wrong order")
        if isinstance(value, PendingObject):
            value.memo_slot = slot
        self._memo.append(value)

    def _read_line(self) -> str:
        line = self._file.readline(min(_MAX_NAME_BYTES, self._end - self._position))
        self._position += len(line)
        if not line.endswith(b"\n"):
            raise PickleError("it ends in the middle of a name")
        return line[:-1].decode()

    def _push_global(self, module: Any, name: Any) -> None:
        full = ".".join((module, name))
        if full not in self._names:
            raise PickleError(
                f"it asks for {full[:_MAX_NAME_BYTES]!r}, but only plain data is loaded"
            )
        self._push(self._names[full])

    def _call(self) -> None:
        allowed, arguments = self._pop(2)
        if not isinstance(allowed, AllowedCallable) or not isinstance(arguments, tuple):
            raise TypeError
        self._push(allowed.function(*arguments))

    def _build(self) -> None:
        pending, state = self._pop(2)
        if not isinstance(pending, PendingObject):
            raise TypeError
        self._push(pending.finish(state))
        if pending.memo_slot is not None:
            self._memo[pending.memo_slot] = self._stack[-1]

    def _push_persistent(self) -> None:
        if self._resolve is None:
            raise PickleError("it refers to data outside itself")
        self._push(self._resolve(self._stack.pop()))


_OPCODE_HANDLERS: dict[bytes, Callable[[RestrictedUnpickler], object]] = {
    pickle.FRAME: lambda self: self._read(8),
    pickle.MARK: RestrictedUnpickler._mark,
    pickle.NONE: lambda self: self._push(None),
    pickle.NEWTRUE: lambda self: self._push(True),
    pickle.NEWFALSE: lambda self: self._push(False),
    pickle.BININT1: lambda self: self._push(self._read_unsigned(1)),
    pickle.BININT2: lambda self: self._push(self._read_unsigned(2)),
    pickle.BININT: lambda self: self._push_integer(4),
    pickle.LONG1: lambda self: self._push_integer(self._read_unsigned(1)),
    pickle.BINFLOAT: lambda self: self._push(*struct.unpack(">d", self._read(8))),
    pickle.SHORT_BINUNICODE: lambda self: self._push_text(1),
    pickle.BINUNICODE: lambda self: self._push_text(4),
    pickle.BINUNICODE8: lambda self: self._push_text(8),
    pickle.SHORT_BINBYTES: lambda self: self._push_bytes(1),
    pickle.BINBYTES: lambda self: self._push_bytes(4),
    pickle.BINBYTES8: lambda self: self._push_bytes(8),
    pickle.BYTEARRAY8: lambda self: self._push_bytes(8),
    pickle.EMPTY_TUPLE: lambda self: self._push(()),
    pickle.TUPLE1: lambda self: self._push(tuple(self._pop(1))),
    pickle.TUPLE2: lambda self: self._push(tuple(self._pop(2))),
    pickle.TUPLE3: lambda self: self._push(tuple(self._pop(3))),
    pickle.TUPLE: lambda self: self._push(tuple(self._pop_to_mark())),
    pickle.EMPTY_LIST: lambda self: self._push([]),
    pickle.APPEND: lambda self: self._extend(self._pop(1)),
    pickle.APPENDS: lambda self: self._extend(self._pop_to_mark()),
    pickle.EMPTY_DICT: lambda self: self._push({}),
    pickle.SETITEM: lambda self: self._update(self._pop(2)),
    pickle.SETITEMS: lambda self: self._update(self._pop_to_mark()),
    pickle.MEMOIZE: lambda self: self._memoize(len(self._memo)),
    pickle.BINPUT: lambda self: self._memoize(self._read_unsigned(1)),
    pickle.LONG_BINPUT: lambda self: self._memoize(self._read_unsigned(4)),
    pickle.BINGET: lambda self: self._push(self._memo[self._read_unsigned(1)]),
    pickle.LONG_BINGET: lambda self: self._push(self._memo[self._read_unsigned(4)]),
    pickle.GLOBAL: lambda self: self._push_global(self._read_line(), self._read_line()),
    pickle.STACK_GLOBAL: lambda self: self._push_global(*self._pop(2)),
    pickle.REDUCE: RestrictedUnpickler._call,
    pickle.BUILD: RestrictedUnpickler._build,
    pickle.BINPERSID: RestrictedUnpickler._push_persistent,
}
