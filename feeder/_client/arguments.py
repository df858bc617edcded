"""Checks and converts what a user passes to `Loader(...)` and to `Loader.infer`."""

import json
import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from feeder._core.endpoints import Endpoint
from feeder._core.errors import DataError, SettingsError
from feeder._core.settings import parse_settings
from feeder._wire.address import (
    BatchSeconds,
    BatchSize,
    BatchTokens,
    Count,
    Name,
    Seed,
    WorldSize,
    check_one_budget,
)
from feeder._wire.limits import MAX_PREFETCH
from feeder._wire.messages import InferItem

SourceArgument = str | os.PathLike[str] | Sequence[str] | Mapping[str, Any]
Output = Literal["torch", "numpy", "tuple"]
OnMismatch = Literal["raise", "restart_epoch"]


class LoaderArguments(Struct, frozen=True):
    """The Loader's simple arguments, with the types and limits that they are checked against."""

    stream: Name
    rank: Count | None
    world_size: WorldSize | None
    seed: Seed | None
    batch_size: BatchSize | None
    batch_seconds: BatchSeconds | None
    batch_tokens: BatchTokens | None
    output: Output
    prefetch: Annotated[int, Meta(ge=1, le=MAX_PREFETCH)]
    timeout: Annotated[float, Meta(gt=0)] | None
    on_mismatch: OnMismatch

    def __post_init__(self) -> None:
        check_one_budget(self, "given")

    @property
    def overrides(self) -> tuple[int | None, int | None, float | None]:
        """The seed, batch size and budget that replace those of the stream."""
        budget = self.batch_seconds or self.batch_tokens
        return self.seed, self.batch_size, budget and float(budget)

    def check_unit(self, budget_field: str | None) -> None:
        """Refuse a budget in seconds for a stream that counts a field's length, and the reverse."""
        if self.batch_seconds and budget_field:
            raise SettingsError(
                f"The stream `{self.stream}` measures its batches by the length of "
                f"`{budget_field}`, not in seconds. Give the Loader `batch_tokens` in place of "
                "`batch_seconds`."
            )
        if self.batch_tokens and not budget_field:
            raise SettingsError(
                f"`batch_tokens` counts the length of a field, and the stream `{self.stream}` "
                'does not say which field. Add budget_field = "NAME" to its settings.'
            )


def check_arguments(**given: object) -> LoaderArguments:
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}
    return parse_settings(plain, "Loader", LoaderArguments)


class LoaderSource(NamedTuple):
    """Where a Loader gets its batches: daemons' addresses, or settings for a private daemon."""

    addresses: Sequence[str] = ()
    settings: str | Mapping[str, Any] | None = None  # a config file, or its values
    folder: Path = Path()  # relative paths among the values start here


def parse_source(source: SourceArgument) -> LoaderSource:
    if isinstance(source, Mapping):
        try:
            return LoaderSource(
                settings=json.loads(json.dumps(source, default=_to_json_value)), folder=Path.cwd()
            )
        except (TypeError, ValueError) as error:
            raise SettingsError(
                f"The Loader's settings must be values that a TOML file can hold: {error}. Name a "
                'function as "module:name".'
            ) from None
    if isinstance(source, str) and "://" in source:
        source = [source]
    if isinstance(source, str | os.PathLike):
        if not Path(source).is_file():
            raise SettingsError(
                f"{os.fspath(source)!r} is neither a config file nor an address like "
                "tcp://127.0.0.1:5555. `feeder init CORPUS` writes a config file."
            )
        return LoaderSource(settings=str(Path(source).absolute()))
    if not isinstance(source, Sequence) or not source:
        raise SettingsError(
            f"source={source!r} is not valid. Give an address, a list of them, a config file or "
            "a dict of settings."
        )
    for address in source:
        endpoint = Endpoint.parse(str(address))
        if not endpoint.path and (not endpoint.port or endpoint.host == "*"):
            raise SettingsError(
                f"{address} is an address for listening on, and a Loader cannot connect to it. "
                "Give the daemon's real host and port."
            )
    return LoaderSource(addresses=list(dict.fromkeys(source)))


def _to_json_value(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"{value!r} is not such a value")


class _InferInput(Struct):
    """One item that a user passes to `Loader.infer`, before its audio is encoded."""

    id: str | None = None
    text: str | None = None
    speaker: str | None = None
    audio: Any = None


def encode_infer_items(
    items: Iterable[str | Mapping[str, Any]],
) -> tuple[list[InferItem], list[bytes]]:
    """Return the items for an `InferRequest`, and their audio as the bytes of files."""
    encoded: list[InferItem] = []
    files: list[bytes] = []
    for row, item in enumerate([items] if isinstance(items, str | Mapping) else items):
        label = f"Item {row} of `infer`"
        given = parse_settings(
            {"text": item} if isinstance(item, str) else item, label, _InferInput
        )
        frame = None if given.audio is None else len(files)
        if given.audio is not None:
            files.append(_audio_file_bytes(given.audio, label))
        encoded.append(InferItem(given.id or str(row), given.text, given.speaker, frame))
    if not encoded:
        raise DataError("`infer` was given no items. Pass at least one.")
    return encoded, files


def _audio_file_bytes(audio: object, label: str) -> bytes:
    if isinstance(audio, bytes | bytearray | memoryview):
        return bytes(audio)
    if isinstance(audio, str | os.PathLike):
        try:
            return Path(audio).read_bytes()
        except OSError as error:
            raise DataError(f"{label}: cannot read {audio}: {error.strerror}.") from None
    if isinstance(audio, tuple) and len(audio) == 2 and isinstance(audio[1], int | np.integer):
        samples = np.asarray(audio[0])
        if samples.ndim == 1 and samples.dtype.kind == "f" and 0 < audio[1] < 2**24:
            return _float_wav(samples.astype("<f4").tobytes(), int(audio[1]))
    raise DataError(
        f"{label}: `audio` must be a path, the bytes of a file, or (samples, sample_rate) with "
        "float samples in one dimension."
    )


def _float_wav(data: bytes, rate: int) -> bytes:
    """Wrap mono float32 samples in a WAV file."""
    format_chunk = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    body = b"WAVE" + format_chunk + struct.pack("<4sI", b"data", len(data)) + data
    return struct.pack("<4sI", b"RIFF", len(body)) + body
