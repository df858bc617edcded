"""Arrays as what a browser shows and plays: PNG, SVG and WAV, made without a plotting library."""

import base64
import io
import struct
import wave
import zlib

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_MAX_COLUMNS = 1600
_OUTLINE_COLUMNS = 800
# From quiet to loud, ever lighter, so that the order survives grey print and colour blindness.
_COLOURS = [(12, 12, 32), (62, 24, 104), (158, 46, 112), (240, 108, 66), (253, 244, 186)]


def heat_map(values: Floats, low: float, high: float) -> str:
    """[bins, frames] as a data URL of a PNG, with the first bin at the bottom."""
    pooled = np.maximum.reduceat(values, _columns(values.shape[1], _MAX_COLUMNS), axis=1)
    shades = np.interp(np.nan_to_num(pooled[::-1]), (low, max(high, low + 1e-6)), (0, 255))
    height, width = shades.shape
    lines = np.pad(shades.astype(np.uint8), ((0, 0), (1, 0)))  # each starts with "no filter"
    stops = np.linspace(0, 255, len(_COLOURS))
    palette = [np.interp(np.arange(256), stops, channel) for channel in np.transpose(_COLOURS)]
    chunks = (
        _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0)),
        _chunk(b"PLTE", np.column_stack(palette).astype(np.uint8).tobytes()),
        _chunk(b"IDAT", zlib.compress(lines.tobytes())),
        _chunk(b"IEND", b""),
    )
    return _data_url("image/png", b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def outline(samples: Floats) -> str:
    """A waveform as an SVG element whose top and bottom are full scale."""
    columns = _columns(len(samples), _OUTLINE_COLUMNS)
    heights = -100 * np.clip(samples, -1, 1)
    tops, bottoms = (edge.reduceat(heights, columns) for edge in (np.minimum, np.maximum))
    points = [*enumerate(tops), *reversed(list(enumerate(bottoms)))]
    path = " ".join(f"{x},{y:.0f}" for x, y in points)
    box = f"0 -100 {max(len(columns) - 1, 1)} 200"
    return f'<svg viewBox="{box}" preserveAspectRatio="none"><polygon points="{path}"/></svg>'


def sound(samples: Floats, sample_rate: int) -> str:
    """A data URL of a 16-bit WAV file."""
    integers = np.clip(np.rint(samples * 32768), -32768, 32767).astype(np.int16)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, sample_rate, len(integers), "NONE", ""))
        file.writeframes(integers.tobytes())
    return _data_url("audio/wav", buffer.getvalue())


def _columns(length: int, most: int) -> NDArray[np.int64]:
    """Where each column of a picture starts."""
    count = min(length, most)
    return np.arange(count, dtype=np.int64) * length // count


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
