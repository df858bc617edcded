"""Converts the text of cells to numbers."""

import math
import unicodedata
from contextlib import suppress

import msgspec
import numpy as np

from feeder._core.arrays import Doubles, Mask
from feeder._corpus.columns import StringColumn

_CHUNK_ROWS = 1 << 14
_JSON_NUMBERS = msgspec.json.Decoder(list[float])
_LONGEST_TIME = 1e12  # keeps out infinity, and whatever would overflow as a sample number


def parse_numbers(cells: StringColumn) -> tuple[Doubles, Mask]:
    """Returns each cell's number or NaN, and marks the cells that hold some other text."""
    numbers, invalid = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
    for first in range(0, len(cells), _CHUNK_ROWS):
        offsets = cells.offsets[first : first + _CHUNK_ROWS + 1]
        filled = np.flatnonzero(np.diff(offsets))
        rows = first + filled
        # Joined by commas, plain numbers are a JSON list, which is parsed in one native call.
        data = cells.data[offsets[0] : offsets[-1]]
        joined = np.insert(data, offsets[filled[1:]] - offsets[0], ord(","))
        parsed = []
        with suppress(msgspec.DecodeError):
            parsed = _JSON_NUMBERS.decode(b"[%b]" % joined.tobytes())
        if len(parsed) == len(rows):
            numbers[rows] = np.fromiter(parsed, np.float64, len(parsed))
            continue
        for row, cell in zip(rows.tolist(), cells.take(rows), strict=True):
            try:
                numbers[row] = float(with_decimal_point(cell))
            except ValueError:
                invalid[row] = True
    return numbers, invalid


def with_decimal_point(cell: str) -> str:
    """Replaces a spreadsheet's decimal comma. One before three digits might separate thousands."""
    whole, comma, decimals = cell.rpartition(",")
    return f"{whole}.{decimals}" if comma and len(decimals) != 3 else cell


def parse_time(text: str) -> float:
    """Parses seconds such as "1.5", "1,5", "1,234.5" or "01:02.5". Returns NaN for other text."""
    text = unicodedata.normalize("NFKC", text)
    if "," in text:
        decimal_comma = text.rfind(",") > text.rfind(".")
        text = text.replace(".", "").replace(",", ".") if decimal_comma else text.replace(",", "")
    try:
        seconds = 0.0
        for part in text.split(":"):
            seconds = 60 * seconds + float(part)
    except ValueError:
        return math.nan
    return seconds if abs(seconds) < _LONGEST_TIME else math.nan
