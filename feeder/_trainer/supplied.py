"""The arguments of `Loader.infer` -> a request. Audio travels as the bytes of a file."""

import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from feeder._errors import DataError
from feeder._settings import parse
from feeder._wire.messages import InferItem


class _Given(msgspec.Struct):
    id: str | None = None
    text: str | None = None
    speaker: str | None = None
    audio: Any = None


def pack_items(items: Iterable[str | Mapping[str, Any]]) -> tuple[list[InferItem], list[bytes]]:
    packed: list[InferItem] = []
    files: list[bytes] = []
    for row, item in enumerate([items] if isinstance(items, str | Mapping) else items):
        place = f"Item {row} of `infer`"
        given = parse({"text": item} if isinstance(item, str) else item, place, _Given)
        frame = None if given.audio is None else len(files)
        if given.audio is not None:
            files.append(_file_bytes(given.audio, place))
        packed.append(InferItem(given.id or str(row), given.text, given.speaker, frame))
    if not packed:
        raise DataError("`infer` was given no items. Pass at least one.")
    return packed, files


def _file_bytes(audio: object, place: str) -> bytes:
    if isinstance(audio, bytes | bytearray | memoryview):
        return bytes(audio)
    if isinstance(audio, str | os.PathLike):
        try:
            return Path(audio).read_bytes()
        except OSError as error:
            raise DataError(f"{place}: cannot read {audio}: {error.strerror}.") from None
    if isinstance(audio, tuple) and len(audio) == 2 and isinstance(audio[1], int | np.integer):
        samples = np.asarray(audio[0])
        if samples.ndim == 1 and samples.dtype.kind == "f" and 0 < audio[1] < 2**24:
            return _float_wav(samples.astype("<f4").tobytes(), int(audio[1]))
    raise DataError(
        f"{place}: `audio` must be a path, the bytes of a file, or (samples, sample_rate) with "
        "float samples in one dimension."
    )


def _float_wav(data: bytes, rate: int) -> bytes:
    layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    body = b"WAVE" + layout + struct.pack("<4sI", b"data", len(data)) + data
    return struct.pack("<4sI", b"RIFF", len(body)) + body
