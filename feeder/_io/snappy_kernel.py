"""The kernel of compressed.py: a Snappy decoder that can begin and stop inside a stream."""

from feeder._core.arrays import Bytes
from feeder._jit.foreign import address_of, move

_SHORT = 16  # one vector move copies this many bytes, where a call of memmove would take longer


def decode(data: Bytes, out: Bytes) -> tuple[int, int]:
    """Fill `out` from the elements in `data`, which does not begin with the stream's length.

    Returns the number of bytes used, and how many more the last element would have given. The first
    is -1 if `data` ends early, or if an element copies bytes from before `out`.
    """
    source, target = address_of(data), address_of(out)
    at = done = excess = 0
    while done < len(out):
        if at >= len(data):
            return -1, 0
        tag = data[at] + 0
        kind, count = tag & 3, (tag >> 2) + 1
        width = 1 << kind - 1 if kind else max(count - 60, 0)
        at += 1 + width
        if at > len(data):
            return -1, 0
        number = 0
        for i in range(width):
            number |= data[at - width + i] << 8 * i
        if kind == 1:
            count, number = (tag >> 2 & 7) + 4, number | tag >> 5 << 8
        elif kind == 0 and width:
            count = number + 1
        room = len(out) - done
        excess = max(count - room, 0)
        count -= excess
        if kind == 0:
            if count > len(data) - at:
                return -1, 0
            if count <= _SHORT <= min(room, len(data) - at):
                move(target + done, source + at, _SHORT)
            else:
                move(target + done, source + at, count)
            at += count
        elif not 0 < number <= done:
            return -1, 0
        elif number < count:  # the copy repeats its own output
            for i in range(done, done + count):
                out[i] = out[i - number]
        elif count <= _SHORT <= room:
            move(target + done, target + done - number, _SHORT)
        else:
            move(target + done, target + done - number, count)
        done += count
    return at, excess
