"""Encodes arrays as PNG, SVG and WAV for a browser, without a plotting library."""

import base64
import html
import io
import struct
import unicodedata
import wave
import zlib

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Floats

_MAX_COLUMNS, _MAX_LINES = 1600, 1025
_WAVEFORM_COLUMNS = 800
# Louder values get lighter colours, so that the order survives grey print and colour blindness.
_COLOURS = [(12, 12, 32), (62, 24, 104), (158, 46, 112), (240, 108, 66), (253, 244, 186)]


def heat_map_url(values: Floats, low: float, high: float) -> str:
    """Draws [bins, frames] with the first bin at the bottom, and returns a data URL of the PNG."""
    pooled = np.maximum.reduceat(values, _column_starts(values.shape[1], _MAX_COLUMNS), axis=1)
    pooled = np.maximum.reduceat(pooled, _column_starts(len(pooled), _MAX_LINES))
    shades = np.interp(np.nan_to_num(pooled[::-1]), (low, max(high, low + 1e-6)), (0, 255))
    height, width = shades.shape
    lines = np.pad(shades.astype(np.uint8), ((0, 0), (1, 0)))  # each starts with "no filter"
    stops = np.linspace(0, 255, len(_COLOURS))
    palette = [np.interp(np.arange(256), stops, channel) for channel in np.transpose(_COLOURS)]
    chunks = (
        _png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0)),
        _png_chunk(b"PLTE", np.column_stack(palette).astype(np.uint8).tobytes()),
        _png_chunk(b"IDAT", zlib.compress(lines.tobytes())),
        _png_chunk(b"IEND", b""),
    )
    return _data_url("image/png", b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def waveform_svg(samples: Floats) -> str:
    """Draws a waveform as an SVG element whose top and bottom are full scale."""
    columns = _column_starts(len(samples), _WAVEFORM_COLUMNS)
    heights = -100 * np.clip(samples, -1, 1)
    tops, bottoms = (edge.reduceat(heights, columns) for edge in (np.minimum, np.maximum))
    points = [*enumerate(tops), *reversed(list(enumerate(bottoms)))]
    path = " ".join(f"{x},{y:.0f}" for x, y in points)
    box = f"0 -100 {max(len(columns) - 1, 1)} 200"
    return f'<svg viewBox="{box}" preserveAspectRatio="none"><polygon points="{path}"/></svg>'


def curve_svg(
    values: Floats, durations: NDArray[np.int64] | None, low: float, high: float, kind: str
) -> str:
    """Draws a point for each frame, or, with `durations`, a horizontal line for each token."""
    if durations is None:
        columns = _column_starts(len(values), _MAX_COLUMNS)
        values, frames = values[columns], len(values)
        starts = ends = columns + 0.5
    else:
        edges = np.cumsum([0, *durations], dtype=np.float64)
        values, frames = values[durations > 0], int(edges[-1])
        starts, ends = edges[:-1][durations > 0], edges[1:][durations > 0]
    heights = np.interp(values, (low, max(high, low + 1e-6)), (97, 3))
    path, command = "", "M"
    for value, start, end, height in zip(values, starts, ends, heights, strict=True):
        if kind == "pitch" and value == 0:  # unvoiced
            command = "M"
        else:
            path += f"{command}{start:g},{height:.1f}H{end:g}"
            command = "L"
    return (
        f'<svg class="{kind}" viewBox="0 0 {frames} 100" preserveAspectRatio="none">'
        f'<path d="{path}"/></svg>'
    )


def boundaries_svg(durations: NDArray[np.int64], symbols: list[str]) -> str:
    """Draws a box for each token that has frames, with its symbol at the bottom."""
    shares = 100 * durations / durations.sum()
    tokens = zip(np.cumsum(shares) - shares, shares, durations, symbols, strict=True)
    boxes = (
        f'<rect x="{start:.3f}%" width="{share:.3f}%" height="100%">'
        f"<title>{escape(symbol)} ({frames})</title></rect>"
        f'<text x="{start + share / 2:.3f}%" y="100%" dy="-6">{escape(symbol)}</text>'
        for start, share, frames, symbol in tokens
        if frames
    )
    return f'<svg class="durations">{"".join(boxes)}</svg>'


def escape(value: object) -> str:
    """Escapes markup and control characters, so that text from a corpus is shown as it is."""
    characters = (
        repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in str(value)
    )
    return html.escape("".join(characters))


def wav_url(samples: Floats, sample_rate: int) -> str:
    """Returns a data URL of a 16-bit WAV file."""
    integers = np.clip(np.rint(samples * 32768), -32768, 32767).astype(np.int16)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, sample_rate, len(integers), "NONE", ""))
        file.writeframes(integers.tobytes())
    return _data_url("audio/wav", buffer.getvalue())


def _column_starts(length: int, max_columns: int) -> NDArray[np.int64]:
    """Returns the index of the first value in each column of a picture."""
    count = min(length, max_columns)
    return np.arange(count, dtype=np.int64) * length // count


def _png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
