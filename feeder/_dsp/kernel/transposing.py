"""Rows -> columns, a square tile at a time."""

from feeder._jit.vectors import FLOAT32, INT16, LANES, Int, Pointer, Vector, switch, vector_code


def transpose(tile: list[Vector]) -> list[Vector]:
    """Swap the off-diagonal blocks of the tile, for blocks of each size in turn."""
    block = LANES // 2
    while block:
        upper = [LANES + i - block if i & block else i for i in range(LANES)]
        lower = [LANES + i if i & block else i + block for i in range(LANES)]
        tile = [
            tile[i - block].shuffle(row, lower)
            if i & block
            else row.shuffle(tile[i + block], upper)
            for i, row in enumerate(tile)
        ]
        block //= 2
    return tile


@vector_code
def turn_tile(
    source: Pointer, is_half: Int, first: Int, pitch: Int, out: Pointer, width: Int
) -> None:
    """The float16 or float32 tile at element `first`, whose rows are `pitch` apart, into `out`."""
    for half in switch(is_half, (False, True)):
        rows = (source.of(INT16 if half else FLOAT32) + first + pitch * i for i in range(LANES))
        tile = [row.load_halves() if half else row.load() for row in rows]
        for i, vector in enumerate(transpose(tile)):
            (out + width * i).store(vector)
