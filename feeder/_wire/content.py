"""The `content` of an `OpenReply`: one number for each of a few clips, by which replicas compare.

The clips have fixed places, so one that a daemon cannot read does not spoil the others. Daemons of
different releases compare these numbers, so their meaning must never change.
"""

import math
import re
import struct

MAX_CLIPS = 32
UNREAD, UNREADABLE = "?" * 8, "-" * 8
"""In place of a number: the daemon is still reading the clip, or has failed to."""

# Decoders of MP3 and Opus differ by about 1e-6 between processors. Full scale is 1.
_TOLERANCE = 1e-4
_FLOAT32 = struct.Struct(">f")


def encode_number(number: float) -> str:
    return _FLOAT32.pack(number).hex()


def decode_numbers(content: str) -> dict[int, float]:
    """Returns the numbers of the clips that were read, by their places."""
    parts = enumerate(re.findall(".{8}", content))
    return {
        place: _FLOAT32.unpack(bytes.fromhex(part))[0]
        for place, part in parts
        if re.fullmatch("[0-9a-f]{8}", part)
    }


def differ(first: float, second: float) -> bool:
    return not math.isclose(first, second, rel_tol=1e-6, abs_tol=_TOLERANCE)
