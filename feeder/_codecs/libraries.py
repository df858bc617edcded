"""Finds the C functions of libsndfile and libopus, which the kernels call by their address."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import soundfile

from feeder._core.once import once


class Libsndfile(NamedTuple):
    """The addresses of libsndfile's functions."""

    sf_open_virtual: int
    sf_seek: int
    sf_readf_short: int
    sf_readf_float: int
    sf_error: int
    sf_close: int


class Libopus(NamedTuple):
    """The addresses of libopus's functions, or zeros if it is not installed."""

    opus_multistream_decoder_create: int = 0
    opus_multistream_decode_float: int = 0
    opus_multistream_decoder_destroy: int = 0
    opus_packet_get_nb_samples: int = 0


@once
def load_libsndfile() -> Libsndfile:
    """Take the functions from soundfile, which calls the same ones on every platform."""
    pointers = (getattr(soundfile._snd, name) for name in Libsndfile._fields)
    return Libsndfile(*(int(soundfile._ffi.cast("intptr_t", each)) for each in pointers))


@once
def load_libopus() -> Libopus:
    """Load a libopus of its own. The one inside soundfile's wheel for Linux is much slower."""
    for name in _libopus_names():
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(name)
            return Libopus(*(function_address(library[each]) for each in Libopus._fields))
    return Libopus()


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _libopus_names() -> Iterator[str]:
    # This does not import PyAV, which would load all of FFmpeg.
    if (spec := find_spec("av")) and spec.origin:
        package = Path(spec.origin).parent
        for folder in (package.with_name("av.libs"), package / ".dylibs"):
            yield from map(str, folder.glob("libopus[-.]*"))
    yield "libopus.so.0"  # Linux's own
